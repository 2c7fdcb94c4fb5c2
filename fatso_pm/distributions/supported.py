"""A scalar distribution that is sampled on its true support."""

from typing import Any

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

    name, ndim_supp = "OnSupport", 0

    def __init__(self, lower: float, upper: float) -> None:
        ends = [constant(end) if np.isfinite(end) else None for end in (lower, upper)]
        self.transform = transforms.Interval(bounds_fn=lambda *inputs: tuple(ends))

    def logp(self, value: Any, *params: Any) -> Any:
        return pm.logp(params[0], value, warn_rvs=False)

    def support_point(self, rv: Any, *params: Any) -> Any:
        return interior_point(params[0])

    def resized(self, size: tuple, *params: Any) -> Any:
        dist = change_dist_size(params[0], size)
        return LawRV.make(self, dist, dist)


def on_support(dist: Any) -> Any:
    """Return a fresh copy of a scalar distribution, with a transform onto its support.

    PyMC's own transform can cover more than that, which leaves NUTS a wall to diverge at, and its
    own starting point can lie outside.
    """
    lower, upper = (float(end.item()) for end in support_of(dist)[:2])
    fresh = change_dist_size(dist, ())
    default = default_transform(fresh)
    if (lower, upper) == (-np.inf, np.inf) or (
        (lower, upper) == (0, np.inf) and default is transforms.log
    ):
        return fresh
    return _OnSupport(lower, upper).resized((), fresh)
