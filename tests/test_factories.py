"""`Factory` with Priors, `along`, JSON and Bambi's factors. tests/marketing has a real MMM."""

import copy
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from pymc_extras.deserialize import deserialize
from pymc_extras.prior import Prior
from scipy import sparse

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm.constraints.labels import Labels
from fatso_pm.constraints.rules import compile_rules
from fatso_pm.distributions.graph import INTERPRETED
from fatso_pm.errors import StorageError
from fatso_pm.interop import Factory
from tests.kit.checks import assert_mean

NAMES = ["tv", "radio", "web"]
COORDS = {"channel": NAMES, "geo": ["north", "south", "west"]}
SAMPLES = Path(__file__).parent / "stored/factories/1.json"
RULES = [
    "tv >= 2*radio",
    c.nonnegative(),
    c.bounds(["web", "tv"], lower=[-np.inf, 0.1], upper=np.float32(2)),
    c.bounds(upper={"web": 1}),
    c.total(range(2), equals=1),
    c.simplex(np.array([0, 2])),
    c.linear(sparse.eye_array(2, 3), upper=[1, 2]),
    c.linear(pd.DataFrame([[1, 2]], columns=["web", "tv"]), lower=0),
    c.increasing(),
    c.umbrella(peak=np.int64(1)),
    c.tree(root="tv"),
    c.convex(at={"web": 9, "tv": 0, "radio": 1}),
    c.concave(at=(0, 1, 5)),
    c.l1_ball(2),
    c.negative_semidefinite([["tv", "web/2"], ["web/2", -1]]),
]


def through_json(plain):
    return json.loads(json.dumps(plain, allow_nan=False))


def draws(factory, count=300, **options):
    with pm.Model(coords=COORDS):
        variable = factory.create_variable("b", **options)
    variable = variable.values if options else variable
    return pm.draw(variable, count, random_seed=0, mode=INTERPRETED)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: str(rule)[:12])
def test_rules_come_back_from_json(rule):
    plain = through_json(c.to_json(rule))
    back = c.from_json(plain)
    assert c.to_json(back) == plain
    first, second = (compile_rules(r, Labels(NAMES)) for r in (rule, back))
    points = np.random.default_rng(0).normal(size=(9, 3))
    np.testing.assert_array_equal(first.margins(points), second.margins(points))
    assert first.all_labels == second.all_labels


def test_what_json_cannot_hold_is_refused_by_name():
    with pm.Model():
        s = pm.HalfNormal("s")
        for base, rule, message in [
            (pm.Normal.dist(), c.nonlinear(lambda b: b[0], convex=True), "nonlinear.*a function"),
            (pm.Normal.dist(), c.total(upper=s), r"total\(upper=s\)"),
            (pm.Normal.dist(0, s), "tv >= 0", "Give a pymc-extras Prior"),
            (pm.Gumbel.dist(0, 1), "tv >= 0", "Give a pymc-extras Prior"),
        ]:
            with pytest.raises(TypeError, match=message):
                Factory(fp.Constrained, base, rule).to_dict()
    for read, damaged in [
        (c.from_json, [{"rule": "eval", "text": "", "arguments": []}]),
        (c.from_json, '["a >= 0"]'),
        (Factory.from_dict, {"dist": "Normal"}),
        (Factory.from_dict, {"fatso_pm": 2}),
    ]:
        with pytest.raises(StorageError):
            read(damaged)


BASES = [
    pm.Normal.dist([1, 2, 3], tau=4),
    pm.HalfNormal.dist(2),
    pm.TruncatedNormal.dist(1, 2, lower=0),
    pm.LogNormal.dist(1, 0.5),
    pm.Laplace.dist(1, 2),
    pm.Logistic.dist(1, 2),
    pm.Cauchy.dist(1, 2),
    pm.HalfCauchy.dist(2),
    pm.StudentT.dist(4, mu=1, sigma=2),
    pm.HalfStudentT.dist(4, sigma=2),
    pm.Exponential.dist(3),
    pm.Gamma.dist(2, 3),
    pm.InverseGamma.dist(2, 3),
    pm.Beta.dist(2, 3),
    pm.Uniform.dist(-1, 3, shape=3),
    pm.Flat.dist(),
    pm.HalfFlat.dist(),
    pm.MvNormal.dist([1, 2, 3], np.eye(3) + 0.5),
    pm.Dirichlet.dist([1.0, 2, 3]),
    fp.FATSO.dist(m=2, lam=3),
    fp.FATSO.dist(m=2, lam=3, shape=3),
    fp.FATSO.dist(ratio=2, scale=3, nu=4, shape=3),
    fp.FATSO.dist(ratio=2, radius=pm.Gamma.dist(3, 2)),
]


