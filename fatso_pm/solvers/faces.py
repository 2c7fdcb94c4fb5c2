"""Compiled linear algebra on a face: the points where a working set of rows is tight.

Rows on one coordinate anchor it, rows on two tie them into a group that moves as one, and only
the remaining rows need elimination. So bounds and ties are copied, never computed, and an order
on many coefficients costs no more than its plateaus do.

See docs/mathematics.md, "Rows and faces".
"""

from typing import NamedTuple

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.linalg import add_multiple

# A row's state: on its corner and in the working set, on either side of it, or not in use.
# Off its corner, the state is the sign of the row's residual, and is used as that number.
TIGHT = 0
BELOW = -1
ABOVE = 1
ABSENT = 2

# A coordinate's group, if it cannot move or has not been reached yet.
ANCHORED = -1
UNVISITED = -2
# In place of an index: no parent, no row, or the end of a list.
NO_INDEX = -1

# A row is on its corner if its residual is within this share of the sum of its terms' sizes,
# which is some 500 roundings, plus this share of the point's size, which is some 50.
ROW_ROUNDING = 1e-13
POINT_ROUNDING = 1e-14
# An entry that elimination cuts to this share of itself is zero. Errors build up from row to row.
ELIMINATION_ROUNDING = 1e-11
# A unit row with no larger entry left after elimination depends on the rows before it.
LEAST_PIVOT = 1e-14
# A basic group's step is zero below this share of the sum of its terms' sizes: some 50 roundings.
STEP_ROUNDING = 1e-14
# A group of tied coordinates is rooted anew if a member moves this many times as far as its root.
LOPSIDED = 4.0


class Rows(NamedTuple):
    """Sparse rows ``a @ x - h`` with multipliers in ``[low, high]``.

    A row with the residual ``r`` adds ``max(low * r, high * r)`` to the objective, so an infinite
    end is a constraint. Row ``j`` is coordinate ``j`` itself, for every coordinate.

    Attributes
    ----------
    indptr, indices, data : ndarray
        The vectors ``a``, as a matrix in compressed sparse row form.
    h : ndarray
        Where each row has its corner.
    low, high : ndarray
        The slopes below and above the corner.
    ball : ndarray of bool
        Marks the rows that act on ``abs(x)``.
    """

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray
    h: np.ndarray
    low: np.ndarray
    high: np.ndarray
    ball: np.ndarray


class Face(NamedTuple):
    """The directions in which a point can move while its tight rows stay tight.

    Attributes
    ----------
    group, direction : ndarray
        Coordinate ``j`` moves by ``direction[j]`` times the step of ``group[j]``, unless that is
        `ANCHORED`.
    order : ndarray
        The coordinates, with parents before their children.
    parent, link : ndarray
        Each coordinate's parent, and the row that ties it to that or anchors it; or `NO_INDEX`.
    general : ndarray
        The other tight rows, which are linearly independent.
    basic, free : ndarray
        The groups whose steps keep the ``general`` rows tight, and those that step freely.
    reduced : ndarray
        The basic groups' steps are ``-reduced @ steps``, given those of the free groups.
    inverse : ndarray
        Its leading block inverts the ``general`` rows' columns for the basic groups.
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


class _Ties(NamedTuple):
    """For each coordinate, a linked list of the rows that tie it to another.

    The list of ``j`` starts at node ``head[j]`` and goes on through ``following``. ``row`` is the
    tie at each node.
    """

    head: np.ndarray
    following: np.ndarray
    row: np.ndarray


class _Forest(NamedTuple):
    """Trees of tied coordinates. The fields mean what they do in `Face`."""

    group: np.ndarray
    direction: np.ndarray
    order: np.ndarray
    parent: np.ndarray
    link: np.ndarray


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
def locate(rows: Rows, state: np.ndarray, x: np.ndarray, tighten: bool, x_size: float) -> None:
    """Set each row's state from ``x``, whose entries carry the rounding of the size ``x_size``.

    A row on its corner becomes tight if ``tighten``, and otherwise keeps its state. A violated
    constraint always becomes tight.
    """
    for r in range(len(state)):
        if state[r] == ABSENT:
            continue
        value, size = product(rows, state, r, x)
        value -= rows.h[r]
        if abs(value) <= ROW_ROUNDING * (size + abs(rows.h[r])) + POINT_ROUNDING * x_size:
            if tighten:
                state[r] = TIGHT
        elif value > 0:
            state[r] = TIGHT if rows.high[r] == np.inf else ABOVE
        else:
            state[r] = TIGHT if rows.low[r] == -np.inf else BELOW


@kernel(inline="always")
def _own_and_other(rows: Rows, r: int, j: int) -> tuple[int, int]:
    """Return where row ``r`` stores its entry for ``j``, and, if it is a tie, its other entry."""
    first = rows.indptr[r]
    own = first if rows.indices[first] == j else first + 1
    other = first + 1 if own == first else first
    return own, other


@kernel()
def _find_leader(leader: np.ndarray, j: int) -> int:
    """Return the coordinate that stands for all those tied to ``j`` (union-find)."""
    while leader[j] != j:
        leader[j] = leader[leader[j]]
        j = leader[j]
    return j


@kernel()
def _anchor(rows: Rows, state: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Copy into ``x`` the values that tight rows on one coordinate fix; return each one's row."""
    link = np.full(len(x), NO_INDEX)
    for r in range(len(state)):
        e = rows.indptr[r]
        if state[r] == TIGHT and not rows.ball[r] and rows.indptr[r + 1] == e + 1:
            j = rows.indices[e]
            if link[j] == NO_INDEX:
                link[j] = r
                x[j] = rows.h[r] / rows.data[e] + 0.0  # adding zero turns -0.0 into 0.0
            else:
                state[r] = BELOW
    return link


