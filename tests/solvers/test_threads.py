"""What results and rules still share can be read from several threads."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import priors
from fatso_pm.constraints.curved import Function
from fatso_pm.solvers.losses import loss_of
from tests.kit.oracle import simulate


@pytest.fixture
def pool():
    """Threads that take turns as often as Python allows."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as threads:
        yield threads
    sys.setswitchinterval(interval)


def test_a_function_gives_each_thread_its_own_values(pool):
    function = Function(lambda b: (b**2).sum() + b[0] * b[1], 2)
    points = np.random.default_rng(0).normal(size=(400, 2))
    values = list(pool.map(function.values, points))
    slopes = list(pool.map(function.jacobian, points))
    assert_allclose(np.ravel(values), (points**2).sum(1) + points.prod(1))
    assert_allclose(np.vstack(slopes), 2 * points + points[:, ::-1])


def test_a_quadratic_gives_each_thread_its_own_gradient(pool):
    quadratic = loss_of(fp.Regression.from_arrays(*simulate(30, 4))._problem).quadratic
    points = np.random.default_rng(0).normal(size=(3, 5))[np.arange(20_000) // 2 % 3]
    right = [quadratic.gradient(x) for x in points]
    assert np.array_equal(list(pool.map(quadratic.gradient, points)), right)


def test_one_fit_is_read_from_several_threads(pool):
    rules = [c.increasing(["x1", "x2"]), c.nonlinear(lambda b: (b**2).sum() - 0.1, convex=True)]

    def fit():
        options = dict(prior=priors.lasso(k=1), constraints=rules)
        return fp.Regression.from_arrays(*simulate(30, 4), **options).find_map()

    def read(fit):
        return fit.df, fit.binding, fit.violation

    assert list(pool.map(read, [fit()] * 40)) == [read(fit())] * 40
