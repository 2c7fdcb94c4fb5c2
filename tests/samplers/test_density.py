"""The precompiled density is the density of `build_model`, with the right gradient."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import sparse

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import families, priors
from fatso_pm.distributions.graph import INTERPRETED
from fatso_pm.posterior import direct
from fatso_pm.posterior.density import log_density
from tests.kit.oracle import simulate

X, Y = simulate(40, 5)
RNG = np.random.default_rng(0)
WEIGHTS, OFFSET, COUNTS = RNG.uniform(0.5, 2, 40), RNG.normal(size=40) / 5, RNG.poisson(2, 40)
GIVEN = {
    "sigma": pm.HalfNormal.dist(3),
    "Intercept": pm.Normal.dist(1, 2),
    "x0": pm.Normal.dist(0.3, 1),
}
CASES = {
    "default": {},
    "wide": dict(data=simulate(6, 12)),
    "weights and offset": dict(
        weights=WEIGHTS, offset=OFFSET, unpenalized=["x1"], standardize="norm"
    ),
    "no intercept": dict(intercept=False, prior=priors.fatso(m=3, k=0.1)),
    "known sigma": dict(sigma=2, prior=priors.fatso(scale=0.5), standardize=False),
    "lasso": dict(prior=priors.lasso(k=2, weights=[1, 2, 0, 1, 3]), constraints=c.total(equals=1)),
    "ridge": dict(prior=priors.ridge(), constraints=[c.increasing(), "x0 >= -1"]),
    "net": dict(prior=priors.elastic_net(), constraints=c.simplex()),
    "net given sigma": dict(prior=priors.elastic_net(k=3, l1_ratio=0.7)),
    "fused": dict(prior=priors.fused_lasso(), constraints="Intercept + x0 <= 0"),
    "only fused": dict(prior=priors.fused_lasso(k=2, l1_ratio=0)),
    "two kinds of sign": dict(constraints=c.nonnegative(), unpenalized=["x0"]),
    "flat": dict(prior=priors.flat(), constraints=c.bounds(lower=0, upper=0.5)),
    "given": dict(other_priors=GIVEN, unpenalized=["x0"]),
    "many bounds": dict(
        data=simulate(30, 60), constraints=[c.bounds(upper=0.4), c.nonnegative(range(40))]
    ),
    "long order": dict(data=simulate(30, 90), constraints=c.decreasing()),
    "diagonal": dict(
        data=simulate(10, 600), constraints=[c.nonnegative(range(3, 600)), c.simplex(range(3))]
    ),
    "wide with rules": dict(
        data=simulate(6, 12),
        constraints=[c.nonnegative(range(5)), "x5 <= x6 <= 1"],
        unpenalized="x0",
    ),
    "a floor on the strength": dict(
        data=(np.c_[X[:, 0], X[:, 0] + 1e-4 * X[:, 1]], Y / 9 + X[:, 1])
    ),
    "quantile of varying spread": dict(data=(X, Y * np.exp(2 * X[:, 0])), family="quantile"),
    "poisson": dict(data=(sparse.csr_array(X * (X > 1)), COUNTS), family="poisson", offset=OFFSET),
    "quantile": dict(family=families.quantile(0.8), weights=WEIGHTS, prior=priors.lasso(k=1)),
    "cox": dict(data=(X, COUNTS), family=families.cox(Y > 0), weights=WEIGHTS),
    **{
        link: dict(data=(X, COUNTS), family=families.binomial(COUNTS + 3 * (Y > 0) + 1, link))
        for link in ("logit", "probit", "cloglog", "log_complement")
    },
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.smoke] * (n in ("net", "cox"))) for n in CASES]
)
def test_density_matches_the_model(name):
    options = dict(CASES[name])
    reg = fp.Regression.from_arrays(*options.pop("data", (X, Y)), **options)
    posterior, model = reg._posterior, reg.build_model()
    assert direct.is_supported(posterior)
    buffer, size = direct.layout(posterior, spare=0)
    d, rng = posterior.approximation.chart.dimension, np.random.default_rng(1)

    def evaluate(theta):
        gradient, out = np.empty(size), np.empty(posterior.size + 3)
        return log_density(buffer, theta, gradient, out), gradient, out

    outputs = [model.logp(), *model.replace_rvs_by_values(model.free_RVs)]
    model_logp = model.compile_fn(outputs, inputs=model.value_vars, mode=INTERPRETED)
    gaps = []
    for _ in range(3):
        theta = rng.normal(size=size)
        logp, gradient, out = evaluate(theta)
        for direction in [*np.eye(size)[-3:], *rng.normal(size=(3, size))]:
            slope = (
                evaluate(theta + 1e-5 * direction)[0] - evaluate(theta - 1e-5 * direction)[0]
            ) / 2e-5
            assert gradient @ direction == pytest.approx(slope, rel=1e-4, abs=1e-4)
        values = {key: value for key, (_, value) in direct.named(posterior, out).items()}
        point = {}
        for key in {"sigma", "strength"} & set(values):
            transform, free = model.rvs_to_transforms[model[key]], pt.constant(values[key])
            free = transform.forward(free)
            point[model.rvs_to_values[model[key]].name] = free.eval(mode=INTERPRETED)
            # A prior that the user gave keeps PyMC's log, in place of the softplus.
            if key in posterior.hyper.given:
                size_in_units = values[key] / direct._parameters(posterior, key, ())[1]
                logp += np.log(values[key]) - np.log(-np.expm1(-size_in_units))
        point[f"{posterior.variable_name}_constrained__"] = theta[:d]
        if posterior.size < posterior.problem.size:
            point["Intercept_centered__"] = theta[-1]
        expected, *variables = model_logp(point)
        for rv, value in zip(model.free_RVs, variables, strict=True):
            np.testing.assert_allclose(values[rv.name], value, rtol=1e-7, atol=1e-9)
        gaps.append(logp - expected)
    assert np.ptp(gaps) < 1e-6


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
