"""Strata, delayed entry and survival curves, against statsmodels and against the definitions."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special
from statsmodels.discrete.conditional_models import ConditionalLogit
from statsmodels.duration.hazard_regression import PHReg

import fatso_pm as fp
from fatso_pm import families, priors
from fatso_pm.errors import NoModeError
from fatso_pm.families.response import Response
from tests.kit.density import assert_density_matches_the_model

COLUMNS = ["a", "b", "c"]
SHAPES = [{}, {"strata": "site"}, {"entry": "start"}, {"strata": "site", "entry": "start"}]
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "+".join(shape) or "plain")
each_rule = pytest.mark.parametrize("ties", ["efron", "breslow"])


def study(n=150, seed=0):
    """Whole times, so that events tie with each other, with censoring and with entries."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(n, 3)) + [0, 5, 0], columns=COLUMNS)
    data["site"], data["start"] = rng.choice(["north", "south", "west"], n), rng.integers(0, 8, n)
    rate = np.exp(0.7 * data["a"] - 0.5 * (data["b"] - 5) + (data["site"] == "west")) / 8
    data["time"] = data["start"] + np.ceil(rng.exponential(1 / rate).clip(max=25))
    return data.assign(died=rng.random(n) < 0.75, w=rng.integers(1, 4, n), off=rng.random(n))


def cox(data, ties="efron", shape=SHAPES[-1], formula="time ~ a + b + c", **options):
    return fp.Regression(formula, data, family=families.cox("died", ties, **shape), **options)


def peer(data, ties, shape):
    """statsmodels has no weights, and counts a row as at risk at its entry too."""
    long = data.loc[data.index.repeat(data["w"])]
    return PHReg(
        long["time"].to_numpy(),
        long[COLUMNS].to_numpy(),
        long["died"].to_numpy(int),
        entry=long["start"].to_numpy() + 0.5 if "entry" in shape else None,
        strata=long["site"].to_numpy(str) if "strata" in shape else None,
        offset=long["off"].to_numpy(),
        ties=ties,
    )


@each_rule
@each_shape
def test_the_estimate_and_its_covariance_are_statsmodels(ties, shape):
    data = study()
    fit = cox(data, ties, shape, prior=priors.flat(), weights="w", offset="off").find_map()
    expected = peer(data, ties, shape).fit()
    assert_allclose(fit.coef, expected.params, rtol=1e-6)
    assert_allclose(fit.covariance(), expected.cov_params(), rtol=1e-5)


def breslow(data, b, row, time, shape):
    if "strata" in shape:
        data = data[data["site"] == row["site"]]
    risk = data["w"] * np.exp(data[COLUMNS] @ b + data["off"])
    start = data["start"] if "entry" in shape else -np.inf
    events = data[data["died"] & (data["time"] <= time)]
    at_risk = [risk[(start < t) & (t <= data["time"])].sum() for t in events["time"]]
    return np.exp(-(events["w"] / at_risk).sum() * np.exp(row[COLUMNS] @ b + row["off"]))


@each_rule
@each_shape
def test_curves_are_breslows(ties, shape):
    data, times = study(), [7, 0, 3.5, 12]
    fit = cox(data, ties, shape, prior=priors.lasso(k=3), weights="w", offset="off").find_map()
    new = data.iloc[[5, 0, 9, 3], ::-1]
    expected = [
        [breslow(data, fit.coef, row, t, shape) for t in times] for _, row in new.iterrows()
    ]
    found = fit.survival(new, times)
    assert_allclose(found, expected, rtol=1e-10)
    assert list(found.index) == [5, 0, 9, 3] and list(found.columns) == times
    assert_allclose(fit.survival(times=times).loc[new.index], found)
    assert_allclose(pickle.loads(pickle.dumps(fit)).survival(new, times), found)


