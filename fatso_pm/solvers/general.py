"""Newton's method for a function with corners, through the solver core.

The objective is smooth but for terms ``weights @ abs(residuals)``. It has the methods ``value``,
``residuals``, ``residual_jacobian`` and ``slopes``, which gives the gradient and those weights at
fixed signs. Each coordinate is measured in a unit of about its conditional posterior sd.

See docs/mathematics.md, "Damped Newton steps".
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.errors import ConvergenceError
from fatso_pm.penalty import Penalty
from fatso_pm.solvers.core import Solver
from fatso_pm.solvers.polyhedral import Hinges
from fatso_pm.solvers.quadratic import DenseQuadratic

MAX_STEPS = 300
# Until a curvature is known, a coordinate's unit is this share of its size, and at least so much.
FIRST_UNIT_SHARE = 1e-2
LEAST_FIRST_UNIT = 1e-3
# Central differences are best at a step near the cube root of the rounding, in units.
DIFFERENCE_STEP = 1e-5
# For that step a unit is at least this share of the coordinate, so the step survives addition.
LEAST_UNIT_SHARE = 1e-4
# A curvature sets a unit only if it is above the noise of those differences, in the current units,
# and large enough that the unit's square is far from overflow.
CURVATURE_NOISE = 1e-9
LEAST_CURVATURE = 1e-200
# A corner is at zero if its offset is below this share of its terms' sizes: some 50 roundings.
OFFSET_ROUNDING = 1e-14

# Damping is added to a Hessian whose diagonal is near 1. A failed step multiplies it by the factor,
# to at least the first value; a good one divides it, or ends it if it is negligible.
DAMPING_FACTOR = 5
FIRST_DAMPING = 1e-3
NEGLIGIBLE_DAMPING = 1e-4
# Beyond this damping no step can move the point.
MAX_DAMPING = 1e30
# This much is always added, so that a flat direction has a minimum.
RIDGE = 1e-12
# A step may raise the objective by this share of its size, which is some 500 roundings.
VALUE_ROUNDING = 1e-13
# A step below this share of the point's size, a few roundings, may be lost when it is added.
LOST_STEP = 1e-15
# Within this factor of the tolerance, a step that keeps this share of the residual is the last.
NEAR_TOLERANCE = 1e3
STALL_SHARE = 0.5


class Result(NamedTuple):
    """Where the method stopped. ``step`` is its last move; ``optimality`` is in posterior sds."""

    x: np.ndarray
    step: np.ndarray
    optimality: float


def _hessian(
    objective: Any, x: np.ndarray, signs: np.ndarray, units: np.ndarray, rules: ConstraintSet
) -> np.ndarray:
    """Difference the gradient with the corners' signs held fixed, staying within the bounds."""
    lower, upper = rules.box
    steps = DIFFERENCE_STEP * np.maximum(units, LEAST_UNIT_SHARE * np.abs(x))
    columns = []
    for j, step in enumerate(steps):
        ends = np.clip([x[j] - step, x[j] + step], lower[j], upper[j])
        low, high = (
            objective.slopes(np.r_[x[:j], end, x[j + 1 :]], signs).gradient for end in ends
        )
        columns.append((high - low) / (np.ptp(ends) or 1.0))
    hessian = np.nan_to_num(columns, posinf=0.0, neginf=0.0)
    return (hessian + hessian.T) / 2


def _corners(
    rows: sparse.csr_array, constants: np.ndarray, weights: np.ndarray
) -> tuple[Penalty, Hinges | None]:
    """Write ``weights @ abs(rows @ x + constants)`` as an L1 penalty and hinges."""
    size = rows.shape[1]
    widths = np.diff(rows.indptr)
    at_zero = (widths == 1) & (constants == 0)
    l1 = np.zeros(size) + np.where(at_zero, weights, 0.0) @ abs(rows)
    penalty = replace(Penalty.none(size), l1=l1)
    rest = np.flatnonzero(~at_zero & (weights > 0) & (widths > 0))
    if not len(rest):
        return penalty, None
    return penalty, Hinges(rows[rest], -constants[rest], -weights[rest], weights[rest])


