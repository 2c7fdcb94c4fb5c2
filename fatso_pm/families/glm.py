"""The Gaussian, binomial and Poisson families."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from fatso_pm.errors import NoModeError
from fatso_pm.families.base import Family, Response, counts, finite, indicator, is_whole

RARE = -40.0  # below this the log of a cloglog probability is eta, where the formula underflows
_PROPORTIONS = "Multiply proportions by their trials, to give counts of successes."


class Gaussian(Family):
    """Half the residual sum of squares."""

    has_sigma = True

    def __repr__(self) -> str:
        return "gaussian()"

    def losses(self, eta: np.ndarray, response: Response) -> np.ndarray:
        return (response.y - eta) ** 2 / 2

    def derivatives(self, eta: np.ndarray, response: Response) -> tuple[np.ndarray, np.ndarray]:
        return response.weights * (eta - response.y), response.weights


class Link(NamedTuple):
    """``success`` and ``failure`` give a log probability, its slope and minus its curvature."""

    forward: Callable
    success: Callable
    failure: Callable


def _logistic(eta: np.ndarray) -> tuple:
    return special.log_expit(eta), special.expit(-eta), special.expit(eta) * special.expit(-eta)


def _normal(eta: np.ndarray) -> tuple:
    hazard = np.sqrt(2 / np.pi) / special.erfcx(-eta / np.sqrt(2))
    return special.log_ndtr(eta), hazard, hazard * (hazard + eta)


def _mirrored(side: Callable) -> Callable:
    def failure(eta: np.ndarray) -> tuple:
        log, slope, bend = side(-eta)
        return log, -slope, bend

    return failure


def _gumbel(eta: np.ndarray) -> tuple:
    rate = np.exp(np.minimum(eta, 6.5))
    slope = 1 / special.exprel(rate)
    log = np.where(eta < RARE, eta, np.log(-np.expm1(-rate)))
    return log, slope, np.maximum(slope * (slope + rate - 1), 0)


def _complement(eta: np.ndarray) -> tuple:
    odds = 1 / np.expm1(-eta)
    return np.log(-np.expm1(np.minimum(eta, 0))), -odds, odds * (1 + odds)


LINKS = {
    "logit": Link(special.logit, _logistic, _mirrored(_logistic)),
    "probit": Link(special.ndtri, _normal, _mirrored(_normal)),
    "cloglog": Link(
        lambda p: np.log(-np.log1p(-p)), _gumbel, lambda e: (-np.exp(e), -np.exp(e), np.exp(e))
    ),
    "log_complement": Link(lambda p: np.log1p(-p), _complement, lambda e: (e, 1.0, 0.0)),
}


@dataclass(frozen=True, eq=False, repr=False)
class Binomial(Family):
    """Minus the binomial log-likelihood."""

    link_name: str
    trials: Any = None

    def __repr__(self) -> str:
        return f"binomial(link={self.link_name!r})"

    def __post_init__(self) -> None:
        if self.link_name == "log_complement":
            object.__setattr__(self, "decreasing", True)
            object.__setattr__(self, "ceiling", 0.0)

    @property
    def columns(self) -> dict[str, Any]:
        return {} if self.trials is None else {"trials": self.trials}

    def outcome(self, name: str, y: pd.Series, extras: dict[str, pd.Series]) -> dict[str, Any]:
        if "trials" not in extras:
            advice = f"For counts, pass families.binomial(trials=...). {_PROPORTIONS}"
            outcomes, event = indicator(name, y, advice)
            return {"y": outcomes, "event": event}
        successes, trials = counts(name, y, _PROPORTIONS), counts("trials", extras["trials"])
        if (successes > trials).any():
            raise ValueError(f"{name!r} exceeds trials in {(successes > trials).sum()} rows.")
        return {"y": successes, "trials": trials}

    def check(self, response: Response, free_intercept: bool) -> None:
        successes = response.weights @ response.y
        if free_intercept and not 0 < successes < response.weights @ response.trials:
            raise NoModeError(
                f"The response has {'only' if successes else 'no'} events, so the intercept has "
                "no finite estimate. Bound it with a rule on 'Intercept', or call sample()."
            )

    def level(self, response: Response) -> float:
        share = (response.weights @ response.y + 0.5) / (response.mass.sum() + 1)
        offset = response.offset
        typical = (
            np.average(offset, weights=response.mass) if self.ceiling is None else offset.max()
        )
        return float(self.link(share) - typical)

    def _sum(self, eta: np.ndarray, response: Response) -> list[np.ndarray]:
        link, y, rest = LINKS[self.link_name], response.y, response.trials - response.y
        with np.errstate(all="ignore"):
            return [
                np.where(y > 0, y * good, 0.0) + np.where(rest > 0, rest * bad, 0.0)
                for good, bad in zip(link.success(eta), link.failure(eta), strict=True)
            ]

    def losses(self, eta: np.ndarray, response: Response) -> np.ndarray:
        y, n = response.y, response.trials
        ways = -np.log1p(n) - special.betaln(y + 1, n - y + 1) if self.trials is not None else 0
        return -self._sum(eta, response)[0] - ways

    def deviance(self, eta: np.ndarray, response: Response) -> float:
        y, n = response.y, np.maximum(response.trials, 1)
        best = special.xlogy(y, y / n) + special.xlogy(response.trials - y, 1 - y / n)
        return float(2 * response.weights @ (best - self._sum(eta, response)[0]))

    def derivatives(self, eta: np.ndarray, response: Response) -> tuple[np.ndarray, np.ndarray]:
        _, slope, bend = self._sum(eta, response)
        return -response.weights * slope, response.weights * bend

    def mean(self, eta: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.exp(LINKS[self.link_name].success(eta)[0])

    def link(self, mean: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return LINKS[self.link_name].forward(np.clip(mean, 0, 1))


class LogLink(Family):
    """A family whose mean is ``exp(eta)``."""

    def mean(self, eta: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.exp(eta)

    def link(self, mean: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(np.maximum(mean, 0))


class Poisson(LogLink):
    """Minus the Poisson log-likelihood."""

    def __repr__(self) -> str:
        return "poisson()"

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

    def check(self, response: Response, free_intercept: bool) -> None:
        if free_intercept and not response.weights @ response.y:
            raise NoModeError(
                "The counts are all zero, so the intercept has no finite estimate. "
                "Bound it with a rule on 'Intercept', or call sample()."
            )

    def level(self, response: Response) -> float:
        exposure = special.logsumexp(response.offset, b=response.weights)
        return float(np.log(response.weights @ response.y or 0.5) - exposure)

    def losses(self, eta: np.ndarray, response: Response) -> np.ndarray:
        return self.mean(eta) - response.y * eta + special.gammaln(response.y + 1)

    def deviance(self, eta: np.ndarray, response: Response) -> float:
        return float(2 * response.weights @ special.kl_div(response.y, self.mean(eta)))

    def derivatives(self, eta: np.ndarray, response: Response) -> tuple[np.ndarray, np.ndarray]:
        mean = self.mean(eta)
        return response.weights * (mean - response.y), response.weights * mean
