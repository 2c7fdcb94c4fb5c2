"""Prepare a set for sampling: split it into blocks, and find the dimensions it really has."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components

from fatso_pm.constraints.curved import Ball, Nonlinear, Semidefinite
from fatso_pm.constraints.feasibility import deepest_point, linear_program, unit_rows
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.transforms.facets import (
    MAX_FACES,
    irredundant,
    require_few_faces,
    sure_faces,
    worth_pruning,
)

MAX_BLOCK = 2000
MAX_ROWS = 5000
LONG_CHAIN = 64


@dataclass(frozen=True, eq=False)
class Block:
    """Coefficients that rules tie together: ``origin + basis @ y``, with ``G @ y <= h``.

    ``curved`` holds the block's other convex rules, on its own coefficients, and ``interior`` is
    strictly inside all of them. The basis is orthonormal for coefficients divided by their units.
    """

    columns: np.ndarray
    origin: np.ndarray
    basis: np.ndarray
    G: np.ndarray
    h: np.ndarray
    curved: ConstraintSet
    interior: np.ndarray | None

    def contains(self, y: np.ndarray) -> np.ndarray:
        """Say whether each point is strictly inside."""
        margins = self.curved.margins(self.origin + y @ self.basis.T)
        return (y @ self.G.T < self.h).all(-1) & (margins > 0).all(-1)


@dataclass(frozen=True, eq=False)
class Chain:
    """One order: ``columns`` rise from left to right, after multiplying by ``sign``.

    Only the first of them may have a bound, which is ``start``.
    """

    columns: np.ndarray
    sign: float
    start: float


def _with_implied_rows(rules: ConstraintSet) -> ConstraintSet:
    """Keep the convex rules, and write out the linear ones that hide in balls and cones."""
    parts, kept, (lower, upper) = [], [], rules.box
    for rule in rules.curved:
        if isinstance(rule, Ball) and ((lower >= 0) | (upper <= 0))[rule.columns].all():
            row = (rule.weights * np.where(lower >= 0, 1, -1))[None]
            parts.append(ConstraintSet.between(row, -np.inf, rule.radius, ["ball"], rule.label))
        elif rule.convex:
            kept.append(rule)
        if isinstance(rule, Semidefinite):
            k = len(rule.constant)
            diagonal, floor = rule.entries[:: k + 1], -np.diag(rule.constant)
            parts.append(ConstraintSet.between(diagonal, floor, np.inf, ["cone"] * k, rule.label))
    return ConstraintSet.intersection([replace(rules, curved=tuple(kept)), *parts])


def split(rules: ConstraintSet) -> tuple[ConstraintSet, list[tuple[np.ndarray, ConstraintSet]]]:
    """Return the bounds on coefficients that stand alone, and each group with its rules."""
    rules = _with_implied_rows(rules)
    marks = [np.isin(np.arange(rules.size), rule.columns) for rule in rules.curved]
    links = sparse.vstack([rules.A != 0, sparse.csr_array(np.reshape(marks, (-1, rules.size)))])
    m = links.shape[0]
    labels = connected_components(sparse.block_array([[None, links], [links.T, None]]))[1]
    widths = np.diff(links.tocsr().indptr)
    tying = (widths > 1) | (np.arange(m) >= len(rules.b))
    groups = []
    for label in np.unique(labels[:m][tying & (widths > 0)]):
        columns = np.flatnonzero(labels[m:] == label)
        groups.append(
            (columns, rules.subset(np.flatnonzero(labels[:m] == label)).restrict(columns))
        )
    alone = ~np.isin(labels[:m], labels[:m][tying]) & (widths == 1)
    return rules.subset(np.flatnonzero(alone)), groups


def as_chain(columns: np.ndarray, rules: ConstraintSet) -> Chain | None:
    """Recognise a group whose rules are one order, with at most a bound at one end."""
    k, widths = len(columns), np.diff(rules.A.indptr)
    pairs = rules.A[np.flatnonzero(widths == 2)]
    if rules.curved or rules.equal.any() or widths.max() > 2 or pairs.shape[0] != k - 1:
        return None
    data, index = pairs.data.reshape(-1, 2), pairs.indices.reshape(-1, 2)
    if data.sum(1).any() or rules.b[widths == 2].any():
        return None
    following = dict(zip(index[data > 0], index[data < 0], strict=True))
    order = list(set(range(k)) - set(following.values()))
    if len(following) < k - 1 or len(order) != 1:
        return None
    while order[-1] in following:
        order.append(following[order[-1]])
    lower, upper = (end[order] for end in rules.box)
    if np.isinf(upper).all() and (lower <= lower[0]).all():
        return Chain(columns[order], 1.0, lower[0])
    if np.isinf(lower).all() and (upper >= upper[-1]).all():
        return Chain(columns[order[::-1]], -1.0, -upper[-1])
    return None


def _implied_equalities(A: sparse.csr_array, b: np.ndarray, equal: np.ndarray) -> np.ndarray:
    """Mark the rows that no point of the set satisfies strictly, by one linear program."""
    m, k = A.shape
    if equal.all() or (m <= k and np.linalg.matrix_rank(A.toarray(), 1e-9) == m):
        return equal
    # Over the cone of (x, size), every row that can have slack can have a slack of 1.
    rows = sparse.hstack([A, sparse.csr_array(-b[:, None]), sparse.diags_array(1.0 * ~equal)])
    bounds = [(None, None)] * k + [(1, 1e9)] + [(0, 1)] * m
    cost = np.r_[np.zeros(k), 1e-11, -1.0 * ~equal]
    result = linear_program(cost, rows.tocsr(), np.zeros(m), equal, bounds=bounds, options={})
    if result.x is None:
        raise ValueError("The rules are too nearly contradictory to tell what room they leave.")
    return equal | (result.x[k + 1 :] < 0.5)


def _hull(E: np.ndarray, f: np.ndarray, stretch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the least solution of ``E @ (stretch * u) = f`` and an orthonormal null basis."""
    if not len(E):
        return np.zeros(len(stretch)), np.eye(len(stretch))
    _, triangle, order = linalg.qr(E.T, mode="economic", pivoting=True)
    rows = order[: (np.abs(np.diag(triangle)) > 1e-10).sum()]
    Q, R = linalg.qr((E[rows] * stretch).T)
    rank = len(rows)
    basis = (
        Q[:, rank:]
        * (np.linalg.norm(Q[:, rank:] * stretch[:, None], axis=1) > 1e-13 * stretch)[:, None]
    )
    return Q[:, :rank] @ linalg.solve_triangular(R[:rank], f[rows], trans="T"), basis


