"""The Gaussian family."""

from dataclasses import dataclass
from typing import Any, override

import numpy as np

from fatso_pm.families.base import Family, IdentityLink
from fatso_pm.families.compiled import CompiledLikelihood, LikelihoodTerm
from fatso_pm.families.response import Response


def gaussian() -> Family:
    """Least squares: the loss is ``sum((y - eta)**2) / 2``, and the noise has the sd ``sigma``.

    Returns
    -------
    Family
        The default ``family`` of `Regression`, which also goes by the name "gaussian".
    """
    return Gaussian()


@dataclass(frozen=True, repr=False)
class Gaussian(IdentityLink):
    """Half the residual sum of squares."""

    name = "gaussian"
    has_sigma = True

    @override
    def level(self, response: Response) -> float:
        return float(np.average(response.y - response.offset, weights=response.mass))

    @override
    def losses(self, eta: np.ndarray, response: Response) -> np.ndarray:
        return (response.y - eta) ** 2 / 2

    @override
    def derivatives(self, eta: np.ndarray, response: Response) -> tuple[np.ndarray, np.ndarray]:
        return response.weights * (eta - response.y), response.weights

    @override
    def criterion_fit(self, loss: np.ndarray, n: float, sigma: float | None) -> np.ndarray:
        if sigma is None:
            return n * np.log(2 * loss / n)
        return 2 * loss / sigma**2

    @override
    def likelihood(self, eta: Any, parameter: Any, response: Response) -> Any:
        import pymc as pm

        return pm.Normal.dist(eta, parameter)

    @override
    def log_likelihoods(self, eta: np.ndarray, parameter: Any, response: Response) -> np.ndarray:
        sigma = parameter
        log_normaliser = np.log(np.sqrt(2 * np.pi) * sigma)
        return -response.weights * (self.losses(eta, response) / sigma**2 + log_normaliser)

    @override
    def draw(
        self,
        mean: np.ndarray,
        parameter: Any,
        trials: np.ndarray,
        exposure: np.ndarray | None,
        rng: np.random.Generator,
    ) -> np.ndarray:
        return rng.normal(mean, parameter)

    @override
    def compiled(self, response: Response) -> CompiledLikelihood:
        return CompiledLikelihood(LikelihoodTerm.GAUSSIAN)
