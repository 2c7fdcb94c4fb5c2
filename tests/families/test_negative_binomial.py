"""The negative binomial, beyond what the conformance test asks of every family."""

import pickle

import arviz as az
import cvxpy as cp
import numpy as np
import pymc as pm
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, stats

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import families, priors
from fatso_pm.families.response import Response
from tests.kit.checks import assert_mean
from tests.kit.oracle import load, solve

TRIPS = load("recreation")
X, Y = TRIPS.drop(columns="trips").to_numpy(), TRIPS["trips"].to_numpy()
FLAT = priors.flat()
FIXED = [c.bounds(lower=0, upper=0), "Intercept >= 0"]


def trips(alpha=None, **options):
    return fp.Regression("trips ~ .", TRIPS, family=families.negative_binomial(alpha), **options)


def arrays(X, y, alpha=None, **options):
    return fp.Regression.from_arrays(X, y, family=families.negative_binomial(alpha), **options)


def counts(eta, alpha, rng):
    return rng.poisson(rng.gamma(alpha, np.exp(eta) / alpha))


def log_likelihood(y, mean, alpha):
    return stats.nbinom.logpmf(y, alpha, alpha / (alpha + mean))


@pytest.fixture(scope="module")
def theirs():
    model = sm.NegativeBinomial(Y, np.c_[X, np.ones(len(Y))])
    return model.fit(model.fit(disp=False, maxiter=500).params, method="newton", disp=False)


def test_the_estimate_and_its_standard_errors_match_statsmodels(theirs):
    fit = fp.Regression("trips ~ .", TRIPS, family="negative_binomial", prior=FLAT).find_map()
    assert_allclose([*fit.coef, fit.intercept, 1 / fit.parameters["alpha"]], theirs.params, 1e-7)
    assert_allclose(np.sqrt(np.diag(fit.covariance())), theirs.bse[:-1], rtol=1e-5)
    assert_allclose(fit.predict(TRIPS), theirs.predict(), rtol=1e-6)
    assert "alpha 0.7293" in repr(fit)


def test_a_given_alpha_with_weights_and_an_offset_matches_statsmodels():
    weights, offset = 1 + np.arange(len(Y)) % 3, np.sin(np.arange(len(Y))) / 3
    fit = trips(0.5, prior=FLAT, weights=weights, offset=offset).find_map()
    family = sm.families.NegativeBinomial(alpha=2)
    glm = sm.GLM(Y, np.c_[X, np.ones(len(Y))], family, offset=offset, freq_weights=weights)
    glm = glm.fit(method="newton", tol=1e-12)
    assert_allclose([*fit.coef, fit.intercept], glm.params, rtol=1e-7)
    assert_allclose(fit.covariance(), glm.cov_params(), rtol=1e-5)
    eta = np.log(fit.predict())
    assert fit.problem.family.deviance(eta, fit.problem.response) == pytest.approx(glm.deviance)
    assert fit.parameters == {"alpha": 0.5}


@pytest.mark.parametrize("prior", [priors.fatso(k=0.5), priors.lasso(k=9)], ids=repr)
def test_a_joint_mode_under_rules_is_optimal_in_the_coefficients_and_in_alpha(prior):
    rules = [c.nonnegative("income"), "costC + costS + costH == 0"]
    fit = trips(prior=prior, constraints=rules).find_map()
    alpha = fit.parameters["alpha"]

    def loss(eta):
        return (Y + alpha) @ cp.logistic(eta - np.log(alpha)) - Y @ eta

    slopes = solve(X, Y, prior, lambda b, _: [b[2] >= 0, cp.sum(b[4:]) == 0], loss)[0]
    assert_allclose(fit.coef, slopes, atol=2e-6)
    assert fit.coef["income"] == 0 and len(fit.binding) == 2
    best = optimize.minimize_scalar(lambda t: -log_likelihood(Y, fit.predict(), np.exp(t)).sum())
    assert alpha == pytest.approx(np.exp(best.x), rel=1e-6)


@pytest.mark.parametrize("k", [20, 45, 60, 90, 150])
def test_the_joint_mode_is_the_best_of_several_local_ones(k):
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(50, 2))
    y = counts(5 + Z[:, 0], 80, rng)

    def objective(fit):
        alpha = fit.parameters["alpha"]
        return k * fit.coef.abs() @ Z.std(0) - log_likelihood(y, fit.predict(), alpha).sum()

    prior = priors.lasso(k=k)
    rivals = [arrays(Z, y, alpha, prior=prior).find_map() for alpha in np.geomspace(0.3, 500, 40)]
    assert objective(arrays(Z, y, prior=prior).find_map()) <= min(map(objective, rivals)) + 1e-9


