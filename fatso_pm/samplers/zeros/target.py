"""The posterior that the sampler draws from, and the state of one chain.

Its coordinates ``theta`` come term after term, and the length of a term's is its size in FATSO's
norm. Unpenalised coordinates come last. Both named tuples are packed into records, which kernels
read by name; see `fatso_pm.samplers.records`.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.geometry.groups import CONTOUR_NODES, log_volume_on
from fatso_pm.linalg import add_multiple
from fatso_pm.samplers.likelihoods import Observed, log_likelihood
from fatso_pm.samplers.records import NO_FLOATS, Floats, Integers, floats, integers

# What a row of a likelihood with logs and exponentials costs, in multiplications.
ROW_COST = 40


class Table(NamedTuple):
    """A log density that is linear between its ``knots``, and minus infinity beyond them."""

    knots: Floats = NO_FLOATS
    logs: Floats = NO_FLOATS


class Walls(NamedTuple):
    """The rules ``a @ theta <= h``, or with equality, in compressed sparse rows.

    Those of an optional term ``g`` run from ``starts[g]`` to ``starts[g + 1]``, and form a cone.
    ``involved`` marks the coordinates that the user's rules concern.
    """

    indptr: Integers
    indices: Integers
    data: Floats
    h: Floats
    is_equality: Integers
    involved: Integers
    starts: Integers


class Terms(NamedTuple):
    """The penalised terms, of which the first ``optional`` ones may be zero.

    Attributes
    ----------
    starts, of_coordinate
        Where each term's coordinates start; and each coordinate's term, or -1 if it is unpenalised.
    kind, kind_keys
        Terms of one dimension are of a kind. Each kind has a random key, and the sum of those of
        the included terms names their normaliser.
    base, by_size
        The `Contours` of those kinds, with real and imaginary parts in turn.
    lost_dimensions
        How many dimensions equalities take from the terms that are always in.
    """

    optional: int
    starts: Integers
    of_coordinate: Integers
    kind: Integers
    kind_keys: Integers
    ratio: float
    base: Floats
    by_size: Floats
    lost_dimensions: int


class Model(NamedTuple):
    """The linear predictor is ``offset + theta @ columns``.

    It has one more row, after the data's, for the prior of each unpenalised coefficient. That row
    is standard normal, unless ``prior_starts`` gives it a part of the table ``priors``.

    Attributes
    ----------
    weights
        Fixed stand-ins for the curvature in each row; a Gaussian's are for a sigma of 1.
    of_data, of_priors
        The curvature that those give each coordinate, from the two kinds of row.
    partners, joint_chances
        For each optional term, the one that it is most correlated with, and the running sum of the
        probabilities that a sweep offers it `toggle_jointly`.
    sigma, scale, parameter
        The priors of the noise, of FATSO's scale and of alpha. What is fixed has an empty table.
    scale_per_sigma
        The ratio of the two if a strength ``k`` ties them, and otherwise 0.
    """

    columns: Floats
    offset: Floats
    weights: Floats
    of_data: Floats
    of_priors: Floats
    partners: Integers
    joint_chances: Floats
    terms: Terms
    walls: Walls
    priors: Table
    prior_starts: Integers
    sigma: Table
    scale: Table
    parameter: Table
    scale_per_sigma: float


class State(NamedTuple):
    """One chain. Everything from ``eta`` on follows from the fields before it.

    Attributes
    ----------
    observed
        The data, with the chain's own value of alpha.
    direction
        For a term that has rules and is left out, the unit vector along which it would enter.
    slope, log_fit
        The log density of the rows, with its gradient in ``eta``.
    trial_eta, trial_slope, mean, precision
        Room for a proposal.
    s1, s2, counts, key, dimensions, size
        Of the included terms: the sums of their lengths and of the squares, their number by kind,
        the key of that, their coordinates, and the number of those that are optional.
    known_keys, known_normalisers
        The latest normalisers, each at a place that its key gives.
    step
        The step size of Hamiltonian moves.
    sweeps, work, stop
        The progress in sweeps and in multiplications, and a request from another thread.
    """

    observed: Observed
    theta: Floats
    included: Integers
    direction: Floats
    sigma: float
    scale: float
    eta: Floats
    slope: Floats
    trial_eta: Floats
    trial_slope: Floats
    mean: Floats
    precision: Floats
    counts: Integers
    known_keys: Integers
    known_normalisers: Floats
    step: float
    log_fit: float = 0.0
    s1: float = 0.0
    s2: float = 0.0
    key: int = 0
    dimensions: int = 0
    size: int = 0
    sweeps: int = 0
    work: float = 0.0
    stop: int = 0


@kernel(inline="always")
def column(model: Any, j: int) -> np.ndarray:
    """Return what a unit of coordinate ``j`` adds to each row."""
    rows = model.offset.length
    return floats(model.columns)[j * rows : (j + 1) * rows]


@kernel(inline="always")
def span(model: Any, g: int) -> tuple[int, int]:
    """Return where the coordinates of term ``g`` start and end."""
    starts = integers(model.terms.starts)
    return starts[g], starts[g + 1]


@kernel(inline="always")
def has_rules(model: Any, g: int) -> bool:
    """Say whether an optional term is held in a cone."""
    starts = integers(model.walls.starts)
    return starts[g + 1] > starts[g]


@kernel()
def length_of(model: Any, values: np.ndarray, g: int) -> float:
    """Return the Euclidean length of a term's part of a vector."""
    start, end = span(model, g)
    total = 0.0
    for j in range(start, end):
        total += values[j] ** 2
    return math.sqrt(total)


