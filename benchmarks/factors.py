"""What it costs to take a factor of many levels whole, beside taking each column alone."""

from collections.abc import Callable, Iterator
from typing import Any

import arviz_stats
import numpy as np
import pandas as pd

import fatso_pm as fp
from benchmarks.report import duration, timed
from fatso_pm import constraints, priors

LEVELS, ROWS_PER_LEVEL = 2000, 4
BARE = {"quiet": True, "log_likelihood": False, "compute_convergence_checks": False}


def _data(levels: int) -> pd.DataFrame:
    rng, n = np.random.default_rng(0), levels * ROWS_PER_LEVEL
    level, (x, z, noise) = np.arange(n) % levels, rng.normal(size=(3, n))
    eta = (rng.normal(size=levels)[level] + x) / 2
    columns = {"x": x, "z": z, "y": eta + noise, "count": rng.poisson(np.exp(eta))}
    return pd.DataFrame({"g": pd.Categorical(level), **columns})


def _mode(response: str, scale: float | None, **options: Any) -> Callable:
    def seconds(data: pd.DataFrame, groups: Any) -> float:
        prior, formula = priors.fatso(scale=scale, groups=groups), f"{response} ~ g + x + z"
        return timed(lambda: fp.Regression(formula, data, prior=prior, **options).find_map())[0]

    return seconds


def _posterior(data: pd.DataFrame, groups: Any) -> float:
    reg = fp.Regression("y ~ g + x + z", data, prior=priors.fatso(groups=groups))
    seconds, idata = timed(reg.sample, 300, chains=1, **BARE)
    return seconds / float(arviz_stats.ess(idata, var_names="beta")["beta"].min())


JOBS = {
    "Gaussian mode": _mode("y", 0.5, sigma=1),
    "Gaussian mode, under an order": _mode(
        "y", 0.5, sigma=1, constraints=constraints.increasing("g")
    ),
    "Poisson mode": _mode("count", 0.5, family="poisson"),
    "Cross-validated Gaussian mode": _mode("y", None),
    "Posterior, for one effective sample": _posterior,
}


def rows() -> Iterator[list[str]]:
    """Yield each job's time with whole terms, and with single columns."""
    small, large = _data(20), _data(LEVELS)
    for name, job in JOBS.items():
        times = []
        for groups in ("terms", None):
            job(small, groups)  # compile
            times.append(duration(job(large, groups)))
        yield [name, *times]
