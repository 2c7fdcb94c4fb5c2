"""Any continuous distribution, restricted to a constraint set.

See docs/mathematics.md, "Random parameters in a restricted prior" for the normaliser, and
docs/mathematics.md, "Prior draws on a set" for the draws.
"""

import math
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, override

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import Continuous
from scipy import sparse

from fatso_pm.constraints.feasibility import is_bounded, require_point
from fatso_pm.constraints.rules import compile_rules
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.distributions.arguments import (
    check_last_axis,
    check_names,
    labels_for,
    listed_names,
    refuse_rng,
)
from fatso_pm.distributions.bases import Base, base_of, batch_of
from fatso_pm.distributions.boxes import box_draws, log_box_mass
from fatso_pm.distributions.draws import (
    Refusal,
    Sampler,
    draw_with,
    fold,
    order_pattern,
)
from fatso_pm.distributions.gaussians import GaussianOnSlab, as_slab
from fatso_pm.distributions.graph import (
    data_in,
    double_precision,
    given_parameters,
    lengths_of,
)
from fatso_pm.distributions.pymc_private import (
    convert_shape,
)
from fatso_pm.distributions.restricted import SUPPORT, ConstrainedRV, Restricted
from fatso_pm.distributions.support import support_of
from fatso_pm.distributions.transform import SetTransform
from fatso_pm.distributions.widening import widening
from fatso_pm.errors import listing
from fatso_pm.transforms.chart import make_chart, require_density
from fatso_pm.transforms.placement import place_prior

JOINT_DRAWS = (
    "With joint=True the restriction also changes the prior of the base's parameters, so forward "
    "draws would be wrong. Call pm.sample on the model without its observed data instead."
)
IMPROPER_DRAWS = "A flat prior on an unbounded set is improper, and has no draws."
_JOINT_BATCH = (
    "With joint=True, each of the {members} members of the batch multiplies the prior of {names} "
    "by the probability of the set. That moves it far more than one member would: a spread "
    "shrinks towards 0, or a mean moves deep into the set. To pool under rules, use fp.project."
)

# Both are multiples of the units in which the numbers of the rules are close to 1.
_FLAT_SPREAD = 10  # stands in for a flat base's sd: wide beside the set, as a flat density is
_LARGEST_UNIT = 1e3  # units set the tolerance of the rules, which a vague prior must not loosen


