"""Tell the faces of a polyhedron ``G @ y <= h`` from its redundant rows. Rows have unit length.

A row is a face if it has a witness: a point on its plane that is strictly inside all other rows.
A cheap search finds most witnesses, and a linear program settles each row that is left.
See docs/mathematics.md, "The chart".
"""

from collections.abc import Iterator

import numpy as np

from fatso_pm.constraints.feasibility import linear_program

# The softened projection factors a matrix of up to this order at every gradient.
MAX_FACES = 1000
# Up to this many rows, a linear program for each costs little.
FEW_ROWS = 25
# With more rows than this to a dimension, enough may be spare to repay those programs.
MANY_ROWS_PER_DIMENSION = 4
# Unit rows that agree to this many decimals point the same way, but for rounding.
DIRECTION_DECIMALS = 12
# A row that cuts off less than this share of the range of abs(h) above its own cuts off rounding.
REDUNDANCY_TOLERANCE = 1e-12

# A rough centre will do, so Newton's method stops after a few steps inside the set.
MAX_CENTRING_STEPS = 30
STEPS_INSIDE = 3
# A step uses up at most this share of any slack, as in interior-point methods.
STEP_TO_BOUNDARY = 0.9
# An eigenvalue below this share of the largest is rounding: no row bounds that direction.
RANK_TOLERANCE = 1e-14
# Keeps the division by a row's length finite, and changes no length that means anything.
LEAST_LENGTH = 1e-300

# A witness must clear every other row by this share of the set's width, which is above rounding.
CLEARANCE = 1e-9
# Stepping a little past a broken row ends inside it, not on it.
OVERSHOOT = 1.3
# One step goes at most this many times its row's distance from the centre. A row that only a
# remote point could vouch for is left to the linear program.
LONGEST_SLIDE = 10
# 1 - cos**2 is rounding below this, and parallel rows must not divide by 0.
LEAST_SQUARED_SINE = 1e-16
# The steps that a search may take, and the rows that search at once, which bounds the memory.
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
    return rows > dimension and (rows <= FEW_ROWS or rows > MANY_ROWS_PER_DIMENSION * dimension)


def _distinct(G: np.ndarray, h: np.ndarray) -> np.ndarray:
    """Return the positions of the tightest row in each direction."""
    order = np.argsort(h, kind="stable")
    directions = G[order].round(DIRECTION_DECIMALS) + 0.0  # adding 0.0 turns -0.0 into 0.0
    _, first = np.unique(directions, axis=0, return_index=True)
    return np.sort(order[first])


def _centred(G: np.ndarray, h: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Change coordinates so that the set is roughly a ball about zero.

    Newton's method seeks the point with the largest product of slacks, from outside if need be.
    """
    slack = np.maximum(h, np.abs(h).mean() or 1.0)
    steps_inside = 0
    for _ in range(MAX_CENTRING_STEPS):
        # In the coordinates of this step, the Hessian of -sum(log(slack)) is the identity.
        scaled = G / slack[:, None]
        values, axes = np.linalg.eigh(scaled.T @ scaled)
        kept = values > RANK_TOLERANCE * values[-1]
        G = G @ (axes[:, kept] / np.sqrt(values[kept]))
        # h holds the true slacks at the current point, and `slack` their positive stand-ins.
        mismatch = h - slack
        move = G @ ((mismatch / slack - 1) / slack @ G)
        change = mismatch - move
        length = 1 / max(1.0, (-change / slack).max() / STEP_TO_BOUNDARY)
        h = h - length * move
        slack = slack + length * change
        if (h > 0).all():
            steps_inside += 1
        if steps_inside == STEPS_INSIDE:
            break
    lengths = np.maximum(np.linalg.norm(G, axis=1), LEAST_LENGTH)
    return G / lengths[:, None], h / lengths


def _witnessed(G: np.ndarray, h: np.ndarray) -> Iterator[np.ndarray]:
    """Yield batches of rows that are surely faces: a point on each is inside all the others.

    Each point starts at the foot of its row, and slides along it past the row that it breaks most.
    """
    G, h = _centred(G, h)
    if not (h > 0).all():
        return
    for start in range(0, len(h), WITNESS_BATCH):
        rows = np.arange(start, min(start + WITNESS_BATCH, len(h)))
        cosines = G[rows] @ G.T
        sines = np.sqrt(np.maximum(1 - cosines**2, LEAST_SQUARED_SINE))
        slacks = h - h[rows, None] * cosines
        slacks[np.arange(len(rows)), rows] = np.inf
        for _ in range(WITNESS_STEPS):
            found = slacks.min(axis=1) > CLEARANCE * np.maximum(h[rows], 1.0)
            yield rows[found]
            rows, cosines, sines, slacks = (v[~found] for v in (rows, cosines, sines, slacks))
            if not len(rows):
                break
            worst = (slacks / sines).argmin(axis=1)
            pairs = np.arange(len(rows)), worst
            # The unit vector, within each row's plane, that points straight at its worst row.
            along = (G[worst] - cosines[pairs][:, None] * G[rows]) / sines[pairs][:, None]
            distance = OVERSHOOT * np.minimum(slacks[pairs] / sines[pairs], 0)
            slacks -= (np.maximum(distance, -LONGEST_SLIDE * h[rows])[:, None] * along) @ G.T


def sure_faces(G: np.ndarray, h: np.ndarray) -> np.ndarray:
    """Mark rows that are faces, without a linear program; refuse as soon as there are too many."""
    sure = np.zeros(len(h), bool)
    distinct = _distinct(G, h)
    if len(distinct) > FEW_ROWS:
        for rows in _witnessed(G[distinct], h[distinct]):
            sure[distinct[rows]] = True
            require_few_faces(int(sure.sum()), G.shape[1])
    return sure


def _cuts(G: np.ndarray, h: np.ndarray, keep: np.ndarray, i: int) -> bool:
    """Say whether the other rows in ``keep`` allow a point that breaks row ``i``."""
    rows = np.flatnonzero(keep)
    relaxed = h.copy()
    relaxed[i] += 1.0 + abs(h[i])  # relaxed rather than dropped, so that the program is bounded
    least = linear_program(-G[i], G[rows], relaxed[rows], np.zeros(len(rows), bool)).fun
    rounding = REDUNDANCY_TOLERANCE * (np.abs(h).max() - abs(h[i]))
    # If the solver fails, keeping the row is the safe choice.
    return least is None or -least > h[i] + rounding


def irredundant(G: np.ndarray, h: np.ndarray) -> np.ndarray:
    """Mark the rows to keep, and refuse a polyhedron with too many."""
    dimension = G.shape[1]
    keep = np.zeros(len(h), bool)
    keep[_distinct(G, h)] = True
    if worth_pruning(int(keep.sum()), dimension):
        sure = sure_faces(G, h)
        for i in np.flatnonzero(keep & ~sure):
            keep[i] = sure[i] = _cuts(G, h, keep, int(i))
            require_few_faces(int(sure.sum()), dimension)
    require_few_faces(int(keep.sum()), dimension)
    return keep
