"""The one form that every prior's penalty takes for the solvers.

See docs/mathematics.md, "Modes".
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fatso_pm.design.groups import Groups
from fatso_pm.geometry.norms import net_curvature, net_weights


@dataclass(frozen=True, eq=False)
class Penalty:
    """``l1 @ |x| + l2 @ x**2 / 2 + norm(fatso * x)**2 / 2 + sum(|differences @ x|)``.

    The rows of ``anchored`` add nothing to it. They have priors of their own, at any strength.

    With ``groups``, each group's length takes the place of ``|x|``, and the weights are the same
    for all of its coordinates.
    """

    l1: np.ndarray
    l2: np.ndarray
    fatso: np.ndarray
    ratio: float = 2.0
    differences: sparse.csr_array | None = None
    anchored: sparse.csr_array | None = None
    groups: Groups | None = None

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

    def sizes(self, x: np.ndarray) -> np.ndarray:
        """Return ``|x|``; or each group's length at its first coordinate, and 0 at its others."""
        if self.groups is None:
            return np.abs(x)
        sizes = np.zeros(len(x))
        sizes[self.groups.first] = self.groups.lengths(self.groups.root @ x)
        return sizes

    def of_lengths(self) -> "Penalty":
        """Return the penalty whose coordinates are the lengths of this one's groups."""
        assert self.groups is not None
        first = self.groups.first
        return Penalty(self.l1[first], self.l2[first], self.fatso[first], self.ratio)

    def signals(self, gradient: np.ndarray) -> np.ndarray:
        """Return for each coordinate the size of a gradient in ``x`` that its corner must hold."""
        if (groups := self.groups) is None:
            return np.abs(gradient)
        return groups.lengths(groups.pull(gradient))[groups.of_coefficient]

    def sums(self, x: np.ndarray) -> tuple[float, float]:
        """Return the sums of sizes and of their squares that FATSO's norm depends on."""
        scaled = self.fatso * self.sizes(x)
        return float(scaled.sum()), float(scaled @ scaled)

    def value(self, x: np.ndarray) -> float:
        """Return the penalty at ``x``."""
        sizes = self.sizes(x)
        scaled = self.fatso * sizes
        s1, s2 = scaled.sum(), scaled @ scaled
        norm = (s1 + np.sqrt(s1**2 + (self.ratio**2 - 1) * s2)) / (self.ratio + 1)
        fused = 0.0 if self.differences is None else np.abs(self.differences @ x).sum()
        return float(self.l1 @ sizes + self.l2 @ sizes**2 / 2 + norm**2 / 2 + fused)

    def net(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights of the elastic net that has the same subgradient at ``x``."""
        l1, l2 = net_weights(*self.sums(x), self.ratio)
        return self.l1 + l1 * self.fatso, self.l2 + l2 * self.fatso**2

    def hessian(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return (diagonal, U, C): on the face of ``x`` the Hessian is ``diagonal + U C U'``."""
        c0, c1, c2 = net_curvature(*self.sums(x), self.ratio)
        vectors = np.column_stack([self.fatso * np.sign(x), self.fatso**2 * x])
        return self.net(x)[1], vectors, np.array([[c0, c1], [c1, c2]])

    def group_hessian(self, theta: np.ndarray, free: np.ndarray) -> "GroupHessian":
        """Return the Hessian in some of the groups' coordinates, none of which is at a corner."""
        assert self.groups is not None
        of, lengths = self.groups.of_coefficient[free], self.groups.lengths(theta)
        alone = self.of_lengths()
        l1, l2 = alone.net(lengths)
        _, vectors, core = alone.hessian(lengths)
        lengths[lengths == 0] = np.inf
        units = theta[free] / lengths[of]
        across = np.where(self.groups.dimensions > 1, l1 / lengths, 0.0)[of]
        return GroupHessian(l2[of], across, units, of, units[:, None] * vectors[of], core)


class GroupHessian(NamedTuple):
    """``diag(ridge) + U core U'``, and within each group ``across * (I - units units')``.

    ``U`` is ``vectors``. The last part is there since a length curves across its own direction.
    """

    ridge: np.ndarray
    across: np.ndarray
    units: np.ndarray
    group: np.ndarray
    vectors: np.ndarray
    core: np.ndarray

    def times(self, step: np.ndarray) -> np.ndarray:
        """Return its product with a vector."""
        along = np.bincount(self.group, self.units * step)[self.group] * self.units
        low_rank = self.vectors @ (self.core @ (step @ self.vectors))
        return self.ridge * step + self.across * (step - along) + low_rank

    def toarray(self) -> np.ndarray:
        """Return the matrix."""
        along = np.outer(self.across * self.units, self.units) * (self.group[:, None] == self.group)
        return np.diag(self.ridge + self.across) - along + self.vectors @ self.core @ self.vectors.T
