"""Sampling, and comparisons within Monte Carlo error."""

import arviz as az
import numpy as np
import pymc as pm

# Five standard errors: about one false alarm in a million comparisons.
SIGMAS = 5


def nuts(model, draws=2000, **options):
    """Sample with no starting values, and insist on no divergences."""
    idata = pm.sample(draws, chains=2, model=model, random_seed=1, quiet=True, **options)
    assert int(idata.sample_stats["diverging"].sum()) == 0
    return idata


def mean_and_error(draws):
    """Summarise a chain with (chain, draw) axes, or independent draws along the first axis."""
    if hasattr(draws, "dims"):
        values = draws.to_numpy().reshape(*draws.shape[:2], -1)
        sizes = [az.ess(v, method="mean") if np.ptp(v) else 1 for v in np.moveaxis(values, -1, 0)]
        return values.mean((0, 1)), values.std((0, 1)) / np.sqrt(sizes)
    values = np.reshape(draws, (len(draws), -1))
    return values.mean(0), values.std(0) / np.sqrt(len(values))


def assert_mean(draws, expected, rounding=1e-9):
    mean, error = mean_and_error(draws)
    assert (np.abs(mean - np.ravel(expected)) <= SIGMAS * error + rounding).all(), (mean, error)


def assert_same_moments(first, second):
    for power in (1, 2):
        (a, a_error), (b, b_error) = mean_and_error(first**power), mean_and_error(second**power)
        assert (np.abs(a - b) <= SIGMAS * np.hypot(a_error, b_error) + 1e-9).all(), (power, a, b)


def gradients_per_sample(idata, name):
    return float(idata.sample_stats["n_steps"].sum() / az.ess(idata, var_names=name)[name].min())
