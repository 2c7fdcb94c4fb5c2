"""The linear functions of the coefficients through which a likelihood sees them.

A loss cannot rise along a direction that lowers no margin and leaves the pinned margins alone.
Along any other direction it eventually grows without limit.
"""

import numpy as np
from scipy import sparse

from fatso_pm.problem import Problem

# Up to this many directions, products with the data are cheaper than their columns' Gram matrix.
FEW_DIRECTIONS = 8


class Margins:
    """``operator @ eta``. The ``pinned`` margins raise the loss whichever way they run."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.matrix = problem.matrix
        self.operator, self.pinned, self.mass = problem.family.contrasts(problem.response)

    def __len__(self) -> int:
        return len(self.pinned)

    def along(self, direction: np.ndarray) -> np.ndarray:
        """Return the rate at which each margin changes along a direction."""
        return self.operator @ self.matrix.times(direction)

    def rows(self, which: np.ndarray) -> np.ndarray:
        """Return some margins as dense rows on the standardised coefficients."""
        return self.matrix.combine_rows(self.operator[which])

    def gram(self, basis: sparse.csr_array, counted: np.ndarray | bool = True) -> np.ndarray:
        """Return the mean cross products of the ``counted`` margins along the basis's columns."""
        weights = self.mass * counted / (self.mass.sum() or 1.0)
        if basis.shape[1] <= FEW_DIRECTIONS:
            rates = np.column_stack([self.along(column) for column in basis.toarray().T])
            return rates.T @ (weights[:, None] * rates)

        def weigh(columns: np.ndarray) -> np.ndarray:
            return self.operator.T @ (weights[:, None] * (self.operator @ columns))

        used = np.flatnonzero(np.diff(basis.indptr))
        gram = self.matrix.gram(used, used, weigh if self.problem.family.compares_rows else weights)
        return basis[used].T @ gram @ basis[used]

    def log_tails(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log of the loss that each margin leaves when it is large, and its slope."""
        margins = self.operator @ self.problem.eta(x)
        logs, slopes = self.problem.family.log_tails(margins, self.problem.response)
        return logs + np.log(self.mass), slopes
