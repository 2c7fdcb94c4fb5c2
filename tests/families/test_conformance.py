"""Every family keeps the promises of `Family`. A new one is tested as soon as it is exported."""

import inspect
import pickle
from ast import literal_eval
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import fatso_pm as fp
from fatso_pm import families, priors
from fatso_pm.distributions.graph import INTERPRETED
from fatso_pm.families.names import MAKERS
from fatso_pm.observations import Observations
from tests.kit.checks import assert_mean
from tests.kit.density import assert_density_matches_the_model

N, SLOPES = 500, np.array([0.6, -0.4, 0.0])
PARAMETER = 1.5  # sigma, or the family's own
TRIALS = 1 + np.arange(N) % 4
# The defaults of every family that has some, and then other arguments.
FAMILIES = [
    *(
        make()
        for make in MAKERS.values()
        if all(p.default is not p.empty for p in inspect.signature(make).parameters.values())
    ),
    *(families.binomial(TRIALS, link) for link in ("probit", "cloglog", "log_complement")),
    *(families.cox(np.arange(N) % 5 > 0, ties) for ties in ("efron", "breslow")),
    families.quantile(0.8),
]


class Example:
    """Data from a family, with whole weights and an offset. ``fixed`` has no unknown parameter."""

    def __init__(self, family):
        rng = np.random.default_rng(0)
        self.family = family
        self.fixed = family.at(PARAMETER) if family.unknown_parameter else family
        self.X = rng.uniform(-1, 1, (N, 3))
        self.weights, self.offset = rng.integers(1, 3, N), rng.uniform(-0.1, 0.1, N)
        self.level = 0.5 if family.ceiling is None else family.ceiling - 1.3
        self.eta = self.X @ SLOPES + self.offset + self.level
        self.trials = family.columns.get("trials", np.ones(N, int))
        self.y = self.draw(self.eta, rng)
        if family.compares_rows:
            self.y = np.ceil(10 * rng.exponential(1 / self.y))
        elif family.predicted_name:
            self.y = self.y + rng.normal(size=N)
        columns = {"weights": self.weights, "offset": self.offset, **family.columns}
        self.response = family.read(
            pd.Series(self.y, name="y"), {role: pd.Series(v) for role, v in columns.items()}
        )

    def draw(self, eta, rng):
        return self.fixed.draw(self.family.mean(eta), PARAMETER, self.trials, None, rng)

    def regression(self, **options):
        options |= dict(family=self.family, weights=self.weights, offset=self.offset)
        return fp.Regression.from_arrays(self.X, self.y, **options)


@pytest.fixture(params=FAMILIES, ids=repr)
def example(request):
    return Example(request.param)


def test_every_family_is_among_the_examples():
    assert {family.name for family in FAMILIES} == set(MAKERS)


def test_its_arguments_make_it_again(example):
    family = example.family
    for again in (MAKERS[family.name](**family.arguments), pickle.loads(pickle.dumps(family))):
        assert type(again) is type(family) and repr(again) == repr(family)


def test_the_link_inverts_the_mean(example):
    family, eta = example.family, np.sort(example.eta)
    assert_allclose(family.link(family.mean(eta)), eta, atol=1e-10)
    assert ((np.diff(family.mean(eta)) < 0) == family.decreasing).all()


def test_derivatives_are_those_of_a_convex_loss(example):
    family, eta, response = example.fixed, example.eta, example.response
    gradient, hessian = family.derivatives(eta, response)
    for direction in np.random.default_rng(1).normal(size=(3, N)):
        up, down = eta + 1e-6 * direction, eta - 1e-6 * direction
        slope = (family.loss(up, response) - family.loss(down, response)) / 2e-6
        assert gradient @ direction == pytest.approx(slope, rel=1e-6, abs=1e-6)
        change = (
            family.derivatives(up, response)[0] - family.derivatives(down, response)[0]
        ) / 2e-6
        product = hessian(direction) if family.compares_rows else hessian * direction
        assert_allclose(product, change, atol=1e-6)
        assert direction @ product >= 0
    assert (family.curvatures(eta, response) >= 0).all()
    if family.kink_slopes:
        assert set(gradient / response.weights) == set(family.kink_slopes)


