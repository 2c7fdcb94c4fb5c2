"""A scalar distribution that is sampled on its true support.

PyMC's own transform can cover more than that, which leaves NUTS a wall to diverge at, and its own
starting point can lie outside.
"""

from typing import Any, override

import numpy as np
import pymc as pm
from pymc.distributions import transforms
from pymc.distributions.shape_utils import change_dist_size

from fatso_pm.distributions.graph import constant
from fatso_pm.distributions.laws import Law, LawRV
from fatso_pm.distributions.pymc_private import default_transform
from fatso_pm.distributions.support import interior_point, support_of


class _OnSupport(Law):
    """Its one parameter is the distribution, whose density and draws it keeps."""

    name = "OnSupport"
    ndim_supp = 0

    def __init__(self, lower: float, upper: float) -> None:
        ends = [constant(end) if np.isfinite(end) else None for end in (lower, upper)]
        self.transform = transforms.Interval(bounds_fn=lambda *inputs: tuple(ends))

    @override
    def logp(self, value: Any, *params: Any) -> Any:
        (dist,) = params
        return pm.logp(dist, value, warn_rvs=False)

    @override
    def support_point(self, rv: Any, *params: Any) -> Any:
        (dist,) = params
        return interior_point(dist)

    @override
    def resized(self, size: tuple, *params: Any) -> Any:
        (dist,) = params
        dist = change_dist_size(dist, size)
        return LawRV.make(self, dist, dist)


def on_support(dist: Any) -> Any:
    """Return a fresh copy of a scalar distribution, with a transform onto its support."""
    support = support_of(dist)
    lower, upper = float(support.lower.item()), float(support.upper.item())
    fresh = change_dist_size(dist, ())
    default = default_transform(fresh)
    unbounded = (lower, upper) == (-np.inf, np.inf)
    positive = (lower, upper) == (0, np.inf)
    if unbounded or (positive and default is transforms.log):
        return fresh
    return _OnSupport(lower, upper).resized((), fresh)
