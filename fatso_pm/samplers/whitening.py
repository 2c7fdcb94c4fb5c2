"""From free coordinates to the chart's, through a Gaussian that follows sigma and the scale.

This is `transforms.placement.Conditional`. See docs/mathematics.md, "Whitening".
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.linalg import add_multiple, dot
from fatso_pm.samplers.records import Floats, LinearMap, add_transposed, floats, times


class Whitening(NamedTuple):
    """The fields of a `Conditional`. ``axes`` has a row for each axis that the data reach."""

    centre: Floats
    root: LinearMap
    axes: LinearMap
    precision: Floats
    shift: Floats
    prior_mean: Floats
    prior_mean_along: Floats


class Whitened(NamedTuple):
    """The point ``y``, and the variance along each axis followed by that of all other directions.

    ``along`` is ``axes @ z``.
    """

    y: np.ndarray
    variances: np.ndarray
    log_jacobian: float
    along: np.ndarray


@kernel(error_model="numpy")
def whiten(settings: Any, z: np.ndarray, scale_ratio: float, precision_ratio: float) -> Whitened:
    """Return ``y = centre + root @ u``, where ``u = r * (z + prior_mean) + axes.T @ moves``.

    Write ``r`` for the scale's ratio and ``g`` for the precision's. On each axis,

        variance = 1 / (g * precision + 1 / r**2)
        data_mean = g * variance * (shift - r * precision * prior_mean_along)
        move = (sqrt(variance) - r) * along + data_mean

    So ``u`` has that variance along each axis, and the prior's ``r**2`` where the data say nothing.
    """
    precision, shift = floats(settings.precision), floats(settings.shift)
    prior_mean_along = floats(settings.prior_mean_along)
    n_axes, dimension = len(precision), len(z)
    along = times(settings.axes, z)
    variances, moves = np.empty(n_axes + 1), np.empty(n_axes)
    variances[n_axes] = scale_ratio**2
    log_jacobian = (dimension - n_axes) * math.log(scale_ratio)
    for i in range(n_axes):
        variances[i] = 1 / (precision_ratio * precision[i] + 1 / scale_ratio**2)
        linear_term = shift[i] - scale_ratio * precision[i] * prior_mean_along[i]
        data_mean = precision_ratio * variances[i] * linear_term
        moves[i] = (math.sqrt(variances[i]) - scale_ratio) * along[i] + data_mean
        log_jacobian += math.log(variances[i]) / 2
    u = np.zeros(dimension)
    add_multiple(u, scale_ratio, z, dimension)
    add_multiple(u, scale_ratio, floats(settings.prior_mean), dimension)
    add_transposed(u, 1.0, settings.axes, moves)
    y = times(settings.root, u)
    add_multiple(y, 1.0, floats(settings.centre), dimension)
    return Whitened(y, variances, log_jacobian, along)


@kernel(error_model="numpy")
def whiten_gradient(
    settings: Any,
    z: np.ndarray,
    scale_ratio: float,
    precision_ratio: float,
    whitened: Whitened,
    d_y: np.ndarray,
    d_variances: np.ndarray,
    d_z: np.ndarray,
) -> tuple[float, float]:
    """Write the gradient in ``z``, and return what this step adds in log scale and log sigma.

    The log Jacobian's own gradient is included. In the notation of `whiten`, ``g = 1 / sigma**2``
    in ratios, so ``log(variance)`` has the slope ``2 * variance / r**2`` in log scale and
    ``2 * variance * g * precision`` in log sigma.
    """
    precision, shift = floats(settings.precision), floats(settings.shift)
    prior_mean, prior_mean_along = floats(settings.prior_mean), floats(settings.prior_mean_along)
    n_axes, dimension = len(precision), len(z)
    d_u = np.zeros(dimension)
    add_transposed(d_u, 1.0, settings.root, d_y)
    d_moves = times(settings.axes, d_u)

    # Through r * (z + prior_mean), and through the directions that have no axis.
    d_log_scale = scale_ratio * (dot(d_u, z, dimension) + dot(d_u, prior_mean, dimension))
    d_log_scale += dimension - n_axes + 2 * scale_ratio**2 * d_variances[n_axes]
    d_log_sigma = 0.0
    d_along = np.empty(n_axes)
    for i in range(n_axes):
        variance, along = whitened.variances[i], whitened.along[i]
        sd = math.sqrt(variance)
        from_prior = precision_ratio * variance * scale_ratio * precision[i] * prior_mean_along[i]
        data_mean = precision_ratio * variance * shift[i] - from_prior
        # Through the variance: the walls' softness, the move, and the log Jacobian's half.
        d_log_variance = variance * d_variances[i] + d_moves[i] * (sd * along / 2 + data_mean) + 0.5
        d_log_scale += d_log_variance * 2 * variance / scale_ratio**2
        d_log_sigma += d_log_variance * 2 * variance * precision_ratio * precision[i]
        # Through r and g where the move names them.
        d_log_scale -= d_moves[i] * (scale_ratio * along + from_prior)
        d_log_sigma -= d_moves[i] * 2 * data_mean
        d_along[i] = d_moves[i] * (sd - scale_ratio)
    for j in range(dimension):
        d_z[j] = scale_ratio * d_u[j]
    add_transposed(d_z, 1.0, settings.axes, d_along)
    return d_log_scale, d_log_sigma
