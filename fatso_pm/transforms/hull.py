"""Prepare a set for sampling: split it into blocks, and find the dimensions it really has.

See docs/mathematics.md, "The chart".
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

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

# A block is handled as a dense matrix, with at most this many coefficients and rows.
MAX_BLOCK = 2000
MAX_ROWS = 5000
# A longer order is charted by running sums, at a cost linear in its length.
LONG_CHAIN = 64

# Unit rows that are independent at this singular value can hide no equality.
INDEPENDENCE_TOLERANCE = 1e-9
# The search for hidden equalities magnifies the set by up to this factor, so a slack below about
# its reciprocal, in the rules' own units, counts as none.
MAX_MAGNIFICATION = 1e9
# Favours the least magnification. At the largest it costs 0.01, against a gain of 1 for each row.
MAGNIFICATION_COST = 1e-11
# That search leaves each slack at 0 or at 1, and this tells them apart.
HAS_SLACK = 0.5
# An equality of unit length within this distance of the span of the others repeats them.
RANK_TOLERANCE = 1e-10
# A coefficient whose row of an orthonormal basis is shorter than this moves only by rounding.
PINNED_TOLERANCE = 1e-13
# Such a coefficient is put on a bound that it misses by at most this, in the rules' own units.
SNAP_TOLERANCE = 1e-9
# A matrix entry that is at most this share of the largest, all over the hull, is zero there.
ZERO_ENTRY_TOLERANCE = 1e-12
# A row that keeps at most this share of its length on the hull is constant there.
CONSTANT_ROW_TOLERANCE = 1e-11
# A cone solver's margin, in scaled units, shows an interior only well above its own tolerance.
LEAST_CONIC_DEPTH = 1e-8


class Group(NamedTuple):
    """Coefficients that rules tie together, and those rules, renumbered to these ``columns``."""

    columns: np.ndarray
    rules: ConstraintSet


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

    @property
    def is_curved(self) -> bool:
        """Whether it has rules besides the linear ones."""
        return bool(self.curved.curved)

    @property
    def is_cone(self) -> bool:
        """Whether it is known to be unchanged by multiplying ``y`` by a positive number."""
        return self.curved.is_cone and not self.h.any() and not self.origin.any()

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
    lower, upper = rules.box
    parts = []
    kept = []
    for rule in rules.curved:
        if isinstance(rule, Ball) and ((lower >= 0) | (upper <= 0))[rule.columns].all():
            # With every sign known, the sum of absolute values is linear.
            row = (rule.weights * np.where(lower >= 0, 1, -1))[None]
            parts.append(ConstraintSet.between(row, -np.inf, rule.radius, ["ball"], rule.label))
        elif rule.convex:
            kept.append(rule)
        if isinstance(rule, Semidefinite):
            # A positive semidefinite matrix has a nonnegative diagonal.
            k = len(rule.constant)
            diagonal = rule.entries[:: k + 1]
            floor = -np.diag(rule.constant)
            parts.append(ConstraintSet.between(diagonal, floor, np.inf, ["cone"] * k, rule.label))
    return ConstraintSet.intersection([replace(rules, curved=tuple(kept)), *parts])


def split(rules: ConstraintSet) -> tuple[ConstraintSet, list[Group]]:
    """Return the bounds on coefficients that stand alone, and each group with its rules.

    A group is a connected component of the graph that joins each rule to its coefficients.
    """
    rules = _with_implied_rows(rules)
    marks = [np.isin(np.arange(rules.size), rule.columns) for rule in rules.curved]
    links = sparse.vstack([rules.A != 0, sparse.csr_array(np.reshape(marks, (-1, rules.size)))])
    m = links.shape[0]
    _, components = connected_components(sparse.block_array([[None, links], [links.T, None]]))
    of_rule, of_column = components[:m], components[m:]
    terms = np.diff(links.tocsr().indptr)
    is_curved = np.arange(m) >= len(rules.b)
    tying = (terms > 1) | is_curved
    groups = []
    for component in np.unique(of_rule[tying & (terms > 0)]):
        columns = np.flatnonzero(of_column == component)
        own = rules.subset(np.flatnonzero(of_rule == component))
        groups.append(Group(columns, own.restrict(columns)))
    alone = ~np.isin(of_rule, of_rule[tying]) & (terms == 1)
    return rules.subset(np.flatnonzero(alone)), groups


def as_chain(columns: np.ndarray, rules: ConstraintSet) -> Chain | None:
    """Recognise a group whose rules are one order, with at most a bound at one end."""
    k = len(columns)
    terms = np.diff(rules.A.indptr)
    pairs = rules.A[np.flatnonzero(terms == 2)]
    if rules.curved or rules.equal.any() or terms.max() > 2 or pairs.shape[0] != k - 1:
        return None
    # Each pair must say c * x[i] - c * x[j] <= 0.
    data, index = pairs.data.reshape(-1, 2), pairs.indices.reshape(-1, 2)
    if data.sum(1).any() or rules.b[terms == 2].any():
        return None
    successor = dict(zip(index[data > 0], index[data < 0], strict=True))
    order = list(set(range(k)) - set(successor.values()))
    if len(successor) < k - 1 or len(order) != 1:
        return None
    while order[-1] in successor:
        order.append(successor[order[-1]])
    lower, upper = (end[order] for end in rules.box)
    if np.isinf(upper).all() and (lower <= lower[0]).all():
        return Chain(columns[order], 1.0, lower[0])
    if np.isinf(lower).all() and (upper >= upper[-1]).all():
        return Chain(columns[order[::-1]], -1.0, -upper[-1])
    return None


def implied_equalities(A: sparse.csr_array, b: np.ndarray, equal: np.ndarray) -> np.ndarray:
    """Mark the rows that no point of the set satisfies strictly, by one linear program.

    It maximises ``sum(slack)`` subject to ``A @ x + slack <= magnification * b`` and
    ``0 <= slack <= 1``. Once the set is magnified enough, every row that can have slack has 1.
    """
    m, k = A.shape
    if equal.all() or (m <= k and np.linalg.matrix_rank(A.toarray(), INDEPENDENCE_TOLERANCE) == m):
        return equal
    slack_weights = (~equal).astype(float)
    rows = sparse.hstack([A, sparse.csr_array(-b[:, None]), sparse.diags_array(slack_weights)])
    bounds = [(None, None)] * k + [(1, MAX_MAGNIFICATION)] + [(0, 1)] * m
    cost = np.r_[np.zeros(k), MAGNIFICATION_COST, -slack_weights]
    result = linear_program(cost, rows.tocsr(), np.zeros(m), equal, bounds=bounds, options={})
    if result.x is None:
        raise ValueError("The rules are too nearly contradictory to tell what room they leave.")
    slack = result.x[k + 1 :]
    return equal | (slack < HAS_SLACK)


def _hull(E: np.ndarray, f: np.ndarray, stretch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the least solution of ``E @ (stretch * u) = f`` and an orthonormal null basis.

    Ranks are judged before stretching, where the rows are well scaled.
    """
    if not len(E):
        return np.zeros(len(stretch)), np.eye(len(stretch))
    _, triangle, order = linalg.qr(E.T, mode="economic", pivoting=True)
    rank = int((np.abs(np.diag(triangle)) > RANK_TOLERANCE).sum())
    rows = order[:rank]
    Q, R = linalg.qr((E[rows] * stretch).T)
    origin = Q[:, :rank] @ linalg.solve_triangular(R[:rank], f[rows], trans="T")
    basis = Q[:, rank:]
    moves = np.linalg.norm(basis * stretch[:, None], axis=1) > PINNED_TOLERANCE * stretch
    return origin, basis * moves[:, None]


