"""Unconstrained and box-constrained modes."""

import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from scipy import optimize, sparse
from sklearn.linear_model import ElasticNet

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import geometry, priors
from tests.kit.oracle import load, simulate, solve

fit_arrays = lambda X, y, **rest: fp.Regression.from_arrays(X, y, **rest).find_map()  # noqa: E731


def k_for(weight, ratio, p):
    return weight * (ratio - 1) ** 2 / (2 * (ratio**2 - 1 + p))


def equivalent_net(u, k, ratio):
    """The elastic net with the same optimality conditions, from the paper's alpha."""
    p, kappa = len(u), ratio**2 - 1
    root = np.sqrt(np.abs(u).sum() ** 2 + kappa * u @ u)
    alpha = (np.abs(u).sum() + root) / kappa
    l2 = 2 * k * (kappa + p) * alpha / root
    return alpha * l2, l2


def assert_optimal(X, y, fit, l1, l2):
    u, Z = fit.coef.to_numpy() * X.std(0), (X - X.mean(0)) / X.std(0)
    pull = Z.T @ (y - fit.predict(X)) - l2 * u
    np.testing.assert_allclose(pull[u != 0], l1 * np.sign(u[u != 0]), atol=1e-8 * len(y))
    assert (np.abs(pull[u == 0]) <= l1 + 1e-8 * len(y)).all()


@pytest.mark.smoke
@pytest.mark.parametrize("ratio", [1.001, 1.2, 2, 10, 1000])
@pytest.mark.parametrize("shape", ["tall", "wide", "duplicated"])
def test_fatso_matches_cvxpy_and_the_equivalent_elastic_net(ratio, shape):
    X, y = simulate(*{"tall": (60, 10), "wide": (25, 60), "duplicated": (30, 12)}[shape])
    if shape == "duplicated":
        X[:, 5] = X[:, 0]
    n, p = X.shape
    prior = priors.fatso(ratio=ratio, k=k_for(0.1 * n, ratio, p))
    fit = fit_arrays(X, y, prior=prior)
    assert fit.selected and (ratio > 5 or len(fit.selected) < p)
    if shape == "duplicated":
        assert fit.coef.iloc[0] == pytest.approx(fit.coef.iloc[5], abs=1e-9)
    np.testing.assert_allclose(fit.coef, solve(X, y, prior)[0], atol=1e-6)

    u = fit.coef.to_numpy() * X.std(0)
    l1, l2 = equivalent_net(u, prior.k, ratio)
    net = ElasticNet((l1 + l2) / n, l1_ratio=l1 / (l1 + l2), tol=1e-15, max_iter=10**6)
    net.fit(X / X.std(0), y)
    np.testing.assert_allclose(u, net.coef_, atol=1e-8)
    assert list(u == 0) == list(net.coef_ == 0)
    assert fit.threshold == pytest.approx(l1)


def test_the_penalty_is_the_papers_formula():
    X, y = simulate(30, 3)
    Z, rho = (X - X.mean(0)) / np.linalg.norm(X - X.mean(0), axis=0), 1.5

    def objective(u):
        a = 3 * (1 - rho**2)
        alpha = (-2 * np.abs(u).sum() - np.sqrt(4 * np.abs(u).sum() ** 2 - 4 * a * u @ u)) / (2 * a)
        return ((y - y.mean() - Z @ u) ** 2).sum() / (2 * 0.7**2) + 0.02 * (
            (np.abs(u) + alpha) ** 2
        ).sum()

    best = optimize.minimize(objective, np.ones(3), method="Nelder-Mead", tol=1e-12).x
    fit = fit_arrays(X, y, prior=priors.fatso(rho=rho, lam=0.02), sigma=0.7, standardize="norm")
    np.testing.assert_allclose(fit.coef * X.std(0) * np.sqrt(30), best, atol=1e-5)


@pytest.mark.parametrize(
    "prior",
    [priors.fatso(ratio=300, k=1), priors.ridge(k=5), priors.elastic_net(k=0.3, l1_ratio=0.005)],
)
def test_supports_too_large_for_a_gram_matrix(prior):
    X, y = simulate(30, 2500)
    fit = fit_arrays(X, y, prior=prior)
    assert len(fit.selected) > 700
    u, share = fit.coef.to_numpy() * X.std(0), getattr(prior, "l1_ratio", 0)
    fatso = prior.name == "fatso"
    net = equivalent_net(u, 1, 300) if fatso else (prior.k * share, prior.k * (1 - share))
    assert_optimal(X, y, fit, *net)
    assert 20 < fit.df < 30


@pytest.mark.parametrize("seed", range(4))
def test_working_sets_reach_the_optimum(seed):
    X, y = simulate(60, 700, seed, correlation=0.8)
    for k in (10, 1, 0.01):
        assert_optimal(X, y, fit_arrays(X, y, prior=priors.lasso(k=k)), k, 0)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("rules", [(), c.nonnegative(), "x0 + x1 == 0"])
def test_sparse_input_gives_the_dense_answer(intercept, rules):
    X, y = simulate(80, 300)
    X *= np.random.default_rng(1).random(X.shape) < 0.2
    options = dict(prior=priors.fatso(k=0.02), intercept=intercept, constraints=rules)
    dense, thin = fit_arrays(X, y, **options), fit_arrays(sparse.csr_array(X), y, **options)
    assert dense.selected == thin.selected != []
    np.testing.assert_allclose(thin.coef, dense.coef, atol=1e-9)
    np.testing.assert_allclose(thin.predict(sparse.coo_array(X)), dense.predict(X), atol=1e-9)


