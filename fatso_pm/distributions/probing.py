"""The support of a distribution that is known only by its density, found by evaluating that."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point

from fatso_pm.distributions.graph import (
    INTERPRETED,
    constant_value,
    data_in,
    evaluate,
    parameters,
    shape_of,
    typical,
    without_dims,
)
from fatso_pm.distributions.intervals import (
    GAP,
    LINE,
    POSITIVE,
    UNIT,
    Support,
    SupportError,
    between,
)
from fatso_pm.distributions.pymc_private import PositiveContinuous, UnitContinuous

# The grid has six points in each power of ten. An end below its least size counts as zero.
_SIZES = np.logspace(-12, 12, 145)
_GRID = np.r_[-_SIZES, 0.0, _SIZES]
_DRAWS = 30  # they find a support that is too narrow for the grid
_HALVINGS = 52  # the bits of a double
_UNDERFLOW = 80.0  # exp(-80) is near the least float32, so a smaller density may round to zero
_NEARBY = 0.01  # of an end's size: close enough that a tail which underflows is already tiny
_VECTOR_SIZES = (0.1, 1.0, 10.0, 1000.0)  # sds of the random vectors at which a density is tried

_WAY_OUT = (
    "Write it as pm.CustomDist.dist(..., dist=...) from PyMC's own distributions, or use a "
    "distribution of all real numbers and give the bounds as rules."
)


def _log_density(dist: Any) -> tuple[Callable[[Any], np.ndarray], tuple, bool]:
    """Return the log density with NaN as minus infinity, its shape, and whether data enter it."""
    shape = tuple(int(n) for n in evaluate(shape_of(dist)))
    value = pt.tensor(dtype=dist.dtype, shape=shape)
    try:
        graph = without_dims(typical(pm.logp(typical(dist), value, warn_rvs=False)))
    except NotImplementedError as error:
        raise SupportError(f"PyMC has no density for it. {error}") from error
    function = pm.compile([value], graph, mode=INTERPRETED, on_unused_input="ignore")

    def at(point: Any) -> np.ndarray:
        with np.errstate(all="ignore"):
            result = function(np.broadcast_to(point, shape).astype(dist.dtype))
        return np.where(np.isnan(result), -np.inf, result)

    return at, shape, any("float" in v.dtype for v in data_in(graph))


def _likely_points(dist: Any) -> list[np.ndarray]:
    """Return support points and draws, as far as the distribution has them."""
    points = []
    for make in (support_point, lambda d: d):
        try:
            function = pm.compile(
                [], without_dims(typical(make(dist))), mode=INTERPRETED, random_seed=0
            )
            points += [np.array(function()) for _ in range(_DRAWS)]
        except NotImplementedError:
            continue
    return points


def _edge(logp: Callable, inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """Bisect between points with and without density, and return the last that has some."""
    for _ in range(_HALVINGS):
        middle = (inside + outside) / 2
        positive = logp(middle) > -np.inf
        inside = np.where(positive, middle, inside)
        outside = np.where(positive, outside, middle)
    return inside


def _declared(dist: Any) -> Support:
    """Return the support that the distribution's class in PyMC stands for."""
    if isinstance(dist.owner.op, PositiveContinuous):
        return POSITIVE
    return UNIT if isinstance(dist.owner.op, UnitContinuous) else LINE


def _refuse_gaps(points: np.ndarray, positive: np.ndarray) -> None:
    """Refuse a density that is zero between two of the sorted points at which it is positive."""
    positive_before = np.logical_or.accumulate(positive)
    positive_after = np.logical_or.accumulate(positive[::-1])[::-1]
    # A density may vanish at zero alone, as abs(x) * exp(-x**2) does.
    if (positive_before & positive_after & ~positive & (points != 0)).any():
        raise SupportError(GAP)


def _end(logp: Callable, points: np.ndarray, index: np.ndarray, side: int, peak: Any) -> np.ndarray:
    """Return the lower (``side=-1``) or upper end, from the outermost point that has density."""
    beyond = np.clip(index + side, 0, len(points) - 1)
    inside, outside = (np.take_along_axis(points, i[None], 0).squeeze(0) for i in (index, beyond))
    end = _edge(logp, inside, outside)
    at_zero = np.abs(end) <= _SIZES.min()
    # A tail that only underflows is already tiny a little before its seeming end.
    nearby = logp(end - side * _NEARBY * np.abs(end))
    underflows = ~at_zero & (-np.inf < nearby) & (nearby < peak - _UNDERFLOW)
    endless = (beyond == index) | underflows
    return np.where(endless, side * np.inf, np.where(at_zero, 0.0, end))


def _probe_scalars(dist: Any) -> Support:
    logp, shape, reads_data = _log_density(dist)
    points = np.sort([np.broadcast_to(x, shape) for x in (*_GRID, *_likely_points(dist))], axis=0)
    values = np.array([np.broadcast_to(logp(x), shape) for x in points])
    positive = values > -np.inf
    if not positive.any(0).all():
        raise SupportError(f"no value was found at which its density is positive. {_WAY_OUT}")
    _refuse_gaps(points, positive)

    first = positive.argmax(0)
    last = len(points) - 1 - positive[::-1].argmax(0)
    peak = np.where(np.isfinite(values), values, -np.inf).max(0)
    lower = _end(logp, points, first, -1, peak)
    upper = _end(logp, points, last, 1, peak)
    if not reads_data and all(constant_value(param) is not None for param in parameters(dist)):
        return between(lower, upper)
    # The ends were seen at one value of the parameters, so only the class can vouch for them.
    declared = _declared(dist)
    agrees = np.allclose(lower, declared.lower) and np.allclose(upper, declared.upper)
    return declared._replace(fixed=bool(agrees))


def _probe_vectors(dist: Any) -> Support:
    logp, shape, _ = _log_density(dist)
    noise = np.random.default_rng(0).normal(size=(_DRAWS, *shape))
    for size in _VECTOR_SIZES:
        if not all((logp(size * x) > -np.inf).all() for x in (*noise, 1.0, -1.0)):
            raise SupportError(
                f"its density is zero at some vectors, and it is not known at which. {_WAY_OUT}"
            )
    return LINE


def probe(dist: Any) -> Support:
    """Find where the density is positive. For a vector, that must be everywhere."""
    return _probe_vectors(dist) if dist.owner.op.ndim_supp else _probe_scalars(dist)
