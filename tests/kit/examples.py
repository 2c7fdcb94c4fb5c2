"""Data, rules and random problems that several test files share."""

import cvxpy as cp
import numpy as np

from fatso_pm import constraints as c
from fatso_pm import families, priors
from tests.kit.oracle import simulate

DEMAND = [
    c.negative_semidefinite([["a", "b", "c"], ["b", "d", "e"], ["c", "e", "f"]]),
    "a + b + c == 0",
    "b + d + e == 0",
    "c + e + f == 0",
]


def random_rules(rng, p):
    """Draw rules that hold at a sparse, tied point, so that many meet there."""
    point = np.sort(rng.choice([0, 0, 0.5, 1, -1], p)) * rng.integers(2)
    A = rng.integers(-1, 2, (rng.integers(1, 2 * p), p)) * 1.0
    A = np.vstack([A, A[:1], 2 * A[:1] + A[-1:], -A[:1]][: rng.integers(1, 5)])
    upper = A @ point + rng.choice([0, 0, 1], len(A))
    radius = np.abs(point).sum() + rng.choice([0, 0.3])
    menu = [
        (c.linear(A, upper=upper), lambda b, _: A @ b <= upper),
        (c.increasing(), lambda b, _: cp.diff(b) >= 0),
        (c.total(equals=point.sum()), lambda b, _: cp.sum(b) == point.sum()),
        (
            c.bounds(lower=point - 0.2, upper=np.abs(point)),
            lambda b, _: cp.maximum(point - 0.2 - b, b - np.abs(point)) <= 0,
        ),
        (c.l1_ball(radius), lambda b, _: cp.norm1(b) <= radius),
        ("Intercept + x0 <= 0.5", lambda b, b0: b0 + b[0] <= 0.5),
    ]
    chosen = [item for item in menu if rng.random() < 0.45] or menu[:1]
    return [rule for rule, _ in chosen], lambda b, b0: [oracle(b, b0) for _, oracle in chosen]


def random_problem(seed):
    rng = np.random.default_rng(seed)
    p = int(rng.integers(3, 25))
    X, y = simulate(int(rng.integers(8, 50)), p, seed)
    k, ratio = 10 ** rng.uniform(-1.5, 1.5), rng.choice([1.01, 1.5, 2, 10])
    fatso = priors.fatso(ratio=ratio, k=k * (ratio - 1) ** 2 / (ratio**2 + p))
    prior = [fatso, fatso, priors.lasso(k=k), priors.elastic_net(k=k), priors.fused_lasso(k=k)][
        seed % 5
    ]
    return X, y, prior, *random_rules(rng, p)


def outcome(name, eta, rng):
    """Return a response and its family."""
    n = len(eta)
    if name == "poisson":
        return rng.poisson(np.exp(eta)), families.poisson()
    if name == "cox":
        return np.ceil(20 * rng.exponential(np.exp(-eta))), families.cox(rng.random(n) < 0.8)
    if name == "quantile":
        return eta + rng.normal(size=n), families.quantile(0.3)
    family = families.binomial(np.full(n, 4), name)
    return rng.binomial(4, family.mean(eta - 3 * (name == "log_complement"))), family


def example(name, n=80, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (n, 4)) * [1, 2, 0.5, 1]
    return X, *outcome(name, X @ [1, -0.4, 0, 0.1], rng)


NAMES = ["logit", "probit", "cloglog", "log_complement", "poisson", "cox", "quantile"]


def grid_order(side):
    index = np.arange(side * side).reshape(side, side)
    return [c.increasing(line) for line in (*index, *index.T)] + ["x0 >= 0"]


LARGE_SETS = {
    "grid": (25, grid_order(5)),
    "polytope": (20, c.linear(np.random.default_rng(0).normal(size=(60, 20)), upper=1)),
    "simplex": (31, c.simplex()),
}
