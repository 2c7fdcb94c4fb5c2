"""An effect is the average of the predictions at changed copies of the data."""

import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import sparse

import fatso_pm as fp
from fatso_pm import families
from fatso_pm.results import effects
from tests.storage import samples

RNG = np.random.default_rng(0)
DATA = pd.DataFrame(
    {"age": RNG.integers(20, 70, 80), "z": RNG.normal(size=80)}, np.arange(80)[::-1]
)
DATA["dose"] = pd.Categorical(RNG.choice(["low", "mid", "high"], 80), ["low", "mid", "high"])
DATA["sex"], DATA["year"] = RNG.choice(["m", "f"], 80), RNG.choice([1990, 2000, 2020], 80)
DATA["y"], DATA["n"], DATA["w"] = RNG.integers(1, 5, 80), RNG.integers(5, 9, 80), np.arange(80) % 3
DATA["smoker"], DATA["mean"] = RNG.random(80) < 0.5, RNG.normal(size=80)
DIED = np.arange(80) % 4 > 0
FORMULA = "y ~ bs(age, df=4) * sex + dose + z + I(z**2) + dose:z + C(year) + smoker + mean"


def made_up_draws(reg):
    rng = np.random.default_rng(1)
    variables = {name: (("chain", "draw"), rng.random((2, 50))) for name in ("Intercept", "sigma")}
    variables["beta"] = ("chain", "draw", "predictor"), rng.normal(0, 0.2, (2, 50, len(reg.names)))
    return xr.DataTree.from_dict({"posterior": xr.Dataset(variables, {"predictor": reg.names})})


