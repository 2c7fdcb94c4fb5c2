"""The priors of everything outside the penalty, which only the posterior needs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fatso_pm.constraints.labels import INTERCEPT
from fatso_pm.errors import unknown
from fatso_pm.families.glm import Gaussian
from fatso_pm.families.quantiles import Quantile
from fatso_pm.priors import Fatso, Flat
from fatso_pm.problem import Problem

WIDE = 2.5
LINK_SPREAD = 2.0
REACH = 2.0  # the usual prior serves a pilot whose strength is within this many of its scales


@dataclass(frozen=True)
class Hyperpriors:
    """Weakly informative defaults, scaled to the data, and the user's replacements in ``given``.

    A learned strength is a scale, so larger means weaker shrinkage: FATSO's ``scale``, and for
    the other priors the ``s`` in ``lam = 1 / (l1 * s + l2 * s**2)``. A default is widened where it
    would otherwise pull against ``pilot``, a first fit in the user's units.
    """

    problem: Problem
    given: dict[str, Any]
    pilot: np.ndarray | None = None

    @staticmethod
    def check(problem: Problem, given: dict[str, Any]) -> None:
        """Refuse a prior for something that this model does not have."""
        valid = [problem.labels[j] for j in np.flatnonzero(~problem.penalised)]
        valid += ["sigma"] * (problem.family.has_sigma and problem.sigma is None)
        valid += ["strength"] * problem.prior.learned
        for name, dist in given.items():
            if valid.count(name) > 1:
                raise ValueError(
                    f"other_priors has {name!r}, which is both a parameter and an unpenalised "
                    "predictor here. Rename the column."
                )
            if name not in valid:
                if name in ("sigma", "strength", *problem.names):
                    raise ValueError(
                        f"other_priors has {name!r}, but here that is fixed, penalised or absent."
                    )
                raise unknown("name in other_priors", name, valid)
            if getattr(dist, "owner", None) is None or dist.ndim or dist.name:
                raise TypeError(
                    f"other_priors[{name!r}] must be a scalar PyMC .dist(), such as "
                    f"pm.HalfNormal.dist(1); got {dist!r}."
                )
            if not dist.dtype.startswith("float"):
                raise ValueError(f"other_priors[{name!r}] must be continuous.")

    @cached_property
    def coefficients(self) -> dict[int, Any]:
        """The given priors of coefficients, by position."""
        labels = self.problem.labels
        unpenalised = np.flatnonzero(~self.problem.penalised).tolist()
        return {j: self.given[labels[j]] for j in unpenalised if labels[j] in self.given}

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """The given priors of sigma and the strength."""
        taken = {self.problem.labels[j] for j in self.coefficients}
        return {name: dist for name, dist in self.given.items() if name not in taken}

    @cached_property
    def spread(self) -> float:
        """The size of the variation in the linear predictor that is to be explained."""
        problem, response = self.problem, self.problem.response
        if not isinstance(problem.family, Gaussian | Quantile):
            return LINK_SPREAD
        y = response.y - response.offset
        if problem.matrix.intercept:
            y = y - np.average(y, weights=response.weights)
        square = np.average(y**2, weights=response.weights)
        if problem.rows is None:
            return float(np.sqrt(square + 1))
        return float(np.sqrt(square)) or problem.sigma or 1.0

    @cached_property
    def sigma_scale(self) -> float:
        """The scale of the half-normal prior on sigma."""
        problem, response = self.problem, self.problem.response
        if self.pilot is None or not problem.family.has_sigma:
            return self.spread
        residual = response.y - problem.eta(problem.from_user(self.pilot))
        return max(self.spread, float(np.average(residual**2, weights=response.weights)) ** 0.5)

    @cached_property
    def _usual_strength(self) -> float:
        problem = self.problem
        scales = (problem.prior_scale * problem.penalty_weights)[problem.penalised]
        return self.spread * float(np.exp(np.log(scales).mean())) if len(scales) else self.spread

    @cached_property
    def strength_floor(self) -> float:
        """The least value of a learned strength: 0, unless the pilot needs far more than usual.

        One scale serves all coefficients, so the many small ones would outvote a few huge ones,
        however clearly the data show those.
        """
        if self.pilot is None or not self.problem.prior.learned or "strength" in self.parameters:
            return 0.0
        floor = self._suited_strength(self.problem.from_user(self.pilot)) / REACH
        return floor if floor > self._usual_strength else 0.0

    @property
    def strength_scale(self) -> float:
        """The scale of the half-normal prior on a learned strength, above its floor."""
        return self.strength_floor or self._usual_strength

    def _suited_strength(self, x: np.ndarray) -> float:
        """Return about the strength under which ``x`` is likeliest."""
        p = int(self.problem.penalised.sum())
        terms, each = self.problem.prior.weights_for(p), self.problem.penalty.value(x) / p
        if "fatso" in terms:
            return (2 * each) ** 0.5 / terms["fatso"]
        linear, square = terms.get("l1", 0) + terms.get("fused", 0), terms.get("l2", 0) / 2
        return each and 2 * each / (linear + (linear**2 + 4 * square * each) ** 0.5)

    @property
    def intercept_location(self) -> float:
        """The prior mean of the linear predictor at the columns' means."""
        return self.problem.family.level(self.problem.response)

    @cached_property
    def coefficient_scales(self) -> np.ndarray:
        """The prior sd of each coefficient, were it unpenalised, in the user's units."""
        problem = self.problem
        sd = np.full(problem.size, WIDE * self.spread)
        if self.pilot is not None:
            x = problem.from_user(self.pilot)
            x[problem.p :] += problem.level - self.intercept_location
            sd = np.maximum(sd, np.abs(x))
        return sd * problem.prior_scale / problem.prior_factor

    def describe(self) -> list[str]:
        """Spell out each prior."""
        problem = self.problem
        lines: dict[str | int, str] = {}
        if problem.prior.learned:
            meaning = "scale" if isinstance(problem.prior, Fatso) else "a scale, falling in lam"
            floor = f"{self.strength_floor:.3g} + " if self.strength_floor else ""
            lines["strength"] = (
                f"strength ({meaning}) ~ {floor}HalfNormal({self.strength_scale:.3g})"
            )
        if problem.family.has_sigma and problem.sigma is None:
            lines["sigma"] = f"sigma ~ HalfNormal({self.sigma_scale:.3g})"
        for j in np.flatnonzero(~problem.penalised).tolist():
            scale = self.coefficient_scales[j]
            lines[j] = f"{problem.labels[j]} ~ Normal(0, {scale:.3g})"
            if j == problem.p:
                where = " (at the columns' means)" * problem.centred
                lines[j] = (
                    f"{INTERCEPT}{where} ~ Normal({self.intercept_location:.3g}, {scale:.3g})"
                )
        if isinstance(problem.prior, Flat):
            lines[""] = "other coefficients ~ Flat"
        if self.given:
            from pymc.printing import str_for_dist

            for name, dist in self.parameters.items():
                lines[name] = f"{name} ~ {str_for_dist(dist)}"
            for j, dist in self.coefficients.items():
                lines[j] = f"{problem.labels[j]} ~ {str_for_dist(dist)}"
        return list(lines.values())
