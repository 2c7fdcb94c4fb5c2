"""Random variables that are assembled from others, with a density given by an object."""

from collections.abc import Sequence
from typing import Any, override

import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable

from fatso_pm.distributions.graph import shape_of
from fatso_pm.distributions.pymc_private import (
    register_default_transform,
    register_logp,
    register_resize,
    register_support_point,
    set_print_name,
)


class Law:
    """A density over parameters that are graphs; some may be other distributions."""

    name = "Law"
    ndim_supp = 1
    transform: Any = None
    shown: int | None = None  # how many parameters a printed model shows
    remark = ""  # what it shows in brackets after the name

    def logp(self, value: Any, *params: Any) -> Any:
        """Return the log density of each member of the batch."""
        raise NotImplementedError

    def support_point(self, rv: Any, *params: Any) -> Any:
        """Return a starting point that broadcasts to the shape of ``rv``."""
        return pt.zeros((), dtype=rv.dtype)

    def resized(self, size: tuple, *params: Any) -> Any:
        """Return the variable with the batch shape ``size``."""
        raise NotImplementedError(f"{self.name} cannot be resized.")


class LawRV(SymbolicRandomVariable):
    """Returns its first input, a graph that draws from the law; the others are its parameters."""

    law: Law

    @classmethod
    def make(cls, law: Law, draw: Any, *params: Any) -> Any:
        """Return a variable with this law, whose forward draws are those of ``draw``."""
        inputs = [pt.as_tensor(value) for value in (draw, *params)]
        inner_draw, *inner_params = (value.type() for value in inputs)
        op = cls(
            inputs=[inner_draw, *inner_params],
            outputs=[inner_draw.copy()],
            ndim_supp=law.ndim_supp,
            law=law,
        )
        return op(*inputs)

    def __init__(self, *args: Any, law: Law, **kwargs: Any) -> None:
        self.law = law
        self.name = law.name
        set_print_name(self, law.name, law.remark)
        super().__init__(*args, **kwargs)

    # The inner graphs are all alike, so the law must tell these Ops apart.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, LawRV) and self.law is other.law and super().__eq__(other)

    def __hash__(self) -> int:
        return hash((type(self), id(self.law)))

    @override
    def dist_params(self, node: Any) -> Sequence[Any]:
        _draw, *params = node.inputs
        return params[: self.law.shown]

    @override
    def update(self, node: Any) -> dict:
        return {}


@register_logp(LawRV)
def _logp(op: LawRV, values: Any, draw: Any, *params: Any, **kwargs: Any) -> Any:
    (value,) = values
    return op.law.logp(value, *params)


@register_support_point(LawRV)
def _starting_point(op: LawRV, rv: Any, draw: Any, *params: Any) -> Any:
    # Taking the shape from the variable's value would run its draw, which may be slow or refused.
    return pt.broadcast_to(op.law.support_point(rv, *params), shape_of(rv))


@register_default_transform(LawRV)
def _transform(op: LawRV, rv: Any) -> Any:
    return op.law.transform


@register_resize(LawRV)
def _resize(op: LawRV, rv: Any, new_size: Any, expand: bool = False) -> Any:
    _draw, *params = rv.owner.inputs
    kept_batch = tuple(rv.shape)[: rv.ndim - op.law.ndim_supp] if expand else ()
    return op.law.resized((*new_size, *kept_batch), *params)
