"""A Poisson fit says when the counts vary far more than it allows, and only then."""

import re
import warnings

import numpy as np
import pytest
import statsmodels.api as sm

import fatso_pm as fp
from fatso_pm import priors
from tests.kit.oracle import load

TRIPS = load("recreation")
FLAT = priors.flat()


def poisson(X, y, **options):
    return fp.Regression.from_arrays(X, y, family="poisson", **options)


def complaints(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [warning for warning in caught if "overdispersed" in str(warning.message)]


def dispersion(call):
    (warning,) = complaints(call)
    return float(re.search(r"variance is ([\d.]+) times", str(warning.message))[1])


def simulate(n, p, level, effect, alpha=None, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    mean = np.exp(level + effect * X[:, 0])
    return X, rng.poisson(mean if alpha is None else rng.gamma(alpha, mean / alpha))


@pytest.mark.parametrize(
    "call",
    [
        lambda reg: reg.find_map(),
        lambda reg: reg.find_map(approximate=True),
        lambda reg: reg.tune("bic"),
        lambda reg: reg.summary(reg.sample(random_seed=0, quiet=True)),
    ],
)
def test_each_fit_gives_pearsons_dispersion_once_and_names_the_way_out(call):
    reg = fp.Regression("trips ~ .", TRIPS, family="poisson")
    (warning,) = complaints(lambda: call(reg))
    X = sm.add_constant(TRIPS.drop(columns="trips"))
    theirs = sm.GLM(TRIPS["trips"], X, sm.families.Poisson()).fit(scale="X2").scale
    assert f"variance is {theirs:.1f} times" in str(warning.message)
    assert 'family="negative_binomial"' in str(warning.message)
    assert warning.filename == __file__


def test_the_family_that_it_names_has_no_complaint():
    assert not complaints(fp.Regression("trips ~ .", TRIPS, family="negative_binomial").find_map)


@pytest.mark.parametrize(
    "options", [{"prior": priors.lasso(k=1e4)}, {"prior": FLAT, "constraints": "x0 <= 0"}]
)
def test_shrinkage_and_wrong_rules_are_not_blamed_on_the_family(options):
    X, y = simulate(200, 3, 2, 1)
    fit = poisson(X, y, **options).find_map()
    assert np.mean((y - fit.predict()) ** 2 / fit.predict()) > 10
    assert not complaints(poisson(X, y, **options).find_map)
    assert complaints(poisson(*simulate(200, 3, 2, 1, alpha=2), **options).find_map)


@pytest.mark.parametrize("n, p, level, effect", [(30, 3, 0, 3), (100, 5, -2, 2), (60, 25, 3, 1)])
def test_poisson_counts_rarely_set_it_off(n, p, level, effect):
    prior = priors.ridge(k=1)
    data = (simulate(n, p, level, effect, seed=seed) for seed in range(200))
    # At a rate of 1%, more than 8 in 200 come about once in 5,000 runs.
    assert sum(len(complaints(poisson(X, y, prior=prior).find_map)) for X, y in data) <= 8


def test_a_slight_excess_is_let_pass_however_many_rows_show_it():
    assert not complaints(poisson(*simulate(20_000, 2, 1, 0, alpha=10), prior=FLAT).find_map)


def test_weights_offsets_and_rates_give_the_dispersion_of_the_long_form():
    X, y = simulate(40, 2, 3, 0.5, alpha=2)
    weights = 1 + np.arange(40) % 3
    long = poisson(np.repeat(X, weights, 0), np.repeat(y, weights), prior=FLAT)
    table = poisson(X, y, weights=weights, prior=FLAT)
    assert dispersion(table.find_map) == dispersion(long.find_map)
    exposure = 1000.0 * weights
    rates = poisson(X, y / exposure, weights=exposure, prior=FLAT)
    counts = poisson(X, y, offset=np.log(exposure), prior=FLAT)
    assert dispersion(rates.find_map) == dispersion(counts.find_map)
    assert "offset=log(exposure)" in str(complaints(rates.find_map)[0].message)


def test_large_weights_that_are_no_counts_add_no_evidence():
    X, y = np.repeat([0, 1], 4)[:, None], [15, 27] * 4  # each is 6 from the mean of 21
    assert dispersion(poisson(X, y, weights=np.full(8, 1000), prior=FLAT).find_map) == 1.7
    assert not complaints(poisson(X, y, weights=np.full(8, 1000.5), prior=FLAT).find_map)


def test_a_saturated_model_has_no_residuals_to_judge():
    assert not complaints(poisson(np.eye(4)[:, 1:], [3, 900, 40, 1], prior=FLAT).find_map)


def test_wide_data_are_judged_by_a_tuned_fit_alone():
    X, y = simulate(60, 100, 4, 0.7)
    assert not complaints(poisson(X, y).find_map)
    assert not complaints(poisson(X, y, prior=priors.lasso(k=1e4)).find_map)
    assert complaints(poisson(*simulate(60, 100, 4, 0.7, alpha=1)).find_map)
