"""Compiled coordinate descent, for problems whose only rules are bounds.

See docs/mathematics.md, "Coordinate descent".
"""

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.geometry.norms import net_curvature, net_weights
from fatso_pm.linalg import TINY, add_multiple, cholesky, cholesky_solve
from fatso_pm.penalty import Penalty

# The columns of ``terms``: a coordinate's three weights in the penalty, and its two bounds.
# In one table, all that an update reads lies side by side in memory.
L1, L2, FATSO, LOWER, UPPER = range(5)
# The entries of ``sums``: the sum of the sizes of ``fatso * x``, and the sum of its squares.
S1, S2 = range(2)

# Newton's method for one coordinate stops at a step below this share of the sum of sizes. The
# error left is about its square, and later sweeps correct that.
SCALAR_TOLERANCE = 1e-2
MAX_SCALAR_STEPS = 10
# Such a step may divide the coordinate by at most this, which keeps its sign.
MAX_SHRINKAGE = 10

# Sweeps between Newton steps: this many, and one more for each so many coordinates, since a
# factorisation's cost grows faster than a sweep's.
LEAST_SWEEPS = 3
COORDINATES_PER_SWEEP = 100
# Up to this many coordinates, descent opens with a Newton step. With more it does so if sweeps
# crawl: if the last of so many keeps this share of the change that the one before it made.
CHEAP_NEWTON, TRIAL_SWEEPS, CRAWLING = 400, 6, 0.7
# The share of its diagonal that is added to the Gram matrix, which is singular when p > n.
NEWTON_RIDGE = 1e-7
# The lengths at which a Newton step is tried. The last restores ``sums`` if all others fail.
STEP_LENGTHS = (1.0, 0.5, 0.1, 0.0)
# A step may raise the objective by this share of the penalty, which is some 50 roundings.
VALUE_ROUNDING = 1e-14
# Pinning a coordinate costs a solve, so a step pins at most this many, plus one in so many.
LEAST_PINNED = 20
COORDINATES_PER_PIN = 4
# Most zeros stay zero, so over columns only one sweep in this many visits them.
FULL_SWEEP_EVERY = 4


