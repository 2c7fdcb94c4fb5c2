"""The PyMC model of a regression, which defines its posterior.

See docs/mathematics.md, "The posterior".
"""

from dataclasses import replace
from typing import Any, NamedTuple, override

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from scipy import sparse

from fatso_pm.constraints.labels import INTERCEPT
from fatso_pm.distributions.constrained import IMPROPER_DRAWS
from fatso_pm.distributions.custom import weighted
from fatso_pm.distributions.draws import Refusal, Sampler, draw_with, fold, sign_pattern
from fatso_pm.distributions.graph import constant, dot
from fatso_pm.distributions.laws import Law, LawRV
from fatso_pm.distributions.restricted import Restricted
from fatso_pm.distributions.supported import on_support
from fatso_pm.distributions.transform import SetTransform
from fatso_pm.posterior.coefficients import Coefficients
from fatso_pm.posterior.plan import Posterior
from fatso_pm.results.naming import (
    DESIGN_KEY,
    LINEAR_PREDICTOR,
    OFFSET,
    TRIALS,
    design_key,
    observed_name,
)
from fatso_pm.transforms.chart import make_chart
from fatso_pm.transforms.placement import place_prior

_JOINT_DRAWS = (
    "These rules also change the prior of a strength that is random, so forward draws would be "
    "wrong. Fix the strength (`scale` or `lam`) to draw from the prior."
)


class _Recentred(Transform):
    """``mean + sd * value``, where those are the variable's last two inputs."""

    name, ndim_supp = "centered", 0

    @override
    def forward(self, value: Any, *inputs: Any) -> Any:
        *_, mean, sd = inputs
        return (value - mean) / sd

    @override
    def backward(self, value: Any, *inputs: Any) -> Any:
        *_, mean, sd = inputs
        return mean + sd * value

    @override
    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        *_, sd = inputs
        return pt.log(sd) + 0 * value


class Softplus(Transform):
    """Like the log within ``unit`` of the floor and linear above, so that a tail is not stiff."""

    name, ndim_supp = "softplus", 0

    def __init__(self, unit: float, floor: float = 0.0) -> None:
        self.unit, self.floor = constant(unit), constant(floor)

    @override
    def forward(self, value: Any, *inputs: Any) -> Any:
        above = (value - self.floor) / self.unit
        return above + pt.log1mexp(-above)

    @override
    def backward(self, value: Any, *inputs: Any) -> Any:
        return self.floor + self.unit * pt.softplus(value)

    @override
    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        return pt.log(self.unit) - pt.softplus(-value)


class _Intercept(Law):
    """A Normal with two more parameters: roughly its posterior mean and sd, for the transform."""

    name, ndim_supp, shown, transform = "Normal", 0, 2, _Recentred()

    @override
    def logp(self, value: Any, *params: Any) -> Any:
        prior_mean, prior_sd, _, _ = params
        return pm.logp(pm.Normal.dist(prior_mean, prior_sd), value, warn_rvs=False)

    @override
    def support_point(self, rv: Any, *params: Any) -> Any:
        _, _, posterior_mean, _ = params
        return posterior_mean


class _Hyperparameters(NamedTuple):
    """The prior's scale, and how far it and the noise are from typical.

    The transform follows the two ratios: of the scale to its typical value, and of the noise's
    precision to its own.
    """

    scale: Any
    scale_ratio: Any
    precision_ratio: Any


def _register(rv: Any, name: str, **options: Any) -> Any:
    return pm.modelcontext(None).register_rv(rv, name, **options)


def _dim(name: str) -> str:
    """Return a dim's name. Nested models share their coords, so it takes the model's prefix too."""
    return pm.modelcontext(None).name_for(name)


def _half_normal(posterior: Posterior, name: str, scale: float, floor: float = 0.0) -> Any:
    """Add a positive parameter, with the user's prior or else ``floor + HalfNormal(scale)``."""
    if name in posterior.hyper.parameters:
        return _register(on_support(posterior.hyper.parameters[name]), name)
    transform = Softplus(scale, floor)
    if not floor:
        return pm.HalfNormal(name, constant(scale), default_transform=transform)
    start = constant(floor)
    return pm.TruncatedNormal(
        name, start, constant(scale), lower=start, default_transform=transform
    )


