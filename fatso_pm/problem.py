"""One regression problem: data, loss, penalty and set, and their standardised forms."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fatso_pm.constraints.curved import Ball
from fatso_pm.constraints.feasibility import require_point
from fatso_pm.constraints.labels import INTERCEPT, Labels
from fatso_pm.constraints.rules import ball, compile_rules
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.design.dataset import Dataset, require_finite
from fatso_pm.design.frames import as_frame, vector
from fatso_pm.design.matrix import Matrix
from fatso_pm.errors import listing, number, unknown
from fatso_pm.families.base import Family, Response, finite
from fatso_pm.families.quantiles import Quantile
from fatso_pm.penalty import Penalty
from fatso_pm.priors import Flat, Prior


@dataclass(frozen=True)
class NewData:
    """Reads rows to predict at, as the training rows were read.

    ``extras`` gives each further column's name, or None where it came as an array.
    """

    encoder: Any
    extras: dict[str, str | None]

    def predictors(self, data: Any) -> Any:
        X = self.encoder.encode(data)
        require_finite(X, self.encoder.names)
        return X

    def column(self, role: str, data: Any, value: Any, rows: int, default: float) -> np.ndarray:
        """Return the offset or the trials, from ``value`` or else from the data's own column."""
        if value is None and role not in self.extras:
            return np.full(rows, default)
        frame = as_frame(data) if hasattr(data, "columns") or isinstance(data, dict) else None
        if value is None:
            value = self.extras[role]
            if frame is None or value not in frame.columns:
                lacks = f"the column {value!r} or " if value else ""
                raise ValueError(f"The model has {role}: new rows need {lacks}`{role}=`.")
        index = pd.RangeIndex(rows) if frame is None else frame.index
        return finite(role, vector(role, value, frame, index))


