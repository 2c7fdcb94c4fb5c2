"""FATSO on groups: the volume of its unit ball, its typical sizes, and exact draws.

The norm applies to the Euclidean lengths of groups. Throughout, ``kappa`` is ``ratio**2 - 1``. For
a group of ``d`` coordinates, ``phi_d(w)`` integrates ``u**(d - 1) exp(-w (u**2 + 2 u))`` over
u >= 0. See docs/mathematics.md, "The normaliser of whole terms".
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize

from fatso_pm.compiling import kernel

# The trapezoid rule along the contour: its step in widths of the saddle, and nodes to span 12.
CONTOUR_STEP, CONTOUR_NODES = 0.25, 48
# The trapezoid rule for phi, in a variable that makes both of its tails fall double exponentially.
PHI_STEP = 0.1
PHI_NODES = np.arange(-4.5, 9, PHI_STEP)
# The saddle point of one coordinate is beyond this number squared, over kappa.
FIRST_CENTRE = 1.25


def _log_phi(d: int, w: np.ndarray, centre: np.ndarray | float) -> np.ndarray:
    """Return ``log(phi_d(w))``, for real or complex ``w`` near a real ``centre``."""
    # With t = w (u**2 + 2 u), it is w**-d times a gamma integral whose other factor varies slowly.
    peak = d / 2 + d / (1 + np.sqrt(1 + 2 * d / centre))  # of the integrand, in log t
    z, width = PHI_NODES, d**-0.5
    log_t = np.log(peak)[..., None] + width * (z + 1 - np.exp(-z / 2) - np.exp(-z - 1))
    weights = PHI_STEP * width * (1 + np.exp(-z / 2) / 2 + np.exp(-z - 1))
    t = np.exp(log_t)
    root = np.sqrt(1 + t / w[..., None])
    logs = d * log_t - t - (d - 1) * np.log(1 + root) - np.log(2 * root)
    top = logs.real.max(-1)
    return np.log(np.exp(logs - top[..., None]) @ weights) + top - d * np.log(w)


class Contours(NamedTuple):
    """The logs of the terms of the volume's contour integral, with the axes (contour, node).

    A term is the exponential of ``base`` plus, for each group, the entry of ``by_size`` for its
    size. The first node of each contour is on the real axis.
    """

    base: np.ndarray
    by_size: np.ndarray


def _contours(sizes: np.ndarray, ratio: float, centres: np.ndarray) -> Contours:
    kappa, centre = ratio**2 - 1, centres[:, None]
    step = CONTOUR_STEP * np.sqrt(centre / kappa)
    t = step * np.arange(CONTOUR_NODES)
    # The upper half of a parabola; the lower half is its conjugate.
    w = centre + 1j * t - t**2 / (3 * centre)
    weights = (1 + 2j * t / (3 * centre)) * step / np.pi
    weights[:, 0] /= 2
    by_size = np.empty((len(sizes), *w.shape), complex)
    for i, d in enumerate(sizes):
        log_surface = math.log(2) + d / 2 * math.log(math.pi) - math.lgamma(d / 2)
        by_size[i] = _log_phi(d, w, centre) + log_surface - d * math.log(ratio - 1)
    return Contours(w * kappa + np.log(weights / w), by_size)


def contours(sizes: np.ndarray, dimensions: int, ratio: float) -> Contours:
    """Return contours that serve any groups of these ``sizes``, up to so many ``dimensions``."""
    roots = np.arange(FIRST_CENTRE, math.sqrt(dimensions + 1) + 1)  # two widths apart
    return _contours(sizes, ratio, roots**2 / (ratio**2 - 1))


@kernel()
def log_volume_on(base: np.ndarray, by_size: np.ndarray, counts: np.ndarray) -> float:
    """Return the log volume for ``counts`` groups of each size, on the best of the `Contours`."""
    best, lowest = 0, math.inf
    for contour in range(len(base)):
        height = base[contour, 0].real
        for i in range(len(counts)):
            height += counts[i] * by_size[i, contour, 0].real
        if height > lowest:
            break
        best, lowest = contour, height
    total = 0.0
    for node in range(base.shape[1]):
        exponent = base[best, node] - lowest
        for i in range(len(counts)):
            exponent += counts[i] * by_size[i, best, node]
        total += math.exp(exponent.real) * math.cos(exponent.imag)
    return lowest + math.log(total)


def _saddle(dimensions: np.ndarray, ratio: float) -> float:
    """Return the real ``w`` that minimises ``exp(w kappa) prod(phi_d(w)) / w``."""
    sizes, counts = np.unique(dimensions, return_counts=True)
    kappa, total = ratio**2 - 1, dimensions.sum()

    def exponent(w_kappa: float) -> float:
        w = np.array(w_kappa / kappa)
        return w_kappa - np.log(w) + counts @ [_log_phi(d, w, w) for d in sizes]

    return optimize.minimize_scalar(exponent, bounds=(total / 2 + 1, total + 1)).x / kappa


def log_volume(dimensions: np.ndarray, ratio: float) -> float:
    """Return the log volume of the unit ball, for groups that have these ``dimensions``."""
    sizes, counts = np.unique(dimensions, return_counts=True)
    return log_volume_on(*_contours(sizes, ratio, np.array([_saddle(dimensions, ratio)])), counts)


def typical_lengths(dimensions: np.ndarray, ratio: float) -> np.ndarray:
    """Approximate the root mean square of each group's length, at a scale of 1."""
    sizes, of_group = np.unique(dimensions, return_inverse=True)
    w = np.array(_saddle(dimensions, ratio))
    second_moments = np.exp([_log_phi(d + 2, w, w) - _log_phi(d, w, w) for d in sizes])
    lengths = np.sqrt(second_moments * (dimensions.sum() + 2)) / (ratio - 1)
    return np.minimum(lengths, np.sqrt(sizes))[of_group]


@kernel()
def _draw_in_ball(
    rng: np.random.Generator, dimensions: np.ndarray, kappa: float, w: float, count: int
) -> np.ndarray:
    """Draw the groups' lengths at points that are uniform on ``sum(u**2 + 2 u) <= kappa``."""
    out = np.empty((count, len(dimensions)))
    done = 0
    while done < count:
        slack = kappa
        for g, d in enumerate(dimensions):
            # A tangent to u**2 at the mode gives a gamma envelope.
            mode = d / w / (1 + math.sqrt(1 + 2 * d / w))
            while True:
                u = rng.standard_gamma(d) / (2 * w * (1 + mode))
                if w * (u - mode) ** 2 <= rng.standard_exponential():
                    break
            out[done, g] = u
            slack -= u * (u + 2)
        if 0 <= w * slack <= rng.standard_exponential():
            done += 1
    return out


def draw_lengths(
    rng: np.random.Generator, count: int, dimensions: np.ndarray, ratio: float
) -> np.ndarray:
    """Return ``count`` exact draws of the groups' lengths, at a scale of 1."""
    in_ball = _draw_in_ball(rng, dimensions, ratio**2 - 1, _saddle(dimensions, ratio), count)
    return in_ball * np.sqrt(rng.chisquare(dimensions.sum() + 2, (count, 1))) / (ratio - 1)
