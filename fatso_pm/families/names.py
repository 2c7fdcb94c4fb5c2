"""Find a family by its name. Every function that `fatso_pm.families` exports is one."""

import difflib
from collections.abc import Callable
from typing import Any

from fatso_pm import families
from fatso_pm.errors import OWN_MODEL, listing, unknown
from fatso_pm.families.base import Family

MAKERS: dict[str, Callable[..., Family]] = {
    name: getattr(families, name) for name in families.__all__ if name.islower()
}
# Names that users try for families that are here, and the way to them.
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
    """Return a family, given it or the name of one that needs no arguments.

    Raises
    ------
    TypeError, ValueError
        For anything else.
    """
    if isinstance(family, Family):
        return family
    if not isinstance(family, str):
        raise TypeError(
            f"family must be a name such as 'binomial', or come from fatso_pm.families, as in "
            f"families.quantile(0.9); got {family!r}."
        )
    if family.lower() in _SPELLINGS:
        raise ValueError(f"For the family {family!r}, pass {_SPELLINGS[family.lower()]}.")
    if family in MAKERS:
        return MAKERS[family]()
    for name in difflib.get_close_matches(family.lower(), MAKERS, 1, TYPO):
        if name[0] == family[0].lower() and abs(len(name) - len(family)) <= 1:
            raise unknown("family", family, [name])
    raise ValueError(f"Regression has no family {family!r}; it has {listing(MAKERS)}. {OWN_MODEL}")
