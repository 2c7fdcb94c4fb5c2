"""The active-set method's line search: a ratio test that may cross corners.

Along a line the objective is convex. Its slope grows smoothly between the rows' corners and jumps
at each, so the search visits them in order until the slope is no longer negative. Where many rows
meet, made-up infinitesimal slacks order the ties (a perturbation), so the method does not cycle.

See docs/mathematics.md, "The active-set method".
"""

from typing import NamedTuple

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.geometry.norms import net_weights
from fatso_pm.solvers.faces import (
    ABSENT,
    POINT_ROUNDING,
    ROW_ROUNDING,
    TIGHT,
    Rows,
    largest,
    product,
)

# The unit of the made-up slacks: far below any real distance, and far above underflow.
INFINITESIMAL = 1e-150
# Multiples of the golden ratio's fractional part spread evenly, so no two slacks are alike.
GOLDEN_FRACTION = 0.6180339887
# A large factor brings up later digits of a slack, so that each corner gets a fresh order.
SCRAMBLE = 997.0

# A row is parallel to a step if its rate is within this share of the sum of its terms' sizes, plus
# this share of the step's largest entry. A step comes from a solve, so it is rougher than a point.
RATE_ROUNDING = 1e-11
DIRECTION_ROUNDING = 1e-13
# A corner stops the search if it leaves no more than this share of the slope, which is rounding.
FLAT_SLOPE = 1e-12

# Newton's full step is taken if it leaves less than this share of the slope.
FULL_STEP_SLOPE = 0.1
# Otherwise a bracket grows by this factor, to at most a length whose square is still finite.
BRACKET_GROWTH = 4.0
LONGEST_STEP = 1e100
# Bisection stops at this relative width, since the next Newton step corrects the rest.
LENGTH_TOLERANCE = 1e-3
MAX_BISECTIONS = 100


class Line(NamedTuple):
    """The smooth part of the objective along ``x + t * step``, within an orthant.

    Attributes
    ----------
    curvature : float
        The second derivative in ``t`` of the quadratic and the ridge terms.
    s1, s1_rate : float
        FATSO's sum of sizes is ``s1 + t * s1_rate``.
    s2, cross, square : float
        Its sum of squares is ``s2 + 2 * t * cross + t**2 * square``.
    ratio : float
        Its selectivity.
    """

    curvature: float
    s1: float
    s1_rate: float
    s2: float
    cross: float
    square: float
    ratio: float


def initial_slacks(n_rows: int) -> np.ndarray:
    """Return a made-up slack in [1, 2) for each row, in units of `INFINITESIMAL`."""
    return 1 + np.arange(n_rows) ** 2 * GOLDEN_FRACTION % 1


@kernel()
def _slope_change(line: Line, t: float) -> float:
    """Return the change in the smooth part's slope between 0 and ``t``."""
    if line.square == 0.0:
        return line.curvature * t
    l1, l2 = net_weights(line.s1, line.s2, line.ratio)
    new_s1 = line.s1 + t * line.s1_rate
    new_s2 = line.s2 + t * (2 * line.cross + t * line.square)
    new_l1, new_l2 = net_weights(new_s1, new_s2, line.ratio)
    return (
        line.curvature * t
        + (new_l1 - l1) * line.s1_rate
        + (new_l2 - l2) * line.cross
        + new_l2 * t * line.square
    )


@kernel()
def _smooth_minimum(line: Line, slope: float, low: float, high: float) -> float:
    """Find where ``slope + _slope_change(line, t)`` reaches zero within ``[low, high]``."""
    if line.square == 0.0:
        return min(max(-slope / line.curvature, low), high)
    if low < 1.0 < high and abs(slope + _slope_change(line, 1.0)) < -FULL_STEP_SLOPE * slope:
        return 1.0
    top = min(high, max(2.0 * low, 1.0))
    while top < min(high, LONGEST_STEP) and slope + _slope_change(line, top) < 0:
        low = top
        top = min(high, BRACKET_GROWTH * top)
    for _ in range(MAX_BISECTIONS):
        middle = (low + top) / 2
        if slope + _slope_change(line, middle) < 0:
            low = middle
        else:
            top = middle
        if top - low < LENGTH_TOLERANCE * top:
            break
    return (low + top) / 2


@kernel()
def _ratio_test(
    rows: Rows, state: np.ndarray, x: np.ndarray, step: np.ndarray, slacks: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the corners that lie ahead along ``step``.

    Return their rows, the step lengths that reach them, and for all rows the rate at which the
    distance from the corner grows.
    """
    m = len(state)
    ahead = np.empty(m, np.int64)
    lengths = np.empty(m)
    rates = np.zeros(m)
    count = 0
    step_size, x_size = largest(step), largest(x)
    for r in range(m):
        if state[r] == TIGHT or state[r] == ABSENT:
            continue
        rate, size = product(rows, state, r, step)
        if abs(rate) <= RATE_ROUNDING * size + DIRECTION_ROUNDING * step_size:
            continue
        rates[r] = state[r] * rate
        if rows.low[r] == -np.inf:
            # An equality that was released as dependent blocks any move that would break it.
            lengths[count] = 0.0
        elif rates[r] < 0:
            value, size = product(rows, state, r, x)
            gap = state[r] * (value - rows.h[r])
            if gap <= ROW_ROUNDING * (size + abs(rows.h[r])) + POINT_ROUNDING * x_size:
                gap = INFINITESIMAL * abs(slacks[r])
            lengths[count] = gap / abs(rate)
        else:
            continue
        ahead[count] = r
        count += 1
    return ahead[:count], lengths[:count], rates


@kernel()
def line_search(
    rows: Rows,
    state: np.ndarray,
    x: np.ndarray,
    step: np.ndarray,
    slope: float,
    line: Line,
    stops_at_zero: np.ndarray,
    slacks: np.ndarray,
) -> tuple[float, bool]:
    """Minimise along ``step``, on which the objective starts with the negative ``slope``.

    Rows that are crossed change sides in ``state``, and one that blocks the step becomes tight.
    Return the step's length, and whether any row changed its state.
    """
    ahead, lengths, rates = _ratio_test(rows, state, x, step, slacks)
    # The minimum lies between the last corner that was crossed and the next one.
    last_corner, next_corner = 0.0, np.inf
    changed = blocked = False
    for i in np.argsort(lengths):
        r = ahead[i]
        slope_before = slope + _slope_change(line, lengths[i])
        if slope_before >= 0:
            next_corner = lengths[i]
            break
        jump = (rows.high[r] - rows.low[r]) * abs(rates[r])
        changed = True
        if slope_before + jump >= FLAT_SLOPE * slope or (r < len(x) and stops_at_zero[r]):
            state[r] = TIGHT
            next_corner = lengths[i]
            blocked = True
            break
        state[r] = -state[r]
        slope += jump
        last_corner = lengths[i]
    length = next_corner if blocked else _smooth_minimum(line, slope, last_corner, next_corner)

    if length * largest(step) < INFINITESIMAL**0.5:
        # A degenerate step: the point stays, and only the made-up slacks move.
        for r in range(len(state)):
            slacks[r] = abs(slacks[r] + length / INFINITESIMAL * rates[r])
        return 0.0, changed
    for r in range(len(state)):
        slacks[r] = 1.0 + (slacks[r] * SCRAMBLE + r * GOLDEN_FRACTION) % 1.0
    return length, changed