@kernel()
def _tie(rows: Rows, state: np.ndarray, link: np.ndarray) -> tuple[_Ties, np.ndarray, np.ndarray]:
    """Sort the tight rows on several coordinates into ties, general rows and dependent rows.

    A row on two coordinates is a tie unless it closes a cycle, which makes it general, or both
    are anchored already, which releases it. Return the ties, the general rows, and marks on the
    coordinates that are anchored, directly or through ties.
    """
    q, m = len(link), len(state)
    leader = np.arange(q)
    anchored = np.empty(q, np.bool_)
    for j in range(q):
        anchored[j] = link[j] != NO_INDEX
    ties = _Ties(
        head=np.full(q, NO_INDEX),
        following=np.empty(2 * q, np.int64),
        row=np.empty(2 * q, np.int64),
    )
    general = np.empty(m, np.int64)
    n_general = n_nodes = 0
    for r in range(q, m):
        e = rows.indptr[r]
        width = rows.indptr[r + 1] - e
        if state[r] != TIGHT or (width == 1 and not rows.ball[r]):
            continue
        if width == 2 and not rows.ball[r]:
            a = _find_leader(leader, rows.indices[e])
            b = _find_leader(leader, rows.indices[e + 1])
            if anchored[a] and anchored[b]:
                state[r] = BELOW
                continue
            if a != b:
                leader[a] = b
                anchored[b] = anchored[a] or anchored[b]
                for j in (rows.indices[e], rows.indices[e + 1]):
                    ties.row[n_nodes] = r
                    ties.following[n_nodes] = ties.head[j]
                    ties.head[j] = n_nodes
                    n_nodes += 1
                continue
        general[n_general] = r
        n_general += 1
    # So far only the leaders' marks are current.
    for j in range(q):
        if leader[j] != j:
            anchored[j] = anchored[_find_leader(leader, j)]
    return ties, general[:n_general], anchored


@kernel()
def _grow(
    rows: Rows, ties: _Ties, forest: _Forest, root: int, label: int, first: int
) -> tuple[int, int]:
    """Gather what is tied to ``root`` into group ``label``, listed in ``order`` from ``first``.

    The search is breadth first. Return where the list ends, and the member that moves most.
    """
    group, direction, order = forest.group, forest.direction, forest.order
    group[root] = label
    direction[root] = 0.0 if label == ANCHORED else 1.0
    order[first] = root
    done, end = first, first + 1
    fastest = root
    while done < end:
        j = order[done]
        done += 1
        node = ties.head[j]
        while node != NO_INDEX:
            r = ties.row[node]
            node = ties.following[node]
            own, other = _own_and_other(rows, r, j)
            child = rows.indices[other]
            if group[child] == UNVISITED:
                group[child] = label
                forest.parent[child] = j
                forest.link[child] = r
                direction[child] = -rows.data[own] / rows.data[other] * direction[j]
                if abs(direction[child]) > abs(direction[fastest]):
                    fastest = child
                order[end] = child
                end += 1
    return end, fastest


