"""The bijection from free coordinates onto the interior of a constraint set.

It is an affine map, then a map for each group of walls, then the chart. Each map here has
``apply``, which returns the image and the log Jacobian, and its inverse ``undo``. See
docs/mathematics.md, "Sampling on a set".

Two inputs let the maps adapt to the model's other variables, and both are typically 1:
``scale_ratio`` is the prior's scale over its typical value, and ``precision_ratio`` is the typical
sigma squared over sigma squared.
"""

import math
from typing import Any, override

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

# Stands in for an interval's infinite length, whose gradient is NaN. It is beyond any slack, yet
# finite in single precision, which may be all that JAX has.
_ENDLESS = 1e30
# The radial map's q is at least this, so that it is near the identity well inside the set.
_LEAST_RADIAL_POWER = 8.0


class _FixedMap:
    """``y = centre + scale_ratio * root @ z``, which is placed from the prior alone."""

    def __init__(self, affine: Fixed, scale_ratio: Any, precision_ratio: Any) -> None:
        self.affine = affine
        self.scale_ratio = scale_ratio
        self.variances = pt.atleast_1d(scale_ratio**2)

    def apply(self, z: Any) -> tuple[Any, Any]:
        affine = self.affine
        log_det = affine.log_det + len(affine.centre) * pt.log(self.scale_ratio)
        return constant(affine.centre) + self.scale_ratio * dot(affine.root, z), log_det

    def undo(self, y: Any) -> Any:
        return dot(self.affine.inverse, y - constant(self.affine.centre)) / self.scale_ratio


class _ConditionalMap:
    """``y = centre + root @ u``, with ``u`` from a Gaussian approximation to the posterior.

    Along the axes that the data inform, ``u`` has ``mean`` and ``sd``. In all other directions it
    keeps the prior's sd, which is ``scale_ratio``. See docs/mathematics.md, "Whitening".
    """

    def __init__(self, affine: Conditional, scale_ratio: Any, precision_ratio: Any) -> None:
        self.affine = affine
        self.scale_ratio = scale_ratio
        self.variance = 1 / (precision_ratio * constant(affine.precision) + 1 / scale_ratio**2)
        self.sd = pt.sqrt(self.variance)
        self.centre = constant(affine.centre)
        linear_term = constant(affine.shift)
        if affine.prior_mean.any():
            linear_term -= scale_ratio * constant(affine.precision * affine.prior_mean_along)
            self.centre += scale_ratio * constant(affine.through_root(affine.prior_mean))
        self.mean = precision_ratio * self.variance * linear_term

    @property
    def variances(self) -> Any:
        """The variance along each informed axis, and then that of all other directions."""
        return pt.concatenate([self.variance, pt.atleast_1d(self.scale_ratio**2)])

    def apply(self, z: Any) -> tuple[Any, Any]:
        affine = self.affine
        prior_sd = self.scale_ratio
        if affine.axes is None:
            u = self.sd * z + self.mean
        else:
            axes = constant(affine.axes)
            u = prior_sd * z + pt.dot(axes, (self.sd - prior_sd) * pt.dot(z, axes) + self.mean)
        step = dot(affine.root, u) if affine.root.ndim == 2 else constant(affine.root) * u
        uninformed = constant(len(affine.centre) - len(affine.precision))
        log_det = (
            pt.log(self.sd).sum() + uninformed * pt.log(prior_sd) + constant(affine.root_log_det)
        )
        return self.centre + step, log_det

    def undo(self, y: Any) -> Any:
        affine = self.affine
        prior_sd = self.scale_ratio
        step = y - self.centre
        if affine.root.ndim == 2:
            inverse, _ = affine.inverted_root
            u = dot(inverse, step)
        else:
            u = step / affine.root
        if affine.axes is None:
            return (u - self.mean) / self.sd
        along = pt.dot(u, affine.axes)
        return u / prior_sd + pt.dot(affine.axes, (along - self.mean) / self.sd - along / prior_sd)


