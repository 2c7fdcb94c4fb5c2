"""The likelihoods that the compiled density has a term for.

Compiled code reads these numbers, so this file counts towards the fingerprint in
`fatso_pm.compiling`.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

ROOT = -1  # the parent of a node that has none


class LikelihoodTerm(IntEnum):
    """Each has one function in `fatso_pm.samplers.likelihoods`."""

    GAUSSIAN = 1
    LOGIT = 2
    PROBIT = 3
    CLOGLOG = 4
    LOG_COMPLEMENT = 5
    POISSON = 6
    QUANTILE = 7
    COX = 8
    NEGATIVE_BINOMIAL = 9


class RiskSets(NamedTuple):
    """Who is at risk at each event time, as a forest, and the factors of a partial likelihood.

    Each event time of each stratum is a node, and each node comes after its ``parent``. The row
    ``rows[i]`` is a member of ``nodes[i]``, and at risk at every time from there down. The rows
    ``events`` fail at their ``event_nodes``, and ``deaths`` is each node's weight of events.

    Factor ``i`` adds ``count[i] * log(at_risk[time[i]] - fraction[i] * failing[time[i]])`` to the
    loss. Efron's rule has one for each unit of weight among the events, so that a weight counts
    rows.
    """

    parent: np.ndarray
    rows: np.ndarray
    nodes: np.ndarray
    events: np.ndarray
    event_nodes: np.ndarray
    deaths: np.ndarray
    time: np.ndarray
    count: np.ndarray  # type: ignore[assignment]
    fraction: np.ndarray


class CompiledLikelihood(NamedTuple):
    """A term, and what it needs beyond the response. Its ``parameter`` is a quantile, or alpha."""

    term: LikelihoodTerm
    parameter: float = 0.0
    risk_sets: RiskSets | None = None
