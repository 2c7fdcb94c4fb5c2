"""Cox's partial likelihood."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from fatso_pm.compiling import kernel
from fatso_pm.errors import listing
from fatso_pm.families.base import Response, finite, indicator
from fatso_pm.families.glm import LogLink

MAX_TERMS = 10**7
_CENSORED = re.compile(r"\b(censor|alive|living|no\b|false)", re.IGNORECASE)


class RiskSets(NamedTuple):
    """Rows grouped by time, latest first, and the terms of the partial likelihood.

    Term ``i`` is ``count[i] * log(at_risk[time[i]] - fraction[i] * failing[time[i]])``. Efron's
    rule has a term for each unit of weight among the events, so that a weight counts rows.
    """

    group: np.ndarray
    deaths: np.ndarray
    time: np.ndarray
    count: np.ndarray  # type: ignore[assignment]
    fraction: np.ndarray


@lru_cache(maxsize=4)
def risk_sets(response: Response, ties: str) -> RiskSets:
    group = np.unique(-response.y, return_inverse=True)[1]
    deaths = np.bincount(group, response.weights * response.status)
    terms = np.ceil(deaths - 1e-12 * deaths).astype(int) if ties == "efron" else 1 * (deaths > 0)
    if terms.sum() > MAX_TERMS:
        raise ValueError(
            f"Weights count rows, and Efron's rule is limited to {MAX_TERMS:,} events; got "
            f"{terms.sum():,}. Rescale the weights, or pass ties='breslow'."
        )
    time = np.repeat(np.arange(len(deaths)), terms)
    rank = np.arange(len(time)) - (np.cumsum(terms) - terms)[time]
    count = np.minimum(1, deaths[time] - rank) if ties == "efron" else deaths[time]
    return RiskSets(group, deaths, time, count, rank / deaths[time])


@kernel()
def _accumulate(values: np.ndarray, decay: np.ndarray, backward: bool) -> np.ndarray:
    """Take running sums down the rows, multiplying by ``decay[g]`` between rows g and g + 1."""
    out = values.copy()
    for step in range(len(decay)):
        g = len(decay) - 1 - step if backward else step
        source, target = (g + 1, g) if backward else (g, g + 1)
        for j in range(out.shape[1]):
            out[target, j] += decay[g] * out[source, j]
    return out


class _Risks:
    """Sums over risk sets. Each is scaled by its own largest risk, so that none underflows."""

    def __init__(self, eta: np.ndarray, response: Response, ties: str) -> None:
        self.sets = sets = risk_sets(response, ties)
        top = np.full(len(sets.deaths), -np.inf)
        np.maximum.at(top, sets.group, eta)
        top = np.maximum.accumulate(top)
        self.eta, self.decay = eta - top[sets.group], np.exp(-np.diff(top))
        self.risk, self.status = response.weights * np.exp(self.eta), response.status[:, None]
        self.gather = sparse.csr_array((self.risk, (sets.group, np.arange(len(eta)))))
        at_risk, failing = self.sums(np.ones((len(eta), 1)))
        self.totals = at_risk[sets.time, 0] - sets.fraction * failing[sets.time, 0]
        first = self.by_time(1 / self.totals), self.by_time(sets.fraction / self.totals)
        self.hazard = self.to_rows(*first)[:, 0]

    def sums(self, V: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sum risk times ``V`` over those at risk, and over those who fail, at each time."""
        return _accumulate(self.gather @ V, self.decay, False), self.gather @ (self.status * V)

    def by_time(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.sets.time, self.sets.count * values, len(self.sets.deaths))[:, None]

    def to_rows(self, at_risk: np.ndarray, failing: np.ndarray) -> np.ndarray:
        """Give each row the terms of the times when it is at risk, less those of its failure."""
        group = self.sets.group
        return _accumulate(at_risk, self.decay, True)[group] - self.status * failing[group]


def _events(name: str, column: pd.Series) -> tuple[np.ndarray, Any]:
    """Read who had an event. The alphabet cannot say which of two words means one."""
    advice = f"Pass a column that is True for an event, such as data[{name!r}] == ..."
    status, label = indicator(name, column, advice)
    if not isinstance(label, str):
        return status, label
    events = [value for value in column.unique() if not _CENSORED.search(str(value))]
    if len(events) != 1:
        raise ValueError(f"Cannot tell which of {listing(column.unique())} is the event. {advice}")
    return np.array(column == events[0], dtype=float), events[0]


@dataclass(frozen=True, eq=False, repr=False)
class Cox(LogLink):
    """Minus the log partial likelihood."""

    ties: str
    event: Any
    has_intercept = False

    def __repr__(self) -> str:
        return f"cox(ties={self.ties!r})"

    @property
    def columns(self) -> dict[str, Any]:
        return {"event": self.event}

    def outcome(self, name: str, y: pd.Series, extras: dict[str, pd.Series]) -> dict[str, Any]:
        status, label = _events(
            self.event if isinstance(self.event, str) else "event", extras["event"]
        )
        if not status.any():
            raise ValueError("There are no events: every time is censored.")
        return {"y": finite(name, y), "status": status, "event": label}

    def level(self, response: Response) -> float:
        return 0.0

    def losses(self, eta: np.ndarray, response: Response) -> np.ndarray:
        """Share the loss among rows, as the equivalent Poisson likelihood does."""
        risks = _Risks(eta, response, self.ties)
        sets = risks.sets
        log_total = risks.by_time(np.log(risks.totals))[:, 0] / np.where(
            sets.deaths, sets.deaths, 1
        )
        own = log_total[sets.group] - risks.eta - 1
        return response.status * own + np.exp(risks.eta) * risks.hazard

    def derivatives(self, eta: np.ndarray, response: Response) -> tuple[np.ndarray, Callable]:
        risks = _Risks(eta, response, self.ties)
        a0, a1, a2 = (risks.by_time(risks.sets.fraction**n / risks.totals**2) for n in range(3))

        def hessian(vectors: np.ndarray) -> np.ndarray:
            V = vectors.reshape(len(eta), -1)
            at_risk, failing = risks.sums(V)
            mean = risks.to_rows(a0 * at_risk - a1 * failing, a1 * at_risk - a2 * failing)
            return (risks.risk[:, None] * (risks.hazard[:, None] * V - mean)).reshape(vectors.shape)

        return risks.risk * risks.hazard - response.weights * response.status, hessian
