"""Call the compiled density as nutpie does, and hold it against the PyMC model."""

import ctypes

import numpy as np
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from fatso_pm.distributions.graph import INTERPRETED
from fatso_pm.posterior import cases, compiled
from fatso_pm.samplers.density import log_density, parts_of
from fatso_pm.samplers.nutpie_private import callbacks
from fatso_pm.samplers.records import pack

DEFAULT_OPTIONS = {"draws": 1, "chains": 1, "nuts": {"target_accept": 0.85}}


STEP = 1e-4  # shorter differences are lost in the rounding of nearly collinear cases


class Compiled:
    """A regression's compiled density, called as nutpie calls it."""

    def __init__(self, reg, target_accept):
        self.posterior = posterior = reg._posterior
        assert cases.why_not_compiled(posterior, DEFAULT_OPTIONS) is None
        self.density = compiled.describe(posterior, target_accept)
        self.packed = pack(self.density)
        self.dimension = posterior.approximation.chart.dimension
        self.size = self.dimension + len(compiled.free_coordinates(posterior))

    def __call__(self, theta):
        """Return the log density and the gradient, through the C callback."""
        gradient, logp = np.empty(self.size), np.empty(1)
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_uint64, *[ctypes.c_void_p] * 4)
        arrays = theta, gradient, logp, self.packed.record
        logp_callback, _ = callbacks(*parts_of(self.density))
        assert signature(logp_callback.address)(self.size, *(a.ctypes.data for a in arrays)) == 0
        return logp[0], gradient

    def draw(self, theta):
        return log_density(
            self.packed.record[0], theta, np.empty(self.size), *parts_of(self.density)
        )[1]

    def slopes(self, function, theta, directions):
        steps = STEP * np.array(directions)
        return np.array([function(theta + s) - function(theta - s) for s in steps]) / (2 * STEP)


def assert_density_matches_the_model(reg):
    rng = np.random.default_rng(1)
    density, model = Compiled(reg, target_accept=1), reg.build_model()
    posterior, size = density.posterior, density.size
    outputs = [model.logp(), *model.replace_rvs_by_values(model.free_RVs)]
    model_logp = model.compile_fn(outputs, inputs=model.value_vars, mode=INTERPRETED)
    gaps = []
    for _ in range(3):
        theta = rng.normal(size=size)
        logp, gradient = density(theta)
        directions = [*np.eye(size)[-3:], *rng.normal(size=(3, size))]
        slopes = density.slopes(lambda point: density(point)[0], theta, directions)
        assert directions @ gradient == pytest.approx(slopes, rel=1e-4, abs=1e-4)

        values = compiled.model_variables(posterior, density.draw(theta))
        point = {}
        for key in {"sigma", "strength"} & set(values):
            transform, free = model.rvs_to_transforms[model[key]], pt.constant(values[key])
            free = transform.forward(free)
            point[model.rvs_to_values[model[key]].name] = free.eval(mode=INTERPRETED)
            # In place of the softplus, PyMC has a log for a prior that the user gave, and the
            # compiled density has one under a tradeoff.
            settings = density.density.sigma if key == "sigma" else density.density.scale
            in_logs = np.log(values[key] / -np.expm1(-values[key] / settings.prior_scale))
            is_traded = len(density.density.tradeoff.squares) > 0
            logp += in_logs * ((key in posterior.hyper.given) - is_traded)
        point[f"{posterior.variable_name}_constrained__"] = theta[: density.dimension]
        if posterior.separate_intercept:
            point["Intercept_centered__"] = theta[-1]
        expected, *variables = model_logp(point)
        for rv, value in zip(model.free_RVs, variables, strict=True):
            assert_allclose(values[rv.name], value, rtol=1e-7, atol=1e-9)
        gaps.append(logp - expected)
    assert np.ptp(gaps) < 1e-6
