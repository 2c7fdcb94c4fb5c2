"""One NUTS run, with what bridge sampling needs: the free coordinates, and their density."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm

from fatso_pm.posterior import compiled
from fatso_pm.posterior.cases import why_not_compiled
from fatso_pm.posterior.evidence.bridge import Estimate, log_integral
from fatso_pm.posterior.model import build_model
from fatso_pm.posterior.options import read_options
from fatso_pm.posterior.plan import Posterior
from fatso_pm.results.naming import coefficient_draws
from fatso_pm.samplers import nutpie_private
from fatso_pm.samplers.density import log_density, parts_of
from fatso_pm.samplers.records import pack

CHAINS = 4
# Each chain's draws, and fewer where many coefficients, or the values in a likelihood that does not
# reduce to a few rows, make them dear.
DRAWS, FEWER_DRAWS = 5000, 1500
MANY_COEFFICIENTS, MANY_VALUES = 200, 10**5
SEEDS = 2**32
PRIOR_TARGET_ACCEPT = 0.85  # without data there is none of the funnels that call for more
# A run in which more than this share of transitions diverge is made again, with smaller steps.
MOST_DIVERGENT, CAREFUL_TARGET_ACCEPT = 0.01, 0.98


def is_compiled(posterior: Posterior) -> bool:
    """Say whether the compiled density serves."""
    return why_not_compiled(posterior, {"nuts": {}}) is None


def _is_prior(posterior: Posterior) -> bool:
    return posterior.problem.n < 1


def _draws(posterior: Posterior) -> int:
    problem = posterior.problem
    values = 0 if problem.family.has_sigma else len(problem.response.y) * problem.size
    return FEWER_DRAWS if problem.size > MANY_COEFFICIENTS or values > MANY_VALUES else DRAWS


class Run:
    """Draws from a posterior, through PyMC or the compiled density.

    The two leave out different constants, so only integrals of one kind can be compared.

    Attributes
    ----------
    coefficients, free
        The draws in the user's units and in the sampler's, with the axes (chain, draw, entry).
    divergent
        The share of transitions that diverged.
    """

    def __init__(self, posterior: Posterior, by_pymc: bool, rng: np.random.Generator) -> None:
        self.posterior = posterior
        self.rng = rng
        usual = read_options(posterior, {})["nuts"]["target_accept"]
        target_accept = PRIOR_TARGET_ACCEPT if _is_prior(posterior) else usual
        sample = self._sample_with_pymc if by_pymc else self._sample_compiled
        for target in (target_accept, CAREFUL_TARGET_ACCEPT):
            idata = sample(_draws(posterior), target, int(rng.integers(SEEDS)))
            if self.free.shape[:2] != (CHAINS, _draws(posterior)) or np.isnan(self.free).any():
                raise KeyboardInterrupt  # which nutpie swallowed, to return what it had
            self.divergent = float(idata["sample_stats"]["diverging"].mean())
            if self.divergent <= MOST_DIVERGENT:
                break

    def _sample_compiled(self, draws: int, target_accept: float, seed: int) -> Any:
        posterior = self.posterior
        density = compiled.describe(posterior, target_accept)
        size = posterior.approximation.chart.dimension + len(compiled.free_coordinates(posterior))
        idata, draw = nutpie_private.sample(
            density,
            size,
            draws=draws,
            chains=CHAINS,
            seed=seed,
            target_accept=target_accept,
            store_unconstrained=True,
        )
        self.free = idata["sample_stats"]["unconstrained_draw"].to_numpy()
        self.coefficients = compiled.all_coefficients(posterior, draw)

        def make_density() -> Callable:
            packed, gradient = pack(density), np.empty(size)
            constant = compiled.constant_log_jacobian(posterior, density)
            parts = parts_of(density)
            return lambda theta: (
                log_density(packed.record[0], theta, gradient, *parts)[0] + constant
            )

        self._make_density = make_density
        return idata

    def _sample_with_pymc(self, draws: int, target_accept: float, seed: int) -> Any:
        model = build_model(self.posterior)
        idata = pm.sample(
            draws,
            chains=CHAINS,
            model=model,
            random_seed=seed,
            target_accept=target_accept,
            nuts_sampler="nutpie",
            idata_kwargs={"include_transformed": True},
            quiet=True,
            compute_convergence_checks=False,
        )
        group = idata["unconstrained_posterior"]
        values = {free.name: group[free.name].to_numpy() for free in model.value_vars}
        self.free = np.concatenate([np.atleast_3d(value) for value in values.values()], axis=-1)
        if not np.isnan(self.free).any():
            self.coefficients = coefficient_draws(self.posterior.problem, idata)

        def make_density() -> Callable:
            point = {name: value[0, 0] for name, value in values.items()}
            (logp,), joined = pm.pytensorf.join_nonshared_inputs(
                point, [model.logp()], model.value_vars
            )
            return pm.compile([joined], logp)

        self._make_density = make_density
        return idata

    @cached_property
    def integral(self) -> Estimate:
        """That of the likelihood times the prior, over the set."""
        return log_integral(self._make_density(), self.free, self.rng)
