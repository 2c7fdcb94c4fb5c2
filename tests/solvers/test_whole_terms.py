"""Modes of priors on whole terms: against cvxpy, and under every coding."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import families, priors
from fatso_pm.design import orthogonal
from fatso_pm.solvers import group_descent
from tests.differential.jobs import run
from tests.kit.oracle import simulate
from tests.kit.terms import Terms, frame

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
DATA = frame()
FATSO, LASSO = priors.fatso(k=1.5), priors.lasso(k=9, groups="terms")
MAIN = "a + b + noise + bs(x, df=4) + z"
CROSSED = "a * b + b * z + noise + z * year"
AT_RISK = DATA["time"].to_numpy() >= DATA["time"].to_numpy()[:, None]


def cox_loss(eta):
    deaths = np.flatnonzero(DATA["died"])
    return sum(cp.log_sum_exp(eta[AT_RISK[i]]) - eta[i] for i in deaths)


LOSSES = {
    "gaussian": ("y", "gaussian", lambda eta: cp.sum_squares(DATA["y"].to_numpy() - eta) / 2),
    "poisson": ("count", "poisson", lambda e: cp.sum(cp.exp(e)) - DATA["count"].to_numpy() @ e),
    "binomial": (
        "sick",
        "binomial",
        lambda eta: cp.sum(cp.logistic(eta)) - DATA["sick"].to_numpy(float) @ eta,
    ),
    "negative binomial": (
        "count",
        families.negative_binomial(alpha=2),
        lambda eta: (
            (DATA["count"].to_numpy() + 2) @ cp.logistic(eta - np.log(2))
            - DATA["count"].to_numpy() @ eta
        ),
    ),
    "quantile": ("y", "quantile", lambda eta: cp.norm1(DATA["y"].to_numpy() - eta) / 2),
    "cox": ("time", families.cox("died"), cox_loss),
}
RULES = {
    "none": ([], lambda b: []),
    "a bound": ("z <= 0.05", lambda b: [b[11] <= 0.05]),
    "an order": (c.increasing("a"), lambda b: [b[0] >= 0, cp.diff(b[:3]) >= 0]),
    "against the data": (c.decreasing("a"), lambda b: [b[0] <= 0, cp.diff(b[:3]) <= 0]),
    "a shape": (c.increasing("bs(x, df=4)"), lambda b: [b[7] >= 0, cp.diff(b[7:11]) >= 0]),
    "a sum": (c.total(equals=-1), lambda b: [cp.sum(b) == -1]),
    "a ball": (c.l1_ball(0.7), lambda b: [cp.norm1(b) <= 0.7]),
    "a cone": (
        c.positive_semidefinite([["b[T.v]", "a[T.q]"], ["a[T.q]", "z"]]),
        lambda b: [cp.bmat([[b[3], b[0]], [b[0], b[11]]]) >> 0],
    ),
    "a function": (
        c.nonlinear(lambda b: (b**2).sum() - 0.1, convex=True),
        lambda b: [cp.sum_squares(b) <= 0.1],
    ),
}


def assert_optimal(right, family, prior, rules="none", without=()):
    response, made, loss = LOSSES[family]
    given, oracle = RULES[rules]
    options = {"family": made, "prior": prior, "constraints": given, "unpenalized": without}
    reg = fp.Regression(f"{response} ~ {right}", DATA, **options)
    fit, terms = reg.find_map(), Terms(reg)
    b = fit.coef.to_numpy()
    expected, lowest = terms.solve(prior, loss, oracle, without)
    value = loss(cp.Constant(terms.X @ b + fit.intercept)).value
    value += prior.k * terms.penalty(prior, b, without)
    assert value == pytest.approx(lowest, rel=2e-8, abs=2e-6)
    assert fit.optimality < 1e-8 and fit.violation < 1e-10
    assert not ((b != 0) & (np.abs(b) < 1e-11)).any()
    sizes = terms.sizes(b)
    assert np.array_equal(sizes < 1e-9, terms.sizes(expected) < 1e-5)
    return fit, sizes


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("family", LOSSES)
def test_every_family_under_every_rule(family, rules):
    prior = LASSO if (len(family) + len(rules)) % 2 else FATSO
    assert_optimal(MAIN, family, prior, rules)


@pytest.mark.parametrize("prior", [FATSO, LASSO], ids=["fatso", "lasso"])
def test_a_term_is_kept_or_dropped_whole(prior):
    fit, _ = assert_optimal(MAIN, "gaussian", prior)
    assert "a" in fit.selected_terms and "noise" not in fit.selected_terms
    for term in ["a[", "b[", "noise[", "bs("]:
        assert (fit.coef[fit.coef.index.str.startswith(term)] == 0).nunique() == 1


@pytest.mark.parametrize("without", [(), ("z",), ("b:z",), ("z", "z:year")])
@pytest.mark.parametrize("rules", ["none", "a sum", "a ball"])
@pytest.mark.parametrize("family", ["gaussian", "poisson", "quantile"])
def test_interactions(family, rules, without):
    assert_optimal(CROSSED, family, FATSO if without else LASSO, rules, without)


def test_an_interaction_brings_its_main_effects():
    data = DATA.assign(y=(DATA["x"] - 0.5) * (DATA["year"] - 2000) + DATA["y"] / 9)
    reg = fp.Regression("y ~ x * year + z", data, prior=priors.lasso(k=150, groups="terms"))
    fit = reg.find_map()
    assert fit.selected_terms == ["x", "year", "x:year"]
    # Only the interaction has a size of its own, so the fit has one slope and an intercept.
    assert np.count_nonzero(Terms(reg).sizes(fit.coef.to_numpy()) > 1e-9) == 1
    assert fit.df == pytest.approx(2)


CODINGS = {
    "reference": ("C(a, contr.treatment('r'))", "C(b, contr.treatment('w'))", "year"),
    "sums": ("C(a, contr.sum)", "C(b, contr.helmert)", "I(year - 2000)"),
    "polynomial": ("C(a, contr.poly)", "b", "I(3 - year / 7)"),
}
EVERY_CELL = DATA.iloc[:12].assign(
    a=pd.Categorical(np.repeat(list("pqrs"), 3)), b=pd.Categorical(list("uvw") * 4)
)
WITH_EMPTY_CELLS = DATA[~(DATA["a"].astype(str) + DATA["b"].astype(str)).isin(["pu", "sv"])]


@pytest.mark.parametrize("coding", CODINGS)
@pytest.mark.parametrize("data", [DATA, WITH_EMPTY_CELLS], ids=["full", "empty cells"])
@pytest.mark.parametrize(
    ("template", "options"),
    [
        ("y ~ {a} * {b} + {b} * {t}", {}),
        ("sick ~ {a} * {b} + {t}", {"family": "binomial", "weights": "w"}),
        ("y ~ {a} * {b} * z", {"prior": priors.lasso(k=0.5, groups="terms")}),
        ("y ~ {a} + {a}:{b}", {"prior": priors.fatso(k=0.02), "standardize": "norm"}),
        ("y ~ 0 + noise + {a} * {b}", {"prior": priors.fatso(k=0.1)}),
        ("y ~ {a} * {b} + z", {"prior": priors.fatso(k=0.1), "constraints": "increasing"}),
    ],
)
def test_no_coding_changes_a_prediction(template, options, data, coding):
    def fit(a, b, t):
        rules = {"constraints": c.increasing(a)} if "constraints" in options else {}
        return fp.Regression(template.format(a=a, b=b, t=t), data, **options | rules).find_map()

    plain, coded = fit("a", "b", "year"), fit(*CODINGS[coding])
    assert np.ptp(plain.predict(EVERY_CELL)) > 0.1
    assert_allclose(coded.predict(EVERY_CELL), plain.predict(EVERY_CELL), atol=1e-7)
    assert coded.df == pytest.approx(plain.df, abs=1e-5)
    assert len(coded.selected_terms) == len(plain.selected_terms)


def test_each_column_alone_depends_on_the_coding():
    prior = priors.fatso(k=1, groups=None)
    fits = [
        fp.Regression(f"y ~ {a}", DATA, prior=prior).find_map()
        for a in ("a", CODINGS["reference"][0])
    ]
    assert np.abs(fits[0].predict() - fits[1].predict()).max() > 0.05


def test_no_basis_changes_a_curve():
    powers = "I(np.vander(x, 4)[:, :3])"
    fits = [
        fp.Regression(f"y ~ {basis} + z", DATA, prior=FATSO).find_map()
        for basis in ("bs(x, df=3)", "poly(x, 3)", powers)
    ]
    for fit in fits[1:]:
        assert_allclose(fit.predict(), fits[0].predict(), atol=1e-8)


@pytest.mark.parametrize("prior", [priors.fatso(k=3), priors.fatso()], ids=["fixed", "tuned"])
def test_raw_powers_of_a_year_give_the_same_curve_or_an_error(prior):
    u = (DATA["year"] - 2000) / 10
    data = DATA.assign(y=DATA["y"] + u**3 - 2 * u, year=2000 + 6 * u)

    def predictions(term):
        return fp.Regression(f"y ~ {term} + z", data, prior=prior).find_map().predict()

    assert_allclose(predictions("poly(year, 3, raw=True)"), predictions("poly(year, 3)"), atol=1e-3)
    with pytest.raises(ValueError, match="so nearly dependent.*Centre a column"):
        predictions("poly(year, 4, raw=True)")


def test_an_interaction_with_a_timestamp():
    data = DATA.assign(t=1.7e9 + 100 * (DATA["year"] - 2000))
    data["y"] += data["z"] * (data["year"] - 2000) / 10
    plain, raw = (
        fp.Regression(f"y ~ z * {t}", data, prior=FATSO).find_map() for t in ("year", "t")
    )
    assert_allclose(raw.predict(), plain.predict(), atol=1e-3)


def test_terms_of_one_column_have_the_prior_of_single_columns():
    whole, alone = (
        fp.Regression("y ~ x + z + died + year", DATA, prior=priors.fatso(groups=groups)).find_map()
        for groups in ("terms", None)
    )
    assert whole.coef.equals(alone.coef) and whole.k == alone.k


def test_one_orthogonal_group_is_shrunk_in_closed_form():
    n, k = len(DATA), 20
    flat = fp.Regression("y ~ a", DATA, prior=priors.flat()).find_map()
    fit = fp.Regression("y ~ a", DATA, prior=priors.lasso(k=k, groups="terms")).find_map()
    kept = 1 - k * np.sqrt(3) / (n * flat.predict().std())
    assert_allclose(fit.coef, kept * flat.coef, rtol=1e-10)
    assert fit.df == pytest.approx(2 + 2 * kept)  # Yuan and Lin's formula
    assert fit.threshold == pytest.approx(k)


@pytest.mark.parametrize("rules", [[], c.increasing("a"), c.total(equals=0.5)], ids=str)
@pytest.mark.parametrize("prior", [priors.fatso(k=0.6), LASSO], ids=["fatso", "lasso"])
def test_df_is_the_divergence(prior, rules):
    data, step = DATA.iloc[:60], 1e-5

    def fit(y):
        right = "a + b * z + noise + x"
        return fp.Regression(f"y ~ {right}", data.assign(y=y), prior=prior, constraints=rules)

    y = data["y"].to_numpy()
    at_y = fit(y).find_map()
    moved = [fit(y + step * unit).find_map().predict()[i] for i, unit in enumerate(np.eye(60))]
    assert at_y.df == pytest.approx((moved - at_y.predict()).sum() / step, abs=2e-3)


def test_a_weight_is_that_many_rows_in_every_fold():
    weighted = fp.Regression(f"y ~ {CROSSED}", DATA, weights="w").find_map()
    repeated = fp.Regression(f"y ~ {CROSSED}", DATA.loc[DATA.index.repeat(DATA["w"])]).find_map()
    assert weighted.k == pytest.approx(repeated.k)
    assert_allclose(weighted.predict(DATA), repeated.predict(DATA), atol=1e-7)


def test_a_path_of_the_group_lasso_starts_where_the_first_term_enters():
    reg = fp.Regression(f"y ~ {MAIN}", DATA, prior=priors.lasso(groups="terms"))
    path = reg.path()
    top = path.values[0]
    assert not path.exact and path.table["selected"].iloc[0] == 0 < path.table["selected"].iloc[1]
    assert reg.path(values=[0.999 * top]).table["selected"].item() > 0
    k = path.values[12]
    expected, _ = Terms(reg).solve(priors.lasso(k=k), LOSSES["gaussian"][2])
    assert_allclose(path.coef.iloc[12], expected, atol=1e-4)
    with pytest.raises(ValueError, match="without groups"):
        reg.path(exact=True)


def test_nearness_says_when_a_dropped_term_enters():
    def fit(k):
        return fp.Regression("y ~ noise", DATA, prior=priors.lasso(k=k, groups="terms")).find_map()

    nearness = fit(100).summary()["nearness"].iloc[:2]
    assert nearness.nunique() == 1
    assert fit(99 * nearness.iloc[0]).selected and not fit(101 * nearness.iloc[0]).selected


def test_the_empty_model_keeps_what_an_unpenalised_interaction_brings():
    reg = fp.Regression("y ~ b * z", DATA, prior=priors.lasso(groups="terms"), unpenalized="b:z")
    empty, strong = reg.path(values=[np.inf, 1e6]).coef.to_numpy()
    assert empty.all()
    assert_allclose(empty, strong, atol=1e-10)


def test_a_prior_that_the_user_gives_holds_beside_whole_terms():
    options = {"prior": LASSO, "unpenalized": "z", "sigma": 1}
    reg = fp.Regression(
        f"y ~ {MAIN}", DATA, other_priors={"z": pm.Laplace.dist(1, 0.005)}, **options
    )
    pinned = fp.Regression(f"y ~ {MAIN}", DATA, constraints="z == 1", **options)
    # The data pull on z with less than the force of 200 at that corner.
    pinned_fit = pinned.find_map()
    assert abs(DATA["z"] @ (DATA["y"] - pinned_fit.predict())) < 200
    assert_allclose(reg.find_map().coef, pinned_fit.coef, atol=1e-8)


def test_tuning_and_the_bootstrap_keep_terms_whole():
    reg = fp.Regression(f"y ~ {MAIN}", DATA)
    small = reg.tune(max_selected=2)
    assert small.selected_terms == ["a", "b"] and len(small.selected) == 5
    kept = reg.bootstrap(40, fit=small, random_seed=0).draws.iloc[:, :-1] != 0
    assert (kept.iloc[:, :3].nunique(axis=1) == 1).all() and 0 < kept.to_numpy().mean() < 1
    assert list(reg.signal_ratios()) == ["a", "b", "noise", "bs(x, df=4)", "z"]
    assert reg.tune("bic").band().drop_below > 0


def test_named_groups_are_terms_and_other_columns_stand_alone():
    X, y = simulate(60, 6)
    prior = priors.fatso(k=2, groups={"first": ["x0", "x4"], "last": ["x5", 3]})
    fit = fp.Regression.from_arrays(X, y, prior=prior).find_map()
    assert fit.selected_terms[:2] == ["first", "x1"] and "x4" in fit.selected
    assert repr(prior) == "fatso(ratio=2, groups=<'first', 'last'>, k=2)"
    by_name = priors.fatso(k=1.5, groups={"a": "a", "b": ["b"], "noise": ["noise"]})
    named, terms = (fp.Regression("y ~ a + b + noise + z", DATA, prior=p) for p in (by_name, FATSO))
    assert_allclose(named.find_map().coef, terms.find_map().coef, atol=1e-10)


def test_a_copy_of_a_column_does_not_enlarge_its_group():
    X, y = simulate(60, 4)

    def predictions(X, members):
        prior = priors.fatso(k=2, groups={"g": members})
        return fp.Regression.from_arrays(X, y, prior=prior).find_map().predict()

    assert_allclose(predictions(np.c_[X, 3 * X[:, 0]], [0, 1, 4]), predictions(X, [0, 1]))


def test_without_standardisation_a_size_is_a_length():
    prior = priors.lasso(k=1, groups={"g": ["x0", "x1"]})
    fit = fp.Regression.from_estimate([3, 4, 2], np.eye(3), prior=prior).find_map()
    assert_allclose(fit.coef, [3 - 0.6 * np.sqrt(2), 4 - 0.8 * np.sqrt(2), 1])


def test_a_group_has_one_weight():
    def fit(**options):
        prior = priors.lasso(groups="terms", **options)
        return fp.Regression("y ~ a", DATA, prior=prior).find_map()

    assert_allclose(fit(k=2, weights={"a": 3}).coef, fit(k=6).coef)
    size = np.sqrt(3) * fit(k=0).predict().std()
    assert_allclose(fit(k=2, weights="adaptive").coef, fit(k=2 / size).coef)
    with pytest.raises(ValueError, match="'a' have different weights"):
        fit(k=2, weights=[1, 2, 3])


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("term", "groups must be 'terms', None, or a dict"),
        (["x", "z"], "groups must be"),
        ({"g": []}, "must list columns or terms"),
        ({"g": ["x", "zz"]}, "'zz'"),
        ({"g": ["x", "z"], "h": ["z", "a"]}, "'z' is in the groups 'g' and 'h'"),
        ({"g": ["x", "Intercept"]}, "holds the Intercept"),
        ({"x": ["z", "a"]}, "name of a column outside it"),
    ],
)
def test_bad_groups_are_refused(groups, message):
    with pytest.raises(ValueError, match=message):
        fp.Regression("y ~ a + x + z", DATA, prior=priors.fatso(groups=groups))


def test_limits_are_named(monkeypatch):
    with pytest.raises(ValueError, match="no form with a bound"):
        priors.lasso(bound=1, groups="terms")
    monkeypatch.setattr(orthogonal, "MAX_COLUMNS", 2)
    with pytest.raises(ValueError, match=r"'a' has 3 columns.*groups=None"):
        fp.Regression("y ~ a", DATA)


def test_many_groups_among_more_columns_than_rows():
    X, y = simulate(50, 600)
    groups = {f"g{i}": range(3 * i, 3 * i + 3) for i in range(150)}
    prior = priors.lasso(k=8, groups=groups)
    for rules in ([], "x0 + x599 <= 0"):
        fit = fp.Regression.from_arrays(X, y, prior=prior, constraints=rules).find_map()
        residual = y - fit.predict()
        for i in range(1, 150):
            Q = np.linalg.qr(X[:, 3 * i : 3 * i + 3] - X[:, 3 * i : 3 * i + 3].mean(0)).Q
            signal = np.linalg.norm(residual @ Q) * np.sqrt(50 / 3)
            assert signal == pytest.approx(8) if f"g{i}" in fit.selected_terms else signal < 8
        assert 2 < len(fit.selected_terms) < 50


def test_conjugate_gradients_finish_a_large_group(monkeypatch):
    rng = np.random.default_rng(0)
    level = np.arange(1200) % 120
    data = {"g": pd.Categorical(level), "x": rng.normal(size=1200)}
    data["count"] = rng.poisson(np.exp(1.5 * rng.normal(size=120)[level] + data["x"] / 2))

    def mode():
        options = {"family": "poisson", "prior": priors.fatso(scale=1)}
        return fp.Regression("count ~ g + x", data, **options).find_map().coef

    direct = mode()
    monkeypatch.setattr(group_descent, "LARGE_GROUP", 50)
    assert_allclose(mode(), direct, atol=1e-8)


@pytest.mark.filterwarnings("ignore:The counts are overdispersed")
@pytest.mark.parametrize("seed", [*range(40), 245, 344, 986, 1239, 1448, 2205, 2212, 2630])
def test_random_groups_against_clarabel(seed):
    assert run(seed, "map", grouped=True).verdict in ("right", "unjudged", "no mode")
