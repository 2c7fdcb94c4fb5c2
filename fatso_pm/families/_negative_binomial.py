"""The negative binomial family. See docs/mathematics.md, "A family's own parameter"."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, override

import numpy as np
import pandas as pd
from scipy import optimize, special

from fatso_pm.errors import number
from fatso_pm.families.base import Family, LogLinearCounts, Parameter
from fatso_pm.families.compiled import CompiledLikelihood, LikelihoodTerm
from fatso_pm.families.response import Response, counts

# Alpha is sought in this range. Above it, no count that floating point holds well could tell the
# family from the Poisson, so the estimate is then infinite.
LOWEST, HIGHEST = 1e-8, 1e10
LOG_GRID = np.linspace(math.log(LOWEST), math.log(HIGHEST), 19)
TOLERANCE = 1e-13  # in log alpha
# The prior of log alpha has this sd, which puts 95% between 1 / 360 and 360.
PRIOR_SD = 3.0
# From here, Stirling's series is exact to rounding, and differences of gamma functions are not.
STIRLING = 100.0
HALF_LOG_2_PI = math.log(2 * math.pi) / 2


def negative_binomial(alpha: float | None = None) -> Family:
    """Overdispersed counts, with the mean ``exp(eta)`` and the variance ``mean + mean**2 / alpha``.

    An exposure goes in as ``offset=log(exposure)``.

    Parameters
    ----------
    alpha : float, optional
        PyMC's ``alpha``, which is R's ``theta`` and the reciprocal of statsmodels' ``alpha``. The
        Poisson is the limit as it grows. Left out, the mode estimates it, as
        ``fit.parameters["alpha"]``, and the posterior learns it.

    Returns
    -------
    Family
        A ``family`` for `Regression`, which also goes by the name "negative_binomial".

    Raises
    ------
    ValueError
        If ``alpha`` is not positive and finite.

    Examples
    --------
    >>> import fatso_pm as fp
    >>> data = {"x": [0, 0, 0, 0, 1, 1, 1, 1], "y": [0, 0, 1, 7, 0, 3, 9, 20]}
    >>> reg = fp.Regression("y ~ x", data, family=negative_binomial(), prior=fp.priors.flat())
    >>> fit = reg.find_map()
    >>> fit.predict({"x": [0, 1]}).round(6).tolist(), round(fit.parameters["alpha"], 2)
    ([2.0, 8.0], 0.54)
    """
    if alpha == math.inf:
        raise ValueError('An infinite alpha is the Poisson family: pass family="poisson".')
    return NegativeBinomial(None if alpha is None else number("alpha", alpha, 0))


def _stirling_remainder(z: Any) -> Any:
    """Return ``log(gamma(z)) - (z - 1 / 2) log(z) + z - log(2 pi) / 2``."""
    small, large = np.minimum(z, STIRLING), np.maximum(z, STIRLING)
    exact = special.gammaln(small) - (small - 0.5) * np.log(small) + small - HALF_LOG_2_PI
    series = (1 / 12 - (1 / 360 - 1 / (1260 * large**2)) / large**2) / large
    return np.where(z < STIRLING, exact, series)


def _digamma_remainder(z: Any) -> Any:
    """Return ``digamma(z) - log(z) + 1 / (2 z)`` for a large ``z``."""
    return -(1 / 12 - (1 / 120 - 1 / (252 * z**2)) / z**2) / z**2


def _least_losses(y: np.ndarray, alpha: Any) -> np.ndarray:
    """Return each count's loss at a mean equal to it, with the large terms cancelled by hand."""
    count = np.maximum(y, 1)
    log_sd = (np.log(count) + np.log1p(count / alpha)) / 2
    remainders = _stirling_remainder(count) + _stirling_remainder(alpha)
    least = HALF_LOG_2_PI + log_sd + remainders - _stirling_remainder(count + alpha)
    return np.where(y > 0, least, 0.0)


def _half_deviances(eta: np.ndarray, y: np.ndarray, alpha: Any) -> np.ndarray:
    """Return ``y log(y / mean) - (y + alpha) log((y + alpha) / (mean + alpha))``."""
    # The terms that cancel are only as large as the smaller of y and alpha, so Newton's method can
    # tell nearby fits apart at any count. An infinite alpha must be a scalar.
    count = np.maximum(y, 1)
    log_ratio = eta - np.log(count)
    if np.all(alpha == np.inf):
        with np.errstate(over="ignore"):
            return np.where(y > 0, count * (np.expm1(log_ratio) - log_ratio), np.exp(eta))
    # The formula is symmetric in y and alpha, except for the sign of the log ratio.
    smaller, t = np.minimum(count, alpha), np.where(count < alpha, log_ratio, -log_ratio)
    share = smaller / (count + alpha)
    near = np.log1p(share * np.expm1(np.minimum(t, 1)))
    log_mixture = np.where(t < 1, near, np.logaddexp(np.log1p(-share), np.log(share) + t))
    of_zeros = alpha * np.logaddexp(0, eta - np.log(alpha))
    return np.where(y > 0, (count + alpha) * log_mixture - smaller * t, of_zeros)


