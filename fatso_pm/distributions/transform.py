"""The bijection from free coordinates onto the interior of a constraint set."""

import math
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform

from fatso_pm.distributions.graph import constant, dot, double_precision, put, take
from fatso_pm.distributions.projection import project
from fatso_pm.distributions.radial import log_gauge
from fatso_pm.transforms.placement import (
    AdaptivePolyhedron,
    Conditional,
    ConvexBody,
    Fixed,
    Intervals,
    Placement,
    Polyhedron,
)

# Stands in for an infinite width, whose gradient is NaN. JAX may have only single precision.
_ENDLESS = 1e30


class _FixedMap:
    def __init__(self, affine: Fixed, width: Any, gain: Any) -> None:
        self.affine, self.width = affine, width
        self.variances = pt.atleast_1d(width**2)

    def apply(self, z: Any) -> tuple[Any, Any]:
        affine, width = self.affine, self.width
        log_det = affine.log_det + len(affine.centre) * pt.log(width)
        return constant(affine.centre) + width * dot(affine.root, z), log_det

    def undo(self, y: Any) -> Any:
        return dot(self.affine.inverse, y - constant(self.affine.centre)) / self.width


class _ConditionalMap:
    def __init__(self, affine: Conditional, width: Any, gain: Any) -> None:
        self.affine, self.width = affine, width
        self.variance = 1 / (gain * constant(affine.precision) + 1 / width**2)
        self.sd, pull = pt.sqrt(self.variance), constant(affine.shift)
        self.centre = constant(affine.centre)
        if affine.prior_mean.any():
            pull -= width * constant(affine.precision * affine.prior_mean_along)
            self.centre += width * constant(affine.through_root(affine.prior_mean))
        self.mean = gain * self.variance * pull

    @property
    def variances(self) -> Any:
        return pt.concatenate([self.variance, pt.atleast_1d(self.width**2)])

    def apply(self, z: Any) -> tuple[Any, Any]:
        affine, width = self.affine, self.width
        if affine.axes is None:
            u = self.sd * z + self.mean
        else:
            axes = constant(affine.axes)
            u = width * z + pt.dot(axes, (self.sd - width) * pt.dot(z, axes) + self.mean)
        root, dense = constant(affine.root), affine.root.ndim == 2
        volume = np.linalg.slogdet(affine.root)[1] if dense else np.log(affine.root).sum()
        rest = constant(len(affine.centre) - len(affine.precision))
        log_det = pt.log(self.sd).sum() + rest * pt.log(width) + volume
        return self.centre + (pt.dot(root, u) if dense else root * u), log_det

    def undo(self, y: Any) -> Any:
        affine, width = self.affine, self.width
        y = y - self.centre
        u = pt.dot(np.linalg.inv(affine.root), y) if affine.root.ndim == 2 else y / affine.root
        if affine.axes is None:
            return (u - self.mean) / self.sd
        along = pt.dot(u, affine.axes)
        return u / width + pt.dot(affine.axes, (along - self.mean) / self.sd - along / width)


class _IntervalMap:
    """``softplus(a) - softplus(a - width)`` of each slack: the identity far from both ends."""

    def __init__(self, wall: Intervals, softness: Any) -> None:
        rising, width = np.isfinite(wall.lower), wall.upper - wall.lower
        self.edge = constant(np.where(rising, wall.lower, wall.upper))
        self.unit = constant(np.where(rising, 1.0, -1.0)) * softness
        self.closed = np.isfinite(width).any()
        if self.closed:
            self.width = constant(np.where(np.isfinite(width), width, _ENDLESS)) / softness
            self.ends = constant(wall.lower), constant(wall.upper)

    def apply(self, y: Any) -> tuple[Any, Any]:
        a = (y - self.edge) / self.unit
        tail = pt.softplus(-a)
        x = pt.switch(a > 0, y + self.unit * tail, self.edge + self.unit * pt.softplus(a))
        if not self.closed:
            return x, -tail.sum(-1)
        over = pt.softplus(a - self.width)
        log_det = pt.log1mexp(-self.width) - tail - over
        return pt.clip(x - self.unit * over, *self.ends), log_det.sum(-1)

    def undo(self, x: Any) -> Any:
        slack = (x - self.edge) / self.unit
        shift = pt.log1mexp(-slack) - (pt.log1mexp(slack - self.width) if self.closed else 0)
        return x + self.unit * shift


class _ProjectionMap:
    def __init__(self, wall: Polyhedron, softness: Any) -> None:
        self.wall, self.softness = wall, softness[0]

    def _slack(self, y: Any) -> Any:
        return (constant(self.wall.h) - dot(self.wall.G, y)) / self.softness

    def apply(self, y: Any) -> tuple[Any, Any]:
        G = self.wall.whitened
        push, log_det = project(constant(G), constant(G @ G.T), self._slack(y))
        return y - self.softness * dot(self.wall.directions, push), log_det

    def undo(self, x: Any) -> Any:
        return x - self.softness * dot(self.wall.directions, pt.log1mexp(-self._slack(x)))


