"""Rules that restrict coefficients, always in the user's own units.

In every rule, ``of`` is a list of labels or positions, or the name of a formula term. Left out,
it means all coefficients but the intercept. A factor's levels come in their declared order, and
its reference level takes part with the value 0. An order, a curvature or a bound on a term holds
for the fitted function, or is refused.

A rule checks what it can at once, and the rest when it meets a model, since only the model knows
the labels. These errors are common to all rules:

- At once, `TypeError` if ``of`` is a set, which has no order.
- With a model, `TypeError` if ``of`` is a boolean mask, and `ValueError` if it is empty, or holds
  a label that is unknown or repeated, or a position that is out of range.
- With a model, `InfeasibleError` if the rules cannot hold together. It names those that clash.
"""

from fatso_pm.constraints.curved_rules import (
    l1_ball,
    negative_semidefinite,
    nonlinear,
    positive_semidefinite,
)
from fatso_pm.constraints.linear_rules import (
    bounds,
    linear,
    nonnegative,
    nonpositive,
    predictions,
    simplex,
    total,
)
from fatso_pm.constraints.plain import from_json, to_json
from fatso_pm.constraints.rules import Rule
from fatso_pm.constraints.shape_rules import (
    concave,
    convex,
    decreasing,
    increasing,
    tree,
    umbrella,
)

__all__ = [
    "Rule",
    "bounds",
    "concave",
    "convex",
    "decreasing",
    "from_json",
    "increasing",
    "l1_ball",
    "linear",
    "negative_semidefinite",
    "nonlinear",
    "nonnegative",
    "nonpositive",
    "positive_semidefinite",
    "predictions",
    "simplex",
    "to_json",
    "total",
    "tree",
    "umbrella",
]
