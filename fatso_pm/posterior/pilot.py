"""A first fit, which tells the default priors how large the coefficients really are.

The defaults expect no coefficient to move the response by much more than it varies. Nearly
collinear columns, mixed units and rules that fight the data can all call for far more. So ridge
priors are tried, each ten times as wide as the last, and the narrowest whose BIC is not
decisively beaten is kept. See docs/mathematics.md, "Default priors".
"""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fatso_pm.errors import ConvergenceError
from fatso_pm.penalty import Penalty
from fatso_pm.problem import Problem
from fatso_pm.solvers.core import Solver
from fatso_pm.solvers.modes import ModeFinder

LINK_SPREAD = 2.0  # the variation to expect in a linear predictor that has no units
WIDE = 2.5  # an unpenalised coefficient's default sd, in spreads of the linear predictor
WIDTHS = 10.0 ** np.arange(13)
NOT_WORTH_IT = 0.1  # nats of likelihood that are not worth a wider prior
DECISIVE = 4.0  # nats by which a wider prior must win; noise does so under 1 time in 500
MOST_COLUMNS = 1000  # beyond this, or as many as there are rows, only unpenalised ones are fitted
# The same goes for columns that fit to within this deviance, with fewer rows each than this.
PERFECT_DEVIANCE, AMPLE_ROWS = 1.0, 10


def expected_spread(problem: Problem) -> float:
    """Return the size of the variation in the linear predictor that is to be explained."""
    if not problem.family.in_response_units:
        return LINK_SPREAD
    response = problem.response
    y = response.y - response.offset
    if problem.matrix.intercept:
        y = y - np.average(y, weights=response.weights)
    square = np.average(y**2, weights=response.weights)
    if problem.rows is None:
        return float(np.sqrt(square + 1))
    return float(np.sqrt(square)) or problem.sigma or 1.0


def usual_strength(problem: Problem) -> float:
    """Return the size, on the prior's scale, of a coefficient that explains all that variation."""
    multipliers = (problem.scaling.prior_per_x * problem.coefficient_weights)[problem.penalised]
    geometric_mean = float(np.exp(np.log(multipliers).mean())) if len(multipliers) else 1.0
    return expected_spread(problem) * geometric_mean


class _RidgeFit(NamedTuple):
    x: np.ndarray
    misfit: float  # minus the log-likelihood


class _Ridges:
    """Ridge modes of the ``free`` coefficients under the linear rules; the rest stay near zero."""

    def __init__(self, finder: ModeFinder, free: np.ndarray) -> None:
        problem, spread = finder.problem, expected_spread(finder.problem)
        self.problem, self.loss, self.free = problem, finder.loss, free
        self.variance = (spread if problem.has_unknown_sigma else problem.sigma or 1.0) ** 2
        shared = usual_strength(problem) / max(problem.n_penalised, 1) ** 0.5
        penalised = shared / problem.scaling.prior_per_x / problem.coefficient_weights
        self.sd = np.where(problem.penalised, penalised, WIDE * spread)
        self.rules = problem.scaling.rules_from_user(problem.rules)

    def solve(self, width: float, start: np.ndarray) -> _RidgeFit:
        """Return the fit under priors this many times as wide as the narrowest."""
        corners = np.where(self.free, 0.0, self.loss.sizes.gradient)
        penalty = Penalty(corners, self.variance / (width * self.sd) ** 2, np.zeros(len(self.sd)))
        x = self.loss.minimise(Solver(self.rules, penalty), 1.0, start).x
        loss = self.loss.value(x)
        if self.problem.has_unknown_sigma:
            return _RidgeFit(x, self.problem.n / 2 * np.log(loss + np.finfo(float).tiny))
        return _RidgeFit(x, loss / self.variance)

    def widening(self, start: np.ndarray) -> list[_RidgeFit]:
        """Return the fits at `WIDTHS`, for as long as there is likelihood to be had."""
        fits: list[_RidgeFit] = []
        with suppress(ConvergenceError):
            fits.append(self.solve(WIDTHS[0], start))
            # The likelihood can rest for decades before a collinear pair comes in, so look ahead.
            least = -np.inf
            with suppress(ConvergenceError):
                least = self.solve(WIDTHS[-1], fits[0].x).misfit
            for width in WIDTHS[1:]:
                if fits[-1].misfit <= least + NOT_WORTH_IT:
                    break
                fits.append(self.solve(width, fits[-1].x))
        return fits

    def degrees_of_freedom(self, widths: np.ndarray) -> np.ndarray:
        """Return ``sum(d / (1 + d))`` over the eigenvalues of data's precision over prior's."""
        problem, columns = self.problem, np.flatnonzero(self.free)
        weights = problem.response.mass * self.loss.sizes.curvature / problem.n / self.variance
        sd = self.sd[columns]
        information = problem.matrix.gram(columns, columns, weights) * np.outer(sd, sd)
        values = np.outer(widths**2, np.maximum(np.linalg.eigvalsh(information), 0))
        return (values / (1 + values)).sum(1)


def pilot_fit(problem: Problem) -> np.ndarray | None:
    """Return the coefficients in the user's units, or None if there is nothing to learn from."""
    linear_rules = replace(problem.rules, curved=())
    problem = replace(problem, family=problem.family.smooth_stand_in(), rules=linear_rules)
    free = ~problem.penalised | (not problem.is_wide and problem.p <= MOST_COLUMNS)
    return _best_ridge(ModeFinder(problem), free)


def _separates_by_number(problem: Problem, x: np.ndarray) -> bool:
    """Say whether a fit is perfect, with so many columns that this is no sign of large effects."""
    family, response = problem.family, problem.response
    if family.has_sigma or response.count >= AMPLE_ROWS * problem.p:
        return False
    return family.deviance(problem.eta(x), response) < PERFECT_DEVIANCE


def _best_ridge(finder: ModeFinder, free: np.ndarray) -> np.ndarray | None:
    problem = finder.problem
    if free.sum() > MOST_COLUMNS or (not free[: problem.p].any() and finder.can_be_empty):
        return None
    ridges = _Ridges(finder, free)
    fits = ridges.widening(finder.start)
    if not fits:
        return None
    if (free & problem.penalised).any() and _separates_by_number(finder.loss.problem, fits[-1].x):
        return _best_ridge(finder, ~problem.penalised)
    best = 0
    if len(fits) > 1:
        price = max(1.0, np.log(problem.n) / 2)
        scores = [fit.misfit for fit in fits] + price * ridges.degrees_of_freedom(
            WIDTHS[: len(fits)]
        )
        best = int(np.argmax(scores <= scores.min() + DECISIVE))
    return problem.scaling.to_user(fits[best].x)
