"""Modes under rules: known answers, and random problems against cvxpy."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import priors
from tests.kit.examples import DEMAND, random_problem
from tests.kit.oracle import assert_as_good_as_cvxpy, simulate, solve


def estimates(values, rules=(), prior=None, cov=None):
    names = list("abcdefghijklmnopqrstuvwxyz"[: len(values)])
    cov = np.eye(len(values)) if cov is None else cov
    reg = fp.Regression.from_estimate(
        values, cov, names=names, prior=prior or priors.flat(), constraints=rules
    )
    return reg.find_map()


def test_bounds_on_some_coefficients():
    fit = estimates([-1, -2, 3], ["a >= 0", "1 <= c <= 2"], priors.lasso(k=0.5))
    assert fit.coef.tolist() == [0, pytest.approx(-1.5), 2]
    assert fit.binding == ["a >= 0", "c <= 2"]


@pytest.mark.parametrize("standardize", [True, False, "norm"])
def test_standardising_does_not_move_a_bound(standardize):
    X = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]]) * [1, 100]
    fit = fp.Regression.from_arrays(
        X, X @ [2, 0.03], prior=priors.flat(), constraints="x1 <= 0.01", standardize=standardize
    ).find_map()
    assert fit.coef.tolist() == [pytest.approx(2), 0.01]


@pytest.mark.parametrize("formula", ["y ~ dose", "y ~ 0 + dose", "y ~ C(dose, contr.sum)"])
def test_plateaus(formula):
    levels, sizes = ["none", "low", "medium", "high"], [10, 10, 30, 10]
    dose = pd.Categorical(np.repeat(levels, sizes), levels)
    data = pd.DataFrame({"dose": dose, "y": np.repeat([0.2, 0.6, 0.4, 0.9], sizes)})
    fit = fp.Regression(
        formula, data, prior=priors.flat(), constraints=c.increasing("dose")
    ).find_map()
    fitted = fit.predict({"dose": levels})
    np.testing.assert_allclose(fitted, [0.2, 0.45, 0.45, 0.9])
    assert fitted[1] == fitted[2] and fit.df == 3


def test_uneven_grid():
    fit = estimates([0, 0, 3], c.concave(at=[0, 1, 4]))
    np.testing.assert_allclose(fit.coef, [-0.34615, 0.46154, 2.88462], atol=1e-5)


def test_concave_matrix():
    fit = estimates([-1, -1, 2], c.negative_semidefinite([["a", "c"], ["c", "b"]]))
    np.testing.assert_allclose(fit.coef, [-4 / 3, -4 / 3, 4 / 3], atol=1e-12)
    assert len(fit.binding) == 1


def test_small_is_not_zero():
    fit = estimates([3, 0.5, -1.000001], prior=priors.lasso(k=1))
    assert fit.coef.tolist() == [pytest.approx(2), 0.0, pytest.approx(-1e-6, rel=1e-8)]


def test_clipping_is_not_constraining():
    fit = estimates([-1, -0.1], c.nonnegative(), cov=[[1, 0.9], [0.9, 1]])
    assert fit.coef.tolist() == [0, pytest.approx(0.8)]


def test_ratio_ignores_empty_columns():
    few, many = (
        estimates([3, 1] + [0] * n, prior=priors.fatso(ratio=2, scale=0.3)) for n in (0, 18)
    )
    assert few.selected == many.selected == ["a"]
    assert few.coef["a"] == pytest.approx(many.coef["a"]) == 3 / (1 + 1 / 0.09)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("homogeneous", [True, False])
@pytest.mark.parametrize(
    "prior", [priors.flat(), priors.lasso(k=0.4), priors.fatso(k=0.02)], ids=repr
)
def test_demand_theory(seed, homogeneous, prior):
    values = np.random.default_rng(seed).normal(size=6) - 0.3

    def rules(b, _):
        S = cp.bmat([[b[0], b[1], b[2]], [b[1], b[3], b[4]], [b[2], b[4], b[5]]])
        return [S[:2, :2] << 0, cp.sum(S, axis=1) == 0] if homogeneous else [S << 0]

    fit = estimates(values, DEMAND if homogeneous else DEMAND[0], prior)
    expected = solve(np.eye(6), values, prior, rules, scale=np.ones(6), intercept=False)[0]
    np.testing.assert_allclose(fit.coef, expected, atol=2e-5)
    assert fit.violation < 1e-9 and fit.optimality < 1e-8
    assert not ((fit.coef != 0) & (fit.coef.abs() < 1e-9)).any()


@pytest.mark.parametrize("seed", range(150))
def test_random_problems_match_cvxpy(seed):
    X, y, prior, rules, oracle = random_problem(seed)
    fit = fp.Regression.from_arrays(X, y, prior=prior, constraints=rules).find_map()
    assert_as_good_as_cvxpy(X, y, prior, fit, oracle)
    for label in fit.binding:
        if label.count("x") == 2 and "<=" in label and "+" not in label:
            assert fit.coef[label.split()[0]] == fit.coef[label.split()[-1]]


@pytest.mark.parametrize("prior", [priors.lasso(k=2), priors.fatso(k=0.002)], ids=repr)
@pytest.mark.parametrize("simplex", [False, True])
def test_wide_problems_with_a_sum(prior, simplex):
    X, y = simulate(40, 400)
    rules = c.simplex() if simplex else c.total(equals=0)
    fit = fp.Regression.from_arrays(X, y, prior=prior, constraints=rules).find_map()
    assert_as_good_as_cvxpy(
        X, y, prior, fit, lambda b, _: [cp.sum(b) == simplex] + [b >= 0] * simplex
    )


@pytest.mark.parametrize("bound", [0, 0.5, 3, 100])
def test_lasso_bound_with_weights(bound):
    X, y = simulate(30, 8)
    prior = priors.lasso(bound=bound, weights=np.linspace(0.5, 2, 8))
    fit = fp.Regression.from_arrays(X, y, prior=prior, constraints="x1 <= x2").find_map()
    np.testing.assert_allclose(
        fit.coef, solve(X, y, prior, lambda b, _: [b[1] <= b[2]])[0], atol=1e-7
    )


def test_units_a_million_times_apart():
    X, y = simulate(40, 4)
    units, prior = np.array([1e6, 1, 1e-6, 1]), priors.fatso(k=0.1)
    rules = ["1e6*x0 + x1 + 1e-6*x2 == 0.1", "1e6*x0 <= 1e-6*x2", "x2 <= 2e5"]
    fit = fp.Regression.from_arrays(X * units, y, prior=prior, constraints=rules).find_map()
    expected = solve(X, y, prior, lambda b, _: [cp.sum(b[:3]) == 0.1, b[0] <= b[2], b[2] <= 0.2])[0]
    np.testing.assert_allclose(fit.coef * units, expected, atol=1e-6)


def test_a_single_point():
    fit = estimates([5, 5], ["a + b >= 2", "a <= 1", "b <= 1"], priors.fatso(k=1))
    assert fit.coef.tolist() == [1, 1] and fit.df == 0


def test_tree_umbrella_and_predictions():
    np.testing.assert_allclose(estimates([3, 1, -1], c.tree(root="b")).coef, [2, 2, -1])
    np.testing.assert_allclose(
        estimates([2, 0, 5, 1, 3], c.umbrella(peak="c")).coef, [1, 1, 5, 2, 2]
    )
    X, y = simulate(30, 4)
    prior = priors.ridge(k=1)
    fit = fp.Regression.from_arrays(
        X, y, prior=prior, constraints=c.predictions(X, 0, 2)
    ).find_map()
    expected = solve(X, y, prior, lambda b, b0: [X @ b + b0 >= 0, X @ b + b0 <= 2])[0]
    np.testing.assert_allclose(fit.coef, expected, atol=1e-7)


def test_a_ball_that_holds_the_intercept():
    X, y = simulate(30, 3)
    prior, rule = priors.ridge(k=1), c.l1_ball(1, ["Intercept", "x0"])
    fit = fp.Regression.from_arrays(X, y, prior=prior, constraints=rule).find_map()
    b, b0, _ = solve(X, y, prior, lambda b, b0: [cp.abs(b0) + cp.abs(b[0]) <= 1])
    np.testing.assert_allclose([*fit.coef, fit.intercept], [*b, b0], atol=1e-7)


@pytest.mark.parametrize("prior", [priors.lasso(k=8), priors.fatso(k=0.3)], ids=repr)
@pytest.mark.parametrize(
    "g, oracle",
    [
        (lambda b: (b**2).sum() - 0.1, lambda b, _: [cp.sum_squares(b) <= 0.1]),
        (lambda b: abs(b).sum() - 0.4, lambda b, _: [cp.norm1(b) <= 0.4]),
        (lambda b: b[:2].exp() - 0.9, lambda b, _: [b[:2] <= np.log(0.9)]),
    ],
)
def test_convex_functions(prior, g, oracle):
    X, y = simulate(40, 6)
    rule = c.nonlinear(g, convex=True)
    fit = fp.Regression.from_arrays(X, y, prior=prior, constraints=rule).find_map()
    expected = solve(X, y, prior, oracle)[0]
    np.testing.assert_allclose(fit.coef, expected, atol=1e-5)
    assert list(fit.coef == 0) == list(np.abs(expected) < 1e-7)
    assert fit.binding == [repr(rule)] and not fit.local


@pytest.mark.parametrize("equality", [False, True])
def test_a_set_that_is_not_convex(equality):
    outside = c.nonlinear(lambda b: 4 - (b**2).sum(), convex=False, equality=equality)
    fit = estimates([0.3, -0.4], outside)
    np.testing.assert_allclose(fit.coef, [1.2, -1.6], atol=1e-9)
    assert fit.local and "Local mode" in repr(fit)


def test_the_better_of_two_separate_parts_is_found():
    apart = c.nonlinear(lambda b: -(b[0] - 1) * (b[0] + 3), convex=False)
    assert estimates([-1.2, 1], apart).coef.tolist() == pytest.approx([-3, 1])
    assert estimates([-0.8, 1], apart).coef.tolist() == pytest.approx([1, 1])
