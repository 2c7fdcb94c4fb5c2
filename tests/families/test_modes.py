"""Modes beyond least squares."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import sparse, special

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import families, priors
from tests.kit.examples import NAMES, example, random_problem
from tests.kit.oracle import assert_as_good_as_cvxpy, load, simulate

arrays = fp.Regression.from_arrays


@pytest.mark.parametrize("seed", [*range(60), 1228])
def test_random_problems_match_cvxpy(seed):
    X, y, prior, rules, oracle = random_problem(seed)
    rng, kind = np.random.default_rng(seed), seed % 3
    X = X / 3
    if kind == 0:
        y, family = np.r_[0, 1, y[2:] > 1], "binomial"
    elif kind == 1:
        y, family = 1 + rng.poisson(np.exp(y / 4)), "poisson"
    else:
        y, family = y.round(seed % 2), families.quantile(0.3)
    losses = [
        lambda eta: cp.sum(cp.logistic(eta) - cp.multiply(y, eta)),
        lambda eta: cp.sum(cp.exp(eta) - cp.multiply(y, eta)),
        lambda eta: cp.sum(cp.maximum(0.3 * (y - eta), -0.7 * (y - eta))),
    ]
    fit = arrays(X, y, prior=prior, constraints=rules, family=family).find_map()
    assert_as_good_as_cvxpy(X, y, prior, fit, oracle, losses[kind])


@pytest.mark.filterwarnings("ignore:The LogC link")
@pytest.mark.parametrize("link", NAMES[:4])
def test_links_match_statsmodels(link):
    X, y, family = example(link)
    links = sm.families.links
    theirs = {
        "logit": links.Logit,
        "probit": links.Probit,
        "cloglog": links.CLogLog,
        "log_complement": links.LogC,
    }
    model = sm.GLM(
        np.c_[y, 4 - y],
        np.c_[X, np.ones(80)],
        sm.families.Binomial(theirs[link](), check_link=False),
    )
    expected = model.fit(start_params=[0, 0, 0, 0, -1], tol=1e-13)
    fit = arrays(X, y, prior=priors.flat(), family=family).find_map()
    np.testing.assert_allclose([*fit.coef, fit.intercept], expected.params, atol=1e-6)
    np.testing.assert_allclose(fit.predict(X), expected.predict(), atol=1e-6)


def test_log_complement_keeps_probabilities_valid():
    x, y = np.arange(5.0)[:, None], np.array([0, 0, 0, 4, 9])
    fit = arrays(
        x, y, prior=priors.flat(), family=families.binomial([10] * 5, "log_complement")
    ).find_map()
    b, b0 = cp.Variable(), cp.Variable()
    eta = b0 + b * x[:, 0]
    cp.Problem(cp.Maximize(y[3:] @ cp.log(1 - cp.exp(eta[3:])) + (10 - y) @ eta), [eta <= 0]).solve(
        "CLARABEL"
    )
    assert (fit.coef.item(), fit.intercept) == (pytest.approx(b.value, abs=1e-4), 0)


@pytest.mark.parametrize("name", NAMES)
def test_weights_count_rows(name):
    X, y, family = example(name)
    weights, extra = np.arange(80) % 3 + 1, next(iter(family.columns.values()), None)
    repeated = family
    if extra is not None:
        repeated = (
            families.cox(extra.repeat(weights))
            if name == "cox"
            else families.binomial(extra.repeat(weights), name)
        )
    options = dict(prior=priors.fatso(k=0.1), constraints="x3 >= x0")
    first = arrays(X, y, family=family, weights=weights, **options).find_map()
    second = arrays(X.repeat(weights, 0), y.repeat(weights), family=repeated, **options).find_map()
    np.testing.assert_allclose(first.coef, second.coef, atol=1e-8)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "prior", [priors.fatso(), priors.lasso(weights="adaptive"), priors.fused_lasso()], ids=repr
)
def test_the_workflow(name, prior):
    X, y, family = example(name, 200)
    reg = arrays(X, y, family=family, prior=prior, constraints=["x2 >= 0", "x0 + x1 <= 0.4"])
    fit, path = reg.find_map(), reg.path()
    assert abs(fit.coef["x0"] - 0.85) < 0.5 and fit.optimality < 1e-8 and fit.sigma is None
    assert path.table["loss"].is_monotonic_decreasing or path.table["loss"].diff().max() < 1e-9
    assert "x0" in reg.tune("bic").selected
    assert reg.bootstrap(10, random_seed=0).frequency["x0"] == 1


@pytest.mark.parametrize("name", ["logit", "cox", "quantile"])
def test_curved_rules_agree_with_each_other(name):
    X, y, family = example(name, 60)
    cone = c.positive_semidefinite([["0.5 + x0", "x1"], ["x1", "0.5 - x0"]])
    disc = c.nonlinear(lambda b: b[0] ** 2 + b[1] ** 2 - 0.25, convex=True)
    fits = [
        arrays(X, y, family=family, prior=priors.lasso(k=2), constraints=r).find_map()
        for r in (cone, disc)
    ]
    np.testing.assert_allclose(fits[0].coef, fits[1].coef, atol=1e-7)
    assert fits[0].coef[:2].pow(2).sum() == pytest.approx(0.25)


def test_cross_validated_deviance_matches_refits():
    X, y, _ = example("poisson")
    offset = np.linspace(0, 1, 80)
    folds = [(np.arange(40), np.arange(40, 80)), (np.arange(40, 80), np.arange(40))]
    fit = arrays(X, y, family="poisson", offset=offset, prior=priors.lasso()).tune(
        values=[4], folds=folds
    )
    deviance = 0
    for train, test in folds:
        part = arrays(
            X[train], y[train], family="poisson", offset=offset[train], prior=priors.lasso(k=2)
        )
        deviance += (
            2 * special.kl_div(y[test], part.find_map().predict(X[test], offset=offset[test])).sum()
        )
    assert fit.tuning["score"].item() == pytest.approx(deviance / 80)


@pytest.mark.parametrize("name", NAMES)
def test_the_least_squares_approximation_approaches_the_mode(name):
    def gap(n):
        gaps = []
        for seed in range(12):
            X, y, family = example(name, n, seed)
            reg = arrays(
                X, y, family=family, prior=priors.lasso(k=n**0.5 / 2), constraints="x2 >= 0"
            )
            gaps.append(np.abs(reg.find_map(approximate=True).coef - reg.find_map().coef).max())
        return np.mean(gaps)

    # Faster than the estimate's own error, which falls only fivefold.
    assert 0 < gap(2500) < gap(100) / 5


def test_an_estimate_from_statsmodels_gives_the_approximation():
    data = load("birthwt").drop(columns="bwt")
    theirs = sm.Logit.from_formula("low ~ " + " + ".join(data.columns[1:]), data).fit(disp=0)
    options = dict(prior=priors.lasso(k=3), constraints="smoke >= ht")
    estimate = fp.Regression.from_estimate(
        theirs.params, theirs.cov_params(), unpenalized="Intercept", **options
    )
    fit = fp.Regression("low ~ .", data, family="binomial", standardize=False, **options).find_map(
        approximate=True
    )
    np.testing.assert_allclose(estimate.find_map().coef, [fit.intercept, *fit.coef], atol=1e-7)


@pytest.mark.parametrize("link", NAMES[:3])
@pytest.mark.parametrize("quasi", [False, True])
def test_separation(link, quasi):
    X, _ = simulate(40, 3)
    y = X[:, 1] > X[:, 1].mean()
    if quasi:
        X[:, 1], y = np.arange(40) < 5, (np.arange(40) < 5) | (np.arange(40) % 2 == 0)
    options = dict(family=families.binomial(link=link))
    for hopeless in (dict(prior=priors.flat()), dict(unpenalized="x1", prior=priors.lasso(k=1))):
        with pytest.raises(ValueError, match="separated along .*'x1'"):
            arrays(X, y, **options, **hopeless).find_map()
    with pytest.raises(ValueError, match="approximation starts from"):
        arrays(X, y, **options).find_map(approximate=True)
    assert arrays(X, y, **options).find_map().coef["x1"] > 0
    assert (
        arrays(X, y, prior=priors.flat(), constraints="x1 <= 2", **options).find_map().coef["x1"]
        == 2
    )


def test_responses_without_an_estimate():
    X, _ = simulate(20, 2)
    with pytest.raises(ValueError, match="counts are all zero"):
        arrays(X, np.zeros(20), family="poisson").find_map()
    with pytest.raises(ValueError, match="no events"):
        arrays(X, np.zeros(20), family="binomial").find_map()
    with pytest.raises(ValueError, match="no events"):
        arrays(X, np.arange(20), family=families.cox(np.zeros(20)))
    with pytest.raises(ValueError, match="separated"):
        arrays(
            X, X[:, 0].argsort().argsort(), family=families.cox(np.ones(20)), prior=priors.flat()
        ).find_map()
    with pytest.raises(ValueError, match="separated along 'x0'"):
        arrays(
            np.arange(20)[:, None] < 5, np.arange(20) >= 5, family="poisson", prior=priors.flat()
        ).find_map()


def test_two_labels():
    X, y = simulate(40, 2)
    labels = np.where(y > 1, "yes", "no")
    fits = [
        arrays(X, response, family="binomial", prior=priors.ridge(k=1)).find_map()
        for response in (y > 1, 1 * (y > 1), labels, pd.Categorical(labels, ["yes", "no"]))
    ]
    assert [fit.event for fit in fits] == [1, 1, "yes", "no"] and "Event: yes" in repr(fits[2])
    np.testing.assert_allclose([fit.coef for fit in fits], np.outer([1, 1, 1, -1], fits[0].coef))


def test_cox_predicts_relative_risk_and_dot_skips_the_event():
    data = load("veteran")
    fit = fp.Regression("time ~ .", data, family=families.cox(event="status")).find_map()
    assert "status" not in fit.coef and fit.intercept == 0
    centred = data[fit.coef.index] - data[fit.coef.index].mean()
    np.testing.assert_allclose(fit.predict(data), np.exp(centred @ fit.coef))


@pytest.mark.parametrize("name", ["logit", "cox", "quantile"])
def test_sparse_input(name):
    X, y, family = example(name)
    X *= X > 0
    fits = [
        arrays(A, y, family=family, prior=priors.fatso(k=0.05)).find_map()
        for A in (X, sparse.csc_array(X))
    ]
    np.testing.assert_allclose(fits[0].coef, fits[1].coef, atol=1e-8)


def test_bounds_on_predicted_probabilities():
    X, y, family = example("logit")
    fit = arrays(
        X, y, family=family, prior=priors.flat(), constraints=c.predictions(X, 0.3, 0.6)
    ).find_map()
    assert (fit.predict().min(), fit.predict().max()) == pytest.approx((0.3, 0.6))


@pytest.mark.parametrize("event, other", [("Deceased", "Living"), ("event", "no event"), (2, 1)])
def test_cox_finds_the_event_among_two_labels(event, other):
    data, options = load("veteran"), dict(family=families.cox("status"), prior=priors.flat())

    def fit(labels):
        renamed = data.assign(status=data.status.map(labels))
        return fp.Regression("time ~ karno", renamed, **options).find_map()

    assert fit({1: event, 0: other}).coef.equals(fit({1: 1, 0: 0}).coef)
    with pytest.raises(ValueError, match="Cannot tell which"):
        fit({1: "A", 0: "B"})
