"""The linear predictor and the log-likelihoods, each with its gradient. Constants are left out.

Each term returns the weighted sum over the rows, and writes its gradient in ``eta`` to ``d_eta``.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.families.compiled import ROOT, LikelihoodTerm, RiskSets
from fatso_pm.linalg import add_multiple, dot
from fatso_pm.samplers.records import (
    NO_FLOATS,
    NO_INTEGERS,
    Floats,
    Integers,
    LinearMap,
    add_transposed,
    floats,
    integers,
    times,
)
from fatso_pm.samplers.special import erfcx, softplus

TINY = 1e-300  # keeps a log probability of failure below 0


class LinearPredictor(NamedTuple):
    """``eta = columns @ b + ones * (intercept + level_row @ b) + offset``.

    ``level_row`` makes up for the centring of the columns, and picks an intercept that is in ``b``.
    ``ones`` is all 1, unless a QR factorisation has reduced the rows.
    """

    columns: LinearMap
    ones: Floats
    level_row: Floats
    offset: Floats


@kernel()
def linear_predictor(design: Any, b: np.ndarray, intercept: float) -> np.ndarray:
    """Return ``eta``."""
    eta = times(design.columns, b)
    level = intercept + dot(floats(design.level_row), b, len(b))
    add_multiple(eta, level, floats(design.ones), len(eta))
    add_multiple(eta, 1.0, floats(design.offset), len(eta))
    return eta


@kernel()
def linear_predictor_gradient(design: Any, d_eta: np.ndarray, d_b: np.ndarray) -> float:
    """Add the gradient in ``b``, and return that in the intercept."""
    d_level = dot(d_eta, floats(design.ones), len(d_eta))
    add_transposed(d_b, 1.0, design.columns, d_eta)
    add_multiple(d_b, d_level, floats(design.level_row), len(d_b))
    return d_level


class RiskFactors(NamedTuple):
    """The fields of `RiskSets` that the partial likelihood reads. By default there are none."""

    parent: Integers = NO_INTEGERS
    rows: Integers = NO_INTEGERS
    nodes: Integers = NO_INTEGERS
    events: Integers = NO_INTEGERS
    event_nodes: Integers = NO_INTEGERS
    time: Integers = NO_INTEGERS
    counts: Floats = NO_FLOATS
    fraction: Floats = NO_FLOATS


def risk_factors(sets: RiskSets | None) -> RiskFactors:
    """Return a family's risk sets as the density reads them."""
    if sets is None:
        return RiskFactors()
    forest = sets.parent, sets.rows, sets.nodes, sets.events, sets.event_nodes
    return RiskFactors(*forest, sets.time, sets.count, sets.fraction)


class Observed(NamedTuple):
    """What the likelihood observes in each row, and the number ``n`` of observations.

    A Gaussian's ``y`` and ``weights`` are those of the few rows that a QR factorisation leaves.
    Only a binomial reads ``trials``. The ``parameter`` is a quantile, or alpha.
    """

    term: LikelihoodTerm
    y: Floats
    weights: Floats
    trials: Floats
    n: float
    parameter: float
    risks: RiskFactors


@kernel(error_model="numpy")
def gaussian(data: Any, eta: np.ndarray, sigma: float, d_eta: np.ndarray) -> tuple[float, float]:
    """Return ``-sum(w * (y - eta)**2) / (2 sigma**2) - n log(sigma)``, and its log-sigma slope."""
    y, weights = floats(data.y), floats(data.weights)
    squares = 0.0
    for i in range(len(eta)):
        d_eta[i] = weights[i] * (y[i] - eta[i]) / sigma**2
        squares += d_eta[i] * (y[i] - eta[i])
    return -squares / 2 - data.n * math.log(sigma), squares - data.n


