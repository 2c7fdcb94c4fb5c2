"""Which columns make up each term. Without a formula, every column is a term of its own."""

from typing import NamedTuple

import numpy as np


class Grouping(NamedTuple):
    """The ``names`` of the terms, and the number of each column's term.

    ``is_coded`` marks the columns that code a factor or a spline. Their coefficients are points of
    one curve, and mean something only on a common scale.
    """

    names: list[str]
    of_column: np.ndarray
    is_coded: np.ndarray

    def selected(self, b: np.ndarray) -> np.ndarray:
        """Return the numbers of the terms with a coefficient that is not zero."""
        return np.unique(self.of_column[b[: len(self.of_column)] != 0])
