"""The three scales of a coefficient, and every conversion among them.

- ``b`` is in the user's units. Rules, results and the posterior's variables are too.
- ``x`` belongs to the standardised columns of `Matrix`, and is what solvers see:
  ``x = b * spread`` for a slope. The intercept is the fit at the columns' means less ``level``.
- ``u`` is on the prior's scale, which the argument ``standardize`` chooses. It is a multiple of
  either: ``u = prior_per_x * x = prior_per_b * b``.

The intercept, if there is one, is the last coefficient. No other file knows the columns' spreads.
"""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.design.matrix import Matrix


class Scaling:
    """Undoes the standardisation of a matrix.

    ``unit_length`` is ``u / x`` for every slope, or None if the prior is in the user's units.
    ``means`` holds what was subtracted from the user's columns.
    """

    def __init__(self, matrix: Matrix, level: float, unit_length: float | None) -> None:
        self.p = matrix.p
        self.level = level
        self.means = matrix.centre + matrix.shift
        self._spread = matrix.spread
        self._x_per_b = np.append(matrix.spread, np.ones(matrix.size - matrix.p))
        self.prior_per_x = np.ones(matrix.size)
        self.prior_per_x[: self.p] = unit_length or 1 / matrix.spread
        self.prior_per_b = self.prior_per_x * self._x_per_b

    def to_user(self, x: np.ndarray) -> np.ndarray:
        """Return ``b``, along the last axis."""
        slopes = x[..., : self.p] / self._spread
        intercept = x[..., self.p :] - (slopes @ self.means)[..., None] + self.level
        return np.concatenate([slopes, intercept], axis=-1)

    def from_user(self, b: np.ndarray) -> np.ndarray:
        """Return ``x``."""
        slopes = b[: self.p]
        intercept = b[self.p :] + slopes @ self.means - self.level
        return np.concatenate([self.per_sd(slopes), intercept])

    def per_sd(self, slopes: np.ndarray) -> np.ndarray:
        """Return the user's slopes, along the last axis, per sd of their columns."""
        return slopes * self._spread

    def sizes_to_user(self, sizes: np.ndarray | float) -> np.ndarray:
        """Convert a length along each coordinate of ``x``, such as an sd, to the user's units."""
        return sizes / self._x_per_b

    def sizes_from_user(self, sizes: np.ndarray | float) -> np.ndarray:
        """Invert `sizes_to_user`."""
        return sizes * self._x_per_b

    def columns_to_user(self, columns: np.ndarray) -> np.ndarray:
        """Return standardised predictors as the user's, less their means."""
        return columns * self._spread

    @cached_property
    def _jacobian(self) -> sparse.csr_array:
        """The derivative of ``b`` in ``x``: a diagonal, and a full row for the intercept."""
        p, size = self.p, len(self._x_per_b)
        data, indices, indptr = 1 / self._spread, np.arange(p), np.arange(p + 1)
        if size > p:
            data = np.r_[data, -self.means / self._spread, 1.0]
            indices = np.r_[indices, np.arange(size)]
            indptr = np.r_[indptr, p + size]
        return sparse.csr_array((data, indices, indptr), (size, size))

    @property
    def _origin(self) -> np.ndarray:
        return self.to_user(np.zeros(len(self._x_per_b)))

    def rows_from_user(self, rows: sparse.csr_array) -> sparse.csr_array:
        """Rewrite linear functions of ``b`` as functions of ``x``, up to constants."""
        return rows @ self._jacobian

    def slope_rows_to_user(self, rows: sparse.csr_array) -> sparse.csr_array:
        """Rewrite linear functions of the slopes of ``x`` as functions of ``b``."""
        return rows @ sparse.diags_array(self._x_per_b)

    def slope_directions_to_user(self, directions: Any) -> sparse.csr_array:
        """Rewrite columns that move the slopes of ``x`` as columns that move those of ``b``."""
        return (sparse.diags_array(1 / self._x_per_b) @ directions).tocsr()

    def coefficient_rows(self, places: list[int]) -> tuple[sparse.csr_array, np.ndarray]:
        """Return rows and constants such that ``b[places] = rows @ x + constants``."""
        return self._jacobian[places], self._origin[places]

    def rules_from_user(self, rules: ConstraintSet) -> ConstraintSet:
        """Rewrite rules on ``b`` as rules on ``x``."""
        return rules.pull_back(self._jacobian, self._origin) if len(rules) else rules

    def covariance_to_user(self, covariance: np.ndarray) -> np.ndarray:
        """Return the covariance of ``b``, given that of ``x``."""
        return self._jacobian @ covariance @ self._jacobian.T
