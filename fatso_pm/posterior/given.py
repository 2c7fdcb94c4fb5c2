"""Bring the priors that the user gave for coefficients into the problem of the mode."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from fatso_pm.constraints.feasibility import require_point
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.distributions.constrained import own_support
from fatso_pm.distributions.costs import Cost
from fatso_pm.posterior.hyperpriors import Hyperpriors
from fatso_pm.problem import Problem


def supports(problem: Problem, given: dict[int, Any]) -> ConstraintSet:
    """Return the rules that keep each coefficient where its prior has a density."""
    parts = [ConstraintSet.everything(problem.size)]
    eye = sparse.eye_array(problem.size, format="csr")
    for j, dist in given.items():
        parts.append(own_support(dist, [problem.labels[j]]).pull_back(eye[[j]], np.zeros(1)))
    return ConstraintSet.intersection(parts)


def with_given_priors(hyper: Hyperpriors) -> Problem:
    """Return the problem with its given priors' supports as rules, and their costs."""
    problem = hyper.problem
    weight: float | None = hyper.mean_working_scale
    if problem.family.has_sigma:
        weight = None if problem.sigma is None else problem.sigma**2
    rules = problem.rules & supports(problem, hyper.coefficients)
    costs = {j: Cost(dist) for j, dist in hyper.coefficients.items()}
    return replace(
        problem, rules=rules, point=require_point(rules), costs=costs, cost_weight=weight
    )