class _FollowingMap:
    def __init__(self, wall: AdaptivePolyhedron, variances: Any) -> None:
        rows, self.wall = constant(wall.G @ wall.directions), wall
        whitened = rows * pt.sqrt(variances)
        sd = pt.sqrt((whitened**2).sum(-1))
        self.whitened, self.softness = whitened / sd[:, None], wall.sharpness**0.5 * sd
        self.moves = wall.sharpness**0.5 * rows * variances / sd[:, None]

    def _slack(self, y: Any) -> Any:
        return (constant(self.wall.h) - dot(self.wall.G, y)) / self.softness

    def apply(self, y: Any) -> tuple[Any, Any]:
        push, log_det = project(self.whitened, self.whitened @ self.whitened.T, self._slack(y))
        return y - dot(self.wall.directions, pt.dot(push, self.moves)), log_det

    def undo(self, x: Any) -> Any:
        return x - dot(self.wall.directions, pt.dot(pt.log1mexp(-self._slack(x)), self.moves))


class _RadialMap:
    """``step / (1 + gauge**q)**(1 / q)`` about the centre."""

    def __init__(self, wall: ConvexBody, softness: Any) -> None:
        self.wall, self.d = wall, len(wall.centre)
        self.power, self.size = max(8.0, self.d / 2), 1.0 if softness is None else softness[0]
        self.centre = self.size * constant(wall.centre)

    def _exponent(self, y: Any) -> Any:
        return self.power * log_gauge(self.wall, (y - self.centre) / self.size)

    def apply(self, y: Any) -> tuple[Any, Any]:
        shrink = pt.softplus(self._exponent(y)) / self.power
        x = self.centre + (y - self.centre) * pt.exp(-shrink)[..., None]
        return x, -(self.d + self.power) * shrink

    def undo(self, x: Any) -> Any:
        growth = pt.exp(-pt.log1mexp(self._exponent(x)) / self.power)
        return self.centre + (x - self.centre) * growth[..., None]


_MAPS: dict[type, Any] = {
    Fixed: _FixedMap,
    Conditional: _ConditionalMap,
    Intervals: _IntervalMap,
    Polyhedron: _ProjectionMap,
    ConvexBody: _RadialMap,
}


class SetTransform(Transform):
    """Maps free coordinates through a `Placement`.

    The variable's last two inputs are the placement's ``width`` and ``gain``. A set that is a
    single point gets one free coordinate with a standard normal density, since samplers need one.
    The work is done in double precision, and only the result is rounded to the variable's type.
    """

    name = "constrained"
    ndim_supp = 1

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.dimension = placement.chart.dimension

    def _maps(self, width: Any, gain: Any) -> tuple[Any, list[tuple[np.ndarray, Any]]]:
        affine = self.placement.affine
        width, gain = (pt.as_tensor(value).astype("float64") for value in (width, gain))
        first, walls = _MAPS[type(affine)](affine, width, gain), []
        for wall in self.placement.walls:
            if isinstance(wall, AdaptivePolyhedron):
                walls.append((np.arange(self.dimension), _FollowingMap(wall, first.variances[:-1])))
                continue
            softness = (
                None
                if wall.variance_weights is None
                else pt.sqrt(dot(wall.variance_weights, first.variances))
            )
            place = wall.part.place if isinstance(wall, ConvexBody) else wall.place
            walls.append((place, _MAPS[type(wall)](wall, softness)))
        return first, walls

    @double_precision()
    def apply(self, z: Any, width: Any, gain: Any) -> tuple[Any, Any]:
        """Return the point of the set, and the log Jacobian for volume within its affine hull."""
        chart, d = self.placement.chart, self.dimension
        if d == 0:
            return constant(chart.origin) + 0 * z, -(z[..., 0] ** 2 + math.log(2 * math.pi)) / 2
        first, walls = self._maps(width, gain)
        y, log_det = first.apply(z.astype("float64"))
        for place, wall in walls:
            inside, more = wall.apply(take(y, place, d))
            y, log_det = put(y, place, d, inside), log_det + more
        for chain in chart.chains:
            y = y[..., chain].set(pt.cumsum(y[..., chain], axis=-1))
        x = constant(chart.origin) + dot(chart.basis, y)
        return x, log_det + constant(chart.log_volume)

    def backward(self, value: Any, *inputs: Any) -> Any:
        x = self.apply(value, *inputs[-2:])[0].astype(value.dtype)
        return pt.specify_shape(x, (*value.type.shape[:-1], len(self.placement.chart.origin)))

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        log_det = self.apply(value, *inputs[-2:])[1]
        return pt.zeros_like(value[..., 0]) + log_det.astype(value.dtype)

    @double_precision()
    def forward(self, value: Any, *inputs: Any) -> Any:
        chart, d, value = self.placement.chart, self.dimension, pt.as_tensor(value)
        if d == 0:
            return pt.zeros_like(value[..., :1])
        first, walls = self._maps(*inputs[-2:])
        y = dot(chart.inverse, value - chart.origin)
        for place, wall in reversed(walls):
            y = put(y, place, d, wall.undo(take(y, place, d)))
        return pt.specify_shape(first.undo(y).astype(value.dtype), (*value.type.shape[:-1], d))
