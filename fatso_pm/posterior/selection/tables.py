"""Priors of single numbers as tables, so that one compiled sampler takes any of them.

The knots lie a thousandth of their distance from the prior's centre apart. Linear interpolation
then misses a normal's log density by about 1e-6 within three standard deviations.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from fatso_pm.samplers.zeros.target import Table

SPACING = 1e-3
# Knots reach about 1e12 widths from the centre; on a log scale, a factor of 1e30 with this width.
REACH, LOG_REACH, LOG_WIDTH = 28.0, 9.5, 0.01
DIED_AWAY = 5.0  # nats by which the density of a parameter's log must have fallen at that reach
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


def half_normals(least: float, most: float) -> Table:
    """Return the table of an even mixture of half-normals, whose scales double between these."""
    scales = np.geomspace(least, most, 1 + math.ceil(math.log2(most / least)))
    knots = _log_knots(least)
    return Table(knots, special.logsumexp(-((knots[:, None] / scales) ** 2) / 2, 1, 1 / scales))


def of_positive(dist: Any, name: str) -> tuple[Table, float]:
    """Return the table of a PyMC prior on a positive parameter, and a point inside."""
    from fatso_pm.distributions.costs import Cost  # PyMC is slow to import

    cost = Cost(dist)
    if cost.lower < 0:
        raise ValueError(f"other_priors[{name!r}] must be a distribution on positive numbers.")
    knots = _log_knots(cost.inside)
    table = _table(cost.log_densities, knots, cost.inside, cost.lower, cost.upper)
    of_log = table.logs + np.log(np.maximum(table.knots, knots[0]))
    ends = of_log[[0, -1]][[cost.lower == 0, cost.upper == np.inf]]
    # Whichever terms are in, the data hold sigma. They leave the others free in some models.
    if name != "sigma" and (ends > of_log.max() - DIED_AWAY).any():
        raise ValueError(
            f"other_priors[{name!r}] is improper, or spreads over more than 50 powers of ten. The "
            "inclusion probabilities would depend on where it ends: give a narrower one."
        )
    return table, cost.inside


def of_coefficient(dist: Any, usual_width: float) -> tuple[Table, float, float]:
    """Return the table of ``(b - centre) / width`` under a PyMC prior, and those two."""
    from fatso_pm.distributions.costs import Cost

    cost = Cost(dist)
    centre, width = cost.inside, min(cost.width, usual_width)
    knots = centre + width * np.sinh(np.arange(-REACH, REACH, SPACING))
    knots, logs = _table(cost.log_densities, knots, centre, cost.lower, cost.upper)
    knots, distinct = np.unique((knots - centre) / width, return_index=True)
    return Table(knots, logs[distinct]), centre, width
