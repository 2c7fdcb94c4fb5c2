"""Which columns make up each term. Without a formula, every column is a term of its own."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fatso_pm.constraints.labels import INTERCEPT, Labels


class Grouping(NamedTuple):
    """The ``names`` of the terms, and the number of each column's term.

    Attributes
    ----------
    is_coded
        Marks the columns that code a factor or a spline. Their coefficients are points of one
        curve, and mean something only on a common scale.
    contains
        For each interaction that brings its main effects with it, the numbers of those terms.
    """

    names: list[str]
    of_column: np.ndarray
    is_coded: np.ndarray
    contains: dict[int, list[int]]

    def columns(self, term: int) -> np.ndarray:
        """Return the positions of a term's columns."""
        return np.flatnonzero(self.of_column == term)

    def present(self, b: np.ndarray) -> np.ndarray:
        """Mark the terms that are in the model, for coefficients along the last axis."""
        present = np.zeros((*b.shape[:-1], len(self.names)), bool)
        *others, columns = np.nonzero(b[..., : len(self.of_column)])
        present[*others, self.of_column[columns]] = True
        for interaction, terms in self.contains.items():
            present[..., terms] |= present[..., [interaction]]
        return present

    def selected(self, b: np.ndarray) -> np.ndarray:
        """Return the numbers of the terms that are in the model."""
        return np.flatnonzero(self.present(b))


def named_groups(groups: Mapping[str, Sequence], labels: Labels, is_coded: np.ndarray) -> Grouping:
    """Return the user's groups as terms, in the order of the columns. The rest stand alone."""
    p = len(is_coded)
    owners: dict[int, str] = {}
    for name, members in groups.items():
        for j in np.unique(labels.select(members).matrix.indices).tolist():
            if j == p:
                raise ValueError(
                    f"The group {name!r} holds the {INTERCEPT}, which no prior shrinks."
                )
            if j in owners:
                raise ValueError(
                    f"{labels.names[j]!r} is in the groups {owners[j]!r} and {name!r}. Groups "
                    "cannot overlap."
                )
            owners[j] = name
    for j in range(p):
        if j not in owners and labels.names[j] in groups:
            raise ValueError(f"The group {labels.names[j]!r} has the name of a column outside it.")
    of_each = [owners.get(j, labels.names[j]) for j in range(p)]
    numbers = {name: term for term, name in enumerate(dict.fromkeys(of_each))}
    return Grouping(list(numbers), np.array([numbers[name] for name in of_each]), is_coded, {})