def test_counts_without_overdispersion_give_the_poisson_mode():
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(200, 3))
    y = rng.binomial(20, 0.5 + 0.1 * np.tanh(Z[:, 0]))
    fit = pickle.loads(pickle.dumps(arrays(Z, y, prior=FLAT).find_map()))
    poisson = fp.Regression.from_arrays(Z, y, family="poisson", prior=FLAT).find_map()
    assert fit.parameters == {"alpha": np.inf} and "alpha inf" in repr(fit)
    assert_allclose(fit.coef, poisson.coef, rtol=1e-9)
    assert_allclose(fit.covariance(), poisson.covariance(), rtol=1e-9)
    assert arrays(Z, y).find_map().selected[0] == "x0"


@pytest.mark.parametrize("alpha", [1e-3, 3.0, 99.0, 101.0, 1e4, 1e9])
def test_the_loss_keeps_its_digits_at_any_alpha(alpha):
    y, mean = np.array([0.0, 1, 7, 300]), np.array([0.5, 2, 3, 250])
    response = Response(y, *np.ones((4, 4)))
    rising = np.array([np.log1p(np.arange(count) / alpha).sum() for count in y])
    exact = stats.poisson.logpmf(y, mean) + mean + rising - (y + alpha) * np.log1p(mean / alpha)
    losses = families.negative_binomial(alpha).losses(np.log(mean), response)
    assert_allclose(-losses, exact, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("level", [11, 12, 20, 30])
def test_huge_counts_give_the_gamma_fit_that_they_approach(level):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        Z = rng.normal(size=(200, 3))
        y = counts(level + Z @ [0.6, -0.4, 0], 2, rng)
        family = sm.families.Gamma(sm.families.links.Log())
        glm = sm.GLM(y, np.c_[Z, np.ones(200)], family).fit(tol=1e-12)
        shape = stats.gamma.fit(y / glm.predict(), floc=0)[0]
        for alpha in (2, None):
            fit = arrays(Z, y, alpha, prior=FLAT).find_map()
            # The two scores differ by the share alpha / mean.
            assert_allclose([*fit.coef, fit.intercept], glm.params, atol=1e-4)
        assert fit.parameters["alpha"] == pytest.approx(shape, rel=1e-3)
    assert {"x0", "x1"} <= set(arrays(Z, y).find_map().selected)


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
def test_the_model_observes_counts_beyond_32_bits(family):
    y = [2**32 + 5, 2**33, 3 * 2**31]
    model = fp.Regression.from_arrays([[0], [1], [2]], y, family=family, prior=FLAT).build_model()
    assert model.rvs_to_values[model["y"]].data.tolist() == y


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
@pytest.mark.parametrize("prior", [FLAT, priors.fatso()], ids=repr)
def test_counts_that_the_exposure_explains_exactly(family, prior):
    for rate, exposure in [(3, np.ones(60)), (10, 1 + np.arange(60) % 7)]:
        options = dict(family=family, prior=prior, offset=np.log(exposure))
        fit = fp.Regression.from_arrays(X[:600:10, :3], rate * exposure, **options).find_map()
        assert_allclose([*fit.coef, fit.intercept], [0, 0, 0, np.log(rate)], atol=1e-9)


def test_results_of_another_family_or_other_weights_are_refused():
    poisson = fp.Regression("trips ~ .", TRIPS, family="poisson", prior=FLAT)
    with pytest.warns(UserWarning, match="overdispersed"):
        fit, idata = poisson.find_map(), poisson.sample(random_seed=0, quiet=True)
    reg = trips(prior=FLAT)
    for call in (reg.predict, reg.summary):
        with pytest.raises(ValueError, match=r"idata is of the family poisson\(\)"):
            call(idata)
    with pytest.raises(ValueError, match=r"fit is of the family poisson\(\)"):
        reg.bootstrap(2, fit=fit)
    with pytest.raises(ValueError, match="other data"):
        reg.bootstrap(2, fit=trips(prior=FLAT, weights=1 + np.arange(len(Y)) % 2).find_map())
    # A fit that holds alpha, as a tuned one may, is still this regression's.
    assert len(reg.bootstrap(2, fit=trips(0.7, prior=FLAT).find_map()).draws) == 2


def test_one_large_count_that_is_fitted_exactly_does_not_hide_the_overdispersion():
    y = np.r_[counts(np.full(100, 1.0), 0.5, np.random.default_rng(0)), 1e6]
    fit = arrays(np.r_[np.zeros(100), 1][:, None], y, prior=FLAT).find_map()
    assert 0.3 < fit.parameters["alpha"] < 0.9


def test_a_table_has_the_tuned_mode_of_its_long_form():
    some = np.arange(0, len(Y), 4)
    weights = 1 + np.arange(len(some)) % 2
    rows = np.repeat(some, weights)
    table = arrays(X[some], Y[some], weights=weights).find_map()
    long = arrays(X[rows], Y[rows]).find_map()
    assert table.selected
    assert_allclose(table.coef, long.coef, rtol=1e-6)
    assert table.parameters == pytest.approx(long.parameters)


@pytest.mark.parametrize("method", ["cv", "aic"])
def test_a_tuned_fit_is_the_joint_mode_at_its_strength(method):
    fit = trips(prior=priors.lasso()).tune(method, progressbar=False)
    again = trips(prior=fit.prior).find_map()
    assert_allclose(fit.coef, again.coef, rtol=1e-8)
    table = trips(prior=priors.lasso()).path(values=[np.inf, fit.k]).table
    assert table["alpha"].iloc[0] < table["alpha"].iloc[1] == pytest.approx(fit.parameters["alpha"])


@pytest.mark.parametrize("prior", [priors.fatso(), priors.lasso()], ids=repr)
def test_wide_data_are_tuned_about_as_well_as_with_the_true_alpha(prior):
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(1080, 120))
    eta = 4 + Z[:, :4].sum(1) / 2
    y = counts(eta[:80], 10, rng)
    fit, oracle = (arrays(Z[:80], y, alpha, prior=prior).find_map() for alpha in (None, 10))
    errors = [np.mean((np.log(f.predict(Z[80:])) - eta[80:]) ** 2) for f in (fit, oracle)]
    assert errors[0] < 1.5 * errors[1]
    # The joint mode would fit every row here, so the fit says which alpha it holds.
    alpha = fit.parameters["alpha"]
    assert 3 < alpha < 20 and f"negative_binomial(alpha={alpha:g})" in repr(fit)
    assert_allclose(arrays(Z[:80], y, alpha, prior=fit.prior).find_map().coef, fit.coef, atol=1e-9)


