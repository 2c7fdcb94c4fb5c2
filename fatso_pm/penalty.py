"""The one form that every prior's penalty takes for the solvers.

See docs/mathematics.md, "Modes".
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from fatso_pm.geometry.norms import net_curvature, net_weights


@dataclass(frozen=True, eq=False)
class Penalty:
    """``l1 @ |x| + l2 @ x**2 / 2 + norm(fatso * x)**2 / 2 + sum(|differences @ x|)``.

    The rows of ``anchored`` add nothing to it. They have priors of their own, at any strength.
    """

    l1: np.ndarray
    l2: np.ndarray
    fatso: np.ndarray
    ratio: float = 2.0
    differences: sparse.csr_array | None = None
    anchored: sparse.csr_array | None = None

    @classmethod
    def none(cls, size: int) -> "Penalty":
        """Return the penalty that is zero everywhere."""
        return cls(np.zeros(size), np.zeros(size), np.zeros(size))

    def times(self, k: float) -> "Penalty":
        """Return the penalty multiplied by ``k``."""
        differences = None if self.differences is None else self.differences * k
        return replace(
            self, l1=k * self.l1, l2=k * self.l2, fatso=k**0.5 * self.fatso, differences=differences
        )

    @property
    def kinked(self) -> np.ndarray:
        """Mark the coordinates where the penalty has a corner at zero."""
        return (self.l1 > 0) | (self.fatso > 0)

    def sums(self, x: np.ndarray) -> tuple[float, float]:
        """Return the sums of absolute values and of squares that FATSO's norm depends on."""
        scaled = self.fatso * x
        return float(np.abs(scaled).sum()), float(scaled @ scaled)

    def value(self, x: np.ndarray) -> float:
        """Return the penalty at ``x``."""
        s1, s2 = self.sums(x)
        norm = (s1 + np.sqrt(s1**2 + (self.ratio**2 - 1) * s2)) / (self.ratio + 1)
        fused = 0.0 if self.differences is None else np.abs(self.differences @ x).sum()
        return float(self.l1 @ np.abs(x) + self.l2 @ x**2 / 2 + norm**2 / 2 + fused)

    def net(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights of the elastic net that has the same subgradient at ``x``."""
        l1, l2 = net_weights(*self.sums(x), self.ratio)
        return self.l1 + l1 * self.fatso, self.l2 + l2 * self.fatso**2

    def hessian(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return (diagonal, U, C): on the face of ``x`` the Hessian is ``diagonal + U C U'``."""
        c0, c1, c2 = net_curvature(*self.sums(x), self.ratio)
        vectors = np.column_stack([self.fatso * np.sign(x), self.fatso**2 * x])
        return self.net(x)[1], vectors, np.array([[c0, c1], [c1, c2]])
