"""The support that is claimed for a distribution, held against its density and its draws."""

from functools import partial

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from scipy import stats

import fatso_pm as fp
from fatso_pm.distributions.graph import INTERPRETED
from fatso_pm.distributions.support import support_of
from fatso_pm.distributions.supported import on_support
from tests.kit.checks import assert_mean, nuts

INF = np.inf
normal, uniform, truncated = pm.Normal.dist, pm.Uniform.dist, pm.Truncated.dist


def custom(function, dist, *params):
    """Apply ``function`` to a draw from ``dist`` and to the parameters."""

    def build(*inputs):
        return function(dist(size=inputs[-1]), *inputs[:-1])

    return pm.CustomDist.dist(*params, dist=build)


def by_density(logp, *params):
    return pm.CustomDist.dist(*params, logp=logp)


def mixture(*components):
    return pm.Mixture.dist(np.full(len(components), 1 / len(components)), components)


SCALARS = {
    "AsymmetricLaplace": (lambda: pm.AsymmetricLaplace.dist(kappa=2, mu=0, b=1), -INF, INF),
    "Beta": (lambda: pm.Beta.dist(2, 3), 0, 1),
    "Cauchy": (lambda: pm.Cauchy.dist(0, 1), -INF, INF),
    "ChiSquared": (lambda: pm.ChiSquared.dist(3), 0, INF),
    "ExGaussian": (lambda: pm.ExGaussian.dist(0, 1, nu=1), -INF, INF),
    "Exponential": (lambda: pm.Exponential.dist(2), 0, INF),
    "Flat": (pm.Flat.dist, -INF, INF),
    "Gamma": (lambda: pm.Gamma.dist(2, 1), 0, INF),
    "Gumbel": (lambda: pm.Gumbel.dist(0, 1), -INF, INF),
    "HalfCauchy": (lambda: pm.HalfCauchy.dist(1), 0, INF),
    "HalfFlat": (pm.HalfFlat.dist, 0, INF),
    "HalfNormal": (pm.HalfNormal.dist, 0, INF),
    "HalfStudentT": (lambda: pm.HalfStudentT.dist(3, 1), 0, INF),
    "Interpolated": (lambda: pm.Interpolated.dist(np.arange(5.0), np.r_[0, 0, 1.0, 2, 1]), 1, 4),
    "InverseGamma": (lambda: pm.InverseGamma.dist(3, 1), 0, INF),
    "Kumaraswamy": (lambda: pm.Kumaraswamy.dist(2, 3), 0, 1),
    "Laplace": (lambda: pm.Laplace.dist(0, 1), -INF, INF),
    "Logistic": (pm.Logistic.dist, -INF, INF),
    "LogitNormal": (lambda: pm.LogitNormal.dist(0, 1), 0, 1),
    "LogNormal": (pm.LogNormal.dist, 0, INF),
    "Moyal": (pm.Moyal.dist, -INF, INF),
    "Normal": (normal, -INF, INF),
    "NormalMixture": (lambda: pm.NormalMixture.dist([0.3, 0.7], [0, 2], sigma=1), -INF, INF),
    "Pareto": (lambda: pm.Pareto.dist(3, 2), 2, INF),
    "Rice": (lambda: pm.Rice.dist(1, 1), 0, INF),
    "SkewNormal": (lambda: pm.SkewNormal.dist(alpha=0.2), -INF, INF),
    "SkewStudentT": (lambda: pm.SkewStudentT.dist(2, 3, mu=0, sigma=1), -INF, INF),
    "StudentT": (lambda: pm.StudentT.dist(3), -INF, INF),
    "Triangular": (lambda: pm.Triangular.dist(lower=-1, c=0, upper=3), -1, 3),
    "TruncatedNormal": (lambda: pm.TruncatedNormal.dist(0, 1, upper=2), -INF, 2),
    "Uniform": (lambda: uniform(-2, 5), -2, 5),
    "VonMises": (lambda: pm.VonMises.dist(3, 1), -np.pi, np.pi),
    "Wald": (lambda: pm.Wald.dist(1, 1, alpha=2), 2, INF),
    "Weibull": (lambda: pm.Weibull.dist(2, 1), 0, INF),
    "truncated positive": (lambda: truncated(pm.HalfCauchy.dist(1), upper=5), 0, 5),
    "truncated outside": (lambda: truncated(pm.Exponential.dist(1), -3, 2), 0, 2),
    "truncated bounded": (lambda: truncated(pm.Beta.dist(2, 2), lower=0.5), 0.5, 1),
    "truncated Pareto": (lambda: truncated(pm.Pareto.dist(3, 2), upper=4), 2, 4),
    "idle censoring": (lambda: pm.Censored.dist(pm.HalfNormal.dist(), -1, None), 0, INF),
    "overlapping": (lambda: mixture(uniform(1, 3), uniform(0, 2), pm.Pareto.dist(3, 3)), 0, INF),
    "stacked": (lambda: pm.Mixture.dist([0.5, 0.5, 0], uniform([0, 1, 7], [2, 3, 8])), 0, 3),
    "shifted": (lambda: custom(lambda x, a: a + x, pm.Exponential.dist, 2.0), 2, INF),
    "reflected": (lambda: custom(lambda x, a: 1 - x / a, pm.HalfNormal.dist, 2.0), -INF, 1),
    "exponentiated": (lambda: custom(pt.exp, uniform), 1, np.e),
    "folded": (lambda: custom(pt.abs, normal), 0, INF),
    "inverted": (lambda: custom(lambda x: 1 / x, uniform), 1, INF),
    "squashed": (lambda: custom(lambda x: 3 * pt.tanh(x), normal), -3, 3),
    "rooted": (lambda: custom(lambda x: x**0.5, partial(uniform, 4, 9)), 2, 3),
    "density": (lambda: by_density(lambda x: -(pt.abs(x) ** 1.5)), -INF, INF),
    "density underflows": (lambda: by_density(lambda x: pt.log(pt.exp(-(x**2)))), -INF, INF),
    "density on a half-line": (lambda: by_density(lambda x: 2 * pt.log(x) - x), 0, INF),
    "density on an interval": (lambda: by_density(lambda x: pt.log((x - 1) * (3.5 - x))), 1, 3.5),
}


