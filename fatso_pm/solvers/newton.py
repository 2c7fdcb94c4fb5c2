"""Smooth losses reach the solver core through damped Newton steps."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fatso_pm.errors import ConvergenceError
from fatso_pm.solvers.core import Solver
from fatso_pm.solvers.polyhedral import ACCEPTED, CANCELLATION, TARGET, Solution
from fatso_pm.solvers.quadratic import Quadratic


def minimise(
    solver: Solver,
    loss: Callable[[np.ndarray], float],
    model: Callable[[np.ndarray, float], Quadratic],
    k: float,
    start: np.ndarray | Solution,
    too_far: Callable[[np.ndarray, np.ndarray], bool] = lambda old, new: False,
) -> Solution:
    """Minimise ``loss + k * penalty`` from a feasible start at which the loss is finite.

    ``model(x, damping)`` is the loss's quadratic expansion at ``x``, made stiffer by ``damping``.
    A step that fails is taken again with more damping rather than shortened, so that every
    iterate is an exact solution of the core, with its zeros, and lies in the set. A step also
    fails if it goes ``too_far``, to a point where the loss cannot be expanded.
    """

    def objective(x: np.ndarray) -> float:
        return loss(x) + k * solver.penalty.value(x)

    x = start.x if isinstance(start, Solution) else start
    value, damping, previous = objective(x), 0.0, np.inf
    if not np.isfinite(value):
        raise ConvergenceError(
            "The loss overflows wherever the rules were found to hold. Check their units."
        )
    for _ in range(300):
        quadratic = model(x, damping)
        try:
            solution = solver.solve(quadratic, k, start)
            new = np.inf if too_far(x, solution.x) else objective(solution.x)
        except ConvergenceError:
            if damping > 1:
                raise
            new = np.inf
        # Terms that cancel add their own rounding: collinear columns, or tied fused coefficients.
        terms = quadratic.scale * np.abs(x).sum()
        if solver.penalty.differences is not None:
            terms += k * (abs(solver.penalty.differences) @ np.abs(x)).sum()
        cancelled = np.finfo(float).eps * terms
        if not new <= value + 1e-13 * (abs(value) + quadratic.curvature) + cancelled:
            damping = max(1e-4, 10 * damping)
            continue
        # The step, in units of the gradient, bounds the error of the expansion's conditions.
        step = solution.x - x
        after = quadratic.gradient(solution.x)
        force = np.abs(after - quadratic.gradient(x)).max()
        # Under heavy damping a step can round to nothing, which proves nothing.
        force += np.finfo(float).eps * damping * quadratic.curvature * np.abs(x).max()
        term = quadratic.largest_term(x) / (1 + damping)
        residual = force / (quadratic.scale + np.abs(after).max() + CANCELLATION * term)
        settled = np.abs(step).max() <= 1e-7 * (1 + np.abs(x).max())
        if residual <= TARGET / 100 or (
            settled and residual <= ACCEPTED and residual > previous / 2
        ):
            return replace(solution, optimality=max(solution.optimality, float(residual)))
        x, start, value, previous = solution.x, solution, new, residual
        damping = damping / 10 if damping > 1e-7 else 0.0
    raise ConvergenceError("Newton's method did not converge in 300 steps.")
