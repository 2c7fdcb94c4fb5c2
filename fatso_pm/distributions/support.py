"""The true support of a PyMC distribution.

PyMC's default transforms are no guide to it: many cover more, and some distributions have none.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import Subtensor

from fatso_pm.distributions.graph import (
    constant,
    constant_value,
    evaluate,
    inner_graph,
    is_random_variable,
    parameters,
    without_dims,
)
from fatso_pm.distributions.intervals import (
    GAP,
    LINE,
    POSITIVE,
    UNIT,
    Support,
    SupportError,
    add,
    between,
    image,
    multiply,
    overlap,
    union,
)
from fatso_pm.distributions.probing import probe
from fatso_pm.distributions.pymc_private import (
    CustomSymbolicDistRV,
    TruncatedRV,
    print_name,
    truncation_bounds,
    untruncated,
)

# Supports that no parameter changes, by the name of the distribution's Op.
_KNOWN = {
    name: support
    for support, names in [
        (LINE, "normal laplace cauchy logistic t flat gumbel moyal exgaussian"),
        (LINE, "asymmetriclaplace skewnormal skewstudentt fatso student_fatso"),
        (LINE, "multivariate_normal multivariate_studentt car icar"),
        (POSITIVE, "halfnormal halfcauchy halfstudentt half_flat exponential gamma invgamma"),
        (POSITIVE, "lognormal weibull rice polyagamma"),
        (UNIT, "beta kumaraswamy"),
        (between(-np.pi, np.pi), "vonmises"),
        (between(0, np.inf, total=1.0), "dirichlet stick_breaking_weights"),
        (between(-np.inf, np.inf, total=0.0), "ZeroSumNormal"),
    ]
    for name in names.split()
}
# The positions of the parameters that are the two ends.
_BOUNDED = {"uniform": (0, 1), "triangular": (0, 2), "truncated_normal": (2, 3)}
# The position of the parameter, never negative, at which the support starts.
_STARTING = {"pareto": 1, "wald": 2}

# Scalar Ops, by the names of their classes. The first kind is monotone on each side of zero.
_MONOTONE = frozenset(
    "Identity Neg Abs Sqr Sqrt Reciprocal Exp Exp2 Expm1 Log Log2 Log10 Log1p Log1mexp Sigmoid "
    "Softplus Sinh Cosh Tanh ArcSinh ArcCosh ArcTanh ArcTan Erf Erfc".split()
)
_FLATTENING = frozenset(
    "Clip Maximum Minimum ScalarMaximum ScalarMinimum Floor Ceil Trunc Sign RoundHalfToEven "
    "RoundHalfAwayFromZero".split()
)

_ATOMS = (
    "it gives single values a positive probability, which NUTS cannot sample. Use a distribution "
    "that has a density, such as pm.Truncated in place of pm.Censored."
)
_MOVING = (
    "its support must be fixed, but may move with pm.Data or with a random variable. Give its "
    "bounds as numbers, or rescale a variable whose bounds are fixed, as in "
    "top * Constrained('u', pm.Uniform.dist(0, 1), ...)."
)


class _UnreadableError(Exception):
    """A graph has a step whose effect on an interval is not known."""


def _scalar_name(variable: Any) -> str:
    """Name the function, such as "Exp", that made a variable entry by entry; or return ""."""
    op = getattr(variable.owner, "op", None)
    return type(op.scalar_op).__name__ if isinstance(op, Elemwise) else ""


def _rearranged(op: Any, inner: Support) -> Support:
    """Return the range of an array whose entries were moved or selected."""
    alike = inner.lower.size == inner.upper.size == 1 and inner.total is None
    if alike:
        return between(inner.lower.item(), inner.upper.item(), fixed=inner.fixed)
    if isinstance(op, DimShuffle) and op.is_left_expand_dims:
        return inner
    raise _UnreadableError


def _arithmetic(variable: Any, operands: list[Support]) -> Support:
    """Return the range of a function that acts entry by entry, from those of its operands."""
    node = variable.owner
    name = _scalar_name(variable)
    if any(operand.total is not None for operand in operands):
        raise _UnreadableError

    def function(x: np.ndarray) -> np.ndarray:
        (value,) = evaluate([node.op(constant(x))])
        return value

    if name in _MONOTONE:
        (argument,) = operands
        return image(function, argument)
    if name == "Add":
        return reduce(add, operands)
    if name == "Mul":
        return reduce(multiply, operands)
    if name == "Sub":
        left, right = operands
        return add(left, image(np.negative, right))
    if name == "TrueDiv":
        numerator, denominator = operands
        return multiply(numerator, image(np.reciprocal, denominator))
    if name == "Pow":
        base, exponent = node.inputs
        base_range, exponent_range = operands
        if (fixed_exponent := constant_value(exponent)) is not None:
            return image(lambda x: x**fixed_exponent, base_range)
        if (fixed_base := constant_value(base)) is not None:
            return image(lambda x: fixed_base**x, exponent_range)
    raise _UnreadableError


def _last_step(variable: Any, support: Callable[[Any], Support]) -> Support:
    """Return the range of a graph from those of the inputs of its last step."""
    node = variable.owner
    if node is None:
        raise _UnreadableError
    name = _scalar_name(variable)
    if isinstance(node.op, Alloc | SpecifyShape) or (name == "Cast" and "float" in variable.dtype):
        value, *_lengths = node.inputs
        return support(value)
    if isinstance(node.op, DimShuffle | Subtensor):
        array, *_indices = node.inputs
        return _rearranged(node.op, support(array))
    if name == "Second":  # PyTensor's way to broadcast a value to the shape of a template
        _template, value = node.inputs
        return support(value)
    if not name:
        raise _UnreadableError
    return _arithmetic(variable, [support(value) for value in node.inputs])


def _range(param: Any) -> Support:
    """Return bounds on every value that a parameter can take."""
    if (value := constant_value(param)) is not None:
        return between(value, value)
    param = without_dims(param)
    try:
        if is_random_variable(param):
            return _support(param)._replace(total=None, fixed=False)
        return _last_step(param, _range)
    except (_UnreadableError, SupportError):
        return LINE._replace(fixed=False)


def _from_to(lower: Any, upper: Any = None) -> Support:
    """Return the interval between two parameters, wherever they go."""
    start = _range(lower)
    stop = between(np.inf, np.inf) if upper is None else _range(upper)
    return between(start.lower, stop.upper, fixed=start.fixed and stop.fixed)


def _of_custom(dist: Any) -> Support:
    """Follow the steps of a `pm.CustomDist` that was built from other distributions."""
    graph = inner_graph(dist)
    given = list(dist.owner.inputs)

    def drawn(variable: Any) -> bool:
        above = ancestors([variable], blockers=given)
        return any(is_random_variable(v) and v not in given for v in above)

    def support(variable: Any) -> Support:
        if not drawn(variable):
            return _range(variable)
        if is_random_variable(variable):
            return _support(variable)
        # Interval arithmetic is exact only if the draw enters once.
        if isinstance(variable.owner.op, Elemwise) and sum(map(drawn, variable.owner.inputs)) > 1:
            raise _UnreadableError
        return _last_step(variable, support)

    def makes_atoms(step: Any) -> bool:
        name = _scalar_name(step) if step.type == graph.type else ""
        if name == "Switch":
            _condition, *branches = step.owner.inputs
            return not all(map(drawn, branches))
        return name in _FLATTENING

    if dist.owner.op.inline_logprob:
        steps = filter(drawn, ancestors([graph], blockers=given))
        if any(map(makes_atoms, steps)):
            raise SupportError(_ATOMS)
    try:
        return support(graph)
    except _UnreadableError:
        return probe(dist)


def _of_mixture(dist: Any) -> Support:
    weights, *components = parameters(dist)
    if any(component.owner.op.name == "Constrained" for component in components):
        raise SupportError(
            "the density of Constrained leaves out its normaliser, so the mixture's weights would "
            "be wrong. Mix the bases, and give the rules once."
        )
    parts = [_support(component) for component in components]
    fixed_weights = constant_value(weights)
    if len(components) == 1:
        (stacked,) = parts
        count = 1 if fixed_weights is None else fixed_weights.shape[-1]
        parts = _unstacked(stacked, dist.owner.op.ndim_supp, count)
    if fixed_weights is not None:
        parts = [part for j, part in enumerate(parts) if fixed_weights[..., j].any()]
    if len({part.total for part in parts}) > 1:
        raise SupportError("its components have different dimensions, so it has no density.")
    joined = union(parts)._replace(total=parts[0].total)
    # Boxes in several dimensions join to a box only if one of them holds the others.
    fills = [np.all(p.lower == joined.lower) and np.all(p.upper == joined.upper) for p in parts]
    if dist.owner.op.ndim_supp and not any(fills):
        raise SupportError("its support is not convex. Use components that share one support.")
    return joined


def _unstacked(stacked: Support, ndim_supp: int, count: int) -> list[Support]:
    """Split the support of a mixture's components, which lie along one axis of a single dist."""
    template = np.zeros((count, *[1] * ndim_supp))
    *ends, _ = np.broadcast_arrays(stacked.lower, stacked.upper, template)
    lower, upper = (np.moveaxis(end, -1 - ndim_supp, 0) for end in ends)
    return [between(a, b, stacked.total, stacked.fixed) for a, b in zip(lower, upper, strict=True)]


