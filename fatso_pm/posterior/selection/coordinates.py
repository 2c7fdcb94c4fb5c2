"""Sort a problem's terms by what its rules allow, and give each its coordinates.

An *optional* term may be zero: it has no rules, or only a cone of its own. A *kept* term stays in,
since a rule ties it to another coefficient or keeps it from zero.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components

from fatso_pm.constraints.feasibility import deepest_point
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.errors import listing
from fatso_pm.problem import Problem
from fatso_pm.transforms.hull import check_size, make_block

MAX_TERM = 500  # columns; a larger term's coordinates would take too many sweeps to move
# An entry of a rule is rounding below this share of the terms that cancelled in it.
CANCELLED = 1e-12


class _Piece(NamedTuple):
    """Coordinates ``y`` that give ``theta[columns] = basis @ y``, with their rules and a start."""

    columns: np.ndarray
    basis: np.ndarray
    A: np.ndarray
    h: np.ndarray
    equalities: int
    start: np.ndarray


@dataclass(frozen=True, eq=False)
class Coordinates:
    """Coordinates in which a term's length is its size: optional terms, kept ones, the unpenalised.

    Attributes
    ----------
    to_x, from_x
        The map to the standardised coefficients, and one that undoes it.
    dimensions, optional
        The number of coordinates of each term, and how many of the terms are optional.
    rules, rule_starts
        The rules, and where those of each optional term start. The others come after them.
    start
        A point inside all rules, where an optional term with rules has a unit vector.
    lost_dimensions
        How many dimensions equalities take from the kept terms.
    kept_by
        For the first coefficient of each kept term, the rules that keep it in.
    """

    to_x: sparse.csc_array
    from_x: sparse.csr_array
    dimensions: np.ndarray
    optional: int
    rules: ConstraintSet
    rule_starts: np.ndarray
    start: np.ndarray
    lost_dimensions: int
    kept_by: dict[int, str]

    @property
    def starts(self) -> np.ndarray:
        """Where each term's coordinates start, and then where the unpenalised ones do."""
        return np.r_[0, np.cumsum(self.dimensions)]


def _plain_maps(problem: Problem) -> tuple[sparse.csr_array, sparse.csr_array, np.ndarray]:
    """Return the map from the prior's coordinates to ``x``, its inverse, and their groups."""
    multipliers = np.where(problem.penalised, problem.to_prior, 1.0)
    to_x, from_x = sparse.diags_array(1 / multipliers), sparse.diags_array(multipliers)
    if (groups := problem.groups) is None:
        return to_x.tocsr(), from_x.tocsr(), np.arange(problem.size)
    return (groups.inverse @ to_x).tocsr(), (from_x @ groups.root).tocsr(), groups.of_coefficient


def _on_prior_scale(rules: ConstraintSet, to_x: sparse.csr_array) -> ConstraintSet:
    A = rules.A @ to_x
    A = A.multiply(abs(A) > CANCELLED * (abs(rules.A) @ abs(to_x))).tocsr()
    A.eliminate_zeros()
    return replace(rules, A=A).subset(np.flatnonzero(np.diff(A.indptr)))


