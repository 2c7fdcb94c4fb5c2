"""Find a point of a set, or say which rules make it empty."""

from typing import Any, NamedTuple

import clarabel
import numpy as np
from scipy import optimize, sparse

from fatso_pm.constraints.curved import Ball, Nonlinear, Semidefinite
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.errors import InfeasibleError

# These apply to rows of unit length, in units that bring the rules' numbers close to 1.
LINEAR_TOLERANCE = 1e-10  # HiGHS's violation of a row: the least that it accepts
CONE_TOLERANCE = 1e-11  # Clarabel's residuals and gap: about what it can reach
# A set whose greatest depth is below minus this is empty. One without an interior has depth 0, and
# a solver's error must not empty it.
EMPTY_DEPTH = 1e-9
# Nonlinear rules are searched unless the other rules fail by this much, which is clearly.
HOPELESS_DEPTH = 1e-8
# A direction within the unit cube that gains less than this on a standard normal cost is rounding.
ESCAPE_TOLERANCE = 1e-7

# The sd of the noise on each start of the search under nonlinear rules, likeliest scales first.
START_SPREADS = (0.0, 0.1, 1.0, 1.0, 10.0, 10.0, 100.0, 1e-3, 1e4)
# SLSQP works on a depth of at most 1, to near rounding, since a set may be thin.
SEARCH_OPTIONS = {"ftol": 1e-13, "maxiter": 200}
# The absolute residual up to which the point that it finds meets an equality.
EQUALITY_TOLERANCE = 1e-9
# Stands in for the margin where a function is undefined, since SLSQP needs finite numbers.
WORST_MARGIN = -1e30

# An error message lists at most this many rules that clash.
MAX_LISTED = 30


class ConeRows(NamedTuple):
    """A semidefinite matrix as ``b - A @ x``, and the ``identity``, in Clarabel's triangle form."""

    A: sparse.csr_array
    b: np.ndarray
    identity: np.ndarray


class DeepestPoint(NamedTuple):
    """The ``point`` whose smallest margin is largest, and that margin, its ``depth``, up to 1."""

    point: np.ndarray
    depth: float


class _Lifted(NamedTuple):
    """``A @ v <= b``, with equality where ``equal``. The rows in ``has_margin`` count for depth."""

    A: sparse.csr_array
    b: np.ndarray
    equal: np.ndarray
    has_margin: np.ndarray


