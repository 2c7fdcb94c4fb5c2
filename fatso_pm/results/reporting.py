"""What every table shares: the probability of an interval, and ratios."""

import re

import numpy as np

from fatso_pm.errors import number
from fatso_pm.problem import Problem

_LOG_RESPONSE = re.compile(r"(np\.)?log(1p)?\(.*\)")


def interval_probability(prob: float | None) -> float:
    """Return ``prob``, which is by default ArviZ's setting."""
    if prob is None:
        from arviz_base import rcParams  # ArviZ is slow to import

        return float(rcParams["stats.ci_prob"])
    return number("prob", prob, 0, 1)


def interval_ends(prob: float | None) -> list[float]:
    """Return the two quantiles of an equal-tailed interval."""
    tail = (1 - interval_probability(prob)) / 2
    return [tail, 1 - tail]


def percent(prob: float | None) -> str:
    """Spell an interval's probability, as in "97.5%"."""
    return f"{100 * interval_probability(prob):g}%"


def as_ratios(problem: Problem, coefficients: np.ndarray) -> np.ndarray:
    """Return ``exp`` of coefficients, for a model in which that is a ratio."""
    family = problem.family
    on_logs = family.in_response_units and _LOG_RESPONSE.fullmatch(problem.response_name)
    # Another program's estimate may be on any scale.
    if not (family.gives_ratios or on_logs or problem.rows is None):
        advice = ' For a response of logs, write it as in "log(y) ~ x".'
        raise ValueError(
            f"exponentiate=True gives ratios of odds, rates or hazards, and the coefficients of "
            f"{family} are not their logs.{advice if family.in_response_units else ''}"
        )
    with np.errstate(over="ignore"):
        return np.exp(coefficients)
