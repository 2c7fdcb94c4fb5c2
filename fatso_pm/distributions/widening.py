"""How far `pm.set_data` has widened a base distribution since its transform was placed.

A transform softens each wall over about one prior sd. Under a much wider prior that wall would be
hard, and NUTS would diverge at it. Under a narrower one it is only softer than it need be.
So the factor found here is the transform's ``scale_ratio``.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors

from fatso_pm.distributions.graph import (
    data_in,
    evaluate,
    inner_graph,
    is_random,
    is_random_variable,
    parameters,
    support_point_alone,
    typical,
    without_dims,
)
from fatso_pm.distributions.pymc_private import CustomSymbolicDistRV, TruncatedRV, untruncated

# The position of the scale among the parameters, by the name of the distribution's Op.
_SCALES = {
    name: position
    for position, names in [
        (0, "halfcauchy exponential ZeroSumNormal"),
        (1, "normal laplace cauchy logistic halfnormal halfstudentt gumbel moyal skewnormal"),
        (1, "exgaussian truncated_normal fatso student_fatso icar"),
        (2, "t"),
        (3, "skewstudentt"),
    ]
    for name in names.split()
}
# These take only positive values, so a typical value is a scale.
_POSITIVE = frozenset("gamma invgamma lognormal weibull rice wald pareto polyagamma".split())
_BOUNDED_SPREAD = 0.25  # about the sd of a uniform on the unit interval


def _custom_spreads(rv: Any) -> list:
    """Return how far a `pm.CustomDist` moves as each draw inside it moves by its own spread."""
    graph = inner_graph(rv)
    given = rv.owner.inputs
    steps = ancestors([graph], blockers=given)
    centres = {v: support_point_alone(v) for v in steps if is_random_variable(v) and v not in given}
    if graph in centres:
        return _spreads(graph)
    spreads = []
    for draw, centre in centres.items():
        for spread in _spreads(draw) or [pt.constant(_BOUNDED_SPREAD)]:
            moved = draw.type.filter_variable((centre + spread.max()).astype(draw.dtype))
            change = graph_replace(graph, centres | {draw: moved}) - graph_replace(graph, centres)
            spreads.append(pt.abs(change))
    return spreads


def _spreads(rv: Any) -> list:
    """Return graphs that grow in proportion to a distribution's spread."""
    op = rv.owner.op
    params = parameters(rv)
    if isinstance(op, TruncatedRV):
        return _spreads(untruncated(rv))
    if isinstance(op, CustomSymbolicDistRV):
        return _custom_spreads(rv)
    if op.name in _SCALES:
        return [params[_SCALES[op.name]]]
    if op.name in _POSITIVE:
        return [support_point_alone(rv)]
    if op.name == "asymmetriclaplace":
        rate, *_ = params
        return [1 / rate]
    if op.name in ("multivariate_normal", "multivariate_studentt"):
        *_, covariance = params
        return [pt.sqrt(pt.diagonal(covariance, axis1=-2, axis2=-1))]
    parts = [param for param in params if is_random_variable(param) and not param.name]
    return [spread for part in parts for spread in _spreads(part)]


def widening(rv: Any, p: int) -> Any:
    """Return a graph for the largest factor by which a coefficient's spread has grown, or 1."""
    factor = pt.constant(1.0, dtype="float64")
    if not data_in(rv):
        return factor
    for spread in _spreads(rv):
        spread = without_dims(typical(spread))
        if not data_in(spread) or is_random(spread):
            continue
        (values,) = evaluate([spread])
        by_coefficient = values.shape[-1:] == (p,)
        spread = spread.max(tuple(range(spread.ndim - 1))) if by_coefficient else spread.max()
        (at_placement,) = evaluate([spread])
        if np.all((at_placement > 0) & (at_placement < np.inf)):
            factor = pt.maximum(factor, (spread / at_placement.astype(float)).max())
    return factor
