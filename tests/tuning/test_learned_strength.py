"""The default strength on ordinary data: tables, any units, any row order and awkward folds."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.linear_model import Lasso
from sklearn.model_selection import GroupKFold, KFold

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import families, priors
from fatso_pm.solvers.modes import ModeFinder

arrays = fp.Regression.from_arrays
LEARNED = [
    priors.fatso(),
    priors.lasso(),
    priors.lasso(weights="adaptive"),
    priors.elastic_net(),
    priors.ridge(),
    priors.fused_lasso(),
]
FAMILIES = ["gaussian", "binomial", "poisson", "cox", "quantile"]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def tied_data(family, n=60, seed=0):
    """Return a frame with few different values, in which many responses and some rows tie."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.integers(3, size=(n, 4)), columns=list("abcd"))
    eta = 0.8 * (data.a - data.b)
    data["y"] = {
        "binomial": rng.random(n) < 1 / (1 + np.exp(-eta)),
        "poisson": rng.poisson(np.exp(eta)),
        "cox": np.ceil(3 * rng.exponential(np.exp(-eta))),
    }.get(family, np.round(eta + rng.normal(size=n), 1))
    return data.assign(e=rng.random(n) < 0.8, w=rng.integers(1, 4, n))


def regression(family, data, **options):
    family = families.cox("e") if family == "cox" else family
    return fp.Regression("y ~ a + b + c + d", data, family=family, **options)


@pytest.mark.parametrize("prior", LEARNED[:3], ids=repr)
@pytest.mark.parametrize("family", FAMILIES)
def test_weights_give_the_mode_of_the_long_form_in_any_order(family, prior):
    data = tied_data(family)
    long = data.loc[data.index.repeat(data.w)].sample(frac=1, random_state=0)
    options = {"prior": prior, "constraints": "a + c >= 0"}
    table, rows = (
        regression(family, data, weights="w", **options),
        regression(family, long, **options),
    )
    first, second = table.find_map(), rows.find_map()
    assert first.selected and first.k == pytest.approx(second.k)
    assert_allclose(first.tuning["score"], second.tuning["score"], rtol=1e-7)
    assert_allclose(first.coef, second.coef, atol=1e-7)


def ab_table():
    table = pd.DataFrame({"arm": list("ABCD"), "n": 5000, "won": [500, 1500, 600, 1400]})
    won = np.concatenate([np.arange(5000) < k for k in table.won])
    return table, pd.DataFrame({"arm": np.repeat(list("ABCD"), 5000), "won": won})


@pytest.mark.parametrize("method", ["cv", "loo", "gcv", "aic", "bic"])
def test_an_ab_table_in_three_forms(method):
    table, long = ab_table()
    counted = long.groupby(["arm", "won"]).size().rename("w").reset_index()
    forms = [
        fp.Regression("won ~ arm", long, family="binomial"),
        fp.Regression("won ~ arm", counted, family="binomial", weights="w"),
        fp.Regression("won ~ arm", table, family=families.binomial(trials="n")),
    ]
    fitted = [
        (reg.find_map() if method == "cv" else reg.tune(method)).predict(table) for reg in forms
    ]
    assert_allclose(fitted[0], table.won / table.n, atol=0.01)
    assert_allclose(fitted[1:], [fitted[0]] * 2, atol=1e-8)


@pytest.mark.parametrize("retune", [False, True])
@pytest.mark.slow
def test_the_bootstrap_of_a_table_resamples_its_trials(retune):
    table, long = ab_table()
    draws = 8 if retune else 200
    first, second = (
        reg.bootstrap(draws, retune=retune, random_seed=0)
        for reg in (
            fp.Regression("won ~ arm", table, family=families.binomial(trials="n")),
            fp.Regression("won ~ arm", long[::-1], family="binomial"),
        )
    )
    assert_allclose(first.draws, second.draws, atol=1e-7)
    variance = 1 / table.won + 1 / (table.n - table.won)  # of each log odds
    expected = np.sqrt(variance[1:] + variance[0])
    assert_allclose(first.se[:3], expected, rtol=4 / np.sqrt(2 * draws))


