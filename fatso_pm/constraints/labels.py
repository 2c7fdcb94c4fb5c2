"""The names that rules may use, and the coefficients they stand for."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Protocol

import numpy as np
from scipy import sparse

from fatso_pm.constraints.parser import Form
from fatso_pm.errors import listing, unknown

INTERCEPT = "Intercept"


class Shape(Enum):
    """What a rule asks of a fitted function."""

    BOUNDS = "bounds"
    ORDER = "order"
    CURVATURE = "curvature"


@dataclass(frozen=True)
class Selection:
    """An ordered list of quantities, each one row of ``matrix @ coefficients``.

    A quantity is a coefficient, a spline's control point, or what one of a factor's ``levels``
    adds to the fit. A reference level's row is zero.
    """

    matrix: sparse.csr_array
    labels: list[str]
    levels: list = field(default_factory=list)
    undeclared: str | None = None  # the factor whose levels are merely sorted
    at: np.ndarray | None = None  # natural positions, for curvature
    spline: bool = False  # whether the quantities are a spline's control points
    coords: np.ndarray | None = None  # a model's numeric coords, in any order

    def __len__(self) -> int:
        return len(self.labels)

    def by_coords(self) -> "Selection":
        """Return the quantities in the order of their coords, which become their positions."""
        assert self.coords is not None
        order = np.argsort(self.coords)
        return Selection(self.matrix[order], [self.labels[i] for i in order], at=self.coords[order])

    def in_order(self) -> "Selection":
        """Return the selection for a rule that depends on its order."""
        if self.undeclared:
            raise ValueError(
                f"The levels of {self.undeclared!r} have no declared order, and the alphabet "
                f"gives {listing(self.levels)}. Declare it with pd.Categorical(values, "
                "[...], ordered=True), or with C(column, levels=[...]) in the formula."
            )
        return self

    def named(self, item: Any) -> int | None:
        """Find a label or a factor's level."""
        for names, key in ((self.labels, str(item)), (self.levels, item)):
            if key in names:
                return names.index(key)
        spelled = [str(level) for level in self.levels]
        return spelled.index(str(item)) if str(item) in spelled else None

    def position(self, argument: str, item: Any) -> int:
        """Find a label or a level, or else a position, unless the levels are numbers too."""
        if (place := self.named(item)) is not None:
            return place
        numbered = any(isinstance(level, Real) for level in self.levels)
        if isinstance(item, Integral) and -len(self) <= int(item) < len(self) and not numbered:
            return int(item) % len(self)
        raise unknown(argument, item, self.levels or self.labels)


class TermView(Protocol):
    """A formula's term, as rules see it."""

    def selection(self) -> Selection:
        """Return its levels, its control points, or else its coefficients."""

    def curves(self, shape: Shape) -> list[Selection]:
        """Return sequences that pass a shape on to the fitted function, or refuse the shape."""


