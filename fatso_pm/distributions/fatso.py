"""The FATSO distribution."""

import math
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import Continuous, SymbolicRandomVariable
from pymc.distributions.shape_utils import change_dist_size

from fatso_pm.distributions.arguments import by_batch_dims, check_last_axis, refuse_rng
from fatso_pm.distributions.direction import direction
from fatso_pm.distributions.graph import is_random_variable, vector_length
from fatso_pm.distributions.pymc_private import (
    check_dist_not_registered,
    normalize_rng_param,
    printed_as,
    register_logp,
    register_support_point,
    rv_size_is_none,
)
from fatso_pm.distributions.pytensor_private import normalize_size_param
from fatso_pm.distributions.support import interior_point, support_of
from fatso_pm.errors import given, listing
from fatso_pm.geometry.parameters import lam_to_scale, to_ratio
from fatso_pm.geometry.volume import KNOTS, log_volume, volume_spline

_PARAMETERS = ("m", "rho", "ratio", "lam", "scale", "nu")
_PYMC_KEYWORDS = ("rng", "return_next_rng")  # what PyMC itself passes to a `.dist()` with a shape


def norm(value: Any, ratio: Any) -> Any:
    """Return the norm over the last axis. The tiny term keeps the gradient finite at the origin."""
    s1, s2 = pt.abs(value).sum(-1), pt.sqr(value).sum(-1)
    return (s1 + pt.sqrt(s1**2 + (ratio**2 - 1) * s2 + np.finfo(s1.dtype).tiny ** 0.6)) / (
        ratio + 1
    )


def _log_volume(p: int, ratio: Any) -> Any:
    """Return the unit ball's log volume: exact for a constant ratio, and otherwise a spline."""
    if isinstance(ratio, pt.TensorConstant):
        return np.vectorize(log_volume)(p, ratio.data.astype(float)).astype(ratio.dtype)
    at = pt.clip(pt.log(pt.maximum(ratio.astype("float64") - 1, 1e-30)), KNOTS[0], KNOTS[-1] - 1e-9)
    at = pt.switch(pt.isnan(at), 0.0, at)
    step = KNOTS[1] - KNOTS[0]
    piece = pt.floor((at - KNOTS[0]) / step).astype("int64")
    t = at - KNOTS[0] - step * piece
    a, b, c, d = (pt.constant(row)[piece] for row in volume_spline(p))
    return (((a * t + b) * t + c) * t + d).astype(ratio.dtype)


@printed_as("FATSO")
class FATSORV(SymbolicRandomVariable):
    """A radius times a direction. The parameters are the ratio, those of the radius, and p."""

    name = "fatso"
    extended_signature = "[rng],[size],(),(),()->[rng],(p)"

    @classmethod
    def rv_op(cls, *params: Any, size: Any = None, rng: Any = None) -> Any:
        ratio, *law, p = map(pt.as_tensor, params)
        rng, size = normalize_rng_param(rng), normalize_size_param(size)
        batch = pt.broadcast_shape(ratio, *law) if rv_size_is_none(size) else tuple(size)
        law = cls.resized(law, batch)
        length = int(p.data)
        next_rng, unit = direction(
            ratio, np.zeros(length), size=batch, rng=rng, return_next_rng=True
        )
        next_rng, radius = cls.draw_radius(next_rng, batch, length, *law)
        inputs = [rng, size, ratio, *law, p]
        draw = (unit * radius[..., None]).astype(unit.dtype)
        return cls(inputs=inputs, outputs=[next_rng, draw])(*inputs)

    @staticmethod
    def resized(law: list, batch: tuple) -> list:
        return law

    @staticmethod
    def draw_radius(rng: Any, batch: tuple, p: int, *law: Any) -> tuple[Any, Any]:
        rng, half_square = pt.random.gamma(
            p / 2, scale=1.0, size=batch, rng=rng, return_next_rng=True
        )
        return rng, law[0] * pt.sqrt(2 * half_square)

    @staticmethod
    def profile(size: Any, p: int, *law: Any) -> Any:
        """Return the log density at norm ``size``, before dividing by the unit ball's volume."""
        (scale,) = law
        constant = math.lgamma(p / 2 + 1) + p / 2 * math.log(2)
        logp = -((size / scale) ** 2) / 2 - p * pt.log(scale) - constant
        return check_parameters(logp, scale > 0, msg="scale > 0")


