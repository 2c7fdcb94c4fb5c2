"""Poisson tables, whose few rows each add up the events of many unseen observations.

Holding out such a row would hold out a whole cell. Its exposure is split evenly in its place, and
its events at random, which for Poisson counts gives independent folds. Where the counts vary more
than that, a beta-binomial split keeps them independent, as it does for negative binomial counts.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import override

import numpy as np

from fatso_pm.errors import ConvergenceError
from fatso_pm.observations import Observations, Sample
from fatso_pm.problem import Problem
from fatso_pm.solvers.estimate import WEAK_RIDGE, closest_fit
from fatso_pm.tuning.matched_sets import as_matched_sets

# With this many rows for each coefficient, a fold of whole rows resembles the rest.
ROWS_PER_COEFFICIENT = 20
LEAST_EXCESS = 1e-9  # so little that the beta-binomial split is a binomial one
LEAST_RESIDUAL_DF = 0.5


@dataclass(frozen=True, eq=False)
class CountTable(Observations):
    """``counts`` holds each row's events, with a variance of ``(1 + excess) * means``."""

    means: np.ndarray
    excess: float

    @cached_property
    @override
    def size(self) -> int:
        return max(int(self.counts.sum()), len(self.counts))

    @property
    @override
    def hidden_deviance(self) -> float:
        return (1 + self.excess) * (self.size - len(self.counts))

    @override
    def sample(self, counts: np.ndarray, share: float) -> Sample:
        rows, response = self.distinct
        exposure = share * response.weights
        return Sample(rows, replace(response, y=counts / exposure, weights=exposure, rates=True))

    @override
    def deal(self, folds: int, rng: np.random.Generator) -> np.ndarray:
        deal, left = np.zeros((folds, len(self.counts)), np.int64), self.counts
        concentration = self.means / self.excess / folds
        for fold in range(folds - 1):
            shares = rng.beta(concentration, (folds - 1 - fold) * concentration)
            deal[fold] = rng.binomial(left, shares)
            left = left - deal[fold]
        deal[-1] = left
        return deal

    @override
    def resample(self, deal: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.poisson(rng.gamma(deal / self.excess, self.excess))


def _only_factors(problem: Problem) -> bool:
    if terms := getattr(problem.new_data.encoder, "terms", None):
        if all(term.is_categorical for term in terms):
            return True
    columns = problem.matrix.columns()
    return bool(((columns == columns.min(0)) | (columns == columns.max(0))).all())


def _as_table(problem: Problem, rows: Observations) -> CountTable | None:
    """Return the rows as a table, if they are few and have exposures or are cells of factors."""
    n, response = len(rows.counts), rows.whole.response
    if not problem.size / 2 <= n <= rows.size < ROWS_PER_COEFFICIENT * problem.size:
        return None
    cells = _only_factors(problem)
    if not (cells or response.rates or response.offset.any()):
        return None
    try:
        mode = closest_fit(problem)
    except ConvergenceError:
        return None
    mean = np.maximum(problem.family.mean(mode.eta[rows.whole.rows]), WEAK_RIDGE**2)
    residual_df, excess = rows.size - mode.df, 0.0
    if residual_df >= LEAST_RESIDUAL_DF:
        excess = response.weights @ ((response.y - mean) ** 2 / mean) / residual_df - 1
    elif not cells and problem.size > n:
        return None  # wide data, whose exact fit says nothing of their dispersion
    events = np.round(response.weights * response.y).astype(np.int64)
    means = response.weights * mean
    return CountTable(rows.whole, events, events > 0, means, max(excess, LEAST_EXCESS))


def observations_of(problem: Problem) -> Observations:
    """Return what folds and resamples deal: the rows' observations, a table's events, or sets."""
    rows = Observations.of(problem)
    if problem.family.adds_up_events(problem.response):
        return _as_table(problem, rows) or rows
    return as_matched_sets(rows) or rows