@pytest.mark.parametrize("number", range(len(BASES)))
def test_simple_bases_come_back_from_json(number):
    factory = Factory(fp.Constrained, BASES[number], "tv >= radio", dims="channel")
    back = deserialize(through_json(factory.to_dict()))
    assert back == factory
    values = []
    for each in (factory, back):
        with pm.Model(coords=COORDS):
            logp = pm.logp(each.create_variable("b"), np.array([[0.5, 0.2, 0.3], [0.7, 0.1, 0.2]]))
        values.append(logp.eval(mode=INTERPRETED))
    assert np.isfinite(values).all()
    np.testing.assert_allclose(*values, rtol=1e-12)


def examples():
    by_channel = Prior("Normal", mu=xr.DataArray([0.0, 1, 2], dims="channel"), sigma=0.01)
    by_channel.dims = "channel"
    scale = Prior("LogNormal", mu=0, sigma=0.1, dims="geo")
    both = dict(dims=("channel", "geo"), along="channel")
    shrunk = Factory(fp.FATSO, ratio=2, scale=scale)
    return {
        "fatso": Factory(fp.FATSO, ratio=2, scale=scale, **both),
        "simple base": Factory(fp.Constrained, pm.Laplace.dist(0, 2), c.increasing(), **both),
        "prior base": Factory(fp.Constrained, Prior("Normal", sigma=scale), c.increasing(), **both),
        "factory base": Factory(fp.Constrained, shrunk, c.increasing(), **both),
        "projected": Factory(
            fp.project,
            Prior("Normal", mu=by_channel, sigma=scale, centered=False),
            [c.increasing(), c.total(upper={"west": 3, "south": 2, "north": 1})],
            softness=0.1,
            **both,
        ),
        "projected dist": Factory(fp.project, pm.Normal.dist(), c.increasing(), softness=1, **both),
        "projected fatso": Factory(fp.project, shrunk, c.increasing(), softness=1, **both),
    }


@pytest.mark.parametrize("name", examples())
def test_priors_along_and_stored_samples(name):
    factory = examples()[name]
    values = draws(factory)
    assert values.shape == (300, 3, 3)
    assert name == "fatso" or (np.diff(values, axis=1) >= 0).all()
    assert (np.diff(values, axis=2) < 0).any()
    stored = json.loads(SAMPLES.read_text("utf8"))[name]
    for other in (deserialize(stored), Factory.from_dict(through_json(factory.to_dict()))):
        assert other == factory
        np.testing.assert_array_equal(draws(copy.deepcopy(other)), values)


@pytest.mark.parametrize("keyword", ["upper", "equals"])
def test_a_limit_may_be_a_prior(keyword):
    budget = Prior("Normal", mu=np.array([1.0, 2, 3]), sigma=1e-3, dims="geo")
    rule = c.total(**{keyword: budget})
    options = dict(softness=0.01, dims=("channel", "geo"), along="channel")
    factory = Factory(fp.project, pm.Normal.dist(9), rule, **options)
    back = Factory.from_dict(through_json(factory.to_dict()))
    np.testing.assert_allclose(draws(back, 9).sum(1), np.tile([1, 2, 3], (9, 1)), atol=0.01)
    with pytest.raises(TypeError, match="only a Factory"):
        fp.project(np.zeros(3), rule, softness=1)


