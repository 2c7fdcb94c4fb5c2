"""Judge an answer, or a claim that there is none, without the package's help.

Clarabel solves Gaussian and quantile problems outright. For the other families it takes a proximal
Newton step from the answer, which improves on it unless it is the optimum.
"""

from typing import NamedTuple

import cvxpy as cp
import numpy as np

from tests.differential.objective import loss, penalty

# An answer is wrong if it breaks a rule, or can be improved, by this share.
TOLERANCE = 1e-6
# A coefficient counts as at least this share of a typical one when a rule's terms are sized up.
ANSWER_FLOOR = 1e-3
# A strong penalty makes all coefficients tiny, and Clarabel's slack then buys a lower objective.
RIVAL_FLOOR = 1e-6


class Answer(NamedTuple):
    slopes: np.ndarray
    intercept: float
    k: float
    bound: float | None


def _balls(case, bound):
    return case.rules.balls + ([] if bound is None else [(case.factors, bound)])


def violation(case, answer, floor):
    """Return the largest violation of a rule, relative to the size of its terms."""
    data, (slopes, intercept, _, bound) = case.data, answer
    sizes = np.abs(slopes) + floor * data.unit / data.sd
    level = data.unit + 1e-5 * (abs(intercept) + np.abs(data.mean) @ np.abs(slopes))
    worst = 0.0
    for row, low, high in case.rules.rows:
        value = row @ np.r_[slopes, intercept]
        size = np.abs(row[:-1] - row[-1] * data.mean) @ sizes + abs(row[-1]) * level
        worst = max(worst, (low - value) / size, (value - high) / size)
    for weights, radius in _balls(case, bound):
        size = radius + floor * data.unit * (weights / data.sd).max()
        worst = max(worst, (weights @ np.abs(slopes) - radius) / size)
    for cone in case.rules.cones:
        worst = max(worst, -np.linalg.eigvalsh(slopes[cone])[0] / sizes[cone].max())
    return worst


def _constraints(case, x, level, bound, rays=False):
    """State the rules, or their ``rays``, on standardised coefficients in the response's unit."""
    data, constraints = case.data, []
    if case.rules.rows:
        A, low, high = (np.array(part) for part in zip(*case.rules.rows, strict=True))
        G = np.c_[(A[:, :-1] - np.outer(A[:, -1], data.mean)) / data.sd, A[:, -1]] * data.unit
        lengths = np.linalg.norm(G, axis=1)
        low, high = ((end - A[:, -1] * level) / lengths for end in (low, high))
        if rays:
            low, high = (np.where(np.isfinite(end), 0.0, end) for end in (low, high))
        G, equal = G / lengths[:, None], low == high
        if equal.any():
            constraints.append(G[equal] @ x == low[equal])
        for sign, end in ((-1, low), (1, high)):
            if (rows := ~equal & np.isfinite(end)).any():
                constraints.append(sign * G[rows] @ x <= sign * end[rows])
    for weights, radius in _balls(case, bound):
        if rays or not radius:
            constraints.append(cp.multiply(weights > 0, x[:-1]) == 0)
        else:
            constraints.append((weights * data.unit / data.sd / radius) @ cp.abs(x[:-1]) <= 1)
    for cone in case.rules.cones:
        root = np.sqrt(data.sd[np.diag(cone)])
        constraints.append(cp.multiply(np.outer(root, root) / data.sd[cone], x[cone]) >> 0)
    return constraints


def _solve(objective, constraints):
    """Say whether Clarabel returned a point."""
    problem = cp.Problem(cp.Minimize(objective), constraints)
    try:
        problem.solve(cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-11)
    except cp.SolverError:
        return False
    return problem.status in cp.settings.SOLUTION_PRESENT


def _model(data, x, start, base, size):
    """Return the loss of ``x``, or its expansion about ``start``."""
    rows, unit = data.weights > 0, data.unit
    Z, weights = data.standardised[rows], data.weights[rows]
    residuals = (data.y - base)[rows] / unit - Z @ x
    if data.kind == "gaussian":
        return unit**2 * cp.sum_squares(cp.multiply(np.sqrt(weights), residuals)) / 2
    if data.kind == "quantile":
        return unit * weights @ (cp.abs(residuals) / 2 + (data.quantile - 0.5) * residuals)
    _, gradient, hessian = loss(data, data.standardised @ start + base)
    values, axes = np.linalg.eigh(Z.T @ hessian @ Z)
    root = np.sqrt(np.maximum(values, 0) + 1e-9 * size)[:, None] * axes.T
    return (gradient @ Z) @ (x - start) + cp.sum_squares(root @ (x - start)) / 2