@pytest.mark.smoke
@pytest.mark.parametrize("name", SCALARS)
def test_the_density_is_positive_on_the_support_and_nowhere_else(name):
    make, lower, upper = SCALARS[name]
    dist = make()
    support = support_of(dist)
    assert [support.lower.item(), support.upper.item()] == pytest.approx([lower, upper], abs=1e-12)
    inside = np.linspace(max(lower + 1e-3, -6), min(upper - 1e-3, 6), 9)
    outside = [x for x in (lower - 1, lower - 1e-3, upper + 1e-3, upper + 1) if np.isfinite(x)]
    x = pt.dscalar()
    logp = pm.compile([x], pm.logp(dist, x), mode=INTERPRETED)
    with np.errstate(all="ignore"):
        assert all(logp(value) > -INF for value in inside)
        assert not any(logp(value) > -INF for value in outside)


VECTORS = {
    "Dirichlet": (lambda: pm.Dirichlet.dist([1, 2, 3.0]), 0, 1),
    "StickBreakingWeights": (lambda: pm.StickBreakingWeights.dist(2.0, K=2), 0, 1),
    "ZeroSumNormal": (lambda: pm.ZeroSumNormal.dist(shape=3), -INF, 0),
    "MvNormal": (lambda: pm.MvNormal.dist(np.zeros(3), np.eye(3)), -INF, None),
    "MvStudentT": (lambda: pm.MvStudentT.dist(4, mu=np.zeros(3), scale=np.eye(3)), -INF, None),
    "walk": (lambda: pm.GaussianRandomWalk.dist(init_dist=normal(), steps=2), -INF, None),
    "AR": (lambda: pm.AR.dist([0.5], init_dist=normal(), steps=2), -INF, None),
    "mixture": (lambda: mixture(*(pm.Dirichlet.dist([a, 1, 1.0]) for a in (1, 5))), 0, 1),
    "radial": (lambda: fp.FATSO.dist(ratio=2, radius=pm.Gamma.dist(3, 1), shape=3), -INF, None),
}


