"""The posterior density of a regression in free coordinates, as one compiled function.

It is the density of `Posterior.build`, written out with its gradient. Compiled once and cached on
disk, it serves any data, prior, family and linear rules, where a PyMC model would be compiled
anew for each. A test holds the two equal.

The free coordinates are the transform's, then those of sigma, the strength and the intercept.
"""

import math

import numpy as np
from numba import carray, types

from fatso_pm.compiling import callback, kernel
from fatso_pm.linalg import add_multiple, dot
from fatso_pm.posterior.following import pull_back, push_inside
from fatso_pm.posterior.packing import add_transposed, item, times
from fatso_pm.posterior.terms import GAUSSIAN, log_likelihood, log_shrinkage, softplus
from fatso_pm.transforms.projection import soft_projection

# The buffer's items, in order.
NOISE, STRENGTH, INTERCEPT, CENTRE, ROOT, AXES, PRECISION, SHIFT = range(8)
INTERVALS, INTERVAL_MIX, FACES, LIMITS, WHITENED, GRAM, BACK, FACE_MIX = range(8, 16)
CHAINS, ORIGIN, BASIS, FACTOR, ROUNDING, DIFFERENCES, PENALTY, OWN_ROWS, OWN_TARGETS = range(16, 25)
FAMILY, COLUMNS, ONES, CARRY, OFFSET, ROWS, EXTRA, LEAN, LEAN_ALONG = range(25, 34)
FOLLOWING_FACES, FOLLOWING_LIMITS, FOLLOWING_ROWS, FOLLOWING_BACK, FOLLOWING_SOFTNESS = range(
    34, 39
)
# How the prior's scale is set.
FIXED, LEARNED, FROM_SIGMA = range(3)


@kernel(error_model="numpy")
def _intervals(data: np.ndarray, variances: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray]:
    """Map ``y`` into its intervals in place; return the log Jacobian and the derivatives."""
    table, squares = item(data, INTERVALS), times(item(data, INTERVAL_MIX), variances)
    log_det, slopes = 0.0, np.empty((len(squares), 4))
    for i in range(len(squares)):
        j, lower, upper = int(table[3 * i]), table[3 * i + 1], table[3 * i + 2]
        softness = math.sqrt(squares[i])
        edge, unit = (lower, softness) if lower > -math.inf else (upper, -softness)
        a, width = (y[j] - edge) / unit, (upper - lower) / softness
        tail, falling = softplus(-a)
        x = y[j] + unit * tail if a > 0 else edge + unit * softplus(a)[0]
        own, in_a, stretch, in_width = -tail, falling, unit * (tail + a * falling), 0.0
        if width < math.inf:
            over, rising = softplus(a - width)
            x = min(max(x - unit * over, lower), upper)
            own += math.log(-math.expm1(-width)) - over
            in_a, stretch = in_a - rising, stretch - unit * (over - (a - width) * rising)
            in_width = width * (1 / math.expm1(width) + rising)
        y[j], log_det = x, log_det + own
        # Of x and of the log Jacobian: in y, and in the squared softness.
        slopes[i, 0], slopes[i, 1] = math.exp(own), in_a / unit
        slopes[i, 2] = stretch / (2 * squares[i])
        slopes[i, 3] = -(a * in_a + in_width) / (2 * squares[i])
    return log_det, slopes


