"""Gaussian approximations to a Gaussian that is restricted to a set.

They only place a transform, so an error here costs the sampler time and never biases its draws.
See docs/mathematics.md, "Whitening".
"""

from collections.abc import Callable

import numpy as np
from scipy import linalg, optimize, special

# A standard normal has no mass to speak of beyond this many sds, and erfcx overflows soon after.
TAIL = 30.0
# A remote interval is cut where its log density has fallen by this much, far below rounding.
LOG_DENSITY_DROP = 60
# The exact moments cancel badly in two cases. An interval across which the log density changes by
# less than NARROW counts as uniform, and one that starts beyond REMOTE sds as exponential.
NARROW = 0.05
REMOTE = 50

# Nonnegative least squares may take this many iterations for each wall; SciPy's default is 3.
NNLS_ITERATIONS = 50
# A floor on its squared residual, which is at most 1, against dividing by an exact 0.
LEAST_SQUARED_RESIDUAL = 1e-30

# Expectation propagation stops when no row's mean (in sds) and variance (as a share) together
# change by more than EP_TOLERANCE, which is finer than a sampler can notice.
EP_TOLERANCE = 0.01
MAX_EP_SWEEPS = 100
# All rows are updated at once, so each goes only this share of the way, lest they overshoot.
EP_DAMPING = 0.5
# A cavity's precision is a difference. It is kept above this share of the larger term.
LEAST_CAVITY = 1e-6

# The ensemble has enough points to estimate a covariance: this many, and more for each dimension.
ENSEMBLE_SIZE = 200
ENSEMBLE_SIZE_PER_DIMENSION = 6
# A starting point's distance from the interior point is halved at most this often.
MAX_HALVINGS = 100
# The step is tuned towards this acceptance rate, which is near the best for a random walk.
TARGET_ACCEPTANCE = 0.3
SWEEPS_PER_ROUND = 10
MAX_ROUNDS = 20_000
# A round is calm if the mean log density rises by less than this times sqrt(d), the order of its
# sd at equilibrium. The ensemble stops after enough calm rounds, and mixes more slowly as d grows.
CALM_RISE = 0.2
CALM_ROUNDS = 30
CALM_ROUNDS_PER_DIMENSION = 3


