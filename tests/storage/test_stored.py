"""What version 0.1.0 stored opens with the numbers that it recorded. The files are in format 0."""

import json
import pickle
from pathlib import Path

import arviz as az
import pytest
from numpy.testing import assert_allclose

from tests.kit.oracle import load

FOLDER = Path(__file__).parents[1] / "stored" / "0"


def opened(name):
    return pickle.loads((FOLDER / name).read_bytes())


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
