"""The compiled primal active-set method.

It minimises a quadratic, ridge terms, FATSO's squared norm and the piecewise-linear `Rows`:
Newton steps on a face, a line search that may cross corners, and one row released when its
multiplier leaves its interval.

See docs/mathematics.md, "The active-set method".
"""

from typing import NamedTuple

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.geometry.norms import AT_ORIGIN, net_curvature, net_weights
from fatso_pm.linalg import SINGULAR_PIVOT, TINY, add_multiple, cholesky, cholesky_solve, dot
from fatso_pm.solvers.faces import (
    ABOVE,
    BELOW,
    NO_INDEX,
    TIGHT,
    Face,
    Rows,
    build_face,
    expand,
    largest,
    multipliers,
    restrict,
    restrict_hessian,
)
from fatso_pm.solvers.line_search import Line, line_search

# The next three are shares of a typical gradient.
# A reduced gradient below this, some 50 roundings, marks the minimum on a face.
STATIONARY = 1e-14
# A multiplier this far outside its interval releases its row: clear of the error in that minimum.
RELEASE = 1e-12
# Below this Newton's method should converge fast, so a step that gains little has met rounding.
NEARLY_STATIONARY = 1e-7

# Such a step stalls if it keeps this share of the reduced gradient. More stalls finish a face.
STALL_SHARE = 0.5
MAX_STALLS = 2
# A multiplier that is out by this many times the reduced gradient will not come back on this face.
EARLY_RELEASE = 100
# A Cholesky factor is used again while each step keeps at most this share of the reduced gradient.
REFACTOR_SHARE = 0.02
# The share of a typical curvature that stands in for a diagonal entry of zero, in `cholesky`.
CURVATURE_FLOOR = 1e-2

# Roughly the operations of one iteration: a fixed number, and this many for each entry of the rows.
ITERATION_COST = 1e4
ENTRY_COST = 20.0
# One factorisation of a large face can use up any budget, and a call must get to check its steps.
LEAST_ITERATIONS = 8


class SmoothPart(NamedTuple):
    """What curves in the objective: a quadratic, ``l2 @ x**2 / 2`` and ``norm(fatso * x)**2 / 2``.

    Attributes
    ----------
    gram, slot : ndarray
        The quadratic's Hessian over some coordinates, and each coordinate's place there or -1.
    l2, fatso : ndarray
        Each coordinate's weights in the ridge and in FATSO.
    ratio : float
        FATSO's selectivity.
    """

    gram: np.ndarray
    slot: np.ndarray
    l2: np.ndarray
    fatso: np.ndarray
    ratio: float


@kernel()
def _sums(fatso: np.ndarray, x: np.ndarray) -> tuple[float, float]:
    """Return the sum of the sizes of ``fatso * x``, and the sum of its squares."""
    s1 = s2 = 0.0
    for j in range(len(x)):
        s1 += fatso[j] * abs(x[j])
        s2 += (fatso[j] * x[j]) ** 2
    return s1, s2


@kernel()
def add_slopes(rows: Rows, state: np.ndarray, gradient: np.ndarray, out: np.ndarray) -> None:
    """Add the slopes of the rows that are off their corners, and record them in ``out``."""
    for r in range(len(state)):
        slope = 0.0
        if state[r] == ABOVE:
            slope = rows.high[r]
        elif state[r] == BELOW:
            slope = rows.low[r]
        if slope == -np.inf:  # an equality that was released as dependent
            slope = 0.0
        out[r] = slope
        if slope != 0.0:
            for e in range(rows.indptr[r], rows.indptr[r + 1]):
                gradient[rows.indices[e]] += slope * rows.data[e]


