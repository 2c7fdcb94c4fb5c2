"""Each family's observed variable, as a function of the linear predictor."""

from dataclasses import dataclass
from functools import singledispatch
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import binomln, normal_lcdf

from fatso_pm.distributions.draws import Refusal, draw_with
from fatso_pm.distributions.frozen import frozen
from fatso_pm.distributions.graph import constant
from fatso_pm.distributions.laws import Law, LawRV
from fatso_pm.families.base import Family, Response
from fatso_pm.families.glm import Binomial, Poisson
from fatso_pm.families.quantiles import Quantile
from fatso_pm.families.survival import Cox, RiskSets, risk_sets

# The logs of the probabilities of success and of failure, which stay finite far into the tails.
_LOG_PROBABILITIES = {
    "logit": lambda eta: (-pt.softplus(-eta), -pt.softplus(eta)),
    "probit": lambda eta: (normal_lcdf(0, 1, eta), normal_lcdf(0, 1, -eta)),
    "cloglog": lambda eta: (pt.log1mexp(-pt.exp(eta)), -pt.exp(eta)),
    "log_complement": lambda eta: (pt.log1mexp(pt.minimum(eta, -1e-300)), eta),
}


@dataclass(eq=False)
class _Binomial(Law):
    link: str
    name, ndim_supp = "Binomial", 0

    def logp(self, value: Any, *params: Any) -> Any:
        trials, eta = params
        success, failure = _LOG_PROBABILITIES[self.link](eta)
        return binomln(trials, value) + value * success + (trials - value) * failure


@dataclass(eq=False)
class _PartialLikelihood(Law):
    """Observes who had an event. Rows share the total as in `Cox.losses`, before weights."""

    sets: RiskSets
    weights: Any
    name, ndim_supp = "CoxPartialLikelihood", 0

    def logp(self, value: Any, *params: Any) -> Any:
        sets, zeros = self.sets, pt.zeros(len(self.sets.deaths))
        eta = params[0] - frozen(params[0].max())
        risk = self.weights * pt.exp(eta)
        at_risk = pt.cumsum(zeros[sets.group].inc(risk))
        failing = zeros[sets.group].inc(risk * value)
        totals = at_risk[sets.time] - sets.fraction * failing[sets.time]

        def by_time(values: Any) -> Any:
            return zeros[sets.time].inc(sets.count * values)

        log_total = by_time(pt.log(totals)) / np.where(sets.deaths > 0, sets.deaths, 1)
        hazard = pt.cumsum(by_time(1 / totals)[::-1])[::-1][sets.group]
        hazard -= value * by_time(sets.fraction / totals)[sets.group]
        return value * (eta - log_total[sets.group] + 1) - pt.exp(eta) * hazard


class _Rate(Law):
    """A Poisson count divided by its exposure, which is also the row's weight."""

    name, ndim_supp = "PoissonRate", 0

    def logp(self, value: Any, *params: Any) -> Any:
        eta, exposure = params
        events = exposure * value
        return events * (eta + pt.log(exposure)) - exposure * pt.exp(eta) - pt.gammaln(events + 1)


class _Working(Law):
    """A density that locates a quantile, and says nothing true about the rest of the response."""

    name, ndim_supp = "WorkingLikelihood", 0

    def logp(self, value: Any, *params: Any) -> Any:
        return pm.logp(params[0], value, warn_rvs=False)


class _Weighted(Law):
    name, ndim_supp = "Weighted", 0

    def logp(self, value: Any, *params: Any) -> Any:
        return params[1] * pm.logp(params[0], value, warn_rvs=False)


@singledispatch
def _unweighted(family: Family, eta: Any, scale: Any, response: Response) -> Any:
    return pm.Normal.dist(eta, scale)


@_unweighted.register
def _(family: Poisson, eta: Any, scale: Any, response: Response) -> Any:
    if not response.rates:
        return pm.Poisson.dist(pt.exp(eta))
    exposure = constant(response.weights)
    return LawRV.make(_Rate(), pm.Poisson.dist(exposure * pt.exp(eta)) / exposure, eta, exposure)


@_unweighted.register
def _(family: Binomial, eta: Any, scale: Any, response: Response) -> Any:
    trials = constant(response.trials) if family.trials is not None else pt.constant(1.0)
    draw = pm.Binomial.dist(trials, pt.exp(_LOG_PROBABILITIES[family.link_name](eta)[0]))
    return LawRV.make(_Binomial(family.link_name), draw, trials, eta)


@_unweighted.register
def _(family: Quantile, eta: Any, scale: Any, response: Response) -> Any:
    rate = np.sqrt(family.q * (1 - family.q)) / scale
    density = pm.AsymmetricLaplace.dist(mu=eta, b=rate, kappa=np.sqrt(family.q / (1 - family.q)))
    refusal = Refusal(
        "A quantile's working likelihood is no model of the response, so none can be drawn. "
        "Regression.predict gives draws of the quantile."
    )
    return LawRV.make(_Working(), draw_with(refusal, (len(response.y),)) + 0 * eta, density)


@_unweighted.register
def _(family: Cox, eta: Any, scale: Any, response: Response) -> Any:
    refusal = Refusal("Cox's partial likelihood has no baseline hazard to draw times from.")
    law = _PartialLikelihood(risk_sets(response, family.ties), constant(response.weights))
    return LawRV.make(law, draw_with(refusal, (len(response.y),)) + 0 * eta, eta)


def likelihood(family: Family, eta: Any, scale: Any, response: Response) -> Any:
    """Return the distribution of `observed_values`. ``scale`` is sigma, or a quantile's scale."""
    dist = _unweighted(family, eta, scale, response)
    if response.rates or (response.weights == 1).all():
        return dist
    return LawRV.make(_Weighted(), dist, dist, constant(response.weights))
