"""The distributions and `find_map` when PyTensor's ``floatX`` is float32."""

import os
import subprocess
import sys
from pathlib import Path

import cvxpy as cp
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import optimize

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import geometry
from fatso_pm.distributions.graph import INTERPRETED
from tests.kit.checks import assert_mean, assert_same_moments, nuts

normal = pm.Normal.dist
# name: the rules, a point on the boundary, the way out from there, and the set in NumPy
SETS = {
    "bounds": (
        ["0.1 <= x0 <= 0.7", "x1 <= 1.1"],
        [0.1, 1.1, 0],
        [-1, 0, 0],
        lambda a, b, d: (a >= 0.1) & (a <= 0.7) & (b <= 1.1),
    ),
    "order": (c.increasing(), [0.1, 0.1, 0.3], [1, 0, 0], lambda a, b, d: (a <= b) & (b <= d)),
    "polytope": (
        [c.nonnegative(), "x0 + 3*x1 + x2 <= 2.3"],
        [0.1, 0.7, 0.1],
        [1, 1, 1],
        lambda a, b, d: (a >= 0) & (b >= 0) & (d >= 0) & (a + 3 * b + d <= 2.3),
    ),
    "ball": (
        c.l1_ball(0.9),
        [0.3, -0.3, 0.3],
        [1, 0, 0],
        lambda a, b, d: abs(a) + abs(b) + abs(d) <= 0.9,
    ),
    "semidefinite": (
        c.positive_semidefinite([["x0", "x1"], ["x1", "x2"]]),
        [0.1, 0.3, 0.9],
        [0, 1, 0],
        lambda a, b, d: (a >= 0) & (a * d >= b**2),
    ),
    "function": (
        c.nonlinear(lambda b: b[0] ** 2 + 0.1 - b[1], convex=True),
        [0.3, 0.19, 0],
        [0, -1, 0],
        lambda a, b, d: a**2 + 0.1 <= b,
    ),
    "equality": (c.total(equals=1), [0.1, 0.3, 0.6], [1, 0, 0], None),
    "simplex": (c.simplex(), [0.1, 0.3, 0.6], [0, 0, -1], None),
}
JAX_SETS = ("bounds", "equality", "polytope", "ball")


@pytest.fixture(autouse=True)
def single_precision():
    with pytensor.config.change_flags(floatX="float32"):
        yield


def reference(name):
    """Draw a standard normal in the set, in double precision and without this package."""
    rng = np.random.default_rng(0)
    b = rng.normal(size=(400_000, 3))
    if name == "equality":
        return b - b.mean(1, keepdims=True) + 1 / 3
    if name == "simplex":
        b = rng.dirichlet(np.ones(3), len(b))
        return b[rng.random(len(b)) < np.exp(-(b**2).sum(1) / 2)]
    return b[SETS[name][3](*b.T)]


@pytest.mark.parametrize("name", SETS)
def test_rounding_is_forgiven_and_no_more(name):
    rules, edge, outward, _ = SETS[name]
    rv = fp.Constrained.dist(normal(), rules, shape=3)
    transform, x = rv.owner.op.law.transform, pt.matrix()
    logp = pytensor.function([x], pm.logp(rv, x), mode=INTERPRETED)
    points = np.float32([edge, np.add(edge, 1e-5 * np.array(outward))])
    assert np.isfinite(logp(points)).tolist() == [True, False]
    free = 30 * np.random.default_rng(0).normal(size=(200, transform.dimension))
    mapped = transform.backward(x, *rv.owner.inputs).eval({x: np.float32(free)}, mode=INTERPRETED)
    assert rv.dtype == mapped.dtype == "float32" and np.isfinite(logp(mapped)).all()


@pytest.mark.parametrize("name", [name for name in SETS if SETS[name][3]])
def test_prior_draws(name):
    rv = fp.Constrained.dist(normal(), SETS[name][0], shape=(2000, 3))
    draws = pm.draw(rv, random_seed=0, mode=INTERPRETED)
    assert draws.dtype == "float32"
    assert_same_moments(draws, reference(name))


def check_sampling(names, **options):
    with pm.Model() as model:
        for name in names:
            fp.Constrained(name, normal(), SETS[name][0], shape=3)
    posterior = nuts(model, cores=1, target_accept=0.9, **options).posterior
    for name in names:
        assert_same_moments(posterior[name], reference(name))


@pytest.mark.slow
def test_nutpie():
    check_sampling(SETS)


