"""Names and layouts that models and results share."""

import re
from typing import Any

import numpy as np
import xarray as xr

from fatso_pm.constraints.labels import INTERCEPT
from fatso_pm.families.base import Family, Response
from fatso_pm.families.glm import Binomial, Poisson
from fatso_pm.families.survival import Cox
from fatso_pm.problem import Problem

_TAKEN = {"beta", "sigma", "strength", "coefficients", "X", INTERCEPT}
_TAKEN |= {"predictor", "coefficient", "obs", "chain", "draw", "mean", "working_scale"}


def observed_name(problem: Problem) -> str:
    """Return the response's name, changed only as far as PyMC and netCDF require."""
    name = re.sub(r"[/:]", "_", problem.response_name)
    return f"{name}_observed" if name in _TAKEN or name.endswith("__") else name


def coefficient_draws(problem: Problem, idata: Any) -> np.ndarray:
    """Return the draws with the axes (chain, draw, coefficient), the intercept last."""
    posterior = idata["posterior"] if "posterior" in getattr(idata, "children", ()) else None
    if posterior is None:
        raise ValueError("idata must be a posterior of this regression, as sample() returns it.")
    for name in ["beta", INTERCEPT][: 1 + problem.matrix.intercept]:
        if name not in posterior:
            raise ValueError(f"idata has no {name!r}, which var_names may have left out.")
    if sorted(map(str, posterior["predictor"].values)) != sorted(problem.names):
        raise ValueError("idata has other predictors than this regression.")
    beta = posterior["beta"].sel(predictor=problem.names).transpose("chain", "draw", ...).to_numpy()
    if not np.isfinite(beta).all():
        raise ValueError("idata has draws that are not finite, as an interrupted run leaves them.")
    if not problem.matrix.intercept:
        return beta
    return np.concatenate([beta, posterior[INTERCEPT].to_numpy()[..., None]], axis=-1)


def observed_values(family: Family, response: Response) -> np.ndarray:
    """Return what the likelihood observes."""
    if isinstance(family, Cox):
        return response.status
    counted = isinstance(family, Binomial | Poisson) and not response.rates
    return response.y.astype(int) if counted else response.y


def observed_data(problem: Problem) -> xr.Dataset:
    """Return ArviZ's group of that name."""
    values = observed_values(problem.family, problem.response).copy()
    return xr.Dataset({observed_name(problem): ("obs", values)}, {"obs": problem.row_numbers})
