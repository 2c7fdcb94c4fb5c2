"""Names and layouts that models and results share."""

import re
import zlib
from typing import Any

import numpy as np
import xarray as xr

from fatso_pm.constraints.labels import INTERCEPT
from fatso_pm.errors import listing
from fatso_pm.problem import Problem

LINEAR_PREDICTOR, OFFSET, TRIALS = "linear_predictor", "obs_offset", "obs_trials"
# The draws of a user's own model are known by data of this name, which have one of two values.
OWN_LIKELIHOOD, AS_GIVEN, WITHOUT_INTERCEPT = "own_likelihood", 1, 2
DESIGN_KEY, KEY_DECIMALS, KEYS = "design_key", 5, 2**24  # single precision holds so many keys
_TAKEN = {"beta", "sigma", "strength", "coefficients", "X", INTERCEPT}
_TAKEN |= {"predictor", "coefficient", "obs", "chain", "draw", "mean", "working_scale"}
_TAKEN |= {LINEAR_PREDICTOR, OFFSET, TRIALS, DESIGN_KEY}


def observed_name(problem: Problem) -> str:
    """Return the response's name, changed only as far as PyMC and netCDF require."""
    name = re.sub(r"[/:]", "_", problem.response_name)
    parameter = problem.family.parameter
    taken = _TAKEN | {parameter.name} if parameter else _TAKEN
    return f"{name}_observed" if name in taken or name.endswith("__") else name


def design_key(problem: Problem) -> int:
    """Return a number that tells regressions apart: by their labels, and by their columns' sds."""
    labels = "\n".join([problem.response_name, *problem.names]).encode(errors="backslashreplace")
    sds = np.log(problem.scaling.per_sd(np.ones(problem.p))).round(KEY_DECIMALS) + 0.0
    return zlib.crc32(labels + sds.astype("<f8").tobytes()) % KEYS


def _own_prefix(problem: Problem, idata: Any) -> str | None:
    """Return what starts the regression's names in a model of the user's, or None in any other."""
    data = idata["constant_data"].data_vars if "constant_data" in idata.children else {}
    marked = [name.removesuffix(OWN_LIKELIHOOD) for name in data if name.endswith(OWN_LIKELIHOOD)]
    matching = [prefix for prefix in marked if data[prefix + DESIGN_KEY] == design_key(problem)]
    if marked and not matching:
        raise ValueError("idata is the posterior of other data or columns than this regression's.")
    if len(matching) > 1:
        raise ValueError(
            f"Cannot tell which of {listing(f'{prefix}beta' for prefix in matching)} is this "
            "regression's: they have the same formula and data. Give each a response of its own."
        )
    return matching[0] if matching else None


def require_same_data(problem: Problem, idata: Any) -> None:
    """Refuse the posterior of other rows, whose splines and scalings can have the same labels."""
    name = observed_name(problem)
    if has_own_likelihood(problem, idata) or "observed_data" not in idata:
        return
    if name in idata["observed_data"]:
        own = problem.family.observed(problem.response)
        if not np.array_equal(idata["observed_data"][name], own):
            raise ValueError("idata is the posterior of other data than this regression's.")


def has_own_likelihood(problem: Problem, idata: Any) -> bool:
    """Say whether the draws come from a model that the user built on `linear_predictor`."""
    return _own_prefix(problem, idata) is not None


def posterior_of(problem: Problem, idata: Any) -> xr.Dataset:
    """Return the posterior, without the prefix that a named model gave this regression's part."""
    if "posterior" not in getattr(idata, "children", ()):
        raise ValueError(
            "idata must be a posterior of this regression, as sample() returns it; got a "
            f"{type(idata).__name__} without one."
        )
    posterior = idata["posterior"].to_dataset()
    if not (prefix := _own_prefix(problem, idata)):
        return posterior
    own = {n: n.removeprefix(prefix) for n in posterior.variables if n.startswith(prefix)}
    return posterior.drop_vars(own.values(), errors="ignore").rename(own)


def coefficient_draws(problem: Problem, idata: Any) -> np.ndarray:
    """Return the draws with the axes (chain, draw, coefficient), the intercept last."""
    posterior = posterior_of(problem, idata)
    # Draws that pm.sample made from build_model() do not name their family.
    if (family := posterior.attrs.get("family")) not in (None, repr(problem.family)):
        raise ValueError(f"idata is of the family {family}; this regression has {problem.family}.")
    is_centred = is_without_intercept(problem, idata)
    for name in ["beta", INTERCEPT] if problem.matrix.intercept and not is_centred else ["beta"]:
        if name not in posterior:
            raise ValueError(f"idata has no {name!r}, which var_names may have left out.")
    if sorted(map(str, posterior["predictor"].values)) != sorted(problem.names):
        raise ValueError("idata has other predictors than this regression.")
    beta = posterior["beta"].sel(predictor=problem.names).transpose("chain", "draw", ...).to_numpy()
    if not np.isfinite(beta).all():
        raise ValueError("idata has draws that are not finite, as an interrupted run leaves them.")
    if not problem.matrix.intercept:
        return beta
    # A model that was built without the intercept has the one that centres the columns.
    intercept = -beta @ problem.scaling.means if is_centred else posterior[INTERCEPT].to_numpy()
    return np.concatenate([beta, intercept[..., None]], axis=-1)


def is_without_intercept(problem: Problem, idata: Any) -> bool:
    """Say whether the draws come from ``linear_predictor(intercept=False)``, which dropped one."""
    if (prefix := _own_prefix(problem, idata)) is None:
        return False
    return bool(idata["constant_data"][prefix + OWN_LIKELIHOOD].item() == WITHOUT_INTERCEPT)


def by_draw(idata: Any, values: np.ndarray, **coords: Any) -> xr.DataArray:
    """Label values by the chains and the draws of a posterior, and then by these coords."""
    posterior = idata["posterior"].to_dataset()
    coords = {name: posterior[name].values for name in ("chain", "draw")} | coords
    return xr.DataArray(values, coords, tuple(coords))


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