@pytest.mark.slow
def test_pymcs_nuts_with_an_equality_and_random_parameters():
    with pm.Model() as model:
        fp.Constrained("equality", normal(), c.total(equals=1), shape=3)
        mu, excess = pm.Normal("mu"), pm.LogNormal("excess", 0, 0.3)
        variables = [
            fp.Constrained("box", normal(mu, 1), "0.1 <= x0", shape=1),
            fp.FATSO("fatso", ratio=1 + excess, lam=0.5, shape=3),
        ]
    posterior = nuts(model, cores=1, target_accept=0.9, nuts_sampler="pymc").posterior
    assert_same_moments(posterior["equality"], reference("equality"))
    assert_mean(posterior["mu"], 0)
    assert_mean(np.log(posterior["excess"]), 0)
    for rv, forward in zip(variables, pm.draw(variables, 2000, random_seed=0), strict=True):
        assert forward.dtype == "float32"
        assert_same_moments(posterior[rv.name], forward)


@pytest.mark.slow
def test_jax():
    # JAX takes its precision from floatX once, on import, and then has no doubles at all.
    code = (
        "import tests.distributions.test_float32 as t; t.check_sampling(t.JAX_SETS, backend='jax')"
    )
    flags = ",".join(filter(None, [os.environ.get("PYTENSOR_FLAGS"), "floatX=float32"]))
    paths = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    environment = os.environ | {"PYTENSOR_FLAGS": flags, "PYTHONPATH": paths}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


@pytest.mark.slow
def test_prior_draws_with_an_equality():
    rv = fp.Constrained.dist(normal(), c.total(equals=1), shape=(2000, 3))
    assert_same_moments(pm.draw(rv, random_seed=0), reference("equality"))


@pytest.mark.slow
def test_modes_match_other_solvers():
    data = np.array([3, -2, 0.25])
    with pm.Model():
        parts = [fp.Constrained(name, normal(), SETS[name][0], shape=3) for name in SETS]
        parts.append(fp.Constrained("laplace", pm.Laplace.dist(0, 1), "x0 <= 0.1", shape=3))
        parts.append(fp.FATSO("fatso", ratio=2, lam=0.125, shape=3))
        pm.Normal("y", pt.stack(parts), 1, observed=np.tile(data, (len(parts), 1)))
        mode = fp.find_map()
    v = cp.Variable(3)
    ridge = cp.sum_squares(v) / 2
    problems = {
        "bounds": (ridge, [v[0] >= 0.1, v[0] <= 0.7, v[1] <= 1.1]),
        "order": (ridge, [cp.diff(v) >= 0]),
        "polytope": (ridge, [v >= 0, v @ [1, 3, 1] <= 2.3]),
        "ball": (ridge, [cp.norm1(v) <= 0.9]),
        "semidefinite": (ridge, [cp.bmat([[v[0], v[1]], [v[1], v[2]]]) >> 0]),
        "function": (ridge, [v[0] ** 2 + 0.1 <= v[1]]),
        "equality": (ridge, [cp.sum(v) == 1]),
        "simplex": (ridge, [v >= 0, cp.sum(v) == 1]),
        "laplace": (cp.norm1(v), [v[0] <= 0.1]),
    }
    for name, (prior, rules) in problems.items():
        cp.Problem(cp.Minimize(prior + cp.sum_squares(v - data) / 2), rules).solve("SCS", eps=1e-10)
        assert mode[name].dtype == "float32"
        np.testing.assert_allclose(mode[name], v.value, atol=1e-6)

    def cost(b):
        return (
            0.125 * ((abs(b) + geometry.alpha(b, ratio=2)) ** 2).sum() + (b - data) @ (b - data) / 2
        )

    best = optimize.minimize(lambda b: cost(np.append(b, 0)), data[:2], tol=1e-12).x
    np.testing.assert_allclose(mode["fatso"][:2], best, atol=1e-6)
    assert mode["laplace"][2] == mode["fatso"][2] == 0 and mode["laplace"][0] == np.float32(0.1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: dict(m=2, lam=0.1),
        lambda: dict(ratio=1.5, scale=0.7, nu=9),
        lambda: dict(rho=3, radius=pm.Gamma.dist(6, 3)),
        lambda: dict(ratio=pytensor.shared(1e9), scale=1),
    ],
)
def test_fatsos_density_matches_that_in_double_precision(make):
    def logp():
        dist = fp.FATSO.dist(**make(), shape=4)
        return pm.logp(dist, [0.5, -1, 0, 2]).eval(mode=INTERPRETED)

    single = logp()
    with pytensor.config.change_flags(floatX="float64"):
        assert single == pytest.approx(logp(), rel=1e-5)


def test_a_selectivity_that_rounds_to_one_is_refused():
    with pytest.raises(ValueError, match="rounds to 1 in float32"):
        fp.FATSO.dist(ratio=1 + 1e-9, scale=1, shape=3)
