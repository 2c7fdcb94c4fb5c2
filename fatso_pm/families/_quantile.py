"""Quantile regression. See docs/mathematics.md, "The working scale of a quantile"."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, override

import numpy as np
from scipy import linalg, special

from fatso_pm.design.matrix import Matrix
from fatso_pm.errors import number
from fatso_pm.families._gaussian import Gaussian
from fatso_pm.families.base import Family, IdentityLink, Sandwich
from fatso_pm.families.compiled import CompiledLikelihood, LikelihoodTerm
from fatso_pm.families.response import Response
from fatso_pm.families.spreads import residual_spreads, weighted_quantile

TIED = 1e-7  # fitted quantiles closer than this share of the residuals' size coincide
MOST_TIED = 0.5  # the share of such rows beyond which there is no density to speak of
# R's quantreg takes this from each gap between quantiles, whatever the units. Here it shrinks
# once the mean gap is below SMALL_GAP.
QUANTREG_EPSILON, SMALL_GAP = 2.0**-26, 1e-3
# A row lies on the fit if its residual is below these shares of the largest residual and fit.
ON_FIT, ROUNDING = 1e-10, 1e-13
TIED_RESIDUALS = 1e-6  # in spreads


def quantile(q: float = 0.5) -> Family:
    """Quantile regression, whose loss is ``sum(r * (q - (r < 0)))`` for the residuals ``r``.

    Parameters
    ----------
    q : float
        The quantile, strictly between 0 and 1.

    Returns
    -------
    Family
        A ``family`` for `Regression`. For the median it also goes by the name "quantile".

    Raises
    ------
    ValueError
        If ``q`` is out of range.

    Examples
    --------
    >>> quantile(0.9)
    quantile(q=0.9)
    """
    return Quantile(number("q", q, 0, 1))


@dataclass(frozen=True, repr=False)
class Quantile(IdentityLink):
    """The check loss, and in the posterior an asymmetric Laplace working likelihood."""

    q: float

    name = "quantile"
    predicted_name = "quantile"

    @override
    def mean_label(self, name: str, response: Response) -> str:
        return f"{self.q:g} quantile of {name}"

    @override
    def level(self, response: Response) -> float:
        return float(weighted_quantile(response.y - response.offset, self.q, response.weights))

    def _check_loss(self, residual: np.ndarray) -> np.ndarray:
        return residual * np.where(residual < 0, self.q - 1, self.q)

    @override
    def losses(self, eta: np.ndarray, response: Response) -> np.ndarray:
        return self._check_loss(response.y - eta)

    @override
    def derivatives(self, eta: np.ndarray, response: Response) -> tuple[np.ndarray, np.ndarray]:
        below, above = self.kink_slopes
        return response.weights * np.where(eta > response.y, above, below), np.zeros(len(eta))

    @property
    @override
    def kink_slopes(self) -> tuple[float, float]:
        return -self.q, 1 - self.q

    def bandwidth(self, n: float) -> float:
        """Return the Hall-Sheather bandwidth at level 0.05, halved until it fits in (0, 1)."""
        z = special.ndtri(self.q)
        density = np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
        h = (special.ndtri(0.975) ** 2 * 1.5 * density**2 / (2 * z**2 + 1) / n) ** (1 / 3)
        while h >= min(self.q, 1 - self.q):
            h /= 2
        return float(h)

    @override
    def sandwich(
        self, matrix: Matrix, response: Response, refit: Callable[[Family], np.ndarray]
    ) -> Sandwich:
        # Hendricks and Koenker's density of each row: 2 h over the gap between two nearby fits.
        weights = response.weights
        h = self.bandwidth(weights.sum())
        upper, lower = refit(Quantile(self.q + h)), refit(Quantile(self.q - h))
        gap = upper - lower
        rounding = TIED * np.average(np.abs(response.y - (upper + lower) / 2), weights=weights)
        tied_share = np.average(np.abs(gap) <= rounding, weights=weights)
        epsilon = QUANTREG_EPSILON * min(1.0, np.abs(gap).mean() / SMALL_GAP)
        apart = gap > max(rounding, epsilon)
        densities = 2 * h / np.where(apart, gap - epsilon, np.inf)

        every = np.arange(matrix.size)
        covered = matrix.gram(every, every, weights * apart)
        whole = matrix.gram(every, every, weights)
        if tied_share > MOST_TIED or linalg.eigvalsh(covered, whole)[0] < TIED:
            raise ValueError(
                f"The quantiles {self.q - h:.3g} and {self.q + h:.3g} coincide in too many rows, "
                "as they do when the response has ties or a group has few rows. So there is no "
                "density to base a covariance or an approximation on. Use bootstrap() or the exact "
                "mode."
            )
        return Sandwich(weights * densities, weights * self.q * (1 - self.q))

    @override
    def score(self, eta: np.ndarray, response: Response) -> float:
        return self.loss(eta, response)

    @override
    def criterion_fit(self, loss: np.ndarray, n: float, sigma: float | None) -> np.ndarray:
        return 2 * n * np.log(loss / n)

    @override
    def working_scales(
        self, matrix: Matrix, response: Response, find_mode: Callable[[], np.ndarray]
    ) -> np.ndarray:
        # With the scale q (1 - q) / f, where f is the error's density at the quantile, the
        # posterior has the spread of its own estimate's sampling distribution.
        eta, weights = find_mode(), response.weights
        residual = response.y - eta
        # The fit passes through some rows by construction, which would inflate the density.
        off_fit = np.abs(residual) > ON_FIT * np.abs(residual).max() + ROUNDING * np.abs(eta).max()
        if off_fit.sum() < 2:
            raise ValueError(
                "The quantile's mode passes through the data, which leaves no residuals to set the "
                "posterior's scale by. Use a stronger prior."
            )
        spreads = residual_spreads(matrix, response, eta, off_fit)
        standard = residual / spreads
        q, h = self.q, self.bandwidth(weights.sum())
        low, high = weighted_quantile(standard[off_fit], [q - h, q + h], weights[off_fit])
        if high - low > TIED_RESIDUALS:
            return spreads * q * (1 - q) * (high - low) / (2 * h)
        # Tied residuals have no density. The likelihood's own estimate of its scale stands in.
        return spreads * np.average(self._check_loss(standard), weights=weights)

    @override
    def working_model(
        self, eta: np.ndarray, response: Response, squared_scales: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return response.weights * self.q * (1 - self.q) / squared_scales, np.zeros(len(eta))

    @override
    def smooth_stand_in(self) -> Family:
        return Gaussian()

    @override
    def likelihood(self, eta: Any, parameter: Any, response: Response) -> Any:
        import pymc as pm

        from fatso_pm.distributions.custom import log_density, undrawable, with_density

        q = self.q
        rate = np.sqrt(q * (1 - q)) / parameter
        laplace = pm.AsymmetricLaplace.dist(mu=eta, b=rate, kappa=np.sqrt(q / (1 - q)))
        reason = (
            "A quantile's working likelihood is no model of the response, so none can be drawn. "
            "Regression.predict gives draws of the quantile."
        )
        draw = undrawable(reason, eta, len(response.y))
        return with_density("WorkingLikelihood", log_density, draw, laplace)

    @override
    def log_likelihoods(self, eta: np.ndarray, parameter: Any, response: Response) -> np.ndarray:
        scales = parameter
        log_normaliser = -np.log(self.q * (1 - self.q) / scales)
        return -response.weights * (self.losses(eta, response) / scales + log_normaliser)

    @override
    def draw(
        self,
        mean: np.ndarray,
        parameter: Any,
        trials: np.ndarray,
        exposure: np.ndarray | None,
        rng: np.random.Generator,
    ) -> np.ndarray:
        return mean

    @override
    def compiled(self, response: Response) -> CompiledLikelihood:
        return CompiledLikelihood(LikelihoodTerm.QUANTILE, parameter=self.q)