@dataclass(frozen=True, eq=False)
class Problem:
    """Everything that defines a fit. Coefficient vectors end with the intercept, if there is one.

    Solvers work on ``x``: the coefficients of unit-variance columns, and the intercept less
    ``level``. The prior applies to ``prior_scale * x``. ``rules``, ``point`` (which satisfies them)
    and ``differences`` are in the user's units.

    ``costs`` has minus the log density of each coefficient that the user gave a prior, by position.
    They join the loss times ``cost_weight``, which is None where it is an unknown variance.
    """

    names: list[str]
    matrix: Matrix
    response: Response
    family: Family
    prior: Prior
    rules: ConstraintSet
    point: np.ndarray
    penalised: np.ndarray
    weights: np.ndarray | None  # the lasso's; None while adaptive ones wait for their first fit
    differences: sparse.csr_array | None
    unit_length: float | None  # prior_scale, or None without standardisation
    centred: bool
    sigma: float | None
    new_data: NewData
    response_name: str
    rows: np.ndarray | None  # positions in the user's data; None for an estimate
    given_rows: int
    index: pd.Index | None = None  # of the user's frame, if there was one
    costs: dict[int, Any] | None = None
    cost_weight: float | None = None

    @property
    def p(self) -> int:
        return self.matrix.p

    @property
    def size(self) -> int:
        return self.matrix.size

    @property
    def labels(self) -> list[str]:
        return self.names + [INTERCEPT] * self.matrix.intercept

    @property
    def row_numbers(self) -> np.ndarray:
        return np.arange(len(self.response.y)) if self.rows is None else self.rows

    @cached_property
    def n(self) -> float:
        """The number of observations, with weights and trials counted."""
        return float(self.response.mass.sum())

    @cached_property
    def level(self) -> float:
        return self.family.level(self.response) if self.matrix.intercept and self.centred else 0.0

    @cached_property
    def prior_scale(self) -> np.ndarray:
        scale = np.ones(self.size)
        scale[: self.p] = self.unit_length or 1 / self.matrix.spread
        return scale

    @cached_property
    def prior_factor(self) -> np.ndarray:
        """The multipliers that take the user's coefficients to the prior's scale."""
        return self.prior_scale * np.append(self.matrix.spread, [1.0] * self.matrix.intercept)

    @property
    def penalty_weights(self) -> np.ndarray:
        """The lasso's weights, once known, and 1 for everything else."""
        assert self.weights is not None
        return np.where(self.penalised, self.weights, 1.0)

    @cached_property
    def penalty(self) -> Penalty:
        """The penalty at ``k = 1``, on ``x``."""
        terms = self.prior.weights_for(int(self.penalised.sum()))
        scale = self.prior_scale * self.penalised
        differences = None
        if self.differences is not None and terms["fused"]:
            differences = terms["fused"] * self.differences @ self.matrix.user_map
            differences.sum_duplicates()  # or threads could race to sort it at first use
        anchored = [j for j, cost in (self.costs or {}).items() if cost.width < np.inf]
        return Penalty(
            terms.get("l1", 0.0) * scale * self.penalty_weights,
            terms.get("l2", 0.0) * scale**2,
            terms.get("fatso", 0.0) * scale,
            terms.get("ratio", 2.0),
            differences,
            self.matrix.user_map[anchored] if anchored else None,
        )

    @cached_property
    def all_rules(self) -> ConstraintSet:
        """The user's rules, followed by the lasso's bound if it has one."""
        bound = getattr(self.prior, "bound", None)
        if bound is None:
            return self.rules
        weights = self.penalised * self.prior_factor * self.penalty_weights
        return self.rules & ball(f"the lasso's bound={bound:g}", weights, bound)

    def standardised(self, rules: ConstraintSet) -> ConstraintSet:
        """Rewrite rules on the user's coefficients as rules on ``x``."""
        if not len(rules):
            return rules
        return rules.pull_back(self.matrix.user_map, self.to_user(np.zeros(self.size)))

    def to_user(self, x: np.ndarray) -> np.ndarray:
        b = self.matrix.to_user(x)
        b[..., self.p :] += self.level
        return b

    def from_user(self, b: np.ndarray) -> np.ndarray:
        x = self.matrix.from_user(b)
        x[self.p :] -= self.level
        return x

    def eta(self, x: np.ndarray) -> np.ndarray:
        """Return the linear predictor of the training rows."""
        return self.matrix.times(x) + (self.response.offset + self.level)

    def linear_predictor(self, b: np.ndarray, X: Any, offset: np.ndarray) -> np.ndarray:
        """Return it for the user's coefficients on the last axis of ``b``, at the rows of ``X``.

        A family without a level of its own is measured from the training rows' mean.
        """
        flat = b.reshape(-1, self.size)
        eta = flat[:, : self.p] @ X.T + flat[:, self.p :].sum(1, keepdims=True) + offset
        if not self.family.has_intercept:
            eta -= (flat @ self.matrix.means)[:, None] + self.response.mean_offset
        return eta.reshape(*b.shape[:-1], -1)

    def mean(self, b: np.ndarray, data: Any, offset: Any) -> np.ndarray:
        """Return the mean response at the rows of ``data``, or at the training rows."""
        if data is not None:
            X = self.new_data.predictors(data)
            offset = self.new_data.column("offset", data, offset, X.shape[0], 0.0)
        elif self.rows is None or offset is not None:
            raise ValueError("Pass the data to predict at.")
        else:
            X, offset = self.matrix.raw(), self.response.offset
        mean = self.family.mean(self.linear_predictor(b, X, offset))
        lost = ~np.isfinite(mean) if self.family.has_intercept else ~np.isfinite(mean) | (mean == 0)
        if len(rows := np.flatnonzero(lost.reshape(-1, X.shape[0]).any(0))):
            raise ValueError(
                f"The predictions at the rows {listing(rows, 3)} are beyond the range of floating "
                "point. Check that their predictors and offsets have the training data's units."
            )
        return mean

    @property
    def is_wide(self) -> bool:
        """Whether there are at least as many predictors as observations."""
        return self.rows is not None and self.p >= self.response.count

    def with_response(self, response: Response) -> "Problem":
        """Return the problem with another response, whose adaptive weights are yet to be found."""
        adaptive = isinstance(getattr(self.prior, "weights", None), str)
        return replace(self, response=response, weights=None if adaptive else self.weights)

    def take(self, rows: np.ndarray, response: Response) -> "Problem":
        """Return the problem on the predictors of some rows, standardised afresh."""
        old = self.matrix
        X = old.raw(rows)
        varies = old.intercept or not self.family.has_intercept
        matrix = Matrix.standardise(
            X,
            response.mass,
            intercept=old.intercept,
            varies=varies,
            centred=self.centred,
            sparse_rows=isinstance(self.family, Quantile),
        )
        taken = None if self.rows is None else self.rows[rows]
        return replace(self.with_response(response), matrix=matrix, rows=taken)


def _with_ones(X: Any, intercept: bool) -> sparse.csr_array:
    ones = sparse.csr_array(np.ones((X.shape[0], int(intercept))))
    return sparse.hstack([sparse.csr_array(X, dtype=float), ones], format="csr")


def _prediction_rows(
    new: NewData,
    family: Family,
    intercept: bool,
    training: tuple[Any, Response],
    data: Any,
    offset: Any,
    lower: np.ndarray,
    upper: np.ndarray,
) -> tuple:
    X = new.predictors(data)
    offset = new.column("offset", data, offset, X.shape[0], 0.0)
    if not family.has_intercept:
        # Risks are relative to the training rows' mean, as in `Problem.linear_predictor`.
        columns, response = training
        X = (
            X.toarray() if sparse.issparse(X) else X
        ) - response.mass @ columns / response.mass.sum()
        offset = offset - response.mean_offset
    ends = family.link(lower) - offset, family.link(upper) - offset
    low, high = ends[::-1] if family.decreasing else ends
    if (low == np.inf).any() or (high == -np.inf).any():
        raise ValueError(f"The mean of {family} can never meet these bounds on predictions.")
    return _with_ones(X, intercept), low, high


