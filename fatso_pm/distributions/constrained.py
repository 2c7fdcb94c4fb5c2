"""Any continuous distribution, restricted to a constraint set."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import Continuous
from scipy import sparse

from fatso_pm.constraints.feasibility import is_bounded, require_point
from fatso_pm.constraints.labels import Labels, require_unique
from fatso_pm.constraints.rules import compile_rules
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.distributions.arguments import check_last_axis, check_names, listed_names, refuse_rng
from fatso_pm.distributions.bases import Base
from fatso_pm.distributions.draws import (
    Refusal,
    Sampler,
    draw_with,
    fold,
    order_pattern,
    truncated_normal,
)
from fatso_pm.distributions.fatso import UnsizedFATSO
from fatso_pm.distributions.graph import (
    data_in,
    double_precision,
    given_parameters,
    is_random_variable,
    vector_length,
)
from fatso_pm.distributions.pymc_private import (
    TruncatedRV,
    check_dist_not_registered,
    convert_shape,
    untruncated,
)
from fatso_pm.distributions.restricted import ConstrainedRV, Restricted, require_density
from fatso_pm.distributions.support import support_of
from fatso_pm.distributions.transform import SetTransform
from fatso_pm.distributions.widening import widening
from fatso_pm.transforms.chart import make_chart
from fatso_pm.transforms.placement import place_prior

JOINT_DRAWS = (
    "With joint=True the restriction also changes the prior of the base's parameters, so forward "
    "draws would be wrong. Call pm.sample on the model without its observed data instead."
)
IMPROPER_DRAWS = "A flat prior on an unbounded set is improper, and has no draws."
_UNKNOWN_MASS = (
    "The base distribution has random parameters, and the probability that it gives to this set "
    "depends on them in no known form. Leaving that out would silently change their prior. Fix "
    "the parameters, or pass joint=True to restrict the joint law of parameters and coefficients."
)
_NO_TRUNCATED_DRAWS = (
    "PyMC cannot draw from this base between bounds while its parameters are random. Call "
    "pm.sample on the model without its observed data instead."
)


def own_support(dist: Any, names: list[str]) -> ConstraintSet:
    """Return the support of a distribution of the coefficients ``names``, as rules."""
    if isinstance(dist.owner.op, ConstrainedRV):
        return dist.owner.op.law.rules
    support, p, source = support_of(dist), len(names), "the base distribution's support"
    ends = [np.broadcast_to(end, (*end.shape[:-1], p)).reshape(-1, p) for end in support[:2]]
    if any((end != end[0]).any() for end in ends):
        raise ValueError("The base distribution's support must be the same across the batch.")
    rules = ConstraintSet.between(sparse.eye_array(p), ends[0][0], ends[1][0], names, source)
    if support.total is None:
        return rules
    return rules & ConstraintSet.between(
        np.ones((1, p)), support.total, support.total, ["sum"], source
    )


def _log_box_mass(
    base: Any, rules: ConstraintSet, support: ConstraintSet, point: np.ndarray
) -> Any:
    """Sum the log probabilities of intervals, each from the tail that keeps its digits.

    A bound beyond the support is no bound. ``point``, which is inside, stands in for the missing
    ones, since a CDF's gradient can be NaN elsewhere.
    """
    (lower, upper), (first, last) = rules.box, support.box
    below, above = lower > first, upper < last
    a, b = np.where(below, lower, point), np.where(above, upper, point)
    if not (below | above).any():
        return 0.0
    total = 0.0
    if (below & ~above).any():
        total += pt.switch(below & ~above, pm.logccdf(base, a), 0.0)
    if (above & ~below).any():
        total += pt.switch(above & ~below, pm.logcdf(base, b), 0.0)
    if (below & above).any():
        left = pm.logcdf(base, a) < np.log(0.5)
        large = pt.switch(left, pm.logcdf(base, b), pm.logccdf(base, a))
        small = pt.switch(left, pm.logcdf(base, a), pm.logccdf(base, b))
        ratio = pt.switch(below & above, small - large, -1.0)
        total += pt.switch(below & above, large + pt.log1mexp(ratio), 0.0)
    return pt.as_tensor(total).sum(-1)


def _box_draws(base: Base, rules: ConstraintSet, batch: tuple) -> Any:
    """Draw independent scalars between bounds, at the drawn values of their parameters."""
    shape = (*batch, base.p)
    if base.op.name in ("normal", "truncated_normal"):
        (mu, sigma), (lower, upper) = base.params[:2], rules.box
        return truncated_normal(mu, sigma, lower, upper, shape)
    rv = untruncated(base.rv) if isinstance(base.op, TruncatedRV) else base.rv
    try:
        lower, upper = (end.astype(rv.dtype) for end in rules.box)
        return pm.Truncated.dist(Base(rv, base.p).sized(batch), lower, upper, shape=shape)
    except NotImplementedError:
        return draw_with(Refusal(_NO_TRUNCATED_DRAWS), shape)


class _UserLaw(Restricted):
    """The law of a user's `Constrained`, which remembers how it was asked for."""

    restriction: "_Restriction"


