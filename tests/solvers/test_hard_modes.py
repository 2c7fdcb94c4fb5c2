"""Modes on data that strain floating point: poles, large means and units far apart."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fatso_pm as fp
from fatso_pm import families, priors
from fatso_pm.design.matrix import Matrix
from fatso_pm.solvers import polyhedral
from fatso_pm.solvers.quadratic import DataQuadratic

arrays = fp.Regression.from_arrays


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


@pytest.mark.parametrize("seed", range(20))
def test_the_log_complement_link_with_trials(seed):
    rng = np.random.default_rng(seed)
    X, trials = rng.uniform(size=(100, 3)), rng.integers(20, 200, 100)
    y = rng.binomial(trials, 1 - np.exp(-X @ [0.5, 0.2, 0] - 0.01))
    family = families.binomial(trials=trials, link="log_complement")
    fit = arrays(X, y, family=family, prior=priors.flat()).find_map()
    assert_allclose(fit.coef, [-0.5, -0.2, 0], atol=0.1)


def timestamps(name, spread):
    """A column with a huge mean and one that is mostly zero, with a response and its family."""
    Z = noise(200, 2) * np.c_[np.arange(200) % 3 == 0, np.ones(200)]
    eta = Z.sum(1) + noise(200, seed=1) / 2
    y = {"binomial": eta > 0, "poisson": np.round(np.exp(eta)), "cox": np.exp(-eta)}.get(name, eta)
    family = families.cox(np.arange(200) % 4 > 0) if name == "cox" else name
    return Z * [1, spread] + [0, 1.7e9], y, family


@pytest.mark.parametrize("name", ["gaussian", "binomial", "poisson", "cox", "quantile"])
@pytest.mark.parametrize("spread", [1, 100])
@pytest.mark.parametrize("k", [5, None])
def test_a_sparse_column_of_timestamps(name, spread, k):
    X, y, family = timestamps(name, spread)
    dense, stored = (
        arrays(form(X), y, family=family, prior=priors.lasso(k=k)).find_map()
        for form in (np.asarray, sparse.csr_array)
    )
    assert dense.coef.all()
    assert_allclose(stored.coef, dense.coef, rtol=1e-6)


def test_sparse_rows_centre_timestamps_and_stay_sparse():
    X = timestamps("quantile", 100)[0]
    options = dict(intercept=True, varies=True, centred=True, sparse_rows=True)
    rows = Matrix.standardise(sparse.csr_array(X), np.ones(200), **options).rows()
    right = np.c_[(X - X.mean(0) * [0, 1]) / X.std(0), np.ones(200)]
    assert_allclose(rows.toarray(), right, atol=1e-7)
    assert rows.nnz == np.count_nonzero(right)


def test_sparse_timestamps_with_one_missing_as_zero():
    """The fold that leaves that row out sees a column with a huge mean."""
    X, y, _ = timestamps("gaussian", 100)
    X[0, 1] = 0
    dense, stored = (
        arrays(form(X), y, prior=priors.lasso()).tune(values=[100, 1], progressbar=False)
        for form in (np.asarray, sparse.csr_array)
    )
    assert_allclose(stored.tuning["score"], dense.tuning["score"], rtol=1e-6)


def test_sparse_timestamps_without_a_gram_matrix(monkeypatch):
    X, y, _ = timestamps("gaussian", 100)
    right = arrays(X, y, prior=priors.ridge(k=5)).find_map().coef
    monkeypatch.setattr(DataQuadratic, "gram_limit", 1)
    monkeypatch.delattr(polyhedral, "descend_gram")
    assert_allclose(arrays(sparse.csr_array(X), y, prior=priors.ridge(k=5)).find_map().coef, right)


def test_an_exact_path_with_units_far_apart_ends_at_least_squares():
    Z = noise(30, 3)
    X, y = Z * [1e-3, 1, 1e8], Z.sum(1) + noise(30, seed=1)
    path = arrays(X, y, prior=priors.lasso(), standardize=False).path()
    right = np.linalg.lstsq(np.c_[Z, np.ones(30)], y)[0][:3]
    assert_allclose(path.coef.iloc[-1] * [1e-3, 1, 1e8], right)
