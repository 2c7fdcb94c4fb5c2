"""Finish a mode whose last steps change the loss by less than rounding.

On separated data, a bound is all that stops a coefficient, but Newton's method loses sight of the
loss long before it gets there. The rows that are fitted almost perfectly then have the last word:
among the moves that the other rows cannot see, the mode minimises the log of their summed loss.
"""

from dataclasses import replace

import numpy as np
from scipy import special

from fatso_pm.errors import ConvergenceError
from fatso_pm.solvers import newton
from fatso_pm.solvers.core import Solver
from fatso_pm.solvers.directions import Rays, free_basis, unseen_space, within
from fatso_pm.solvers.existence import unpenalised
from fatso_pm.solvers.losses import Loss
from fatso_pm.solvers.margins import Margins
from fatso_pm.solvers.polyhedral import Solution
from fatso_pm.solvers.quadratic import MAX_GRAM, DataQuadratic, Quadratic

# Newton's method resolves a force to 1e-13 of the usual one, and so this share to three digits.
LOG_NEGLIGIBLE = np.log(1e-10)


class _LogTail:
    """The log of the summed loss of the ``saturated`` margins, smoothed by a ``temperature``."""

    def __init__(self, margins: Margins, saturated: np.ndarray) -> None:
        self.margins, self.saturated = margins, saturated
        self.operator = margins.operator[saturated]
        self.temperature, self.latest = 1.0, np.zeros(0)

    def terms(self, x: np.ndarray) -> list[np.ndarray]:
        return [part[self.saturated] / self.temperature for part in self.margins.log_tails(x)]

    def value(self, x: np.ndarray) -> float:
        return float(special.logsumexp(self.terms(x)[0]))

    def expansion(self, x: np.ndarray, damping: float) -> Quadratic:
        """Expand with each log loss taken as linear, which keeps the quadratic convex."""
        (logs, slopes), self.latest = self.terms(x), x
        shares, operator, matrix = special.softmax(logs), self.operator, self.margins.matrix
        gradient, scale = shares * slopes, float(-shares @ slopes)
        diagonal = gradient * slopes + damping * scale**2 / len(logs)

        def weigh(eta: np.ndarray) -> np.ndarray:
            moves = operator @ eta
            centre = np.multiply.outer(gradient, gradient @ moves)
            return operator.T @ ((diagonal * moves.T).T - centre)

        base = operator.T @ gradient - weigh(matrix.times(x))
        return DataQuadratic(matrix, weigh, base, scale * (1 + np.abs(x).max()), scale**2)

    def minimise(self, solver: Solver, k: float, x: np.ndarray) -> np.ndarray:
        try:
            return newton.minimise(solver, self.value, self.expansion, k, x).x
        except ConvergenceError:
            x = self.latest
        # Among huge logs the sum is nearly a maximum, with corners that stall Newton's method.
        for power in range(int(np.log10(1 + abs(self.value(x)))), -1, -1):
            self.temperature = 10.0**power
            x = newton.minimise(solver, self.value, self.expansion, k, x).x
        return x


def finish(loss: Loss, solver: Solver, k: float, solution: Solution) -> Solution:
    """Move a minimum along the directions that only saturated rows can see."""
    x = solution.x
    moving, fixed = unpenalised(solver.penalty, k)
    if not (moving & solver.rules.involved).any() or moving.sum() > MAX_GRAM:
        return solution
    margins = Margins(loss.problem)
    cutoff = np.log(loss.sizes[0]) + LOG_NEGLIGIBLE
    saturated = ~margins.pinned & (margins.log_tails(x)[0] < cutoff)
    if not saturated.any():
        return solution
    basis = free_basis(moving, fixed)
    unseen = unseen_space(margins, basis).shape[1]
    try:
        while (space := unseen_space(margins, basis, ~saturated)).shape[1] > unseen:
            if Rays(solver.rules, x, moving, fixed).separating(margins) is not None:
                return solution  # there is no mode to reach, as `Mode.checked` will say
            stage = Solver(solver.rules & within(space, x), solver.penalty)
            x = _LogTail(margins, saturated).minimise(stage, k, x)
            logs = margins.log_tails(x)[0]
            saturated = saturated & (logs < logs[saturated].max() + LOG_NEGLIGIBLE)
        if x is solution.x:
            return solution
        # With its curvature restored, the whole problem verifies the point without moving it.
        final = solver.solve(loss.expansion(x, damping=1.0), k, x)
    except ConvergenceError:
        return solution
    moved = float(np.abs(final.x - x).max() / (1 + np.abs(x).max()))
    return replace(final, optimality=max(final.optimality, moved))
