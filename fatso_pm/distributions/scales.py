"""Recognise a parameter that is a random number times something fixed, such as ``s * weights``."""

from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.assumptions.specify import SpecifyAssumptions
from pytensor.compile.ops import ViewOp
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, AllocDiag
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.shape import SpecifyShape

from fatso_pm.distributions.graph import constant_value, is_random

# A factor in an operand of one of these becomes a factor of the result.
_PRODUCTS = (ps.Mul, ps.TrueDiv, ps.Reciprocal, ps.Sqrt, ps.Sqr, ps.Abs, ps.Sign, ps.Neg)
_COPIES = (ps.Identity, ps.Cast)
_MATRIX_PRODUCTS = ("Dot", "MatrixInverse", "Cholesky")


def unbroadcast(variable: Any) -> Any:
    """Return what was broadcast to make a variable. Its shape alone can make it look random."""
    op = getattr(variable.owner, "op", None)
    if isinstance(op, Alloc):
        return unbroadcast(variable.owner.inputs[0])
    if isinstance(op, Elemwise) and isinstance(op.scalar_op, ps.Second):
        return unbroadcast(variable.owner.inputs[1])
    return variable


def _is_power(node: Any) -> bool:
    """Say whether an elementwise step raises every entry to one constant power."""
    if not isinstance(node.op.scalar_op, ps.Pow):
        return False
    exponent = constant_value(node.inputs[1])
    return exponent is not None and not np.ptp(exponent)


def without_factor(variable: Any, axes: frozenset[int]) -> Any | None:
    """Return the fixed part of a variable whose random part is one factor along some axes.

    Parameters
    ----------
    variable
        A graph of plain tensors.
    axes
        They count from the end. The factor may differ along the others.

    Returns
    -------
    TensorVariable or None
        None if the variable is not known to have that form.
    """
    if not is_random(variable):
        return variable
    if all(axis < -variable.ndim or variable.type.shape[axis] == 1 for axis in axes):
        return pt.constant(np.ones((1,) * variable.ndim, variable.dtype))
    if (source := unbroadcast(variable)) is not variable:
        part = without_factor(source, axes)
        return None if part is None else pt.atleast_Nd(part, n=variable.ndim)

    node, op = variable.owner, variable.owner.op
    if isinstance(op, SpecifyShape | SpecifyAssumptions | CheckAndRaise | ViewOp):
        return without_factor(node.inputs[0], axes)
    if isinstance(op, AllocDiag) and variable.ndim == 2:
        part = without_factor(node.inputs[0], frozenset({-1}))
        return None if part is None or part.type.shape == (1,) else op(part)
    if isinstance(op, DimShuffle):
        sources = (op.new_order[axis] for axis in axes if axis >= -variable.ndim)
        axes = frozenset(axis - op.input_ndim for axis in sources if axis != "x")
    elif isinstance(op, Elemwise):
        if not isinstance(op.scalar_op, _PRODUCTS + _COPIES) and not _is_power(node):
            return None
    elif type(getattr(op, "core_op", op)).__name__ in _MATRIX_PRODUCTS:
        axes |= {-1, -2}
    else:
        return None
    parts = [without_factor(operand, axes) for operand in node.inputs]
    return None if any(part is None for part in parts) else op(*parts)
