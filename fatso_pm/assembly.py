"""Check a regression's arguments against its data, and assemble the `Problem`."""

from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from scipy import sparse

from fatso_pm.constraints.curved import Ball
from fatso_pm.constraints.feasibility import require_point
from fatso_pm.constraints.labels import INTERCEPT, Labels
from fatso_pm.constraints.rules import compile_rules
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.design.dataset import Dataset, require_finite
from fatso_pm.design.grouping import Grouping, named_groups
from fatso_pm.errors import listing, number
from fatso_pm.families.base import Family
from fatso_pm.families.response import Response
from fatso_pm.priors.base import Prior
from fatso_pm.problem import NewData, Problem, standardise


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
    """Return bounds on the mean at new rows as rows on the coefficients, with their two ends."""
    X = new.predictors(data)
    offset = new.column("offset", data, offset, X.shape[0], 0.0)
    if not family.has_intercept:
        # Risks are relative to the training rows' mean, as in `Problem.linear_predictor`.
        columns, response = training
        X = X.toarray() if sparse.issparse(X) else X
        X = X - response.mass @ columns / response.mass.sum()
        offset = offset - response.mean_offset
    low, high = family.link(lower) - offset, family.link(upper) - offset
    if family.decreasing:
        low, high = high, low
    if (low == np.inf).any() or (high == -np.inf).any():
        raise ValueError(f"The mean of {family} can never meet these bounds on predictions.")
    return _with_ones(X, intercept), low, high


def _labels(data: Dataset, intercept: bool, predictions: Any) -> Labels:
    """Return the names that rules may use."""
    names = [*data.encoder.names, INTERCEPT] if intercept else data.encoder.names
    if not data.terms:
        return Labels(names, intercept, {}, predictions)
    from fatso_pm.design.curves import term_views  # formulaic is slow to import

    terms = term_views(data.terms, len(names))
    first, *others = data.terms
    alone = not others and not first.is_interaction and first.name in terms
    return Labels(names, intercept, terms, predictions, first.name if alone else None)


def _below_ceiling(family: Family, X: Any, intercept: bool, offset: np.ndarray) -> ConstraintSet:
    """Return the rules that keep the linear predictor of every training row valid."""
    assert family.ceiling is not None
    patterns = np.unique(np.c_[_with_ones(X, intercept).toarray(), offset], axis=0)
    rows, offsets = patterns[:, :-1], patterns[:, -1]
    spelled = [f"linear predictor of covariate pattern {i}" for i in range(len(patterns))]
    return ConstraintSet.between(rows, -np.inf, family.ceiling - offsets, spelled, repr(family))


def _penalised(labels: Labels, unpenalized: Any) -> np.ndarray:
    penalised = np.arange(len(labels.names)) < len(labels.names) - labels.intercept
    if isinstance(unpenalized, str | int) or len(unpenalized := list(unpenalized)):
        penalised[labels.select(unpenalized).matrix.indices] = False
    return penalised


def _terms(data: Dataset, labels: Labels, prior: Prior, standardised: bool) -> Grouping | None:
    """Return the groups that the user named, or the terms with what their interactions contain."""
    plain = data.encoder.grouping
    if isinstance(prior.grouped_by, dict):
        return named_groups(prior.grouped_by, labels, plain.is_coded)
    numbers = {term.name: i for i, term in enumerate(data.terms) if term.labels}
    contains = {
        numbers[term.name]: [numbers[name] for name in term.contains if name in numbers]
        for term in data.terms
        if term.labels and numbers.keys() & term.contains
    }
    if prior.grouped_by is None or not standardised or not contains:
        return None
    return plain._replace(contains=contains)


def _check_arguments(prior: Prior, family: Family, sigma: Any, standardize: Any) -> None:
    if not isinstance(prior, Prior):
        raise TypeError(
            f"prior must come from fatso_pm.priors, as in priors.fatso(); got {prior!r}."
        )
    if not isinstance(standardize, bool | np.bool_) and standardize != "norm":
        raise ValueError(f"standardize must be True, False or 'norm'; got {standardize!r}.")
    if sigma is not None and not family.has_sigma:
        raise ValueError(f"sigma belongs to the Gaussian family; {family} has none.")


def _constant_within_strata(problem: Problem) -> np.ndarray:
    assert problem.response.stratum is not None
    _, first, stratum = np.unique(problem.response.stratum, return_index=True, return_inverse=True)
    X = problem.matrix.raw()
    return np.asarray((X != X[first[stratum]]).sum(0) == 0)


def require_information(problem: Problem) -> None:
    """Refuse columns that the likelihood cannot see."""
    # An empty cell cannot be left out of a formula, and the prior settles it.
    checked = np.ones(problem.p, bool)
    for term in problem.new_data.encoder.terms:
        checked[term.columns] = not term.has_cells
    if names := list(compress(problem.names, checked & problem.matrix.constant)):
        raise ValueError(
            f"Constant columns carry no information: {listing(names)}. Leave them out."
        )
    if problem.response.stratum is None:
        return
    if names := list(compress(problem.names, checked & _constant_within_strata(problem))):
        raise ValueError(
            f"{listing(names)}: constant within each stratum, whose baseline hazard takes up the "
            "whole effect. Leave that out. For an effect of x that differs by the stratum s, "
            "write x + x:C(s)."
        )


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
    """Return the problem, given the arguments of `Regression`."""
    _check_arguments(prior, family, sigma, standardize)
    names = data.encoder.names
    if not names:
        raise ValueError("The model has no predictors.")
    intercept = data.intercept and family.has_intercept

    response, X, rows = family.read(data.y, data.extras), data.X, np.flatnonzero(data.kept)
    if not response.mass.all():
        present = np.flatnonzero(response.mass)
        response, X, rows = response.take(present), X[present], rows[present]
    predictions = partial(_prediction_rows, new_data, family, intercept, (X, response))
    labels = _labels(data, intercept, predictions)
    rules = compile_rules(constraints, labels)

    # Centring would turn |Intercept| into a function of every coefficient.
    in_ball = intercept and any(isinstance(r, Ball) and r.weights[-1] for r in rules.curved)
    centred = (intercept or not family.has_intercept) and not in_ball
    matrix = standardise(X, response, family, intercept, centred)
    if not matrix.is_finite:
        require_finite(X, names)
        raise ValueError("Some values are too large to square. Rescale their columns.")
    if family.ceiling is not None:
        rules &= _below_ceiling(family, X, intercept, response.offset)

    penalised = _penalised(labels, unpenalized)
    terms = _terms(data, labels, prior, bool(standardize))
    weights = prior.coefficient_weights(names, terms or data.encoder.grouping, penalised)
    penalised &= weights > 0
    if not penalised.any() and not prior.is_flat:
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
        weights=None if prior.is_adaptive else weights,
        differences=prior.differences(labels, penalised),
        unit_length=length if standardize else None,
        centred=centred,
        sigma=None if sigma is None else number("sigma", sigma, 0),
        new_data=new_data,
        response_name=str(data.y.name),
        rows=rows,
        given_rows=len(data.kept),
        index=data.index,
        terms=terms,
    ).grouped(strict=True)
    if not prior.is_adaptive and problem.all_rules is not rules:
        require_point(problem.all_rules)
    return problem
