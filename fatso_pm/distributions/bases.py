"""What is known about a base distribution: its symmetries, its random parts and its size."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, support_point
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors

from fatso_pm.distributions.fatso import FATSORV, RadialFATSORV
from fatso_pm.distributions.graph import constant_value, evaluate, is_random_variable, typical
from fatso_pm.geometry.volume import marginal_scale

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
    if isinstance(parent, SymbolicRandomVariable) and is_random_variable(param) and not param.name:
        return any(_is_random(inner, param.owner.op) for inner in _params(param))
    return any(map(is_random_variable, ancestors([param])))


def _params(rv: Any) -> list:
    op = rv.owner.op
    if isinstance(op, SymbolicRandomVariable) and op.extended_signature is None:
        return [value for value in rv.owner.inputs if isinstance(value.type, pt.TensorType)]
    return list(op.dist_params(rv.owner))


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
        return _params(self.rv)

    @cached_property
    def random(self) -> set[int]:
        """The positions of the parameters that depend on other variables of the model."""
        return {i for i, param in enumerate(self.params) if _is_random(param, self.op)}

    @property
    def independent(self) -> bool:
        return bool(self.op.ndim_supp == 0)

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

    def _shared(self, param: Any) -> bool:
        if not self.independent or param.ndim == 0 or param.type.shape[-1] == 1:
            return True
        value = constant_value(param)
        return value is not None and bool((value == value[..., :1]).all())

    @cached_property
    def exchangeable(self) -> bool:
        """Whether reordering the coefficients leaves the density unchanged."""
        known = self.independent or isinstance(self.op, FATSORV)
        return known and all(map(self._shared, self.params))

    @cached_property
    def scale_position(self) -> int | None:
        """The position of the one random scale of a family centred at zero, if it is that."""
        position = _FAMILIES[self.op.name][1] if self._centred else None
        return position if position in self.random and self._shared(self.params[position]) else None

    @property
    def scale(self) -> Any:
        """That scale, with the batch's axes only."""
        scale = self.params[self.scale_position or 0]
        return scale[..., 0] if self.independent and scale.ndim else scale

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
        return change_dist_size(self.rv, (*batch, self.p) if self.independent else batch)

    @cached_property
    def own_shape(self) -> tuple[int, ...]:
        """The shape of ``rv`` as it was given."""
        if None not in self.rv.type.shape:
            return tuple(self.rv.type.shape)
        shape = rewrite_graph(self.rv.shape, include=("ShapeOpt", "canonicalize"))
        return tuple(int(n) for n in evaluate([shape])[0])

    @property
    def own_batch(self) -> tuple[int, ...]:
        return self.own_shape[:-1]

    def location_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """Estimate each coefficient's centre and spread, at typical values of random parameters."""
        p = self.p
        if isinstance(self.op, FATSORV):
            ratio, law = self.params[:2]
            scale = support_point(law) / p**0.5 if isinstance(self.op, RadialFATSORV) else law
            ratio, scale = (float(np.median(value)) for value in evaluate([ratio, scale]))
            return np.zeros(p), np.full(p, scale * marginal_scale(p, ratio))
        many = max(50, min(2000, 10**6 // p))
        draws = evaluate(
            [change_dist_size(typical(self.sized(self.own_batch)), many, expand=True)]
        )[0]
        low, middle, high = np.quantile(
            draws.reshape(-1, 1 if self.exchangeable else p), [0.16, 0.5, 0.84], axis=0
        )
        spread = np.where(high > low, (high - low) / 2, 1.0)
        return np.broadcast_to(middle * (not self.symmetric), p), np.broadcast_to(spread, p)
