"""A Gaussian approximation to a regression's posterior, and the transform placed from it."""

from functools import cached_property

import numpy as np

from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.distributions.graph import evaluate
from fatso_pm.distributions.support import interior_point
from fatso_pm.families.glm import Gaussian as GaussianFamily
from fatso_pm.hyperpriors import WIDE, Hyperpriors
from fatso_pm.posterior.laplace import Expansion, expand, ridge_mode
from fatso_pm.posterior.prior import Shrinkage
from fatso_pm.solvers.modes import ModeFinder
from fatso_pm.transforms import whitening
from fatso_pm.transforms.chart import make_chart
from fatso_pm.transforms.placement import Placement

# Unpenalised coordinates get a stand-in prior this much wider than their own, which then joins
# the data. They are thus untouched when the prior's scale moves. Any wider would cost digits.
LOOSE = 1e4
ABOVE_FLOOR = 1.5  # a typical strength is at least this many times its prior's floor


class Approximation:
    """Works on the ``rules.size`` coefficients that form one variable, in the user's units.

    Attributes
    ----------
    scale, sigma
        Typical values of the prior's scale and of the noise, at which ``placement`` is centred.
    """

    def __init__(
        self,
        finder: ModeFinder,
        hyper: Hyperpriors,
        shrinkage: Shrinkage,
        rules: ConstraintSet,
        scales: np.ndarray,
    ) -> None:
        self.finder, self.hyper, self.shrinkage, self.size = finder, hyper, shrinkage, rules.size
        self.problem = problem = finder.problem
        self.noise_scale = self._scale_of("sigma", hyper.sigma_scale)
        self.sigma = self._noise(0.5)
        self.first_scale = self.scale = self._strength(
            self._scale_of("strength", hyper.strength_scale), self.sigma
        )
        slack_from = whitening.JOINT_FACES + 1 if self.size <= whitening.DENSE else 0
        self.chart = make_chart(rules, self.units[: self.size], slack_from)
        self.x = np.zeros(problem.size)
        exact = isinstance(problem.family, GaussianFamily)
        for _ in range(1 if exact or not problem.prior.learned else 3):
            if not exact:
                self.x = self._ridge_mode()
            self.expansion: Expansion = expand(problem, self.x, shrinkage.temperature * scales)
            whitened = self.expansion.table is not None and whitening.can_whiten(self.chart)
            if whitened and self.chart.dimension:
                gaussian = self._gaussian()
                width, self.sigma = whitening.typical_values(gaussian, self._rows, self._settle)
                self.scale = width * self.first_scale
        if whitened and self.chart.dimension:
            typical = width, self.sigma
            steady = abs(self.chart.inverse) @ ~problem.penalised[: self.size] > 0
            self.placement, width, self.sigma = whitening.place_whitened(
                self.chart,
                gaussian,
                self._rows,
                typical,
                self._revise,
                steady,
                self.can_interpolate,
            )
            self.scale = width * self.first_scale
            self._require_noise(gaussian)
        else:
            self.placement = self._diagonal()

    @property
    def can_interpolate(self) -> bool:
        """Whether there are coefficients enough to fit every row, so that sigma may come near 0."""
        problem = self.problem
        unknown = problem.family.has_sigma and problem.sigma is None
        return unknown and self.chart.dimension >= self._rows

    def _require_noise(self, gaussian: whitening.LinearModel) -> None:
        problem = self.problem
        unknown = (
            problem.family.has_sigma and not problem.sigma and "sigma" not in self.hyper.parameters
        )
        if unknown and not problem.prior.k and gaussian.fits_exactly(self._rows):
            if not self.placement.walls or self.sigma < 1e-6 * self.noise_scale:
                raise ValueError(
                    "The model can fit the data exactly with rows to spare (a response without "
                    "noise, or repeated or weighted rows with p >= n), so the posterior collapses "
                    "to sigma = 0. Give `sigma`, or a prior for it that vanishes at 0."
                )

    def _scale_of(self, name: str, default: float) -> float:
        given = self.hyper.parameters.get(name)
        if given is None:
            return default
        return abs(float(evaluate([interior_point(given)])[0])) or default

    def _noise(self, share: float) -> float:
        problem = self.problem
        return problem.sigma or (share * self.noise_scale if problem.family.has_sigma else 1.0)

    def _strength(self, proposal: float, sigma: float) -> float:
        shrinkage, prior = self.shrinkage, self.problem.prior
        if shrinkage.flat:
            bound = getattr(prior, "bound", None)
            return 2 * bound / shrinkage.p if bound else 40 * WIDE * self.hyper.strength_scale
        if prior.learned:
            return max(proposal, ABOVE_FLOOR * self.hyper.strength_floor)
        return float(shrinkage.given_scale(sigma))

    def _revise(self, width: float, sigma: float) -> tuple[float, float]:
        sigma = self._noise(max(sigma / self.noise_scale, 1e-12))
        return self._strength(width * self.first_scale, sigma) / self.first_scale, sigma

    def _settle(self, width: float, share: float) -> tuple[float, float, float]:
        log_prior = np.log(width * share) - (width**2 + share**2) / 2
        return *self._revise(width, share * self.noise_scale), log_prior

    @cached_property
    def units(self) -> np.ndarray:
        """The prior sd of each coefficient at ``first_scale``."""
        problem = self.problem
        penalised = self.shrinkage.marginal * self.first_scale / problem.prior_factor
        return np.where(
            problem.penalised, penalised / problem.penalty_weights, self.hyper.coefficient_scales
        )

    @cached_property
    def location(self) -> np.ndarray:
        """The prior mean of each coefficient of the variable."""
        return self.hyper.intercept_location * (np.arange(self.size) == self.problem.p)

    @cached_property
    def _centre(self) -> np.ndarray:
        return self.chart.inverse @ (self.location - self.chart.origin)

    @property
    def _rows(self) -> float:
        return float(self.problem.response.weights.sum()) - (self.size < self.problem.size)

    def _ridge_mode(self) -> np.ndarray:
        problem = self.problem
        sd = self.units * np.where(problem.penalised, self.scale / self.first_scale, 1)
        precision = (problem.prior_scale / problem.prior_factor / sd) ** 2
        return ridge_mode(self.finder, precision * self.shrinkage.temperature * self.sigma**2)

    @cached_property
    def _prior_sd(self) -> np.ndarray:
        problem, sd = self.problem, self.units.copy()
        sd[problem.p :] += np.abs(problem.matrix.means) @ sd[: problem.p]
        return (sd * np.where(problem.penalised, 1, LOOSE))[: self.size]

    def _prior_root(self, dense: bool) -> np.ndarray:
        """Return a root of the prior's covariance in the chart, or of its diagonal part."""
        chart, weights = self.chart, 1 / self._prior_sd
        if dense and (chart.chains or chart.basis.nnz > chart.dimension):
            _, values, axes = np.linalg.svd(chart.pull(np.diag(weights)), full_matrices=False)
            return axes.T / values @ axes
        return (weights**2 @ chart.basis**2) ** -0.5

    def _normal(self, j: int) -> tuple[float, float]:
        """Return the mean and sd of an unpenalised coefficient's prior, or of the default."""
        given = self.hyper.coefficients.get(j)
        if given is not None and given.owner.op.name == "normal":
            mean, sd = evaluate(given.owner.op.dist_params(given.owner))
            return float(mean), float(sd)
        return self.location[j], self.units[j]

    def _gaussian(self) -> whitening.LinearModel:
        problem, chart, table = self.problem, self.chart, self.expansion.table
        assert table is not None
        p, matrix = problem.p, problem.matrix
        rows, ones, targets = table[:, :p] * matrix.spread, table[:, p], table[:, -1]
        if self.size > p:
            rows = np.c_[rows + np.outer(ones, matrix.means), ones]
            targets = targets + ones * problem.level
        elif matrix.intercept or not problem.family.has_intercept:
            ones = ones / np.linalg.norm(ones)
            rows, targets = rows - np.outer(ones, ones @ rows), targets - ones * (ones @ targets)
        loose = np.flatnonzero(~problem.penalised[: self.size])
        own = (np.arange(self.size) == loose[:, None]) * 1.0
        if p not in self.hyper.coefficients:
            own[loose == p, :p] = matrix.means
        normal = [self._normal(j) for j in loose.tolist()]
        location, weight = np.reshape(normal, (-1, 2)).T
        weight = self.sigma / weight
        rows = np.r_[rows, own * weight[:, None]]
        targets = np.r_[targets, weight * location]
        gap = (chart.point(self._centre) - self.location) / self._prior_sd
        reached = chart.projected_dimension(problem.penalised[: self.size])
        return whitening.LinearModel(
            chart.pull(rows),
            targets - rows @ chart.origin,
            self._centre,
            self._prior_root(chart.dimension <= whitening.DENSE),
            float(gap @ gap),
            chart.dimension - reached,
        )

    def _diagonal(self) -> Placement:
        problem, chart = self.problem, self.chart
        if problem.prior.learned:
            # The scale at which all columns together would explain the response.
            shared = self.scale / max(1.0, self.shrinkage.marginal * self.shrinkage.p**0.5)
            self.scale = self._strength(shared, self.sigma)
        mode = np.zeros(chart.dimension)
        if not chart.chains and not chart.parts:
            self.x = self._ridge_mode()
            mode = chart.inverse @ (problem.to_user(self.x)[: self.size] - chart.origin)
        spread = (problem.prior_factor / problem.prior_scale)[: self.size]
        information = self.expansion.weights.sum() / self.sigma**2 * spread**2 @ chart.basis**2
        for chain in chart.chains:
            information[chain] = np.cumsum(information[chain][::-1])[::-1]
        width = self.scale / self.first_scale
        return whitening.place_diagonal(
            chart, self._centre, width * self._prior_root(False), information, mode
        )

    @property
    def intercept(self) -> tuple[float, float]:
        """The mean and sd of the intercept at the columns' means, less its prior mean."""
        weights, wide = self.expansion.weights, self.hyper.coefficient_scales[-1]
        return float(self.x[-1]), float((weights.sum() / self.sigma**2 + wide**-2) ** -0.5)