@pytest.mark.parametrize("name", VECTORS)
def test_draws_of_vectors_fill_the_support(name):
    make, lower, total = VECTORS[name]
    support = support_of(make())
    assert np.all(support.lower == lower) and np.all(support.upper == INF)
    assert support.total == total
    draws = pm.draw(make(), 200, random_seed=0, mode=INTERPRETED)
    assert (draws.min(0) < 0).tolist() == [lower < 0] * 3
    sums = draws.sum(1)
    assert np.ptp(sums) > 1 if total is None else np.allclose(sums, total)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [n for n, (_, a, b) in SCALARS.items() if a not in (0, -INF) or b < INF]
)
def test_a_base_keeps_the_transform_inside_its_support(name):
    make, lower, upper = SCALARS[name]
    with pm.Model() as model:
        b = fp.Constrained("b", make(), "x0 <= x1", shape=2)
    logp, start = model.logp(), model.initial_point()
    (free,) = model.value_vars
    graphs = [logp, pt.grad(logp, free), *model.replace_rvs_by_values([b])]
    function = pm.compile([free], graphs, mode=INTERPRETED)
    for step in ([0, 0], [-3, -3], [3, 3], [3, -3]):
        value, gradient, (first, second) = function(start[free.name] + step)
        assert np.isfinite([value, *gradient]).all() and lower < first < second < upper


