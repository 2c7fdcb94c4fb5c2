"""A regression's linear predictor, inside models that users build."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.miscmodels.ordinal_model import OrderedModel

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import families, priors
from fatso_pm.distributions.graph import INTERPRETED
from tests.kit.checks import assert_same_moments, nuts
from tests.storage.samples import DATA

FORMULA = "count ~ bs(a, df=4) + dose + b"


def prior_draws(model, names=None):
    """Return draws from the prior, in the posterior's place."""
    compiled = {"mode": INTERPRETED}
    idata = pm.sample_prior_predictive(20, model, names, 0, compile_kwargs=compiled)
    idata["posterior"] = idata["prior"].to_dataset()
    return idata


def redrawn(idata, name="linear_predictor"):
    options = {"progressbar": False, "compile_kwargs": {"mode": INTERPRETED}, "predictions": True}
    return pm.sample_posterior_predictive(idata, sample_vars=[name], **options).predictions[name]


@pytest.mark.parametrize("rules", [c.increasing("dose"), "Intercept >= b"], ids=str)
def test_with_the_familys_likelihood_it_is_the_built_model(rules):
    reg = fp.Regression(FORMULA, DATA, family="poisson", constraints=rules, offset="d")
    with pm.Model() as own:
        pm.Poisson("y", pm.math.exp(reg.linear_predictor()), observed=DATA["count"], dims="obs")
    built, rng = reg.build_model(), np.random.default_rng(0)
    point = {name: rng.normal(size=x.shape) for name, x in built.initial_point().items()}
    values = [model.compile_logp(mode=INTERPRETED)(point) for model in (own, built)]
    assert values[0] == pytest.approx(values[1]) and np.isfinite(values[0])


@pytest.mark.filterwarnings("ignore:The regression has weights")
@pytest.mark.parametrize("kind", ["built", "own", "no intercept", "named", "cox"])
def test_new_frames_give_the_regressions_own_predictions(kind):
    family = families.cox("status") if kind == "cox" else "gaussian"
    reg = fp.Regression(FORMULA, DATA, family=family, offset="d", weights="w")
    model, name = pm.Model("part" if kind == "named" else ""), "linear_predictor"
    if kind == "built":
        model = reg.build_model()
    else:
        with model:
            name = reg.linear_predictor(intercept=kind != "no intercept").name
    idata, new = prior_draws(model), DATA.iloc[[7, 3, 30], ::-1].assign(d=2.0)
    for rows in (new, None):
        expected = reg.predict(idata, rows, kind="link").posterior["linear_predictor"]
        with model:
            reg.set_data(rows)
            assert_allclose(redrawn(idata, name), expected, atol=1e-10)
    assert ("Intercept" in reg.summary(idata, kind="stats").index) == (
        kind not in ("no intercept", "cox")
    )


def test_the_built_model_takes_new_trials():
    reg = fp.Regression("count ~ a", DATA.assign(n=60), family=families.binomial("n"))
    with reg.build_model() as model:
        idata = prior_draws(model)
        reg.set_data(DATA.head(3), trials=[0, 1, 1000])
        most = redrawn(idata, "count").max(["chain", "draw"]).to_numpy()
        assert most[0] == 0 and most[1] == 1 and most[2] > 60
        with pytest.raises(ValueError, match="trials="):
            reg.set_data(DATA)


def test_summaries_find_each_regression_and_the_users_variables():
    mean, spread = fp.Regression("y ~ a + dose", DATA), fp.Regression("y ~ b", DATA)
    with pm.Model(coords={"site": ["x", "y"]}) as model:
        eta = mean.linear_predictor() + pm.Normal("u", dims="site")[DATA["w"] - 1]
        with pm.Model("spread"):
            log_sigma = spread.linear_predictor()
        pm.Normal("y", eta, pm.math.exp(log_sigma), observed=DATA["y"], dims="obs")
        idata = prior_draws(model)
        spread.set_data(DATA.assign(b=9.0))
    assert (model["spread::X"].get_value() == 9).all() and model["X"].get_value().max() <= 1
    table = mean.summary(idata, kind="stats")
    assert (
        list(table.index[:5]) == [*mean.names, "Intercept", "strength"] and "mode_cv" not in table
    )
    assert table.loc["u[y]", "mean"] == pytest.approx(idata.posterior["u"][..., 1].mean())
    assert not table.index.str.contains("linear_predictor").any()
    table = spread.summary(idata, kind="stats", var_names=["b", "Intercept"])
    assert_allclose(
        table["mean"], [idata.posterior[f"spread::{n}"].mean() for n in ("beta", "Intercept")]
    )
    with pytest.raises(ValueError, match="model of your own.*reg.set_data"):
        mean.predict(idata, DATA)


