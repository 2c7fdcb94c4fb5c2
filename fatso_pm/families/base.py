"""What every family provides, and the response that it reads."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from fatso_pm.design.frames import numeric, require_distinct
from fatso_pm.errors import listing

MAX_COUNT = 2**53  # beyond it, floating point cannot count by ones
WHOLE = 1e-9  # the relative rounding that a whole number may carry from arithmetic


def is_whole(values: np.ndarray) -> np.ndarray:
    """Mark the values that are whole numbers, up to rounding."""
    return np.abs(values - np.round(values)) <= WHOLE * np.abs(values)


@dataclass(frozen=True, eq=False)
class Response:
    """The outcome of each row. ``event`` is the label that counts as an event, if any does.

    With ``rates``, ``y`` is a count divided by its weight, which is then an exposure.
    """

    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray
    trials: np.ndarray
    status: np.ndarray
    event: Any = None
    rates: bool = False

    @property
    def mass(self) -> np.ndarray:
        """The number of observations that each row stands for."""
        return self.weights * self.trials

    @property
    def mean_offset(self) -> float:
        return float(np.average(self.offset, weights=self.mass))

    @property
    def weights_are_counts(self) -> bool:
        """Whether a row is as many observations as its weight says, or else one of that weight."""
        return bool(not self.rates and is_whole(self.weights).all() and self.mass.sum() < MAX_COUNT)

    @property
    def count(self) -> int:
        """The number of observations."""
        return round((self.mass if self.weights_are_counts else self.trials).sum())

    def join(self, other: "Response") -> "Response":
        """Append the rows of another."""
        names = ("y", "weights", "offset", "trials", "status")
        return replace(self, **{n: np.r_[getattr(self, n), getattr(other, n)] for n in names})

    def take(self, rows: np.ndarray, weights: np.ndarray | None = None) -> "Response":
        """Keep some rows, perhaps with new weights."""
        weights = self.weights[rows] if weights is None else weights
        y, offset, trials, status = (
            v[rows] for v in (self.y, self.offset, self.trials, self.status)
        )
        return replace(self, y=y, weights=weights, offset=offset, trials=trials, status=status)


def finite(name: str, column: pd.Series) -> np.ndarray:
    """Return a copy of a column that must hold finite numbers."""
    values = np.array(numeric(name, column))
    if not np.isfinite(values).all():
        raise ValueError(f"Infinite or undefined values in {name!r}.")
    return values


def counts(name: str, column: pd.Series, advice: str = "") -> np.ndarray:
    """Return a column that must hold counts."""
    values = finite(name, column)
    if len(bad := values[(values < 0) | ~is_whole(values)]):
        message = f"{name!r} must hold whole numbers of at least 0; got {listing(bad[:3])}."
        raise ValueError(f"{message} {advice}".strip())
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


class Family:
    """A loss as a function of the linear predictor ``eta``, which includes the offset."""

    has_intercept = True
    has_sigma = False
    decreasing = False  # whether the mean falls as eta rises
    ceiling: float | None = None  # the largest valid eta

    @property
    def columns(self) -> dict[str, Any]:
        """The further columns that the family needs, by role."""
        return {}

    def read(self, y: pd.Series, extras: dict[str, pd.Series]) -> Response:
        """Check the response and gather what belongs to it."""
        ones = np.ones(len(y))
        weights = finite("weights", extras["weights"]) if "weights" in extras else ones
        if (weights < 0).any() or not weights.any():
            raise ValueError("weights must be at least 0, and not all 0.")
        offset = finite("offset", extras["offset"]) if "offset" in extras else 0 * ones
        fields: dict[str, Any] = {"trials": ones, "status": ones} | self.outcome(
            str(y.name), y, extras
        )
        return Response(weights=weights, offset=offset, **fields)

    def outcome(self, name: str, y: pd.Series, extras: dict[str, pd.Series]) -> dict[str, Any]:
        return {"y": finite(name, y)}

    def check(self, response: Response, free_intercept: bool) -> None:
        """Refuse a response for which no mode can exist."""

    def level(self, response: Response) -> float:
        """Return roughly the intercept of the model with no predictors."""
        return float(np.average(response.y - response.offset, weights=response.mass))

    def losses(self, eta: np.ndarray, response: Response) -> np.ndarray:
        """Return each row's loss, before weights."""
        raise NotImplementedError

    def loss(self, eta: np.ndarray, response: Response) -> float:
        return float(response.weights @ self.losses(eta, response))

    def deviance(self, eta: np.ndarray, response: Response) -> float:
        """Return twice the loss, less that of a perfect fit."""
        return 2 * self.loss(eta, response)

    def derivatives(
        self, eta: np.ndarray, response: Response
    ) -> tuple[np.ndarray, np.ndarray | Callable]:
        """Return the loss's gradient in ``eta``, and its Hessian as a diagonal or a function."""
        raise NotImplementedError

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return eta

    def link(self, mean: np.ndarray) -> np.ndarray:
        return mean
