"""Build the `Groups` of a design: make each term's columns orthogonal, with unit variance.

See docs/mathematics.md, "Whole terms".
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from fatso_pm.design.grouping import Grouping
from fatso_pm.design.groups import Groups
from fatso_pm.design.matrix import Matrix

MAX_COLUMNS = 5000  # in one group, whose covariance is dense
# A covariance matrix, in which rounding leaves about 1e-14, vouches for a combination of columns of
# unit variance only above this variance.
DEPENDENT = 1e-11
# From the rows, a combination of unit length is zero but for rounding below the first sd. Below the
# second it is real, but its variance is lost in the solvers' Gram matrix.
EXACT, FAINT = 1e-12, 1e-7
# An interaction's coefficient on a term that it contains is rounding below this.
ORTHOGONAL = 1e-13


class _Block(NamedTuple):
    """One group's coordinates.

    Attributes
    ----------
    columns, support
        The positions of its own columns, and of those with the terms that it contains in front.
    root
        Takes its own ``x`` to its ``theta``, where no interaction contains it.
    directions
        Its columns of the inverse map, on the ``support``. Beyond the first ``rank``, they change
        no training row's fit.
    too_faint
        Whether some of those do change it, but by too little for the solvers to follow.
    """

    columns: np.ndarray
    support: np.ndarray
    root: np.ndarray
    directions: np.ndarray
    rank: int
    too_faint: bool = False


class _Design:
    """The standardised columns' covariances, and their values in every cell of a term."""

    def __init__(self, matrix: Matrix, mass: np.ndarray, varies: bool, terms: list) -> None:
        self.matrix = matrix
        self.shares = mass / mass.sum()
        self.means = matrix.transpose_times(self.shares) * varies
        self.terms = terms
        self.varies = varies

    def covariance(self, columns: np.ndarray) -> np.ndarray:
        means = self.means[columns]
        return self.matrix.gram(columns, columns, self.shares) - np.outer(means, means)

    def fits(self, columns: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return what each direction adds to each row, weighted so that its length is its sd."""
        steps = (np.bincount(columns, each, self.matrix.size) for each in directions.T)
        fits = [self.matrix.times(step) - self.means @ step for step in steps]
        return np.transpose(fits * np.sqrt(self.shares))

    def covariances_with(self, columns: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return ``covariance(columns) @ directions`` from the rows, which keeps more digits."""
        fits = self.fits(columns, directions).T * np.sqrt(self.shares)
        products = [self.matrix.transpose_times(fit) - self.means * fit.sum() for fit in fits]
        return np.transpose(products)[columns]

    def level(self) -> tuple[int, _Block] | None:
        """Return the term that stands in for an absent intercept, and its constant direction."""
        for number, term in enumerate(self.terms):
            if term.spans_intercept and not self.varies:
                columns = np.array(term.columns)
                constant = 1 / self.matrix.standardised(term.blocks[0].scale, columns)[:, None]
                return number, _Block(columns, columns, np.zeros(0), constant, 1)
        return None

    def cells(self, term: int, columns: np.ndarray) -> np.ndarray:
        """Return the columns at each combination of the term's levels, seen in the data or not."""
        if not self.terms:
            return np.zeros((0, len(columns)))
        from fatso_pm.design.curves import at_cells  # formulaic is slow to import

        values = at_cells(self.terms, self.terms[term])[:, columns].toarray()
        return self.matrix.standardised(values, columns) - self.means[columns]


def _whiten(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Return a basis in which a covariance is the identity and then 0, its inverse and the rank."""
    d = len(covariance)
    factor, order, rank, _ = linalg.lapack.dpstrf(covariance, tol=DEPENDENT)
    rank *= covariance.diagonal().max() > DEPENDENT  # LAPACK takes any first pivot above 0
    triangle = np.eye(d)
    triangle[:rank] = np.triu(factor[:rank])
    basis = linalg.lapack.dtrtri(triangle)[0]
    return basis[np.argsort(order)], triangle[:, np.argsort(order)], rank


def _settle_unseen(directions: np.ndarray, rank: int, cells: np.ndarray) -> np.ndarray:
    """Choose the directions that the data cannot see, so that no coding changes a prediction.

    In the sum of squares over the ``cells``, they become orthogonal to the others, and as long as
    the typical one. So an empty cell is left at zero, with the prior of an ordinary cell.
    """
    seen, unseen = directions[:, :rank], directions[:, rank:]
    unseen = unseen @ np.linalg.inv(np.linalg.qr(unseen, "r"))  # this keeps rows of zeros exact
    values, axes = np.linalg.eigh((cells @ unseen).T @ (cells @ unseen))
    shown = values > DEPENDENT * values.max(initial=1.0)
    # What no cell shows either, such as the difference of two copies, has the coefficients' metric.
    hidden = unseen @ axes[:, ~shown]
    unseen = unseen @ axes[:, shown] / np.sqrt(values[shown])
    seen = seen - unseen @ ((cells @ unseen).T @ cells @ seen)
    seen = seen - hidden @ (hidden.T @ seen)
    typical = np.linalg.norm(cells @ seen) / np.sqrt(rank) if rank else 1.0
    return np.c_[seen, typical * unseen, hidden]


def _second_look(
    design: _Design, support: np.ndarray, directions: np.ndarray, rank: int, others: np.ndarray
) -> tuple[np.ndarray, int, bool]:
    """Ask the rows themselves about the directions that a covariance could not tell from none.

    Raw powers of a year have such directions. ``others`` are those of the contained terms, made
    orthonormal. Return the directions, the rank, and whether some are real but too faint to fit.
    """
    seen = np.c_[others, directions[:, :rank]]

    def apart(unseen: np.ndarray) -> np.ndarray:
        for _ in range(2):  # the second pass removes what rounding left of the first
            unseen = unseen - seen @ (seen.T @ design.covariances_with(support, unseen))
        return unseen

    unseen = directions[:, rank:]
    probe = unseen @ np.random.default_rng(0).normal(size=(unseen.shape[1], 1))
    if np.linalg.norm(design.fits(support, apart(probe))) <= EXACT * np.linalg.norm(probe):
        return directions, rank, False
    unseen = apart(unseen)
    _, sds, axes = np.linalg.svd(np.linalg.qr(design.fits(support, unseen), "r"))
    unseen, sds = unseen @ axes.T, np.pad(sds, (0, len(axes) - len(sds)))
    shares = sds / np.linalg.norm(unseen, axis=0)
    real = shares > FAINT
    directions = np.c_[directions[:, :rank], unseen[:, real] / sds[real], unseen[:, ~real]]
    return directions, rank + int(real.sum()), bool((shares[~real] > EXACT).any())


def _orthonormal(inner: list[_Block], before: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return orthonormal directions on the columns ``before`` that span the blocks' fits."""
    place = {j: i for i, j in enumerate(before)}
    seen = np.zeros((len(before), 0))
    for block in inner:
        own = np.zeros((len(before), block.rank))
        own[[place[j] for j in block.support]] = block.directions[:, : block.rank]
        seen = np.c_[seen, own]
    values, axes = np.linalg.eigh(seen.T @ covariance @ seen)
    kept = values > DEPENDENT * values.max(initial=1.0)
    return seen @ axes[:, kept] / np.sqrt(values[kept])


def _orthogonal_block(
    design: _Design, term: int, columns: np.ndarray, inner: list[_Block]
) -> _Block:
    """Whiten what the ``inner`` blocks, of the terms that it contains, leave of some columns."""
    before = np.concatenate([np.zeros(0, int), *(block.columns for block in inner)])
    support, m = np.r_[before, columns], len(before)
    covariance = design.covariance(support)
    others = _orthonormal(inner, before, covariance[:m, :m])
    explained = others @ (others.T @ covariance[:m, m:])
    explained[np.abs(explained) < ORTHOGONAL] = 0.0
    own, root, rank = _whiten(covariance[m:, m:] - covariance[m:, :m] @ explained)
    directions = np.r_[-explained @ own, own]
    if rank == len(columns):
        return _Block(columns, support, root, directions, rank)
    others = np.pad(others, [(0, len(columns)), (0, 0)])
    directions, rank, too_faint = _second_look(design, support, directions, rank, others)
    if rank < len(columns):
        directions = _settle_unseen(directions, rank, design.cells(term, support))
    return _Block(columns, support, np.linalg.inv(directions[m:]), directions, rank, too_faint)


def _assemble(size: int, pieces: list[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> Any:
    """Return a matrix with the given rows, columns and values, and else the identity's columns."""
    rest = np.setdiff1d(np.arange(size), np.concatenate([columns for _, columns, _ in pieces]))
    entries = [(rest, rest, np.ones(len(rest)))]
    for rows, columns, values in pieces:
        i, j = np.nonzero(values)
        entries.append((rows[i], columns[j], values[i, j]))
    rows, columns, values = map(np.concatenate, zip(*entries, strict=True))
    return sparse.coo_array((values, (rows, columns)), (size, size))


def _maps(size: int, blocks: list[_Block]) -> tuple[sparse.csr_array, sparse.csc_array]:
    """Return the root and its inverse. Contained terms come before their interactions."""
    inverse = _assemble(size, [(b.support, b.columns, b.directions) for b in blocks]).tocsc()
    pieces: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
    for block in blocks:
        before = block.support[: -len(block.columns)]
        values = block.root
        if len(before):
            # Back substitution, through the columns that are done.
            done = _assemble(size, pieces).tocsr()[before][:, before]
            values = np.r_[-(done @ block.directions[: len(before)]) @ block.root, block.root]
        pieces.append((block.support, block.columns, values))
    return _assemble(size, pieces).tocsr(), inverse


def _keeping(unpenalised: np.ndarray, root: Any, inverse: Any) -> tuple[Any, Any]:
    """Return the two maps with the coefficients themselves as the unpenalised coordinates."""
    mixed = np.flatnonzero(unpenalised & ((root != sparse.eye_array(len(unpenalised))).sum(1) > 0))
    if not len(mixed):
        return root, inverse
    others = sparse.diags_array(1.0 * ~np.isin(np.arange(len(unpenalised)), mixed))
    own = sparse.eye_array(len(unpenalised), format="csr")[mixed]
    # This gives the old coordinates from the new, at the unpenalised places.
    old = sparse.csr_array(np.linalg.inv(inverse[mixed][:, mixed].toarray()))
    old = old @ (own - inverse[mixed] @ others)
    inverse = others @ inverse @ (others + own.T @ old) + own.T @ own
    return (others @ root + own.T @ own).tocsr(), inverse.tocsc()


def _members(grouping: Grouping, penalised: np.ndarray) -> dict[int, np.ndarray]:
    """Return the penalised columns of each term that has several."""
    columns = np.flatnonzero(penalised)
    terms = grouping.of_column[columns]
    several = np.flatnonzero(np.bincount(terms) > 1).tolist()
    members = {term: columns[terms == term] for term in several}
    for term, own in members.items():
        if len(own) > MAX_COLUMNS:
            raise ValueError(
                f"{grouping.names[term]!r} has {len(own):,} columns, and a whole term is limited "
                f"to {MAX_COLUMNS:,}. Give the prior groups=None."
            )
    return members


def _orthogonal_blocks(
    design: _Design, grouping: Grouping, members: dict[int, np.ndarray], penalised: np.ndarray
) -> list[_Block]:
    """Return a block for each group, and for every other part of an interaction or its terms."""
    contains = grouping.contains
    linked = {*contains, *(term for terms in contains.values() for term in terms)}
    blocks: dict[int, list[_Block]] = {}
    level_term, constant = design.level() or (None, None)
    if constant:
        # Another factor's mean depends on its reference level, so it goes to that term.
        linked |= {term for term, each in enumerate(design.terms) if each.is_coded and each.labels}

    def turn(term: int) -> tuple[int, bool]:
        return len(contains.get(term, ())), term != level_term

    for term in sorted({*members, *linked}, key=turn):
        inner = [block for other in contains.get(term, ()) for block in blocks[other]]
        is_apart = level_term in blocks and level_term not in contains.get(term, ())
        if constant and is_apart and design.terms[term].is_coded:
            inner.append(constant)
        columns = grouping.columns(term)
        parts = [columns[penalised[columns]], columns[~penalised[columns]]]
        blocks[term] = [_orthogonal_block(design, term, part, inner) for part in parts if len(part)]
    return [block for of_term in blocks.values() for block in of_term]


def _require_distinct(blocks: list[_Block], grouping: Grouping, terms: list) -> None:
    for term in (grouping.of_column[block.columns[0]] for block in blocks if block.too_faint):
        # A spline's piece can all but miss the rows of a cell. It is then as good as empty there.
        if not (terms and terms[term].has_spline):
            raise ValueError(
                f"The columns of {grouping.names[term]!r} are so nearly dependent, on each other "
                "or on its main effects, that rounding would decide its fit. Centre a column "
                "before you take its powers or products, leave near copies out, or use groups=None."
            )


def make_groups(
    matrix: Matrix,
    mass: np.ndarray,
    grouping: Grouping,
    terms: list,
    penalised: np.ndarray,
    prior_per_x: np.ndarray,
    *,
    standardised: bool,
    varies: bool,
    strict: bool,
) -> Groups | None:
    """Return the groups of the penalised coefficients, or None if each stands alone anyway.

    Parameters
    ----------
    matrix, mass
        The columns, and the observations in each row.
    grouping, terms
        The terms; and those of the formula if they are the same ones, or else none.
    penalised, prior_per_x
        As in `Problem` and `Scaling`.
    standardised
        Whether a term's size is that of its share of the fit, or else of its coefficients.
    varies
        Whether that share is measured about its mean.
    strict
        Whether to refuse a term whose columns are all but dependent.

    Returns
    -------
    Groups or None
    """
    members = _members(grouping, penalised)
    if not penalised.any() or not (members or grouping.contains):
        return None
    multipliers = prior_per_x.copy()
    if standardised:
        design = _Design(matrix, mass, varies, terms)
        blocks = _orthogonal_blocks(design, grouping, members, penalised)
        if strict:
            _require_distinct(blocks, grouping, terms)
    else:
        blocks = []
        for columns in members.values():
            multipliers[columns] = prior_per_x[columns].max()
            shape = prior_per_x[columns] / multipliers[columns]
            blocks.append(_Block(columns, columns, np.diag(shape), np.diag(1 / shape), len(shape)))
    leader = np.arange(matrix.size)
    for block in blocks:
        if penalised[block.columns[0]]:
            leader[block.columns] = block.columns[0]
            multipliers[block.columns] *= np.sqrt(max(block.rank, 1))
    of_coefficient = np.unique(leader, return_inverse=True)[1]
    root, inverse = _keeping(~penalised, *_maps(matrix.size, blocks))
    root.sum_duplicates()  # or threads could race to sort them at first use
    inverse.sum_duplicates()
    reach = np.ones(matrix.size) if standardised else inverse.diagonal()
    return Groups(of_coefficient, root, inverse, multipliers, reach)