class _IntervalMap:
    """``softplus(a) - softplus(a - width)`` of each slack ``a``: the identity far from both ends.

    Slacks and widths are in units of the softness. A slack is measured from the lower end, or
    from the upper end if that is the only one. See docs/mathematics.md, "Intervals".
    """

    def __init__(self, wall: Intervals, softness: Any) -> None:
        has_lower = np.isfinite(wall.lower)
        width = wall.upper - wall.lower
        self.edge = constant(np.where(has_lower, wall.lower, wall.upper))
        self.unit = constant(np.where(has_lower, 1.0, -1.0)) * softness
        self.two_sided = np.isfinite(width).any()
        if self.two_sided:
            self.width = constant(np.where(np.isfinite(width), width, _ENDLESS)) / softness
            self.ends = constant(wall.lower), constant(wall.upper)

    def apply(self, y: Any) -> tuple[Any, Any]:
        a = (y - self.edge) / self.unit
        near_push = pt.softplus(-a)
        # The two branches are equal, and each keeps its digits on its own side of the edge.
        x = pt.switch(a > 0, y + self.unit * near_push, self.edge + self.unit * pt.softplus(a))
        if not self.two_sided:
            return x, -near_push.sum(-1)
        far_push = pt.softplus(a - self.width)
        log_det = pt.log1mexp(-self.width) - near_push - far_push
        return pt.clip(x - self.unit * far_push, *self.ends), log_det.sum(-1)

    def undo(self, x: Any) -> Any:
        slack = (x - self.edge) / self.unit
        far_shift = pt.log1mexp(slack - self.width) if self.two_sided else 0
        return x + self.unit * (pt.log1mexp(-slack) - far_shift)


class _ProjectionMap:
    """Pushes a point into a polyhedron, along directions that are fixed.

    See docs/mathematics.md, "The softened projection".
    """

    def __init__(self, wall: Polyhedron, softness: Any) -> None:
        self.wall = wall
        self.softness = softness[0]  # one value serves every row

    def _slack(self, y: Any) -> Any:
        return (constant(self.wall.h) - dot(self.wall.G, y)) / self.softness

    def apply(self, y: Any) -> tuple[Any, Any]:
        G = self.wall.whitened
        push, log_det = project(constant(G), constant(G @ G.T), self._slack(y))
        return y - self.softness * dot(self.wall.directions, push), log_det

    def undo(self, x: Any) -> Any:
        return x - self.softness * dot(self.wall.directions, pt.log1mexp(-self._slack(x)))


class _AdaptiveProjectionMap:
    """Pushes a point into a polyhedron, in the metric of the current ``variances``.

    See docs/mathematics.md, "The adaptive projection".
    """

    def __init__(self, wall: AdaptivePolyhedron, variances: Any) -> None:
        self.wall = wall
        rows = constant(wall.G @ wall.directions)
        whitened = rows * pt.sqrt(variances)
        row_sd = pt.sqrt((whitened**2).sum(-1))
        self.whitened = whitened / row_sd[:, None]
        self.softness = wall.softness_factor**0.5 * row_sd
        # How far a unit push of each row moves the point along each of the wall's directions.
        self.moves = wall.softness_factor**0.5 * rows * variances / row_sd[:, None]

    def _slack(self, y: Any) -> Any:
        return (constant(self.wall.h) - dot(self.wall.G, y)) / self.softness

    def apply(self, y: Any) -> tuple[Any, Any]:
        push, log_det = project(self.whitened, self.whitened @ self.whitened.T, self._slack(y))
        return y - dot(self.wall.directions, pt.dot(push, self.moves)), log_det

    def undo(self, x: Any) -> Any:
        return x - dot(self.wall.directions, pt.dot(pt.log1mexp(-self._slack(x)), self.moves))


