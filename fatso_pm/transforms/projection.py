"""The softened projection onto a polyhedron ``G x <= h`` with m unit rows in d dimensions.

A free ``z`` with slacks ``w = h - G z`` maps to ``x = z - G' push``. The slacks of ``x`` are
``softplus(t)`` and ``push = softplus(-t)``, so ``t`` solves
``softplus(t) - Q softplus(-t) = w`` with ``Q = G G'``. Newton's matrix and every derivative
come from ``(E + Q)^-1``, where ``E = diag(exp(t))``.

See docs/mathematics.md, "The softened projection".
"""

import math
from typing import NamedTuple

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.linalg import (
    add_multiple,
    cholesky,
    cholesky_solve,
    dot,
    triangular_inverse,
)

# Past this t, exp(-t) is below rounding, and the row has no effect. Other rows are "near".
FAR = 37.0
# Below this t, the d x d form loses too many digits.
DEEP = -12.0
# The d x d form has more to set up, so it pays only with this many near rows to a dimension.
ROWS_PER_DIMENSION = 1.5
# Added to Q's unit diagonal, so that dependent rows can be factored where exp(t) underflows.
RIDGE = 1e-12

# Newton's method gives up after this many steps, counting those that reuse a factorisation.
MAX_NEWTON_STEPS = 200
# Armijo's customary constant: the share of its predicted fall that the residual must achieve.
SUFFICIENT_DECREASE = 1e-4
# Backtracking stops at this share of a Newton step, where a fall is no longer told from rounding.
SHORTEST_STEP = 1e-9
# A factorisation is reused while each step cuts the residual to below this share.
FAST_CONVERGENCE = 0.1
# The final residual is at most the first, in units of slack, plus the second times sum(abs(w)).
# The second is some fifty roundings of the terms that the residual is made of.
ABSOLUTE_TOLERANCE = 1e-11
RELATIVE_TOLERANCE = 1e-14

# With no slack below minus this, t = w is a good enough start for Newton's method.
EASY_DEPTH = 8.0
# A shrunken problem grows back by this factor a stage. A power of 2 scales without rounding.
GROWTH = 4
# The residual, in units of slack, for a stage that only gives the next one its start.
STAGE_TOLERANCE = 1e-3
# A larger sum(abs(w)) counts as a divergence, well before its square could overflow.
MAX_TOTAL_SLACK = 1e100


class Projection(NamedTuple):
    """The softened projection of one point, and its derivatives in the slacks ``w``.

    Attributes
    ----------
    push
        How far each row moves the point: ``x = z - G' push``.
    log_jacobian
        ``log|dx/dz|``. It is NaN where ``t`` cannot be found, which samplers treat as a divergence.
    gradient
        The gradient of ``log_jacobian`` in ``w``.
    diagonal, factor, sign
        ``-d push / d w = (E + Q)^-1 = diag(diagonal) + sign * factor' factor``.
    """

    push: np.ndarray
    log_jacobian: float
    gradient: np.ndarray
    diagonal: np.ndarray
    factor: np.ndarray
    sign: float


class _Factored(NamedTuple):
    """``E + Q`` over the ``near`` rows, factored directly or in its d x d form.

    ``triangle`` holds the Cholesky factor of ``E + Q``, or of ``I + G' E^-1 G``. ``scaled`` is
    ``E^-1/2 G`` in the d x d form, and has no rows otherwise.
    """

    near: np.ndarray
    triangle: np.ndarray
    scaled: np.ndarray


@kernel(fastmath=True, error_model="numpy")
def _residual(
    G: np.ndarray, w: np.ndarray, t: np.ndarray, push: np.ndarray, out: np.ndarray
) -> float:
    """Write ``push``, and ``softplus(t) - Q push - w`` into ``out``; return the norm of that."""
    m = len(G)
    for i in range(m):
        tail = math.log1p(math.exp(-abs(t[i])))
        push[i] = max(-t[i], 0.0) + tail
        out[i] = max(t[i], 0.0) + tail - w[i]
    add_multiple(out, -1.0, np.dot(G, np.dot(push, G)), m)
    return math.sqrt(dot(out, out, m))


