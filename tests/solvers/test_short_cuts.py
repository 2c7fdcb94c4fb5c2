"""Quicker ways to a mode give the same mode, and are taken where they should be."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import priors
from fatso_pm.solvers import modes, polyhedral
from tests.kit.oracle import simulate

X, Y = simulate(40, 600)


def finder_of(y, **options):
    return modes.ModeFinder(fp.Regression.from_arrays(X, y, **options)._problem)


@pytest.mark.parametrize("prior", [priors.fatso(k=1), priors.lasso(k=1)], ids=repr)
@pytest.mark.parametrize(
    "y, options",
    [
        (Y, {}),
        (Y, dict(constraints=c.nonnegative(range(300)), unpenalized="x400")),
        (Y > 0, dict(family="binomial")),
    ],
    ids=["plain", "signs", "logistic"],
)
def test_a_wide_mode_near_interpolation_is_reached_through_stronger_ones(
    monkeypatch, prior, y, options
):
    finder = finder_of(y, prior=prior, **options)
    k = 1e-6 * modes.reference_strength(finder)
    assert isinstance(finder._approach(k), polyhedral.Solution)
    assert finder._approach(modes.reference_strength(finder)) is finder.start
    walked = finder.solve(k).coefficients

    monkeypatch.setattr(modes, "APPROACH_STEPS", 0)
    cold = finder_of(y, prior=prior, **options).solve(k).coefficients
    assert np.array_equal(walked != 0, cold != 0)
    assert_allclose(walked, cold, atol=1e-6)


@pytest.mark.parametrize("k", [1e-6, 1, 1e6])
def test_a_small_ridge_is_one_linear_solve(monkeypatch, k):
    monkeypatch.setattr(polyhedral, "descend_gram", None)
    columns, options = X[:, :8], dict(intercept=False, standardize=False)
    fit = fp.Regression.from_arrays(columns, Y, prior=priors.ridge(k=k), **options).find_map()
    assert_allclose(fit.coef, np.linalg.solve(columns.T @ columns + k * np.eye(8), Y @ columns))


@pytest.mark.parametrize("p", [8, 20, 150])
def test_the_default_mode_need_not_compile_the_active_set_method(monkeypatch, p):
    monkeypatch.setattr(polyhedral, "pivot", None)
    for seed in range(8):
        assert fp.Regression.from_arrays(*simulate(100, p, seed)).find_map().optimality < 1e-13


def test_the_set_up_of_a_plain_posterior_needs_no_compiled_solver(monkeypatch):
    for name in ("descend_gram", "pivot", "locate"):
        monkeypatch.setattr(polyhedral, name, None)
    hyper = fp.Regression.from_arrays(X[:, :8], Y)._posterior.hyper
    assert hyper.pilot is not None


@pytest.mark.parametrize("standardize, k", [(True, 1e-4), (True, 1e-14), (False, 1e-7)])
def test_a_very_wide_ridge_is_right_where_only_the_penalty_pulls(standardize, k):
    columns, y = simulate(30, 1500)
    sd = columns.std(0) if standardize else 1.0
    left, values, right = np.linalg.svd((columns - columns.mean(0)) / sd, full_matrices=False)
    expected = (values / (values**2 + k) * (y @ left))[:-1] @ right[:-1] / sd
    reg = fp.Regression.from_arrays(columns, y, prior=priors.ridge(k=k), standardize=standardize)
    assert_allclose(reg.find_map().coef, expected, atol=1e-6 * np.abs(expected).max())
