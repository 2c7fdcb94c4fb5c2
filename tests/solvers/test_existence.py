"""Modes that are not unique or do not exist, improper posteriors, and separated data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import families, priors
from fatso_pm.errors import NoModeError
from fatso_pm.solvers.existence import require_proper

arrays = fp.Regression.from_arrays
FLAT = priors.flat()
COPIES = "'x0', 'x1' are collinear"
PSD = c.positive_semidefinite([["x0", "x2"], ["x2", "x1"]])
N = 40


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def copies():
    """Two copies of a column that matters, and a third column."""
    X = noise(N, 3)
    X[:, 1] = X[:, 0]
    return X, 2 * X[:, 0] + noise(N, seed=1)


def silent_level(name):
    """A dummy ``x0`` whose rows all fit better as its coefficient falls, and the family."""
    X = np.c_[np.arange(N) < 6, noise(N)]
    events = (np.arange(N) % 2 == 0) & (X[:, 0] == 0)
    if name == "cox":
        return X, np.exp(noise(N, seed=1)), families.cox(events)
    if name == "poisson":
        return X, 3 * events, name
    return X, ~events if name == "log_complement" else events, families.binomial(link=name)


SEPARABLE = ["logit", "probit", "cloglog", "log_complement", "poisson", "cox"]


def proper(X, y, prior=FLAT, raw_intercept=False, **options):
    problem = arrays(X, y, prior=prior, **options)._problem
    require_proper(problem, raw_intercept)


@pytest.mark.parametrize("family", ["gaussian", "quantile"])
@pytest.mark.parametrize(
    "options",
    [
        dict(prior=FLAT, constraints="x0 >= 0"),
        dict(prior=FLAT, constraints="x1 >= 0"),
        dict(prior=FLAT, constraints=c.nonnegative()),
        dict(prior=FLAT, constraints="x0 <= x1"),
        dict(prior=FLAT, constraints=c.l1_ball(50)),
        dict(prior=priors.lasso(bound=50)),
        dict(prior=priors.lasso(k=1), unpenalized=["x0", "x1"]),
    ],
)
def test_copies_that_nothing_tells_apart_are_refused(family, options):
    with pytest.raises(NoModeError, match=COPIES):
        arrays(*copies(), family=family, **options).find_map()


def test_copies_that_rules_tell_apart_have_a_mode():
    X, y = copies()
    fit = arrays(X, -y, prior=FLAT, constraints=c.nonnegative(["x0", "x1"])).find_map()
    assert (fit.coef[["x0", "x1"]] == 0).all()
    fit = arrays(X, y, prior=FLAT, constraints=["x0 <= x1", "x1 <= x0"]).find_map()
    assert_allclose(fit.coef[["x0", "x1"]], np.linalg.lstsq(np.c_[X, X[:, 0] ** 0], y)[0][:2])


@pytest.mark.parametrize("prior", [priors.lasso(k=1), priors.lasso(bound=0.5)])
def test_a_lasso_on_copies_returns_one_optimum(prior):
    X, y = copies()
    right = arrays(X[:, 1:], y, prior=prior).find_map().predict()
    assert_allclose(arrays(X, y, prior=prior).find_map().predict(), right)


@pytest.mark.parametrize("seed", range(5))
def test_a_bound_on_wide_data_must_bind(seed):
    X, y = noise(10, 30, seed=seed), noise(10, seed=seed + 10)
    end = arrays(X, y, prior=priors.lasso()).path().coef.iloc[-1]
    least = np.abs(end) @ X.std(0)
    assert_allclose(arrays(X, y, prior=priors.lasso(bound=least)).find_map().coef, end, atol=1e-8)
    for factor in (1.01, 1.2, 100):
        with pytest.raises(NoModeError, match="cannot be estimated from 10 rows.*'x"):
            arrays(X, y, prior=priors.lasso(bound=factor * least)).find_map()


def test_signs_alone_can_identify_wide_data():
    X, y = np.abs(noise(10, 30)), noise(10, seed=1)
    fit = arrays(X, y, prior=FLAT, constraints=c.nonnegative(), intercept=False).find_map()
    assert_allclose(fit.coef, optimize.nnls(X, y)[0], atol=1e-10)


@pytest.mark.parametrize("how", ["mode", "exact path", "grid", "posterior"])
def test_a_pure_fused_lasso_on_shares(how):
    """Shares sum to 1, so raising every coefficient alike only moves the intercept."""
    X, y = np.random.default_rng(0).dirichlet(np.ones(4), N), noise(N)
    reg = arrays(X, y, prior=priors.fused_lasso(l1_ratio=0, k=1))
    with pytest.raises(NoModeError, match="'x3'.* are collinear"):
        if how == "mode":
            reg.find_map()
        elif how == "posterior":
            proper(X, y, priors.fused_lasso(l1_ratio=0, k=1))
        else:
            reg.path(exact=how == "exact path")


@pytest.mark.parametrize("values", [None, [0], [0, 1], [1, 0, 2]])
def test_paths_check_every_mode(values):
    X, y = copies()
    with pytest.raises(NoModeError, match=COPIES):
        unpenalized = ["x0", "x1"] if values is None else []
        arrays(X, y, prior=priors.lasso(), unpenalized=unpenalized).path(values=values)


def test_a_path_is_checked_before_its_weakest_end():
    """With the third column in the model, both copies press on zero; before that, they do not."""
    x, z = noise(2, N)
    X, y = np.c_[x, x, x + z / 2], x + z + noise(N, seed=1) / 10
    copied = ["x0", "x1"]
    reg = arrays(X, y, prior=priors.lasso(), unpenalized=copied, constraints=c.nonnegative(copied))
    assert (reg.path(values=[0.01]).coef[copied] == 0).all(axis=None)
    with pytest.raises(NoModeError, match=COPIES):
        reg.path(values=[100, 0.01])


@pytest.mark.parametrize("name", SEPARABLE)
def test_separation_is_refused(name):
    X, y, family = silent_level(name)
    for rule in (None, "x0 <= 0", "x0 <= x1"):
        with pytest.raises(NoModeError, match="separated along 'x0'"):
            arrays(X, y, family=family, prior=FLAT, constraints=rule).find_map()
    with pytest.raises(NoModeError, match="separated along 'x0'"):
        arrays(X, y, family=family, prior=priors.lasso()).path(values=[1, 0])


@pytest.mark.parametrize("name", SEPARABLE)
@pytest.mark.parametrize("end", [20, 100, 5000])
def test_a_separated_coefficient_reaches_its_bound(name, end):
    X, y, family = silent_level(name)
    for rule in (f"x0 >= -{end}", c.l1_ball(end, ["x0"])):
        fit = arrays(X, y, family=family, prior=FLAT, constraints=rule).find_map()
        assert_allclose(fit.coef["x0"], -end, rtol=1e-12)
        assert fit.binding


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
@pytest.mark.parametrize("bound", [10, 100, 1000])
def test_separated_data_have_a_mode_under_a_bound(link, bound):
    X = noise(20, 2)
    X[:, 0] += np.sign(X[:, 0])
    y, family = X[:, 0] > 0, families.binomial(link=link)
    fit = arrays(X, y, family=family, prior=priors.lasso(bound=bound)).find_map()
    assert ((fit.predict() > 0.5) == y).all()
    assert_allclose(np.abs(fit.coef) @ X.std(0), bound)


def test_the_mode_of_separated_data_minimises_a_loss_below_rounding():
    X = noise(20, 2)
    X[:, 0] += np.sign(X[:, 0])
    side, box = np.sign(X[:, 0]), c.bounds(lower=-200, upper=200)
    fit = arrays(X, side > 0, family="binomial", prior=FLAT, constraints=box).find_map()
    right = optimize.minimize(
        lambda b: special.logsumexp(-side * (200 * X[:, 0] + b[0] * X[:, 1] + b[1])),
        np.zeros(2),
        method="Nelder-Mead",
        options={"xatol": 1e-9, "fatol": 1e-14},
    ).x
    assert_allclose([*fit.coef, fit.intercept], [200, *right], atol=1e-5)


def test_two_separated_levels_each_reach_their_bound():
    X = np.eye(3)[np.arange(N) % 3, :2]
    y = (X.sum(1) == 0) * np.arange(N)
    rules = ["x0 >= -50", "x1 >= -300"]
    fit = arrays(X, y, family="poisson", prior=FLAT, constraints=rules).find_map()
    assert fit.coef.tolist() == [-50, -300]


@pytest.mark.parametrize("rule", [None, "x0 >= 0", "x1 >= 0", "x0 <= x1", "x0 + x1 == 1"])
@pytest.mark.parametrize("prior", [FLAT, priors.lasso(k=0)])
def test_a_flat_prior_on_two_copies_of_a_column_is_improper(rule, prior):
    with pytest.raises(NoModeError, match=COPIES):
        proper(*copies(), prior, constraints=rule)


@pytest.mark.parametrize(
    "options",
    [
        dict(constraints=c.nonnegative(["x0", "x1"])),
        dict(constraints="-1 <= x0 <= 1"),
        dict(constraints="x0 == x1"),
        dict(constraints=c.l1_ball(3, ["x1"])),
        dict(constraints=PSD),
        dict(constraints=c.nonlinear(lambda b: b[0] ** 2 - b[1], convex=True)),
        dict(unpenalized="x0"),
        dict(prior=priors.fused_lasso(l1_ratio=0, k=1)),
        dict(prior=priors.ridge(k=1)),
    ],
)
def test_what_makes_copies_proper(options):
    proper(*copies(), **options)


@pytest.mark.parametrize(
    "rule", [PSD, c.nonlinear(lambda b: (b[0] - b[1]) ** 2 - b[1], convex=True)]
)
def test_a_curved_rule_that_leaves_one_ray_open(rule):
    X, y = copies()
    with pytest.raises(NoModeError, match=COPIES):
        proper(X * [1, -1, 1], y, constraints=rule)


@pytest.mark.parametrize("name", SEPARABLE)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_separation_makes_a_flat_posterior_improper(name, form):
    X, y, family = silent_level(name)
    with pytest.raises(NoModeError, match="separated along 'x0'"):
        proper(form(X), y, family=family, raw_intercept=True)
    proper(form(X), y, family=family, raw_intercept=True, constraints="x0 >= -3")
    proper(form(X[:, 1:]), y, family=family, raw_intercept=True)


def test_the_intercepts_prior_holds_it_where_it_is_stated():
    dummies, y = np.eye(3)[np.arange(N) % 3], noise(N)
    with pytest.raises(NoModeError, match="collinear"):
        proper(dummies, y)
    proper(dummies, y, raw_intercept=True)
    with pytest.raises(NoModeError, match="collinear"):
        proper(dummies, y, family=families.cox(np.ones(N)))


def test_cox_cannot_see_rows_censored_before_the_first_event():
    X, time = np.c_[np.arange(N) < 3, noise(N)], np.arange(1.0, N + 1)
    with pytest.raises(NoModeError, match="does not depend on .* 'x0'"):
        proper(X, time, family=families.cox(time > 3))


@pytest.mark.parametrize("seed", range(20))
def test_separation_agrees_with_one_linear_program_over_all_pairs(seed):
    rng = np.random.default_rng(seed)
    X, time = rng.normal(size=(9, 4)), rng.integers(1, 8, 9)
    event = np.arange(9) < 3
    pairs = np.vstack([X[i] - X[time >= time[i]] for i in np.flatnonzero(event)])
    gain = -optimize.linprog(-pairs.sum(0), -pairs, np.zeros(len(pairs)), bounds=(-1, 1)).fun
    if gain > 1e-6 or np.linalg.matrix_rank(pairs) < 4:
        with pytest.raises(NoModeError):
            proper(X, time, family=families.cox(event))
    else:
        proper(X, time, family=families.cox(event))
