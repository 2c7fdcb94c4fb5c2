"""The log prior of each draw, which ArviZ's power-scaling reads.

It is that of `build_model`'s variables, up to constants, and needs no model to be compiled.
"""

from typing import Any

import numpy as np
import xarray as xr

from fatso_pm.constraints.labels import INTERCEPT
from fatso_pm.posterior.hyperpriors import unknown_parameters
from fatso_pm.posterior.plan import Posterior
from fatso_pm.results.naming import by_draw, coefficient_draws


def _given(dist: Any, values: np.ndarray) -> np.ndarray:
    """Return the log density of a scalar PyMC distribution."""
    import pymc as pm  # it is slow to import, and the default priors do without

    from fatso_pm.distributions.graph import evaluate

    return evaluate([pm.logp(dist, values, warn_rvs=False)])[0]


def _of_parameter(posterior: Posterior, name: str, values: np.ndarray) -> np.ndarray:
    hyper = posterior.hyper
    if name in hyper.parameters:
        return _given(hyper.parameters[name], values)
    if name == "sigma":
        return -((values / hyper.sigma_scale) ** 2) / 2
    if name == "strength":
        return -(((values - hyper.strength_floor) / hyper.strength_scale) ** 2) / 2
    return _given(posterior.problem.family.parameter_prior(), values)


def _of_unpenalised(posterior: Posterior, j: int, b: np.ndarray) -> np.ndarray:
    problem, hyper, values = posterior.problem, posterior.hyper, b[..., j]
    if j in hyper.coefficients:
        return _given(hyper.coefficients[j], values)
    if j == problem.p:  # the intercept's default prior is on the fit at the columns' means
        values = values + b[..., :j] @ problem.scaling.means
    return -(((values - hyper.coefficient_locations[j]) / hyper.coefficient_scales[j]) ** 2) / 2


def _of_penalised(posterior: Posterior, b: np.ndarray, draws: Any) -> np.ndarray:
    """Return ``-lam * penalty``, less the log normaliser if the scale is random."""
    problem, shrinkage, prior = posterior.problem, posterior.shrinkage, posterior.shrinkage.prior
    if prior.is_flat:
        return np.zeros(b.shape[:-1])
    penalty = np.apply_along_axis(
        lambda one: problem.penalty.value(problem.scaling.from_user(one)), -1, b
    )
    if not posterior.random_scale:
        return -prior.lam_at(posterior.approximation.scale, shrinkage.p) * penalty
    if problem.prior.learned:
        scale = draws["strength"].to_numpy()
    else:
        scale = shrinkage.given_scale(draws["sigma"].to_numpy())
    log_normaliser = np.log(scale)
    if not prior.is_homogeneous:
        from fatso_pm.distributions.graph import constant, evaluate

        (log_normaliser,) = evaluate([prior.log_normaliser(constant(scale), shrinkage.p)])
    return -prior.lam_at(scale, shrinkage.p) * penalty - posterior.dimensions * log_normaliser


def log_prior(posterior: Posterior, idata: Any) -> xr.Dataset:
    """Return ArviZ's group of that name."""
    problem, draws = posterior.problem, idata["posterior"]
    b = coefficient_draws(problem, idata)
    values = {posterior.variable_name: _of_penalised(posterior, b, draws)}
    for j in np.flatnonzero(~problem.penalised).tolist():
        name = posterior.variable_name if j < posterior.size else INTERCEPT
        values[name] = values.get(name, 0.0) + _of_unpenalised(posterior, j, b)
    for name in unknown_parameters(problem):
        values[name] = _of_parameter(posterior, name, draws[name].to_numpy())
    return xr.Dataset({name: by_draw(idata, each) for name, each in values.items()})