def coordinate_terms(penalty: Penalty, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return the table ``terms``, with a row for each coordinate."""
    columns = {L1: penalty.l1, L2: penalty.l2, FATSO: penalty.fatso, LOWER: lower, UPPER: upper}
    terms = np.empty((len(lower), len(columns)))
    for column, values in columns.items():
        terms[:, column] = values
    return terms


@kernel(error_model="numpy")
def update_coordinate(
    j: int,
    gradient: float,
    curvature: float,
    x: np.ndarray,
    terms: np.ndarray,
    ratio: float,
    sums: np.ndarray,
) -> float:
    """Minimise over coordinate ``j`` in place, keep FATSO's ``sums`` current, return the step.

    ``gradient`` and ``curvature`` are the loss's, in that coordinate. Its new size ``u`` is zero,
    or solves ``a u + v (l1 + l2 v u) = excess``. Here ``v`` is its weight in FATSO, and
    ``(l1, l2)`` are the `net_weights`, which themselves depend on ``u``.
    """
    old = x[j]
    v = terms[j, FATSO]
    a = curvature + terms[j, L2]
    if a <= 0.0 and v == 0.0:
        return 0.0
    # For least squares, this is the column's inner product with the partial residual.
    signal = curvature * old - gradient
    excess = abs(signal) - terms[j, L1]
    # FATSO's sums over the other coordinates.
    s1 = max(sums[S1] - v * abs(old), 0.0)
    s2 = max(sums[S2] - (v * old) ** 2, 0.0)
    threshold = 0.0
    if v > 0.0:
        l1, _ = net_weights(s1, s2, ratio)
        threshold = v * l1

    u = 0.0
    if v == 0.0:
        u = max(excess, 0.0) / a
    elif excess > threshold:
        u = abs(old) if old * signal > 0 else (excess - threshold) / (a + v * v)
        for _ in range(MAX_SCALAR_STEPS):
            b = v * u
            l1, l2 = net_weights(s1 + b, s2 + b * b, ratio)
            c0, c1, c2 = net_curvature(s1 + b, s2 + b * b, ratio)
            first_derivative = a * u + v * (l1 + l2 * b) - excess
            second_derivative = a + v * v * (l2 + c0 + b * (2 * c1 + b * c2))
            step = first_derivative / second_derivative
            u = max(u - step, u / MAX_SHRINKAGE)
            if abs(step) * v < SCALAR_TOLERANCE * (s1 + b):
                break
    signed = u if signal > 0 else 0.0 - u  # -u would give -0.0
    x[j] = min(max(signed, terms[j, LOWER]), terms[j, UPPER])
    sums[S1] = s1 + v * abs(x[j])
    sums[S2] = s2 + (v * x[j]) ** 2
    return x[j] - old


@kernel()
def _penalty(x: np.ndarray, terms: np.ndarray, ratio: float, sums: np.ndarray) -> float:
    """Return the penalty, and refresh ``sums``."""
    total = sums[S1] = sums[S2] = 0.0
    for j in range(len(x)):
        total += terms[j, L1] * abs(x[j]) + terms[j, L2] * x[j] ** 2 / 2
        sums[S1] += terms[j, FATSO] * abs(x[j])
        sums[S2] += (terms[j, FATSO] * x[j]) ** 2
    # The squared norm is homogeneous of degree 2, so it is half of its gradient times the point.
    l1, l2 = net_weights(sums[S1], sums[S2], ratio)
    return total + (l1 * sums[S1] + l2 * sums[S2]) / 2


@kernel(error_model="numpy")
def measure(
    gradient: np.ndarray,
    x: np.ndarray,
    terms: np.ndarray,
    ratio: float,
    sums: np.ndarray,
    urgency: np.ndarray,
) -> tuple[float, float]:
    """Return the largest `box_residual` and the penalty's largest slope, and refresh ``sums``.

    ``urgency`` gets each zero's signal as a share of its threshold, and infinity for the others.
    """
    _penalty(x, terms, ratio, sums)
    l1, l2 = net_weights(sums[S1], sums[S2], ratio)
    residual = force = 0.0
    for j in range(len(x)):
        threshold = terms[j, L1] + l1 * terms[j, FATSO]
        ridge = (terms[j, L2] + l2 * terms[j, FATSO] ** 2) * x[j]
        slope = gradient[j] + ridge
        if not abs(slope) < np.inf:
            return np.inf, force
        rise = -slope if x[j] < terms[j, UPPER] else -np.inf
        fall = slope if x[j] > terms[j, LOWER] else -np.inf
        residual = max(residual, rise - (-threshold if x[j] < 0 else threshold))
        residual = max(residual, fall - (-threshold if x[j] > 0 else threshold))
        force = max(force, threshold + abs(ridge))
        urgency[j] = np.inf if x[j] != 0 else max(rise, fall) / (threshold + TINY)
    return residual, force


@kernel(error_model="numpy")
def step_within(
    factor: np.ndarray, negative_gradient: np.ndarray, lowest: np.ndarray, highest: np.ndarray
) -> np.ndarray:
    """Solve for a Newton step between ``lowest`` and ``highest``, given the Hessian's ``factor``.

    Each coordinate that leaves its interval is pinned to the end by a Lagrange multiplier, and
    the rest adjust. That takes only the pinned columns of the inverse Hessian.
    """
    n = len(negative_gradient)
    free_step = cholesky_solve(factor, negative_gradient)
    step = free_step.copy()
    most = min(n, LEAST_PINNED + n // COORDINATES_PER_PIN)
    pinned = np.empty(most, np.int64)
    ends = np.empty(most)
    inverse_columns = np.empty((most, n))
    count = 0
    while True:
        count_before = count
        for a in range(n):
            end = min(max(step[a], lowest[a]), highest[a])
            if end != step[a] and count < most:
                pinned[count] = a
                ends[count] = end
                unit = np.zeros(n)
                unit[a] = 1.0
                column = cholesky_solve(factor, unit)
                for b in range(n):
                    inverse_columns[count, b] = column[b]
                count += 1
            step[a] = end
        if count == count_before:
            return step
        inverse_block = np.empty((count, count))
        corrections = np.empty(count)
        for i in range(count):
            corrections[i] = ends[i] - free_step[pinned[i]]
            for j in range(i + 1):
                inverse_block[i, j] = inverse_columns[i, pinned[j]]
        cholesky(inverse_block, 0.0)
        multipliers = cholesky_solve(inverse_block, corrections)
        step = free_step.copy()
        for i in range(count):
            add_multiple(step, multipliers[i], inverse_columns[i], n)
        for i in range(count):
            step[pinned[i]] = ends[i]


@kernel()
def _free_coordinates(
    gram: np.ndarray, x: np.ndarray, terms: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the coordinates at no bound or corner, and the steps down and up that reach one."""
    k = len(x)
    free = np.empty(k, np.int64)
    lowest, highest = np.empty(k), np.empty(k)
    n = 0
    for j in range(k):
        kinked = terms[j, L1] > 0 or terms[j, FATSO] > 0
        low = max(terms[j, LOWER], 0.0) if kinked and x[j] >= 0 else terms[j, LOWER]
        high = min(terms[j, UPPER], 0.0) if kinked and x[j] <= 0 else terms[j, UPPER]
        if low < x[j] < high and gram[j, j] > 0:
            free[n] = j
            lowest[n] = low - x[j]
            highest[n] = high - x[j]
            n += 1
    return free[:n], lowest[:n], highest[:n]


@kernel(error_model="numpy")
def _newton_system(
    gram: np.ndarray,
    gradient: np.ndarray,
    x: np.ndarray,
    terms: np.ndarray,
    ratio: float,
    sums: np.ndarray,
    free: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the objective's Hessian (its lower triangle) and negative gradient in ``free``."""
    n = len(free)
    l1, l2 = net_weights(sums[S1], sums[S2], ratio)
    c0, c1, c2 = net_curvature(sums[S1], sums[S2], ratio)
    hessian = np.empty((n, n))
    negative_gradient, signs, values = np.empty(n), np.empty(n), np.empty(n)
    for a in range(n):
        j = free[a]
        v = terms[j, FATSO]
        sign = 1.0 if x[j] > 0 else -1.0
        ridge = terms[j, L2] + l2 * v * v
        negative_gradient[a] = -gradient[j] - (terms[j, L1] + l1 * v) * sign - ridge * x[j]
        signs[a] = v * sign
        values[a] = v * v * x[j]
        row = hessian[a]
        for b in range(a + 1):
            row[b] = gram[j, free[b]]
        row[a] += ridge + NEWTON_RIDGE * gram[j, j]
        add_multiple(row, c0 * signs[a] + c1 * values[a], signs, a + 1)
        add_multiple(row, c1 * signs[a] + c2 * values[a], values, a + 1)
    return hessian, negative_gradient


@kernel(error_model="numpy")
def _newton_step(
    gram: np.ndarray,
    gradient: np.ndarray,
    x: np.ndarray,
    terms: np.ndarray,
    ratio: float,
    sums: np.ndarray,
) -> None:
    """Take a Newton step on the face of ``x``, if that lowers the objective."""
    free, lowest, highest = _free_coordinates(gram, x, terms)
    k, n = len(x), len(free)
    old_penalty = _penalty(x, terms, ratio, sums)
    hessian, negative_gradient = _newton_system(gram, gradient, x, terms, ratio, sums, free)
    cholesky(hessian, 0.0)
    step = step_within(hessian, negative_gradient, lowest, highest)
    gradient_change = np.zeros(k)
    for a in range(n):
        add_multiple(gradient_change, step[a], gram[free[a]], k)
    slope = curvature = 0.0
    for a in range(n):
        slope += step[a] * gradient[free[a]]
        curvature += step[a] * gradient_change[free[a]]
    for length in STEP_LENGTHS:
        new = x.copy()
        for a in range(n):
            j = free[a]
            new[j] = min(max(x[j] + length * step[a], terms[j, LOWER]), terms[j, UPPER])
        loss_change = length * (slope + length * curvature / 2)
        if loss_change + _penalty(new, terms, ratio, sums) <= old_penalty * (1 + VALUE_ROUNDING):
            for j in range(k):
                x[j] = new[j]
            add_multiple(gradient, length, gradient_change, k)
            return


@kernel()
def _sweep(
    gram: np.ndarray,
    gradient: np.ndarray,
    x: np.ndarray,
    terms: np.ndarray,
    ratio: float,
    sums: np.ndarray,
    visited: np.ndarray,
) -> float:
    """Update the coordinates ``visited`` in turn, and return the largest change in a gradient."""
    largest_change = 0.0
    for j in visited:
        step = update_coordinate(j, gradient[j], gram[j, j], x, terms, ratio, sums)
        if step != 0.0:
            add_multiple(gradient, step, gram[j], len(x))
            largest_change = max(largest_change, abs(step) * gram[j, j])
    return largest_change


@kernel(nogil=True)
def descend_gram(
    gram: np.ndarray,
    gradient: np.ndarray,
    x: np.ndarray,
    terms: np.ndarray,
    ratio: float,
    sums: np.ndarray,
    tolerance: float,
    rounds: int,
) -> None:
    """Work on a Gram matrix until no coordinate's step changes a gradient by ``tolerance``.

    Sweeps let coordinates in and out. On correlated columns they crawl, so each of the ``rounds``
    ends with a Newton step. ``x``, the loss's ``gradient`` and ``sums`` are updated in place.
    """
    # The face of the start settles first. After a fall in the strength, many zeros pass their
    # thresholds only until it has, and near interpolation they would be slow to leave again.
    k, before, change = len(x), 0.0, 0.0
    if k > CHEAP_NEWTON:
        free, _, _ = _free_coordinates(gram, x, terms)
        for _ in range(TRIAL_SWEEPS):
            before, change = change, _sweep(gram, gradient, x, terms, ratio, sums, free)
    if k <= CHEAP_NEWTON or change > max(CRAWLING * before, tolerance):
        _newton_step(gram, gradient, x, terms, ratio, sums)
    everything = np.arange(k)
    for _ in range(rounds):
        for _ in range(LEAST_SWEEPS + k // COORDINATES_PER_SWEEP):
            if _sweep(gram, gradient, x, terms, ratio, sums, everything) <= tolerance:
                return
        _newton_step(gram, gradient, x, terms, ratio, sums)


@kernel(nogil=True, fastmath={"reassoc", "contract"})
def descend_columns(
    columns: tuple,
    weights: np.ndarray,
    slopes: np.ndarray,
    x: np.ndarray,
    terms: np.ndarray,
    ratio: float,
    sums: np.ndarray,
    sweeps: int,
) -> None:
    """Sweep over sparse columns ``(raw - centre) / spread``, which are never made dense.

    ``slopes`` and ``weights`` are the loss's first and second derivatives in the linear predictor.
    Centring moves every row alike, so that part of each step goes into one number, ``shift``: the
    true slopes are ``slopes + shift * weights``. ``slopes`` is overwritten.
    """
    indptr, indices, data, centre, spread = columns
    q = len(x)
    total_weight = weights.sum()
    total_slope = slopes.sum()
    shift = 0.0
    weighted_sum, curvature = np.zeros(q), np.zeros(q)
    for j in range(q):
        for e in range(indptr[j], indptr[j + 1]):
            weighted_sum[j] += weights[indices[e]] * data[e]
            curvature[j] += weights[indices[e]] * data[e] ** 2
        curvature[j] += centre[j] * (centre[j] * total_weight - 2 * weighted_sum[j])
        curvature[j] /= spread[j] ** 2
    for sweep in range(sweeps):
        for j in range(q):
            if sweep % FULL_SWEEP_EVERY != 0 and x[j] == 0.0:
                continue
            gradient = shift * weighted_sum[j] - centre[j] * (total_slope + shift * total_weight)
            for e in range(indptr[j], indptr[j + 1]):
                gradient += data[e] * slopes[indices[e]]
            step = (
                update_coordinate(j, gradient / spread[j], curvature[j], x, terms, ratio, sums)
                / spread[j]
            )
            if step != 0.0:
                for e in range(indptr[j], indptr[j + 1]):
                    slopes[indices[e]] += step * weights[indices[e]] * data[e]
                total_slope += step * weighted_sum[j]
                shift -= step * centre[j]
