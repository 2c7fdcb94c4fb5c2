"""Every prior keeps the promises of `Prior`. A new one is tested as soon as it is exported."""

import pickle
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

import fatso_pm as fp
from fatso_pm import priors
from fatso_pm.distributions.graph import INTERPRETED
from fatso_pm.posterior.shrinkage import Shrinkage
from fatso_pm.priors.base import PenaltyWeights
from fatso_pm.priors.names import MAKERS
from tests.kit.density import assert_density_matches_the_model
from tests.kit.oracle import simulate

X, Y = simulate(40, 4)
# The defaults of every prior, and then other arguments.
PRIORS = [
    *(make() for make in MAKERS.values()),
    priors.fatso(m=3),
    priors.lasso(weights=[1, 2, 0.5, 3]),
    priors.lasso(weights="adaptive"),
    *(priors.elastic_net(l1_ratio=share) for share in (0, 0.9, 1)),
    *(priors.fused_lasso(l1_ratio=share) for share in (0.2, 1)),
]
each_prior = pytest.mark.parametrize("prior", PRIORS, ids=repr)
each_penalty = pytest.mark.parametrize("prior", [p for p in PRIORS if not p.is_flat], ids=repr)


def shrinkage_of(prior):
    """Return the prior as the posterior has it, on four coefficients."""
    reg = fp.Regression.from_estimate(np.arange(1.0, 5.0), np.eye(4), prior=prior)
    return Shrinkage(reg._hyperpriors.problem, mean_working_scale=1.0)


def penalty_of(problem, b):
    return problem.penalty.value(problem.scaling.from_user(b))


def log_density(shrinkage, scale, points):
    logp = pm.logp(shrinkage.dist(pt.constant(scale, dtype="float64")), points, warn_rvs=False)
    return logp.eval(mode=INTERPRETED).reshape(len(points), -1).sum(1)


@each_prior
def test_its_arguments_make_it_again(prior):
    for again in (MAKERS[prior.name](**prior.arguments), pickle.loads(pickle.dumps(prior))):
        assert again == prior and hash(again) == hash(prior) and repr(again) == repr(prior)


@each_prior
def test_one_spelling_replaces_another(prior):
    assert prior.learned != prior.is_flat
    assert set(prior.tunable) <= {*prior.strengths, *prior.selectivities}
    for first in prior.tunable:
        for second in prior.tunable:
            changed = prior.at(first, 2.0).at(second, 3.0)
            rivals = prior.strengths if second in prior.strengths else prior.selectivities
            assert {n: v for n, v in changed.arguments.items() if n in rivals} == {second: 3.0}


@each_penalty
def test_the_density_is_the_exponential_of_the_solvers_penalty(prior):
    shrinkage, points = shrinkage_of(prior), np.random.default_rng(0).normal(size=(5, 4))
    problem = shrinkage.problem
    penalties = np.array([penalty_of(problem, b) for b in points])
    for scale in (0.3, 2.0):
        lam = shrinkage.prior.lam_at(scale, 4)
        assert shrinkage.prior.scale_at(lam, 4) == pytest.approx(scale)
        logp = log_density(shrinkage, scale, points * problem.prior_multipliers)
        assert np.ptp(logp + lam * penalties) < 1e-9


@pytest.mark.parametrize(
    "prior", [p for p in PRIORS if p.learned and "weights" not in p.arguments], ids=repr
)
def test_the_normaliser_follows_the_scale(prior):
    problem = fp.Regression.from_estimate(np.ones(2), np.eye(2), prior=prior)._problem
    shrinkage, masses, normalisers = Shrinkage(problem, mean_working_scale=1.0), [], []
    for scale in (0.5, 2.0):
        line, step = np.linspace(-40 * scale, 40 * scale, 1600, retstep=True)
        grid = np.stack(np.meshgrid(line, line), -1).reshape(-1, 2)
        masses.append(np.exp(log_density(shrinkage, scale, grid)).sum() * step**2)
        each = shrinkage.prior.log_normaliser(pt.constant(scale, dtype="float64"), 2)
        at_zero = log_density(shrinkage, scale, np.zeros((1, 2)))[0]
        normalisers.append(at_zero + 2 * each.eval(mode=INTERPRETED))
    assert masses[0] == pytest.approx(masses[1], rel=1e-3)
    assert normalisers[0] == pytest.approx(normalisers[1])
    if prior.has_exact_draws:
        assert masses[0] == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize("prior", [p for p in PRIORS if p.has_exact_draws], ids=repr)
