"""Find the values of a family's parameter at which the joint objective has a local minimum.

See docs/mathematics.md, "A family's own parameter".
"""

import math
from collections.abc import Callable
from functools import cache

from scipy.optimize import brentq

from fatso_pm.families.base import Parameter

# Steps and tolerances are in the parameter's log. Minima closer than a stride count as one.
STRIDE = 0.7
TOLERANCE = 1e-11


def local_optima(
    update: Callable[[float], float], parameter: Parameter, without_predictors: float
) -> list[float]:
    """Return the stable solutions of ``update(value) = value``.

    ``update`` fits the coefficients at a value and estimates the parameter from that fit. It rises
    with the value, since a loss that counts for more against the penalty is fitted more closely.
    So no solution lies between a value and its update, or above the update of the highest value.
    """
    lowest, highest = math.log(parameter.lowest), math.log(parameter.highest)
    estimate = cache(lambda log_value: update(math.exp(log_value)))

    def within_range(value: float) -> float:
        return min(max(math.log(value), lowest), highest)

    def rise(log_value: float) -> float:
        return within_range(estimate(log_value)) - log_value

    top = highest + rise(highest)
    point = max(min(within_range(without_predictors), top) - STRIDE, lowest)
    while rise(point) <= 0 and point > lowest:  # rules can force a fit that is worse than none
        point = max(point + rise(point) - STRIDE, lowest)
    found = [point] if rise(point) <= 0 else []
    while point < top or rise(point) > 0:
        following = min(point + max(rise(point), 0) + STRIDE, highest)
        if rise(point) > 0 >= rise(following):
            found.append(brentq(rise, point, following, xtol=TOLERANCE))
        point = following
    return [estimate(log_value) for log_value in found]