def _components(rules: ConstraintSet, group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the sets that rules and terms tie together, for each rule and each coordinate."""
    members = sparse.csr_array((np.ones(len(group)), (np.arange(len(group)), group)))
    links = abs(rules.A) @ members
    _, numbers = connected_components(sparse.block_array([[None, links], [links.T, None]]))
    return numbers[: len(rules.b)], numbers[len(rules.b) :][group]


def _inside(G: np.ndarray, h: np.ndarray) -> np.ndarray:
    if not len(h):
        return np.zeros(G.shape[1])
    return deepest_point(ConstraintSet.between(G, -np.inf, h, [""] * len(h), "")).point


def _free(columns: np.ndarray) -> _Piece:
    d = len(columns)
    return _Piece(columns, np.eye(d), np.zeros((0, d)), np.zeros(0), 0, np.zeros(d))


def _signed(columns: np.ndarray, lower: float, upper: float) -> _Piece:
    """Return one coordinate that a sign holds, turned so that it is positive."""
    if lower == upper:
        return _free(columns[:0])
    basis = np.array([[1.0 if lower == 0 else -1.0]])
    return _Piece(columns, basis, -np.ones((1, 1)), np.zeros(1), 0, np.ones(1))


def _cone(columns: np.ndarray, rules: ConstraintSet) -> _Piece:
    """Return an optional term in its own dimension, without its equalities."""
    block = make_block(columns, rules, np.ones(len(columns)))
    start = _inside(block.G, block.h)
    start /= np.linalg.norm(start) or 1.0
    return _Piece(columns, block.basis, block.G, np.zeros(len(block.h)), 0, start)


def _tied(columns: np.ndarray, rules: ConstraintSet, units: np.ndarray) -> _Piece:
    """Return coordinates that stay as they are, so that each term has its own."""
    block = make_block(columns, rules, units)
    equalities = linalg.null_space((block.basis / units[:, None]).T).T / units
    G = block.G @ block.basis.T / units**2
    A, h = np.r_[equalities, G], np.r_[equalities @ block.origin, block.h + G @ block.origin]
    start = block.origin + block.basis @ _inside(block.G, block.h)
    return _Piece(columns, np.eye(len(columns)), A, h, len(equalities), start)


def _require_cone(rules: ConstraintSet, name: str) -> None:
    if bounds := [label for label, end in zip(rules.labels, rules.b, strict=True) if end]:
        raise ValueError(
            f"select() cannot hold {listing(bounds, 3)}: it would change the prior probability "
            f"that {name!r} is included. Keep only signs, orders and shapes there, list the term "
            "under `unpenalized`, or use sample()."
        )


def _require_small_terms(problem: Problem, group: np.ndarray) -> None:
    sizes = np.bincount(group)[group[problem.leading]]
    if sizes.max() > MAX_TERM:
        raise ValueError(
            f"{problem.size_names[sizes.argmax()]!r} has {sizes.max():,} columns, and select() is "
            f"limited to {MAX_TERM} in a term. Use find_map() or sample()."
        )


def make_coordinates(problem: Problem, rules: ConstraintSet, spread: float) -> Coordinates:
    """Return the coordinates under linear rules on ``b``; ``spread`` is a typical size of ``x``."""
    to_x, from_x, group = _plain_maps(problem)
    _require_small_terms(problem, group)
    rules = _on_prior_scale(problem.scaling.rules_from_user(rules), to_x)
    of_rule, of_coordinate = _components(rules, group)
    names = dict(zip(problem.leading.tolist(), problem.size_names, strict=True))
    units = spread * np.sqrt((from_x**2).sum(axis=1))
    lower, upper = rules.box
    optional: list[_Piece] = []
    tied: list[_Piece] = []
    kept_by: dict[int, str] = {}
    order = np.argsort(of_coordinate, kind="stable")
    for columns in np.split(order, np.flatnonzero(np.diff(of_coordinate[order])) + 1):
        first = int(columns[0])
        is_one_term = problem.penalised[first] and not np.ptp(group[columns])
        if not rules.involved[columns].any():
            (optional if is_one_term else tied).append(_free(columns))
            continue
        if (
            is_one_term
            and len(columns) == 1
            and {lower[first], upper[first]} <= {0, -np.inf, np.inf}
        ):
            optional.append(_signed(columns, lower[first], upper[first]))
            continue
        own = rules.subset(np.flatnonzero(of_rule == of_coordinate[first])).restrict(columns)
        check_size(own)
        if is_one_term and own.contains(np.zeros(len(columns))):
            _require_cone(own, names[first])
            optional.append(_cone(columns, own))
        else:
            tied.append(_tied(columns, own, units[columns]))
            sources = "; ".join(dict.fromkeys(own.sources))
            kept_by |= {j: sources for j in columns.tolist() if j in names}
    # Terms of one dimension are neighbours, so that a sweep can use their normaliser again.
    optional = sorted((p for p in optional if p.basis.size), key=lambda p: len(p.start))
    return _joined(problem, to_x, from_x, group, optional, tied, kept_by)


def _block_diagonal(blocks: list[np.ndarray]) -> sparse.csc_array:
    first, *others = blocks  # with one sparse array among them, SciPy returns one too
    return sparse.block_diag([sparse.coo_array(first), *others], format="csc")


def _joined(
    problem: Problem,
    to_x: sparse.csr_array,
    from_x: sparse.csr_array,
    group: np.ndarray,
    optional: list[_Piece],
    tied: list[_Piece],
    kept_by: dict[int, str],
) -> Coordinates:
    """Put the pieces together, with the coordinates of the tied ones sorted by term."""
    pieces = [*optional, *tied]
    if not pieces:
        raise ValueError("The rules fix every coefficient at zero, so there is nothing to select.")
    others = np.concatenate([np.zeros(0, int), *(piece.columns for piece in tied)])
    by_term = np.lexsort((group[others], ~problem.penalised[others]))
    dimensions = [len(piece.start) for piece in optional]
    order = np.r_[np.arange(sum(dimensions)), sum(dimensions) + by_term].astype(int)
    kept = others[problem.penalised[others]]
    dimensions += np.unique(group[kept], return_counts=True)[1].tolist()

    columns = np.concatenate([piece.columns for piece in pieces])
    basis = _block_diagonal([piece.basis for piece in pieces])[:, order]
    A = _block_diagonal([piece.A for piece in pieces])[:, order].tocsr()
    A.eliminate_zeros()
    h = np.concatenate([piece.h for piece in pieces])
    equal = np.concatenate([np.arange(len(piece.h)) < piece.equalities for piece in pieces])
    lost = 0
    for piece in (piece for piece in tied if piece.equalities):
        equalities, penalised = piece.A[: piece.equalities], problem.penalised[piece.columns]
        absorbed = equalities[:, ~penalised]
        lost += piece.equalities - (np.linalg.matrix_rank(absorbed) if absorbed.size else 0)
    return Coordinates(
        to_x=(to_x[:, columns] @ basis).tocsc(),
        from_x=(basis.T @ from_x[columns]).tocsr(),
        dimensions=np.array(dimensions, int),
        optional=len(optional),
        rules=ConstraintSet(A, h, equal, [""] * len(h), [""] * len(h)),
        rule_starts=np.cumsum([0, *(len(piece.h) for piece in optional)]),
        start=np.concatenate([piece.start for piece in pieces])[order],
        lost_dimensions=int(lost),
        kept_by=kept_by,
    )
