"""What any release stored opens with the numbers that it recorded. Release 0.1.0 wrote format 0."""

import io
import json
import pickle
import re
import struct
from dataclasses import dataclass
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import fatso_pm as fp
from fatso_pm import families, priors
from fatso_pm.storage import documents
from tests.kit.oracle import load
from tests.storage import samples

STORED = Path(__file__).parents[1] / "stored"
FOLDER = STORED / "0"


def opened(name):
    return fp.load(FOLDER / name)


@pytest.mark.parametrize("kind", ["fit", "regression", "fit, stored again"])
@pytest.mark.parametrize("name", ["engel", "esoph", "prostate"])
def test_pickles(name, kind):
    recorded = json.loads((FOLDER / f"{name}.json").read_text("utf8"))
    if kind == "regression":
        fit = opened(f"{name}.regression.pkl").find_map()
    else:
        fit = opened(f"{name}.fit.pkl")
        fit = fit if kind == "fit" else pickle.loads(pickle.dumps(fit))
    assert fit.coef.to_dict() == pytest.approx(recorded["coef"])
    assert [fit.intercept, fit.k, fit.df] == pytest.approx(
        [recorded["intercept"], recorded["k"], recorded["df"]]
    )
    assert fit.binding == recorded["binding"] and "Mode of" in repr(fit)
    rows = load(recorded["data"].removesuffix(".csv")).head()
    for predictions in (fit.predict(rows), fit.predict()[:5]):
        assert_allclose(predictions, recorded["first_five_predictions"])


def test_a_posterior():
    recorded = json.loads((FOLDER / "prostate.json").read_text("utf8"))
    reg, idata = opened("prostate.regression.pkl"), az.from_netcdf(FOLDER / "prostate.posterior.nc")
    assert_allclose(reg.summary(idata)["mean"][:8], recorded["posterior_mean"])
    new = reg.predict(idata, load("prostate_1996")).posterior["mean"]
    assert_allclose(new, reg.predict(idata).posterior["mean"])


def assert_gives(name, stored, recorded):
    found = samples.numbers(name, stored)
    assert found.keys() == recorded.keys()
    for key, values in recorded.items():
        if key == "names":
            assert found[key] == values
        else:
            assert_allclose(found[key], values, rtol=1e-9, atol=1e-12, err_msg=f"{name}: {key}")


@pytest.mark.parametrize("again", [False, True], ids=["opened", "stored again"])
@pytest.mark.parametrize("version", range(documents.FORMAT + 1))
def test_the_samples_of_every_format(version, again):
    folder = STORED / str(version)
    objects = fp.load(folder / "samples.pkl")
    objects = pickle.loads(pickle.dumps(objects)) if again else objects
    recorded = json.loads((folder / "samples.json").read_text("utf8"))
    assert objects.keys() == recorded.keys()
    for name, stored in objects.items():
        if version < 2 and "names" in recorded[name]:
            # FATSO then took each column alone. It still does in these fits, and now says so.
            first, *others = recorded[name]["names"]
            recorded[name]["names"] = [
                re.sub(r"(fatso\(ratio=[\d.]+)", r"\1, groups=None", first),
                *others,
            ]
        assert_gives(name, stored, recorded[name])
    assert "sigma ~ HalfNormal(0, 2)" in repr(objects["given priors"])
    retuned = objects["regression"].bootstrap(
        2, fit=objects["tuned fit"], retune=True, random_seed=0
    )
    assert len(retuned.draws) == 2


class Spy(pickle.Unpickler):
    def find_class(self, module, name):
        self.names.add(f"{module}.{name}")
        return super().find_class(module, name)


def names_in(stored):
    spy = Spy(io.BytesIO(pickle.dumps(stored)))
    spy.names = set()
    spy.load()
    return spy.names


def test_a_pickle_names_no_internal_class_and_no_library_but_numpy():
    objects = samples.stored_objects()
    del objects["estimator"]
    objects["parts"] = priors.lasso(k=1), families.binomial("n", "probit")
    names = {name for name in names_in(objects) if not name.startswith("numpy")}
    assert names == {"fatso_pm.storage.restore", "fatso_pm.regression.Regression"}


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([f"row {i}" for i in range(40)], name="id"),
        pd.date_range("2020-01-01", periods=40, tz="UTC"),
        pd.MultiIndex.from_product([range(20), ["x", "y"]], names=["unit", "wave"]),
        pd.RangeIndex(80, 0, -2),
    ],
    ids=lambda index: type(index).__name__,
)
def test_fold_labels_still_find_their_rows(index):
    reg = fp.Regression("y ~ a + b + dose", samples.DATA.set_axis(index))
    folds = pd.Series(np.arange(40) % 3, index).iloc[::-1].sample(frac=1, random_state=0)
    first, second = (r.tune(folds=folds).tuning for r in (reg, pickle.loads(pickle.dumps(reg))))
    assert first.equals(second)


