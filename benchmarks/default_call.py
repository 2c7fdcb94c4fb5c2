"""The default `find_map()`, which is cross-validated, against adelie and `LassoCV`."""

import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from sklearn.linear_model import LassoCV
from sklearn.model_selection import KFold

import fatso_pm as fp
from benchmarks.datasets import external, simulate
from benchmarks.report import duration, figure

TEST_ROWS, SEEDS, REPEATS = 2000, range(5), 3
FACTORS, LEVELS = 40, 6
HEADER = [
    "Design",
    "fatso_pm",
    "adelie",
    "`LassoCV`",
    "Relative speed",
    "fatso_pm's error",
    "adelie's error",
]


class Job(NamedTuple):
    """Rows to fit or to test on. With ``factors``, ``X`` has their dummies."""

    X: np.ndarray
    y: np.ndarray
    family: str = "gaussian"
    event: np.ndarray | None = None
    factors: pd.DataFrame | None = None

    def take(self, rows: Any) -> "Job":
        """Keep some rows."""
        event = None if self.event is None else self.event[rows]
        factors = None if self.factors is None else self.factors.iloc[rows]
        return Job(self.X[rows], self.y[rows], self.family, event, factors)


class Result(NamedTuple):
    """A fit, and the CPU time that it took."""

    slopes: np.ndarray
    level: float
    seconds: float


def _split(job: Job, rows: int) -> tuple[Job, Job]:
    return job.take(slice(rows)), job.take(slice(rows, None))


def _chained(n: int, p: int, family: str, seed: int) -> tuple[Job, Job]:
    """Return columns whose neighbours have the correlation 0.4, with ten effects of size 1."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n + TEST_ROWS, p))
    for j in range(1, p):
        X[:, j] = 0.4 * X[:, j - 1] + 0.84**0.5 * X[:, j]
    eta = X[:, :: p // 10] @ (-1.0) ** np.arange(10)
    if family == "gaussian":
        return _split(Job(X, eta + rng.normal(size=len(X))), n)
    if family == "binomial":
        return _split(Job(X, 1.0 * (rng.random(len(X)) < special.expit(eta)), family), n)
    death, censoring = rng.exponential(np.exp(-eta / 2)), rng.exponential(4, len(X))
    return _split(Job(X, np.minimum(death, censoring), family, 1.0 * (death < censoring)), n)


def _equal(seed: int) -> tuple[Job, Job]:
    return _split(Job(*simulate(200 + TEST_ROWS, 1000, seed)), 200)


def _genes(folder: Path | None, seed: int) -> tuple[Job, Job]:
    """Hold out a fifth of the rows."""
    job = Job(*external("riboflavin", folder)[1])
    return _split(job.take(np.random.default_rng(seed).permutation(len(job.y))), 57)


def _factors(seed: int) -> tuple[Job, Job]:
    """Return 1,000 rows of factors, of which five matter."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(LEVELS, size=(1000 + TEST_ROWS, FACTORS))
    y = sum(rng.normal(0, 0.5, LEVELS)[codes[:, j]] for j in range(5)) + rng.normal(size=len(codes))
    frame = pd.DataFrame(codes).add_prefix("f").astype("category")
    return _split(
        Job(pd.get_dummies(frame, drop_first=True).to_numpy(float), y, factors=frame), 1000
    )


def designs(folder: Path | None) -> dict[str, Callable[[int], tuple[Job, Job]]]:
    """Return what makes each design's training and test rows from a seed."""
    return {
        "200 × 1000, chained correlation 0.4": partial(_chained, 200, 1000, "gaussian"),
        "200 × 1000, equal correlation 0.5": _equal,
        "5000 × 200": partial(_chained, 5000, 200, "gaussian"),
        f"{external('riboflavin', folder)[0]}, 57 × 4088": partial(_genes, folder),
        "200 × 1000, logistic": partial(_chained, 200, 1000, "binomial"),
        "5000 × 200, logistic": partial(_chained, 5000, 200, "binomial"),
        "500 × 300, Cox": partial(_chained, 500, 300, "cox"),
        f"1000 rows, {FACTORS} factors of {LEVELS} levels": _factors,
    }


def ours(job: Job) -> Result:
    """Make the default call, from the arrays or the frame."""
    start = time.process_time()
    if job.factors is not None:
        reg = fp.Regression("y ~ .", job.factors.assign(y=job.y))
    else:
        family: Any = job.family if job.event is None else fp.families.cox(job.event)
        reg = fp.Regression.from_arrays(job.X, job.y, family=family)
    fit = reg.find_map()
    return Result(fit.coef.to_numpy(), fit.intercept, time.process_time() - start)


@cache
def _adelie_process() -> subprocess.Popen:
    script = Path(__file__).with_name("adelie_peer.py")
    command = [os.environ.get("UV", "uv"), "run", "-q", "--python", sys.executable, str(script)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def adelie(job: Job) -> Result:
    """Cross-validate adelie's lasso, or its group lasso, and fit it at the best strength."""
    process: Any = _adelie_process()
    groups = np.arange(0, job.X.shape[1], 1 if job.factors is None else LEVELS - 1)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "job.npz")
        event = job.y if job.event is None else job.event
        np.savez(file, X=job.X, y=job.y, family=job.family, event=event, groups=groups)
        print(file, file=process.stdin, flush=True)
        slopes, level, seconds = json.loads(process.stdout.readline())
    return Result(np.array(slopes), level, seconds)


def lasso_cv(job: Job) -> Result:
    """Run scikit-learn's `LassoCV` on standardised columns."""
    start, folds = time.process_time(), KFold(5, shuffle=True, random_state=0)
    means, spread = job.X.mean(0), job.X.std(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fit = LassoCV(alphas=50, cv=folds).fit((job.X - means) / spread, job.y)
    slopes = fit.coef_ / spread
    return Result(slopes, fit.intercept_ - means @ slopes, time.process_time() - start)


def error(result: Result, test: Job) -> float:
    """Return the mean squared error, log loss, or minus the log partial likelihood of an event."""
    eta = test.X @ result.slopes + result.level
    if test.family == "gaussian":
        return float(np.mean((test.y - eta) ** 2))
    if test.event is None:
        return float(np.mean(np.logaddexp(0, eta) - test.y * eta))
    order = np.argsort(-test.y)
    return float(np.average(np.logaddexp.accumulate(eta[order]) - eta[order], 0, test.event[order]))


def rows(folder: Path | None) -> Iterator[list[str]]:
    """Yield each design's times, the ratio to the faster peer, and the held-out errors."""
    for label, make in designs(folder).items():
        seconds: dict[Callable, list[float]] = {}
        errors: dict[Callable, list[float]] = {}
        for train, test in map(make, SEEDS):
            is_plain = train.family == "gaussian" and train.factors is None
            for method in [ours, adelie, lasso_cv] if is_plain else [ours, adelie]:
                results = [method(train) for _ in range(REPEATS)]
                seconds.setdefault(method, []).append(min(result.seconds for result in results))
                errors.setdefault(method, []).append(error(results[0], test))
        own, *peers = (float(np.mean(times)) for times in seconds.values())
        times = [duration(own), *map(duration, peers), ""][:3]
        held_out = [f"{np.mean(errors[method]):.3f}" for method in (ours, adelie)]
        yield [label, *times, figure(min(peers) / own), *held_out]
