"""A birth or a death in which the included coefficients make up for the change.

Among collinear columns, such as a year and its square, one term may add nothing until the others
move with it, and two may matter only together. So a term, or a term and its partner, enters along
what the included columns leave unexplained. That is a shear, which needs no Jacobian.
"""

import math
from typing import Any

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.linalg import add_multiple, dot
from fatso_pm.samplers.records import floats, integers
from fatso_pm.samplers.zeros.hamiltonian import BLOCK, whitening
from fatso_pm.samplers.zeros.jumps import LOG_2_PI
from fatso_pm.samplers.zeros.target import (
    accept_trial,
    column,
    copy,
    exponent,
    length_of,
    log_entry,
    log_fit,
    span,
    tally,
)


@kernel(inline="always")
def _block(model: Any, state: Any, terms: np.ndarray) -> tuple[np.ndarray, int]:
    """List the coordinates that are in and free of rules, and last those of the ``terms``.

    Return the list, and how many the terms have.
    """
    of_coordinate, included = integers(model.terms.of_coordinate), integers(state.included)
    block, count = np.empty(len(of_coordinate), np.int64), 0
    for j in range(len(block)):
        g = of_coordinate[j]
        is_other = g < 0 or (included[g] and g != terms[0] and g != terms[-1])
        if is_other and not integers(model.walls.involved)[j]:
            block[count] = j
            count += 1
    others = count
    for g in terms:
        start, end = span(model, g)
        for j in range(start, end):
            block[count] = j
            count += 1
    return block[:count], count - others


@kernel()
def _count(model: Any, state: Any, terms: np.ndarray, change: int) -> float:
    """Count the terms in or out, with no length; return the change in `log_entry`'s prior."""
    total = 0.0
    for g in terms:
        total += log_entry(model, state, g) if change > 0 else 0.0
        tally(model, state, g, 0.0, change)
        total -= log_entry(model, state, g) if change < 0 else 0.0
        integers(state.included)[g] += change
    return total


@kernel(error_model="numpy")
def toggle_jointly(model: Any, state: Any, rng: np.random.Generator) -> None:
    """Try that move for one term without rules, chosen the more often the more collinear it is."""
    included, theta, chances = (
        integers(state.included),
        floats(state.theta),
        floats(model.joint_chances),
    )
    g, level = 0, rng.random()
    if not len(chances) or level >= chances[-1]:
        return
    while chances[g] <= level:
        g += 1
    terms = np.full(1 if rng.random() < 0.5 or integers(model.partners)[g] == g else 2, g)
    terms[1:].fill(integers(model.partners)[g])
    block, d = _block(model, state, terms)
    if included[terms[-1]] != included[g] or len(block) > BLOCK:
        return

    size, eta, change = len(block), floats(state.trial_eta), 1 - 2 * included[g]
    columns, old = np.empty((size, len(eta))), np.empty(size)
    for a in range(size):
        copy(column(model, block[a]), columns[a])
        old[a] = theta[block[a]]
    s1, s2, ratio = state.s1, state.s2, model.terms.ratio
    # The last rows of the larger model's whitening are the directions, in units of their sd.
    gain = _count(model, state, terms, 1) if change > 0 else 0.0
    directions = whitening(model, state, block, columns)[size - d :]
    gain += _count(model, state, terms, -1) if change < 0 else 0.0
    steps, move = np.empty(d), np.zeros(size)
    mean = np.dot(directions, np.dot(columns, floats(state.slope)))
    for a in range(d - 1, -1, -1):
        own = size - d + a
        # A death takes the steps that bring each of the terms' coordinates to zero.
        to_zero = (old[own] + move[own]) / directions[a, own]
        steps[a] = mean[a] + rng.standard_normal() if change > 0 else to_zero
        add_multiple(move, change * steps[a], directions[a], size)
    for a in range(size):
        theta[block[a]] = old[a] + move[a] if change > 0 or a < size - d else 0.0
    copy(floats(state.eta), eta)
    add_multiple(eta, 1.0, np.dot(move, columns), len(eta))
    fit = log_fit(model, state, eta, floats(state.trial_slope))
    if change < 0:
        mean = np.dot(directions, np.dot(columns, floats(state.trial_slope)))
    add_multiple(steps, -1.0, mean, d)
    log_proposal = -(dot(steps, steps, d) + d * LOG_2_PI) / 2
    for a in range(d):
        log_proposal -= math.log(directions[a, size - d + a])

    state.s1 = state.s2 = 0.0
    for h in range(len(included)):
        length = length_of(model, theta, h) if included[h] else 0.0
        state.s1 += length
        state.s2 += length**2
    gain += exponent(s1, s2, ratio, state.scale) - exponent(state.s1, state.s2, ratio, state.scale)
    if gain + fit - state.log_fit - change * log_proposal > -rng.standard_exponential():
        accept_trial(state, fit)
        return
    _count(model, state, terms, -change)
    state.s1, state.s2 = s1, s2
    for a in range(size):
        theta[block[a]] = old[a]
