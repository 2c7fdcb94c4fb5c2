"""The integral of a density from its draws, by bridge sampling.

The method is Meng and Wong's ("Simulating ratios of normalizing constants via a simple identity").
See docs/mathematics.md, "The mass of a set".
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import arviz_stats
import numpy as np
from scipy import linalg, optimize, special

# The normal scores at which a coordinate's quantiles are matched. Beyond them its tails are normal.
KNOTS = np.linspace(-2.5, 2.5, 11)
LEAST_GAP = 1e-12  # between quantiles, which repeat if a chain is stuck
LEAST_SHRINKAGE = 1e-3  # of the correlations, which keeps their matrix positive definite
BRACKET = 50.0  # nats beyond the draws' log ratios, within which the estimate is sought


class Estimate(NamedTuple):
    """The ``log`` of a positive quantity, and the Monte Carlo ``error`` of that log."""

    log: float
    error: float


def log_mean(values: np.ndarray) -> Estimate:
    """Estimate the mean of nonnegative values with the axes (chain, draw)."""
    mean, sd = values.mean(), values.std()
    if not mean:
        return Estimate(-np.inf, np.inf)
    effective = arviz_stats.ess(values, method="mean") if sd else values.size
    return Estimate(float(np.log(mean)), float(sd / mean / np.sqrt(effective)))


class Proposal:
    """A Gaussian copula, fitted to draws. Each margin is a piecewise-linear map of a normal."""

    def __init__(self, draws: np.ndarray) -> None:
        count, dimension = draws.shape
        quantiles = np.quantile(draws, special.ndtr(KNOTS), axis=0)
        gaps = np.maximum(np.diff(quantiles, axis=0), LEAST_GAP)
        self.starts = quantiles[0] + np.cumsum(gaps, axis=0) - gaps
        self.slopes = gaps / np.diff(KNOTS)[:, None]
        self.columns = np.arange(dimension)
        scores, _ = self._scores(draws)
        scores = scores.clip(2 * KNOTS[0], 2 * KNOTS[-1]) - scores.mean(0)
        scores /= scores.std(0) + LEAST_GAP
        off_diagonal = scores.T @ scores / count - np.eye(dimension)
        # Shrink by the share of the squared correlations that noise would explain.
        noise = dimension * (dimension - 1) / count
        shrinkage = np.clip(noise / ((off_diagonal**2).sum() + LEAST_GAP), LEAST_SHRINKAGE, 1)
        self.root = np.linalg.cholesky(np.eye(dimension) + (1 - shrinkage) * off_diagonal)

    def _scores(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the normal scores of points, and the margins' slopes there."""
        piece = sum(points >= start for start in self.starts[1:])
        slopes = self.slopes[piece, self.columns]
        return KNOTS[piece] + (points - self.starts[piece, self.columns]) / slopes, slopes

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return a draw in each row."""
        scores = rng.normal(size=(count, len(self.root))) @ self.root.T
        piece = np.searchsorted(KNOTS[1:-1], scores)
        slopes = self.slopes[piece, self.columns]
        return self.starts[piece, self.columns] + slopes * (scores - KNOTS[piece])

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Return the log density of each row."""
        scores, slopes = self._scores(points)
        white = linalg.solve_triangular(self.root, scores.T, lower=True)
        constant = np.log(np.diag(self.root) * np.sqrt(2 * np.pi)).sum()
        return -(white**2).sum(0) / 2 - np.log(slopes).sum(1) - constant


def log_integral(
    log_density: Callable[[np.ndarray], float], draws: np.ndarray, rng: np.random.Generator
) -> Estimate:
    """Integrate a density, given its draws with the axes (chain, draw, coordinate).

    Half of each chain fits the proposal. With l the log ratio of the density to the proposal's,
    the integral's log z makes the mean of ``logistic(l - z)`` over the proposal's draws equal that
    of ``logistic(z - l)`` over the other half.
    """
    chains, _, dimension = draws.shape
    first, second = (half.reshape(-1, dimension) for half in np.array_split(draws, 2, axis=1))
    proposal = Proposal(first)

    def log_ratios(points: np.ndarray) -> np.ndarray:
        ratios = np.array([log_density(point) for point in points]) - proposal.log_density(points)
        return np.where(ratios < np.inf, ratios, -np.inf)  # NaN too

    own, proposed = log_ratios(second), log_ratios(proposal.draw(len(second), rng))

    def imbalance(z: float) -> float:
        of_proposed = special.logsumexp(special.log_expit(proposed - z))
        return of_proposed - special.logsumexp(special.log_expit(z - own))

    finite = own[np.isfinite(own)]
    low, high = min(finite.min(), proposed.max()) - BRACKET, finite.max() + BRACKET
    z = optimize.brentq(imbalance, low, high)
    terms = special.expit(proposed - z), special.expit(z - own)
    return Estimate(z, math.hypot(*(log_mean(t.reshape(chains, -1)).error for t in terms)))
