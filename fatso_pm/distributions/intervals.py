"""Arithmetic on supports: what shifting, scaling, bending and mixing do to an interval."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Support(NamedTuple):
    """Bounds on each entry, and the sum over the last axis if that is fixed.

    ``fixed`` is False if the ends move with data or with other variables. The bounds then hold
    wherever those go.
    """

    lower: np.ndarray
    upper: np.ndarray
    total: float | None = None
    fixed: bool = True

    @property
    def is_everything(self) -> bool:
        """Whether this is all real numbers, for any values of the parameters."""
        unbounded = np.all(self.lower == -np.inf) and np.all(self.upper == np.inf)
        return bool(unbounded and self.fixed and self.total is None)


class SupportError(ValueError):
    """A distribution has no density on one interval, or that interval cannot be found."""


GAP = (
    "its support has a gap, which NUTS cannot cross. Use a distribution whose density is positive "
    "on one whole interval."
)


def between(lower: Any, upper: Any, total: float | None = None, fixed: bool = True) -> Support:
    """Return a `Support` with its ends as arrays of floats."""
    return Support(np.asarray(lower, dtype=float), np.asarray(upper, dtype=float), total, fixed)


LINE = between(-np.inf, np.inf)
POSITIVE = between(0, np.inf)
UNIT = between(0, 1)


def overlap(a: Support, b: Support) -> Support:
    """Intersect two intervals entry by entry."""
    lower, upper = np.maximum(a.lower, b.lower), np.minimum(a.upper, b.upper)
    return between(lower, upper, fixed=a.fixed and b.fixed)


def union(parts: Sequence[Support]) -> Support:
    """Join intervals entry by entry, and refuse a gap between them."""
    if any(part.is_everything for part in parts):
        return LINE
    ends = np.broadcast_arrays(*(part.lower for part in parts), *(part.upper for part in parts))
    lower, upper = np.split(np.stack(ends), 2)
    order = np.argsort(lower, axis=0)
    lower = np.take_along_axis(lower, order, axis=0)
    reached = np.maximum.accumulate(np.take_along_axis(upper, order, axis=0))
    if (lower[1:] > reached[:-1]).any():
        raise SupportError(GAP)
    return between(lower[0], reached[-1], fixed=all(part.fixed for part in parts))


def add(a: Support, b: Support) -> Support:
    """Return the range of a sum of independent values."""
    if a.is_everything or b.is_everything:
        return LINE
    return between(a.lower + b.lower, a.upper + b.upper, fixed=a.fixed and b.fixed)


def _unmoved_by(a: Support, factor: Support) -> bool:
    """Whether ``a`` is a half-line from zero, and the factor keeps its sign."""
    half_line = all(np.all(np.isinf(end) | (end == 0)) for end in (a.lower, a.upper))
    return a.fixed and half_line and bool(np.all((factor.lower >= 0) | (factor.upper <= 0)))


def multiply(a: Support, b: Support) -> Support:
    """Return the range of a product of independent values."""
    with np.errstate(invalid="ignore"):
        corners = [x * y for x in (a.lower, a.upper) for y in (b.lower, b.upper)]
    # Zero times infinity adds nothing to the other three corners.
    products = np.stack([np.where(np.isnan(x), 0, x) for x in np.broadcast_arrays(*corners)])
    unmoved = a.is_everything or b.is_everything or _unmoved_by(a, b) or _unmoved_by(b, a)
    return between(products.min(0), products.max(0), fixed=unmoved or (a.fixed and b.fixed))


def image(function: Callable, a: Support) -> Support:
    """Map an interval through a function that is monotone on each side of zero."""
    # The sign of a zero decides the side from which a pole, as in 1 / x, is approached.
    lower = np.where(a.lower == 0, 0.0, a.lower)
    upper = np.where(a.upper == 0, -0.0, a.upper)
    crosses = (lower < 0) & (upper > 0)
    sides = [(lower, np.where(crosses, -0.0, upper)), (np.where(crosses, 0.0, lower), upper)]
    parts = []
    for start, stop in sides:
        with np.errstate(all="ignore"):
            first, last = function(start), function(stop)
        if np.isnan(first).any() or np.isnan(last).any():
            raise SupportError("it applies a function to values at which that is undefined.")
        parts.append(between(np.minimum(first, last), np.maximum(first, last), fixed=a.fixed))
    return union(parts)
