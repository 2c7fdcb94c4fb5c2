"""Minus the log density of a user's scalar prior, in the form that Newton's method needs."""

import threading
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from fatso_pm.distributions.graph import INTERPRETED, evaluate
from fatso_pm.distributions.support import interior_point, support_of

STEP = 1e-6  # of a difference quotient, as a share of the prior's width
# A jump in the slope is a corner if it keeps this share when measured ten times closer.
CORNER = 0.9
# A density is unbounded if its log still rises by RISE between these shares of the way to an end.
NEAR_THE_END, RISE = (1e-9, 1e-13), 0.01


class Cost:
    """A smooth function plus ``weight * abs(b - place)`` for each of the `corners`.

    ``inside`` is a point where it is finite, and ``lower`` and ``upper`` bound its support.
    """

    def __init__(self, dist: Any) -> None:
        self.dist, self._lock = dist, threading.Lock()
        self.lower, self.upper = (float(end) for end in support_of(dist)[:2])
        self.inside = float(evaluate([interior_point(dist)])[0])

    def __reduce__(self) -> tuple:
        return Cost, (self.dist,)

    @cached_property
    def _function(self) -> Any:
        points = pt.dvector()
        cost = -pm.logp(self.dist, points)
        slope = pt.grad(cost.sum(), points, disconnected_inputs="ignore")
        return pm.compile([points], [cost, slope], mode=INTERPRETED)

    def _at(self, *points: float) -> list[np.ndarray]:
        """Return the whole cost and its slope; rounding may have put a point just outside."""
        with self._lock, np.errstate(all="ignore"):
            return self._function(np.clip(points, self.lower, self.upper))

    @cached_property
    def width(self) -> float:
        """About how far from ``inside`` the cost first changes by one nat; infinite if never."""
        steps = 2.0 ** np.arange(-60, 60)
        costs = self._at(self.inside, *(self.inside + steps), *(self.inside - steps))[0]
        with np.errstate(invalid="ignore"):
            changed = ~(np.abs(costs[1:] - costs[0]) < 1)
        return float(min(np.tile(steps, 2)[changed].min(initial=np.inf), self.upper - self.lower))

    @cached_property
    def unbounded(self) -> bool:
        """Whether the density grows without limit at an end of its support."""
        for end in filter(np.isfinite, (self.lower, self.upper)):
            near, nearer = self._at(*(end + (self.inside - end) * np.array(NEAR_THE_END)))[0]
            if nearer < near - RISE:
                return True
        return False

    @cached_property
    def corners(self) -> list[tuple[float, float]]:
        """The places and weights of corners, such as a Laplace's. They lie at parameters."""
        numbers = (v.data for v in ancestors([self.dist]) if isinstance(v, pt.TensorConstant))
        places = {self.inside, *(float(x) for values in numbers for x in np.ravel(values)[:10])}
        found, step = [], STEP * min(self.width, 1e300)
        for place in sorted(p for p in places if self.lower < p < self.upper):
            slopes = self._at(*(place + step * np.array([-10, -1, 1, 10])))[1]
            with np.errstate(invalid="ignore"):
                jump, wider = slopes[2] - slopes[1], slopes[3] - slopes[0]
            if jump > CORNER * wider > 0 and jump * step > STEP**2:
                found.append((place, float(jump) / 2))
        return found

    def value(self, b: float) -> float:
        """Return the whole cost."""
        return float(self._at(b)[0][0])

    def derivatives(self, b: float) -> tuple[float, float]:
        """Return the smooth part's slope and curvature; a concave stretch counts as straight."""
        if self.width == np.inf:
            return 0.0, 0.0
        step = STEP * self.width
        points = np.clip([b - step, b, b + step], self.lower, self.upper)
        slopes = self._at(*points)[1]
        for place, weight in self.corners:
            slopes = slopes - weight * np.sign(points - place)
            if abs(b - place) < step / 2:
                slopes[1] = (slopes[0] + slopes[2]) / 2
        known = np.flatnonzero(np.isfinite(slopes))[[0, -1]]
        curvature = np.diff(slopes[known]).item() / (np.diff(points[known]).item() or 1.0)
        return float(slopes[1]), max(curvature, 0.0)
