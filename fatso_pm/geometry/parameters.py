"""Conversions among FATSO's parameters.

The formulas are in docs/mathematics.md, "FATSO is a squared norm".
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fatso_pm.errors import count, given, number


class Selectivity(NamedTuple):
    """One selectivity, spelled four ways. `selectivity` computes all four from any one.

    Smaller values select harder: at their lower limits FATSO's norm is the L1 norm.

    Parameters
    ----------
    m, rho, theta, ratio : float
        The attributes below. They are stored as given, without a check that they agree.

    Attributes
    ----------
    m : float
        The paper's m, above 1. It equals ``ratio`` for two coefficients.
    rho : float
        The paper's ρ, above 1: ``rho**2 = (1 + m**2) / 2``.
    theta : float
        The paper's angle ``atan(m)``, in radians, between π/4 and π/2.
    ratio : float
        The M of `norm`, above 1: ``ratio**2 = 1 + p * (rho**2 - 1)`` for ``p`` coefficients.

    Examples
    --------
    >>> spelled = selectivity(2, m=7)
    >>> spelled.rho, spelled.ratio
    (5.0, 7.0)
    """

    m: float
    rho: float
    theta: float
    ratio: float


def to_ratio(name: str, value: Any, p: int) -> Any:
    """Convert ``m``, ``rho`` or ``ratio`` to ``ratio``; works on numbers and on tensors."""
    if name == "ratio":
        return value
    if name == "m":
        return (1 + p * (value**2 - 1) / 2) ** 0.5
    return (1 + p * (value**2 - 1)) ** 0.5


def selectivity(
    p: int,
    *,
    m: float | None = None,
    rho: float | None = None,
    theta: float | None = None,
    ratio: float | None = None,
) -> Selectivity:
    """Convert one spelling of the selectivity to all four, for ``p`` coefficients.

    They are tied by ``rho**2 = (1 + m**2) / 2``, ``theta = atan(m)`` and
    ``ratio**2 = 1 + p * (rho**2 - 1)``. Give exactly one.

    Parameters
    ----------
    p : int
        The number of coefficients, at least 1.
    m : float, optional
        The paper's m, above 1.
    rho : float, optional
        The paper's ρ, above 1.
    theta : float, optional
        The paper's angle, in radians, between π/4 and π/2.
    ratio : float, optional
        The M of `norm`, above 1.

    Returns
    -------
    Selectivity
        The named tuple ``(m, rho, theta, ratio)``.

    Raises
    ------
    ValueError
        Unless ``p`` is a positive whole number and exactly one spelling is given, in its range.
    TypeError
        If the spelling is not a number.

    Examples
    --------
    >>> round(selectivity(20, m=2).ratio, 2)
    5.57
    """
    count("p", p, 1)
    spellings = {"m": m, "rho": rho, "theta": theta, "ratio": ratio}
    name = str(given("selectivity", required=True, **spellings))
    if name == "theta":
        name = "m"
        value = math.tan(number("theta", theta, math.pi / 4, math.pi / 2))
    else:
        value = number(name, spellings[name], 1)
    ratio = float(to_ratio(name, value, p))
    rho = value if name == "rho" else math.sqrt(1 + (ratio**2 - 1) / p)
    m = value if name == "m" else math.sqrt(2 * rho**2 - 1)
    return Selectivity(m, rho, math.atan(m), ratio)


def norm_weight(ratio: Any, p: int) -> Any:
    """Return the ``w`` for which ``sum((abs(b) + alpha)**2) == w * norm(b)**2 / 2``."""
    return 2 * (ratio**2 - 1 + p) / (ratio - 1) ** 2


def lam_to_scale(lam: Any, *, ratio: Any, p: int) -> Any:
    """Convert the paper's ``lam`` to the sd of one coefficient when all others are zero.

    That is ``scale = (ratio - 1) / sqrt(2 * lam * (ratio**2 - 1 + p))``. The arguments may be
    numbers, arrays or tensors, and are not checked.

    Parameters
    ----------
    lam : float or array
        The paper's λ, positive, of any shape.
    ratio : float or array
        The selectivity, above 1. Its shape must broadcast with that of ``lam``.
    p : int
        The number of coefficients.

    Returns
    -------
    float or array
        The ``scale``, in the broadcast shape.

    Examples
    --------
    >>> lam_to_scale(0.5, ratio=3, p=8)
    0.5
    """
    return (lam * norm_weight(ratio, p)) ** -0.5


def scale_to_lam(scale: Any, *, ratio: Any, p: int) -> Any:
    """Convert ``scale`` to the paper's ``lam``: the inverse of `lam_to_scale`.

    That is ``lam = (ratio - 1)**2 / (2 * scale**2 * (ratio**2 - 1 + p))``. The arguments may be
    numbers, arrays or tensors, and are not checked.

    Parameters
    ----------
    scale : float or array
        The sd of one coefficient when all others are zero: positive, of any shape.
    ratio : float or array
        The selectivity, above 1. Its shape must broadcast with that of ``scale``.
    p : int
        The number of coefficients.

    Returns
    -------
    float or array
        The paper's λ, in the broadcast shape.

    Examples
    --------
    >>> scale_to_lam(0.25, ratio=3, p=8)
    2.0
    """
    return 1 / (scale**2 * norm_weight(ratio, p))


def variance_rule(y: Any, sigma: float, weights: Any = None) -> float:
    """Return the ``scale`` at which one unit-variance column explains all of ``y`` but noise.

    That is ``sqrt(var(y) - sigma**2)``: the rule of the FATSO paper's section 4.1, corrected as in
    docs/mathematics.md, "Departures from the papers".

    Parameters
    ----------
    y : array_like of shape (n,)
        The response. Its variance is taken with the divisor n, or the sum of the weights.
    sigma : float
        The sd of the noise: positive, and below that of ``y``.
    weights : array_like of shape (n,), optional
        Frequency weights for the rows. By default all are 1.

    Returns
    -------
    float
        The ``scale``, in the units of ``y``.

    Raises
    ------
    ValueError
        If ``sigma`` is not between 0 and the sd of ``y``.
    TypeError
        If ``sigma`` is not a number.

    Examples
    --------
    >>> variance_rule([-5.0, 5.0], sigma=3)
    4.0
    """
    y = np.asarray(y, dtype=float)
    variance = np.average((y - np.average(y, weights=weights)) ** 2, weights=weights)
    if not number("sigma", sigma, 0) ** 2 < variance:
        raise ValueError(
            f"The variance rule needs sigma below the response's standard deviation, "
            f"{math.sqrt(variance):.4g}; got {sigma!r}."
        )
    return math.sqrt(variance - sigma**2)
