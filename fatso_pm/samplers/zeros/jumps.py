"""Moves that change which terms are in: a birth, a death, and a swap of one term for another.

Each starts from the state without the term, and expands the log density there to second order. That
gives the term's odds and a proposal for its coordinates, and a Metropolis step corrects both. A
term with rules enters along its ``direction``, which is uniform on its cone while it is left out.
So the cone's mass cancels, and is never computed.
"""

import math
from typing import Any

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.geometry.norms import net_curvature, net_weights
from fatso_pm.linalg import add_multiple, dot
from fatso_pm.samplers.records import floats, integers
from fatso_pm.samplers.zeros.target import (
    accept_trial,
    column,
    copy,
    exponent,
    has_rules,
    length_of,
    log_entry,
    log_fit,
    span,
    tally,
)

LOG_2_PI = math.log(2 * math.pi)
# Whatever the expansion says, a birth is tried with at least this log probability.
LOG_LEAST_CHANCE = math.log(0.001)
# This share of the proposals ignores the gradient. Where the expansion overshoots, as it can for
# counts, a strong term still enters near zero, and other moves take it from there.
CAUTIOUS = 0.1
# A group's proposal and the prior's curvature at its length are matched in so many rounds.
MATCHING_ROUNDS = 3
OFFER_COST = 200  # in multiplications, beside the inner products


@kernel(error_model="numpy")
def _prior_slopes(model: Any, state: Any) -> tuple[float, float]:
    """Return the first two derivatives of minus the log prior in one more length, at zero."""
    l1, l2 = net_weights(state.s1, state.s2, model.terms.ratio)
    c0, _, _ = net_curvature(state.s1, state.s2, model.terms.ratio)
    return l1 / state.scale**2, (l2 + c0) / state.scale**2


@kernel(error_model="numpy")
def _prior_rise(model: Any, state: Any, length: float) -> float:
    """Return by how much FATSO's exponent rises with one more term of this length."""
    ratio, scale = model.terms.ratio, state.scale
    with_it = exponent(state.s1 + length, state.s2 + length**2, ratio, scale)
    return with_it - exponent(state.s1, state.s2, ratio, scale)


@kernel(error_model="numpy", inline="always")
def _peak(d: int, slope: float, curvature: float) -> float:
    """Return where ``d log(u) + slope u - curvature u**2 / 2`` is largest."""
    root = math.sqrt(slope**2 + 4 * curvature * d)
    return (slope + root) / (2 * curvature) if slope > 0 else 2 * d / (root - slope)


@kernel(error_model="numpy")
def _log_surface(d: int) -> float:
    return math.log(2) + d / 2 * math.log(math.pi) - math.lgamma(d / 2)


@kernel(error_model="numpy", inline="always")
def _offer(model: Any, state: Any, g: int, slope: np.ndarray, corner: float, bend: float) -> float:
    """Write a proposal for a term that is left out; return about its log odds, less `log_entry`.

    Without rules it is normal, with ``mean`` and ``precision``. With rules those two hold, at the
    term's first place, the slope and the curvature along its direction. ``corner`` and ``bend``
    are the `_prior_slopes`.
    """
    start, end = span(model, g)
    d, mean, precision = end - start, floats(state.mean), floats(state.precision)
    of_data, of_priors = floats(model.of_data), floats(model.of_priors)
    if has_rules(model, g):
        direction, along, curvature = floats(state.direction), -corner, bend
        for j in range(start, end):
            along += direction[j] * dot(column(model, j), slope, len(slope))
            curvature += direction[j] ** 2 * (of_data[j] / state.sigma**2 + of_priors[j])
        mean[start], precision[start] = along, curvature
        u = _peak(d, along, curvature)
        width = (LOG_2_PI - math.log(d + curvature * u * u)) / 2
        return _log_surface(d) + d * math.log(u) + along * u - curvature * u * u / 2 + width

    # The normal stands in for the prior at a typical length. For one coordinate it is made wider.
    u = _peak(d, -corner, bend)
    ridge = d / (u * u * (1 + corner * u / d**2))
    for j in range(start, end):
        mean[j] = dot(column(model, j), slope, len(slope))
        precision[j] = of_data[j] / state.sigma**2 + of_priors[j]
    for _ in range(MATCHING_ROUNDS if d > 1 else 0):
        square = 0.0
        for j in range(start, end):
            square += (mean[j] ** 2 / (precision[j] + ridge) + 1) / (precision[j] + ridge)
        u = math.sqrt(square)
        l1, l2 = net_weights(state.s1 + u, state.s2 + square, model.terms.ratio)
        ridge = (l1 / u + l2) / state.scale**2
    log_odds = square = 0.0
    for j in range(start, end):
        precision[j] += ridge
        mean[j] /= precision[j]
        square += mean[j] ** 2 + 1 / precision[j]
        log_odds += (precision[j] * mean[j] ** 2 + LOG_2_PI - math.log(precision[j])) / 2
    u = math.sqrt(square)
    rise = corner * u + bend * square / 2 if d == 1 else _prior_rise(model, state, u)
    return log_odds + ridge * square / 2 - rise


