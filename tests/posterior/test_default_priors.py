"""Default priors give way to strong data, and priors that the user gave reach the mode."""

import pickle
import warnings

import cvxpy as cp
import numpy as np
import pymc as pm
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special, stats

import fatso_pm as fp
from fatso_pm import families, priors
from tests.kit.oracle import load, simulate

arrays = fp.Regression.from_arrays


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def sample(reg, draws=1000):
    with warnings.catch_warnings():
        warnings.simplefilter("error", fp.ConvergenceWarning)
        return reg.sample(draws, random_seed=1, quiet=True).posterior


YEAR = np.random.default_rng(0).uniform(2000, 2020, 200)
CURVE = {"year": YEAR, "z": noise(200, seed=2), "y": 0.1 * (YEAR - 2010) ** 2 + noise(200, seed=1)}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prior": priors.lasso()},
        {"prior": priors.ridge(), "standardize": False},
        {"prior": priors.elastic_net(), "standardize": "norm"},
        {"prior": priors.fused_lasso()},
        {"unpenalized": ["year", "I(year**2)"]},
        {"unpenalized": ["year", "I(year**2)"], "prior": priors.lasso(k=1)},
        {"unpenalized": "year"},
        {"unpenalized": "year", "prior": priors.flat()},
        {"constraints": "`I(year**2)` >= 0", "sigma": 1},
        {"family": "quantile"},
    ],
    ids=str,
)
def test_the_posterior_of_a_quadratic_in_calendar_years(options):
    posterior = sample(fp.Regression("y ~ year + I(year**2) + z", CURVE, **options))
    assert float(posterior["beta"][..., 1].mean()) == pytest.approx(0.1, abs=0.01)
    assert "sigma" not in posterior or posterior["sigma"].mean() < 1.2


@pytest.mark.parametrize("unpenalized", [[], [0, 1]])
@pytest.mark.parametrize("family", ["binomial", "poisson", "cox"])
def test_a_quadratic_in_calendar_years_in_other_families(family, unpenalized):
    rng = np.random.default_rng(0)
    eta = 0.06 * (YEAR - 2010) ** 2 - 2
    X = np.c_[YEAR, YEAR**2, CURVE["z"]]
    if family == "cox":
        y, own = rng.exponential(np.exp(-eta)), families.cox(np.ones(200))
        right = sm.PHReg(y, np.c_[YEAR - 2010, (YEAR - 2010) ** 2, X[:, 2]]).fit()
    else:
        y = rng.poisson(np.exp(eta)) if family == "poisson" else rng.binomial(1, special.expit(eta))
        columns = np.c_[YEAR - 2010, (YEAR - 2010) ** 2, X[:, 2], np.ones(200)]
        own, right = family, sm.GLM(y, columns, getattr(sm.families, family.title())()).fit()
    draws = sample(arrays(X, y, family=own, unpenalized=unpenalized))["beta"][..., 1]
    assert abs(draws.mean() - right.params[1]) < right.bse[1]


def test_unpenalised_coefficients_far_from_zero_do_not_trap_a_tiny_strength():
    y = np.random.default_rng(0).poisson(np.exp(0.06 * (YEAR - 2010) ** 2 - 2))
    reg = arrays(np.c_[YEAR, YEAR**2, CURVE["z"]], y, family="poisson", unpenalized=[0, 1])
    idata = reg.sample(10_000, random_seed=0, quiet=True, log_likelihood=False)
    assert idata.posterior["strength"].min() < 1e-3 and not idata.sample_stats["diverging"].any()


def test_separation_by_many_columns_does_not_widen_the_prior():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 50))
    reg = arrays(X, rng.logistic(size=150) < X[:, :3] @ [2, -2, 2], family="binomial")
    with pytest.raises(ValueError, match="separated"):
        arrays(X, reg._problem.response.y, family="binomial", prior=priors.flat()).find_map()
    assert "strength (scale) ~ HalfNormal(2)" in repr(reg)
    # The strength mixes slowly on separated data: about 90 effective draws in 1,000.
    means = sample(reg, 4000)["beta"].mean(("chain", "draw")).values
    # From 80,000 sweeps of a random-walk Metropolis sampler written apart from the package, each
    # with a standard error below 0.02.
    assert means[:3] == pytest.approx([2.996, -3.458, 3.233], abs=0.1)


def test_many_small_coefficients_do_not_outvote_a_clear_curve():
    X = np.c_[YEAR, YEAR**2, noise(200, 40, seed=3)]
    assert sample(arrays(X, CURVE["y"]))["sigma"].mean() < 1.2