REFUSED = {
    "Censored": (lambda: pm.Censored.dist(normal(), 0, None), "positive probability"),
    "Hurdle": (lambda: pm.HurdleGamma.dist(0.5, 2, 1), "positive probability"),
    "DiracDelta": (lambda: pm.DiracDelta.dist(1.0), "positive probability"),
    "clipped": (lambda: custom(lambda x: pt.clip(x, 0, 1), normal), "positive probability"),
    "rounded": (lambda: custom(pt.floor, normal), "positive probability"),
    "apart": (lambda: mixture(uniform(0, 1), uniform(2, 3)), "gap"),
    "inverted": (lambda: custom(lambda x: 1 / x, partial(uniform, -1, 1)), "gap"),
    "Interpolated": (lambda: pm.Interpolated.dist(np.arange(4.0), np.r_[1.0, 0, 0, 1]), "gap"),
    "density": (lambda: by_density(lambda x: pt.log(x**2 - 1) - x**2), "gap"),
    "empty": (lambda: truncated(pm.HalfNormal.dist(), upper=-1), "empty"),
    "data": (lambda: uniform(0, pm.Data("top", 1.0)), "must be fixed"),
    "dims data": (lambda: pm.Pareto.dist(2, pmd.Data("m", 1.0).values), "must be fixed"),
    "random": (lambda: pm.Wald.dist(1, 1, alpha=pm.HalfNormal("a")), "must be fixed"),
    "dims": (lambda: uniform(0, pmd.HalfNormal("a").values), "must be fixed"),
    "truncation": (lambda: truncated(pm.Gamma.dist(2, 1), upper=pm.Data("a", 3.0)), "be fixed"),
    "shift": (lambda: custom(pt.add, pm.HalfNormal.dist, pm.Data("a", 0.0)), "must be fixed"),
    "sign": (lambda: custom(pt.mul, pm.HalfNormal.dist, pm.Normal("a", 1)), "must be fixed"),
    "moving density": (
        lambda: by_density(lambda x, a: pt.log(x - a) - x, pm.Normal("a")),
        "must be fixed",
    ),
    "rising walk": (
        lambda: pm.RandomWalk.dist(normal(), pm.HalfNormal.dist(), steps=2),
        "zero at some vectors",
    ),
    "ball": (lambda: fp.FATSO.dist(ratio=2, radius=uniform(), shape=3), "bounded radius"),
    "unnormalised": (
        lambda: mixture(*(fp.Constrained.dist(normal(a), "x0 >= 0", shape=3) for a in (0, 1))),
        "weights would be wrong",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_base_without_one_fixed_interval_is_refused(name):
    make, message = REFUSED[name]
    with pm.Model(), pytest.raises(ValueError, match=message):
        fp.Constrained("b", make(), "x0 <= x1", shape=3)


def test_parameters_that_leave_the_support_alone_may_move():
    with pm.Model():
        mu, scale = pm.Data("mu", 1.0), pmd.HalfNormal("scale").values
        for dist, lower, upper in [
            (custom(lambda x, a, b: a + b * x, normal, mu, scale), -INF, INF),
            (custom(pt.mul, pm.HalfNormal.dist, 2 * scale), 0, INF),
            (pm.LogitNormal.dist(mu, scale), 0, 1),
            (truncated(pm.Gamma.dist(2, scale), upper=4), 0, 4),
            (mixture(normal(mu), uniform(0, scale)), -INF, INF),
            (by_density(lambda x, a: -pt.abs(x - a), mu), -INF, INF),
        ]:
            assert support_of(dist)[:2] == (lower, upper)


def test_a_radius_must_be_positive_wherever_its_parameters_go():
    with pm.Model():
        data, positive = pm.Data("data", 1.0), pm.HalfNormal("positive")
        for radius in [
            truncated(pm.HalfCauchy.dist(1), upper=5),
            custom(pt.exp, normal),
            uniform(positive, positive + 1),
            pm.Pareto.dist(3, data),
        ]:
            assert fp.FATSO.dist(ratio=2, radius=radius, shape=3).type.shape == (3,)
        for radius in [uniform(data, 9), uniform(pm.Normal("any", 1), 9), custom(pt.neg, uniform)]:
            with pytest.raises(ValueError, match="positive numbers"):
                fp.FATSO.dist(ratio=2, radius=radius, shape=3)


@pytest.mark.parametrize(
    "radius",
    [lambda: truncated(pm.HalfCauchy.dist(1), 3, 4), lambda: custom(pt.exp, normal)],
    ids=["Truncated", "CustomDist"],
)
def test_fatso_starts_inside_the_support_of_its_radius(radius):
    with pm.Model() as model:
        fp.FATSO("b", ratio=2, radius=radius(), shape=3)
    assert np.isfinite(model.compile_logp(mode=INTERPRETED)(model.initial_point()))


def test_a_truncated_prior_for_sigma():
    prior = truncated(pm.HalfCauchy.dist(1), upper=5)
    data = {"x": [0, 1, 2, 3, 4], "y": [0.1, 1.3, 1.8, 3.2, 3.7]}
    model = fp.Regression("y ~ x", data, other_priors={"sigma": prior}).build_model()
    assert "sigma" in model.named_vars


@pytest.mark.slow
def test_scalars_sample_cleanly_on_their_supports():
    cases = {
        "top": (truncated(pm.HalfCauchy.dist(1), upper=5), np.log(26) / 2 / np.arctan(5)),
        "far": (truncated(pm.Exponential.dist(1), 3, 4), stats.truncexpon(1, 3).mean()),
        "shifted": (custom(pt.add, pm.Exponential.dist, 2.0), 3),
        "wald": (pm.Wald.dist(1, 4, alpha=2), 3),
    }
    with pm.Model() as model:
        for name, (dist, _) in cases.items():
            model.register_rv(on_support(dist), name)
    posterior = nuts(model, cores=1, target_accept=0.9).posterior
    for name, (_, mean) in cases.items():
        assert_mean(posterior[name], mean)
