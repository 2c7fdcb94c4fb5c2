"""The compiled density is that of `build_model`, and nutpie gets the gradient that is meant."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import families, geometry, priors
from fatso_pm.families.compiled import LikelihoodTerm
from fatso_pm.posterior import cases
from fatso_pm.priors.compiled import PriorTerm
from fatso_pm.samplers.density import log_density
from fatso_pm.samplers.records import linear_map
from tests.kit.checks import assert_same_moments
from tests.kit.density import DEFAULT_OPTIONS, Compiled, assert_density_matches_the_model
from tests.kit.oracle import simulate

X, Y = simulate(40, 5)
RNG = np.random.default_rng(0)
WEIGHTS, OFFSET, COUNTS = RNG.uniform(0.5, 2, 40), RNG.normal(size=40) / 5, RNG.poisson(2, 40)
GIVEN = {
    "sigma": pm.HalfNormal.dist(3),
    "Intercept": pm.Normal.dist(1, 2),
    "x0": pm.Normal.dist(0.3, 1),
}
CASES = {
    "default": {},
    "wide": dict(data=simulate(6, 12)),
    "wide with a sum": dict(data=simulate(6, 12), constraints=c.total(equals=0)),
    "wide with a sign": dict(
        data=simulate(6, 12),
        constraints="x1 >= 0",
        prior=priors.elastic_net(),
        other_priors=GIVEN,
        unpenalized="x0",
    ),
    "weights and offset": dict(
        weights=WEIGHTS, offset=OFFSET, unpenalized=["x1"], standardize="norm"
    ),
    "no intercept": dict(intercept=False, prior=priors.fatso(m=3, k=0.1)),
    "known sigma": dict(sigma=2, prior=priors.fatso(scale=0.5), standardize=False),
    "lasso": dict(prior=priors.lasso(k=2, weights=[1, 2, 0, 1, 3]), constraints=c.total(equals=1)),
    "ridge": dict(prior=priors.ridge(), constraints=[c.increasing(), "x0 >= -1"]),
    "net": dict(prior=priors.elastic_net(), constraints=c.simplex()),
    "net given sigma": dict(prior=priors.elastic_net(k=3, l1_ratio=0.7)),
    "fused": dict(prior=priors.fused_lasso(), constraints="Intercept + x0 <= 0"),
    "only fused": dict(prior=priors.fused_lasso(k=2, l1_ratio=0)),
    "two kinds of sign": dict(constraints=c.nonnegative(), unpenalized=["x0"]),
    "flat": dict(prior=priors.flat(), constraints=c.bounds(lower=0, upper=0.5)),
    "given": dict(other_priors=GIVEN, unpenalized=["x0"]),
    "many bounds": dict(
        data=simulate(30, 60), constraints=[c.bounds(upper=0.4), c.nonnegative(range(40))]
    ),
    "long order": dict(data=simulate(30, 90), constraints=c.decreasing()),
    "diagonal": dict(
        data=simulate(10, 600), constraints=[c.nonnegative(range(3, 600)), c.simplex(range(3))]
    ),
    "wide with rules": dict(
        data=simulate(6, 12),
        constraints=[c.nonnegative(range(5)), "x5 <= x6 <= 1"],
        unpenalized="x0",
    ),
    "a floor on the strength": dict(
        data=(np.c_[X[:, 0], X[:, 0] + 1e-4 * X[:, 1]], Y / 9 + X[:, 1])
    ),
    "quantile of varying spread": dict(data=(X, Y * np.exp(2 * X[:, 0])), family="quantile"),
    "poisson": dict(data=(sparse.csr_array(X * (X > 1)), COUNTS), family="poisson", offset=OFFSET),
    "quantile": dict(family=families.quantile(0.8), weights=WEIGHTS, prior=priors.lasso(k=1)),
    "cox": dict(data=(X, COUNTS), family=families.cox(Y > 0), weights=WEIGHTS),
    "known alpha": dict(data=(X, COUNTS), family=families.negative_binomial(1.5), weights=WEIGHTS),
    "breslow": dict(data=(X, COUNTS), family=families.cox(Y > 0, "breslow"), prior=priors.lasso()),
    "rates": dict(data=(X, COUNTS / WEIGHTS), family="poisson", weights=WEIGHTS),
    "no strength": dict(prior=priors.ridge(k=0), constraints="x0 + x1 <= 1"),
    "intervals and a polyhedron": dict(
        constraints=["0 <= x0 <= 1", "x1 <= x2 <= 1", "x1 >= 0"], unpenalized="x0"
    ),
    **{
        link: dict(data=(X, COUNTS), family=families.binomial(COUNTS + 3 * (Y > 0) + 1, link))
        for link in ("logit", "probit", "cloglog", "log_complement")
    },
}


def regression(data=(X, Y), **options):
    return fp.Regression.from_arrays(*data, **options)


def test_the_cases_cover_all_that_the_density_declares():
    densities = [Compiled(regression(**options), 0.85) for options in CASES.values()]
    parts = [each.density for each in densities]
    assert {part.observed.term for part in parts} == set(LikelihoodTerm)
    assert {part.penalised.term for part in parts} == set(PriorTerm)
    placements = [each.posterior.approximation.placement for each in densities]
    assert {type(wall) for p in placements for wall in p.walls} == cases.WALLS
    assert any(len(p.walls) > 1 for p in placements) and any(p.chart.chains for p in placements)
    assert any(part.tied_scale.follows_sigma for part in parts)
    assert any(part.scale.floor for part in parts)
    assert any(len(part.tradeoff.squares) for part in parts)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.smoke] * (n in ("net", "cox"))) for n in CASES]
)
def test_density_matches_the_model(name):
    assert_density_matches_the_model(regression(**CASES[name]))


def corner_slope(posterior, u, scale):
    """Return how fast the log prior falls as a coefficient leaves zero, from the formulas."""
    prior = posterior.shrinkage.prior
    if prior.name == "fatso":
        ratio = prior.ratio_for(posterior.shrinkage.p)
        root = np.sqrt(np.abs(u).sum() ** 2 + (ratio**2 - 1) * (u**2).sum())
        return geometry.norm(u, ratio=ratio) ** 2 / root / scale**2
    share = {"lasso": 1.0, "ridge": 0.0, "flat": 0.0}.get(prior.name, None)
    share = prior.l1_ratio if share is None else share
    if prior.name == "elastic_net":
        return share / (share * scale + (1 - share) * scale**2)
    return share / scale


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_in_use_differs_from_the_true_one_only_by_rounded_corners(name):
    reg, rng = regression(**CASES[name]), np.random.default_rng(2)
    used, exact = Compiled(reg, target_accept=0.85), Compiled(reg, target_accept=1)
    posterior, rounding = used.posterior, used.density.penalised.rounding
    multipliers = posterior.problem.prior_multipliers[: posterior.size]
    # Every corner that the rules let a coefficient cross is rounded.
    has_corners = corner_slope(posterior, np.ones(1), 1.0) > 0
    inequalities = posterior.rules.A.toarray()[~posterior.rules.equal]
    crossing = (multipliers > 0) & ~inequalities.any(axis=0)
    assert np.array_equal(rounding > 0, crossing & has_corners)

    def nats_from_corner(theta):
        draw = used.draw(theta)
        u = multipliers * draw.b
        return u * corner_slope(posterior, u, draw.scale)

    theta = rng.normal(size=used.size)
    if rounding.any():
        j = rounding.argmax()

        def miss(point):
            return nats_from_corner(point)[j] - rounding[j] / 2

        theta = optimize.least_squares(miss, theta).x
        assert abs(nats_from_corner(theta)[j]) < rounding[j]

    draw, nats = used.draw(theta), nats_from_corner(theta)
    inside = np.abs(nats) < rounding
    change_of_sign = np.zeros(len(nats))
    change_of_sign[inside] = nats[inside] / rounding[inside] - np.sign(nats[inside])
    slope = corner_slope(posterior, multipliers * draw.b, draw.scale)
    force = -slope * multipliers * change_of_sign

    (logp, gradient), (true_logp, true_gradient) = used(theta), exact(theta)
    directions = np.array([*np.eye(used.size)[-3:], *rng.normal(size=(3, used.size))])
    slopes = exact.slopes(lambda point: exact(point)[0], theta, directions)
    assert logp == true_logp
    assert directions @ true_gradient == pytest.approx(slopes, rel=1e-4, abs=1e-4)

    def shrunk(point):
        """The coefficients, on which the force acts in units that follow the prior's scale."""
        there = used.draw(point)
        if not has_corners:
            return there.b
        if posterior.shrinkage.prior.name == "fatso":
            return there.b * draw.scale / there.scale
        return there.b * corner_slope(posterior, None, there.scale) / slope

    change = used.slopes(shrunk, theta, directions) @ force
    assert change.any() == rounding.any()
    tolerance = 1e-5 * np.abs(change).max()
    assert_allclose(directions @ (gradient - true_gradient), change, rtol=0, atol=tolerance)


