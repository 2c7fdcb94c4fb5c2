"""Joint moves of the included coefficients: Hamiltonian steps that bounce off the rules.

The mass matrix is the posterior's precision under the model's fixed weights. It depends on which
terms are in, but not on their values, so each move is reversible.
"""

import math
from typing import Any

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.geometry.norms import net_weights
from fatso_pm.linalg import TINY, add_multiple, cholesky, dot, triangular_inverse
from fatso_pm.samplers.records import floats, integers
from fatso_pm.samplers.zeros.target import (
    accept_trial,
    column,
    copy,
    exponent,
    length_of,
    log_fit,
    span,
)

BLOCK = 64  # the most coordinates that move together, at a cost that grows as their cube
# In standard deviations: about a quarter turn of a normal's orbit gives an independent draw.
PATH_LENGTH = 1.5
MOST_STEPS = 20
MOST_BOUNCES = 1000  # in one step; more are a rejection
# An equality that keeps less than this share of its squared length repeats the ones before it.
REPEATED = 1e-18
DIRECTION_STEP, DIRECTION_STEPS = 0.3, 5


@kernel(error_model="numpy")
def _drift(
    position: np.ndarray, momentum: np.ndarray, time: float, normals: np.ndarray, room: np.ndarray
) -> bool:
    """Move in a straight line, reflected where ``normals @ position`` reaches ``room``.

    Say whether that came to an end.
    """
    d = len(position)
    for _ in range(MOST_BOUNCES):
        wall, first, speed = -1, time, 0.0
        for r in range(len(room)):
            rate = dot(normals[r], momentum, d)
            gap = max(room[r] - dot(normals[r], position, d), 0.0)
            if gap < first * rate:
                wall, first, speed = r, gap / rate, rate
        add_multiple(position, first, momentum, d)
        if wall < 0:
            return True
        time -= first
        add_multiple(momentum, -2 * speed / dot(normals[wall], normals[wall], d), normals[wall], d)
    return False


@kernel()
def _project(vector: np.ndarray, fixed: np.ndarray) -> None:
    """Take out of a vector its parts along the orthonormal rows ``fixed``."""
    for row in fixed:
        add_multiple(vector, -dot(row, vector, len(row)), row, len(row))


