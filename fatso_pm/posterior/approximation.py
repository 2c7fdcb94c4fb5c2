"""A Gaussian approximation to a regression's posterior, and the transform placed from it.

It only chooses the sampler's coordinates, so a poor one costs speed and never accuracy. See
docs/mathematics.md, "Whitening".
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.posterior.hyperpriors import Hyperpriors
from fatso_pm.posterior.laplace import Expansion, expand, ridge_mode
from fatso_pm.posterior.pilot import WIDE
from fatso_pm.posterior.shrinkage import Shrinkage
from fatso_pm.problem import Problem
from fatso_pm.solvers.modes import ModeFinder
from fatso_pm.transforms import whitening
from fatso_pm.transforms.chart import make_chart
from fatso_pm.transforms.placement import Placement

# Unpenalised coordinates get a stand-in prior this much wider than their own, which then joins
# the data. They are thus untouched when the prior's scale moves. Any wider would cost digits.
VAGUE = 1e4
FLAT = 40 * WIDE  # the stand-in for a flat prior has this many times the usual scale
ABOVE_FLOOR = 1.5  # a typical strength is at least this many times its prior's floor
# As shares of the scale of sigma's prior: the first guess, the least, and one that has collapsed.
FIRST_SIGMA, LEAST_SIGMA, COLLAPSED_SIGMA = 0.5, 1e-12, 1e-6
ROUNDS = 3  # of a new expansion and a new strength, where each depends on the other


def _working_problem(hyper: Hyperpriors) -> Problem:
    """Return the problem whose loss, divided by the mean working scale, is the likelihood's.

    A family's unknown parameter is held at its estimate from the pilot fit.
    """
    problem, response = hyper.problem, hyper.problem.response
    if problem.family.unknown_parameter:
        x = np.zeros(problem.size) if hyper.pilot is None else hyper.pilot
        problem = problem.at_parameter(problem.family.estimate(problem.eta(x), response))
    if hyper.working_scales is None:
        return problem
    weights = response.weights * hyper.mean_working_scale / hyper.working_scales
    return replace(problem, response=replace(response, weights=weights))


class Approximation:
    """Works on the ``rules.size`` coefficients that form one variable, in the user's units.

    Attributes
    ----------
    scale, sigma
        Typical values of the prior's scale and of the noise, at which ``placement`` is centred.
    first_scale
        The scale that was guessed first, at which the ``chart`` has its units.
    x, expansion
        A ridge mode on the standardised scale, and the likelihood as least squares about it.
    model
        The Gaussian model in the chart's coordinates, or None if its covariance is too large.
    """

    def __init__(self, hyper: Hyperpriors, shrinkage: Shrinkage, rules: ConstraintSet) -> None:
        self.hyper = hyper
        self.shrinkage = shrinkage
        self.rules = rules
        self.size = rules.size
        self.problem = _working_problem(hyper)
        self.finder = ModeFinder(self.problem)
        self.sigma_unit = self._size_of("sigma", hyper.sigma_scale)
        self.sigma = self._admissible_sigma(FIRST_SIGMA)
        guess = self._size_of("strength", hyper.strength_scale)
        self.first_scale = self.scale = self._admissible_scale(guess, self.sigma)
        slack_from = whitening.JOINT_FACES + 1 if self.size <= whitening.DENSE else 0
        self.chart = make_chart(rules, self.units[: self.size], slack_from)
        self.x = np.zeros(self.problem.size)
        self.model = model = self._fit_typical_values()
        self.placement = self._place_diagonal() if model is None else self._place_whitened(model)

    # What the rest of the posterior reads

    @property
    def can_interpolate(self) -> bool:
        """Whether there are coefficients enough to fit every row, so that sigma may come near 0."""
        return self.learns_sigma and self.chart.dimension >= self._rows

    @property
    def can_interpolate_freely(self) -> bool:
        """Whether `can_interpolate` holds without the coefficients that walls restrict."""
        return self.learns_sigma and self.chart.dimension - self.rules.walled.sum() >= self._rows

    @property
    def learns_sigma(self) -> bool:
        """Whether sigma is unknown, and there are data. Bayes factors also sample without any."""
        return self.problem.has_unknown_sigma and self.problem.n >= 1

    @cached_property
    def units(self) -> np.ndarray:
        """The prior sd of each coefficient at ``first_scale``."""
        problem = self.problem
        on_prior_scale = self.shrinkage.marginal_sd * self.first_scale
        penalised = on_prior_scale / problem.scaling.prior_per_b / problem.coefficient_weights
        if (terms := self.shrinkage.terms) is not None:
            penalised[: self.size] = terms.marginal_sd * self.first_scale
        return np.where(problem.penalised, penalised, self.hyper.coefficient_scales)

    @property
    def prior_sd(self) -> np.ndarray:
        """The prior sd of each coefficient at the typical ``scale``."""
        return self.units * np.where(self.problem.penalised, self.scale / self.first_scale, 1)

    @property
    def location(self) -> np.ndarray:
        """The prior mean of each coefficient of the variable."""
        return self.hyper.coefficient_locations[: self.size]

    @property
    def information(self) -> float:
        """The data's precision for a standardised coefficient, if all the others were known."""
        return float(self.expansion.weights.sum() / self.sigma**2)

    @property
    def intercept(self) -> tuple[float, float]:
        """The mean and sd of the intercept at the columns' means, less its prior mean."""
        prior_precision = self.hyper.coefficient_scales[-1] ** -2
        return float(self.x[-1]), float((self.information + prior_precision) ** -0.5)

    # Typical values of sigma and the scale

    def _size_of(self, name: str, default: float) -> float:
        """Return a typical value under the user's prior for a parameter, or else the default."""
        given = self.hyper.parameters.get(name)
        if given is None:
            return default
        from fatso_pm.distributions.graph import evaluate  # PyMC is slow to import
        from fatso_pm.distributions.support import interior_point

        return abs(float(evaluate([interior_point(given)])[0])) or default

    def _admissible_sigma(self, share: float) -> float:
        """Return the proposal, a share of ``sigma_unit``, if sigma is free; else its value."""
        if self.problem.has_unknown_sigma:
            return (share if self.learns_sigma else FIRST_SIGMA) * self.sigma_unit
        return self.problem.sigma or 1.0

    def _admissible_scale(self, proposal: float, sigma: float) -> float:
        """Return the proposal if the scale is free; else its value at this sigma."""
        shrinkage, prior = self.shrinkage, self.problem.prior
        if prior.radius:
            return 2 * prior.radius / shrinkage.p
        if shrinkage.prior.is_flat:
            return FLAT * self.hyper.strength_scale
        if prior.learned:
            return max(proposal, ABOVE_FLOOR * self.hyper.strength_floor)
        return float(shrinkage.given_scale(sigma))

    def _admissible(self, scale_ratio: float, sigma: float) -> tuple[float, float]:
        """Return the values that apply, given proposals. The ratio is to ``first_scale``."""
        sigma = self._admissible_sigma(max(sigma / self.sigma_unit, LEAST_SIGMA))
        scale = self._admissible_scale(scale_ratio * self.first_scale, sigma)
        return scale / self.first_scale, sigma

    def _with_log_prior(self, scale_ratio: float, share: float) -> tuple[float, float, float]:
        """Return `_admissible`, and the half-normal log prior of the two proposals' logs."""
        log_prior = np.log(scale_ratio * share) - (scale_ratio**2 + share**2) / 2
        return *self._admissible(scale_ratio, share * self.sigma_unit), log_prior

    def _fit_typical_values(self) -> whitening.LinearModel | None:
        """Expand the likelihood, and move sigma and the scale to their marginal posterior's mode.

        Return the Gaussian model, or None if a full covariance is too large.
        """
        problem, hyper, model = self.problem, self.hyper, None
        is_exact = problem.family.has_sigma
        scales = np.ones(1) if hyper.working_scales is None else hyper.working_scales
        for _ in range(ROUNDS if problem.prior.learned and not is_exact else 1):
            if not is_exact:
                self.x = self._ridge_mode()
            self.expansion: Expansion = expand(problem, self.x, hyper.mean_working_scale * scales)
            if self.expansion.reduced and whitening.can_whiten(self.chart) and self.chart.dimension:
                model = self._linear_model()
                ratio, self.sigma = whitening.typical_values(
                    model, self._rows, self._with_log_prior
                )
                self._scale_ratio, self.scale = ratio, ratio * self.first_scale
        return model

    def _ridge_mode(self) -> np.ndarray:
        precision = self.problem.scaling.sizes_from_user(self.prior_sd) ** -2
        return ridge_mode(self.finder, precision * self.hyper.mean_working_scale * self.sigma**2)

    # The Gaussian model, in the chart's coordinates

    @property
    def _rows(self) -> float:
        """The number of observations, less one for an intercept that is integrated out."""
        total = float(self.problem.response.weights.sum())
        return total - 1 if self.size < self.problem.size and total >= 1 else total

    @cached_property
    def _stand_in_mean(self) -> np.ndarray:
        """The prior's mean, with the pilot's value for unpenalised coefficients that no rule holds.

        At a tiny scale even a vague stand-in counts. Centred far from the data, it would then drag
        those coefficients away, and the sampler would diverge.
        """
        if self.hyper.pilot is None:
            return self.location
        pilot = self.problem.scaling.to_user(self.hyper.pilot)[: self.size]
        held = self.problem.penalised[: self.size] | self.rules.involved
        mean = np.where(held, self.location, pilot)
        return mean if self.shrinkage.terms is None else self.shrinkage.terms.from_prior @ mean

    @cached_property
    def _centre(self) -> np.ndarray:
        return self.chart.inverse @ (self._stand_in_mean - self.chart.origin)

    @cached_property
    def _stand_in_sd(self) -> np.ndarray:
        """That of each coefficient, or of each coordinate of a whole term."""
        problem, sd = self.problem, self.units.copy()
        sd[problem.p :] += np.abs(problem.scaling.means) @ sd[: problem.p]
        if (terms := self.shrinkage.terms) is not None:
            sd[problem.penalised] = terms.coordinate_sd(self.first_scale)
        return (sd * np.where(problem.penalised, 1, VAGUE))[: self.size]

    @cached_property
    def _prior_rows(self) -> Any:
        """Linear functions of the coefficients that the stand-in makes standard normal."""
        weights, terms = sparse.diags_array(1 / self._stand_in_sd), self.shrinkage.terms
        return weights if terms is None else weights @ terms.mixing(np.zeros(self.size))[1]

    @cached_property
    def _mixing(self) -> tuple[Any, Any]:
        """The chart's map from the coordinates of the terms that have no rules, and its inverse."""
        if self.shrinkage.terms is None:
            return None, None
        chart, own = self.chart, sparse.eye_array(self.size)
        return tuple(
            sparse.eye_array(chart.dimension) + chart.inverse @ (matrix - own) @ chart.basis
            for matrix in self.shrinkage.terms.mixing(self.rules.involved)
        )

    @property
    def _diagonal_root(self) -> np.ndarray:
        """A root of the diagonal part of the prior's covariance in the chart, before `_mixing`."""
        return ((1 / self._stand_in_sd) ** 2 @ self.chart.basis**2) ** -0.5

    def _prior_root(self) -> Any:
        """Return a root of the prior's covariance in the chart, or of the part that is cheap."""
        chart, (mixing, _) = self.chart, self._mixing
        is_mixed = chart.chains or chart.basis.nnz > chart.dimension or mixing is not None
        if is_mixed and chart.dimension <= whitening.DENSE:
            rows = chart.pull(self._prior_rows.toarray())
            _, values, axes = np.linalg.svd(rows, full_matrices=False)
            return axes.T / values @ axes
        root = self._diagonal_root
        return root if mixing is None else mixing @ sparse.diags_array(root)

    def _normal_prior(self, j: int) -> tuple[float, float]:
        """Return the mean and sd of an unpenalised coefficient's prior, or of the default."""
        given = self.hyper.coefficients.get(j)
        if given is not None and given.owner.op.name == "normal":
            from fatso_pm.distributions.graph import evaluate

            mean, sd = evaluate(given.owner.op.dist_params(given.owner))
            return float(mean), float(sd)
        return self.location[j], self.units[j]

    def _data_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the likelihood as rows on the variable's coefficients, and their targets."""
        problem, reduced = self.problem, self.expansion.reduced
        assert reduced is not None
        rows, ones, targets = reduced
        if self.size > problem.p:
            rows = np.c_[rows + np.outer(ones, problem.scaling.means), ones]
            return rows, targets + ones * problem.scaling.level
        if problem.matrix.intercept or not problem.family.has_intercept:
            # The level is free, so it is projected out.
            ones = ones / np.linalg.norm(ones)
            return rows - np.outer(ones, ones @ rows), targets - ones * (ones @ targets)
        return rows, targets

    def _unpenalised_rows(self, data_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the unpenalised coefficients' priors as observations with the noise sigma.

        If sigma can come near 0, such observations would come to outweigh the data. They are then
        kept only along directions in which the data say less than the priors do.
        """
        problem, p = self.problem, self.problem.p
        places = np.flatnonzero(~problem.penalised[: self.size])
        rows = (np.arange(self.size) == places[:, None]).astype(float)
        if p not in self.hyper.coefficients:
            rows[places == p, :p] = problem.scaling.means
        means, sds = np.reshape([self._normal_prior(j) for j in places.tolist()], (-1, 2)).T
        weights = self.sigma / sds
        rows, targets = rows * weights[:, None], weights * means
        if not self.can_interpolate or not len(places):
            return rows, targets
        in_prior_sds = data_rows[:, places] @ np.linalg.inv(rows[:, places]) * self.sigma
        information, axes = np.linalg.eigh(in_prior_sds.T @ in_prior_sds / self.sigma_unit**2)
        weak = axes[:, information < 1].T
        return weak @ rows, weak @ targets

    def _linear_model(self) -> whitening.LinearModel:
        chart = self.chart
        data_rows, data_targets = self._data_rows()
        prior_rows, prior_targets = self._unpenalised_rows(data_rows)
        rows, targets = np.r_[data_rows, prior_rows], np.r_[data_targets, prior_targets]
        gap = self._prior_rows @ (chart.point(self._centre) - self._stand_in_mean)
        penalised = chart.projected_dimension(self.problem.penalised[: self.size])
        return whitening.LinearModel(
            chart.pull(rows),
            targets - rows @ chart.origin,
            self._centre,
            self._prior_root(),
            float(gap @ gap),
            chart.dimension - penalised,
        )

    # The placement

    def _place_whitened(self, model: whitening.LinearModel) -> Placement:
        unpenalised = abs(self.chart.inverse) @ ~self.problem.penalised[: self.size] > 0
        placement, ratio, self.sigma = whitening.place_whitened(
            self.chart,
            model,
            self._rows,
            (self._scale_ratio, self.sigma),
            self._admissible,
            unpenalised,
            self.can_interpolate,
        )
        self.scale = ratio * self.first_scale
        self._require_noise(model, placement)
        return placement

    def _require_noise(self, model: whitening.LinearModel, placement: Placement) -> None:
        problem = self.problem
        held_up = "sigma" in self.hyper.parameters or problem.prior.k
        if not problem.has_unknown_sigma or held_up or not model.fits_exactly(self._rows):
            return
        if not placement.walls or self.sigma < COLLAPSED_SIGMA * self.sigma_unit:
            raise ValueError(
                "The model can fit the data exactly with rows to spare (a response without "
                "noise, or repeated or weighted rows with p >= n), so the posterior collapses "
                "to sigma = 0. Give `sigma`, or a prior for it that vanishes at 0."
            )

    def _place_diagonal(self) -> Placement:
        problem, chart, shrinkage = self.problem, self.chart, self.shrinkage
        if problem.prior.learned:
            # The scale at which all columns together would explain the response.
            shared = self.scale / max(1.0, shrinkage.marginal_sd * shrinkage.p**0.5)
            self.scale = self._admissible_scale(shared, self.sigma)
        mode = np.zeros(chart.dimension)
        if not chart.chains and not chart.parts:
            self.x = self._ridge_mode()
            mode = chart.inverse @ (problem.scaling.to_user(self.x)[: self.size] - chart.origin)
        precision = self.information * problem.scaling.sizes_from_user(1.0)[: self.size] ** 2
        information = precision @ chart.basis**2
        for chain in chart.chains:
            information[chain] = np.cumsum(information[chain][::-1])[::-1]
        root = self.scale / self.first_scale * self._diagonal_root
        mixing, unmixing = self._mixing
        if mixing is not None:
            mode = self._centre + unmixing @ (mode - self._centre)
        return whitening.place_diagonal(chart, self._centre, root, information, mode, mixing)
