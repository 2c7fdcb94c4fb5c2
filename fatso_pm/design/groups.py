"""Coordinates in which a term's size is a Euclidean length, whatever its coding.

See docs/mathematics.md, "Whole terms".
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from fatso_pm.design.grouping import Grouping
from fatso_pm.design.matrix import Matrix

MAX_COLUMNS = 5000  # in one group, whose covariance is dense
DENSE = 300  # up to so many coefficients, SciPy's overhead outweighs what sparse products save
# Columns of unit variance are dependent if a combination of them has less variance than this. It
# comes from a covariance matrix, in which rounding leaves about 1e-14.
DEPENDENT = 1e-11
# An interaction's coefficient on a term that it contains is rounding below this.
ORTHOGONAL = 1e-13
# A group's coordinates are zero below this share of their terms: a hundred times a solver's aim.
CANCELLED = 1e-9


@dataclass(frozen=True, eq=False)
class Groups:
    """The map ``theta = root @ x`` from standardised coefficients, and the groups of ``theta``.

    A prior applies to each group's size, ``u = multiplier * norm(theta[group])``.

    Attributes
    ----------
    of_coefficient
        The number of each coordinate's group. One that is unpenalised is a group of its own.
    root, inverse
        The map and its inverse. They mix only the columns of one term, and move an interaction's
        share of the terms that it contains to those. Unpenalised coordinates equal ``x``.
    multipliers
        For each coordinate, that of its group: the square root of its rank, on the prior's scale.
    reach
        How far a unit of each coordinate moves the fit. Only without standardisation is it not 1.
    """

    of_coefficient: np.ndarray
    root: sparse.csr_array
    inverse: sparse.csc_array
    multipliers: np.ndarray
    reach: np.ndarray

    @cached_property
    def dimensions(self) -> np.ndarray:
        """The number of coordinates in each group."""
        return np.bincount(self.of_coefficient)

    @cached_property
    def members(self) -> np.ndarray:
        """All coordinates, group after group."""
        return np.argsort(self.of_coefficient, kind="stable")

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each group starts among the `members`, and where the last one ends."""
        return np.r_[0, np.cumsum(self.dimensions)]

    @cached_property
    def first(self) -> np.ndarray:
        """The first coordinate of each group."""
        return self.members[self.starts[:-1]]

    @cached_property
    def is_plain(self) -> np.ndarray:
        """Mark the coefficients that stand alone, so that ``theta`` is ``x`` there."""
        unmixed = (np.diff(self.root.indptr) == 1) & (np.diff(self.inverse.indptr) == 1)
        alone = self.dimensions[self.of_coefficient] == 1
        return alone & unmixed & (self.root.diagonal() == 1)

    def lengths(self, theta: np.ndarray) -> np.ndarray:
        """Return the Euclidean length of each group of a vector."""
        return np.sqrt(np.bincount(self.of_coefficient, theta**2))

    def coordinates(self, x: np.ndarray) -> np.ndarray:
        """Return ``theta``. A main effect that only its interaction brings cancels to exact 0."""
        theta = self.root @ x
        cancels = self.lengths(theta) <= CANCELLED * self.lengths(self._pattern @ np.abs(x))
        return np.where(cancels[self.of_coefficient], 0.0, theta)

    def pull(self, gradient: np.ndarray) -> np.ndarray:
        """Rewrite a gradient in ``x`` as one in ``theta``."""
        return self._transposed_inverse @ gradient

    def directions(self, coordinates: np.ndarray, rows: np.ndarray) -> Any:
        """Return some columns and rows of the inverse, in the form whose products are faster."""
        if len(self.multipliers) <= DENSE:
            return self._dense_inverse[np.ix_(rows, coordinates)]
        return self.inverse[:, coordinates][rows]

    @cached_property
    def magnification(self) -> np.ndarray:
        """For each coordinate, about the factor by which `pull` magnifies a gradient's rounding."""
        return np.sqrt(np.maximum((self.inverse**2).sum(axis=0), 1.0))

    def spread(self, marks: np.ndarray) -> np.ndarray:
        """Mark every coordinate of the groups that have a marked one."""
        return (np.bincount(self.of_coefficient, marks) > 0)[self.of_coefficient]

    def moved_by(self, coefficients: np.ndarray) -> np.ndarray:
        """Mark the coordinates of the groups whose ``theta`` depends on the marked ``x``."""
        return self.spread(self._pattern @ coefficients > 0)

    def moving(self, coordinates: np.ndarray) -> np.ndarray:
        """Mark the ``x`` that depend on the marked coordinates of ``theta``."""
        return self._inverse_pattern @ coordinates > 0

    @cached_property
    def _transposed_inverse(self) -> sparse.csr_array:
        return self.inverse.T

    @cached_property
    def _dense_inverse(self) -> np.ndarray:
        return self.inverse.toarray()

    @cached_property
    def _pattern(self) -> sparse.csr_array:
        return abs(self.root)

    @cached_property
    def _inverse_pattern(self) -> sparse.csc_array:
        return abs(self.inverse)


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
    """

    columns: np.ndarray
    support: np.ndarray
    root: np.ndarray
    directions: np.ndarray
    rank: int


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
    seen, unseen = directions[:, :rank], np.linalg.qr(directions[:, rank:]).Q
    values, axes = np.linalg.eigh((cells @ unseen).T @ (cells @ unseen))
    shown = values > DEPENDENT * values.max(initial=1.0)
    # What no cell shows either, such as the difference of two copies, has the coefficients' metric.
    hidden = unseen @ axes[:, ~shown]
    unseen = unseen @ axes[:, shown] / np.sqrt(values[shown])
    seen = seen - unseen @ ((cells @ unseen).T @ cells @ seen)
    seen = seen - hidden @ (hidden.T @ seen)
    typical = np.linalg.norm(cells @ seen) / np.sqrt(rank) if rank else 1.0
    return np.c_[seen, typical * unseen, hidden]


def _orthogonal_block(
    design: _Design, term: int, columns: np.ndarray, inner: list[_Block]
) -> _Block:
    """Whiten what the ``inner`` blocks, of the terms that it contains, leave of some columns."""
    before = np.concatenate([np.zeros(0, int), *(block.columns for block in inner)])
    support, m = np.r_[before, columns], len(before)
    covariance = design.covariance(support)
    explained = np.zeros((m, len(columns)))
    left = covariance[m:, m:]
    if inner:
        place = {j: i for i, j in enumerate(before)}
        seen = np.zeros((m, 0))
        for block in inner:
            own = np.zeros((m, block.rank))
            own[[place[j] for j in block.support]] = block.directions[:, : block.rank]
            seen = np.c_[seen, own]
        among = np.linalg.pinv(seen.T @ covariance[:m, :m] @ seen, DEPENDENT, hermitian=True)
        explained = seen @ (among @ (seen.T @ covariance[:m, m:]))
        explained[np.abs(explained) < ORTHOGONAL] = 0.0
        left = left - covariance[m:, :m] @ explained
    own, root, rank = _whiten(left)
    if rank < len(columns):
        cells = design.cells(term, support)
        own = _settle_unseen(own, rank, cells[:, m:] - cells[:, :m] @ explained)
        root = np.linalg.inv(own)
    return _Block(columns, support, root, np.r_[-explained @ own, own], rank)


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
    reach = np.ones(matrix.size) if standardised else inverse.diagonal()
    return Groups(of_coefficient, root, inverse, multipliers, reach)
