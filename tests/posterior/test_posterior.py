"""The helper's posteriors, against closed forms, quadrature and rejection sampling."""

import os
import pickle
import subprocess
import sys
import warnings
from contextlib import suppress

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import linalg, special, stats

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import families, geometry, priors
from tests.kit.checks import assert_mean, assert_same_moments, gradients_per_sample, nuts
from tests.kit.examples import DEMAND, LARGE_SETS, NAMES, example, grid_order
from tests.kit.oracle import load, simulate

arrays, estimate = fp.Regression.from_arrays, fp.Regression.from_estimate


def sample(reg, **options):
    """Sample, and treat any convergence warning as a failure."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", fp.ConvergenceWarning)
        return reg.sample(random_seed=1, quiet=True, **options)


def wide_like_the_eye_data():
    X, y = simulate(120, 200, correlation=0.6, noise=0.7)
    return arrays(X, y + X[:, 3:30].mean(1))


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(
            lambda: fp.Regression("lpsa ~ .", load("prostate_1996")), marks=pytest.mark.smoke
        ),
        lambda: fp.Regression("y ~ .", load("diabetes")),
        wide_like_the_eye_data,
        lambda: arrays(*simulate(20, 8, noise=100)),
        lambda: arrays(*simulate(2, 1)),
    ],
    ids=["prostate", "diabetes", "wide", "noise", "two rows"],
)
def test_the_default_posterior_converges(make):
    reg = make()
    idata = sample(reg)
    assert set(idata.posterior) == {"beta", "Intercept", "sigma", "strength"}
    assert int(idata.sample_stats["diverging"].sum()) == 0
    assert reg.summary(idata)["r_hat"].max() < 1.01


def test_ridge_matches_its_closed_form():
    X, y = simulate(30, 4)
    weights, offset = np.arange(30) % 3 + 1, np.linspace(0, 1, 30)
    options = dict(sigma=1.5, standardize=False, weights=weights, offset=offset)
    reg = arrays(
        X,
        y,
        prior=priors.ridge(lam=4),
        other_priors={"Intercept": pm.Normal.dist(0, 0.5)},
        **options,
    )
    A = np.c_[X, np.ones(30)]
    covariance = np.linalg.inv(A.T * weights @ A / 1.5**2 + 4 * np.eye(5))
    mean = covariance @ A.T @ (weights * (y - offset)) / 1.5**2
    draws = sample(reg).posterior["coefficients"]
    assert_mean(draws, mean)
    assert_mean((draws - mean) ** 2, np.diag(covariance))


def test_rounded_gradients_leave_the_draws_exact():
    reg = estimate(np.zeros(30), np.eye(30) * 100, prior=priors.lasso(lam=1))
    size = abs(sample(reg, draws=5000, target_accept=0.7).posterior["beta"])
    grid = np.linspace(0, 30, 300_001)
    density = np.exp(-grid - grid**2 / 200)
    for edge in (0.03, 0.2, 1):
        assert_mean(
            (size < edge).mean("predictor"), density[grid < edge].sum() / density.sum(), 1e-4
        )


def test_uncertainty_at_a_boundary():
    reg = estimate([-1], [[1]], names=["b"], prior=priors.flat(), constraints="b >= 0")
    idata = sample(reg, draws=4000)
    assert_mean(idata.posterior["beta"], 0.5251, 1e-4)
    assert_mean(1.0 * (idata.posterior["beta"] < 1.4120), 0.95)
    table = reg.summary(idata)
    assert table.loc["b", "mode"] == table.loc["slack: b >= 0", "mode"] == 0
    assert table.loc["slack: b >= 0", "mean"] == pytest.approx(table.loc["b", "mean"])


def test_a_learned_strength_under_an_equality_matches_quadrature():
    values = np.array([0.5, -0.2, 0.1, 0.3])
    reg = estimate(values, np.eye(4), constraints=c.total(equals=0))
    # On the plane, the prior at scale s is the prior at scale 1, stretched by s.
    axis = np.linspace(-3.5, 3.5, 60)
    u = (
        np.stack(np.meshgrid(axis, axis, axis), -1).reshape(-1, 3)
        @ linalg.null_space(np.ones((1, 4))).T
    )
    prior, scales = np.exp(-(geometry.norm(u, ratio=2) ** 2) / 2), np.linspace(0.02, 7.98, 200)
    density = np.array([prior @ np.exp(-((s * u - values) ** 2).sum(1) / 2) for s in scales])
    density *= stats.halfnorm.pdf(scales, scale=np.sqrt((values**2 + 1).sum()))
    strength = sample(reg, draws=4000).posterior["strength"]
    assert_mean(strength, np.average(scales, weights=density), 1e-3)
    assert_mean(1.0 * (strength < 0.2), np.average(scales < 0.2, weights=density), 1e-3)


def test_the_elastic_nets_learned_strength_is_unchanged_without_information():
    reg = estimate(
        np.zeros(5),
        1e8 * np.eye(5),
        prior=priors.elastic_net(),
        other_priors={"strength": pm.HalfNormal.dist(2)},
    )
    assert_mean(sample(reg, draws=3000).posterior["strength"], 2 * np.sqrt(2 / np.pi))


@pytest.mark.parametrize("name", LARGE_SETS)
@pytest.mark.parametrize("n", [200, 200_000])
def test_general_polyhedra_sample_cleanly(name, n):
    p, rules = LARGE_SETS[name]
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    reg = arrays(
        X,
        X @ rng.normal(size=p) + rng.normal(size=n),
        constraints=rules,
        prior=priors.fatso(scale=2),
    )
    idata = sample(reg)
    assert len(reg.find_map().binding) >= 5
    assert reg._problem.rules.contains(
        np.dstack([idata.posterior["beta"], idata.posterior["Intercept"]])
    ).all()
    assert gradients_per_sample(idata, "beta") <= 30


@pytest.mark.parametrize(
    "rules", [grid_order(4), c.increasing(), c.convex()], ids=["grid", "order", "convex"]
)
def test_a_strength_that_can_vanish_leaves_no_funnel_in_a_cone(rules):
    rng = np.random.default_rng(0)
    idata = sample(arrays(rng.normal(size=(30, 16)), rng.normal(size=30), constraints=rules))
    assert gradients_per_sample(idata, "strength") <= 30


@pytest.mark.parametrize("rule", ["x0 >= 0", "Intercept >= 0"])
def test_signs_on_penalised_and_unpenalised_coefficients_together(rule):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(40, 6)), rng.normal(size=40)
    idata = sample(arrays(X, y, constraints=[c.nonnegative(range(1, 6)), rule], unpenalized="x0"))
    assert gradients_per_sample(idata, "strength") <= 30


CURVED = {
    "demand": (
        DEMAND,
        lambda b: np.linalg.eigvalsh(b[:, [[0, 1], [1, 3]]])[:, 1] <= 0,
        priors.flat(),
    ),
    "bound": ((), lambda b: np.abs(b).sum(1) <= 3, priors.lasso(bound=3)),
    "gap": (
        c.nonlinear(lambda b: 1 - b[0] ** 2, convex=False),
        lambda b: np.abs(b[:, 0]) >= 1,
        priors.flat(),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CURVED)
def test_curved_rules_match_rejection_sampling(name):
    rules, inside, prior = CURVED[name]
    values = np.array([-0.3, 0.5, 0.2, -1.0, 0.4, 0.1])
    proposals = values + np.random.default_rng(0).normal(size=(400_000, 6))
    if name == "demand":
        plane = linalg.null_space([[1, 1, 1, 0, 0, 0], [0, 1, 0, 1, 1, 0], [0, 0, 1, 0, 1, 1]])
        proposals = proposals @ plane @ plane.T
    idata = sample(
        estimate(values, np.eye(6), names=list("abcdef"), prior=prior, constraints=rules),
        draws=2000,
    )
    assert inside(idata.posterior["beta"].to_numpy().reshape(-1, 6)).all()
    assert_same_moments(idata.posterior["beta"], proposals[inside(proposals)])


@pytest.mark.parametrize("name", NAMES)
def test_each_family_matches_quadrature(name):
    X, y, family = example(name, 40)
    reg = arrays(
        X[:, :1],
        y,
        family=family,
        prior=priors.lasso(lam=2),
        constraints="x0 <= 1",
        standardize=False,
    )
    idata, problem = sample(reg), reg._problem
    slopes = np.linspace(-3, 1, 201)[1:] - 0.01
    levels = np.linspace(-4, 4, 200) + family.level(problem.response)
    levels = levels if family.has_intercept else levels[100:101]
    scale = idata.posterior.attrs["working_scale"]

    def log_density(b, level):
        eta = level + b * (X[:, 0] - X[:, 0].mean())
        if name == "log_complement" and eta.max() >= 0:
            return -np.inf
        return (
            -(family.loss(eta, problem.response) + 2 * abs(b)) / scale
            - (level - levels.mean()) ** 2 / 2 / prior_sd**2
        )

    prior_sd = 2.5 * (y.std() if name == "quantile" else 2)
    weights = special.softmax([[log_density(b, level) for level in levels] for b in slopes]).sum(1)
    assert_mean(idata.posterior["beta"], weights @ slopes, 2e-3)
    assert_mean(idata.posterior["beta"] ** 2, weights @ slopes**2, 2e-3)
    predictive = reg.predict(idata, random_seed=0)
    (draws,) = predictive.posterior_predictive.values()
    if name == "quantile":
        assert draws.name == "quantile" and (draws == predictive.posterior["mean"]).all()
    else:
        expected = predictive.posterior["mean"] * problem.response.trials
        assert float(draws.mean()) == pytest.approx(float(expected.mean()), rel=0.03)
    assert np.isfinite(az.loo(idata).elpd)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::fatso_pm.ConvergenceWarning")
@pytest.mark.parametrize("q, errors", [(0.5, stats.norm), (0.8, stats.t(3))])
def test_quantile_intervals_cover(q, errors):
    rng, covered = np.random.default_rng(0), []
    for seed in range(100):
        X = rng.normal(size=(200, 3))
        reg = arrays(
            X,
            X.sum(1) + 5 * errors.rvs(size=200, random_state=rng),
            family=families.quantile(q),
            prior=priors.flat(),
        )
        beta = reg.sample(400, chains=2, random_seed=seed, quiet=True).posterior["beta"]
        low, high = beta.quantile([0.05, 0.95], ("chain", "draw")).to_numpy()
        covered.extend((low < 1) & (1 < high))
    assert np.mean(covered) == pytest.approx(0.9, abs=4 * np.sqrt(0.09 / 300))


@pytest.mark.smoke
@pytest.mark.slow
def test_the_model_gives_the_same_posterior_and_predictions():
    data = load("prostate_1996")
    reg = fp.Regression(
        "lpsa ~ .", data, constraints=["lcp >= 0", "lbph >= 0"], weights=1 + data.index % 2
    )
    direct, model = sample(reg), reg.build_model()
    theirs = nuts(model)
    assert model is not reg.build_model() and [rv.name for rv in model.observed_RVs] == ["lpsa"]
    for name in direct.posterior:
        assert_same_moments(direct.posterior[name], theirs.posterior[name])
    expected = pm.compute_log_likelihood(
        direct, model=model, extend_inferencedata=False, progressbar=False
    )
    np.testing.assert_allclose(direct.log_likelihood["lpsa"], expected["lpsa"], rtol=1e-9)
    forward = pm.sample_posterior_predictive(
        direct, model, random_seed=0, progressbar=False
    ).posterior_predictive
    assert_same_moments(
        forward["lpsa"],
        reg.predict(direct, data[data.columns[::-1]], random_seed=0).posterior_predictive["lpsa"],
    )
    prior = pm.sample_prior_predictive(200, model, random_seed=0).prior
    assert prior["beta"].sel(predictor=["lcp", "lbph"]).min() >= 0


@pytest.mark.slow
@pytest.mark.parametrize("rules", [c.increasing(), c.total(equals=0)], ids=repr)
@pytest.mark.parametrize("prior", [priors.fatso(), priors.fused_lasso()], ids=repr)
def test_prior_draws_of_the_model_match_nuts_without_information(rules, prior):
    reg = estimate(
        np.zeros(3),
        1e8 * np.eye(3),
        prior=prior,
        constraints=rules,
        other_priors={"strength": pm.HalfNormal.dist(1)},
    )
    forward = pm.draw(reg.build_model()["beta"], 3000, random_seed=0)
    assert_same_moments(sample(reg).posterior["beta"], forward)


@pytest.mark.slow
def test_other_priors_of_any_kind():
    given = {
        "sigma": pm.Gamma.dist(400, 200),
        "Intercept": pm.Uniform.dist(5, 5.1),
        "strength": pm.LogNormal.dist(0, 0.01),
    }
    reg = arrays(*simulate(8, 2), other_priors=given)
    posterior = sample(reg).posterior
    assert (
        "sigma ~ Gamma" in repr(reg)
        and 5 < posterior["Intercept"].min() < posterior["Intercept"].max() < 5.1
    )
    assert float(posterior["sigma"].mean()) == pytest.approx(2, abs=0.2)
    assert float(posterior["strength"].mean()) == pytest.approx(1, abs=0.01)


def test_loo_prefers_the_true_rules():
    X, y = simulate(60, 5)
    fits = {rule: sample(arrays(X, y, constraints=rule)) for rule in ("x0 >= 0", "x0 <= 0")}
    assert az.compare(fits).index[0] == "x0 >= 0"


def test_trouble_is_reported():
    reg = arrays(*simulate(30, 3))
    with pytest.warns(fp.ConvergenceWarning, match="diverged.*effective sample size"):
        reg.sample(150, target_accept=0.02, random_seed=0)


@pytest.mark.slow
def test_a_terminal_shows_progress_unless_quiet():
    code = (
        "import sys, fatso_pm as fp\n"
        "reg = fp.Regression.from_estimate([1.0], [[1.0]])\n"
        "reg.sample(random_seed=0, quiet=True, compute_convergence_checks=False)\n"
        "print('between', flush=True)\n"
        "reg.sample(random_seed=0, compute_convergence_checks=False)"
    )
    screen, terminal = os.openpty()
    options = {"stdout": terminal, "stderr": terminal, "env": os.environ | {"TERM": "xterm"}}
    shown = b""
    with subprocess.Popen([sys.executable, "-c", code], **options):
        os.close(terminal)
        with suppress(OSError), open(screen, "rb", buffering=0) as output:
            while more := output.read(4096):
                shown += more
    quiet, loud = shown.split(b"between")
    assert b"Progress" in loud and b"Progress" not in quiet


def test_seeds_files_and_pickles(tmp_path):
    reg = fp.Regression("lpsa ~ .", load("prostate_1996"), constraints="lcp >= 0")
    idata = sample(reg)
    idata.to_netcdf(tmp_path / "posterior.nc")
    stored, copy = az.from_netcdf(tmp_path / "posterior.nc"), pickle.loads(pickle.dumps(reg))
    assert copy.summary(stored).equals(reg.summary(idata)) and "mode_cv" in reg.summary(idata)
    sparse = reg.tune("bic")
    assert reg.summary(idata, sparse)["mode_bic"][:8].tolist() == sparse.coef.tolist()
    with pytest.raises(ValueError, match="other data"):
        fp.Regression("lpsa ~ .", load("prostate_1996")[:50]).summary(idata)
    assert sample(copy).posterior["beta"].equals(idata.posterior["beta"])


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(prior=priors.flat()), "improper.*cannot be estimated"),
        (dict(prior=priors.fused_lasso(l1_ratio=0)), "cannot learn"),
        (dict(prior=priors.fatso(k=np.inf)), "empty model"),
        (dict(weights=2), "sigma = 0"),
        (
            dict(constraints=c.nonlinear(lambda b: (b**2).sum() - 1, convex=False, equality=True)),
            "no posterior",
        ),
        (dict(other_priors={"sigma": pm.Normal.dist()}), "positive"),
        (dict(other_priors={"sigmaa": pm.HalfNormal.dist()}), "Did you mean 'sigma'"),
        (dict(other_priors={"sigma": pm.HalfNormal.dist()}, sigma=1), "fixed"),
    ],
)
def test_posteriors_that_do_not_exist(options, message):
    with pytest.raises(ValueError, match=message):
        arrays(*simulate(5, 8), **options).sample()


@pytest.mark.parametrize("family", ["gaussian", "quantile"])
@pytest.mark.parametrize("rules", [(), c.nonnegative()], ids=repr)
@pytest.mark.parametrize("slope", [1, 0])
def test_a_response_without_noise(family, rules, slope):
    X = simulate(50, 3)[0]
    reg = arrays(X, 7 + slope * X.sum(1), family=family, constraints=rules, prior=priors.flat())
    with pytest.raises(ValueError, match="sigma = 0|no residuals"):
        reg.sample()
