"""Compiled log-likelihoods and log priors, each with its gradient. Constants are left out."""

import math

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.geometry.norms import net_weights
from fatso_pm.posterior.packing import add_transposed, times

GAUSSIAN, LOGIT, PROBIT, CLOGLOG, LOG_COMPLEMENT, POISSON, QUANTILE, COX = range(8)


@kernel()
def softplus(a: float) -> tuple[float, float]:
    """Return ``log(1 + exp(a))`` and its slope."""
    small = math.exp(-abs(a))
    return max(a, 0.0) + math.log1p(small), (1.0 if a > 0 else small) / (1.0 + small)


@kernel(error_model="numpy")
def _erfcx(x: float) -> float:
    if x < 25.0:
        return math.exp(x * x) * math.erfc(x)
    r = 0.5 / (x * x)
    return (1 - r * (1 - 3 * r * (1 - 5 * r * (1 - 7 * r)))) / (x * math.sqrt(math.pi))


@kernel(error_model="numpy")
def _log_probability(link: int, eta: float, success: bool) -> tuple[float, float]:
    sign = 1.0 if success else -1.0
    if link == LOGIT:
        value, slope = softplus(-sign * eta)
        return -value, sign * slope
    if link == PROBIT:
        x = -sign * eta / math.sqrt(2.0)
        scaled = _erfcx(x)
        value = math.log(scaled / 2) - x * x if x > 0 else math.log(math.erfc(x) / 2)
        return value, sign * math.sqrt(2 / math.pi) / scaled
    log_failure = -math.exp(eta) if link == CLOGLOG else min(eta, -1e-300)
    slope = log_failure if link == CLOGLOG else 1.0
    if success:
        return math.log(-math.expm1(log_failure)), -slope / math.expm1(-log_failure)
    return log_failure, slope


@kernel(error_model="numpy")
def _partial_likelihood(eta: np.ndarray, rows: np.ndarray, terms: np.ndarray) -> float:
    """A row holds the status, the weight and the time's rank; see `RiskSets` for the terms."""
    n, top, total = len(eta), eta.max(), 0.0
    at_risk, failing, hazard, relief = np.zeros(n), np.zeros(n), np.zeros(n), np.zeros(n)
    for i in range(n):
        status, weight, g = rows[3 * i], rows[3 * i + 1], int(rows[3 * i + 2])
        total += weight * status * (eta[i] - top)
        eta[i] = weight * math.exp(eta[i] - top)
        at_risk[g] += eta[i]
        failing[g] += status * eta[i]
    for g in range(1, n):
        at_risk[g] += at_risk[g - 1]
    for e in range(0, len(terms), 3):
        g, count, fraction = int(terms[e]), terms[e + 1], terms[e + 2]
        size = at_risk[g] - fraction * failing[g]
        total -= count * math.log(size)
        hazard[g] += count / size
        relief[g] += count * fraction / size
    for g in range(n - 2, -1, -1):
        hazard[g] += hazard[g + 1]
    for i in range(n):
        status, weight, g = rows[3 * i], rows[3 * i + 1], int(rows[3 * i + 2])
        eta[i] = weight * status - eta[i] * (hazard[g] - status * relief[g])
    return total


@kernel(error_model="numpy")
def log_likelihood(
    family: int, eta: np.ndarray, rows: np.ndarray, extra: np.ndarray, scale: float
) -> float:
    """Return the log-likelihood, and overwrite ``eta`` with its gradient.

    A row holds the response, the weight and the trials. ``extra`` has a quantile's level.
    """
    if family == COX:
        return _partial_likelihood(eta, rows, extra)
    total = 0.0
    for i in range(len(eta)):
        y, weight, trials = rows[3 * i], rows[3 * i + 1], rows[3 * i + 2]
        value = slope = 0.0
        if family == GAUSSIAN:
            slope = (y - eta[i]) / scale**2
            value = -slope * (y - eta[i]) / 2
        elif family == QUANTILE:
            slope = (extra[0] - (y < eta[i])) / scale
            value = -slope * (y - eta[i])
        elif family == POISSON:
            slope = y - math.exp(eta[i])
            value = y * (eta[i] - 1) + slope
        else:
            for count, success in ((y, True), (trials - y, False)):
                if count > 0:
                    one, rate = _log_probability(family, eta[i], success)
                    value, slope = value + count * one, slope + count * rate
        total += weight * value
        eta[i] = weight * slope
    return total


@kernel(error_model="numpy")
def log_shrinkage(
    b: np.ndarray,
    scale: float,
    factor: np.ndarray,
    rounding: np.ndarray,
    differences: np.ndarray,
    settings: np.ndarray,
    gradient: np.ndarray,
) -> tuple[float, float]:
    """Add the prior's gradient in ``b``; return its log density and the slope in log scale.

    ``settings`` has FATSO's ratio or 0, the l1 and l2 weights, the two of ``1 / lam`` as a
    polynomial in the scale, and the number of dimensions that the normaliser counts.

    Leapfrog steps across corners pile up energy errors, which forces tiny steps. So within
    ``rounding`` nats of a corner the gradient, and only the gradient, turns gradually. The draws
    stay exact: any force gives a reversible, volume-preserving proposal, and the true density
    decides on it.
    """
    ratio, l1, l2, linear, square = settings[0], settings[1], settings[2], settings[3], settings[4]
    if linear + square == 0:
        return 0.0, 0.0
    lam = 1 / (scale * (linear + square * scale))
    lam_slope = -lam * scale * (linear + 2 * square * scale)
    s1 = s2 = 0.0
    for j in range(len(b)):
        s1 += abs(factor[j] * b[j])
        s2 += (factor[j] * b[j]) ** 2
    penalty = l1 * s1 + l2 * s2 / 2
    log_length, length_slope = math.log(scale), 1.0
    if ratio:
        l1, l2 = net_weights(s1, s2, ratio)
        penalty = (l1 * s1 + l2 * s2) / 2
    elif l1 and l2:
        x = l1 * math.sqrt(lam / (2 * l2))
        log_length = math.log(_erfcx(x)) - math.log(lam) / 2
        length_slope = lam_slope * (x * x - x / (math.sqrt(math.pi) * _erfcx(x)) - 0.5)
    for j in range(len(b)):
        u = factor[j] * b[j]
        sign = (
            u * lam * l1 / rounding[j] if abs(u) * lam * l1 < rounding[j] else math.copysign(1, u)
        )
        gradient[j] -= lam * factor[j] * (l1 * sign + l2 * u)
    steps = times(differences, b)
    for i in range(len(steps)):
        penalty += abs(steps[i])
        steps[i] = math.copysign(1.0, steps[i])
    add_transposed(gradient, -lam, differences, steps)
    return -lam * penalty - settings[5] * log_length, -lam * lam_slope * penalty - settings[
        5
    ] * length_slope