def truncated_moments(lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and variance of a standard normal on intervals, however remote or narrow.

    On ``[a, b]`` with mass Z, they are ``(phi(a) - phi(b)) / Z`` and
    ``1 + (a phi(a) - b phi(b)) / Z - mean**2``. Each term is divided by ``phi(a)``, so that none
    underflows, after a reflection that makes ``a`` the end with the higher density.
    """
    flip = np.abs(lower) > np.abs(upper)
    a = np.maximum(np.where(flip, -upper, lower), -TAIL)
    b = np.where(flip, -lower, upper)
    b = np.minimum(b, np.maximum(a, 0) + LOG_DENSITY_DROP / np.maximum(a, LOG_DENSITY_DROP / TAIL))
    with np.errstate(all="ignore"):
        drop = np.exp((a - b) * (a + b) / 2)
        mass = np.sqrt(np.pi / 2) * (special.erfcx(a / 2**0.5) - drop * special.erfcx(b / 2**0.5))
        mean = (1 - drop) / mass
        variance = 1 + (a - b * drop) / mass - mean**2
        length = b - a
        # These join an exponential's moments, 1 / a and 1 / a**2, to a uniform's.
        remote = a > REMOTE
        mean = np.where(remote, a + 1 / (a + 2 / length), mean)
        variance = np.where(remote, 1 / (a**2 + 12 / length**2), variance)
        narrow = length * np.maximum(1, np.abs(a)) < NARROW
        mean = np.where(narrow, a + length / 2, mean)
        variance = np.where(narrow, length**2 / 12, variance)
    return np.where(flip, -mean, mean), np.minimum(variance, 1.0)


def _multipliers_at_mode(G: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return Lagrange multipliers ``f`` such that ``f @ G`` is the point of the set nearest to 0.

    This is Lawson and Hanson's reduction to nonnegative least squares. If 0 is within one sd of
    meeting every row, it is start enough, and the multipliers are left at 0.
    """
    # One-sided rows: [G; -G] @ z >= floors.
    floors = np.r_[lower, -upper]
    lengths = np.tile(np.linalg.norm(G, axis=1), 2)
    finite = np.isfinite(floors)
    multipliers = np.zeros(len(floors))
    distance = (floors / lengths).max()
    if distance > 1:
        table = (np.c_[np.r_[G, -G], floors / distance] / lengths[:, None])[finite].T
        weights, residual = optimize.nnls(
            table, np.eye(len(table))[-1], maxiter=NNLS_ITERATIONS * table.shape[1]
        )
        squared_residual = max(residual**2, LEAST_SQUARED_RESIDUAL)
        multipliers[finite] = weights * distance / squared_residual / lengths[finite]
    return multipliers[: len(G)] - multipliers[len(G) :]


def expectation_propagation(
    G: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Approximate a standard normal restricted to ``lower <= G @ z <= upper``.

    Each row's value ``v`` gets a factor ``exp(shift * v - precision * v**2 / 2)``; the result is
    the precisions and the shifts. A sweep divides each factor out, which leaves the row's cavity
    distribution, and sets it to match the moments of that cavity truncated to the row's interval.

    The work starts from the mode and is done relative to it, since much data can put the set
    thousands of standard deviations away.
    """
    if G.shape[1] > len(G):
        G = np.linalg.qr(G.T, mode="r").T  # only G @ G.T matters
    multipliers = _multipliers_at_mode(G, lower, upper)
    at_mode = G @ (multipliers @ G)
    lower, upper = lower - at_mode, upper - at_mode
    precision = multipliers**2
    shift = np.zeros(len(G))
    last_mean = last_variance = np.full(len(G), np.inf)
    for _ in range(MAX_EP_SWEEPS):
        # The rows' covariance is root.T @ root = G (I + G' diag(precision) G)^-1 G'.
        stacked = np.vstack([np.eye(G.shape[1]), G * np.sqrt(precision)[:, None]])
        root = linalg.solve_triangular(np.linalg.qr(stacked, mode="r"), G.T, trans="T")
        mean = root.T @ (root @ shift)
        variance = (root**2).sum(0)
        change = np.abs(mean - last_mean) / np.sqrt(variance) + np.abs(variance / last_variance - 1)
        if change.max() < EP_TOLERANCE:
            break
        last_mean, last_variance = mean, variance

        cavity_precision = np.maximum(1 / variance - precision, LEAST_CAVITY / variance)
        cavity_mean = (mean / variance - shift - multipliers) / cavity_precision
        cavity_sd = cavity_precision**-0.5
        cut_mean, cut_variance = truncated_moments(
            (lower - cavity_mean) / cavity_sd, (upper - cavity_mean) / cavity_sd
        )
        new_precision = cavity_precision * (1 / cut_variance - 1)
        new_shift = (
            new_precision * cavity_mean + cut_mean / (cavity_sd * cut_variance) - multipliers
        )
        precision += EP_DAMPING * (new_precision - precision)
        shift += EP_DAMPING * (new_shift - shift)
    return precision, shift + multipliers + precision * at_mode


def metropolis_sweep(
    points: np.ndarray,
    values: np.ndarray,
    moves: np.ndarray,
    log_density: Callable[[np.ndarray], np.ndarray],
    rng: np.random.Generator,
) -> np.ndarray:
    """Try one symmetric move for each point, in place, and mark those that were accepted.

    ``values`` holds the log density at each point, and is kept up to date.
    """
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
    d = len(interior)
    size = ENSEMBLE_SIZE + ENSEMBLE_SIZE_PER_DIMENSION * d
    rng = np.random.default_rng(0)  # the same set always gets the same transform
    noise = rng.normal(size=(size, d))
    radius = np.full((size, 1), 1 + np.abs(interior).max())
    for _ in range(MAX_HALVINGS):
        outside = ~contains(interior + radius * noise)
        radius[outside] /= 2
        if not outside.any():
            break
    points = interior + radius * noise

    def log_density(z: np.ndarray) -> np.ndarray:
        return np.where(contains(z), -(z**2).sum(-1) / 2, -np.inf)

    values = log_density(points)
    step = 1.0
    calm_rounds = 0
    for _ in range(MAX_ROUNDS):
        before = values.mean()
        for _ in range(SWEEPS_PER_ROUND):
            moves = step * (rng.permutation(points) - rng.permutation(points))
            accepted = metropolis_sweep(points, values, moves, log_density, rng)
            step *= np.exp(accepted.mean() - TARGET_ACCEPTANCE)
        if values.mean() - before < CALM_RISE * np.sqrt(d):
            calm_rounds += 1
        if calm_rounds > CALM_ROUNDS + CALM_ROUNDS_PER_DIMENSION * d:
            break
    return points.mean(0), np.atleast_2d(np.cov(points.T))