@kernel(error_model="numpy")
def _gamma(d: int, slope: float, curvature: float) -> tuple[float, float]:
    """Return the shape and the rate of the gamma law that matches a length's at its `_peak`."""
    u = _peak(d, slope, curvature)
    shape = d + curvature * u * u
    return shape, shape / u


@kernel(error_model="numpy")
def _draw(model: Any, state: Any, g: int, rng: np.random.Generator) -> None:
    """Write a draw from the term's latest `_offer` to ``theta``."""
    start, end = span(model, g)
    theta, mean, precision = floats(state.theta), floats(state.mean), floats(state.precision)
    trust = 0.0 if rng.random() < CAUTIOUS else 1.0
    if has_rules(model, g):
        shape, rate = _gamma(end - start, trust * mean[start], precision[start])
        length = rng.standard_gamma(shape) / rate
        for j in range(start, end):
            theta[j] = length * floats(state.direction)[j]
    else:
        for j in range(start, end):
            theta[j] = trust * mean[j] + rng.standard_normal() / math.sqrt(precision[j])


@kernel(error_model="numpy")
def _log_proposal(model: Any, state: Any, g: int, length: float, trust: float) -> float:
    """Return the log density of one part of `_draw`, at ``theta``."""
    start, end = span(model, g)
    theta, mean, precision = floats(state.theta), floats(state.mean), floats(state.precision)
    if has_rules(model, g):
        d = end - start
        shape, rate = _gamma(d, trust * mean[start], precision[start])
        of_length = shape * math.log(rate * length) - rate * length - math.lgamma(shape)
        return of_length - d * math.log(length) - _log_surface(d)
    total = 0.0
    for j in range(start, end):
        total += (
            math.log(precision[j]) - LOG_2_PI - precision[j] * (theta[j] - trust * mean[j]) ** 2
        )
    return total / 2


@kernel(error_model="numpy")
def _log_weight(model: Any, state: Any, g: int, length: float) -> float:
    """Return the log of the prior's gain from the term's ``theta``, over its proposal's density."""
    trusting = math.log(1 - CAUTIOUS) + _log_proposal(model, state, g, length, 1.0)
    cautious = math.log(CAUTIOUS) + _log_proposal(model, state, g, length, 0.0)
    mixture = max(trusting, cautious) + math.log1p(math.exp(-abs(trusting - cautious)))
    return log_entry(model, state, g) - _prior_rise(model, state, length) - mixture


@kernel()
def _shift_trial(model: Any, state: Any, g: int, sign: float) -> float:
    """Add the term's share to the trial's rows, or take it away; return their log density."""
    start, end = span(model, g)
    eta = floats(state.trial_eta)
    for j in range(start, end):
        add_multiple(eta, sign * floats(state.theta)[j], column(model, j), len(eta))
    return log_fit(model, state, eta, floats(state.trial_slope))


@kernel(error_model="numpy")
def _lift_out(model: Any, state: Any, g: int) -> tuple[float, float]:
    """Make the trial the state without an included term; return its length and the trial's fit."""
    start, end = span(model, g)
    length = length_of(model, floats(state.theta), g)
    for j in range(start, end):
        floats(state.direction)[j] = floats(state.theta)[j] / length
    tally(model, state, g, length, -1)
    copy(floats(state.eta), floats(state.trial_eta))
    return length, _shift_trial(model, state, g, -1.0)


@kernel()
def _leave_out(model: Any, state: Any, g: int) -> None:
    start, end = span(model, g)
    floats(state.theta)[start:end].fill(0.0)
    integers(state.included)[g] = 0


