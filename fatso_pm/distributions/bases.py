"""What is known about a base distribution: its symmetries, its random parts and its size.

For what the symmetries allow, see docs/mathematics.md, "Random parameters in a restricted prior".
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from fatso_pm.distributions.fatso import UnsizedFATSO
from fatso_pm.distributions.fatso_rv import FATSORV, RadialFATSORV
from fatso_pm.distributions.graph import (
    constant_value,
    evaluate,
    inner_graph,
    is_random,
    is_random_variable,
    lengths_of,
    model_variables,
    parameters,
    support_point_alone,
    vector_length,
    without_dims,
)
from fatso_pm.distributions.pymc_private import (
    CustomDistRV,
    CustomSymbolicDistRV,
    TruncatedRV,
    check_dist_not_registered,
    truncation_bounds,
    untruncated,
)
from fatso_pm.distributions.scales import unbroadcast, without_factor
from fatso_pm.distributions.support import interior_point
from fatso_pm.geometry.volume import marginal_scale

# Draws estimate a centre and a spread: as many as fit in so many numbers (8 MB), within these
# limits. Any estimate gives a valid transform, so a rough one will do.
_MOST_NUMBERS = 10**6
_FEWEST_DRAWS = 50
_MOST_DRAWS = 2000
_ONE_SD = (0.16, 0.5, 0.84)  # the quantiles of a normal's mean, and of one sd to each side


class _Family(NamedTuple):
    """The positions of a family's location and scale among its parameters, if it has them.

    The scale's parameter has the coefficients on its last ``scale_axes`` axes. With two it is a
    covariance, and so grows as the scale's square.
    """

    location: int | None
    scale: int | None
    symmetric: bool
    scale_axes: int = 1


# By the name of the distribution's Op.
_FAMILIES = {
    "normal": _Family(location=0, scale=1, symmetric=True),
    "laplace": _Family(location=0, scale=1, symmetric=True),
    "cauchy": _Family(location=0, scale=1, symmetric=True),
    "logistic": _Family(location=0, scale=1, symmetric=True),
    "t": _Family(location=1, scale=2, symmetric=True),
    "halfnormal": _Family(location=0, scale=1, symmetric=False),
    "halfcauchy": _Family(location=None, scale=0, symmetric=False),
    "halfstudentt": _Family(location=None, scale=1, symmetric=False),
    "exponential": _Family(location=None, scale=0, symmetric=False),
    "gamma": _Family(location=None, scale=1, symmetric=False),
    "invgamma": _Family(location=None, scale=1, symmetric=False),
    "weibull": _Family(location=None, scale=1, symmetric=False),
    "ZeroSumNormal": _Family(location=None, scale=0, symmetric=False),
    "multivariate_normal": _Family(location=0, scale=1, symmetric=False, scale_axes=2),
    "multivariate_studentt": _Family(location=1, scale=2, symmetric=False, scale_axes=2),
    "fatso": _Family(location=None, scale=1, symmetric=True, scale_axes=0),
    "student_fatso": _Family(location=None, scale=1, symmetric=True, scale_axes=0),
    "radial_fatso": _Family(location=None, scale=None, symmetric=True),
}


def _is_random(param: Any, parent: Any) -> bool:
    """A mixture's components, and their like, are random only if their own parameters are."""
    if isinstance(parent, SymbolicRandomVariable) and is_random_variable(param) and not param.name:
        return any(_is_random(inner, param.owner.op) for inner in parameters(param))
    return is_random(unbroadcast(param))


def _same_along(param: Any, axis: int = -1) -> bool:
    """Whether a parameter is sure to be the same along an axis, whatever its data become."""
    if param.ndim < -axis or param.type.shape[axis] == 1:
        return True
    value = constant_value(param)
    return value is not None and bool((value == value.take([0], axis)).all())


def _custom_steps(rv: Any) -> list:
    """Return the variables that the ``dist`` function of a `pm.CustomDist` created."""
    given = rv.owner.inputs
    return [v for v in ancestors([inner_graph(rv)], blockers=given) if v not in given]


def _entry_by_entry(rv: Any) -> bool:
    """Whether the entries are independent. A `pm.CustomDist` can claim that, yet take a cumsum."""
    if not isinstance(rv.owner.op, CustomSymbolicDistRV):
        return bool(rv.owner.op.ndim_supp == 0)
    steps = [v for v in _custom_steps(rv) if v.type == rv.type and is_random(v)]
    return rv.owner.op.ndim_supp == 0 and all(
        _entry_by_entry(v)
        if is_random_variable(v)
        else isinstance(v.owner.op, Elemwise | DimShuffle)
        for v in steps
    )


