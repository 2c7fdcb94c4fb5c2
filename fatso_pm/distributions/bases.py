"""What is known about a base distribution: its symmetries, its random parts and its size."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from fatso_pm.distributions.fatso import FATSORV, RadialFATSORV
from fatso_pm.distributions.graph import (
    constant_value,
    evaluate,
    inner_graph,
    is_random,
    is_random_variable,
    parameters,
    shape_of,
    support_point_alone,
)
from fatso_pm.distributions.pymc_private import (
    CustomDistRV,
    CustomSymbolicDistRV,
    TruncatedRV,
    truncation_bounds,
    untruncated,
)
from fatso_pm.distributions.support import interior_point
from fatso_pm.geometry.volume import marginal_scale

# How many draws estimate a centre and a spread, and how many numbers they may hold in all.
_FEWEST_DRAWS, _MOST_DRAWS, _MOST_NUMBERS = 50, 2000, 10**6
_ONE_SD = (0.16, 0.5, 0.84)  # the quantiles of a normal's mean, and of one sd to each side

# Op name: the positions of the location and of the scale, and whether it is symmetric.
_FAMILIES = {
    "normal": (0, 1, True),
    "laplace": (0, 1, True),
    "cauchy": (0, 1, True),
    "logistic": (0, 1, True),
    "t": (1, 2, True),
    "halfnormal": (0, 1, False),
    "halfcauchy": (None, 0, False),
    "halfstudentt": (None, 1, False),
    "exponential": (None, 0, False),
    "fatso": (None, 1, True),
    "student_fatso": (None, 1, True),
    "radial_fatso": (None, None, True),
}


def _is_random(param: Any, parent: Any) -> bool:
    """A mixture's components, and their like, are random only if their own parameters are."""
    if isinstance(parent, SymbolicRandomVariable) and is_random_variable(param) and not param.name:
        return any(_is_random(inner, param.owner.op) for inner in parameters(param))
    return is_random(param)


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
    op, params = rv.owner.op, parameters(rv)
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
        weights, *components = params
        if len(components) == 1:
            return all(_same_along(param, -2) for param in (weights, *parameters(components[0])))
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
        return self.rv.owner.op

    @cached_property
    def params(self) -> list:
        return parameters(self.rv)

    @cached_property
    def random(self) -> set[int]:
        """The positions of the parameters that depend on other variables of the model."""
        return {i for i, param in enumerate(self.params) if _is_random(param, self.op)}

    @property
    def is_scalar(self) -> bool:
        return bool(self.op.ndim_supp == 0)

    @cached_property
    def independent(self) -> bool:
        return _entry_by_entry(self.rv)

    @property
    def is_flat(self) -> bool:
        return self.op.name in ("flat", "half_flat")

    @cached_property
    def _centred(self) -> bool:
        if self.op.name not in _FAMILIES:
            return False
        location = _FAMILIES[self.op.name][0]
        value = 0.0 if location is None else constant_value(self.params[location])
        return value is not None and not np.any(value)

    @property
    def symmetric(self) -> bool:
        """Whether flipping the sign of any one coefficient leaves the density unchanged."""
        return self._centred and _FAMILIES[self.op.name][2]

    @cached_property
    def exchangeable(self) -> bool:
        """Whether reordering the coefficients leaves the density unchanged."""
        if isinstance(self.op, FATSORV):
            return True
        return self.independent and _identically_distributed(self.rv)

    @cached_property
    def scale_position(self) -> int | None:
        """The position of the one random scale of a family centred at zero, if it is that."""
        position = _FAMILIES[self.op.name][1] if self._centred else None
        if position is None or position not in self.random:
            return None
        return position if not self.is_scalar or _same_along(self.params[position]) else None

    @property
    def scale(self) -> Any:
        """That scale, with the batch's axes only."""
        scale = self.params[self.scale_position or 0]
        return scale[..., 0] if self.is_scalar and scale.ndim else scale

    def at_unit_scale(self) -> "Base":
        """Return the distribution with its random scale set to 1."""
        params = list(self.params)
        params[self.scale_position or 0] = pt.constant(1.0, dtype=self.rv.dtype)
        if isinstance(self.op, SymbolicRandomVariable):
            return Base(self.op.rebuild_rv(*params), self.p)
        rng = pt.random.shared_rng(seed=None)
        return Base(self.op(*params, rng=rng, return_next_rng=True)[1], self.p)

    def sized(self, batch: tuple) -> Any:
        """Return a fresh copy with the shape ``(*batch, p)``."""
        return change_dist_size(self.rv, (*batch, self.p) if self.is_scalar else batch)

    @cached_property
    def own_shape(self) -> tuple[int, ...]:
        """The shape of ``rv`` as it was given."""
        lengths = shape_of(self.rv)
        return tuple(n if isinstance(n, int) else int(evaluate([n])[0]) for n in lengths)

    @property
    def own_batch(self) -> tuple[int, ...]:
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

    def location_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """Estimate each coefficient's centre and spread, at typical values of random parameters."""
        p = self.p
        if isinstance(self.op, FATSORV):
            ratio, law = self.params[:2]
            scale = interior_point(law) / p**0.5 if isinstance(self.op, RadialFATSORV) else law
            ratio, scale = (float(np.median(value)) for value in evaluate([ratio, scale]))
            return np.zeros(p), np.full(p, scale * marginal_scale(p, ratio))
        if self._draws is None:
            (point,) = evaluate([support_point_alone(self.sized(self.own_batch))])
            return np.median(point.reshape(-1, p), axis=0).astype(float), np.ones(p)
        draws = self._draws
        if self.exchangeable:
            draws = np.moveaxis(draws, -1, 0).reshape(-1, draws.shape[1], 1)
        low, middle, high = np.quantile(draws, _ONE_SD, axis=0)
        # One transform serves the batch, and walls that are too soft cost less than too hard.
        spread = (high - low).max(0) / 2
        centre = np.zeros(1) if self.symmetric else np.median(middle, axis=0)
        return np.broadcast_to(centre, p), np.broadcast_to(np.where(spread > 0, spread, 1.0), p)
