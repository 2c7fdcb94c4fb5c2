"""A real MMM. pymc-marketing pins its own PyMC, so .ci/run gives these tests an environment."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from pymc_extras.prior import Prior
from pymc_marketing.mmm import MMM, GeometricAdstock, LogisticSaturation

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm.interop import Factory

PAGE = Path(__file__).parents[2] / "docs/marketing.md"
FIT, LOAD = re.findall(r"^```python\n(.*?)^```", PAGE.read_text("utf8"), re.DOTALL | re.MULTILINE)
ELSEWHERE = (
    "import pandas as pd\nfrom pymc_marketing.mmm import MMM\ndata = pd.read_pickle('data.pkl')\n"
)


def in_new_process(code):
    return subprocess.run([sys.executable, "-c", ELSEWHERE + code], capture_output=True, text=True)


def test_the_manuals_model_fits_saves_loads_and_predicts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(FIT, names)
    mmm, data = names["mmm"], names["data"]
    assert not mmm.idata.sample_stats["diverging"].any()
    for draws in (mmm.idata.prior, mmm.idata.posterior):
        beta = draws["saturation_beta"]
        assert (beta >= 0).all() and (
            beta.sum("channel") <= draws["saturation_beta_limit_2_upper"]
        ).all()
        assert (beta.sel(channel="tv") >= beta.sel(channel="radio")).all()
        assert (draws["gamma_control"].sel(control="price") <= 0).all()

    data.to_pickle("data.pkl")
    done = in_new_process(LOAD + "predicted['y'].reset_index('sample').to_netcdf('predicted.nc')")
    assert not done.returncode, done.stderr
    predicted = xr.load_dataarray("predicted.nc")
    exec(LOAD, names)
    assert names["loaded"] == mmm
    here = mmm.sample_posterior_predictive(names["later"], extend_idata=False, random_seed=1)["y"]
    assert predicted["date"].min() > data["date"].max().to_datetime64()
    np.testing.assert_allclose(predicted, here)
    assert "import fatso_pm.interop" in in_new_process("MMM.load('mmm.nc')").stderr


def one_region(beta, **config):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.random((40, 4)), columns=["tv", "radio", "price", "rain"])
    data["date"] = pd.date_range("2024-01-01", periods=40, freq="W-MON")
    mmm = MMM(
        date_column="date",
        channel_columns=["tv", "radio"],
        control_columns=["price", "rain"],
        adstock=GeometricAdstock(l_max=2),
        saturation=LogisticSaturation(priors={"beta": beta}),
        model_config=config,
    )
    return mmm, data, (2 + data["tv"] + rng.normal(0, 0.1, 40)).rename("y")


def test_constrained_and_fatso_with_hyperpriors_and_default_dims(tmp_path):
    base = Prior("HalfNormal", sigma=Prior("LogNormal", mu=-1, sigma=0.3))
    shrunk = Factory(fp.FATSO, ratio=2, scale=Prior("LogNormal", mu=-1, sigma=0.3), dims="control")
    mmm, data, y = one_region(Factory(fp.Constrained, base, c.increasing()), gamma_control=shrunk)
    mmm.sample_prior_predictive(data, y, samples=50, random_seed=1)
    mmm.fit(data, y, draws=300, chains=2, random_seed=1)
    for draws in (mmm.idata.prior, mmm.idata.posterior):
        assert (draws["saturation_beta"].diff("channel") >= 0).all()
        assert {"saturation_beta_sigma", "gamma_control_scale"} <= set(draws)
    mmm.save(str(tmp_path / "mmm.nc"))
    loaded = MMM.load(str(tmp_path / "mmm.nc"))
    later = data.assign(date=data["date"] + pd.Timedelta(weeks=40))
    first, second = (
        model.sample_posterior_predictive(later, extend_idata=False, random_seed=1)["y"]
        for model in (mmm, loaded)
    )
    np.testing.assert_allclose(first, second)


def test_a_function_is_refused_before_sampling(monkeypatch):
    monkeypatch.setattr(pm, "sample", lambda *args, **kwargs: pytest.fail("It sampled."))
    disc = c.nonlinear(lambda b: (b**2).sum() - 1, convex=True)
    mmm, data, y = one_region(Factory(fp.Constrained, pm.Normal.dist(), disc))
    with pytest.raises(TypeError, match="nonlinear.*holds a function"):
        mmm.fit(data, y)
