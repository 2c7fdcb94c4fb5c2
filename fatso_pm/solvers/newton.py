"""Smooth losses reach the solver core through damped Newton steps.

See docs/mathematics.md, "Damped Newton steps".
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fatso_pm.errors import ConvergenceError
from fatso_pm.penalty import Penalty
from fatso_pm.solvers.core import Solver
from fatso_pm.solvers.polyhedral import ACCEPTED, CANCELLATION, TARGET, Solution
from fatso_pm.solvers.quadratic import Quadratic

EPSILON = np.finfo(float).eps
MAX_STEPS = 300
# Damping is a share of the loss's typical curvature. A failed step multiplies it by the factor, to
# at least the first value; a good one divides it, or ends it if it is negligible.
DAMPING_FACTOR = 10
FIRST_DAMPING = 1e-4
NEGLIGIBLE_DAMPING = 1e-7
# Damping beyond this makes a quadratic well conditioned, so more cannot help the core to solve it.
FULL_DAMPING = 1
# A step may raise the objective by this share of its size, which is some 500 roundings.
VALUE_ROUNDING = 1e-13
# The last step changes the gradient by so little that it adds nothing to the core's own residual.
CONVERGED = TARGET / 100
# A step below this share of the point's size changes the objective by its square: by rounding.
SMALL_STEP = 1e-7
# Such a step has stalled if it keeps this share of the residual.
STALL_SHARE = 0.5


def _cancellation(quadratic: Quadratic, penalty: Penalty, k: float, x: np.ndarray) -> float:
    """Return the objective's rounding from terms that cancel: collinear columns, or fused ties."""
    terms = quadratic.scale * np.abs(x).sum()
    if penalty.differences is not None:
        terms += k * (abs(penalty.differences) @ np.abs(x)).sum()
    return EPSILON * terms


def _residual(quadratic: Quadratic, x: np.ndarray, new_x: np.ndarray, damping: float) -> float:
    """Return a step's relative change in the gradient, which bounds the expansion's error."""
    new_gradient = quadratic.gradient(new_x)
    change = np.abs(new_gradient - quadratic.gradient(x)).max()
    # Under heavy damping a step can round to nothing, which proves nothing.
    change += EPSILON * damping * quadratic.curvature * np.abs(x).max()
    largest_term = quadratic.largest_term(x) / (1 + damping)
    scale = quadratic.scale + np.abs(new_gradient).max() + CANCELLATION * largest_term
    return float(change / scale)


def minimise(
    solver: Solver,
    loss: Callable[[np.ndarray], float],
    model: Callable[[np.ndarray, float], Quadratic],
    k: float,
    start: np.ndarray | Solution,
    too_far: Callable[[np.ndarray, np.ndarray], bool] = lambda old, new: False,
) -> Solution:
    """Minimise ``loss + k * penalty`` from a feasible start at which the loss is finite.

    ``model(x, damping)`` is the loss's quadratic expansion at ``x``, with ``damping`` times a
    typical curvature added to its Hessian.

    A step that fails is taken again with more damping rather than shortened, so that every
    iterate is an exact solution of the core, with its zeros, and lies in the set. A step also
    fails if it goes ``too_far``, to a point where the loss cannot be expanded.
    """

    def objective(x: np.ndarray) -> float:
        return loss(x) + k * solver.penalty.value(x)

    x = start.x if isinstance(start, Solution) else start
    value = objective(x)
    if not np.isfinite(value):
        raise ConvergenceError(
            "The loss overflows wherever the rules were found to hold. Check their units."
        )
    damping = 0.0
    last_residual = np.inf
    for _ in range(MAX_STEPS):
        quadratic = model(x, damping)
        try:
            solution = solver.solve(quadratic, k, start)
            new_value = np.inf if too_far(x, solution.x) else objective(solution.x)
        except ConvergenceError:
            if damping > FULL_DAMPING:
                raise
            new_value = np.inf
        rounding = VALUE_ROUNDING * (abs(value) + quadratic.curvature)
        if not new_value <= value + rounding + _cancellation(quadratic, solver.penalty, k, x):
            damping = max(FIRST_DAMPING, DAMPING_FACTOR * damping)
            continue
        residual = _residual(quadratic, x, solution.x, damping)
        small_step = np.abs(solution.x - x).max() <= SMALL_STEP * (1 + np.abs(x).max())
        stalled = small_step and residual > STALL_SHARE * last_residual
        if residual <= CONVERGED or (stalled and residual <= ACCEPTED):
            return replace(solution, optimality=max(solution.optimality, residual))
        start = solution
        x = solution.x
        value = new_value
        last_residual = residual
        damping = damping / DAMPING_FACTOR if damping > NEGLIGIBLE_DAMPING else 0.0
    raise ConvergenceError(f"Newton's method did not converge in {MAX_STEPS} steps.")
