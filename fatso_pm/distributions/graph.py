"""Small tools for building and evaluating PyTensor graphs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, support_point
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, graph_inputs, toposort
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.xtensor.type import XTensorType, as_xtensor
from scipy import sparse

from fatso_pm.distributions.pymc_private import TruncatedRV, truncation_bounds, untruncated

# Graphs that run a few times are not worth compiling.
INTERPRETED = pytensor.compile.Mode(linker="py", optimizer="fast_compile")

# Costs of a sparse product, in entries of a dense one: for each nonzero, and once for its indexing.
_SPARSE_ENTRY_COST = 8
_SPARSE_OVERHEAD = 2000


def constant(value: Any) -> Any:
    """Put numbers into a graph in double precision."""
    return pt.constant(np.asarray(value, dtype=float))


def dot(matrix: Any, x: Any) -> Any:
    """Multiply each vector on the last axis of ``x``, at a cost linear in the matrix's entries."""
    rows, columns = matrix.shape
    if sparse.issparse(matrix):
        entries = matrix.tocsr().tocoo()
        one_in_each_row = np.array_equal(entries.row, np.arange(rows))
        if one_in_each_row:
            return entries.data * take(x, entries.col, columns)
        if _SPARSE_ENTRY_COST * entries.nnz + _SPARSE_OVERHEAD < rows * columns:
            zeros = pt.zeros((*x.shape[:-1], rows))
            return zeros[..., entries.row].inc(entries.data * x[..., entries.col])
        matrix = matrix.toarray()
    return pt.dot(x, constant(np.ascontiguousarray(matrix.T)))


def as_slice(index: np.ndarray) -> Any:
    """Return a slice if the index is a run of consecutive positions, which compiles faster."""
    if len(index) and np.array_equal(index, np.arange(index[0], index[0] + len(index))):
        return slice(int(index[0]), int(index[-1]) + 1)
    return np.asarray(index, dtype=int)


def take(x: Any, index: np.ndarray, size: int) -> Any:
    """Index the last axis, whose length is ``size``."""
    return x if np.array_equal(index, np.arange(size)) else x[..., as_slice(index)]


def put(x: Any, index: np.ndarray, size: int, values: Any) -> Any:
    """Return ``x`` with some entries of its last axis replaced."""
    return values if np.array_equal(index, np.arange(size)) else x[..., as_slice(index)].set(values)


@contextmanager
def double_precision() -> Iterator[None]:
    """Build graphs in which Python numbers keep all their digits, whatever ``floatX`` is."""
    if pytensor.config.floatX == "float64":
        yield
        return
    with pytensor.config.change_flags(floatX="float64"):
        yield


def is_random_variable(variable: Any) -> bool:
    """Say whether this is one of PyMC's ordinary distributions, with or without a name."""
    op = getattr(variable.owner, "op", None)
    return isinstance(op, RandomVariable | SymbolicRandomVariable) and isinstance(
        variable.type, pt.TensorType
    )


def parameters(rv: Any) -> list:
    """Return a distribution's parameters: its inputs, less its generators and its size."""
    op = rv.owner.op
    if isinstance(op, TruncatedRV):
        return [*parameters(untruncated(rv)), *truncation_bounds(rv)]
    if isinstance(op, SymbolicRandomVariable) and op.extended_signature is None:
        return [value for value in rv.owner.inputs if isinstance(value.type, pt.TensorType)]
    return list(op.dist_params(rv.owner))


def is_random(variable: Any) -> bool:
    """Say whether a graph's value is random."""
    # Every kind of random variable, those of `pymc.dims` included, has a generator above it.
    return any(isinstance(v.type, RandomType) for v in ancestors([variable]))


def is_known(variable: Any) -> bool:
    """Say whether a graph has a value now: it reads only constants and data."""
    inputs = graph_inputs([variable])
    return not is_random(variable) and all(isinstance(v, Constant | SharedVariable) for v in inputs)


def data_in(variable: Any) -> list:
    """Return the containers, such as `pm.Data` and the lengths of dims, that a graph reads."""
    shared = (v for v in graph_inputs([variable]) if isinstance(v, SharedVariable))
    return [v for v in shared if not isinstance(v.type, RandomType)]


def constant_value(variable: Any) -> np.ndarray | None:
    """Return the value of a graph that has only constants: no data and no random variables."""
    if isinstance(variable, Constant):
        return np.asarray(variable.data)
    if all(isinstance(v, Constant) for v in graph_inputs([variable])):
        (value,) = evaluate([variable])
        return value
    return None


