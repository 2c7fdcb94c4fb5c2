"""Posterior predictive draws and pointwise log-likelihoods, computed from the draws in NumPy."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fatso_pm.families.response import counts
from fatso_pm.problem import Problem
from fatso_pm.results.naming import (
    LINEAR_PREDICTOR,
    by_draw,
    coefficient_draws,
    has_own_likelihood,
    observed_data,
    observed_name,
    parameter_draws,
    require_same_data,
)

MAX_LOG_LIKELIHOOD = 2 * 10**7  # the most numbers that a result has by default


def log_likelihood(problem: Problem, idata: Any, working_scales: np.ndarray | None) -> xr.Dataset:
    """Return ArviZ's group of that name: each row's weighted log-likelihood at each draw."""
    response = problem.response
    draws = coefficient_draws(problem, idata)
    eta = problem.linear_predictor(draws, problem.matrix.raw(), response.offset)
    parameter = parameter_draws(problem, idata) if working_scales is None else working_scales
    values = problem.family.log_likelihoods(eta, parameter, response)
    return xr.Dataset({observed_name(problem): by_draw(idata, values, obs=problem.row_numbers)})


def read_trials(problem: Problem, data: Any, trials: Any, rows: int) -> np.ndarray | None:
    """Return the trials of these rows, or None if the model has some and the rows do not."""
    if trials is not None and not problem.family.has_trials:
        raise ValueError(f"trials belongs to the binomial family; {problem.family} has none.")
    if trials is None and data is None:
        return problem.response.trials.astype(int)
    if trials is None and problem.new_data.lacks("trials", data):
        return None
    column = problem.new_data.column("trials", data, trials, rows, 1.0)
    return counts("trials", pd.Series(column)).astype(int)


def predict(
    problem: Problem, idata: Any, data: Any, offset: Any, trials: Any, kind: str, random_seed: Any
) -> xr.DataTree:
    """Return the response's draws in ``posterior_predictive``, and its mean's in ``posterior``."""
    family, response, draws = problem.family, problem.response, coefficient_draws(problem, idata)
    if kind == "mean" and has_own_likelihood(problem, idata):
        raise ValueError(
            "idata comes from a model of your own, whose likelihood and other terms the regression "
            "does not know. In that model, call reg.set_data(data) and then "
            "pm.sample_posterior_predictive. For the formula's part alone, pass kind='link'."
        )
    terms = problem.new_data.encoder.terms
    if any(predictor.expression.state for term in terms for predictor in term.predictors):
        require_same_data(problem, idata)  # since knots or means were learned from the rows
    X, offset = problem.rows_to_predict(data, offset)
    trials = read_trials(problem, data, trials, X.shape[0])
    predicted = problem.predict(draws, X, offset, kind)
    rows = problem.row_numbers if data is None else np.arange(X.shape[0])
    labelled = by_draw(idata, predicted, obs=rows)
    # The group keeps the draws that it came from, so that merging it into idata loses none.
    earlier = idata["posterior"].to_dataset().drop_dims("obs", errors="ignore")
    if kind == "link":
        return xr.DataTree.from_dict({"posterior": earlier.assign({LINEAR_PREDICTOR: labelled})})

    name, values = "probability", predicted
    if trials is not None:
        name = family.predicted_name or observed_name(problem)
        values = family.draw(
            predicted,
            parameter=parameter_draws(problem, idata),
            trials=trials,
            exposure=response.weights if response.rates and data is None else None,
            rng=np.random.default_rng(random_seed),
        )
    groups = {
        "posterior_predictive": xr.Dataset({name: by_draw(idata, values, obs=rows)}),
        "posterior": earlier.assign(mean=labelled),
    }
    if data is None and not family.compares_rows:
        groups["observed_data"] = observed_data(problem)
    return xr.DataTree.from_dict(groups)


def survival_draws(problem: Problem, idata: Any) -> np.ndarray:
    """Return the coefficients' draws, if the regression's baseline hazard belongs with them."""
    draws = coefficient_draws(problem, idata)
    require_same_data(problem, idata)
    if has_own_likelihood(problem, idata):
        raise ValueError("idata comes from a model of your own, whose hazard only you know.")
    return draws