def _family_parameter(posterior: Posterior) -> Any:
    """Return sigma, the family's own parameter or the working scales. Add one that is unknown."""
    problem, hyper = posterior.problem, posterior.hyper
    if problem.has_unknown_sigma:
        return _half_normal(posterior, "sigma", hyper.sigma_scale)
    if parameter := problem.family.unknown_parameter:
        given = hyper.parameters.get(parameter.name)
        prior = problem.family.parameter_prior() if given is None else on_support(given)
        return _register(prior, parameter.name)
    if parameter := problem.family.parameter:
        return constant(parameter.value)
    if hyper.working_scales is not None:
        return constant(hyper.working_scales)
    return constant(problem.sigma or 1.0)


def _hyperparameters(posterior: Posterior, of_family: Any) -> _Hyperparameters:
    problem, hyper, typical = posterior.problem, posterior.hyper, posterior.approximation
    scale, scale_ratio, precision_ratio = constant(typical.scale), 1.0, 1.0
    if typical.learns_sigma:
        precision_ratio = (constant(typical.sigma) / of_family) ** 2
    if problem.prior.learned:
        scale = _half_normal(posterior, "strength", hyper.strength_scale, hyper.strength_floor)
    elif posterior.random_scale:
        scale = posterior.shrinkage.given_scale(of_family)
    if posterior.random_scale:
        scale_ratio = scale / constant(typical.scale)
    return _Hyperparameters(scale, pt.as_tensor(scale_ratio), pt.as_tensor(precision_ratio))


def _prior_draw(posterior: Posterior, law: Coefficients, base: Any, scale_ratio: Any) -> Any:
    """Return forward draws that follow the restricted prior, or that raise."""
    rules, typical, prior = posterior.rules, posterior.approximation, posterior.shrinkage.prior
    penalised, shape = posterior.problem.penalised[: posterior.size], (posterior.size,)
    if not posterior.has_proper_prior:
        return draw_with(Refusal(IMPROPER_DRAWS), shape)
    only_penalised = not rules.involved[~penalised].any()
    # Under signs alone, a symmetric prior is folded over.
    symmetric = only_penalised and prior.has_exact_draws
    if (terms := posterior.shrinkage.terms) is not None:
        symmetric &= bool(terms.groups.is_plain[: posterior.size][rules.involved].all())
        only_penalised &= not terms.from_prior[penalised][:, ~penalised].nnz
    if symmetric and (signs := sign_pattern(rules)) is not None:
        if law.means is None or not signs.any():
            return fold(base, signs, [])
    # Otherwise draws are made at the typical scale, and on a cone they can be rescaled.
    rescalable = rules.is_cone and only_penalised and prior.is_homogeneous and law.means is None
    if posterior.random_scale and not rescalable:
        return draw_with(Refusal(_JOINT_DRAWS), shape)

    def restrict(base: Any) -> Any:
        units = typical.prior_sd[: posterior.size]
        placement = place_prior(make_chart(rules, units), typical.location, units)
        return Restricted(rules, SetTransform(placement), units).variable(base, base)

    at_typical_scale = law.given_penalised(posterior.shrinkage.dist(constant(typical.scale)))
    draw = draw_with(Sampler(at_typical_scale, rules, restrict, prior.has_exact_draws), shape)
    return draw * pt.switch(penalised, scale_ratio, 1)


def _coefficients(posterior: Posterior, values: _Hyperparameters) -> Any:
    """Add the variable of the coefficients: their prior, restricted to the rules."""
    hyper, shrinkage, typical = posterior.hyper, posterior.shrinkage, posterior.approximation
    law = Coefficients(hyper, posterior.size, shrinkage.terms)
    base = law.given_penalised(shrinkage.dist(values.scale))
    # The prior's normaliser counts the dimensions that equalities have removed.
    log_mass = 0.0
    if posterior.random_scale and posterior.lost_dimensions:
        each = shrinkage.prior.log_normaliser(values.scale, shrinkage.p)
        log_mass = -posterior.lost_dimensions * each
    units = np.minimum(typical.units, hyper.coefficient_scales)[: posterior.size]
    restricted = Restricted(posterior.rules, SetTransform(typical.placement), units)
    draw = _prior_draw(posterior, law, base, values.scale_ratio)
    rv = restricted.variable(draw, base, log_mass, values.scale_ratio, values.precision_ratio)
    dim = "coefficient" if posterior.holds_intercept else "predictor"
    return _register(rv, posterior.variable_name, dims=(_dim(dim),))


