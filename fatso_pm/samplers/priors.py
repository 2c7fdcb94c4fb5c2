"""The log priors of the coefficients, each with its gradient. Constants are left out.

Each adds its gradient in the user's coefficients ``b`` to ``d_b``. A penalty applies to
``u = multipliers * b``, where whole terms have their lengths in the place of ``b``.
See docs/mathematics.md, "Strength as a scale".
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.geometry.norms import net_weights
from fatso_pm.linalg import TINY, add_multiple, dot
from fatso_pm.priors.compiled import PriorTerm
from fatso_pm.samplers.records import (
    NO_INTEGERS,
    Floats,
    Integers,
    LinearMap,
    add_transposed,
    floats,
    integers,
    times,
)
from fatso_pm.samplers.special import erfcx


class GroupRows(NamedTuple):
    """The coordinates ``rows @ b`` of whole terms, and the ``group`` of each. By default, none."""

    rows: LinearMap = LinearMap()
    group: Integers = NO_INTEGERS


class Penalised(NamedTuple):
    """The prior of the penalised coefficients.

    Attributes
    ----------
    ratio, l1, l2, differences
        The parts of the penalty, as in `PenaltyWeights`. The differences are on ``b``, and include
        their weight. FATSO's weight cancels against ``lam``, so its term reads only ``ratio``.
    linear, square
        The polynomial ``1 / lam = linear * scale + square * scale**2``.
    dimensions
        How many the normaliser counts, which is fewer under equalities.
    rounding
        For each coefficient, the nats from its corner within which `rounded_sign` turns.
    """

    term: PriorTerm
    groups: GroupRows
    multipliers: Floats
    ratio: float
    l1: float
    l2: float
    differences: LinearMap
    linear: float
    square: float
    dimensions: int
    rounding: Floats


@kernel(error_model="numpy")
def rounded_sign(u: float, slope: float, rounding: float) -> float:
    """Return the sign of ``u``, or a straight line through 0 near the corner of ``slope * |u|``.

    Leapfrog steps across corners pile up energy errors, which forces tiny steps. So the gradient,
    and only the gradient, turns gradually. The draws stay exact: any force gives a reversible,
    volume-preserving proposal, and the true density decides on it.
    """
    if abs(u) * slope < rounding:
        return u * slope / rounding
    return math.copysign(1.0, u)


@kernel()
def _sums(prior: Any, b: np.ndarray) -> tuple[float, float]:
    """Return ``sum(|u|)`` and ``sum(u**2)``."""
    multipliers = floats(prior.multipliers)
    absolute = squared = 0.0
    for j in range(len(b)):
        u = multipliers[j] * b[j]
        absolute += abs(u)
        squared += u * u
    return absolute, squared


@kernel(error_model="numpy")
def _add_net_gradient(prior: Any, b: np.ndarray, l1: float, l2: float, d_b: np.ndarray) -> float:
    """Add the gradient of ``-l1 * sum(|u|) - l2 * sum(u**2) / 2``, with its corners rounded.

    Return ``sum(u * rounded_sign(u))``, which stands for ``sum(|u|)`` in the scale's gradient.
    Otherwise the two forces would disagree, and the energy would drift as the scale moves.
    """
    multipliers, rounding = floats(prior.multipliers), floats(prior.rounding)
    rounded = 0.0
    for j in range(len(b)):
        u = multipliers[j] * b[j]
        sign = rounded_sign(u, l1, rounding[j])
        d_b[j] -= multipliers[j] * (l1 * sign + l2 * u)
        rounded += u * sign
    return rounded


@kernel(error_model="numpy")
def fatso(prior: Any, b: np.ndarray, scale: float, d_b: np.ndarray) -> tuple[float, float]:
    """Return ``-norm(u)**2 / (2 scale**2) - dimensions * log(scale)``, and its slope in log scale.

    Half the squared norm has the gradient of an elastic net whose weights depend on ``u``. It is
    homogeneous of degree 2, so its value is half its gradient times ``u``.
    """
    absolute, squared = _sums(prior, b)
    l1, l2 = net_weights(absolute, squared, prior.ratio)
    rounded = _add_net_gradient(prior, b, l1 / scale**2, l2 / scale**2, d_b)
    exponent = (l1 * absolute + l2 * squared) / (2 * scale**2)
    slope = (l1 * rounded + l2 * squared) / scale**2 - prior.dimensions
    return -exponent - prior.dimensions * math.log(scale), slope


@kernel(error_model="numpy")
def _fused_penalty(prior: Any, b: np.ndarray, lam: float, d_b: np.ndarray) -> float:
    """Return ``sum(|differences @ b|)``, and add the gradient of ``-lam`` times it."""
    steps = times(prior.differences, b)
    total = 0.0
    for i in range(len(steps)):
        total += abs(steps[i])
        steps[i] = math.copysign(1.0, steps[i])
    add_transposed(d_b, -lam, prior.differences, steps)
    return total


@kernel(error_model="numpy")
def _elastic_net_normaliser(l1: float, l2: float, lam: float) -> tuple[float, float]:
    """Return ``log(erfcx(x) / sqrt(lam))`` at ``x = l1 sqrt(lam / 2 l2)``, and its slope."""
    x = l1 * math.sqrt(lam / (2 * l2))
    slope_in_log_lam = x * x - x / (math.sqrt(math.pi) * erfcx(x)) - 0.5
    return math.log(erfcx(x)) - math.log(lam) / 2, slope_in_log_lam


@kernel(error_model="numpy")
def net(prior: Any, b: np.ndarray, scale: float, d_b: np.ndarray) -> tuple[float, float]:
    """Return ``-lam * penalty - dimensions * log(normaliser)``, and its slope in log scale.

    penalty = l1 * sum(|u|) + l2 * sum(u**2) / 2 + sum(|differences @ b|)

    The normaliser of one dimension is proportional to the scale, unless both l1 and l2 are there.
    """
    lam = 1 / (scale * (prior.linear + prior.square * scale))
    log_lam_slope = -lam * scale * (prior.linear + 2 * prior.square * scale)
    absolute, squared = _sums(prior, b)
    rounded = _add_net_gradient(prior, b, lam * prior.l1, lam * prior.l2, d_b)
    rest = prior.l2 * squared / 2 + _fused_penalty(prior, b, lam, d_b)
    log_normaliser, normaliser_slope = math.log(scale), 1.0
    if prior.l1 and prior.l2:
        log_normaliser, in_log_lam = _elastic_net_normaliser(prior.l1, prior.l2, lam)
        normaliser_slope = in_log_lam * log_lam_slope
    value = -lam * (prior.l1 * absolute + rest) - prior.dimensions * log_normaliser
    slope = -lam * (prior.l1 * rounded + rest) * log_lam_slope - prior.dimensions * normaliser_slope
    return value, slope


@kernel(error_model="numpy")
def _term(prior: Any, b: np.ndarray, scale: float, d_b: np.ndarray) -> tuple[float, float]:
    """Return the prior's term and its slope in log scale. One that is not listed gives NaN."""
    if prior.term == PriorTerm.FATSO:
        return fatso(prior, b, scale, d_b)
    if prior.term == PriorTerm.NET:
        return net(prior, b, scale, d_b)
    if prior.term == PriorTerm.FLAT:
        return 0.0, 0.0
    return math.nan, math.nan