def _losses(eta: np.ndarray, y: np.ndarray, alpha: Any) -> np.ndarray:
    """Return minus the log probability of each count."""
    return _least_losses(y, alpha) + _half_deviances(eta, y, alpha)


def _slope_in_alpha(log_alpha: float, mean: np.ndarray, response: Response) -> float:
    """Return the log-likelihood's derivative in alpha, in a form that keeps its digits."""
    # With r = (y - mean) / (alpha + mean), each row gives
    # digamma(y + alpha) - digamma(alpha) - log(1 + y / alpha) + log(1 + r) - r.
    alpha, y = math.exp(log_alpha), response.y
    if alpha < STIRLING:
        of_counts = special.digamma(y + alpha) - special.digamma(alpha) - np.log1p(y / alpha)
    else:
        remainder = _digamma_remainder(y + alpha) - _digamma_remainder(alpha)
        of_counts = y / (2 * alpha * (y + alpha)) + remainder
    r = (y - mean) / (alpha + mean)
    with np.errstate(divide="ignore"):  # r rounds to -1 where the mean dwarfs the count
        log_ratio = np.where(r > -0.5, np.log1p(r), np.log((alpha + y) / (alpha + mean)))
    return float(response.weights @ (of_counts + log_ratio - r))


@dataclass(frozen=True, repr=False)
class NegativeBinomial(LogLinearCounts):
    """Minus the negative binomial log-likelihood.

    Each row has its own gamma-distributed rate, so folds deal whole rows, and never their events.
    """

    alpha: float | None = None

    name = "negative_binomial"

    @override
    def outcome(self, name: str, y: pd.Series, extras: dict[str, pd.Series]) -> dict[str, Any]:
        return {"y": counts(name, y, "For rates, model the counts with offset=log(exposure).")}

    @override
    def losses(self, eta: np.ndarray, response: Response) -> np.ndarray:
        return _losses(eta, response.y, self.alpha)

    @override
    def deviances(self, eta: np.ndarray, response: Response) -> np.ndarray:
        return 2 * _half_deviances(eta, response.y, self.alpha)

    @override
    def derivatives(self, eta: np.ndarray, response: Response) -> tuple[np.ndarray, np.ndarray]:
        assert self.alpha is not None
        # With v = 1 + mean / alpha, these are (mean - y) / v and mean (1 + y / alpha) / v**2.
        log_v = np.logaddexp(0, eta - np.log(self.alpha))
        inverse_v, mean_over_v = np.exp(-log_v), self.mean(eta - log_v)
        gradient = mean_over_v - response.y * inverse_v
        curvature = mean_over_v * inverse_v * (1 + response.y / self.alpha)
        return response.weights * gradient, response.weights * curvature

    @property
    @override
    def parameter(self) -> Parameter:
        return Parameter("alpha", self.alpha, LOWEST, HIGHEST, f"LogNormal(0, {PRIOR_SD:g})")

    @override
    def at(self, value: float) -> Self:
        return replace(self, alpha=value)

    @override
    def estimate(self, eta: np.ndarray, response: Response) -> float:
        # The likelihood can have several peaks: one large count that is fitted exactly favours the
        # Poisson limit, however much the other rows vary.
        slope = partial(_slope_in_alpha, mean=self.mean(eta), response=response)
        rising = np.array([slope(log_alpha) for log_alpha in LOG_GRID]) > 0
        peaks = [
            math.exp(optimize.brentq(slope, LOG_GRID[i], LOG_GRID[i + 1], xtol=TOLERANCE))
            for i in np.flatnonzero(rising[:-1] & ~rising[1:])
        ]
        if not rising[0]:
            peaks.append(LOWEST)
        if rising[-1]:
            peaks.append(np.inf)
        if len(peaks) == 1:
            return peaks[0]
        return min(peaks, key=lambda alpha: self.at(alpha).loss(eta, response))

    @override
    def parameter_prior(self) -> Any:
        import pymc as pm

        return pm.LogNormal.dist(0, PRIOR_SD)

    @override
    def likelihood(self, eta: Any, parameter: Any, response: Response) -> Any:
        import pymc as pm

        return pm.NegativeBinomial.dist(mu=pm.math.exp(eta), alpha=parameter)

    @override
    def log_likelihoods(self, eta: np.ndarray, parameter: Any, response: Response) -> np.ndarray:
        return -response.weights * _losses(eta, response.y, parameter)

    @override
    def draw(
        self,
        mean: np.ndarray,
        parameter: Any,
        trials: np.ndarray,
        exposure: np.ndarray | None,
        rng: np.random.Generator,
    ) -> np.ndarray:
        return rng.poisson(rng.gamma(parameter, mean / parameter))

    @override
    def compiled(self, response: Response) -> CompiledLikelihood:
        return CompiledLikelihood(LikelihoodTerm.NEGATIVE_BINOMIAL, self.alpha or math.nan)
