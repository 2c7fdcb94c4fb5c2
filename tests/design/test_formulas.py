"""Formulas mean what they say, on the training rows and on new ones."""

import pickle
from math import log  # noqa: F401 - it must not displace the formula's own

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import families, priors
from fatso_pm.design.predictors import Factor, Numeric, Spline
from fatso_pm.estimators import FATSORegressor

arrays = fp.Regression.from_arrays


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def frame(n=90):
    rng = np.random.default_rng(0)
    columns = {
        "x": rng.uniform(1, 9, n),
        "z": rng.normal(size=n),
        "n": rng.integers(20, 60, n),
        "flag": rng.random(n) < 0.5,
        "g": np.resize(["a", "b", "c"], n),
        "h": rng.choice(["u", "v"], n),
        "day": pd.date_range("2020-01-01", periods=n),
    }
    return pd.DataFrame(columns).assign(y=lambda d: d.x + d.z + rng.normal(size=n))


def flat(formula, data, **options):
    return fp.Regression(formula, data, prior=priors.flat(), **options).find_map()


@pytest.mark.parametrize(
    "right",
    [
        "x * g * h",
        "0 + g + g:x + h",
        "g:h",
        "g / x + 2.5:z",
        "C(g, contr.sum) * C(h, Treatment('v'))",
        "C(g, contr.poly) + C(h, contr.helmert):z",
        "C(g, levels=['c', 'a', 'b']) + C(flag) + C(n // 10)",
        "g * bs(x, df=4)",
        "g:bs(x, df=4, include_intercept=True)",
        "bs(x, knots=[3, 6], degree=1):bs(z, degree=2)",
        "poly(x, 3) + cr(z, df=3, constraints='center')",
        "log(x) + np.abs(z) + I(x**2) + {x * z} + scale(n) + center(z)",
        "Q('x') + hashed(g, levels=7):z",
    ],
)
def test_columns_and_names_are_formulaics(right):
    data = frame()
    problem = fp.Regression(f"y ~ {right}", data)._problem
    theirs = formulaic.model_matrix(right, data, context={}).drop(
        columns="Intercept", errors="ignore"
    )
    assert problem.names == list(theirs.columns)
    assert_allclose(problem.matrix.raw(), theirs.to_numpy(float), atol=1e-12)
    again = pickle.loads(pickle.dumps(problem.new_data))
    assert_allclose(again.predictors(data[::-7]), theirs.to_numpy(float)[::-7], atol=1e-12)


def test_terms_know_their_kind_their_columns_and_what_they_contain():
    terms = fp.Regression("y ~ z + g * bs(x, df=4)", frame())._problem.new_data.encoder.terms
    z, g, spline, both = terms
    assert [type(term.predictors[0]) for term in terms[:3]] == [Numeric, Factor, Spline]
    assert g.predictors[0].levels == ["a", "b", "c"] and spline.predictors[0].degree == 3
    assert both.is_interaction and both.contains == ("g", "bs(x, df=4)") and not z.contains
    assert [term.columns for term in terms] == [range(1), range(1, 3), range(3, 7), range(7, 15)]


@pytest.mark.parametrize(
    "left", ["scale(y)", "I(y - y.mean())", "np.sqrt(center(y) ** 2)", "Q('y')", "scale(`y`)"]
)
def test_the_dot_leaves_out_a_transformed_response(left):
    assert fp.Regression(f"{left} ~ .", frame()[["x", "y"]]).names == ["x"]


@pytest.mark.parametrize("spell", [lambda e: "e", lambda e: e, lambda e: e == 1, np.asarray])
def test_the_dot_leaves_out_the_event(spell):
    data = frame()[["x", "y"]].assign(e=np.arange(90) % 2)
    assert fp.Regression("y ~ .", data, family=families.cox(spell(data.e))).names == ["x"]


def test_the_response_is_never_a_predictor():
    data = frame()[["x", "z", "y", "flag"]]
    for make in (
        lambda: fp.Regression("y ~ x + y", data),
        lambda: fp.Regression("exp(y) ~ I(y > 5)", data),
        lambda: fp.Regression("y ~ x + flag", data, family=families.cox("flag")),
        lambda: arrays(data, data.y),
    ):
        with pytest.raises(ValueError, match="response cannot be a predictor"):
            make()
    assert arrays(data, "y").names == ["x", "z", "flag"]
    assert arrays(data[["x"]], 2 * data.x + noise(90)).names == ["x"]
    assert fp.Regression("I(y - x) ~ x + z", data).names == ["x", "z"]  # a change from baseline


