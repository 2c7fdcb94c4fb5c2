"""Tell the faces of a polyhedron ``G @ y <= h`` from its redundant rows. Rows have unit length."""

from collections.abc import Iterator

import numpy as np

from fatso_pm.constraints.feasibility import linear_program

MAX_FACES = 1000
# Up to this many rows, a linear program for each costs little.
FEW_ROWS = 25
# A witness must clear every other row by this share of the set's width, which is above rounding.
CLEARANCE = 1e-9
# Stepping a little past a broken row ends inside it, not on it.
OVERSHOOT = 1.3
WITNESS_STEPS = 40
WITNESS_BATCH = 128


def require_few_faces(faces: int, dimension: int) -> None:
    """Refuse a polyhedron that is known to have at least ``faces`` faces, if that is too many."""
    if faces > max(MAX_FACES, dimension):
        raise ValueError(
            f"A posterior on a general polyhedron is limited to {MAX_FACES:,} faces; got at "
            f"least {faces:,}."
        )


def worth_pruning(rows: int, dimension: int) -> bool:
    """Say whether to seek spare rows. They do no harm, so savings must be cheap or large."""
    return rows > dimension and (rows <= FEW_ROWS or rows > 4 * dimension)


def _distinct(G: np.ndarray, h: np.ndarray) -> np.ndarray:
    """Return the positions of the tightest row in each direction."""
    order = np.argsort(h, kind="stable")
    return np.sort(order[np.unique(G[order].round(12) + 0.0, axis=0, return_index=True)[1]])


def _rounded(G: np.ndarray, h: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Change coordinates so that the set is roughly a ball about zero.

    Newton's method seeks the point with the largest product of slacks, from outside if need be.
    """
    slack = np.maximum(h, np.abs(h).mean() or 1.0)
    steps_inside = 0
    for _ in range(30):
        scaled, miss = G / slack[:, None], h - slack
        values, axes = np.linalg.eigh(scaled.T @ scaled)
        kept = values > 1e-14 * values[-1]
        G = G @ (axes[:, kept] / np.sqrt(values[kept]))
        move = G @ ((miss / slack - 1) / slack @ G)
        change = miss - move
        length = 1 / max(1.0, (-change / slack).max() / 0.9)
        h, slack = h - length * move, slack + length * change
        steps_inside += (h > 0).all()
        if steps_inside == 3:
            break
    lengths = np.maximum(np.linalg.norm(G, axis=1), 1e-300)
    return G / lengths[:, None], h / lengths


def _witnessed(G: np.ndarray, h: np.ndarray) -> Iterator[np.ndarray]:
    """Yield batches of rows that are surely faces: a point on each is inside all the others.

    Each point starts at the foot of its row, and slides along it past the row that it breaks most.
    """
    G, h = _rounded(G, h)
    if not (h > 0).all():
        return
    for start in range(0, len(h), WITNESS_BATCH):
        rows = np.arange(start, min(start + WITNESS_BATCH, len(h)))
        cosines = G[rows] @ G.T
        sines = np.sqrt(np.maximum(1 - cosines**2, 1e-16))
        slacks = h - h[rows, None] * cosines
        slacks[np.arange(len(rows)), rows] = np.inf
        for _ in range(WITNESS_STEPS):
            found = slacks.min(axis=1) > CLEARANCE * np.maximum(h[rows], 1.0)
            yield rows[found]
            rows, cosines, sines, slacks = (v[~found] for v in (rows, cosines, sines, slacks))
            if not len(rows):
                break
            worst = np.arange(len(rows)), (slacks / sines).argmin(axis=1)
            along = (G[worst[1]] - cosines[worst][:, None] * G[rows]) / sines[worst][:, None]
            distance = OVERSHOOT * np.minimum(slacks[worst] / sines[worst], 0)
            # A row that only a remote point could vouch for is left to the linear program.
            slacks -= (np.maximum(distance, -10 * h[rows])[:, None] * along) @ G.T


def sure_faces(G: np.ndarray, h: np.ndarray) -> np.ndarray:
    """Mark rows that are faces, without a linear program; refuse as soon as there are too many."""
    sure, distinct = np.zeros(len(h), bool), _distinct(G, h)
    if len(distinct) > FEW_ROWS:
        for rows in _witnessed(G[distinct], h[distinct]):
            sure[distinct[rows]] = True
            require_few_faces(int(sure.sum()), G.shape[1])
    return sure


def irredundant(G: np.ndarray, h: np.ndarray) -> np.ndarray:
    """Mark the rows to keep, and refuse a polyhedron with too many."""
    keep, dimension = np.zeros(len(h), bool), G.shape[1]
    keep[_distinct(G, h)] = True
    if worth_pruning(int(keep.sum()), dimension):
        sure = sure_faces(G, h)
        for i in np.flatnonzero(keep & ~sure):
            others, limit = np.flatnonzero(keep), h.copy()
            limit[i] += 1.0 + abs(h[i])
            least = linear_program(-G[i], G[others], limit[others], np.zeros(len(others), bool)).fun
            rounding = 1e-12 * (np.abs(h).max() - abs(h[i]))
            keep[i] = sure[i] = least is None or -least > h[i] + rounding
            require_few_faces(int(sure.sum()), dimension)
    require_few_faces(int(keep.sum()), dimension)
    return keep
