"""`Regression.select` beside the regularised horseshoe and millipede: error, selection, speed."""

import json
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import arviz_stats
import numpy as np
import nutpie

import fatso_pm as fp
from benchmarks.datasets import Data, external, simulate
from benchmarks.prediction import SIMULATIONS, horseshoe_model, real_data, with_error
from benchmarks.report import duration, figure

RATE, TEST_ROWS = 0.1, 2000
RATE_REPEATS = 100  # a share of a short list is noisy, and needs only `select`
METHODS = ["select()", "Horseshoe", "millipede"]


class Estimate(NamedTuple):
    """Posterior means on standardised columns, with the intercept last, and what they cost.

    ``effective`` is the least effective sample size among the fitted values.
    """

    coefficients: np.ndarray
    selected: np.ndarray
    seconds: float
    effective: float = np.nan
    compiling: float = 0.0


def _effective(X: np.ndarray, beta: np.ndarray) -> float:
    return float(arviz_stats.ess(beta @ X.T, chain_axis=0, draw_axis=1).min())


def _select(X: np.ndarray, y: np.ndarray, binary: bool) -> Estimate:
    start = time.process_time()
    reg = fp.Regression.from_arrays(X, y, family="binomial" if binary else "gaussian")
    found = reg.select(RATE, random_seed=0, progressbar=False)
    selected = np.isin(reg.names, found.selected)
    seconds = time.process_time() - start
    effective = _effective(X, found.idata.posterior["beta"].to_numpy())
    return Estimate(np.r_[found.coef, found.intercept], selected, seconds, effective)


@cache
def _timed_model(n: int, p: int, binary: bool) -> tuple[Any, float]:
    start = time.process_time()
    return horseshoe_model(n, p, binary), time.process_time() - start


def _horseshoe(X: np.ndarray, y: np.ndarray, binary: bool) -> Estimate:
    model, compiling = _timed_model(*X.shape, binary)
    start, options = time.process_time(), {"target_accept": 0.9, "progress_bar": False, "cores": 1}
    draws = nutpie.sample(
        model.with_data(X=X, y=y), draws=500, chains=2, seed=0, **options
    ).posterior
    seconds, beta = time.process_time() - start, draws["beta"].to_numpy()
    low, high = np.quantile(beta, [0.055, 0.945], axis=(0, 1))
    means = np.r_[beta.mean((0, 1)), draws["level"].mean()]
    return Estimate(means, low * high > 0, seconds, _effective(X, beta), compiling)


