"""The likelihood as least squares: exact for the Gaussian family, and an expansion otherwise."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from fatso_pm.families.quantiles import Quantile
from fatso_pm.penalty import Penalty
from fatso_pm.problem import Problem
from fatso_pm.solvers.core import Solver
from fatso_pm.solvers.modes import ModeFinder

MAX_RANK = 2000
MAX_ENTRIES = 10**8


@dataclass(frozen=True, eq=False)
class Expansion:
    """``sum(weights * (target - eta)**2) / 2``, with ``eta`` the standardised columns times x.

    ``table`` is ``[columns, ones, target]`` times the weights' square roots, or where that has
    fewer rows, its triangular factor. It is None for data that are too large for either.
    """

    weights: np.ndarray
    target: np.ndarray
    table: np.ndarray | None


def _table(problem: Problem, weights: np.ndarray, target: np.ndarray) -> np.ndarray | None:
    matrix, n, width = problem.matrix, len(target), problem.p + 2
    if min(n, width) > MAX_RANK or min(n, width) * width > MAX_ENTRIES:
        return None
    table, chunk = np.zeros((0, width)), max(20 * width, 2000)
    for start in range(0, n, chunk):
        rows = slice(start, start + chunk)
        block = matrix.values[rows]
        block = (
            (block.toarray() if sparse.issparse(block) else block) - matrix.centre
        ) / matrix.spread
        block = np.c_[block, np.ones(len(block)), target[rows]] * np.sqrt(weights[rows, None])
        table = np.vstack([table, block])
        if len(table) > width:
            table = np.linalg.qr(table, mode="r")
    return table


def ridge_mode(finder: ModeFinder, precision: np.ndarray) -> np.ndarray:
    """Return the standardised mode under independent Gaussian priors and the linear rules."""
    zeros = np.zeros(len(precision))
    solver = Solver(
        replace(finder.solver.rules, curved=()),
        Penalty(zeros, precision, zeros),
        finder.loss.hinges,
    )
    return finder.loss.minimise(solver, 1.0, finder.start).x


def expand(problem: Problem, x: np.ndarray, squared_scales: np.ndarray) -> Expansion:
    """Expand the loss about ``x``. A quantile's curvature is ``q (1 - q) / squared_scales``."""
    family, response, target = problem.family, problem.response, problem.matrix.times(x)
    if isinstance(family, Quantile):
        weights = response.weights * family.q * (1 - family.q) / squared_scales
    else:
        slopes, bends = family.derivatives(problem.eta(x), response)
        # Cox's Hessian is close to that of the equivalent Poisson model.
        weights = slopes + response.weights * response.status if callable(bends) else bends
        weights = np.maximum(weights, 1e-4 * weights.sum() / problem.n * response.mass + 1e-12)
        target = target - slopes / weights
    return Expansion(weights, target, _table(problem, weights, target))
