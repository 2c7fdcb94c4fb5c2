"""The likelihood as least squares: exact for the Gaussian family, and an expansion otherwise."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fatso_pm.penalty import Penalty
from fatso_pm.problem import Problem
from fatso_pm.solvers.core import Solver
from fatso_pm.solvers.modes import ModeFinder

MAX_RANK = 2000
MAX_ENTRIES = 10**8
# The QR factorisation takes in this many rows for each column at a time, and at least so many.
ROWS_PER_COLUMN, LEAST_ROWS = 20, 2000


class Reduced(NamedTuple):
    """Least squares in no more rows than columns: ``|columns @ b + ones * c - target|**2 / 2``.

    ``b`` holds the user's slopes, and ``c`` is the fit at the columns' means, less its level.
    """

    columns: np.ndarray
    ones: np.ndarray
    target: np.ndarray


@dataclass(frozen=True, eq=False)
class Expansion:
    """The weights of the rows, and the problem reduced; None for data that are too large."""

    weights: np.ndarray
    reduced: Reduced | None


def _reduce(problem: Problem, weights: np.ndarray, target: np.ndarray) -> Reduced | None:
    """Weight the rows, and replace them by their triangular factor where that is shorter."""
    n, p = len(target), problem.p
    width = p + 2
    if min(n, width) > MAX_RANK or min(n, width) * width > MAX_ENTRIES:
        return None
    table, chunk = np.zeros((0, width)), max(ROWS_PER_COLUMN * width, LEAST_ROWS)
    if (stratum := problem.response.stratum) is not None:
        # Rows are compared only within their strata, so the differences between those are no data.
        averages = problem.response.stratum_means(weights)
        means = problem.matrix.combine_rows(averages)
        target = target - (averages @ target)[stratum]
    for start in range(0, n, chunk):
        rows = slice(start, start + chunk)
        block = problem.matrix.dense_rows(rows)
        if stratum is not None:
            block -= means[stratum[rows]]
        block = np.c_[block, np.ones(len(block)), target[rows]] * np.sqrt(weights[rows, None])
        table = np.vstack([table, block])
        if len(table) > width:
            table = np.linalg.qr(table, mode="r")
    return Reduced(problem.scaling.columns_to_user(table[:, :p]), table[:, p], table[:, p + 1])


def ridge_mode(finder: ModeFinder, precision: np.ndarray) -> np.ndarray:
    """Return the standardised mode under independent Gaussian priors and the linear rules."""
    ridge = replace(Penalty.none(len(precision)), l2=precision)
    solver = Solver(replace(finder.solver.rules, curved=()), ridge, finder.loss.hinges)
    return finder.loss.minimise(solver, 1.0, finder.start).x


def expand(problem: Problem, x: np.ndarray, squared_scales: np.ndarray) -> Expansion:
    """Expand the loss about ``x``; see `Family.working_model`."""
    eta, response = problem.eta(x), problem.response
    weights, residuals = problem.family.working_model(eta, response, squared_scales)
    return Expansion(weights, _reduce(problem, weights, problem.matrix.times(x) + residuals))
