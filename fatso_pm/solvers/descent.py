"""Compiled coordinate descent, for problems whose only rules are bounds."""

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.geometry.norms import net_curvature, net_weights
from fatso_pm.linalg import add_multiple, cholesky, cholesky_solve


@kernel(error_model="numpy")
def _update(
    j: int,
    gradient: float,
    curvature: float,
    x: np.ndarray,
    terms: np.ndarray,
    ratio: float,
    sums: np.ndarray,
) -> float:
    """Minimise over coordinate ``j`` in place, keep FATSO's ``sums`` current, return the step.

    A row of ``terms`` holds a coordinate's l1, l2 and FATSO weights, and its two bounds.
    """
    old, v = x[j], terms[j, 2]
    pull, a = curvature * old - gradient, curvature + terms[j, 1]
    if a <= 0.0 and v == 0.0:
        return 0.0
    s1, s2 = max(sums[0] - v * abs(old), 0.0), max(sums[1] - (v * old) ** 2, 0.0)
    force, u = abs(pull) - terms[j, 0], 0.0
    threshold = v * net_weights(s1, s2, ratio)[0] if v > 0.0 else 0.0
    if v == 0.0:
        u = max(force, 0.0) / a
    elif force > threshold:
        u = abs(old) if old * pull > 0 else (force - threshold) / (a + v * v)
        for _ in range(10):
            b = v * u
            l1, l2 = net_weights(s1 + b, s2 + b * b, ratio)
            c0, c1, c2 = net_curvature(s1 + b, s2 + b * b, ratio)
            step = (a * u + v * (l1 + l2 * b) - force) / (
                a + v * v * (l2 + c0 + b * (2 * c1 + b * c2))
            )
            u = max(u - step, u / 10)
            if abs(step) * v < 1e-2 * (s1 + b):
                break
    x[j] = min(max(u if pull > 0 else 0.0 - u, terms[j, 3]), terms[j, 4])
    sums[0], sums[1] = s1 + v * abs(x[j]), s2 + (v * x[j]) ** 2
    return x[j] - old


@kernel()
def _penalty(x: np.ndarray, terms: np.ndarray, ratio: float, sums: np.ndarray) -> float:
    """Return the penalty, and refresh ``sums``."""
    total = sums[0] = sums[1] = 0.0
    for j in range(len(x)):
        total += terms[j, 0] * abs(x[j]) + terms[j, 1] * x[j] ** 2 / 2
        sums[0] += terms[j, 2] * abs(x[j])
        sums[1] += (terms[j, 2] * x[j]) ** 2
    l1, l2 = net_weights(sums[0], sums[1], ratio)
    return total + (l1 * sums[0] + l2 * sums[1]) / 2