@pytest.mark.parametrize("field", ["observed", "penalised"])
def test_a_term_that_is_not_listed_is_never_taken_for_another(field):
    density = Compiled(regression(), 0.85)
    density.packed.record[field]["term"] = 99
    theta, gradient = np.zeros((2, density.size))
    assert np.isnan(log_density(density.packed.record[0], theta, gradient, True, True)[0])


@dataclass(frozen=True, repr=False)
class Uncompiled(type(families.poisson())):
    def compiled(self, response):
        return None


@dataclass(frozen=True, repr=False, kw_only=True)
class UncompiledRidge(type(priors.ridge())):
    compiled = None


@pytest.mark.parametrize(
    "options, arguments, reason",
    [
        (dict(data=(X, COUNTS), family=Uncompiled()), {}, "no compiled term for the family"),
        (dict(prior=UncompiledRidge()), {}, "no compiled term for the prior"),
        (dict(constraints=c.l1_ball(1)), {}, "not linear"),
        (dict(prior=priors.lasso(bound=1)), {}, "not linear"),
        (dict(constraints=c.bounds(lower=1, upper=1)), {}, "fix every coefficient"),
        (dict(other_priors={"sigma": pm.Exponential.dist(1)}), {}, "prior of 'sigma'"),
        (dict(other_priors={"Intercept": pm.HalfNormal.dist(1)}), {}, "prior of 'Intercept'"),
        ({}, {"nuts_sampler": "pymc"}, "'nuts_sampler'"),
        ({}, {"nuts": {"target_accept": 0.9, "max_treedepth": 5}}, "'max_treedepth'"),
    ],
)
def test_what_is_not_on_the_list_says_why(options, arguments, reason):
    posterior = regression(**options)._posterior
    assert reason in cases.why_not_compiled(posterior, DEFAULT_OPTIONS | arguments)


@pytest.mark.slow
def test_the_result_records_which_density_ran_and_both_agree():
    options = dict(random_seed=1, quiet=True, cores=1)
    fast = regression((X, COUNTS), family="poisson").sample(**options).posterior
    plain = regression((X, COUNTS), family=Uncompiled()).sample(**options).posterior
    assert fast.attrs["density"] == "compiled" and "not_compiled_because" not in fast.attrs
    assert plain.attrs["density"] == "pymc" and "family" in plain.attrs["not_compiled_because"]
    for name in ("beta", "Intercept", "strength"):
        assert_same_moments(fast[name], plain[name])


@pytest.mark.parametrize("matrix", [np.arange(6.0).reshape(2, 3), np.eye(20, 30), np.zeros((0, 3))])
def test_a_linear_map_gives_its_matrix_back(matrix):
    assert np.array_equal(linear_map(sparse.csr_array(matrix)).toarray(), matrix)