def _of_interpolated(dist: Any) -> Support:
    x_points, pdf_points, *_ = parameters(dist)
    points, density = (value.ravel() for value in evaluate([x_points, pdf_points]))
    pieces = np.flatnonzero((density[:-1] > 0) | (density[1:] > 0))
    if (np.diff(pieces) > 1).any():
        raise SupportError(GAP)
    return between(points[pieces[0]], points[pieces[-1] + 1])


def _of_censored(dist: Any) -> Support:
    inner, lower, upper = parameters(dist)
    support = _support(inner)
    if np.any(_range(lower).upper > support.lower) or np.any(_range(upper).lower < support.upper):
        raise SupportError(_ATOMS)
    return support


def _of_radial(dist: Any) -> Support:
    _ratio, radius_dist, _p = parameters(dist)
    radius = _support(radius_dist)
    if not radius.fixed or radius.lower.any() or np.isfinite(radius.upper).any():
        raise SupportError(
            "a bounded radius confines it to a ball or a shell, which rules cannot describe. Use "
            "a radius that takes all positive values."
        )
    return LINE


def _of_constrained(dist: Any) -> Support:
    rules = dist.owner.op.law.rules
    if not rules.is_box or np.equal(*rules.box).any():
        raise SupportError("its rules are more than bounds. Give them to the outer Constrained.")
    return between(*rules.box)


