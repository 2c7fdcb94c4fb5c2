"""Small tools for building and evaluating PyTensor graphs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, support_point
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable
from scipy import sparse

# Graphs that run a few times are not worth compiling.
INTERPRETED = pytensor.compile.Mode(linker="py", optimizer="fast_compile")


def constant(value: Any) -> Any:
    """Put numbers into a graph in double precision."""
    return pt.constant(np.asarray(value, dtype=float))


def dot(matrix: Any, x: Any) -> Any:
    """Multiply each vector on the last axis of ``x``, at a cost linear in the matrix's entries."""
    m, k = matrix.shape
    if sparse.issparse(matrix):
        entries = matrix.tocsr().tocoo()
        if np.array_equal(entries.row, np.arange(m)):
            return entries.data * take(x, entries.col, k)
        if entries.nnz < (m * k - 2000) / 8:
            zeros = pt.zeros((*x.shape[:-1], m))
            return zeros[..., entries.row].inc(entries.data * x[..., entries.col])
        matrix = matrix.toarray()
    return pt.dot(x, constant(np.ascontiguousarray(matrix.T)))


def as_slice(index: np.ndarray) -> Any:
    """Return a slice if the index is a run of consecutive positions, which compiles faster."""
    run = len(index) and np.array_equal(index, np.arange(index[0], index[0] + len(index)))
    return slice(int(index[0]), int(index[-1]) + 1) if run else np.asarray(index, dtype=int)


def take(x: Any, index: np.ndarray, size: int) -> Any:
    """Index the last axis, whose length is ``size``."""
    return x if np.array_equal(index, np.arange(size)) else x[..., as_slice(index)]


def put(x: Any, index: np.ndarray, size: int, values: Any) -> Any:
    """Return ``x`` with some entries of its last axis replaced."""
    return values if np.array_equal(index, np.arange(size)) else x[..., as_slice(index)].set(values)


def is_random_variable(variable: Any) -> bool:
    op = getattr(variable.owner, "op", None)
    return isinstance(op, RandomVariable | SymbolicRandomVariable) and isinstance(
        variable.type, pt.TensorType
    )


def typical(variable: Any) -> Any:
    """Replace the model's variables in a graph by their support points."""
    while parents := [v for v in ancestors([variable]) if v.name and is_random_variable(v)]:
        points = {v: v.type.filter_variable(support_point(v).astype(v.dtype)) for v in parents[:1]}
        variable = points[variable] if variable in points else graph_replace(variable, points)
    return variable


def evaluate(variables: Sequence[Any]) -> list[np.ndarray]:
    """Evaluate graphs once, at the support points of the model's variables."""
    outputs = [typical(pt.as_tensor(variable)) for variable in variables]
    return pm.compile([], outputs, mode=INTERPRETED, random_seed=0)()


def vector_length(shape: Any, *others: Any) -> int | None:
    """Return the length of the last axis of ``shape``, or else the first of ``others`` given."""
    if shape is None:
        return next((int(other) for other in others if other is not None), None)
    last = shape if getattr(shape, "ndim", isinstance(shape, tuple | list)) == 0 else shape[-1]
    return int(evaluate([last])[0] if isinstance(last, pt.Variable) else last)
