"""Simulation-based calibration (Talts et al., "Validating Bayesian Inference Algorithms with
Simulation-Based Calibration").

Truths come from samplers written here, which share no code with the transforms. The rank of a
truth among posterior draws is uniform if the posterior is right.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import nutpie
import pymc as pm
from scipy import stats

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import geometry
from fatso_pm.distributions.transform import SetTransform

P, KEPT, THIN, NOISE = 3, 49, 5, 1.0
FACES = np.random.default_rng(0).normal(size=(8, P))
# name: the rules, and the same set as a test of points on the last axis
SETS: dict[str, tuple[Any, Callable]] = {
    "slack coordinates": (
        [c.increasing(), "x0 >= -0.5"],
        lambda b: (np.diff(b) >= 0).all(-1) & (b[..., 0] >= -0.5),
    ),
    "softened projection": (c.linear(FACES, upper=1), lambda b: (b @ FACES.T <= 1).all(-1)),
    "radial map": (c.l1_ball(2), lambda b: np.abs(b).sum(-1) <= 2),
}


class Experiment(NamedTuple):
    """``simulate(rng)`` returns true values by name, and ``fit(data, seed)`` their posterior."""

    simulate: Callable[[np.random.Generator], tuple[dict[str, Any], Any]]
    fit: Callable[[Any, int], Any]


def _fatso(rng: np.random.Generator, ratio: float, inside: Callable = np.isfinite) -> np.ndarray:
    """Draw at scale 1 by rejection from a standard normal, which the FATSO density lies below."""
    b = rng.normal(size=(5000, P))
    odds = np.exp(((b**2).sum(1) - geometry.norm(b, ratio=ratio) ** 2) / 2)
    return b[(rng.random(5000) < odds) & inside(b[:, 0])][0]


def _refitter(model: pm.Model) -> Callable:
    compiled = nutpie.compile_pymc_model(model)
    options = {"draws": KEPT * THIN, "tune": 200, "chains": 1, "maxdepth": 5, "progress_bar": False}
    return lambda y, seed: nutpie.sample(compiled.with_data(y=y), seed=seed, **options).posterior


def _observe(beta: Any) -> None:
    pm.Normal("observed", beta, NOISE, observed=pm.Data("y", np.zeros(P)))


def fatso(normalised: bool = True) -> Experiment:
    """FATSO with a random scale and selectivity."""
    with pm.Model() as model:
        scale, excess = pm.LogNormal("scale", 0, 0.5), pm.LogNormal("excess", 0, 1)
        if normalised:
            beta = fp.FATSO("beta", ratio=1 + excess, scale=scale, shape=P)
        else:
            beta = pm.Flat("beta", shape=P)
            law = fp.FATSO.dist(ratio=1 + excess, scale=scale, shape=P)
            pm.Potential("kernel", pm.logp(law, beta) - pm.logp(law, np.zeros(P)))
        _observe(beta)

    def simulate(rng: np.random.Generator) -> tuple[dict, np.ndarray]:
        scale, excess = rng.lognormal(0, [0.5, 1])
        beta = scale * _fatso(rng, 1 + excess)
        return {"beta": beta, "scale": scale, "excess": excess}, rng.normal(beta, NOISE)

    return Experiment(simulate, _refitter(model))


def transform(name: str, jacobian: bool = True) -> Experiment:
    """A standard normal on one of `SETS`."""
    rules, inside = SETS[name]
    fault: AbstractContextManager = nullcontext()
    if not jacobian:
        fault = patch.object(SetTransform, "log_jac_det", lambda _, z, *inputs: 0 * z[..., 0])
    with pm.Model() as model, fault:
        _observe(fp.Constrained("beta", pm.Normal.dist(), rules, shape=P))
        fit = _refitter(model)

    def simulate(rng: np.random.Generator) -> tuple[dict, np.ndarray]:
        proposals = rng.normal(size=(5000, P))
        beta = proposals[inside(proposals)][0]
        return {"beta": beta}, rng.normal(beta, NOISE)

    return Experiment(simulate, fit)


def helper(rows: int, signed: bool = False) -> Experiment:
    """`Regression` with a learned strength, under priors that do not depend on the data."""
    X = np.random.default_rng(0).normal(size=(rows, P)) * [1, 10, 0.1]
    half, level = pm.HalfNormal.dist(1), pm.Normal.dist(0, 1)
    given = {"strength": half, "sigma": half, "Intercept": level}

    def simulate(rng: np.random.Generator) -> tuple[dict, np.ndarray]:
        strength, sigma, intercept = *np.abs(rng.normal(size=2)), rng.normal()
        beta = strength * _fatso(rng, 2, (lambda b: b >= 0) if signed else np.isfinite) / X.std(0)
        truth = {"beta": beta, "strength": strength, "sigma": sigma, "Intercept": intercept}
        return truth, rng.normal(intercept + X @ beta, sigma)

    def fit(y: np.ndarray, seed: int) -> Any:
        reg = fp.Regression.from_arrays(X, y, other_priors=given, constraints=["x0 >= 0"] * signed)
        options = {"quiet": True, "log_likelihood": False, "compute_convergence_checks": False}
        return reg.sample(KEPT * THIN, chains=1, random_seed=seed, **options).posterior

    return Experiment(simulate, fit)


def smallest_p_value(experiment: Experiment, replications: int) -> tuple[float, str]:
    """Test each quantity's ranks for uniformity; return the worst, Bonferroni-adjusted, by name.

    Squares of the coefficients are ranked too, since a symmetric error leaves their own ranks be.
    Ties, as among exact zeros, are broken at random.
    """
    rng, ties, rows = np.random.default_rng(0), np.random.default_rng(1), []
    for seed in range(replications):
        truth, data = experiment.simulate(rng)
        posterior, row = experiment.fit(data, seed), {}
        draws = {name: posterior[name].to_numpy()[0, ::THIN] for name in truth}
        for values in (truth, draws):
            values["sum of squares"] = (values["beta"] ** 2).sum(-1)
            values["number of zeros"] = (values["beta"] == 0).sum(-1)
        for name, value in truth.items():
            tied = ties.integers(1 + (draws[name] == value).sum(0))
            ranks = np.atleast_1d((draws[name] < value).sum(0) + tied)
            row |= {name + f"[{j}]" * (len(ranks) > 1): rank for j, rank in enumerate(ranks)}
        rows.append(row)
    tests = {
        name: stats.chisquare(np.bincount([row[name] // 5 for row in rows], minlength=10)).pvalue
        for name in rows[0]
    }
    worst = min(tests, key=tests.__getitem__)
    return min(1.0, len(tests) * tests[worst]), worst


EXPERIMENTS: dict[str, Callable[[], Experiment]] = {
    "FATSO, random scale and ratio": fatso,
    **{f"Constrained, {name}": (lambda name=name: transform(name)) for name in SETS},
    "Regression, learned strength, 20 rows": lambda: helper(20),
    "Regression, learned strength, 6 rows, a sign rule": lambda: helper(6, signed=True),
}
FAULTS: dict[str, Callable[[], Experiment]] = {
    "FATSO without its normaliser": lambda: fatso(normalised=False),
    "Slack coordinates without their Jacobian": lambda: transform("slack coordinates", False),
}


def results(
    experiments: dict[str, Callable[[], Experiment]], replications: int
) -> Iterator[list[str]]:
    """Yield each experiment's worst quantity, its p-value and the verdict at the 0.1% level."""
    for name, make in experiments.items():
        p, worst = smallest_p_value(make(), replications)
        shown = f"{p:.2g}" if p > 1e-10 else "below 1e-10"
        yield [name, worst, shown, "calibrated" if p > 1e-3 else "rejected"]
