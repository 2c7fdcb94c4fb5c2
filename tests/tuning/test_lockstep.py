"""Folds in lockstep, and stopping early, choose as exact folds on the whole grid do."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import families, priors
from fatso_pm.errors import ConvergenceError
from fatso_pm.solvers import descent
from fatso_pm.solvers.modes import ModeFinder, reference_strength
from fatso_pm.tuning import lockstep, scores
from fatso_pm.tuning.folds import read_folds
from fatso_pm.tuning.tables import observations_of
from tests.kit.oracle import simulate


def regression(family, n, p, seed=0, **options):
    rng = np.random.default_rng(seed)
    X = (rng.normal(size=(n, p)) + rng.normal(size=(n, 1))) * rng.uniform(0.5, 2, p) + 3
    X[:, -1] = np.arange(n) == 0  # constant in one fold
    eta = 0.6 * (X[:, 0] - X[:, 1])
    y, family = {
        "gaussian": (eta + rng.normal(size=n), family),
        "poisson": (rng.poisson(np.exp(eta.clip(-2, 2))), family),
        "binomial": (rng.binomial(3, special.expit(eta)), families.binomial(np.full(n, 3))),
        "cox": (
            np.ceil(5 * rng.exponential(np.exp(-eta))),
            families.cox(rng.random(n) < 0.8, strata=np.arange(n) % 2),
        ),
    }[family]
    options = {"weights": rng.integers(1, 3, n), "offset": rng.random(n) / 5} | options
    return fp.Regression.from_arrays(X, y, family=family, **options)


def assert_scores_are_exact_ones(reg, monkeypatch, accuracy, **options):
    with monkeypatch.context() as patch:
        patch.delattr(scores._FoldScorer, "scores")  # so that it cannot stand in
        quick = reg.tune(**options)
    exact = reg.tune(values=quick.tuning.index, **options)
    assert_allclose(quick.tuning["score"], exact.tuning["score"], rtol=accuracy)
    assert quick.optimality < 1e-10


@pytest.mark.parametrize("n, p", [(60, 8), (30, 270)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"standardize": False, "constraints": [c.nonnegative([0, 2]), "0.1 <= x3 <= 0.2"]},
        {"prior": priors.elastic_net(), "standardize": "norm"},
    ],
    ids=["fatso", "bounds", "net"],
)
def test_least_squares(n, p, options, monkeypatch):
    assert_scores_are_exact_ones(regression("gaussian", n, p, **options), monkeypatch, 1e-5)


@pytest.mark.parametrize("family", ["poisson", "binomial", "cox"])
@pytest.mark.parametrize("prior", [priors.fatso(), priors.lasso()], ids=repr)
def test_other_families(family, prior, monkeypatch):
    assert_scores_are_exact_ones(regression(family, 80, 12, prior=prior), monkeypatch, 1e-3)


def test_folds_that_repeat_and_omit_rows(monkeypatch):
    rng = np.random.default_rng(0)
    folds = [(rng.integers(10, 50, 45), np.arange(10) + 50 * (i % 2)) for i in range(3)]
    assert_scores_are_exact_ones(regression("gaussian", 60, 8), monkeypatch, 1e-5, folds=folds)


@pytest.mark.parametrize("cheap", [True, False])
def test_folds_near_interpolation_take_few_steps(cheap, monkeypatch):
    # Beyond 400 coordinates, descent judges by trial sweeps whether to open with a Newton step.
    reg = fp.Regression.from_arrays(*(simulate(100, 1500) if cheap else simulate(220, 4000)))
    problem = reg._problem
    finder, folds = ModeFinder(problem), read_folds(problem, observations_of(problem), 5, 0)[:1]
    strengths = reference_strength(finder) * np.geomspace(1, 1e-8, 72)
    together = lockstep.Lockstep(finder, folds)
    together.scores(strengths[:-4])
    assert (len(together.fits[0].hessian.cached) <= descent.CHEAP_NEWTON) == cheap
    monkeypatch.setattr(lockstep, "MAX_STEPS", 3)
    exact = reg.tune(values=strengths[-4:], folds=[(folds[0].train.rows, folds[0].test.rows)] * 2)
    assert_allclose(together.scores(strengths[-4:])[0], exact.tuning["score"], rtol=1e-5)


def test_exact_folds_take_over_where_lockstep_fails(monkeypatch):
    expected, solve = regression("gaussian", 60, 8).find_map(), lockstep.Lockstep._solve

    def fails_later(self, k):
        if k < 1:
            raise ConvergenceError
        return solve(self, k)

    monkeypatch.setattr(lockstep.Lockstep, "_solve", fails_later)
    assert_allclose(regression("gaussian", 60, 8).find_map().tuning, expected.tuning, rtol=1e-5)


@pytest.mark.parametrize("rules", [(), "x0 + x1 == 0"], ids=["lockstep", "exact folds"])
@pytest.mark.parametrize("seed", range(3))
def test_stopping_chooses_what_the_whole_grid_does(seed, rules):
    reg = regression("gaussian", 150, 40, seed, constraints=rules, weights=None)
    fit, grid = reg.find_map(), reg.path().table.index
    assert len(fit.tuning) < len(grid)
    assert fit.k == pytest.approx(reg.tune(values=grid).k)


def test_collinear_columns_are_found_after_noise_has_raised_the_score():
    rng = np.random.default_rng(0)
    X, hidden = rng.normal(size=(200, 50)), rng.normal(size=200)
    X[:, 1] = X[:, 2] + 1e-4 * hidden
    fit = fp.Regression.from_arrays(X, X[:, 0] + 2 * hidden + rng.normal(size=200)).find_map()
    early = fit.tuning["score"].iloc[:45]
    assert early.iloc[-1] > early.min() + 0.5 and early.min() > 4
    assert fit.tuning["score"].min() < 2 and fit.coef["x1"] == pytest.approx(2e4, rel=0.1)


@pytest.mark.parametrize("prior", [priors.fatso(), priors.ridge()], ids=repr)
@pytest.mark.parametrize("n", [150, 300])
def test_contrasts_are_found_after_a_shared_direction_has_raised_the_score(n, prior):
    rises = 0
    for seed in range(4):
        rng = np.random.default_rng(seed)
        own = rng.normal(size=(n, 100))
        X = own + 3 * rng.normal(size=(n, 1))
        y = rng.random(n) < special.expit(own[:, :4] @ [1.5, -1.5, 1.5, -1.5])
        tuning = fp.Regression.from_arrays(X, y, family="binomial", prior=prior).find_map().tuning
        first = tuning["score"].to_numpy()[:12]
        rises += (np.diff(first) > 0).sum() >= 4
        assert tuning["score"].min() < 0.95 * first[0]
    assert rises


def test_small_sparse_columns_go_in_lockstep(monkeypatch):
    rng = np.random.default_rng(0)
    X = sparse.random_array((200, 20), density=0.1, rng=rng)
    reg = fp.Regression.from_arrays(
        X, rng.poisson(np.exp(X @ np.arange(20) / 20)), family="poisson"
    )
    assert_scores_are_exact_ones(reg, monkeypatch, 1e-3)
