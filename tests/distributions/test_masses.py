"""The sets whose mass `Constrained` knows under random parameters, and its draws from chains."""

import warnings

import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.replace import graph_replace
from scipy import integrate, linalg, stats

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm.distributions.graph import INTERPRETED, without_dims
from tests.distributions.test_bases import draw, log_density
from tests.kit.checks import assert_mean, assert_same_moments, nuts

normal, mvn = pm.Normal.dist, pm.MvNormal.dist
WEIGHTS, ZEROS = np.array([1.0, 2.0, 0.5]), np.zeros(3)
COV = np.array([[1.0, 0.5, 0.2], [0.5, 2.0, -0.3], [0.2, -0.3, 0.7]])
# Each is s times a fixed distribution.
SCALED = {
    "weights": lambda s: normal(0, s * WEIGHTS),
    "divided": lambda s: pm.Laplace.dist(0, WEIGHTS / (1 / s)),
    "data": lambda s: pm.StudentT.dist(9, sigma=pm.Data("w", WEIGHTS) * s),
    "deterministic": lambda s: normal(0, pm.Deterministic("sd", s * WEIGHTS)),
    "dims": lambda s: normal(0, (pmd.as_xtensor(s) * pmd.as_xtensor(WEIGHTS, dims=("k",))).values),
    "precision": lambda s: normal(0, tau=WEIGHTS / s**2),
    "cov": lambda s: mvn(ZEROS, cov=s**2 * COV),
    "chol": lambda s: mvn(ZEROS, chol=s * np.linalg.cholesky(COV)),
    "upper chol": lambda s: mvn(ZEROS, chol=s * np.linalg.cholesky(COV).T, lower=False),
    "tau": lambda s: mvn(0, tau=COV / s**2),
    "eye": lambda s: mvn(ZEROS, cov=s * s * pt.eye(3)),
    "diag": lambda s: mvn(ZEROS, cov=pt.diag((s * WEIGHTS) ** 2)),
    "student": lambda s: pm.MvStudentT.dist(9, mu=ZEROS, scale=s**2 * COV),
    "gamma": lambda s: pm.Gamma.dist(2, WEIGHTS / s),
    "inverse gamma": lambda s: pm.InverseGamma.dist(9, s),
    "weibull": lambda s: pm.Weibull.dist(2, s * WEIGHTS),
}
CONE = ["x0 + x1 >= x2", "2*x0 >= x1"]


@pytest.mark.parametrize("name", SCALED)
def test_a_scaled_base_on_a_cone(name):
    with pm.Model() as model:
        s = pm.LogNormal("s", 0, 0.3)
        base = SCALED[name](s)
        full = fp.Constrained.dist(base, CONE, shape=(500, 3))
        flat = fp.Constrained("b", base, [*CONE, "x0 == x2"], shape=3)
    # A density in two dimensions integrates to the same at every scale if it scales like this.
    logp, point = log_density(model, flat), np.array([1.0, 0.5, 1.0])
    assert logp(s=3, b=3 * point) == pytest.approx(logp(s=1, b=point) - 2 * np.log(3))

    s_value, ours = pm.draw([s, full], 2, random_seed=0, mode=INTERPRETED)
    with pm.Model():
        fixed = SCALED[name](pt.constant(1.0, dtype="float64"))
    free = change_dist_size(fixed, (20_000,) if fixed.owner.op.ndim_supp else (20_000, 3))
    b = draw(without_dims(free), 1)
    kept = b[(b[:, 0] + b[:, 1] >= b[:, 2]) & (2 * b[:, 0] >= b[:, 1])]
    assert_same_moments((ours / s_value[:, None, None]).reshape(-1, 3), kept)


def test_a_zero_sum_normal_has_already_lost_a_dimension():
    with pm.Model() as model:
        b = fp.Constrained("b", pm.ZeroSumNormal.dist(pm.HalfNormal("s"), shape=3), CONE)
    logp, point = log_density(model, b), np.array([1.0, 0.5, -1.5])
    assert logp(s=3, b=3 * point) == pytest.approx(logp(s=1, b=point) - 2 * np.log(3))


@pytest.mark.parametrize(
    "base",
    [
        lambda s: normal(0, s + WEIGHTS),
        lambda s: normal(0, s**WEIGHTS),
        lambda s: normal(0, pt.maximum(s * WEIGHTS, 1)),
        lambda s: normal(0, s * pm.HalfNormal("local", shape=3)),
        lambda s: normal(WEIGHTS, s * WEIGHTS),
        lambda s: mvn(ZEROS, cov=s * COV + np.eye(3)),
        lambda s: mvn(s, cov=s * COV),
        lambda s: mvn(ZEROS, cov=pt.diag(s + WEIGHTS)),
        lambda s: pm.MvStudentT.dist(s, mu=ZEROS, scale=s * COV),
    ],
)
def test_what_is_not_one_factor_is_refused(base):
    with pm.Model(), pytest.raises(ValueError, match="'s'.*fp.project"):
        fp.Constrained("b", base(pm.HalfNormal("s")), CONE, shape=3)


