"""Coordinates in which a term's size is a Euclidean length, whatever its coding.

See docs/mathematics.md, "Whole terms".
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

DENSE = 300  # up to so many coefficients, SciPy's overhead outweighs what sparse products save
# A group's coordinates are zero below this share of their terms: a hundred times a solver's aim.
CANCELLED = 1e-9


@dataclass(frozen=True, eq=False)
class Groups:
    """The map ``theta = root @ x`` from standardised coefficients, and the groups of ``theta``.

    A prior applies to each group's size, ``u = multiplier * norm(theta[group])``.

    Attributes
    ----------
    of_coefficient
        The number of each coordinate's group. One that is unpenalised is a group of its own.
    root, inverse
        The map and its inverse. They mix only the columns of one term, and move an interaction's
        share of the terms that it contains to those. Unpenalised coordinates equal ``x``.
    multipliers
        For each coordinate, that of its group: the square root of its rank, on the prior's scale.
    reach
        How far a unit of each coordinate moves the fit. Only without standardisation is it not 1.
    """

    of_coefficient: np.ndarray
    root: sparse.csr_array
    inverse: sparse.csc_array
    multipliers: np.ndarray
    reach: np.ndarray

    @cached_property
    def dimensions(self) -> np.ndarray:
        """The number of coordinates in each group."""
        return np.bincount(self.of_coefficient)

    @cached_property
    def members(self) -> np.ndarray:
        """All coordinates, group after group."""
        return np.argsort(self.of_coefficient, kind="stable")

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each group starts among the `members`, and where the last one ends."""
        return np.r_[0, np.cumsum(self.dimensions)]

    @cached_property
    def first(self) -> np.ndarray:
        """The first coordinate of each group."""
        return self.members[self.starts[:-1]]

    @cached_property
    def is_plain(self) -> np.ndarray:
        """Mark the coefficients that stand alone, so that ``theta`` is ``x`` there."""
        unmixed = (np.diff(self.root.indptr) == 1) & (np.diff(self.inverse.indptr) == 1)
        alone = self.dimensions[self.of_coefficient] == 1
        return alone & unmixed & (self.root.diagonal() == 1)

    def lengths(self, theta: np.ndarray) -> np.ndarray:
        """Return the Euclidean length of each group of a vector."""
        return np.sqrt(np.bincount(self.of_coefficient, theta**2))

    def coordinates(self, x: np.ndarray) -> np.ndarray:
        """Return ``theta``. A main effect that only its interaction brings cancels to exact 0."""
        theta = self.root @ x
        cancels = self.lengths(theta) <= CANCELLED * self.lengths(self._pattern @ np.abs(x))
        return np.where(cancels[self.of_coefficient], 0.0, theta)

    def pull(self, gradient: np.ndarray) -> np.ndarray:
        """Rewrite a gradient in ``x`` as one in ``theta``."""
        return self._transposed_inverse @ gradient

    def directions(self, coordinates: np.ndarray, rows: np.ndarray) -> Any:
        """Return some columns and rows of the inverse, in the form whose products are faster."""
        if len(self.multipliers) <= DENSE:
            return self._dense_inverse[np.ix_(rows, coordinates)]
        return self.inverse[:, coordinates][rows]

    @cached_property
    def magnification(self) -> np.ndarray:
        """For each coordinate, about the factor by which `pull` magnifies a gradient's rounding."""
        return np.sqrt(np.maximum((self.inverse**2).sum(axis=0), 1.0))

    def spread(self, marks: np.ndarray) -> np.ndarray:
        """Mark every coordinate of the groups that have a marked one."""
        return (np.bincount(self.of_coefficient, marks) > 0)[self.of_coefficient]

    def moved_by(self, coefficients: np.ndarray) -> np.ndarray:
        """Mark the coordinates of the groups whose ``theta`` depends on the marked ``x``."""
        return self.spread(self._pattern @ coefficients > 0)

    def moving(self, coordinates: np.ndarray) -> np.ndarray:
        """Mark the ``x`` that depend on the marked coordinates of ``theta``."""
        return self._inverse_pattern @ coordinates > 0

    @cached_property
    def _transposed_inverse(self) -> sparse.csr_array:
        return self.inverse.T

    @cached_property
    def _dense_inverse(self) -> np.ndarray:
        return self.inverse.toarray()

    @cached_property
    def _pattern(self) -> sparse.csr_array:
        return abs(self.root)

    @cached_property
    def _inverse_pattern(self) -> sparse.csc_array:
        return abs(self.inverse)