def _lasso_weights(prior: Prior, names: list[str], penalised: np.ndarray) -> np.ndarray | None:
    given, weights = getattr(prior, "weights", None), np.ones(len(penalised))
    if given is None or isinstance(given, str):
        return weights if given is None else None
    if isinstance(given, dict):
        for name in given.keys() - set(names):
            raise unknown("coefficient in the lasso's weights", name, names)
        given = np.array([given.get(name, 1.0) for name in names])
    if len(given) not in (len(names), penalised.sum()):
        raise ValueError(f"The lasso has {len(given)} weights, for {len(names)} predictors.")
    weights[np.arange(len(names)) if len(given) == len(names) else penalised] = given
    return weights


def _differences(prior: Prior, labels: Labels, penalised: np.ndarray) -> sparse.csr_array | None:
    if not hasattr(prior, "of"):
        return None
    every = labels.columns(np.flatnonzero(penalised).tolist())
    chosen = (every if prior.of is None else labels.select(prior.of)).in_order().matrix
    if chosen.shape[0] < 2 or not penalised[chosen.indices].all():
        raise ValueError("The fused lasso's `of` needs two or more coefficients, all penalised.")
    return chosen[1:] - chosen[:-1]


def build_problem(
    data: Dataset,
    new_data: NewData,
    *,
    prior: Prior,
    constraints: Any,
    family: Family,
    sigma: float | None,
    unpenalized: Any,
    standardize: bool | str,
) -> Problem:
    """Check the arguments against the data, and assemble the problem."""
    if not isinstance(prior, Prior):
        raise TypeError(
            f"prior must come from fatso_pm.priors, as in priors.fatso(); got {prior!r}."
        )
    if not isinstance(standardize, bool | np.bool_) and standardize != "norm":
        raise ValueError(f"standardize must be True, False or 'norm'; got {standardize!r}.")
    if sigma is not None and not family.has_sigma:
        raise ValueError(f"sigma belongs to the Gaussian family; {family} has none.")
    names, intercept = data.encoder.names, data.intercept and family.has_intercept
    if not names:
        raise ValueError("The model has no predictors.")

    response, X, rows = family.read(data.y, data.extras), data.X, np.flatnonzero(data.kept)
    if not response.mass.all():
        present = np.flatnonzero(response.mass)
        response, X, rows = response.take(present), X[present], rows[present]
    terms, only_term = {}, None
    if data.terms:
        from fatso_pm.design.curves import term_views  # formulaic is slow to import

        terms = term_views(data.terms, len(names) + intercept)
        first, *others = data.terms
        if not others and not first.is_interaction and first.name in terms:
            only_term = first.name
    labels = Labels(
        names + [INTERCEPT] * intercept,
        intercept,
        terms,
        partial(_prediction_rows, new_data, family, intercept, (X, response)),
        only_term,
    )
    rules = compile_rules(constraints, labels)

    # Centring would turn |Intercept| into a function of every coefficient.
    varies = intercept or not family.has_intercept
    in_ball = intercept and any(isinstance(r, Ball) and r.weights[-1] for r in rules.curved)
    centred = varies and not in_ball
    matrix = Matrix.standardise(
        X,
        response.mass,
        intercept=intercept,
        varies=varies,
        centred=centred,
        sparse_rows=isinstance(family, Quantile),
    )
    if not np.isfinite(matrix.spread).all():
        require_finite(X, names)
        raise ValueError("Some values are too large to square. Rescale their columns.")
    if family.ceiling is not None:
        table = np.unique(np.c_[_with_ones(X, intercept).toarray(), response.offset], axis=0)
        spelled = [f"linear predictor of covariate pattern {i}" for i in range(len(table))]
        upper = family.ceiling - table[:, -1]
        rules &= ConstraintSet.between(table[:, :-1], -np.inf, upper, spelled, repr(family))

    penalised = np.arange(matrix.size) < matrix.p
    if isinstance(unpenalized, str | int) or len(unpenalized := list(unpenalized)):
        penalised[labels.select(unpenalized).matrix.indices] = False
    weights = _lasso_weights(prior, names, penalised)
    if weights is not None:
        penalised &= weights > 0
    if not penalised.any() and not isinstance(prior, Flat):
        raise ValueError("Every predictor is unpenalised: use prior=priors.flat().")

    length = response.mass.sum() ** 0.5 if standardize == "norm" else 1.0
    problem = Problem(
        names=names,
        matrix=matrix,
        response=response,
        family=family,
        prior=prior,
        rules=rules,
        point=require_point(rules),
        penalised=penalised,
        weights=weights,
        differences=_differences(prior, labels, penalised),
        unit_length=length if standardize else None,
        centred=centred,
        sigma=None if sigma is None else number("sigma", sigma, 0),
        new_data=new_data,
        response_name=str(data.y.name),
        rows=rows,
        given_rows=len(data.kept),
        index=data.index,
    )
    if weights is not None and problem.all_rules is not rules:
        require_point(problem.all_rules)
    return problem