@dataclass(frozen=True)
class Labels:
    """What a model tells its rules.

    Attributes
    ----------
    names
        The labels of the coefficients.
    intercept
        Whether the last of them is the intercept, which positions skip.
    terms
        The formula's terms, under every name that a rule may use.
    predictions
        Called with ``(data, offset, lower, upper)``, it turns bounds on the mean response into a
        matrix and bounds on its rows.
    only_term
        The name of a factor or a basis that is the whole model.
    coords
        A number for each coefficient, if a model's dim gives it one.
    """

    names: Sequence[str]
    intercept: bool = False
    terms: dict[str, TermView] = field(default_factory=dict)
    predictions: Callable[..., tuple] | None = None
    only_term: str | None = None
    coords: np.ndarray | None = None

    @cached_property
    def index(self) -> dict[str, int]:
        """Map each name to its position."""
        return {name: j for j, name in enumerate(self.names)}

    @property
    def _slopes(self) -> int:
        """The number of coefficients besides the intercept."""
        return len(self.names) - 1 if self.intercept else len(self.names)

    def find(self, item: Any) -> int:
        """Return the position of a label or a position."""
        p = self._slopes
        if isinstance(item, bool | np.bool_):
            raise TypeError("Select coefficients by label or position, not by a boolean mask.")
        if isinstance(item, Integral):
            as_label = self.index.get(str(item))
            as_position = int(item) % p if -p <= int(item) < p else as_label
            if as_position is None:
                raise ValueError(f"Position {item} is out of range for {p} coefficients.")
            if as_label not in (None, as_position):
                raise ValueError(
                    f"{item} is both a label and the position of {self.names[as_position]!r}. "
                    f"Write labels as text, as in {str(item)!r}."
                )
            return as_position
        name = self.spelled(item)
        if name in self.terms and name not in self.index:
            raise ValueError(
                f"{name!r} is a term, with the coefficients {listing(self.select(name).labels, 4)}"
                f". Name one of them, or use a rule such as constraints.nonnegative({name!r})."
            )
        if name not in self.index:
            raise unknown("coefficient", item, [*self.names, *self.terms])
        return self.index[name]

    def spelled(self, item: Any) -> str:
        """Return a label with the spaces that formulaic puts in calls, as in ``I(x ** 2)``."""
        name = str(item)
        if "(" not in name or name in self.index:
            return name
        same = [
            n for n in (*self.names, *self.terms) if n.replace(" ", "") == name.replace(" ", "")
        ]
        return same[0] if len(same) == 1 else name

    def _items(self, of: Any) -> list:
        items = [of] if isinstance(of, str | Integral) else list(of)
        if not items:
            raise ValueError("`of` is empty: name at least one coefficient.")
        return [self.spelled(item) if isinstance(item, str) else item for item in items]

    def _is_term(self, item: Any) -> bool:
        return isinstance(item, str) and item in self.terms

    def select(self, of: Any) -> Selection:
        """Resolve the ``of`` argument of a rule."""
        if of is None:
            return self.columns(range(self._slopes))
        items = self._items(of)
        if not any(map(self._is_term, items)):
            chosen = self.columns([self.find(item) for item in items])
        elif len(items) == 1:
            return self.terms[items[0]].selection()
        else:
            parts = [self.select(item) for item in items]
            chosen = Selection(
                sparse.vstack([part.matrix for part in parts], format="csr"),
                [label for part in parts for label in part.labels],
            )
        require_unique("`of`", chosen.labels)
        return chosen

    def curves(self, of: Any, shape: Shape) -> list[Selection]:
        """Return the sequences that must each take a shape: a term's curves, or the list itself."""
        if of is None and shape is not Shape.BOUNDS:
            of = self.only_term
        items = [] if of is None else self._items(of)
        terms = [self.terms[item] for item in items if self._is_term(item)]
        # Even for bounds, which do not use the curves, each term gets the chance to refuse.
        curves = [curve for term in terms for curve in term.curves(shape)]
        if not terms or shape is Shape.BOUNDS:
            return [self.select(of)]
        if len(terms) < len(items):
            raise ValueError(
                f"`of` mixes terms with coefficients: {listing(items)}. A term's {shape.value} is "
                "that of its curve, so give it a rule of its own."
            )
        return curves

    def columns(self, positions: Sequence[int]) -> Selection:
        """Select plain coefficients by their absolute positions."""
        k = len(positions)
        matrix = sparse.csr_array(
            (np.ones(k), np.asarray(positions, dtype=int), np.arange(k + 1)),
            shape=(k, len(self.names)),
        )
        coords = None if self.coords is None else self.coords[matrix.indices]
        return Selection(matrix, [self.names[j] for j in positions], coords=coords)

    def rows(self, forms: Sequence[Form]) -> tuple[sparse.csr_array, np.ndarray]:
        """Turn parsed linear forms into a matrix and a vector of constants."""
        terms = [
            [(self.find(label), value) for label, value in form.items() if label is not None]
            for form in forms
        ]
        matrix = sparse.csr_array(
            (
                np.array([value for row in terms for _, value in row], dtype=float),
                np.array([j for row in terms for j, _ in row], dtype=int),
                np.cumsum([0, *map(len, terms)]),
            ),
            shape=(len(forms), len(self.names)),
        )
        return matrix, np.array([form.get(None, 0.0) for form in forms])


def require_unique(what: str, names: Sequence[str]) -> None:
    """Refuse names that repeat."""
    if len(set(names)) < len(names):
        repeated = [name for name, times in Counter(names).items() if times > 1]
        raise ValueError(f"Names are repeated in {what}: {listing(repeated)}.")