@pytest.mark.slow
def test_the_posterior_has_statsmodels_spread_and_predicts_the_zeros(theirs):
    reg = trips(prior=FLAT)
    idata = reg.sample(random_seed=1, quiet=True, cores=1)
    table = reg.summary(idata)
    assert (abs(table["mean"][:8] - theirs.params[:8]) < 0.3 * theirs.bse[:8]).all()
    assert_allclose(table["sd"][:8], theirs.bse[:8], rtol=0.15)
    assert table.loc["alpha", "mode"] == pytest.approx(1 / theirs.params[-1])
    predicted = reg.predict(idata, random_seed=0)
    mean, alpha = predicted.posterior["mean"], predicted.posterior["alpha"]
    zeros = (predicted.posterior_predictive["trips"] == 0).mean("obs")
    assert_mean(zeros - ((1 + mean / alpha) ** -alpha).mean("obs"), 0)
    assert_allclose(idata.log_likelihood["trips"], log_likelihood(Y, mean, alpha.values[..., None]))
    assert az.loo(idata).elpd > -900


@pytest.mark.slow
def test_the_posterior_under_a_rule_and_a_given_prior_matches_quadrature():
    x, y = np.linspace(-1, 1, 12), np.array([3, 0, 0, 1, 9, 0, 2, 0, 1, 0, 5, 0])
    given = {"alpha": pm.Gamma.dist(2, 2)}
    options = dict(intercept=False, standardize=False, constraints="x0 >= 0", other_priors=given)
    reg = arrays(x[:, None], y, prior=priors.lasso(lam=1), **options)
    draws = reg.sample(3000, random_seed=1, quiet=True, cores=1).posterior
    b, alpha = np.meshgrid((np.arange(600) + 0.5) / 100, (np.arange(600) + 0.5) / 100)
    log_density = log_likelihood(y, np.exp(b[..., None] * x), alpha[..., None]).sum(-1)
    weights = np.exp(log_density - b) * stats.gamma.pdf(alpha, 2, scale=0.5)
    assert_mean(draws["beta"], np.average(b, weights=weights))
    assert_mean(draws["alpha"], np.average(alpha, weights=weights))


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: families.negative_binomial(0), "alpha must lie in"),
        (lambda: families.negative_binomial(np.inf), 'pass family="poisson"'),
        (lambda: arrays(X, Y - 1), r"at least 0; got -1.0, -1.0, -1.0\.$"),
        (lambda: arrays(X, Y, offset=np.arange(len(Y))), r"pass offset=log\(exposure\)"),
        (lambda: arrays(X, 0 * Y, prior=FLAT, constraints=FIXED).find_map(), "alpha falls to 0"),
        (lambda: arrays(X, Y / 3), "whole numbers.*offset=log"),
        (lambda: arrays(X, 0 * Y).find_map(), "all zero"),
        (lambda: trips(1, other_priors={"alpha": pm.HalfNormal.dist()}), "fixed, penalised"),
        (lambda: trips(other_priors={"alpha": pm.Normal.dist()}).sample(), "positive numbers"),
        (lambda: trips(sigma=1), "sigma belongs to the Gaussian"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_response_or_a_predictor_may_be_called_alpha():
    for names in ({"trips": "alpha"}, {"ski": "alpha"}):
        data = TRIPS.rename(columns=names)
        reg = fp.Regression(f"{data.columns[0]} ~ .", data, family="negative_binomial")
        assert "alpha" in [rv.name for rv in reg.build_model().free_RVs]
