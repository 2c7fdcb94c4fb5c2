"""`Constrained` in users' own models. Cases share a model, since each model is compiled."""

import cvxpy as cp
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm.distributions.graph import INTERPRETED
from tests.kit.checks import assert_mean, assert_same_moments, gradients_per_sample, nuts
from tests.kit.examples import LARGE_SETS

NAMES = ["b1", "b2", "b3", "b4"]
UNIT = c.bounds(lower=0, upper=1)
normal, flat = pm.Normal.dist, pm.Flat.dist
# name: base, rules, means, and the rounding of those means
KNOWN = {
    "signs_and_sum": (
        normal,
        ["b1 >= 0", "b3 <= 0", "b1 + b2 + b3 >= 0"],
        [1.01, 0.61, -0.58],
        0.005,
    ),
    "more_faces": (flat, [UNIT, "b1 + b2 <= 1.5"], [19 / 42] * 2, 0),
    "order": (normal, c.increasing(), [-0.846, 0, 0.846], 5e-4),
    "ordered_and_bounded": (flat, [c.increasing(), c.bounds(lower=0, upper=2)], [0.5, 1, 1.5], 0),
    "sum": (normal, c.total(equals=1), [0.25] * 4, 0),
    "hidden": (flat, [UNIT, "b1 + b2 >= 2"], [1, 1, 0.5], 1e-12),
    "hidden_twice": (flat, [UNIT, "b1 + b2 >= 2", "b1 + b2 >= 2"], [1, 1, 0.5], 1e-12),
    "point": (normal, ["b1 == 2", "b1 + b2 == 5"], [2, 3], 1e-12),
    "own_support": (pm.HalfNormal.dist, "b1 <= b2", np.array([2**0.5 - 1, 1]) * 2 / np.pi**0.5, 0),
    "units": (flat, [c.nonnegative(), "1e6*b1 + 1e-6*b2 <= 3"], [1e-6, 1e6], 0),
}


def known_model(names):
    with pm.Model() as model:
        for name in names:
            base, rules, means, _ = KNOWN[name]
            fp.Constrained(name, base(), rules, names=NAMES[: len(means)])
    return model


def assert_known(model, draws):
    for rv in model.free_RVs:
        assert_mean(draws[rv.name], *KNOWN[rv.name][2:])
        assert rv.owner.op.law.rules.contains(np.asarray(draws[rv.name]), 1e-9).all()


def test_known_answers():
    model = known_model(KNOWN)
    posterior = nuts(model, 4000).posterior
    assert_known(model, posterior)
    deviations = posterior["sum"] - 0.25
    assert_mean(deviations**2, [0.75] * 4)
    assert_mean(deviations[..., 0] * deviations[..., 1], -0.25)
    assert_mean((posterior["hidden"][..., 2] - 0.5) ** 2, 1 / 12)


@pytest.mark.smoke
@pytest.mark.parametrize(
    "options", [dict(nuts_sampler="pymc", cores=1), dict(backend="jax")], ids=["pymc", "jax"]
)
@pytest.mark.slow
def test_other_samplers(options):
    model = known_model(["signs_and_sum", "more_faces"])
    assert_known(model, nuts(model, **options).posterior)


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(
            ["signs_and_sum", "more_faces", "order", "ordered_and_bounded", "own_support"],
            marks=pytest.mark.smoke,
            id="exact",
        ),
        pytest.param(["sum"], id="conditioned"),
        pytest.param(
            ["hidden", "hidden_twice", "point", "units"], marks=pytest.mark.slow, id="chains"
        ),
    ],
)
def test_forward_draws_follow_the_density(names):
    model = known_model(names)
    prior = pm.sample_prior_predictive(1500, model, random_seed=0).prior
    assert_known(model, {name: prior[name].to_numpy()[0] for name in names})


