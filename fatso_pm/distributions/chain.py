"""Prior draws from a Markov chain, where no exact method is affordable.

See docs/mathematics.md, "Prior draws on a set".
"""

import warnings
from collections.abc import Callable
from typing import Any

import arviz_stats
import numpy as np
import pymc as pm

from fatso_pm.distributions.pymc_private import replace_rvs_by_values
from fatso_pm.errors import ConvergenceWarning

_CHAINS, _TUNE, _DRAWS = 4, 400, 500
_TARGET_ACCEPT = 0.9  # above the usual 0.8, since users cannot set it here
# A NUTS step all but forgets its start, and it stays there so rarely that two all but never do.
_STEPS_PER_DRAW = 2
# Each draw takes further steps of its own, so the pool may be rougher than a posterior.
_LEAST_ESS, _MOST_RHAT, _MOST_DIVERGENT = 100, 1.05, 0.005
# A chain starts at one of these shares of a random step from the centre. Under very heavy tails the
# whole step can end so far out that tuning never comes back.
_START_SHARES = 10.0 ** -np.arange(13)


def _complaints(pool: np.ndarray, divergences: int) -> list[str]:
    """List what is wrong with the chains, whose draws are the rows of ``pool``."""
    chains = pool.reshape(_CHAINS, _DRAWS, -1)
    axes = {"chain_axis": 0, "draw_axis": 1}
    found = []
    if divergences > _MOST_DIVERGENT * len(pool):
        found.append(f"{divergences} of {len(pool)} transitions diverged")
    if not (rhat := arviz_stats.rhat(chains, **axes).max()) <= _MOST_RHAT:
        found.append(f"R-hat is up to {rhat:.2f}")
    if not (ess := arviz_stats.ess(chains, **axes).min()) >= _LEAST_ESS:
        found.append(f"the smallest effective sample size is {ess:.0f}")
    return found


def _start(logp: Callable, name: str, centre: np.ndarray, step: np.ndarray) -> dict:
    """Return the point along a step whose distance from the centre has the most mass about it."""
    points = [{name: (centre + share * step).astype(centre.dtype)} for share in _START_SHARES]
    log_masses = [logp(point) for point in points] + centre.size * np.log(_START_SHARES)
    return points[np.nan_to_num(log_masses, nan=-np.inf).argmax()]


class ChainDraws:
    """NUTS chains on a restricted variable give a pool of starting points, and are checked.

    Each draw then takes its own steps from one of them, so it follows the seed, and none repeats.
    ``rules`` spells the set for the warning.
    """

    def __init__(self, rv: Any, rules: str) -> None:
        with pm.Model(model=None) as model:
            model.register_rv(rv, "x")
            self.step = pm.NUTS(target_accept=_TARGET_ACCEPT)
        (free,) = model.value_vars
        (x,) = replace_rvs_by_values(
            [rv], rvs_to_values=model.rvs_to_values, rvs_to_transforms=model.rvs_to_transforms
        )
        self.name = free.name
        self.into_set = pm.compile([free], x, on_unused_input="ignore")

        self.pool: list[dict] = []
        rng, centre = np.random.default_rng(0), model.initial_point()[self.name]
        logp, steps = model.compile_logp(), rng.uniform(-1, 1, (_CHAINS, *centre.shape))
        divergences = sum(self._run(_start(logp, self.name, centre, step), rng) for step in steps)
        found = _complaints(np.array([point[self.name] for point in self.pool]), divergences)
        self.warning = found and (
            f"Do not trust the prior draws under {rules}. They come from a Markov chain, in which "
            f"{'; '.join(found)}. Lighter tails in the base help, and fp.project has exact draws."
        )

    def _run(self, point: dict, rng: np.random.Generator) -> int:
        """Tune afresh, add one chain's draws to the pool, and count its divergences."""
        self.step.setup_chain(rng, tune=_TUNE, draws=_DRAWS)
        self.step.tune = True
        self.step.reset_tuning()
        for _ in range(_TUNE):
            point, _ = self.step.step(point)
        self.step.stop_tuning()
        divergences = 0
        for _ in range(_DRAWS):
            point, (stats,) = self.step.step(point)
            self.pool.append(point)
            divergences += stats["diverging"]
        return divergences

    def __call__(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return ``count`` draws, one in each row."""
        if self.warning:
            warnings.warn(self.warning, ConvergenceWarning, stacklevel=1)
        self.step.setup_chain(rng, tune=0, draws=count * _STEPS_PER_DRAW)
        draws = []
        for start in rng.choice(len(self.pool), count, replace=count > len(self.pool)):
            point = self.pool[start]
            for _ in range(_STEPS_PER_DRAW):
                point, _ = self.step.step(point)
            draws.append(self.into_set(point[self.name]).ravel())
        return np.array(draws)
