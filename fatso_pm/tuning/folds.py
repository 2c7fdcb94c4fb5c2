"""The folds of a cross-validation: dealt here, or read from what the user gave."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fatso_pm.design.frames import vector
from fatso_pm.errors import count
from fatso_pm.observations import Observations, Sample
from fatso_pm.problem import Problem
from fatso_pm.tuning.tables import CountTable

# A table's observations are not seen one by one. Leaving out this small a share comes close.
LEAVE_ONE_OUT_SHARES = 50


class Fold(NamedTuple):
    """Observations to fit and to score. ``repeats`` counts the folds that are just like it."""

    train: Sample
    test: Sample
    repeats: int = 1


class _OnDemand(Sequence[Fold]):
    """Folds that are made when they are used. Leaving out each of n rows would hold n copies."""

    def __init__(self, make: Callable[[Any], Fold], recipes: Sequence) -> None:
        self.make, self.recipes = make, recipes

    def __len__(self) -> int:
        return len(self.recipes)

    def __getitem__(self, index: Any) -> Any:
        return self.make(self.recipes[index])


def dealt_folds(observations: Observations, deal: np.ndarray) -> list[Fold]:
    """Hold out each row of a deal in turn."""
    total, share = deal.sum(0), 1 / len(deal)
    folds = [
        Fold(observations.sample(total - hand, 1 - share), observations.sample(hand, share))
        for hand in deal
    ]
    return [fold for fold in folds if len(fold.train.rows) and len(fold.test.rows)]


def leave_one_out(observations: Observations, random_seed: Any) -> Sequence[Fold]:
    """Hold out one copy of each distinct observation."""
    if isinstance(observations, CountTable):
        rng = np.random.default_rng(random_seed)
        return dealt_folds(observations, observations.deal(LEAVE_ONE_OUT_SHARES, rng))
    counts, share = observations.counts, 1 / observations.size

    def without(i: int) -> Fold:
        one = np.arange(len(counts)) == i
        train, test = observations.sample(counts - one, 1 - share), observations.sample(one, share)
        return Fold(train, test, int(counts[i]))

    return _OnDemand(without, range(len(counts)))


def _positions(rows: Any, size: int) -> np.ndarray:
    rows = np.asarray(rows)
    if rows.dtype == bool and rows.shape == (size,):
        return np.flatnonzero(rows)
    whole = rows.ndim == 1 and (rows.dtype.kind in "iu" or not len(rows))
    if not whole or (len(rows) and not -size <= rows.min() <= rows.max() < size):
        raise ValueError(f"folds must hold row numbers from 0 to {size - 1}; got {rows!r}.")
    return rows.astype(int)


def _labelled_pairs(problem: Problem, labels: Any) -> list[tuple[np.ndarray, ...]]:
    index = pd.RangeIndex(problem.given_rows) if problem.index is None else problem.index
    frame = None if problem.index is None else pd.DataFrame(index=index)
    kept = vector("folds", labels, frame, index).iloc[problem.rows]
    codes, names = pd.factorize(kept)
    if (codes < 0).any():
        raise ValueError(f"folds lacks a label for {(codes < 0).sum()} rows.")
    if len(names) < 2:
        raise ValueError("folds needs at least two different labels.")
    return [(np.flatnonzero(codes != i), np.flatnonzero(codes == i)) for i in range(len(names))]


def _given_pairs(problem: Problem, folds: Any) -> list[tuple[np.ndarray, ...]]:
    """Return the training and the test rows of a splitter, of labels or of pairs."""
    n = len(problem.response.y)
    if hasattr(folds, "split"):
        pairs = folds.split(np.zeros((n, 1)), problem.response.y)
        return [tuple(_positions(rows, n) for rows in pair) for pair in pairs]
    items = list(folds)
    if not any(np.iterable(item) and not isinstance(item, str) for item in items):
        return _labelled_pairs(problem, folds if hasattr(folds, "shape") else items)
    if any(not hasattr(item, "__len__") or len(item) != 2 for item in items):
        raise ValueError(
            "folds must be one label for each row, or pairs of training and test rows."
        )
    # The numbers count the user's rows, of which some may have been dropped.
    place = np.full(problem.given_rows, -1)
    place[problem.rows] = np.arange(n)
    pairs = [[place[_positions(rows, problem.given_rows)] for rows in pair] for pair in items]
    return [tuple(rows[rows >= 0] for rows in pair) for pair in pairs]


def read_folds(
    problem: Problem, observations: Observations, folds: Any, random_seed: Any
) -> Sequence[Fold]:
    """Deal a number of folds, or keep each row whole in the folds that the user gave."""
    if isinstance(folds, str):
        raise TypeError(f"folds takes the labels themselves, as in folds=data[{folds!r}].")
    if not hasattr(folds, "split") and not np.iterable(folds):
        if count("folds", folds, 2) > observations.size:
            raise ValueError(
                f"{folds} folds need at least as many observations; there are {observations.size}."
            )
        deal = observations.deal(folds, np.random.default_rng(random_seed))
        return dealt_folds(observations, deal)
    every = Sample(np.arange(len(problem.response.y)), problem.response)
    pairs = [(train, test) for train, test in _given_pairs(problem, folds) if len(test)]
    if not pairs or not all(len(train) for train, _ in pairs):
        raise ValueError("folds needs test rows, and training rows in every fold.")
    return _OnDemand(lambda pair: Fold(every.take(pair[0]), every.take(pair[1])), pairs)
