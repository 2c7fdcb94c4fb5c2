"""Paths, tuning, degrees of freedom and the bootstrap, against brute force."""

import cvxpy as cp
import joblib
import numpy as np
import pytest
from sklearn.linear_model import lars_path
from sklearn.model_selection import KFold

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import priors
from tests.kit.examples import random_rules
from tests.kit.oracle import assert_as_good_as_cvxpy, load, simulate, solve

arrays = fp.Regression.from_arrays
RULES = [c.total(equals=0.5), "x1 <= x2"]
PRIORS = [
    priors.fatso(k=0.3),
    priors.lasso(k=6),
    priors.elastic_net(k=6),
    priors.ridge(k=9),
    priors.fused_lasso(k=9),
]


def oracle(b, _):
    return [cp.sum(b) == 0.5, b[1] <= b[2]]


@pytest.mark.parametrize(
    "prior, over",
    [
        *((prior, "k") for prior in PRIORS),
        (PRIORS[0], "ratio"),
        (PRIORS[0], "m"),
        (PRIORS[1], "bound"),
    ],
    ids=str,
)
def test_paths_match_cvxpy(prior, over):
    X, y = simulate(30, 6)
    path = arrays(X, y, prior=prior, constraints=RULES).path(over, exact=False)
    assert path.coef.shape == (len(path.table), 6) and path.coef.index.name == over
    for value in path.values[1 :: len(path.values) // 4]:
        np.testing.assert_allclose(
            path.coef.loc[value], solve(X, y, prior.at(over, value), oracle)[0], atol=1e-5
        )
    if over in ("k", "bound"):
        # Zero is infeasible, yet the grid runs from the least penalty to almost no shrinkage.
        ends = path.coef.to_numpy()[[0, -1]]
        np.testing.assert_allclose(ends[1], solve(X, y, priors.ridge(k=0), oracle)[0], atol=0.02)
        np.testing.assert_allclose(ends[0], solve(X, y, prior.at("k", 1e5), oracle)[0], atol=0.02)
        assert len(path.coef.round(4).drop_duplicates()) > 25


def test_values_keep_their_order():
    path = arrays(*simulate(30, 6), prior=priors.lasso()).path(values=[1, np.inf, 10])
    assert list(path.values) == [1, np.inf, 10] and path.table["selected"].iloc[1] == 0


@pytest.mark.parametrize("n, p", [(40, 8), (12, 30)])
def test_the_exact_path_has_the_knots_of_lars(n, p):
    X, y = simulate(n, p)
    alphas, _, coef = lars_path((X - X.mean(0)) / X.std(0), y - y.mean(), method="lasso")
    path = arrays(X, y, prior=priors.lasso()).path()
    np.testing.assert_allclose(path.knots, n * alphas, atol=1e-7)
    np.testing.assert_allclose(path.coef * X.std(0), coef.T, atol=1e-7)


def test_under_a_zero_sum_variables_enter_in_pairs():
    rules = [c.total(equals=0), c.linear([[2.0] * 30], 0, 0)]
    path = arrays(*simulate(12, 30), prior=priors.lasso(), constraints=rules).path()
    assert list(path.table["selected"][:2]) == [0, 2]
    assert np.abs(path.coef.sum(axis=1)).max() < 1e-12 and path.table["loss"].iloc[-1] < 1e-15


@pytest.mark.parametrize("seed", range(30))
def test_the_exact_path_is_optimal_between_its_knots(seed):
    rng = np.random.default_rng(seed)
    p = int(rng.integers(4, 20))
    X, y = simulate(int(rng.integers(8, 40)), p, seed)
    rules, checks = random_rules(rng, p)
    prior = priors.fused_lasso() if seed % 3 == 0 else priors.lasso()
    path = arrays(
        X, y, prior=prior, constraints=[r for r in rules if "l1_ball" not in str(r)]
    ).path()
    knots = path.knots
    assert (np.diff(knots) < 0).all() and knots[-1] == 0
    for k in [2 * knots[0] + 1, *(knots[1:] + knots[:-1]) / 2]:
        reg = arrays(
            X, y, prior=prior.at("k", k), constraints=[r for r in rules if "l1_ball" not in str(r)]
        )
        fit = reg.find_map()
        np.testing.assert_allclose(
            X @ path.at(k) - X.mean(0) @ path.at(k), fit.predict() - fit.predict().mean(), atol=1e-6
        )
    if not any("l1_ball" in str(rule) for rule in rules):
        assert_as_good_as_cvxpy(X, y, fit.prior, fit, checks)


@pytest.mark.parametrize("standardize", [True, "norm", False])
@pytest.mark.parametrize("prior", [priors.fatso(), priors.lasso(weights="adaptive")], ids=repr)
def test_cross_validation_matches_refits(prior, standardize):
    (X, y), values, folds = simulate(32, 5), [5.0, 0.5, 0.02], KFold(3)
    fit = arrays(X, y, prior=prior, constraints=RULES, standardize=standardize).tune(
        values=values, folds=folds
    )
    for k in values:
        errors = []
        for train, test in folds.split(X):
            A, z = X[train], y[train]
            scale = (
                A.std(0) * (np.sqrt(32) if standardize == "norm" else 1)
                if standardize
                else np.ones(5)
            )
            refit = priors.fatso(k=k * len(train) / 32)
            if prior.name == "lasso":
                first = np.linalg.lstsq(np.c_[A, np.ones(len(A))], z)[0][:5]
                refit = priors.lasso(k=refit.k, weights=1 / np.abs(first * scale))
            b, b0, _ = solve(A, z, refit, oracle, scale=scale)
            errors.extend((y[test] - X[test] @ b - b0) ** 2)
        assert fit.tuning.loc[k, "score"] == pytest.approx(np.mean(errors), rel=1e-5)
    assert fit.prior.k == fit.tuning["score"].idxmin()


def test_leave_one_out_and_the_criteria_match_refits():
    X, y = simulate(14, 4)
    reg, k = arrays(X, y, prior=priors.lasso()), 3.0
    refits = [
        solve(np.delete(X, i, 0), np.delete(y, i), priors.lasso(k=k * 13 / 14)) for i in range(14)
    ]
    b, b0, _ = solve(X, y, priors.lasso(k=k))
    rss, df = ((y - X @ b - b0) ** 2).sum(), 1 + (np.abs(b) > 1e-7).sum()
    expected = {
        "loo": np.mean([(y[i] - X[i] @ b - b0) ** 2 for i, (b, b0, _) in enumerate(refits)]),
        "gcv": rss / 14 / (1 - df / 14) ** 2,
        "aic": 14 * np.log(rss / 14) + 2 * df,
        "bic": 14 * np.log(rss / 14) + np.log(14) * df,
    }
    for method, score in expected.items():
        assert reg.tune(method, values=[k]).tuning["score"].item() == pytest.approx(score, rel=1e-6)


def test_one_standard_error_rule():
    reg = fp.Regression("lpsa ~ .", load("prostate_1996"))
    best, sparse = reg.tune(), reg.tune(rule="1se")
    table = best.tuning
    within = table.index[table["score"] <= table.loc[best.prior.k, ["score", "se"]].sum()]
    assert sparse.prior.k == reg.path(values=within).table["selected"].idxmin()
    assert len(sparse.selected) < len(best.selected)


def test_the_empty_model_is_a_candidate_where_it_is_feasible():
    X, y = simulate(60, 8)
    noise = y - X @ np.linalg.lstsq(X - X.mean(0), y)[0] * 0.97
    fit = arrays(X, noise).find_map()
    assert fit.prior.k == np.inf and fit.selected == [] and fit.df == 1
    assert fit.intercept == pytest.approx(noise.mean())
    assert np.inf not in arrays(X, noise, constraints="x0 >= 1").find_map().tuning.index


def test_criteria_do_not_choose_an_interpolating_model():
    assert arrays(*simulate(30, 100), prior=priors.lasso()).tune("aic").df <= 15


@pytest.mark.parametrize(
    "over, prior",
    [("ratio", priors.fatso()), ("m", priors.fatso(scale=1)), ("bound", priors.lasso())],
)
def test_tuning_over_other_quantities(over, prior):
    X, y = simulate(40, 6)
    fit = arrays(X, y, prior=prior).tune(over=over, values=[1.2, 2, 4], folds=KFold(4))
    assert getattr(fit.prior, over) == fit.tuning["score"].idxmin()
    alone = arrays(X, y, prior=fit.prior).tune(
        over="bound" if over == "bound" else "k",
        values=[fit.prior.k or fit.prior.bound],
        folds=KFold(4),
    )
    assert alone.tuning["score"].item() == pytest.approx(fit.tuning["score"].min())


def test_adaptive_weights_when_p_exceeds_n():
    X, y = simulate(60, 120, noise=0.3, correlation=0.1)
    fit = arrays(X, y, prior=priors.lasso(weights="adaptive")).find_map()
    plain = arrays(X, y, prior=priors.lasso()).find_map()
    assert {"x0", "x1"} <= set(fit.selected) and len(fit.selected) < len(plain.selected)


@pytest.mark.parametrize("prior", [*PRIORS, priors.lasso(bound=1.5), priors.flat()], ids=repr)
@pytest.mark.parametrize(
    "rules",
    [
        (),
        [c.nonnegative(), c.increasing([0, 2, 3])],
        RULES,
        c.negative_semidefinite([["x1", "x0"], ["x0", "x2"]]),
        c.nonlinear(lambda b: (b**2).sum() - 0.2, convex=True),
    ],
    ids=["free", "signs", "sum", "cone", "function"],
)
def test_degrees_of_freedom_are_the_divergence(prior, rules):
    X, y = simulate(12, 5)

    def fit(response):
        return arrays(X, response, prior=prior, constraints=rules).find_map()

    base = fit(y)
    divergence = sum(
        (fit(y + 1e-6 * unit).predict() - base.predict()) @ unit / 1e-6 for unit in np.eye(12)
    )
    assert base.df == pytest.approx(divergence, abs=2e-3)


def test_degrees_of_freedom_of_a_wide_ridge():
    X, y = simulate(20, 1500)
    values = np.linalg.svd((X - X.mean(0)) / X.std(0), compute_uv=False) ** 2
    assert arrays(X, y, prior=priors.ridge(k=900)).find_map().df == pytest.approx(
        1 + (values / (values + 900)).sum()
    )


def test_bootstrap_matches_the_sandwich_for_least_squares():
    X, y = simulate(300, 3)
    result = arrays(X, y, prior=priors.flat()).bootstrap(600, random_seed=0)
    A = np.c_[X, np.ones(300)]
    influence = np.linalg.pinv(A) * (y - A @ np.linalg.pinv(A) @ y)
    np.testing.assert_allclose(result.se, np.linalg.norm(influence, axis=1), rtol=0.15)
    width = result.interval(0.95).diff(axis=1)["upper"]
    np.testing.assert_allclose(width, 3.92 * result.se, rtol=0.15)


def test_bootstrap_of_an_estimate_has_the_known_selection_frequency():
    reg = fp.Regression.from_estimate(
        [0.0, 1.0], np.eye(2), prior=priors.lasso(k=1), constraints="x1 >= 0"
    )
    np.testing.assert_allclose(
        reg.bootstrap(1500, random_seed=0).frequency, [0.3173, 0.5], atol=0.055
    )


@pytest.mark.slow
def test_results_do_not_depend_on_the_workers():
    from distributed import Client, LocalCluster

    reg = arrays(*simulate(40, 6), constraints=RULES)

    def run(n_jobs):
        return reg.tune(n_jobs=n_jobs).tuning, reg.bootstrap(
            24, retune=True, random_seed=3, n_jobs=n_jobs
        ).draws

    serial, parallel = run(None), run(2)
    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        with Client(cluster), joblib.parallel_config(backend="dask"):
            remote = run(2)
    for other in (parallel, remote):
        assert serial[0].equals(other[0]) and serial[1].equals(other[1])
    assert not serial[1].equals(reg.bootstrap(24, random_seed=3).draws)


def test_fatsos_own_aids():
    Q = np.linalg.qr(np.c_[np.ones(40), np.random.default_rng(0).normal(size=(40, 4))])[0][:, 1:]
    y = Q @ [8, 7, 3.5, 1]
    reg = arrays(
        Q * [1, 2, 3, 4], y, prior=priors.fatso(ratio=2, k=50), standardize="norm", sigma=1
    )
    np.testing.assert_allclose(reg.signal_ratios().loc["x0"], [1, 8 / 7, 8 / 3.5, 8])
    assert reg.variance_rule() == pytest.approx(np.sqrt(40 * (y.var() - 1)))
    fit = reg.find_map()
    assert fit.band()[:3] == (pytest.approx(4), pytest.approx(8 / np.sqrt(1.75)), True)
    assert (
        np.maximum(np.array([8, 7, 3.5, 1]) ** 2 / fit.threshold**2 - 1, 0)
    ).sum() == pytest.approx(3, rel=0.01)
    np.testing.assert_allclose(
        fit.summary()["nearness"][["x2", "x3"]], np.array([3.5, 1]) / fit.threshold
    )
