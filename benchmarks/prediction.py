"""Held-out error and selection quality, against the lasso, the elastic net and the horseshoe."""

import warnings
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import nutpie
import pymc as pm
from sklearn.linear_model import ElasticNetCV, LassoCV
from sklearn.model_selection import KFold

import fatso_pm as fp
from benchmarks.datasets import Data, external, read, simulate, standardised

FOLDS = KFold(5, shuffle=True, random_state=0)
# name: rows, columns, true effects and their size
SIMULATIONS = {
    "5 strong of 100": (60, 100, 5, 1.0),
    "30 weak of 100": (60, 100, 30, 0.25),
    "10 of 30": (100, 30, 10, 0.4),
}
# Each method returns coefficients and the predictors that it selects, for standardised data.
Estimate = tuple[np.ndarray, np.ndarray]


def _from_draws(beta: Any) -> Estimate:
    low, high = beta.quantile([0.055, 0.945], ("chain", "draw")).to_numpy()
    return beta.mean(("chain", "draw")).to_numpy(), low * high > 0


def _posterior(X: np.ndarray, y: np.ndarray) -> Estimate:
    options = {"quiet": True, "log_likelihood": False, "compute_convergence_checks": False}
    idata = fp.Regression.from_arrays(X, y).sample(500, chains=2, random_seed=0, **options)
    return _from_draws(idata.posterior["beta"])


def _mode(X: np.ndarray, y: np.ndarray) -> Estimate:
    coef = fp.Regression.from_arrays(X, y).find_map().coef.to_numpy()
    return coef, coef != 0


def _scikit_learn(model: Any) -> Callable:
    def fit(X: np.ndarray, y: np.ndarray) -> Estimate:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            coef = model.fit(X, y).coef_
        return coef, coef != 0

    return fit


@cache
def horseshoe_model(n: int, p: int, binary: bool = False) -> Any:
    """Piironen and Vehtari, "Sparsity information and regularization in the horseshoe and other
    shrinkage priors": a guess of p / 3 effects, at most 10, and a t slab with scale 2.
    For a binary response, 2 stands in for sigma."""
    guess = min(p / 3, 10)
    with pm.Model() as model:
        sigma = 2.0 if binary else pm.HalfNormal("sigma")
        local = pm.HalfCauchy("overall", 1) * pm.HalfCauchy("local", 1, shape=p)
        square = (local * sigma * guess / (p - guess) / n**0.5) ** 2
        slab = pm.InverseGamma("slab", 2, 8)
        scale = pm.math.sqrt(slab * square / (slab + square))
        beta = pm.Deterministic("beta", scale * pm.Normal("z", shape=p))
        mean = pm.Normal("level", 0, 2.5) + pm.Data("X", np.zeros((n, p))) @ beta
        y = pm.Data("y", np.zeros(n))
        if binary:
            pm.Potential("observed", (y * mean - pm.math.log1pexp(mean)).sum())
        else:
            pm.Normal("observed", mean, sigma, observed=y)
    return nutpie.compile_pymc_model(model)


def _horseshoe(X: np.ndarray, y: np.ndarray) -> Estimate:
    model = horseshoe_model(*X.shape).with_data(X=X, y=y / y.std())
    idata = nutpie.sample(model, draws=500, chains=2, seed=0, target_accept=0.9, progress_bar=False)
    return _from_draws(idata.posterior["beta"] * y.std())


METHODS = {
    "FATSO mean": _posterior,
    "FATSO mode": _mode,
    "LassoCV": _scikit_learn(LassoCV(cv=FOLDS)),
    "ElasticNetCV": _scikit_learn(ElasticNetCV(l1_ratio=[0.1, 0.5, 0.9, 1], alphas=50, cv=FOLDS)),
    "Horseshoe": _horseshoe,
}


def real_data(folder: Path | None) -> dict[str, Data]:
    """Return the real data sets, with the eye data if ``folder`` has them."""
    return {
        "prostate": read("prostate_1996", "lpsa"),
        "diabetes": read("diabetes", "y"),
        "barro": read("barro", "y_net", "country_period"),
        "cps1985": read("cps1985", "log_wage", "wage", "education", "age"),
    } | (dict([external("eyedata", folder)]) if folder else {})


def _trial(data: Data, train: np.ndarray, test: np.ndarray, effects: int) -> list[list[float]]:
    """Return each method's test error, and how many true and false effects it selects."""
    (X, y), rows = data, []
    new = (X[test] - X[train].mean(0)) / X[train].std(0)
    for method in METHODS.values():
        coef, selected = method(*standardised(X[train], y[train]))
        error = np.mean((y[test] - y[train].mean() - new @ coef) ** 2)
        rows.append([error, selected[:effects].sum(), selected[effects:].sum()])
    return rows


def trials(folder: Path | None, repeats: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each data set's results, with the axes (repeat, method, quantity)."""
    for name, (X, y) in real_data(folder).items():
        orders = [np.random.default_rng(seed).permutation(len(y)) for seed in range(repeats)]
        splits = [np.split(order, [3 * len(y) // 4]) for order in orders]
        yield name, np.array([_trial((X, y / y.std()), *split, 0) for split in splits])
    for name, (n, p, effects, size) in SIMULATIONS.items():
        sets = [simulate(n + 2000, p, seed, effects, size) for seed in range(repeats)]
        split = np.split(np.arange(n + 2000), [n])
        yield name, np.array([_trial(data, *split, effects) for data in sets])


def with_error(values: np.ndarray, digits: int) -> str:
    """Show a mean with its standard error."""
    return f"{values.mean():.{digits}f} ± {values.std(ddof=1) / len(values) ** 0.5:.{digits}f}"


def error_row(name: str, results: np.ndarray) -> list[str]:
    """Give each method's error, and the paired excess of the first over the best peer, in %."""
    errors = results[..., 0].T
    best = errors[2 + errors[2:].mean(1).argmin()]
    excess = 100 * (errors[0] - best) / best.mean()
    return [name, *(with_error(error, 3) for error in errors), with_error(excess, 1)]


def selection_rows(name: str, results: np.ndarray) -> list[list[str]]:
    """Give the numbers of true and of false effects that each method selects."""
    return [
        [name, kind, *(with_error(counts, 1) for counts in results[..., i].T)]
        for i, kind in ((1, "true"), (2, "false"))
    ]