@kernel(error_model="numpy")
def poisson(data: Any, eta: np.ndarray, d_eta: np.ndarray) -> float:
    """Return ``sum(w * (y * eta - exp(eta)))``."""
    y, weights = floats(data.y), floats(data.weights)
    total = 0.0
    for i in range(len(eta)):
        mean = math.exp(eta[i])
        total += weights[i] * (y[i] * eta[i] - mean)
        d_eta[i] = weights[i] * (y[i] - mean)
    return total


@kernel(error_model="numpy")
def negative_binomial(data: Any, eta: np.ndarray, d_eta: np.ndarray) -> float:
    """Return ``-sum(w * (y * log(1 + alpha / mean) + alpha * log(1 + mean / alpha)))``."""
    y, weights, alpha = floats(data.y), floats(data.weights), data.parameter
    total, log_alpha = 0.0, math.log(alpha)
    for i in range(len(eta)):
        excess = eta[i] - log_alpha
        small, share = softplus(-abs(excess))
        total -= weights[i] * ((y[i] + alpha) * small + max(alpha * excess, -y[i] * excess))
        of_mean, of_alpha = (1 - share, share) if excess > 0 else (share, 1 - share)
        d_eta[i] = weights[i] * (y[i] * of_alpha - alpha * of_mean)
    return total


@kernel(error_model="numpy")
def parameter_term(data: Any) -> float:
    """Return what `negative_binomial` leaves out that depends on alpha."""
    y, weights, alpha = floats(data.y), floats(data.weights), data.parameter
    total, of_alpha = 0.0, math.lgamma(alpha)
    for i in range(len(y)):
        if y[i] > 0:
            total += weights[i] * (math.lgamma(y[i] + alpha) - of_alpha)
    return total


@kernel(error_model="numpy")
def quantile(data: Any, eta: np.ndarray, d_eta: np.ndarray) -> float:
    """Return ``-sum(w * r * (q - (r < 0)))`` for ``r = y - eta``; ``w`` has the working scales."""
    y, weights = floats(data.y), floats(data.weights)
    total = 0.0
    for i in range(len(eta)):
        d_eta[i] = weights[i] * (data.parameter - 1 if y[i] < eta[i] else data.parameter)
        total -= d_eta[i] * (y[i] - eta[i])
    return total


@kernel(error_model="numpy")
def logit(eta: float, success: bool) -> tuple[float, float]:
    """Return ``-log(1 + exp(-eta))`` and its slope; for a failure, the same of ``-eta``."""
    sign = 1.0 if success else -1.0
    minus_value, slope = softplus(-sign * eta)
    return -minus_value, sign * slope


@kernel(error_model="numpy")
def probit(eta: float, success: bool) -> tuple[float, float]:
    """Return ``log(erfc(-eta / sqrt(2)) / 2)`` and its slope; for a failure, that of ``-eta``."""
    sign = 1.0 if success else -1.0
    x = -sign * eta / math.sqrt(2.0)
    scaled = erfcx(x)
    value = math.log(scaled / 2) - x * x if x > 0 else math.log(math.erfc(x) / 2)
    return value, sign * math.sqrt(2 / math.pi) / scaled


@kernel(error_model="numpy")
def _from_failure(log_failure: float, slope: float, success: bool) -> tuple[float, float]:
    """Return the log probability of an outcome and its slope, given those of a failure."""
    if success:
        return math.log(-math.expm1(log_failure)), -slope / math.expm1(-log_failure)
    return log_failure, slope


@kernel(error_model="numpy")
def _outcome(term: int, eta: float, success: bool) -> tuple[float, float]:
    """Return the log probability of one trial, and its slope."""
    if term == LikelihoodTerm.LOGIT:
        return logit(eta, success)
    if term == LikelihoodTerm.PROBIT:
        return probit(eta, success)
    if term == LikelihoodTerm.CLOGLOG:  # log(1 - p) = -exp(eta)
        rate = math.exp(eta)
        return _from_failure(-rate, -rate, success)
    if term == LikelihoodTerm.LOG_COMPLEMENT:  # log(1 - p) = eta
        return _from_failure(min(eta, -TINY), 1.0, success)
    return math.nan, math.nan


