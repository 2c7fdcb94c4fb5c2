"""Posterior predictive draws and pointwise log-likelihoods, computed from the draws in NumPy."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fatso_pm.families.response import counts
from fatso_pm.problem import Problem
from fatso_pm.results.naming import (
    coefficient_draws,
    observed_data,
    observed_name,
    parameter_draws,
)

MAX_LOG_LIKELIHOOD = 2 * 10**7  # the most numbers that a result has by default


def _by_row(idata: Any, values: np.ndarray, rows: np.ndarray) -> xr.DataArray:
    draws = idata["posterior"]
    coords = {"chain": draws["chain"].values, "draw": draws["draw"].values, "obs": rows}
    return xr.DataArray(values, coords, tuple(coords))


def log_likelihood(problem: Problem, idata: Any, working_scales: np.ndarray | None) -> xr.Dataset:
    """Return ArviZ's group of that name: each row's weighted log-likelihood at each draw."""
    response = problem.response
    draws = coefficient_draws(problem, idata)
    eta = problem.linear_predictor(draws, problem.matrix.raw(), response.offset)
    parameter = parameter_draws(problem, idata) if working_scales is None else working_scales
    values = problem.family.log_likelihoods(eta, parameter, response)
    return xr.Dataset({observed_name(problem): _by_row(idata, values, problem.row_numbers)})


def _trials(problem: Problem, data: Any, trials: Any, rows: int) -> np.ndarray:
    if data is None and trials is None:
        return problem.response.trials.astype(int)
    column = problem.new_data.column("trials", data, trials, rows, 1.0)
    return counts("trials", pd.Series(column)).astype(int)


def predict(
    problem: Problem, idata: Any, data: Any, offset: Any, trials: Any, random_seed: Any
) -> xr.DataTree:
    """Return the response's draws in ``posterior_predictive``, and its mean's in ``posterior``."""
    family, response = problem.family, problem.response
    if trials is not None and not family.has_trials:
        raise ValueError(f"trials belongs to the binomial family; {family} has none.")
    mean = problem.mean(coefficient_draws(problem, idata), data, offset)
    rows = problem.row_numbers if data is None else np.arange(mean.shape[-1])
    values = family.draw(
        mean,
        parameter=parameter_draws(problem, idata),
        trials=_trials(problem, data, trials, len(rows)),
        exposure=response.weights if response.rates and data is None else None,
        rng=np.random.default_rng(random_seed),
    )
    name = family.predicted_name or observed_name(problem)
    # The group keeps the draws that it came from, so that merging it into idata loses none.
    earlier = idata["posterior"].to_dataset().drop_dims("obs", errors="ignore")
    groups = {
        "posterior_predictive": xr.Dataset({name: _by_row(idata, values, rows)}),
        "posterior": earlier.assign(mean=_by_row(idata, mean, rows)),
    }
    if data is None and not family.compares_rows:
        groups["observed_data"] = observed_data(problem)
    return xr.DataTree.from_dict(groups)
