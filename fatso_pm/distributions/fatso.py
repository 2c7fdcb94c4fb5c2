"""The FATSO distribution as users call it, and the checks of its arguments."""

from typing import Any, override

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import Continuous

from fatso_pm.distributions.arguments import by_batch_dims, check_last_axis, refuse_rng
from fatso_pm.distributions.fatso_rv import FATSORV, RadialFATSORV, StudentFATSORV
from fatso_pm.distributions.graph import is_random_variable, vector_length
from fatso_pm.distributions.pymc_private import check_dist_not_registered
from fatso_pm.distributions.support import support_of
from fatso_pm.errors import given, listing
from fatso_pm.geometry.parameters import lam_to_scale, to_ratio

_PARAMETERS = ("m", "rho", "ratio", "lam", "scale", "nu")
_PYMC_KEYWORDS = ("rng", "return_next_rng")  # what PyMC itself passes to a `.dist()` with a shape


def _checked(name: str, value: Any, least: float) -> Any:
    """Return a graph as it is, or numbers as an array if they are finite and above ``least``."""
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


def _as_ratio(spelling: str, selectivity: Any, p: int) -> Any:
    """Convert a selectivity that was given as ``m``, ``rho`` or ``ratio``."""
    value = _checked(spelling, selectivity, 1)
    if not isinstance(value, np.ndarray):
        # A random value below 1 must reach the density's own check as 1, and not as NaN.
        value = pt.maximum(value, 1)
    return to_ratio(spelling, value, p)


def _radius_law(
    ratio: Any, p: int, lam: Any, scale: Any, nu: Any, radius: Any
) -> tuple[type[FATSORV], list]:
    """Return the kind of variable that the arguments ask for, and its radius's parameters."""
    if radius is not None:
        _check_radius(radius)
        return RadialFATSORV, [radius]
    if lam is not None:
        scale = lam_to_scale(_checked("lam", lam, 0), ratio=ratio, p=p)
    else:
        scale = _checked("scale", scale, 0)
    if nu is not None:
        return StudentFATSORV, [scale, _checked("nu", nu, 0)]
    return FATSORV, [scale]


def _as_graph(value: Any) -> Any:
    if isinstance(value, pt.Variable):
        return value
    return pt.constant(value, dtype=pm.pytensorf.floatX(value).dtype)


def _check_shared(params: list, shape: Any) -> None:
    """Refuse parameters with axes of their own if the variable is a single vector."""
    axes = len(shape) if isinstance(shape, tuple | list) else 1
    if axes == 1 and any(param.ndim for param in params):
        raise ValueError(
            "FATSO's parameters are shared by all coefficients, and broadcast over the other "
            "axes only. For a batch, give the whole shape, as in shape=(groups, p)."
        )


