"""Gauges of convex sets: by what factor a step from an interior point overshoots the boundary."""

from functools import singledispatch
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt

from fatso_pm.constraints.curved import Ball, Curved, Nonlinear, Semidefinite
from fatso_pm.distributions.frozen import frozen
from fatso_pm.distributions.graph import constant, dot, take
from fatso_pm.transforms.placement import ConvexBody

_TINY = 1e-30  # keeps ratios and logs finite, in single precision too


@singledispatch
def _gauge(rule: Curved, centre: np.ndarray, step: Any) -> Any:
    raise NotImplementedError


@_gauge.register
def _(rule: Ball, centre: np.ndarray, step: Any) -> Any:
    """Take the largest ratio over the facets that the ray can meet, as its signs flip in turn."""
    columns = rule.columns
    u = constant(rule.weights[columns] / rule.radius) * take(step, columns, len(centre))
    c = constant((rule.weights * centre)[columns] / rule.radius)
    flips = u * c < 0
    order = pt.argsort(frozen(pt.abs(u) / (pt.abs(c) + _TINY)), axis=-1)

    def so_far(values: Any) -> Any:
        return pt.cumsum(pt.take_along_axis(values * flips, order, axis=-1), axis=-1)

    signs = frozen(pt.sign(u))
    top = pt.abs(u).sum(-1, keepdims=True)
    bottom = 1 - (pt.switch(pt.eq(u, 0), pt.abs(c), signs * c)).sum(-1, keepdims=True)
    later = (top - 2 * so_far(pt.abs(u))) / (bottom - 2 * so_far(pt.abs(c)))
    return _largest(pt.concatenate([top / bottom, later], axis=-1))


def _largest(values: Any) -> Any:
    """Like max, but ties share the gradient rather than each taking all of it."""
    best = frozen(pt.eq(values, values.max(-1, keepdims=True)).astype(values.dtype))
    return (best * values).sum(-1) / best.sum(-1)


@_gauge.register
def _(rule: Semidefinite, centre: np.ndarray, step: Any) -> Any:
    k = len(rule.constant)
    whitener = np.linalg.inv(np.linalg.cholesky(rule.matrix(centre)))
    slices = -(whitener @ rule.slices() @ whitener.T).reshape(len(centre), k * k)
    matrix = dot(slices.T, step).reshape((*step.shape[:-1], k, k))
    finite = pt.switch(pt.isfinite(matrix), matrix, 0.0)
    top = frozen(pt.linalg.eigh(frozen(finite))[1])[..., -1]
    return (top[..., :, None] * matrix * top[..., None, :]).sum((-1, -2))


@_gauge.register
def _(rule: Nonlinear, centre: np.ndarray, step: Any) -> Any:
    """Bisect on the log of the gauge, then take its derivative from the implicit function."""
    start, u = constant(rule.inputs @ centre + rule.shift), dot(rule.inputs, step)

    def excess(log_gauge: Any, u: Any, start: Any) -> Any:
        return rule.function.symbolic(start + u * pt.exp(-log_gauge)[..., None])

    def halve(width: Any, high: Any, u: Any, start: Any) -> Any:
        return pt.switch(pt.all(excess(high - width, u, start) <= 0, axis=-1), high - width, high)

    # Below exp(-7) the gauge has no effect on the map, to rounding.
    root = pytensor.scan(
        halve,
        sequences=pt.constant(48 * 0.5 ** np.arange(1, 54)),
        outputs_info=pt.zeros(u.shape[:-1], dtype="float64") + 41.0,
        non_sequences=[frozen(u), start],
        return_updates=False,
    )[-1]
    meets = root > -6.99
    root = frozen(root)
    value = _largest(excess(root, u, start))
    slope = pt.switch(meets, frozen(pt.grad(value.sum(), root)), -np.inf)
    return pt.exp(root - (value - frozen(value)) / slope)


def log_gauge(body: ConvexBody, step: Any) -> Any:
    """Return the log of the body's gauge about its centre, for steps on the last axis."""
    block = body.part.block
    centre, moved = block.origin + block.basis @ body.centre, dot(block.basis, step)
    gauges = [_gauge(rule, centre, moved)[..., None] for rule in block.curved.curved]
    if len(block.h):
        gauges.append(dot(block.G / (block.h - block.G @ body.centre)[:, None], step))
    return pt.log(pt.maximum(_largest(pt.concatenate(gauges, axis=-1)), _TINY))
