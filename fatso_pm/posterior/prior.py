"""The prior of a regression's coefficients, as PyMC distributions."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from scipy import sparse

from fatso_pm.distributions.draws import truncated_normal
from fatso_pm.distributions.fatso import FATSO
from fatso_pm.distributions.graph import constant, dot, put, take, vector_logp
from fatso_pm.distributions.laws import Law, LawRV
from fatso_pm.geometry.parameters import lam_to_scale
from fatso_pm.geometry.volume import marginal_scale
from fatso_pm.hyperpriors import Hyperpriors
from fatso_pm.problem import Problem


def _net_log_mass(l1: Any, l2: Any) -> Any:
    return pt.log(pt.erfcx(l1 / pt.sqrt(2 * l2))) + pt.log(2 * np.pi / l2) / 2


class _ElasticNet(Law):
    name, ndim_supp = "ElasticNet", 0

    def resized(self, size: tuple, *params: Any) -> Any:
        l1, l2 = params
        tail = truncated_normal(-l1 / l2, l2**-0.5, 0.0, np.inf, size)
        return LawRV.make(self, tail * (2 * pm.Bernoulli.dist(0.5, size=size) - 1), l1, l2)

    def logp(self, value: Any, *params: Any) -> Any:
        l1, l2 = params
        return -l1 * pt.abs(value) - l2 * value**2 / 2 - _net_log_mass(l1, l2)


@dataclass(eq=False)
class _FusedLasso(Law):
    """Its normaliser is a constant times ``lam**-rank``, and the constant is left out."""

    l1: float
    differences: sparse.csr_array
    name = "FusedLasso"

    def resized(self, size: tuple, *params: Any) -> Any:
        return LawRV.make(self, pm.Flat.dist(size=(*size, self.differences.shape[1])), *params)

    def logp(self, value: Any, *params: Any) -> Any:
        (lam,) = params
        penalty = pt.abs(dot(self.differences, value)).sum(-1)
        if self.l1:
            penalty += self.l1 * pt.abs(value).sum(-1)
        return self.differences.shape[1 if self.l1 else 0] * pt.log(lam) - lam * penalty


@dataclass(frozen=True)
class Shrinkage:
    """The prior of the penalised coefficients on its own scale, given a scale ``s``.

    ``temperature`` divides the penalty as it divides the loss.
    """

    problem: Problem
    temperature: float

    @cached_property
    def p(self) -> int:
        return int(self.problem.penalised.sum())

    @cached_property
    def terms(self) -> dict[str, float]:
        prior = self.problem.prior
        if prior.k == math.inf:
            raise ValueError("k=inf is the empty model, which has no posterior to sample.")
        penalises = prior.k != 0 and getattr(prior, "bound", None) is None
        return {name: w for name, w in prior.weights_for(self.p).items() if w and penalises}

    @property
    def flat(self) -> bool:
        return not self.terms

    @property
    def proper(self) -> bool:
        return bool(self.terms.keys() - {"fused"})

    @property
    def homogeneous(self) -> bool:
        """Whether a change of ``s`` only rescales the coefficients."""
        return not {"l1", "l2"} <= self.terms.keys()

    @property
    def powers(self) -> tuple[float, float]:
        """The coefficients of ``s`` and ``s**2`` in ``1 / lam``."""
        return self.terms.get("l1", 0) + self.terms.get("fused", 0), self.terms.get("l2", 0)

    def given_scale(self, sigma: Any) -> Any:
        """Return the ``s`` of a strength that was given, for a number or a tensor ``sigma``."""
        prior = self.problem.prior
        lam = (prior.k or prior.fixed_lam(self.p) or 1.0) / self.temperature
        lam = lam / sigma**2 if prior.k else lam
        if "fatso" in self.terms:
            return lam_to_scale(lam, ratio=self.terms["ratio"], p=self.p)
        linear, square = self.powers
        return 2 / lam / (linear + (linear**2 + 4 * square / lam) ** 0.5)

    @cached_property
    def marginal(self) -> float:
        """Roughly the sd of one coefficient, as a multiple of ``s``."""
        if "fatso" in self.terms:
            return marginal_scale(self.p, self.terms["ratio"])
        return math.sqrt(1 + self.powers[0])

    def lam(self, s: Any) -> Any:
        return 1 / (self.powers[0] * s + self.powers[1] * s**2)

    def dist(self, s: Any) -> Any:
        terms, p, problem = self.terms, self.p, self.problem
        if not terms:
            return pm.Flat.dist(shape=p)
        if "fatso" in terms:
            return FATSO.dist(ratio=terms["ratio"], scale=s, shape=p)
        if "fused" in terms:
            assert problem.differences is not None
            kept = np.flatnonzero(problem.penalised)
            rows = problem.differences[:, kept] * (terms["fused"] / problem.prior_factor[kept])
            return _FusedLasso(terms.get("l1", 0), rows.tocsr()).resized((), self.lam(s))
        if not self.homogeneous:
            return _ElasticNet().resized((p,), terms["l1"] * self.lam(s), terms["l2"] * self.lam(s))
        return pm.Laplace.dist(0, s, shape=p) if "l1" in terms else pm.Normal.dist(0, s, shape=p)

    def log_length(self, s: Any) -> Any:
        """Return the log normaliser for each dimension, up to a constant."""
        if self.homogeneous:
            return pt.log(s)
        return _net_log_mass(self.terms["l1"] * self.lam(s), self.terms["l2"] * self.lam(s))


class Coefficients(Law):
    """The first ``size`` coefficients in the user's units, before any rule.

    The parameters are distributions: that of the penalised coefficients on the prior's scale, one
    Normal for the others that keep their default, and each that the user gave.
    """

    name = "Coefficients"

    def __init__(self, hyper: Hyperpriors, size: int) -> None:
        problem = hyper.problem
        self.hyper, self.size = hyper, size
        others = np.flatnonzero(~problem.penalised[:size])
        self.given = list(hyper.coefficients)
        self.default = np.setdiff1d(others, self.given).astype(int)
        self.penalised = np.flatnonzero(problem.penalised)
        self.places = [self.penalised, *([self.default] * bool(len(self.default)))]
        self.places += [np.array([j]) for j in self.given]
        self.factor = np.where(
            problem.penalised, problem.prior_factor * problem.penalty_weights, 1
        )[:size]
        # The default prior of the intercept is on its value at the columns' means.
        self.means = np.append(problem.matrix.means, 0.0) if problem.p in self.default else None

    def dists(self, penalised: Any) -> list:
        """Return the parameters, given the distribution of the penalised coefficients."""
        hyper, k, dists = self.hyper, len(self.default), [penalised]
        if k:
            location = hyper.intercept_location * (self.default == hyper.problem.p)
            scale = hyper.coefficient_scales[self.default]
            dists.append(pm.Normal.dist(constant(location), constant(scale), shape=k))
        return dists + [change_dist_size(hyper.coefficients[j], 1) for j in self.given]

    def logp(self, value: Any, *params: Any) -> Any:
        u, total = value * constant(self.factor), constant(np.log(self.factor).sum())
        if self.means is not None:
            u = u[..., -1].inc(pt.dot(value, constant(self.means)))
        for place, dist in zip(self.places, params, strict=True):
            total += vector_logp(dist, take(u, place, self.size))
        return total

    def resized(self, size: tuple, *params: Any) -> Any:
        dists, b = [], pt.zeros((*size, self.size))
        for place, dist in zip(self.places, params, strict=True):
            dists.append(
                change_dist_size(dist, size if dist.owner.op.ndim_supp else (*size, len(place)))
            )
            b = put(b, place, self.size, dists[-1] / self.factor[place])
        if self.means is not None:
            b = b[..., -1].inc(-pt.dot(b, self.means))
        return LawRV.make(self, b, *dists)
