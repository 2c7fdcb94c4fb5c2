"""The one canonical form of a constraint set, which solvers, densities and draws all read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr

from fatso_pm.constraints.curved import Ball, Curved, Nonlinear, Semidefinite, apply

# A point may break a rule by this share of the size of the rule's terms. That is far above the
# rounding in a transform or a solver, and far below anything that a user could mean.
TOLERANCE = 1e-9
# Keeps 0 / 0 out of a relative margin, and changes no size that means anything.
LEAST_SIZE = 1e-300
# An entry this many binary digits below its row's largest, about 1e-14 of it, is rounding residue.
RESIDUE_BITS = 46
# Units are rounded to powers of 2, so the least-squares fit behind them need not converge.
MAX_BALANCING_STEPS = 200


@dataclass(frozen=True, eq=False)
class ConstraintSet:
    """``A @ x <= b``, with equality where ``equal``, and the ``curved`` rules.

    ``labels`` spells out each row and ``sources`` names the rule that it came from.
    """

    A: sparse.csr_array
    b: np.ndarray
    equal: np.ndarray
    labels: Sequence[str]
    sources: Sequence[str]
    curved: tuple[Curved, ...] = ()

    def __post_init__(self) -> None:
        # SciPy would sort the entries in place at their first use, perhaps in two threads at once.
        self.A.sum_duplicates()

    @classmethod
    def everything(cls, size: int, *curved: Curved) -> "ConstraintSet":
        """Return the set with no linear rows."""
        return cls(sparse.csr_array((0, size)), np.zeros(0), np.zeros(0, bool), [], [], curved)

    @classmethod
    def between(
        cls, matrix: Any, lower: Any, upper: Any, names: Sequence[str], source: str
    ) -> "ConstraintSet":
        """Return ``lower <= matrix @ x <= upper``, where ``names`` spell the rows."""
        matrix = sparse.csr_array(matrix, dtype=float, copy=True)
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        lower, upper = (np.broadcast_to(end, len(names)).astype(float) for end in (lower, upper))
        same = lower == upper
        below = np.flatnonzero((lower > -np.inf) & ~same)
        above = np.flatnonzero(upper < np.inf)
        labels = [f"{names[i]} >= {lower[i]:.12g}" for i in below.tolist()]
        labels += [
            f"{names[i]} {'==' if same[i] else '<='} {upper[i]:.12g}" for i in above.tolist()
        ]
        return cls(
            sparse.vstack([-matrix[below], matrix[above]], format="csr"),
            np.concatenate([-lower[below], upper[above]]) + 0.0,  # turns -0.0 into 0.0
            np.concatenate([np.zeros(len(below), bool), same[above]]),
            labels,
            [source] * len(labels),
        )

    @classmethod
    def intersection(cls, parts: Sequence["ConstraintSet"]) -> "ConstraintSet":
        """Join sets over the same coefficients."""
        if len(parts) == 1:
            return parts[0]
        return cls(
            sparse.vstack([part.A for part in parts], format="csr"),
            np.concatenate([part.b for part in parts]),
            np.concatenate([part.equal for part in parts]),
            [label for part in parts for label in part.labels],
            [source for part in parts for source in part.sources],
            tuple(rule for part in parts for rule in part.curved),
        )

    def __and__(self, other: "ConstraintSet") -> "ConstraintSet":
        return self.intersection([self, other])

    def __len__(self) -> int:
        return len(self.b) + len(self.curved)

    @property
    def size(self) -> int:
        """The number of coefficients."""
        return self.A.shape[1]

    @property
    def all_labels(self) -> list[str]:
        """The labels of the rows, then of the curved rules."""
        return [*self.labels, *(rule.label for rule in self.curved)]

    @property
    def all_sources(self) -> list[str]:
        """The rule that each of `all_labels` came from."""
        return [*self.sources, *(rule.label for rule in self.curved)]

    def by_source(self) -> dict[str, "ConstraintSet"]:
        """Split the set into the rules that the user gave, by their texts."""
        items: dict[str, list[int]] = {}
        for item, source in enumerate(self.all_sources):
            items.setdefault(source, []).append(item)
        return {source: self.subset(own) for source, own in items.items()}

    def renamed(self, source: str) -> "ConstraintSet":
        """Return the set as one rule with this text."""
        curved = tuple(replace(rule, label=source) for rule in self.curved)
        return replace(self, sources=[source] * len(self.b), curved=curved)

    @property
    def convex(self) -> bool:
        """Whether every rule is convex, taking the user's word for a nonlinear function."""
        return all(rule.convex for rule in self.curved)

    @property
    def is_cone(self) -> bool:
        """Whether the set is known to be unchanged by positive scaling."""
        return not self.b.any() and all(
            isinstance(rule, Semidefinite) and not rule.constant.any() for rule in self.curved
        )

    @property
    def is_box(self) -> bool:
        """Whether every rule bounds a single coefficient."""
        return not self.curved and bool((np.diff(self.A.indptr) <= 1).all())

    @cached_property
    def involved(self) -> np.ndarray:
        """Mark the coefficients that some rule mentions."""
        mask = np.zeros(self.size, bool)
        for columns in (self.A.indices, *(rule.columns for rule in self.curved)):
            mask[columns] = True
        return mask

    @cached_property
    def walled(self) -> np.ndarray:
        """Mark the coefficients that some rule other than a linear equality mentions."""
        return self.subset(np.flatnonzero(np.r_[~self.equal, [True] * len(self.curved)])).involved

    @cached_property
    def box(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper bounds that rows on single coefficients give."""
        lower, upper = np.full(self.size, -np.inf), np.full(self.size, np.inf)
        rows = np.flatnonzero(np.diff(self.A.indptr) == 1)
        entries = self.A.indptr[rows]
        columns = self.A.indices[entries]
        slope = self.A.data[entries]
        ends = self.b[rows] / slope + 0.0  # turns -0.0 into 0.0
        is_lower = (slope < 0) | self.equal[rows]
        is_upper = (slope > 0) | self.equal[rows]
        np.maximum.at(lower, columns[is_lower], ends[is_lower])
        np.minimum.at(upper, columns[is_upper], ends[is_upper])
        return lower, upper

    @cached_property
    def units(self) -> np.ndarray:
        """A scale for each coefficient that brings the numbers in the rules close to 1.

        Each is a power of 2, so that scaling by it rounds nothing.
        """
        blocks = [sparse.hstack([self.A, sparse.csr_array(self.b[:, None])])]
        for rule in self.curved:
            if isinstance(rule, Ball):
                blocks.append(sparse.csr_array(np.append(rule.weights, rule.radius)[None]))
        entries = sparse.vstack(blocks, format="coo")
        m = entries.shape[0]
        k = entries.nnz
        if not k:
            return np.ones(self.size)
        # Least squares on log|entry| + log(row scale) + log(unit), the constants' unit being 1.
        design = sparse.csr_array(
            (np.ones(2 * k), (np.tile(np.arange(k), 2), np.r_[entries.row, m + entries.col])),
            shape=(k, m + self.size + 1),
        )[:, :-1]
        logs = np.log2(np.abs(entries.data))
        # Rounding residue, such as 1e-17 where 0 was meant, must not set the scale.
        largest = np.full(m, -np.inf)
        np.maximum.at(largest, entries.row, logs)
        meant = (logs > largest[entries.row] - RESIDUE_BITS) | (entries.col == self.size)
        log_scales, *_ = lsqr(design[meant], -logs[meant], iter_lim=MAX_BALANCING_STEPS)
        return 2.0 ** np.round(log_scales[m:])

    def subset(self, items: Sequence[int] | np.ndarray) -> "ConstraintSet":
        """Keep the given rules, numbered as in `all_labels`."""
        items = np.asarray(items, dtype=int)
        m = len(self.b)
        rows = items[items < m]
        return ConstraintSet(
            self.A[rows],
            self.b[rows],
            self.equal[rows],
            [self.labels[i] for i in rows],
            [self.sources[i] for i in rows],
            tuple(self.curved[i - m] for i in items[items >= m]),
        )

    def pull_back(self, T: sparse.csr_array, shift: np.ndarray) -> "ConstraintSet":
        """Return the set of ``x`` for which ``T @ x + shift`` lies in this one."""
        A = self.A @ T
        A.eliminate_zeros()
        curved = tuple(rule.pull_back(T, shift) for rule in self.curved)
        return replace(self, A=A, b=self.b - self.A @ shift, curved=curved)

    def restrict(self, columns: np.ndarray) -> "ConstraintSet":
        """Renumber the coefficients to ``columns``, which must hold all that are involved."""
        T = sparse.eye_array(self.size, format="csc")[:, columns].tocsr()
        return self.pull_back(T, np.zeros(self.size))

    def in_units(self, units: np.ndarray) -> "ConstraintSet":
        """Return the set of ``x / units``."""
        return self.pull_back(sparse.diags_array(units).tocsr(), np.zeros(self.size))

    def margins(self, x: np.ndarray) -> np.ndarray:
        """Return how far each rule is from binding, along a new last axis; negative outside."""
        slack = self.b - apply(self.A, x)
        columns = [np.where(self.equal, -np.abs(slack), slack)]
        return np.concatenate(columns + [rule.margin(x)[..., None] for rule in self.curved], -1)

    def relative_margins(self, x: np.ndarray, floor: Any = 0.0) -> np.ndarray:
        """Divide `margins` by the size of each rule's terms, with ``abs(x)`` at least ``floor``."""
        reach = np.maximum(np.abs(x), floor)
        sizes = [apply(abs(self.A), reach) + np.abs(self.b)]
        for rule in self.curved:
            size = rule.magnitude(x if isinstance(rule, Nonlinear) else reach)
            sizes.append(np.broadcast_to(size, x.shape[:-1])[..., None])
        with np.errstate(over="ignore"):
            return self.margins(x) / np.maximum(np.concatenate(sizes, -1), LEAST_SIZE)

    def contains(self, x: np.ndarray, floor: Any = 0.0) -> np.ndarray:
        """Say whether each point along the last axis satisfies every rule, to `TOLERANCE`."""
        return (self.relative_margins(x, floor) >= -TOLERANCE).all(-1)
