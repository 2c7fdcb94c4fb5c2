"""Every transform lands in its set, inverts, and has the right Jacobian and gradient."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.rewriting.utils import rewrite_graph

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm.distributions.graph import INTERPRETED
from fatso_pm.transforms.projection import soft_projection

FACES = np.random.default_rng(0).normal(size=(18, 6))
MATRIX = [["x0", "x1", "x2"], ["x1", "x3", "x4"], ["x2", "x4", "x5"]]
SETS = {
    "bounds": (6, ["x0 >= 1", "x1 <= -2", "0 <= x2 <= 0.1", "x3 == 4"], 5),
    "order": (6, [c.increasing(), "x0 >= 0"], 6),
    "two-sided rows": (6, ["-1 <= x0 + x1 <= 2", "x1 <= x2 + x3", "x4 + x5 == 1"], 5),
    "long order": (70, [c.decreasing(), c.nonnegative()], 70),
    "polytope": (6, c.linear(FACES, upper=1), 6),
    "simplex": (6, c.simplex(), 5),
    "hidden equalities": (
        6,
        [c.bounds(lower=0, upper=1), "x0 + x1 >= 2", "x2 <= x3 <= x4 <= x2"],
        2,
    ),
    "ball": (6, [c.l1_ball(1), "x0 >= 0.3", "x1 + x2 == 0.1"], 5),
    "semidefinite": (6, c.positive_semidefinite(MATRIX), 6),
    "singular": (
        6,
        [c.negative_semidefinite(MATRIX), *(" + ".join(row) + " == 0" for row in MATRIX)],
        3,
    ),
    "zero row": (6, [c.negative_semidefinite(MATRIX), "x0 >= 0"], 3),
    "function": (6, c.nonlinear(lambda b: [b[0] ** 2 - b[1], (b**2).sum() - 4], convex=True), 6),
    "unbounded function": (6, c.nonlinear(lambda b: b[0].exp() - b[1], [0, 1], convex=True), 6),
}


def conforms(rv, contains, dimension, hyperparameters=None):
    transform, inputs = rv.owner.op.law.transform, hyperparameters or rv.owner.inputs
    z, x = pt.vector(shape=(dimension,)), pt.vector(shape=rv.type.shape)
    point, log_det = transform.backward(z, *inputs), transform.log_jac_det(z, *inputs)
    rng = np.random.default_rng(0)
    weights = rng.normal(size=rv.type.shape)
    backward = pytensor.function([z], [point, log_det], mode=INTERPRETED)
    # nutpie applies these rewrites before it differentiates.
    cost = rewrite_graph(
        point @ weights + log_det, include=["canonicalize", "stabilize"], clone=False
    )
    gradient = pytensor.function([z], pt.grad(cost, z), mode=INTERPRETED)
    forward = pytensor.function([x], transform.forward(x, *inputs), mode=INTERPRETED)
    assert transform.dimension == dimension
    for spread in (0.3, 1, 1.5):
        free = spread * rng.normal(size=dimension)
        value, claimed = backward(free)
        assert contains(value) and contains(backward(100 * free)[0])
        np.testing.assert_allclose(forward(value), free, atol=1e-6)
        nudged = [
            [np.append(*backward(free + s * e)) for s in (1e-6, -1e-6)] for e in np.eye(dimension)
        ]
        slopes = np.subtract(*np.swapaxes(nudged, 0, 1)) / 2e-6
        assert claimed == pytest.approx(np.log(np.linalg.svd(slopes[:, :-1])[1]).sum(), abs=1e-4)
        np.testing.assert_allclose(
            gradient(free), slopes @ np.append(weights, 1), rtol=1e-4, atol=1e-4
        )


@pytest.mark.parametrize("name", SETS)
def test_conformance(name):
    p, rules, dimension = SETS[name]
    rv = fp.Constrained.dist(pm.Normal.dist(0.5, np.linspace(1, 2, p)), rules)
    conforms(rv, lambda x: rv.owner.op.law.rules.contains(x, 1e-3), dimension)


@pytest.mark.parametrize(
    "name", ["bounds", "polytope", "simplex", "ball", "semidefinite", "long order"]
)
@pytest.mark.parametrize("n", [4, 100])
def test_conformance_of_the_helpers_placement(name, n):
    p, rules, dimension = SETS[name]
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p)) * np.linspace(1, 3, p)
    reg = fp.Regression.from_arrays(X, X[:, 0] + rng.normal(size=n), constraints=rules)
    rv = reg.build_model()["beta"]
    hyperparameters = [pt.constant(0.7, dtype="float64"), pt.constant(1.4, dtype="float64")]
    conforms(rv, lambda x: rv.owner.op.law.rules.contains(x, 1e-3), dimension, hyperparameters)


@pytest.mark.parametrize("shape", [(1, 1), (5, 9), (31, 30), (60, 20)])
@pytest.mark.parametrize("distance", [1, 100, 1e5])
def test_the_projection_is_found_far_outside(shape, distance):
    rng = np.random.default_rng(0)
    G = rng.normal(size=shape)
    G /= np.linalg.norm(G, axis=1, keepdims=True)
    for _ in range(20):
        z = distance * rng.normal(size=shape[1])
        push, log_det, *_ = soft_projection(G, G @ G.T, 1 - G @ z)
        assert (
            np.isfinite(log_det) and (G @ (z - push @ G) <= 1 + 1e-12 * distance * shape[0]).all()
        )