class _RadialMap:
    """``step / (1 + gauge**q)**(1 / q)`` about the centre, where q is ``power``.

    Only a cone has a softness. It is unchanged by scaling, so its centre can move out with the
    prior's scale. See docs/mathematics.md, "The radial map".
    """

    def __init__(self, wall: ConvexBody, softness: Any) -> None:
        self.wall = wall
        self.dimension = len(wall.centre)
        self.power = max(_LEAST_RADIAL_POWER, self.dimension / 2)
        self.scale = 1.0 if softness is None else softness[0]
        self.centre = self.scale * constant(wall.centre)

    def _log_powered_gauge(self, y: Any) -> Any:
        return self.power * log_gauge(self.wall, (y - self.centre) / self.scale)

    def apply(self, y: Any) -> tuple[Any, Any]:
        log_shrink = pt.softplus(self._log_powered_gauge(y)) / self.power
        x = self.centre + (y - self.centre) * pt.exp(-log_shrink)[..., None]
        return x, -(self.dimension + self.power) * log_shrink

    def undo(self, x: Any) -> Any:
        growth = pt.exp(-pt.log1mexp(self._log_powered_gauge(x)) / self.power)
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

    The variable's last two inputs are ``scale_ratio`` and ``precision_ratio``. A set that is a
    single point gets one free coordinate with a standard normal density, since samplers need one.
    The work is done in double precision, and only the result is rounded to the variable's type.
    For the last step, see docs/mathematics.md, "The chart".
    """

    name = "constrained"
    ndim_supp = 1

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.dimension = placement.chart.dimension

    def _wall_map(self, wall: Any, affine_map: Any) -> tuple[np.ndarray, Any]:
        """Return the coordinates on which a group of walls acts, and its map."""
        if isinstance(wall, AdaptivePolyhedron):
            along_axes = affine_map.variances[:-1]
            return np.arange(self.dimension), _AdaptiveProjectionMap(wall, along_axes)
        softness = None
        if wall.variance_weights is not None:
            softness = pt.sqrt(dot(wall.variance_weights, affine_map.variances))
        place = wall.part.place if isinstance(wall, ConvexBody) else wall.place
        return place, _MAPS[type(wall)](wall, softness)

    def _maps(self, scale_ratio: Any, precision_ratio: Any) -> tuple[Any, list]:
        """Return the affine map, and the `_wall_map` of each group of walls."""
        affine = self.placement.affine
        scale_ratio = pt.as_tensor(scale_ratio).astype("float64")
        precision_ratio = pt.as_tensor(precision_ratio).astype("float64")
        affine_map = _MAPS[type(affine)](affine, scale_ratio, precision_ratio)
        return affine_map, [self._wall_map(wall, affine_map) for wall in self.placement.walls]

    @double_precision()
    def apply(self, z: Any, scale_ratio: Any, precision_ratio: Any) -> tuple[Any, Any]:
        """Return the point of the set, and the log Jacobian for volume within its affine hull."""
        chart = self.placement.chart
        d = self.dimension
        if d == 0:
            normal_logp = -(z[..., 0] ** 2 + math.log(2 * math.pi)) / 2
            return constant(chart.origin) + 0 * z, normal_logp  # 0 * z lends the batch's shape
        affine_map, wall_maps = self._maps(scale_ratio, precision_ratio)
        y, log_det = affine_map.apply(z.astype("float64"))
        for place, wall_map in wall_maps:
            inside, wall_log_det = wall_map.apply(take(y, place, d))
            y = put(y, place, d, inside)
            log_det = log_det + wall_log_det
        for chain in chart.chains:
            y = y[..., chain].set(pt.cumsum(y[..., chain], axis=-1))
        x = constant(chart.origin) + dot(chart.basis, y)
        return x, log_det + constant(chart.log_volume)

    @override
    def backward(self, value: Any, *inputs: Any) -> Any:
        *_, scale_ratio, precision_ratio = inputs
        x, _log_det = self.apply(value, scale_ratio, precision_ratio)
        p = len(self.placement.chart.origin)
        return pt.specify_shape(x.astype(value.dtype), (*value.type.shape[:-1], p))

    @override
    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        *_, scale_ratio, precision_ratio = inputs
        _x, log_det = self.apply(value, scale_ratio, precision_ratio)
        return pt.zeros_like(value[..., 0]) + log_det.astype(value.dtype)

    @override
    @double_precision()
    def forward(self, value: Any, *inputs: Any) -> Any:
        chart = self.placement.chart
        d = self.dimension
        value = pt.as_tensor(value)
        if d == 0:
            return pt.zeros_like(value[..., :1])
        *_, scale_ratio, precision_ratio = inputs
        affine_map, wall_maps = self._maps(scale_ratio, precision_ratio)
        y = dot(chart.inverse, value - chart.origin)
        for place, wall_map in reversed(wall_maps):
            y = put(y, place, d, wall_map.undo(take(y, place, d)))
        z = affine_map.undo(y).astype(value.dtype)
        return pt.specify_shape(z, (*value.type.shape[:-1], d))