@kernel(fastmath=True, error_model="numpy")
def _factor(G: np.ndarray, Q: np.ndarray, t: np.ndarray) -> _Factored:
    """Factor ``E + Q`` over the near rows, or ``I + G' E^-1 G`` where that is cheaper and safe."""
    m, d = G.shape
    near = np.empty(m, np.int64)
    k = 0
    lowest = FAR
    for i in range(m):
        if t[i] < FAR:
            near[k] = i
            k += 1
            lowest = min(lowest, t[i])
    if k > ROWS_PER_DIMENSION * d and lowest > DEEP:
        scaled = np.zeros((k, d))
        for a in range(k):
            add_multiple(scaled[a], math.exp(-0.5 * t[near[a]]), G[near[a]], d)
        matrix = np.dot(scaled.T, scaled)
        for j in range(d):
            matrix[j, j] += 1.0
    else:
        scaled = np.zeros((0, d))
        matrix = np.empty((k, k))
        for a in range(k):
            for b in range(a + 1):
                matrix[a, b] = Q[near[a], near[b]]
            matrix[a, a] += math.exp(t[near[a]]) + RIDGE
    cholesky(matrix, 0.0)
    return _Factored(near[:k], matrix, scaled)


@kernel(fastmath=True, error_model="numpy")
def _newton_step(
    G: np.ndarray, t: np.ndarray, factored: _Factored, residual: np.ndarray
) -> np.ndarray:
    """Solve ``(E + Q) diag(sigmoid(-t)) step = residual``, with ``E + Q`` factored at ``t``."""
    near, triangle, scaled = factored
    m, d = G.shape
    if len(scaled):
        # Woodbury: (E + Q)^-1 = E^-1 (I - G (I + G' E^-1 G)^-1 G' E^-1).
        odds = np.zeros(m)
        weighted = np.zeros(m)
        for i in near:
            odds[i] = math.exp(-t[i])
            weighted[i] = odds[i] * residual[i]
        step = np.dot(G, cholesky_solve(triangle, np.dot(weighted, G)))
        for i in range(m):
            step[i] = (residual[i] - step[i]) * (1.0 + odds[i])
        return step
    near_residual = np.empty(len(near))
    for a in range(len(near)):
        near_residual[a] = residual[near[a]]
    solved = cholesky_solve(triangle, near_residual)
    # A far row pushes nothing, so its t only follows the move that the near rows make.
    move = np.zeros(d)
    for a in range(len(near)):
        add_multiple(move, solved[a], G[near[a]], d)
    step = residual.copy()
    for i in range(m):
        if t[i] >= FAR:
            step[i] -= dot(G[i], move, d)
    for a in range(len(near)):
        step[near[a]] = solved[a] * (1.0 + math.exp(t[near[a]]))
    return step


@kernel(error_model="numpy")
def _newton(G: np.ndarray, Q: np.ndarray, w: np.ndarray, t: np.ndarray, tolerance: float) -> bool:
    """Solve for ``t`` in place, and say whether that succeeded.

    A factorisation is kept for as long as it converges fast. Only a fresh one is worth
    backtracking on, since only its step is sure to point downhill.
    """
    m = len(w)
    push, residual, trial = np.empty(m), np.empty(m), np.empty(m)
    norm = _residual(G, w, t, push, residual)
    factored = _factor(G, Q, t)
    factored_at = t.copy()
    fresh = True
    for _ in range(MAX_NEWTON_STEPS):
        if norm <= tolerance:
            return True
        step = _newton_step(G, factored_at, factored, residual)
        length = 1.0
        while True:
            for i in range(m):
                trial[i] = t[i] - length * step[i]
            trial_norm = _residual(G, w, trial, push, residual)
            fell_enough = trial_norm < (1.0 - SUFFICIENT_DECREASE * length) * norm
            if fell_enough or not fresh or length < SHORTEST_STEP:
                break
            length /= 2
        slow = not trial_norm < FAST_CONVERGENCE * norm  # NaN counts as slow
        if trial_norm < norm:
            for i in range(m):
                t[i] = trial[i]
            norm = trial_norm
        elif fresh:
            return False
        else:
            _residual(G, w, t, push, residual)  # the rejected trial overwrote it
        fresh = slow
        if slow:
            factored = _factor(G, Q, t)
            factored_at = t.copy()
    return False


