"""The priors of everything outside the penalty. See docs/mathematics.md, "Default priors"."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fatso_pm.constraints.labels import INTERCEPT
from fatso_pm.errors import unknown
from fatso_pm.posterior.pilot import WIDE, expected_spread, pilot_fit, usual_strength
from fatso_pm.problem import Problem
from fatso_pm.solvers.modes import ModeFinder
from fatso_pm.tuning.search import find_mode

ONE_OBSERVATION = 1.001  # weights that were scaled to sum to 1, with room for their rounding
REACH = 2.0  # the usual prior serves a pilot whose strength is within this many of its scales
_DEFAULTS = (
    "sigma_scale",
    "strength_floor",
    "strength_scale",
    "intercept_location",
    "coefficient_scales",
)


def unknown_parameters(problem: Problem) -> list[str]:
    """Return the names of the positive parameters that the posterior learns."""
    names = ["sigma"] if problem.has_unknown_sigma else []
    if parameter := problem.family.unknown_parameter:
        names.append(parameter.name)
    if problem.prior.learned:
        names.append("strength")
    return names


def check_given_priors(problem: Problem, given: dict[str, Any]) -> None:
    """Refuse a prior for something that this model does not have."""
    unpenalised = [problem.labels[j] for j in np.flatnonzero(~problem.penalised)]
    valid = unpenalised + unknown_parameters(problem)
    others = ["sigma", "strength", *problem.names]
    if parameter := problem.family.parameter:
        others.append(parameter.name)
    for name, dist in given.items():
        if valid.count(name) > 1:
            raise ValueError(
                f"other_priors has {name!r}, which is both a parameter and an unpenalised "
                "predictor here. Rename the column."
            )
        if name not in valid and name in others:
            raise ValueError(
                f"other_priors has {name!r}, but here that is fixed, penalised or absent."
            )
        if name not in valid:
            raise unknown("name in other_priors", name, valid)
        if getattr(dist, "owner", None) is None or dist.ndim or dist.name:
            raise TypeError(
                f"other_priors[{name!r}] must be a scalar PyMC .dist(), such as "
                f"pm.HalfNormal.dist(1); got {dist!r}."
            )
        if not dist.dtype.startswith("float"):
            raise ValueError(f"other_priors[{name!r}] must be continuous.")


@dataclass(frozen=True)
class Hyperpriors:
    """Weakly informative defaults, scaled to the data, and the user's replacements in ``given``.

    A learned strength is the prior's scale, so larger means weaker shrinkage. A default is widened
    where it would otherwise work against the `pilot`.
    """

    problem: Problem
    given: dict[str, Any]

    def carried_to(self, problem: Problem, pilot: np.ndarray | None) -> "Hyperpriors":
        """Return these very priors for other rules or data. The pilot only guides the sampler."""
        wanted = {*problem.labels, *unknown_parameters(problem)}
        other = Hyperpriors(problem, {k: dist for k, dist in self.given.items() if k in wanted})
        # Fill the cached properties, which would otherwise be scaled to the other problem.
        other.__dict__.update({name: getattr(self, name) for name in _DEFAULTS}, pilot=pilot)
        return other

    def require_observations(self) -> None:
        """Refuse weights that were meant as shares, and leave next to no data."""
        weights = self.problem.response.weights
        if len(weights) > 1 and weights.sum() < ONE_OBSERVATION:
            raise ValueError(
                f"Weights count rows, and these sum to {weights.sum():.3g}: the posterior would "
                "rest on one observation or less. Scale them to sum to the sample size."
            )

    @cached_property
    def coefficients(self) -> dict[int, Any]:
        """The given priors of coefficients, by position."""
        labels = self.problem.labels
        unpenalised = np.flatnonzero(~self.problem.penalised).tolist()
        return {j: self.given[labels[j]] for j in unpenalised if labels[j] in self.given}

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """The given priors of the `unknown_parameters`."""
        taken = {self.problem.labels[j] for j in self.coefficients}
        return {name: dist for name, dist in self.given.items() if name not in taken}

    @cached_property
    def pilot(self) -> np.ndarray | None:
        """A first fit, on the standardised scale."""
        b = pilot_fit(self.problem)
        return None if b is None else self.problem.scaling.from_user(b)

    @cached_property
    def working_scales(self) -> np.ndarray | None:
        """What divides each row's loss to make it a likelihood, for a family that needs that."""
        problem = self.problem

        def eta_at_mode() -> np.ndarray:
            return find_mode(ModeFinder(problem), progressbar=False).mode.eta

        return problem.family.working_scales(problem.matrix, problem.response, eta_at_mode)

    @cached_property
    def mean_working_scale(self) -> float:
        """The one scale that stands for all rows, and divides the penalty: their harmonic mean."""
        if self.working_scales is None:
            return 1.0
        return float(1 / np.average(1 / self.working_scales, weights=self.problem.response.weights))

    @cached_property
    def sigma_scale(self) -> float:
        """The scale of the half-normal prior on sigma."""
        problem, response = self.problem, self.problem.response
        if self.pilot is None or not problem.family.has_sigma:
            return expected_spread(problem)
        residual = response.y - problem.eta(self.pilot)
        pilot_sd = float(np.average(residual**2, weights=response.weights)) ** 0.5
        return max(expected_spread(problem), pilot_sd)

    @cached_property
    def strength_floor(self) -> float:
        """The least value of a learned strength: 0, unless the pilot needs far more than usual.

        One scale serves all coefficients, so the many small ones would outvote a few huge ones,
        however clearly the data show those.
        """
        problem = self.problem
        if not problem.prior.learned or "strength" in self.parameters or self.pilot is None:
            return 0.0
        mean_penalty = problem.penalty.value(self.pilot) / problem.n_penalised
        floor = problem.prior.likeliest_scale(mean_penalty, problem.n_sizes) / REACH
        return floor if floor > usual_strength(problem) else 0.0

    @cached_property
    def strength_scale(self) -> float:
        """The scale of the half-normal prior on a learned strength, above its floor."""
        return self.strength_floor or usual_strength(self.problem)

    @cached_property
    def intercept_location(self) -> float:
        """The prior mean of the linear predictor at the columns' means."""
        return self.problem.family.level(self.problem.response)

    @cached_property
    def coefficient_locations(self) -> np.ndarray:
        """The prior mean of each coefficient, were it unpenalised."""
        return np.where(np.arange(self.problem.size) == self.problem.p, self.intercept_location, 0)

    @cached_property
    def coefficient_scales(self) -> np.ndarray:
        """The prior sd of each coefficient, were it unpenalised, in the user's units."""
        problem = self.problem
        sd = np.full(problem.size, WIDE * expected_spread(problem))
        if self.pilot is not None:
            from_prior_mean = self.pilot.copy()
            from_prior_mean[problem.p :] += problem.scaling.level - self.intercept_location
            sd = np.maximum(sd, np.abs(from_prior_mean))
        return problem.scaling.sizes_to_user(sd)

    def describe(self) -> list[str]:
        """Spell out each prior."""
        problem = self.problem
        lines: dict[str | int, str] = {}
        if problem.prior.learned:
            floor = f"{self.strength_floor:.3g} + " if self.strength_floor else ""
            prior = f"{floor}HalfNormal({self.strength_scale:.3g})"
            lines["strength"] = f"strength ({problem.prior.scale_meaning}) ~ {prior}"
        if problem.has_unknown_sigma:
            lines["sigma"] = f"sigma ~ HalfNormal({self.sigma_scale:.3g})"
        if parameter := problem.family.unknown_parameter:
            lines[parameter.name] = f"{parameter.name} ~ {parameter.prior}"
        for j in np.flatnonzero(~problem.penalised).tolist():
            label = problem.labels[j]
            if j == problem.p and problem.centred:
                label = f"{INTERCEPT} (at the columns' means)"
            location, scale = self.coefficient_locations[j], self.coefficient_scales[j]
            lines[j] = f"{label} ~ Normal({location:.3g}, {scale:.3g})"
        if problem.prior.is_flat:
            lines[""] = "other coefficients ~ Flat"
        if self.given:
            from pymc.printing import str_for_dist

            for name, dist in self.parameters.items():
                lines[name] = f"{name} ~ {str_for_dist(dist)}"
            for j, dist in self.coefficients.items():
                lines[j] = f"{problem.labels[j]} ~ {str_for_dist(dist)}"
        return list(lines.values())
