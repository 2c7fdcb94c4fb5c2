"""Ratios, links, residuals, intervals and ArviZ's checks."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import families, priors
from fatso_pm.distributions.graph import INTERPRETED
from fatso_pm.posterior.log_prior import log_prior
from tests.kit.oracle import load
from tests.storage.samples import DATA

ESOPH = load("esoph")
ALCOHOL = [f"C(alc_level)[T.{level}]" for level in (2, 3, 4)]


@pytest.fixture(scope="module")
def reg():
    family, formula = families.binomial("trials"), "cases ~ age_level + C(alc_level) + tob_level"
    return fp.Regression(formula, ESOPH, family=family, constraints="tob_level >= 0")


@pytest.fixture(scope="module")
def idata(reg):
    return reg.sample(random_seed=1, quiet=True)


def test_ratios_summarise_the_exponentiated_draws(reg, idata):
    plain, ratios = reg.summary(idata), reg.summary(idata, exponentiate=True, prob=0.95)
    draws = np.exp(idata.posterior["beta"].to_numpy().reshape(-1, 5))
    expected = np.c_[draws.mean(0), np.quantile(draws, [0.025, 0.975], axis=0).T]
    assert_allclose(ratios.loc[reg.names, ["mean", "eti95_lb", "eti95_ub"]], expected)
    assert_allclose(ratios["mode_cv"][:6], np.exp(plain["mode_cv"][:6]))
    assert_allclose(ratios["mean"][6:], plain["mean"][6:])
    fit, resamples = reg.find_map(), reg.bootstrap(21, random_seed=0)
    assert_allclose(fit.summary(exponentiate=True)["coef"], ratios["mode_cv"][:6])
    table = resamples.summary(0.5, exponentiate=True)
    assert_allclose(table[["lower", "upper"]], np.exp(resamples.interval(0.5)))
    assert_allclose(table["se"], np.exp(resamples.draws).std())
    assert table["frequency"].equals(resamples.summary()["frequency"])


def test_only_the_logs_of_ratios_are_exponentiated():
    for formula, family in [
        ("count ~ a", "gaussian"),
        ("status ~ a", families.binomial(None, "probit")),
    ]:
        with pytest.raises(ValueError, match="are not their logs"):
            fp.Regression(formula, DATA, family=family).find_map().summary(exponentiate=True)
    fit = fp.Regression("log(count + 1) ~ a", DATA).find_map()
    assert fit.summary(exponentiate=True).loc["a", "coef"] == np.exp(fit.coef["a"])


@pytest.mark.parametrize(
    "var_names, options, rows",
    [
        ("strength", {}, ["strength"]),
        (["tob_level", "C(alc_level)"], {}, ["tob_level", *ALCOHOL]),
        (["beta", "~C(alc_level)"], {}, ["age_level", "tob_level"]),
        (["~beta"], {}, ["Intercept", "strength", "slack: tob_level >= 0"]),
        (["slack", ALCOHOL[1]], {}, ["slack: tob_level >= 0", ALCOHOL[1]]),
        ("(alc", {"filter_vars": "like"}, ALCOHOL),
        (r"\.[23]\]$", {"filter_vars": "regex"}, ALCOHOL[:2]),
    ],
)
def test_var_names_pick_rows(reg, idata, var_names, options, rows):
    table = reg.summary(idata, var_names=var_names, **options)
    pd.testing.assert_frame_equal(table, reg.summary(idata).loc[rows])


def test_an_unknown_variable_is_named(reg, idata):
    with pytest.raises(ValueError, match="var_names: 'tobacco_level'. Did you mean 'tob_level'"):
        reg.summary(idata, var_names=["tobacco_level"])


@pytest.mark.parametrize("setting, shown", [({}, 89), ({"stats.ci_prob": 0.5}, 50)])
def test_every_interval_has_arvizs_default(reg, idata, setting, shown):
    resamples, prob = reg.bootstrap(20, random_seed=0), shown / 100
    with az.rc_context(setting):
        assert reg.summary(idata).equals(reg.summary(idata, prob=prob))
        assert f"eti{shown}_lb" in reg.summary(idata)
        assert reg.effect(idata, "alc_level").equals(reg.effect(idata, "alc_level", prob=prob))
        assert resamples.interval().equals(resamples.interval(prob=prob))
        assert f"{shown}% intervals" in repr(resamples)


def test_the_link_scale_and_probabilities_need_no_trials(reg, idata):
    new, fit = ESOPH.drop(columns="trials").head(), reg.find_map()
    assert_allclose(fit.predict(new, kind="link"), special.logit(fit.predict(new)))
    eta = reg.predict(idata, new, kind="link").posterior["linear_predictor"]
    probability = reg.predict(idata, new).posterior_predictive["probability"]
    assert_allclose(special.expit(eta), probability)
    assert_allclose(probability, reg.predict(idata).posterior["mean"][..., :5])
    assert reg.predict(idata, new, trials=7).posterior_predictive["cases"].max() <= 7
    found = fp.Regression("count ~ a + b", DATA, family="poisson").select(random_seed=0)
    assert_allclose(found.predict(kind="link"), found.intercept + DATA[["a", "b"]] @ found.coef)
    with pytest.raises(ValueError, match="Unknown kind 'response'"):
        fit.predict(kind="response")


@pytest.mark.parametrize(
    "family, peer",
    [
        ("gaussian", sm.families.Gaussian()),
        ("poisson", sm.families.Poisson()),
        (families.negative_binomial(2), sm.families.NegativeBinomial(alpha=0.5)),
        (
            families.binomial(np.full(40, 60), "cloglog"),
            sm.families.Binomial(sm.families.links.CLogLog()),
        ),
    ],
    ids=["gaussian", "poisson", "negative binomial", "binomial"],
)
def test_residuals_are_statsmodels(family, peer):
    trials = 60 if isinstance(peer, sm.families.Binomial) else 1
    options = {"family": family, "weights": "w", "offset": "d", "prior": priors.flat()}
    fit = fp.Regression("count ~ a + b", DATA, **options).find_map()
    X, weights = sm.add_constant(DATA[["a", "b"]]), trials * DATA["w"]
    expected = sm.GLM(DATA["count"] / trials, X, peer, DATA["d"], var_weights=weights).fit(
        tol=1e-13
    )
    assert_allclose(fit.residuals(), expected.resid_response, atol=1e-5)
    assert_allclose(fit.residuals(kind="deviance"), expected.resid_deviance, atol=1e-5)


@pytest.mark.filterwarnings("ignore:DataTree.ds is deprecated")
@pytest.mark.parametrize("family", ["poisson", families.negative_binomial(3)], ids=str)
def test_arvizs_checks_read_the_results(family):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=300)})
    spread = 1 if family == "poisson" else rng.gamma(3, 1 / 3, 300)
    data["y"] = rng.poisson(np.exp(1 + 0.5 * data["x"]) * spread) * 1.0
    for scale, is_sensitive in [(3, False), (0.05, True)]:
        reg = fp.Regression("y ~ x", data, family=family, prior=priors.fatso(scale=scale))
        idata = reg.sample(random_seed=0, quiet=True)
        assert (az.psense_summary(idata).loc["beta[x]", "prior"] > 0.05) == is_sensitive
        if not is_sensitive:
            idata.update(reg.predict(idata, random_seed=0))
            pit = az.loo_pit(idata, random_state=0)["y"]
            assert abs(pit.std() - 12**-0.5) < 0.03 and abs(pit.mean() - 0.5) < 0.03
            assert az.plot_ppc_rootogram(idata).viz["figure"].item().axes[0].collections


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prior": priors.fatso(k=2), "constraints": "a + b == 0"},
        {"prior": priors.lasso(weights="adaptive"), "unpenalized": "b"},
        {"prior": priors.elastic_net(), "constraints": ["Intercept >= 0", "a == b"]},
        {"prior": priors.elastic_net(l1_ratio=0, k=3), "standardize": False},
        {"prior": priors.fused_lasso(), "standardize": "norm"},
        {"prior": priors.lasso(bound=3)},
        {"prior": priors.lasso(k=2, groups="terms"), "family": families.quantile(0.5)},
        {"family": "negative_binomial", "constraints": c.increasing("dose")},
        {"other_priors": {"Intercept": pm.Laplace.dist(0, 2), "sigma": pm.Gamma.dist(2, 1)}},
    ],
    ids=lambda options: "+".join(options),
)
def test_the_log_prior_is_the_pymc_models(options):
    reg = fp.Regression("count ~ a + b + dose", DATA, **options)
    model, rng = reg.build_model(), np.random.default_rng(0)
    variables = model.free_RVs + [v for v in model.deterministics if v.name != "linear_predictor"]
    outputs = model.replace_rvs_by_values(variables)
    outputs += model.logp(model.free_RVs, jacobian=False, sum=False)
    function = model.compile_fn(outputs, inputs=model.value_vars, mode=INTERPRETED)
    sizes = {value.name: () for value in model.value_vars}
    sizes[f"{reg._posterior.variable_name}_constrained__"] = (
        reg._posterior.approximation.chart.dimension
    )
    points = [
        {name: np.asarray(rng.normal(size=size)) for name, size in sizes.items()} for _ in range(4)
    ]
    columns = [np.array(column)[None] for column in zip(*map(function, points), strict=True)]
    draws = {variable.name: column for variable, column in zip(variables, columns, strict=False)}
    idata = az.from_dict(
        {"posterior": draws}, coords={"predictor": reg.names}, dims={"beta": ["predictor"]}
    )
    found = log_prior(reg._posterior, idata)
    assert set(found) == {variable.name for variable in model.free_RVs}
    for variable, expected in zip(model.free_RVs, columns[len(variables) :], strict=True):
        assert np.ptp(found[variable.name].to_numpy() - expected) < 1e-8, variable.name


def test_compositions_need_no_standardising_to_ignore_the_rows_totals():
    rng = np.random.default_rng(0)
    logs = rng.normal(size=(60, 8)) * rng.uniform(0.5, 2, 8) + rng.normal(0, 2, (60, 1))
    y = logs[:, 0] - logs[:, 1] + rng.normal(size=60)

    def change(standardize):
        options = {"prior": priors.fatso(k=1), "constraints": c.total(equals=0)}
        of_counts, of_shares = (
            fp.Regression.from_arrays(X, y, standardize=standardize, **options).find_map().coef
            for X in (logs, special.log_softmax(logs, axis=1))
        )
        return abs(of_counts - of_shares).max()

    assert change(False) < 1e-10 and change(True) > 0.05
