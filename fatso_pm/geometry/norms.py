"""FATSO's norm and its derivatives.

The norm is defined in docs/mathematics.md, "FATSO is a squared norm". Throughout, ``s1`` is
``sum(abs(b))``, ``s2`` is ``sum(b**2)`` and ``kappa`` is ``ratio**2 - 1``.
"""

import math
from typing import Any

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.geometry.parameters import selectivity

# A point whose ``s1`` is at most this is the origin: the cube of much less would underflow.
AT_ORIGIN = 1e-100


def norm(beta: Any, **spelling: float) -> Any:
    """Return FATSO's norm over the last axis, given ``m``, ``rho``, ``theta`` or ``ratio``.

    With ``S1 = sum(abs(beta))`` and ``S2 = sum(beta**2)`` it is
    ``(S1 + sqrt(S1**2 + (ratio**2 - 1) * S2)) / (ratio + 1)``, which runs from the L1 norm at
    ``ratio = 1`` to the L2 norm as ``ratio`` grows.

    Parameters
    ----------
    beta : array_like of shape (..., p)
        The coefficients, along the last axis. A number counts as one coefficient.
    **spelling : float
        Exactly one of ``m``, ``rho``, ``theta`` and ``ratio``, as for `selectivity`.

    Returns
    -------
    float or ndarray of shape (...)
        The norm of each vector of coefficients.

    Raises
    ------
    ValueError
        Unless exactly one spelling is given, in its range.
    TypeError
        If the spelling has another name, or is not a number.

    Examples
    --------
    >>> float(norm([0.0, -3.0], ratio=2))
    3.0
    """
    beta = np.atleast_1d(np.asarray(beta, dtype=float))
    ratio = selectivity(beta.shape[-1], **spelling).ratio
    s1 = np.abs(beta).sum(-1)
    s2 = (beta**2).sum(-1)
    return (s1 + np.sqrt(s1**2 + (ratio**2 - 1) * s2)) / (ratio + 1)


def alpha(beta: Any, **spelling: float) -> Any:
    """Return the paper's α over the last axis, given ``m``, ``rho``, ``theta`` or ``ratio``.

    It solves ``sum((abs(beta) + alpha)**2) == rho**2 * p * alpha**2``, and equals
    ``norm(beta) / (ratio - 1)``.

    Parameters
    ----------
    beta : array_like of shape (..., p)
        The coefficients, along the last axis. A number counts as one coefficient.
    **spelling : float
        Exactly one of ``m``, ``rho``, ``theta`` and ``ratio``, as for `selectivity`.

    Returns
    -------
    float or ndarray of shape (...)
        The α of each vector of coefficients.

    Raises
    ------
    ValueError
        Unless exactly one spelling is given, in its range.
    TypeError
        If the spelling has another name, or is not a number.

    Examples
    --------
    >>> float(alpha([0.0, -3.0], m=2))
    3.0
    """
    p = np.atleast_1d(beta).shape[-1]
    return norm(beta, **spelling) / (selectivity(p, **spelling).ratio - 1)


@kernel()
def net_weights(s1: float, s2: float, ratio: float) -> tuple[float, float]:
    """Return the weights of the elastic net whose gradient is that of ``norm**2 / 2``.

    See docs/mathematics.md, "FATSO as an elastic net".

    Returns
    -------
    l1, l2 : float
        The gradient is ``l1 * sign(b) + l2 * b``. With ``root = sqrt(s1**2 + kappa * s2)``, they
        are ``norm**2 / root`` and ``(ratio - 1) * norm / root``.
    """
    if s1 <= AT_ORIGIN:
        return 0.0, 0.0
    root = math.sqrt(s1 * s1 + (ratio * ratio - 1.0) * max(s2, 0.0))
    size = (s1 + root) / (ratio + 1.0)
    return size * size / root, (ratio - 1.0) * size / root


@kernel()
def net_curvature(s1: float, s2: float, ratio: float) -> tuple[float, float, float]:
    """Return the derivatives of `net_weights` that make up the Hessian within an orthant.

    See docs/mathematics.md, "FATSO as an elastic net".

    Returns
    -------
    c0, c1, c2 : float
        With ``s = sign(b)``, the Hessian is ``l2 I + c0 s s' + c1 (s b' + b s') + c2 b b'``.
    """
    if s1 <= AT_ORIGIN:
        return 1.0, 0.0, 0.0
    kappa = ratio * ratio - 1.0
    root = math.sqrt(s1 * s1 + kappa * max(s2, 0.0))
    size = (s1 + root) / (ratio + 1.0)
    c0 = (size / root) ** 2 * (2.0 - s1 / root)
    c1 = (ratio - 1.0) * size / root**2 * (1.0 - s1 / root)
    c2 = -(ratio - 1.0) * kappa * s1 / (ratio + 1.0) / root**3
    return c0, c1, c2