@printed_as("StudentFATSO")
class StudentFATSORV(FATSORV):
    name = "student_fatso"
    extended_signature = "[rng],[size],(),(),(),()->[rng],(p)"

    @staticmethod
    def draw_radius(rng: Any, batch: tuple, p: int, *law: Any) -> tuple[Any, Any]:
        scale, nu = law
        rng, radius = FATSORV.draw_radius(rng, batch, p, scale)
        rng, precision = pt.random.gamma(
            nu / 2, scale=2 / nu, size=batch, rng=rng, return_next_rng=True
        )
        return rng, radius / pt.sqrt(precision)

    @staticmethod
    def profile(size: Any, p: int, *law: Any) -> Any:
        scale, nu = law
        constant = pt.gammaln((nu + p) / 2) - pt.gammaln(nu / 2) - math.lgamma(p / 2 + 1)
        logp = (
            constant
            - p / 2 * pt.log(nu * scale**2)
            - (nu + p) / 2 * pt.log1p((size / scale) ** 2 / nu)
        )
        return check_parameters(logp, scale > 0, nu > 0, msg="scale > 0, nu > 0")


@printed_as("RadialFATSO")
class RadialFATSORV(FATSORV):
    name = "radial_fatso"

    @staticmethod
    def resized(law: list, batch: tuple) -> list:
        return [change_dist_size(law[0], batch)]

    @staticmethod
    def draw_radius(rng: Any, batch: tuple, p: int, *law: Any) -> tuple[Any, Any]:
        return rng, law[0]

    @staticmethod
    def profile(size: Any, p: int, *law: Any) -> Any:
        return pm.logp(law[0], size, warn_rvs=False) - math.log(p) - (p - 1) * pt.log(size)


@register_logp(FATSORV)
def _fatso_logp(op: FATSORV, values: Any, rng: Any, size: Any, *params: Any, **kwargs: Any) -> Any:
    ratio, *law, length = params
    p = int(length.data)
    value = pt.specify_shape(values[0], (*[None] * (values[0].ndim - 1), p))
    logp = op.profile(norm(value, ratio), p, *law) - _log_volume(p, ratio)
    if not rv_size_is_none(size) and size.type.shape[0]:
        logp = logp + pt.zeros(size)
    return check_parameters(logp, ratio > 1, msg="selectivity > 1")


@register_support_point(FATSORV)
def _fatso_support_point(op: FATSORV, rv: Any, rng: Any, size: Any, *params: Any) -> Any:
    # The origin is the mode, but far from the typical set, and singular under some radius laws.
    ratio, *law, length = params
    p = int(length.data)
    radius = interior_point(law[0]) if isinstance(op, RadialFATSORV) else law[0] * math.sqrt(p)
    signs = np.resize([1.0, -1.0], p)
    return pt.full_like(rv, (radius / norm(pt.as_tensor(signs), ratio))[..., None] * signs)


def _checked(name: str, value: Any, least: float) -> Any:
    value = by_batch_dims(name, value, None)
    if isinstance(value, pt.Variable) and not isinstance(value, pt.TensorConstant):
        if is_random_variable(value) and value.name is None:
            raise ValueError(f"{name} must be a number or a variable of the model, not a .dist().")
        return value.astype("floatX")
    array = np.asarray(value.data if isinstance(value, pt.TensorConstant) else value, dtype=float)
    if not ((array > least) & (array < np.inf)).all():
        raise ValueError(f"{name} must be finite and above {least:g}; got {value}.")
    return array


def _check_keywords(kwargs: dict[str, Any]) -> None:
    known = ("shape", *_PYMC_KEYWORDS) if kwargs.get("shape") is not None else ("shape",)
    if stray := [key for key in kwargs if key not in known]:
        raise TypeError(
            f"FATSO has no argument {listing(stray)} here. Its selectivity is ratio, m or rho, "
            "its strength is scale or lam, its tails are nu or radius, and its length is the last "
            "axis of shape, or of dims for a named variable."
        )


def _check_radius(radius: Any) -> None:
    if (
        not (isinstance(radius, pt.Variable) and is_random_variable(radius))
        or radius.owner.op.ndim_supp
    ):
        raise TypeError(
            f"radius must be a scalar .dist(), such as pm.Gamma.dist(3, 1); got {radius!r}."
        )
    check_dist_not_registered(radius)
    if (
        not radius.dtype.startswith("float")
        or (support_of(radius, random_ends=True).lower < 0).any()
    ):
        raise ValueError("radius must be a continuous distribution on positive numbers.")