def test_deviance_and_score_follow_the_loss(example):
    family, response = example.fixed, example.response

    def rise(function):
        return function(example.eta - 0.3 * example.X[:, 0] ** 2, response) - function(
            example.eta, response
        )

    assert rise(family.deviance) == pytest.approx(2 * rise(family.loss))
    assert round(rise(family.score) / rise(family.loss), 9) in (1, 2)
    assert family.deviance(example.eta, response) > 0


def test_a_weight_counts_rows(example):
    family, response = example.fixed, example.response
    rows = np.repeat(np.arange(N), example.weights)
    long = response.take(rows, np.ones(len(rows)))
    assert family.loss(example.eta[rows], long) == pytest.approx(family.loss(example.eta, response))
    assert family.level(long) == pytest.approx(family.level(response))
    if example.family.unknown_parameter:
        estimate = family.estimate(example.eta, response)
        assert family.estimate(example.eta[rows], long) == pytest.approx(estimate)


def test_the_level_makes_up_for_an_offset(example):
    family, response = example.family, example.response
    shifted = replace(response, offset=response.offset - 3)
    expected = family.level(response) + 3 * family.has_intercept
    assert family.level(shifted) == pytest.approx(expected)


def test_margins_say_where_the_loss_can_fall_for_ever(example):
    family, response = example.fixed, example.response
    operator, pinned, mass = family.contrasts(response)
    assert operator.shape == (len(pinned), N) and len(mass) == len(pinned)
    direction = np.linalg.lstsq(operator.toarray(), np.where(pinned, 0.0, 1.0))[0]
    losses = [family.loss(example.eta + t * direction, response) for t in (0, 1, 2)]
    assert pinned.all() or losses[0] > losses[1] > losses[2]
    if pinned.any() and family.ceiling is None:
        direction = np.linalg.lstsq(operator.toarray(), np.where(pinned, 1.0, 0.0))[0]
        assert min(family.loss(example.eta + t * direction, response) for t in (-9, 9)) > losses[0]


def test_folds_hold_all_the_data_once_and_share_the_events(example):
    family, problem = example.fixed, example.regression()._problem
    observations = Observations.of(problem)
    deal = observations.deal(4, np.random.default_rng(0))
    assert np.array_equal(deal.sum(0), observations.counts)
    assert np.ptp(deal @ observations.events) <= 1
    rows, single = observations.whole
    dealt = np.bincount(rows, family.derivatives(example.eta[rows], single)[0], N)
    assert_allclose(dealt, family.derivatives(example.eta, example.response)[0], atol=1e-10)


def test_the_likelihood_in_pymc_is_the_one_in_numpy(example):
    family, response = example.family, example.response
    dist = family.likelihood(pt.constant(example.eta), pt.constant(PARAMETER), response)
    logp = pm.logp(dist, family.observed(response), warn_rvs=False).eval(mode=INTERPRETED)
    many = np.broadcast_to(example.eta, (2, 3, N))
    values = family.log_likelihoods(many, np.full((2, 3, 1), PARAMETER), response)
    assert_allclose(values, np.broadcast_to(response.weights * logp, many.shape), rtol=1e-9)


def test_draws_follow_the_likelihood(example):
    family, many = example.fixed, np.broadcast_to(example.eta, (1000, N))
    draws = example.draw(many, np.random.default_rng(1))
    if family.predicted_name:
        assert np.array_equal(draws, family.mean(many))
        return
    # Bartlett's identities: the score has mean 0, and its variance is the expected curvature.
    response = replace(example.response, y=draws, weights=np.ones(N))
    score, curvature = family.derivatives(many, response)
    variance = PARAMETER**2 if family.has_sigma else 1.0
    assert_mean(score.mean(1), 0)
    assert_mean((score**2 - variance * curvature).mean(1), 0)
    # Two moments do not fix a shape, so compare the distribution function with PyMC's draws.
    dist = family.likelihood(pt.constant(example.eta), pt.constant(PARAMETER), example.response)
    theirs = pm.draw(dist, 1000, random_seed=2, mode=INTERPRETED)
    for cut in np.quantile(example.y, [0.1, 0.5, 0.9]):
        assert_mean((draws <= cut).mean(1) - (theirs <= cut).mean(1), 0)


