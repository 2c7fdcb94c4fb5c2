"""Posterior predictive draws and pointwise log-likelihoods, computed from the draws in NumPy."""

from typing import Any

import numpy as np
import xarray as xr
from scipy import special

from fatso_pm.families.base import is_whole
from fatso_pm.families.glm import Binomial, Gaussian, Poisson
from fatso_pm.families.quantiles import Quantile
from fatso_pm.families.survival import Cox
from fatso_pm.posterior.naming import coefficient_draws, observed_data, observed_name
from fatso_pm.problem import Problem


def pointwise_log_likelihood(problem: Problem, draws: np.ndarray, scale: Any) -> np.ndarray:
    """Return each row's weighted log-likelihood; ``scale`` is sigma or a quantile's scale."""
    family, response = problem.family, problem.response
    eta = problem.linear_predictor(draws, problem.matrix.raw(), response.offset)
    if response.rates:
        events, mean = response.weights * response.y, response.weights * np.exp(eta)
        return special.xlogy(events, mean) - mean - special.gammaln(events + 1)
    if isinstance(family, Cox):
        losses = np.apply_along_axis(family.losses, -1, eta, response)
    else:
        losses = family.losses(eta, response)
    if isinstance(family, Gaussian):
        losses = losses / scale**2 + np.log(np.sqrt(2 * np.pi) * scale)
    elif isinstance(family, Quantile):
        losses = losses / scale - np.log(family.q * (1 - family.q) / scale)
    return -response.weights * losses


def _trials(problem: Problem, data: Any, trials: Any, rows: int) -> np.ndarray:
    if data is None and trials is None:
        return problem.response.trials.astype(int)
    counts = problem.new_data.column("trials", data, trials, rows, 1.0)
    if (counts < 0).any() or not is_whole(counts).all():
        raise ValueError("trials must hold whole numbers of at least 0.")
    return np.round(counts).astype(int)


def predict(
    problem: Problem, idata: Any, data: Any, offset: Any, trials: Any, random_seed: Any
) -> xr.DataTree:
    """Return the response's draws in ``posterior_predictive``, and its mean's in ``posterior``.

    That group keeps the draws that it came from, so that merging it into ``idata`` loses none.
    """
    family, rng = problem.family, np.random.default_rng(random_seed)
    if trials is not None and not isinstance(family, Binomial):
        raise ValueError(f"trials belongs to the binomial family; {family} has none.")
    draws, posterior = coefficient_draws(problem, idata), idata["posterior"].to_dataset()
    name, mean = observed_name(problem), problem.mean(draws, data, offset)
    values: Any
    if isinstance(family, Binomial):
        values = rng.binomial(_trials(problem, data, trials, mean.shape[-1]), mean)
    elif isinstance(family, Poisson) and problem.response.rates and data is None:
        values = rng.poisson(mean * problem.response.weights) / problem.response.weights
    elif isinstance(family, Poisson):
        values = rng.poisson(mean)
    elif isinstance(family, Quantile | Cox):
        # Neither has a model of the response to draw from.
        name, values = "relative_risk" if isinstance(family, Cox) else "quantile", mean
    else:
        values = rng.normal(mean, problem.sigma or posterior["sigma"].to_numpy()[..., None])

    rows = problem.row_numbers if data is None else np.arange(mean.shape[-1])
    coords = {"chain": posterior["chain"].values, "draw": posterior["draw"].values, "obs": rows}
    earlier = posterior.drop_dims("obs", errors="ignore")
    groups = {
        "posterior_predictive": xr.Dataset({name: (tuple(coords), values)}, coords),
        "posterior": earlier.assign(mean=xr.DataArray(mean, coords, tuple(coords))),
    }
    if data is None and not isinstance(family, Cox):
        groups["observed_data"] = observed_data(problem)
    return xr.DataTree.from_dict(groups)
