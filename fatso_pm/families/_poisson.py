"""The Poisson family."""

from dataclasses import dataclass
from typing import Any, override

import numpy as np
import pandas as pd
from scipy import special

from fatso_pm.families.base import Family, LogLinearCounts
from fatso_pm.families.compiled import CompiledLikelihood, LikelihoodTerm
from fatso_pm.families.response import Response, counts, finite, is_whole

# Counts are plainly overdispersed if their variance is this many times their mean, and Poisson
# counts would vary so much with no more than this probability.
PLAIN_DISPERSION, PLAIN_P_VALUE = 1.5, 1e-4


def poisson() -> Family:
    """Counts whose mean and variance are both ``exp(eta)``.

    An exposure goes in as ``offset=log(exposure)``, or as the ``weights`` of a response of rates.
    A fit to counts that plainly vary more gives a warning, and `negative_binomial` then serves.

    Returns
    -------
    Family
        A ``family`` for `Regression`, which also goes by the name "poisson".
    """
    return Poisson()


def _log_density_of_rate(rate: Any, eta: Any, exposure: Any) -> Any:
    """Return the log probability of the count ``rate * exposure``, as a graph."""
    import pytensor.tensor as pt

    events = exposure * rate
    return events * (eta + pt.log(exposure)) - exposure * pt.exp(eta) - pt.gammaln(events + 1)


@dataclass(frozen=True, repr=False)
class Poisson(LogLinearCounts):
    """Minus the Poisson log-likelihood."""

    name = "poisson"

    @override
    def outcome(self, name: str, y: pd.Series, extras: dict[str, pd.Series]) -> dict[str, Any]:
        values = finite(name, y)
        if "weights" in extras and not is_whole(values).all() and (values >= 0).all():
            if is_whole(values * finite("weights", extras["weights"])).all():
                return {"y": values, "rates": True}
        advice = (
            "For rates, model the counts with offset=log(exposure), or pass the exposures as "
            "weights, so that each rate times its weight is a count."
        )
        return {"y": counts(name, y, advice)}

    @override
    def losses(self, eta: np.ndarray, response: Response) -> np.ndarray:
        return self.mean(eta) - response.y * eta + special.gammaln(response.y + 1)

    @override
    def deviances(self, eta: np.ndarray, response: Response) -> np.ndarray:
        return 2 * special.kl_div(response.y, self.mean(eta))

    @override
    def derivatives(self, eta: np.ndarray, response: Response) -> tuple[np.ndarray, np.ndarray]:
        mean = self.mean(eta)
        return response.weights * (mean - response.y), response.weights * mean

    @override
    def misfit(self, eta: np.ndarray, response: Response, df: float) -> str | None:
        # See docs/mathematics.md, "Overdispersion".
        residual_df = response.count - df
        y, mean = response.y, np.maximum(self.mean(eta), np.finfo(float).tiny)
        weights = response.weights / response.weights.sum()
        if response.rates:
            y, mean = response.weights * y, response.weights * mean
            weights = np.full(len(y), 1 / len(y))
        if residual_df < 1 or not y.any():
            return None
        with np.errstate(over="ignore", invalid="ignore"):
            pearson = weights @ ((y - mean) ** 2 / mean) * response.count / residual_df
            # One event where the mean is tiny inflates Pearson's statistic and this mean alike.
            dispersion = pearson / max(weights @ (y / mean), 1)
        p_value = special.chdtrc(residual_df, residual_df * dispersion)
        if not (dispersion > PLAIN_DISPERSION and p_value < PLAIN_P_VALUE):
            return None
        advice = ", on the counts and with offset=log(exposure)" if response.rates else ""
        return (
            f"The counts are overdispersed: about the fit, their variance is {dispersion:,.1f} "
            "times what the Poisson family allows, so its intervals are too narrow. "
            f'Use family="negative_binomial"{advice}.'
        )

    @override
    def adds_up_events(self, response: Response) -> bool:
        return response.rates or response.weights_are_counts

    @override
    def likelihood(self, eta: Any, parameter: Any, response: Response) -> Any:
        import pymc as pm

        from fatso_pm.distributions.custom import with_density
        from fatso_pm.distributions.graph import constant

        if not response.rates:
            return pm.Poisson.dist(pm.math.exp(eta))
        exposure = constant(response.weights)
        rates = pm.Poisson.dist(exposure * pm.math.exp(eta)) / exposure
        return with_density("PoissonRate", _log_density_of_rate, rates, eta, exposure)

    @override
    def log_likelihoods(self, eta: np.ndarray, parameter: Any, response: Response) -> np.ndarray:
        if not response.rates:
            return super().log_likelihoods(eta, parameter, response)
        events = response.weights * response.y
        mean = response.weights * np.exp(eta)
        return special.xlogy(events, mean) - mean - special.gammaln(events + 1)

    @override
    def draw(
        self,
        mean: np.ndarray,
        parameter: Any,
        trials: np.ndarray,
        exposure: np.ndarray | None,
        rng: np.random.Generator,
    ) -> np.ndarray:
        if exposure is None:
            return rng.poisson(mean)
        return rng.poisson(mean * exposure) / exposure

    @override
    def compiled(self, response: Response) -> CompiledLikelihood:
        return CompiledLikelihood(LikelihoodTerm.POISSON)
