"""One regression problem: data, loss, penalty and set."""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fatso_pm.constraints.labels import INTERCEPT
from fatso_pm.constraints.rules import ball
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.design.dataset import is_frame, require_finite
from fatso_pm.design.frames import as_frame, vector
from fatso_pm.design.grouping import Grouping
from fatso_pm.design.groups import Groups
from fatso_pm.design.matrix import Matrix
from fatso_pm.design.orthogonal import make_groups
from fatso_pm.design.scaling import Scaling
from fatso_pm.errors import listing, one_of
from fatso_pm.families.base import Family
from fatso_pm.families.response import Response, finite
from fatso_pm.penalty import Penalty
from fatso_pm.priors.base import Prior
from fatso_pm.priors.groups import TERMS


@dataclass(frozen=True)
class NewData:
    """Reads rows to predict at, as the training rows were read.

    ``extras`` gives each further column's name, or None where it came as an array.
    """

    encoder: Any
    extras: dict[str, str | None]

    def predictors(self, data: Any) -> Any:
        """Return the model's columns at the rows of the data."""
        X = self.encoder.encode(data)
        require_finite(X, self.encoder.names)
        return X

    def lacks(self, role: str, data: Any) -> bool:
        """Say whether the model has a further column that these data do not."""
        frame = as_frame(data) if is_frame(data) else None
        return role in self.extras and (frame is None or self.extras[role] not in frame.columns)

    def series(self, role: str, data: Any, value: Any, rows: int) -> pd.Series:
        """Return a further column, from ``value`` or else from the data's own column."""
        if value is None and self.lacks(role, data):
            column = f"the column {self.extras[role]!r} or " if self.extras[role] else ""
            keyword = role.split()[0]
            raise ValueError(f"The model has {keyword}: new rows need {column}`{keyword}=`.")
        frame = as_frame(data) if is_frame(data) else None
        index = pd.RangeIndex(rows) if frame is None else frame.index
        return vector(role, self.extras[role] if value is None else value, frame, index)

    def column(self, role: str, data: Any, value: Any, rows: int, default: float) -> np.ndarray:
        """Return the offset or the trials. A model without any has the ``default``."""
        if value is None and role not in self.extras:
            return np.full(rows, default)
        return finite(role, self.series(role, data, value, rows))


def standardise(
    X: Any, response: Response, family: Family, intercept: bool, centred: bool
) -> Matrix:
    """Return the standardised columns, in the form that suits the family's loss."""
    return Matrix.standardise(
        X,
        response.mass,
        intercept=intercept,
        varies=intercept or not family.has_intercept,
        centred=centred,
        sparse_rows=family.kink_slopes is not None,
    )