@kernel(error_model="numpy")
def _walls(
    model: Any, theta: np.ndarray, block: np.ndarray, root: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rules on a step ``v @ root`` of the ``block``, as rules on ``v``.

    That is orthonormal rows that ``v`` may not change, and the normals and room of inequalities.
    """
    walls, d = model.walls, len(block)
    indptr, indices, data = integers(walls.indptr), integers(walls.indices), floats(walls.data)
    place = np.full(len(theta) if walls.h.length else 0, -1)
    for a in range(d if walls.h.length else 0):
        place[block[a]] = a
    touching, count = np.empty(walls.h.length, np.int64), 0
    # A bounce must keep every equality, so all of those come first.
    for equalities in (1, 0):
        for r in range(walls.h.length):
            for e in range(indptr[r], indptr[r + 1]):
                if place[indices[e]] >= 0 and integers(walls.is_equality)[r] == equalities:
                    touching[count] = r
                    count += 1
                    break
    fixed, normals, room = np.empty((count, d)), np.empty((count, d)), np.empty(count)
    n_fixed = n_normals = 0
    for r in touching[:count]:
        row, gap = np.zeros(d), floats(walls.h)[r]
        for e in range(indptr[r], indptr[r + 1]):
            gap -= data[e] * theta[indices[e]]
            if place[indices[e]] >= 0:
                for a in range(d):
                    row[a] += root[a, place[indices[e]]] * data[e]
        whole = dot(row, row, d)
        _project(row, fixed[:n_fixed])
        _project(row, fixed[:n_fixed])  # once more, for what rounding left
        left = dot(row, row, d)
        if left <= REPEATED * whole:
            continue
        if integers(walls.is_equality)[r]:
            for a in range(d):
                fixed[n_fixed, a] = row[a] / math.sqrt(left)
            n_fixed += 1
        else:
            copy(row, normals[n_normals])
            room[n_normals] = gap
            n_normals += 1
    return fixed[:n_fixed], normals[:n_normals], room[:n_normals]


@kernel(error_model="numpy")
def whitening(model: Any, state: Any, block: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the inverse of the mass matrix's Cholesky factor."""
    n, weights = state.observed.y.length, floats(model.weights)
    weighted = np.empty_like(columns)
    for a in range(len(block)):
        for i in range(len(weights)):
            weighted[a, i] = columns[a, i] * weights[i] * (state.sigma**-2 if i < n else 1.0)
    mass = np.dot(weighted, columns.T)
    for a in range(len(block)):
        g = integers(model.terms.of_coordinate)[block[a]]
        if g >= 0:
            # Alone, a term's coordinates have the sd of the scale. Others crowd it, the more so
            # the nearer the ratio is to 1.
            start, end = span(model, g)
            crowding = 3 * (state.dimensions / (end - start) - 1) / (model.terms.ratio + 1) ** 2
            mass[a, a] += (1 + crowding) / state.scale**2
    cholesky(mass, 0.0)
    state.work += len(block) ** 2 * (len(weights) + len(block)) / 2
    return triangular_inverse(mass)


@kernel(error_model="numpy")
def _sums(model: Any, theta: np.ndarray, block: np.ndarray, lengths: np.ndarray) -> tuple:
    """Return FATSO's two sums over the terms that a sorted block touches; write their lengths."""
    of_coordinate, last = integers(model.terms.of_coordinate), -1
    s1 = s2 = length = 0.0
    for a in range(len(block)):
        g = of_coordinate[block[a]]
        if g >= 0 and g != last:
            length, last = length_of(model, theta, g), g
            s1 += length
            s2 += length**2
        lengths[a] = length if g >= 0 else -1.0
    return s1, s2


@kernel(error_model="numpy")
def move_block(model: Any, state: Any, block: np.ndarray, rng: np.random.Generator) -> float:
    """Move the sorted coordinates ``block`` together; return the probability of acceptance."""
    theta, d, ratio, scale = floats(state.theta), len(block), model.terms.ratio, state.scale
    eta, slope = floats(state.trial_eta), floats(state.trial_slope)
    columns, old, lengths = np.empty((d, len(eta))), np.empty(d), np.empty(d)
    for a in range(d):
        copy(column(model, block[a]), columns[a])
        old[a] = theta[block[a]]
    root = whitening(model, state, block, columns)
    fixed, normals, room = _walls(model, theta, block, root)
    own_s1, own_s2 = _sums(model, theta, block, lengths)
    other_s1, other_s2 = max(state.s1 - own_s1, 0.0), max(state.s2 - own_s2, 0.0)

    position, momentum = np.zeros(d), np.empty(d)
    for a in range(d):
        momentum[a] = rng.standard_normal()
    _project(momentum, fixed)
    s1, s2, fit = state.s1, state.s2, state.log_fit
    energy = dot(momentum, momentum, d) / 2 - fit + exponent(s1, s2, ratio, scale)
    # Now and then a much smaller step gets out of a corner that the usual one cannot.
    step = state.step * math.exp(-(rng.standard_exponential() ** 2) / 6)
    steps = min(math.ceil(PATH_LENGTH / state.step), MOST_STEPS)
    copy(floats(state.slope), slope)
    for leap in range(steps + 1):
        gradient = np.dot(columns, slope)
        l1, l2 = net_weights(s1, s2, ratio)
        for a in range(d):
            if lengths[a] >= 0:
                value = theta[block[a]]
                gradient[a] -= (l1 * (value / (lengths[a] + TINY)) + l2 * value) / scale**2
        add_multiple(momentum, step if 0 < leap < steps else step / 2, np.dot(root, gradient), d)
        _project(momentum, fixed)
        if leap == steps:
            break
        if not _drift(position, momentum, step, normals, room):
            fit = -math.inf
            break
        change = np.dot(position, root)
        for a in range(d):
            theta[block[a]] = old[a] + change[a]
        copy(floats(state.eta), eta)
        add_multiple(eta, 1.0, np.dot(change, columns), len(eta))
        fit = log_fit(model, state, eta, slope)
        s1, s2 = _sums(model, theta, block, lengths)
        s1, s2 = s1 + other_s1, s2 + other_s2
        if not math.isfinite(fit):
            break
    state.work += 2 * steps * d * (len(eta) + d)
    gain = energy - (dot(momentum, momentum, d) / 2 - fit + exponent(s1, s2, ratio, scale))
    if gain > -rng.standard_exponential():
        accept_trial(state, fit)
        state.s1, state.s2 = s1, s2
    else:
        for a in range(d):
            theta[block[a]] = old[a]
    return math.exp(min(gain, 0.0)) if gain > -math.inf else 0.0


@kernel(error_model="numpy")
def turn_direction(model: Any, state: Any, g: int, rng: np.random.Generator) -> None:
    """Move the direction of a term that is left out, as that of a standard normal in its cone."""
    start, end = span(model, g)
    walls, d, direction = model.walls, end - start, floats(state.direction)[start:end]
    first, last = integers(walls.starts)[g], integers(walls.starts)[g + 1]
    indptr, normals = integers(walls.indptr), np.zeros((last - first, d))
    for r in range(first, last):
        for e in range(indptr[r], indptr[r + 1]):
            normals[r - first, integers(walls.indices)[e] - start] = floats(walls.data)[e]
    position, momentum, room = np.zeros(d), np.empty(d), np.zeros(last - first)
    add_multiple(position, math.sqrt(2 * rng.standard_gamma(d / 2)), direction, d)
    for a in range(d):
        momentum[a] = rng.standard_normal()
    energy = dot(position, position, d) + dot(momentum, momentum, d)
    for _ in range(DIRECTION_STEPS):
        add_multiple(momentum, -DIRECTION_STEP / 2, position, d)
        if not _drift(position, momentum, DIRECTION_STEP, normals, room):
            return
        add_multiple(momentum, -DIRECTION_STEP / 2, position, d)
    square = dot(position, position, d)
    if energy - square - dot(momentum, momentum, d) > -2 * rng.standard_exponential():
        for a in range(d):
            direction[a] = position[a] / math.sqrt(square)
