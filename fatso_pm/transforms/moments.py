"""Gaussian approximations to a Gaussian that is restricted to a set."""

from collections.abc import Callable

import numpy as np
from scipy import linalg, optimize, special


def truncated_moments(lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and variance of a standard normal on intervals, however remote or narrow."""
    flip = np.abs(lower) > np.abs(upper)
    a, b = np.where(flip, -upper, lower), np.where(flip, -lower, upper)
    a = np.maximum(a, -30.0)
    b = np.minimum(b, np.maximum(a, 0) + 60 / np.maximum(a, 2))
    with np.errstate(all="ignore"):
        drop = np.exp((a - b) * (a + b) / 2)
        mass = np.sqrt(np.pi / 2) * (special.erfcx(a / 2**0.5) - drop * special.erfcx(b / 2**0.5))
        mean = (1 - drop) / mass
        variance = 1 + (a - b * drop) / mass - mean**2
        width = b - a
        narrow, remote = width * np.maximum(1, np.abs(a)) < 0.05, a > 50
        mean = np.where(narrow, a + width / 2, np.where(remote, a + 1 / (a + 2 / width), mean))
        variance = np.where(
            narrow, width**2 / 12, np.where(remote, 1 / (a**2 + 12 / width**2), variance)
        )
    return np.where(flip, -mean, mean), np.minimum(variance, 1.0)


def _forces_at_mode(G: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return ``f`` such that ``f @ G`` is the point of the set nearest to 0.

    This is Lawson and Hanson's reduction to nonnegative least squares.
    """
    needs, lengths = np.r_[lower, -upper], np.tile(np.linalg.norm(G, axis=1), 2)
    kept, forces = np.isfinite(needs), np.zeros(len(needs))
    depth = (needs / lengths).max()
    if depth > 1:
        table = (np.c_[np.r_[G, -G], needs / depth] / lengths[:, None])[kept].T
        weights, miss = optimize.nnls(table, np.eye(len(table))[-1], maxiter=50 * table.shape[1])
        forces[kept] = weights * depth / max(miss**2, 1e-30) / lengths[kept]
    return forces[: len(G)] - forces[len(G) :]


def expectation_propagation(
    G: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Approximate a standard normal restricted to ``lower <= G @ z <= upper``.

    Each row's value ``v`` gets a factor ``exp(shift * v - precision * v**2 / 2)``; the result is
    the precisions and the shifts. The work starts from the mode and is done relative to it, since
    much data can put the set thousands of standard deviations away.
    """
    if G.shape[1] > len(G):
        G = np.linalg.qr(G.T, mode="r").T
    forces = _forces_at_mode(G, lower, upper)
    at_mode = G @ (forces @ G)
    lower, upper = lower - at_mode, upper - at_mode
    precision, shift, before = forces**2, np.zeros(len(G)), (np.inf, np.inf)
    for _ in range(100):
        stacked = np.vstack([np.eye(G.shape[1]), G * np.sqrt(precision)[:, None]])
        spread = linalg.solve_triangular(np.linalg.qr(stacked, mode="r"), G.T, trans="T")
        mean, variance = spread.T @ (spread @ shift), (spread**2).sum(0)
        change = np.abs(mean - before[0]) / np.sqrt(variance) + np.abs(variance / before[1] - 1)
        if change.max() < 0.01:
            break
        before, cavity = (mean, variance), np.maximum(1 / variance - precision, 1e-6 / variance)
        centre, sd = (mean / variance - shift - forces) / cavity, cavity**-0.5
        first, second = truncated_moments((lower - centre) / sd, (upper - centre) / sd)
        new = cavity * (1 / second - 1)
        precision += 0.5 * (new - precision)
        shift += 0.5 * (new * centre + first / (sd * second) - forces - shift)
    return precision, shift + forces + precision * at_mode


def metropolis_sweep(
    points: np.ndarray,
    values: np.ndarray,
    moves: np.ndarray,
    log_density: Callable[[np.ndarray], np.ndarray],
    rng: np.random.Generator,
) -> np.ndarray:
    """Try one symmetric move for each point, in place, and mark those that were accepted."""
    proposed = log_density(points + moves)
    with np.errstate(invalid="ignore"):
        accepted = proposed - values > -rng.standard_exponential(values.shape)
    points[accepted] += moves[accepted]
    values[accepted] = proposed[accepted]
    return accepted


def ensemble_moments(
    contains: Callable[[np.ndarray], np.ndarray], interior: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the mean and covariance of a standard normal restricted to a convex set.

    An ensemble spreads out from ``interior`` by differential evolution, which needs nothing of
    the set but membership and adapts to its shape.
    """
    d, rng = len(interior), np.random.default_rng(0)
    noise = rng.normal(size=(200 + 6 * d, d))
    radius = np.full((200 + 6 * d, 1), 1 + np.abs(interior).max())
    for _ in range(100):
        outside = ~contains(interior + radius * noise)
        radius[outside] /= 2
        if not outside.any():
            break
    points = interior + radius * noise

    def log_density(z: np.ndarray) -> np.ndarray:
        return np.where(contains(z), -(z**2).sum(-1) / 2, -np.inf)

    values, step, calm = log_density(points), 1.0, 0
    for _ in range(20_000):
        level = values.mean()
        for _ in range(10):
            moves = step * (rng.permutation(points) - rng.permutation(points))
            step *= np.exp(metropolis_sweep(points, values, moves, log_density, rng).mean() - 0.3)
        calm += values.mean() - level < 0.2 * np.sqrt(d)
        if calm > 30 + 3 * d:
            break
    return points.mean(0), np.atleast_2d(np.cov(points.T))
