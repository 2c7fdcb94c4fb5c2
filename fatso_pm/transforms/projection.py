"""The softened projection onto a polyhedron ``G x <= h`` with rows of unit length.

A free ``z`` with slacks ``w = h - G z`` maps to ``x = z - G' push``. The slacks of ``x`` are
``softplus(t)`` and ``push = softplus(-t)``, so ``t`` solves
``softplus(t) - Q softplus(-t) = w`` with ``Q = G G'``. Newton's matrix and every derivative
come from ``(E + Q)^-1``, where ``E = diag(exp(t))``.
"""

import math

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.linalg import (
    add_multiple,
    cholesky,
    cholesky_solve,
    dot,
    triangular_inverse,
)

FAR = 37.0  # exp(-t) is below rounding: the row has no effect
DEEP = -12.0  # below this, the d x d form loses too many digits


@kernel(fastmath=True, error_model="numpy")
def _residual(
    G: np.ndarray, w: np.ndarray, t: np.ndarray, push: np.ndarray, out: np.ndarray
) -> float:
    m = len(G)
    for i in range(m):
        tail = math.log1p(math.exp(-abs(t[i])))
        push[i] = max(-t[i], 0.0) + tail
        out[i] = max(t[i], 0.0) + tail - w[i]
    add_multiple(out, -1.0, np.dot(G, np.dot(push, G)), m)
    return math.sqrt(dot(out, out, m))


@kernel(fastmath=True, error_model="numpy")
def _factor(G: np.ndarray, Q: np.ndarray, t: np.ndarray) -> tuple:
    """Factor ``E + Q`` over the near rows, or ``I + G' E^-1 G`` where that is cheaper and safe.

    The last result is ``E^-1/2 G`` for the second form, and empty for the first.
    """
    m, d = G.shape
    near = np.empty(m, np.int64)
    k, lowest = 0, FAR
    for i in range(m):
        if t[i] < FAR:
            near[k] = i
            k += 1
            lowest = min(lowest, t[i])
    if k > 1.5 * d and lowest > DEEP:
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
            matrix[a, a] += math.exp(t[near[a]]) + 1e-12
    cholesky(matrix, 0.0)
    return near[:k], matrix, scaled


@kernel(fastmath=True, error_model="numpy")
def _newton_step(G: np.ndarray, t: np.ndarray, factored: tuple, f: np.ndarray) -> np.ndarray:
    """Solve ``(diag(sigmoid(t)) + Q diag(sigmoid(-t))) step = f``."""
    near, matrix, scaled = factored
    m, d = G.shape
    if len(scaled):
        odds, weighted = np.zeros(m), np.zeros(m)
        for i in near:
            odds[i] = math.exp(-t[i])
            weighted[i] = odds[i] * f[i]
        step = np.dot(G, cholesky_solve(matrix, np.dot(weighted, G)))
        for i in range(m):
            step[i] = (f[i] - step[i]) * (1.0 + odds[i])
        return step
    step, shift = f.copy(), np.zeros(d)
    right = np.empty(len(near))
    for a in range(len(near)):
        right[a] = f[near[a]]
    solved = cholesky_solve(matrix, right)
    for a in range(len(near)):
        add_multiple(shift, solved[a], G[near[a]], d)
    for i in range(m):
        if t[i] >= FAR:
            step[i] -= dot(G[i], shift, d)
    for a in range(len(near)):
        step[near[a]] = solved[a] * (1.0 + math.exp(t[near[a]]))
    return step


@kernel(error_model="numpy")
def _newton(G: np.ndarray, Q: np.ndarray, w: np.ndarray, t: np.ndarray, tol: float) -> bool:
    """Solve for ``t`` in place. A factorisation is kept for as long as it converges fast."""
    m = len(w)
    push, f, trial = np.empty(m), np.empty(m), np.empty(m)
    size = _residual(G, w, t, push, f)
    factored, at, fresh = _factor(G, Q, t), t.copy(), True
    for _ in range(200):
        if size <= tol:
            return True
        step = _newton_step(G, at, factored, f)
        length = 1.0
        while True:
            for i in range(m):
                trial[i] = t[i] - length * step[i]
            new = _residual(G, w, trial, push, f)
            if new < (1.0 - 1e-4 * length) * size or not fresh or length < 1e-9:
                break
            length /= 2
        slow = not new < 0.1 * size
        if new < size:
            for i in range(m):
                t[i] = trial[i]
            size = new
        elif fresh:
            return False
        else:
            _residual(G, w, t, push, f)
        fresh = slow
        if slow:
            factored, at = _factor(G, Q, t), t.copy()
    return False


@kernel(error_model="numpy")
def _solve(G: np.ndarray, Q: np.ndarray, w: np.ndarray) -> tuple[np.ndarray, bool]:
    """Far outside the set, solve a shrunken problem first and grow it back."""
    m = len(w)
    depth = reach = 0.0
    for i in range(m):
        depth = max(depth, -w[i])
        reach += abs(w[i])
    t = np.zeros(m)
    if not reach < 1e100:
        return t, False
    shrink = 1.0
    while depth * shrink > 8.0:
        shrink /= 4
    add_multiple(t, shrink, w, m)
    while shrink < 1.0:
        shrunk = np.zeros(m)
        add_multiple(shrunk, shrink, w, m)
        _newton(G, Q, shrunk, t, 1e-3)
        shrink *= 4
        for i in range(m):
            t[i] *= 4
    return t, _newton(G, Q, w, t, 1e-11 + 1e-14 * reach)


@kernel(error_model="numpy")
def soft_projection(G: np.ndarray, Q: np.ndarray, w: np.ndarray) -> tuple:
    """Return ``push``, ``log|dx/dz|``, its gradient in ``w``, and ``d push / d w``.

    The last comes as ``(diagonal, F, sign)`` and equals ``-diag(diagonal) - sign * F' F``.
    Where ``t`` cannot be found the log Jacobian is NaN, which samplers treat as a divergence.
    """
    m = len(w)
    t, solved = _solve(G, Q, w)
    push = np.empty(m)
    _residual(G, w, t, push, np.empty(m))
    near, matrix, scaled = _factor(G, Q, t)
    log_det = 0.0 if solved else math.nan
    for j in range(len(matrix)):
        log_det -= 2.0 * math.log(matrix[j, j])
    inverse = triangular_inverse(matrix)
    small_form = len(scaled) > 0
    if small_form:
        inverse = np.dot(inverse, scaled.T)
    F, diagonal, pull = np.zeros((max(len(inverse), 1), m)), np.zeros(m), np.zeros(m)
    for a in range(len(near)):
        i = near[a]
        root = math.exp(-0.5 * t[i]) if small_form else 1.0
        square = 0.0
        for j in range(len(inverse)):
            F[j, i] = root * inverse[j, a]
            square += inverse[j, a] ** 2
        if small_form:
            diagonal[i] = root * root
            leverage = square
        else:
            log_det += t[i]
            leverage = 1.0 - math.exp(t[i]) * square
        pull[i] = leverage * (1.0 + math.exp(t[i]))
    sign = -1.0 if small_form else 1.0
    gradient = np.dot(np.dot(F, pull), F)
    for i in range(m):
        gradient[i] = sign * gradient[i] + diagonal[i] * pull[i]
    return push, log_det, gradient, diagonal, F, sign
