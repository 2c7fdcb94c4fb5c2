"""A formula's terms: which predictors each multiplies, and which columns that makes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fatso_pm.design.expressions import unmarked
from fatso_pm.design.predictors import Factor, Predictor, Spline


class Block(NamedTuple):
    """All products of the columns of some predictors, with the first one's varying fastest.

    ``reduced`` says of each whether it leaves out the column that other terms stand in for.
    """

    predictors: tuple[Predictor, ...]
    reduced: tuple[bool, ...]
    scale: float

    def columns(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the block's columns, from the values of its predictors by name."""
        pairs = zip(self.predictors, self.reduced, strict=True)
        product, *others = (p.basis(values[p.name], reduced) for p, reduced in pairs)
        for basis in others:
            product = (basis[:, :, None] * product[:, None, :]).reshape(len(basis), -1)
        return product if self.scale == 1 else self.scale * product


@dataclass(frozen=True, eq=False)
class Term:
    """A numeric column, a factor or a spline, or an interaction of several ``predictors``.

    Attributes
    ----------
    blocks
        The products that make its columns.
    columns, labels
        The places of those columns in the design, and their names.
    contains
        The names of the model's terms whose predictors are all among this one's.
    """

    name: str
    predictors: tuple[Predictor, ...]
    blocks: tuple[Block, ...]
    columns: range
    labels: list[str]
    contains: tuple[str, ...]

    @property
    def is_interaction(self) -> bool:
        """Whether it multiplies several predictors."""
        return len(self.predictors) > 1

    @property
    def is_categorical(self) -> bool:
        """Whether it holds nothing but factors and indicators."""
        return all(isinstance(p, Factor) or p.indicator for p in self.predictors)

    @property
    def is_coded(self) -> bool:
        """Whether its columns code a factor or a spline."""
        return any(isinstance(p, Factor | Spline) for p in self.predictors)

    @property
    def has_spline(self) -> bool:
        """Whether one of its predictors is a spline."""
        return any(isinstance(p, Spline) for p in self.predictors)

    @property
    def spans_intercept(self) -> bool:
        """Whether it has a column for every level of its factors, so that they add up to 1."""
        if len(self.blocks) != 1 or any(self.blocks[0].reduced):
            return False
        return all(isinstance(p, Factor) for p in self.predictors)

    @property
    def has_cells(self) -> bool:
        """Whether it crosses levels or pieces, of which some combinations may have no rows."""
        several = any(isinstance(p, Factor) or p.width > 1 for p in self.predictors)
        return self.is_interaction and several


def terms_of(spec: Any, predictors: Mapping[str, Predictor]) -> list[Term]:
    """Read the structure that formulaic chose. The intercept is no term."""
    members = {
        str(row.term): [f.expr for f in row.term.factors if f.expr in predictors]
        for row in spec.structure
    }
    terms = []
    start = 0
    for term, products, labels in spec.structure:
        blocks = tuple(
            Block(
                tuple(predictors[part.factor.expr] for part in product.factors),
                tuple(part.reduced for part in product.factors),
                float(product.scale),
            )
            for product in products
            if product.factors
        )
        own = members[str(term)]
        if not own:
            continue
        constants = len(products) - len(blocks)  # a product of no factors is a column of ones
        labels = [unmarked(label) for label in labels][constants:]
        contains: tuple[str, ...] = ()
        if len(own) > 1:
            contains = tuple(
                unmarked(name) for name, names in members.items() if names and set(names) < set(own)
            )
        columns = range(start, start + len(labels))
        start = columns.stop
        parts = tuple(predictors[name] for name in own)
        terms.append(Term(unmarked(":".join(own)), parts, blocks, columns, labels, contains))
    return terms


def design(terms: list[Term], values: Mapping[str, np.ndarray], rows: int) -> np.ndarray:
    """Return the columns of all terms, from the values of their predictors."""
    blocks = [block.columns(values) for term in terms for block in term.blocks]
    return np.hstack([np.zeros((rows, 0)), *blocks])
