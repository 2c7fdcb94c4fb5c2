"""`Constrained` and `FATSO` on bases with random parameters, data, batches and labels."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from scipy import stats

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm.distributions.graph import INTERPRETED
from fatso_pm.interop import Factory
from tests.kit.checks import assert_mean, assert_same_moments, nuts

normal = pm.Normal.dist
HALF_NORMAL_MEAN = np.sqrt(2 / np.pi)


def shifted(mu, size):
    return mu + normal(size=size)


def draw(variable, count):
    return pm.draw(variable, count, random_seed=0, mode=INTERPRETED)


def log_density(model, rv):
    """Return the density of one variable as a function of all the free ones, by their names."""
    values = {v: v.type(v.name) for v in model.free_RVs}
    terms = pm.logprob.conditional_logp(values)
    graph = pm.pytensorf.rewrite_pregrad(terms[values[rv]])
    return pm.compile(list(values.values()), graph, mode=INTERPRETED, on_unused_input="ignore")


# Each makes a variable called mu, and returns its value as a plain tensor.
LOCATIONS = {
    "dims": lambda: pmd.Normal("mu", 0, 1).values,
    "dims deterministic": lambda: pmd.Deterministic("same", 1.0 * pmd.Normal("mu", 0, 1)).values,
    "dims in a deterministic": lambda: pm.Deterministic("same", pmd.Normal("mu", 0, 1).values),
    "dims symbolic": lambda: pmd.HalfCauchy("mu", 1.0).values,
    "dims censored": lambda: pmd.Censored("mu", pmd.Normal.dist(), lower=-9, upper=9).values,
    "dims flat": lambda: pmd.Flat("mu").values,
    "custom": lambda: pm.CustomDist("mu", 0.0, dist=shifted),
    "density alone": lambda: pm.CustomDist("mu", logp=lambda x: -(x**2)),
    "symbolic": lambda: pm.Truncated("mu", pm.Laplace.dist(0, 1), lower=-5),
    "mixture": lambda: pm.NormalMixture("mu", [0.5, 0.5], [0, 1], sigma=1),
}


@pytest.mark.smoke
@pytest.mark.parametrize("name", LOCATIONS)
def test_every_kind_of_random_parameter_is_seen(name):
    with pm.Model() as model:
        mu = LOCATIONS[name]()
        b = fp.Constrained("b", normal(mu, 1), c.nonnegative(), shape=2)
        for base in (normal(mu, 1), pm.Mixture.dist([0.5, 0.5], [normal(mu, 1), normal()])):
            with pytest.raises(ValueError, match="joint=True"):
                fp.Constrained("refused", base, ["x0 + x1 >= 1", "x0 >= x1"], shape=2)
    expected = stats.truncnorm(-0.7, np.inf, 0.7).logpdf([0.2, 1.5]).sum()
    assert log_density(model, b)(mu=0.7, b=[0.2, 1.5]) == pytest.approx(expected)


@pytest.mark.slow
def test_a_dims_variable_in_the_base_keeps_its_prior():
    with pm.Model(coords={"group": range(3), "k": ["a", "b"]}) as model:
        mu = pmd.Normal("mu", 0, 1).values
        scale = pmd.LogNormal("scale", 0, 0.3, dims="group")
        variables = [
            fp.Constrained("b", normal(mu, 1), c.nonnegative(), shape=3),
            fp.Constrained(
                "cone", normal(0, scale.values[:, None]), "a + 2*b >= 0", dims=("group", "k")
            ),
            fp.FATSO("f", ratio=2, scale=scale, dims=("group", "k")),
        ]
    posterior = nuts(model, cores=1, target_accept=0.9).posterior
    for draws, sd in [(posterior["mu"], 1), (np.log(posterior["scale"]), 0.3)]:
        assert_mean(draws, 0)
        assert_mean(draws**2, sd**2)
    for rv, forward in zip(variables, pm.draw(variables, 2000, random_seed=0), strict=True):
        assert_same_moments(posterior[rv.name], forward)


@pytest.mark.slow
def test_the_mode_with_dims_variables():
    with pm.Model():
        mu = pmd.Normal("mu", 0, 1)
        b = fp.Constrained("b", normal(mu.values, 1), "x0 <= x1", shape=2)
        pm.Normal("y", b, 1, observed=[3.0, 1.0])
        mode = fp.find_map()
    np.testing.assert_allclose([mode["mu"], *mode["b"]], [1, 1.5, 1.5], atol=1e-8)
    with pm.Model(), pytest.raises(ValueError, match="collapses to zero.*'scale'"):
        b = fp.FATSO("b", ratio=2, scale=pmd.HalfNormal("scale", 5), shape=4)
        pm.Normal("y", b, 1, observed=[0.5, -0.2, 0.1, 0.3])
        fp.find_map()


def test_parameters_with_dims_are_matched_by_name():
    class Scales:
        dims = ("region",)

        def create_variable(self, name):
            return pm.Data(name, [1e-3, 1e3], dims=self.dims)

    dims = ("region", "brand", "k")
    with pm.Model(coords={"region": range(2), "brand": range(2), "k": range(50)}):
        scale = pmd.Data("scale", np.array([1e-3, 1e3]), dims=("region",))
        direct = fp.FATSO("direct", ratio=2, scale=scale, dims=dims)
        made = Factory(fp.FATSO, ratio=2, scale=Scales(), dims=dims).create_variable("made")
        with pytest.raises(ValueError, match="shared by all coefficients"):
            fp.FATSO("refused", ratio=2, scale=scale, dims="region")
    for variable in (direct, made):
        assert (draw(variable, 1).std(-1) > 1).tolist() == [[False, False], [True, True]]


@pytest.mark.parametrize(
    "make, frozen, rules, lower, upper",
    [
        (lambda a: pm.Gamma.dist(2, a), stats.gamma(2, scale=1 / 0.7), "-1 <= x0 <= 2", 0, 2),
        (lambda a: pm.LogNormal.dist(a, 1), stats.lognorm(1, 0, np.e**0.7), "x0 >= 1", 1, np.inf),
        (
            lambda a: pm.Truncated.dist(pm.Laplace.dist(a, 1), upper=2),
            stats.laplace(0.7),
            "x0 >= 1",
            1,
            2,
        ),
        (lambda a: pm.TruncatedNormal.dist(a, 1, upper=2), stats.norm(0.7), "x0 >= 1", 1, 2),
        (lambda a: pm.CustomDist.dist(a, dist=shifted), stats.norm(0.7), "x0 >= 1", 1, np.inf),
    ],
    ids=["Gamma", "LogNormal", "Truncated", "TruncatedNormal", "CustomDist"],
)
def test_bounds_are_normalised_within_the_support(make, frozen, rules, lower, upper):
    with pm.Model() as model:
        b = fp.Constrained("b", make(pm.Uniform("a", 0.7, 0.7 + 1e-9)), rules, shape=(1000, 1))
    mass = frozen.cdf(upper) - frozen.cdf(lower)
    logp = log_density(model, b)(a=0.7, b=np.full((1000, 1), 1.5))
    np.testing.assert_allclose(logp, frozen.logpdf(1.5) - np.log(mass))
    levels = (frozen.cdf(draw(b, 1).ravel()) - frozen.cdf(lower)) / mass
    assert stats.kstest(levels, "uniform").pvalue > 1e-4


def test_the_support_cannot_come_from_data():
    with pm.Model(), pytest.raises(ValueError, match="pm.Data.*bounds as numbers"):
        fp.Constrained("b", pm.Uniform.dist(0, pm.Data("top", 1.0)), "x0 <= x1", shape=2)


@pytest.mark.parametrize("with_dims", [False, True], ids=["Data", "dims.Data"])
@pytest.mark.parametrize(
    "rules, holds",
    [("x0 <= x1", lambda b: b[:, 0] <= b[:, 1]), (c.nonnegative(), lambda b: (b >= 0).all(1))],
    ids=["order", "signs"],
)
def test_symmetries_are_not_read_from_data(with_dims, rules, holds):
    with pm.Model(coords={"k": range(2)}):
        if with_dims:
            mu = pmd.Data("mu", np.zeros(2), dims=("k",)).values
        else:
            mu = pm.Data("mu", np.zeros(2))
        b = fp.Constrained("b", normal(mu, 1), rules, shape=(3000, 2))
        draw(b, 1)
        pm.set_data({"mu": np.array([1.0, -1.0])})
    proposals = np.random.default_rng(0).normal([1, -1], size=(100_000, 2))
    assert_same_moments(draw(b, 1), proposals[holds(proposals)])


@pytest.mark.parametrize(
    "base",
    [
        lambda: pm.CustomDist.dist(dist=lambda size: np.r_[2, 0] + normal(size=size), shape=2),
        lambda: pm.NormalMixture.dist([0.5, 0.5], [[2, 2], [0, 0]], sigma=1),
    ],
    ids=["CustomDist", "Mixture"],
)
def test_entries_that_differ_are_not_sorted(base):
    b = fp.Constrained.dist(base(), "x0 <= x1", shape=(3000, 2))
    proposals = np.random.default_rng(0).normal([2, 0], size=(100_000, 2))
    assert_same_moments(draw(b, 1), proposals[proposals[:, 0] <= proposals[:, 1]])


@pytest.mark.slow
def test_sampling_follows_set_data():
    matrix = c.positive_semidefinite([["x0", "x1"], ["x1", "x2"]])
    with pm.Model() as model:
        sd, mu = pm.Data("sd", 1.0), pm.Data("mu", -1000.0)
        fp.Constrained("signs", normal(0, sd), c.nonnegative(), shape=2)
        fp.Constrained("gamma", pm.Gamma.dist(1, 1 / sd), "x0 <= x1", shape=2)
        custom = pm.CustomDist.dist(sd, dist=lambda sd, size: sd * normal(size=size))
        fp.Constrained("custom", custom, "x0 >= 0", shape=1)
        fp.Constrained("simplex", normal(0, sd), c.simplex(), shape=3)
        fp.Constrained("cone", normal(0, sd), matrix, shape=3)
        fp.Constrained("moved", normal(mu, 1), c.nonnegative(), shape=2)
        total = fp.Constrained("total", normal(0, sd), c.total(equals=0), shape=(2, 2))
        pm.set_data({"sd": 1e4, "mu": 0.0})
    posterior = nuts(model, cores=1, target_accept=0.9).posterior
    assert_mean(posterior["signs"], 1e4 * HALF_NORMAL_MEAN)
    assert_mean(posterior["custom"], 1e4 * HALF_NORMAL_MEAN)
    assert_mean(posterior["gamma"], [0.5e4, 1.5e4])
    assert_mean(posterior["simplex"] ** 2, 1 / 6)
    assert_mean(posterior["moved"], HALF_NORMAL_MEAN)
    b = np.random.default_rng(0).normal(0, 1e4, (200_000, 3))
    kept = (b[:, 0] >= 0) & (b[:, 0] * b[:, 2] >= b[:, 1] ** 2)
    assert_same_moments(posterior["cone"], b[kept])
    assert_mean(pm.draw(total, 1000, random_seed=0) ** 2, 0.5e8)


@pytest.mark.parametrize("joint", [False, True])
def test_constrained_as_a_base(joint):
    inner = fp.Constrained.dist(normal(), "x0 >= 0", shape=2, joint=joint)
    b = fp.Constrained.dist(inner, "x0 + x1 <= 1", shape=(3000, 2))
    proposals = np.random.default_rng(0).normal(size=(100_000, 2))
    kept = (proposals[:, 0] >= 0) & (proposals.sum(1) <= 1)
    assert_same_moments(draw(b, 1), proposals[kept])
    with pm.Model() as model:
        inner = fp.Constrained.dist(normal(pm.Normal("mu"), 1), "x0 >= 0", shape=1, joint=joint)
        b = fp.Constrained("b", inner, "x0 <= 2", joint=joint)
        with pytest.raises(ValueError, match="one Constrained"):
            fp.Constrained("refused", inner, "x0 <= 2", joint=not joint)
    law = stats.norm(0.5) if joint else stats.truncnorm(-0.5, 1.5, 0.5)
    assert log_density(model, b)(mu=0.5, b=[1.0]) == pytest.approx(law.logpdf(1))


@pytest.mark.smoke
@pytest.mark.parametrize(
    "base, options",
    [
        (lambda: normal(pm.Normal("mu", shape=2), 1), dict(shape=(8, 2))),
        (lambda: normal(pm.Normal("mu", shape=2), 1), dict(shape=(3, 1, 4, 2))),
        (lambda: normal(pm.Normal("mu", shape=(4, 2)), 1), {}),
        (lambda: normal(pm.Normal("mu", dims=("group", "k")), 1), dict(dims=("group", "k"))),
        (lambda: normal(pmd.Normal("mu", dims="k").values, 1), dict(dims=("group", "k"))),
        (lambda: pm.MvNormal.dist(pm.Normal("mu", shape=2), np.eye(2)), dict(dims=("group", "k"))),
        (lambda: fp.FATSO.dist(ratio=2, scale=pm.HalfNormal("s", shape=4), shape=(4, 2)), {}),
        (pm.Flat.dist, dict(dims=("group", "k"))),
        (lambda: pm.CustomDist.dist(logp=lambda x: -pt.abs(x)), dict(shape=(4, 2))),
    ],
)
@pytest.mark.filterwarnings("ignore:With joint=True")
def test_a_batch_has_a_starting_point_without_being_drawn(base, options):
    with pm.Model(coords={"group": range(4), "k": ["x0", "x1"]}) as model:
        b = fp.Constrained("b", base(), "x0 >= x1 + 1", joint=True, **options)
        pm.Normal("below", b, 1)
    logp = model.compile_logp(mode=INTERPRETED)
    assert np.isfinite(logp(model.initial_point()))


def test_a_batch_must_fit_the_bases():
    with pytest.raises(ValueError, match=r"batch shape \(4,\)"):
        fp.Constrained.dist(normal(np.zeros((4, 1))), "x0 >= x1", shape=2)


def test_integer_labels_are_not_read_as_positions():
    with pm.Model(coords={"lag": [1, 2, 3, 4]}), pytest.raises(ValueError, match="position"):
        fp.Constrained("b", normal(), c.nonnegative([1, 2]), dims="lag")


def test_names_cannot_contradict_the_coords():
    with pm.Model(coords={"channel": ["tv", "radio"]}):
        for names in (["radio", "tv"], ["Radio", "TV"], ["radio", "web"]):
            with pytest.raises(ValueError, match="other positions"):
                fp.Constrained("b", normal(), c.increasing(), names=names, dims="channel")
        for names in ("ab", {"a", "b"}):
            with pytest.raises(TypeError, match="names must be a list"):
                fp.Constrained("b", normal(), "a >= 0", names=names, dims="channel")
        b = fp.Constrained("b", normal(), "r >= 0", names=["t", "r"], dims="channel")
    assert (draw(b, 100).min(0) >= 0).tolist() == [False, True]


@pytest.mark.parametrize("keyword", ["df", "sigma", "size", "lower", "rng"])
@pytest.mark.parametrize(
    "make",
    [
        lambda **extra: fp.FATSO.dist(ratio=2, scale=1, **extra),
        lambda **extra: fp.FATSO("b", ratio=2, scale=1, dims="k", **extra),
        lambda **extra: fp.Constrained.dist(normal(), "x0 >= 0", shape=2, **extra),
        lambda **extra: fp.Constrained("b", normal(), "x0 >= 0", dims="k", **extra),
        lambda **extra: Factory(fp.FATSO, ratio=2, scale=1, dims="k", **extra).create_variable("b"),
        lambda **extra: Factory(fp.Constrained, normal(), "x0 >= 0")("b", dims="k", **extra),
    ],
)
def test_an_unknown_keyword_is_not_dropped(make, keyword):
    with pm.Model(coords={"k": ["x0", "x1"]}), pytest.raises(TypeError, match=keyword):
        make(**{keyword: 3})


def test_an_unknown_keyword_beside_a_shape():
    with pytest.raises(TypeError, match="'df'.*nu"):
        fp.FATSO.dist(ratio=2, scale=1, shape=3, df=3)
