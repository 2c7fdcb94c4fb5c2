"""Map single coordinates into their bounds. See docs/mathematics.md, "Intervals"."""

import math
from typing import Any, NamedTuple

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.samplers.records import (
    NO_FLOATS,
    NO_INTEGERS,
    Floats,
    Integers,
    LinearMap,
    add_transposed,
    floats,
    integers,
    times,
)
from fatso_pm.samplers.special import softplus


class IntervalWalls(NamedTuple):
    """The fields of `transforms.placement.Intervals`. By default there are none."""

    place: Integers = NO_INTEGERS
    lower: Floats = NO_FLOATS
    upper: Floats = NO_FLOATS
    variance_weights: LinearMap = LinearMap()


class Squeezed(NamedTuple):
    """The log Jacobian of all intervals, and the slopes of each one's value and log Jacobian.

    They are in its input ``y``, and in its squared softness.
    """

    log_jacobian: float
    value_in_y: np.ndarray
    value_in_square: np.ndarray
    jacobian_in_y: np.ndarray
    jacobian_in_square: np.ndarray


@kernel(error_model="numpy")
def squeeze(walls: Any, variances: np.ndarray, y: np.ndarray) -> Squeezed:
    """Replace each bounded ``y`` by ``edge + unit * (softplus(a) - softplus(a - width))``.

    ``a = (y - edge) / unit``. The ``edge`` is a finite end, ``unit`` is the softness with the sign
    that points inwards, and ``width`` is the interval's in such units.

        log Jacobian = log(1 - exp(-width)) - softplus(-a) - softplus(a - width)
    """
    place, lower, upper = integers(walls.place), floats(walls.lower), floats(walls.upper)
    squares = times(walls.variance_weights, variances)
    value_in_y, value_in_square = np.empty(len(place)), np.empty(len(place))
    jacobian_in_y, jacobian_in_square = np.empty(len(place)), np.empty(len(place))
    total = 0.0
    for i in range(len(place)):
        j, softness = place[i], math.sqrt(squares[i])
        edge, unit = (lower[i], softness) if lower[i] > -math.inf else (upper[i], -softness)
        a = (y[j] - edge) / unit
        width = (upper[i] - lower[i]) / softness

        # The near end. Inside, adding the small push to y loses fewer digits than softplus(a).
        push, push_slope = softplus(-a)
        value = y[j] + unit * push if a > 0 else edge + unit * softplus(a)[0]
        log_jacobian = -push
        jacobian_in_a, jacobian_in_log_width = push_slope, 0.0
        value_in_log_softness = unit * (push + a * push_slope)
        if width < math.inf:
            excess, excess_slope = softplus(a - width)
            value = min(max(value - unit * excess, lower[i]), upper[i])
            log_jacobian += math.log(-math.expm1(-width)) - excess
            jacobian_in_a -= excess_slope
            jacobian_in_log_width = width * (1 / math.expm1(width) + excess_slope)
            value_in_log_softness -= unit * (excess - (a - width) * excess_slope)

        y[j] = value
        total += log_jacobian
        value_in_y[i] = math.exp(log_jacobian)
        jacobian_in_y[i] = jacobian_in_a / unit
        # Both a and width are inversely proportional to the softness.
        value_in_square[i] = value_in_log_softness / (2 * squares[i])
        jacobian_in_square[i] = -(a * jacobian_in_a + jacobian_in_log_width) / (2 * squares[i])
    return Squeezed(total, value_in_y, value_in_square, jacobian_in_y, jacobian_in_square)


@kernel(error_model="numpy")
def squeeze_gradient(
    walls: Any, squeezed: Squeezed, d_y: np.ndarray, d_variances: np.ndarray
) -> None:
    """Turn ``d_y`` into the gradient before `squeeze`, and add to ``d_variances``."""
    place = integers(walls.place)
    d_squares = np.empty(len(place))
    for i in range(len(place)):
        j = place[i]
        d_squares[i] = d_y[j] * squeezed.value_in_square[i] + squeezed.jacobian_in_square[i]
        d_y[j] = d_y[j] * squeezed.value_in_y[i] + squeezed.jacobian_in_y[i]
    add_transposed(d_variances, 1.0, walls.variance_weights, d_squares)
