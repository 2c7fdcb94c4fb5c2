"""The priors inside other tools."""

import copy

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Lasso
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import priors
from fatso_pm.estimators import FATSORegressor
from fatso_pm.interop import Factory
from tests.kit.checks import assert_same_moments, nuts
from tests.kit.oracle import load, simulate


@parametrize_with_checks([FATSORegressor(), FATSORegressor("lasso", k=0.1)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_the_estimator_matches_scikit_learns_lasso():
    X, y = simulate(50, 8)
    ours = FATSORegressor("lasso", k=10, standardize=False).fit(X, y)
    theirs = Lasso(10 / 50, tol=1e-14).fit(X, y)
    assert 0 < np.count_nonzero(theirs.coef_) < 8
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-9)


def test_a_grid_search_over_a_pipeline_with_named_rules():
    data, rules = load("prostate_1996"), ["lcavol <= 0.3", c.nonnegative(["lcp", "age"])]
    steps = make_pipeline(
        SimpleImputer().set_output(transform="pandas"), FATSORegressor(constraints=rules)
    )
    grid = {"fatsoregressor__k": [0.01, 1, 100], "fatsoregressor__ratio": [1.5, 3]}
    search = GridSearchCV(
        steps, grid, cv=KFold(3, shuffle=True, random_state=0), error_score="raise"
    )
    best = search.fit(data.drop(columns="lpsa"), data.lpsa).best_estimator_[-1]
    prior = priors.fatso(k=best.k, ratio=best.ratio)
    expected = fp.Regression("lpsa ~ .", data, prior=prior, constraints=rules).find_map()
    np.testing.assert_allclose(best.coef_, expected.coef)
    assert best.coef_[0] == 0.3


def test_a_column_that_is_constant_in_a_fold():
    X, y = simulate(30, 3)
    model = FATSORegressor("lasso", k=1, constraints="x2 >= 0").fit(
        np.c_[X[:, 0], np.ones(30), X[:, 1]], y
    )
    expected = FATSORegressor("lasso", k=1, constraints="x1 >= 0").fit(X[:, :2], y)
    np.testing.assert_allclose(model.coef_, np.insert(expected.coef_, 1, 0))


@pytest.mark.slow
def test_bambi():
    import bambi as bmb

    X, y = simulate(40, 3)
    data = pd.DataFrame(X, columns=["a", "b", "d"]).assign(y=y)
    base = fp.FATSO.dist(ratio=2, scale=1)
    dist = Factory(fp.Constrained, base, "b >= d >= 0", names=["a", "b", "d"])
    term = "bmb.transformations.c(a, b, d)"
    given = {term: bmb.Prior("Constrained", dist=dist), "sigma": 2.0}
    model = bmb.Model(f"y ~ 0 + {term}", data, priors=given)
    idata = model.fit(2000, chains=2, random_seed=0, progressbar=False)
    reg = fp.Regression(
        "y ~ 0 + a + b + d",
        data,
        prior=priors.fatso(scale=1),
        constraints="b >= d >= 0",
        standardize=False,
        sigma=2,
    )
    assert_same_moments(
        idata.posterior[term], reg.sample(random_seed=0, quiet=True).posterior["beta"]
    )
    predicted = model.predict(idata, data=data[:5], inplace=False)
    assert any("mu" in predicted[group] for group in predicted.children)


@pytest.mark.slow
@pytest.mark.smoke
def test_named_dims_and_variable_factories():
    from pymc_extras.prior import Prior, VariableFactory, sample_prior

    coords = {"channel": ["tv", "radio"]}
    signs = Factory(fp.Constrained, pm.Normal.dist(), "tv >= radio >= 0", dims="channel")
    shrunk = Factory(fp.FATSO, ratio=2, scale=Prior("HalfNormal", sigma=1), dims="channel")
    assert isinstance(signs, VariableFactory)
    nested = Prior("Normal", mu=copy.deepcopy(shrunk), sigma=1, dims="channel")
    assert "variable_mu_scale" in sample_prior(nested, coords=coords, name="variable", draws=5)

    with pm.Model(coords=coords) as model:
        beta = signs.create_variable("beta", xdist=True)
        observed = pm.dims.as_xtensor(np.array([0.0, 1.0]), dims=("channel",))
        pm.dims.Normal("y", beta, 1, observed=observed)
    b = np.random.default_rng(0).normal([0, 0.5], 0.5**0.5, (100_000, 2))
    assert_same_moments(nuts(model).posterior["beta"], b[(b[:, 0] >= b[:, 1]) & (b[:, 1] >= 0)])
    np.testing.assert_allclose(fp.find_map(model)["beta"], 0.25)
