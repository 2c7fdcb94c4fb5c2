"""Modes with more non-zero coefficients than a Gram matrix can hold, under bounds only.

See docs/mathematics.md, "Coordinate descent".
"""

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from fatso_pm.penalty import Penalty
from fatso_pm.solvers.descent import VALUE_ROUNDING, coordinate_terms, descend_columns
from fatso_pm.solvers.quadratic import DataQuadratic

MAX_ROUNDS = 500
SWEEPS_PER_ROUND = 8
# This share of a typical curvature keeps the Hessian positive definite when p > n.
RIDGE = 1e-11
# Conjugate gradients cut the gradient to this share, so a few rounds on one face reach rounding.
CG_TOLERANCE = 1e-5
MAX_CG_STEPS = 500
# The penalty is balanced at a residual of this share of its largest slope.
BALANCED, MAX_STALLS = 1e-8, 2
# A step is halved down to a millionth of its length.
STEP_LENGTHS = 0.5 ** np.arange(20)


def box_residual(
    gradient: np.ndarray, x: np.ndarray, l1: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> np.ndarray:
    """Return how fast each coordinate alone could lower the objective, within its bounds."""
    slope_up = np.where(x < upper, gradient + np.where(x < 0, -l1, l1), 0.0)
    slope_down = np.where(x > lower, -gradient + np.where(x > 0, -l1, l1), 0.0)
    return np.maximum(-np.minimum(slope_up, slope_down), 0.0)


def _newton_step(
    quadratic: DataQuadratic, penalty: Penalty, x: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> np.ndarray:
    """Take a conjugate-gradient Newton step on the face of ``x``, cut off at corners."""
    matrix, kinked = quadratic.matrix, penalty.kinked
    lower = np.where(kinked & (x >= 0), np.maximum(lower, 0), lower)
    upper = np.where(kinked & (x <= 0), np.minimum(upper, 0), upper)
    free = (lower < x) & (x < upper)
    diagonal, vectors, core = penalty.hessian(x)
    l1, _ = penalty.net(x)
    loss_gradient = quadratic.gradient(x)
    gradient = np.where(free, loss_gradient + l1 * np.sign(x) + diagonal * x, 0.0)

    def loss_hessian(v: np.ndarray) -> np.ndarray:
        return matrix.transpose_times(quadratic.weigh(matrix.times(v)))

    def hessian(v: np.ndarray) -> np.ndarray:
        ridge = diagonal + RIDGE * quadratic.curvature
        return np.where(free, loss_hessian(v) + ridge * v + vectors @ (core @ (v @ vectors)), 0.0)

    operator = LinearOperator((len(x), len(x)), hessian, dtype=float)
    step, _ = cg(operator, -gradient, rtol=CG_TOLERANCE, maxiter=MAX_CG_STEPS)
    old_penalty = penalty.value(x)
    for length in STEP_LENGTHS:
        new = np.clip(x + length * step, lower, upper)
        loss_change = (new - x) @ (loss_gradient + loss_hessian(new - x) / 2)
        if loss_change + penalty.value(new) - old_penalty <= VALUE_ROUNDING * old_penalty:
            return new
    return x


def solve_wide(
    quadratic: DataQuadratic,
    penalty: Penalty,
    lower: np.ndarray,
    upper: np.ndarray,
    x: np.ndarray,
    tolerance: float,
) -> np.ndarray:
    """Alternate coordinate descent, which finds the face, with Newton steps, which finish it.

    Go on until no `box_residual` exceeds ``tolerance``. Along directions that the data do not see,
    only the penalty pulls. So if that is faint, go on until it is balanced too, or rounding
    ends the progress. The start ``x`` is overwritten.
    """
    matrix = quadratic.matrix
    terms = coordinate_terms(penalty, lower, upper)
    # A plain ridge needs no sweeps, which would only stray where the data do not see.
    has_faces = penalty.kinked.any() or np.isfinite([lower, upper]).any()
    least, stalls = np.inf, 0
    for _ in range(MAX_ROUNDS):
        if has_faces:
            descend_columns(
                columns=matrix.by_column,
                weights=quadratic.weights,
                slopes=quadratic.base + quadratic.weigh(matrix.times(x)),
                x=x,
                terms=terms,
                ratio=penalty.ratio,
                sums=np.array(penalty.sums(x)),
                sweeps=SWEEPS_PER_ROUND,
            )
        x = _newton_step(quadratic, penalty, x, lower, upper)
        l1, l2 = penalty.net(x)
        residual = box_residual(quadratic.gradient(x) + l2 * x, x, l1, lower, upper).max()
        if residual <= tolerance:
            stalls += residual > least / 2
            least = min(least, residual)
            if residual <= BALANCED * (l1 + l2 * np.abs(x)).max() or stalls > MAX_STALLS:
                break
    return x