@each_shape
def test_the_baseline_is_statsmodels(shape):
    data = study().assign(off=0.0)
    fit = cox(data, "breslow", shape, prior=priors.flat(), weights="w").find_map()
    baselines = peer(data, "breslow", shape).baseline_cumulative_hazard(fit.coef.to_numpy())
    for site, (times, hazard, _) in zip(["north", "south", "west"], baselines, strict=False):
        # Its hazard is that just before each time.
        found = fit.survival({"a": 0, "b": 0, "c": 0, "site": site}, times - 0.25)
        assert_allclose(-np.log(found.iloc[0]), hazard, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("seed", range(12))
def test_the_loss_and_the_margins_follow_the_definition_at_any_spread_of_risks(seed):
    rng, n = np.random.default_rng(seed), 3 + 3 * seed
    entry, stratum = rng.integers(0, 9, n) * 1.0, rng.integers(0, 1 + seed % 3, n)
    time, status = entry + rng.integers(1, 5, n), np.r_[1.0, rng.random(n - 1) < 0.7]
    response = Response(time, *np.ones((3, n)), status, stratum=stratum, entry=entry)
    at_risk = (entry < time[:, None]) & (time[:, None] <= time) & (stratum == stratum[:, None])
    family = families.cox(status, "breslow")
    for spread in (1, 2000):
        eta = spread * rng.normal(size=n)
        expected = status @ (special.logsumexp(np.where(at_risk, eta, -np.inf), axis=1) - eta)
        assert family.loss(eta, response) == pytest.approx(expected, rel=1e-10, abs=1e-10)

    # The margins imply that each event's risk is the largest in its risk set, and nothing more.
    def closure(above):
        return np.linalg.matrix_power(above | np.eye(n, dtype=bool), n)

    operator, pinned, _ = family.contrasts(response)
    above = np.zeros((n, n), bool)
    for margin, is_pinned in zip(operator.toarray(), pinned, strict=True):
        above[margin.argmax(), margin.argmin()] = True
        above[margin.argmin(), margin.argmax()] |= is_pinned
    assert (closure(above) == closure(at_risk & (status[:, None] > 0))).all()


@pytest.mark.parametrize(
    "prior",
    [priors.fatso(k=1), priors.lasso(k=4), priors.elastic_net(k=4), priors.fused_lasso(k=4)],
    ids=repr,
)
def test_priors_and_rules_minimise_statsmodels_loss(prior):
    data = study()
    fit = cox(data, prior=prior, constraints="a + b >= 0.4", weights="w", offset="off").find_map()
    model, problem = peer(data, "efron", SHAPES[-1]), fit.problem

    def objective(b):
        return prior.k * problem.penalty.value(problem.scaling.from_user(b)) - model.loglike(b)

    rule = optimize.LinearConstraint([1, 1, 0], lb=0.4)
    best = optimize.minimize(objective, [1, -0.5, 0.1], constraints=rule, tol=1e-11)
    assert fit.binding and objective(fit.coef.to_numpy()) <= best.fun + 1e-8
    assert_allclose(fit.coef, best.x, atol=1e-3)


@pytest.mark.parametrize("shape", SHAPES[1:], ids="+".join)
def test_the_compiled_density_is_the_pymc_model(shape):
    assert_density_matches_the_model(
        cox(study(60), shape=shape, constraints="a >= c", weights="w", offset="off")
    )


def test_the_posterior_and_the_selection_see_the_strata():
    data = study(300).assign(w=1, off=0.0)
    data["c"] += 30 * (data["site"] == "west")  # across strata, this would seem to matter most
    reg, expected = cox(data, prior=priors.flat()), peer(data, "efron", SHAPES[-1]).fit()
    table = reg.summary(reg.sample(random_seed=0, quiet=True))
    assert (abs(table["mean"] - expected.params) < 0.2 * expected.bse).all()
    assert_allclose(table["sd"], expected.bse, rtol=0.07)
    assert cox(data).select(random_seed=0, rate=0.05).selected == ["a", "b"]


def test_splitting_follow_up_into_spells_changes_nothing():
    data = study().assign(start=0)
    first = data[data["time"] > 4].assign(time=4, died=False)
    spells = pd.concat([first, data.assign(start=4 * (data["time"] > 4))], ignore_index=True)
    whole, split = (cox(d, prior=priors.flat()).find_map() for d in (data, spells))
    assert_allclose(split.coef, whole.coef)
    assert_allclose(split.survival(data, [2, 9]), whole.survival(data, [2, 9]))


def test_tuning_ignores_how_the_data_are_kept():
    data = study()
    expected = cox(data, weights="w").find_map()
    long = data.loc[data.index.repeat(data["w"])].sample(frac=1, random_state=0)
    long = long.reset_index(drop=True).astype({"site": "category", "start": "Int64"})
    by_arrays = {"strata": long["site"].tolist(), "entry": long["start"].to_numpy(float)}
    for reg in (
        cox(long[[*COLUMNS, "time", "died", "site", "start"]], formula="time ~ ."),
        cox(long, shape=by_arrays),
    ):
        assert_allclose(reg.find_map().coef, expected.coef, rtol=1e-7)
    curves = reg.find_map().survival(data[COLUMNS], 5, strata=data["site"])
    assert_allclose(curves, expected.survival(data, 5), rtol=1e-7)


def test_several_columns_of_strata_are_their_combinations():
    data = study().assign(arm=np.arange(150) % 2)
    data["both"] = data["site"] + data["arm"].astype(str)
    two, one = (
        cox(data, shape={"strata": strata}, prior=priors.flat()).find_map()
        for strata in (["site", "arm"], "both")
    )
    assert_allclose(two.survival(data, 6), one.survival(data, 6))
    with pytest.raises(ValueError, match=r"not seen the strata \('north', 2\)"):
        two.survival(data.assign(site="north", arm=2), 6)


@pytest.mark.slow
def test_matched_pairs_are_conditional_logistic_regression_and_are_resampled_whole():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"pair": np.repeat(np.arange(150), 2), "a": rng.normal(size=300)})
    liability = (data["a"] + rng.gumbel(size=300)).groupby(data["pair"])
    data = data.assign(died=liability.rank() == 2, time=1)
    options = {"shape": {"strata": "pair"}, "formula": "time ~ a"}
    reg = cox(data, prior=priors.flat(), **options)
    expected = ConditionalLogit(data["died"], data[["a"]], groups=data["pair"]).fit(gtol=1e-9)
    assert_allclose(reg.find_map().coef, expected.params, rtol=1e-6)
    resamples = reg.bootstrap(300, random_seed=0)
    assert_allclose(resamples.se, expected.bse, rtol=0.2)
    assert_allclose(resamples.draws.median(), expected.params, rtol=0.05)
    retuned = cox(data, **options).bootstrap(5, retune=True, random_seed=0)
    assert (abs(retuned.draws - expected.params) < 4 * expected.bse).all(axis=None)