def _support(dist: Any) -> Support:
    """Return any distribution's support: from a table, from its parts, or by probing it."""
    op = dist.owner.op
    if not dist.dtype.startswith("float") or isinstance(op, pm.DiracDelta):
        raise SupportError(_ATOMS)
    if isinstance(op, CustomSymbolicDistRV):
        return _of_custom(dist)
    if isinstance(op, TruncatedRV):
        return overlap(_support(untruncated(dist)), _from_to(*truncation_bounds(dist)))
    if isinstance(op, pm.Censored):
        return _of_censored(dist)
    if isinstance(op, pm.Mixture):
        return _of_mixture(dist)
    if "Hurdle" in type(op).__name__:
        raise SupportError(_ATOMS)
    if op.name in _KNOWN and op.ndim_supp < 2:
        return _KNOWN[op.name]
    if op.name in _BOUNDED:
        return _from_to(*(parameters(dist)[i] for i in _BOUNDED[op.name]))
    if op.name in _STARTING:
        return overlap(POSITIVE, _from_to(parameters(dist)[_STARTING[op.name]]))
    readers = {
        "interpolated": _of_interpolated,
        "radial_fatso": _of_radial,
        "Constrained": _of_constrained,
    }
    return readers.get(op.name, probe)(dist)


def support_of(dist: Any, random_ends: bool = False) -> Support:
    """Return the interval on which each entry has a positive density.

    Parameters
    ----------
    dist
        A distribution of scalars or of vectors.
    random_ends
        Whether to accept ends that move with data or with other variables.

    Returns
    -------
    Support
        The ends. If they move, these bound every value that the distribution can take.

    Raises
    ------
    SupportError
        If the distribution has atoms or gaps, or its support cannot be found.
    """
    try:
        support = _support(dist)
        if not support.fixed and not random_ends:
            raise SupportError(_MOVING)
        if np.any(support.lower >= support.upper):
            raise SupportError("its support is empty or a single point. Check its bounds.")
    except SupportError as error:
        name = print_name(dist.owner.op)
        raise SupportError(f"The {name} distribution cannot be used here: {error}") from None
    return support


def interior_point(dist: Any) -> Any:
    """Return a graph for a point strictly inside a scalar distribution's support."""
    lower, upper, *_ = support_of(dist, random_ends=True)
    step = np.maximum(1.0, np.abs(np.where(np.isfinite(lower), lower, upper)))
    with np.errstate(invalid="ignore"):
        one_sided = np.where(np.isfinite(lower), lower + step, upper - step)
        fallback = np.where(np.isfinite(upper - lower), (lower + upper) / 2, one_sided)
    # PyMC's own point can lie outside, as after truncation.
    point = support_point(dist)
    inside = (point > lower) & (point < upper)
    return pt.switch(inside, point, np.nan_to_num(fallback, neginf=0.0)).astype(dist.dtype)