@pytest.mark.slow
def test_random_parameters_keep_their_priors():
    with pm.Model() as model:
        mu, joint_mu, centre = (pm.Normal(name) for name in ("mu", "joint_mu", "centre"))
        fp.Constrained("b", normal(mu, 1), "x0 >= 0", shape=1)
        fp.Constrained("joint", normal(joint_mu, 1), "x0 >= 0", shape=1, joint=True)
        fp.Constrained("box", normal(centre, 1), ["-1 <= x0 <= 2", "x1 <= 0"], shape=3)
        scale, excess = pm.LogNormal("scale", 0, 0.3), pm.LogNormal("excess", 0, 0.3)
        fp.Constrained("cone", pm.Laplace.dist(0, scale), [c.total(equals=0), "x0 >= x1"], shape=3)
        fp.Constrained("signs", fp.FATSO.dist(m=1 + excess, scale=scale), c.nonnegative(), shape=3)
        fp.Constrained("order", normal(centre, scale), c.decreasing(), shape=3)
    posterior = nuts(model, 4000, target_accept=0.9).posterior
    for draws, mean, sd in [
        (posterior["mu"], 0, 1),
        (posterior["centre"], 0, 1),
        *((np.log(posterior[n]), 0, 0.3) for n in ("scale", "excess")),
    ]:
        assert_mean(draws, mean)
        assert_mean(draws**2, sd**2)
    assert_mean(posterior["joint_mu"], 0.564, 1e-3)
    names = ["b", "box", "signs", "order"]
    for name, forward in zip(
        names, pm.draw([model[name] for name in names], 3000, random_seed=0), strict=True
    ):
        assert_same_moments(posterior[name], forward)
    with pytest.raises(ValueError, match="forward draws would be wrong"):
        pm.draw(model["joint"])


def test_a_cone_under_a_random_scale_draws_at_that_scale():
    with pm.Model():
        scale = pm.LogNormal("scale", 0, 2)
        b = fp.Constrained("b", normal(0, scale), "x0 + x1 >= 0", shape=2)
    scales, draws = pm.draw([scale, b], 1000, random_seed=0)
    assert stats.kstest(draws.sum(1) / scales, stats.halfnorm(scale=2**0.5).cdf).pvalue > 1e-4


def test_an_unknown_normaliser_is_refused():
    message = r"depends on 'mu'.*'x0 \+ x1 >= 1', 'x0 >= 0'.*fp.project.*joint=True"
    with pm.Model(), pytest.raises(ValueError, match=message):
        fp.Constrained("b", normal(pm.Normal("mu"), 1), ["x0 + x1 >= 1", "x0 >= 0"], shape=2)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "polytope")) for n in LARGE_SETS]
)
def test_general_polyhedra_sample_cleanly(name):
    p, rules = LARGE_SETS[name]
    with pm.Model() as model:
        fp.Constrained("b", normal(), rules, shape=p)
    assert gradients_per_sample(nuts(model, 1000), "b") <= 30


ROWS = 200_000


def pressed(name):
    """Return a model whose data lie outside a large set, and those data."""
    p, rules = LARGE_SETS[name]
    # The stream that made the polytope would aim the data at its first face, and at no other.
    data = np.random.default_rng(1 if name == "polytope" else 0).normal(size=p)
    with pm.Model() as model:
        b = fp.Constrained("b", normal(), rules, shape=p)
        pm.Normal("mean_of_rows", b, ROWS**-0.5, observed=data)
    return model, data


