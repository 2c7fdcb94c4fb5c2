"""Coordinates on a set's affine hull, in which what is left of the rules is simple.

See docs/mathematics.md, "The chart".
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from fatso_pm.constraints.curved import Nonlinear
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.transforms.hull import (
    LONG_CHAIN,
    Block,
    Chain,
    Group,
    as_chain,
    check_size,
    make_block,
    split,
)

# Singular values of unit rows below this are rounding left by the hull's basis.
RANK_TOLERANCE = 1e-9
# Unit rows whose inner product is this close to -1 are opposite, but for some fifty roundings.
OPPOSITE_TOLERANCE = 1e-14
# Unit rows become coordinates only if their least singular value is at least this, since inverting
# them costs the digits of its reciprocal.
LEAST_SINGULAR_VALUE = 1e-7
# Bounds that differ by at most this share of their size are one value, but for rounding.
FIXED_TOLERANCE = 1e-14
# Stands in for the size of infinite bounds, which would otherwise pass that test.
LARGEST_BOUND = 1e300


@dataclass(frozen=True, eq=False)
class Part:
    """A block whose rules are more than intervals, and its place among the coordinates."""

    place: np.ndarray
    block: Block


@dataclass(frozen=True, eq=False)
class Chart:
    """``x = origin + basis @ y``, after a running sum over each slice of ``y`` in ``chains``.

    The set is ``lower <= y <= upper``, and the rules of each of the ``parts``. Where a block's
    rows are independent, their values are coordinates (slack coordinates), so they become
    intervals. ``log_volume`` is the log of the factor by which the chart stretches volume.
    ``inverse`` undoes both the basis and the running sums: ``y = inverse @ (x - origin)``.
    """

    origin: np.ndarray
    basis: sparse.csr_array
    chains: list[slice]
    lower: np.ndarray
    upper: np.ndarray
    parts: list[Part]
    inverse: sparse.csr_array
    log_volume: float

    @property
    def dimension(self) -> int:
        """The number of coordinates, which is the dimension of the set."""
        return len(self.lower)

    @cached_property
    def bounded(self) -> np.ndarray:
        """The coordinates that have a finite end."""
        return np.flatnonzero(np.isfinite(self.lower) | np.isfinite(self.upper))

    def point(self, y: np.ndarray) -> np.ndarray:
        """Return the coefficients at ``y``."""
        y = y.copy()
        for chain in self.chains:
            y[chain] = np.cumsum(y[chain])
        return self.origin + self.basis @ y

    def pull(self, rows: np.ndarray) -> np.ndarray:
        """Rewrite linear functions of the coefficients as functions of ``y``."""
        rows = np.array(rows @ self.basis)
        for chain in self.chains:
            rows[..., chain] = np.cumsum(rows[..., chain][..., ::-1], axis=-1)[..., ::-1]
        return rows

    def projected_dimension(self, columns: np.ndarray) -> int:
        """Return the dimension of the set's projection onto the coefficients marked in ``columns``.

        A coordinate that moves no other coefficient counts in full, so only the rest need a rank.
        """
        outside = self.basis[np.flatnonzero(~columns)]
        shared = np.unique(outside.indices)
        block = self.basis[np.flatnonzero(columns)][:, shared]
        block = block[np.flatnonzero(np.diff(block.indptr))].toarray()
        block /= np.linalg.norm(block, axis=1, keepdims=True)
        rank = np.linalg.matrix_rank(block, RANK_TOLERANCE) if block.size else 0
        return self.dimension - len(shared) + int(rank)


class _Piece(NamedTuple):
    """The share of a `Chart` that covers the coefficients ``columns``."""

    columns: np.ndarray
    basis: sparse.sparray
    inverse: sparse.sparray
    lower: np.ndarray
    upper: np.ndarray
    log_volume: float


def _plain_piece(
    columns: np.ndarray, lower: np.ndarray, upper: np.ndarray, units: np.ndarray
) -> _Piece:
    """Chart coefficients that have at most their own bounds, by ``y = x / units``."""
    units = units[columns]
    return _Piece(
        columns,
        basis=sparse.diags_array(units),
        inverse=sparse.diags_array(1 / units),
        lower=lower[columns] / units,
        upper=upper[columns] / units,
        log_volume=np.log(units).sum(),
    )


def _chain_piece(chain: Chain, unit: float) -> _Piece:
    """Chart a long order by its first value and its gaps, which are nonnegative."""
    k = len(chain.columns)
    differences = sparse.eye_array(k) - sparse.eye_array(k, k=-1)
    return _Piece(
        chain.columns,
        basis=sparse.coo_array(chain.sign * unit * sparse.eye_array(k)),
        inverse=sparse.coo_array(chain.sign / unit * differences),
        lower=np.r_[chain.start / unit, np.zeros(k - 1)],
        upper=np.full(k, np.inf),
        log_volume=k * np.log(unit),
    )


def _block_piece(block: Block, units: np.ndarray) -> _Piece:
    """Chart a block by its basis B, with no bounds. That stretches volume by ``sqrt(det(B'B))``."""
    basis = block.basis
    units = units[block.columns]
    return _Piece(
        block.columns,
        basis=sparse.coo_array(basis),
        inverse=sparse.coo_array(np.linalg.pinv(basis / units[:, None]) / units),
        lower=np.full(basis.shape[1], -np.inf),
        upper=np.full(basis.shape[1], np.inf),
        log_volume=np.log(np.abs(np.diag(np.linalg.qr(basis, mode="r")))).sum(),
    )


def _slack_piece(block: Block, units: np.ndarray) -> _Piece | None:
    """Chart a block with the values of its rows as the first coordinates; opposite rows share one.

    Return None if the block is curved, or if its rows are not independent.
    """
    G, h = block.G, block.h
    d = block.basis.shape[1]
    if block.is_curved or len(h) > 2 * d:
        return None
    rows, opposites = np.nonzero(np.triu(G @ G.T < -1 + OPPOSITE_TOLERANCE))
    lower = np.full(len(h), -np.inf)
    lower[rows] = -h[opposites]
    G, lower, upper = (np.delete(values, opposites, axis=0) for values in (G, lower, h))
    if len(G) > d or (len(G) and linalg.svdvals(G).min() < LEAST_SINGULAR_VALUE):
        return None
    free_directions = linalg.null_space(G).T if len(G) else np.eye(d)
    basis = block.basis @ np.linalg.inv(np.vstack([G, free_directions]))
    no_bound = np.full(len(free_directions), np.inf)
    piece = _block_piece(replace(block, basis=basis), units)
    return piece._replace(lower=np.r_[lower, -no_bound], upper=np.r_[upper, no_bound])


def _chains(groups: list[Group]) -> list[Chain | None]:
    """Recognise the long orders among the groups, and check the size of the rest."""
    chains = [as_chain(*group) if len(group.columns) > LONG_CHAIN else None for group in groups]
    for group, chain in zip(groups, chains, strict=True):
        if chain is None:
            check_size(group.rules)
    return chains


def require_density(rules: ConstraintSet) -> None:
    """Refuse a set whose volume is zero for a reason that no transform can remove."""
    for rule in rules.curved:
        if isinstance(rule, Nonlinear) and rule.equality:
            raise ValueError(
                f"{rule.label} is a nonlinear equality: it has a mode but no posterior density. "
                "Use find_map, or write the model in parameters that satisfy it."
            )


def require_chartable(rules: ConstraintSet) -> None:
    """Refuse a set that is too large for `make_chart`, so that no work need come before that."""
    _, groups = split(rules)
    _chains(groups)


def make_chart(rules: ConstraintSet, units: np.ndarray, slack_from: int = 0) -> Chart:
    """Chart a set whose coefficients have the typical sizes ``units``.

    Blocks get slack coordinates only if the set has at least ``slack_from`` inequalities. Rules
    that are not convex are left out.
    """
    alone, groups = split(rules)
    chains = _chains(groups)
    wants_slacks = (~rules.equal).sum() >= slack_from

    lower, upper = alone.box
    bound_size = np.minimum(np.abs(lower), np.abs(upper)).clip(max=LARGEST_BOUND)
    fixed = upper - lower <= FIXED_TOLERANCE * bound_size
    origin = np.where(fixed, lower, 0.0)
    is_plain = ~fixed
    for group in groups:
        is_plain[group.columns] = False
    plain = _plain_piece(np.flatnonzero(is_plain), lower, upper, units)

    pieces = [plain]
    chain_slices = []
    parts = []
    log_volume = plain.log_volume
    start = len(plain.lower)
    for group, chain in zip(groups, chains, strict=True):
        if chain is not None:
            piece = _chain_piece(chain, units[group.columns].mean())
            chain_slices.append(slice(start, start + len(piece.lower)))
        else:
            block = make_block(group.columns, group.rules, units[group.columns])
            origin[group.columns] = block.origin
            slacks = _slack_piece(block, units) if wants_slacks or not len(block.h) else None
            if slacks is not None:
                piece = slacks
            else:
                piece = _block_piece(block, units)
                parts.append(Part(np.arange(start, start + len(piece.lower)), block))
        pieces.append(piece)
        log_volume += piece.log_volume
        start += len(piece.lower)

    columns = np.concatenate([piece.columns for piece in pieces])
    scatter = sparse.eye_array(rules.size, format="csc")[:, columns]
    basis = sparse.block_diag([piece.basis for piece in pieces])
    inverse = sparse.block_diag([piece.inverse for piece in pieces])
    return Chart(
        origin=origin,
        basis=sparse.csr_array(scatter @ basis),
        chains=chain_slices,
        lower=np.concatenate([piece.lower for piece in pieces]),
        upper=np.concatenate([piece.upper for piece in pieces]),
        parts=parts,
        inverse=sparse.csr_array(inverse @ scatter.T),
        log_volume=float(log_volume),
    )