@dataclass(frozen=True, eq=False)
class Problem:
    """Everything that defines a fit. Coefficient vectors end with the intercept, if there is one.

    Attributes
    ----------
    rules, point, differences
        The user's rules and the family's, a point that obeys them, and the rows of a fused penalty.
        All are in the user's units.
    penalised
        Marks the coefficients that the prior applies to.
    weights
        The prior's multiplier of each coefficient; None while adaptive ones wait for a first fit.
    unit_length, centred
        How the columns are standardised; see `Scaling`.
    sigma
        The noise's sd, if it is known.
    rows, given_rows, index
        The positions of these rows in the user's data (None for an estimate), how many rows those
        had, and their index if they were a frame.
    costs, cost_weight
        Minus the log density of each coefficient that the user gave a prior, by position. They join
        the loss times the weight, which is None where it is an unknown variance.
    terms, groups
        The terms, where they are not simply the formula's, and the coordinates in which the prior
        takes each whole. Without ``groups`` it takes each column alone.
    """

    names: list[str]
    matrix: Matrix
    response: Response
    family: Family
    prior: Prior
    rules: ConstraintSet
    point: np.ndarray
    penalised: np.ndarray
    weights: np.ndarray | None
    differences: sparse.csr_array | None
    unit_length: float | None
    centred: bool
    sigma: float | None
    new_data: NewData
    response_name: str
    rows: np.ndarray | None
    given_rows: int
    index: pd.Index | None = None
    costs: dict[int, Any] | None = None
    cost_weight: float | None = None
    terms: Grouping | None = None
    groups: Groups | None = None

    @property
    def p(self) -> int:
        """The number of predictors."""
        return self.matrix.p

    @property
    def size(self) -> int:
        """The number of coefficients."""
        return self.matrix.size

    @property
    def n_penalised(self) -> int:
        """The number of coefficients that the prior applies to."""
        return int(self.penalised.sum())

    @cached_property
    def leading(self) -> np.ndarray:
        """One position for each size that the prior applies to: of a coefficient, or of a group."""
        if self.groups is None:
            return np.flatnonzero(self.penalised)
        return self.groups.first[self.penalised[self.groups.first]]

    @property
    def size_names(self) -> list[str]:
        """The names of those coefficients or groups."""
        if self.groups is None:
            return [self.names[j] for j in self.leading]
        return [self.grouping.names[term] for term in self.grouping.of_column[self.leading]]

    @property
    def n_sizes(self) -> int:
        """The number of those sizes, which is the prior's ``p``."""
        return len(self.leading)

    @cached_property
    def n(self) -> float:
        """The number of observations, with weights and trials counted."""
        return float(self.response.mass.sum())

    @property
    def labels(self) -> list[str]:
        """The names of the coefficients."""
        return [*self.names, INTERCEPT] if self.matrix.intercept else list(self.names)

    @cached_property
    def grouping(self) -> Grouping:
        """The terms, and the columns of each."""
        return self.terms or self.new_data.encoder.grouping

    @property
    def row_numbers(self) -> np.ndarray:
        """The labels of the rows in a posterior."""
        return np.arange(len(self.response.y)) if self.rows is None else self.rows

    @property
    def is_wide(self) -> bool:
        """Whether there are at least as many predictors as observations."""
        return self.rows is not None and self.p >= self.response.count

    @property
    def has_unknown_sigma(self) -> bool:
        """Whether the noise's sd is to be estimated."""
        return self.family.has_sigma and self.sigma is None

    @cached_property
    def scaling(self) -> Scaling:
        """The conversions among the user's units, the solvers' and the prior's."""
        has_level = self.matrix.intercept and self.centred
        level = self.family.level(self.response) if has_level else 0.0
        return Scaling(self.matrix, level, self.unit_length)

    @property
    def coefficient_weights(self) -> np.ndarray:
        """The prior's multipliers, once known, and 1 for what is unpenalised."""
        assert self.weights is not None
        return np.where(self.penalised, self.weights, 1.0)

    @property
    def to_prior(self) -> np.ndarray:
        """What takes the size of a standardised coefficient, or of its group, to the prior."""
        return self.scaling.prior_per_x if self.groups is None else self.groups.multipliers

    @property
    def prior_multipliers(self) -> np.ndarray:
        """What takes each of the user's coefficients to the prior; 0 for what is unpenalised."""
        return self.penalised * self.scaling.prior_per_b * self.coefficient_weights

    @cached_property
    def penalty(self) -> Penalty:
        """The penalty at ``k = 1``, on the standardised coefficients."""
        weights = self.prior.penalty_weights(self.n_sizes)
        to_prior = self.to_prior * self.penalised
        differences = None
        if self.differences is not None and weights.fused:
            differences = self.scaling.rows_from_user(weights.fused * self.differences)
            differences.sum_duplicates()  # or threads could race to sort it at first use
        anchored = [j for j, cost in (self.costs or {}).items() if cost.width < np.inf]
        return Penalty(
            l1=weights.l1 * to_prior * self.coefficient_weights,
            l2=weights.l2 * to_prior**2,
            fatso=weights.fatso * to_prior,
            ratio=weights.ratio,
            differences=differences,
            anchored=self.scaling.coefficient_rows(anchored)[0] if anchored else None,
            groups=self.groups,
        )

    @cached_property
    def all_rules(self) -> ConstraintSet:
        """The rules, followed by the prior's bound if it has one."""
        radius = self.prior.radius
        if radius is None:
            return self.rules
        label = f"the {self.prior.name}'s bound={radius:g}"
        return self.rules & ball(label, self.prior_multipliers, radius)

    @property
    def family_rules(self) -> ConstraintSet:
        """The rules that keep the linear predictor below the family's ceiling."""
        family = repr(self.family)
        return self.rules.subset([i for i, by in enumerate(self.rules.sources) if by == family])

    @property
    def user_rules(self) -> ConstraintSet:
        """The other rules."""
        family = repr(self.family)
        return self.rules.subset([i for i, by in enumerate(self.rules.all_sources) if by != family])

    def at_corner(self, x: np.ndarray) -> np.ndarray:
        """Mark the coefficients whose size is zero, or that of whose group is."""
        if self.groups is None:
            return x == 0
        return ~self.groups.spread(self.groups.coordinates(x) != 0)

    def eta(self, x: np.ndarray) -> np.ndarray:
        """Return the linear predictor of the training rows, from standardised coefficients."""
        return self.matrix.times(x) + (self.response.offset + self.scaling.level)

    def linear_predictor(self, b: np.ndarray, X: Any, offset: np.ndarray) -> np.ndarray:
        """Return it for the user's coefficients on the last axis of ``b``, at the rows of ``X``.

        A family without a level of its own is measured from the training rows' mean.
        """
        flat = b.reshape(-1, self.size)
        eta = flat[:, : self.p] @ X.T + flat[:, self.p :].sum(1, keepdims=True) + offset
        if not self.family.has_intercept:
            eta -= (flat @ self.scaling.means)[:, None] + self.response.mean_offset
        return eta.reshape(*b.shape[:-1], -1)

    def rows_to_predict(self, data: Any, offset: Any) -> tuple[Any, np.ndarray]:
        """Return the columns and the offset at the rows of ``data``, or at the training rows."""
        if data is not None:
            X = self.new_data.predictors(data)
            return X, self.new_data.column("offset", data, offset, X.shape[0], 0.0)
        if self.rows is None or offset is not None:
            raise ValueError("Pass the data to predict at.")
        return self.matrix.raw(), self.response.offset

    def predict(self, b: np.ndarray, X: Any, offset: np.ndarray, kind: str) -> np.ndarray:
        """Return the "mean" response at the rows of ``X``, or the same on the "link" scale."""
        if one_of("kind", kind, ["mean", "link"]) == "link":
            return self.linear_predictor(b, X, offset)
        return self.mean_at(b, X, offset)

    def mean_at(self, b: np.ndarray, X: Any, offset: np.ndarray) -> np.ndarray:
        """Return the mean response at the rows of ``X``."""
        mean = self.family.mean(self.linear_predictor(b, X, offset))
        lost = ~np.isfinite(mean)
        if not self.family.has_intercept:
            lost |= mean == 0  # only ratios of these mean anything
        if len(rows := np.flatnonzero(lost.reshape(-1, X.shape[0]).any(0))):
            raise ValueError(
                f"The predictions at the rows {listing(rows, 3)} are beyond the range of floating "
                "point. Check that their predictors and offsets have the training data's units."
            )
        return mean

    def at_parameter(self, value: float) -> "Problem":
        """Return the problem with its family's parameter fixed. Nothing cached depends on that."""
        fixed = copy(self)
        object.__setattr__(fixed, "family", self.family.at(value))
        return fixed

    def with_response(self, response: Response) -> "Problem":
        """Return the problem with another response, whose adaptive weights are yet to be found."""
        weights = None if self.prior.is_adaptive else self.weights
        return replace(self, response=response, weights=weights)

    def grouped(self, strict: bool = False) -> "Problem":
        """Return the problem with the ``groups`` that its prior asks for; see `make_groups`."""
        if self.prior.grouped_by is None:
            return self
        groups = make_groups(
            self.matrix,
            self.response.mass,
            self.grouping,
            self.new_data.encoder.terms if self.prior.grouped_by == TERMS else [],
            self.penalised,
            self.scaling.prior_per_x,
            standardised=self.unit_length is not None,
            varies=self.matrix.intercept or not self.family.has_intercept,
            strict=strict,
        )
        return self if groups is None else replace(self, groups=groups)

    def take(self, rows: np.ndarray, response: Response) -> "Problem":
        """Return the problem on the predictors of some rows, standardised afresh."""
        X = self.matrix.raw(rows)
        matrix = standardise(X, response, self.family, self.matrix.intercept, self.centred)
        taken = None if self.rows is None else self.rows[rows]
        return replace(self.with_response(response), matrix=matrix, rows=taken).grouped()

    def unrestricted(self, prior: Prior) -> "Problem":
        """Return the problem under a plain prior, without the user's rules and other priors."""
        return replace(
            self,
            prior=prior,
            rules=self.family_rules,
            weights=np.ones(self.size),
            differences=None,
            costs=None,
            groups=None if prior.grouped_by is None else self.groups,
        )
