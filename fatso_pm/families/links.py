"""The links of the binomial family, with log probabilities that stay finite far into the tails."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, override

import numpy as np
from scipy import special

from fatso_pm.families.compiled import LikelihoodTerm

# Below this eta, the log of a cloglog probability is eta itself, where the formula underflows.
RARE = -40.0
# Above this eta, a cloglog probability is 1 to the last digit, and exp(exp(eta)) would overflow.
CERTAIN = 6.5
# Past this margin the cloglog link's exp(-exp(margin)) is below exp(-160,000).
LARGEST_GUMBEL_MARGIN = 12.0
TINY = 1e-300  # keeps a log probability of failure below 0


class LogProbability(NamedTuple):
    """The log probability of one outcome, its slope in ``eta``, and minus its second derivative."""

    value: Any
    slope: Any
    curvature: Any

    def mirrored(self) -> "LogProbability":
        """Return the same numbers as a function of ``-eta``."""
        return LogProbability(self.value, -self.slope, self.curvature)


class Link(ABC):
    """A map from the probability of success to ``eta``. See `Family` for the attributes."""

    name: ClassVar[str]
    term: ClassVar[LikelihoodTerm]
    decreasing: ClassVar[bool] = False
    gives_ratios: ClassVar[bool] = True
    ceiling: ClassVar[float | None] = None

    @abstractmethod
    def forward(self, probability: np.ndarray) -> np.ndarray:
        """Return ``eta``."""

    @abstractmethod
    def success(self, eta: np.ndarray) -> LogProbability:
        """Return the log probability of a success."""

    @abstractmethod
    def failure(self, eta: np.ndarray) -> LogProbability:
        """Return the log probability of a failure."""

    @abstractmethod
    def graphs(self, eta: Any) -> tuple[Any, Any]:
        """Return the log probabilities of success and of failure, for a tensor."""

    def of_counts(self, eta: np.ndarray, successes: Any, failures: Any) -> LogProbability:
        """Add up each row's successes and failures. An outcome that never occurs adds nothing."""
        with np.errstate(all="ignore"):
            return LogProbability._make(
                np.where(successes > 0, successes * of_success, 0.0)
                + np.where(failures > 0, failures * of_failure, 0.0)
                for of_success, of_failure in zip(self.success(eta), self.failure(eta), strict=True)
            )

    def log_tails(self, margins: np.ndarray, successes: np.ndarray) -> tuple:
        """Return `Family.log_tails`; ``successes`` marks the rows whose margin is ``eta``."""
        return -margins, np.full(len(margins), -1.0)


class Logit(Link):
    """``eta = log(p / (1 - p))``."""

    name = "logit"
    term = LikelihoodTerm.LOGIT

    @override
    def forward(self, probability: np.ndarray) -> np.ndarray:
        return special.logit(probability)

    @override
    def success(self, eta: np.ndarray) -> LogProbability:
        complement = special.expit(-eta)
        return LogProbability(special.log_expit(eta), complement, special.expit(eta) * complement)

    @override
    def failure(self, eta: np.ndarray) -> LogProbability:
        return self.success(-eta).mirrored()

    @override
    def of_counts(self, eta: np.ndarray, successes: Any, failures: Any) -> LogProbability:
        # Both outcomes are finite, and share their exponentials.
        below, above = np.minimum(eta, 0), np.minimum(-eta, 0)
        odds_for, odds_against = np.exp(below), np.exp(above)
        total, smaller = odds_for + odds_against, odds_for * odds_against
        trials = successes + failures
        return LogProbability(
            value=successes * below + failures * above - trials * np.log1p(smaller),
            slope=(successes * odds_against - failures * odds_for) / total,
            curvature=trials * smaller / total**2,
        )

    @override
    def graphs(self, eta: Any) -> tuple[Any, Any]:
        import pytensor.tensor as pt

        return -pt.softplus(-eta), -pt.softplus(eta)


class Probit(Link):
    """``p`` is the standard normal distribution function at ``eta``."""

    name = "probit"
    gives_ratios = False
    term = LikelihoodTerm.PROBIT

    @override
    def forward(self, probability: np.ndarray) -> np.ndarray:
        return special.ndtri(probability)

    @override
    def success(self, eta: np.ndarray) -> LogProbability:
        inverse_mills_ratio = np.sqrt(2 / np.pi) / special.erfcx(-eta / np.sqrt(2))
        curvature = inverse_mills_ratio * (inverse_mills_ratio + eta)
        return LogProbability(special.log_ndtr(eta), inverse_mills_ratio, curvature)

    @override
    def failure(self, eta: np.ndarray) -> LogProbability:
        return self.success(-eta).mirrored()

    @override
    def graphs(self, eta: Any) -> tuple[Any, Any]:
        from fatso_pm.distributions.pymc_private import normal_lcdf

        return normal_lcdf(0, 1, eta), normal_lcdf(0, 1, -eta)

    @override
    def log_tails(self, margins: np.ndarray, successes: np.ndarray) -> tuple:
        tail = self.failure(margins)
        return tail.value, tail.slope


class Cloglog(Link):
    """``eta = log(-log(1 - p))``."""

    name = "cloglog"
    term = LikelihoodTerm.CLOGLOG

    @override
    def forward(self, probability: np.ndarray) -> np.ndarray:
        return np.log(-np.log1p(-probability))

    @override
    def success(self, eta: np.ndarray) -> LogProbability:
        rate = np.exp(np.minimum(eta, CERTAIN))
        value = np.where(eta < RARE, eta, np.log(-np.expm1(-rate)))
        slope = 1 / special.exprel(rate)
        return LogProbability(value, slope, np.maximum(slope * (slope + rate - 1), 0))

    @override
    def failure(self, eta: np.ndarray) -> LogProbability:
        rate = np.exp(eta)
        return LogProbability(-rate, -rate, rate)

    @override
    def graphs(self, eta: Any) -> tuple[Any, Any]:
        import pytensor.tensor as pt

        return pt.log1mexp(-pt.exp(eta)), -pt.exp(eta)

    @override
    def log_tails(self, margins: np.ndarray, successes: np.ndarray) -> tuple:
        logs, slopes = super().log_tails(margins, successes)
        # A success leaves exp(-exp(margin)), whose log continues as a line past the cap.
        capped = np.minimum(margins[successes], LARGEST_GUMBEL_MARGIN)
        slopes[successes] = -np.exp(capped)
        logs[successes] = slopes[successes] * (1 + margins[successes] - capped)
        return logs, slopes


class LogComplement(Link):
    """``eta = log(1 - p)``."""

    name = "log_complement"
    term = LikelihoodTerm.LOG_COMPLEMENT
    decreasing = True
    ceiling = 0.0

    @override
    def forward(self, probability: np.ndarray) -> np.ndarray:
        return np.log1p(-probability)

    @override
    def success(self, eta: np.ndarray) -> LogProbability:
        odds_against = 1 / np.expm1(-eta)
        value = np.log(-np.expm1(np.minimum(eta, 0)))
        return LogProbability(value, -odds_against, odds_against * (1 + odds_against))

    @override
    def failure(self, eta: np.ndarray) -> LogProbability:
        return LogProbability(eta, 1.0, 0.0)

    @override
    def graphs(self, eta: Any) -> tuple[Any, Any]:
        import pytensor.tensor as pt

        return pt.log1mexp(pt.minimum(eta, -TINY)), eta


LINKS: dict[str, Link] = {
    link.name: link for link in (Logit(), Probit(), Cloglog(), LogComplement())
}