def test_an_unpenalised_quadratic_beside_more_columns_than_rows():
    X = np.c_[YEAR, YEAR**2, noise(200, 60)][:50]
    # With over 50 predictors the largest R-hat is noisy, and needs the default number of draws.
    draws = sample(arrays(X, CURVE["y"][:50], unpenalized=[0, 1]), draws=None)["beta"][..., 1]
    assert float(draws.mean()) == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize(
    "prior, units, standardize",
    [(priors.fatso(), [1e-5, 1e3, 1], False), (priors.fused_lasso(), [1e-6] * 3, True)],
    ids=str,
)
def test_columns_in_units_that_the_prior_feels(prior, units, standardize):
    X = noise(100, 3)
    reg = arrays(X * units, X[:, 0] + noise(100, seed=1), prior=prior, standardize=standardize)
    assert float(sample(reg)["beta"][..., 0].mean()) * units[0] == pytest.approx(1, abs=0.25)


def test_sigma_gives_way_to_a_rule_that_fights_the_data():
    X, y = noise(100, 2), noise(100, seed=1)
    sigma = sample(arrays(X, y, constraints="x0 >= 1000"))["sigma"]
    assert float(sigma.mean()) == pytest.approx(1000 * X[:, 0].std(), rel=0.05)


def test_ordinary_data_and_collinear_noise_leave_the_defaults_alone():
    X, y = noise(100, 4), noise(100, seed=1)
    X[:, 1] = X[:, 0] + 1e-4 * X[:, 1]
    prostate, diabetes = load("prostate_1996"), load("diabetes")
    for reg, response in [
        (arrays(X, y), y),
        (arrays(noise(100, 90), y), y),
        (fp.Regression("lpsa ~ .", prostate), prostate.lpsa),
        (fp.Regression("y ~ .", diabetes), diabetes.y),
    ]:
        assert repr(reg).count(f"HalfNormal({np.std(response):.3g})") == 2


def test_a_separated_level_keeps_its_default_prior():
    X = np.c_[noise(200), np.arange(200) < 4]
    y = (X[:, 0] + noise(200, seed=1) > 0) | (X[:, 1] > 0)
    reg = arrays(X, y, family="binomial", unpenalized="x1")
    assert f"x1 ~ Normal(0, {5 / X[:, 1].std():.3g})" in repr(reg)


X, Y = simulate(40, 4)


@pytest.mark.parametrize("wrap", [np.asarray, sparse.csr_array])
def test_normal_priors_in_the_mode_match_the_closed_form(wrap):
    given = {"x1": pm.Normal.dist(2, 0.1), "Intercept": pm.Normal.dist(-1, 0.2)}
    options = dict(sigma=1.5, standardize=False, unpenalized="x1", other_priors=given)
    fit = arrays(wrap(X + 3), Y, prior=priors.ridge(lam=4), **options).find_map()
    A, precision = np.c_[X + 3, np.ones(40)], np.diag([4, 100, 4, 4, 25])
    total = A.T @ A / 1.5**2 + precision
    right = np.linalg.solve(total, A.T @ Y / 1.5**2 + precision @ [0, 2, 0, 0, -1])
    assert_allclose([*fit.coef, fit.intercept], right, atol=1e-8)
    assert fit.df == pytest.approx(np.trace(np.linalg.solve(total, A.T @ A / 1.5**2)), rel=1e-6)
    assert pickle.loads(pickle.dumps(fit)).df == fit.df


@pytest.mark.parametrize(
    "dist, same",
    [
        (pm.Normal.dist(3, 0.2), stats.norm(3, 0.2)),
        (pm.StudentT.dist(3, mu=3, sigma=0.01), stats.t(3, 3, 0.01)),
        (pm.Cauchy.dist(-3, 0.01), stats.cauchy(-3, 0.01)),
        (pm.Gamma.dist(50, 10), stats.gamma(50, scale=0.1)),
        (pm.LogNormal.dist(-3, 0.5), stats.lognorm(0.5, scale=np.exp(-3))),
        (pm.Uniform.dist(2, 3), stats.uniform(2, 1)),
        (pm.Exponential.dist(100), stats.expon(scale=0.01)),
        (pm.Laplace.dist(0.5, 0.01), stats.laplace(0.5, 0.01)),
        (pm.Laplace.dist(0, 0.2), stats.laplace(0, 0.2)),
    ],
    ids=lambda dist: getattr(getattr(dist, "dist", None), "name", ""),
)
def test_any_prior_gives_the_mode_that_is_joint_in_sigma(dist, same):
    options = dict(prior=priors.flat(), unpenalized="x0", other_priors={"x0": dist})
    fit, rest = arrays(X, Y, **options).find_map(), np.c_[X[:, 1:], np.ones(40)]

    def profile(b):
        return 20 * np.log(np.linalg.lstsq(rest, Y - b * X[:, 0])[1].item()) - same.logpdf(b)

    grid = np.linspace(-4, 6, 1001)
    best = grid[np.argmin([profile(b) for b in grid])]
    ends = np.clip([best - 0.01, best + 0.01], *same.support())
    right = optimize.minimize_scalar(profile, bounds=ends, options={"xatol": 1e-10}).x
    assert fit.coef["x0"] == pytest.approx(right, abs=1e-6)
    assert fit.sigma == pytest.approx(np.sqrt(np.mean((Y - fit.predict()) ** 2)))