def test_separation_is_judged_within_the_risk_sets():
    data = study()
    data["a"] = 100 * (data["site"] == "west") - data["time"]
    with pytest.raises(NoModeError, match="separated along 'a'"):
        cox(data, "breslow", prior=priors.flat()).find_map()
    assert cox(data, "breslow", {}, prior=priors.flat()).find_map().optimality < 1e-8


@each_rule
def test_residuals_are_martingale_and_deviance_residuals(ties):
    data = study().assign(w=1, off=0.0)
    fit = cox(data, ties, prior=priors.flat()).find_map()
    martingale = fit.residuals()
    assert_allclose(martingale @ data[COLUMNS], 0, atol=1e-6)
    assert_allclose(data.assign(m=martingale).groupby("site")["m"].sum(), 0, atol=1e-9)
    if ties == "breslow":
        ends = [np.diag(fit.survival(data, data[end])) for end in ("start", "time")]
        assert_allclose(martingale, data["died"] - np.log(ends[0] / ends[1]), atol=1e-9)
    squares = -2 * (martingale + special.xlogy(data["died"], data["died"] - martingale))
    assert_allclose(fit.residuals("deviance"), np.sign(martingale) * np.sqrt(squares), atol=1e-7)


def test_each_draw_has_breslows_curve_or_a_draw_around_it():
    data = study()
    reg = cox(data, weights="w", offset="off")
    idata = reg.sample(random_seed=0, quiet=True)
    plugged = reg.survival(idata, data.head(3), [4, 9], draw_baseline=False)
    assert plugged.dims == ("chain", "draw", "obs", "time")
    b = idata.posterior["beta"][2, 7].to_numpy()
    assert plugged[2, 7, 1, 1] == pytest.approx(breslow(data, b, data.iloc[1], 9, SHAPES[-1]))
    drawn = reg.survival(idata, data.head(3), [4, 9], random_seed=0)
    ratios = np.log(drawn) / np.log(plugged)
    assert (abs(ratios.mean(["chain", "draw"]) - 1) < 5 * ratios.std(["chain", "draw"]) / 63).all()
    assert drawn.equals(reg.survival(idata, data.head(3), [4, 9], random_seed=0))