@kernel(error_model="numpy")
def _birth(model: Any, state: Any, g: int, log_chance: float, rng: np.random.Generator) -> bool:
    """Try a birth that was chosen with this log probability; say whether it happened."""
    _draw(model, state, g, rng)
    length = length_of(model, floats(state.theta), g)
    copy(floats(state.eta), floats(state.trial_eta))
    with_it = _shift_trial(model, state, g, 1.0)
    gain = with_it - state.log_fit + _log_weight(model, state, g, length)
    if not gain - log_chance > -rng.standard_exponential():
        _leave_out(model, state, g)
        return False
    accept_trial(state, with_it)
    tally(model, state, g, length, 1)
    integers(state.included)[g] = 1
    return True


@kernel(error_model="numpy")
def _death(model: Any, state: Any, g: int, rng: np.random.Generator) -> bool:
    """Try to leave a term out; say whether that happened."""
    length, without = _lift_out(model, state, g)
    corner, bend = _prior_slopes(model, state)
    log_odds = _offer(model, state, g, floats(state.trial_slope), corner, bend)
    log_chance = min(max(log_odds + log_entry(model, state, g), LOG_LEAST_CHANCE), 0.0)
    gain = state.log_fit - without + _log_weight(model, state, g, length)
    if not log_chance - gain > -rng.standard_exponential():
        tally(model, state, g, length, 1)
        return False
    accept_trial(state, without)
    _leave_out(model, state, g)
    return True


@kernel(error_model="numpy")
def toggle_each(model: Any, state: Any, rng: np.random.Generator) -> None:
    """Try a death for each included term, and at about its odds a birth for each of the others."""
    included, kinds, slope = (
        integers(state.included),
        integers(model.terms.kind),
        floats(state.slope),
    )
    corner = bend = entry = 0.0
    known_kind = -1  # for which those three are current
    for g in range(model.terms.optional):
        if included[g]:
            if _death(model, state, g, rng):
                known_kind = -1
            continue
        if kinds[g] != known_kind:
            corner, bend = _prior_slopes(model, state)
            entry, known_kind = log_entry(model, state, g), kinds[g]
        log_odds = entry + _offer(model, state, g, slope, corner, bend)
        log_chance = min(max(log_odds, LOG_LEAST_CHANCE), 0.0)
        if log_chance > -rng.standard_exponential() and _birth(model, state, g, log_chance, rng):
            known_kind = -1
    state.work += model.columns.length + OFFER_COST * model.terms.optional


@kernel(error_model="numpy")
def swap(model: Any, state: Any, rng: np.random.Generator) -> None:
    """Take a random term out, and offer its place to all that are left out, at about their odds.

    Among correlated columns this hands an effect from one to another, where neither a birth nor a
    death alone would be accepted.
    """
    included, kinds, optional = (
        integers(state.included),
        integers(model.terms.kind),
        model.terms.optional,
    )
    if not 0 < state.size < optional:
        return
    old, place = -1, int(rng.random() * state.size)
    while place >= 0:
        old += 1
        place -= included[old]
    old_length, _ = _lift_out(model, state, old)
    corner, bend = _prior_slopes(model, state)
    log_odds, slope = np.full(optional, -math.inf), floats(state.trial_slope)
    entry, known_kind, best = 0.0, -1, -math.inf
    for g in range(optional):
        if g == old or not included[g]:
            if kinds[g] != known_kind:
                entry, known_kind = log_entry(model, state, g), kinds[g]
            log_odds[g] = entry + _offer(model, state, g, slope, corner, bend)
            best = max(best, log_odds[g])
    state.work += model.columns.length + OFFER_COST * optional
    cumulative, total = np.empty(optional), 0.0
    for g in range(optional):
        total += math.exp(log_odds[g] - best)
        cumulative[g] = total
    new, level = 0, rng.random() * total
    while new < optional - 1 and cumulative[new] <= level:
        new += 1
    if new != old and math.isfinite(total):
        old_weight = state.log_fit + _log_weight(model, state, old, old_length) - log_odds[old]
        _draw(model, state, new, rng)
        length = length_of(model, floats(state.theta), new)
        with_new = _shift_trial(model, state, new, 1.0)
        weight = with_new + _log_weight(model, state, new, length) - log_odds[new]
        if weight - old_weight > -rng.standard_exponential():
            accept_trial(state, with_new)
            _leave_out(model, state, old)
            tally(model, state, new, length, 1)
            included[new] = 1
            return
        _leave_out(model, state, new)
    tally(model, state, old, old_length, 1)