@cache
def _millipede_process() -> subprocess.Popen:
    script = Path(__file__).with_name("millipede_peer.py")
    command = [os.environ.get("UV", "uv"), "run", "-q", "--python", sys.executable, str(script)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _millipede(X: np.ndarray, y: np.ndarray, binary: bool) -> Estimate:
    process: Any = _millipede_process()
    job = {"X": X.tolist(), "y": y.tolist(), "binary": binary}
    print(json.dumps(job), file=process.stdin, flush=True)
    coefficients, inclusion, seconds = json.loads(process.stdout.readline())
    order, selected = np.argsort(inclusion)[::-1], np.zeros(len(inclusion), bool)
    false_shares = np.cumsum(1 - np.array(inclusion)[order]) / np.arange(1, len(order) + 1)
    selected[order[false_shares <= RATE]] = True
    return Estimate(np.array(coefficients), selected, seconds)


def _chained(seed: int) -> tuple[Data, np.ndarray]:
    """Return 100 training rows of 200 columns whose neighbours have the correlation 0.8."""
    rng, truth = np.random.default_rng(seed), np.zeros(200)
    X = rng.normal(size=(100 + TEST_ROWS, 200))
    for j in range(1, 200):
        X[:, j] = 0.8 * X[:, j - 1] + 0.6 * X[:, j]
    truth[10::25] = 0.7 * (-1.0) ** np.arange(8)
    return (X, X @ truth + rng.normal(size=len(X))), truth


def _equal(n: int, p: int, effects: int, size: float, seed: int) -> tuple[Data, np.ndarray]:
    truth = np.r_[size * (-1.0) ** np.arange(effects), np.zeros(p - effects)]
    return simulate(n + TEST_ROWS, p, seed, effects, size), truth


def _binomial(seed: int) -> tuple[Data, np.ndarray]:
    (X, _), truth = _equal(200, 50, 5, 1.0, seed)
    noise = np.random.default_rng([seed, 1]).logistic(size=len(X))
    return (X, 1.0 * (noise < X @ truth)), truth


TRUTHS: dict[str, Callable[[int], tuple[Data, np.ndarray]]] = {
    **{name: partial(_equal, *settings) for name, settings in SIMULATIONS.items()},
    "noise": partial(_equal, 60, 100, 0, 0.0),
    "8 of 200, chained": _chained,
    "5 of 50, binomial": _binomial,
}


def _trial(data: Data, train: np.ndarray, test: np.ndarray, truth: Any) -> list[list[float]]:
    """Return each method's error, its true and false selections, and its three costs."""
    (X, y), rows = data, []
    X, binary = (X - X[train].mean(0)) / X[train].std(0), set(y) == {0, 1}
    centre, unit = (0, 1) if binary else (y[train].mean(), y[train].std())
    for method in (_select, _horseshoe, _millipede):
        found = method(X[train], (y[train] - centre) / unit, binary)
        slopes = found.coefficients[:-1]
        eta = centre + unit * (X[test] @ slopes + found.coefficients[-1])
        losses = np.logaddexp(0, eta) - y[test] * eta if binary else (y[test] - eta) ** 2
        right = np.sign(slopes) == np.sign(truth)
        counts = (found.selected & right).sum(), (found.selected & ~right).sum()
        rows.append([losses.mean(), *counts, found.seconds, found.effective, found.compiling])
    return rows


def trials(folder: Path | None, repeats: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each data set's results, with the axes (repeat, method, quantity)."""
    fp.Regression.from_arrays(*simulate(30, 10)).select()  # compile
    for name, (X, y) in real_data(folder).items():
        orders = [np.random.default_rng(seed).permutation(len(y)) for seed in range(repeats)]
        splits = [np.split(order, [3 * len(y) // 4]) for order in orders]
        yield name, np.array([_trial((X, y / y.std()), *split, 0) for split in splits])
    for name, make in TRUTHS.items():
        results = []
        for data, truth in map(make, range(repeats)):
            train, test = np.split(np.arange(len(data[1])), [-TEST_ROWS])
            results.append(_trial(data, train, test, truth))
        yield name, np.array(results)


def error_row(name: str, results: np.ndarray) -> list[str]:
    """Give each method's error, and the paired excess of the first over the horseshoe, in %."""
    errors = results[..., 0].T
    excess = 100 * (errors[0] - errors[1]) / errors[1].mean()
    return [name, *(with_error(error, 3) for error in errors), with_error(excess, 1)]


def _false_share(name: str, seed: int) -> float:
    (X, y), truth = TRUTHS[name](seed)
    found = _select(X[:-TEST_ROWS], y[:-TEST_ROWS], binary=set(y) == {0, 1})
    wrong = np.sign(found.coefficients[:-1]) != np.sign(truth)
    return (found.selected & wrong).sum() / max(found.selected.sum(), 1)


def selection_row(name: str, results: np.ndarray) -> list[str]:
    """Give each method's true and false selections, and the first one's share of false ones."""
    true, false = results[..., 1].T, results[..., 2].T
    shares = np.array([_false_share(name, seed) for seed in range(RATE_REPEATS)])
    counts = [f"{t.mean():.1f}, {f.mean():.2f}" for t, f in zip(true, false, strict=True)]
    return [name, *counts, with_error(shares, 3)]


def speed_row(name: str, results: np.ndarray) -> list[str]:
    """Give the median times, and three ratios of the horseshoe's cost to that of `select`."""
    seconds, effective, compiling = results[..., 3].T, results[..., 4].T, results[0, 1, 5]
    ratios = (
        seconds[1] / seconds[0],
        (seconds[1] + compiling) / seconds[0],
        (seconds[1] / effective[1]) / (seconds[0] / effective[0]),
    )
    times = [duration(float(np.median(each))) for each in seconds]
    return [name, *times, *(figure(float(f"{np.median(ratio):.2g}")) for ratio in ratios)]


def two_seeds(folder: Path | None) -> str:
    """Say how far two runs on the riboflavin data differ, and how long they take."""
    name, (X, y) = external("riboflavin", folder)
    reg, runs, times = fp.Regression.from_arrays(X, y), [], []
    for seed in (0, 1):
        start = time.perf_counter()
        with warnings.catch_warnings(action="error", category=fp.ConvergenceWarning):
            runs.append(reg.select(random_seed=seed, progressbar=False).inclusion)
        times.append(time.perf_counter() - start)
    largest_gap = (runs[0] - runs[1]).abs().max()
    return (
        f"On {name} (71 rows, 4,088 genes), two seeds took {times[0]:.0f} and {times[1]:.0f} s on "
        f"two cores.\nNo gene's inclusion differed by more than {largest_gap:.3f}."
    )
