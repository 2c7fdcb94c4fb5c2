"""Run one chain, sweep after sweep, without Python's lock."""

import math
from typing import Any

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.samplers.records import floats, integers
from fatso_pm.samplers.zeros.collinear import toggle_jointly
from fatso_pm.samplers.zeros.hamiltonian import BLOCK, move_block, turn_direction
from fatso_pm.samplers.zeros.jumps import swap, toggle_each
from fatso_pm.samplers.zeros.scalars import move_scalars
from fatso_pm.samplers.zeros.target import copy, has_rules, refresh, span

# Warm-up steers the step size to this acceptance, at this rate, within these limits.
TARGET_ACCEPTANCE, LEARNING_RATE = 0.7, 0.1
LEAST_STEP, LARGEST_STEP = 1e-6, 0.8
# A draw holds theta, and then so many scalars: sigma, the scale and alpha.
SCALARS = 3


@kernel(inline="always")
def _move_included(model: Any, state: Any, adapting: bool, rng: np.random.Generator) -> None:
    """Move the coordinates that are in, or a random block of them if there are many."""
    of_coordinate, included = integers(model.terms.of_coordinate), integers(state.included)
    moving, count = np.empty(len(of_coordinate), np.int64), 0
    for j in range(len(moving)):
        if of_coordinate[j] < 0 or included[of_coordinate[j]]:
            moving[count] = j
            count += 1
    if not count:
        return
    block, taken = np.empty(min(count, BLOCK), np.int64), 0
    for a in range(count):  # Knuth's selection sampling, which keeps the order
        if (count - a) * rng.random() < len(block) - taken:
            block[taken] = moving[a]
            taken += 1
    acceptance = move_block(model, state, block, rng)
    if adapting:
        step = state.step * math.exp(LEARNING_RATE * (acceptance - TARGET_ACCEPTANCE))
        state.step = min(max(step, LEAST_STEP), LARGEST_STEP)


@kernel(inline="always")
def _sweep(model: Any, state: Any, adapting: bool, rng: np.random.Generator) -> None:
    refresh(model, state)
    for g in range(model.terms.optional):
        start, end = span(model, g)
        if end - start > 1 and has_rules(model, g) and not integers(state.included)[g]:
            turn_direction(model, state, g, rng)
    toggle_each(model, state, rng)
    swap(model, state, rng)
    toggle_jointly(model, state, rng)
    _move_included(model, state, adapting, rng)
    move_scalars(model, state, rng)
    state.sweeps += 1


@kernel(nogil=True)
def run(
    models: np.ndarray,
    states: np.ndarray,
    draws: np.ndarray,
    thin: int,
    adapting: bool,
    rng: np.random.Generator,
) -> int:
    """Fill the rows of ``draws``, one for each ``thin`` sweeps; return how many were filled.

    ``models`` and ``states`` each hold one record. Setting the state's ``stop`` ends the run.
    """
    model, state = models[0], states[0]
    for row in range(len(draws)):
        for _ in range(thin):
            if state.stop:
                return row
            _sweep(model, state, adapting, rng)
        copy(floats(state.theta), draws[row])
        draws[row, -3], draws[row, -2] = state.sigma, state.scale
        draws[row, -1] = state.observed.parameter
    return len(draws)