class FATSO(Continuous):
    r"""The FATSO distribution of a vector, whose modes select variables.

    With ``N`` the norm of `fatso_pm.geometry.norm`, the density is proportional to
    ``exp(-N(beta)**2 / (2 * scale**2))``, which is the paper's
    ``exp(-lam * sum((abs(beta) + alpha)**2))``. It is normalised, so every parameter may be
    random, and draws are exact. The support is the last axis; parameters broadcast over the others.

    Parameters
    ----------
    m, rho, ratio
        The selectivity, above 1: give exactly one. ``m`` and ``rho`` are the paper's. ``ratio``
        keeps its meaning for any number of coefficients.
    lam, scale
        The strength: give exactly one, or ``radius``. ``scale`` is the standard deviation of one
        coefficient when all others are zero, which is larger than the marginal one.
    nu
        Degrees of freedom, for Student-t tails.
    radius
        A positive ``.dist()``: the law of ``N(beta)`` itself.
    dims, shape
        The last axis gives the number of coefficients.

    Examples
    --------
    >>> with pm.Model(coords={"gene": ["a", "b", "c"]}):
    ...     beta = FATSO("beta", ratio=2, scale=pm.HalfNormal("scale"), dims="gene")
    >>> beta.type.shape
    (3,)

    References
    ----------
    Kuschinski et al., "FATSO: A family of operators for variable selection in linear models".
    """

    rv_type = FATSORV

    class rv_op:  # noqa: N801 - PyMC calls this with the parameters that `dist` passes on
        ndim_supp = 1

        def __new__(cls, kind: type[FATSORV], *params: Any, **kwargs: Any) -> Any:
            return kind.rv_op(*params, **kwargs)

    def __new__(cls, name: str, **kwargs: Any) -> Any:
        refuse_rng("FATSO", kwargs)
        check_last_axis(kwargs)
        for key in kwargs.keys() & _PARAMETERS:
            kwargs[key] = by_batch_dims(key, kwargs[key], kwargs.get("dims"))
        return super().__new__(cls, name, **kwargs)

    @classmethod
    def dist(
        cls,
        *,
        m: Any = None,
        rho: Any = None,
        ratio: Any = None,
        lam: Any = None,
        scale: Any = None,
        nu: Any = None,
        radius: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Return the distribution without a name. Inside `Constrained`, ``shape`` is optional."""
        _check_keywords(kwargs)
        spellings = {"m": m, "rho": rho, "ratio": ratio}
        spelling = str(given("selectivity", required=True, **spellings))
        strength = given("strength", required=True, lam=lam, scale=scale, radius=radius)
        if radius is not None and nu is not None:
            raise ValueError("Give nu or radius, not both: radius already sets the tails.")
        p = vector_length(kwargs.get("shape"))
        if p is None:
            return UnsizedFATSO(
                spellings | {"lam": lam, "scale": scale, "nu": nu, "radius": radius}
            )
        if p < 1:
            raise ValueError("FATSO needs at least one coefficient.")
        value = _checked(spelling, spellings[spelling], 1)
        ratio = to_ratio(
            spelling, value if isinstance(value, np.ndarray) else pt.maximum(value, 1), p
        )
        kind: type[FATSORV] = FATSORV
        if strength == "radius":
            _check_radius(radius)
            kind, law = RadialFATSORV, [radius]
        elif strength == "lam":
            law = [lam_to_scale(_checked("lam", lam, 0), ratio=ratio, p=p)]
        else:
            law = [_checked("scale", scale, 0)]
        if nu is not None:
            kind, law = StudentFATSORV, [*law, _checked("nu", nu, 0)]
        params = [
            x if isinstance(x, pt.Variable) else pt.constant(x, dtype=pm.pytensorf.floatX(x).dtype)
            for x in (ratio, *law)
        ]
        if isinstance(params[0], pt.TensorConstant) and (params[0].data <= 1).any():
            raise ValueError(f"{spelling} rounds to 1 in {params[0].dtype}; give a larger one.")
        axes = len(kwargs["shape"]) if isinstance(kwargs["shape"], tuple | list) else 1
        if axes == 1 and any(param.ndim for param in params):
            raise ValueError(
                "FATSO's parameters are shared by all coefficients, and broadcast over the other "
                "axes only. For a batch, give the whole shape, as in shape=(groups, p)."
            )
        return super().dist([kind, *params, p], **kwargs)


class UnsizedFATSO:
    """What ``FATSO.dist`` returns without a shape: a base that `Constrained` will size."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self.sized(2)

    def sized(self, p: int, batch: tuple = ()) -> Any:
        """Return the distribution of ``p`` coefficients."""
        return FATSO.dist(**self.arguments, shape=(*batch, p))

    def __repr__(self) -> str:
        return "FATSO.dist(...) without a shape; pass shape= to draw from it or evaluate it"
