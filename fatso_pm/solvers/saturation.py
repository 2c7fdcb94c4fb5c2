"""Finish a mode whose last steps change the loss by less than rounding.

On separated data, a bound is all that stops a coefficient, but Newton's method loses sight of the
loss long before it gets there. The rows that are fitted almost perfectly then have the last word:
among the moves that the other rows cannot see, the mode minimises the log of their summed loss.

See docs/mathematics.md, "Separated data".
"""

from dataclasses import replace

import numpy as np
from scipy import special

from fatso_pm.errors import ConvergenceError
from fatso_pm.solvers import newton
from fatso_pm.solvers.core import Solver
from fatso_pm.solvers.directions import Rays, free_basis, null_space, within
from fatso_pm.solvers.existence import unpenalised
from fatso_pm.solvers.losses import Loss
from fatso_pm.solvers.margins import Margins
from fatso_pm.solvers.polyhedral import Solution
from fatso_pm.solvers.quadratic import MAX_GRAM, DataQuadratic, Quadratic

# Newton's method resolves 1e-13 of a typical gradient, and so this share to three digits.
LOG_NEGLIGIBLE = np.log(1e-10)


class _LogTail:
    """The log of the summed loss of the ``saturated`` margins, smoothed by a ``temperature``."""

    def __init__(self, margins: Margins, saturated: np.ndarray) -> None:
        self.margins = margins
        self.saturated = saturated
        self.operator = margins.operator[saturated]
        self.temperature = 1.0
        self.last_expanded = np.zeros(0)

    def log_losses(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each margin's log loss and its slope, both divided by the temperature."""
        logs, slopes = self.margins.log_tails(x)
        return logs[self.saturated] / self.temperature, slopes[self.saturated] / self.temperature

    def value(self, x: np.ndarray) -> float:
        logs, _ = self.log_losses(x)
        return float(special.logsumexp(logs))

    def expansion(self, x: np.ndarray, damping: float) -> Quadratic:
        """Expand with each log loss taken as linear, which keeps the quadratic convex.

        In the margins, the gradient is ``g = softmax(logs) * slopes`` and the Hessian is
        ``diag(g * slopes) - g g'``.
        """
        logs, slopes = self.log_losses(x)
        self.last_expanded = x
        operator, matrix = self.operator, self.margins.matrix
        shares = special.softmax(logs)
        gradient = shares * slopes
        mean_slope = float(-shares @ slopes)
        diagonal = gradient * slopes + damping * mean_slope**2 / len(logs)

        def weigh(eta: np.ndarray) -> np.ndarray:
            moves = operator @ eta
            rank_one = np.multiply.outer(gradient, gradient @ moves)
            return operator.T @ ((diagonal * moves.T).T - rank_one)

        base = operator.T @ gradient - weigh(matrix.times(x))
        scale = mean_slope * (1 + np.abs(x).max())
        return DataQuadratic(matrix, weigh, base, scale, curvature=mean_slope**2)

    def minimise(self, solver: Solver, k: float, x: np.ndarray) -> np.ndarray:
        """Minimise directly or, if that fails, at temperatures that fall tenfold down to 1."""
        try:
            return newton.minimise(solver, self.value, self.expansion, k, x).x
        except ConvergenceError:
            x = self.last_expanded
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
    typical_gradient, _ = loss.sizes
    logs, _ = margins.log_tails(x)
    saturated = ~margins.pinned & (logs < np.log(typical_gradient) + LOG_NEGLIGIBLE)
    if not saturated.any():
        return solution
    basis = free_basis(moving, fixed)
    nullity = null_space(margins, basis).shape[1]
    try:
        # Each stage settles the largest of the remaining losses, which then count as seen.
        while (space := null_space(margins, basis, ~saturated)).shape[1] > nullity:
            if Rays(solver.rules, x, moving, fixed).separating(margins) is not None:
                return solution  # there is no mode to reach, as `Mode.checked` will say
            stage = Solver(solver.rules & within(space, x), solver.penalty)
            x = _LogTail(margins, saturated).minimise(stage, k, x)
            logs, _ = margins.log_tails(x)
            saturated = saturated & (logs < logs[saturated].max() + LOG_NEGLIGIBLE)
        if x is solution.x:
            return solution
        # With its curvature restored, the whole problem verifies the point without moving it.
        final = solver.solve(loss.expansion(x, damping=1.0), k, x)
    except ConvergenceError:
        return solution
    moved = float(np.abs(final.x - x).max() / (1 + np.abs(x).max()))
    return replace(final, optimality=max(final.optimality, moved))
