"""Gauges of convex sets: by what factor a step from an interior point overshoots the boundary.

See docs/mathematics.md, "The radial map" for their use, and
docs/mathematics.md, "Gauges" for their formulas.
"""

from functools import singledispatch
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt

from fatso_pm.constraints.curved import Ball, Curved, Nonlinear, Semidefinite
from fatso_pm.distributions.frozen import frozen
from fatso_pm.distributions.graph import constant, dot, take
from fatso_pm.transforms.placement import ConvexBody

_TINY = 1e-30  # beside gauges of order 1; it keeps ratios and logs finite, in single precision too
# A nonlinear rule's log gauge is sought between -7 and 41. Below -7 the gauge has no effect on the
# map, to rounding, and above 41 the boundary is within rounding of the centre, beside the step.
_HIGHEST_LOG_GAUGE = 41.0
_LOG_GAUGE_RANGE = 48
_HALVINGS = 53  # the bits of a double
_NEVER_MEETS = -6.99  # a search that ends at the bottom of its range has found no boundary


def _largest(values: Any) -> Any:
    """Like max, but ties share the gradient rather than each taking all of it."""
    best = frozen(pt.eq(values, values.max(-1, keepdims=True)).astype(values.dtype))
    return (best * values).sum(-1) / best.sum(-1)


@singledispatch
def _gauge(rule: Curved, centre: np.ndarray, step: Any) -> Any:
    """Return the factor by which ``step`` must shrink for ``centre + step`` to meet the rule."""
    raise NotImplementedError


@_gauge.register
def _ball_gauge(rule: Ball, centre: np.ndarray, step: Any) -> Any:
    """Take the largest ratio over the facets that the ray can meet, as its signs flip in turn."""
    columns = rule.columns
    # The step and the centre, in coordinates where the rule is the unit L1 ball.
    u = constant(rule.weights[columns] / rule.radius) * take(step, columns, len(centre))
    c = constant((rule.weights * centre)[columns] / rule.radius)
    flips = u * c < 0
    order = pt.argsort(frozen(pt.abs(u) / (pt.abs(c) + _TINY)), axis=-1)

    def sum_of_unflipped(values: Any) -> Any:
        return pt.cumsum(pt.take_along_axis(values * flips, order, axis=-1), axis=-1)

    # The facet with signs s gives the ratio s @ u / (1 - s @ c). Far along the ray, s is sign(u).
    signs = frozen(pt.sign(u))
    speed = pt.abs(u).sum(-1, keepdims=True)
    slack = 1 - (pt.switch(pt.eq(u, 0), pt.abs(c), signs * c)).sum(-1, keepdims=True)
    nearer = (speed - 2 * sum_of_unflipped(pt.abs(u))) / (slack - 2 * sum_of_unflipped(pt.abs(c)))
    return _largest(pt.concatenate([speed / slack, nearer], axis=-1))


@_gauge.register
def _semidefinite_gauge(rule: Semidefinite, centre: np.ndarray, step: Any) -> Any:
    """Take the largest eigenvalue of the matrix's fall, relative to the matrix at the centre."""
    k = len(rule.constant)
    whitener = np.linalg.inv(np.linalg.cholesky(rule.matrix(centre)))
    slices = -(whitener @ rule.slices() @ whitener.T).reshape(len(centre), k * k)
    matrix = dot(slices.T, step).reshape((*step.shape[:-1], k, k))
    finite = pt.switch(pt.isfinite(matrix), matrix, 0.0)
    # With the eigenvector held fixed, its quadratic form has the eigenvalue's value and gradient.
    _, eigenvectors = pt.linalg.eigh(frozen(finite))
    top = frozen(eigenvectors)[..., -1]
    return (top[..., :, None] * matrix * top[..., None, :]).sum((-1, -2))


@_gauge.register
def _nonlinear_gauge(rule: Nonlinear, centre: np.ndarray, step: Any) -> Any:
    """Bisect on the log of the gauge, then take its derivative from the implicit function."""
    start = constant(rule.inputs @ centre + rule.shift)
    u = dot(rule.inputs, step)

    def excess(log_gauge: Any, u: Any, start: Any) -> Any:
        return rule.function.symbolic(start + u * pt.exp(-log_gauge)[..., None])

    def halve(half_range: Any, high: Any, u: Any, start: Any) -> Any:
        holds = pt.all(excess(high - half_range, u, start) <= 0, axis=-1)
        return pt.switch(holds, high - half_range, high)

    upper_bounds = pytensor.scan(
        halve,
        sequences=pt.constant(_LOG_GAUGE_RANGE * 0.5 ** np.arange(1, _HALVINGS + 1)),
        outputs_info=pt.zeros(u.shape[:-1], dtype="float64") + _HIGHEST_LOG_GAUGE,
        non_sequences=[frozen(u), start],
        return_updates=False,
    )
    root = upper_bounds[-1]
    meets = root > _NEVER_MEETS
    root = frozen(root)
    value = _largest(excess(root, u, start))
    slope = pt.switch(meets, frozen(pt.grad(value.sum(), root)), -np.inf)
    # A Newton step whose value is zero, and whose gradient is that of the root.
    return pt.exp(root - (value - frozen(value)) / slope)


def log_gauge(body: ConvexBody, step: Any) -> Any:
    """Return the log of the body's gauge about its centre, for steps on the last axis."""
    block = body.part.block
    centre = block.origin + block.basis @ body.centre
    moved = dot(block.basis, step)
    gauges = [_gauge(rule, centre, moved)[..., None] for rule in block.curved.curved]
    if len(block.h):
        gauges.append(dot(block.G / (block.h - block.G @ body.centre)[:, None], step))
    return pt.log(pt.maximum(_largest(pt.concatenate(gauges, axis=-1)), _TINY))
