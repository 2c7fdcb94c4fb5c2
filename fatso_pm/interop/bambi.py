"""Shape rules on Bambi's terms, whose coefficients leave out a reference level."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse

from fatso_pm.constraints.labels import Labels
from fatso_pm.constraints.rules import Rule, _curvature, _tree, _umbrella, flatten
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.errors import listing

REFERENCE_NOTE = (
    "In Bambi a factor's reference level has no coefficient. In a string write 0 for it, and in a "
    "rule such as constraints.increasing list it among the levels."
)
_JOINED_COLUMNS = re.compile(r"([\w.]+\.)?c\(")
# A plain column, C(g), C(g, levels=...), C(g, Treatment(...)) or T(g, ...).
_TREATMENT_CODED = re.compile(r"[^()]+|C\([^,()]+(, (levels=|(contrast=)?Treatment).*)?\)|T\(.*\)")


def _on_levels(labels: Labels, text: str, rule: Rule, levels: list[str]) -> ConstraintSet:
    """Build a rule on a factor's levels. The one without a coefficient takes part as 0."""
    positions = None
    with suppress(ValueError):  # levels that are numbers stand at their values
        positions = np.array(levels, dtype=float)
    _, *arguments = rule.arguments
    on_levels = rule.build(Labels(levels, coords=positions), text, None, *arguments)
    values = sparse.csr_array(np.equal.outer(levels, list(labels.names)), dtype=float)
    return on_levels.pull_back(values, np.zeros(len(levels)))


def _with_reference(rule: Rule, term: str, labels: list[str], is_factor: bool) -> Rule:
    if rule.build not in (_umbrella, _tree, _curvature):
        return rule
    of, *_ = rule.arguments
    if of is None and is_factor:
        raise ValueError(
            f"{rule.text} on {term!r} needs the factor's levels, since Bambi passes on only "
            f"{listing(labels)} and does not say whether it left out a reference level. List "
            "them all in the rule, in their order, with the reference level among them."
        )
    if of is None:
        raise ValueError(
            f"{rule.text} on the coefficients of {term!r} need not hold for the fitted curve, "
            "since Bambi leaves a column out of a basis. Use fp.Regression. For a rule on the "
            "coefficients themselves, list their positions."
        )
    listed = [str(item) for item in of] if isinstance(of, list) else []
    is_whole = set(labels) <= set(listed) and len(set(listed)) == len(listed) <= len(labels) + 1
    if not is_factor or not is_whole:
        return rule
    if len(listed) > len(labels) and not all(map(_TREATMENT_CODED.fullmatch, term.split(":"))):
        raise ValueError(
            f"{rule.text} needs a factor whose reference level is 0, and {term!r} has another "
            "coding. Use Bambi's default, or fp.Regression, which takes any."
        )
    return Rule(rule.text, _on_levels, (rule, listed))


def for_term(constraints: Any, term: str, coords: Any, names: Any) -> Any:
    """Return the rules as they must be on a term of Bambi's, whose dim has these coords."""
    is_factor = all(isinstance(label, str) for label in coords)
    if not is_factor and (names is not None or _JOINED_COLUMNS.match(term)):
        return constraints
    labels = [str(label) for label in (coords if names is None else names)]
    return [_with_reference(rule, term, labels, is_factor) for rule in flatten(constraints)]