@pytest.mark.parametrize("factor", ["C(region)", "C(n > 3e6)", "C(n // 2000000)"])
def test_a_factor_does_not_make_other_terms_overflow(factor):
    n = np.random.default_rng(0).integers(1e6, 5e6, 60)
    data = {"region": list("abc") * 20, "n": n, "y": (n / 1e6) ** 3}
    fit = flat(f"y ~ {factor} + I(n**3)", data)
    assert_allclose(fit.coef.iloc[-1], 1e-18, rtol=1e-6)
    assert_allclose(fit.predict(data), data["y"], rtol=1e-6)


def test_one_column_as_a_factor_and_as_a_number():
    data = frame().assign(k=lambda d: d.n % 3)
    fit = flat("y ~ C(k) + I(k * z)", data)
    assert list(fit.coef.index) == ["C(k)[T.1]", "C(k)[T.2]", "I(k * z)"]
    assert_allclose(fit.predict(data.astype({"k": float})), fit.predict())


def test_long_integer_codes_stay_apart():
    data = {"code": 2**60 + np.arange(6) % 3, "y": [1.0, 2, 3] * 2}
    assert_allclose(flat("y ~ C(code)", data).predict(data), data["y"])


@pytest.mark.parametrize(
    "term",
    [
        "I(flag & (z > 0))",
        "C(n.astype(str).str[0])",
        "np.where(z > 0, 'high', 'low')",
        "C(day.dt.month)",
        "pd.cut(x, [0, 3, 6, 10])",
        "g.map({'a': 1, 'b': 2, 'c': 5})",
        "x.map(lambda z: z**2)",
        "I(z - z.mean())",
        "I((z - np.mean(z)) / z.std())",
        "C(z > z.median())",
        "z.clip(upper=z.quantile(0.9))",
        "bs(x, knots=np.quantile(x, [0.3, 0.6]))",
        "I(x / x.iloc[0])",
        "h.map(h.value_counts())",
    ],
)
def test_whatever_fits_predicts_each_row_alone(term):
    data = frame()
    fit = flat(f"y ~ {term}", data)
    alone = [fit.predict(data.iloc[[i]]).item() for i in range(0, 90, 7)]
    assert_allclose(alone, fit.predict()[::7])
    assert np.ptp(alone) > 0


@pytest.mark.parametrize(
    "term",
    [
        "x.rank()",
        "x.cumsum()",
        "stats.zscore(x)",
        "pd.qcut(x, 3)",
        "pd.cut(x, 3, labels=False)",
        "I(x - x.groupby(g).transform('mean'))",
        "I(g.astype('category').cat.codes)",
        "x.shift(fill_value=0)",
        "np.arange(90)",
    ],
)
def test_a_term_that_depends_on_other_rows_refuses_new_ones(term):
    fit = flat(f"y ~ {term}", frame())
    assert np.isfinite(fit.predict()).all() and stats
    with pytest.raises(ValueError, match="more than each row's own values"):
        fit.predict(frame().head())


def test_the_callers_functions_and_variables():
    def square(v):
        return v**2

    x, power, knots, w = noise(20), 3, [0.0], noise(20, seed=1)
    data = {"x": x, "y": 3 * x**2 + 2 * x**3 + w}
    fit = fp.Regression("y ~ square(x) + I(x**power) + w", data, prior=priors.flat()).find_map()
    spline = fp.Regression("y ~ bs(x, knots=knots)", data, prior=priors.flat()).find_map()
    power, knots[0] = power + 1, 0.5  # later changes do not reach a fit
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict({"x": [2.0], "w": [1.0]}), [29])
    assert_allclose(spline.predict(data), spline.predict())
    with pytest.raises(ValueError, match="lack the columns 'w'"):
        fit.predict({"x": [2.0]})


def test_whose_name_wins():
    def center(v):
        return v - 100

    scale, x = 2.0, np.zeros(90)  # noqa: F841
    data = frame().assign(C=noise(90), log=noise(90, seed=1))
    reg = fp.Regression("y ~ C(g) + I(C / scale) + scale(z) + center(n) + log(x + log**2)", data)
    expected = [
        data.C / 2,
        stats.zscore(data.z, ddof=1),
        data.n - 100,
        np.log(data.x + data.log**2),
    ]
    assert_allclose(reg._problem.matrix.raw()[:, 2:], np.transpose(expected), atol=1e-12)


