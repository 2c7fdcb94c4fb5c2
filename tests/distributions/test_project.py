"""`project` against cvxpy, its defining equation, finite differences and forward draws."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from pymc.model.transform.optimization import freeze_dims_and_data

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm.distributions.graph import INTERPRETED, without_dims
from tests.kit.checks import assert_same_moments, nuts

CHANNELS, REGIONS = ["tv", "radio", "web", "mail"], ["north", "east", "south"]
COORDS = {"region": REGIONS, "channel": CHANNELS}
BOTH = ("region", "channel")


def value(tensor):
    return tensor.eval(mode=INTERPRETED)


def budget_rules(budget):
    return [c.nonnegative(), "tv >= radio", c.total(upper=budget)]


def obeys(b, budget):
    return (b >= 0).all(-1) & (b[..., 0] >= b[..., 1]) & (b.sum(-1) <= budget)


@pytest.mark.parametrize("seed", range(12))
def test_a_hard_projection_is_the_nearest_point(seed):
    rng = np.random.default_rng(seed)
    p, m, k = 6, rng.integers(1, 15), rng.integers(3)
    G = rng.normal(size=(m, p)) * (rng.random((m, p)) < 0.6) * 10.0 ** rng.integers(-3, 4, (m, 1))
    E, inner = rng.normal(size=(k, p)), rng.normal(size=(4, p))
    h = inner @ G.T + rng.random((4, m)) * np.abs(G).sum(1)
    top = inner + rng.random((4, p))
    rules = [c.linear(G, upper=h), c.bounds(upper=top), c.bounds([0], lower=-9)]
    if k:
        rules.append(c.linear(E, inner @ E.T, inner @ E.T))
    free = 5 * rng.normal(size=(4, p))
    found = value(fp.project(free, rules, softness=1e-5))
    assert (found @ G.T <= h).all() and (found <= top).all()
    for i in range(4):
        b = cp.Variable(p)
        scale = np.abs(G).sum(1) + 1e-9
        within = [G / scale[:, None] @ b <= h[i] / scale, b <= top[i], b[0] >= -9]
        within += [E @ b == E @ inner[i]] if k else []
        cp.Problem(cp.Minimize(cp.sum_squares(b - free[i])), within).solve(cp.CLARABEL)
        np.testing.assert_allclose(found[i], b.value, atol=1e-3)


def test_the_soft_map_has_its_explicit_inverse():
    rng = np.random.default_rng(0)
    G, h, free = rng.normal(size=(5, 6)), rng.random(5), 0.5 * rng.normal(size=(50, 6))
    G /= np.linalg.norm(G, axis=1, keepdims=True)
    x = value(fp.project(free, c.linear(G, upper=h), softness=0.4))
    np.testing.assert_allclose(
        x - 0.4 * np.log(-np.expm1((x @ G.T - h) / 0.4)) @ G, free, atol=1e-6
    )


def test_signs_are_a_softplus_however_many():
    free = np.linspace(-30, 30, 5000)
    found = value(fp.project(free, c.nonnegative(), softness=0.1))
    np.testing.assert_allclose(found, 0.1 * np.logaddexp(0, free / 0.1), rtol=1e-12)


def test_the_map_depends_on_the_set_and_not_on_its_spelling():
    free = np.random.default_rng(0).normal(size=(20, 3))
    for plain, wordy in [
        (["0 <= x0 <= x1"], ["x1 >= 0", "x1 >= x0", "2*x0 >= 0", "x0 <= x1"]),
        (["x0 + x1 == 1", "x2 >= x0"], ["x0 + x1 <= 1", "x0 + x1 >= 1", "x2 >= x0"]),
    ]:
        first, second = (value(fp.project(free, r, softness=0.3)) for r in (plain, wordy))
        np.testing.assert_allclose(first, second, atol=1e-9)


@pytest.mark.smoke
@pytest.mark.parametrize("mode", [pytest.param("NUMBA", marks=pytest.mark.slow), "JAX"])
def test_backends_keep_the_rules_and_the_gradient(mode):
    free, budget = pt.tensor(shape=(300, 6)), pt.tensor(shape=(300,))
    rules = [c.nonnegative(range(4)), "x0 >= x1", c.total(range(4), upper=budget)]
    rules += [c.bounds([4], -1, budget), c.total([3, 5], equals=2 * budget)]
    inside = fp.project(free, rules, softness=0.1)
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(300, 6))
    gradients = pytensor.grad((inside * weights).sum(), [free, budget])
    function = pytensor.function([free, budget], [inside, *gradients], mode=mode)
    x = rng.normal(size=(300, 6)) * np.geomspace(0.1, 1000, 300)[:, None]
    cap = rng.uniform(0.01, 2, 300)
    b, d_x, d_cap = map(np.asarray, function(x, cap))
    assert obeys(b[:, :4], cap).all() and ((b[:, 4] >= -1) & (b[:, 4] <= cap)).all()
    np.testing.assert_allclose(b[:, 3] + b[:, 5], 2 * cap, atol=1e-7)
    move, raised, step = rng.normal(size=x.shape), rng.normal(size=300), 1e-4
    up, down = (function(x + s * move, cap + s * raised)[0] for s in (step, -step))
    slopes = ((up - down) * weights).sum(1) / (2 * step)
    np.testing.assert_allclose((d_x * move).sum(1) + d_cap * raised, slopes, atol=2e-3)

    # A budget of 0 leaves one point, and a negative one none.
    cap[:100], cap[100:200] = 0, -np.geomspace(1e-5, 10, 100)
    b = np.asarray(function(x / np.abs(x).max(1, keepdims=True), cap)[0])
    np.testing.assert_allclose(b[:100, :4], 0, atol=1e-9)
    assert np.isnan(b[100:200]).all() and np.isfinite(b[200:]).all()


def test_limits_that_clash_are_refused_while_they_are_known():
    with pm.Model(coords=COORDS):
        free = np.ones((3, 4))
        for budget in (-1, np.array([1, -1, 1]), pm.Data("bad", [1, 1, -1.0])):
            with pytest.raises(fp.InfeasibleError, match="total"):
                fp.project(free, budget_rules(budget), dims="channel", softness=0.1)
        budget = pm.Data("budget", [1.0, 2, np.inf])
        beta = fp.project(free, budget_rules(budget), dims="channel", softness=0.01)
        np.testing.assert_allclose(value(beta).sum(1), [1, 2, 4], atol=1e-6)
        pm.set_data({"budget": [3.0, -1, 0.5]})
        np.testing.assert_allclose(value(beta).sum(1), [3, np.nan, 0.5], atol=1e-6)
        top = pm.Uniform("top", 0, 2)
        crossed = fp.project(np.zeros(1), c.bounds(lower=1, upper=top), softness=0.1)
    tops, draws = pm.draw([top, crossed[0]], 50, random_seed=0, mode=INTERPRETED)
    assert (np.isnan(draws) == (tops < 1)).all() and not ((draws < 1) | (draws > tops)).any()


def test_labelled_limits_go_by_their_labels():
    caps = pd.Series([3.0, 1, 2], ["south", "north", "east"])
    table = pd.DataFrame(np.arange(12.0).reshape(3, 4), REGIONS, CHANNELS)
    free = np.full((3, 4), 50.0)
    with pm.Model(coords=COORDS):
        named = pmd.Data("named", np.array([1.0, 2, 3]), dims=("region",))
        array = xr.DataArray(caps.to_numpy(), {"region": caps.index})
        for cap, dims in [(caps, "channel"), (dict(caps), BOTH), (array, BOTH), (named, BOTH)]:
            for rule in (c.total(upper=cap), c.total(equals=cap), c.linear(np.ones(4), upper=cap)):
                beta = fp.project(free, rule, dims=dims, softness=0.01)
                np.testing.assert_allclose(value(beta).sum(1), [1, 2, 3], atol=1e-6)
            beta = fp.project(free, c.bounds("web", upper=cap), dims=dims, softness=0.01)
            np.testing.assert_allclose(value(beta)[:, 2], [1, 2, 3])
        rule = c.bounds(upper=table.iloc[::-1, ::-1])
        np.testing.assert_allclose(value(fp.project(free, rule, dims=BOTH, softness=0.01)), table)
        turned = pmd.as_xtensor(free.T, dims=BOTH[::-1])
        beta = fp.project(turned, c.total(upper=named), dims="channel", softness=0.01)
        assert beta.dims == turned.dims
        np.testing.assert_allclose(value(without_dims(beta)).sum(0), [1, 2, 3], atol=1e-6)


def test_the_models_own_dims_are_followed_when_lengths_agree():
    free, by_region = np.full((3, 3), 50.0), np.array([[1.0], [2], [3]]) + np.zeros(3)
    with pm.Model(coords={"region": REGIONS, "channel": CHANNELS[:3]}):
        cap = pm.Data("cap", [1.0, 2, 3], dims="region")
        each = pm.Data("each", [1.0, 2, 3], dims="channel")
        with pytest.raises(ValueError, match="fits both"):
            fp.project(free, c.bounds(upper=cap), dims="channel", softness=0.01)
        beta = fp.project(free, c.bounds([0, 1], upper=cap), dims="channel", softness=0.01)
        np.testing.assert_allclose(value(beta)[:, :2], by_region[:, :2])
        for dims, limit in [(BOTH, cap), ("channel", {"south": 3, "north": 1, "east": 2})]:
            beta = fp.project(free, c.bounds(upper=limit), dims=dims, softness=0.01)
            np.testing.assert_allclose(value(beta), by_region)
            rule = c.bounds(["web", "radio", "tv"], upper=each)
            beta = fp.project(free, rule, dims=dims, softness=0.01)
            np.testing.assert_allclose(value(beta), by_region.T)
            with pytest.raises(ValueError, match="cannot vary by 'channel'"):
                fp.project(free, c.total(upper=each), dims=dims, softness=0.01)
        named = pm.Data("named", free, dims=BOTH)
        beta = fp.project(named, c.bounds("tv", upper=cap), softness=0.01)
        np.testing.assert_allclose(value(beta)[:, 0], [1, 2, 3])
        frame = pd.DataFrame(free, columns=["web", "radio", "tv"])
        assert value(fp.project(frame, "tv <= 1", softness=0.01))[0].tolist() == [50, 50, 1]
        for x, message in [(pm.Normal("z", dims=BOTH[::-1]), "transpose"), (frame, "the labels")]:
            with pytest.raises(ValueError, match=message):
                fp.project(x, "tv <= 1", dims="channel", softness=0.01)


def test_variables_inside_containers_are_refused_by_name():
    cap = pt.scalar()
    for limit in ([cap, 2], {"tv": cap}):
        with pytest.raises(TypeError, match="rule of its own"):
            c.bounds(upper=limit)
    with pytest.raises(ValueError, match="fixed numbers"):
        c.linear(pt.matrix(), upper=1)
    with pytest.raises(ValueError, match="NaN for 'east'"):
        c.total(upper={"north": 1, "east": np.nan})


@pytest.mark.parametrize(
    "rules, options, error, message",
    [
        (c.l1_ball(1), {}, ValueError, "linear rules.*l1_ball"),
        ("tv >= 0", dict(softness=0), ValueError, "softness"),
        ("tv >= 0", dict(softness="0.1"), TypeError, "softness"),
        ("tv >= 0", dict(dims="region"), ValueError, "different lengths"),
        ("tv >= 0", dict(dims="chanel"), KeyError, "chanel"),
        ("a >= 0", dict(names=["a", "b"]), ValueError, "2 labels"),
        ("tw >= 0", {}, ValueError, "Did you mean 'tv'"),
        (c.total(upper=np.ones(4)), {}, ValueError, r"shape \(4,\).*\(3,\)"),
        (c.bounds(upper=np.ones((2, 4))), {}, ValueError, r"shape \(2, 4\)"),
        (c.total(upper={"north": 1, "east": 1, "west": 1}), {}, ValueError, "do not match"),
    ],
)
def test_bad_arguments(rules, options, error, message):
    with pm.Model(coords=COORDS), pytest.raises(error, match=message):
        fp.project(np.zeros((3, 4)), rules, **dict(dims="channel", softness=0.1) | options)


def test_too_many_tied_rows_are_refused():
    for p in (1500, 100_000):
        with pytest.raises(ValueError, match="limited to"):
            fp.project(np.zeros(p), c.increasing(), softness=0.1)


def test_only_project_takes_limits_that_move():
    with pm.Model():
        rule = c.total(upper=pm.HalfNormal("budget"))
        with pytest.raises(TypeError, match="budget.*fp.project"):
            fp.Constrained("b", pm.Normal.dist(), rule, shape=2)
    with pytest.raises(TypeError, match="fp.project"):
        fp.Regression.from_estimate([1, 2], np.eye(2), constraints=rule)


def test_single_precision():
    free = np.random.default_rng(0).normal(size=(200, 4)).astype("float32")
    with pytensor.config.change_flags(floatX="float32"):
        b = value(fp.project(free, budget_rules(1), names=CHANNELS, softness=0.05))
    assert b.dtype == "float32" and obeys(b, 1 + 1e-6).all()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["numba", "jax"])
def test_pooled_regions_keep_every_hyperprior(backend):
    with pm.Model(coords={"region": range(8), "channel": CHANNELS}) as model:
        mu, tau = pm.Normal("mu", 0.2, 0.3, dims="channel"), pm.HalfNormal("tau", 0.3)
        budget = pm.LogNormal("budget", 0, 0.3, dims="region")
        free = mu + tau * pm.Normal("z", dims=BOTH)
        beta = fp.project(free, budget_rules(budget), dims="channel", softness=0.1)
        pm.Deterministic("beta", beta)
        pm.Normal("y", beta, 0.2)
    prior = pm.sample_prior_predictive(
        4000, freeze_dims_and_data(model), random_seed=0, backend=backend
    ).prior
    assert obeys(prior["beta"].to_numpy(), prior["budget"].to_numpy()).all()
    posterior = nuts(model, backend=backend, cores=1).posterior
    assert obeys(posterior["beta"].to_numpy(), posterior["budget"].to_numpy()).all()
    for name in ("beta", "tau", "budget"):
        assert_same_moments(posterior[name], prior[name].to_numpy()[0])