def test_draws_have_about_the_stated_spread_and_scale(prior):
    shrinkage, scale = shrinkage_of(prior), 1.7
    draws = pm.draw(shrinkage.dist(scale), 400, random_seed=0, mode=INTERPRETED)
    assert draws.std() == pytest.approx(shrinkage.marginal_sd * scale, rel=0.25)
    problem = shrinkage.problem
    penalty = np.mean([penalty_of(problem, u / problem.prior_multipliers) for u in draws]) / 4
    assert prior.likeliest_scale(penalty, 4) == pytest.approx(scale, rel=0.25)


@each_prior
def test_no_nearby_point_beats_the_mode_under_the_density(prior):
    prior = prior if prior.is_flat else prior.at("k", 3.0)
    estimate, rng = np.array([2.0, 0.1, -1.5, 1.0]), np.random.default_rng(0)
    reg = fp.Regression.from_estimate(estimate, np.eye(4) / 9, prior=prior, constraints="x0 <= 1")
    mode = reg.find_map().coef.to_numpy()
    shrinkage = Shrinkage(reg._hyperpriors.problem, mean_working_scale=1.0)
    points = np.vstack(
        [mode, mode + 1e-3 * rng.normal(size=(200, 4)) * rng.integers(2, size=(200, 4))]
    )
    points = points[points[:, 0] <= 1]
    scale = 1.0 if prior.is_flat else shrinkage.given_scale(1.0)
    logp = log_density(shrinkage, scale, points * shrinkage.problem.prior_multipliers)
    posterior = logp - 9 * ((points - estimate) ** 2).sum(1) / 2
    assert posterior[0] >= posterior.max() - 1e-12


@each_penalty
def test_the_tuned_fit_lies_on_the_path_and_is_stored_whole(prior):
    reg = fp.Regression.from_arrays(X, Y, prior=prior)
    fit = pickle.loads(pickle.dumps(reg.find_map()))
    path = reg.path(values=[10 * fit.k, fit.k])
    assert_allclose(path.coef.iloc[1], fit.coef, atol=1e-9)
    assert path.table["df"].iloc[1] == pytest.approx(fit.df)
    assert path.table["penalty"].is_monotonic_increasing


@each_prior
def test_the_compiled_density_serves_it_if_it_says_so(prior):
    reg = fp.Regression.from_arrays(X, Y, prior=prior, constraints="x0 + x1 == 0.2")
    if prior.compiled is None:
        assert reg.sample(quiet=True, random_seed=0).posterior.attrs["density"] == "pymc"
    else:
        assert_density_matches_the_model(reg)


def test_a_factor_in_the_penalty_leaves_the_default_spread_alone():
    class Fourfold(type(priors.lasso())):
        def penalty_weights(self, p):
            return PenaltyWeights(l1=4.0)

    assert Fourfold().marginal_sd(3) == pytest.approx(2**0.5)


def test_a_prior_that_lacks_a_part_cannot_be_made():
    @dataclass(frozen=True)
    class Unfinished(priors.Prior):
        name = "unfinished"

    with pytest.raises(TypeError, match="abstract methods 'distribution', 'penalty_weights'"):
        Unfinished()
    with pytest.raises(TypeError, match="prior must come from"):
        fp.Regression.from_arrays(X, Y, prior="lasso")