def _vanishing_rows(rules: ConstraintSet, origin: np.ndarray, basis: np.ndarray) -> ConstraintSet:
    """Where a semidefinite matrix's diagonal entry is always zero, so is the rest of its row."""
    parts = [ConstraintSet.everything(rules.size)]
    for rule in rules.curved:
        if isinstance(rule, Semidefinite):
            k = len(rule.constant)
            size = np.abs(rule.entries @ basis).sum(1).reshape(k, k) + np.abs(rule.matrix(origin))
            zero = size <= ZERO_ENTRY_TOLERANCE * size.max()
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
    live = lengths > CONSTANT_ROW_TOLERANCE * np.linalg.norm(A * stretch, axis=1)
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
        A = A.toarray()
        equal = rules.equal
        no_stretch = np.ones(rules.size)
        origin, basis = _hull(A[equal], b[equal], no_stretch)
        G, h = _rows_on_hull(A[~equal], b[~equal], origin, basis, no_stretch)
        sure_faces(G, h)


def make_block(columns: np.ndarray, rules: ConstraintSet, units: np.ndarray) -> Block:
    """Remove a group's equalities, stated or hidden, and its redundant rows.

    Tolerances apply in the rules' own units, which balance their numbers. The basis is orthonormal
    in ``units``, the typical sizes of the coefficients.
    """
    own_units = rules.units
    stretch = units / own_units
    A, b = unit_rows(rules.A @ sparse.diags_array(own_units), rules.b)
    equal = implied_equalities(A, b, rules.equal)
    A = A.toarray()
    origin, basis = _hull(A[equal], b[equal], stretch)
    origin, basis = origin * units, basis * units[:, None]
    if len(more := _vanishing_rows(rules, origin, basis)):
        return make_block(columns, rules & more, units)
    for end in rules.box:
        pinned = ~basis.any(1) & (np.abs(origin - end) <= SNAP_TOLERANCE * own_units)
        origin[pinned] = end[pinned]

    G, h = _rows_on_hull(
        A[~equal], b[~equal], origin / own_units, basis / own_units[:, None], stretch
    )
    keep = irredundant(G, h)
    G, h = G[keep], h[keep]
    reduced = []
    if basis.size:  # a single point has no use for rules
        reduced = [
            rule.on_hull(origin, basis) if isinstance(rule, Semidefinite) else rule
            for rule in rules.curved
        ]
    curved = ConstraintSet.everything(len(columns), *reduced)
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
    moving = np.abs(rules.A @ basis).sum(1) > CONSTANT_ROW_TOLERANCE * (abs(rules.A) @ units)
    rules = replace(rules, equal=equal, curved=curved.curved)
    rules = rules.subset(np.flatnonzero(np.r_[moving | equal, np.ones(len(curved), bool)]))
    # A general function's margin is evaluated at the point, so any positive one can be trusted.
    has_function = any(isinstance(rule, Nonlinear) for rule in curved.curved)
    least_depth = 0 if has_function else LEAST_CONIC_DEPTH
    for scale in (units, rules.units):
        point, depth = deepest_point(rules.in_units(scale))
        if depth > least_depth:
            return (basis.T / units**2) @ (point * scale - origin)
    raise ValueError(
        f"Under {', '.join(curved.all_labels)} the set has no interior, so it has no density. "
        "Write the equalities that these rules force as rules of their own."
    )
