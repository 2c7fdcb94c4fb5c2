"""Bayes factors against closed forms, quadrature and plain counting."""

import math
import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import integrate, special, stats

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import families, priors
from fatso_pm.posterior.evidence import masses
from fatso_pm.posterior.evidence.bridge import log_integral, log_mean
from tests.kit.checks import SIGMAS
from tests.kit.oracle import load, simulate

UNIT_RIDGE = priors.ridge(lam=1)


def estimate(coef, rules, prior=UNIT_RIDGE, **options):
    """Under the unit ridge, each posterior is N(coef / 2, 1 / 2)."""
    reg = fp.Regression.from_estimate(
        coef, np.eye(len(coef)), prior=prior, constraints=rules, **options
    )
    return reg.bayes_factors(random_seed=0)


def assert_row(row, prior, posterior):
    assert row["mcse"] < 0.04
    found = np.log(row[["prior_mass", "posterior_mass", "bayes_factor"]].to_numpy(float))
    expected = np.log([prior, posterior, posterior / prior])
    np.testing.assert_allclose(found, expected, atol=min(0.1, SIGMAS * row["mcse"]))


def test_bridge_sampling_is_within_its_error():
    rng, scores = np.random.default_rng(0), []
    for _ in range(30):
        logs = np.log(rng.gamma(1.5, size=(4, 400, 3)))
        found = log_integral(lambda x: (1.5 * x - np.exp(x)).sum(), logs, rng)
        scores.append((found.log - 3 * special.gammaln(1.5)) / found.error)
    assert abs(np.mean(scores)) < 0.7 and 0.6 < np.std(scores) < 1.5


@pytest.mark.smoke
def test_half_spaces_however_far():
    table = estimate([-10, 10, 1], ["x0 >= 0", "x1 >= 0", "x2 >= 3"])
    assert list(table.index) == ["x0 >= 0", "x1 >= 0", "x2 >= 3", "all"]
    assert list(table) == "prior_mass posterior_mass bayes_factor against_complement mcse".split()
    before = [0.5, 0.5, stats.norm.sf(3)]
    after = stats.norm([-5, 5, 0.5], 0.5**0.5).sf([0, 0, 3])
    for i in range(3):
        assert_row(table.iloc[i], before[i], after[i])
    assert_row(table.loc["all"], np.prod(before), after.prod())
    odds = [after[0], 1 / after[0], after[2] / (1 - after[2]) * (1 - before[2]) / before[2]]
    np.testing.assert_allclose(table["against_complement"][:3], odds, rtol=0.05)


def test_a_small_complement_joins_what_lies_beyond_each_wall():
    table = estimate([7, 7, 7.5], c.nonnegative())
    inside = stats.norm([3.5, 3.5, 3.75], 0.5**0.5).logsf(0).sum()
    expected = 7 * np.exp(inside) / -np.expm1(inside)
    assert table.loc["all", "against_complement"] == pytest.approx(expected, rel=0.05)


def test_rules_that_no_draw_breaks():
    table = estimate([1000, 0], ["x0 >= 0", "x1 <= 1e6"])
    assert table.loc["x0 >= 0", "against_complement"] == np.inf
    assert table.loc["x1 <= 1e6", "bayes_factor"] == 1
    assert np.isnan(table.loc["x1 <= 1e6", "against_complement"])


def ordered_mass(means, sd):
    """Integrate independent normals over an order, one coefficient after another."""
    grid, below = np.linspace(-12, 12, 20_001), 1.0
    for mean in means:
        density = below * stats.norm.pdf(grid, mean, sd)
        below = integrate.cumulative_trapezoid(density, grid, initial=0)
    return below[-1]


@pytest.mark.parametrize("slope", [0.5, -1.0])
@pytest.mark.slow
def test_an_order_on_nine_coefficients(slope):
    coef = slope * np.arange(-4, 5)
    row = estimate(coef, c.increasing()).loc["increasing()"]
    assert_row(row, 1 / math.factorial(9), ordered_mass(coef / 2, 0.5**0.5))


@pytest.mark.parametrize(
    "prior",
    [priors.fatso(), priors.lasso(k=2), priors.elastic_net(), priors.elastic_net(k=2)],
    ids=repr,
)
@pytest.mark.slow
def test_every_exchangeable_prior_gives_an_order_the_same_mass(prior):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 9))
    y = X @ np.arange(9) / 4 + rng.normal(size=100)
    options = dict(prior=prior, constraints=c.increasing(), standardize=False)
    row = fp.Regression.from_arrays(X, y, **options).bayes_factors(random_seed=0).loc["all"]
    assert abs(np.log(row["prior_mass"] * math.factorial(9))) < 0.1 and row["mcse"] < 0.05


