"""Cox's partial likelihood. See docs/mathematics.md, "The partial likelihood"."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, override

import numpy as np
import pandas as pd
from scipy import sparse

from fatso_pm.compiling import kernel
from fatso_pm.errors import listing, one_of
from fatso_pm.families.base import Contrasts, Family, LogLink
from fatso_pm.families.compiled import CompiledLikelihood, LikelihoodTerm, RiskSets
from fatso_pm.families.response import Response, finite, indicator

MAX_FACTORS = 10**7
ROUNDING = 1e-12  # a sum of weights that exceeds a whole number by this share counts as it
_CENSORED = re.compile(r"\b(censor|alive|living|no\b|false)", re.IGNORECASE)


def cox(event: Any, ties: str = "efron") -> Family:
    """Cox's partial likelihood, for a response of times.

    The model has no intercept, and predicts the risk relative to the training rows' means.

    Parameters
    ----------
    event : str or array
        Who had an event and who was censored, or the name of that column. It may be bool, 0/1,
        1/2, or two labels of which one says "censored", "alive", "living" or "no".
    ties : {"efron", "breslow"}
        The rule for events at the same time.

    Returns
    -------
    Family
        A ``family`` for `Regression`.

    Raises
    ------
    ValueError
        If ``event`` is None, or the rule for ties is unknown.

    Examples
    --------
    >>> cox(event="status")
    cox(ties='efron')
    """
    if event is None:
        raise ValueError("cox needs `event`: a column name or an array, 1 for an event.")
    return Cox(one_of("ties", ties, ["efron", "breslow"]), event)


@lru_cache(maxsize=4)
def risk_sets(response: Response, efron: bool) -> RiskSets:
    """Return the factors of the partial likelihood, by Efron's rule or by Breslow's."""
    group = np.unique(-response.y, return_inverse=True)[1]
    deaths = np.bincount(group, response.weights * response.status)
    if not efron:
        time = np.flatnonzero(deaths)
        return RiskSets(group, deaths, time, deaths[time], np.zeros(len(time)))
    factors = np.ceil(deaths - ROUNDING * deaths).astype(int)
    if factors.sum() > MAX_FACTORS:
        raise ValueError(
            f"Weights count rows, and Efron's rule is limited to {MAX_FACTORS:,} events; got "
            f"{factors.sum():,}. Rescale the weights, or pass ties='breslow'."
        )
    time = np.repeat(np.arange(len(deaths)), factors)
    rank = np.arange(len(time)) - (np.cumsum(factors) - factors)[time]
    return RiskSets(group, deaths, time, np.minimum(1, deaths[time] - rank), rank / deaths[time])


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
    """Sums over risk sets. Each is scaled by its own largest risk, so that none underflows.

    ``totals`` has the denominator of each factor, and ``hazard`` each row's cumulative hazard.
    """

    def __init__(self, eta: np.ndarray, response: Response, sets: RiskSets) -> None:
        self.sets = sets
        largest = np.full(len(sets.deaths), -np.inf)
        np.maximum.at(largest, sets.group, eta)
        largest = np.maximum.accumulate(largest)
        self.eta = eta - largest[sets.group]
        self.decay = np.exp(-np.diff(largest))
        self.risk = response.weights * np.exp(self.eta)
        self.status = response.status[:, None]
        self.gather = sparse.csr_array((self.risk, (sets.group, np.arange(len(eta)))))
        at_risk, failing = self.sums(np.ones((len(eta), 1)))
        self.totals = at_risk[sets.time, 0] - sets.fraction * failing[sets.time, 0]
        increments = self.by_time(1 / self.totals)
        tie_correction = self.by_time(sets.fraction / self.totals)
        self.hazard = self.to_rows(increments, tie_correction)[:, 0]

    def sums(self, V: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sum risk times ``V`` over those at risk, and over those who fail, at each time."""
        return _accumulate(self.gather @ V, self.decay, False), self.gather @ (self.status * V)

    def by_time(self, values: np.ndarray) -> np.ndarray:
        """Sum a value of each factor over the factors of each time, as a column."""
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


def _log_density(sets: RiskSets, weights: np.ndarray, status: Any, eta: Any) -> Any:
    """Return minus `Cox.losses` as a graph."""
    import pytensor.tensor as pt

    from fatso_pm.distributions.frozen import frozen
    from fatso_pm.distributions.graph import constant

    zeros = pt.zeros(len(sets.deaths))
    eta = eta - frozen(eta.max())
    risk = constant(weights) * pt.exp(eta)
    at_risk = pt.cumsum(zeros[sets.group].inc(risk))
    failing = zeros[sets.group].inc(risk * status)
    totals = at_risk[sets.time] - sets.fraction * failing[sets.time]

    def by_time(values: Any) -> Any:
        return zeros[sets.time].inc(sets.count * values)

    log_total = by_time(pt.log(totals)) / np.where(sets.deaths > 0, sets.deaths, 1)
    hazard = pt.cumsum(by_time(1 / totals)[::-1])[::-1][sets.group]
    hazard -= status * by_time(sets.fraction / totals)[sets.group]
    return status * (eta - log_total[sets.group] + 1) - pt.exp(eta) * hazard


