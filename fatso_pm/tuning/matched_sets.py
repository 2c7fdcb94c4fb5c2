"""Strata that are many and small, as matched sets are. Folds and resamples deal them whole.

A row says nothing without the rest of its set, and a copy of it would compete with itself.
"""

from dataclasses import dataclass, replace
from typing import override

import numpy as np

from fatso_pm.observations import Observations, Sample


@dataclass(frozen=True, eq=False)
class MatchedSets(Observations):
    """``counts`` and ``events`` have an entry for each stratum, and ``distinct`` has all rows."""

    @override
    def sample(self, counts: np.ndarray, share: float) -> Sample:
        stratum = self.distinct.response.stratum
        assert stratum is not None
        copies = counts[stratum]
        chosen = np.repeat(np.arange(len(stratum)), copies)
        copy = np.arange(len(chosen)) - (np.cumsum(copies) - copies)[chosen]
        rows, response = self.distinct.take(chosen)
        # Each copy of a set is a stratum of its own.
        return Sample(rows, replace(response, stratum=stratum[chosen] + copy * len(counts)))


def as_matched_sets(observations: Observations) -> MatchedSets | None:
    """Return the strata, if there are at least as many as one has observations on average."""
    if observations.distinct.response.stratum is None:
        return None
    rows, response = observations.whole
    assert response.stratum is not None
    present, stratum = np.unique(response.stratum, return_inverse=True)
    if len(present) ** 2 < observations.size:
        return None
    has_events = np.bincount(stratum, observations.events) > 0
    distinct = Sample(rows, replace(response, stratum=stratum))
    return MatchedSets(distinct, np.ones(len(present), np.int64), has_events)