def assert_averages_predictions(reg, table, rows=DATA, weights=None):
    for _, cell in table.astype(object).iloc[:: 1 + len(table) // 6].iterrows():
        changed = rows.assign(**cell.iloc[:-3])
        draws = np.average(reg.predict(made_up_draws(reg), changed).posterior["mean"], 2, weights)
        expected = [draws.mean(), *np.quantile(draws, [0.055, 0.945])]
        assert_allclose(cell.iloc[-3:].astype(float), expected, rtol=1e-9)


@pytest.mark.parametrize("column, by", [("age", "sex"), ("dose", None), ("z", "dose")])
@pytest.mark.parametrize(
    "family",
    [families.gaussian(), families.poisson(), families.binomial("n"), families.cox(DIED)],
    ids=repr,
)
def test_with_weights_trials_and_an_offset(family, column, by, monkeypatch):
    monkeypatch.setattr(effects, "AT_ONCE", 3000)
    data = DATA.assign(off=DATA["n"] / 10)
    reg = fp.Regression(FORMULA, data, family=family, weights="w", offset="off")
    table, used = reg.effect(made_up_draws(reg), column, by), data.iloc[reg.rows]
    assert list(table) == [*filter(None, [by]), column, "mean", "lower", "upper"]
    assert_averages_predictions(
        reg, table, used, used["w"] * (used["n"] if family.has_trials else 1)
    )


@pytest.fixture(scope="module")
def reg():
    return fp.Regression(FORMULA, DATA)


def test_the_default_values_suit_the_column(reg):
    def values(column, by=None):
        return reg.effect(made_up_draws(reg), column, by).iloc[:, 0].unique().tolist()

    assert values("dose") == ["low", "mid", "high"]
    assert values("year") == values("C(year)") == [1990, 2000, 2020]
    assert values("smoker") == [False, True]
    assert_allclose(values("age"), np.linspace(DATA["age"].min(), DATA["age"].max(), 50))
    assert values("dose", by="age") == list(
        np.quantile(DATA["age"], [0.25, 0.5, 0.75], method="lower")
    )
    assert list(reg.effect(made_up_draws(reg), "mean")) == [
        "mean (column)",
        "mean",
        "lower",
        "upper",
    ]


def test_given_values_rows_and_probability(reg):
    table = reg.effect(made_up_draws(reg), "age", values=[50, 30.5], data=DATA.head(7))
    assert table["age"].tolist() == [50, 30.5]
    assert_averages_predictions(reg, table, DATA.head(7))
    narrow = reg.effect(made_up_draws(reg), "age", values=[50, 30.5], data=DATA.head(7), prob=0.5)
    assert (narrow["lower"] > table["lower"]).all() and (narrow["upper"] < table["upper"]).all()


def test_a_factor_that_is_computed_from_a_measurement_meets_no_new_level():
    reg = fp.Regression("y ~ C(age % 5) + z", DATA)
    assert_averages_predictions(reg, reg.effect(made_up_draws(reg), "age"))


def test_other_containers_and_stored_regressions_give_the_same(reg):
    expected = reg.effect(made_up_draws(reg), "dose", "sex")
    in_polars = pl.from_pandas(DATA).cast({"dose": pl.Enum(["low", "mid", "high"])})
    for other in (pickle.loads(pickle.dumps(reg)), fp.Regression(FORMULA, in_polars)):
        pd.testing.assert_frame_equal(other.effect(made_up_draws(reg), "dose", "sex"), expected)


def test_arrays_give_what_a_formula_does():
    X, names = DATA[["z", "smoker"]].to_numpy(float), ["z", "smoker"]
    reg = fp.Regression("y ~ z + smoker", DATA, family="poisson")
    expected = reg.effect(made_up_draws(reg), "z", "smoker").astype(float)
    for columns in (X, sparse.csc_array(X)):
        other = fp.Regression.from_arrays(columns, DATA["y"], names=names, family="poisson")
        assert_allclose(other.effect(made_up_draws(reg), "z", "smoker"), expected)


def test_a_regression_of_an_earlier_format_needs_its_data():
    reg = fp.load(Path(__file__).parents[1] / "stored/2/samples.pkl")["regression"]
    with pytest.raises(ValueError, match="Pass the rows to average over as `data`"):
        reg.effect(made_up_draws(reg), "dose")
    table = reg.effect(made_up_draws(reg), "dose", data=samples.DATA)
    assert_averages_predictions(reg, table, samples.DATA)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"column": "agee"}, "Unknown column.*'agee'. Did you mean 'age'"),
        ({"column": "age", "by": "w"}, "Unknown column.*'w'"),
        ({"column": "age", "by": "age"}, "another column than 'age'"),
        ({"column": "dose", "values": ["none"]}, "not seen: 'none'"),
        ({"column": "age", "values": [30, np.nan]}, "values of 'age'"),
        ({"column": "z", "values": ["old"]}, "'z' must hold numbers"),
        ({"column": "age", "values": [300]}, "age"),
        ({"column": "age", "prob": 95}, "prob must lie in"),
    ],
)
def test_errors_name_the_cause(reg, arguments, message):
    with pytest.raises(ValueError, match=message):
        reg.effect(made_up_draws(reg), **arguments)


def test_too_much_work_is_refused(reg, monkeypatch):
    monkeypatch.setattr(effects, "MAX_WORK", 10**5)
    with pytest.raises(ValueError, match="limited to 1,000 rows times points.*80 rows at 50"):
        reg.effect(made_up_draws(reg), "age")


def test_the_posterior_of_other_rows_is_refused_though_its_labels_match():
    family = families.cox("smoker")
    whole, part = (fp.Regression("y ~ bs(z, df=4)", d, family=family) for d in (DATA, DATA[:60]))
    idata = whole.sample(random_seed=0, quiet=True)
    for call in (partial(part.effect, column="z"), part.survival, part.predict):
        with pytest.raises(ValueError, match="posterior of other data"):
            call(idata)
    with whole.build_model(), pytest.raises(ValueError, match="no linear predictor of this"):
        part.set_data(DATA[:5])


def test_a_small_count_keeps_its_values_and_need_not_be_in_the_data():
    reg = fp.Regression("y ~ n + z", DATA)
    table = reg.effect(made_up_draws(reg), "n", data=DATA[["z"]])
    assert table["n"].tolist() == [5, 6, 7, 8]
    assert_averages_predictions(reg, table)
