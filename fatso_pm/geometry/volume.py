"""The volume of FATSO's unit ball, which normalises every density of the family.

It is derived in docs/mathematics.md, "The normaliser and exact draws". Throughout, ``kappa`` is
``ratio**2 - 1``, and the tilted density is proportional to ``exp(-w (u**2 + 2 u))`` on u >= 0.
"""

import math
from functools import cache

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.special import erfcx

from fatso_pm.compiling import kernel

# log(ratio - 1) on a grid beyond whose ends the ball is the L1 or the L2 ball, to rounding.
KNOTS = np.linspace(-30.0, 36.0, 1651)
# Beyond this w the tilted mean comes from its series in 1 / w, as erfc underflows near w = 700.
SERIES_FOR_MEAN = 500.0
# Beyond this w the tilted second moment is the exponential's, as its closed form cancels.
SERIES_FOR_SECOND_MOMENT = 100
# Nine digits of the saddle point. The integral and the draws are valid at any w near it.
BISECTIONS = 30
# The trapezoid rule's step, in widths of the saddle, and enough nodes to span 20 widths.
CONTOUR_STEP = 0.05
CONTOUR_NODES = 401


@kernel()
def tilted_mean(w: float) -> float:
    """Return the mean of ``u**2 + 2 u`` under the density ``exp(-w (u**2 + 2 u))``, u >= 0."""
    if w > SERIES_FOR_MEAN:
        return (1.0 - 0.5 / w + 1.25 / w**2) / w
    return 0.5 / w - 1.0 + math.exp(-w) / (math.sqrt(math.pi * w) * math.erfc(math.sqrt(w)))


@kernel()
def saddle(p: int, kappa: float) -> float:
    """Return the saddle point: the ``w`` at which ``p * tilted_mean(w) + 1 / w == kappa``."""
    # The tilted mean lies between 1 / (2 w) and 1 / w.
    low, high = (p / 2 + 1) / kappa, (p + 1) / kappa
    for _ in range(BISECTIONS):
        w = (low + high) / 2
        if kappa > p * tilted_mean(w) + 1 / w:
            high = w
        else:
            low = w
    return (low + high) / 2


def _log_volume(p: int, excess: float) -> float:
    """Return `log_volume` at ``ratio = 1 + excess``, which stays accurate for a tiny excess."""
    kappa = excess * (excess + 2)
    centre = saddle(p, kappa)
    step = CONTOUR_STEP * math.sqrt(centre / kappa)
    t = step * np.arange(CONTOUR_NODES)
    # The upper half of a parabola through the saddle point; the lower half is its conjugate.
    w = centre + 1j * t - t**2 / (3 * centre)
    jacobian = 1 + 2j * t / (3 * centre)  # dw / (i dt)
    root = np.sqrt(w)
    exponent = w * kappa + p * np.log(math.sqrt(math.pi) * erfcx(root) / root) - np.log(w)
    terms = (np.exp(exponent - exponent[0]) * jacobian).real
    integral = step * (terms.sum() - terms[0] / 2) / math.pi
    return float(exponent[0].real + math.log(integral) - p * math.log(excess))


def log_volume(p: int, ratio: float) -> float:
    """Return the log volume of ``{norm(beta) <= 1}`` in ``p`` dimensions.

    The paper's ball, ``{alpha <= 1}``, is ``(ratio - 1)**p`` times as large.

    Parameters
    ----------
    p : int
        The number of coefficients, at least 1.
    ratio : float
        The selectivity: finite, and above 1.

    Returns
    -------
    float
        The natural log of the volume. It runs from that of the L1 ball, as ``ratio`` nears 1, to
        that of the L2 ball.

    Raises
    ------
    ValueError
        If ``p`` or ``ratio`` is out of range.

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
    # A draw is u * scale * sqrt(chi2(p + 2)) / (ratio - 1), and each |u| is nearly tilted.
    w = saddle(p, ratio**2 - 1)
    if w > SERIES_FOR_SECOND_MOMENT:
        second_moment = 0.5 / w**2
    else:
        second_moment = 1 + 0.5 / w - 1 / (math.sqrt(math.pi * w) * erfcx(math.sqrt(w)))
    return min(1.0, math.sqrt(second_moment * (p + 2)) / (ratio - 1))