def test_what_the_user_wrote_in_code_is_stored_too():
    @dataclass(frozen=True, repr=False)
    class Counts(type(families.poisson())):
        name = "counts"

    def folded(x):
        return (x - 0.2).abs()

    fit = fp.Regression(
        "count ~ folded(a) + b + pd.cut(d, [-1, 0, 1])",
        samples.DATA,
        family=Counts(),
        prior=priors.ridge(k=1),
        unpenalized="b",
        other_priors={"b": pm.Laplace.dist(0, 0.1)},
    ).find_map()
    again = pickle.loads(pickle.dumps(fit))
    assert repr(again) == repr(fit) and "counts()" in repr(again)
    assert np.array_equal(again.predict(samples.DATA.tail()), fit.predict(samples.DATA.tail()))


@pytest.fixture(scope="module")
def fit():
    return samples.formula(
        "a + b + dose", prior=priors.lasso(k=1), constraints="a <= 0.5"
    ).find_map()


@pytest.mark.parametrize("kind", ["fit", "regression"])
def test_a_newer_file_asks_for_an_upgrade(fit, kind, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(documents, "FORMAT", documents.FORMAT + 1)
        patch.setattr(documents, "RELEASE", "9.0.0")
        data = pickle.dumps(fit if kind == "fit" else samples.formula("a"))
    (tmp_path / "new.pkl").write_bytes(data)
    with pytest.raises(ValueError, match=r"new\.pkl.*by fatso_pm 9\.0\.0.*upgrade"):
        fp.load(tmp_path / "new.pkl")
    with pytest.raises(ValueError, match="upgrade"):
        pickle.loads(data)


def test_a_damaged_file_says_so(fit, tmp_path):
    file, whole = tmp_path / "fit.pkl", pickle.dumps(fit)
    old = (FOLDER / "esoph.fit.pkl").read_bytes()
    changed = [
        whole.replace(fit.coef.to_numpy().tobytes(), (fit.coef + 1).to_numpy().tobytes()),
        whole.replace(b"a <= 0.5", b"a <= 0.6"),
        whole.replace(struct.pack(">d", fit.threshold), struct.pack(">d", 7.0)),
    ]
    cut_short = [data[:n] for data in (whole, old) for n in range(0, len(data), len(data) // 20)]
    for data in (
        *changed,
        *cut_short,
        b"a,b\n1,2\n",
        (FOLDER / "prostate.posterior.nc").read_bytes(),
    ):
        file.write_bytes(data)
        with pytest.raises(ValueError, match=r"Cannot open.*fit\.pkl.*damaged"):
            fp.load(file)


def test_other_files_are_named_for_what_they_are(tmp_path):
    (tmp_path / "other.pkl").write_bytes(pickle.dumps({"a": 1}))
    with pytest.raises(ValueError, match="holds a dict"):
        fp.load(tmp_path / "other.pkl")
    with pytest.raises(FileNotFoundError):
        fp.load(tmp_path / "absent.pkl")


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.*.pkl")), ids=lambda path: path.name)
def test_plain_pickle_points_an_old_file_to_load(path):
    with pytest.raises(ValueError, match="0.1.0. Open it with fatso_pm.load"):
        pickle.loads(path.read_bytes())


def test_families_keep_the_text_by_which_stored_posteriors_name_them():
    stored = {
        "gaussian()": fp.families.gaussian(),
        "binomial(link='probit')": fp.families.binomial("trials", "probit"),
        "poisson()": fp.families.poisson(),
        "negative_binomial()": fp.families.negative_binomial(),
        "negative_binomial(alpha=0.5)": fp.families.negative_binomial(0.5),
        "cox(ties='efron')": fp.families.cox("status"),
        "quantile(q=0.9)": fp.families.quantile(0.9),
    }
    assert list(stored) == [repr(family) for family in stored.values()]