def unit_rows(A: Any, b: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
    """Scale each row of ``A @ x <= b`` to unit length."""
    A = sparse.csr_array(A)
    lengths = np.sqrt(A.power(2).sum(axis=1))
    lengths[lengths == 0] = 1.0
    return sparse.diags_array(1 / lengths).tocsr() @ A, b / lengths


def linear_program(cost: np.ndarray, A: Any, b: np.ndarray, equal: np.ndarray, **rest: Any) -> Any:
    """Minimise ``cost @ x`` over ``A @ x <= b``, with equality where ``equal``, by HiGHS."""
    options = {"primal_feasibility_tolerance": LINEAR_TOLERANCE}
    rest = {"bounds": (None, None), "options": options} | rest
    return optimize.linprog(cost, A[~equal], b[~equal], A[equal], b[equal], **rest)


def padded(matrix: Any, width: int) -> sparse.csr_array:
    """Append zero columns, up to ``width``."""
    matrix = sparse.csr_array(matrix)
    return sparse.csr_array((matrix.data, matrix.indices, matrix.indptr), (matrix.shape[0], width))


def cone_rows(rule: Semidefinite) -> ConeRows:
    """Write the rule on one triangle, whose weights keep the inner product of matrices."""
    k = len(rule.constant)
    i, j = np.tril_indices(k)
    weight = np.where(i == j, 1.0, np.sqrt(2))
    A = -sparse.diags_array(weight) @ rule.entries[i * k + j]
    return ConeRows(A.tocsr(), weight * rule.constant[i, j], (i == j).astype(float))


def cone_program(P: Any, cost: np.ndarray, blocks: list[tuple[Any, np.ndarray, Any]]) -> Any:
    """Minimise ``x' P x / 2 + cost' x`` with ``b - A @ x`` in the cone of each block."""
    blocks = [(A, b, cone) for A, b, cone in blocks if len(b)]
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.chordal_decomposition_enable = False
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = CONE_TOLERANCE
    return clarabel.DefaultSolver(
        sparse.triu(padded(P, len(cost)).T @ sparse.eye_array(P.shape[0], len(cost)), format="csc"),
        cost,
        sparse.vstack([padded(A, len(cost)) for A, _, _ in blocks], format="csc"),
        np.concatenate([b for _, b, _ in blocks]),
        [cone for _, _, cone in blocks],
        settings,
    ).solve()


def _lifted(rules: ConstraintSet) -> _Lifted:
    """Write the rows and balls as rows on x, followed by ``a >= abs(x)`` if there are balls."""
    A, b = unit_rows(rules.A, rules.b)
    has_margin = ~rules.equal & (np.diff(A.indptr) > 0)
    balls = [rule for rule in rules.curved if isinstance(rule, Ball)]
    if not balls:
        return _Lifted(A, b, rules.equal, has_margin)
    eye = sparse.eye_array(rules.size)
    sums = sparse.csr_array([rule.weights / rule.radius for rule in balls])
    return _Lifted(
        sparse.block_array([[A, None], [eye, -eye], [-eye, -eye], [None, sums]], format="csr"),
        np.r_[b, np.zeros(2 * rules.size), np.ones(len(balls))],
        np.r_[rules.equal, np.zeros(2 * rules.size + len(balls), bool)],
        np.r_[has_margin, np.zeros(2 * rules.size, bool), np.ones(len(balls), bool)],
    )


def _deepest_conic(rules: ConstraintSet) -> DeepestPoint:
    """Maximise the depth, as one more variable, under all but the nonlinear rules."""
    A, b, equal, has_margin = _lifted(rules)
    size = A.shape[1] + 1
    depth_row = np.eye(1, size, size - 1)

    def with_depth(matrix: Any, column: np.ndarray) -> sparse.csr_array:
        columns = [padded(matrix, size - 1), column[:, None].astype(float)]
        return sparse.hstack(columns, format="csr")

    A = with_depth(A, has_margin)
    blocks = [
        (A[equal], b[equal], clarabel.ZeroConeT(int(equal.sum()))),
        (A[~equal], b[~equal], clarabel.NonnegativeConeT(int((~equal).sum()))),
        (depth_row, np.ones(1), clarabel.NonnegativeConeT(1)),
    ]
    for rule in rules.curved:
        if isinstance(rule, Semidefinite):
            rows = cone_rows(rule)
            cone = clarabel.PSDTriangleConeT(len(rule.constant))
            blocks.append((with_depth(rows.A, rows.identity), rows.b, cone))
    result = cone_program(sparse.csr_array((size, size)), -depth_row.ravel(), blocks)
    depth = result.x[-1] if "Solved" in str(result.status) else -np.inf
    return DeepestPoint(np.array(result.x[: rules.size]), depth)


def _deepest_nonlinear(rules: ConstraintSet, start: np.ndarray) -> DeepestPoint:
    """Search by SLSQP, from ``start`` and then from random points at several scales."""
    A, b = unit_rows(rules.A, rules.b)
    A = A.toarray()
    equal = rules.equal
    general = [rule for rule in rules.curved if isinstance(rule, Nonlinear)]
    others = [rule for rule in rules.curved if not isinstance(rule, Nonlinear)]

    def margins(x: np.ndarray) -> np.ndarray:
        parts = [(b - A @ x)[~equal & A.any(1)], [rule.margin(x) for rule in others], [1.0]]
        parts += [-rule.values(x) for rule in general if not rule.equality]
        return np.maximum(np.concatenate(parts), WORST_MARGIN)

    def residuals(x: np.ndarray) -> np.ndarray:
        parts = [rule.values(x) for rule in general if rule.equality]
        return np.concatenate([(b - A @ x)[equal], *parts])

    # The search is over v, which is x followed by the depth.
    conditions = [{"type": "ineq", "fun": lambda v: margins(v[:-1]) - v[-1]}]
    if len(residuals(start)):
        conditions.append({"type": "eq", "fun": lambda v: residuals(v[:-1])})
    rng = np.random.default_rng(0)
    best = DeepestPoint(start, -np.inf)
    for spread in START_SPREADS:
        x = start + spread * rng.normal(size=len(start))
        x = optimize.minimize(
            lambda v: -v[-1],
            np.append(x, margins(x).min()),
            method="SLSQP",
            constraints=conditions,
            options=SEARCH_OPTIONS,
        ).x[:-1]
        meets_equalities = np.abs(residuals(x)).max(initial=0) < EQUALITY_TOLERANCE
        if meets_equalities and (depth := margins(x).min()) > best.depth:
            best = DeepestPoint(x, depth)
        if best.depth > 0:
            break
    return best


def deepest_point(rules: ConstraintSet) -> DeepestPoint:
    """Find the point that is furthest inside. Under nonlinear rules, any point inside will do."""
    conic = _deepest_conic(rules)
    if conic.depth > -HOPELESS_DEPTH and any(isinstance(rule, Nonlinear) for rule in rules.curved):
        return _deepest_nonlinear(rules, conic.point)
    return conic


def find_point(rules: ConstraintSet) -> np.ndarray | None:
    """Return a point of the set, at or near zero where that is easy; None if there is none."""
    x = np.clip(0.0, *rules.box)
    if not len(rules) or (rules.margins(x) >= 0).all():
        return x
    if rules.is_box:
        return x if rules.contains(x) else None
    columns = np.flatnonzero(rules.involved)
    units = rules.units[columns]
    scaled = rules.restrict(columns).in_units(units)
    if all(isinstance(rule, Ball) for rule in rules.curved):
        A, b, equal, _ = _lifted(scaled)
        point = linear_program(np.zeros(A.shape[1]), A, b, equal).x
    else:
        point, depth = deepest_point(scaled)
        point = point if depth > -EMPTY_DEPTH else None
    if point is None:
        return None
    x[columns] = units * point[: len(columns)]
    return x


def _clash(rules: ConstraintSet, kept: list[int], candidates: list[int]) -> list[int]:
    """Return candidates that clash with ``kept``, none of them spare (Junker's QuickXplain)."""
    if kept and find_point(rules.subset(kept)) is None:
        return []
    if len(candidates) == 1:
        return candidates
    first, second = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
    from_second = _clash(rules, kept + first, second)
    return _clash(rules, kept + from_second, first) + from_second


def require_point(rules: ConstraintSet) -> np.ndarray:
    """Return a point of the set, or raise an `InfeasibleError` that names the clashing rules."""
    point = find_point(rules)
    if point is not None:
        return point
    # Crossed bounds are the smallest clash there can be, so rows with few terms go first.
    terms = np.r_[np.diff(rules.A.indptr), np.full(len(rules.curved), rules.size + 1)]
    candidates = np.argsort(terms, kind="stable").tolist()
    group = rules.subset(sorted(_clash(rules, [], candidates)))
    lines = [
        label if label == source else f"{label}  (from {source})"
        for label, source in zip(group.labels, group.sources, strict=True)
    ] + [rule.label for rule in group.curved]
    if len(lines) > MAX_LISTED:
        lines = [*lines[:MAX_LISTED], f"and {len(lines) - MAX_LISTED} more"]
    opening = "No coefficients" if group.convex else "A search found no coefficients that"
    raise InfeasibleError(
        f"{opening} satisfy these rules together; drop or relax one of them:\n  "
        + "\n  ".join(lines),
        group.all_labels,
    )


def is_bounded(rules: ConstraintSet, columns: np.ndarray | None = None) -> bool:
    """Say whether the rows and balls keep ``columns`` (by default all) within finite bounds."""
    wanted = np.ones(rules.size, bool) if columns is None else columns
    held = np.isfinite(rules.box).all(axis=0)
    for rule in rules.curved:
        if isinstance(rule, Ball):
            held[rule.columns] = True
    if not (wanted & ~held).any():
        return True
    if not rules.involved[wanted].all() or rules.is_box:
        return False
    free = np.flatnonzero(rules.involved & ~held)
    A, zeros = unit_rows(rules.A[:, free] @ sparse.diags_array(rules.units[free]), 0 * rules.b)
    # A direction of escape exists if a generic linear function can grow or fall along one.
    cost = np.random.default_rng(0).normal(size=len(free)) * wanted[free]
    least = min(
        linear_program(sign * cost, A, zeros, rules.equal, bounds=(-1, 1)).fun for sign in (1, -1)
    )
    return least > -ESCAPE_TOLERANCE