@pytest.mark.slow
def test_a_bound_is_averaged_over_a_random_strength():
    X, y = simulate(40, 3)
    options = dict(constraints="x0 >= 6", standardize=False)
    half = pm.HalfNormal.dist(1)
    for prior, given, tail in [
        (priors.ridge(), {"strength": half}, lambda s: stats.norm.sf(6 / s)),
        (priors.lasso(k=2), {"sigma": half}, lambda s: np.exp(-6 * 2 / s**2) / 2),
    ]:
        reg = fp.Regression.from_arrays(X, y, prior=prior, other_priors=given, **options)
        expected, _ = integrate.quad(lambda s, f: f(s) * stats.halfnorm.pdf(s), 0.01, 12, (tail,))
        found = reg.bayes_factors(random_seed=0).loc["all", "prior_mass"]
        assert abs(np.log(found / expected)) < 0.1


def test_equalities_are_conditioned_on_and_get_an_interval():
    table = estimate([1, 2, 3], ["x0 + x1 == 1", "x0 >= 2", c.bounds(["x2"], 1, 1)])
    # Given the sum, x0 is N(1/2, 1/2) before the data, and N(1/4, 1/4) after them.
    assert_row(table.loc["x0 >= 2"], stats.norm(0.5, 0.5**0.5).sf(2), stats.norm(0.25, 0.5).sf(2))
    row = table.loc["x0 + x1 == 1"]
    assert row[:5].isna().all() and row["contrast"] == "x0 + x1 == 1"
    interval = row[["contrast_lb", "contrast_ub"]].to_numpy(float)
    np.testing.assert_allclose(interval, stats.norm(0.5, 1).interval(0.89), atol=0.07)
    assert estimate([1, 2], "x0 == x1")["bayes_factor"].isna().all()


def test_rules_that_read_alike_keep_their_own_rows():
    rules = [c.linear([1, 0], lower=0), c.linear([0, 1], lower=0)]
    reg = fp.Regression.from_estimate([2, -1], np.eye(2), prior=UNIT_RIDGE, constraints=rules)
    table = reg.bayes_factors(random_seed=0)
    assert list(table.index) == ["linear(rows=1)", "linear(rows=1) #2", "all"]
    assert_row(table.iloc[1], 0.5, stats.norm.cdf(-(0.5**0.5)))
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(reg)).bayes_factors(0), table)
    assert not reg.bayes_factors(1).equals(table)


def regression(name, **options):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(3, 2, 90), "z": rng.normal(size=90), "g": [0, 1, 2] * 30})
    eta = 0.3 * data["z"] + 0.1 * data["g"]
    data["w"], data["n"], data["event"] = rng.integers(1, 3, 90), 3, rng.random(90) < 0.8
    y, own = {
        "gaussian": (eta + rng.normal(size=90), dict(weights="w", unpenalized="x")),
        "binomial": (
            rng.binomial(3, special.expit(eta)),
            dict(family=families.binomial(trials="n")),
        ),
        "poisson": (rng.poisson(np.exp(eta)), dict(family="poisson", offset=np.zeros(90) + 0.5)),
        "cox": (rng.exponential(np.exp(-eta)), dict(family=families.cox("event"))),
        "fused": (eta + rng.normal(size=90), dict(prior=priors.fused_lasso())),
        "negative binomial": (
            rng.negative_binomial(2, 2 / (2 + np.exp(eta))),
            dict(family="negative_binomial"),
        ),
    }[name]
    return fp.Regression("y ~ x + z + C(g)", data.assign(y=y), **own, **options)


@pytest.mark.parametrize(
    "name",
    [
        "gaussian",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("binomial", "poisson", "cox", "fused", "negative binomial")
        ),
    ],
)
def test_integrals_agree_with_counting(name, monkeypatch):
    rules = [c.increasing("C(g)"), "0 <= x <= 0.03"]
    rules += [] if name == "cox" else ["Intercept <= 0.1"]
    monkeypatch.setattr(masses, "COUNTING_ERROR", 0.0)
    monkeypatch.setattr(masses, "log_mean", lambda values: log_mean(values)._replace(error=9.0))
    monkeypatch.setattr(masses, "COUNTING_ERROR_OUTSIDE", np.inf)
    reg = regression(name, constraints=rules)
    found = masses.Masses(regression(name)._hyperpriors, np.random.default_rng(0))
    together = found.of(reg._problem.rules, seek_outside=False)
    assert together.error < 0.03

    draws = regression(name).sample(20_000, random_seed=0, quiet=True, log_likelihood=False)
    one, two, x = (
        draws.posterior["beta"].sel(predictor=n) for n in ("C(g)[T.1]", "C(g)[T.2]", "x")
    )
    holds = (one >= 0) & (two >= one) & (x >= 0) & (x <= 0.03)
    if name != "cox":
        holds &= draws.posterior["Intercept"] <= 0.1
    counted = log_mean(1.0 * holds.to_numpy())
    assert counted.error < 0.2
    assert abs(together.inside - counted.log) < SIGMAS * np.hypot(together.error, counted.error)


