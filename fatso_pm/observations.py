"""The observations behind the rows, which are what folds and resamples deal.

A row with a weight or with trials stands for many observations, and equal rows for copies of one.
Both are reduced to the same list of distinct observations with counts, in an order that the data
alone decide. So a table, its long form and any shuffle of them are dealt alike.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fatso_pm.families.response import Response
from fatso_pm.problem import Problem

# Rows whose projections differ by less than this share of the largest differ by rounding alone.
SAME_ROW = 1e-11
# NumPy's hypergeometric draws end here. So many observations fill the folds evenly by chance.
MAX_HYPERGEOMETRIC = 10**9


class Sample(NamedTuple):
    """Some observations: the problem's ``rows`` that hold their predictors, and their response."""

    rows: np.ndarray
    response: Response

    def take(self, chosen: np.ndarray) -> "Sample":
        """Keep some of the observations."""
        return Sample(self.rows[chosen], self.response.take(chosen))

    def join(self, other: "Sample") -> "Sample":
        """Append the observations of another."""
        return Sample(np.r_[self.rows, other.rows], self.response.join(other.response))


def _ranks(values: np.ndarray, within: np.ndarray, tolerance: float = 0.0) -> np.ndarray:
    """Rank by ``within`` and then by ``values``; neighbours within the tolerance share a rank."""
    order = np.lexsort((values, within))
    apart = np.diff(values[order]) > tolerance * np.abs(values).max()
    ranks = np.empty(len(order), int)
    ranks[order] = np.cumsum(np.r_[False, apart | (np.diff(within[order]) > 0)])
    return ranks


def canonical_ranks(problem: Problem, sample: Sample, *more: np.ndarray) -> np.ndarray:
    """Rank observations by their values, whatever the order of the rows; equal ones tie.

    The response comes first. Its ties are broken by the projection on ``X'y``, which ignores the
    columns' order, names and units, and what still ties by a projection in general position.
    """
    response, matrix = sample.response, problem.matrix
    ranks = np.zeros(len(sample.rows), int)
    of_times = [values for values in (response.stratum, response.entry) if values is not None]
    for values in (response.status, response.y, response.offset, *of_times, *more):
        ranks = _ranks(values, ranks)
    if ranks.max() + 1 == len(ranks):
        return ranks
    centred = ranks - np.average(ranks, weights=response.mass)
    signal = np.bincount(sample.rows, response.mass * centred, len(problem.response.y))
    towards_y = matrix.transpose_times(signal)
    towards_y[np.abs(towards_y) <= SAME_ROW * (response.mass @ np.abs(centred))] = 0.0
    if problem.groups is not None and problem.unit_length:
        # Whole terms have orthogonal coordinates, in which no coding changes the projection.
        towards_y = problem.groups.inverse @ problem.groups.pull(towards_y)
    general = np.zeros(matrix.size)
    general[np.argsort(problem.names)] = np.random.default_rng(0).normal(size=matrix.p)
    for direction in (towards_y, general):
        ranks = _ranks(matrix.times(direction)[sample.rows], ranks, SAME_ROW)
    return ranks


@dataclass(frozen=True, eq=False)
class Observations:
    """Distinct observations, each with the weight of one copy, and ``counts`` of their copies.

    ``events`` marks those that must be spread over the folds, so that none is left without any.
    A deal is an array with a row of counts for each fold.
    """

    distinct: Sample
    counts: np.ndarray
    events: np.ndarray

    @classmethod
    def of(cls, problem: Problem) -> "Observations":
        """Return the observations of a problem that has rows."""
        response, family = problem.response, problem.family
        rows, single, counts = family.single_observations(response)
        sample = Sample(rows, single)
        weights = sample.response.weights
        if response.weights_are_counts:
            counts, weights = counts * np.round(weights), np.ones(len(counts))
        counted = Sample(sample.rows, replace(sample.response, weights=counts * weights))
        ranks = canonical_ranks(problem, counted, weights)
        first = np.unique(ranks, return_index=True)[1]
        distinct = Sample(sample.rows[first], sample.response.take(first, weights[first]))
        events = family.events(distinct.response)
        return cls(distinct, np.bincount(ranks, counts).astype(np.int64), events)

    @cached_property
    def size(self) -> int:
        """The number of observations."""
        return int(self.counts.sum())

    @cached_property
    def whole(self) -> Sample:
        """All the observations, each distinct one once with the weight of its copies."""
        return self.sample(self.counts, 1.0)

    @property
    def hidden_deviance(self) -> float:
        """The deviance among observations that `whole` does not tell apart."""
        return 0.0

    def sample(self, counts: np.ndarray, share: float) -> Sample:
        """Return the observations with these counts, which are about ``share`` of them all."""
        rows, response = self.distinct
        kept = np.flatnonzero(counts)
        return Sample(rows[kept], response.take(kept, counts[kept] * response.weights[kept]))

    def deal(self, folds: int, rng: np.random.Generator) -> np.ndarray:
        """Deal the observations at random into folds of equal size, the events evenly."""
        if self.size >= MAX_HYPERGEOMETRIC:
            return rng.multinomial(self.counts, np.full(folds, 1 / folds)).T
        deal, dealt = np.zeros((folds, len(self.counts)), np.int64), 0
        for stratum in (self.events, ~self.events):
            left = self.counts * stratum
            each, spare = divmod(int(left.sum()), folds)
            sizes = each + (np.roll(np.arange(folds), dealt) < spare)
            dealt += spare
            for fold in np.flatnonzero(sizes):
                hand = rng.multivariate_hypergeometric(left, sizes[fold])
                deal[fold] += hand
                left = left - hand
        return deal

    def resample(self, deal: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw as many observations with replacement. Copies stay in their original's fold."""
        return rng.multinomial(self.size, deal.ravel() / self.size).reshape(deal.shape)
