"""Data as people keep it: the clean answer, or a message that names the cause."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import priors
from tests.kit.oracle import simulate

arrays, PRIOR = fp.Regression.from_arrays, priors.fatso(k=0.05)


def clean():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {
            "x": rng.integers(-99, 99, 40) / 32,
            "count": rng.integers(0, 9, 40) * 1.0,
            "flag": rng.integers(0, 2, 40) * 1.0,
            "group": pd.Series(rng.choice(["a", "b", "c"], 40), dtype=object),
        }
    )
    return data.assign(
        y=data.x
        + data.flag
        + (data.group == "c")
        + data["count"] / 4
        + rng.integers(9, size=40) / 8
    )


def fit(data, formula="y ~ .", **options):
    return fp.Regression(formula, data, **{"prior": PRIOR} | options).find_map()


FORMS = {
    "nullable": lambda d: d.convert_dtypes(),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "string": lambda d: d.astype({"group": "string"}),
    "categorical": lambda d: d.astype({"group": "category"}),
    "unused level": lambda d: d.assign(group=pd.Categorical(d.group, ["none", "a", "b", "c"])),
    "bool": lambda d: d.astype({"flag": bool}),
    "nullable bool": lambda d: d.astype({"flag": "boolean"}),
    "small types": lambda d: d.astype({"x": "float32", "y": "float32", "count": "uint8"}),
    "objects": lambda d: d.astype(object),
    "polars": lambda d: pl.DataFrame(d.to_dict("list")),
    "polars categorical": lambda d: pl.DataFrame(d.to_dict("list")).cast(
        {"group": pl.Enum(["a", "b", "c"])}
    ),
    "dict": lambda d: d.to_dict("list"),
    "column order": lambda d: d[d.columns[::-1]],
    "shuffled index": lambda d: d.set_axis(np.random.default_rng(0).permutation(40)),
    "repeated index": lambda d: d.set_axis(["row"] * 40),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_give_the_clean_answer(form):
    data, expected = FORMS[form](clean()), fit(clean(), weights=np.arange(40) % 3 + 1)
    before = pickle.dumps(pd.DataFrame(data).to_dict() if form == "dict" else str(data))
    result = fit(data, weights=np.arange(40) % 3 + 1)
    assert len(expected.selected) >= 4
    np.testing.assert_allclose(result.coef[expected.coef.index], expected.coef, atol=1e-10)
    for model, rows in ((result, clean()), (expected, data)):
        np.testing.assert_allclose(model.predict(rows), expected.predict(), atol=1e-10)
    assert before == pickle.dumps(pd.DataFrame(data).to_dict() if form == "dict" else str(data))


@pytest.mark.parametrize("name", ["two words", "a.b", "größe", "1990", 7, "a-b (%)", "lambda", "C"])
def test_odd_names(name):
    data = clean().rename(columns={"x": name})
    result = fit(data, constraints=f"`{name}` <= 0.5")
    np.testing.assert_allclose(result.coef, fit(clean(), constraints="x <= 0.5").coef)
    assert result.coef[str(name)] == 0.5
    np.testing.assert_allclose(result.predict(data), result.predict())


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda d: d.assign(x=d.x.astype(str)), "'x' holds numbers stored as text"),
        (lambda d: d.assign(x=d.x.astype(str).str.replace(".", ",")), "'x' holds numbers stored"),
        (lambda d: d.assign(x=d.x.astype(object).mask(d.index == 3, "n/a")), "'n/a' cannot be"),
        (lambda d: d.assign(y=d.y.astype(str)), "'y' holds numbers stored as text"),
        (lambda d: d.assign(who=[f"p{i}" for i in d.index]), "'who' looks like an ID"),
        (lambda d: d.assign(patient_id=d.index), "'patient_id' looks like an ID"),
        (lambda d: d.assign(day=pd.date_range("2020", periods=40)), "'day' holds dates"),
        (lambda d: d.assign(day=pd.date_range("2020", periods=40).astype(str)), "'day' looks like"),
        (lambda d: pd.concat([d, d.x], axis=1), "repeated.*'x'"),
        (lambda d: d.reindex(range(42)), "Missing values in.*2 of 42 rows"),
        (lambda d: d.assign(x=d.x.mask(d.index == 3)), r"Missing values in 'x'.*\(3\)"),
        (lambda d: d.assign(x=d.x.mask(d.index == 3, np.inf)), "Infinite values in 'x'"),
        (lambda d: d.assign(y=d.y.mask(d.index == 3, np.inf)), "'y'.*infinite|nfinite.*'?y"),
        (lambda d: d.assign(x=0.1), "Constant columns.*'x'"),
        (lambda d: d.assign(group=d.group.mask(d.index == 3, "a ")), "several ways.*'a '"),
        (lambda d: d.assign(group=d.group.mask(d.index == 3, "")), "Missing values in 'group'"),
        (lambda d: d.assign(**{"Unnamed: 0": d.index}), "- `Unnamed: 0`"),
        (lambda d: d.assign(group="a"), "'group' is constant"),
        (lambda d: d.drop(columns="y"), "Unknown column 'y'"),
        (lambda d: d[["y"]], "no predictors"),
        (lambda d: d[:0], "no complete rows"),
    ],
)
def test_flaws_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        fp.Regression("y ~ .", change(clean()))


def test_empty_rows_can_be_dropped():
    reg = fp.Regression("y ~ .", clean().reindex(range(-2, 42)), prior=PRIOR, missing="drop")
    np.testing.assert_allclose(reg.find_map().coef, fit(clean()).coef)
    assert "4 dropped" in repr(reg)


def test_an_interaction_with_an_empty_cell():
    data = clean().query("flag == 0 or group != 'c'")
    alone = priors.fatso(k=0.1, groups=None)
    assert fit(data, "y ~ group * C(flag)", prior=alone).coef.iloc[-1] == 0
    # Taken whole, the interaction is zero in that cell, and the main effects fill it.
    cell = data.iloc[:1].assign(group="c", flag=1)
    crossed = fit(data, "y ~ group * C(flag)", prior=priors.fatso(k=1e-9))
    additive = fit(data, "y ~ group + C(flag)", prior=priors.flat())
    assert crossed.predict(cell) == pytest.approx(additive.predict(cell))
    idata = fp.Regression("y ~ group * C(flag)", data).sample(random_seed=0, quiet=True)
    assert idata.posterior["beta"][..., -1].std() > 0
    with pytest.raises(ValueError, match=r"group\[T.c\]:C\(flag\)"):
        fit(data, "y ~ group * C(flag)", prior=priors.flat())


def test_a_series_is_matched_by_its_index():
    data = clean()
    X, y = data[["x", "count"]], data.y
    shuffled = arrays(X, y.sample(frac=1, random_state=0), prior=PRIOR).find_map()
    assert shuffled.coef.equals(arrays(X, y, prior=PRIOR).find_map().coef)
    with pytest.raises(ValueError, match="index of y does not match"):
        arrays(X, y.set_axis(y.index + 1))


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda d: d.assign(group="z"), "not seen: 'z'"),
        (lambda d: d.drop(columns="x"), "lack the columns 'x'"),
        (lambda d: d.assign(x=np.nan), "Missing values in 'x'"),
        (lambda d: d.assign(x=np.inf), "Infinite values in 'x'"),
        (lambda d: d.assign(x="1.5"), "numbers stored as text"),
    ],
)
def test_flaws_in_new_data_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        fit(clean()).predict(change(clean()))


@pytest.mark.parametrize("rules", [(), [c.nonnegative(), "x0 + 1e9*x1 <= 0.1"]], ids=repr)
def test_columns_a_billion_times_apart(rules):
    (X, y), scales = simulate(50, 3), np.array([1, 1e9, 1e-9])
    plain = arrays(X, y, constraints=[c.nonnegative(), "x0 + x1 <= 0.1"] if rules else ())
    scaled = arrays(X * scales + 1e3 * scales, y, constraints=rules)
    np.testing.assert_allclose(scaled.find_map().coef * scales, plain.find_map().coef, rtol=1e-8)
    first, second = (r.sample(random_seed=0, quiet=True).posterior["beta"] for r in (plain, scaled))
    sd = first.std(("chain", "draw"))
    assert (abs((second * scales - first).mean(("chain", "draw"))) < 0.2 * sd).all()


def test_one_predictor_and_two_rows():
    result = arrays([[0], [2]], [0, 4], prior=priors.lasso(k=1)).find_map()
    assert (result.coef.item(), result.intercept) == pytest.approx((1.5, 0.5))
    assert arrays([[0], [2]], [0, 4]).find_map().selected == []


@pytest.mark.parametrize("wrap", [np.asarray, np.asfortranarray, sparse.csc_array, pd.DataFrame])
def test_the_callers_arrays_are_neither_changed_nor_kept(wrap):
    X, y = simulate(30, 4)
    given, response = wrap(X.copy()), y.copy()
    reg = arrays(given, response, prior=PRIOR)
    assert (sparse.csc_array(given).toarray() == X).all() and (response == y).all()
    given *= 2
    response *= 3
    np.testing.assert_allclose(reg.find_map().coef, arrays(X, y, prior=PRIOR).find_map().coef)


def test_results_survive_pickling():
    reg = fp.Regression(
        "y ~ scale(x) + group",
        clean().astype({"group": "category"}),
        constraints=[c.increasing("group"), c.nonlinear(lambda b: b @ b - 1, convex=True)],
    )
    copy = pickle.loads(pickle.dumps(reg.find_map()))
    assert repr(copy) == repr(reg.find_map())
    np.testing.assert_array_equal(copy.predict(clean()), reg.find_map().predict(clean()))
    for result in (reg.path(values=[1, 2]), reg.bootstrap(3)):
        assert repr(pickle.loads(pickle.dumps(result))) == repr(result)


def test_labels_stay_text_in_html():
    reg = arrays(*simulate(30, 2), names=["<b>x</b>", "&z"], constraints="`<b>x</b>` <= 0")
    for html in (reg._repr_html_(), reg.find_map()._repr_html_()):
        assert "&lt;b&gt;x" in html and "<b>" not in html


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda d: priors.fatso(m=2, ratio=2), "exactly one of m, rho, ratio"),
        (lambda d: priors.lasso(k=1, bound=1), "at most one of lam, k, bound"),
        (lambda d: priors.fatso(ratio=1), r"ratio must lie in \(1"),
        (lambda d: fit(d, "y ~ xx"), "Did you mean 'x'"),
        (lambda d: fit(d, "x + group"), "response ~ predictors"),
        (lambda d: fit(d, family="poisson", sigma=1), "sigma belongs to the Gaussian"),
        (lambda d: fit(d, family="gausian"), "Did you mean 'gaussian'"),
        (lambda d: fit(d, unpenalized=["cont"]), "Did you mean 'count'"),
        (lambda d: fit(d, constraints="group >= 0"), r"constraints.nonnegative\('group'\)"),
        (lambda d: fit(d.assign(x=np.nan), missing="drop"), "'x' is empty"),
        (lambda d: fp.Regression("y ~ .", d, weights=1 / 40).sample(), "Weights count rows"),
        (lambda d: fit(d, weights=-d["count"]), "weights"),
        (lambda d: fit(d, offset=[1, 2]), "offset needs one value for each of 40 rows"),
        (lambda d: fit(d, constraints=c.increasing("group")), "no declared order"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make(clean())


@pytest.mark.parametrize("kind", ["dense", "sparse", "signs"])
def test_a_mode_needs_at_most_three_times_the_memory_of_x(kind):
    rng = np.random.default_rng(0)
    if kind == "sparse":
        X = sparse.random_array((5000, 10_000), density=0.02, rng=rng, format="csc")
    else:
        X = rng.normal(size=(400, 20_000))
    y = X[:, :10] @ np.ones(10) + 0.1 * rng.normal(size=X.shape[0])
    options = dict(prior=priors.fatso(k=0.01), constraints=[c.nonnegative()] * (kind == "signs"))
    arrays(X[:, :500], y, **options).find_map()
    tracemalloc.start()
    selected = arrays(X, y, **options).find_map().selected
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert {f"x{j}" for j in range(10)} <= set(selected)
    assert peak <= 3 * (X.data.nbytes + X.indices.nbytes if kind == "sparse" else X.nbytes)
