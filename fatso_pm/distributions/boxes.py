"""Independent scalars between bounds: the mass of the box, and draws from it.

Both are graphs, so the parameters may be random. See
docs/mathematics.md, "Random parameters in a restricted prior".
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.distributions.bases import Base
from fatso_pm.distributions.draws import Refusal, draw_with, truncated_normal
from fatso_pm.distributions.pymc_private import TruncatedRV, untruncated

_NO_TRUNCATED_DRAWS = (
    "PyMC cannot draw from this base between bounds while its parameters are random. Call "
    "pm.sample on the model without its observed data instead."
)


def _log_interval_masses(base: Any, a: np.ndarray, b: np.ndarray, wanted: np.ndarray) -> Any:
    """Return ``log P(a < x < b)`` where ``wanted``, else 0, from the tail that keeps its digits."""
    in_lower_tail = pm.logcdf(base, a) < np.log(0.5)
    larger = pt.switch(in_lower_tail, pm.logcdf(base, b), pm.logccdf(base, a))
    smaller = pt.switch(in_lower_tail, pm.logcdf(base, a), pm.logccdf(base, b))
    # Any negative number keeps the gradient finite at the entries that are not wanted.
    log_ratio = pt.switch(wanted, smaller - larger, -1.0)
    return pt.switch(wanted, larger + pt.log1mexp(log_ratio), 0.0)


def log_box_mass(
    base: Any, rules: ConstraintSet, support: ConstraintSet, inside: np.ndarray
) -> Any:
    """Return the log probability of the bounds in ``rules``; ``inside`` is a point within them."""
    lower, upper = rules.box
    support_lower, support_upper = support.box
    # A bound beyond the support is no bound.
    has_lower = lower > support_lower
    has_upper = upper < support_upper
    if not (has_lower | has_upper).any():
        return 0.0
    # A CDF's gradient can be NaN outside the support, so missing bounds get a harmless stand-in.
    a = np.where(has_lower, lower, inside)
    b = np.where(has_upper, upper, inside)
    log_masses = 0.0
    if (only_lower := has_lower & ~has_upper).any():
        log_masses += pt.switch(only_lower, pm.logccdf(base, a), 0.0)
    if (only_upper := has_upper & ~has_lower).any():
        log_masses += pt.switch(only_upper, pm.logcdf(base, b), 0.0)
    if (both := has_lower & has_upper).any():
        log_masses += _log_interval_masses(base, a, b, both)
    return pt.as_tensor(log_masses).sum(-1)


def box_draws(base: Base, rules: ConstraintSet, batch: tuple) -> Any:
    """Draw independent scalars between bounds, at the drawn values of their parameters."""
    shape = (*batch, base.p)
    if base.op.name in ("normal", "truncated_normal"):
        mu, sigma, *_ = base.params
        lower, upper = rules.box
        return truncated_normal(mu, sigma, lower, upper, shape)
    rv = untruncated(base.rv) if isinstance(base.op, TruncatedRV) else base.rv
    try:
        lower, upper = (end.astype(rv.dtype) for end in rules.box)
        return pm.Truncated.dist(Base(rv, base.p).sized(batch), lower, upper, shape=shape)
    except NotImplementedError:
        return draw_with(Refusal(_NO_TRUNCATED_DRAWS), shape)
