"""The prior of the penalised coefficients, as the posterior has it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fatso_pm.posterior.terms import WholeTerms
from fatso_pm.priors import Prior, flat
from fatso_pm.problem import Problem


def as_density(prior: Prior) -> Prior:
    """Return the prior whose density the posterior uses. A bound is a rule on a flat one."""
    if prior.k == math.inf:
        raise ValueError("k=inf is the empty model, which has no posterior to sample.")
    if prior.k == 0 or prior.radius is not None:
        return flat()
    return prior.simplest_form()


@dataclass(frozen=True)
class Shrinkage:
    """The prior on its own scale. ``mean_working_scale`` divides both penalty and loss.

    The coefficients' variable has the slopes, and the intercept too if it ``holds_intercept``.
    """

    problem: Problem
    mean_working_scale: float
    holds_intercept: bool = False

    @cached_property
    def p(self) -> int:
        """The number of coefficients, or of whole terms, that it applies to."""
        return self.problem.n_sizes

    @cached_property
    def terms(self) -> WholeTerms | None:
        """The coordinates of the whole terms, if it has any."""
        if self.problem.groups is None or self.prior.is_flat:
            return None
        return WholeTerms(self.problem, self.prior, self.problem.p + self.holds_intercept)

    @cached_property
    def prior(self) -> Prior:
        """The prior whose density is used."""
        return as_density(self.problem.prior)

    @cached_property
    def marginal_sd(self) -> float:
        """Roughly the sd of one coefficient, as a multiple of the scale."""
        if self.terms is not None:
            return float(np.sqrt(np.mean(self.terms.sd**2)))
        return self.prior.marginal_sd(self.p)

    def given_scale(self, sigma: Any) -> Any:
        """Return the scale of a strength that was given, for a number or a tensor ``sigma``."""
        prior = self.prior
        if prior.k:
            return prior.scale_at(prior.k / self.mean_working_scale / sigma**2, self.p)
        lam = prior.fixed_lam(self.p)
        assert lam is not None
        return prior.scale_at(lam / self.mean_working_scale, self.p)

    def dist(self, scale: Any) -> Any:
        """Return the PyMC distribution."""
        if self.terms is not None:
            return self.prior.group_distribution(scale, self.terms.of_coordinate)
        differences = self.problem.differences
        if differences is not None:
            kept = np.flatnonzero(self.problem.penalised)
            differences = (differences[:, kept] / self.problem.prior_multipliers[kept]).tocsr()
        return self.prior.distribution(scale, self.problem.n_penalised, differences)
