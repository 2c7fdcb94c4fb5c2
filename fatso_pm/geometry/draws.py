"""Exact draws of a FATSO direction."""

import math

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.geometry.volume import saddle


@kernel()
def draw_direction(rng: np.random.Generator, p: int, ratio: float) -> np.ndarray:
    """Draw uniformly from the unit ball of the norm, and rescale the point to norm 1."""
    if not 1.0 < ratio < math.inf:
        raise ValueError("FATSO needs a finite selectivity (m, rho or ratio) above 1.")
    kappa = ratio * ratio - 1.0
    w = saddle(p, kappa)
    # Each u + 1 is a normal tail, drawn by rejection from the best exponential.
    edge = math.sqrt(2.0 * w)
    gap = 2.0 / (edge + math.sqrt(edge * edge + 4.0))
    u = np.empty(p)
    while True:
        s1 = s2 = 0.0
        for j in range(p):
            while True:
                excess = rng.standard_exponential() / (edge + gap)
                if (excess - gap) ** 2 <= 2.0 * rng.standard_exponential():
                    break
            u[j] = excess / edge
            s1 += u[j]
            s2 += u[j] * u[j]
        room = kappa - s2 - 2.0 * s1
        if 0.0 <= w * room <= rng.standard_exponential():
            break
    size = (s1 + math.sqrt(s1 * s1 + kappa * s2)) / (ratio + 1.0)
    for j in range(p):
        u[j] /= size if rng.random() < 0.5 else -size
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
