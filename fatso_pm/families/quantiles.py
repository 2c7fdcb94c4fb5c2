"""Quantile regression."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from fatso_pm.families.base import Family, Response


def weighted_quantile(values: np.ndarray, q: object, weights: np.ndarray) -> np.ndarray:
    """Return the quantiles of values that count as often as their weights say."""
    return np.quantile(values, np.asarray(q), weights=weights, method="inverted_cdf")


@dataclass(frozen=True, repr=False)
class Quantile(Family):
    """The check loss."""

    q: float

    def __repr__(self) -> str:
        return f"quantile(q={self.q:g})"

    def level(self, response: Response) -> float:
        return float(weighted_quantile(response.y - response.offset, self.q, response.weights))

    def losses(self, eta: np.ndarray, response: Response) -> np.ndarray:
        residual = response.y - eta
        return residual * (self.q - (residual < 0))

    def bandwidth(self, n: float) -> float:
        """Return the Hall-Sheather bandwidth at level 0.05, halved until it fits in (0, 1)."""
        z = special.ndtri(self.q)
        density = np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
        h = (special.ndtri(0.975) ** 2 * 1.5 * density**2 / (2 * z**2 + 1) / n) ** (1 / 3)
        while h >= min(self.q, 1 - self.q):
            h /= 2
        return float(h)
