"""Compiled linear algebra on a face: the points where a working set of rows is tight.

Rows on one coordinate anchor it, rows on two tie them into a group that moves as one, and only
the remaining rows need elimination. So bounds and ties are copied, never computed, and an order
on many coefficients costs no more than its plateaus do.
"""

from typing import NamedTuple

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.linalg import add_multiple

# A row's state: on its corner and in the working set, on either side of it, or not in use.
TIGHT, BELOW, ABOVE, ABSENT = 0, -1, 1, 2
# A group of tied coordinates is rooted anew if a member moves this many times as far as its root.
LOPSIDED = 4.0


class Rows(NamedTuple):
    """Sparse rows ``a @ x - h`` with multipliers in ``[low, high]``.

    Each adds ``max(low * r, high * r)`` to the objective, so an infinite end is a constraint.
    Row ``j`` is coordinate ``j`` itself, for every coordinate. A ``ball`` row acts on ``|x|``.
    """

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray
    h: np.ndarray
    low: np.ndarray
    high: np.ndarray
    ball: np.ndarray


class Face(NamedTuple):
    """Coordinate ``j`` moves by ``direction[j]`` times the step of ``group[j]`` (-1: anchored).

    Steps of the ``free`` groups are arbitrary; those of the ``basic`` groups keep the ``general``
    rows tight, and are ``-reduced @ steps``. ``order`` lists parents before their children, and
    ``link`` is the row that holds each coordinate to its ``parent`` or anchors it.
    """

    group: np.ndarray
    direction: np.ndarray
    order: np.ndarray
    parent: np.ndarray
    link: np.ndarray
    general: np.ndarray
    basic: np.ndarray
    free: np.ndarray
    reduced: np.ndarray
    inverse: np.ndarray


@kernel(inline="always")
def entry(rows: Rows, state: np.ndarray, r: int, e: int) -> float:
    """Return stored entry ``e`` of row ``r``; a ball's entries take their coordinates' signs."""
    return rows.data[e] * state[rows.indices[e]] if rows.ball[r] else rows.data[e]


@kernel(fastmath=True)
def product(rows: Rows, state: np.ndarray, r: int, x: np.ndarray) -> tuple[float, float]:
    """Return ``a @ x`` for row ``r``, and the sum of its terms' sizes."""
    total = size = 0.0
    for e in range(rows.indptr[r], rows.indptr[r + 1]):
        term = entry(rows, state, r, e) * x[rows.indices[e]]
        total += term
        size += abs(term)
    return total, size


@kernel()
def largest(x: np.ndarray) -> float:
    """Return the largest absolute entry, or 0."""
    top = 0.0
    for value in x:
        top = max(top, abs(value))
    return top


@kernel()
def locate(rows: Rows, state: np.ndarray, x: np.ndarray, every: bool, reach: float) -> None:
    """Set each row's state from ``x``. Unless ``every``, rows on a corner keep their state."""
    for r in range(len(state)):
        if state[r] == ABSENT:
            continue
        value, size = product(rows, state, r, x)
        value -= rows.h[r]
        if abs(value) <= 1e-13 * (size + abs(rows.h[r])) + 1e-14 * reach:
            if every:
                state[r] = TIGHT
        elif value > 0:
            state[r] = TIGHT if rows.high[r] == np.inf else ABOVE
        else:
            state[r] = TIGHT if rows.low[r] == -np.inf else BELOW


@kernel()
def _root(leader: np.ndarray, j: int) -> int:
    while leader[j] != j:
        leader[j] = leader[leader[j]]
        j = leader[j]
    return j


@kernel()
def _grow(rows: Rows, ties: tuple, tree: tuple, root: int, label: int, first: int) -> tuple:
    """Gather what is tied to ``root`` into group ``label``, listed in ``order`` from ``first``.

    Return where the list ends, and the member that moves most.
    """
    (head, following, edge), (group, direction, order, parent, link) = ties, tree
    group[root], direction[root], order[first] = label, 1.0 * (label >= 0), root
    done, end, widest = first, first + 1, root
    while done < end:
        j = order[done]
        done += 1
        at = head[j]
        while at >= 0:
            r, at = edge[at], following[at]
            own = rows.indptr[r] + (rows.indices[rows.indptr[r]] != j)
            other = 2 * rows.indptr[r] + 1 - own
            child = rows.indices[other]
            if group[child] == -2:
                group[child], parent[child], link[child], order[end] = label, j, r, child
                direction[child] = -rows.data[own] / rows.data[other] * direction[j]
                widest = child if abs(direction[child]) > abs(direction[widest]) else widest
                end += 1
    return end, widest