def pressed_draws(A, limits, data):
    """Draw that posterior exactly, where the faces that bind have independent rows.

    About the mode it is exponential in their slacks and normal along them, times a factor below 1.
    """
    rng, precision, v = np.random.default_rng(0), ROWS + 1, cp.Variable(len(data))
    centre, faces = data * ROWS / precision, A @ v <= limits
    cp.Problem(cp.Minimize(cp.sum_squares(v - centre)), [faces]).solve("CLARABEL")
    binding = faces.dual_value > 1e-6
    inverse = np.linalg.pinv(A[binding])
    mode = centre - inverse @ (A[binding] @ centre - limits[binding])
    rates = precision * (centre - mode) @ inverse
    across = -rng.exponential(1 / rates, (100_000, len(rates))) @ inverse.T
    along = rng.normal(0, precision**-0.5, across.shape)
    draws = mode + across + along - along @ inverse @ A[binding]
    kept = rng.random(len(draws)) < np.exp(-precision * (across**2).sum(1) / 2)
    return draws[kept & (draws @ A.T <= limits).all(1)], binding


def assert_pressed_draws_are_right(model, data, draws):
    rules = model["b"].owner.op.law.rules
    A = rules.A.toarray()
    exact, binding = pressed_draws(A, rules.b, data)
    assert_same_moments(draws - exact.mean(0), exact - exact.mean(0))
    for row, limit in zip(A[binding], rules.b[binding], strict=True):
        # Unscaled, their squares would be within the rounding that the comparison allows.
        slacks = ROWS * (limit - (draws * row).sum("b_dim_0")), ROWS * (limit - exact @ row)
        assert_same_moments(*slacks)


@pytest.mark.slow
@pytest.mark.parametrize("name", LARGE_SETS)
def test_no_divergences_when_data_press_against_the_faces(name):
    model, data = pressed(name)
    draws, mode = nuts(model, 500).posterior["b"], fp.find_map(model)["b"]
    assert (model["b"].owner.op.law.rules.margins(mode) < 1e-12).sum() >= 5
    np.testing.assert_allclose(draws.mean(("chain", "draw")), mode, atol=0.01)
    if name == "polytope":
        assert_pressed_draws_are_right(model, data, draws)


@pytest.mark.slow
def test_low_rank_adaptation_makes_the_pressed_polytope_cheap():
    model, data = pressed("polytope")
    idata = pm.sample(
        500, chains=2, model=model, random_seed=1, quiet=True, nuts={"adaptation": "low_rank"}
    )
    assert not idata.sample_stats["diverging"].any() and gradients_per_sample(idata, "b") <= 30
    assert_pressed_draws_are_right(model, data, idata.posterior["b"])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, dict(backend="jax")], ids=["numba", "jax"])
def test_curved_sets_and_batches_match_rejection_sampling(options):
    with pm.Model() as model:
        variables = [
            fp.Constrained("ball", pm.StudentT.dist(4, mu=0.5), c.l1_ball(1.5), shape=3),
            fp.Constrained(
                "cone", normal(), c.positive_semidefinite([["x0", "x1"], ["x1", "x2"]]), shape=3
            ),
            fp.Constrained(
                "bowl",
                pm.MvNormal.dist([0, 0], [[1, 0.5], [0.5, 1]]),
                c.nonlinear(lambda b: b[0] ** 2 - b[1], convex=True),
            ),
            fp.Constrained(
                "batch",
                normal([[0.0], [1.0]]),
                c.linear(np.r_[np.eye(2), -np.ones((1, 2))], upper=1),
                shape=(2, 2),
            ),
        ]
    posterior = nuts(model, 3000, **options).posterior
    for rv, forward in zip(variables, pm.draw(variables, 3000, random_seed=0), strict=True):
        assert_same_moments(posterior[rv.name], forward)


@pytest.mark.slow
def test_a_set_that_is_not_convex():
    with pm.Model() as model, pytest.warns(UserWarning, match=r"pm\.Slice"):
        b = fp.Constrained(
            "b", normal(), c.nonlinear(lambda b: 1 - (b**2).sum(), convex=False), shape=2
        )
    idata = pm.sample(
        3000, step=pm.Slice(model=model), model=model, cores=1, random_seed=0, quiet=True
    )
    assert_mean((idata.posterior["b"] ** 2).sum("b_dim_0"), 3)
    assert_mean((pm.draw(b, 2000, random_seed=0) ** 2).sum(1), 3)


