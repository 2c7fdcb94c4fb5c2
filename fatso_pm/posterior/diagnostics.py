"""Say when draws should not be trusted, and keep only the real draws of an interrupted run."""

import warnings

import arviz_stats
import numpy as np
import xarray as xr

from fatso_pm.errors import ConvergenceWarning

# The limits of Vehtari et al., "Rank-normalization, folding, and localization: An improved R-hat
# for assessing convergence of MCMC".
MOST_RHAT, LEAST_ESS_PER_CHAIN = 1.01, 100
MOST_AT_MAXIMUM_DEPTH = 0.05
CONSTANT = 1e-12  # draws that vary by this share of their size are fixed by the rules


def finished_draws(idata: xr.DataTree, chains: int, draws: int) -> xr.DataTree:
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
        if (share := float(stats[name].mean())) > MOST_AT_MAXIMUM_DEPTH:
            found.append(f"{share:.0%} of the draws reached the maximum tree depth")
    posterior = idata["posterior"].dataset
    chains, draws = posterior.sizes["chain"], posterior.sizes["draw"]
    columns = [variable.to_numpy().reshape(chains, draws, -1) for variable in posterior.values()]
    values = np.concatenate(columns, axis=-1)
    if not np.isfinite(values).all():
        return [*found, "some draws are not finite"]
    if draws < LEAST_ESS_PER_CHAIN:
        return [*found, f"{draws} draws are too few to check convergence"]
    values = values[..., np.ptp(values, axis=(0, 1)) > CONSTANT * np.abs(values).max((0, 1))]
    if not values.size:
        return found
    axes = {"chain_axis": 0, "draw_axis": 1}
    if chains > 1 and not (rhat := arviz_stats.rhat(values, **axes).max()) <= MOST_RHAT:
        found.append(f"R-hat is up to {rhat:.3f}, above {MOST_RHAT}: draw more")
    if not (ess := arviz_stats.ess(values, **axes).min()) >= LEAST_ESS_PER_CHAIN * chains:
        found.append(
            f"the smallest effective sample size is {ess:.0f}, below "
            f"{LEAST_ESS_PER_CHAIN * chains} ({LEAST_ESS_PER_CHAIN} a chain): draw more"
        )
    return found
