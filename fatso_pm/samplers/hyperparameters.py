"""Sigma, the prior's scale and the intercept, from their free coordinates.

See docs/mathematics.md, "The posterior".
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.samplers.special import softplus

NOT_FREE = -1  # the position of a parameter that has no coordinate in theta


class HalfNormal(NamedTuple):
    """A parameter with the prior ``floor + HalfNormal(prior_scale)``, or fixed at ``typical``.

    Its coordinate ``theta[position]`` is 0 at ``typical``, and there a unit of it moves the
    parameter by the share ``step`` of its distance from the floor.
    """

    position: int
    typical: float
    prior_scale: float
    floor: float
    step: float

    @property
    def slope(self) -> float:
        """The slope of ``a`` in `half_normal`, whose log that density leaves out."""
        typical = (self.typical - self.floor) / self.prior_scale
        return self.step * typical / -math.expm1(-typical)


class Positive(NamedTuple):
    """The log of a parameter over its typical value, and its log prior with the Jacobian.

    The two slopes are in the parameter's own coordinate.
    """

    log_ratio: float
    log_density: float
    log_ratio_slope: float
    log_density_slope: float


@kernel(error_model="numpy")
def half_normal(settings: Any, theta: np.ndarray) -> Positive:
    """Return the parameter ``floor + prior_scale * softplus(a)``, where ``a`` is linear in theta.

    log density = -softplus(a)**2 / 2 + log(logistic(a))
    """
    if settings.position == NOT_FREE:
        return Positive(0.0, 0.0, 0.0, 0.0)
    # From here on, everything is in units of the prior's scale.
    floor = settings.floor / settings.prior_scale
    typical = settings.typical / settings.prior_scale - floor
    slope_at_typical = -math.expm1(-typical)
    a_slope = settings.step * typical / slope_at_typical
    a = typical + math.log(slope_at_typical) + a_slope * theta[settings.position]
    value, logistic = softplus(a)
    minus_log_logistic, one_less_logistic = softplus(-a)
    return Positive(
        log_ratio=math.log((floor + value) / (floor + typical)),
        log_density=-minus_log_logistic - value**2 / 2,
        log_ratio_slope=a_slope * logistic / (floor + value),
        log_density_slope=a_slope * (one_less_logistic - value * logistic),
    )


@kernel(error_model="numpy")
def half_normal_gradient(
    settings: Any, parameter: Positive, d_log_ratio: float, d_theta: np.ndarray
) -> None:
    """Write the gradient in the parameter's coordinate, if it has one."""
    if settings.position != NOT_FREE:
        through_value = d_log_ratio * parameter.log_ratio_slope
        d_theta[settings.position] = through_value + parameter.log_density_slope


class TiedScale(NamedTuple):
    """With a given ``k``, ``lam = k / sigma**2``, so the prior's scale follows sigma.

    ``linear`` and ``square`` are the two terms of ``1 / lam`` at the typical scale.
    """

    follows_sigma: bool
    linear: float
    square: float


@kernel(error_model="numpy")
def tied_scale(settings: Any, log_sigma_ratio: float) -> tuple[float, float]:
    """Return the log of the scale's ratio ``r`` to its typical value, and its slope in log sigma.

    linear * r + square * r**2 = (linear + square) * sigma_ratio**2
    """
    linear, square = settings.linear, settings.square
    target = (linear + square) * math.exp(2 * log_sigma_ratio)
    root = math.sqrt(linear**2 + 4 * square * target)
    return math.log(2 * target / (linear + root)), 1 + linear / root


class Intercept(NamedTuple):
    """The fit at the columns' means, less its prior mean, which has a normal prior.

    ``mean`` and ``sd`` are roughly those of its posterior, at the typical sigma.
    """

    position: int
    mean: float
    sd: float
    prior_sd: float


@kernel(error_model="numpy")
def intercept(settings: Any, theta: np.ndarray, log_sigma_ratio: float) -> tuple[float, float]:
    """Return ``c = mean + sd * sigma_ratio * theta[position]``, and its log density.

    log density = -(c / prior_sd)**2 / 2 + log(sigma_ratio)
    """
    if settings.position == NOT_FREE:
        return 0.0, 0.0
    value = settings.mean + settings.sd * math.exp(log_sigma_ratio) * theta[settings.position]
    return value, log_sigma_ratio - (value / settings.prior_sd) ** 2 / 2


@kernel(error_model="numpy")
def intercept_gradient(
    settings: Any, value: float, log_sigma_ratio: float, d_value: float, d_theta: np.ndarray
) -> float:
    """Write the gradient in the intercept's coordinate, and return what it adds in log sigma."""
    if settings.position == NOT_FREE:
        return 0.0
    d_value -= value / settings.prior_sd**2
    d_theta[settings.position] = d_value * settings.sd * math.exp(log_sigma_ratio)
    return 1 + d_value * (value - settings.mean)