@kernel(error_model="numpy")
def binomial(data: Any, eta: np.ndarray, d_eta: np.ndarray) -> float:
    """Return ``sum(w * (y * log(p) + (trials - y) * log(1 - p)))``."""
    y, weights, trials = floats(data.y), floats(data.weights), floats(data.trials)
    total = 0.0
    for i in range(len(eta)):
        d_eta[i] = 0.0
        for count, success in ((y[i], True), (trials[i] - y[i], False)):
            if count > 0:
                value, slope = _outcome(data.term, eta[i], success)
                total += weights[i] * count * value
                d_eta[i] += weights[i] * count * slope
    return total


@kernel(error_model="numpy")
def cox(data: Any, eta: np.ndarray, d_eta: np.ndarray) -> float:
    """Return ``sum(w * status * eta) - sum(count * log(at_risk - fraction * failing))``.

    The second sum is over the factors. ``at_risk`` adds up ``w * exp(eta)`` over the members of a
    factor's node and of its ancestors, and ``failing`` over the events there. See `RiskSets`, and
    docs/mathematics.md, "The partial likelihood".
    """
    sets, status, weights = data.risks, floats(data.y), floats(data.weights)
    parent, rows, nodes = integers(sets.parent), integers(sets.rows), integers(sets.nodes)
    events, event_nodes = integers(sets.events), integers(sets.event_nodes)
    time, counts, fraction = integers(sets.time), floats(sets.counts), floats(sets.fraction)
    largest, total, risk = eta.max(), 0.0, np.empty(len(eta))
    for i in range(len(eta)):
        d_eta[i] = weights[i] * status[i]
        total += d_eta[i] * (eta[i] - largest)
        risk[i] = weights[i] * math.exp(eta[i] - largest)
    at_risk, failing = np.zeros(len(parent)), np.zeros(len(parent))
    for i in range(len(rows)):
        at_risk[nodes[i]] += risk[rows[i]]
    for i in range(len(events)):
        failing[event_nodes[i]] += risk[events[i]]
    for node in range(len(parent)):
        if parent[node] != ROOT:
            at_risk[node] += at_risk[parent[node]]

    # The gradient in at_risk is minus the hazard, and that in failing is the tie correction.
    hazard, tie_correction = np.zeros(len(parent)), np.zeros(len(parent))
    for factor in range(len(time)):
        t = time[factor]
        denominator = at_risk[t] - fraction[factor] * failing[t]
        total -= counts[factor] * math.log(denominator)
        hazard[t] += counts[factor] / denominator
        tie_correction[t] += counts[factor] * fraction[factor] / denominator
    for node in range(len(parent) - 1, -1, -1):
        if parent[node] != ROOT:
            hazard[parent[node]] += hazard[node]
    for i in range(len(rows)):
        d_eta[rows[i]] -= risk[rows[i]] * hazard[nodes[i]]
    for i in range(len(events)):
        d_eta[events[i]] += risk[events[i]] * tie_correction[event_nodes[i]]
    return total


@kernel(error_model="numpy")
def log_likelihood(
    data: Any, eta: np.ndarray, sigma: float, d_eta: np.ndarray
) -> tuple[float, float]:
    """Return the family's term and its slope in log sigma. One that is not listed gives NaN."""
    if data.term == LikelihoodTerm.GAUSSIAN:
        return gaussian(data, eta, sigma, d_eta)
    if data.term == LikelihoodTerm.POISSON:
        return poisson(data, eta, d_eta), 0.0
    if data.term == LikelihoodTerm.NEGATIVE_BINOMIAL:
        return negative_binomial(data, eta, d_eta), 0.0
    if data.term == LikelihoodTerm.QUANTILE:
        return quantile(data, eta, d_eta), 0.0
    if data.term == LikelihoodTerm.COX:
        return cox(data, eta, d_eta), 0.0
    return binomial(data, eta, d_eta), 0.0
