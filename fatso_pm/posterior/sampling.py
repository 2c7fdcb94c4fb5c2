"""Sample a regression's posterior, through the compiled density or through PyMC."""

import warnings
from typing import Any

import xarray as xr

from fatso_pm.errors import ConvergenceWarning
from fatso_pm.posterior.cases import why_not_compiled
from fatso_pm.posterior.compiled import sample_compiled
from fatso_pm.posterior.diagnostics import diagnose, finished_draws
from fatso_pm.posterior.log_prior import log_prior
from fatso_pm.posterior.options import read_options
from fatso_pm.posterior.plan import Posterior
from fatso_pm.results import predictive


def _describe(posterior: Posterior, idata: xr.DataTree, obstacle: str | None) -> None:
    """Record the family, the prior, the density that was sampled, and any working scales."""
    problem, hyper, attrs = posterior.problem, posterior.hyper, idata["posterior"].attrs
    attrs["family"], attrs["prior"] = repr(problem.family), repr(problem.prior)
    if problem.prior.learned:
        attrs["prior"] += " with a hyperprior on its strength"
    attrs["density"] = "compiled" if obstacle is None else "pymc"
    if obstacle is not None:
        attrs["not_compiled_because"] = obstacle
    if not problem.family.has_sigma:
        attrs["working_scale"] = hyper.mean_working_scale
    if hyper.working_scales is not None:
        stored = idata["constant_data"].to_dataset() if "constant_data" in idata else xr.Dataset()
        scales = xr.DataArray(hyper.working_scales, {"obs": problem.row_numbers})
        idata["constant_data"] = stored.assign(working_scale=scales)


def sample(
    posterior: Posterior,
    log_likelihood: bool | None = None,
    compute_convergence_checks: bool = True,
    **options: Any,
) -> xr.DataTree:
    """Return draws, given the arguments of `Regression.sample`."""
    problem, options = posterior.problem, read_options(posterior, options)
    if (asked := options.get("idata_kwargs", {}).pop("log_likelihood", None)) is not None:
        log_likelihood = bool(asked)
    if options.get("idata_kwargs") == {}:
        del options["idata_kwargs"]
    if log_likelihood and "var_names" in options:
        needed = {*posterior.free_variables, *posterior.derived_variables}
        needed -= {"strength", "coefficients"}
        options["var_names"] = sorted(needed.union(options["var_names"]))

    obstacle = why_not_compiled(posterior, options)
    if obstacle is None:
        idata = sample_compiled(posterior, **options)
    else:
        from fatso_pm.posterior.with_pymc import sample_with_pymc  # PyMC is slow to import

        idata = sample_with_pymc(posterior, options)
    idata = finished_draws(idata, options["chains"], options["draws"])
    _describe(posterior, idata, obstacle)

    if log_likelihood is None:
        sizes = idata["posterior"].sizes
        entries = sizes["chain"] * sizes["draw"] * len(problem.response.y)
        log_likelihood = entries <= predictive.MAX_LOG_LIKELIHOOD and "var_names" not in options
    if log_likelihood:
        scales = posterior.hyper.working_scales
        idata["log_likelihood"] = predictive.log_likelihood(problem, idata, scales)
        if "var_names" not in options:
            idata["log_prior"] = log_prior(posterior, idata)
    if compute_convergence_checks and (found := diagnose(idata)):
        warnings.warn(
            f"Do not trust these draws yet: {'; '.join(found)}.", ConvergenceWarning, stacklevel=3
        )
    return idata
