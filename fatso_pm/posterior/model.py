"""The PyMC model of a regression."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from scipy import sparse

from fatso_pm.constraints.feasibility import is_bounded, require_point
from fatso_pm.constraints.labels import INTERCEPT
from fatso_pm.distributions.constrained import IMPROPER_DRAWS
from fatso_pm.distributions.draws import Refusal, Sampler, draw_with, fold, sign_pattern
from fatso_pm.distributions.graph import constant, dot
from fatso_pm.distributions.laws import Law, LawRV
from fatso_pm.distributions.restricted import Restricted, require_density
from fatso_pm.distributions.support import support_of
from fatso_pm.distributions.supported import on_support
from fatso_pm.distributions.transform import SetTransform
from fatso_pm.errors import NoModeError
from fatso_pm.families.quantiles import Quantile
from fatso_pm.hyperpriors import Hyperpriors
from fatso_pm.posterior.approximation import Approximation
from fatso_pm.posterior.given import supports
from fatso_pm.posterior.likelihood import likelihood
from fatso_pm.posterior.naming import observed_name, observed_values
from fatso_pm.posterior.pilot import pilot_fit
from fatso_pm.posterior.prior import Coefficients, Shrinkage
from fatso_pm.posterior.working_scale import temperature, working_scales
from fatso_pm.problem import Problem
from fatso_pm.solvers.existence import require_proper
from fatso_pm.solvers.modes import ModeFinder
from fatso_pm.transforms.chart import make_chart, require_chartable
from fatso_pm.transforms.placement import place_prior

_JOINT_DRAWS = (
    "These rules also change the prior of a strength that is random, so forward draws would be "
    "wrong. Fix the strength (`scale` or `lam`) to draw from the prior."
)


class _Recentred(Transform):
    name, ndim_supp = "centered", 0

    def forward(self, value: Any, *inputs: Any) -> Any:
        return (value - inputs[-2]) / inputs[-1]

    def backward(self, value: Any, *inputs: Any) -> Any:
        return inputs[-2] + inputs[-1] * value

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        return pt.log(inputs[-1]) + 0 * value


class Softplus(Transform):
    """Like the log within ``unit`` of the floor and linear above, so that a tail is not stiff."""

    name, ndim_supp = "softplus", 0

    def __init__(self, unit: float, floor: float = 0.0) -> None:
        self.unit, self.floor = constant(unit), constant(floor)

    def forward(self, value: Any, *inputs: Any) -> Any:
        above = (value - self.floor) / self.unit
        return above + pt.log1mexp(-above)

    def backward(self, value: Any, *inputs: Any) -> Any:
        return self.floor + self.unit * pt.softplus(value)

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        return pt.log(self.unit) - pt.softplus(-value)


class _Intercept(Law):
    """A Normal whose last two parameters are roughly its posterior mean and sd."""

    name, ndim_supp, shown, transform = "Normal", 0, 2, _Recentred()

    def logp(self, value: Any, *params: Any) -> Any:
        return pm.logp(pm.Normal.dist(*params[:2]), value, warn_rvs=False)

    def support_point(self, rv: Any, *params: Any) -> Any:
        return params[2]


class Posterior:
    """Everything about a regression's posterior that is worked out before a graph is built.

    The coefficients form one variable, ``beta``. If rules or the user's prior involve the
    intercept, it joins them in ``coefficients``, and ``beta`` is a slice of that.
    """

    def __init__(self, problem: Problem, given: dict[str, Any]) -> None:
        self.problem, self.hyper = problem, Hyperpriors(problem, given)
        hyper = self.hyper
        require_density(problem.rules)
        if len(weights := problem.response.weights) > 1 and weights.sum() < 1.001:
            raise ValueError(
                f"Weights count rows, and these sum to {weights.sum():.3g}: the posterior would "
                "rest on one observation or less. Scale them to sum to the sample size."
            )
        self._check_parameters()
        rules = problem.all_rules & supports(problem, hyper.coefficients)
        tied = problem.matrix.intercept and (rules.involved[-1] or problem.p in hyper.coefficients)
        self.size = problem.size if tied else problem.p
        self.rules = rules.restrict(np.arange(self.size))
        if len(rules) > len(problem.all_rules):
            require_point(rules)
        require_chartable(self.rules)
        self._require_proper(Shrinkage(problem, 1.0))
        self.hyper = hyper = replace(hyper, pilot=pilot_fit(problem))
        self.scales = working_scales(problem)
        self.shrinkage = Shrinkage(problem, temperature(problem, self.scales))
        self.approximation = Approximation(
            ModeFinder(self.weighted), hyper, self.shrinkage, self.rules, self.scales
        )

    def _check_parameters(self) -> None:
        for name, dist in self.hyper.parameters.items():
            if support_of(dist).lower < 0:
                raise ValueError(
                    f"other_priors[{name!r}] must be a distribution on positive numbers."
                )

    @cached_property
    def weighted(self) -> Problem:
        """The problem whose loss, divided by one temperature, is that with a scale for each row."""
        problem, response = self.problem, self.problem.response
        if not isinstance(problem.family, Quantile):
            return problem
        weights = response.weights * self.shrinkage.temperature / self.scales
        return replace(problem, response=replace(response, weights=weights))

    def _require_proper(self, shrinkage: Shrinkage) -> None:
        problem = self.problem
        if shrinkage.proper or is_bounded(self.rules, problem.penalised[: self.size]):
            return
        if problem.prior.learned:
            raise ValueError(
                "With l1_ratio=0 the fused lasso is an improper prior, which cannot learn its "
                "strength. Give `lam` or `k`, or a positive l1_ratio."
            )
        try:
            require_proper(ModeFinder(problem), problem.p in self.hyper.coefficients)
        except NoModeError as error:
            raise ValueError(f"The posterior is improper under {problem.prior}. {error}") from None

    @property
    def variables(self) -> tuple[list[str], list[str]]:
        """The names of the model's free variables, and of those derived from them."""
        free = ["sigma"] * self.random_sigma + ["strength"] * self.problem.prior.learned
        if self.size > self.problem.p:
            return [*free, "coefficients"], ["beta", INTERCEPT]
        return [*free, "beta", *[INTERCEPT] * self.problem.matrix.intercept], []

    @property
    def variable_name(self) -> str:
        return "beta" if self.size == self.problem.p else "coefficients"

    @cached_property
    def random_scale(self) -> bool:
        problem = self.problem
        return problem.prior.learned or bool(problem.prior.k and self.random_sigma)

    @property
    def random_sigma(self) -> bool:
        return self.problem.family.has_sigma and self.problem.sigma is None

    @cached_property
    def lost_dimensions(self) -> int:
        """How many dimensions equalities take from the penalised coefficients."""
        chart = self.approximation.chart
        return self.shrinkage.p - chart.projected_dimension(self.problem.penalised[: self.size])

    def _positive(self, name: str, scale: float, floor: float = 0.0) -> Any:
        if name in self.hyper.parameters:
            return pm.modelcontext(None).register_rv(on_support(self.hyper.parameters[name]), name)
        if floor:
            shift, transform = constant(floor), Softplus(scale, floor)
            return pm.TruncatedNormal(
                name, shift, constant(scale), lower=shift, default_transform=transform
            )
        return pm.HalfNormal(name, constant(scale), default_transform=Softplus(scale))

    def _hyperparameters(self) -> tuple[Any, Any, Any, Any, Any]:
        """Add sigma and the strength; return them, the transform's inputs and the log mass."""
        problem, shrinkage, typical = self.problem, self.shrinkage, self.approximation
        sigma, width, gain, log_mass = constant(problem.sigma or 1.0), 1.0, 1.0, 0.0
        if self.random_sigma:
            sigma = self._positive("sigma", self.hyper.sigma_scale)
            gain = (constant(typical.sigma) / sigma) ** 2
        if problem.prior.learned:
            scale = self._positive("strength", self.hyper.strength_scale, self.hyper.strength_floor)
        elif self.random_scale:
            scale = shrinkage.given_scale(sigma)
        else:
            scale = constant(typical.scale)
        if self.random_scale:
            width = scale / constant(typical.scale)
            lost = self.lost_dimensions
            log_mass = -lost * shrinkage.log_length(scale) if lost else 0.0
        return sigma, scale, pt.as_tensor(width), pt.as_tensor(gain), log_mass

    def _intercept(self, b: Any, gain: Any) -> tuple[Any, Any]:
        """Split the variable into slopes and intercept, adding the latter if it stands alone."""
        problem = self.problem
        if self.size > problem.p:
            return b[:-1], b[-1]
        if not problem.matrix.intercept:
            return b, 0.0
        mean = constant(self.hyper.intercept_location) - pt.dot(constant(problem.matrix.means), b)
        wide = constant(self.hyper.coefficient_scales[-1])
        (shift, sd) = self.approximation.intercept
        params = mean, wide, mean + constant(shift), constant(sd) / pt.sqrt(gain)
        rv = LawRV.make(_Intercept(), pm.Normal.dist(mean, wide), *params)
        return b, pm.modelcontext(None).register_rv(rv, INTERCEPT)

    def _likelihood(self, product: Any, intercept: Any, sigma: Any) -> Any:
        problem, response = self.problem, self.problem.response
        eta = product + intercept + (constant(response.offset) if response.offset.any() else 0.0)
        scale = sigma if problem.family.has_sigma else constant(self.scales)
        return likelihood(problem.family, eta, scale, response)

    def _prior_draw(self, law: Coefficients, base: Any, width: Any) -> Any:
        """Return forward draws that follow the restricted prior, or that raise."""
        problem = self.problem
        shrinkage = self.shrinkage
        rules = self.rules
        typical = self.approximation
        penalised, shape = problem.penalised[: self.size], (self.size,)
        direct = shrinkage.proper and "fused" not in shrinkage.terms
        if not shrinkage.proper and not is_bounded(rules, penalised):
            return draw_with(Refusal(IMPROPER_DRAWS), shape)
        only_penalised = not rules.involved[~penalised].any()
        if direct and only_penalised and (signs := sign_pattern(rules)) is not None:
            if law.means is None or not signs.any():
                return fold(base, signs, [])
        rescalable = (
            rules.is_cone and only_penalised and shrinkage.homogeneous and law.means is None
        )
        if self.random_scale and not rescalable:
            return draw_with(Refusal(_JOINT_DRAWS), shape)

        def restrict(base: Any) -> Any:
            units = (
                typical.units * np.where(problem.penalised, typical.scale / typical.first_scale, 1)
            )[: self.size]
            placement = place_prior(make_chart(rules, units), typical.location, units)
            return Restricted(rules, SetTransform(placement), units).variable(base, base)

        fixed = law.resized((), *law.dists(shrinkage.dist(constant(typical.scale))))
        return draw_with(Sampler(fixed, rules, restrict, direct), shape) * pt.switch(
            penalised, width, 1
        )

    def build(self) -> pm.Model:
        """Return the model that users read and extend."""
        problem, typical = self.problem, self.approximation
        coords = {"predictor": problem.names, "obs": problem.row_numbers}
        if self.size > problem.p:
            coords["coefficient"] = problem.labels
        with pm.Model(coords=coords, model=None) as model:
            sigma, scale, width, gain, log_mass = self._hyperparameters()
            law = Coefficients(self.hyper, self.size)
            base = law.resized((), *law.dists(self.shrinkage.dist(scale)))
            units = np.minimum(typical.units, self.hyper.coefficient_scales)[: self.size]
            restricted = Restricted(self.rules, SetTransform(typical.placement), units)
            rv = restricted.variable(
                self._prior_draw(law, base, width), base, log_mass, width, gain
            )
            dim = "predictor" if self.size == problem.p else "coefficient"
            beta, intercept = self._intercept(
                model.register_rv(rv, self.variable_name, dims=(dim,)), gain
            )
            if self.size > problem.p:
                beta = pm.Deterministic("beta", beta, dims="predictor")
                intercept = pm.Deterministic(INTERCEPT, intercept)
            X = problem.matrix.raw()
            if sparse.issparse(X):
                product = dot(X, beta)
            else:
                product = pt.dot(pm.Data("X", X, dims=("obs", "predictor")), beta)
            observed = observed_values(problem.family, problem.response)
            dist = self._likelihood(product, intercept, sigma)
            model.register_rv(dist, observed_name(problem), observed=observed, dims=("obs",))
        return model