def test_what_cannot_work_is_refused_before_the_model_changes():
    reg = fp.Regression("y ~ a", DATA)
    with pytest.raises(TypeError, match="inside a model"):
        reg.linear_predictor()
    with pm.Model() as model:
        with pytest.raises(ValueError, match="tied to sigma"):
            fp.Regression("y ~ a", DATA, prior=priors.lasso(k=1)).linear_predictor()
        with pytest.raises(ValueError, match="intercept that has rules"):
            fp.Regression("y ~ a", DATA, constraints="Intercept >= 0").linear_predictor(
                intercept=False
            )
        with pytest.raises(ValueError, match="no linear predictor of this"):
            reg.set_data(DATA)
        assert not model.named_vars
        pm.Normal("beta")
        with pytest.raises(ValueError, match="already has 'beta'.*nested"):
            reg.linear_predictor()
    with (
        pm.Model(coords={"obs": range(40)}),
        pytest.raises(ValueError, match="40 rows.*39.*reg.rows"),
    ):
        fp.Regression("y ~ a", DATA.assign(a=DATA["a"][1:]), missing="drop").linear_predictor()
    with pm.Model(), pytest.warns(UserWarning, match="weights, which your likelihood must apply"):
        fp.Regression("y ~ a", DATA, weights="w").linear_predictor()
    with pytest.raises(ValueError, match="'dose' is ordinal.*linear_predictor"):
        fp.Regression("dose ~ a", DATA)


def simulated(n):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(n, 3)) * [1, 10, 1] + [0, 50, 0], columns=list("abc"))
    return data, data["a"] - 0.05 * data["b"], rng


@pytest.mark.slow
def test_a_random_intercept_agrees_with_a_mixed_model():
    data, eta, rng = simulated(600)
    data["g"] = np.arange(600) % 40
    data["y"] = eta + rng.normal(0, 3, 40)[data["g"]] + rng.normal(size=600)
    reg = fp.Regression("y ~ a + b + c", data, constraints="a >= 0")
    with pm.Model() as model:
        eta = (
            reg.linear_predictor() + pm.Normal("u", 0, pm.HalfNormal("tau", 5), shape=40)[data["g"]]
        )
        pm.Normal("y", eta, pm.HalfNormal("sigma"), observed=data["y"], dims="obs")
    table = reg.summary(nuts(model)).loc[reg.names]
    expected = smf.mixedlm("y ~ a + b + c", data, groups="g").fit()
    assert (abs(table["mean"] - expected.params[reg.names]) < 0.4 * table["sd"]).all()
    assert_allclose(table["sd"], expected.bse[reg.names], rtol=0.1)


@pytest.mark.slow
def test_an_ordinal_model_agrees_with_statsmodels():
    data, eta, rng = simulated(800)
    data["y"] = np.digitize(eta + rng.logistic(size=800), [-4, -2.5, -1])
    reg = fp.Regression("y ~ a + b + c", data, constraints="a >= 0")
    with pm.Model() as model:
        cuts = fp.Constrained("cuts", pm.Normal.dist(0, 3), c.increasing(), shape=3)
        eta = reg.linear_predictor(intercept=False)
        pm.OrderedLogistic("y", eta, cuts, observed=data["y"], compute_p=False, dims="obs")
    table = reg.summary(nuts(model)).loc[reg.names]
    expected = OrderedModel(data["y"], data[reg.names], distr="logit").fit(method="bfgs", disp=0)
    assert (abs(table["mean"] - expected.params[:3]) < 0.5 * table["sd"]).all()
    assert_allclose(table["sd"], expected.bse[:3], rtol=0.1)


@pytest.mark.slow
def test_outliers_that_mislead_the_transform_leave_the_posterior_right():
    data, eta, rng = simulated(200)
    data["y"] = eta + 0.3 * rng.standard_cauchy(200)
    reg = fp.Regression("y ~ a + b + c", data, prior=priors.ridge(lam=1), constraints="c >= 0")
    columns = data[reg.names] - data[reg.names].mean()
    with pm.Model() as own:
        eta = reg.linear_predictor(intercept=False) + pm.Normal("level", 0, 10)
        pm.StudentT("y", nu=1, mu=eta, sigma=0.3, observed=data["y"])
    with pm.Model() as plain:
        units = pm.math.concatenate([pm.Normal("u", shape=2), pm.HalfNormal("v", shape=1)])
        beta = pm.Deterministic("beta", units / columns.std(ddof=0).to_numpy())
        eta = columns.to_numpy() @ beta + pm.Normal("level", 0, 10)
        pm.StudentT("y", nu=1, mu=eta, sigma=0.3, observed=data["y"])
    assert_same_moments(*(nuts(m, target_accept=0.95).posterior["beta"] for m in (own, plain)))


def test_regressions_with_the_same_predictors_keep_to_their_own_parts():
    mean, spread = (fp.Regression(f"{response} ~ a + b", DATA) for response in ("y", "d"))
    with pm.Model() as model:
        mean.linear_predictor()
        with pm.Model("spread"):
            spread.linear_predictor(intercept=False)
        idata = prior_draws(model)
        spread.set_data(DATA.assign(a=9.0))
    assert model["spread::X"].get_value()[0, 0] == 9 and model["X"].get_value().max() <= 1
    for reg, name in [(mean, "beta"), (spread, "spread::beta")]:
        table = reg.summary(idata, kind="stats", var_names="beta")
        assert_allclose(table["mean"], idata.posterior[name].mean(["chain", "draw"]))
    with pytest.raises(ValueError, match="Without its intercept"):
        spread.effect(idata, "a")
    with pytest.raises(ValueError, match="other data or columns"):
        fp.Regression("y ~ a + b", DATA[:30]).summary(idata)