@dataclass(frozen=True, eq=False, repr=False)
class Cox(LogLink):
    """Minus the log partial likelihood."""

    ties: str
    event: Any

    name = "cox"
    has_intercept = False
    compares_rows = True
    predicted_name = "relative_risk"

    @property
    @override
    def columns(self) -> dict[str, Any]:
        return {"event": self.event}

    @override
    def outcome(self, name: str, y: pd.Series, extras: dict[str, pd.Series]) -> dict[str, Any]:
        column_name = self.event if isinstance(self.event, str) else "event"
        status, label = _events(column_name, extras["event"])
        if not status.any():
            raise ValueError("There are no events: every time is censored.")
        return {"y": finite(name, y), "status": status, "event": label}

    def _risk_sets(self, response: Response) -> RiskSets:
        return risk_sets(response, self.ties == "efron")

    @override
    def level(self, response: Response) -> float:
        return 0.0

    @override
    def losses(self, eta: np.ndarray, response: Response) -> np.ndarray:
        # Rows share the loss as they do in the equivalent Poisson likelihood.
        sets = self._risk_sets(response)
        risks = _Risks(eta, response, sets)
        deaths = np.where(sets.deaths, sets.deaths, 1)
        log_total = risks.by_time(np.log(risks.totals))[:, 0] / deaths
        own_event = log_total[sets.group] - risks.eta - 1
        return response.status * own_event + np.exp(risks.eta) * risks.hazard

    @override
    def derivatives(self, eta: np.ndarray, response: Response) -> tuple[np.ndarray, Callable]:
        sets = self._risk_sets(response)
        risks = _Risks(eta, response, sets)
        # The sums of fraction**n / totals**2 over each time's factors.
        a0, a1, a2 = (risks.by_time(sets.fraction**n / risks.totals**2) for n in range(3))

        def hessian(vectors: np.ndarray) -> np.ndarray:
            V = vectors.reshape(len(eta), -1)
            at_risk, failing = risks.sums(V)
            mean = risks.to_rows(a0 * at_risk - a1 * failing, a1 * at_risk - a2 * failing)
            return (risks.risk[:, None] * (risks.hazard[:, None] * V - mean)).reshape(vectors.shape)

        return risks.risk * risks.hazard - response.weights * response.status, hessian

    @override
    def curvatures(self, eta: np.ndarray, response: Response) -> np.ndarray:
        # Those of the equivalent Poisson model: each row's expected number of events.
        risks = _Risks(eta, response, self._risk_sets(response))
        return risks.risk * risks.hazard

    @override
    def contrasts(self, response: Response) -> Contrasts:
        # An event fits best when its risk is the largest in its risk set, which one comparison a
        # row can say. The first event at each time leads. It is compared with the leader before
        # it, and every other row with the last leader for whom that row was at risk.
        time, event = response.y, response.status > 0
        times, first = np.unique(time[event], return_index=True)
        leaders = np.flatnonzero(event)[first]
        place = np.searchsorted(times, time, side="right") - 1
        place[leaders] -= 1
        rows = np.flatnonzero(place >= 0)
        above = leaders[place[rows]]
        eye = sparse.eye_array(len(time), format="csr")
        tied_events = event[rows] & (time[rows] == time[above])
        return Contrasts(eye[above] - eye[rows], tied_events, np.ones(len(rows)))

    @override
    def bic_size(self, response: Response, n: float) -> float:
        return float(response.mass @ response.status)

    @override
    def observed(self, response: Response) -> np.ndarray:
        return response.status

    @override
    def likelihood(self, eta: Any, parameter: Any, response: Response) -> Any:
        from fatso_pm.distributions.custom import undrawable, with_density

        reason = "Cox's partial likelihood has no baseline hazard to draw times from."
        density = partial(_log_density, self._risk_sets(response), response.weights)
        draw = undrawable(reason, eta, len(response.y))
        return with_density("CoxPartialLikelihood", density, draw, eta)

    @override
    def log_likelihoods(self, eta: np.ndarray, parameter: Any, response: Response) -> np.ndarray:
        return -response.weights * np.apply_along_axis(self.losses, -1, eta, response)

    @override
    def draw(
        self,
        mean: np.ndarray,
        parameter: Any,
        trials: np.ndarray,
        exposure: np.ndarray | None,
        rng: np.random.Generator,
    ) -> np.ndarray:
        return mean

    @override
    def compiled(self, response: Response) -> CompiledLikelihood:
        return CompiledLikelihood(LikelihoodTerm.COX, risk_sets=self._risk_sets(response))
