"""Names and layouts that models and results share."""

import re
from typing import Any

import numpy as np
import xarray as xr

from fatso_pm.constraints.labels import INTERCEPT
from fatso_pm.problem import Problem

_TAKEN = {"beta", "sigma", "strength", "coefficients", "X", INTERCEPT}
_TAKEN |= {"predictor", "coefficient", "obs", "chain", "draw", "mean", "working_scale"}


def observed_name(problem: Problem) -> str:
    """Return the response's name, changed only as far as PyMC and netCDF require."""
    name = re.sub(r"[/:]", "_", problem.response_name)
    parameter = problem.family.parameter
    taken = _TAKEN | {parameter.name} if parameter else _TAKEN
    return f"{name}_observed" if name in taken or name.endswith("__") else name


def coefficient_draws(problem: Problem, idata: Any) -> np.ndarray:
    """Return the draws with the axes (chain, draw, coefficient), the intercept last."""
    posterior = idata["posterior"] if "posterior" in getattr(idata, "children", ()) else None
    if posterior is None:
        raise ValueError("idata must be a posterior of this regression, as sample() returns it.")
    # Draws that pm.sample made from build_model() do not name their family.
    if (family := posterior.attrs.get("family")) not in (None, repr(problem.family)):
        raise ValueError(f"idata is of the family {family}; this regression has {problem.family}.")
    for name in ["beta", INTERCEPT] if problem.matrix.intercept else ["beta"]:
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


def parameter_draws(problem: Problem, idata: Any) -> Any:
    """Return sigma or the family's own parameter: draws with an axis for the rows, or a value."""
    name, value = "sigma", problem.sigma
    if parameter := problem.family.parameter:
        name, value = parameter.name, parameter.value
    if not (problem.has_unknown_sigma or problem.family.unknown_parameter):
        return value
    if name not in idata["posterior"]:
        raise ValueError(f"idata has no {name!r}, which var_names may have left out.")
    return idata["posterior"][name].to_numpy()[..., None]


def observed_data(problem: Problem) -> xr.Dataset:
    """Return ArviZ's group of that name."""
    values = problem.family.observed(problem.response).copy()
    return xr.Dataset({observed_name(problem): ("obs", values)}, {"obs": problem.row_numbers})
