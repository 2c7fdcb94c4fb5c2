"""A problem's loss in the form that the solver core takes."""

from functools import cached_property
from typing import NamedTuple, override

import numpy as np

from fatso_pm.errors import ConvergenceError
from fatso_pm.observations import Observations
from fatso_pm.problem import Problem
from fatso_pm.solvers import newton
from fatso_pm.solvers.core import Solver
from fatso_pm.solvers.polyhedral import Hinges, Solution
from fatso_pm.solvers.quadratic import DataQuadratic, Quadratic, ZeroQuadratic

# A step keeps at least this share of its distance from a pole, and a start this distance.
GAP_KEPT = 0.01
LEAST_GAP = 1e-10
# A point is remote if its loss exceeds the empty model's by this many times the curvature.
REMOTE_LOSS = 100.0
# A typical residual on a link's scale counts as at least this. Those of a constant response are
# rounding, and no tolerance can be a share of that.
LEAST_RESIDUAL = 1e-5


class Sizes(NamedTuple):
    """A typical gradient and a typical curvature of a loss, to which tolerances are relative."""

    gradient: float
    curvature: float


class Loss:
    """A smooth loss of the standardised coefficients, minimised by Newton steps."""

    hinges: Hinges | None = None

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def value(self, x: np.ndarray) -> float:
        """Return the loss."""
        problem = self.problem
        return problem.family.loss(problem.eta(x), problem.response)

    def minimised(self, x: np.ndarray) -> float:
        """Return what `expansion` expands: the loss, unless that is approximated."""
        return self.value(x)

    @cached_property
    def sizes(self) -> Sizes:
        """The sizes at the model with no predictors."""
        family, response, n = self.problem.family, self.problem.response, self.problem.n
        eta = response.offset + family.level(response)
        slopes, _ = family.derivatives(eta, response)
        gradient = float(np.sqrt(n * (slopes**2 / response.mass).sum()))
        curvature = float(family.curvatures(eta, response).sum()) or n
        if not family.in_response_units:
            gradient = max(gradient, LEAST_RESIDUAL * curvature)
        return Sizes(gradient or curvature, curvature)

    def expansion(self, x: np.ndarray, damping: float = 0.0) -> Quadratic:
        """Return the quadratic that matches the loss at ``x``, stiffened by ``damping``."""
        problem = self.problem
        linear = problem.matrix.times(x)
        eta = linear + (problem.response.offset + problem.scaling.level)
        slopes, hessian = problem.family.derivatives(eta, problem.response)
        extra = damping * self.sizes.curvature / problem.n * problem.response.mass
        if not callable(hessian):
            weights = hessian + extra
            return DataQuadratic(problem.matrix, weights, slopes - weights * linear, *self.sizes)

        def weigh(vectors: np.ndarray) -> np.ndarray:
            return hessian(vectors) + (extra * vectors.T).T

        return DataQuadratic(problem.matrix, weigh, slopes - weigh(linear), *self.sizes)

    def gaps(self, x: np.ndarray) -> np.ndarray:
        """Return how far the rows with events lie below the ceiling, their loss's pole."""
        problem = self.problem
        if problem.family.ceiling is None:
            return np.zeros(0)
        return (problem.family.ceiling - problem.eta(x))[problem.family.events(problem.response)]

    def nears_pole(self, old: np.ndarray, new: np.ndarray) -> bool:
        """Say whether a step closes nearly all of a gap.

        The rules stop a step on the pole itself, where rounding can leave the loss finite, and
        even lower than before, while its curvature is 1e30.
        """
        return bool((self.gaps(new) < GAP_KEPT * self.gaps(old)).any())

    def _nearer(self, solver: Solver, k: float, start: np.ndarray) -> np.ndarray | Solution:
        """Improve on a point that merely obeys the rules, whose curvature can overflow."""
        origin = np.zeros(len(start))
        usual = self.value(origin)
        if not np.isfinite(usual) or (self.gaps(origin) < LEAST_GAP).any():
            return start
        best: np.ndarray | Solution = start
        lowest = self.value(start)
        # A strong penalty can itself prefer a remote point, so its strength is then left out.
        for strength in dict.fromkeys([k, 0.0]):
            try:
                found = solver.solve(self.expansion(origin), strength, start)
            except ConvergenceError:
                continue
            if (value := self.value(found.x)) < lowest and not self.nears_pole(start, found.x):
                best, lowest = found, value
            if lowest < usual + REMOTE_LOSS * self.sizes.curvature:
                break
        return best

    def minimise(self, solver: Solver, k: float, start: np.ndarray | Solution) -> Solution:
        """Minimise ``loss + k * penalty`` under the solver's rules, from a feasible start."""
        if isinstance(start, np.ndarray) and start.any() and not solver.curved:
            start = self._nearer(solver, k, start)
        return newton.minimise(solver, self.value, self.expansion, k, start, self.nears_pole)


class SquaredLoss(Loss):
    """Least squares: one quadratic, whose Gram matrix serves every solve."""

    @cached_property
    def quadratic(self) -> Quadratic:
        """The loss itself, up to a constant."""
        return super().expansion(np.zeros(self.problem.size))

    @override
    def expansion(self, x: np.ndarray, damping: float = 0.0) -> Quadratic:
        return self.quadratic

    @override
    def minimise(self, solver: Solver, k: float, start: np.ndarray | Solution) -> Solution:
        return solver.solve(self.quadratic, k, start)


class HingeLoss(SquaredLoss):
    """A piecewise-linear loss: a hinge for each distinct observation, and no quadratic."""

    def __init__(self, problem: Problem, below: float, above: float) -> None:
        super().__init__(problem)
        # Where several vertices are optimal, the rows' order would choose among them.
        rows, response = Observations.of(problem).whole
        target = response.y - response.offset - problem.scaling.level
        weights = response.weights
        self.hinges = Hinges(problem.matrix.rows()[rows], target, below * weights, above * weights)
        mean_distance = np.average(np.abs(target), weights=weights) or 1.0
        self.sizes = Sizes(problem.n, problem.n / mean_distance)
        self.quadratic = ZeroQuadratic(problem.size, *self.sizes)


def loss_of(problem: Problem) -> Loss:
    """Return the problem's loss. An unknown parameter is held at the null model's estimate."""
    family, response = problem.family, problem.response
    if family.unknown_parameter:
        eta = response.offset + family.level(response)
        problem = problem.at_parameter(family.estimate(eta, response))
    if family.kink_slopes is not None:
        return HingeLoss(problem, *family.kink_slopes)
    return SquaredLoss(problem) if family.has_sigma else Loss(problem)


class ApproximateLoss(SquaredLoss):
    """The least squares approximation of a loss about its own minimum ``x``."""

    def __init__(self, loss: Loss, x: np.ndarray, weights: np.ndarray | None) -> None:
        super().__init__(loss.problem)
        matrix, self.sizes = loss.problem.matrix, loss.sizes
        if weights is None:
            self.quadratic = loss.expansion(x)
        else:
            self.quadratic = DataQuadratic(matrix, weights, -weights * matrix.times(x), *loss.sizes)

    @override
    def minimised(self, x: np.ndarray) -> float:
        return float(x @ (self.quadratic.gradient(x) + self.quadratic.gradient(0 * x)) / 2)