@pytest.mark.slow
def test_the_marketing_job():
    rng = np.random.default_rng(0)
    names = ["tv", "radio", "web", "mail", "print", "social", "price"]
    X = (rng.normal(size=(104, 7)) + rng.normal(size=(104, 1))) / 2**0.5 * np.geomspace(0.2, 3, 7)
    y = X @ [0.2, 0.15, 0.1, 0.05, 0, 0.05, -0.05] + rng.normal(size=104) / 2
    rules = [c.nonnegative(names[:6]), c.total(names[:6], upper=0.6), "tv >= radio", "price <= 0"]
    with pm.Model(coords={"channel": names}) as model:
        beta = fp.Constrained("beta", normal(), rules, dims="channel")
        pm.Normal("y", X @ beta, 0.5, observed=y)
    covariance = np.linalg.inv(X.T @ X * 4 + np.eye(7))
    b = rng.multivariate_normal(covariance @ X.T @ y * 4, covariance, 10**6)
    kept = (b[:, :6] >= 0).all(1) & (b[:, :6].sum(1) <= 0.6) & (b[:, 0] >= b[:, 1]) & (b[:, 6] <= 0)
    assert_same_moments(nuts(model).posterior["beta"], b[kept])

    v = cp.Variable(7)
    limits = [v[:6] >= 0, cp.sum(v[:6]) <= 0.6, v[0] >= v[1], v[6] <= 0]
    cp.Problem(cp.Minimize(4 * cp.sum_squares(y - X @ v) + cp.sum_squares(v)), limits).solve(
        "CLARABEL"
    )
    np.testing.assert_allclose(fp.find_map(model)["beta"], v.value, atol=1e-6)


def test_logp_draws_and_printing():
    dist = fp.Constrained.dist(normal(), ["a <= b", "a + b == 1"], names=["a", "b"])
    logp = pm.logp(dist, [[0, 1.0], [1, 0], [0, 2]]).eval(mode=INTERPRETED)
    assert logp.tolist() == [pytest.approx(stats.norm.logpdf([0, 1]).sum()), -np.inf, -np.inf]
    with pm.Model(coords={"group": range(4), "k": ["a", "b"]}) as model:
        mu = pm.Data("mu", 0.0)
        b = fp.Constrained("b", normal(mu, 1), "a + 2*b >= 0", dims=("group", "k"))
        assert (pm.draw(b, random_seed=1) == pm.draw(b, random_seed=1)).all()
        pm.set_data({"mu": 50.0})
    assert pm.draw(b).shape == (4, 2) and pm.draw(b).min() > 40
    assert "b ~ Constrained[a + 2*b >= 0](Normal(" in model.str_repr()
    with pytest.raises(ValueError, match="improper"):
        pm.draw(fp.Constrained.dist(flat(), "x0 >= 0", shape=1))


@pytest.mark.parametrize(
    "dist, rules, options, message",
    [
        (pm.Poisson.dist(1), (), dict(shape=2), "continuous"),
        (normal(), "x0 >= 0", {}, "number of coefficients"),
        (normal([0, 0, 0]), "x0 >= 0", dict(shape=2), "agree"),
        (pm.HalfNormal.dist(), "x0 <= -1", dict(shape=2), "base distribution's support"),
        (normal(), "y >= 0", dict(shape=2), "Unknown coefficient 'y'"),
        (normal(), c.predictions(np.eye(2), upper=1), dict(shape=2), "needs a Regression"),
        (normal(), c.convex(), dict(shape=3000), "limited to 2,000"),
        (normal(), [c.l1_ball(1), "x0 + x1 >= 1"], dict(shape=2), "no interior"),
    ],
)
def test_bad_arguments(dist, rules, options, message):
    with pm.Model(), pytest.raises(ValueError, match=message):
        fp.Constrained("b", dist, rules, **options)
