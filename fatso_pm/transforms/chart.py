"""Coordinates on a set's affine hull, in which what is left of the rules is simple."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg, sparse

from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.transforms.hull import (
    LONG_CHAIN,
    Block,
    Chain,
    as_chain,
    check_size,
    make_block,
    split,
)
from fatso_pm.transforms.moments import ensemble_moments, expectation_propagation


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
        """Return the dimension of the set's projection onto some coefficients."""
        outside = self.basis[np.flatnonzero(~columns)]
        shared = np.unique(outside.indices)
        block = self.basis[np.flatnonzero(columns)][:, shared]
        block = block[np.flatnonzero(np.diff(block.indptr))].toarray()
        block /= np.linalg.norm(block, axis=1, keepdims=True)
        rank = np.linalg.matrix_rank(block, 1e-9) if block.size else 0
        return self.dimension - len(shared) + int(rank)


def _slack_coordinates(block: Block) -> tuple[Block, np.ndarray, np.ndarray] | None:
    """Make independent rows the first coordinates; opposite rows share one."""
    G, h, d = block.G, block.h, block.basis.shape[1]
    if block.curved.curved or len(h) > 2 * d:
        return None
    first, second = np.nonzero(np.triu(G @ G.T < -1 + 1e-14))
    lower, upper = np.full(len(h), -np.inf), h
    lower[first] = -h[second]
    G, lower, upper = (np.delete(v, second, axis=0) for v in (G, lower, upper))
    if len(G) > d or (len(G) and linalg.svdvals(G)[-1] < 1e-7):
        return None
    rest = linalg.null_space(G).T if len(G) else np.eye(d)
    basis = block.basis @ np.linalg.inv(np.vstack([G, rest]))
    free = np.full(len(rest), np.inf)
    return replace(block, basis=basis), np.r_[lower, -free], np.r_[upper, free]


def _chains(groups: list[tuple[np.ndarray, ConstraintSet]]) -> list[Chain | None]:
    """Recognise the long orders among the groups, and check the size of the rest."""
    chains = [as_chain(*group) if len(group[0]) > LONG_CHAIN else None for group in groups]
    for (_, group), chain in zip(groups, chains, strict=True):
        if chain is None:
            check_size(group)
    return chains


def require_chartable(rules: ConstraintSet) -> None:
    """Refuse a set that is too large for `make_chart`, so that no work need come before that."""
    _chains(split(rules)[1])


def make_chart(rules: ConstraintSet, units: np.ndarray, slack_from: int = 0) -> Chart:
    """Chart a set whose coefficients have the typical sizes ``units``.

    Blocks get slack coordinates only if the set has at least ``slack_from`` inequalities. Rules
    that are not convex are left out.
    """
    alone, groups = split(rules)
    chains = _chains(groups)
    low, high = alone.box
    fixed = high - low <= 1e-14 * np.minimum(np.abs(low), np.abs(high)).clip(max=1e300)
    origin, single = np.where(fixed, low, 0.0), ~fixed
    for columns, _ in groups:
        single[columns] = False
    plain = np.flatnonzero(single)
    order = [plain]
    bases = [sparse.diags_array(units[plain])]
    inverses = [sparse.diags_array(1 / units[plain])]
    lower, upper = [low[plain] / units[plain]], [high[plain] / units[plain]]
    log_volume, d = np.log(units[plain]).sum(), len(plain)
    slices, parts = [], []

    for (columns, group), chain in zip(groups, chains, strict=True):
        if chain is not None:
            columns, k, unit = chain.columns, len(columns), units[columns].mean()
            basis = chain.sign * unit * sparse.eye_array(k)
            inverse = chain.sign / unit * (sparse.eye_array(k) - sparse.eye_array(k, k=-1))
            ends = np.r_[chain.start / unit, np.zeros(k - 1)], np.full(k, np.inf)
            log_volume += k * np.log(unit)
            slices.append(slice(d, d + k))
        else:
            block = make_block(columns, group, units[columns])
            k = block.basis.shape[1]
            simple = (~rules.equal).sum() >= slack_from or not len(block.h)
            if simple and (slack := _slack_coordinates(block)):
                block, ends = slack[0], slack[1:]
            else:
                ends = np.full(k, -np.inf), np.full(k, np.inf)
                parts.append(Part(np.arange(d, d + k), block))
            origin[columns], basis = block.origin, block.basis
            inverse = np.linalg.pinv(basis / units[columns, None]) / units[columns]
            log_volume += np.log(np.abs(np.diag(np.linalg.qr(basis, mode="r")))).sum()
        order.append(columns)
        bases.append(sparse.coo_array(basis))
        inverses.append(sparse.coo_array(inverse))
        lower.append(ends[0])
        upper.append(ends[1])
        d += k

    scatter = sparse.eye_array(rules.size, format="csc")[:, np.concatenate(order)]
    return Chart(
        origin,
        sparse.csr_array(scatter @ sparse.block_diag(bases)),
        slices,
        np.concatenate(lower),
        np.concatenate(upper),
        parts,
        sparse.csr_array(sparse.block_diag(inverses) @ scatter.T),
        float(log_volume),
    )


def pseudo_observations(block: Block, mean: np.ndarray, root: np.ndarray) -> tuple:
    """Imitate a curved block's effect on ``y = mean + root @ z``, z standard normal.

    Return rows and targets on ``y``, as `wall_observations` does, and a central point.
    """
    assert block.interior is not None
    inverse = np.linalg.inv(root)
    centre, covariance = ensemble_moments(
        lambda z: block.contains(mean + z @ root.T), inverse @ (block.interior - mean)
    )
    values, axes = np.linalg.eigh(covariance)
    gain = np.sqrt(np.maximum(1 / np.maximum(values, 1e-300) - 1, 1e-6))
    rows = (axes * gain).T @ inverse
    return rows, (gain + 1 / gain) * (centre @ axes) + rows @ mean, mean + root @ centre


def wall_observations(
    G: np.ndarray, lower: np.ndarray, upper: np.ndarray, mean: np.ndarray, whitened: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Imitate ``lower <= G @ y <= upper`` by the rows and targets of pseudo-observations.

    ``G @ (y - mean)`` is distributed as ``whitened @ z``, with z standard normal.
    """
    at_mean = G @ mean
    precision, shift = expectation_propagation(whitened, lower - at_mean, upper - at_mean)
    weight = np.sqrt(precision)
    return G * weight[:, None], shift / np.where(weight > 1e-100, weight, np.inf) + weight * at_mean