@kernel(error_model="numpy")
def _coefficients(
    data: np.ndarray, b: np.ndarray, values: tuple[float, float, float], gradient: np.ndarray
) -> tuple[float, float, float, float]:
    """Return the log density of ``b``, and its slopes in the intercept, log sigma and log scale.

    ``values`` holds those three; the intercept is 0 if it is among the coefficients or absent.
    """
    free, sigma, scale = values
    factor = item(data, FACTOR)
    rounding = item(data, ROUNDING)
    differences = item(data, DIFFERENCES)
    logp, in_scale = log_shrinkage(
        b, scale, factor, rounding, differences, item(data, PENALTY), gradient
    )
    misses = times(item(data, OWN_ROWS), b)
    add_multiple(misses, -1.0, item(data, OWN_TARGETS), len(misses))
    add_transposed(gradient, -1.0, item(data, OWN_ROWS), misses)

    family, ones, carry = item(data, FAMILY), item(data, ONES), item(data, CARRY)
    eta = times(item(data, COLUMNS), b)
    add_multiple(eta, free + dot(carry, b, len(b)), ones, len(eta))
    add_multiple(eta, 1.0, item(data, OFFSET), len(eta))
    fit = log_likelihood(int(family[0]), eta, item(data, ROWS), item(data, EXTRA), sigma)
    in_free = dot(eta, ones, len(eta))
    add_transposed(gradient, 1.0, item(data, COLUMNS), eta)
    add_multiple(gradient, in_free, carry, len(b))
    n = family[1] if family[0] == GAUSSIAN else 0.0
    logp += fit - n * math.log(sigma) - dot(misses, misses, len(misses)) / 2
    return logp, in_free, -2 * fit - n, in_scale


