"""Minus the log density of a user's scalar prior, in the form that Newton's method needs."""

import threading
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from fatso_pm.distributions.graph import INTERPRETED, evaluate
from fatso_pm.distributions.support import interior_point, support_of

# The step of a difference quotient, as a share of the prior's width: near the cube root of
# rounding, where the two errors of a central difference balance.
_STEP = 1e-6
# A jump in the slope is a corner if it keeps this share of the jump over a span so many times as
# long. A smooth function's would keep a tenth.
_CORNER_SHARE = 0.9
_LONGER_SPAN = 10
# A density is unbounded if its log still rises by this many nats between these shares of the way
# from an end. A bounded one has all but stopped changing by then.
_RISE = 0.01
_NEAR_THE_END = (1e-9, 1e-13)
_TRIAL_WIDTHS = 2.0 ** np.arange(-60, 60)  # 36 powers of ten, for a coefficient in any units
_LARGEST_WIDTH = 1e300  # stands in for a flat prior's, so that steps stay finite
_ENTRIES_TRIED = 10  # of each constant, as corners; a longer one is a table, not a parameter


class _Values(NamedTuple):
    """The whole cost and its slope, at some points."""

    costs: np.ndarray
    slopes: np.ndarray


class Cost:
    """A smooth function plus ``weight * abs(b - place)`` for each of the `corners`.

    ``inside`` is a point where it is finite, and ``lower`` and ``upper`` bound its support.
    """

    def __init__(self, dist: Any) -> None:
        self.dist = dist
        self._lock = threading.Lock()  # threads cannot share a PyTensor function
        support = support_of(dist)
        self.lower, self.upper = float(support.lower), float(support.upper)
        (inside,) = evaluate([interior_point(dist)])
        self.inside = float(inside)

    def __reduce__(self) -> tuple:
        return Cost, (self.dist,)

    @cached_property
    def _function(self) -> Any:
        points = pt.dvector()
        cost = -pm.logp(self.dist, points)
        slope = pt.grad(cost.sum(), points, disconnected_inputs="ignore")
        return pm.compile([points], [cost, slope], mode=INTERPRETED)

    def _at(self, *points: float) -> _Values:
        """Return the whole cost and its slope; rounding may have put a point just outside."""
        with self._lock, np.errstate(all="ignore"):
            return _Values(*self._function(np.clip(points, self.lower, self.upper)))

    def log_densities(self, points: np.ndarray) -> np.ndarray:
        """Return the prior's log density at many points."""
        return -self._at(*points).costs

    @cached_property
    def width(self) -> float:
        """About how far from ``inside`` the cost first changes by one nat; infinite if never."""
        steps = _TRIAL_WIDTHS
        at_inside, *around = self._at(
            self.inside, *(self.inside + steps), *(self.inside - steps)
        ).costs
        with np.errstate(invalid="ignore"):
            changed = ~(np.abs(np.array(around) - at_inside) < 1)
        first_change = np.tile(steps, 2)[changed].min(initial=np.inf)
        return float(min(first_change, self.upper - self.lower))

    @cached_property
    def unbounded(self) -> bool:
        """Whether the density grows without limit at an end of its support."""
        for end in filter(np.isfinite, (self.lower, self.upper)):
            near, nearer = self._at(*(end + (self.inside - end) * np.array(_NEAR_THE_END))).costs
            if nearer < near - _RISE:
                return True
        return False

    @cached_property
    def corners(self) -> list[tuple[float, float]]:
        """The places and weights of corners, such as a Laplace's. They lie at parameters."""
        numbers = (v.data for v in ancestors([self.dist]) if isinstance(v, pt.TensorConstant))
        entries = (float(x) for values in numbers for x in np.ravel(values)[:_ENTRIES_TRIED])
        places = {self.inside, *entries}
        step = _STEP * min(self.width, _LARGEST_WIDTH)
        offsets = step * np.array([-_LONGER_SPAN, -1, 1, _LONGER_SPAN])
        found = []
        for place in sorted(p for p in places if self.lower < p < self.upper):
            far_left, left, right, far_right = self._at(*(place + offsets)).slopes
            with np.errstate(invalid="ignore"):
                jump = right - left
                longer_jump = far_right - far_left
            if jump > _CORNER_SHARE * longer_jump > 0 and jump * step > _STEP**2:
                found.append((place, float(jump) / 2))
        return found

    def value(self, b: float) -> float:
        """Return the whole cost."""
        (cost,) = self._at(b).costs
        return float(cost)

    def derivatives(self, b: float) -> tuple[float, float]:
        """Return the smooth part's slope and curvature; a concave stretch counts as straight."""
        if self.width == np.inf:
            return 0.0, 0.0
        step = _STEP * self.width
        points = np.clip([b - step, b, b + step], self.lower, self.upper)
        slopes = self._at(*points).slopes
        for place, weight in self.corners:
            slopes = slopes - weight * np.sign(points - place)
            if abs(b - place) < step / 2:
                # On a corner the slope is ambiguous, so take the mean of those on either side.
                left, _, right = slopes
                slopes = np.array([left, (left + right) / 2, right])
        outermost = np.flatnonzero(np.isfinite(slopes))[[0, -1]]
        span = np.diff(points[outermost]).item()
        curvature = np.diff(slopes[outermost]).item() / (span or 1.0)
        _, slope, _ = slopes
        return float(slope), max(curvature, 0.0)
