"""The projection that follows sigma, as the PyMC model has it."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm.distributions.graph import INTERPRETED
from tests.kit.oracle import simulate


def wide_model():
    rules = [c.nonnegative(range(5)), "x5 <= x6 <= 1"]
    return fp.Regression.from_arrays(*simulate(4, 8), constraints=rules).build_model()


def test_walls_that_follow_sigma_have_the_right_jacobian_and_inverse():
    transform, z = wide_model()["beta"].owner.op.law.transform, pt.dvector()
    x, log_det = transform.apply(z, 0.3, 50.0)
    function = pm.compile([z], [x, log_det, transform.forward(x, 0.3, 50.0)], mode=INTERPRETED)
    for point in np.random.default_rng(0).normal(size=(3, 8)):
        columns = [function(point + e)[0] - function(point - e)[0] for e in 1e-5 * np.eye(8)]
        _, value, back = function(point)
        assert value == pytest.approx(np.linalg.slogdet(np.array(columns) / 2e-5)[1], abs=1e-4)
        np.testing.assert_allclose(back, point, atol=1e-6)


@pytest.mark.parametrize("backend", ["pytensor", pytest.param("jax", marks=pytest.mark.slow)])
def test_walls_that_follow_sigma_have_the_right_gradient_in_the_model(backend):
    model = wide_model()
    values = [np.ones(v.type.shape) * 0.3 for v in model.value_vars]
    if backend == "jax":
        import jax
        from pymc.sampling.jax import get_jaxified_logp

        logp = get_jaxified_logp(model)
        gradients = jax.grad(logp)(values)
    else:
        outputs = [model.logp(), *pt.grad(model.logp(), model.value_vars)]
        function = pm.compile(model.value_vars, outputs, mode=INTERPRETED)
        logp, gradients = (lambda point: function(*point)[0]), function(*values)[1:]
    for i, gradient in enumerate(gradients):
        up, down = ([v + step * (j == i) for j, v in enumerate(values)] for step in (1e-5, -1e-5))
        slope = float(logp(up) - logp(down)) / 2e-5
        assert float(np.sum(gradient)) == pytest.approx(slope, rel=1e-4, abs=1e-5)