ROW = np.array([1.0, -2.0, 0.5])
SLABS = {
    "sum": ([c.total(equals=1)], np.ones((1, 3)), [1.0], None),
    "two equalities": (
        ["x0 + x1 == 1", "x2 == 2", "x0 + x1 + x2 == 3"],
        np.array([[1.0, 1, 0], [0, 0, 1]]),
        [1.0, 2.0],
        None,
    ),
    "hidden": (["x0 + x1 <= 1", "x0 + x1 >= 1"], np.array([[1.0, 1, 0]]), [1.0], None),
    "one inequality": ([c.linear(ROW, lower=1)], np.zeros((0, 3)), [], (1, np.inf)),
    "remote": ([c.linear(ROW, upper=-40)], np.zeros((0, 3)), [], (-np.inf, -40)),
    "both": ([c.total(equals=1), c.linear(ROW, -1, 2)], np.ones((1, 3)), [1.0], (-1, 2)),
}


def conditioned(mean, cov, E, f):
    gain = cov @ E.T @ np.linalg.inv(E @ cov @ E.T)
    return mean + gain @ (f - E @ mean), cov - gain @ E @ cov


@pytest.mark.parametrize("correlated", [False, True])
@pytest.mark.parametrize("name", SLABS)
def test_gaussians_under_equalities_and_one_inequality(name, correlated):
    rules, E, f, ends = SLABS[name]
    with pm.Model() as model:
        mu, sd = pm.Normal("mu", shape=3), pm.HalfNormal("sd", shape=3)
        base = mvn(mu, sd[:, None] * COV * sd) if correlated else normal(mu, sd)
        b = fp.Constrained("b", base, rules, shape=(4000, 3))
    logp, hull, gaps = log_density(model, b), linalg.null_space(E) if len(E) else np.eye(3), []
    for mean, sds in [(WEIGHTS, np.ones(3)), (-ROW, WEIGHTS)]:
        cov = np.outer(sds, sds) * (COV if correlated else np.eye(3))
        centre, spread = conditioned(mean, cov, E, f)
        given = {mu: pt.constant(mean), sd: pt.constant(sds)}
        draws = draw(graph_replace(b, given), 1)
        assert b.owner.op.law.rules.contains(draws).all()
        law = stats.multivariate_normal(centre @ hull, hull.T @ spread @ hull)
        expected, average = law.logpdf(draws @ hull), centre
        if ends is not None:
            m, s = ROW @ centre, np.sqrt(ROW @ spread @ ROW)
            cut = stats.truncnorm((ends[0] - m) / s, (ends[1] - m) / s, m, s)
            expected += cut.logpdf(draws @ ROW) - stats.norm(m, s).logpdf(draws @ ROW)
            assert stats.kstest(draws @ ROW, cut.cdf).pvalue > 1e-4
            slope = spread @ ROW / s**2
            average = centre + slope * (cut.mean() - m)
            spread = spread + np.outer(slope, slope) * (cut.var() - s**2)
        assert_mean(draws, average)
        assert_mean((draws - average) ** 2, np.diag(spread))
        gaps.append(logp(mu=mean, sd=sds, b=draws) - expected)
    # The density leaves out a constant, which is the same at all values of the parameters.
    assert np.ptp(gaps) < 1e-8


@pytest.mark.slow
@pytest.mark.smoke
def test_known_masses_keep_the_hyperpriors_under_nuts():
    with pm.Model() as model:
        mu, s = pm.Normal("mu", shape=3), pm.LogNormal("s", 0, 0.3)
        fp.Constrained("sum", normal(mu, s), c.total(equals=1), shape=(2, 3))
        fp.Constrained("one", normal(mu, s), "x0 >= x1", shape=(2, 3))
        fp.Constrained("both", mvn(mu, s**2 * COV), SLABS["both"][0])
        fp.Constrained("cone", mvn(ZEROS, s**2 * COV), CONE)
    posterior = nuts(model, 3000, target_accept=0.95, cores=1).posterior
    for draws, sd in [(posterior["mu"], 1), (np.log(posterior["s"]), 0.3)]:
        assert_mean(draws, 0)
        assert_mean(draws**2, sd**2)
    prior = pm.sample_prior_predictive(3000, model, random_seed=0).prior
    for name in ("sum", "one", "both", "cone"):
        assert_same_moments(posterior[name], prior[name].to_numpy()[0])


