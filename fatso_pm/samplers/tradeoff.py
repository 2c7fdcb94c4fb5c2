"""Joint coordinates for sigma and the prior's scale, where the data fix little but their total.

With as many coefficients as rows, noise and signal explain the response about equally well, so
sigma and the scale lie near a thin arc. Here one coordinate runs along the arc, and the other
across it. See docs/mathematics.md, "Noise against signal".
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.samplers.hyperparameters import Positive
from fatso_pm.samplers.records import NO_FLOATS, Floats, floats


class Tradeoff(NamedTuple):
    """The response's ``squares`` along the data's axes, and the ``precision`` of each axis.

    Both are at the typical values, and the squares are scaled so that ``Q`` in `trade` is 1 there.
    By default there are none, and sigma and the scale each keep a coordinate of their own.
    """

    squares: Floats = NO_FLOATS
    precision: Floats = NO_FLOATS


@kernel(error_model="numpy")
def _on_log_scale(settings: Any, log_ratio: float) -> Positive:
    """Return a `HalfNormal` parameter without a floor, with its own log ratio as the coordinate."""
    log_value = math.log(settings.typical / settings.prior_scale) + log_ratio
    square = math.exp(2 * log_value)
    return Positive(log_ratio, log_value - square / 2, 1.0, 1 - square)


@kernel(error_model="numpy")
def trade(model: Any, theta: np.ndarray) -> tuple[Positive, Positive, float]:
    """Return sigma, the scale, and the arc's slope ``d log(Q) / (2 d log(rho))``.

    log(rho) = scale.step * theta[scale.position]
    Q = sum(squares / (1 + rho**2 * precision))
    log(sigma_ratio) = log(Q) / 2 + sigma.step * theta[sigma.position]
    scale_ratio = rho * sigma_ratio
    """
    squares, precision = floats(model.tradeoff.squares), floats(model.tradeoff.precision)
    log_rho = model.scale.step * theta[model.scale.position]
    rho_squared = math.exp(2 * log_rho)
    Q = fall = 0.0
    for i in range(len(squares)):
        noise_share = 1 / (1 + rho_squared * precision[i])
        Q += squares[i] * noise_share
        fall += squares[i] * noise_share * (1 - noise_share)
    log_sigma_ratio = math.log(Q) / 2 + model.sigma.step * theta[model.sigma.position]
    sigma = _on_log_scale(model.sigma, log_sigma_ratio)
    return sigma, _on_log_scale(model.scale, log_sigma_ratio + log_rho), -fall / Q


@kernel()
def trade_gradient(model: Any, arc_slope: float, d_theta: np.ndarray) -> None:
    """Turn the gradient in the two log ratios, in their places, into that in the coordinates."""
    d_log_scale = d_theta[model.scale.position]
    d_both = d_theta[model.sigma.position] + d_log_scale
    d_theta[model.sigma.position] = model.sigma.step * d_both
    d_theta[model.scale.position] = model.scale.step * (d_log_scale + arc_slope * d_both)
