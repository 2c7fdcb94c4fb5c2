"""Moves of sigma, of FATSO's scale and of alpha, each on its log."""

import math
from typing import Any

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.linalg import add_multiple
from fatso_pm.samplers.likelihoods import parameter_term
from fatso_pm.samplers.records import floats
from fatso_pm.samplers.zeros.target import accept_trial, column, copy, exponent, log_fit, look_up

SIGMA, SCALE, PARAMETER = range(3)
# A slice's first bracket spans so many standard errors, and may grow to so many times that.
BRACKET, MOST_BRACKETS = 6.0, 50
MOST_SHRINKINGS = 100  # by when the bracket is down to rounding


@kernel(error_model="numpy")
def _log_prior(table: Any, value: float) -> float:
    """Return the log density of the value's log."""
    return look_up(floats(table.knots), floats(table.logs), value)[0] + math.log(value)


@kernel(error_model="numpy")
def _log_density(model: Any, state: Any, which: int, log_value: float) -> float:
    """Set one scalar, and return the log density of its log given all else."""
    value, total = math.exp(log_value), 0.0
    if which == SIGMA:
        state.sigma = value
        if model.scale_per_sigma:
            state.scale = model.scale_per_sigma * value
        total = _log_prior(model.sigma, value)
    elif which == SCALE:
        state.scale = value
        total = _log_prior(model.scale, value)
    else:
        state.observed.parameter = value
        total = _log_prior(model.parameter, value) + parameter_term(state.observed)
    if which != SCALE:
        state.log_fit = log_fit(model, state, floats(state.eta), floats(state.slope))
        total += state.log_fit
    total -= exponent(state.s1, state.s2, model.terms.ratio, state.scale)
    return total - (state.dimensions - model.terms.lost_dimensions) * math.log(state.scale)


@kernel(error_model="numpy")
def _slice(
    model: Any, state: Any, which: int, value: float, information: float, rng: np.random.Generator
) -> None:
    """Draw one scalar by Neal's slice sampler, with stepping out."""
    start, width = math.log(value), BRACKET / math.sqrt(information)
    level = _log_density(model, state, which, start) - rng.standard_exponential()
    low = start - width * rng.random()
    high, down = low + width, int(MOST_BRACKETS * rng.random())
    up = MOST_BRACKETS - 1 - down
    while down and _log_density(model, state, which, low) > level:
        low, down = low - width, down - 1
    while up and _log_density(model, state, which, high) > level:
        high, up = high + width, up - 1
    for _ in range(MOST_SHRINKINGS):
        point = low + (high - low) * rng.random()
        if _log_density(model, state, which, point) > level:
            return
        low, high = (point, high) if point < start else (low, point)
    _log_density(model, state, which, start)


@kernel(error_model="numpy")
def _rescale(model: Any, state: Any, rng: np.random.Generator) -> None:
    """Multiply the scale and every term by one factor, which leaves FATSO's density as it is.

    Where the data say little, the terms pin the scale and the scale pins them. This frees both.
    """
    theta, eta = floats(state.theta), floats(state.trial_eta)
    factor = math.exp(rng.standard_normal() * math.exp(-rng.standard_exponential()))
    penalised = model.terms.of_coordinate.length - (model.prior_starts.length - 1)
    copy(floats(state.eta), eta)
    for j in range(penalised):
        if theta[j] != 0.0:
            add_multiple(eta, (factor - 1) * theta[j], column(model, j), len(eta))
    fit = log_fit(model, state, eta, floats(state.trial_slope))
    gain = _log_prior(model.scale, factor * state.scale) - _log_prior(model.scale, state.scale)
    if gain + fit - state.log_fit > -rng.standard_exponential():
        accept_trial(state, fit)
        for j in range(penalised):
            theta[j] *= factor
        state.scale *= factor
        state.s1 *= factor
        state.s2 *= factor**2


@kernel(error_model="numpy")
def move_scalars(model: Any, state: Any, rng: np.random.Generator) -> None:
    """Move each scalar that is not fixed."""
    if model.sigma.knots.length:
        _slice(model, state, SIGMA, state.sigma, 2 * state.observed.n, rng)
    if model.parameter.knots.length:
        _slice(model, state, PARAMETER, state.observed.parameter, 1 + state.observed.n / 10, rng)
    if model.scale.knots.length:
        _slice(model, state, SCALE, state.scale, 1 + 2.0 * state.dimensions, rng)
        # A rule that keeps a term in need not hold after a rescaling.
        if model.terms.optional == state.included.length:
            _rescale(model, state, rng)