@pytest.mark.parametrize("standardize", [True, "norm", False])
def test_a_weight_of_two_is_that_row_twice(standardize):
    X, y = simulate(30, 6)
    weights = np.random.default_rng(0).integers(0, 4, 30)
    options = dict(prior=priors.fatso(scale=0.4), standardize=standardize)
    weighted = fit_arrays(X, y, weights=weights, **options)
    repeated = fit_arrays(X.repeat(weights, 0), y.repeat(weights), **options)
    np.testing.assert_allclose(weighted.coef, repeated.coef, atol=1e-9)
    assert weighted.sigma == pytest.approx(repeated.sigma)


def test_offset_unpenalized_and_no_intercept():
    X, y = simulate(40, 5)
    offset, prior = np.linspace(0, 2, 40), priors.lasso(k=15)
    fit = fit_arrays(X, y, prior=prior, offset=offset, unpenalized=["x4"], intercept=False)
    scale = np.sqrt((X**2).mean(0)) * [1, 1, 1, 1, 0]
    expected = solve(X, y - offset, prior, scale=scale, intercept=False)[0]
    np.testing.assert_allclose(fit.coef, expected, atol=1e-7)
    assert fit.intercept == 0 and "x4" in fit.selected and len(fit.selected) < 5


def test_spellings_of_the_strength_agree():
    X, y = simulate(40, 5)
    lam = geometry.scale_to_lam(0.3, ratio=2, p=5)
    spellings = [dict(scale=0.3), dict(lam=lam), dict(k=lam * 4)]
    fits = [fit_arrays(X, y, prior=priors.fatso(**s), sigma=2) for s in spellings]
    for fit in fits[1:]:
        np.testing.assert_allclose(fit.coef, fits[0].coef, atol=1e-12)


@pytest.mark.parametrize("lam", [1, 18, 20, 22, 60])
def test_the_joint_mode_is_the_best_over_sigma(lam):
    X, y = simulate(20, 4, noise=0.05)

    def profile(sigma):
        fit = fit_arrays(X, y, prior=priors.lasso(lam=lam / 2), sigma=sigma)
        rss = ((y - fit.predict()) ** 2).sum()
        return (
            20 * np.log(sigma) + rss / (2 * sigma**2) + lam / 2 * np.abs(fit.coef * X.std(0)).sum()
        )

    fit = fit_arrays(X, y, prior=priors.lasso(lam=lam / 2))
    assert profile(fit.sigma) <= min(map(profile, np.geomspace(0.01, 5, 80))) + 1e-9


def test_a_joint_mode_that_collapses_is_refused():
    with pytest.raises(ValueError, match="sigma = 0.*`k`"):
        fit_arrays(*simulate(10, 20), prior=priors.fatso(scale=1))


def test_flat_prior_without_a_single_mode():
    X, y = simulate(10, 20)
    with pytest.raises(ValueError, match="cannot be estimated from 10 rows"):
        fit_arrays(X, y, prior=priors.flat())
    with pytest.raises(ValueError, match="'x0', 'x3' are collinear|'x3', 'x0' are collinear"):
        fit_arrays(np.c_[X[:, :3], 2 * X[:, 0]], y, prior=priors.flat())


def test_a_missing_strength_is_cross_validated_repeatably():
    fits = [fp.Regression("lpsa ~ .", load("prostate_1996")).find_map() for _ in range(2)]
    assert fits[0].coef.equals(fits[1].coef)
    assert fits[0].prior.k == fits[0].tuning["score"].idxmin()
    assert "cross-validation" in repr(fits[0])


def test_a_mode_does_not_import_pymc():
    script = """
import sys
import time, fatso_pm as fp
data = {"x": [0, 1, 2, 4, 3, 7], "z": [1, 0, 0, 1, 5, 2], "y": [1, 3, 5, 7, 6, 9]}
reg = fp.Regression("y ~ .", data, constraints="x >= z")
repr(reg), repr(reg.find_map())
assert not {"pymc", "pytensor", "arviz", "matplotlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


LONG_SOLVE = """
import numpy as np, fatso_pm as fp
def solve(n, p):
    X = np.random.default_rng(0).normal(size=(n, p + 1))
    options = dict(prior=fp.priors.lasso(k=1e-3), constraints=fp.constraints.total(equals=0))
    reg = fp.Regression.from_arrays(X[:, 1:], X[:, 0], **options)
    print(n, flush=True)
    reg.find_map()
solve(20, 30)
solve(4000, 4000)
"""


@pytest.mark.slow
def test_ctrl_c_stops_a_long_solve():
    def listen():
        signal.signal(signal.SIGINT, signal.default_int_handler)

    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=listen)
    with subprocess.Popen([sys.executable, "-c", LONG_SOLVE], **pipes) as process:
        try:
            assert [process.stdout.readline() for _ in range(2)] == ["20\n", "4000\n"]
            time.sleep(5)
            process.send_signal(signal.SIGINT)
            error = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert "KeyboardInterrupt" in error and "polyhedral.py" in error
