"""Sample a regression's posterior through its PyMC model."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from fatso_pm.distributions.graph import INTERPRETED
from fatso_pm.posterior.model import build_model
from fatso_pm.posterior.plan import Posterior

# In the transform's units: the sds of the proposals for starting points, and a slice's bracket,
# which is wide enough to cross the gaps of a set that is not convex.
START_SPREADS, BRACKET = np.geomspace(1, 30, 500), 50.0


def _slice_options(posterior: Posterior, model: pm.Model, chains: int) -> dict[str, Any]:
    """Return the steps and the scattered starts of slice sampling."""
    rv = model[posterior.variable_name]
    transform, free = rv.owner.op.law.transform, pt.vector()
    backward = pm.compile([free], transform.backward(free, *pt.ones(2)), mode=INTERPRETED)
    rng, starts = np.random.default_rng(0), []
    for spread in START_SPREADS:
        point = backward(spread * rng.normal(size=transform.dimension))
        if posterior.rules.contains(point):
            starts.append({rv.name: point})
        if len(starts) == chains:
            break
    steps = [pm.Slice([model.rvs_to_values[rv]], w=BRACKET, tune=False, model=model)]
    if others := [model.rvs_to_values[other] for other in model.free_RVs if other is not rv]:
        steps.append(pm.Slice(others, model=model))
    return {"step": steps, "initvals": starts if len(starts) == chains else None}


def sample_with_pymc(posterior: Posterior, options: dict[str, Any]) -> xr.DataTree:
    """Run `pymc.sample` with these options."""
    model = build_model(posterior)
    if not posterior.rules.convex:
        options = _slice_options(posterior, model, options["chains"]) | options
    return pm.sample(model=model, compute_convergence_checks=False, **options)
