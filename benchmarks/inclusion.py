"""Simulation-based calibration of `Regression.select`, for each family.

Truths come from a rejection sampler that shares no code with the package's. The model has a column
under a sign rule, a free one, and a group of two.
"""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import numpy as np
import pymc as pm

import fatso_pm as fp
from benchmarks.calibration import KEPT, THIN, Experiment
from fatso_pm import families, geometry
from fatso_pm.geometry.groups import Contours, contours

ROWS, RATIO = 25, 2.0
TERMS = [[0], [1], [2, 3]]
_MIXING = np.eye(4) + 0.4
X = np.random.default_rng(0).normal(size=(ROWS, 4)) @ _MIXING * [1, 10, 0.1, 1]
X -= X.mean(0)
FAMILIES = ["gaussian", "binomial", "poisson", "negative_binomial", "cox"]


def _coefficients(rng: np.random.Generator) -> np.ndarray:
    """Draw at a scale of 1. A set's FATSO density lies below a standard normal's."""
    chances = 1 / np.arange(1, len(TERMS) + 2)
    size = rng.choice(len(TERMS) + 1, p=chances / chances.sum())
    terms, b = [TERMS[i] for i in rng.choice(len(TERMS), size, replace=False)], np.zeros(4)
    while terms:
        normals = [rng.normal(size=len(term)) for term in terms]
        lengths = np.array([np.linalg.norm(normal) for normal in normals])
        if rng.random() < np.exp(
            (lengths @ lengths - geometry.norm(lengths, ratio=RATIO) ** 2) / 2
        ):
            for term, normal in zip(terms, normals, strict=True):
                root = np.linalg.cholesky(X[:, term].T @ X[:, term] / ROWS * len(term)).T
                b[term] = np.linalg.solve(root, normal)
            break
    b[0] = abs(b[0])
    return b


def _without_volume(*arguments: Any) -> Contours:
    base, by_size = contours(*arguments)
    return Contours(np.full_like(base, -np.log(base.shape[1])), np.zeros_like(by_size))


def selection(family: str, normalised: bool = True) -> Experiment:
    """`Regression.select` with a learned scale, under priors that do not depend on the data."""
    given = {"strength": pm.HalfNormal.dist(0.7), "Intercept": pm.Normal.dist(0, 1)}
    given |= {"sigma": pm.HalfNormal.dist(1)} if family == "gaussian" else {}
    given |= {"alpha": pm.LogNormal.dist(0, 1)} if family == "negative_binomial" else {}
    if family == "cox":
        del given["Intercept"]

    def simulate(rng: np.random.Generator) -> tuple[dict, np.ndarray]:
        values = {"strength": abs(rng.normal(0, 0.7)), "Intercept": rng.normal()}
        values |= {"sigma": abs(rng.normal()), "alpha": rng.lognormal()}
        beta = values["strength"] * _coefficients(rng)
        eta, alpha = values["Intercept"] + X @ beta, values["alpha"]
        responses: dict[str, Callable] = {
            "gaussian": lambda: rng.normal(eta, values["sigma"]),
            "binomial": lambda: 1 * (rng.logistic(size=ROWS) < eta),
            "poisson": lambda: rng.poisson(np.exp(eta)),
            "negative_binomial": lambda: rng.poisson(rng.gamma(alpha, np.exp(eta) / alpha)),
            # Without censoring or ties, the partial likelihood is that of the ranks.
            "cox": lambda: rng.exponential(np.exp(-eta)),
        }
        return {"beta": beta} | {name: values[name] for name in given}, responses[family]()

    def fit(y: np.ndarray, seed: int) -> Any:
        reg = fp.Regression.from_arrays(
            X,
            y,
            family=families.cox(np.ones(ROWS)) if family == "cox" else family,
            prior=fp.priors.fatso(ratio=RATIO, groups={"pair": TERMS[2]}),
            constraints="x0 >= 0",
            other_priors=given,
        )
        fault: AbstractContextManager = nullcontext()
        if not normalised:
            fault = patch("fatso_pm.posterior.selection.setup.contours", _without_volume)
        with fault, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # so short a run is never settled
            found = reg.select(draws=KEPT * THIN * 3, chains=1, random_seed=seed, progressbar=False)
        return found.idata.posterior.isel(draw=slice(None, None, 3))

    return Experiment(simulate, fit)


EXPERIMENTS: dict[str, Callable[[], Experiment]] = {
    f"select(), {family.replace('_', ' ')}": (lambda family=family: selection(family))
    for family in FAMILIES
}
FAULTS: dict[str, Callable[[], Experiment]] = {
    "select() without its normaliser": lambda: selection("binomial", normalised=False)
}
