"""Risks, standard errors, predictive draws and interrupted runs: right, or refused."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import arviz as az
import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from threadpoolctl import threadpool_info, threadpool_limits

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import families, priors
from fatso_pm.distributions.graph import INTERPRETED
from fatso_pm.posterior.diagnostics import diagnose
from tests.kit.checks import assert_same_moments
from tests.kit.oracle import load, simulate

arrays = fp.Regression.from_arrays
QUIET = {"chains": 2, "random_seed": 1, "progressbar": False}


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def calendar_deaths():
    rng = np.random.default_rng(10)
    d = pd.DataFrame({"year": rng.integers(2018, 2023, 300)})
    return d.assign(t=rng.exponential(np.exp(0.5 * (d.year - 2020))), e=rng.random(300) < 0.8)


def test_cox_risks_are_relative_to_the_training_means():
    d, new = calendar_deaths(), pd.DataFrame({"year": [2018, 2022]})
    slope = sm.PHReg(d.t, d[["year"]] - 2020, status=d.e, ties="efron").fit().params[0]
    right = np.exp(slope * (new.year - d.year.mean()))
    options = {"family": families.cox("e"), "prior": priors.flat()}
    reg = fp.Regression("t ~ year", d, **options)
    assert_allclose(reg.find_map().predict(new), right, rtol=1e-5)
    draws = reg.predict(reg.sample(**QUIET), new).posterior_predictive["relative_risk"]
    assert_allclose(draws.median(("chain", "draw")), right, rtol=0.05)
    shifted = fp.Regression("t ~ year", d, offset="year", **options).find_map()
    assert_allclose(shifted.predict(new), right, rtol=1e-5)
    capped = fp.Regression("t ~ year", d, constraints=c.predictions(new, upper=1.5), **options)
    assert capped.find_map().predict(new).max() == pytest.approx(1.5)


@pytest.mark.parametrize("family, year", [("cox", 20), ("cox", 20200), ("poisson", 20200)])
def test_predictions_that_overflow_are_refused(family, year):
    own = families.cox("e") if family == "cox" else family
    fit = fp.Regression("np.ceil(t) ~ year", calendar_deaths(), family=own).find_map()
    with pytest.raises(ValueError, match="rows 1 are beyond the range"):
        fit.predict({"year": [2020, year]})


@pytest.mark.parametrize("tied", ["all rows", "one group"])
def test_tied_quantiles_have_no_standard_errors(tied):
    group = np.arange(200) % 4 == 0
    y = np.where(group | (tied == "all rows"), np.round(noise(200) / 3), noise(200))
    reg = arrays(group[:, None], y, family="quantile", prior=priors.flat())
    for call in (reg.find_map().covariance, lambda: reg.find_map(approximate=True)):
        with pytest.raises(ValueError, match="coincide in too many rows.*bootstrap"):
            call()


def test_a_saturated_fit_has_no_standard_errors():
    with pytest.raises(ValueError, match="no residuals"):
        arrays([[0], [1]], [1, 2], prior=priors.flat()).find_map().covariance()


def test_an_approximate_quantile_fit_prints():
    for prior in (priors.lasso(k=1), priors.fatso()):
        reg = arrays(noise(200, 2), noise(200, seed=1), family="quantile", prior=prior)
        assert "x0" in repr(reg.find_map(approximate=True))


def test_a_quantile_model_invents_no_responses():
    x = noise(200)
    data = {"x": x, "y": np.exp(2 + x / 4 + noise(200, seed=1) / 2)}
    reg = fp.Regression("y ~ x", data, family=families.quantile(0.9))
    idata, model = reg.sample(**QUIET), reg.build_model()
    drawn = reg.predict(idata)["posterior_predictive"]
    assert list(drawn) == ["quantile"]
    assert float((drawn["quantile"] > data["y"]).mean()) == pytest.approx(0.9, abs=0.03)
    with pytest.raises(ValueError, match="no model of the response"):
        pm.draw(model["y"], mode=INTERPRETED)
    options = {"progressbar": False, "compile_kwargs": {"mode": INTERPRETED}}
    few = idata.isel(draw=slice(5), missing_dims="ignore")
    theirs = pm.compute_log_likelihood(few, model=model, extend_inferencedata=False, **options)
    assert_allclose(few.log_likelihood["y"], theirs["y"])


@pytest.mark.parametrize("prior", [priors.fatso(), priors.flat()], ids=repr)
def test_quantile_fits_and_scales_ignore_the_order_of_tied_rows(prior):
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(40, 3))
    y, weights = np.round(X[:, 0] + (1 + X[:, 1]) * noise(40), 1), rng.integers(1, 3, 40)
    table = arrays(X, y, family="quantile", prior=prior, weights=weights)
    for _ in range(4):
        rows = rng.permutation(np.repeat(np.arange(40), weights))
        long = arrays(X[rows], y[rows], family="quantile", prior=prior)
        assert_allclose(long.find_map().predict(X), table.find_map().predict(), atol=1e-9)
        assert_allclose(
            long._hyperpriors.working_scales, table._hyperpriors.working_scales[rows], rtol=1e-5
        )


def test_the_working_scale_follows_the_spread_of_engels_data():
    engel = load("engel")
    options = {"family": families.quantile(0.9), "prior": priors.flat()}
    scales = fp.Regression("foodexp ~ income", engel, **options).sample(**QUIET).constant_data
    slope = np.polyfit(np.log(engel.income), np.log(scales["working_scale"]), 1)[0]
    assert 0.7 < slope < 1.7  # the spread of spending grows about as income does


SPREADS = {
    "proportional": lambda x, g: x / 2,
    "exponential": lambda x, g: np.exp(np.minimum(x, 5) - 1),
    "both ends": lambda x, g: 0.2 + 3 * np.abs(np.log(x)),
    "by group": lambda x, g: np.where(g, 6, 1),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::fatso_pm.ConvergenceWarning")
@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize("q", [0.5, 0.9])
def test_quantile_intervals_cover_when_the_spread_varies(q, spread):
    rng, covered = np.random.default_rng(0), []
    for seed in range(100):
        x, g = rng.lognormal(0, 0.6, 235), rng.random(235) < 0.2
        errors = SPREADS[spread](x, g) * (rng.normal(size=235) - stats.norm.ppf(q))
        reg = arrays(np.c_[x, g], x + g + errors, family=families.quantile(q), prior=priors.flat())
        beta = reg.sample(300, chains=2, random_seed=seed, quiet=True).posterior["beta"]
        low, high = beta.quantile([0.05, 0.95], ("chain", "draw")).to_numpy()
        covered.append((low < 1) & (1 < high))
    assert (np.mean(covered, axis=0) > 0.9 - 3 * np.sqrt(0.09 / 100)).all()


def test_poisson_rates_have_the_posterior_of_their_counts():
    rng = np.random.default_rng(1)
    d = pd.DataFrame({"x": rng.normal(size=60), "years": rng.uniform(0.2, 3, 60)})
    d["claims"] = rng.poisson(d.years * np.exp(0.5 * d.x))
    options = {"family": "poisson", "prior": priors.flat()}
    counts = fp.Regression("claims ~ x", d, offset=np.log(d.years), **options)
    rates = fp.Regression("I(claims / years) ~ x", d, weights="years", **options)
    first, second = counts.sample(**QUIET), rates.sample(**QUIET)
    assert_same_moments(first.posterior["beta"], second.posterior["beta"])
    assert az.loo(first).elpd == pytest.approx(az.loo(second).elpd, abs=1)
    (drawn,) = rates.predict(second, random_seed=0).posterior_predictive.values()
    claims = counts.predict(first, random_seed=1).posterior_predictive["claims"]
    assert_same_moments(claims, drawn * d.years.to_numpy())
    options = {"progressbar": False, "compile_kwargs": {"mode": INTERPRETED}}
    few, model = second.isel(draw=slice(5), missing_dims="ignore"), rates.build_model()
    (theirs,) = pm.compute_log_likelihood(
        few, model=model, extend_inferencedata=False, **options
    ).values()
    assert_allclose(*few.log_likelihood.values(), theirs)


def test_predictions_can_be_merged_into_the_posterior():
    reg = arrays(noise(30, 2), noise(30, seed=1))
    idata = reg.sample(**QUIET)
    table, attrs = reg.summary(idata), dict(idata.posterior.attrs)
    for new in (None, noise(4, 2), None):
        idata.update(reg.predict(idata, new))
        assert idata.posterior["mean"].shape == (2, 1000, 30 if new is None else 4)
        assert reg.summary(idata).equals(table) and idata.posterior.attrs == attrs


def test_summary_says_why_it_has_no_mode():
    reg = arrays(noise(10, 2), np.zeros(10), family="poisson", prior=priors.ridge(k=1))
    idata = reg.sample(**QUIET)
    with pytest.warns(UserWarning, match="no column for the mode.*all zero"):
        assert "mode" not in reg.summary(idata)


@pytest.mark.parametrize("rule", ["x0 >= 0", "x1 >= 0", "x0 >= x1"])
def test_a_flat_prior_on_two_copies_of_a_column_has_no_posterior(rule):
    x = noise(30)
    options = {"prior": priors.flat(), "constraints": rule}
    with pytest.raises(ValueError, match="improper.*'x0', 'x1'"):
        arrays(np.c_[x, x], x + noise(30, seed=1), **options).build_model()


@pytest.mark.parametrize("separated", ["off centre", "one level"])
def test_the_intercepts_default_prior_does_not_stand_in_for_a_slopes(separated):
    x = noise(60)
    X, y = (x, x > 1) if separated == "off centre" else (x > 1, (x <= 1) & (noise(60, seed=1) > 0))
    with pytest.raises(ValueError, match="improper.*separated"):
        arrays(X[:, None], y, family="binomial", prior=priors.flat()).sample()


@pytest.mark.parametrize(
    "lengths, shape", [((1000, 700, 20, 0), (2, 700)), ((0, 0, 0, 0), None), ((), None)]
)
def test_an_interrupted_run_keeps_only_real_draws(monkeypatch, lengths, shape):
    whole = nutpie.sample

    def interrupted(*args, **kwargs):
        idata = whole(*args, **kwargs)
        for chain, length in enumerate(lengths):
            idata["posterior"]["values"][chain, length:] = np.nan
        return idata.isel(chain=slice(len(lengths)), missing_dims="ignore")

    monkeypatch.setattr(nutpie, "sample", interrupted)
    reg = arrays(*simulate(30, 3))
    if shape is None:
        with pytest.raises(KeyboardInterrupt):
            reg.sample(quiet=True)
        return
    with pytest.warns(fp.ConvergenceWarning, match="interrupted.*2 chains of 700"):
        idata = reg.sample(quiet=True, random_seed=0)
    assert idata.sample_stats["diverging"].shape == idata.log_likelihood["y"].shape[:2] == shape
    assert np.isfinite(reg.summary(idata)["mean"]).all()
    idata.posterior["beta"][0, 0] = np.nan
    assert diagnose(idata)[-1] == "some draws are not finite"


@pytest.mark.parametrize(
    "options, message",
    [
        ({"cores": 0}, "cores must be a whole number of at least 1"),
        ({"chains": 0}, "chains must"),
        ({"tune": -1}, "tune must"),
        ({"draws": 1e3}, "draws must"),
        ({"random_seed": -1}, "random_seed must"),
        ({"target_accept": 95}, "target_accept must"),
        ({"nuts": {"target_accept": 0}}, "target_accept must"),
        ({"target_accept": 0.9, "nuts": {"target_accept": 0.8}}, "given twice"),
        ({"chain": 2}, "unknown argument 'chain'. Did you mean 'chains'"),
        ({"nuts_sampler": "stan"}, "Unknown nuts_sampler"),
        ({"var_names": ["betas"]}, "Did you mean 'beta'"),
        ({"initvals": {"x0": 1}}, "Unknown variable in initvals"),
        ({"initvals": {"beta": [-1, 0, 0]}}, "strictly inside"),
        ({"return_inferencedata": False}, "always returns a DataTree"),
        ({"model": "a model"}, "build_model"),
        ({"step": "a step"}, "build_model"),
    ],
    ids=str,
)
def test_bad_sampling_arguments_are_named_before_anything_compiles(monkeypatch, options, message):
    monkeypatch.setattr(nutpie, "sample", None)
    monkeypatch.setattr(nutpie, "compile_pymc_model", None)
    with pytest.raises((ValueError, TypeError), match=message):
        arrays(*simulate(30, 3), constraints="x0 >= 0").sample(**options)


def test_spelling_out_a_default_changes_nothing():
    reg = arrays(*simulate(30, 3))
    spelled = dict.fromkeys(["step", "var_names", "nuts", "target_accept", "cores", "model"])
    spelled |= {"init": "auto", "return_inferencedata": True}
    spelled |= {"idata_kwargs": {"log_likelihood": False}}
    idata = reg.sample(**QUIET, **spelled)
    assert idata.posterior["beta"].equals(reg.sample(**QUIET).posterior["beta"])
    assert "log_likelihood" not in idata and spelled["idata_kwargs"] == {"log_likelihood": False}
    seeds = np.random.RandomState(0), np.random.default_rng(0), [1, 2], np.int64(1)
    assert all(reg.sample(quiet=True, random_seed=seed).posterior for seed in seeds)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"nuts": {"adaptation": "low_rank"}, "idata_kwargs": {"include_transformed": True}},
        {"max_treedepth": 8, "initvals": {"beta": [1, 0, 0]}, "discard_tuned_samples": False},
        {"nuts_sampler": "pymc", "nuts": {"max_treedepth": 8}, "cores": 1, "var_names": "beta"},
        {"var_names": ["strength"], "log_likelihood": True, "compile_kwargs": {}},
    ],
    ids=str,
)
def test_other_arguments_of_pm_sample(options):
    reg, before = arrays(*simulate(30, 3), constraints="x0 >= 0"), copy.deepcopy(options)
    idata = reg.sample(**QUIET, **options)
    assert options == before
    assert_same_moments(idata.posterior["beta"], reg.sample(**QUIET).posterior["beta"])


@pytest.mark.parametrize(
    "n, p, rule",
    [
        (20, 40, c.nonnegative()),
        (20, 40, c.nonnegative(range(10))),
        (10, 30, [c.decreasing(range(12)), c.bounds(range(20, 25), -0.3, 2)]),
    ],
    ids=["signs", "some signs", "order and bounds"],
)
@pytest.mark.slow
def test_rules_on_wide_data_mix_as_sigma_nears_zero(n, p, rule):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(n, p))
    reg = arrays(X, 2 * X[:, 0] + rng.normal(size=n), constraints=rule)
    with warnings.catch_warnings():
        warnings.simplefilter("error", fp.ConvergenceWarning)
        idata = reg.sample(random_seed=1, progressbar=False)
    assert idata.posterior["sigma"].min() < 0.02


def test_one_regression_serves_many_threads():
    X, y = simulate(60, 400)

    def calls(reg):
        return [
            lambda: reg.find_map().coef,
            lambda: reg.path(values=[10, 1, 0.1]).coef,
            lambda: reg.tune("bic").coef,
            lambda: reg.bootstrap(3, random_seed=0).draws,
            lambda: reg.find_map().df,
        ]

    right = [call() for call in calls(arrays(X, y))]
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(5) as pool:
        before = threadpool_info()
        results = list(pool.map(lambda call: call(), calls(arrays(X, y)) * 2))
        assert threadpool_info() == before
    for result, expected in zip(results, right * 2, strict=True):
        assert_allclose(result, expected, atol=1e-8)
