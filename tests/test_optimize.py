"""The mode of a user's own model."""

import cvxpy as cp
import numpy as np
import pymc as pm
import pytest
from scipy import optimize, stats

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import priors
from tests.kit.examples import example
from tests.kit.oracle import penalty, simulate

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "name, prior",
    [
        pytest.param("gaussian", priors.fatso(lam=1), marks=pytest.mark.smoke),
        pytest.param("gaussian", priors.fused_lasso(lam=20), marks=slow),
        pytest.param("gaussian", priors.lasso(bound=2), marks=slow),
        pytest.param("logit", priors.lasso(lam=4), marks=slow),
        pytest.param("probit", priors.elastic_net(lam=8), marks=slow),
        pytest.param("cloglog", priors.fatso(lam=1), marks=slow),
        pytest.param("log_complement", priors.lasso(lam=4), marks=slow),
        pytest.param("poisson", priors.fatso(lam=1), marks=slow),
        pytest.param("cox", priors.lasso(lam=4), marks=slow),
    ],
    ids=str,
)
def test_it_agrees_with_the_helper(name, prior):
    X, y, family = (*simulate(80, 5), name) if name == "gaussian" else example(name, 80)
    reg = fp.Regression.from_arrays(
        X,
        y,
        family=family,
        prior=prior,
        constraints=["x0 <= 0.1", "x1 >= x2"],
        sigma=2 if name == "gaussian" else None,
        other_priors={} if name == "cox" else {"Intercept": pm.Flat.dist()},
    )
    fit, mode = reg.find_map(), fp.find_map(reg.build_model())
    np.testing.assert_allclose(mode["beta"], fit.coef, atol=1e-7)
    np.testing.assert_array_equal(mode["beta"] == 0, fit.coef == 0)
    assert mode.get("Intercept", 0) == pytest.approx(fit.intercept, abs=1e-7)
    assert (mode["beta"][0] == 0.1) == ("x0 <= 0.1" in fit.binding)


def test_several_priors_and_another_likelihood_match_cvxpy():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 12))
    y = rng.poisson(np.exp(0.5 + X[:, [0, 4, 5, 8]] @ [0.5, 0.4, -0.2, 0.4]))
    with pm.Model():
        a = fp.FATSO("a", ratio=2, lam=5, shape=4)
        b = fp.Constrained("b", pm.Normal.dist(), [c.increasing(), "x3 <= 0.02"], shape=4)
        d = fp.Constrained("d", pm.Laplace.dist(0, 1 / 30), "x0 <= 0.1", shape=4)
        eta = pm.Normal("level") + X @ pm.math.concatenate([a, b, d])
        pm.Poisson("y", pm.Deterministic("rate", pm.math.exp(eta)), observed=y)
        mode = fp.find_map()
    v, level = cp.Variable(12), cp.Variable()
    term, needs = penalty(priors.fatso(), v[:4], np.ones(4))
    cost = cp.sum(cp.exp(level + X @ v)) - y @ (level + X @ v) + 5 * term + 30 * cp.norm1(v[8:])
    cost += (cp.sum_squares(v[4:8]) + level**2) / 2
    rules = [cp.diff(v[4:8]) >= 0, v[7] <= 0.02, v[8] <= 0.1]
    cp.Problem(cp.Minimize(cost), needs + rules).solve(
        "CLARABEL", tol_gap_abs=1e-11, tol_gap_rel=1e-11, tol_feas=1e-11
    )
    found = np.r_[mode["a"], mode["b"], mode["d"]]
    np.testing.assert_allclose(found, v.value, atol=1e-5)
    np.testing.assert_array_equal(found == 0, np.abs(v.value) < 1e-6)
    assert (mode["a"] == 0).any() and (mode["d"] == 0).any()
    assert mode["d"][0] == 0.1 and mode["b"][0] == mode["b"][1]
    np.testing.assert_allclose(mode["rate"], np.exp(mode["level"] + X @ found))


@slow
def test_a_model_that_is_not_log_concave():
    rng = np.random.default_rng(0)
    t = np.linspace(0, 5, 60)
    y = 2 * np.exp(-0.7 * t) + 0.1 * rng.standard_t(4, 60)
    with pm.Model() as model:
        b = fp.Constrained("b", pm.Normal.dist(0, 3), ["x0 <= 1.5", "x1 >= 0"], shape=2)
        sigma = pm.HalfNormal("sigma")
        pm.StudentT("y", nu=4, mu=b[0] * pm.math.exp(-b[1] * t), sigma=sigma, observed=y)

    def cost(x):
        fit = stats.t.logpdf(y, 4, x[0] * np.exp(-x[1] * t), x[2]).sum()
        return x[:2] @ x[:2] / 18 + x[2] ** 2 / 2 - fit

    bounds = [(None, 1.5), (0, None), (0.01, None)]
    best = optimize.minimize(cost, [1, 1, 1], bounds=bounds, tol=1e-14).x
    mode = fp.find_map(model)
    np.testing.assert_allclose([*mode["b"], mode["sigma"]], best, atol=1e-6)
    assert mode["b"][0] == 1.5


@slow
def test_a_concave_matrix():
    with pm.Model():
        rule = c.negative_semidefinite([["x0", "x2"], ["x2", "x1"]])
        b = fp.Constrained("b", pm.Flat.dist(), rule, shape=3)
        pm.Normal("y", b, 1, observed=[-1, -1, 2])
        np.testing.assert_allclose(fp.find_map()["b"], np.array([-4, -4, 4]) / 3, atol=1e-8)


def test_a_hyperprior_that_collapses_the_mode():
    with pm.Model():
        data = pm.Data("data", [0.5, -0.2, 0.1, 0.3])
        b = fp.FATSO("b", ratio=2, scale=pm.HalfNormal("scale", 5), shape=4)
        pm.Normal("y", b, 1, observed=data)
        with pytest.raises(ValueError, match="collapses to zero.*'scale'"):
            fp.find_map()
        pm.set_data({"data": [20, -15, 0.01, 0.03]})
        with pytest.warns(UserWarning, match="local mode"):
            assert (fp.find_map()["b"] == 0).tolist() == [False, False, True, True]


@slow
def test_it_raises_rather_than_return_a_wrong_point():
    x = np.linspace(-1, 1, 10)
    with pm.Model(), pytest.raises(ValueError, match="keeps rising as 'b' grows"):
        b = fp.Constrained("b", pm.Flat.dist(), "x0 >= 0", shape=1)
        pm.Bernoulli("y", logit_p=b[0] * x, observed=x > 0)
        fp.find_map()
    with pm.Model(), pytest.raises(fp.ConvergenceError, match="wall"):
        b = pm.Normal("b", initval=2)
        pm.Potential("wall", pm.math.switch(b > 1, 0, -np.inf))
        fp.find_map()


def test_refusals():
    with pm.Model(), pytest.raises(ValueError, match="discrete"):
        pm.Poisson("k", 1)
        fp.find_map()
    with pm.Model(), pytest.raises(ValueError, match="limited to 2,000"):
        fp.FATSO("b", ratio=2, scale=1, shape=5000)
        fp.find_map()
