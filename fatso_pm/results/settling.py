"""Whether draws with zeros are enough to trust: Monte Carlo errors from batch means."""

from typing import NamedTuple

import numpy as np

from fatso_pm.design.grouping import Grouping
from fatso_pm.problem import Problem

BATCHES = 5  # in each chain
LEAST_BATCH = 20  # draws
# The largest standard error of an inclusion probability. Two runs then differ by 0.1 only at 3.5
# standard errors. That of a coefficient's mean is a share of its sd, for 150 effective draws.
MOST_ERROR, MOST_RELATIVE_ERROR = 0.02, 0.08
# An error from whole chains shows what batches miss, but is noisy: it counts at this share.
CHAIN_SHARE = 0.6
FIXED = 1e-10  # draws that vary by this share of their size are held by the rules


class Draws(NamedTuple):
    """The slopes ``beta`` by chain, draw and predictor, and the other variables by name."""

    beta: np.ndarray
    scalars: dict[str, np.ndarray]
    sweeps_per_draw: int


def terms_of(problem: Problem) -> Grouping:
    """Return the terms that a selection reports: the prior's groups, or else single columns."""
    if problem.prior.grouped_by is not None:
        return problem.grouping
    return Grouping(problem.names, np.arange(problem.p), problem.grouping.is_coded, {})


def standard_errors(draws: np.ndarray) -> np.ndarray:
    """Return the Monte Carlo errors of the means, for draws with the axes (chain, draw, value)."""
    chains, size, width = draws.shape
    if size < BATCHES * LEAST_BATCH:
        return np.full(width, np.nan)
    means = draws[:, size % BATCHES :].reshape(chains, BATCHES, -1, width).mean(2)
    errors = means.reshape(-1, width).std(0, ddof=1) / np.sqrt(chains * BATCHES)
    if chains == 1:
        return errors
    return np.maximum(errors, CHAIN_SHARE * means.mean(1).std(0, ddof=1) / np.sqrt(chains))


def unsettled(problem: Problem, draws: Draws) -> str | None:
    """Say what is not yet known well enough, or return None."""
    terms, beta = terms_of(problem), draws.beta
    if beta.shape[1] < BATCHES * LEAST_BATCH:
        return f"{beta.shape[1]} draws are too few to check"
    present = terms.present(beta)
    errors = standard_errors(present)
    if errors.max() > MOST_ERROR:
        return (
            f"the inclusion probability of {terms.names[errors.argmax()]!r} has a Monte Carlo "
            f"error of {errors.max():.3f}, above {MOST_ERROR}. Give more `draws`"
        )
    likely = np.flatnonzero(present.mean((0, 1))[terms.of_column] > 0.5)
    values = np.dstack([beta[..., likely], present.sum(-1), *draws.scalars.values()])
    names = [*(repr(problem.names[j]) for j in likely), "the number of terms", *draws.scalars]
    sd = values.std((0, 1))
    shares = standard_errors(values) / np.where(sd > FIXED * np.abs(values).max((0, 1)), sd, np.inf)
    if shares.max() > MOST_RELATIVE_ERROR:
        return (
            f"{names[shares.argmax()]} has only about {shares.max() ** -2:.0f} effective draws. "
            "Give more `draws`"
        )
    return None