@dataclass(frozen=True, eq=False)
class _Restriction:
    """Builds the restricted variable for any batch shape. ``rules`` are the user's own."""

    base: Base
    rules: ConstraintSet
    support: ConstraintSet
    joint: bool

    @cached_property
    def whole(self) -> ConstraintSet:
        return self.rules & self.support

    @cached_property
    def law(self) -> Restricted:
        if self.base.is_flat:
            location, units = require_point(self.whole), 10 * self.whole.units
        else:
            location, units = self.base.location_and_scale()
        chart = make_chart(self.whole, units)
        placement = place_prior(chart, location, units)
        if self._location_varies:
            # Far outside the set a prior piles up in a thin layer, and the walls would be made
            # too hard for the day it lies inside. So place it again, from the set's edge.
            placement = place_prior(chart, chart.point(placement.affine.centre), units)
        units = np.minimum(units, 1e3 * self.whole.units)
        law = _UserLaw(self.whole, SetTransform(placement), units, self._resize)
        law.restriction = self
        return law

    @property
    def _location_varies(self) -> bool:
        return bool(self.base.own_batch or any(map(data_in, self.base.params)))

    @cached_property
    def width(self) -> Any:
        return widening(self.base.rv, self.base.p)

    def _resize(self, base: Any, size: tuple) -> Any:
        resized = replace(self, base=Base(base, self.base.p))
        resized.__dict__.update(law=self.law, width=self.width)
        return resized.variable(size)

    def _folded(self, batch: tuple) -> Any:
        """Return exact draws by symmetry, if there are any. The set's mass is then constant."""
        base, pattern = self.base, order_pattern(self.rules)
        if pattern is None or (not base.has_draws and not base.random):
            return None
        signs, chains = pattern
        if (signs.any() and not base.symmetric) or (chains and not base.exchangeable):
            return None
        return fold(base.sized(batch), signs, chains)

    def _sampled(self, base: Base, batch: tuple) -> Any:
        """Return draws from a base that has no random parameters."""
        shape, whole = (*batch, base.p), self.whole
        if base.is_flat and np.isfinite(whole.box).all() and not np.equal(*whole.box).any():
            base = Base(pm.Uniform.dist(*(end.astype(base.rv.dtype) for end in whole.box)), base.p)
        elif base.is_flat and not is_bounded(whole):
            return draw_with(Refusal(IMPROPER_DRAWS), shape)
        core = base.sized(batch if base.own_batch else ())
        return draw_with(Sampler(core, whole, self._for_nuts, base.has_draws), shape)

    def _for_nuts(self, base: Any) -> Any:
        """Restrict a base whose data are frozen, with a transform placed for those values."""
        return replace(self, base=Base(base, self.base.p)).law.variable(base, base)

    def variable(self, batch: tuple) -> Any:
        """Return the variable, with the right normaliser for random parameters or an error."""
        sized = self.base.sized(batch)
        draw, log_mass = self._draw_and_log_mass(sized, batch)
        return self.law.variable(draw, sized, log_mass, self.width)

    def _draw_and_log_mass(self, sized: Any, batch: tuple) -> tuple[Any, Any]:
        base, whole, log_mass = self.base, self.whole, 0.0
        if (draw := self._folded(batch)) is not None:
            return draw, log_mass
        if not base.random:
            return self._sampled(base, batch), log_mass
        chart = self.law.transform.placement.chart
        if base.scale_position is not None:
            log_mass = (chart.dimension - base.p) * pt.log(base.scale)
        if whole.is_cone and base.random == {base.scale_position}:
            return self._sampled(base.at_unit_scale(), batch) * base.scale[..., None], log_mass
        if self.joint:
            return draw_with(Refusal(JOINT_DRAWS), (*batch, base.p)), log_mass
        if not (whole.is_box and base.independent and chart.dimension == base.p):
            raise ValueError(_UNKNOWN_MASS)
        inside = chart.point(self.law.transform.placement.affine.centre)
        try:
            log_mass = given_parameters(
                lambda held: _log_box_mass(held, self.rules, self.support, inside), sized
            )
        except NotImplementedError:
            raise ValueError(_UNKNOWN_MASS) from None
        return _box_draws(base, whole, batch), log_mass


def _unnested(base: Base, rules: ConstraintSet, joint: bool) -> tuple[Base, ConstraintSet]:
    """Restricting a `Constrained` again is restricting its base once, to both sets."""
    law = getattr(base.op, "law", None)
    if not isinstance(law, _UserLaw):
        return base, rules
    inner = Base(base.rv.owner.inputs[1], base.p)
    if inner.random and law.restriction.joint != joint:
        raise ValueError(
            "The base is a Constrained with random parameters and another value of joint. Give "
            "all the rules to one Constrained."
        )
    return inner, law.restriction.rules & rules


