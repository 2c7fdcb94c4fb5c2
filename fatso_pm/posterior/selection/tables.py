"""Priors of single numbers as tables, so that one compiled sampler takes any of them.

The knots lie a thousandth of their distance from the prior's centre apart. Linear interpolation
then misses a normal's log density by about 1e-6 within three standard deviations.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fatso_pm.samplers.zeros.target import Table

SPACING = 1e-3
# Knots reach about 1e12 widths from the centre; on a log scale, a factor of 1e30 with this width.
REACH, LOG_REACH, LOG_WIDTH = 28.0, 9.5, 0.01
# Towards an end of the support, where a density may be unbounded, these shares of the way are left.
NEAR_END = np.r_[np.exp(-np.arange(0, 35, 2 * SPACING)), 0.0]


def _table(log_density: Callable, knots: np.ndarray, centre: float, *ends: float) -> Table:
    lower, upper = ends
    near_ends = [end + (centre - end) * NEAR_END for end in ends if np.isfinite(end)]
    knots = np.unique(np.concatenate([knots, *near_ends]))
    knots = knots[(lower <= knots) & (knots <= upper)]
    with np.errstate(all="ignore"):
        logs = log_density(knots)
    return Table(knots[np.isfinite(logs)], logs[np.isfinite(logs)])


def _log_knots(centre: float) -> np.ndarray:
    return centre * np.exp(LOG_WIDTH * np.sinh(np.arange(-LOG_REACH, LOG_REACH, SPACING)))


def half_normal(scale: float, floor: float = 0.0) -> Table:
    """Return the table of ``floor + HalfNormal(scale)``."""
    knots = np.unique(floor + _log_knots(scale))
    return Table(knots, -(((knots - floor) / scale) ** 2) / 2)


def of_positive(dist: Any, name: str) -> tuple[Table, float]:
    """Return the table of a PyMC prior on a positive parameter, and a point inside."""
    from fatso_pm.distributions.costs import Cost  # PyMC is slow to import

    cost = Cost(dist)
    if cost.lower < 0:
        raise ValueError(f"other_priors[{name!r}] must be a distribution on positive numbers.")
    knots = _log_knots(cost.inside)
    return _table(cost.log_densities, knots, cost.inside, cost.lower, cost.upper), cost.inside


def of_coefficient(dist: Any, usual_width: float) -> tuple[Table, float, float]:
    """Return the table of ``(b - centre) / width`` under a PyMC prior, and those two."""
    from fatso_pm.distributions.costs import Cost

    cost = Cost(dist)
    centre, width = cost.inside, min(cost.width, usual_width)
    knots = centre + width * np.sinh(np.arange(-REACH, REACH, SPACING))
    knots, logs = _table(cost.log_densities, knots, centre, cost.lower, cost.upper)
    knots, distinct = np.unique((knots - centre) / width, return_index=True)
    return Table(knots, logs[distinct]), centre, width