@kernel(error_model="numpy")
def _through_walls(
    data: np.ndarray,
    y: np.ndarray,
    variances: np.ndarray,
    values: tuple[float, float, float],
    in_y: np.ndarray,
    in_variances: np.ndarray,
    out: np.ndarray,
) -> tuple[float, float, float, float]:
    """Map ``y`` into the set and on to ``out``, and return what `_coefficients` does.

    The log Jacobian is included, and gradients are added to ``in_y`` and ``in_variances``.
    """
    d, limits = len(y), item(data, LIMITS)
    log_det, slopes = _intervals(data, variances, y)
    m, softness = len(limits), math.sqrt(times(item(data, FACE_MIX), variances)[0])
    w = times(item(data, FACES), y)
    for i in range(m):
        w[i] = (limits[i] - w[i]) / softness
    push, in_w, diagonal, F, sign = w, w, w, np.empty((0, 0)), 1.0
    if m:
        rows, gram = item(data, WHITENED), item(data, GRAM).reshape(m, m)
        push, more, in_w, diagonal, F, sign = soft_projection(
            rows.reshape(m, len(rows) // m), gram, w
        )
        log_det += more
        add_transposed(y, -softness, item(data, BACK), push)
    chains = item(data, CHAINS)
    for c in range(0, len(chains), 2):
        for j in range(int(chains[c]) + 1, int(chains[c + 1])):
            y[j] += y[j - 1]
    b = times(item(data, BASIS), y)
    for j in range(len(b)):
        b[j] += item(data, ORIGIN)[j]
        out[j] = b[j]

    in_b = np.zeros(len(b))
    logp, in_free, in_sigma, in_scale = _coefficients(data, b, values, in_b)

    add_transposed(in_y, 1.0, item(data, BASIS), in_b)
    for c in range(0, len(chains), 2):
        for j in range(int(chains[c + 1]) - 1, int(chains[c]), -1):
            in_y[j - 1] += in_y[j]
    if m:
        pull = times(item(data, BACK), in_y[:d])
        for i in range(m):
            pull[i] *= softness
            in_w[i] += diagonal[i] * pull[i]
        add_multiple(in_w, sign, np.dot(np.dot(F, pull), F), m)
        add_transposed(in_y, -1 / softness, item(data, FACES), in_w)
        in_square = -(dot(in_w, w, m) + dot(pull, push, m)) / (2 * softness**2)
        add_transposed(in_variances, in_square, item(data, FACE_MIX), np.ones(1))
    table, in_squares = item(data, INTERVALS), np.empty(len(slopes))
    for i in range(len(slopes)):
        j = int(table[3 * i])
        in_squares[i] = in_y[j] * slopes[i, 2] + slopes[i, 3]
        in_y[j] = in_y[j] * slopes[i, 0] + slopes[i, 1]
    add_transposed(in_variances, 1.0, item(data, INTERVAL_MIX), in_squares)
    return logp + log_det, in_free, in_sigma, in_scale


@kernel(error_model="numpy")
def _through_following_walls(
    data: np.ndarray,
    y: np.ndarray,
    variances: np.ndarray,
    values: tuple[float, float, float],
    in_y: np.ndarray,
    in_variances: np.ndarray,
    out: np.ndarray,
) -> tuple[float, float, float, float]:
    """As `_through_walls`, after the projection of `following`, if the placement has one."""
    faces, limits, back = (
        item(data, FOLLOWING_FACES),
        item(data, FOLLOWING_LIMITS),
        item(data, FOLLOWING_BACK),
    )
    d, m = len(y), len(limits)
    if not m:
        return _through_walls(data, y, variances, values, in_y, in_variances, out)
    slack, softness = limits.copy(), item(data, FOLLOWING_SOFTNESS)[0]
    add_multiple(slack, -1.0, times(faces, y), m)
    rows = item(data, FOLLOWING_ROWS).reshape(m, d)
    move, log_det, kept = push_inside(rows, variances[:d], slack, softness)
    add_multiple(y, 1.0, times(back, move), d)
    logp, in_free, in_sigma, in_scale = _through_walls(
        data, y, variances, values, in_y, in_variances, out
    )
    in_move = np.zeros(d)
    add_transposed(in_move, 1.0, back, in_y)
    add_transposed(
        in_y, -1.0, faces, pull_back(kept, variances[:d], softness, in_move, in_variances)
    )
    return logp + log_det, in_free, in_sigma, in_scale


@kernel(error_model="numpy")
def _positive(settings: np.ndarray, theta: float) -> tuple[float, float, float, float]:
    """Map ``theta`` to a floor plus a half-normal variable, as `Softplus` in the PyMC model does.

    Return the log of its ratio to the typical value, its log density with the Jacobian, and the
    slopes of these two in ``theta``.
    """
    floor, step = settings[4] / settings[2], settings[3]
    typical = settings[1] / settings[2] - floor
    pace = step * typical / -math.expm1(-typical)
    a = typical + math.log(-math.expm1(-typical)) + pace * theta
    (value, rising), (tail, falling) = softplus(a), softplus(-a)
    logp, slope = -tail - value**2 / 2, pace * (falling - value * rising)
    total = floor + value
    return math.log(total / (floor + typical)), logp, pace * rising / total, slope


@kernel(error_model="numpy")
def log_density(
    data: np.ndarray, theta: np.ndarray, gradient: np.ndarray, out: np.ndarray
) -> float:
    """Fill ``gradient``, and ``out`` with the coefficients, sigma, the scale and the intercept."""
    noise, strength, intercept = item(data, NOISE), item(data, STRENGTH), item(data, INTERCEPT)
    precision, shift, axes = item(data, PRECISION), item(data, SHIFT), item(data, AXES)
    d, r = len(item(data, CENTRE)), len(precision)
    at_scale = d + int(noise[0])
    at_free = at_scale + (strength[0] == LEARNED)

    # Sigma and the scale, each as a multiple of its typical value.
    fixed = 0.0, 0.0, 0.0, 0.0
    of_noise = _positive(noise, theta[d]) if noise[0] else fixed
    of_width = _positive(strength, theta[at_scale]) if strength[0] == LEARNED else fixed
    log_noise, log_width, coupling = of_noise[0], of_width[0], 0.0
    if strength[0] == FROM_SIGMA:
        linear = item(data, PENALTY)[3] * strength[1]
        square = item(data, PENALTY)[4] * strength[1] ** 2
        total = (linear + square) * math.exp(2 * log_noise)
        root = math.sqrt(linear**2 + 4 * square * total)
        log_width, coupling = math.log(2 * total / (linear + root)), 1 + linear / root
    width, gain = math.exp(log_width), math.exp(-2 * log_noise)
    sigma, scale = noise[1] * math.exp(log_noise), strength[1] * width
    spread = intercept[2] * math.exp(log_noise)
    free = intercept[1] + spread * theta[at_free] if intercept[0] else 0.0

    # The conditional Gaussian.
    variances, along = np.empty(r + 1), times(axes, theta)
    moves, u, lean, lean_along = np.empty(r), np.zeros(d), item(data, LEAN), item(data, LEAN_ALONG)
    variances[r], logp = width**2, (d - r) * log_width
    for i in range(r):
        variances[i] = 1 / (gain * precision[i] + 1 / width**2)
        pull = shift[i] - width * precision[i] * lean_along[i]
        moves[i] = (math.sqrt(variances[i]) - width) * along[i] + gain * variances[i] * pull
        logp += math.log(variances[i]) / 2
    add_multiple(u, width, theta, d)
    add_multiple(u, width, lean, d)
    add_transposed(u, 1.0, axes, moves)
    y = times(item(data, ROOT), u)
    add_multiple(y, 1.0, item(data, CENTRE), d)

    in_y, in_variances, in_u = np.zeros(d), np.zeros(r + 1), np.zeros(d)
    values = free, sigma, scale
    more, in_free, in_noise, in_width = _through_following_walls(
        data, y, variances, values, in_y, in_variances, out
    )
    logp += more
    out[-3], out[-2], out[-1] = sigma, scale, free

    add_transposed(in_u, 1.0, item(data, ROOT), in_y)
    in_moves = times(axes, in_u)
    in_width += (
        d - r + width * (dot(in_u, theta, d) + dot(in_u, lean, d)) + 2 * width**2 * in_variances[r]
    )
    for i in range(r):
        v, sd = variances[i], math.sqrt(variances[i])
        leaning = gain * v * width * precision[i] * lean_along[i]
        mean = gain * v * shift[i] - leaning
        in_log_v = v * in_variances[i] + in_moves[i] * (sd * along[i] / 2 + mean) + 0.5
        in_width += 2 * in_log_v * v / width**2 - in_moves[i] * (width * along[i] + leaning)
        in_noise += 2 * (gain * v * in_log_v * precision[i] - in_moves[i] * mean)
        in_moves[i] *= sd - width
    for j in range(d):
        gradient[j] = width * in_u[j]
    add_transposed(gradient, 1.0, axes, in_moves)

    if intercept[0]:
        in_free -= free / intercept[3] ** 2
        logp += log_noise - (free / intercept[3]) ** 2 / 2
        gradient[at_free] = in_free * spread
        in_noise += 1 + in_free * spread * theta[at_free]
    if strength[0] == LEARNED:
        gradient[at_scale] = in_width * of_width[2] + of_width[3]
    if noise[0]:
        gradient[d] = (in_noise + coupling * in_width) * of_noise[2] + of_noise[3]
    return logp + of_noise[1] + of_width[1]


_POINTER = types.CPointer(types.float64)


@callback(types.int64(types.uint64, _POINTER, _POINTER, _POINTER, _POINTER))
def logp_callback(size: int, point: int, gradient: int, logp: int, buffer: int) -> int:
    """nutpie's entry point. A positive code makes it treat the step as a divergence."""
    data, slopes = carray(buffer, int(carray(buffer, 1)[0])), carray(gradient, size)
    value = log_density(data, carray(point, size), slopes, np.empty(len(item(data, ORIGIN)) + 3))
    carray(logp, 1)[0] = value
    return 0 if math.isfinite(value + slopes.sum()) else 3


@callback(types.int64(types.uint64, types.uint64, _POINTER, _POINTER, _POINTER))
def expand_callback(size: int, width: int, point: int, out: int, buffer: int) -> int:
    """Give nutpie the values to store for a draw."""
    data = carray(buffer, int(carray(buffer, 1)[0]))
    log_density(data, carray(point, size), np.empty(size), carray(out, width))
    return 0
