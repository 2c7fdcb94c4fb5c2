"""The joint prior of a regression's coefficients, as a PyMC distribution."""

from typing import Any, override

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from scipy import sparse

from fatso_pm.distributions.graph import constant, dot, put, take, vector_logp
from fatso_pm.distributions.laws import Law, LawRV
from fatso_pm.posterior.hyperpriors import Hyperpriors
from fatso_pm.posterior.terms import WholeTerms
from fatso_pm.transforms.blocks import inverse_and_log_det


class Coefficients(Law):
    """The first ``size`` coefficients in the user's units, before any rule.

    The parameters are distributions: that of the penalised coefficients on the prior's scale, one
    Normal for the others that keep their default, and each that the user gave. ``places`` has the
    coefficients of each.
    """

    name = "Coefficients"

    def __init__(self, hyper: Hyperpriors, size: int, terms: WholeTerms | None) -> None:
        problem = hyper.problem
        self.hyper = hyper
        self.size = size
        self.given = list(hyper.coefficients)
        unpenalised = np.flatnonzero(~problem.penalised[:size])
        self.default = np.setdiff1d(unpenalised, self.given).astype(int)
        self.places = [np.flatnonzero(problem.penalised)]
        if len(self.default):
            self.places.append(self.default)
        self.places += [np.array([j]) for j in self.given]
        multipliers = np.where(problem.penalised, problem.prior_multipliers, 1)[:size]
        self.to_prior = sparse.diags_array(multipliers) if terms is None else terms.to_prior
        self.from_prior, self.log_jacobian = inverse_and_log_det(self.to_prior)
        # The default prior of the intercept is on its value at the columns' means.
        self.means = np.append(problem.scaling.means, 0.0) if problem.p in self.default else None

    def given_penalised(self, penalised: Any) -> Any:
        """Return the distribution, given that of the penalised coefficients."""
        hyper, dists = self.hyper, [penalised]
        if len(self.default):
            location = constant(hyper.coefficient_locations[self.default])
            scale = constant(hyper.coefficient_scales[self.default])
            dists.append(pm.Normal.dist(location, scale, shape=len(self.default)))
        dists += [change_dist_size(hyper.coefficients[j], 1) for j in self.given]
        return self.resized((), *dists)

    @override
    def logp(self, value: Any, *params: Any) -> Any:
        u = dot(self.to_prior, value)
        if self.means is not None:
            u = u[..., -1].inc(pt.dot(value, constant(self.means)))
        total = constant(self.log_jacobian)
        for place, dist in zip(self.places, params, strict=True):
            total += vector_logp(dist, take(u, place, self.size))
        return total

    @override
    def resized(self, size: tuple, *params: Any) -> Any:
        dists, b = [], pt.zeros((*size, self.size))
        for place, dist in zip(self.places, params, strict=True):
            dist = change_dist_size(dist, size if dist.owner.op.ndim_supp else (*size, len(place)))
            dists.append(dist)
            b = put(b, place, self.size, dist)
        b = dot(self.from_prior, b)
        if self.means is not None:
            b = b[..., -1].inc(-pt.dot(b, self.means))
        return LawRV.make(self, b, *dists)