@pytest.mark.parametrize("family", [f for f in FAMILIES if f.unknown_parameter], ids=repr)
def test_the_prior_that_is_printed_is_the_one_in_use(family):
    name, _, arguments = family.parameter.prior.partition("(")
    printed = getattr(pm, name).dist(*np.atleast_1d(literal_eval("(" + arguments)))
    logps = [pm.logp(dist, [0.1, 1.0, 9.0]) for dist in (printed, family.parameter_prior())]
    assert_allclose(*(logp.eval(mode=INTERPRETED) for logp in logps))


def test_the_mode_minimises_loss_and_penalty_under_a_rule(example):
    family, response = example.family, example.response
    options = dict(prior=priors.lasso(k=2), constraints="x0 + x1 <= -0.1", standardize=False)
    fit = example.regression(**options).find_map()

    def objective(values):
        slopes, level, log_parameter = values[:3], values[3], values[4]
        at = family.at(np.exp(log_parameter)) if family.unknown_parameter else family
        eta = example.X @ slopes + level + example.offset
        return at.loss(eta, response) + 2 * np.abs(slopes).sum()

    estimates = fit.parameters.values() if family.unknown_parameter else [1.0]
    mode = np.r_[fit.coef, fit.intercept, np.log(*estimates)]
    rival = optimize.minimize(
        objective,
        np.r_[0, -0.1, 0, example.level, 0],
        method="COBYLA",
        constraints={"type": "ineq", "fun": lambda values: -0.1 - values[0] - values[1]},
        options={"rhobeg": 0.05, "tol": 1e-7, "catol": 1e-12, "maxiter": 2000},
    )
    assert fit.binding == ["x0 + x1 <= -0.1"]
    assert -1e-8 < rival.fun - objective(mode) < 1e-2


@pytest.mark.parametrize("method", ["cv", "gcv", "bic"])
def test_tuning_finds_the_signal_and_can_be_bootstrapped(example, method):
    reg = example.regression(prior=priors.lasso())
    fit = reg.tune(method, values=[1000, 3, 0.3], progressbar=False)
    assert fit.coef["x0"] > 0.2 and np.isfinite(fit.tuning["score"]).all()
    draws = reg.bootstrap(4, fit=fit, random_seed=0, progressbar=False).draws
    assert (draws["x0"] > 0).all() and draws["x0"].nunique() == 4


def test_the_posterior_is_sampled_as_declared_and_agrees_with_the_mode(example):
    family, reg = example.family, example.regression(prior=priors.ridge(lam=0.1))
    is_compiled = family.compiled(example.response) is not None and not family.unknown_parameter
    if is_compiled:
        assert_density_matches_the_model(reg)
    idata = reg.sample(random_seed=1, quiet=True, cores=1)
    assert idata.posterior.attrs["density"] == ("compiled" if is_compiled else "pymc")
    table = reg.summary(idata).query("~index.str.startswith('slack')")
    assert (abs(table["mean"] - table["mode"]) < table["sd"]).all()
    predicted = reg.predict(idata, random_seed=0).posterior_predictive[family.predicted_name or "y"]
    assert predicted.shape == idata.log_likelihood["y"].shape == (4, 1000, N)


def test_a_parameter_that_runs_to_the_end_of_its_range_gives_no_mode():
    class WithoutALimit(type(families.negative_binomial())):
        def estimate(self, eta, response):
            return min(super().estimate(eta, response), self.parameter.highest)

    options = dict(family=WithoutALimit(), prior=priors.lasso(k=0.01))
    with pytest.raises(ValueError, match="alpha grows without limit"):
        fp.Regression.from_arrays([[0], [0], [1], [1]], [3, 3, 40, 40], **options).find_map()


def test_a_family_that_lacks_a_part_cannot_be_made():
    @dataclass(frozen=True)
    class Unfinished(families.Family):
        name = "unfinished"

    with pytest.raises(TypeError, match="abstract methods.*'likelihood'"):
        Unfinished()
    with pytest.raises(TypeError, match="family must be"):
        fp.Regression.from_arrays([[0], [1]], [0, 1], family=object())