@pytest.mark.parametrize(
    "term, new, message",
    [
        ("C(n // 10)", {"n": [65, 85]}, "not seen: 6.0, 8.0"),
        ("C(n)", {"n": [20.5]}, "not seen: 20.5"),
        ("g:z", {"g": ["d"], "z": [0]}, "not seen: 'd'"),
        ("g.str.upper()", {"g": ["d"]}, "not seen: 'D'"),
        ("C(g, levels=['none', 'a', 'b', 'c'])", {"g": ["none"]}, "not seen: 'none'"),
        ("pd.cut(x, [0, 5, 10, 20])", {"x": [15]}, "not seen"),
        ("pd.cut(x, [0, 5, 10])", {"x": [15]}, "undefined in 1 rows"),
        ("bs(x, df=4)", {"x": [15]}, "spline spans .* leaves out 15"),
    ],
)
def test_unseen_and_undefined_levels_in_new_data(term, new, message):
    fit = fp.Regression(f"y ~ {term}", frame(), prior=priors.ridge(k=1)).find_map()
    with pytest.raises(ValueError, match=message):
        fit.predict(new)


def test_a_computed_factor_predicts():
    d = pd.DataFrame({"age": np.arange(20, 60)})
    fit = flat("y ~ C(age // 10)", d.assign(y=2.0 * (d.age // 10)))
    assert_allclose(fit.predict({"age": [25, 55.5]}), [4, 10])


@pytest.mark.parametrize("names", [("ad spend", "ad-spend"), ("2020", "a.b"), ("it's", "größe %")])
def test_splines_of_columns_with_odd_names(names):
    data = frame()
    right = flat("y ~ bs(x, df=4) + I(scale(x) * scale(z))", data)
    a, b = names
    odd = data.rename(columns={"x": a, "z": b})
    formula = f"y ~ bs(`{a}`, df=4) + I(scale(`{a}`) * scale(`{b}`))"
    if "'" in a:
        formula = formula.replace(f"`{a}`", f'Q("{a}")')
    assert_allclose(flat(formula, odd).predict(odd[:9]), right.predict()[:9])


@pytest.mark.parametrize("role", ["weights", "trials"])
def test_a_table_has_the_knots_means_and_levels_of_its_long_form(role):
    data = frame().assign(w=lambda d: np.where(d.g == "a", 0, np.ceil(d.x)).astype(int), y=0)
    formula = "y ~ g + bs(x, df=5) + scale(z) + I(n - n.mean()):h"
    given = {"weights": "w"} if role == "weights" else {"family": families.binomial("w")}
    table = fp.Regression(formula, data, **given)._problem.new_data
    long = fp.Regression(formula, data.loc[data.index.repeat(data.w)])._problem.new_data
    assert_allclose(
        table.predictors(data[data.w > 0]), long.predictors(data[data.w > 0]), atol=1e-12
    )


@pytest.mark.parametrize(
    "formula, message",
    [
        ("y ~ x + offset(log(n))", "Pass offset="),
        ("y ~ x + strata(g)", r"families.cox\(event=..., strata="),
        ("y ~ x + (1|g)", "Random effects.*linear_predictor"),
        ("y ~ x + (1 + x || g)", "Random effects"),
        ("Surv(y, flag) ~ x", r"families.cox\(event"),
        ("cbind(n, n) ~ x", r"families.binomial\(trials"),
        ("y ~ factor(g)", r"Write C\(column\)"),
        ("y ~ s(x)", r"Write bs\("),
        ("y ~ I(x^2)", r"power is written \*\*"),
        ("y ~ lgo(x)", "Unknown function 'lgo'"),
        ("y ~ log(xx)", "Unknown column 'xx'. Did you mean 'x'"),
        ("y ~ x + z - Z", "Unknown column 'Z'"),
        ("y ~ day.dt.year", r"inside I\(...\)"),
        ("y ~ x.abs().round()", r"inside I\(...\).$"),
        ("y / n ~ x", "one response"),
        ("y ~ pd.cut(x, [2, 5, 10])", "undefined in"),
        ("y ~ C(g, levels=['a', 'b'])", "outside its levels: 'c'"),
        ("y ~ bs(x, knots=[20])", "lie outside the bounds"),
        ("y ~ x.mean()", "one value for each of 90 rows"),
        ("y ~ log(z)", r"undefined values \(NaN\) in 'log\(z\)'"),
    ],
)
def test_what_is_not_supported_says_so(formula, message):
    with pytest.raises(ValueError, match=message):
        fp.Regression(formula, frame())


@pytest.mark.parametrize(
    "family", ["beta", "nbinomial", "multinomial", "quasipoisson", "gamma", "ordinal"]
)
def test_an_unsupported_family_is_not_taken_for_a_slip(family):
    with pytest.raises(ValueError, match="has no family.*linear_predictor"):
        fp.Regression("y ~ x", frame(), family=family)


def test_other_names_of_supported_families():
    with pytest.raises(ValueError, match='pass family="binomial"'):
        fp.Regression("flag ~ x", frame(), family="Bernoulli")
    with pytest.raises(TypeError, match="family must be a name"):
        fp.Regression("y ~ x", frame(), family=families.poisson)


def test_levels_that_differ_by_case():
    data = pd.DataFrame({"g": ["AA", "Aa", "aa"] * 2, "y": [0.0, 1, 2] * 2})
    with pytest.raises(ValueError, match=r"only by letter case.*genotypes.*C\(g\)"):
        fp.Regression("y ~ g", data)
    assert_allclose(flat("y ~ C(g)", data).coef, [1, 2])
    assert_allclose(flat("y ~ .", data.astype({"g": "category"})).coef, [1, 2])
    with pytest.raises(ValueError, match="only by letter case"):
        arrays(noise(4, 1), ["yes", "Yes"] * 2, family="binomial")


@pytest.mark.parametrize("role", ["X", "y", "weights", "offset", "column"])
def test_masked_values_are_missing(role):
    given = {"X": noise(60, 2), "y": noise(60, seed=1), "weights": np.ones(60), "offset": noise(60)}
    right = arrays(**{k: v[1:] for k, v in given.items()}, prior=priors.flat()).find_map().coef
    key = "X" if role == "column" else role
    masked = np.ma.array(given[key].copy())
    masked[0] = 999
    masked[0] = np.ma.masked
    given[key] = {"x0": masked[:, 0], "x1": masked[:, 1]} if role == "column" else masked
    assert_allclose(arrays(**given, prior=priors.flat(), missing="drop").find_map().coef, right)
    with pytest.raises(ValueError, match="Missing values"):
        arrays(**given)


def test_masked_numbers_are_refused_where_nothing_can_be_dropped():
    masked = np.ma.masked_equal([1.0, 999], 999)
    for make in (
        lambda: fp.Regression.from_estimate(masked, np.eye(2)),
        lambda: c.bounds(upper=masked),
        lambda: c.linear(masked, upper=1),
        lambda: priors.lasso(weights=masked),
    ):
        with pytest.raises(ValueError):
            make()


@pytest.mark.parametrize("options", [{}, {"weights": np.full(20, 10)}])
@pytest.mark.parametrize("trials", [None, 10])
def test_proportions_are_neither_labels_nor_counts(trials, options):
    with pytest.raises(ValueError, match="Multiply proportions by their trials"):
        arrays(noise(20, 2), [0.2, 0.7] * 10, family=families.binomial(trials), **options)


def test_different_priors_are_not_equal():
    def make():
        return [
            priors.lasso(bound=1),
            priors.lasso(bound=2),
            priors.lasso(),
            priors.ridge(),
            *(priors.lasso(weights=w) for w in ([1, 2], [2, 1], {"a": 1}, {"a": 2}, "adaptive")),
        ]

    assert [[a == b for a in make()] for b in make()] == np.eye(9, dtype=bool).tolist()
    assert len({*make(), *make()}) == 9


def estimate(rule, names=("a", "b", "c")):
    options = {"names": names, "prior": priors.flat(), "constraints": rule}
    return fp.Regression.from_estimate(-np.ones(3), np.eye(3), **options).find_map().coef.tolist()


@pytest.mark.parametrize("wrap", [dict, pd.Series])
def test_labelled_bounds_go_by_label(wrap):
    lower = wrap({"b": 5.0, "a": 0.0})
    assert (
        estimate(c.bounds(["a", "b"], lower=lower)) == estimate(c.bounds(lower=lower)) == [0, 5, -1]
    )
    with pytest.raises(ValueError, match="no number for 'c'"):
        estimate(c.bounds(["a", "b", "c"], lower=lower))
    with pytest.raises(ValueError, match="Unknown label.*'b'"):
        estimate(c.bounds(["a", "c"], lower=lower))


def test_other_labelled_numbers_go_by_label():
    A = pd.DataFrame({"b": [1, 0], "a": [0, 1]}, ["first", "second"])
    lower = pd.Series({"second": 0.0, "first": 5.0})
    assert estimate(c.linear(A, lower)) == estimate(c.linear(A, lower, of=["a", "b"])) == [0, 5, -1]
    assert estimate(c.bounds(["b", "a"], lower=pd.Series([5.0, 0]))) == [0, 5, -1]
    rules = ["a == 0", "c == 4", "b >= 9"]
    with pytest.raises(fp.InfeasibleError):
        estimate([*rules, c.convex(at={"c": 4, "a": 0, "b": 1})])
    new = pd.DataFrame({"x": [2.0, 8.0]}, ["p", "q"])
    fit = flat("y ~ x", frame(), constraints=c.predictions(new, upper=pd.Series({"q": 6, "p": 1})))
    assert (fit.predict(new) <= np.array([1, 6]) + 1e-9).all() and fit.predict(new)[1] > 5


def test_integer_labels():
    assert estimate(c.nonnegative([1990, 1992]), [1990, 1991, 1992]) == [0, -1, 0]
    assert estimate(c.nonnegative([0, 2]), [0, 1, 2]) == [0, -1, 0]
    assert estimate(c.nonnegative(["1", "2"]), [1, 2, 3]) == [0, 0, -1]
    with pytest.raises(ValueError, match="both a label and the position of '2'"):
        estimate(c.nonnegative([1, 2]), [1, 2, 3])


@pytest.mark.parametrize("formula", ["y ~ .", "y ~ `0` + `1` + `2`", "y ~ 0 + . + 1"])
def test_columns_called_0_1_and_2(formula):
    X = pd.DataFrame(noise(30, 3))
    fit = flat(formula, X.assign(y=5 * X[1] + 1), constraints="`1` >= 0")
    assert fit.coef.to_dict() == pytest.approx({"0": 0, "1": 5, "2": 0})
    assert_allclose(fit.predict(X), 5 * X[1] + 1)
    names = fp.Regression("`0` ~ . - `1` + `1`:`2` + exp(`1`)", X).names
    assert names == ["2", "exp(`1`)", "1:2"]


@pytest.mark.parametrize("arrow", [False, True])
def test_polars_categories_do_not_follow_the_rows(arrow):
    data = pl.DataFrame({"g": ["mid", "low", "high"] * 4, "y": ["yes", "no"] * 6})
    for rows in (data, data.reverse()):
        rows = rows.cast(pl.Categorical)
        rows = rows.to_pandas(use_pyarrow_extension_array=True) if arrow else rows
        fit = flat("y ~ g", rows, family="binomial")
        assert fit.event == "yes" and list(fit.coef.index) == ["g[T.low]", "g[T.mid]"]
        with pytest.raises(ValueError, match="no declared order"):
            flat("y ~ g", rows, family="binomial", constraints=c.increasing("g"))


def test_a_function_that_looks_at_other_rows_only_for_outliers():
    def cap(v):
        return np.minimum(v, np.mean(v) + 3 * np.std(v))

    fit = fp.Regression("y ~ cap(x)", frame(), prior=priors.flat()).find_map()
    assert_allclose(fit.predict(frame()), fit.predict())
    with pytest.raises(ValueError, match="more than each row's own values"):
        fit.predict({"x": [100.0]})


def test_a_fit_keeps_the_variables_that_a_function_reads():
    def hinge(v):
        return np.maximum(v - knot, 0)

    fits = []
    for knot in (3, 6):  # noqa: B007
        fits.append(fp.Regression("y ~ hinge(x)", frame(), prior=priors.flat()).find_map())
    assert_allclose(fits[0].predict(frame()), fits[0].predict())


def test_the_dot_leaves_out_failures_and_columns_passed_as_series():
    data = frame()[["x", "n"]].assign(won=lambda d: d.n // 3, lost=lambda d: d.n - d.won)
    for trials in ("n", data.n):
        assert fp.Regression("won ~ .", data, family=families.binomial(trials)).names == ["x"]
    family = families.binomial(data.won + data.lost)
    assert fp.Regression("won ~ .", data, family=family).names == ["x", "n"]
    assert fp.Regression("x ~ .", data, weights=data.n, offset=data.won).names == ["lost"]


def test_the_estimator_sees_masks():
    masked = np.ma.masked_greater(noise(30, 2), 1)
    for X, y in ((masked, noise(30)), (noise(30, 2), masked[:, 0])):
        with pytest.raises(ValueError, match="NaN"):
            FATSORegressor(k=1).fit(X, y)
