"""Who is at risk at each event time, and sums over them.

See docs/mathematics.md, "The partial likelihood".
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse

from fatso_pm.compiling import kernel
from fatso_pm.families.compiled import ROOT, RiskSets
from fatso_pm.families.response import Response

MAX_FACTORS = 10**7
ROUNDING = 1e-12  # a sum of weights that exceeds a whole number by this share counts as it
_KNOWN: WeakKeyDictionary[Response, dict] = WeakKeyDictionary()  # the risk sets of each response


class EventTimes(NamedTuple):
    """The distinct event times of each stratum, by stratum and then from the earliest.

    A row is at risk at the times ``start:stop``, so an event's own time is at ``stop - 1``.
    """

    stratum: np.ndarray
    time: np.ndarray
    start: np.ndarray
    stop: np.ndarray

    @classmethod
    def of(cls, response: Response) -> "EventTimes":
        """Return those of a response. A row is at risk after its entry, up to and at its time."""
        rows = len(response.y)
        stratum = np.zeros(rows, int) if response.stratum is None else response.stratum
        entry = np.full(rows, -np.inf) if response.entry is None else response.entry
        times, ranks = np.unique(np.r_[entry, response.y], return_inverse=True)
        enters, leaves = stratum * len(times) + ranks.reshape(2, rows)
        events = np.unique(leaves[response.status > 0])
        start, stop = np.searchsorted(events, [enters, leaves], side="right")
        return cls(events // len(times), times[events % len(times)], start, stop)

    @property
    def is_nested(self) -> bool:
        """Whether nobody enters after the first event of their stratum."""
        start = self.start[self.start < self.stop]
        return bool((start == np.searchsorted(self.stratum, self.stratum[start])).all())


class _Forest(NamedTuple):
    """The fields of `RiskSets` of the same names, and the node of each event time."""

    parent: np.ndarray
    rows: np.ndarray
    nodes: np.ndarray
    of_time: np.ndarray


def _chains(times: EventTimes) -> _Forest:
    """Hang each event time below the next of its stratum. A row joins the last that it lives to."""
    size = len(times.time)
    latest_first = times.stratum[::-1]
    parent = np.where(np.diff(latest_first, prepend=-1) == 0, np.arange(size) - 1, ROOT)
    rows = np.flatnonzero(times.start < times.stop)
    return _Forest(parent, rows, size - times.stop[rows], np.arange(size)[::-1])


def _binary_tree(times: EventTimes) -> _Forest:
    """Make the event times the leaves of a tree. A row joins the few nodes that cover its own."""
    # Node i has the children 2 * i and 2 * i + 1, and node 0 is not used.
    size = len(times.time)
    parent = np.where(np.arange(2 * size) > 1, np.arange(2 * size) // 2, ROOT)
    left, right, rows, nodes = times.start + size, times.stop + size, [], []
    for _ in range((2 * size + 1).bit_length()):
        # An end whose sibling lies outside the row's times cannot be left to their parent.
        at_left, at_right = (
            np.flatnonzero((left < right) & (end % 2 == 1)) for end in (left, right)
        )
        rows += [at_left, at_right]
        nodes += [left[at_left], right[at_right] - 1]
        left, right = (left + 1) // 2, right // 2
    order = np.argsort(np.concatenate(rows), kind="stable")
    members = np.concatenate(rows)[order], np.concatenate(nodes)[order]
    return _Forest(parent, *members, size + np.arange(size))


def _efron_factors(deaths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the node, the count and the fraction of one factor for each unit of weight."""
    factors = np.ceil(deaths - ROUNDING * deaths).astype(int)
    if factors.sum() > MAX_FACTORS:
        raise ValueError(
            f"Weights count rows, and Efron's rule is limited to {MAX_FACTORS:,} events; got "
            f"{factors.sum():,}. Rescale the weights, or pass ties='breslow'."
        )
    node = np.repeat(np.arange(len(deaths)), factors)
    rank = np.arange(len(node)) - (np.cumsum(factors) - factors)[node]
    return node, np.minimum(1, deaths[node] - rank), rank / deaths[node]