def own_support(dist: Any, names: list[str]) -> ConstraintSet:
    """Return the support of a distribution of the coefficients ``names``, as rules."""
    if isinstance(dist.owner.op, ConstrainedRV):
        return dist.owner.op.law.rules
    support = support_of(dist)
    p = len(names)

    def for_each_coefficient(end: np.ndarray) -> np.ndarray:
        members = np.broadcast_to(end, (*end.shape[:-1], p)).reshape(-1, p)
        if (members != members[0]).any():
            raise ValueError("The base distribution's support must be the same across the batch.")
        return members[0]

    lower, upper = for_each_coefficient(support.lower), for_each_coefficient(support.upper)
    rules = ConstraintSet.between(sparse.eye_array(p), lower, upper, names, SUPPORT)
    if support.total is None:
        return rules
    return rules & ConstraintSet.between(
        np.ones((1, p)), support.total, support.total, ["sum"], SUPPORT
    )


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
        """The user's rules together with the base's support."""
        return self.rules & self.support

    @cached_property
    def law(self) -> Restricted:
        """The density and its transform, which all batch shapes share."""
        if self.base.is_flat:
            location = require_point(self.whole)
            units = _FLAT_SPREAD * self.whole.units
        else:
            location, units = self.base.location_and_scale()
        chart = make_chart(self.whole, units)
        placement = place_prior(chart, location, units)
        if self._location_varies:
            # Far outside the set a prior piles up in a thin layer, and the walls would be made
            # too hard for the day it lies inside. So place it again, from the set's edge.
            placement = place_prior(chart, chart.point(placement.affine.centre), units)
        units = np.minimum(units, _LARGEST_UNIT * self.whole.units)
        law = _UserLaw(self.whole, SetTransform(placement), units, self._resize)
        law.restriction = self
        return law

    @property
    def _location_varies(self) -> bool:
        """Whether the base's centre can differ across its batch, or change with its data."""
        return bool(self.base.own_batch or any(map(data_in, self.base.params)))

    @cached_property
    def scale_ratio(self) -> Any:
        """The base's scale over the one for which the transform was placed."""
        return widening(self.base.rv, self.base.p)

    def _resize(self, base: Any, size: tuple) -> Any:
        resized = replace(self, base=Base(base, self.base.p))
        # Fill the cached properties, so that the copy keeps this transform.
        resized.__dict__.update(law=self.law, scale_ratio=self.scale_ratio)
        return resized.variable(size)

    @cached_property
    def _symmetry(self) -> tuple[np.ndarray, list] | None:
        """The signs and orders, if the base can be folded onto them. The mass is then constant."""
        base = self.base
        pattern = order_pattern(self.rules)
        if pattern is None or (not base.has_draws and not base.random):
            return None
        signs, chains = pattern
        if (signs.any() and not base.symmetric) or (chains and not base.exchangeable):
            return None
        return pattern

    @property
    def _is_scaled_cone(self) -> bool:
        """Whether the set is a cone, and all that is random is one factor of every coefficient."""
        return self.whole.is_cone and self.base.random == {self.base.scale_position}

    @property
    def moves_parameters(self) -> bool:
        """Whether ``joint=True`` changes the prior of the base's parameters."""
        is_constant = not self.base.random or self._symmetry is not None or self._is_scaled_cone
        return self.joint and not is_constant

    def _sampled(self, base: Base, batch: tuple) -> Any:
        """Return draws from a base that has no random parameters."""
        shape = (*batch, base.p)
        whole = self.whole
        if slab := as_slab(base, whole):
            return GaussianOnSlab(base, slab).draws(batch)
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
        return self.law.variable(draw, sized, log_mass, self.scale_ratio)

    def _draw_and_log_mass(self, sized: Any, batch: tuple) -> tuple[Any, Any]:
        """Return forward draws, and the part of the set's log mass that can vary."""
        base = self.base
        if self._symmetry is not None:
            return fold(base.sized(batch), *self._symmetry), 0.0
        if not base.random:
            return self._sampled(base, batch), 0.0
        if self._is_scaled_cone:
            at_unit_scale = self._sampled(base.at_unit_scale(), batch)
            return at_unit_scale * base.scale[..., None], self._log_mass_from_equalities()
        if self.joint:
            refused = draw_with(Refusal(JOINT_DRAWS), (*batch, base.p))
            return refused, self._log_mass_from_equalities()
        if self.whole.is_box and base.independent and self.law.transform.dimension == base.p:
            return box_draws(base, self.whole, batch), self._log_mass_of_box(sized)
        if slab := as_slab(base, self.whole):
            gaussian = GaussianOnSlab(base, slab)
            return gaussian.draws(batch), gaussian.log_mass()
        raise self._unknown_mass()

    def _unknown_mass(self) -> ValueError:
        return ValueError(
            f"The base distribution depends on {listing(self.base.random_names)}, and so does the "
            f"probability that it gives to {listing(dict.fromkeys(self.rules.all_sources))}, in no "
            "known form. Leaving that out would silently change the prior of those parameters. "
            "Use fp.project(free, rules, softness=...), which takes any prior and pools under "
            "linear rules. Or fix the parameters, or pass joint=True to restrict their joint law "
            "with the coefficients."
        )

    def _log_mass_from_equalities(self) -> Any:
        """Return ``(d - p) log(scale)``, for a set with d of the base's p dimensions."""
        if self.base.scale_position is None:
            return 0.0
        own_dimension = self.base.p - int(self.support.equal.sum())
        return (self.law.transform.dimension - own_dimension) * pt.log(self.base.scale)

    def _log_mass_of_box(self, sized: Any) -> Any:
        """Return the log mass of bounds on independent scalars, from the base's CDF."""
        placement = self.law.transform.placement
        inside = placement.chart.point(placement.affine.centre)
        try:
            return given_parameters(
                lambda held: log_box_mass(held, self.rules, self.support, inside), sized
            )
        except NotImplementedError:
            raise self._unknown_mass() from None


def _unnested(base: Base, rules: ConstraintSet, joint: bool) -> tuple[Base, ConstraintSet]:
    """Restricting a `Constrained` again is restricting its base once, to both sets."""
    law = getattr(base.op, "law", None)
    if not isinstance(law, _UserLaw):
        return base, rules
    _draw, inner_base, *_ = base.rv.owner.inputs
    inner = Base(inner_base, base.p)
    if inner.random and law.restriction.joint != joint:
        raise ValueError(
            "The base is a Constrained with random parameters and another value of joint. Give "
            "all the rules to one Constrained."
        )
    return inner, law.restriction.rules & rules


