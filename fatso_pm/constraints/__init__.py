"""Rules that restrict coefficients, always in the user's own units.

In every rule, ``of`` is a list of labels or positions, or the name of a formula term. Left out,
it means all coefficients but the intercept. A factor's levels come in their declared order, and
its reference level takes part with the value 0. An order, a curvature or a bound on a term holds
for the fitted function, or is refused.
"""

from fatso_pm.constraints.rules import (
    Rule,
    bounds,
    concave,
    convex,
    decreasing,
    increasing,
    l1_ball,
    linear,
    negative_semidefinite,
    nonlinear,
    nonnegative,
    nonpositive,
    positive_semidefinite,
    predictions,
    simplex,
    total,
    tree,
    umbrella,
)

__all__ = [
    "Rule",
    "bounds",
    "concave",
    "convex",
    "decreasing",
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
    "total",
    "tree",
    "umbrella",
]
