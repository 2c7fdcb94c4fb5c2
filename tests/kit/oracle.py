"""Independent answers, from cvxpy."""

import warnings
from pathlib import Path

import cvxpy as cp
import numpy as np
import pandas as pd

import fatso_pm as fp

DATA = Path(__file__).parents[2] / "data"


def load(name):
    return pd.read_csv(DATA / f"{name}.csv")


def simulate(n, p, seed=0, correlation=0.5, noise=1.0):
    """Correlated columns with unequal means and scales, and three true effects."""
    rng = np.random.default_rng(seed)
    Z = rng.normal(size=(n, p)) + np.sqrt(correlation / (1 - correlation)) * rng.normal(size=(n, 1))
    y = 1 + Z[:, :3] @ np.array([1.5, -1.0, 0.5])[:p] + noise * rng.normal(size=n)
    return Z * rng.uniform(0.5, 3, p) + rng.normal(size=p), y


def penalty(prior, b, scale):
    """Return the penalty on ``scale * b`` as a cvxpy expression, and the constraints it needs."""
    u, p = cp.multiply(scale, b), b.size
    if prior.name == "fatso":
        M = prior.ratio or np.sqrt(1 + p * (prior.m**2 - 1) / 2)
        t = cp.Variable(nonneg=True)
        inside = ((M - 1) * cp.quad_over_lin(u, t) + 2 * cp.norm1(u)) / (M + 1) <= t
        return (M**2 - 1 + p) / (M - 1) ** 2 * cp.square(t), [inside]
    if prior.name == "lasso":
        size = cp.norm1(u if prior.weights is None else cp.multiply(prior.weights, u))
        return size, [] if prior.bound is None else [size <= prior.bound]
    if prior.name == "fused_lasso":
        return prior.l1_ratio * cp.norm1(u) + (1 - prior.l1_ratio) * cp.norm1(cp.diff(b)), []
    share = getattr(prior, "l1_ratio", 0.0)
    return share * cp.norm1(u) + (1 - share) * cp.sum_squares(u) / 2, []


def solve(X, y, prior, rules=lambda b, b0: [], loss=None, scale=None, intercept=True):
    """Return cvxpy's coefficients, intercept and solved problem, in the user's units."""
    b, b0 = cp.Variable(X.shape[1]), cp.Variable()
    term, needs = penalty(prior, b, X.std(0) if scale is None else scale)
    eta = X @ b + b0
    objective = (cp.sum_squares(y - eta) / 2 if loss is None else loss(eta)) + (prior.k or 0) * term
    problem = cp.Problem(cp.Minimize(objective), needs + rules(b, b0) + [b0 == 0] * (not intercept))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        problem.solve("CLARABEL", tol_gap_abs=1e-12, tol_gap_rel=1e-12, tol_feas=1e-12)
    assert problem.status.startswith("optimal")
    return b.value, float(b0.value), problem


def assert_as_good_as_cvxpy(X, y, prior, fit, oracle, loss=None):
    _, _, best = solve(X, y, prior, oracle, loss)
    b = fit.coef.to_numpy()
    term, needs = penalty(prior, cp.Constant(b), X.std(0))
    if needs:
        ratio, p = prior.ratio, len(b)
        term = cp.Constant((ratio**2 - 1 + p) * fp.geometry.alpha(b * X.std(0), ratio=ratio) ** 2)
    eta = X @ b + fit.intercept
    value = ((y - eta) ** 2).sum() / 2 if loss is None else loss(cp.Constant(eta)).value
    excess = (value + prior.k * term.value - best.value) / max(1, abs(best.value))
    # Where cvxpy admits to being inaccurate, a feasible point may beat it.
    assert excess < 1e-7 and (excess > -1e-7 or best.status == "optimal_inaccurate")
    assert all(
        np.max(rule.violation()) < 1e-10
        for rule in oracle(cp.Constant(b), cp.Constant(fit.intercept))
    )
    assert fit.optimality < 1e-9
    assert not ((b != 0) & (np.abs(b) < 1e-12)).any()