@pytest.mark.slow
def test_bands_cover_the_true_curve_only_with_a_drawn_baseline():
    rng, runs, covered = np.random.default_rng(0), 200, {True: [], False: []}
    new, times = pd.DataFrame({"a": [0, 1], "site": 0}), np.array([0.5, 1.0])
    truth = np.exp(-np.outer(np.exp(0.5 * new["a"]), times))
    for run in range(runs):
        data = pd.DataFrame({"a": rng.normal(size=200), "site": np.arange(200) % 2})
        data["start"] = rng.exponential(0.3, 200) * (rng.random(200) < 0.5)
        wait = rng.exponential(np.exp(-0.5 * data["a"] - data["site"]))
        censoring = rng.exponential(3, 200)
        data = data.assign(time=data["start"] + np.minimum(wait, censoring), died=wait < censoring)
        reg = cox(data, formula="time ~ a", prior=priors.flat())
        idata = reg.sample(
            500,
            chains=2,
            random_seed=run,
            quiet=True,
            log_likelihood=False,
            compute_convergence_checks=False,
        )
        for is_drawn, hits in covered.items():
            curves = reg.survival(idata, new, times, draw_baseline=is_drawn, random_seed=run)
            lower, upper = curves.quantile([0.05, 0.95], ["chain", "draw"]).to_numpy()
            hits.append((lower < truth) & (truth < upper))
    print({key: np.mean(hits, 0) for key, hits in covered.items()})
    assert (abs(np.mean(covered[True], 0) - 0.9) < 3.5 * np.sqrt(0.09 / runs)).all()
    assert np.mean(covered[False], 0).max() < 0.75


def test_a_curve_ends_with_its_stratums_follow_up():
    data = study()
    data = data[(data["site"] != "west") | (data["time"] <= 10)]
    curves = cox(data).find_map().survival({"a": 0, "b": 5, "c": 0, "site": ["west", "north"]})
    assert (curves.iloc[0].isna() == (curves.columns > 10)).all()
    assert curves.iloc[1, 0] == 1 and curves.iloc[1].dropna().is_monotonic_decreasing


@pytest.mark.parametrize(
    "change, times, message",
    [
        ({"site": "east"}, 5, "not seen the strata 'east'.*'north', 'south', 'west'"),
        ({"site": None}, 5, "strata"),
        ({}, [5, 400, -1], r"times 400.0, -1.0: 'time' runs from 0 to"),
        ({}, [np.nan], "undefined values in 'times'"),
        ({}, ["soon"], "'times' must hold numbers"),
        ({}, [], "times must be a number or a list"),
    ],
)
def test_unknown_strata_and_times_are_named(change, times, message):
    data = study()
    with pytest.raises(ValueError, match=message):
        cox(data, prior=priors.flat()).find_map().survival(data.head().assign(**change), times)


def test_what_cannot_work_is_refused():
    data = study()
    with pytest.raises(ValueError, match="new rows need the column 'site'"):
        cox(data).find_map().survival(data[COLUMNS], 5)
    with pytest.raises(ValueError, match="need families.cox"):
        fp.Regression("a ~ b", data).find_map().survival(data, 5)
    with pytest.raises(ValueError, match="Unknown column for strata 'sit'.*'site'"):
        cox(data, shape={"strata": "sit"})
    with pytest.raises(ValueError, match="entry must be less than 'time'.* in 1 rows"):
        cox(data.assign(start=np.r_[data["time"][0], data["start"][1:]]))
    with pytest.raises(ValueError, match="Missing values in 'strata'"):
        cox(data.assign(site=data["site"].where(data.index > 0)))
    with pytest.raises(ValueError, match=r"site\[T.south\].*constant within each stratum"):
        cox(data, formula="time ~ a * site")
    assert len(cox(data, formula="time ~ a + a:C(site)").find_map().coef) == 3
    unstratified = cox(data, shape={}).sample(random_seed=0, quiet=True)
    with pytest.raises(ValueError, match="this regression has cox.*strata='site'"):
        cox(data).survival(unstratified, data, 5)


def test_start_conditions_the_curves_and_a_stratum_may_be_a_label():
    data = study()
    fit, new = cox(data, prior=priors.flat()).find_map(), data.head(4).assign(site="west")
    whole = fit.survival(new, [6, 9, 12])
    later = fit.survival(new[COLUMNS], [6, 9, 12], start=6, strata="west")
    assert_allclose(later, whole.div(whole[6], axis=0))
    assert fit.survival(new, start=6.5).columns[0] == 6.5
    with pytest.raises(ValueError, match="times 2.0 come before start=6"):
        fit.survival(new, [2, 9], start=6)