@kernel()
def _forest(rows: Rows, state: np.ndarray, x: np.ndarray) -> tuple[_Forest, np.ndarray, int]:
    """Anchor and tie coordinates, copy exact values into ``x``, and release dependent rows.

    Return the trees, the tight rows that are left over, and the number of groups that can move.
    """
    q = len(x)
    link = _anchor(rows, state, x)
    ties, general, anchored = _tie(rows, state, link)
    group = np.full(q, UNVISITED)
    direction = np.zeros(q)
    order = np.empty(q, np.int64)
    parent = np.full(q, NO_INDEX)
    forest = _Forest(group, direction, order, parent, link)
    n_groups = first = 0
    for root in range(q):
        is_anchor = link[root] != NO_INDEX
        # A tree that has an anchor must grow from it.
        if group[root] != UNVISITED or (anchored[root] and not is_anchor):
            continue
        if is_anchor:
            label = ANCHORED
        else:
            label = n_groups
            n_groups += 1
        end, fastest = _grow(rows, ties, forest, root, label, first)
        if abs(direction[fastest]) > LOPSIDED:
            # A root that barely moves would magnify rounding, in the values and the multipliers.
            for j in order[first:end]:
                group[j] = UNVISITED
                parent[j] = link[j] = NO_INDEX
            end, fastest = _grow(rows, ties, forest, fastest, label, first)
        largest_move = max(abs(direction[fastest]), 1.0)
        direction[order[first]] /= largest_move
        for child in order[first + 1 : end]:
            r, j = link[child], parent[child]
            own, other = _own_and_other(rows, r, j)
            slope = -rows.data[own] / rows.data[other]
            x[child] = rows.h[r] / rows.data[other] + slope * x[j] + 0.0
            direction[child] /= largest_move
        first = end
    return forest, general, n_groups


@kernel(fastmath=True)
def _subtract(target: np.ndarray, factor: float, source: np.ndarray) -> None:
    """Subtract a multiple of ``source``; what cancels to rounding becomes exactly zero."""
    for i in range(len(target)):
        new = target[i] - factor * source[i]
        target[i] = new if abs(new) > ELIMINATION_ROUNDING * abs(target[i]) else 0.0


