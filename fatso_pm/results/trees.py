"""The draws of a selection as ArviZ reads them."""

import numpy as np
import xarray as xr

from fatso_pm.problem import Problem
from fatso_pm.results.naming import observed_data
from fatso_pm.results.predictive import MAX_LOG_LIKELIHOOD, log_likelihood
from fatso_pm.results.settling import Draws


def selection_tree(problem: Problem, draws: Draws) -> xr.DataTree:
    """Return a copy of the draws with the data, and the log-likelihood unless that is too large."""
    chains, size, _ = draws.beta.shape
    variables = {"beta": (["chain", "draw", "predictor"], draws.beta.copy())}
    variables |= {name: (["chain", "draw"], each.copy()) for name, each in draws.scalars.items()}
    coords = {"chain": np.arange(chains), "draw": np.arange(size), "predictor": problem.names}
    attrs = {
        "family": repr(problem.family),
        "prior": f"{problem.prior} with a point mass at zero",
        "sweeps_per_draw": draws.sweeps_per_draw,
    }
    posterior = xr.Dataset(variables, coords, attrs)
    idata = xr.DataTree.from_dict({"posterior": posterior, "observed_data": observed_data(problem)})
    if chains * size * len(problem.response.y) <= MAX_LOG_LIKELIHOOD:
        idata["log_likelihood"] = log_likelihood(problem, idata, None)
    return idata