@kernel()
def _forest(rows: Rows, state: np.ndarray, x: np.ndarray) -> tuple:
    """Anchor and tie coordinates, copy exact values into ``x``, and release dependent rows."""
    q, m = len(x), len(state)
    link, parent, group = np.full(q, -1), np.full(q, -1), np.full(q, -2)
    leader, anchored = np.arange(q), np.zeros(q, np.bool_)
    for r in range(m):
        e = rows.indptr[r]
        if state[r] == TIGHT and not rows.ball[r] and rows.indptr[r + 1] == e + 1:
            j = rows.indices[e]
            if anchored[j]:
                state[r] = BELOW
            else:
                link[j], anchored[j], x[j] = r, True, rows.h[r] / rows.data[e] + 0.0

    general, count, ends = np.empty(m, np.int64), 0, 0
    head, following, edge = np.full(q, -1), np.empty(2 * q, np.int64), np.empty(2 * q, np.int64)
    for r in range(q, m):
        e, width = rows.indptr[r], rows.indptr[r + 1] - rows.indptr[r]
        if state[r] != TIGHT or (width == 1 and not rows.ball[r]):
            continue
        if width == 2 and not rows.ball[r]:
            a, b = _root(leader, rows.indices[e]), _root(leader, rows.indices[e + 1])
            if anchored[a] and anchored[b]:
                state[r] = BELOW
                continue
            if a != b:
                leader[a], anchored[b] = b, anchored[a] or anchored[b]
                for j in (rows.indices[e], rows.indices[e + 1]):
                    following[ends], edge[ends], head[j] = head[j], r, ends
                    ends += 1
                continue
        general[count] = r
        count += 1

    order, direction = np.empty(q, np.int64), np.zeros(q)
    ties, tree = (head, following, edge), (group, direction, order, parent, link)
    groups = seen = 0
    for start in range(q):
        if group[start] != -2 or (link[start] < 0 and anchored[_root(leader, start)]):
            continue
        label = groups if link[start] < 0 else -1
        end, widest = _grow(rows, ties, tree, start, label, seen)
        if abs(direction[widest]) > LOPSIDED:
            # A root that barely moves would magnify rounding, in the values and the multipliers.
            for j in order[seen:end]:
                group[j], parent[j], link[j] = -2, -1, -1
            end, widest = _grow(rows, ties, tree, widest, label, seen)
        top = max(abs(direction[widest]), 1.0)
        direction[order[seen]] /= top
        for child in order[seen + 1 : end]:
            r, j = link[child], parent[child]
            own = rows.indptr[r] + (rows.indices[rows.indptr[r]] != j)
            other = 2 * rows.indptr[r] + 1 - own
            slope = -rows.data[own] / rows.data[other]
            x[child] = rows.h[r] / rows.data[other] + slope * x[j] + 0.0
            direction[child] /= top
        groups, seen = groups + (label >= 0), end
    return group, direction, order, parent, link, general[:count], groups


@kernel(fastmath=True)
def _subtract(target: np.ndarray, factor: float, source: np.ndarray) -> None:
    """Subtract a multiple of ``source``; what cancels to rounding becomes exactly zero."""
    for i in range(len(target)):
        new = target[i] - factor * source[i]
        target[i] = new if abs(new) > 1e-11 * abs(target[i]) else 0.0


@kernel()
def build_face(rows: Rows, state: np.ndarray, x: np.ndarray) -> Face:
    """Describe the face of the tight rows, move ``x`` onto it, and release dependent rows."""
    group, direction, order, parent, link, general, k = _forest(rows, state, x)
    most = min(len(general), k) + 1
    table, inverse = np.zeros((most, k)), np.zeros((most, most))
    basic, is_basic, m = np.empty(most, np.int64), np.zeros(k, np.bool_), 0
    for r in general:
        row = table[m]
        for g in range(k):
            row[g] = 0.0
        for e in range(rows.indptr[r], rows.indptr[r + 1]):
            j = rows.indices[e]
            if group[j] >= 0:
                old = row[group[j]]
                new = old + entry(rows, state, r, e) * direction[j]
                row[group[j]] = new if abs(new) > 1e-11 * abs(old) else 0.0
        for i in range(m):
            inverse[m, i] = 0.0
        inverse[m, m] = 1.0
        for i in range(m):
            factor = row[basic[i]]
            if factor != 0.0:
                _subtract(row, factor, table[i])
                add_multiple(inverse[m], -factor, inverse[i], m)
        best, pivot = -1, 1e-14
        for g in range(k):
            if abs(row[g]) > abs(pivot):
                best, pivot = g, row[g]
        if best < 0:
            state[r] = BELOW
            continue
        for g in range(k):
            row[g] /= pivot
        for i in range(m + 1):
            inverse[m, i] /= pivot
        for i in range(m):
            factor = table[i, best]
            if factor != 0.0:
                _subtract(table[i], factor, row)
                add_multiple(inverse[i], -factor, inverse[m], m + 1)
        general[m], basic[m], is_basic[best] = r, best, True
        m += 1

    free, reduced, n = np.empty(k - m, np.int64), np.empty((m, k - m)), 0
    for g in range(k):
        if not is_basic[g]:
            free[n] = g
            for i in range(m):
                reduced[i, n] = table[i, g]
            n += 1
    if m:
        shift = np.zeros(k)
        for c in range(m):
            miss = rows.h[general[c]] - product(rows, state, general[c], x)[0]
            for i in range(m):
                shift[basic[i]] += inverse[i, c] * miss
        for j in range(len(x)):
            if group[j] >= 0:
                x[j] += direction[j] * shift[group[j]]
    return Face(
        group, direction, order, parent, link, general[:m], basic[:m], free, reduced, inverse
    )