def excess(case, answer):
    """Return the share by which Clarabel lowers the objective; None if it has no valid point."""
    data, k, has_intercept = case.data, answer.k, case.data.kind != "cox"
    level = (answer.intercept + data.mean @ answer.slopes) * has_intercept
    start, base = np.r_[answer.slopes * data.sd, 0.0], data.offset + level

    def objective(z):
        value = loss(data, data.standardised @ z + base)[0]
        value += k * penalty(case, z[:-1] / data.sd)[0].value
        return np.inf if np.isnan(value) else value

    own = objective(start)
    if not np.isfinite(own):
        return np.inf
    size = abs(own) + 1e-3 * data.weights.sum() * data.unit ** (2 if data.kind == "gaussian" else 1)
    x = cp.Variable(data.p + 1)
    total, constraints = _model(data, x, start, base, size), []
    if k:
        term, constraints = penalty(case, cp.multiply(1 / data.sd, x[:-1]), data.unit)
        total += k * term
    if not _solve(total / size, constraints + _constraints(case, x, level, answer.bound)):
        return None
    step = x.value * data.unit - start
    best = min((start + share * step for share in (1, 0.5, 0.1, 0.01)), key=objective)
    gain, slopes = (own - objective(best)) / size, best[:-1] / data.sd
    intercept = (level + best[-1] - data.mean @ slopes) * has_intercept
    rival = answer._replace(slopes=slopes, intercept=intercept)
    if gain > TOLERANCE and violation(case, rival, RIVAL_FLOOR) > TOLERANCE / 10:
        return None
    return gain


def judge(case, answer):
    """Return "right", "wrong" or "unjudged", and why."""
    if not np.isfinite(np.r_[answer.slopes, answer.intercept]).all():
        return "wrong", "not finite"
    if (broken := violation(case, answer, ANSWER_FLOOR)) > TOLERANCE:
        return "wrong", f"violation {broken:.1e} at k={answer.k:.3g}"
    if answer.k == np.inf:
        return ("wrong", "not empty") if (answer.slopes * case.factors).any() else ("right", "")
    gain = excess(case, answer)
    if gain is None:
        return "unjudged", ""
    return (
        ("wrong", f"excess {gain:.1e} at k={answer.k:.3g}") if gain > TOLERANCE else ("right", "")
    )


def _margins(data):
    """Return rows ``M`` such that the loss never rises along ``d`` just when ``M @ d >= 0``."""
    rows = data.weights > 0
    Z, y = data.standardised[rows], data.y[rows]
    if data.kind == "cox":
        return np.vstack([Z[i] - Z[y >= y[i]] for i in np.flatnonzero(data.event[rows])])
    if data.kind in ("gaussian", "quantile"):
        return np.vstack([Z, -Z])
    if data.kind == "poisson":
        return np.vstack([Z[y > 0], -Z])
    sign = -1 if data.kind == "log_complement" else 1
    return sign * np.vstack([Z[y > 0], -Z[y < data.trials[rows]]])


def may_lack_a_mode(case, bound):
    """Say whether the unpenalised columns are collinear, or separate the data along a ray."""
    data, p = case.data, case.data.p
    free = np.eye(p + 1)
    if case.penalty == "fused" and case.l1_ratio == 0:
        free = np.c_[np.r_[data.sd / data.sd.max(), 0], free[:, -1]]
    elif case.penalty not in ("flat", "bound"):
        free = free[:, np.r_[case.factors == 0, True]]
    free = free[:, :-1] if data.kind == "cox" else free
    M = _margins(data) @ free
    if np.linalg.matrix_rank(M, 1e-6) < free.shape[1]:
        return True
    if not free.size:
        return False
    d = cp.Variable(free.shape[1])
    rays = _constraints(case, free @ d, 0.0, bound, rays=True)
    # The least sum is 0 if no ray separates, and at most -1 if one does.
    return _solve(-cp.sum(M @ d), [M @ d >= 0, M @ d <= 1, *rays]) and (M @ d.value).sum() > 0.5
