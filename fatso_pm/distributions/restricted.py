"""The law of a distribution that is restricted to a set.

See docs/mathematics.md, "Random parameters in a restricted prior".
"""

from collections.abc import Callable
from functools import singledispatch
from typing import Any, override

import numpy as np
import pytensor.tensor as pt

from fatso_pm.constraints.curved import Ball, Curved, Nonlinear, Semidefinite
from fatso_pm.constraints.feasibility import deepest_point
from fatso_pm.constraints.parser import shortened
from fatso_pm.constraints.sets import TOLERANCE, ConstraintSet
from fatso_pm.distributions.frozen import frozen
from fatso_pm.distributions.graph import constant, dot, double_precision, vector_logp
from fatso_pm.distributions.laws import Law, LawRV
from fatso_pm.distributions.transform import SetTransform

INSIDE = "inside_the_set"  # find_map enforces the rules itself, and looks for this name
SUPPORT = "the base distribution's support"  # the source of the rules that the user did not give
_MOST_PRINTED = 200  # characters of rules in a printed model
# Storing a point moves each entry by half a unit in its last place; sums move it by a few more.
_ROUNDINGS = 4
_LEAST_MAGNITUDE = 1e-3  # of a coefficient's unit: entries near zero still carry others' rounding
# In the units of a nonlinear rule's g, which has no scale of its own: rounding of terms up to 1e3.
_FUNCTION_TOLERANCE = 1e-12


@singledispatch
def _holds(rule: Curved, x: Any, magnitude: Any, tolerance: float) -> Any:
    """Say whether ``x`` meets a rule, if each entry may be off by ``tolerance * magnitude``."""
    raise NotImplementedError


@_holds.register
def _ball_holds(rule: Ball, x: Any, magnitude: Any, tolerance: float) -> Any:
    return pt.dot(pt.abs(x), rule.weights) <= rule.radius * (1 + tolerance)


@_holds.register
def _semidefinite_holds(rule: Semidefinite, x: Any, magnitude: Any, tolerance: float) -> Any:
    k = len(rule.constant)
    matrix = rule.constant + dot(rule.entries, x).reshape((*x.shape[:-1], k, k))
    size = dot(abs(rule.entries), magnitude).max(-1) + np.abs(rule.constant).max()
    finite = pt.switch(pt.isfinite(matrix), matrix, 0.0)
    eigenvalues, _ = pt.linalg.eigh(finite)
    least = eigenvalues[..., 0]
    return least >= -tolerance * size


@_holds.register
def _nonlinear_holds(rule: Nonlinear, x: Any, magnitude: Any, tolerance: float) -> Any:
    arguments = frozen(dot(rule.inputs, x) + rule.shift)
    worst = rule.function.symbolic(arguments).max(-1)
    if not rule.convex:
        return worst <= 0
    if tolerance == TOLERANCE:
        return worst <= _FUNCTION_TOLERANCE
    # In single precision, allow what rounding g's arguments can do to it.
    effect = pt.abs(pt.grad(worst.sum(), arguments) * arguments)
    return worst <= tolerance * pt.switch(pt.isfinite(effect), effect, 0.0).sum(-1)


@double_precision()
def inside(rules: ConstraintSet, x: Any, units: np.ndarray, dtype: str = "float64") -> Any:
    """Say whether each point on the last axis is in the set, to the rounding of ``dtype``."""
    tolerance = max(TOLERANCE, _ROUNDINGS * float(np.finfo(dtype).eps))
    x = x.astype("float64")
    magnitude = pt.abs(x) + _LEAST_MAGNITUDE * units
    checks = [_holds(rule, x, magnitude, tolerance) for rule in rules.curved]
    if len(rules.b):
        excess = dot(rules.A, x) - rules.b
        allowed = tolerance * (dot(abs(rules.A), magnitude) + np.abs(rules.b))
        checks.append(pt.all(pt.switch(rules.equal, pt.abs(excess), excess) <= allowed, axis=-1))
    verdict = pt.all(pt.stack(checks), axis=0)
    verdict.name = INSIDE
    return verdict


class ConstrainedRV(LawRV):
    """The variable of a `Restricted` law."""

    law: "Restricted"


class Restricted(Law):
    """A base distribution's density inside ``rules``, divided by its mass there.

    The parameters are the base, the log of that mass, and the transform's ``scale_ratio`` and
    ``precision_ratio``. ``units`` are the coefficients' typical sizes. ``resize(base, batch)``
    builds the variable for another batch shape.
    """

    name = "Constrained"
    shown = 1

    def __init__(
        self,
        rules: ConstraintSet,
        transform: SetTransform,
        units: np.ndarray,
        resize: Callable | None = None,
    ) -> None:
        self.rules = rules
        self.transform = transform
        self.units = units
        self.resize = resize
        given = (" ".join(text.split()) for text in rules.all_sources if text != SUPPORT)
        self.remark = shortened("; ".join(dict.fromkeys(given)), _MOST_PRINTED)

    def variable(
        self,
        draw: Any,
        base: Any,
        log_mass: Any = 0.0,
        scale_ratio: Any = 1.0,
        precision_ratio: Any = 1.0,
    ) -> Any:
        """Return a variable with this law, whose forward draws are those of ``draw``."""
        others = [
            pt.as_tensor(value).astype(base.dtype)
            for value in (log_mass, scale_ratio, precision_ratio)
        ]
        draw = draw.astype(base.dtype)
        draw = pt.specify_shape(draw, (*draw.type.shape[:-1], self.rules.size))
        return ConstrainedRV.make(self, draw, base, *others)

    @override
    def logp(self, value: Any, *params: Any) -> Any:
        base, log_mass, *_ = params
        logp = vector_logp(base, value) - log_mass
        if not len(self.rules):
            return logp
        return pt.switch(inside(self.rules, value, self.units, base.dtype), logp, -np.inf)

    @override
    def support_point(self, rv: Any, *params: Any) -> Any:
        if self.rules.convex:
            free = pt.zeros(max(self.transform.dimension, 1), dtype=rv.dtype)
            return self.transform.backward(free, *params)
        point, *_ = deepest_point(self.rules.in_units(self.units))
        return constant(self.units * point)

    @override
    def resized(self, size: tuple, *params: Any) -> Any:
        base, *_ = params
        return self.resize(base, size) if self.resize else super().resized(size)