@kernel(error_model="numpy")
def log_prior(prior: Any, b: np.ndarray, scale: float, d_b: np.ndarray) -> tuple[float, float]:
    """Return the term of the coefficients, or of their groups' lengths, and its log-scale slope."""
    if not prior.groups.rows.rows:
        return _term(prior, b, scale, d_b)
    u, group = times(prior.groups.rows, b), integers(prior.groups.group)
    lengths, d_lengths = np.zeros(prior.multipliers.length), np.zeros(prior.multipliers.length)
    for j in range(len(u)):
        lengths[group[j]] += u[j] ** 2
    lengths = np.sqrt(lengths)
    value_and_slope = _term(prior, lengths, scale, d_lengths)
    for j in range(len(u)):
        u[j] = u[j] / (lengths[group[j]] + TINY) * d_lengths[group[j]]
    add_transposed(d_b, 1.0, prior.groups.rows, u)
    return value_and_slope


class Unpenalised(NamedTuple):
    """Normal priors, as rows and means that are both divided by the prior's sd."""

    rows: LinearMap
    means: Floats


@kernel()
def normals(prior: Any, b: np.ndarray, d_b: np.ndarray) -> float:
    """Return ``-|rows @ b - means|**2 / 2``."""
    scores = times(prior.rows, b)
    add_multiple(scores, -1.0, floats(prior.means), len(scores))
    add_transposed(d_b, -1.0, prior.rows, scores)
    return -dot(scores, scores, len(scores)) / 2
