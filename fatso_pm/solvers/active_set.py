"""The compiled primal active-set method.

It minimises a quadratic, ridge terms, FATSO's squared norm and the piecewise-linear `Rows`:
Newton steps on a face, an exact line search that may cross corners, and one row released when its
multiplier leaves its interval. Where many rows meet, made-up infinitesimal slacks order the ties
(Wolfe's rule), so the method does not cycle.
"""

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.geometry.norms import net_curvature, net_weights
from fatso_pm.linalg import add_multiple, cholesky, cholesky_solve, dot
from fatso_pm.solvers.faces import (
    ABOVE,
    ABSENT,
    BELOW,
    TIGHT,
    Face,
    Rows,
    build_face,
    expand,
    largest,
    multipliers,
    product,
    restrict,
    restrict_hessian,
)

INFINITESIMAL = 1e-150
STATIONARY = 1e-14
RELEASE = 1e-12


@kernel()
def _sums(fatso: np.ndarray, x: np.ndarray) -> tuple[float, float]:
    s1 = s2 = 0.0
    for j in range(len(x)):
        s1 += fatso[j] * abs(x[j])
        s2 += (fatso[j] * x[j]) ** 2
    return s1, s2


@kernel()
def add_slopes(rows: Rows, state: np.ndarray, gradient: np.ndarray, out: np.ndarray) -> None:
    """Add the slopes of the rows that are off their corners, and record them in ``out``."""
    for r in range(len(state)):
        slope = rows.high[r] if state[r] == ABOVE else rows.low[r] if state[r] == BELOW else 0.0
        out[r] = slope if slope != -np.inf else 0.0
        if out[r] != 0.0:
            for e in range(rows.indptr[r], rows.indptr[r + 1]):
                gradient[rows.indices[e]] += slope * rows.data[e]


@kernel()
def _worst_row(
    rows: Rows, state: np.ndarray, duals: np.ndarray, extra: np.ndarray, slot: np.ndarray
) -> tuple[int, float, int]:
    """Find the tight row whose multiplier is furthest out; ``extra`` widens the corners."""
    q = len(extra)
    for r in range(q, len(state)):
        if rows.ball[r] and state[r] == TIGHT and duals[r] > 0:
            for e in range(rows.indptr[r], rows.indptr[r + 1]):
                extra[rows.indices[e]] += duals[r] * rows.data[e]
    worst, excess, side = -1, 0.0, BELOW
    for r in range(len(state)):
        if state[r] != TIGHT or (r < q and slot[r] < 0):
            continue
        wider = extra[r] if r < q else 0.0
        if duals[r] - rows.high[r] - wider > excess:
            worst, excess, side = r, duals[r] - rows.high[r] - wider, ABOVE
        elif rows.low[r] - wider - duals[r] > excess:
            worst, excess, side = r, rows.low[r] - wider - duals[r], BELOW
    return worst, excess, side


@kernel()
def _factor(
    face: Face,
    gram: np.ndarray,
    slot: np.ndarray,
    l2: np.ndarray,
    fatso: np.ndarray,
    ratio: float,
    x: np.ndarray,
    state: np.ndarray,
    floor: float,
) -> np.ndarray:
    """Return the Cholesky factor of the Hessian on the face."""
    q = len(x)
    s1, s2 = _sums(fatso, x)
    ridge = net_weights(s1, s2, ratio)[1] if s1 > 1e-100 else (ratio - 1) / ratio
    diagonal, signs, values = np.empty(q), np.empty(q), np.empty(q)
    for j in range(q):
        diagonal[j] = l2[j] + ridge * fatso[j] ** 2
        signs[j], values[j] = fatso[j] * state[j], fatso[j] ** 2 * x[j]
    hessian = restrict_hessian(face, gram, slot, diagonal)
    if largest(fatso) > 0:
        c0, c1, c2 = net_curvature(s1, s2, ratio)
        s, v = restrict(face, signs), restrict(face, values)
        for a in range(len(s)):
            add_multiple(hessian[a], c0 * s[a] + c1 * v[a], s, a + 1)
            add_multiple(hessian[a], c1 * s[a] + c2 * v[a], v, a + 1)
    cholesky(hessian, floor)
    return hessian


@kernel()
def _slope(line: tuple, t: float) -> float:
    """Return the change in the smooth part's slope between 0 and ``t`` along a line."""
    curvature, s1, s2, rate, cross, square, ratio = line
    if square == 0.0:
        return curvature * t
    l1, l2 = net_weights(s1, s2, ratio)
    m1, m2 = net_weights(s1 + t * rate, s2 + t * (2 * cross + t * square), ratio)
    return curvature * t + (m1 - l1) * rate + (m2 - l2) * cross + m2 * t * square


@kernel()
def _minimum(line: tuple, slope: float, low: float, high: float) -> float:
    """Find where the slope, ``slope`` at the start, reaches zero within ``[low, high]``."""
    if line[5] == 0.0:
        return min(max(-slope / line[0], low), high)
    if low < 1.0 < high and abs(slope + _slope(line, 1.0)) < -0.1 * slope:
        return 1.0
    top = min(high, max(2.0 * low, 1.0))
    while top < min(high, 1e100) and slope + _slope(line, top) < 0:
        low, top = top, min(high, 4.0 * top)
    for _ in range(100):
        middle = (low + top) / 2
        if slope + _slope(line, middle) < 0:
            low = middle
        else:
            top = middle
        if top - low < 1e-3 * top:
            break
    return (low + top) / 2


