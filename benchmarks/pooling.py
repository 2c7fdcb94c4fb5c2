"""Calibration of priors that `fp.project` maps into rules. See `benchmarks.calibration`.

The truths are mapped here by a general equation solver, which shares no code with the package.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt
from scipy import optimize, special

import fatso_pm as fp
from benchmarks.calibration import KEPT, THIN, Experiment, smallest_p_value
from fatso_pm import constraints as c

REGIONS, CHANNELS, STEPS, SOFTNESS = 4, 3, 6, 0.1
TARGET_ACCEPT = 0.95


def soft_projection(free: np.ndarray, G: np.ndarray, h: np.ndarray) -> np.ndarray:
    """Solve ``softplus(t) = (h - G x) / softness`` with ``x = free - softness G' softplus(-t)``."""
    lengths = np.linalg.norm(G, axis=1)
    G, slack = G / lengths[:, None], (h - G @ free) / lengths / SOFTNESS
    Q = G @ G.T
    found = optimize.least_squares(
        lambda t: np.logaddexp(0, t) - Q @ np.logaddexp(0, -t) - slack,
        slack,
        lambda t: np.diag(special.expit(t)) + Q * special.expit(-t),
        method="lm",
    )
    return free - SOFTNESS * np.logaddexp(0, -found.x) @ G


def _refitter(model: pm.Model, divergences: list[int]) -> Callable:
    compiled = nutpie.compile_pymc_model(model)
    options = {"draws": 2 * KEPT * THIN, "chains": 1, "progress_bar": False}

    def fit(y: np.ndarray, seed: int) -> Any:
        data = compiled.with_data(y=y)
        idata = nutpie.sample(data, seed=seed, target_accept=TARGET_ACCEPT, **options)
        divergences.append(int(idata.sample_stats["diverging"].sum()))
        return idata.posterior.to_dataset().isel(draw=slice(None, None, 2))

    return fit


def _observe(beta: Any, size: int, noise: float) -> None:
    flat = pm.Deterministic("beta", beta.ravel())
    pm.Normal("observed", flat, noise, observed=pm.Data("y", np.zeros(size)))


def regions(divergences: list[int]) -> Experiment:
    """Regions pooled under signs, an order and a random budget."""
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0.2, 0.3, shape=CHANNELS), pm.HalfNormal("tau", 0.3)
        budget = pm.LogNormal("budget", 0, 0.3)
        free = mu + tau * pm.Normal("z", shape=(REGIONS, CHANNELS))
        rules = [c.nonnegative(), "x0 >= x1", c.total(upper=budget)]
        _observe(fp.project(free, rules, softness=SOFTNESS), REGIONS * CHANNELS, 0.2)
    G = np.array([[0, -1, 0], [0, 0, -1], [-1, 1, 0], [1, 1, 1.0]])  # x0 >= 0 follows from these

    def simulate(rng: np.random.Generator) -> tuple[dict, np.ndarray]:
        mu, tau = rng.normal(0.2, 0.3, CHANNELS), abs(rng.normal(0, 0.3))
        budget = rng.lognormal(0, 0.3)
        free = rng.normal(mu, tau, (REGIONS, CHANNELS))
        beta = np.ravel([soft_projection(row, G, np.r_[0, 0, 0, budget]) for row in free])
        return {"beta": beta, "mu": mu, "tau": tau, "budget": budget}, rng.normal(beta, 0.2)

    return Experiment(simulate, _refitter(model, divergences))


def horseshoe(divergences: list[int], ordered: bool) -> Experiment:
    """A regularised horseshoe, under an order or a zero sum."""
    with pm.Model() as model:
        tau = pm.HalfNormal("tau", 0.5)
        local = tau * pm.HalfCauchy("local", 1, shape=STEPS)
        free = local / pt.sqrt(1 + local**2) * pm.Normal("z", shape=STEPS)
        rule = c.increasing() if ordered else c.total(equals=0)
        _observe(fp.project(free, rule, softness=SOFTNESS), STEPS, 0.5)

    def simulate(rng: np.random.Generator) -> tuple[dict, np.ndarray]:
        tau = abs(rng.normal(0, 0.5))
        local = tau * rng.standard_cauchy(STEPS)
        free = local / np.sqrt(1 + local**2) * rng.normal(size=STEPS)
        beta = free - free.mean()
        if ordered:
            beta = soft_projection(free, -np.diff(np.eye(STEPS), axis=0), np.zeros(STEPS - 1))
        return {"beta": beta, "tau": tau}, rng.normal(beta, 0.5)

    return Experiment(simulate, _refitter(model, divergences))


def linked(divergences: list[int]) -> Experiment:
    """Two variables with priors of their own, one of which lies between 0 and the other."""
    with pm.Model() as model:
        both = pt.stack([pm.Normal("short", 0, 0.5), pm.LogNormal("long", -1, 0.5)])
        _observe(fp.project(both, "0 <= x0 <= x1", softness=SOFTNESS), 2, 0.2)

    def simulate(rng: np.random.Generator) -> tuple[dict, np.ndarray]:
        short, long = rng.normal(0, 0.5), rng.lognormal(-1, 0.5)
        beta = soft_projection(np.r_[short, long], np.array([[-1, 0], [1, -1.0]]), np.zeros(2))
        return {"beta": beta, "short": short, "long": long}, rng.normal(beta, 0.2)

    return Experiment(simulate, _refitter(model, divergences))


# Each appends every fit's number of divergences to the list that it is given.
EXPERIMENTS: dict[str, Callable[[list[int]], Experiment]] = {
    "Regions under signs, an order and a random budget": regions,
    "A horseshoe under an order": lambda counts: horseshoe(counts, ordered=True),
    "A horseshoe under a zero sum": lambda counts: horseshoe(counts, ordered=False),
    "A rule that links two variables": linked,
}


def results(replications: int) -> Iterator[list[str]]:
    """Yield each experiment's worst quantity, its p-value, and its divergences among the draws."""
    for name, make in EXPERIMENTS.items():
        divergences: list[int] = []
        p, worst = smallest_p_value(make(divergences), replications)
        yield [name, worst, f"{p:.2g}", f"{sum(divergences)} in {2 * KEPT * THIN * replications:,}"]