@pytest.mark.slow
def test_the_prior_of_whole_terms_and_an_intercept_agrees_with_forward_draws():
    rules = [c.increasing("C(g)"), "x >= 0.1", "Intercept <= -5"]
    table = regression("gaussian", constraints=rules).bayes_factors(random_seed=0)
    prior = pm.sample_prior_predictive(20_000, regression("gaussian").build_model(), random_seed=0)
    one, two, x = (prior.prior["beta"].sel(predictor=n) for n in ("C(g)[T.1]", "C(g)[T.2]", "x"))
    holds = [(one >= 0) & (two >= one), x >= 0.1, prior.prior["Intercept"] <= -5]
    counted = [float(each.mean()) for each in [*holds, holds[0] & holds[1] & holds[2]]]
    np.testing.assert_allclose(table["prior_mass"], counted, rtol=0.15)


@pytest.mark.slow
def test_the_esoph_data_refute_that_smoking_protects():
    rules = [c.decreasing("C(tob_level)"), c.increasing("C(alc_level)")]
    formula = "cases ~ C(age_level) + C(alc_level) + C(tob_level)"
    family = families.binomial(trials="trials")
    reg = fp.Regression(formula, load("esoph"), family=family, constraints=rules)
    smoking, alcohol, _ = reg.bayes_factors(random_seed=0)["bayes_factor"]
    assert smoking < 1e-4 and alcohol > 10


@pytest.mark.slow
@pytest.mark.smoke
def test_a_prior_that_only_pymc_has():
    given = dict(unpenalized="x0", other_priors={"x0": pm.Logistic.dist(1, 2)})
    row = estimate([-6, 0], "x0 >= 0", **given).loc["all"]
    prior = stats.logistic(1, 2)
    below, above = (
        integrate.quad(lambda b: prior.pdf(b) * stats.norm.pdf(b, -6), *ends, epsabs=0)[0]
        for ends in [(-20, 0), (0, 10)]
    )
    assert_row(row, prior.sf(0), above / (below + above))


@pytest.mark.slow
def test_convex_rules():
    disc = c.nonlinear(lambda b: (b**2).sum() - 0.01, ["x0", "x1", "x2"], convex=True)
    table = estimate([1, 2, 0, 0, 0], [disc, c.l1_ball(1, ["x3", "x4"])])
    assert_row(table.iloc[0], stats.chi2(3).cdf(0.01), stats.ncx2(3, 2.5).cdf(0.02))
    # Turned by 45 degrees, the ball is a square.
    assert_row(table.iloc[1], special.erf(0.5) ** 2, special.erf(0.5**0.5) ** 2)


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(prior=priors.flat()), "improper"),
        (dict(prior=priors.lasso(k=0)), "improper"),
        (dict(prior=priors.fused_lasso(l1_ratio=0, k=1)), "improper"),
        (dict(other_priors={"Intercept": pm.Flat.dist()}), "improper prior for 'Intercept'"),
        (dict(other_priors={"strength": pm.HalfFlat.dist()}), "improper prior for 'strength'"),
        (dict(family=families.quantile(0.5)), "working likelihood"),
        (dict(constraints=()), "has none"),
        (dict(constraints=["x0 >= x1", "x1 >= x0"]), "Write those with =="),
        (
            dict(constraints=c.nonlinear(lambda b: 1 - b[0] ** 2, convex=False)),
            "nonlinear.*neither",
        ),
    ],
)
def test_refusals(options, message):
    reg = fp.Regression.from_arrays(*simulate(30, 3), **dict(constraints="x0 >= 0") | options)
    with pytest.raises(ValueError, match=message):
        reg.bayes_factors()


def test_a_rough_result_warns(monkeypatch):
    monkeypatch.setattr("fatso_pm.posterior.evidence.runs.DRAWS", 30)
    with pytest.warns(fp.ConvergenceWarning, match="above 0.1 in the log for 'increasing"):
        estimate(np.zeros(12), c.increasing())
