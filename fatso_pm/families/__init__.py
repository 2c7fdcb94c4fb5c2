"""Likelihoods for `Regression`. ``trials`` and ``event`` are column names or arrays."""

import difflib
from typing import Any

from fatso_pm.errors import OWN_MODEL, listing, number, one_of, unknown
from fatso_pm.families.base import Family
from fatso_pm.families.glm import LINKS, Binomial, Gaussian, Poisson
from fatso_pm.families.quantiles import Quantile
from fatso_pm.families.survival import Cox

__all__ = ["Family", "binomial", "cox", "gaussian", "poisson", "quantile"]


def gaussian() -> Family:
    """Least squares."""
    return Gaussian()


def binomial(trials: Any = None, link: str = "logit") -> Family:
    """Successes out of ``trials``, or a response that is bool, 0/1 or two labels.

    ``link`` is "logit", "probit", "cloglog" or "log_complement", which is
    ``log(1 - probability)``. Of two labels, the later in declared or sorted order is the event.

    Examples
    --------
    >>> binomial(trials="n", link="probit")
    binomial(link='probit')
    """
    return Binomial(one_of("link", link, LINKS), trials)


def poisson() -> Family:
    """Counts, with a log link. An exposure goes in as ``offset=log(exposure)``."""
    return Poisson()


def cox(event: Any, ties: str = "efron") -> Family:
    """Cox's partial likelihood for a response of times; ``event`` is 0 where one is censored.

    ``event`` may also be bool, 1/2, or two labels of which one says "censored", "alive",
    "living" or "no". ``ties`` is "efron" or "breslow".
    The model has no intercept, and predicts relative risk.
    """
    if event is None:
        raise ValueError("cox needs `event`: a column name or an array, 1 for an event.")
    return Cox(one_of("ties", ties, ["efron", "breslow"]), event)


def quantile(q: float = 0.5) -> Family:
    """Quantile regression, whose loss is the summed check loss."""
    return Quantile(number("q", q, 0, 1))


# Other packages' names for families that are here, and the way to them.
_SPELLINGS = {
    **dict.fromkeys(["normal", "linear", "ols"], 'family="gaussian"'),
    **dict.fromkeys(["bernoulli", "binary", "logistic", "logit"], 'family="binomial"'),
    **{link: f"families.binomial(link={link!r})" for link in ("probit", "cloglog")},
    **dict.fromkeys(["cox", "coxph", "survival"], "families.cox(event=...)"),
    "median": "families.quantile(0.5)",
    "lognormal": 'family="gaussian", with log(y) as the response',
}
TYPO = 0.8  # the likeness from which a name of about the right length counts as a slip


def as_family(family: Any) -> Family:
    """Accept a family, or the name of one that needs no arguments."""
    if isinstance(family, Family):
        return family
    makers: dict[str, Any] = {
        make.__name__: make for make in (gaussian, binomial, poisson, quantile)
    }
    if not isinstance(family, str):
        raise TypeError(
            f"family must be a name such as 'binomial', or come from fatso_pm.families, as in "
            f"families.quantile(0.9); got {family!r}."
        )
    if family in makers:
        return makers[family]()
    if family.lower() in _SPELLINGS:
        raise ValueError(f"For the family {family!r}, pass {_SPELLINGS[family.lower()]}.")
    for name in difflib.get_close_matches(family.lower(), makers, 1, TYPO):
        if name[0] == family[0].lower() and abs(len(name) - len(family)) <= 1:
            raise unknown("family", family, [name])
    raise ValueError(
        f"Regression has no family {family!r}; it has {listing([*makers, 'cox'])}. {OWN_MODEL}"
    )
