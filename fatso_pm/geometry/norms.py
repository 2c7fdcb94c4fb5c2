"""FATSO's norm and its derivatives."""

import math
from typing import Any

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.geometry.parameters import selectivity


def norm(beta: Any, **spelling: float) -> Any:
    """Return FATSO's norm over the last axis, given ``m``, ``rho``, ``theta`` or ``ratio``.

    With ``S1 = sum(abs(beta))`` and ``S2 = sum(beta**2)`` it is
    ``(S1 + sqrt(S1**2 + (ratio**2 - 1) * S2)) / (ratio + 1)``, which runs from the L1 norm at
    ``ratio = 1`` to the L2 norm as ``ratio`` grows.

    Examples
    --------
    >>> float(norm([0.0, -3.0], ratio=2))
    3.0
    """
    beta = np.atleast_1d(np.asarray(beta, dtype=float))
    ratio = selectivity(beta.shape[-1], **spelling).ratio
    total = np.abs(beta).sum(-1)
    return (total + np.sqrt(total**2 + (ratio**2 - 1) * (beta**2).sum(-1))) / (ratio + 1)


def alpha(beta: Any, **spelling: float) -> Any:
    """Return the paper's α over the last axis, given ``m``, ``rho``, ``theta`` or ``ratio``.

    It solves ``sum((abs(beta) + alpha)**2) == rho**2 * p * alpha**2``.

    Examples
    --------
    >>> float(alpha([0.0, -3.0], m=2))
    3.0
    """
    p = np.atleast_1d(beta).shape[-1]
    return norm(beta, **spelling) / (selectivity(p, **spelling).ratio - 1)


@kernel()
def net_weights(s1: float, s2: float, ratio: float) -> tuple[float, float]:
    """Return (l1, l2) such that ``norm**2 / 2`` has the gradient ``l1 * sign(b) + l2 * b``."""
    if s1 <= 1e-100:
        return 0.0, 0.0
    root = math.sqrt(s1 * s1 + (ratio * ratio - 1.0) * max(s2, 0.0))
    size = (s1 + root) / (ratio + 1.0)
    return size * size / root, (ratio - 1.0) * size / root


@kernel()
def net_curvature(s1: float, s2: float, ratio: float) -> tuple[float, float, float]:
    """Return the derivatives of `net_weights` that make up the Hessian within an orthant.

    With ``s = sign(b)``, that Hessian is ``l2 I + c0 s s' + c1 (s b' + b s') + c2 b b'``.
    """
    if s1 <= 1e-100:
        return 1.0, 0.0, 0.0
    kappa = ratio * ratio - 1.0
    root = math.sqrt(s1 * s1 + kappa * max(s2, 0.0))
    size = (s1 + root) / (ratio + 1.0)
    return (
        (size / root) ** 2 * (2.0 - s1 / root),
        (ratio - 1.0) * size / root**2 * (1.0 - s1 / root),
        -(ratio - 1.0) * kappa * s1 / (ratio + 1.0) / root**3,
    )