@kernel()
def _line_search(
    rows: Rows,
    state: np.ndarray,
    x: np.ndarray,
    step: np.ndarray,
    slope: float,
    line: tuple,
    walls: np.ndarray,
    slacks: np.ndarray,
) -> tuple[float, bool]:
    """Minimise along ``step``. Return the length, and whether any row changed its state."""
    m, q = len(state), len(x)
    rates, times, which, count = np.zeros(m), np.empty(m), np.empty(m, np.int64), 0
    pace, reach = largest(step), largest(x)
    for r in range(m):
        if state[r] == TIGHT or state[r] == ABSENT:
            continue
        rate, size = product(rows, state, r, step)
        if abs(rate) <= 1e-11 * size + 1e-13 * pace:
            continue
        rates[r] = state[r] * rate
        if rows.low[r] == -np.inf:
            times[count] = 0.0
        elif rates[r] < 0:
            value, size = product(rows, state, r, x)
            gap = state[r] * (value - rows.h[r])
            if gap <= 1e-13 * (size + abs(rows.h[r])) + 1e-14 * reach:
                gap = INFINITESIMAL * abs(slacks[r])
            times[count] = gap / abs(rate)
        else:
            continue
        which[count] = r
        count += 1

    length, passed, changed, blocked = np.inf, 0.0, False, False
    for i in np.argsort(times[:count]):
        r, length = which[i], times[i]
        here = slope + _slope(line, length)
        if here >= 0:
            break
        jump = (rows.high[r] - rows.low[r]) * abs(rates[r])
        changed = True
        if here + jump >= 1e-12 * slope or (r < q and walls[r]):
            state[r], blocked = TIGHT, True
            break
        state[r], slope, passed, length = -state[r], slope + jump, length, np.inf
    if not blocked:
        length = _minimum(line, slope, passed, length)
    if length * pace < INFINITESIMAL**0.5:
        for r in range(m):
            slacks[r] = abs(slacks[r] + length / INFINITESIMAL * rates[r])
        return 0.0, changed
    for r in range(m):
        slacks[r] = 1.0 + (slacks[r] * 997.0 + r * 0.6180339887) % 1.0
    return length, changed


@kernel(nogil=True)
def pivot(
    gram: np.ndarray,
    slot: np.ndarray,
    loss_gradient: np.ndarray,
    rows: Rows,
    l2: np.ndarray,
    fatso: np.ndarray,
    ratio: float,
    walls: np.ndarray,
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

    Coordinates outside ``gram`` stay at zero. The line search stops at the corners of ``walls``,
    whose signs enter FATSO or a ball. The call returns after about ``budget`` operations, so
    that Python can handle an interrupt. Tolerances are relative to ``scale``, plus ``coarseness``
    times the largest force.
    """
    q, k = len(x), len(gram)
    start, moved, floor = x.copy(), np.zeros(k), 1e-2 * curvature
    face = build_face(rows, state, x)
    factor, factored = np.zeros((0, 0)), False
    before, stalls, released, careful = np.inf, 0, False, False
    while budget > 0:
        budget -= 1e4 + 20.0 * len(rows.data)
        s1, s2 = _sums(fatso, x)
        net1, net2 = net_weights(s1, s2, ratio)
        for j in range(q):
            if x[j] != start[j] and slot[j] >= 0:
                add_multiple(moved, x[j] - start[j], gram[slot[j]], k)
                start[j] = x[j]
        gradient, extra = np.zeros(q), np.empty(q)
        for j in range(q):
            extra[j] = net1 * fatso[j]
            if slot[j] >= 0:
                ridge = l2[j] + net2 * fatso[j] ** 2
                gradient[j] = loss_gradient[j] + moved[slot[j]] + ridge * x[j] + extra[j] * state[j]
        add_slopes(rows, state, gradient, duals)
        size = scale + coarseness * largest(gradient)
        downhill = restrict(face, gradient)
        residual = largest(downhill)

        if not released:
            stalls += residual > 0.5 * before and residual < 1e-7 * size
            stationary = residual <= STATIONARY * size or stalls > 2
            multipliers(face, rows, state, gradient, duals)
            worst, excess, side = _worst_row(rows, state, duals, extra, slot)
            if excess > RELEASE * size and (stationary or not careful and residual < excess / 100):
                state[worst], slacks[worst] = side, 0.0
                face, factored, released = build_face(rows, state, x), False, True
                careful = not stationary
                continue
            if stationary:
                return True

        if not factored or residual > 0.02 * before:
            factor, factored = _factor(face, gram, slot, l2, fatso, ratio, x, state, floor), True
            budget -= len(factor) ** 3 / 3 + k * k
        steps = cholesky_solve(factor, downhill)
        slope = -dot(steps, downhill, len(steps))
        step = expand(face, -steps)
        change, bend, rate, cross, square = np.zeros(k), 0.0, 0.0, 0.0, 0.0
        for j in range(q):
            if step[j] != 0.0:
                add_multiple(change, step[j], gram[slot[j]], k)
                rate += fatso[j] * state[j] * step[j]
                cross += fatso[j] ** 2 * x[j] * step[j]
                square += (fatso[j] * step[j]) ** 2
        for j in range(q):
            if step[j] != 0.0:
                bend += step[j] * (change[slot[j]] + l2[j] * step[j])
        bend = max(bend, 1e-13 * floor * dot(step, step, q), 1e-300)
        line = (bend, s1, s2, rate, cross, square, ratio)
        length, changed = _line_search(rows, state, x, step, slope, line, walls, slacks)
        add_multiple(x, length, step, q)
        careful = careful and length == 0.0
        before, released = residual, False
        if changed:
            face, factored, before, stalls = build_face(rows, state, x), False, np.inf, 0
    return False