def _separate_intercept(posterior: Posterior, beta: Any, precision_ratio: Any) -> Any:
    """Add the intercept, whose default prior is on the fit at the columns' means."""
    hyper, means = posterior.hyper, posterior.problem.scaling.means
    prior_mean = constant(hyper.intercept_location) - pt.dot(constant(means), beta)
    prior_sd = constant(hyper.coefficient_scales[-1])
    shift, sd = posterior.approximation.intercept
    near_posterior = prior_mean + constant(shift), constant(sd) / pt.sqrt(precision_ratio)
    draw = pm.Normal.dist(prior_mean, prior_sd)
    return _register(
        LawRV.make(_Intercept(), draw, prior_mean, prior_sd, *near_posterior), INTERCEPT
    )


def _add_coords(posterior: Posterior) -> None:
    model, problem = pm.modelcontext(None), posterior.problem
    model.add_coord(_dim("predictor"), problem.names)
    if posterior.holds_intercept:
        model.add_coord(_dim("coefficient"), problem.labels)
    if "obs" not in model.coords:
        model.add_coord("obs", problem.row_numbers)


def add_linear_predictor(posterior: Posterior, of_family: Any, intercept: bool = True) -> Any:
    """Add the strength, the coefficients and the data to the model in context, and return ``eta``.

    ``of_family`` is what `Family.likelihood` takes. Without ``intercept``, columns are centred.
    """
    problem, values = posterior.problem, _hyperparameters(posterior, of_family)
    _add_coords(posterior)
    beta, level = _coefficients(posterior, values), 0.0
    if posterior.holds_intercept:
        both = beta
        beta = pm.Deterministic("beta", both[:-1], dims=_dim("predictor"))
        level = pm.Deterministic(INTERCEPT, both[-1])
    elif posterior.separate_intercept and intercept:
        level = _separate_intercept(posterior, beta, values.precision_ratio)
    elif posterior.separate_intercept:
        level = -pt.dot(constant(problem.scaling.means), beta)
    elif not problem.family.has_intercept:
        level = -pt.dot(constant(problem.scaling.means), beta) - problem.response.mean_offset
    pm.Data(DESIGN_KEY, design_key(problem))
    X = problem.matrix.raw()
    if sparse.issparse(X):
        eta = dot(X, beta) + level
    else:
        eta = pt.dot(pm.Data("X", X, dims=("obs", _dim("predictor"))), beta) + level
    if "offset" in problem.new_data.extras:
        eta += pm.Data(OFFSET, problem.response.offset, dims="obs")
    return eta


def build_model(posterior: Posterior, name_eta: bool = False) -> pm.Model:
    """Return the model that users read and extend. A named ``eta`` is stored with every draw."""
    problem, response = posterior.problem, posterior.problem.response
    with pm.Model(model=None) as model:
        of_family = _family_parameter(posterior)
        eta = add_linear_predictor(posterior, of_family)
        if name_eta:
            eta = pm.Deterministic(LINEAR_PREDICTOR, eta, dims="obs")
        # PyMC would cut integers to 32 bits. It casts floats to the distribution's own type.
        observed = problem.family.observed(response).astype(float)
        if "trials" in problem.new_data.extras:
            response = replace(response, trials=pm.Data(TRIALS, response.trials, dims="obs"))
        dist = problem.family.likelihood(eta, of_family, response)
        if not response.rates and (response.weights != 1).any():
            dist = weighted(dist, constant(response.weights))
        _register(dist, observed_name(problem), observed=observed, dims=("obs",))
    return model