def test_a_priors_dims_are_matched_by_name():
    by_geo = xr.DataArray([1.0, 10, 100], dims="geo")
    hyper = Prior("Normal", mu=np.array([100.0, 200, 300]), sigma=1e-3, dims="channel")
    base = Prior("Normal", mu=hyper, sigma=by_geo)
    for dims in [("geo", "channel"), ("channel", "geo")]:
        factory = Factory(fp.Constrained, base, "tv >= -1e4", dims=dims, along="channel")
        values = xr.DataArray(draws(factory, 500, xdist=True), dims=("draw", *dims))
        scores = (values - xr.DataArray([100, 200, 300], dims="channel")) / by_geo
        assert_mean(scores.to_numpy() ** 2, 1)
    with pm.Model(coords=COORDS) as model:
        factory.create_variable("b")
    assert model.named_vars_to_dims == {"b_mu": ("channel",), "b": ("geo", "channel")}


@pytest.mark.parametrize(
    "base, options, error, message",
    [
        (Prior("Normal"), dict(along="chanel"), ValueError, "Did you mean 'channel'"),
        (Prior("Normal", transform="exp"), {}, TypeError, "fp.project"),
        (Prior("Normal", mu=[1, 2, 3]), dict(along="geo"), ValueError, "DataArray"),
        (Prior("Normal", mu=Prior("Normal", dims="week")), {}, ValueError, "'week'"),
        (Prior("Normal", mu=Prior("Normal", dims="channel")), {}, ValueError, "b_mu.*fp.project"),
    ],
)
def test_bad_factories(base, options, error, message):
    factory = Factory(fp.Constrained, base, c.increasing(), dims=("geo", "channel"), **options)
    with pm.Model(coords=COORDS | {"week": [1, 2]}), pytest.raises(error, match=message):
        factory.create_variable("b")


def bambi_prior(formula, term, rule, kind=fp.Constrained, **options):
    import bambi as bmb

    levels = ["none", "low", "high"]
    data = pd.DataFrame({"dose": pd.Categorical(levels * 5, levels, ordered=True), "x": range(15)})
    data = data.assign(mg=[0, 1, 10] * 5, y=np.sin(np.arange(15)))
    given = {term: bmb.Prior("Rule", dist=Factory(kind, pm.Normal.dist(), rule, **options))}
    model = bmb.Model(formula, data, priors=given)
    model.build()
    return pm.draw(model.backend.model[term], 300, random_seed=0, mode=INTERPRETED)


def test_bambis_reference_level_takes_part_in_an_order():
    rising = c.increasing(["none", "low", "high"])
    for values in (
        bambi_prior("y ~ dose", "dose", rising),
        bambi_prior("y ~ dose", "dose", rising, fp.project, softness=0.1),
    ):
        assert (np.diff(values, prepend=0) >= 0).all()
    full = bambi_prior("y ~ 0 + dose", "dose", rising)
    assert (np.diff(full) >= 0).all() and (full[:, 0] < 0).any()
    low, high = bambi_prior("y ~ C(mg)", "C(mg)", c.concave([0, 1, 10])).T
    assert (high <= 10 * low).all() and (high > 2 * low).any()


@pytest.mark.parametrize("rule", [c.increasing(), c.convex(), c.tree(root="low")], ids=str)
def test_a_shape_that_would_leave_it_out_is_refused(rule):
    with pytest.raises(ValueError, match="reference level"):
        bambi_prior("y ~ dose", "dose", rule)
    with pytest.raises(ValueError, match="fitted curve"):
        bambi_prior("y ~ bs(x, df=4)", "bs(x, df=4)", rule)
    joined = "bmb.transformations.c(x, mg)"
    assert (np.diff(bambi_prior(f"y ~ {joined}", joined, c.increasing())) >= 0).all()


def test_other_codings_have_no_level_at_zero():
    rising = c.increasing(["none", "low", "high"])
    for term in ("S(dose)", "C(dose, Sum)"):
        with pytest.raises(ValueError, match="another coding"):
            bambi_prior(f"y ~ {term}", term, rising)
    for term in ("T(dose, 'low')", "C(dose, Treatment('low'))"):
        none, high = bambi_prior(f"y ~ {term}", term, rising).T
        assert (none <= 0).all() and (high >= 0).all()
