"""Draw until the inclusion probabilities are settled, and gather the result."""

import warnings
from typing import Any

import numpy as np
from scipy import sparse

from fatso_pm.constraints.labels import INTERCEPT
from fatso_pm.errors import ConvergenceWarning, count, number
from fatso_pm.posterior.hyperpriors import Hyperpriors
from fatso_pm.posterior.selection.chains import Chains
from fatso_pm.posterior.selection.setup import Setup
from fatso_pm.results.selection import Selection
from fatso_pm.results.settling import Draws, unsettled
from fatso_pm.samplers.zeros.sweep import SCALARS
from fatso_pm.tuning.parallel import one_thread

DRAWS = 4000  # of all chains together, by default
LEAST_DRAWS = 1000  # of each chain
# A run is not doubled again past so many multiplications, a few minutes' worth, or this thinning.
MOST_WORK, MOST_THINNING = 6e11, 512
COLLAPSED_SIGMA = 1e-6  # as a share of its prior's scale


def _posterior(setup: Setup, draws: np.ndarray, thin: int) -> Draws:
    """Return the draws in the user's units, under the names that `Regression.sample` uses."""
    problem = setup.problem
    theta = draws[..., :-SCALARS].reshape(-1, len(setup.columns))
    x = (sparse.csr_array(theta) @ setup.to_x.T).toarray()
    # A coefficient that a rule fixes comes back with rounding, which must not pass for an effect.
    b = np.clip(problem.scaling.to_user(x), *problem.rules.box).reshape(*draws.shape[:2], -1) + 0.0
    sigma, scale, parameter = np.moveaxis(draws[..., -SCALARS:], -1, 0)
    scalars = {INTERCEPT: b[..., -1]} if problem.matrix.intercept else {}
    if problem.has_unknown_sigma:
        scalars["sigma"] = sigma
    if unknown := problem.family.unknown_parameter:
        scalars[unknown.name] = parameter
    if problem.prior.learned:
        scalars["strength"] = scale
    return Draws(b[..., : problem.p], {name: each.copy() for name, each in scalars.items()}, thin)


def _require_noise(setup: Setup, draws: np.ndarray) -> None:
    hyper, sigma = setup.hyper, draws[..., -SCALARS]
    if setup.problem.has_unknown_sigma and "sigma" not in hyper.parameters:
        if np.median(sigma) < COLLAPSED_SIGMA * hyper.sigma_scale:
            raise ValueError(
                "The model can fit the data exactly with rows to spare (a response that is "
                "constant or has no noise, or repeated or weighted rows with p >= n), so the "
                "posterior collapses to sigma = 0. Give `sigma`, or a prior for it that "
                "vanishes at 0."
            )


def _draw(chains: Chains, draws: int | None) -> tuple[Draws, str | None]:
    """Return the posterior and what is wrong with it. Without ``draws``, go on until nothing is."""
    setup, thin = chains.setup, 1
    size = draws or max(LEAST_DRAWS, DRAWS // len(chains.rngs))
    chains.warm_up()
    kept = chains.draw(size, thin, "Sampling")
    if not kept.shape[1]:
        raise KeyboardInterrupt
    while True:
        _require_noise(setup, kept)
        posterior = _posterior(setup, kept, thin)
        complaint = unsettled(setup.problem, posterior)
        if chains.interrupted:
            return posterior, ", and ".join(filter(None, ["Sampling was interrupted", complaint]))
        if not complaint or draws or 2 * chains.work > MOST_WORK or thin >= MOST_THINNING:
            return posterior, complaint and f"Do not trust this selection yet: {complaint}"
        # The run doubles in length, and keeps every other draw.
        more = chains.draw(size - size // 2, 2 * thin, f"Settling, {2 * thin} sweeps a draw")
        if not chains.interrupted:
            kept, thin = np.concatenate([kept[:, 1::2], more], axis=1), 2 * thin


def select(
    hyper: Hyperpriors,
    rate: float,
    draws: int | None,
    chains: int,
    random_seed: Any,
    progressbar: bool,
) -> Selection:
    """Return the result, given the arguments of `Regression.select`."""
    rate = number("rate", rate, 0, 1)
    draws = None if draws is None else count("draws", draws, 1)
    rngs = np.random.default_rng(random_seed).spawn(count("chains", chains, 1))
    with one_thread:
        setup = Setup(hyper)
        posterior, complaint = _draw(Chains(setup, rngs, progressbar), draws)
    if complaint:
        warnings.warn(f"{complaint}.", ConvergenceWarning, stacklevel=3)
    return Selection(hyper.problem, posterior, rate, setup.coordinates.kept_by)
