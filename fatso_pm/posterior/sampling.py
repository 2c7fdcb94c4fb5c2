"""Sample a regression's posterior, and say when the draws should not be trusted."""

import warnings
from typing import Any

import arviz_stats
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from fatso_pm.distributions.graph import INTERPRETED
from fatso_pm.errors import ConvergenceWarning
from fatso_pm.families.quantiles import Quantile
from fatso_pm.posterior import direct
from fatso_pm.posterior.model import Posterior
from fatso_pm.posterior.naming import coefficient_draws, observed_data, observed_name
from fatso_pm.posterior.options import read_options
from fatso_pm.posterior.predictive import pointwise_log_likelihood

MAX_LOG_LIKELIHOOD = 2 * 10**7
_DIRECT_OPTIONS = {
    "draws",
    "tune",
    "chains",
    "cores",
    "random_seed",
    "nuts",
    "progressbar",
    "quiet",
}


def _slice_options(posterior: Posterior, model: pm.Model, chains: int) -> dict[str, Any]:
    """Use slice sampling, with brackets wide enough to cross gaps, from scattered starts."""
    rv = model[posterior.variable_name]
    transform, free = rv.owner.op.law.transform, pt.vector()
    backward = pm.compile([free], transform.backward(free, *pt.ones(2)), mode=INTERPRETED)
    rng, starts = np.random.default_rng(0), []
    for spread in np.geomspace(1, 30, 500):
        if posterior.rules.contains(
            point := backward(spread * rng.normal(size=transform.dimension))
        ):
            starts.append({rv.name: point})
        if len(starts) == chains:
            break
    step = pm.Slice([model.rvs_to_values[rv]], w=50.0, tune=False, model=model)
    others = [
        value
        for free_rv, value in model.rvs_to_values.items()
        if free_rv in model.free_RVs and free_rv is not rv
    ]
    steps = [step, pm.Slice(others, model=model)] if others else [step]
    return {"step": steps, "initvals": starts if len(starts) == chains else None}


def _complete_part(idata: xr.DataTree, chains: int, draws: int) -> xr.DataTree:
    """After an interrupt, which nutpie pads with NaN, keep the largest block of real draws."""
    lengths = np.zeros(0, int)
    if "posterior" in idata.children and len(idata["posterior"].data_vars):
        first = next(iter(idata["posterior"].data_vars.values())).to_numpy()
        real = np.isfinite(first).all(axis=tuple(range(2, first.ndim)))
        lengths = np.minimum.accumulate(real, axis=1).sum(1)
    if len(lengths) == chains and lengths.min() >= draws:
        return idata
    if not lengths.any():
        raise KeyboardInterrupt
    length = max(lengths, key=lambda length: length * (lengths >= length).sum())
    kept = np.flatnonzero(lengths >= length)
    groups = {"/": idata.to_dataset()}
    for name, group in idata.children.items():
        part = {"chain": kept} | ({} if name.startswith("warmup") else {"draw": slice(length)})
        groups[name] = group.to_dataset().isel(part, missing_dims="ignore")
    warnings.warn(
        f"Sampling was interrupted. The result has {len(kept)} chains of {length} draws.",
        ConvergenceWarning,
        stacklevel=4,
    )
    return xr.DataTree.from_dict(groups)


def diagnose(idata: xr.DataTree) -> list[str]:
    """List what is wrong with the draws."""
    stats, found = idata["sample_stats"], []
    if "diverging" in stats and (divergences := int(stats["diverging"].sum())):
        found.append(f"{divergences} transitions diverged: raise target_accept")
    for name in {"maxdepth_reached", "reached_max_treedepth"} & set(stats):
        if (share := float(stats[name].mean())) > 0.05:
            found.append(f"{share:.0%} of the draws reached the maximum tree depth")
    posterior = idata["posterior"].dataset
    shape = posterior.sizes["chain"], posterior.sizes["draw"], -1
    values = np.concatenate([v.to_numpy().reshape(shape) for v in posterior.values()], axis=-1)
    if not np.isfinite(values).all():
        return [*found, "some draws are not finite"]
    values = values[..., np.ptp(values, axis=(0, 1)) > 1e-12 * np.abs(values).max((0, 1))]
    if shape[1] < 100:
        found.append(f"{shape[1]} draws are too few to check convergence")
    elif values.size:
        axes = {"chain_axis": 0, "draw_axis": 1}
        if shape[0] > 1 and not (rhat := arviz_stats.rhat(values, **axes).max()) <= 1.01:
            found.append(f"R-hat is up to {rhat:.3f}, above 1.01: draw more")
        if not (ess := arviz_stats.ess(values, **axes).min()) >= 100 * shape[0]:
            found.append(
                f"the smallest effective sample size is {ess:.0f}, below 100 a chain: draw more"
            )
    return found


def sample(
    posterior: Posterior,
    log_likelihood: bool | None = None,
    compute_convergence_checks: bool = True,
    **options: Any,
) -> xr.DataTree:
    """Take the short way through nutpie if the options allow it, and `pymc.sample` otherwise."""
    problem, options = posterior.problem, read_options(posterior, options)
    if (asked := options.get("idata_kwargs", {}).pop("log_likelihood", None)) is not None:
        log_likelihood = bool(asked)
    if options.get("idata_kwargs") == {}:
        del options["idata_kwargs"]
    if log_likelihood and "var_names" in options:
        needed = {*posterior.variables[0], *posterior.variables[1]} - {"strength", "coefficients"}
        options["var_names"] = sorted(needed.union(options["var_names"]))
    plain = options.keys() <= _DIRECT_OPTIONS and len(options.get("nuts", ())) == 1
    if plain and direct.is_supported(posterior):
        idata = direct.sample_directly(posterior, **options)
        idata["observed_data"] = observed_data(problem)
    else:
        model = posterior.build()
        if not posterior.rules.convex:
            options = _slice_options(posterior, model, options["chains"]) | options
        idata = pm.sample(model=model, compute_convergence_checks=False, **options)
    idata = _complete_part(idata, options["chains"], options["draws"])

    draws = idata["posterior"]
    draws.attrs["prior"] = (
        repr(problem.prior) + " with a hyperprior on its strength" * problem.prior.learned
    )
    if log_likelihood is None:
        entries = draws.sizes["chain"] * draws.sizes["draw"] * len(problem.response.y)
        log_likelihood = entries <= MAX_LOG_LIKELIHOOD and "var_names" not in options
    if log_likelihood:
        sigma = draws["sigma"].to_numpy()[..., None] if "sigma" in draws else problem.sigma
        scale = sigma if problem.family.has_sigma else posterior.scales
        values = pointwise_log_likelihood(problem, coefficient_draws(problem, idata), scale)
        coords = {
            "chain": draws["chain"].values,
            "draw": draws["draw"].values,
            "obs": problem.row_numbers,
        }
        idata["log_likelihood"] = xr.Dataset(
            {observed_name(problem): (tuple(coords), values)}, coords
        )
    if not problem.family.has_sigma:
        draws.attrs["working_scale"] = posterior.shrinkage.temperature
    if isinstance(problem.family, Quantile):
        stored = idata["constant_data"].to_dataset() if "constant_data" in idata else xr.Dataset()
        scales = xr.DataArray(posterior.scales, {"obs": problem.row_numbers})
        idata["constant_data"] = stored.assign(working_scale=scales)
    if compute_convergence_checks and (found := diagnose(idata)):
        warnings.warn(
            f"Do not trust these draws yet: {'; '.join(found)}.", ConvergenceWarning, stacklevel=3
        )
    return idata
