"""`tune(max_selected=)`, against scikit-learn's path and against brute force."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Lasso, lars_path
from sklearn.model_selection import KFold

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import priors
from tests.kit.examples import NAMES, example
from tests.kit.oracle import assert_as_good_as_cvxpy, simulate

arrays = fp.Regression.from_arrays
X, Y = simulate(60, 8)


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_a_lasso_stops_just_before_the_next_term_enters(limit):
    knots, _, coefs = lars_path((X - X.mean(0)) / X.std(0), Y - Y.mean(), method="lasso")
    fit = arrays(X, Y, prior=priors.lasso()).tune("aic", max_selected=limit)
    assert fit.selected == [f"x{j}" for j in np.flatnonzero(coefs[:, limit])]
    # The grid's step is a fifth, and six bisections divide that by 64.
    assert 1 <= fit.k / (len(Y) * knots[limit]) < 1.004


def test_the_scores_are_those_of_the_small_fits_on_the_given_folds():
    folds, values = KFold(4), [70, 30, 15, 5, 1]
    expected = {}
    for k in values:

        def lasso(rows, k=k):
            model = Lasso(k / len(Y), tol=1e-12).fit(X[rows] / X[rows].std(0), Y[rows])
            return model.coef_ / X[rows].std(0), model.intercept_

        if np.count_nonzero(lasso(slice(None))[0]) <= 3:
            fits = [(test, *lasso(train)) for train, test in folds.split(X)]
            expected[k] = sum(((Y[test] - X[test] @ b - a) ** 2).sum() for test, b, a in fits) / 60
    assert 1 < len(expected) < len(values)
    fit = arrays(X, Y, prior=priors.lasso()).tune(values=values, folds=folds, max_selected=3)
    assert fit.tuning["score"].to_dict() == pytest.approx(expected)
    assert fit.k == min(expected, key=expected.get)


@pytest.mark.parametrize("limit", [0, 1, 3, 10])
def test_fatso_reaches_sizes_that_its_own_ratio_cannot(limit):
    Z, y = simulate(50, 120, correlation=0.8)
    reg = arrays(Z, y)
    assert reg.path().table["selected"].min() > 3
    fit = reg.tune(max_selected=limit)
    assert min(limit, 1) <= len(fit.selected) <= limit and fit.tuning["terms"].max() == limit
    best = fit.tuning.reset_index().sort_values("score").iloc[0]
    assert (fit.k, fit.prior.ratio) == (best["k"], best["ratio"])
    if limit:
        assert fit.tuning["ratio"].nunique() > 1
        assert_as_good_as_cvxpy(Z, y, fit.prior, fit, lambda b, b0: [])


def test_a_limit_that_does_not_bind_is_no_worse_than_plain_tuning():
    reg = arrays(X, Y)
    plain, limited = reg.tune(), reg.tune(max_selected=8)
    assert limited.tuning["score"].min() <= plain.tuning["score"].min()
    at_two = limited.tuning.query("ratio == 2")["score"]
    assert_allclose(at_two, plain.tuning["score"][at_two.index])


@pytest.mark.parametrize(
    "prior, options",
    [
        (priors.fatso(m=2, lam=3), {}),
        (priors.fatso(), {"over": "m", "values": [1.001, 1.1, 4]}),
        (priors.fatso(k=0.01), {"over": "ratio"}),
        (priors.fatso(ratio=1.1), {"values": [1, 0.01, 1e-5]}),
        (priors.fatso(), {"method": "bic"}),
        (priors.lasso(weights="adaptive"), {"method": "gcv"}),
        (priors.lasso(), {"over": "bound"}),
        (priors.lasso(bound=9), {}),
        (priors.elastic_net(), {}),
        (priors.fused_lasso(l1_ratio=0.9), {}),
    ],
    ids=str,
)
def test_every_prior_gives_a_small_mode_of_the_prior_that_it_names(prior, options):
    fit = arrays(X, Y, prior=prior).tune(max_selected=2, **options)
    assert 0 < len(fit.selected) <= 2
    assert_allclose(arrays(X, Y, prior=fit.prior).find_map().coef, fit.coef, atol=1e-8)


@pytest.mark.parametrize("name", [*NAMES, "negative_binomial"])
def test_every_family_under_a_rule(name):
    Z, y, family = example("poisson" if name == "negative_binomial" else name, 200)
    family = name if name == "negative_binomial" else family
    reg = arrays(Z, y, family=family, prior=priors.lasso(), constraints="x1 >= 0")
    assert reg.tune("aic", max_selected=1).selected == ["x0"]


def test_a_factor_or_a_spline_counts_once():
    data = pd.DataFrame({"a": X[:, 0], "t": np.linspace(0, 6, 60), "g": list("uvwx") * 15})
    data["y"] = Y + 9 * np.sin(data["t"]) + np.tile([0, 9, -9, 6], 15)
    reg = fp.Regression("y ~ a + bs(t, df=5) + g", data, prior=priors.lasso())
    fit = reg.tune(max_selected=2)
    assert fit.selected_terms == ["bs(t, df=5)", "g"] and len(fit.selected) > 4
    assert "in 2 of 3 terms" in repr(fit)
    assert fit.coef["a"] == 0 != reg.tune().coef["a"]
    assert arrays(X, Y).find_map().selected_terms == arrays(X, Y).find_map().selected


def test_a_table_gives_the_small_model_of_its_long_form():
    weights = 1 + np.arange(60) % 3
    table = arrays(X, Y, weights=weights).tune(max_selected=2)
    long = arrays(np.repeat(X, weights, 0), np.repeat(Y, weights)).tune(max_selected=2)
    assert table.prior.ratio == long.prior.ratio
    assert_allclose(table.coef, long.coef, rtol=1e-6)


def test_the_one_standard_error_rule_takes_the_fewest_terms():
    fit = arrays(X, Y).tune(max_selected=8, rule="1se")
    best = fit.tuning.iloc[fit.tuning["score"].argmin()]
    close = fit.tuning[fit.tuning["score"] <= best["score"] + best["se"]]
    assert len(fit.selected) == close["terms"].min() < best["terms"]


def test_the_limit_is_stored_printed_and_kept_by_retuning():
    reg = arrays(X, Y, prior=priors.lasso())
    original = reg.tune(max_selected=np.int64(2))
    fit = pickle.loads(pickle.dumps(original))
    pd.testing.assert_frame_equal(fit.tuning, original.tuning)
    assert "max_selected=2" in repr(fit)
    draws = reg.bootstrap(10, fit=fit, retune=True, random_seed=0).draws
    assert (draws.drop(columns="Intercept") != 0).sum(axis=1).max() == 2


def test_an_estimate():
    reg = fp.Regression.from_estimate([9, 5, 7, 0.1], np.eye(4))
    assert reg.tune("aic", max_selected=2).selected == ["x0", "x2"]


@pytest.mark.parametrize("reg", [arrays(X, Y, prior=priors.ridge()), arrays(X[:, [0, 0, 1]], Y)])
def test_an_empty_model_that_had_no_rival_says_so(reg):
    with pytest.warns(UserWarning, match="empty model was the only fit") as caught:
        assert not reg.tune(max_selected=1).selected
    assert caught[0].filename == __file__


def test_signals_that_nearly_tie_are_told_apart():
    Z = np.c_[X[:, 0], X[:, 0] + 1e-4 * Y, X[:, 1]]
    assert arrays(Z, Y).tune(max_selected=1).selected == ["x1"]


@pytest.mark.parametrize("prior", [priors.fatso(), priors.lasso()], ids=repr)
def test_a_vertex_that_the_penalty_picks_is_no_selection(prior):
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(200, 4)) * [1, 1, 1, 0.8]
    y = Z @ [0.7, 0.3, 0, 0] + 0.3 * rng.normal(size=200)
    reg = arrays(Z, y, prior=prior, constraints=c.simplex())
    assert arrays(Z, y, prior=priors.lasso(k=1e6), constraints=c.simplex()).find_map().coef["x3"]
    with pytest.raises(ValueError, match="No fit that was tried has at most 1"):
        reg.tune(max_selected=1)
    assert np.mean((y - reg.tune(max_selected=3).predict()) ** 2) < y.var()
    # A term that a rule itself keeps from zero is no such accident.
    assert arrays(Z, y, prior=prior, constraints="x3 >= 1").tune(max_selected=1).selected == ["x3"]


@pytest.mark.parametrize(
    "options, limit, message",
    [
        ({"unpenalized": ["x0", "x1", "x2"]}, 2, "at most 2 terms; the smallest has 3"),
        ({"constraints": c.bounds(lower=0.1)}, 7, "the smallest has 8"),
        ({"prior": priors.flat()}, 2, "nothing to vary"),
        ({}, -1, "max_selected must be a whole number"),
        ({}, 2.5, "max_selected must be a whole number"),
    ],
)
def test_bad_input(options, limit, message):
    with pytest.raises(ValueError, match=message):
        arrays(X, Y, **options).tune(max_selected=limit)
