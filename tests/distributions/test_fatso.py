"""The FATSO distribution."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats

import fatso_pm as fp
from fatso_pm import geometry
from fatso_pm.distributions.graph import INTERPRETED
from tests.kit.checks import assert_mean, assert_same_moments, nuts

VARIANTS = {
    "gaussian": lambda: dict(m=2, lam=0.1),
    "student": lambda: dict(ratio=1.5, scale=0.7, nu=9),
    "radial": lambda: dict(rho=3, radius=pm.Gamma.dist(6, 3)),
}


def logp(dist, value):
    return pm.logp(dist, value).eval(mode=INTERPRETED)


@pytest.mark.parametrize("p", [1, 2, 3])
@pytest.mark.parametrize("variant", VARIANTS)
def test_density_integrates_to_one(p, variant):
    nodes, weights = np.polynomial.legendre.leggauss(70)
    t = (nodes + 1) / 2
    x, w = t / (1 - t), weights / 2 / (1 - t) ** 2
    points = np.stack(np.meshgrid(*[x] * p), -1).reshape(-1, p)
    volume = np.prod(np.meshgrid(*[w] * p), 0).ravel()
    density = np.exp(logp(fp.FATSO.dist(**VARIANTS[variant](), shape=p), points))
    assert 2**p * volume @ density == pytest.approx(1, abs=1e-6)


@pytest.mark.smoke
def test_logp_is_the_papers_and_scale_is_a_conditional_sd():
    beta, dist = np.array([0.3, -1.0, 0.0, 2.0]), fp.FATSO.dist(m=2, lam=0.4, shape=4)
    expected = -0.4 * ((np.abs(beta) + geometry.alpha(beta, m=2)) ** 2).sum()
    assert logp(dist, beta) - logp(dist, 0 * beta) == pytest.approx(expected)
    dist = fp.FATSO.dist(ratio=3, scale=0.5, shape=4)
    assert logp(dist, [0, 1.0, 0, 0]) - logp(dist, 0 * beta) == pytest.approx(-2)


@pytest.mark.parametrize("p", [2, 40, 3000])
def test_a_symbolic_selectivity_has_the_exact_normaliser_and_gradient(p):
    ratio, value = pt.scalar(), np.full(p, 0.01)
    graph = pm.logp(fp.FATSO.dist(ratio=ratio, scale=1, shape=p), value)
    function = pytensor.function([ratio], [graph, pt.grad(graph, ratio)], mode=INTERPRETED)

    def exact(r):
        return logp(fp.FATSO.dist(ratio=r, scale=1, shape=p), value)

    for r in (1.001, 1.7, 33.0, 1e5):
        step = 1e-4 * (r - 1)
        assert function(r)[0] == pytest.approx(exact(r), abs=1e-8 * p)
        assert function(r)[1] == pytest.approx(
            (exact(r + step) - exact(r - step)) / (2 * step), rel=1e-4, abs=1e-9
        )


@pytest.mark.parametrize("variant", VARIANTS)
def test_gradient_is_finite_on_axes_and_at_the_origin(variant):
    x = pt.vector()
    gradient = pytensor.function(
        [x], pt.grad(pm.logp(fp.FATSO.dist(**VARIANTS[variant](), shape=3), x), x)
    )
    assert np.isfinite(gradient([0, 1.0, 0])).all() and (gradient(np.zeros(3)) == 0).all()


@pytest.mark.parametrize("p, ratio", [(1, 2), (3, 1.001), (5, 2), (200, 1000)])
def test_the_squared_norm_of_draws_is_chi_squared(p, ratio):
    draws = pm.draw(fp.FATSO.dist(ratio=ratio, scale=2, shape=(3000, p)), random_seed=0)
    assert stats.kstest(geometry.norm(draws, ratio=ratio) ** 2 / 4, stats.chi2(p).cdf).pvalue > 1e-4


def test_draws_match_rejection_sampling():
    proposals = np.random.default_rng(0).normal(size=(400_000, 3))
    odds = np.exp(((proposals**2).sum(1) - geometry.norm(proposals, ratio=1.5) ** 2) / 2)
    exact = proposals[np.random.default_rng(1).random(len(odds)) < odds]
    draws = pm.draw(fp.FATSO.dist(ratio=1.5, scale=1, shape=(100_000, 3)), random_seed=0)
    assert_same_moments(np.abs(draws), np.abs(exact))
    assert_same_moments(np.abs(draws).min(1), np.abs(exact).min(1))


@pytest.mark.smoke
@pytest.mark.parametrize(
    "options",
    [{}, dict(nuts_sampler="pymc", cores=1), dict(backend="jax")],
    ids=["nutpie", "pymc", "jax"],
)
@pytest.mark.slow
def test_nuts_agrees_with_draws_and_returns_hyperpriors_unchanged(options):
    with pm.Model(coords={"k": list("abcd")}) as model:
        variables = [fp.FATSO(name, **make(), dims="k") for name, make in VARIANTS.items()]
        scale, excess = pm.LogNormal("scale", 0.2, 0.2), pm.LogNormal("excess", 0, 0.4)
        variables.append(fp.FATSO("beta", m=1 + excess, scale=scale, dims="k"))
    posterior = nuts(model, **options).posterior
    draws = pm.draw(variables, 3000, random_seed=0, mode="JAX" if "backend" in options else None)
    for variable, forward in zip(variables, draws, strict=True):
        assert_same_moments(abs(posterior[variable.name]), np.abs(forward))
    for name, mean, sd in [("scale", 0.2, 0.2), ("excess", 0, 0.4)]:
        assert_mean(np.log(posterior[name]), mean)
        assert_mean((np.log(posterior[name]) - mean) ** 2, sd**2)


@pytest.mark.smoke
def test_batches_observed_predictive_and_printing():
    data = pm.draw(fp.FATSO.dist(ratio=2, scale=[0.5, 3.0], shape=(200, 2, 4)), random_seed=0)
    with pm.Model() as model:
        scale = pm.HalfNormal("scale", 5, shape=2)
        fp.FATSO("y", ratio=2, scale=scale, observed=data)
        idata = nuts(model, 300)
        pm.compute_log_likelihood(idata, progressbar=False)
        predictive = pm.sample_posterior_predictive(idata, progressbar=False).posterior_predictive
        prior = pm.sample_prior_predictive(7).prior_predictive
    np.testing.assert_allclose(idata.posterior["scale"].mean(("chain", "draw")), [0.5, 3], rtol=0.1)
    assert idata.log_likelihood["y"].shape == (2, 300, 200, 2)
    assert predictive["y"].shape[2:] == prior["y"].shape[2:] == (200, 2, 4)
    assert "FATSO(2, scale, 4)" in model.str_repr() and "FATSO" in model.str_repr("latex")


@pytest.mark.parametrize(
    "arguments, message",
    [
        (dict(scale=1, shape=3), "exactly one of m, rho, ratio"),
        (dict(m=2, ratio=2, scale=1, shape=3), "got m and ratio"),
        (dict(m=2, lam=1, scale=1, shape=3), "got lam and scale"),
        (dict(m=1, scale=1, shape=3), "m must be finite and above 1"),
        (dict(m=2, scale=-1, shape=3), "scale must be"),
        (dict(m=2, scale=[1, 2, 3], shape=3), "shared by all coefficients"),
        (dict(m=2, scale=1), "give dims or shape"),
        (dict(m=2, scale=1, dims="k", shape=3), "different lengths"),
        (dict(m=2, radius=pm.Normal.dist(), shape=3), "positive"),
        (dict(m=2, nu=3, radius=pm.HalfNormal.dist(), shape=3), "not both"),
    ],
)
def test_bad_arguments(arguments, message):
    with pm.Model(coords={"k": list("ab")}), pytest.raises(ValueError, match=message):
        fp.FATSO("beta", **arguments)
