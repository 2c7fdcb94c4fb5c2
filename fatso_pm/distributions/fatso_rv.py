"""The random variables behind `FATSO`: their draws, densities and starting points.

Each is a direction of norm 1 times a radius, and they differ only in the law of the radius. See
docs/mathematics.md, "FATSO is a squared norm".
"""

import math
from typing import Any, override

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import change_dist_size

from fatso_pm.distributions.direction import direction
from fatso_pm.distributions.pymc_private import (
    normalize_rng_param,
    printed_as,
    register_logp,
    register_support_point,
    rv_size_is_none,
)
from fatso_pm.distributions.pytensor_private import normalize_size_param
from fatso_pm.distributions.support import interior_point
from fatso_pm.geometry.volume import KNOTS, log_volume, volume_spline

# The dtype's least positive number, to this power, is added under the norm's square root. That is
# too small to change the norm, and large enough to keep its gradient finite at the origin.
_ROOT_FLOOR_POWER = 0.6
# A floor on ratio - 1 that keeps its log finite. It is far below the spline's first knot.
_LEAST_RATIO_EXCESS = 1e-30
# In log(ratio - 1). It exceeds rounding, so a point clipped to the end stays in the last piece.
_LAST_KNOT_MARGIN = 1e-9


def norm(value: Any, ratio: Any) -> Any:
    """Return FATSO's norm over the last axis."""
    s1 = pt.abs(value).sum(-1)
    s2 = pt.sqr(value).sum(-1)
    floor = np.finfo(s1.dtype).tiny ** _ROOT_FLOOR_POWER
    return (s1 + pt.sqrt(s1**2 + (ratio**2 - 1) * s2 + floor)) / (ratio + 1)


def _log_volume(p: int, ratio: Any) -> Any:
    """Return the unit ball's log volume: exact for a constant ratio, and otherwise a spline."""
    if isinstance(ratio, pt.TensorConstant):
        return np.vectorize(log_volume)(p, ratio.data.astype(float)).astype(ratio.dtype)
    log_excess = pt.log(pt.maximum(ratio.astype("float64") - 1, _LEAST_RATIO_EXCESS))
    log_excess = pt.clip(log_excess, KNOTS[0], KNOTS[-1] - _LAST_KNOT_MARGIN)
    # NaN would give an index outside the table.
    log_excess = pt.switch(pt.isnan(log_excess), 0.0, log_excess)
    spacing = KNOTS[1] - KNOTS[0]
    piece = pt.floor((log_excess - KNOTS[0]) / spacing).astype("int64")
    t = log_excess - KNOTS[0] - spacing * piece
    a, b, c, d = (pt.constant(row)[piece] for row in volume_spline(p))
    return (((a * t + b) * t + c) * t + d).astype(ratio.dtype)


@printed_as("FATSO")
class FATSORV(SymbolicRandomVariable):
    """FATSO with Gaussian tails: ``(radius / scale)**2`` is chi-squared with p degrees of freedom.

    The parameters are the ratio, those of the radius (here the scale alone), and p. A subclass
    gives the radius another law.
    """

    name = "fatso"
    extended_signature = "[rng],[size],(),(),()->[rng],(p)"

    @classmethod
    def rv_op(cls, *params: Any, size: Any = None, rng: Any = None) -> Any:
        """Return the variable, as a graph that draws a direction and then a radius."""
        ratio, *radius_params, length = map(pt.as_tensor, params)
        rng = normalize_rng_param(rng)
        size = normalize_size_param(size)
        batch = pt.broadcast_shape(ratio, *radius_params) if rv_size_is_none(size) else tuple(size)
        radius_params = cls.for_batch(radius_params, batch)
        p = int(length.data)
        next_rng, unit = direction(ratio, np.zeros(p), size=batch, rng=rng, return_next_rng=True)
        next_rng, radius = cls.draw_radius(next_rng, batch, p, *radius_params)
        inputs = [rng, size, ratio, *radius_params, length]
        draw = (unit * radius[..., None]).astype(unit.dtype)
        return cls(inputs=inputs, outputs=[next_rng, draw])(*inputs)

    @staticmethod
    def for_batch(radius_params: list, batch: tuple) -> list:
        """Return parameters that give each member of the batch a radius of its own."""
        return radius_params

    @staticmethod
    def draw_radius(rng: Any, batch: tuple, p: int, *radius_params: Any) -> tuple[Any, Any]:
        """Return the advanced generator, and a radius for each member of the batch."""
        (scale,) = radius_params
        rng, half_chi_squared = pt.random.gamma(
            p / 2, scale=1.0, size=batch, rng=rng, return_next_rng=True
        )
        return rng, scale * pt.sqrt(2 * half_chi_squared)

    @staticmethod
    def logp_at_radius(radius: Any, p: int, *radius_params: Any) -> Any:
        """Return the log density at a point of this norm, plus the unit ball's log volume."""
        (scale,) = radius_params
        constant = math.lgamma(p / 2 + 1) + p / 2 * math.log(2)
        logp = -((radius / scale) ** 2) / 2 - p * pt.log(scale) - constant
        return check_parameters(logp, scale > 0, msg="scale > 0")

    @staticmethod
    def typical_radius(p: int, *radius_params: Any) -> Any:
        """Return a radius at which a sampler can start."""
        scale, *_ = radius_params
        return scale * math.sqrt(p)