def without_dims(variable: Any) -> Any:
    """Rewrite a graph of `pymc.dims` variables as one of plain tensors."""
    if not any(isinstance(v.type, XTensorType) for v in ancestors([variable])):
        return variable
    plain = variable.values if isinstance(variable.type, XTensorType) else variable
    return rewrite_graph(plain, include=("lower_xtensor",), clone=True)


def inner_graph(variable: Any) -> Any:
    """Return the graph that a symbolic random variable wraps, on the variable's own inputs."""
    node = variable.owner
    copies = dict(zip(node.op.inner_inputs, node.inputs, strict=True))
    # Inner graphs may be frozen, and then cannot be cloned in the usual way.
    for step in toposort(node.op.inner_outputs):
        copy = step.op.make_node(*(copies.get(v, v) for v in step.inputs))
        copies.update(zip(step.outputs, copy.outputs, strict=True))
    return copies[node.op.inner_outputs[variable.index]]


def _at_support_points(variable: Any) -> Any:
    """Replace every random variable in a graph by its support point, where it has one."""
    graph = without_dims(variable)
    drawn = set()  # those without a support point, which stay random
    while parents := [v for v in ancestors([graph]) if is_random_variable(v) and v not in drawn]:
        parent = parents[0]
        try:
            point = support_point_alone(parent)
        except NotImplementedError:
            drawn.add(parent)
            continue
        graph = point if graph is parent else graph_replace(graph, {parent: point})
    return as_xtensor(graph, variable.dims) if isinstance(variable.type, XTensorType) else graph


def support_point_alone(rv: Any) -> Any:
    """Return the support point without ``rv`` in its graph, where it only lends its shape."""
    point = support_point(rv)
    if rv in ancestors([point]):
        point = graph_replace(point, {rv: pt.zeros(shape_of(rv), dtype=rv.dtype)})
    return rv.type.filter_variable(point)


def shape_of(variable: Any) -> tuple:
    """Return the lengths of a variable's axes, in a form that does not need its value."""
    if None not in variable.type.shape:
        return tuple(variable.type.shape)
    shape = rewrite_graph(variable.shape, include=("ShapeOpt", "canonicalize"), clone=True)
    return tuple(shape[i] if n is None else n for i, n in enumerate(variable.type.shape))


def lengths_of(variable: Any) -> tuple[int, ...]:
    """Return the lengths of a variable's axes as numbers, at the current data."""
    return tuple(n if isinstance(n, int) else int(*evaluate([n])) for n in shape_of(variable))


def model_variables(variable: Any) -> list:
    """Return the named random variables and deterministics that a graph reads directly."""
    named = [v for v in ancestors([variable]) if v.name and v.owner and is_random(v)]
    named = [v for v in named if not isinstance(v.type, RandomType)]
    return [v for v in ancestors([variable], blockers=named) if v in named]


def typical(variable: Any) -> Any:
    """Replace the model's variables in a graph by their support points. Data stay as they are."""
    points = {v: v.type.filter_variable(_at_support_points(v)) for v in model_variables(variable)}
    if variable in points:
        return points[variable]
    return graph_replace(variable, points) if points else variable


def given_parameters(function: Callable[[Any], Any], dist: Any) -> Any:
    """Apply a function such as a log CDF to a distribution, with the model's variables held."""
    # PyMC would otherwise try to integrate them out of a `pm.CustomDist`.
    stand_ins = {v: v.type() for v in model_variables(dist)}
    result = pt.as_tensor(function(graph_replace(dist, stand_ins) if stand_ins else dist))
    return graph_replace(result, {new: old for old, new in stand_ins.items()}, strict=False)


def vector_logp(dist: Any, value: Any) -> Any:
    """Return the log density of each vector on the last axis, under scalars or vectors."""
    # By now PyMC may have opened a CustomDist into plain steps, which have no ndim_supp.
    logp = pm.logp(dist, value, warn_rvs=False)
    return logp.sum(-1) if logp.ndim >= max(dist.ndim, value.ndim) else logp


def evaluate(variables: Sequence[Any]) -> list[np.ndarray]:
    """Evaluate graphs once, at the support points of the model's variables."""
    graphs = [v if isinstance(v, pt.Variable) else pt.as_tensor(v) for v in variables]
    outputs = [without_dims(typical(graph)) for graph in graphs]
    return pm.compile([], outputs, mode=INTERPRETED, random_seed=0)()


def vector_length(shape: Any) -> int | None:
    """Return the length of the last axis of ``shape``, which may be a single length or None."""
    if shape is None:
        return None
    is_sequence = shape.ndim > 0 if hasattr(shape, "ndim") else isinstance(shape, tuple | list)
    length = shape[-1] if is_sequence else shape
    if isinstance(length, pt.Variable):
        (length,) = evaluate([length])
    return int(length)