@kernel()
def _by_group(face: Face, vector: np.ndarray) -> np.ndarray:
    sums = np.zeros(len(face.basic) + len(face.free))
    for j in range(len(vector)):
        if face.group[j] >= 0:
            sums[face.group[j]] += face.direction[j] * vector[j]
    return sums


@kernel()
def restrict(face: Face, vector: np.ndarray) -> np.ndarray:
    """Turn a gradient in ``x`` into a gradient in the steps of the free groups."""
    sums, n = _by_group(face, vector), len(face.free)
    out = np.empty(n)
    for a in range(n):
        out[a] = sums[face.free[a]]
    for i in range(len(face.basic)):
        add_multiple(out, -sums[face.basic[i]], face.reduced[i], n)
    return out


@kernel()
def expand(face: Face, steps: np.ndarray) -> np.ndarray:
    """Turn steps of the free groups into a step in ``x``."""
    moves = np.zeros(len(face.basic) + len(steps))
    for a in range(len(steps)):
        moves[face.free[a]] = steps[a]
    for i in range(len(face.basic)):
        total = size = 0.0
        for a in range(len(steps)):
            total -= face.reduced[i, a] * steps[a]
            size += abs(face.reduced[i, a] * steps[a])
        moves[face.basic[i]] = total if abs(total) > 1e-14 * size else 0.0
    out = np.zeros(len(face.group))
    for j in range(len(out)):
        if face.group[j] >= 0:
            out[j] = face.direction[j] * moves[face.group[j]]
    return out


@kernel(fastmath=True)
def restrict_hessian(face: Face, gram: np.ndarray, slot: np.ndarray, l2: np.ndarray) -> np.ndarray:
    """Turn ``gram + diag(l2)`` into a Hessian in the steps of the free groups."""
    m, n = face.reduced.shape
    place = np.empty(m + n, np.int64)
    for a in range(n):
        place[face.free[a]] = a
    for i in range(m):
        place[face.basic[i]] = n + i
    q, count = len(slot), 0
    where, to, by = np.empty(q, np.int64), np.empty(q, np.int64), np.empty(q)
    full = np.zeros((m + n, m + n))
    for j in range(q):
        if face.group[j] >= 0:
            where[count], to[count], by[count] = slot[j], place[face.group[j]], face.direction[j]
            full[to[count], to[count]] += l2[j] * by[count] ** 2
            count += 1
    half = np.zeros((m + n, len(gram)))
    for a in range(count):
        add_multiple(half[to[a]], by[a], gram[where[a]], len(gram))
    for g in range(m + n):
        source, target = half[g], full[g]
        for b in range(count):
            target[to[b]] += by[b] * source[where[b]]
    if m == 0:
        return full
    for g in range(m + n):
        for i in range(m):
            add_multiple(full[g], -full[g, n + i], face.reduced[i], n)
    out = np.zeros((n, n))
    for a in range(n):
        add_multiple(out[a], 1.0, full[a], n)
        for i in range(m):
            add_multiple(out[a], -face.reduced[i, a], full[n + i], n)
    return out


@kernel()
def multipliers(
    face: Face, rows: Rows, state: np.ndarray, gradient: np.ndarray, out: np.ndarray
) -> None:
    """Write the multipliers of the tight rows, which cancel ``gradient``, into ``out``."""
    sums, rest = _by_group(face, gradient), gradient.copy()
    for c in range(len(face.general)):
        r = face.general[c]
        out[r] = 0.0
        for i in range(len(face.basic)):
            out[r] -= face.inverse[i, c] * sums[face.basic[i]]
        for e in range(rows.indptr[r], rows.indptr[r + 1]):
            rest[rows.indices[e]] += out[r] * entry(rows, state, r, e)
    for i in range(len(rest) - 1, -1, -1):
        j = face.order[i]
        r = face.link[j]
        if r >= 0:
            own = rows.indptr[r] + (rows.indices[rows.indptr[r]] != j)
            out[r] = -rest[j] / rows.data[own]
            if face.parent[j] >= 0:
                rest[face.parent[j]] += out[r] * rows.data[2 * rows.indptr[r] + 1 - own]
