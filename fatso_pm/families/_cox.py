"""Cox's partial likelihood. See docs/mathematics.md, "The partial likelihood"."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, override

import numpy as np
import pandas as pd
from scipy import sparse, special

from fatso_pm.errors import listing, one_of
from fatso_pm.families.base import Baseline, Contrasts, Family, LogLink
from fatso_pm.families.compiled import ROOT, CompiledLikelihood, LikelihoodTerm, RiskSets
from fatso_pm.families.response import Response, finite, indicator
from fatso_pm.families.risk_sets import EventTimes, Risks, risk_sets
from fatso_pm.families.strata import read_strata, strata_columns

_CENSORED = re.compile(r"\b(censor|alive|living|no\b|false)", re.IGNORECASE)


def cox(event: Any, ties: str = "efron", strata: Any = None, entry: Any = None) -> Family:
    """Cox's partial likelihood, for a response of times.

    The model has no intercept, and predicts the risk relative to the training rows' means.

    Parameters
    ----------
    event : str or array
        Who had an event and who was censored, or the name of that column. It may be bool, 0/1,
        1/2, or two labels of which one says "censored", "alive", "living" or "no".
    ties : {"efron", "breslow"}
        The rule for events at the same time.
    strata : str, list of str or array, optional
        The groups that have baseline hazards of their own, or the names of their columns.
    entry : str or array, optional
        The time after which each row is at risk, on the response's clock, or that column's name.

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
    >>> cox(event="status", strata="hospital", entry="age_at_entry")
    cox(ties='efron', strata='hospital', entry='age_at_entry')
    """
    if event is None:
        raise ValueError("cox needs `event`: a column name or an array, 1 for an event.")
    return Cox(one_of("ties", ties, ["efron", "breslow"]), event, strata, entry)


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


def _entry(name: str, times: np.ndarray, column: pd.Series) -> np.ndarray:
    """Read when each row starts to be at risk."""
    entry = finite("entry", column)
    if len(late := np.flatnonzero(entry >= times)):
        raise ValueError(
            f"A row is at risk after its entry, so entry must be less than {name!r}. It is not in "
            f"{len(late)} rows, such as one with entry {entry[late[0]]:g} and {name} "
            f"{times[late[0]]:g}. Put both on one clock, and leave out rows with no time at risk."
        )
    return entry


def _paths(parent: np.ndarray) -> sparse.csr_array:
    """Return the matrix that adds up each node and its ancestors."""
    below = np.flatnonzero(parent != ROOT)
    step = sparse.csr_array((np.ones(len(below)), (below, parent[below])), (len(parent),) * 2)
    paths = reach = sparse.eye_array(len(parent), format="csr")
    while (reach := reach @ step).nnz:
        paths = paths + reach
    return paths


def _log_density(sets: RiskSets, weights: np.ndarray, status: Any, eta: Any) -> Any:
    """Return minus `Cox.losses` as a graph, from a shallow forest."""
    import pytensor.tensor as pt

    from fatso_pm.distributions.frozen import frozen
    from fatso_pm.distributions.graph import constant, dot

    shape = len(sets.parent), len(weights)
    members = sparse.csr_array((np.ones(len(sets.rows)), (sets.nodes, sets.rows)), shape)
    events = sparse.csr_array((np.ones(len(sets.events)), (sets.event_nodes, sets.events)), shape)
    paths = _paths(sets.parent)

    def by_time(values: Any) -> Any:
        return pt.zeros(len(sets.parent))[sets.time].inc(sets.count * values)

    eta = eta - frozen(eta.max())
    risk = constant(weights) * pt.exp(eta)
    at_risk, failing = dot(paths, dot(members, risk)), dot(events, risk)
    totals = at_risk[sets.time] - sets.fraction * failing[sets.time]
    log_total = by_time(pt.log(totals)) / np.where(sets.deaths > 0, sets.deaths, 1)
    hazard = dot(members.T, dot(paths.T, by_time(1 / totals)))
    hazard -= dot(events.T, by_time(sets.fraction / totals))
    return status * (eta - dot(events.T, log_total) + 1) - pt.exp(eta) * hazard


@dataclass(frozen=True, eq=False, repr=False)
class Cox(LogLink):
    """Minus the log partial likelihood."""

    ties: str
    event: Any
    strata: Any = None
    entry: Any = None

    name = "cox"
    has_intercept = False
    compares_rows = True
    has_baseline = True
    predicted_name = "relative_risk"

    def __repr__(self) -> str:
        # Stored posteriors name their family by this, so it says which columns shape the risk sets.
        shown = [f"ties={self.ties!r}"]
        if strata := list(strata_columns(self.strata).values()):
            shown.append(f"strata={self.strata!r}" if isinstance(strata[0], str) else "strata=...")
        if self.entry is not None:
            shown.append(f"entry={self.entry!r}" if isinstance(self.entry, str) else "entry=...")
        return f"cox({', '.join(shown)})"

    @property
    @override
    def columns(self) -> dict[str, Any]:
        entry = {} if self.entry is None else {"entry": self.entry}
        return {"event": self.event} | strata_columns(self.strata) | entry

    @override
    def outcome(self, name: str, y: pd.Series, extras: dict[str, pd.Series]) -> dict[str, Any]:
        column_name = self.event if isinstance(self.event, str) else "event"
        status, label = _events(column_name, extras["event"])
        if not status.any():
            raise ValueError("There are no events: every time is censored.")
        fields = {"y": finite(name, y), "status": status, "event": label}
        if strata := {role: extras[role] for role in strata_columns(self.strata)}:
            fields["stratum"], fields["strata"] = read_strata(strata)
        if self.entry is not None:
            fields["entry"] = _entry(name, fields["y"], extras["entry"])
        return fields

    def _risks(self, eta: np.ndarray, response: Response) -> Risks:
        return Risks(eta, response.weights, risk_sets(response, self.ties == "efron"))

    @override
    def mean_label(self, name: str, response: Response) -> str:
        return "mean relative risk"

    @override
    def level(self, response: Response) -> float:
        return 0.0

    @override
    def losses(self, eta: np.ndarray, response: Response) -> np.ndarray:
        # Rows share the loss as they do in the equivalent Poisson likelihood.
        risks = self._risks(eta, response)
        events, nodes, losses = risks.sets.events, risks.sets.event_nodes, risks.expected
        log_total = risks.by_time(np.log(risks.totals))[nodes, 0] / risks.sets.deaths[nodes]
        losses[events] += log_total - (eta[events] - risks.largest[nodes]) - 1
        return losses

    @override
    def deviance(self, eta: np.ndarray, response: Response) -> float:
        return 2 * self.loss(eta, response)

    @override
    def deviances(self, eta: np.ndarray, response: Response) -> np.ndarray:
        # Those of the equivalent Poisson model, which are Therneau, Grambsch and Fleming's.
        return 2 * special.kl_div(response.status, self._risks(eta, response).expected)

    @override
    def residuals(self, eta: np.ndarray, response: Response) -> np.ndarray:
        return response.status - self._risks(eta, response).expected

    @override
    def derivatives(self, eta: np.ndarray, response: Response) -> tuple[np.ndarray, Callable]:
        risks = self._risks(eta, response)
        # The sums of fraction**n / totals**2 over each time's factors.
        a0, a1, a2 = (risks.by_time(risks.sets.fraction**n / risks.totals**2) for n in range(3))

        def hessian(vectors: np.ndarray) -> np.ndarray:
            V = vectors.reshape(len(eta), -1)
            at_risk, failing = risks.sums(V)
            mean = risks.to_rows(a0 * at_risk - a1 * failing, a1 * at_risk - a2 * failing)
            return (risks.weights * (risks.expected[:, None] * V - mean)).reshape(vectors.shape)

        return response.weights * (risks.expected - response.status), hessian

    @override
    def curvatures(self, eta: np.ndarray, response: Response) -> np.ndarray:
        # Those of the equivalent Poisson model.
        return response.weights * self._risks(eta, response).expected

    @override
    def contrasts(self, response: Response) -> Contrasts:
        # An event fits best when its risk is the largest in its risk set. The first event at each
        # time leads, and each row is compared with the last other leader for whom it was at risk.
        # That leader is below those of its own earlier times, so only times before its entry
        # call for another comparison.
        times, events = EventTimes.of(response), np.flatnonzero(response.status)
        leaders = events[np.unique(times.stop[events], return_index=True)[1]]
        rows, time = np.arange(len(response.y)), times.stop - 1
        time[leaders] -= 1
        pairs = [np.zeros((2, 0), int)]
        while (left := time >= times.start[rows]).any():
            rows, above = rows[left], leaders[time[left]]
            pairs.append(np.array([above, rows]))
            time = times.start[above] - 1
        above, rows = np.hstack(pairs)
        eye = sparse.eye_array(len(response.y), format="csr")
        tied_events = (response.status[rows] > 0) & (response.y[rows] == response.y[above])
        return Contrasts(eye[above] - eye[rows], tied_events, np.ones(len(rows)))

    @override
    def baseline(self, eta: np.ndarray, response: Response) -> Baseline:
        times, sets = EventTimes.of(response), risk_sets(response, efron=False)
        log_at_risk = np.empty((len(eta), len(sets.time)))
        for draw, of_rows in enumerate(eta):
            risks = Risks(of_rows, response.weights, sets)
            log_at_risk[draw] = np.log(risks.totals) + risks.largest[sets.time]
        return Baseline(times.stratum, times.time, sets.count, log_at_risk)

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
        sets = risk_sets(response, self.ties == "efron", shallow=True)
        density = partial(_log_density, sets, response.weights)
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
        sets = risk_sets(response, self.ties == "efron")
        return CompiledLikelihood(LikelihoodTerm.COX, risk_sets=sets)