@kernel(error_model="numpy")
def _solve(G: np.ndarray, Q: np.ndarray, w: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return ``t``, and whether it was found.

    Far outside the set, ``t`` is nearly proportional to ``w``. So a shrunken problem is solved
    first, and grown back in stages.
    """
    m = len(w)
    depth = 0.0
    total_slack = 0.0
    for i in range(m):
        depth = max(depth, -w[i])
        total_slack += abs(w[i])
    t = np.zeros(m)
    if not total_slack < MAX_TOTAL_SLACK:  # NaN too
        return t, False
    shrink = 1.0
    while depth * shrink > EASY_DEPTH:
        shrink /= GROWTH
    add_multiple(t, shrink, w, m)
    while shrink < 1.0:
        shrunk = np.zeros(m)
        add_multiple(shrunk, shrink, w, m)
        _newton(G, Q, shrunk, t, STAGE_TOLERANCE)
        shrink *= GROWTH
        for i in range(m):
            t[i] *= GROWTH
    return t, _newton(G, Q, w, t, ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * total_slack)


@kernel(error_model="numpy")
def soft_projection(G: np.ndarray, Q: np.ndarray, w: np.ndarray) -> Projection:
    """Project the point whose slacks are ``w``, given the unit rows ``G`` and ``Q = G G'``.

    The log Jacobian is ``sum(t) - log det(E + Q) = -log det(I + G' E^-1 G)``. Its derivative in
    ``t[i]`` is the row's leverage, ``1 - exp(t[i]) (E + Q)^-1[i, i]``, and
    ``dt/dw = (I + E) (E + Q)^-1``.
    """
    m = len(w)
    t, solved = _solve(G, Q, w)
    push = np.empty(m)
    _residual(G, w, t, push, np.empty(m))
    near, triangle, scaled = _factor(G, Q, t)
    log_jacobian = 0.0 if solved else math.nan
    for j in range(len(triangle)):
        log_jacobian -= 2.0 * math.log(triangle[j, j])
    inverse = triangular_inverse(triangle)
    d_by_d = len(scaled) > 0
    if d_by_d:
        inverse = np.dot(inverse, scaled.T)
    factor = np.zeros((max(len(inverse), 1), m))
    diagonal = np.zeros(m)
    weighted_leverage = np.zeros(m)
    for a in range(len(near)):
        i = near[a]
        row_scale = math.exp(-0.5 * t[i]) if d_by_d else 1.0
        square = 0.0
        for j in range(len(inverse)):
            factor[j, i] = row_scale * inverse[j, a]
            square += inverse[j, a] ** 2
        if d_by_d:
            diagonal[i] = row_scale * row_scale
            leverage = square
        else:
            log_jacobian += t[i]
            leverage = 1.0 - math.exp(t[i]) * square
        weighted_leverage[i] = leverage * (1.0 + math.exp(t[i]))
    sign = -1.0 if d_by_d else 1.0
    gradient = np.dot(np.dot(factor, weighted_leverage), factor)
    for i in range(m):
        gradient[i] = sign * gradient[i] + diagonal[i] * weighted_leverage[i]
    return Projection(push, log_jacobian, gradient, diagonal, factor, sign)