@kernel()
def copy(source: np.ndarray, target: np.ndarray) -> None:
    """Copy one vector to another. A slice assignment would take seconds to compile."""
    for i in range(len(source)):
        target[i] = source[i]


@kernel(error_model="numpy")
def look_up(knots: np.ndarray, logs: np.ndarray, value: float) -> tuple[float, float]:
    """Return a `Table`'s log density, and its slope."""
    if not knots[0] <= value < knots[-1]:
        return -math.inf, 0.0
    low, high = 0, len(knots) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if knots[middle] <= value else (low, middle)
    slope = (logs[high] - logs[low]) / (knots[high] - knots[low])
    return logs[low] + slope * (value - knots[low]), slope


@kernel(error_model="numpy")
def log_fit(model: Any, state: Any, eta: np.ndarray, slope: np.ndarray) -> float:
    """Return the log density of the data and of the unpenalised coefficients; write its slope."""
    n, starts = state.observed.y.length, integers(model.prior_starts)
    total, _ = log_likelihood(state.observed, eta[:n], state.sigma, slope[:n])
    for i in range(n, len(eta)):
        start, end = starts[i - n], starts[i - n + 1]
        value, slope[i] = -(eta[i] ** 2) / 2, -eta[i]
        if end > start:
            knots, logs = floats(model.priors.knots), floats(model.priors.logs)
            value, slope[i] = look_up(knots[start:end], logs[start:end], eta[i])
        total += value
    state.work += ROW_COST * n
    return total


@kernel(error_model="numpy")
def exponent(s1: float, s2: float, ratio: float, scale: float) -> float:
    """Return ``norm**2 / (2 scale**2)``, given the sums of the lengths and of their squares."""
    norm = (s1 + math.sqrt(s1 * s1 + (ratio * ratio - 1) * max(s2, 0.0))) / (ratio + 1)
    return (norm / scale) ** 2 / 2


@kernel()
def tally(model: Any, state: Any, g: int, length: float, change: int) -> None:
    """Count a term of this length in, or with a ``change`` of -1 out."""
    start, end = span(model, g)
    kind = integers(model.terms.kind)[g]
    integers(state.counts)[kind] += change
    state.key += change * integers(model.terms.kind_keys)[kind]
    state.dimensions += change * (end - start)
    state.size += change * (g < model.terms.optional)
    state.s1 = max(state.s1 + change * length, 0.0) if state.dimensions else 0.0
    state.s2 = max(state.s2 + change * length**2, 0.0) if state.dimensions else 0.0


@kernel()
def log_normaliser(model: Any, state: Any, kind: int, extra: int, dimensions: int) -> float:
    """Return the log of FATSO's normaliser at a scale of 1, with ``extra`` more terms of a kind."""
    if dimensions == 0:
        return 0.0
    key = state.key + extra * integers(model.terms.kind_keys)[kind]
    keys, known = integers(state.known_keys), floats(state.known_normalisers)
    place = key & (len(keys) - 1)
    if keys[place] != key:
        counts = integers(state.counts)
        base = floats(model.terms.base).view(np.complex128).reshape(-1, CONTOUR_NODES)
        by_size = floats(model.terms.by_size).view(np.complex128)
        counts[kind] += extra
        log_volume = log_volume_on(base, by_size.reshape(len(counts), -1, CONTOUR_NODES), counts)
        counts[kind] -= extra
        keys[place] = key
        known[place] = log_volume + math.lgamma(dimensions / 2 + 1) + dimensions / 2 * math.log(2)
    return known[place]


@kernel(error_model="numpy")
def log_entry(model: Any, state: Any, g: int) -> float:
    """Return the change in the log prior as term ``g`` enters at a length of zero.

    The number of terms has the prior ``1 / (size + 1)``, which the sets of that size share evenly.
    """
    start, end = span(model, g)
    kind, size, d = integers(model.terms.kind)[g], state.size, end - start
    of_set = math.log((size + 1) ** 2 / ((size + 2) * (model.terms.optional - size)))
    without = log_normaliser(model, state, kind, 0, state.dimensions)
    with_it = log_normaliser(model, state, kind, 1, state.dimensions + d)
    return of_set - (with_it - without) - d * math.log(state.scale)


@kernel()
def refresh(model: Any, state: Any) -> None:
    """Compute afresh all that follows from ``theta``, so that no rounding builds up."""
    theta, eta, included = floats(state.theta), floats(state.eta), integers(state.included)
    copy(floats(model.offset), eta)
    for j in range(len(theta)):
        if theta[j] != 0.0:
            add_multiple(eta, theta[j], column(model, j), len(eta))
    state.log_fit = log_fit(model, state, eta, floats(state.slope))
    integers(state.counts).fill(0)
    state.key = state.dimensions = state.size = 0
    state.s1 = state.s2 = 0.0
    for g in range(len(included)):
        if included[g]:
            tally(model, state, g, length_of(model, theta, g), 1)


@kernel()
def accept_trial(state: Any, value: float) -> None:
    """Make the trial's rows, whose log density is ``value``, the chain's own."""
    copy(floats(state.trial_eta), floats(state.eta))
    copy(floats(state.trial_slope), floats(state.slope))
    state.log_fit = value