def _identically_distributed(rv: Any) -> bool:
    """Whether the entries on the last axis of a distribution of scalars share one law."""
    op = rv.owner.op
    params = parameters(rv)
    if rv.ndim == 0 or rv.type.shape[-1] == 1:
        return True
    if isinstance(op, CustomDistRV):
        return False  # its functions may treat each entry in its own way
    if isinstance(op, CustomSymbolicDistRV):
        params += [v for v in _custom_steps(rv) if isinstance(v, Constant) and hasattr(v, "ndim")]
    elif isinstance(op, TruncatedRV):
        return _identically_distributed(untruncated(rv)) and all(
            map(_same_along, truncation_bounds(rv))
        )
    elif isinstance(op, pm.Mixture):
        # The last axis of the weights runs over the components, so the entries are on axis -2.
        weights, *components = params
        if len(components) == 1:
            (stacked,) = components
            return all(_same_along(param, -2) for param in (weights, *parameters(stacked)))
        return _same_along(weights, -2) and all(map(_identically_distributed, components))
    elif op.name == "interpolated":
        return True
    return all(map(_same_along, params))


@dataclass(frozen=True, eq=False)
class Base:
    """A continuous distribution ``rv`` of scalars or vectors, for ``p`` coefficients."""

    rv: Any
    p: int

    @property
    def op(self) -> Any:
        """The PyTensor Op, which says what family the distribution belongs to."""
        return self.rv.owner.op

    @cached_property
    def params(self) -> list:
        """The distribution's parameters, as graphs."""
        return parameters(self.rv)

    @cached_property
    def random(self) -> set[int]:
        """The positions of the parameters that depend on other variables of the model."""
        return {i for i, param in enumerate(self.params) if _is_random(param, self.op)}

    @property
    def is_scalar(self) -> bool:
        """Whether this is a distribution of scalars, which must be resized to a vector."""
        return bool(self.op.ndim_supp == 0)

    @cached_property
    def independent(self) -> bool:
        """Whether the coefficients are independent, given the parameters."""
        return _entry_by_entry(self.rv)

    @property
    def is_flat(self) -> bool:
        """Whether the density is constant on its support, and so improper."""
        return self.op.name in ("flat", "half_flat")

    @cached_property
    def _centred(self) -> bool:
        """Whether this is a known family whose location is a constant zero."""
        if self.op.name not in _FAMILIES:
            return False
        location = _FAMILIES[self.op.name].location
        value = 0.0 if location is None else constant_value(unbroadcast(self.params[location]))
        return value is not None and not np.any(value)

    @property
    def symmetric(self) -> bool:
        """Whether flipping the sign of any one coefficient leaves the density unchanged."""
        return self._centred and _FAMILIES[self.op.name].symmetric

    @cached_property
    def exchangeable(self) -> bool:
        """Whether reordering the coefficients leaves the density unchanged."""
        if isinstance(self.op, FATSORV):
            return True
        return self.independent and _identically_distributed(self.rv)

    @cached_property
    def _at_unit_factor(self) -> Any:
        """The scale's parameter without its random factor, in a family centred at zero."""
        family = _FAMILIES[self.op.name] if self._centred else None
        if family is None or family.scale not in self.random:
            return None
        param = without_dims(self.params[family.scale])
        return without_factor(param, frozenset(range(-family.scale_axes, 0)))

    @property
    def scale_position(self) -> int | None:
        """The position of that parameter, if one random factor scales all the coefficients."""
        return None if self._at_unit_factor is None else _FAMILIES[self.op.name].scale

    @property
    def scale(self) -> Any:
        """That factor, with the batch's axes only."""
        axes = _FAMILIES[self.op.name].scale_axes
        factor = self.params[self.scale_position or 0]
        first = (..., *[0] * min(axes, factor.ndim))
        return (factor[first] / self._at_unit_factor[first]) ** (1 / max(axes, 1))

    @property
    def random_names(self) -> list[str]:
        """The names of the model's variables that the parameters depend on."""
        return list(dict.fromkeys(v.name for v in model_variables(self.rv)))

    def at_unit_scale(self) -> "Base":
        """Return the distribution with its random factor set to 1."""
        params = list(self.params)
        params[self.scale_position or 0] = self._at_unit_factor
        if (location := _FAMILIES[self.op.name].location) is not None:
            params[location] = pt.zeros(() if self.is_scalar else self.p, dtype=self.rv.dtype)
        if isinstance(self.op, SymbolicRandomVariable):
            return Base(self.op.rebuild_rv(*params), self.p)
        rng = pt.random.shared_rng(seed=None)
        _, rv = self.op(*params, rng=rng, return_next_rng=True)
        return Base(rv, self.p)

    def sized(self, batch: tuple) -> Any:
        """Return a fresh copy with the shape ``(*batch, p)``."""
        return change_dist_size(self.rv, (*batch, self.p) if self.is_scalar else batch)

    @cached_property
    def own_shape(self) -> tuple[int, ...]:
        """The shape of ``rv`` as it was given."""
        return lengths_of(self.rv)

    @property
    def own_batch(self) -> tuple[int, ...]:
        """The axes of `own_shape` before the coefficients."""
        return self.own_shape[:-1]

    @cached_property
    def _draws(self) -> np.ndarray | None:
        """Draws at typical values of random parameters, with the shape (draws, batch, p)."""
        size = self.p * int(np.prod(self.own_batch))
        many = max(_FEWEST_DRAWS, min(_MOST_DRAWS, _MOST_NUMBERS // size))
        try:
            (draws,) = evaluate([self.sized((many, *self.own_batch))])
        except NotImplementedError:
            return None
        return draws.astype(float).reshape(many, -1, self.p)

    @property
    def has_draws(self) -> bool:
        """Flat bases have none, nor has `pm.ICAR`, or a `pm.CustomDist` with a density alone."""
        return isinstance(self.op, FATSORV) or (not self.is_flat and self._draws is not None)

    def _fatso_spread(self) -> float:
        """Approximate a FATSO coefficient's marginal sd, which needs no draws."""
        if isinstance(self.op, RadialFATSORV):
            ratio, radius_dist, *_ = self.params
            scale = interior_point(radius_dist) / self.p**0.5
        else:
            ratio, scale, *_ = self.params
        ratio, scale = (float(np.median(value)) for value in evaluate([ratio, scale]))
        return scale * marginal_scale(self.p, ratio)

    def location_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """Estimate each coefficient's centre and spread, at typical values of random parameters."""
        p = self.p
        if isinstance(self.op, FATSORV):
            return np.zeros(p), np.full(p, self._fatso_spread())
        if self._draws is None:
            (point,) = evaluate([support_point_alone(self.sized(self.own_batch))])
            return np.median(point.reshape(-1, p), axis=0).astype(float), np.ones(p)
        draws = self._draws
        if self.exchangeable:
            # The coefficients share one law, so pool their draws.
            draws = np.moveaxis(draws, -1, 0).reshape(-1, draws.shape[1], 1)
        low, middle, high = np.quantile(draws, _ONE_SD, axis=0)
        # One transform serves the batch, and walls that are too soft cost less than too hard.
        spread = (high - low).max(0) / 2
        centre = np.zeros(1) if self.symmetric else np.median(middle, axis=0)
        return np.broadcast_to(centre, p), np.broadcast_to(np.where(spread > 0, spread, 1.0), p)


def batch_of(base: Base, shape: tuple | None) -> tuple:
    """Return the lengths of the axes before the last, once they are known to fit the base's."""
    if shape is None:
        return base.own_batch
    batch = tuple(shape)[:-1]
    own = base.own_batch
    if not own:
        return batch
    lengths = tuple(vector_length((n,)) for n in batch)
    pairs = zip(own[::-1], lengths[::-1], strict=False)
    if len(own) > len(lengths) or any(n not in (1, wanted) for n, wanted in pairs):
        raise ValueError(
            f"dist has the batch shape {own}, which does not fit {lengths}, the axes of dims or "
            "shape before the last. Give every axis, with the coefficients last."
        )
    return batch


def base_of(dist: Any, shape: tuple | None, names: Any) -> Base:
    """Check the base distribution, and settle the number of coefficients."""
    lengths = {"shape": vector_length(shape), "names": None if names is None else len(names)}
    if not isinstance(dist, UnsizedFATSO):
        if not isinstance(dist, pt.Variable) or not is_random_variable(dist):
            raise TypeError(
                f"dist must be a .dist(), such as pm.Normal.dist(0, 1); got {dist!r}. Variables "
                "of pymc.dims can be its parameters, as in pm.Normal.dist(mu.values, 1)."
            )
        check_dist_not_registered(dist)
        if not dist.dtype.startswith("float") or dist.owner.op.ndim_supp > 1:
            raise ValueError("dist must be a continuous distribution of scalars or of vectors.")
        own = Base(dist, 0).own_shape
        # Scalars on an axis of length 1 broadcast, unless nothing else gives a length.
        if own and (own[-1] > 1 or dist.owner.op.ndim_supp or not any(lengths.values())):
            lengths["dist"] = own[-1]
    known = {source: length for source, length in lengths.items() if length is not None}
    if len(set(known.values())) != 1 or not all(known.values()):
        raise ValueError(
            "The number of coefficients must come from dims, shape, names or dist, and agree; "
            f"got {known}."
        )
    (p,) = set(known.values())
    return Base(dist.sized(p) if isinstance(dist, UnsizedFATSO) else dist, p)
