"""The priors of whole terms as densities: their constants, their draws and their posteriors."""

import math

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import geometry, priors
from fatso_pm.distributions.groups import GroupFATSO, GroupLaplace
from fatso_pm.geometry import groups
from tests.kit.checks import SIGMAS, assert_mean, assert_same_moments, gradients_per_sample
from tests.kit.density import assert_density_matches_the_model
from tests.kit.oracle import simulate
from tests.kit.terms import Terms, frame

DATA = frame(80)


def log_ball(d):
    return d / 2 * math.log(math.pi) - math.lgamma(d / 2 + 1)


@pytest.mark.parametrize("ratio", [1.001, 1.3, 2, 10, 1000])
def test_the_volume_has_its_two_special_cases(ratio):
    for size in (1, 2, 7, 300, 5000):
        singles, one_group = np.ones(size, int), np.array([size])
        expected = geometry.log_volume(size, ratio)
        assert groups.log_volume(singles, ratio) == pytest.approx(expected, abs=1e-8)
        assert groups.log_volume(one_group, ratio) == pytest.approx(log_ball(size), abs=1e-8)


@pytest.mark.parametrize("ratio", [1.1, 2, 30])
@pytest.mark.parametrize(("d", "e"), [(1, 2), (3, 3), (2, 25)])
def test_the_volume_of_two_groups_matches_quadrature(d, e, ratio):
    def by_angle(angle):
        u = np.array([math.cos(angle), math.sin(angle)])
        return u[0] ** (d - 1) * u[1] ** (e - 1) / geometry.norm(u, ratio=ratio) ** (d + e)

    surfaces = math.log(d * e) + log_ball(d) + log_ball(e)
    radial = integrate.quad(by_angle, 0, math.pi / 2, epsabs=0, epsrel=1e-11)[0] / (d + e)
    expected = surfaces + math.log(radial)
    assert groups.log_volume(np.array([d, e]), ratio) == pytest.approx(expected, abs=1e-9)
    shared = groups.contours(np.array([d, e]), 200, ratio)
    assert groups.log_volume_on(*shared, np.array([1, 1])) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    "law", [GroupFATSO(np.array([0, 1, 1, 2, 1]), 2.0), GroupLaplace(np.array([1, 0, 1]))]
)
def test_draws_follow_the_density_which_integrates_to_one(law):
    dist, size = law.resized((), 0.7), len(law.of_coordinate)
    proposal = stats.multivariate_t(shape=np.eye(size) * 0.4, df=3, seed=0)
    points = proposal.rvs(200_000)
    weights = np.exp(pm.logp(dist, points).eval() - proposal.logpdf(points))
    assert_mean(weights, 1)
    draws = pm.draw(law.resized((50_000,), 0.7), random_seed=0)
    weighted = weights[:, None] * points**2
    error = np.hypot(weighted.std(0) / len(points) ** 0.5, (draws**2).std(0) / len(draws) ** 0.5)
    assert (np.abs(weighted.mean(0) - (draws**2).mean(0)) < SIGMAS * error).all()