def test_a_joint_batch_warns_only_where_it_moves_the_prior():
    with pm.Model(coords={"region": range(8), "k": range(3)}):
        base, dims = normal(pm.Normal("mu", shape=3), pm.HalfNormal("tau")), ("region", "k")
        with pytest.warns(UserWarning, match="8 members.*'tau'.*fp.project"):
            fp.Constrained("pooled", base, c.increasing(), joint=True, dims=dims)
        with warnings.catch_warnings(action="error"):
            fp.Constrained("alone", base, c.increasing(), joint=True, dims="k")
            fp.Constrained("fixed", normal(), c.increasing(), joint=True, dims=dims)


def test_a_printed_model_shows_the_rules():
    with pm.Model(coords={"k": ["tv_1", "a~$}b"]}) as model:
        fp.Constrained("b", pm.HalfNormal.dist(), ["tv_1 >= `a~$}b`", c.total(upper=2)], dims="k")
    assert "Constrained[tv_1 >= `a-$}b`; total(upper=2)](HalfNormal(" in model.str_repr()
    assert r"[\text{tv\_1 >= `a   b`; total(upper=2)}]" in model.str_repr("latex")


@pytest.mark.parametrize("doses", [[0, 1, 10], [10.0, 0.0, 1.0]])
def test_numeric_coords_are_the_positions_of_a_curvature(doses):
    line = 2.0 * np.array(doses)
    with pm.Model(coords={"dose": doses}):
        for rule, names in [(c.convex(), None), (c.concave(), None), (c.concave(), list("abc"))]:
            b = fp.Constrained.dist(normal(), rule, names=names, coords=doses)
            assert abs(b.owner.op.law.rules.margins(line)) < 1e-12
        b = fp.Constrained("b", normal(), c.concave(), dims="dose")
        projected = fp.project(normal(size=(50, 3)), c.concave(), dims="dose", softness=0.1)
    for variable, count in [(b, 50), (projected, 1)]:
        values = draw(variable, count)[:, np.argsort(doses)]
        assert (np.diff(np.diff(values) / [1, 9]) <= 0).all()
        assert (np.diff(values, 2) > 0).any()  # which even spacing would forbid


def test_dates_are_positions_too():
    days = pd.to_datetime(["2024-01-01", "2024-01-02", "2024-01-11"])
    for coords in (days, days.to_numpy(), days.date):
        with pm.Model(coords={"day": coords}):
            b = fp.Constrained("b", normal(), c.concave(), dims="day")
        assert abs(b.owner.op.law.rules.margins(np.array([0, 1, 10.0]))) < 1e-12


@pytest.mark.slow
@pytest.mark.smoke
def test_draws_from_a_chain_follow_the_seed_and_the_density():
    b = fp.Constrained.dist(pm.Logistic.dist(), c.total(equals=3), shape=(1000, 2))
    with warnings.catch_warnings(action="error", category=fp.ConvergenceWarning):
        first, second, again = (pm.draw(b, random_seed=s, mode=INTERPRETED) for s in (1, 2, 1))
    assert (first == again).all() and len(np.union1d(first[:, 0], second[:, 0])) >= 1995
    grid = np.linspace(-20, 23, 5000)
    density = stats.logistic.pdf(grid) * stats.logistic.pdf(3 - grid)
    cdf = integrate.cumulative_simpson(density, x=grid, initial=0)
    assert stats.kstest(first[:, 0], lambda x: np.interp(x, grid, cdf / cdf[-1])).pvalue > 1e-4


@pytest.mark.slow
def test_a_chain_that_misses_a_mode_warns():
    apart = pm.NormalMixture.dist([0.5, 0.5], [-5, 5], sigma=0.1)
    b = fp.Constrained.dist(apart, c.total(equals=0), shape=3)
    with pytest.warns(fp.ConvergenceWarning, match=r"prior draws under 'total\(equals=0\)'"):
        pm.draw(b, random_seed=0)


@pytest.mark.slow
def test_a_chain_under_heavy_tails_matches_importance_sampling():
    b = fp.Constrained.dist(pm.StudentT.dist(0.1), c.total(equals=0), shape=(1000, 3))
    levels = np.array([0.1, 0.5, 3.0])
    below = np.abs(pm.draw(b, random_seed=0)[:, :1]) < levels
    pair = stats.t(0.1).rvs((10**6, 2), random_state=0)
    expected = np.average(np.abs(pair[:, :1]) < levels, 0, stats.t(0.1).pdf(pair.sum(1)))
    assert_mean(1.0 * below, expected)
