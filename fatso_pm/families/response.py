"""A model's response, and the checks that families read it with."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fatso_pm.design.frames import numeric, require_distinct
from fatso_pm.errors import StorageError, listing

MAX_COUNT = 2**53  # beyond it, floating point cannot count by ones
WHOLE = 1e-9  # the relative rounding that a whole number may carry from arithmetic
_BY_ROW = ("y", "weights", "offset", "trials", "status", "stratum", "entry")


def is_whole(values: np.ndarray) -> np.ndarray:
    """Mark the values that are whole numbers, up to rounding."""
    return np.abs(values - np.round(values)) <= WHOLE * np.abs(values)


@dataclass(frozen=True, eq=False)
class Response:
    """The outcome of each row. ``event`` is the label that counts as an event, if any does.

    With ``rates``, ``y`` is a count divided by its weight, which is then an exposure. Times may
    have an ``entry``, after which a row is at risk, and a ``stratum``: a number among ``strata``.
    """

    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray
    trials: np.ndarray
    status: np.ndarray
    event: Any = None
    rates: bool = False
    stratum: np.ndarray | None = None
    strata: list[tuple] | None = None
    entry: np.ndarray | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Every pickle of 0.1.0 comes here before it names a module that no longer exists.
        if "rates" not in state:
            raise StorageError("This was pickled by fatso_pm 0.1.0. Open it with fatso_pm.load.")
        self.__dict__.update(state)

    @property
    def mass(self) -> np.ndarray:
        """The number of observations that each row stands for."""
        return self.weights * self.trials

    @property
    def mean_offset(self) -> float:
        """The offset of the average observation."""
        return float(np.average(self.offset, weights=self.mass))

    @property
    def weights_are_counts(self) -> bool:
        """Whether a row is as many observations as its weight says, or else one of that weight."""
        return bool(not self.rates and is_whole(self.weights).all() and self.mass.sum() < MAX_COUNT)

    @property
    def count(self) -> int:
        """The number of observations."""
        return round((self.mass if self.weights_are_counts else self.trials).sum())

    @property
    def _by_row(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _BY_ROW if getattr(self, name) is not None}

    def join(self, other: "Response") -> "Response":
        """Append the rows of another."""
        joined = {name: np.r_[own, getattr(other, name)] for name, own in self._by_row.items()}
        return replace(self, **joined)

    def equals(self, other: "Response") -> bool:
        """Say whether another has the same rows."""
        return all(np.array_equal(getattr(self, n), getattr(other, n)) for n in _BY_ROW)

    def take(self, rows: np.ndarray, weights: np.ndarray | None = None) -> "Response":
        """Keep some rows, perhaps with new weights."""
        kept = {name: values[rows] for name, values in self._by_row.items()}
        if weights is not None:
            kept["weights"] = weights
        return replace(self, **kept)

    def stratum_means(self, weights: np.ndarray) -> sparse.csr_array:
        """Return the matrix, strata by rows, that takes the weighted mean within each stratum."""
        assert self.stratum is not None
        shares = weights / np.bincount(self.stratum, weights)[self.stratum]
        return sparse.csr_array((shares, (self.stratum, np.arange(len(shares)))))


def finite(name: str, column: pd.Series) -> np.ndarray:
    """Return a copy of a column that must hold finite numbers."""
    values = np.array(numeric(name, column))
    if not np.isfinite(values).all():
        raise ValueError(f"Infinite or undefined values in {name!r}.")
    return values


def counts(name: str, column: pd.Series, advice: str = "") -> np.ndarray:
    """Return a column that must hold counts. The ``advice`` is for fractions."""
    values = finite(name, column)
    if len(bad := values[(values < 0) | ~is_whole(values)]):
        message = f"{name!r} must hold whole numbers of at least 0; got {listing(bad[:3])}."
        raise ValueError(message if (bad < 0).any() else f"{message} {advice}".strip())
    return np.round(values)


def indicator(name: str, column: pd.Series, advice: str) -> tuple[np.ndarray, Any]:
    """Read bools, 0/1 or two labels as 0/1, and return the label of the event too."""
    labels = list(pd.Categorical(column).remove_unused_categories().categories)
    if set(labels) <= {0, 1}:
        return np.array(column == 1, dtype=float), 1
    if column.dtype == object:
        require_distinct(name, labels, "or code it as 0 and 1")
    measured = any(isinstance(label, Real) and label % 1 != 0 for label in labels)
    if len(labels) != 2 or measured:
        raise ValueError(
            f"{name!r} must be bool, 0/1 or two labels; got {listing(labels, 5)}. {advice}"
        )
    return np.array(column == labels[1], dtype=float), labels[1]