@kernel(error_model="numpy")
def _step_within(factor: np.ndarray, downhill: np.ndarray, room: np.ndarray) -> np.ndarray:
    """Solve for a step, pinning each coordinate that leaves its ``room`` and moving the rest."""
    s = len(downhill)
    free_step, most = cholesky_solve(factor, downhill), min(s, 20 + s // 4)
    step, pinned, ends = free_step.copy(), np.empty(most, np.int64), np.empty(most)
    responses, count = np.empty((most, s)), 0
    while True:
        before = count
        for a in range(s):
            end = min(max(step[a], room[a, 0]), room[a, 1])
            if end != step[a] and count < most:
                unit = np.zeros(s)
                unit[a] = 1.0
                pinned[count], ends[count] = a, end
                response = cholesky_solve(factor, unit)
                for b in range(s):
                    responses[count, b] = response[b]
                count += 1
            step[a] = end
        if count == before:
            return step
        coupling, misses = np.empty((count, count)), np.empty(count)
        for i in range(count):
            misses[i] = ends[i] - free_step[pinned[i]]
            for j in range(i + 1):
                coupling[i, j] = responses[i, pinned[j]]
        cholesky(coupling, 0.0)
        forces, step = cholesky_solve(coupling, misses), free_step.copy()
        for i in range(count):
            add_multiple(step, forces[i], responses[i], s)
        for i in range(count):
            step[pinned[i]] = ends[i]


@kernel(error_model="numpy")
def _jump(
    gram: np.ndarray,
    gradient: np.ndarray,
    x: np.ndarray,
    terms: np.ndarray,
    ratio: float,
    sums: np.ndarray,
) -> None:
    """Take a Newton step on the face of ``x``, if that lowers the objective."""
    k, s = len(x), 0
    free, room = np.empty(k, np.int64), np.empty((k, 2))
    for j in range(k):
        kinked = terms[j, 0] > 0 or terms[j, 2] > 0
        low = max(terms[j, 3], 0.0) if kinked and x[j] >= 0 else terms[j, 3]
        high = min(terms[j, 4], 0.0) if kinked and x[j] <= 0 else terms[j, 4]
        if low < x[j] < high and gram[j, j] > 0:
            free[s], room[s, 0], room[s, 1] = j, low - x[j], high - x[j]
            s += 1
    penalty = _penalty(x, terms, ratio, sums)
    l1, l2 = net_weights(sums[0], sums[1], ratio)
    c0, c1, c2 = net_curvature(sums[0], sums[1], ratio)
    hessian, downhill, signs, values = np.empty((s, s)), np.empty(s), np.empty(s), np.empty(s)
    for a in range(s):
        j, row = free[a], hessian[a]
        v, sign = terms[j, 2], 1.0 if x[j] > 0 else -1.0
        ridge, signs[a], values[a] = terms[j, 1] + l2 * v * v, v * sign, v * v * x[j]
        downhill[a] = -gradient[j] - (terms[j, 0] + l1 * v) * sign - ridge * x[j]
        for b in range(a + 1):
            row[b] = gram[j, free[b]]
        row[a] += ridge + 1e-7 * gram[j, j]
        add_multiple(row, c0 * signs[a] + c1 * values[a], signs, a + 1)
        add_multiple(row, c1 * signs[a] + c2 * values[a], values, a + 1)
    cholesky(hessian, 0.0)
    step, change = _step_within(hessian, downhill, room), np.zeros(k)
    for a in range(s):
        add_multiple(change, step[a], gram[free[a]], k)
    slope = bend = 0.0
    for a in range(s):
        slope, bend = slope + step[a] * gradient[free[a]], bend + step[a] * change[free[a]]
    for length in (1.0, 0.5, 0.1, 0.0):
        new = x.copy()
        for a in range(s):
            j = free[a]
            new[j] = min(max(x[j] + length * step[a], terms[j, 3]), terms[j, 4])
        if length * (slope + length * bend / 2) + _penalty(new, terms, ratio, sums) < penalty:
            for j in range(k):
                x[j] = new[j]
            add_multiple(gradient, length, change, k)
            return


@kernel(nogil=True)
def descend_gram(
    gram: np.ndarray,
    gradient: np.ndarray,
    x: np.ndarray,
    terms: np.ndarray,
    ratio: float,
    sums: np.ndarray,
    tolerance: float,
    rounds: int,
) -> None:
    """Work on a Gram matrix until no coordinate's step changes a gradient by ``tolerance``.

    Sweeps let coordinates in and out. On correlated columns they crawl, so Newton steps follow.
    """
    k = len(x)
    for _ in range(rounds):
        for _ in range(3 + k // 100):
            top = 0.0
            for j in range(k):
                step = _update(j, gradient[j], gram[j, j], x, terms, ratio, sums)
                if step != 0.0:
                    add_multiple(gradient, step, gram[j], k)
                    top = max(top, abs(step) * gram[j, j])
            if top <= tolerance:
                return
        _jump(gram, gradient, x, terms, ratio, sums)


@kernel(nogil=True, fastmath={"reassoc", "contract"})
def descend_columns(
    columns: tuple,
    weights: np.ndarray,
    slopes: np.ndarray,
    x: np.ndarray,
    terms: np.ndarray,
    ratio: float,
    sums: np.ndarray,
    epochs: int,
) -> None:
    """Sweep over sparse columns ``(raw - centre) / spread``, which are never made dense.

    ``slopes`` is the loss's gradient in the linear predictor; it is overwritten.
    """
    indptr, indices, data, centre, spread = columns
    q, mass, total, level = len(x), weights.sum(), slopes.sum(), 0.0
    weighted, curvature = np.zeros(q), np.zeros(q)
    for j in range(q):
        for e in range(indptr[j], indptr[j + 1]):
            weighted[j] += weights[indices[e]] * data[e]
            curvature[j] += weights[indices[e]] * data[e] ** 2
        curvature[j] += centre[j] * (centre[j] * mass - 2 * weighted[j])
        curvature[j] /= spread[j] ** 2
    for epoch in range(epochs):
        for j in range(q):
            if epoch % 4 and x[j] == 0.0:
                continue
            gradient = level * weighted[j] - centre[j] * (total + level * mass)
            for e in range(indptr[j], indptr[j + 1]):
                gradient += data[e] * slopes[indices[e]]
            step = _update(j, gradient / spread[j], curvature[j], x, terms, ratio, sums) / spread[j]
            if step != 0.0:
                for e in range(indptr[j], indptr[j + 1]):
                    slopes[indices[e]] += step * weights[indices[e]] * data[e]
                total += step * weighted[j]
                level -= step * centre[j]