class Constrained(Continuous):
    """A continuous distribution restricted to a set, with a transform that NUTS samples cleanly.

    Parameters
    ----------
    name : str
        The variable's name in the model.
    dist : unnamed distribution
        Any continuous ``.dist()``. A scalar one is resized to the vector. Its own support counts,
        and must be one fixed interval for each coefficient, with no atoms.
    constraints : str, rule or list
        A string, a rule from `fatso_pm.constraints`, or a list of them.
    names : list of str, optional
        The coefficients' labels. By default they are the last dim's coords, or ``x0, x1, ...``.
        Names that put a label of the coords in another position are refused.
    joint : bool, default False
        With random parameters in ``dist``, its mass in the set must be divided out. That is done
        where the mass is known, and otherwise refused; `project` has no such limit. ``joint=True``
        instead restricts the joint law of parameters and coefficients, which changes the
        parameters' prior.
    dims, shape : str, int or tuple, optional
        The variable's axes. The last holds the p coefficients.
    **kwargs
        What PyMC takes for any named variable, such as ``observed`` and ``initval``.

    Returns
    -------
    TensorVariable
        The variable, with the shape ``(..., p)``, added to the current model.

    Raises
    ------
    InfeasibleError
        If no point meets all the rules and lies in the support of ``dist``.
    ValueError
        If a rule cannot be read or is a nonlinear equality; if ``dist`` has atoms, a gap or moving
        ends; if its mass in the set is random and unknown; or if the arguments do not give one p.
    TypeError
        If ``dist`` is not a ``.dist()``, ``names`` is not a list, or a keyword is unknown.
    KeyError
        If the last dim is unknown to the model.

    Warns
    -----
    UserWarning
        If the set is not convex, so that NUTS will diverge at its walls; or if ``joint=True``
        changes the parameters' prior once for each member of a batch.

    Notes
    -----
    ``logp`` is minus infinity outside the set and leaves out constants. With equalities it is a
    density within the set's affine hull. Forward draws are exact where possible. Otherwise they
    come from a Markov chain, with a `ConvergenceWarning` if that mixes poorly.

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

    @override
    def __new__(
        cls, name: str, dist: Any, constraints: Any, *, names: Any = None, **kwargs: Any
    ) -> Any:
        refuse_rng("Constrained", kwargs)
        labels = check_last_axis(kwargs | {"dist": dist})
        names = listed_names(names)
        check_names(names, labels)
        rv = super().__new__(cls, name, dist, constraints, names=names, coords=labels, **kwargs)
        law = rv.owner.op.law
        if law.restriction.moves_parameters and (members := math.prod(lengths_of(rv)[:-1])) > 1:
            random = listing(law.restriction.base.random_names)
            warnings.warn(_JOINT_BATCH.format(members=members, names=random), stacklevel=2)
        if not law.rules.convex:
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
        coords: Any = None,
        joint: bool = False,
        shape: Any = None,
    ) -> Any:
        """Return the distribution without a name, to draw from, evaluate or restrict further.

        Parameters
        ----------
        dist : unnamed distribution
            Any continuous ``.dist()``. A scalar one is resized to the vector.
        constraints : str, rule or list
            A string, a rule from `fatso_pm.constraints`, or a list of them.
        names : list of str, optional
            The coefficients' labels; by default the ``coords``, or ``x0, x1, ...``.
        coords : list, optional
            What a dim's coords are to a named variable. Numbers or dates place a curvature.
        joint : bool, default False
            Whether to restrict the joint law of the coefficients and of random parameters in
            ``dist``, where its mass in the set is unknown.
        shape : int or tuple, optional
            The last axis holds the p coefficients. ``names`` or ``dist`` may give p instead.

        Returns
        -------
        TensorVariable
            The distribution, with the shape ``(..., p)``.

        Raises
        ------
        InfeasibleError
            If no point meets all the rules and lies in the support of ``dist``.
        ValueError, TypeError
            As for the named variable.

        Examples
        --------
        >>> ordered = Constrained.dist(pm.Normal.dist(), "low <= high", names=["low", "high"])
        >>> low, high = pm.draw(ordered)
        >>> bool(low <= high)
        True
        """
        shape = convert_shape(shape)
        names = listed_names(names)
        base = base_of(dist, shape, coords if names is None else names)
        labels = labels_for(base.p, names, coords)
        with double_precision():
            rules = compile_rules(constraints, labels)
        base, rules = _unnested(base, rules, joint)
        restriction = _Restriction(base, rules, own_support(base.rv, list(labels.names)), joint)
        require_density(rules)
        require_point(restriction.whole)
        return restriction.variable(batch_of(base, shape))