@printed_as("StudentFATSO")
class StudentFATSORV(FATSORV):
    """FATSO with Student-t tails. The radius's parameters are the scale and ``nu``."""

    name = "student_fatso"
    extended_signature = "[rng],[size],(),(),(),()->[rng],(p)"

    @staticmethod
    @override
    def draw_radius(rng: Any, batch: tuple, p: int, *radius_params: Any) -> tuple[Any, Any]:
        scale, nu = radius_params
        rng, radius = FATSORV.draw_radius(rng, batch, p, scale)
        rng, precision = pt.random.gamma(
            nu / 2, scale=2 / nu, size=batch, rng=rng, return_next_rng=True
        )
        return rng, radius / pt.sqrt(precision)

    @staticmethod
    @override
    def logp_at_radius(radius: Any, p: int, *radius_params: Any) -> Any:
        scale, nu = radius_params
        constant = pt.gammaln((nu + p) / 2) - pt.gammaln(nu / 2) - math.lgamma(p / 2 + 1)
        logp = (
            constant
            - p / 2 * pt.log(nu * scale**2)
            - (nu + p) / 2 * pt.log1p((radius / scale) ** 2 / nu)
        )
        return check_parameters(logp, scale > 0, nu > 0, msg="scale > 0, nu > 0")


@printed_as("RadialFATSO")
class RadialFATSORV(FATSORV):
    """FATSO with any law of the radius. The radius's one parameter is that ``.dist()``."""

    name = "radial_fatso"

    @staticmethod
    @override
    def for_batch(radius_params: list, batch: tuple) -> list:
        (radius_dist,) = radius_params
        return [change_dist_size(radius_dist, batch)]

    @staticmethod
    @override
    def draw_radius(rng: Any, batch: tuple, p: int, *radius_params: Any) -> tuple[Any, Any]:
        (radius_dist,) = radius_params
        return rng, radius_dist

    @staticmethod
    @override
    def logp_at_radius(radius: Any, p: int, *radius_params: Any) -> Any:
        (radius_dist,) = radius_params
        return pm.logp(radius_dist, radius, warn_rvs=False) - math.log(p) - (p - 1) * pt.log(radius)

    @staticmethod
    @override
    def typical_radius(p: int, *radius_params: Any) -> Any:
        (radius_dist,) = radius_params
        return interior_point(radius_dist)


@register_logp(FATSORV)
def _fatso_logp(op: FATSORV, values: Any, rng: Any, size: Any, *params: Any, **kwargs: Any) -> Any:
    (value,) = values
    ratio, *radius_params, length = params
    p = int(length.data)
    any_batch = [None] * (value.ndim - 1)
    value = pt.specify_shape(value, (*any_batch, p))
    logp = op.logp_at_radius(norm(value, ratio), p, *radius_params) - _log_volume(p, ratio)
    if not rv_size_is_none(size) and size.type.shape[0]:
        logp = logp + pt.zeros(size)
    return check_parameters(logp, ratio > 1, msg="selectivity > 1")


@register_support_point(FATSORV)
def _fatso_support_point(op: FATSORV, rv: Any, rng: Any, size: Any, *params: Any) -> Any:
    # The origin is the mode, but far from the typical set, and singular under some radius laws.
    ratio, *radius_params, length = params
    p = int(length.data)
    radius = op.typical_radius(p, *radius_params)
    signs = np.resize([1.0, -1.0], p)
    return pt.full_like(rv, (radius / norm(pt.as_tensor(signs), ratio))[..., None] * signs)
