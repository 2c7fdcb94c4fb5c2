"""Posteriors, against plain PyMC and against samplers for truncated Gaussians."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import arviz_stats
import hopsy
import numpy as np
import nutpie
from tmg_hmc import TMGSampler

import fatso_pm as fp
from benchmarks.datasets import DATA, Data, external, polytope, simulate
from benchmarks.plain import plain_model
from benchmarks.report import Race, duration, figure, timed
from fatso_pm import constraints, priors

# Peers compute neither diagnostics nor log-likelihoods.
BARE = {"cores": 1, "quiet": True, "log_likelihood": False, "compute_convergence_checks": False}
SEEDS = range(3)
WIDE_HEADER = ["Size", "Gradients a draw", "Worst coefficient", "Worst variable"]

PROSTATE = """
import time
import fatso_pm as fp
from benchmarks.datasets import read
X, y = read("prostate_1996", "lpsa")
"""
OURS = """
for rows in (97, 80):
    start = time.perf_counter()
    fp.Regression.from_arrays(X[:rows], y[:rows]).sample(cores=1, quiet=True, random_seed=0)
    print(time.perf_counter() - start)
"""
PLAIN = """
start = time.perf_counter()
from benchmarks.plain import plain_model, pm
pm.sample(model=plain_model(X, y), chains=4, cores=1, quiet=True, random_seed=0)
print(time.perf_counter() - start)
"""


def smallest_ess(*draws: Any) -> float:
    """Return the smallest bulk effective sample size of arrays with axes (chain, draw, ...)."""
    values = np.concatenate([np.reshape(d, (*d.shape[:2], -1)) for d in map(np.asarray, draws)], -1)
    return float(arviz_stats.ess(values, chain_axis=0, draw_axis=1).min())


def _cost(run: Callable[[int], Any], seeds: range = SEEDS) -> float:
    """Return the seconds for each effective sample of the worst variable, pooled over seeds."""
    results = [timed(run, seed) for seed in seeds]
    return sum(time for time, _ in results) / sum(smallest_ess(*draws) for _, draws in results)


def _variables(idata: Any) -> list:
    return [idata.posterior[name] for name in ("beta", "sigma", "strength")]


def _against_plain_pymc(label: str, data: Data, seeds: range) -> Race:
    compiled, options = nutpie.compile_pymc_model(plain_model(*data)), {"draws": 1000, "chains": 4}

    def ours(seed: int) -> list:
        return _variables(
            fp.Regression.from_arrays(*data).sample(random_seed=seed, **options | BARE)
        )

    def theirs(seed: int) -> list:
        return _variables(
            nutpie.sample(compiled, seed=seed, cores=1, progress_bar=False, **options)
        )

    ours(0)
    return Race(f"Posterior, {label}", _cost(ours), "plain PyMC", _cost(theirs, seeds), True)


def on_polytope(faces: int, d: int, draws: int, seed: int, tune: int = 400) -> list:
    """Sample a Gaussian on a random polytope."""
    A, b, mean, cov = polytope(faces, d)
    rules = constraints.linear(A, upper=b)
    reg = fp.Regression.from_estimate(mean, cov, prior=priors.flat(), constraints=rules)
    return [reg.sample(draws, tune=tune, chains=2, random_seed=seed, **BARE).posterior["beta"]]


def _against_polytope_samplers(faces: int, d: int) -> Race:
    A, b, mean, cov = polytope(faces, d)

    def reflecting(seed: int) -> list:
        np.random.seed(seed)
        sampler = TMGSampler(mean[:, None], cov)
        for row, limit in zip(A, b, strict=True):
            sampler.add_constraint(f=-row[:, None], c=limit, sparse=False)
        return [sampler.sample(np.zeros((d, 1)), 300, burn_in=20)[None]]

    def gibbs(seed: int) -> list:
        problem = hopsy.Problem(A, b, hopsy.Gaussian(mean, cov))
        chain = hopsy.MarkovChain(problem, hopsy.TruncatedGaussianProposal, np.zeros(d))
        return [hopsy.sample(chain, hopsy.RandomNumberGenerator(seed), 5100, 10)[1][:, 100:]]

    peers = {"tmg-hmc": _cost(reflecting, range(1)), "hopsy": _cost(gibbs)}
    best, ours = min(peers, key=peers.__getitem__), _cost(lambda s: on_polytope(faces, d, 2500, s))
    job = f"Gaussian on a {faces} × {d} polytope"
    return Race(job, ours, best, peers[best], True)


def new_process(script: str) -> list[float]:
    """Run a script on the prostate data, and return the times that it prints."""
    command = [sys.executable, "-c", PROSTATE + script]
    return [float(x) for x in subprocess.check_output(command, cwd=DATA.parent).split()]


def races(folder: Path | None) -> Iterator[Race]:
    """Run each job beside its peers."""
    yield _against_plain_pymc("20,000 × 50", simulate(20_000, 50), range(1))
    yield _against_plain_pymc(*external("eyedata", folder), SEEDS)
    yield _against_polytope_samplers(60, 20)
    yield _against_polytope_samplers(180, 60)
    first, second, plain = np.median([new_process(OURS) + new_process(PLAIN) for _ in SEEDS], 0)
    yield Race("First posterior in a process, prostate", first, "plain PyMC", plain)
    yield Race("Second posterior, other data", second, "the first", first)


def wide_rows() -> Iterator[list[str]]:
    """Sample ever more columns on 120 rows, with 2 chains of 1,000 draws at each of two seeds."""
    fp.Regression.from_arrays(*simulate(40, 20)).sample(10, **BARE)
    for p in (200, 600, 2000):
        sample = fp.Regression.from_arrays(*simulate(120, p)).sample
        runs = [timed(sample, 1000, chains=2, random_seed=seed, **BARE) for seed in range(2)]
        seconds = sum(time for time, _ in runs)
        steps = np.mean([idata.sample_stats["n_steps"] for _, idata in runs])
        of_beta = sum(smallest_ess(idata.posterior["beta"]) for _, idata in runs)
        of_all = sum(smallest_ess(*_variables(idata)) for _, idata in runs)
        yield [
            f"120 × {p:,}",
            figure(steps),
            *(duration(seconds / ess) for ess in (of_beta, of_all)),
        ]
