"""The volume of FATSO's unit ball, which normalises every density of the family."""

import math
from functools import cache

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.special import erfcx

from fatso_pm.compiling import kernel

# log(ratio - 1) on a grid beyond whose ends the ball is the L1 or the L2 ball, to rounding.
KNOTS = np.linspace(-30.0, 36.0, 1651)


@kernel()
def tilted_mean(w: float) -> float:
    """Return the mean of ``u**2 + 2 u`` under the density ``exp(-w (u**2 + 2 u))``, u >= 0."""
    if w > 500.0:
        return (1.0 - 0.5 / w + 1.25 / w**2) / w
    return 0.5 / w - 1.0 + math.exp(-w) / (math.sqrt(math.pi * w) * math.erfc(math.sqrt(w)))


@kernel()
def saddle(p: int, kappa: float) -> float:
    """Return the saddle point of the volume's contour integral, by bisection."""
    low, high = (p / 2 + 1) / kappa, (p + 1) / kappa
    for _ in range(30):
        w = (low + high) / 2
        if kappa > p * tilted_mean(w) + 1 / w:
            high = w
        else:
            low = w
    return (low + high) / 2


def _log_volume(p: int, excess: float) -> float:
    kappa = excess * (excess + 2)
    centre = saddle(p, kappa)
    step = 0.05 * math.sqrt(centre / kappa)
    t = step * np.arange(401)
    w = centre + 1j * t - t**2 / (3 * centre)
    root = np.sqrt(w)
    exponent = w * kappa + p * np.log(math.sqrt(math.pi) * erfcx(root) / root) - np.log(w)
    terms = (np.exp(exponent - exponent[0]) * (1 + 2j * t / (3 * centre))).real
    integral = step * (terms.sum() - terms[0] / 2) / math.pi
    return float(exponent[0].real + math.log(integral) - p * math.log(excess))


def log_volume(p: int, ratio: float) -> float:
    """Return the log volume of ``{norm(beta) <= 1}`` in ``p`` dimensions.

    The paper's ball, ``{alpha <= 1}``, is ``(ratio - 1)**p`` times as large.

    Examples
    --------
    >>> round(math.exp(log_volume(1, ratio=3)), 9)
    2.0
    """
    if not (p >= 1 and 1 < ratio < math.inf):
        raise ValueError(f"Need p >= 1 and a finite ratio > 1; got p={p!r}, ratio={ratio!r}.")
    return _log_volume(p, ratio - 1)


@cache
def volume_spline(p: int) -> np.ndarray:
    """Return the cubic coefficients of `log_volume` between `KNOTS`, highest power first."""
    return CubicSpline(KNOTS, [_log_volume(p, math.exp(knot)) for knot in KNOTS]).c


def marginal_scale(p: int, ratio: float) -> float:
    """Approximate the marginal sd of one coefficient, as a share of ``scale``."""
    w = saddle(p, ratio**2 - 1)
    if w > 100:
        second_moment = 0.5 / w**2
    else:
        second_moment = 1 + 0.5 / w - 1 / (math.sqrt(math.pi * w) * erfcx(math.sqrt(w)))
    return min(1.0, math.sqrt(second_moment * (p + 2)) / (ratio - 1))
