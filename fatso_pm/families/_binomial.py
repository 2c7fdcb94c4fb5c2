"""The binomial family."""

from dataclasses import dataclass, replace
from typing import Any, override

import numpy as np
import pandas as pd
from scipy import special

from fatso_pm.errors import NoModeError, one_of
from fatso_pm.families.base import CountsEvents, Family
from fatso_pm.families.compiled import CompiledLikelihood
from fatso_pm.families.links import LINKS, Link, LogProbability
from fatso_pm.families.response import Response, counts, indicator

_PROPORTIONS = "Multiply proportions by their trials, to give counts of successes."


def binomial(trials: Any = None, link: str = "logit") -> Family:
    """Successes out of ``trials``, or a response that is bool, 0/1 or two labels.

    Of two labels, the later in declared or sorted order is the event.

    Parameters
    ----------
    trials : str or array, optional
        The number of trials in each row, or the name of its column.
    link : {"logit", "probit", "cloglog", "log_complement"}
        The last is ``log(1 - probability)``.

    Returns
    -------
    Family
        A ``family`` for `Regression`. With the defaults it also goes by the name "binomial".

    Raises
    ------
    ValueError
        If the link is unknown.

    Examples
    --------
    >>> binomial(trials="n", link="probit")
    binomial(link='probit')
    """
    return Binomial(LINKS[one_of("link", link, LINKS)], trials)


@dataclass(frozen=True, eq=False, repr=False)
class Binomial(CountsEvents):
    """Minus the binomial log-likelihood."""

    link_function: Link
    trials: Any = None

    name = "binomial"
    has_trials = True

    @property
    @override
    def arguments(self) -> dict[str, Any]:
        return {"trials": self.trials, "link": self.link_function.name}

    @property
    @override
    def columns(self) -> dict[str, Any]:
        return {} if self.trials is None else {"trials": self.trials}

    @override
    def outcome(self, name: str, y: pd.Series, extras: dict[str, pd.Series]) -> dict[str, Any]:
        if "trials" not in extras:
            advice = f"For counts, pass families.binomial(trials=...). {_PROPORTIONS}"
            outcomes, event = indicator(name, y, advice)
            return {"y": outcomes, "event": event}
        successes = counts(name, y, _PROPORTIONS)
        trials = counts("trials", extras["trials"])
        if (successes > trials).any():
            raise ValueError(f"{name!r} exceeds trials in {(successes > trials).sum()} rows.")
        return {"y": successes, "trials": trials}

    @override
    def check(self, response: Response, free_intercept: bool) -> None:
        successes = response.weights @ response.y
        if free_intercept and not 0 < successes < response.weights @ response.trials:
            raise NoModeError(
                f"The response has {'only' if successes else 'no'} events, so the intercept has "
                "no finite estimate. Bound it with a rule on 'Intercept', or call sample()."
            )

    @override
    def mean(self, eta: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.exp(self.link_function.success(eta).value)

    @override
    def link(self, mean: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return self.link_function.forward(np.clip(mean, 0, 1))

    @property
    @override
    def decreasing(self) -> bool:
        return self.link_function.decreasing

    @property
    @override
    def gives_ratios(self) -> bool:
        return self.link_function.gives_ratios

    @property
    @override
    def ceiling(self) -> float | None:
        return self.link_function.ceiling

    @override
    def mean_label(self, name: str, response: Response) -> str:
        if response.event in (None, 1):
            return f"probability of {name}"
        return f"probability that {name} is {response.event}"

    @override
    def level(self, response: Response) -> float:
        share = (response.weights @ response.y + 0.5) / (response.mass.sum() + 1)
        # Under a ceiling, the row with the largest offset must stay valid.
        offset = response.mean_offset if self.ceiling is None else response.offset.max()
        return float(self.link(share) - offset)

    def _log_probability(self, eta: np.ndarray, response: Response) -> LogProbability:
        return self.link_function.of_counts(eta, response.y, response.trials - response.y)

    @override
    def losses(self, eta: np.ndarray, response: Response) -> np.ndarray:
        losses = -self._log_probability(eta, response).value
        if self.trials is None:
            return losses
        y, n = response.y, response.trials
        log_binomial_coefficient = -np.log1p(n) - special.betaln(y + 1, n - y + 1)
        return losses - log_binomial_coefficient

    @override
    def deviances(self, eta: np.ndarray, response: Response) -> np.ndarray:
        y, n = response.y, np.maximum(response.trials, 1)
        saturated = special.xlogy(y, y / n) + special.xlogy(response.trials - y, 1 - y / n)
        fitted = self._log_probability(eta, response).value
        return 2 * (saturated - fitted)

    @override
    def derivatives(self, eta: np.ndarray, response: Response) -> tuple[np.ndarray, np.ndarray]:
        rows = self._log_probability(eta, response)
        return -response.weights * rows.slope, response.weights * rows.curvature

    @override
    def improving_side(self, response: Response) -> np.ndarray:
        only_successes, only_failures = response.y == response.trials, response.y == 0
        if self.decreasing:
            return np.where(only_successes, -1.0, 0.0)  # the ceiling stops the failures
        return np.select([only_successes, only_failures], [1.0, -1.0], 0.0)

    @override
    def log_tails(self, margins: np.ndarray, response: Response) -> tuple[np.ndarray, np.ndarray]:
        return self.link_function.log_tails(margins, self.improving_side(response) >= 0)

    @override
    def single_observations(self, response: Response) -> tuple[np.ndarray, Response, np.ndarray]:
        n = len(response.y)
        copies = np.r_[response.y, response.trials - response.y]
        present = copies > 0
        rows = np.tile(np.arange(n), 2)[present]
        outcomes = np.repeat([1.0, 0.0], n)[present]
        single = replace(response.take(rows), y=outcomes, trials=np.ones(len(rows)))
        return rows, single, copies[present]

    def _log_density(self, successes: Any, trials: Any, eta: Any) -> Any:
        from fatso_pm.distributions.pymc_private import binomln

        success, failure = self.link_function.graphs(eta)
        return binomln(trials, successes) + successes * success + (trials - successes) * failure

    @override
    def likelihood(self, eta: Any, parameter: Any, response: Response) -> Any:
        import pymc as pm
        import pytensor.tensor as pt

        from fatso_pm.distributions.custom import with_density

        trials = pt.as_tensor(1.0 if self.trials is None else response.trials)
        log_success, _ = self.link_function.graphs(eta)
        draw = pm.Binomial.dist(trials.astype("int64"), pt.exp(log_success))
        return with_density("Binomial", self._log_density, draw, trials, eta)

    @override
    def draw(
        self,
        mean: np.ndarray,
        parameter: Any,
        trials: np.ndarray,
        exposure: np.ndarray | None,
        rng: np.random.Generator,
    ) -> np.ndarray:
        return rng.binomial(trials, mean)

    @override
    def compiled(self, response: Response) -> CompiledLikelihood:
        return CompiledLikelihood(self.link_function.term)
