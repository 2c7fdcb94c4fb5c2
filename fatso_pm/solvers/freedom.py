"""What can still move at a solution: its face, degrees of freedom and flat directions."""

from typing import Any

import numpy as np
from scipy import linalg, sparse

from fatso_pm.penalty import Penalty
from fatso_pm.solvers.faces import ABOVE, TIGHT, Rows, build_face
from fatso_pm.solvers.polyhedral import Hinges, Solution


def face_basis(solution: Solution, tight: np.ndarray) -> sparse.csr_array:
    """Return columns that span the directions along which the rows ``tight`` stay tight."""
    x = solution.x.copy()
    state = np.where(tight, TIGHT, ABOVE)
    state[: len(x)][~tight[: len(x)] & (x < 0)] = -ABOVE
    return state_basis(solution.program.rows, state, x)


def state_basis(rows: Rows, state: np.ndarray, x: np.ndarray) -> sparse.csr_array:
    """Return columns that span the face of ``state``; this overwrites ``state`` and ``x``."""
    face = build_face(rows, state, x)
    moving, n = np.flatnonzero(face.group >= 0), len(face.free)
    groups = sparse.csc_array(
        (face.direction[moving], (moving, face.group[moving])), (len(x), n + len(face.basic))
    )
    return (groups[:, face.free] - groups[:, face.basic] @ sparse.csr_array(face.reduced)).tocsr()


def degrees_of_freedom(
    solution: Solution,
    penalty: Penalty,
    quadratic: Any,
    hinges: Hinges | None,
    stiffness: np.ndarray | None,
) -> float:
    """Return the trace of the derivative of the fitted values, which is taken on the face.

    ``hinges`` are the loss's own, and ``stiffness`` is a root of the Hessian of given priors.
    """
    x, tight = solution.x, solution.tight.copy()
    if hinges is not None:
        # A quantile fit follows exactly the observations that it passes through.
        whole = face_basis(solution, tight).shape[1]
        tight[-len(hinges.h) :] = False
        return float(face_basis(solution, tight).shape[1] - whole)
    basis = face_basis(solution, tight)
    used = np.flatnonzero(np.diff(basis.indptr))
    if not len(used):
        return 0.0
    diagonal, vectors, core = penalty.hessian(x)
    if solution.program.separable and stiffness is None and len(used) > quadratic.gram_limit:
        return _wide_freedom(quadratic, used, diagonal[used], vectors[used], core)
    basis, vectors = basis[used], basis.T @ vectors
    fit = basis.T @ quadratic.block(used, used) @ basis
    total = fit + (basis.T * diagonal[used]) @ basis + vectors @ core @ vectors.T
    if stiffness is not None:
        on_face = stiffness[:, used] @ basis
        total += on_face.T @ on_face
    if solution.bend is not None:
        total += basis.T @ solution.bend[np.ix_(used, used)] @ basis
    values, axes = np.linalg.eigh(total)
    kept = values > 1e-14 * len(values) * quadratic.curvature
    trace = float(((axes * (fit @ axes)).sum(0)[kept] / values[kept]).sum())
    return float(kept.sum()) if np.array_equal(fit, total) else trace


def _wide_freedom(
    quadratic: Any, used: np.ndarray, diagonal: np.ndarray, vectors: np.ndarray, core: np.ndarray
) -> float:
    """Take the trace through an n x n matrix, when more coefficients move than rows exist."""
    if not diagonal.any():
        return float(len(used))
    matrix, root = quadratic.matrix, np.sqrt(quadratic.weights)
    diagonal = np.maximum(diagonal, 1e-9 * diagonal.max())
    scaled = vectors / diagonal[:, None]
    kernel, low = np.zeros((len(root),) * 2), np.zeros((len(root), 2))
    for part in np.array_split(np.arange(len(used)), 1 + len(used) // 500):
        columns = root[:, None] * matrix.columns(used[part])
        kernel += columns / diagonal[part] @ columns.T
        low += columns @ scaled[part]
    kernel -= low @ np.linalg.solve(np.eye(2) + core @ vectors.T @ scaled, core) @ low.T
    values = np.maximum(linalg.eigvalsh(kernel), 0)
    return float((values / (1 + values)).sum())
