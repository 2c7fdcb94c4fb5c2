"""A value that gradients do not pass through."""

from collections.abc import Callable
from typing import Any, override

from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

from fatso_pm.compiling import KERNEL_VERSION
from fatso_pm.distributions.pytensor_private import (
    numba_njit,
    register_cached_numba,
    register_vectorize,
)


class Frozen(Op):
    """Like ``disconnected_grad``, which nutpie rewrites away before it differentiates."""

    __props__ = ()
    view_map = {0: [0]}

    @override
    def make_node(self, x: Any) -> Apply:
        return Apply(self, [x], [x.type()])

    @override
    def perform(self, node: Apply, inputs: list, outputs: list) -> None:
        (x,) = inputs
        (storage,) = outputs
        storage[0] = x

    @override
    def infer_shape(self, *args: Any) -> list:
        *_, input_shapes = args  # the arguments before them vary with PyTensor's version
        return input_shapes

    @override
    def connection_pattern(self, node: Apply) -> list:
        return [[False]]

    @override
    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list:
        return [disconnected_type()]


frozen = Frozen()


@register_vectorize(Frozen)
def _vectorize(op: Frozen, node: Apply, x: Any) -> Apply:
    return op.make_node(x)


@register_cached_numba(Frozen)
def _numba_frozen(op: Frozen, node: Apply, **kwargs: Any) -> tuple[Callable, int]:
    @numba_njit
    def same(x: Any) -> Any:
        return x

    return same, KERNEL_VERSION
