"""Modes under the priors that the user gave for unpenalised coefficients.

Their costs, minus their log densities, join the loss with the weight that puts both in one unit:
the noise's variance, a quantile's working scale, or 1. An unknown variance is found jointly.
"""

from contextlib import suppress
from dataclasses import replace
from typing import override

import numpy as np
from scipy import sparse

from fatso_pm.errors import ConvergenceError, NoModeError
from fatso_pm.solvers import newton
from fatso_pm.solvers.core import Solver
from fatso_pm.solvers.losses import Loss
from fatso_pm.solvers.polyhedral import Hinges, Solution
from fatso_pm.solvers.quadratic import Quadratic

# A start is pulled towards the priors' centres this many times as hard as the data pull.
STRONG = 1e6
SETTLED_VARIANCE = 1e-10  # a relative change, well inside the solver's own tolerance
MOST_ROUNDS = 500
LEAST_VARIANCE = 1e-20  # relative to the response's; an exact fit would otherwise drop the priors


class _WithRows(Quadratic):
    """A quadratic plus ``curvatures * u**2 / 2 + slopes * u`` for ``u = rows @ (x - origin)``."""

    def __init__(
        self,
        inner: Quadratic,
        rows: np.ndarray,
        origin: np.ndarray,
        slopes: np.ndarray,
        curvatures: np.ndarray,
    ) -> None:
        super().__init__(inner.size, inner.scale, inner.curvature)
        self.inner, self.rows, self.origin = inner, rows, origin
        self.slopes, self.curvatures = slopes, curvatures

    @override
    def gradient(self, x: np.ndarray) -> np.ndarray:
        forces = self.slopes + self.curvatures * (self.rows @ (x - self.origin))
        return self.inner.gradient(x) + forces @ self.rows

    @override
    def block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        own = self.rows[:, rows].T * self.curvatures @ self.rows[:, columns]
        return self.inner.block(rows, columns) + own


class GivenPriors:
    """The given priors of a loss's problem, as functions of the standardised coefficients."""

    def __init__(self, loss: Loss) -> None:
        self.loss, self.problem = loss, loss.problem
        costs = self.problem.costs or {}
        self.places, self.costs = list(costs), list(costs.values())
        rows, self.shift = self.problem.scaling.coefficient_rows(self.places)
        self.rows = rows.toarray()

    def weight(self, x: np.ndarray) -> float:
        """Return the weight of the costs. For an unknown variance, it is the best one at ``x``."""
        if self.problem.cost_weight is not None:
            return self.problem.cost_weight
        least = LEAST_VARIANCE * (self.loss.sizes.gradient / self.problem.n) ** 2
        return max(2 * self.loss.value(x) / self.problem.n, least)

    def value(self, x: np.ndarray) -> float:
        """Return the sum of the costs."""
        pairs = zip(self.costs, self.rows @ x + self.shift, strict=True)
        return float(sum(cost.value(b) for cost, b in pairs))

    def derivatives(self, x: np.ndarray) -> np.ndarray:
        """Return the slopes of the smooth parts, and then their curvatures."""
        pairs = zip(self.costs, self.rows @ x + self.shift, strict=True)
        return np.transpose([cost.derivatives(b) for cost, b in pairs])

    def hessian_root(self, x: np.ndarray) -> np.ndarray:
        """Return rows ``R`` such that the costs add ``R' R`` to the Hessian."""
        _, curvatures = self.derivatives(x)
        return self.rows * np.sqrt(self.weight(x) * curvatures)[:, None]

    def _with_corners(self, solver: Solver, weight: float) -> Solver:
        corners = [(i, *corner) for i, cost in enumerate(self.costs) for corner in cost.corners]
        if not corners:
            return solver
        which, places, weights = map(np.array, zip(*corners, strict=True))
        rows, weights = sparse.csr_array(self.rows[which]), weight * weights
        hinges = Hinges(rows, places - self.shift[which], -weights, weights)
        if (own := solver.hinges) is not None:
            hinges = Hinges(
                sparse.vstack([rows, own.matrix], format="csr"),
                np.r_[hinges.h, own.h],
                np.r_[hinges.low, own.low],
                np.r_[hinges.high, own.high],
            )
        return Solver(solver.rules, solver.penalty, hinges)

    def _at_weight(self, solver: Solver, k: float, x: np.ndarray, weight: float) -> Solution:
        loss, at_start = self.loss, self.value(x)

        def value(x: np.ndarray) -> float:
            return loss.minimised(x) + weight * (self.value(x) - at_start)

        def model(x: np.ndarray, damping: float) -> Quadratic:
            slopes, curvatures = weight * self.derivatives(x)
            stiffer = damping * loss.sizes.curvature / (self.rows**2).sum(1)
            return _WithRows(loss.expansion(x, damping), self.rows, x, slopes, curvatures + stiffer)

        solver = self._with_corners(solver, weight)
        return newton.minimise(solver, value, model, k, x, loss.nears_pole)

    def _descend(self, solver: Solver, k: float, x: np.ndarray) -> Solution:
        """Alternate between the mode at a variance and the variance ``RSS / n`` of that mode."""
        for _ in range(MOST_ROUNDS):
            weight = self.weight(x)
            solution = self._at_weight(solver, k, x, weight)
            x = solution.x
            if (change := abs(self.weight(x) / weight - 1)) <= SETTLED_VARIANCE:
                return replace(solution, optimality=max(solution.optimality, change))
        raise ConvergenceError("The mode under other_priors did not settle on one sigma.")

    def _near_centres(self, solver: Solver, k: float, x: np.ndarray) -> np.ndarray:
        """Return the fit with the coefficients as near their priors' centres as the rules allow."""
        loss, centres = self.loss, np.array([cost.inside for cost in self.costs]) - self.shift
        stiff = STRONG * loss.sizes.curvature / (self.rows**2).sum(1)

        def value(x: np.ndarray) -> float:
            return loss.minimised(x) + stiff @ (self.rows @ x - centres) ** 2 / 2

        def model(x: np.ndarray, damping: float) -> Quadratic:
            slopes = stiff * (self.rows @ x - centres)
            return _WithRows(
                loss.expansion(x, damping), self.rows, x, slopes, stiff * (1 + damping)
            )

        return newton.minimise(solver, value, model, k, x, loss.nears_pole).x

    def objective(self, solver: Solver, k: float, x: np.ndarray) -> float:
        """Return minus the log posterior at ``k``, minimised over an unknown variance."""
        fit = self.loss.minimised(x) + k * solver.penalty.value(x)
        if self.problem.cost_weight is None:
            return self.problem.n / 2 * np.log(fit + np.finfo(float).tiny) + self.value(x)
        return fit / self.problem.cost_weight + self.value(x)

    def minimise(self, solver: Solver, k: float, start: np.ndarray | Solution) -> Solution:
        """Return the mode near an earlier one, or else the better of two.

        A prior that the data contradict can leave one mode at each, so both are tried.
        """
        for place, cost in zip(self.places, self.costs, strict=True):
            if cost.unbounded:
                raise NoModeError(
                    f"The prior of {self.problem.labels[place]!r} has an infinite density at an "
                    "end of its support, so there is no mode."
                )
        if isinstance(start, Solution):
            return self._descend(solver, k, start.x)
        x = self._near_centres(solver, k, start)
        found = [self._descend(solver, k, x)]
        with suppress(ConvergenceError):
            free = self._at_weight(solver, k, found[0].x, self.weight(x) / STRONG)
            found.append(self._descend(solver, k, free.x))
        return min(found, key=lambda solution: self.objective(solver, k, solution.x))