class FATSO(Continuous):
    r"""The FATSO distribution of a vector, whose modes select variables.

    With ``N`` the norm of `fatso_pm.geometry.norm`, the density is proportional to
    ``exp(-N(beta)**2 / (2 * scale**2))``, which is the paper's
    ``exp(-lam * sum((abs(beta) + alpha)**2))``. It is normalised, so every parameter may be
    random, and draws are exact. The support is the last axis; parameters broadcast over the others.

    Parameters
    ----------
    name : str
        The variable's name in the model.
    m, rho, ratio : float or tensor
        The selectivity, above 1: give exactly one. ``m`` and ``rho`` are the paper's. ``ratio``
        keeps its meaning for any number of coefficients.
    lam, scale : float or tensor
        The strength, above 0: give exactly one, or ``radius``. ``scale`` is the standard deviation
        of one coefficient when all others are zero, which is larger than the marginal one.
    nu : float or tensor, optional
        Degrees of freedom, for Student-t tails.
    radius : unnamed distribution, optional
        A positive scalar ``.dist()``: the law of ``N(beta)`` itself.
    dims, shape : str, int or tuple
        The variable's axes. The last gives the number of coefficients, p.
    **kwargs
        What PyMC takes for any named variable, such as ``observed`` and ``initval``.

    Returns
    -------
    TensorVariable
        The variable, with the shape ``(..., p)``, added to the current model.

    Raises
    ------
    ValueError
        If the selectivity or the strength is missing, given twice or out of range; if ``nu`` comes
        with ``radius``; or if ``dims``, ``shape`` and ``observed`` do not give one p.
    TypeError
        If a keyword is unknown, or ``radius`` is not a scalar ``.dist()``.
    KeyError
        If the last dim is unknown to the model.

    Notes
    -----
    The norm and the normaliser are derived in docs/mathematics.md, "FATSO is a squared norm".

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

    class rv_op:  # noqa: N801
        """What PyMC calls with the parameters that `dist` passes on."""

        ndim_supp = 1

        @override
        def __new__(cls, kind: type[FATSORV], *params: Any, **kwargs: Any) -> Any:
            return kind.rv_op(*params, **kwargs)

    @override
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
        """Return the distribution without a name, to draw from, evaluate or restrict.

        Parameters
        ----------
        m, rho, ratio : float or tensor
            The selectivity, above 1: give exactly one.
        lam, scale : float or tensor
            The strength, above 0: give exactly one, or ``radius``.
        nu : float or tensor, optional
            Degrees of freedom, for Student-t tails.
        radius : unnamed distribution, optional
            A positive scalar ``.dist()``: the law of the norm itself.
        **kwargs
            Only ``shape``, whose last axis gives the number of coefficients, p. It may be left out
            for the base of a `Constrained`.

        Returns
        -------
        TensorVariable
            The distribution, with the shape ``(..., p)``. Without ``shape``, a stand-in that
            `Constrained` will size.

        Raises
        ------
        ValueError
            If the selectivity or the strength is missing, given twice or out of range, or if
            ``nu`` comes with ``radius``.
        TypeError
            If a keyword is unknown, or ``radius`` is not a scalar ``.dist()``.

        Examples
        --------
        >>> pm.draw(FATSO.dist(ratio=2, scale=1, shape=3), draws=5, random_seed=0).shape
        (5, 3)
        """
        _check_keywords(kwargs)
        spellings = {"m": m, "rho": rho, "ratio": ratio}
        spelling = str(given("selectivity", required=True, **spellings))
        given("strength", required=True, lam=lam, scale=scale, radius=radius)
        if radius is not None and nu is not None:
            raise ValueError("Give nu or radius, not both: radius already sets the tails.")
        p = vector_length(kwargs.get("shape"))
        if p is None:
            return UnsizedFATSO(
                spellings | {"lam": lam, "scale": scale, "nu": nu, "radius": radius}
            )
        if p < 1:
            raise ValueError("FATSO needs at least one coefficient.")

        ratio = _as_ratio(spelling, spellings[spelling], p)
        kind, radius_params = _radius_law(ratio, p, lam, scale, nu, radius)
        ratio = _as_graph(ratio)
        if isinstance(ratio, pt.TensorConstant) and (ratio.data <= 1).any():
            raise ValueError(f"{spelling} rounds to 1 in {ratio.dtype}; give a larger one.")
        params = [ratio, *map(_as_graph, radius_params)]
        _check_shared(params, kwargs["shape"])
        return super().dist([kind, *params, p], **kwargs)


class UnsizedFATSO:
    """What ``FATSO.dist`` returns without a shape: a base that `Constrained` will size."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        # Any length will do to report a bad argument now, at the call that gave it.
        self.sized(2)

    def sized(self, p: int, batch: tuple = ()) -> Any:
        """Return the distribution of ``p`` coefficients."""
        return FATSO.dist(**self.arguments, shape=(*batch, p))

    def __repr__(self) -> str:
        return "FATSO.dist(...) without a shape; pass shape= to draw from it or evaluate it"