def _new_units(hessian: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Return the powers of two nearest to ``curvature**-0.5``, or to ``units`` if it is unknown."""
    curvature = np.abs(np.diag(hessian))
    known = (curvature > LEAST_CURVATURE) & (curvature * units**2 > CURVATURE_NOISE)
    sd = np.where(known, np.maximum(curvature, LEAST_CURVATURE) ** -0.5, units)
    return 2.0 ** np.round(np.log2(sd))


class _Expansion(NamedTuple):
    """A convex model of the objective in ``x / units``; ``solver`` holds its corners and rules."""

    units: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray
    solver: Solver


def _expand(
    objective: Any, rules: ConstraintSet, x: np.ndarray, units: np.ndarray
) -> _Expansion | None:
    """Expand the objective at ``x`` in updated units, unless its gradient there is not finite."""
    residuals = objective.residuals(x)
    signs = np.sign(residuals)
    rows = objective.residual_jacobian(x, len(residuals))
    gradient, weights = objective.slopes(x, signs)
    if not np.isfinite(gradient).all():
        return None
    # A corner of negative weight is concave, so it stays in the smooth part.
    weights = np.maximum(weights, 0)
    constants = residuals - rows @ x
    constants[np.abs(constants) <= OFFSET_ROUNDING * (abs(rows) @ np.abs(x))] = 0.0
    hessian = _hessian(objective, x, signs, units, rules)
    units = _new_units(hessian, units)
    values, axes = np.linalg.eigh(hessian * np.outer(units, units))
    penalty, hinges = _corners((rows * units).tocsr(), constants, weights)
    return _Expansion(
        units=units,
        gradient=units * (gradient - (weights * signs) @ rows),
        hessian=axes * np.abs(values) @ axes.T,
        solver=Solver(rules.in_units(units), penalty, hinges),
    )


def minimise(objective: Any, rules: ConstraintSet, x: np.ndarray, tolerance: float) -> Result:
    """Minimise from a feasible ``x``; see `Objective` for what ``objective`` provides.

    Each step solves the second-order expansion exactly, with the corners and the rules intact, in
    units of the curvature. Those are powers of two, so that zeros, bounds and ties survive.
    """
    value = objective.value(x)
    units = np.maximum(FIRST_UNIT_SHARE * np.abs(x), LEAST_FIRST_UNIT)
    damping = 0.0
    result = Result(x, np.zeros(len(x)), np.inf)
    for _ in range(MAX_STEPS):
        expansion = _expand(objective, rules, x, units)
        if expansion is None:
            break
        units = expansion.units
        u = x / units
        while damping < MAX_DAMPING:
            hessian = expansion.hessian + (damping + RIDGE) * np.eye(len(x))
            linear = expansion.gradient - hessian @ u
            model = DenseQuadratic(hessian, linear, scale=1.0, curvature=1.0)
            try:
                solution = expansion.solver.solve(model, k=1.0, start=u)
                new_value = objective.value(units * solution.x)
            except ConvergenceError:
                new_value = np.inf
            if -np.inf < new_value <= value + VALUE_ROUNDING * (1 + abs(value)):
                break
            damping = max(FIRST_DAMPING, DAMPING_FACTOR * damping)
        else:
            break
        optimality = max(np.abs(hessian @ (solution.x - u)).max(), solution.optimality)
        # Under heavy damping a step can round to nothing, which proves nothing.
        optimality += LOST_STEP * damping * np.abs(u).max()
        stalled = optimality > STALL_SHARE * result.optimality
        result = Result(units * solution.x, units * solution.x - x, optimality)
        if optimality <= tolerance or (stalled and optimality <= NEAR_TOLERANCE * tolerance):
            break
        x = result.x
        value = new_value
        damping = damping / DAMPING_FACTOR if damping > NEGLIGIBLE_DAMPING else 0.0
    return result