def _risk_sets(response: Response, efron: bool, shallow: bool) -> RiskSets:
    times = EventTimes.of(response)
    # Chains are the cheapest where they can serve, but PyTensor needs a shallow forest.
    forest = _chains(times) if times.is_nested and not shallow else _binary_tree(times)
    events = np.flatnonzero(response.status)
    event_nodes = forest.of_time[times.stop[events] - 1]
    deaths = np.bincount(event_nodes, response.weights[events], len(forest.parent))
    breslow = forest.of_time, deaths[forest.of_time], np.zeros(len(forest.of_time))
    factors = _efron_factors(deaths) if efron else breslow
    return RiskSets(forest.parent, forest.rows, forest.nodes, events, event_nodes, deaths, *factors)


def risk_sets(response: Response, efron: bool, shallow: bool = False) -> RiskSets:
    """Return the factors of the partial likelihood, by Efron's rule or by Breslow's."""
    known = _KNOWN.setdefault(response, {})
    if (efron, shallow) not in known:
        known[efron, shallow] = _risk_sets(response, efron, shallow)
    return known[efron, shallow]


@kernel()
def _largest_above(parent: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the largest value among each node and its ancestors."""
    out = values.copy()
    for node in range(len(parent)):
        if parent[node] != ROOT:
            out[node] = max(out[node], out[parent[node]])
    return out


@kernel()
def _accumulate(values: np.ndarray, parent: np.ndarray, decay: np.ndarray, up: bool) -> np.ndarray:
    """Take running sums down or up the forest. The step to a node's parent has its ``decay``."""
    out = values.copy()
    for step in range(len(parent)):
        node = len(parent) - 1 - step if up else step
        if parent[node] != ROOT:
            source, target = (node, parent[node]) if up else (parent[node], node)
            for j in range(out.shape[1]):
                out[target, j] += decay[node] * out[source, j]
    return out


class Risks:
    """Sums over risk sets. Each is divided by its own largest risk, so that none underflows.

    Attributes
    ----------
    largest
        The log of that risk at each node.
    totals
        The denominator of each factor, so divided.
    expected
        Each row's expected number of events, before its weight.
    """

    def __init__(self, eta: np.ndarray, weights: np.ndarray, sets: RiskSets) -> None:
        self.eta, self.weights, self.sets = eta, weights[:, None], sets
        largest = np.full(len(sets.parent), eta.min())
        np.maximum.at(largest, sets.nodes, eta[sets.rows])
        self.largest = _largest_above(sets.parent, largest)
        above = np.where(sets.parent == ROOT, self.largest, self.largest[sets.parent])
        self.decay = np.exp(above - self.largest)
        self.members = self._by_node(sets.rows, sets.nodes)
        self.events = self._by_node(sets.events, sets.event_nodes)
        at_risk, failing = self.sums(np.ones((len(eta), 1)))
        self.totals = at_risk[sets.time, 0] - sets.fraction * failing[sets.time, 0]
        increments = self.by_time(1 / self.totals)
        tie_correction = self.by_time(sets.fraction / self.totals)
        self.expected = self.to_rows(increments, tie_correction)[:, 0]

    def _by_node(self, rows: np.ndarray, nodes: np.ndarray) -> sparse.csr_array:
        """Return a matrix, rows by nodes, with the risk of each of these rows at its node."""
        risks = np.exp(self.eta[rows] - self.largest[nodes])
        starts = np.r_[0, np.cumsum(np.bincount(rows, minlength=len(self.eta)))]
        return sparse.csr_array((risks, nodes, starts), (len(self.eta), len(self.largest)))

    def sums(self, V: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sum weight times risk times ``V`` over those at risk, and over those who fail."""
        V = self.weights * V
        at_risk = _accumulate(self.members.T @ V, self.sets.parent, self.decay, False)
        return at_risk, self.events.T @ V

    def by_time(self, values: np.ndarray) -> np.ndarray:
        """Sum a value of each factor over the factors of each node, as a column."""
        sums = np.bincount(self.sets.time, self.sets.count * values, len(self.largest))
        return sums.astype(float)[:, None]

    def to_rows(self, at_risk: np.ndarray, failing: np.ndarray) -> np.ndarray:
        """Return each row's risk times the terms of its times at risk, less that of its failure."""
        while_at_risk = _accumulate(at_risk, self.sets.parent, self.decay, True)
        return self.members @ while_at_risk - self.events @ failing
