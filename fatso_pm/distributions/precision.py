"""Recompute a single-precision graph in double precision."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scalar import Cast
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.elemwise import CAReduce

from fatso_pm.distributions.graph import double_precision


def _is_single(variable: Any) -> bool:
    return isinstance(variable.type, pt.TensorType) and variable.dtype == "float32"


def _double(variable: Any) -> Any:
    if not _is_single(variable):
        return variable
    if isinstance(variable, pt.TensorConstant):
        return pt.constant(np.asarray(variable.data, dtype=float))
    return variable.astype("float64")


def _step_in_double(node: Any, inputs: list) -> list:
    """Apply a step to inputs in double precision, past any rounding that the step itself does."""
    op = node.op
    if any(map(_is_single, node.outputs)):
        if isinstance(getattr(op, "scalar_op", None), Cast):
            (value,) = inputs
            return [value.astype("float64")]
        if isinstance(op, CAReduce):
            op = op.clone(dtype="float64", acc_dtype="float64")
        elif isinstance(op, MakeVector):
            op = MakeVector("float64")
    if isinstance(op, HasInnerGraph) or isinstance(getattr(op, "core_op", None), HasInnerGraph):
        # A loop or a packaged graph has its types built in.
        pairs = zip(inputs, node.inputs, strict=True)
        inputs = [new.astype("float32") if _is_single(old) else new for new, old in pairs]
    return op.make_node(*inputs).outputs


@double_precision()
def in_double(graphs: list) -> list:
    """Return the same functions with no rounding to float32. Their numbers keep their values."""
    if not any(map(_is_single, ancestors(graphs))):
        return graphs
    copies: dict[Any, Any] = {}
    for node in toposort(graphs):
        inputs = [copies[v] if v in copies else _double(v) for v in node.inputs]
        for old, new in zip(node.outputs, _step_in_double(node, inputs), strict=True):
            copies[old] = _double(new)
    return [copies[v] if v in copies else _double(v) for v in graphs]
