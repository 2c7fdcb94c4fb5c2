"""The design matrix, standardised without being rewritten, so that sparse data stay sparse."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

# Subtracting a mean after a product loses the square of this ratio to the spread, in digits.
LARGE_MEAN = 10.0
# A column is constant if its variance is within the rounding of its mean square, or its sd within
# the rounding of its values.
SQUARE_ROUNDING, VALUE_ROUNDING = 1e-13, 1e-15
# With under one coefficient in this many non-zero, copying their columns beats a full product.
FEW_USED = 25
# Dense columns are multiplied as sparse ones if under one value in this many is not zero, as with a
# factor of many levels. About so many rows are looked at.
MOSTLY_ZERO, ROWS_SEEN = 50, 100


def _less_full_columns(values: sparse.csc_array, amounts: np.ndarray) -> tuple[Any, np.ndarray]:
    """Subtract amounts from the columns that store every row; return what was taken from each.

    Only such a column can have a mean that dwarfs its spread, and the subtraction adds no entries.
    """
    counts = np.diff(values.indptr)
    taken = np.where(counts == values.shape[0], amounts, 0.0)
    if not taken.any():
        return values, taken
    data = values.data - np.repeat(taken, counts)
    return sparse.csc_array((data, values.indices, values.indptr), values.shape), taken


@dataclass(frozen=True, eq=False)
class Matrix:
    """The columns ``(values - centre) / spread``, then a column of ones if ``intercept``.

    The user's columns are ``values + shift``. Dense ones are stored less their first row, so that
    a large mean costs no digits. Solvers see only the standardised columns. This is where the
    scaling is applied, and `Scaling` is where it is undone.
    """

    values: Any
    shift: np.ndarray
    centre: np.ndarray
    spread: np.ndarray
    constant: np.ndarray
    intercept: bool

    @classmethod
    def standardise(
        cls,
        X: Any,
        mass: np.ndarray,
        *,
        intercept: bool,
        varies: bool,
        centred: bool,
        sparse_rows: bool = False,
    ) -> "Matrix":
        """Scale by the standard deviation if ``varies``, or else by the root mean square.

        With ``sparse_rows``, sparse columns are centred only where `rows` stays sparse.
        """
        share = mass / mass.sum()
        if sparse.issparse(X):
            values = sparse.csc_array(X, dtype=float, copy=True)
            values.sum_duplicates()
            with np.errstate(invalid="ignore"):
                near, shift = _less_full_columns(values, values[[mass.argmax()]].toarray()[0])
            mean = share @ near
            squares = sparse.csc_array((near.data**2, near.indices, near.indptr), X.shape)
            square = share @ squares
        else:
            shift = np.array(X[mass.argmax()], dtype=float)
            with np.errstate(invalid="ignore"):
                values = X - shift
                mean = share @ values
            if np.ptp(mass) == 0:
                square = np.einsum("ij,ij->j", values, values) * share[0]
            else:
                square = np.einsum("i,ij,ij->j", share, values, values)
        with np.errstate(invalid="ignore"):
            variance = square - mean**2
            flat = variance <= SQUARE_ROUNDING * square + (VALUE_ROUNDING * shift) ** 2
            variance = np.where(flat, 0.0, variance) + (0 if varies else (mean + shift) ** 2)
        spread = np.sqrt(np.where(variance == 0, 1.0, variance))
        if sparse.issparse(X):
            mean, shift = mean + shift, np.zeros(len(shift))
            if sparse_rows:
                full = np.diff(values.indptr) == X.shape[0]
                mean = mean * (full & (np.abs(mean) > LARGE_MEAN * spread))
        return cls(values, shift, mean if centred else -shift, spread, variance == 0, intercept)

    @property
    def p(self) -> int:
        """The number of predictors."""
        return self.values.shape[1]

    @property
    def size(self) -> int:
        """The number of coefficients."""
        return self.p + self.intercept

    @property
    def is_finite(self) -> bool:
        """Whether every column has a finite mean square."""
        return bool(np.isfinite(self.spread).all())

    @cached_property
    def stored(self) -> tuple[Any, np.ndarray]:
        """``values`` and ``centre`` for products, with large means taken out of sparse columns."""
        large = self.centre * ((np.abs(self.centre) > LARGE_MEAN * self.spread) | self.constant)
        if sparse.issparse(self.values):
            values, taken = _less_full_columns(self.values, large)
            return values, self.centre - taken
        some_rows = self.values[:: 1 + len(self.values) // ROWS_SEEN] - large
        if np.count_nonzero(some_rows) * MOSTLY_ZERO < some_rows.size:
            return sparse.csc_array(self.values - large), self.centre - large
        return self.values, self.centre

    def raw(self, rows: Any = slice(None)) -> Any:
        """Return rows of the user's columns."""
        return self.values[rows] + (0 if sparse.issparse(self.values) else self.shift)

    def centred(self) -> tuple[Any, np.ndarray]:
        """Return the user's columns less some amounts, and those: the means, if they are dense."""
        values, centre = self.stored
        if sparse.issparse(values):
            return values, self.shift + (self.centre - centre)
        return values - centre, self.shift + centre

    def standardised(self, values: Any, columns: np.ndarray) -> np.ndarray:
        """Return other rows of some of the user's columns, standardised as these rows were."""
        return (values - self.shift[columns] - self.centre[columns]) / self.spread[columns]

    def dense_rows(self, rows: slice) -> np.ndarray:
        """Return some rows of the standardised predictors, without the intercept."""
        block = self.values[rows]
        block = block.toarray() if sparse.issparse(block) else block
        return (block - self.centre) / self.spread

    def times(self, x: np.ndarray) -> np.ndarray:
        """Return the standardised columns times ``x``."""
        (values, centre), slopes = self.stored, x[: self.p] / self.spread
        used = np.flatnonzero(slopes)
        few = len(used) < self.p // FEW_USED
        eta = values[:, used] @ slopes[used] if few else values @ slopes
        return eta + (x[self.p :].sum() - centre @ slopes)

    def transpose_times(self, r: np.ndarray) -> np.ndarray:
        """Return the standardised columns' inner products with ``r``."""
        (values, centre), out = self.stored, np.full(self.size, r.sum())
        out[: self.p] = (r @ values - centre * out[0]) / self.spread
        return out

    def combine_rows(self, operator: sparse.csr_array) -> np.ndarray:
        """Return ``operator`` times the standardised columns, as a dense array."""
        (values, centre), totals = self.stored, operator.sum(axis=1)
        product = operator @ values
        product = product.toarray() if sparse.issparse(product) else product
        product = (product - np.outer(totals, centre)) / self.spread
        return np.c_[product, totals] if self.intercept else product

    def _pick(self, which: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
        """Return stored columns, their centres and their spreads; the intercept stores zeros."""
        real, index = which < self.p, np.minimum(which, self.p - 1)
        values, centre = self.stored
        if sparse.issparse(values):
            block = values[:, index] @ sparse.diags_array(1.0 * real)
        else:
            block = values.take(index, 1) if values.flags.c_contiguous else values[:, index]
            block[:, ~real] = 0.0
        centre = np.where(real, centre[index], -1.0)
        return block, centre, np.where(real, self.spread[index], 1.0)

    def columns(self, which: np.ndarray | None = None) -> np.ndarray:
        """Return standardised columns as a dense array."""
        block, centre, spread = self._pick(np.arange(self.size) if which is None else which)
        block = block.toarray() if sparse.issparse(block) else block
        block -= centre
        block /= spread
        return block

    def rows(self) -> sparse.csr_array:
        """Return all standardised columns in sparse rows; they stay sparse unless centred."""
        values, centre = self.stored
        if not sparse.issparse(values) or centre.any():
            return sparse.csr_array(self.columns())
        ones = np.ones((self.values.shape[0], int(self.intercept)))
        return sparse.hstack([values / self.spread, sparse.csr_array(ones)], format="csr")

    def gram(
        self, left: np.ndarray, right: np.ndarray, weights: np.ndarray | Callable
    ) -> np.ndarray:
        """Return ``columns(left).T @ W @ columns(right)``."""
        if callable(weights):
            return self.columns(left).T @ weights(self.columns(right))
        if sparse.issparse(self.stored[0]):
            a, a_centre, a_spread = self._pick(left)
            b, b_centre, b_spread = self._pick(right)
            product = (a.T @ (sparse.diags_array(weights) @ b)).toarray()
            a_sums = weights @ a - weights.sum() * a_centre
            product -= np.outer(a_sums, b_centre) + np.outer(a_centre, weights @ b)
            return product / a_spread[:, None] / b_spread
        block = self.columns(right)
        if left is right:
            block *= np.sqrt(weights)[:, None]
            return block.T @ block
        block *= weights[:, None]
        a, a_centre, a_spread = self._pick(left)
        return (a.T @ block - np.outer(a_centre, block.sum(0))) / a_spread[:, None]

    @cached_property
    def by_column(self) -> tuple:
        """The columns as compressed sparse arrays, with their centres and spreads."""
        n, extra = self.values.shape[0], int(self.intercept)
        values, centre = self.stored
        if sparse.issparse(values):
            indptr, indices, data = values.indptr, values.indices, values.data
        else:
            indptr, data = n * np.arange(self.p + 1), values.ravel(order="F")
            indices = np.tile(np.arange(n, dtype=np.int32), self.p)
        return (
            np.r_[indptr, [indptr[-1]] * extra].astype(np.int64),
            indices.astype(np.int32, copy=False),
            data,
            np.r_[centre, [-1.0] * extra],
            np.r_[self.spread, [1.0] * extra],
        )