def test_a_table_without_effects_is_shrunk():
    """Folds that were balanced within the cells would always favour no penalty."""
    rng, empty = np.random.default_rng(0), 0
    for _ in range(10):
        table = {"arm": list("ABCDEF"), "won": rng.binomial(5000, 0.2, 6)}
        reg = fp.Regression("won ~ C(arm)", table, family=families.binomial(trials=5000))
        empty += not reg.find_map().selected
    assert empty >= 3


def test_weights_in_the_billions():
    table = {"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "w": [9e9, 1e9, 7e9, 3e9]}
    fit = fp.Regression("y ~ x", table, family="binomial", weights="w").find_map()
    assert_allclose(fit.predict({"x": [0, 1]}), [0.1, 0.3], atol=1e-4)


@pytest.mark.parametrize("method", ["cv", "loo", "gcv", "aic", "bic"])
@pytest.mark.parametrize("form", ["offset", "rates", "equal exposures"])
def test_a_poisson_table_comes_close_to_its_long_form(form, method):
    table = pd.DataFrame({"arm": list("ABCD"), "events": [500, 1500, 600, 1400]})
    years = np.array([4000, 5000.5, 7000, 3000]) if form != "equal exposures" else np.ones(4)
    formula, how = {
        "offset": ("events ~ arm", {"offset": np.log(years)}),
        "rates": ("rate ~ arm", {"weights": years}),
        "equal exposures": ("events ~ arm", {}),
    }[form]
    reg = fp.Regression(formula, table.assign(rate=table.events / years), family="poisson", **how)
    rates = reg.tune(method).predict(table, offset=0.0)
    assert_allclose(rates, table.events / years, rtol=0.04)  # one standard error


@pytest.mark.parametrize("right", ["C(dose, contr.sum)", "C(dose, contr.poly)", "bs(dose, df=3)"])
def test_a_saturated_poisson_table_in_any_coding(right):
    table = pd.DataFrame(
        {"dose": range(4), "events": [400, 1600, 500, 1500], "years": [9, 8, 9, 7]}
    )
    reg = fp.Regression(f"events ~ {right}", table, family="poisson", offset=np.log(table.years))
    assert_allclose(reg.find_map().predict(), table.events, rtol=0.05)  # one standard error


def test_the_bootstrap_of_a_poisson_table():
    table = pd.DataFrame({"arm": list("ABC"), "events": [500, 1500, 600], "years": [4, 5, 7]})
    reg = fp.Regression("events ~ arm", table, family="poisson", offset=np.log(table.years))
    expected = np.sqrt(1 / table.events[1:] + 1 / 500)
    assert_allclose(reg.bootstrap(200, random_seed=0).se[:2], expected, rtol=0.2)
    assert (reg.bootstrap(5, retune=True, random_seed=0).frequency == 1).all()


def test_overdispersion_in_a_poisson_table_is_not_taken_for_signal():
    rng, kept = np.random.default_rng(0), []
    for _ in range(10):
        X, years = rng.normal(size=(60, 20)), rng.uniform(50, 100, 60)
        y = rng.poisson(years * rng.gamma(5, 1 / 5, 60))
        kept.append(len(arrays(X, y, family="poisson", offset=np.log(years)).find_map().selected))
    assert np.median(kept) <= 5


def test_poisson_rates_with_weights():
    rng = np.random.default_rng(1)
    d = pd.DataFrame({"x": rng.normal(size=200), "years": rng.uniform(0.2, 3, 200)})
    d["claims"] = rng.poisson(d.years * np.exp(-0.3 + 0.5 * d.x))
    d["rate"] = d.claims / d.years
    right = sm.GLM(d.claims, sm.add_constant(d.x), sm.families.Poisson(), exposure=d.years).fit()
    forms = {"claims ~ x": {"offset": np.log(d.years)}, "rate ~ x": {"weights": "years"}}
    for formula, how in forms.items():
        fit = fp.Regression(formula, d, family="poisson", prior=priors.flat(), **how).find_map()
        assert_allclose([fit.intercept, fit.coef["x"]], right.params, atol=1e-6)
    with pytest.raises(ValueError, match="For rates"):
        fp.Regression("rate ~ x", d.round(2), family="poisson", weights="years")


def test_the_order_of_wide_rows_changes_nothing():
    X = noise(60, 100)
    y = X[:, :5].sum(1) / 2 + noise(60, seed=1)
    right = arrays(X, y).find_map().coef
    for seed in range(5):
        order = np.random.default_rng(seed).permutation(60)
        assert_allclose(arrays(X[order], y[order]).find_map().coef, right, atol=1e-7)


@pytest.mark.parametrize("family", FAMILIES)
def test_tied_rows_are_dealt_alike_in_any_layout(family):
    data, rng = tied_data(family, seed=1), np.random.default_rng(0)
    weights = rng.choice([0.5, 1.5], len(data))

    def scores(rows, columns, wrap):
        X, y = data[list("abcd")].to_numpy(float)[rows][:, columns], data.y.to_numpy()[rows]
        own = families.cox(data.e.to_numpy()[rows]) if family == "cox" else family
        reg = arrays(wrap(X), y, family=own, weights=weights[rows])
        return reg.tune(values=[0.1, 1], random_seed=3).tuning

    right = scores(np.arange(len(data)), np.arange(4), np.asarray)
    for wrap in (np.asarray, sparse.csr_array, lambda X: X * [1e3, -1, 1e-3, 1] + 2000):
        assert_allclose(
            scores(rng.permutation(len(data)), rng.permutation(4), wrap), right, rtol=1e-6
        )


def test_the_seed_deals_other_folds():
    reg = regression("binomial", tied_data("binomial"))
    first, second = (reg.tune(values=[1], random_seed=seed).tuning for seed in (0, 1))
    assert first["score"].item() != second["score"].item()


@pytest.mark.parametrize("prior", LEARNED, ids=repr)
def test_a_quadratic_in_calendar_years(prior):
    year = np.random.default_rng(0).uniform(2000, 2020, 200)
    data = {"year": year, "y": 0.1 * (year - 2010) ** 2 + noise(200, seed=1)}
    reg = fp.Regression("y ~ year + I(year**2)", data, prior=prior)
    fits = [reg.find_map(), reg.tune("bic")]
    if prior.name == "lasso":
        fits.append(reg.tune(over="bound"))
    assert_allclose([fit.coef.iloc[1] for fit in fits], 0.1, atol=0.01)
    assert_allclose(reg.path().coef.iloc[-1, 1], 0.1, atol=0.01)


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_a_quadratic_in_calendar_years_in_every_family(family):
    rng = np.random.default_rng(0)
    year = rng.uniform(2000, 2020, 400)
    eta = 0.03 * (year - 2010) ** 2 - 1
    y = {
        "binomial": rng.random(400) < 1 / (1 + np.exp(-eta)),
        "poisson": rng.poisson(np.exp(eta)),
        "cox": rng.exponential(np.exp(-eta)),
        "quantile": eta + rng.normal(size=400),
    }[family]
    own = families.cox(np.ones(400)) if family == "cox" else family
    fit = fp.Regression("y ~ year + I(year**2)", {"year": year, "y": y}, family=own).find_map()
    assert_allclose(fit.coef.iloc[1], 0.03, atol=0.01)


@pytest.mark.parametrize("prior", LEARNED, ids=repr)
def test_one_huge_effect_does_not_hide_the_others(prior):
    X = noise(200, 5)
    fit = arrays(X, X @ [1e5, 1, 1, 0, 0] + noise(200, seed=1), prior=prior).find_map()
    assert_allclose(fit.coef.iloc[1:3], 1, atol=0.3)
    assert fit.tuning.index.min() < fit.k < fit.tuning.index.max()


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("y_unit, x_unit", [(1e6, 1), (1e-6, 1), (1, 1e-6), (1, 1e6)])
@pytest.mark.parametrize("prior", LEARNED, ids=repr)
@pytest.mark.parametrize("p", [6, 60])
def test_the_signal_is_found_in_any_units(p, prior, y_unit, x_unit, standardize):
    n = 100 if p == 6 else 50
    X = noise(n, p) + (p > n) * noise(n, 1, seed=2)
    signal = X[:, 0] if p == 6 else X[:, :20].mean(1) * 2
    y = y_unit * (signal + noise(n, seed=1))
    fit = arrays(X * x_unit, y, prior=prior, standardize=standardize).find_map()
    assert np.mean((fit.predict() / y_unit - signal) ** 2) < signal.var() / 5
    if p == 6:
        assert_allclose(fit.coef.iloc[0], y_unit / x_unit, rtol=0.25)
    assert fit.k > fit.tuning.index.min()


def test_the_grid_grows_upwards_when_the_rules_exclude_the_empty_model():
    X, y = noise(30, 10), noise(30, seed=1)
    y -= X @ np.linalg.lstsq(X - X.mean(0), y)[0] * 0.9
    table = arrays(X, y, prior=priors.ridge(), constraints="x0 >= 0.01").find_map().tuning
    assert table["score"].iloc[:2].diff().abs().iloc[1] < 1e-3 * table["score"].min() / 30


def test_the_one_standard_error_rule_never_selects_more():
    for seed in range(8):
        X = noise(80, 100, seed=seed) + 1.5 * noise(80, 1, seed=seed + 50)
        reg = arrays(X, X[:, :3].sum(1) / 3 + noise(80, seed=seed + 100))
        assert len(reg.tune(rule="1se").selected) <= len(reg.tune().selected)


def test_rare_unpenalised_level_in_cross_validation():
    rng = np.random.default_rng(0)
    d = pd.DataFrame(rng.normal(size=(150, 6)), columns=[f"g{i}" for i in range(6)])
    d["site"] = ["C"] * 3 + list(rng.choice(["A", "B"], 147))
    d["t"] = rng.exponential(np.exp(-(d.g0 - 0.8 * d.g1)))
    d["e"] = 1 * (rng.random(150) < 0.7)
    d.loc[:2, "e"] = [1, 0, 0]  # site C: three patients, one event
    X = pd.get_dummies(d.drop(columns=["t", "e"]), drop_first=True, dtype=float)
    right = sm.PHReg(d.t, X, status=d.e, ties="efron").fit()
    assert (np.abs(right.tvalues[:2]) > 5).all()
    for data in (d.iloc[3:], d):
        fit = fp.Regression("t ~ .", data, family=families.cox("e"), unpenalized="site").find_map()
        assert_allclose(fit.coef[["g0", "g1"]], right.params[:2], atol=0.3)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_rare_unpenalised_levels_that_break_every_fold(family):
    rng, n = np.random.default_rng(0), 300
    X = rng.normal(size=(n, 5))
    eta = X[:, 0] - X[:, 1]
    y = {
        "gaussian": eta + rng.normal(size=n),
        "binomial": 1.0 * (rng.random(n) < 1 / (1 + np.exp(-eta))),
        "poisson": 1.0 * rng.poisson(np.exp(eta)),
    }[family]
    size = 1 if family == "gaussian" else 2
    sites = np.arange(n)[:, None] // size == np.arange(20)
    y[: 20 * size] = 1000 * rng.normal(size=20) if size == 1 else [1, 0] * 20
    reg = arrays(np.c_[X, sites], y, family=family, unpenalized=range(5, 25))
    glm = sm.GLM(y, sm.add_constant(np.c_[X, sites]), getattr(sm.families, family.title())()).fit()
    assert (np.abs(reg.find_map().coef[:2] - glm.params[1:3]) < 2 * glm.bse[1:3]).all()


def test_a_fold_that_fails_at_the_best_strength_does_not_move_the_choice(monkeypatch):
    X = noise(100, 8)
    reg, solve = arrays(X, X.sum(1) + noise(100, seed=1), prior=priors.lasso()), ModeFinder.solve
    options = {"values": [100, 30, 0.1], "folds": np.arange(100) % 5}
    best, failures = reg.tune(**options).k, []

    def failing(finder, k, previous=None):
        if k == pytest.approx(0.8 * best) and 0 not in finder.problem.rows:
            failures.append(k)
            raise fp.ConvergenceError
        return solve(finder, k, previous)

    monkeypatch.setattr(ModeFinder, "solve", failing)
    assert reg.tune(**options).k == best and failures


def test_grouped_folds():
    rng = np.random.default_rng(18)
    X, groups = rng.normal(size=(60, 4)), np.repeat(np.arange(12), 5)
    y = X[:, 0] + rng.normal(size=60)

    def folds():
        return GroupKFold(4).split(X, groups=groups)

    errors = [y[b] - Lasso(6 / 60, tol=1e-12).fit(X[a], y[a]).predict(X[b]) for a, b in folds()]
    lasso = arrays(X, y, prior=priors.lasso(), standardize=False)
    score = lasso.tune(values=[6], folds=folds()).tuning["score"]
    assert_allclose(score, np.mean(np.concatenate(errors) ** 2), rtol=1e-8)
    reg, options = arrays(X, y), {"over": "ratio", "values": [1.5, 3]}
    right = reg.tune(folds=list(folds()), **options)
    assert_allclose(reg.tune(folds=folds(), **options).coef, right.coef)


@pytest.mark.parametrize(
    "spell",
    [
        lambda labels: labels,
        lambda labels: labels.to_numpy(),
        lambda labels: labels.map("xyz".__getitem__).tolist(),
        lambda labels: labels.astype("category").sample(frac=1, random_state=0),
        lambda labels: iter(labels),
        lambda labels: [(labels != i, labels == i) for i in range(3)],
    ],
)
def test_folds_as_labels_with_rows_dropped(spell):
    data = tied_data("gaussian").set_axis(np.arange(60)[::-1])
    labels = pd.Series(np.arange(60) // 20, data.index)
    data.loc[[59, 30, 0], "a"] = np.nan
    right = regression("gaussian", data.dropna()).tune(values=[1, 9], folds=KFold(3))
    fit = regression("gaussian", data, missing="drop").tune(values=[1, 9], folds=spell(labels))
    assert_allclose(fit.tuning, right.tuning)


@pytest.mark.parametrize(
    "folds, message",
    [
        ([0, 1] * 10, "one value for each of 60 rows"),
        ([0] * 60, "two different labels"),
        ([0, 1, np.nan] * 20, "lacks a label for 20 rows"),
        ([(range(50), range(50, 70))], "row numbers from 0 to 59"),
        ([([], range(60))], "training rows in every fold"),
        ([range(30), range(30, 60)], "pairs of training and test rows"),
        ("site", r"data\['site'\]"),
        (61, "61 folds need at least"),
    ],
)
def test_bad_folds(folds, message):
    with pytest.raises((ValueError, TypeError), match=message):
        regression("gaussian", tied_data("gaussian")).tune(folds=folds)


def test_the_bootstrap_of_an_estimate_redoes_adaptive_weights():
    reg = fp.Regression.from_estimate(
        [0.05, 3], np.eye(2), prior=priors.lasso(k=1, weights="adaptive")
    )
    frequency = reg.bootstrap(400, random_seed=0).frequency
    assert_allclose(frequency["x0"], 0.32, atol=0.08)  # P(|N(0.05, 1)| > 1)


def test_retuning_keeps_the_copies_of_a_resampled_row_in_one_fold():
    reg = arrays(
        noise(30, 40), noise(30, seed=1), prior=priors.lasso(), constraints=c.bounds(upper=9)
    )
    kept = (reg.bootstrap(20, retune=True, random_seed=0).draws.iloc[:, :40] != 0).sum(axis=1)
    assert kept.median() < 10  # with copies on both sides, interpolation would win


def test_the_default_path_starts_where_the_observed_counts_are_still_possible():
    """A strong ridge would share the sum evenly, and give the wide column a slope of 500."""
    X, y = noise(40, 2) * [1e-3, 10], np.random.default_rng(0).poisson(3, 40)
    options = {"family": "poisson", "standardize": False, "constraints": c.total(equals=1000)}
    path = arrays(X, y, prior=priors.ridge(), **options).path()
    assert np.exp(X @ path.coef.T + path.table["intercept"])[y > 0].min(axis=None) > 0
