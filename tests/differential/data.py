"""Random data, with the awkward features of real data. Each feature leaves a tag."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from fatso_pm import families


class Dice:
    """The random stream of one case. Changing the order of its draws changes every seed's case."""

    def __init__(self, seed):
        self.rng, self.tags = np.random.default_rng(seed), []

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def tag(self, name, probability):
        hit = self.rng.random() < probability
        if hit:
            self.tags.append(name)
        return hit


@dataclass
class Data:
    """``kind`` names the family or the binomial link, and ``unit`` is the response's scale."""

    kind: str
    X: np.ndarray
    weights: np.ndarray
    offset: np.ndarray
    trials: np.ndarray
    y: np.ndarray = field(init=False)
    family: Any = None
    unit: float = 1.0
    quantile: float = 0.5
    event: Any = None
    ties: str = "efron"

    @property
    def p(self):
        return self.X.shape[1]

    @property
    def mass(self):
        return self.weights * self.trials

    @cached_property
    def mean(self):
        return self.mass @ self.X / self.mass.sum()

    @cached_property
    def sd(self):
        return np.sqrt(self.mass @ (self.X - self.mean) ** 2 / self.mass.sum())

    @cached_property
    def standardised(self):
        """The standardised columns, then the intercept's, which is zero for Cox."""
        return np.c_[(self.X - self.mean) / self.sd, np.full(len(self.X), self.kind != "cox")]


def _predictors(dice, flat):
    rng = dice.rng
    n, p = dice.pick([15, 30, 60, 150]), dice.pick([3, 4, 6, 10])
    if not flat and dice.tag("wide", 0.15):
        n, p = dice.pick([10, 20, 30]), dice.pick([30, 50])
    rho = dice.pick([0, 0.5, 0.95])
    X = np.sqrt(1 - rho) * rng.normal(size=(n, p)) + np.sqrt(rho) * rng.normal(size=(n, 1))
    if dice.tag("dummies", 0.25):
        m = rng.integers(1, p + 1)
        levels = rng.choice(m + 1, n, p=rng.dirichlet(np.full(m + 1, 0.7)))
        if n > m:
            levels[rng.permutation(n)[: m + 1]] = np.arange(m + 1)
            X[:, :m] = levels[:, None] == np.arange(1, m + 1)
    if dice.tag("integer", 0.15):
        X = np.round(X)
    if not flat and dice.tag("copy", 0.12):
        X[:, 1] = X[:, 0] * dice.pick([1, 1, -1, 2])
    elif dice.tag("near copy", 0.12):
        X[:, 1] = X[:, 0] + dice.pick([1e-2, 1e-4, 1e-6]) * rng.normal(size=n)
    return X


def _weights(dice, n, kind):
    if not dice.tag("weights", 0.25):
        return np.ones(n)
    if kind == "cox" or dice.rng.random() < 0.5:
        weights = dice.rng.integers(0, 4, n).astype(float)
    else:
        weights = dice.rng.exponential(size=n) * (dice.rng.random(n) > 0.2)
    weights[:5] = np.maximum(weights[:5], 1)
    return weights


def _continuous(dice, data, eta):
    y = eta + dice.rng.standard_t(4, len(eta)) * (1e-6 if dice.tag("exact", 0.07) else 1)
    if dice.tag("ties", 0.25):
        y = np.round(y) if dice.rng.random() < 0.6 else np.maximum(y, 0)
    if np.ptp(y[data.weights > 0]) == 0:
        y[0] += 1
    if dice.tag("shifted", 0.1):
        y = y + dice.pick([1e3, 1e6])
    if dice.tag("scaled", 0.25):
        data.unit = dice.pick([1e-9, 1e-4, 1e4, 1e9])
    data.y, data.offset = y * data.unit, data.offset * data.unit
    data.quantile = dice.pick([0.5, 0.5, 0.1, 0.9, 0.25])
    data.family = "gaussian" if data.kind == "gaussian" else families.quantile(data.quantile)


def _counts(dice, data, eta):
    level = 0.5
    if dice.tag("large counts", 0.15):
        level = 12
    elif dice.tag("rare", 0.15):
        level = -2.5
    data.y = dice.rng.poisson(np.exp(np.clip(eta, -8, 6) + level)).astype(float)
    data.y[0] = max(data.y[0], 1)
    data.family = "poisson"


def _survival(dice, data, eta):
    data.y = dice.rng.exponential(size=len(eta)) * np.exp(-eta)
    if dice.tag("ties", 0.4):
        data.y = np.ceil(np.minimum(data.y, 3) * 2)
    data.event = dice.rng.random(len(eta)) < (0.1 if dice.tag("censored", 0.3) else 0.75)
    data.event[:2] = True
    data.ties = dice.pick(["efron", "breslow"])
    data.family = families.cox(event=data.event, ties=data.ties)


def _successes(dice, data, eta, flat):
    grouped, first = dice.tag("trials", 0.25), data.X[:, 0]
    if grouped:
        data.trials = dice.rng.integers(1, dice.pick([5, 50, 5000]), len(eta)).astype(float)
    chance = special.expit(eta - 3 * dice.tag("rare", 0.15))
    y = dice.rng.binomial(data.trials.astype(int), chance).astype(float)
    if not flat and dice.tag("separated", 0.2):
        y = data.trials * (first > np.median(first))
    # Both outcomes must occur, or the intercept would have no estimate.
    sure = first.argmax() if data.weights[first.argmax()] else 0
    y[sure] = data.trials[sure]
    if (y == data.trials)[data.weights > 0].all():
        y[1] = 0
    data.y = y
    data.family = families.binomial(trials=data.trials if grouped else None, link=data.kind)


def _in_awkward_units(dice, X):
    p = X.shape[1]
    if dice.tag("units", 0.2):
        X = X * 10.0 ** dice.rng.integers(-3, 4, p)
    if dice.tag("year", 0.12):
        j = dice.rng.integers(p)
        X[:, j] = 2000 + X[:, j] / X[:, j].std() * 5
    if dice.tag("timestamp", 0.08):
        j = dice.rng.integers(p)
        X[:, j] = 1.7e9 + (X[:, j] - X[:, j].mean()) / X[:, j].std() * dice.pick([1e4, 1e7])
    return X


def make_data(dice, kind, flat):
    """Draw data. For a ``flat`` prior, they are not made wide, copied or separated on purpose."""
    rng, X = dice.rng, _predictors(dice, flat)
    n, p = X.shape
    weights = _weights(dice, n, kind)
    X[0, np.ptp(X[weights > 0], axis=0) == 0] += 1
    effects = rng.normal(size=p) * (rng.random(p) < min(0.6, 5 / p)) * dice.pick([0.1, 0.5, 1.0])
    offset = np.zeros(n)
    if kind != "log_complement" and dice.tag("offset", 0.2):
        offset = rng.normal(size=n) * 0.5
    data, eta = Data(kind, X, weights, offset, np.ones(n)), (X - X.mean(0)) @ effects + offset
    if kind in ("gaussian", "quantile"):
        _continuous(dice, data, eta)
    elif kind == "poisson":
        _counts(dice, data, eta)
    elif kind == "cox":
        _survival(dice, data, eta)
    else:
        _successes(dice, data, eta, flat)
    data.X = _in_awkward_units(dice, X)
    return data