@kernel()
def _smooth_gradient(
    smooth: SmoothPart,
    loss_gradient: np.ndarray,
    loss_change: np.ndarray,
    x: np.ndarray,
    state: np.ndarray,
    s1: float,
    s2: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the smooth part's gradient, and the L1 weight that FATSO puts on each coordinate.

    The quadratic's gradient is ``loss_gradient`` plus ``loss_change``, which is indexed by slot.
    """
    slot, fatso = smooth.slot, smooth.fatso
    net_l1, net_l2 = net_weights(s1, s2, smooth.ratio)
    gradient = np.zeros(len(x))
    l1 = np.empty(len(x))
    for j in range(len(x)):
        l1[j] = net_l1 * fatso[j]
        if slot[j] >= 0:
            ridge = smooth.l2[j] + net_l2 * fatso[j] ** 2
            gradient[j] = loss_gradient[j] + loss_change[slot[j]] + ridge * x[j] + l1[j] * state[j]
    return gradient, l1


@kernel()
def _worst_row(
    rows: Rows, state: np.ndarray, duals: np.ndarray, l1: np.ndarray, slot: np.ndarray
) -> tuple[int, float, int]:
    """Find the tight row whose multiplier lies furthest outside its interval.

    A coordinate's interval widens by its entry of ``l1``, to which binding balls add in place.
    Return the row, how far out it is, and the side to which it should be released.
    """
    q = len(l1)
    for r in range(q, len(state)):
        if rows.ball[r] and state[r] == TIGHT and duals[r] > 0:
            for e in range(rows.indptr[r], rows.indptr[r + 1]):
                l1[rows.indices[e]] += duals[r] * rows.data[e]
    worst, excess, side = NO_INDEX, 0.0, BELOW
    for r in range(len(state)):
        if state[r] != TIGHT or (r < q and slot[r] < 0):
            continue
        widening = l1[r] if r < q else 0.0
        too_high = duals[r] - rows.high[r] - widening
        too_low = rows.low[r] - widening - duals[r]
        if too_high > excess:
            worst, excess, side = r, too_high, ABOVE
        elif too_low > excess:
            worst, excess, side = r, too_low, BELOW
    return worst, excess, side


@kernel()
def _factor(
    face: Face, smooth: SmoothPart, x: np.ndarray, state: np.ndarray, floor: float
) -> np.ndarray:
    """Return the Cholesky factor of the Hessian on the face; `net_curvature` has FATSO's part."""
    fatso, ratio = smooth.fatso, smooth.ratio
    q = len(x)
    s1, s2 = _sums(fatso, x)
    if s1 > AT_ORIGIN:
        _, net_l2 = net_weights(s1, s2, ratio)
    else:
        net_l2 = (ratio - 1) / ratio  # its value along any axis
    diagonal, signs, values = np.empty(q), np.empty(q), np.empty(q)
    for j in range(q):
        diagonal[j] = smooth.l2[j] + net_l2 * fatso[j] ** 2
        signs[j] = fatso[j] * state[j]
        values[j] = fatso[j] ** 2 * x[j]
    hessian = restrict_hessian(face, smooth.gram, smooth.slot, diagonal)
    if largest(fatso) > 0:
        c0, c1, c2 = net_curvature(s1, s2, ratio)
        s, v = restrict(face, signs), restrict(face, values)
        for a in range(len(s)):
            add_multiple(hessian[a], c0 * s[a] + c1 * v[a], s, a + 1)
            add_multiple(hessian[a], c1 * s[a] + c2 * v[a], v, a + 1)
    cholesky(hessian, floor)
    return hessian


@kernel()
def _along(
    smooth: SmoothPart,
    x: np.ndarray,
    state: np.ndarray,
    step: np.ndarray,
    s1: float,
    s2: float,
    floor: float,
) -> Line:
    """Describe the smooth part along ``x + t * step``, given FATSO's sums at ``x``."""
    gram, slot, fatso = smooth.gram, smooth.slot, smooth.fatso
    q = len(x)
    gram_step = np.zeros(len(gram))
    s1_rate = cross = square = 0.0
    for j in range(q):
        if step[j] != 0.0:
            add_multiple(gram_step, step[j], gram[slot[j]], len(gram))
            s1_rate += fatso[j] * state[j] * step[j]
            cross += fatso[j] ** 2 * x[j] * step[j]
            square += (fatso[j] * step[j]) ** 2
    curvature = 0.0
    for j in range(q):
        if step[j] != 0.0:
            curvature += step[j] * (gram_step[slot[j]] + smooth.l2[j] * step[j])
    # A flat direction gets the least curvature that `cholesky` allows, so the step is finite.
    curvature = max(curvature, SINGULAR_PIVOT * floor * dot(step, step, q), TINY)
    return Line(
        curvature=curvature,
        s1=s1,
        s1_rate=s1_rate,
        s2=s2,
        cross=cross,
        square=square,
        ratio=smooth.ratio,
    )


@kernel(nogil=True)
def pivot(
    smooth: SmoothPart,
    loss_gradient: np.ndarray,
    rows: Rows,
    stops_at_zero: np.ndarray,
    x: np.ndarray,
    state: np.ndarray,
    slacks: np.ndarray,
    duals: np.ndarray,
    scale: float,
    curvature: float,
    budget: float,
    coarseness: float,
) -> bool:
    """Improve ``x``, ``state`` and ``duals`` in place; return whether they are optimal.

    Parameters
    ----------
    smooth : SmoothPart
        Coordinates outside its Gram matrix stay at zero.
    loss_gradient : ndarray
        The quadratic's gradient at the starting ``x``.
    rows : Rows
        The constraints, and the corners of the penalty and the loss.
    stops_at_zero : ndarray of bool
        The coordinates that a step may not carry across zero, as FATSO or a ball uses their signs.
    x : ndarray
        A feasible point.
    state, slacks, duals : ndarray
        For each row, its state, its made-up slack for breaking ties, and its multiplier.
    scale, curvature : float
        A typical gradient, and a typical diagonal entry of the Hessian.
    budget : float
        The call returns after about this many operations, so that Python can handle an interrupt.
    coarseness : float
        Tolerances are relative to ``scale`` plus this share of the gradient's largest entry.
    """
    gram, slot = smooth.gram, smooth.slot
    q, k = len(x), len(gram)
    floor = CURVATURE_FLOOR * curvature
    # How the quadratic's gradient has changed between the starting point and ``last_x``.
    loss_change = np.zeros(k)
    last_x = x.copy()
    face = build_face(rows, state, x)
    factor = np.zeros((0, 0))
    factored = False
    last_residual = np.inf
    stalls = 0
    just_released = False
    # After an early release the point must move before the next one, or the method could cycle.
    may_release_early = True
    iterations = 0
    while budget > 0 or iterations < LEAST_ITERATIONS:
        iterations += 1
        budget -= ITERATION_COST + ENTRY_COST * len(rows.data)
        for j in range(q):
            if x[j] != last_x[j] and slot[j] >= 0:
                add_multiple(loss_change, x[j] - last_x[j], gram[slot[j]], k)
                last_x[j] = x[j]
        s1, s2 = _sums(smooth.fatso, x)
        gradient, l1 = _smooth_gradient(smooth, loss_gradient, loss_change, x, state, s1, s2)
        add_slopes(rows, state, gradient, duals)
        size = scale + coarseness * largest(gradient)
        reduced_gradient = restrict(face, gradient)
        residual = largest(reduced_gradient)

        # Release a row, or stop if the point is stationary and no multiplier is out of range.
        if not just_released:
            if STALL_SHARE * last_residual < residual < NEARLY_STATIONARY * size:
                stalls += 1
            stationary = residual <= STATIONARY * size or stalls > MAX_STALLS
            multipliers(face, rows, state, gradient, duals)
            worst, excess, side = _worst_row(rows, state, duals, l1, slot)
            early = may_release_early and residual < excess / EARLY_RELEASE
            if excess > RELEASE * size and (stationary or early):
                state[worst] = side
                slacks[worst] = 0.0
                face = build_face(rows, state, x)
                factored = False
                just_released = True
                may_release_early = stationary
                continue
            if stationary:
                return True

        # Take a Newton step on the face.
        if not factored or residual > REFACTOR_SHARE * last_residual:
            factor = _factor(face, smooth, x, state, floor)
            factored = True
            budget -= len(factor) ** 3 / 3 + k * k
        ascent = cholesky_solve(factor, reduced_gradient)
        slope = -dot(ascent, reduced_gradient, len(ascent))
        step = expand(face, -ascent)
        line = _along(smooth, x, state, step, s1, s2, floor)
        length, changed = line_search(rows, state, x, step, slope, line, stops_at_zero, slacks)
        add_multiple(x, length, step, q)
        if length != 0.0:
            may_release_early = True
        last_residual = residual
        just_released = False
        if changed:
            face = build_face(rows, state, x)
            factored = False
            last_residual = np.inf
            stalls = 0
    return False
