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
    op = getattr(variable.owner, "op", None)
    return type(op.scalar_op).__name__ if isinstance(op, Elemwise) else ""


def _last_step(variable: Any, support: Callable[[Any], Support]) -> Support:
    """Return the range of a graph from those of the inputs of its last step."""
    if variable.owner is None:
        raise _UnreadableError
    op, inputs, name = variable.owner.op, variable.owner.inputs, _scalar_name(variable)
    if isinstance(op, Alloc | SpecifyShape) or (name == "Cast" and "float" in variable.dtype):
        return support(inputs[0])
    if isinstance(op, DimShuffle | Subtensor):
        inner = support(inputs[0])
        alike = inner.lower.size == inner.upper.size == 1 and inner.total is None
        if alike:
            return between(inner.lower.item(), inner.upper.item(), fixed=inner.fixed)
        if isinstance(op, DimShuffle) and op.is_left_expand_dims:
            return inner
        raise _UnreadableError
    if name == "Second":
        return support(inputs[1])
    if not name:
        raise _UnreadableError
    first, *others = map(support, inputs)
    if any(part.total is not None for part in (first, *others)):
        raise _UnreadableError
    if name in _MONOTONE:
        return image(lambda x: evaluate([op(constant(x))])[0], first)
    if name in ("Add", "Mul"):
        return reduce(add if name == "Add" else multiply, others, first)
    if name == "Sub":
        return add(first, image(np.negative, others[0]))
    if name == "TrueDiv":
        return multiply(first, image(np.reciprocal, others[0]))
    if name == "Pow" and (exponent := constant_value(inputs[1])) is not None:
        return image(lambda x: x**exponent, first)
    if name == "Pow" and (root := constant_value(inputs[0])) is not None:
        return image(lambda x: root**x, others[0])
    raise _UnreadableError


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
    start = _range(lower)
    stop = between(np.inf, np.inf) if upper is None else _range(upper)
    return between(start.lower, stop.upper, fixed=start.fixed and stop.fixed)


def _of_custom(dist: Any) -> Support:
    """Follow the steps of a `pm.CustomDist` that was built from other distributions."""
    graph, given = inner_graph(dist), list(dist.owner.inputs)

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

    if dist.owner.op.inline_logprob:
        for step in filter(drawn, ancestors([graph], blockers=given)):
            name = _scalar_name(step) if step.type == graph.type else ""
            if name in _FLATTENING or (
                name == "Switch" and not all(map(drawn, step.owner.inputs[1:]))
            ):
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
    known = constant_value(weights)
    if len(components) == 1:
        parts = _unstacked(
            parts[0], dist.owner.op.ndim_supp, 1 if known is None else known.shape[-1]
        )
    if known is not None:
        parts = [part for j, part in enumerate(parts) if known[..., j].any()]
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
    ends = np.broadcast_arrays(stacked.lower, stacked.upper, template)[:2]
    lower, upper = (np.moveaxis(end, -1 - ndim_supp, 0) for end in ends)
    return [between(a, b, stacked.total, stacked.fixed) for a, b in zip(lower, upper, strict=True)]


def _of_interpolated(dist: Any) -> Support:
    points, density = (value.ravel() for value in evaluate(parameters(dist)[:2]))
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
    radius = _support(parameters(dist)[1])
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

    Ends that move with data or with other variables are refused. With ``random_ends``, the result
    then bounds every value that the distribution can take.

    Raises
    ------
    ValueError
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
    """Return a graph for a point strictly inside a scalar distribution's support.

    That is PyMC's support point, unless it lies outside, as it can after truncation.
    """
    lower, upper = support_of(dist, random_ends=True)[:2]
    step = np.maximum(1.0, np.abs(np.where(np.isfinite(lower), lower, upper)))
    with np.errstate(invalid="ignore"):
        one_sided = np.where(np.isfinite(lower), lower + step, upper - step)
        fallback = np.where(np.isfinite(upper - lower), (lower + upper) / 2, one_sided)
    point = support_point(dist)
    inside = (point > lower) & (point < upper)
    return pt.switch(inside, point, np.nan_to_num(fallback, neginf=0.0)).astype(dist.dtype)
