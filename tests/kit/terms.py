"""Whole terms, written again from their definition on a formula's own columns."""

import cvxpy as cp
import numpy as np
import pandas as pd

import fatso_pm as fp


def frame(n=150, seed=0):
    """Unbalanced factors, a column far from zero, and a response of every family."""
    rng = np.random.default_rng(seed)
    a, b = rng.choice(4, n, p=[0.4, 0.3, 0.2, 0.1]), rng.choice(3, n, p=[0.5, 0.3, 0.2])
    x, z = rng.uniform(0, 1, n), rng.normal(size=n) + 0.3 * a
    eta = np.array([0, 0.8, 0.5, 1.2])[a] + np.sin(3 * x) + 0.4 * z * (b == 1) - 1
    return pd.DataFrame(
        {
            "a": pd.Categorical.from_codes(a, list("pqrs"), ordered=True),
            "b": pd.Categorical.from_codes(b, list("uvw")),
            "noise": pd.Categorical.from_codes(rng.integers(3, size=n), list("ijk")),
            "x": x,
            "z": z,
            "year": 2000 + 10 * rng.normal(size=n),
            "y": eta + rng.normal(size=n),
            "count": rng.poisson(np.exp(eta)),
            "sick": rng.logistic(size=n) < eta,
            "time": rng.exponential(np.exp(-eta)),
            "died": rng.random(n) < 0.8,
            "w": rng.integers(1, 4, n),
        }
    )


class Terms:
    """``sizes(b)`` has ``sqrt(rank)`` times the sd of each term's own share of the fit.

    That share is found as an analysis of variance would: by taking from each interaction's
    contribution its regression on the terms that it contains, and handing that down.
    """

    def __init__(self, reg, weights=None):
        problem = reg._problem
        self.X, terms = problem.matrix.raw(), problem.new_data.encoder.terms
        n, p = self.X.shape
        share = np.full(n, 1 / n) if weights is None else weights / weights.sum()
        columns = np.sqrt(share)[:, None] * (self.X - share @ self.X)
        by_name = {term.name: term for term in terms}
        owed = {t.name: np.eye(p)[list(t.columns)] for t in terms}
        self.rows = {}
        for term in sorted(terms, key=lambda term: -len(term.contains)):
            own = columns[:, list(term.columns)]
            inner = [j for name in term.contains for j in by_name[name].columns]
            explained = np.linalg.lstsq(columns[:, inner], own)[0]
            left = own - columns[:, inner] @ explained
            rank = np.linalg.matrix_rank(left, 1e-7)
            self.rows[term.name] = np.sqrt(rank) * np.linalg.qr(left, "r") @ owed[term.name]
            for name in term.contains:
                places = [inner.index(j) for j in by_name[name].columns]
                owed[name] = owed[name] + explained[places] @ owed[term.name]

    def sizes(self, b, without=()):
        rows = [rows for name, rows in self.rows.items() if name not in without]
        return np.stack([np.linalg.norm(b @ each.T, axis=-1) for each in rows], -1)

    def penalty(self, prior, b, without=()):
        sizes = self.sizes(b, without)
        if prior.name == "lasso":
            return sizes.sum(-1)
        weight = prior.ratio**2 - 1 + sizes.shape[-1]
        return weight * fp.geometry.alpha(sizes, ratio=prior.ratio) ** 2

    def solve(self, prior, loss, rules=lambda b: [], without=()):
        """Return cvxpy's coefficients and its least objective."""
        b, b0 = cp.Variable(self.X.shape[1]), cp.Variable()
        rows = [rows for name, rows in self.rows.items() if name not in without]
        u, t = cp.Variable(len(rows)), cp.Variable(nonneg=True)
        needs = [cp.norm(each @ b) <= u[g] for g, each in enumerate(rows)]
        penalty = cp.sum(u)
        if prior.name == "fatso":
            M = prior.ratio
            needs.append(((M - 1) * cp.quad_over_lin(u, t) + 2 * cp.sum(u)) / (M + 1) <= t)
            penalty = (M**2 - 1 + len(rows)) / (M - 1) ** 2 * cp.square(t)
        eta = (self.X - self.X.mean(0)) @ b + b0
        problem = cp.Problem(cp.Minimize(loss(eta) + prior.k * penalty), needs + rules(b))
        problem.solve("CLARABEL", tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)
        assert problem.status.startswith("optimal")
        return b.value, problem.value