def _vanishing_rows(rules: ConstraintSet, origin: np.ndarray, basis: np.ndarray) -> ConstraintSet:
    """Where a semidefinite matrix's diagonal entry is always zero, so is the rest of its row."""
    parts = [ConstraintSet.everything(rules.size)]
    for rule in rules.curved:
        if isinstance(rule, Semidefinite):
            k = len(rule.constant)
            size = np.abs(rule.entries @ basis).sum(1).reshape(k, k) + np.abs(rule.matrix(origin))
            zero = size <= 1e-12 * size.max()
            flat = np.flatnonzero(np.diag(zero)[:, None] & ~zero)
            value = -rule.constant.ravel()[flat]
            names = ["cone"] * len(flat)
            parts.append(ConstraintSet.between(rule.entries[flat], value, value, names, rule.label))
    return ConstraintSet.intersection(parts)


def _rows_on_hull(
    A: np.ndarray, b: np.ndarray, origin: np.ndarray, basis: np.ndarray, stretch: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Rewrite ``A @ x <= b`` as unit rows on ``y``, less those that ``y`` does not move."""
    G, h = A @ basis, b - A @ origin
    lengths = np.linalg.norm(G, axis=1)
    live = lengths > 1e-11 * np.linalg.norm(A * stretch, axis=1)
    return G[live] / lengths[live, None], h[live] / lengths[live]


def check_size(rules: ConstraintSet) -> None:
    """Refuse a group of tied coefficients that is too large to sample."""
    if rules.size > MAX_BLOCK or len(rules.b) > MAX_ROWS:
        raise ValueError(
            f"Rules tie {rules.size:,} coefficients together with {len(rules.b):,} rows. "
            f"A posterior is limited to {MAX_BLOCK:,} and {MAX_ROWS:,}, except for bounds and a "
            "single order."
        )
    faces = int((~rules.equal).sum())
    if rules.size > MAX_FACES or not worth_pruning(faces, rules.size):
        require_few_faces(faces, rules.size)
    if faces > max(MAX_FACES, rules.size):
        # Most sets with too many faces show it before any linear program is spent on them.
        A, b = unit_rows(rules.A @ sparse.diags_array(rules.units), rules.b)
        A, equal, ones = A.toarray(), rules.equal, np.ones(rules.size)
        sure_faces(*_rows_on_hull(A[~equal], b[~equal], *_hull(A[equal], b[equal], ones), ones))


def make_block(columns: np.ndarray, rules: ConstraintSet, units: np.ndarray) -> Block:
    """Remove a group's equalities, stated or hidden, and its redundant rows."""
    own = rules.units
    A, b = unit_rows(rules.A @ sparse.diags_array(own), rules.b)
    equal = _implied_equalities(A, b, rules.equal)
    A = A.toarray()
    origin, basis = _hull(A[equal], b[equal], units / own)
    origin, basis = origin * units, basis * units[:, None]
    if len(more := _vanishing_rows(rules, origin, basis)):
        return make_block(columns, rules & more, units)
    lower, upper = rules.box
    for end in (lower, upper):
        pinned = ~basis.any(1) & (np.abs(origin - end) <= 1e-9 * own)
        origin[pinned] = end[pinned]

    G, h = _rows_on_hull(A[~equal], b[~equal], origin / own, basis / own[:, None], units / own)
    keep = irredundant(G, h)
    G, h = G[keep], h[keep]
    reduced = (r.on_hull(origin, basis) if isinstance(r, Semidefinite) else r for r in rules.curved)
    curved = ConstraintSet.everything(len(columns), *(reduced if basis.size else ()))
    if not curved.curved:
        return Block(columns, origin, basis, G, h, curved, None)
    interior = _interior(rules, equal, curved, origin, basis, units)
    return Block(columns, origin, basis, G, h, curved, interior)


def _interior(
    rules: ConstraintSet,
    equal: np.ndarray,
    curved: ConstraintSet,
    origin: np.ndarray,
    basis: np.ndarray,
    units: np.ndarray,
) -> np.ndarray:
    """Return a point of a curved block that has room in every direction of its hull."""
    moving = np.abs(rules.A @ basis).sum(1) > 1e-11 * (abs(rules.A) @ units)
    rules = replace(rules, equal=equal, curved=curved.curved)
    rules = rules.subset(np.flatnonzero(np.r_[moving | equal, np.ones(len(curved), bool)]))
    for scale in (units, rules.units):
        point, depth = deepest_point(rules.in_units(scale))
        if depth > (0 if any(isinstance(r, Nonlinear) for r in curved.curved) else 1e-8):
            return (basis.T / units**2) @ (point * scale - origin)
    raise ValueError(
        f"Under {', '.join(curved.all_labels)} the set has no interior, so it has no density. "
        "Write the equalities that these rules force as rules of their own."
    )