def _batch_of(base: Base, shape: tuple | None) -> tuple:
    """Return the lengths of the axes before the last, once they are known to fit the base's."""
    if shape is None:
        return base.own_batch
    batch, own = tuple(shape)[:-1], base.own_batch
    if not own:
        return batch
    lengths = tuple(vector_length((n,)) for n in batch)
    pairs = zip(own[::-1], lengths[::-1], strict=False)
    if len(own) > len(lengths) or any(n not in (1, wanted) for n, wanted in pairs):
        raise ValueError(
            f"dist has the batch shape {own}, which does not fit {lengths}, the axes of dims or "
            "shape before the last. Give every axis, with the coefficients last."
        )
    return batch


def _base_of(dist: Any, shape: tuple | None, names: Any) -> Base:
    """Check the base distribution, and settle the number of coefficients."""
    lengths = {"shape": vector_length(shape), "names": None if names is None else len(names)}
    if not isinstance(dist, UnsizedFATSO):
        if not isinstance(dist, pt.Variable) or not is_random_variable(dist):
            raise TypeError(
                f"dist must be a .dist(), such as pm.Normal.dist(0, 1); got {dist!r}. Variables "
                "of pymc.dims can be its parameters, as in pm.Normal.dist(mu.values, 1)."
            )
        check_dist_not_registered(dist)
        if not dist.dtype.startswith("float") or dist.owner.op.ndim_supp > 1:
            raise ValueError("dist must be a continuous distribution of scalars or of vectors.")
        own = Base(dist, 0).own_shape
        if own and (own[-1] > 1 or dist.owner.op.ndim_supp or not any(lengths.values())):
            lengths["dist"] = own[-1]
    known = {source: length for source, length in lengths.items() if length is not None}
    if len(set(known.values())) != 1 or not all(known.values()):
        raise ValueError(
            "The number of coefficients must come from dims, shape, names or dist, and agree; "
            f"got {known}."
        )
    p = next(iter(known.values()))
    return Base(dist.sized(p) if isinstance(dist, UnsizedFATSO) else dist, p)


class Constrained(Continuous):
    """A continuous distribution restricted to a set, with a transform that NUTS samples cleanly.

    Parameters
    ----------
    dist
        Any continuous ``.dist()``. A scalar one is resized to the vector. Its own support counts,
        and must be one fixed interval for each coefficient, with no atoms.
    constraints
        A string, a rule from `fatso_pm.constraints`, or a list of them.
    names
        The coefficients' labels. By default they are the last dim's coords, or ``x0, x1, ...``.
        Names that put a label of the coords in another position are refused.
    joint
        With random parameters in ``dist``, its mass in the set must be divided out. That is done
        where the mass is known, and otherwise refused. ``joint=True`` instead restricts the joint
        law of parameters and coefficients, which changes the parameters' prior.
    dims, shape
        The last axis holds the coefficients.

    Notes
    -----
    ``logp`` is minus infinity outside the set and leaves out constants. With equalities it is a
    density within the set's affine hull. Forward draws are exact by sorting, reflection or
    rejection where possible; otherwise they are picked from a long NUTS run.

    Examples
    --------
    >>> with pm.Model(coords={"channel": ["tv", "radio", "price"]}):
    ...     rules = ["0 <= radio <= tv", "price <= 0"]
    ...     beta = Constrained("beta", pm.Normal.dist(0, 1), rules, dims="channel")
    >>> tv, radio, price = pm.draw(beta)
    >>> bool(price <= 0 <= radio <= tv)
    True
    """

    rv_type = ConstrainedRV

    def __new__(
        cls, name: str, dist: Any, constraints: Any, *, names: Any = None, **kwargs: Any
    ) -> Any:
        refuse_rng("Constrained", kwargs)
        labels, names = check_last_axis(kwargs | {"dist": dist}), listed_names(names)
        check_names(names, labels)
        rv = super().__new__(
            cls, name, dist, constraints, names=labels if names is None else names, **kwargs
        )
        if not rv.owner.op.law.rules.convex:
            warnings.warn(
                f"The set of {name!r} is not convex, so it has walls at which NUTS diverges. "
                "Sample with pm.sample(step=pm.Slice()) or pm.sample_smc().",
                stacklevel=2,
            )
        return rv

    @classmethod
    def dist(
        cls,
        dist: Any,
        constraints: Any,
        *,
        names: Any = None,
        joint: bool = False,
        shape: Any = None,
    ) -> Any:
        """Return the distribution without a name."""
        shape = convert_shape(shape)
        names = listed_names(names)
        base = _base_of(dist, shape, names)
        names = names or [f"x{j}" for j in range(base.p)]
        require_unique("names", names)
        with double_precision():
            rules = compile_rules(constraints, Labels(names))
        base, rules = _unnested(base, rules, joint)
        restriction = _Restriction(base, rules, own_support(base.rv, names), joint)
        require_density(rules)
        require_point(restriction.whole)
        return restriction.variable(_batch_of(base, shape))
