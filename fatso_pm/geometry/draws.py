"""Exact draws of a FATSO direction.

The method is derived in docs/mathematics.md, "The normaliser and exact draws".
"""

import math

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.geometry.volume import saddle


@kernel()
def draw_direction(rng: np.random.Generator, p: int, ratio: float) -> np.ndarray:
    """Draw uniformly from the unit ball of the norm, and rescale the point to norm 1.

    Up to scale, the ball's positive part is ``sum(u**2 + 2 u) <= kappa``. Proposals have the
    density ``exp(-w sum(u**2 + 2 u))``, so one that falls inside by ``slack`` is accepted with
    probability ``exp(-w * slack)``.

    Returns
    -------
    ndarray of shape (p,)
        The direction.

    Raises
    ------
    ValueError
        Unless ``ratio`` is finite and above 1.
    """
    if not 1.0 < ratio < math.inf:
        raise ValueError("FATSO needs a finite selectivity (m, rho or ratio) above 1.")
    kappa = ratio * ratio - 1.0
    w = saddle(p, kappa)
    # Each cutoff * (u + 1) is a standard normal beyond the cutoff. It is drawn by rejection from
    # the exponential that is accepted most often, whose rate is cutoff + shift.
    cutoff = math.sqrt(2.0 * w)
    shift = 2.0 / (cutoff + math.sqrt(cutoff * cutoff + 4.0))
    u = np.empty(p)
    while True:
        s1 = s2 = 0.0
        for j in range(p):
            while True:
                excess = rng.standard_exponential() / (cutoff + shift)
                if (excess - shift) ** 2 <= 2.0 * rng.standard_exponential():
                    break
            u[j] = excess / cutoff
            s1 += u[j]
            s2 += u[j] * u[j]
        slack = kappa - s2 - 2.0 * s1
        if 0.0 <= w * slack <= rng.standard_exponential():
            break
    norm = (s1 + math.sqrt(s1 * s1 + kappa * s2)) / (ratio + 1.0)
    for j in range(p):
        positive = rng.random() < 0.5
        u[j] /= norm if positive else -norm
    return u


@kernel()
def draw_directions(rng: np.random.Generator, p: int, ratios: np.ndarray) -> np.ndarray:
    """Draw one direction for each ratio."""
    out = np.empty((len(ratios), p))
    for i in range(len(ratios)):
        direction = draw_direction(rng, p, ratios[i])
        for j in range(p):
            out[i, j] = direction[j]
    return out