@kernel()
def _eliminate(
    rows: Rows, state: np.ndarray, forest: _Forest, general: np.ndarray, n_groups: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Run Gauss-Jordan elimination on the ``general`` rows, as rows in the groups' steps.

    Dependent rows are released, and the others move to the front of ``general``. Return the
    group on which each of those pivots, their reduced echelon form, and the row operations.
    """
    capacity = min(len(general), n_groups) + 1
    echelon = np.zeros((capacity, n_groups))
    inverse = np.zeros((capacity, capacity))
    basic = np.empty(capacity, np.int64)
    rank = 0
    for r in general:
        # Write the row in the steps of the groups.
        row = echelon[rank]
        for g in range(n_groups):
            row[g] = 0.0
        for e in range(rows.indptr[r], rows.indptr[r + 1]):
            j = rows.indices[e]
            g = forest.group[j]
            if g >= 0:
                new = row[g] + entry(rows, state, r, e) * forest.direction[j]
                row[g] = new if abs(new) > ELIMINATION_ROUNDING * abs(row[g]) else 0.0
        for i in range(rank):
            inverse[rank, i] = 0.0
        inverse[rank, rank] = 1.0

        # Clear its entries under the earlier pivots, and pivot on the largest that is left.
        for i in range(rank):
            factor = row[basic[i]]
            if factor != 0.0:
                _subtract(row, factor, echelon[i])
                add_multiple(inverse[rank], -factor, inverse[i], rank)
        column, pivot = NO_INDEX, LEAST_PIVOT
        for g in range(n_groups):
            if abs(row[g]) > abs(pivot):
                column, pivot = g, row[g]
        if column == NO_INDEX:
            state[r] = BELOW
            continue
        for g in range(n_groups):
            row[g] /= pivot
        for i in range(rank + 1):
            inverse[rank, i] /= pivot

        # Clear the new pivot's column in the earlier rows.
        for i in range(rank):
            factor = echelon[i, column]
            if factor != 0.0:
                _subtract(echelon[i], factor, row)
                add_multiple(inverse[i], -factor, inverse[rank], rank + 1)
        general[rank] = r
        basic[rank] = column
        rank += 1
    return basic[:rank], echelon, inverse


@kernel()
def _move_onto(face: Face, rows: Rows, state: np.ndarray, x: np.ndarray) -> None:
    """Shift the basic groups of ``x`` so that the general rows have no residual."""
    rank = len(face.basic)
    shift = np.zeros(rank + len(face.free))
    for c in range(rank):
        r = face.general[c]
        value, _ = product(rows, state, r, x)
        shortfall = rows.h[r] - value
        for i in range(rank):
            shift[face.basic[i]] += face.inverse[i, c] * shortfall
    for j in range(len(x)):
        if face.group[j] >= 0:
            x[j] += face.direction[j] * shift[face.group[j]]


@kernel()
def build_face(rows: Rows, state: np.ndarray, x: np.ndarray) -> Face:
    """Describe the face of the tight rows, move ``x`` onto it, and release dependent rows."""
    forest, general, n_groups = _forest(rows, state, x)
    basic, echelon, inverse = _eliminate(rows, state, forest, general, n_groups)
    rank = len(basic)
    is_basic = np.zeros(n_groups, np.bool_)
    for g in basic:
        is_basic[g] = True
    free = np.empty(n_groups - rank, np.int64)
    reduced = np.empty((rank, n_groups - rank))
    n_free = 0
    for g in range(n_groups):
        if not is_basic[g]:
            free[n_free] = g
            for i in range(rank):
                reduced[i, n_free] = echelon[i, g]
            n_free += 1
    face = Face(
        group=forest.group,
        direction=forest.direction,
        order=forest.order,
        parent=forest.parent,
        link=forest.link,
        general=general[:rank],
        basic=basic,
        free=free,
        reduced=reduced,
        inverse=inverse,
    )
    if rank:
        _move_onto(face, rows, state, x)
    return face


@kernel()
def _by_group(face: Face, vector: np.ndarray) -> np.ndarray:
    """Turn a gradient in ``x`` into a gradient in the steps of all the groups."""
    sums = np.zeros(len(face.basic) + len(face.free))
    for j in range(len(vector)):
        if face.group[j] >= 0:
            sums[face.group[j]] += face.direction[j] * vector[j]
    return sums


@kernel()
def restrict(face: Face, vector: np.ndarray) -> np.ndarray:
    """Turn a gradient in ``x`` into a gradient in the steps of the free groups."""
    sums = _by_group(face, vector)
    n = len(face.free)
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
        moves[face.basic[i]] = total if abs(total) > STEP_ROUNDING * size else 0.0
    out = np.zeros(len(face.group))
    for j in range(len(out)):
        if face.group[j] >= 0:
            out[j] = face.direction[j] * moves[face.group[j]]
    return out


@kernel(fastmath=True)
def restrict_hessian(face: Face, gram: np.ndarray, slot: np.ndarray, l2: np.ndarray) -> np.ndarray:
    """Turn ``gram + diag(l2)`` into a Hessian in the steps of the free groups.

    ``slot`` gives each coordinate's place in ``gram``.
    """
    m, n = face.reduced.shape
    # The Hessian in all the groups, ``full``, has the n free ones first and then the m basic ones.
    place = np.empty(m + n, np.int64)
    for a in range(n):
        place[face.free[a]] = a
    for i in range(m):
        place[face.basic[i]] = n + i

    # List the coordinates that move: the entries of the sparse map D from groups to coordinates.
    q = len(slot)
    in_gram = np.empty(q, np.int64)
    in_full = np.empty(q, np.int64)
    direction = np.empty(q)
    full = np.zeros((m + n, m + n))
    count = 0
    for j in range(q):
        if face.group[j] >= 0:
            in_gram[count] = slot[j]
            in_full[count] = place[face.group[j]]
            direction[count] = face.direction[j]
            full[in_full[count], in_full[count]] += l2[j] * direction[count] ** 2
            count += 1

    # Add D' gram D, through half = D' gram.
    half = np.zeros((m + n, len(gram)))
    for a in range(count):
        add_multiple(half[in_full[a]], direction[a], gram[in_gram[a]], len(gram))
    for g in range(m + n):
        source, target = half[g], full[g]
        for b in range(count):
            target[in_full[b]] += direction[b] * source[in_gram[b]]
    if m == 0:
        return full

    # Substitute for the basic groups, in the columns and then in the rows.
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
    sums = _by_group(face, gradient)
    rest = gradient.copy()
    for c in range(len(face.general)):
        r = face.general[c]
        out[r] = 0.0
        for i in range(len(face.basic)):
            out[r] -= face.inverse[i, c] * sums[face.basic[i]]
        for e in range(rows.indptr[r], rows.indptr[r + 1]):
            rest[rows.indices[e]] += out[r] * entry(rows, state, r, e)
    # From the leaves up, each link cancels what is left at its coordinate, and loads the parent.
    for i in range(len(rest) - 1, -1, -1):
        j = face.order[i]
        r = face.link[j]
        if r != NO_INDEX:
            own, other = _own_and_other(rows, r, j)
            out[r] = -rest[j] / rows.data[own]
            if face.parent[j] != NO_INDEX:
                rest[face.parent[j]] += out[r] * rows.data[other]