CASES = {
    "terms": ("y ~ a + bs(x, df=4) + z", {}),
    "interactions": ("y ~ a * z + b * year", {"unpenalized": "z", "weights": "w"}),
    "an unpenalised interaction": ("y ~ b * z + x", {"unpenalized": "b:z"}),
    "empty cells": ("y ~ a * b * noise", {"prior": priors.fatso(m=2, k=0.3)}),
    "group lasso": ("count ~ a + z", {"family": "poisson", "prior": priors.lasso(groups="terms")}),
    "rules": ("y ~ a + b + z", {"constraints": [c.increasing("a"), c.total("b", equals=0)]}),
    "no intercept": ("y ~ 0 + a + b + z", {"standardize": "norm"}),
    "raw": ("y ~ a + z", {"standardize": False, "constraints": "Intercept + z <= 0"}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_compiled_density_matches_the_model(name):
    formula, options = CASES[name]
    assert_density_matches_the_model(fp.Regression(formula, DATA, **options))


@pytest.mark.parametrize("rules", [[], c.nonnegative(range(3, 600))], ids=["whitened", "diagonal"])
def test_the_densities_match_beyond_a_full_covariance(rules):
    prior = priors.fatso(groups={"g": [0, 1, 2], "h": [3, 4]})
    reg = fp.Regression.from_arrays(*simulate(10, 600), prior=prior, constraints=rules)
    assert_density_matches_the_model(reg)


def importance_sample(reg, log_prior, inside=lambda b: True):
    """Resample the flat posterior of a Gaussian model with a sigma of 1."""
    terms, rng = Terms(reg), np.random.default_rng(0)
    X = terms.X - terms.X.mean(0)
    covariance = np.linalg.inv(X.T @ X)
    b = rng.multivariate_normal(covariance @ X.T @ DATA["y"], covariance, 600_000)
    weights = np.exp(log_prior(terms.sizes(b))) * inside(b)
    size = int(weights.sum() / weights.max())
    assert size > 1000
    return b[rng.random(len(b)) < weights / weights.max()]


def learned_fatso(sizes, columns):
    scales = np.linspace(0.005, 5, 300) * DATA["y"].std(ddof=0)
    prior = stats.halfnorm(scale=DATA["y"].std(ddof=0)).pdf(scales) / scales**columns
    norms = np.linspace(0.01, 8, 2000)
    marginal = np.exp(-((norms[:, None] / scales) ** 2) / 2) @ prior
    return np.interp(geometry.norm(sizes, ratio=2), norms, np.log(marginal))


@pytest.mark.parametrize(
    ("right", "prior", "log_prior", "rules"),
    [
        ("b * z", priors.fatso(scale=0.7), lambda u: -(geometry.norm(u, ratio=2) ** 2) / 0.98, []),
        ("a + z", priors.fatso(), lambda u: learned_fatso(u, 4), []),
        ("a + z", priors.fatso(), lambda u: learned_fatso(u, 4), c.increasing("a")),
        ("a + b", priors.lasso(lam=3, groups="terms"), lambda u: -3 * u.sum(-1), []),
    ],
)
@pytest.mark.slow
def test_posterior_matches_rejection_sampling(right, prior, log_prior, rules):
    reg = fp.Regression(f"y ~ {right}", DATA, prior=prior, sigma=1, constraints=rules)
    idata = reg.sample(2500, random_seed=0, quiet=True)
    assert idata.posterior.attrs["density"] == "compiled"

    def inside(b):
        return (np.diff(b[:, :3], prepend=0) >= 0).all(1) if rules else True

    assert_same_moments(idata.posterior["beta"], importance_sample(reg, log_prior, inside))
    assert gradients_per_sample(idata, "beta") < 60


def test_no_coding_changes_the_posterior_even_in_an_empty_cell():
    data = DATA[(DATA["a"] != "p") | (DATA["b"] != "u")]
    cells = pd.DataFrame({"a": list("ppqs"), "b": list("uvuw")})

    def means(a, b):
        reg = fp.Regression(f"y ~ {a} * {b}", data)
        return reg.predict(reg.sample(2000, random_seed=0, quiet=True), cells).posterior["mean"]

    assert_same_moments(means("a", "b"), means("C(a, contr.sum)", "C(b, contr.treatment('w'))"))


@pytest.mark.parametrize("rules", [[], c.nonnegative("b"), "x >= 0"], ids=str)
def test_prior_draws_have_a_chi_squared_norm(rules):
    reg = fp.Regression("y ~ b * z + x", DATA, prior=priors.fatso(scale=0.5), constraints=rules)
    beta = pm.draw(reg.build_model()["beta"], 1500, random_seed=0)
    squares = (geometry.norm(Terms(reg).sizes(beta), ratio=2) / 0.5) ** 2
    assert stats.kstest(squares, stats.chi2(6).cdf).pvalue > 1e-4
    assert reg._problem.rules.contains(np.c_[beta, np.zeros(1500)]).all()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["numba", "jax"])
def test_pymc_samples_the_same_posterior(backend):
    reg = fp.Regression("y ~ b * z + x", DATA, constraints="x >= 0")
    through_pymc = reg.sample(1500, chains=2, random_seed=0, quiet=True, backend=backend).posterior
    assert through_pymc.attrs["density"] == "pymc"
    assert_same_moments(
        through_pymc["beta"], reg.sample(random_seed=0, quiet=True).posterior["beta"]
    )


def test_the_model_states_the_normalised_density():
    reg = fp.Regression("y ~ a", DATA, prior=priors.fatso(scale=0.5))
    X, b = Terms(reg).X, np.array([0.1, -0.2, 0.4])
    # One term alone is normal, with the sd of its contribution equal to the scale.
    expected = stats.multivariate_normal(cov=0.25 / 3 * np.linalg.inv(np.cov(X.T, ddof=0)))
    assert_allclose(pm.logp(reg.build_model()["beta"], b).eval(), expected.logpdf(b))
