"""What can still move at a solution: its face, and the degrees of freedom on it.

See docs/mathematics.md, "Degrees of freedom".
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from fatso_pm.penalty import Penalty
from fatso_pm.solvers.faces import ABOVE, BELOW, TIGHT, Rows, build_face
from fatso_pm.solvers.polyhedral import Hinges, Program

# An eigenvalue of the Hessian below this share of the typical curvature, for each dimension, is 0.
NULL_EIGENVALUE = 1e-14
# The Woodbury identity needs a positive diagonal: at least this share of its largest entry.
LEAST_DIAGONAL = 1e-9
COLUMNS_AT_ONCE = 500


class FacePoint(NamedTuple):
    """A solution ``x`` of a program, and the program's rows that are ``tight`` there.

    Curved rules add ``curvature`` to the Hessian on that face.
    """

    program: Program
    x: np.ndarray
    tight: np.ndarray
    curvature: np.ndarray | None = None


def _face_basis(program: Program, x: np.ndarray, tight: np.ndarray) -> sparse.csr_array:
    """Return columns that span the directions along which the rows ``tight`` stay tight."""
    state = np.where(tight, TIGHT, ABOVE)
    state[: len(x)][~tight[: len(x)] & (x < 0)] = BELOW
    basis = state_basis(program.rows, state, x.copy())
    if (groups := program.penalty.groups) is None:
        return basis
    # A main effect that only its interaction brings is at its corner too.
    at_corner = program.penalty.kinked & ~groups.spread(groups.coordinates(x) != 0)
    brought = np.flatnonzero(at_corner & groups.moved_by(x != 0))
    if not len(brought) or not basis.shape[1]:
        return basis
    return sparse.csr_array(basis @ linalg.null_space((groups.root[brought] @ basis).toarray()))


def state_basis(rows: Rows, state: np.ndarray, x: np.ndarray) -> sparse.csr_array:
    """Return columns that span the face of ``state``; this overwrites ``state`` and ``x``."""
    face = build_face(rows, state, x)
    moving = np.flatnonzero(face.group >= 0)
    shape = len(x), len(face.free) + len(face.basic)
    groups = sparse.csc_array((face.direction[moving], (moving, face.group[moving])), shape)
    return (groups[:, face.free] - groups[:, face.basic] @ sparse.csr_array(face.reduced)).tocsr()


def interpolated_rows(point: FacePoint, hinges: Hinges) -> float:
    """Return the degrees of freedom under a hinge loss, whose rows are the program's last.

    Such a fit follows exactly the observations that it passes through, and ignores the rest.
    """
    program, x, tight, _ = point
    without_loss = tight.copy()
    without_loss[-len(hinges.h) :] = False
    free = _face_basis(program, x, without_loss).shape[1]
    return float(free - _face_basis(program, x, tight).shape[1])


def _penalty_on_face(penalty: Penalty, x: np.ndarray, basis: sparse.csr_array) -> np.ndarray:
    """Return the penalty's Hessian in the coordinates of a face's basis."""
    if (groups := penalty.groups) is None:
        diagonal, vectors, core = penalty.hessian(x)
        vectors = basis.T @ vectors
        return (basis.T * diagonal) @ basis + vectors @ core @ vectors.T
    theta = groups.coordinates(x)
    free = np.flatnonzero(groups.spread(theta != 0))
    rows = (groups.root[free] @ basis).toarray()
    return rows.T @ penalty.group_hessian(theta, free).toarray() @ rows


def degrees_of_freedom(
    point: FacePoint, penalty: Penalty, quadratic: Any, hessian_root: np.ndarray | None = None
) -> float:
    """Return ``trace(inv(H + P) H)`` on the face, for the Hessians of the loss and of the rest.

    ``hessian_root`` is a root of the Hessian of the priors that the user gave.
    """
    basis = _face_basis(point.program, point.x, point.tight)
    used = np.flatnonzero(np.diff(basis.indptr))
    if not len(used):
        return 0.0
    is_plain = point.program.separable and hessian_root is None and penalty.groups is None
    if is_plain and len(used) > quadratic.gram_limit:
        diagonal, vectors, core = penalty.hessian(point.x)
        return _wide_freedom(quadratic, used, diagonal[used], vectors[used], core)
    of_penalty = _penalty_on_face(penalty, point.x, basis)
    basis = basis[used]
    of_loss = basis.T @ quadratic.block(used, used) @ basis
    total = of_loss + of_penalty
    if hessian_root is not None:
        on_face = hessian_root[:, used] @ basis
        total += on_face.T @ on_face
    if point.curvature is not None:
        total += basis.T @ point.curvature[np.ix_(used, used)] @ basis
    values, axes = np.linalg.eigh(total)
    kept = values > NULL_EIGENVALUE * len(values) * quadratic.curvature
    if np.array_equal(of_loss, total):
        return float(kept.sum())  # the rank, as a whole number
    return float(((axes * (of_loss @ axes)).sum(0)[kept] / values[kept]).sum())


def _wide_freedom(
    quadratic: Any, used: np.ndarray, diagonal: np.ndarray, vectors: np.ndarray, core: np.ndarray
) -> float:
    """Take the trace through the n x n matrix ``X inv(P) X'``, when very many coefficients move."""
    if not diagonal.any():
        return float(len(used))
    root = np.sqrt(quadratic.weights)
    diagonal = np.maximum(diagonal, LEAST_DIAGONAL * diagonal.max())
    scaled = vectors / diagonal[:, None]
    kernel, low_rank = np.zeros((len(root),) * 2), np.zeros((len(root), 2))
    for part in np.array_split(np.arange(len(used)), 1 + len(used) // COLUMNS_AT_ONCE):
        columns = root[:, None] * quadratic.matrix.columns(used[part])
        kernel += columns / diagonal[part] @ columns.T
        low_rank += columns @ scaled[part]
    kernel -= low_rank @ np.linalg.solve(np.eye(2) + core @ vectors.T @ scaled, core) @ low_rank.T
    values = np.maximum(linalg.eigvalsh(kernel), 0)
    return float((values / (1 + values)).sum())