@pytest.mark.parametrize("lam", [20, 25, 30, 40])
def test_a_given_prior_counts_in_the_choice_among_modes_that_are_joint_in_sigma(lam):
    x, other, error = noise(3, 20)
    X, y = np.c_[x, x + 0.3 * other], 2 * x + 0.05 * error

    def objective(b):
        penalty = lam * abs(b[0]) * x.std() + ((b[1] - 0.1) / 0.3) ** 2 / 2
        return 10 * np.log(np.var(y - X @ b)) + penalty

    options = {"unpenalized": "x1", "other_priors": {"x1": pm.Normal.dist(0.1, 0.3)}}
    fit = arrays(X, y, prior=priors.lasso(lam=lam), **options).find_map()
    rivals = [optimize.minimize(objective, b, method="Nelder-Mead").fun for b in ([2, 0], [0, 2])]
    assert objective(fit.coef.to_numpy()) <= min(rivals) + 1e-9


def test_given_priors_with_rules_a_penalty_and_separated_data():
    y = X[:, 0] > 0
    given = {"x0": pm.Normal.dist(0, 2), "x3": pm.Laplace.dist(0, 0.05)}
    options = dict(unpenalized=["x0", "x3"], standardize=False, constraints="x1 + x2 >= 1")
    with pytest.raises(ValueError, match="separated"):
        arrays(X, y, family="binomial", prior=priors.lasso(k=2), **options).find_map()
    reg = arrays(X, y, family="binomial", prior=priors.lasso(k=2), other_priors=given, **options)
    b, a = cp.Variable(4), cp.Variable()
    loss = cp.sum(cp.logistic(X @ b + a)) - 1.0 * y @ (X @ b + a)
    objective = loss + 2 * cp.norm1(b[1:3]) + b[0] ** 2 / 8 + 20 * cp.abs(b[3])
    cp.Problem(cp.Minimize(objective), [b[1] + b[2] >= 1]).solve(cp.CLARABEL)
    assert_allclose(reg.find_map().coef, b.value, atol=1e-4)
    assert reg.find_map().coef["x3"] == 0


@pytest.mark.parametrize("family", ["gaussian", "quantile", "poisson"])
def test_a_tight_prior_holds_in_every_fit(family):
    y = np.round(np.abs(Y)) if family == "poisson" else Y
    given = {"x0": pm.Normal.dist(-0.25, 1e-4)}
    reg = arrays(X, y, family=family, prior=priors.lasso(), unpenalized="x0", other_priors=given)
    values = [reg.find_map().coef["x0"], reg.find_map(approximate=True).coef["x0"]]
    values += [*reg.path(values=[0.1, 10]).coef["x0"], *reg.bootstrap(3).draws["x0"]]
    assert_allclose(values, -0.25, atol=1e-3)
    if family == "gaussian":
        assert_allclose(reg.path().coef["x0"], -0.25, atol=1e-3)


def test_a_prior_on_the_intercept_gives_a_response_without_events_a_mode():
    given = {"Intercept": pm.Normal.dist(0, 1)}
    reg = arrays(
        X, np.zeros(40), family="poisson", prior=priors.lasso(k=np.inf), other_priors=given
    )
    assert reg.find_map().intercept == pytest.approx(-special.lambertw(40).real)


def test_a_prior_whose_density_has_no_maximum():
    reg = arrays(X, Y, unpenalized="x0", other_priors={"x0": pm.Gamma.dist(0.5, 1)})
    with pytest.raises(ValueError, match="'x0' has an infinite density"):
        reg.find_map()


@pytest.mark.parametrize("name", ["strength", "sigma"])
def test_a_column_with_a_parameters_name(name):
    x = noise(60)
    data = {"x": x, name: noise(60, seed=1), "y": 2 * x + noise(60, seed=2)}
    with pytest.raises(ValueError, match="both a parameter and an unpenalised predictor"):
        fp.Regression("y ~ .", data, unpenalized=name, other_priors={name: pm.HalfNormal.dist(1)})
    fixed = {"sigma": 1} if name == "sigma" else {"prior": priors.fatso(scale=2)}
    tight = {name: pm.Normal.dist(5, 0.001)}
    beta = sample(fp.Regression("y ~ .", data, unpenalized=name, other_priors=tight, **fixed))[
        "beta"
    ]
    assert float(beta.sel(predictor=name).mean()) == pytest.approx(5, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("upper", [5, 0.1])
def test_a_truncated_prior_for_sigma(upper):
    data = {"x": [0, 1, 2, 3, 4], "y": [0.1, 1.3, 1.8, 3.2, 3.7]}
    prior = pm.Truncated.dist(pm.HalfCauchy.dist(1), upper=upper)
    sigma = sample(fp.Regression("y ~ x", data, other_priors={"sigma": prior}))["sigma"]
    assert 0 < sigma.min() < sigma.max() < upper
