"""What a rule on a term means: the fitted function, wherever the model predicts.

Every value that a factor, a spline or an indicator can take is a weighted average of a few
corners: its levels, its control points, or 0 and 1. The fit is linear in each predictor's columns.
So a shape in one predictor holds everywhere if it holds at each combination of the others' corners.

See docs/mathematics.md, "Shapes".
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fatso_pm.constraints.labels import Selection, Shape, TermView
from fatso_pm.design.predictors import Factor, Numeric, Predictor, Spline
from fatso_pm.design.terms import Block, Term
from fatso_pm.errors import listing

# Each combination of corners is a curve with rows of its own, and they multiply quickly.
MAX_CURVES = 2000
# The highest degree at which a polynomial that continues the spline keeps the shape.
_MAX_EXTENDED_DEGREE = {Shape.BOUNDS: 0, Shape.ORDER: 1, Shape.CURVATURE: 2}


def _corners(predictor: Predictor, reduced: bool) -> sparse.csr_array:
    """Return the predictor's columns at each of its corners."""
    if isinstance(predictor, Factor):
        return predictor.coding(reduced)
    if isinstance(predictor, Spline):
        points = sparse.eye_array(predictor.size, format="csr")
        return points[:, 1:] if reduced or not predictor.first_column else points
    origin_and_axes = sparse.eye_array(predictor.width + 1, predictor.width, k=-1, format="csr")
    return origin_and_axes[:, 1:] if reduced else origin_and_axes


def _corner_names(predictor: Predictor) -> list[str]:
    if isinstance(predictor, Factor):
        return [str(level) for level in predictor.levels]
    return [str(i) for i in range(predictor.size if isinstance(predictor, Spline) else 2)]


def _at_corners(block: Block, chosen: dict[Predictor, int]) -> sparse.csr_array:
    """Return a block's columns at the ``chosen`` corners, and at every corner of the rest."""
    product = sparse.csr_array([[block.scale]])
    for predictor, reduced in zip(block.predictors, block.reduced, strict=True):
        corners = _corners(predictor, reduced)
        rows = corners[[chosen[predictor]]] if predictor in chosen else corners
        product = sparse.kron(rows, product, format="csr")
    product.eliminate_zeros()
    return product


def at_cells(terms: list[Term], term: Term) -> sparse.csc_array:
    """Return the columns of a term, and of those that it contains, at all of its corners.

    Each of the model's other ``terms`` has a 1 in its first column, as at a level of its own.
    """
    counts = [_corners(predictor, False).shape[0] for predictor in term.predictors]
    corner = dict(zip(term.predictors, np.indices(counts).reshape(len(counts), -1), strict=True))
    columns = []
    for other in terms:
        if not other.labels:
            continue
        if other is not term and other.name not in term.contains:
            first = sparse.eye_array(1, len(other.columns), format="csr")
            columns.append(first[np.zeros(math.prod(counts), int)])
            continue
        for block in other.blocks:
            # In a block's rows, the first predictor's corner varies fastest.
            last_first = block.predictors[::-1]
            shape = [counts[term.predictors.index(predictor)] for predictor in last_first]
            rows = np.ravel_multi_index([corner[predictor] for predictor in last_first], shape)
            columns.append(_at_corners(block, {})[rows])
    return sparse.hstack(columns, format="csc")


def _curve_labels(
    matrix: sparse.csr_array, axis: Predictor, terms: list[Term], chosen: dict[Predictor, int]
) -> list[str]:
    """Label each corner of ``axis``: as a coefficient if it is just that, or else by its place."""
    column_labels = {
        j: label for term in terms for j, label in zip(term.columns, term.labels, strict=True)
    }
    where = ", ".join(f"{p.name}[{_corner_names(p)[i]}]" for p, i in chosen.items())
    labels = []
    for i, name in enumerate(_corner_names(axis)):
        entries = slice(matrix.indptr[i], matrix.indptr[i + 1])
        if chosen:
            labels.append(f"{axis.name}[{name}] at {where}")
        elif list(matrix.data[entries]) == [1]:
            (column,) = matrix.indices[entries]
            labels.append(column_labels[column])
        else:
            labels.append(f"{axis.name}[{name}]")
    return labels


def _why_not(predictor: Predictor, shape: Shape) -> str | None:
    """Say why a shape at a predictor's corners need not hold between and beyond them."""
    name = repr(predictor.name)
    if isinstance(predictor, Factor):
        return None
    if not isinstance(predictor, Spline):
        return f"the coefficients of {name} do not settle its shape. Use a spline, bs(...)"
    if shape is Shape.CURVATURE and not predictor.continuous:
        return (
            f"{name} can jump. Use a degree of 1 or more, and repeat no knot more often than that"
        )
    survives_extrapolation = {
        "clip": shape is not Shape.CURVATURE,
        "zero": False,
        "extend": predictor.degree <= _MAX_EXTENDED_DEGREE[shape],
    }
    if survives_extrapolation.get(predictor.extrapolation, True):
        return None
    return (
        f"past its bounds, {name} would lose it. In place of the extrapolation, give bs a "
        "lower_bound and an upper_bound that span where you will predict"
    )


@dataclass(frozen=True, eq=False)
class _View:
    """A term, or a predictor that occurs in interactions only, among the model's ``terms``.

    It is the `TermView` that rules see. ``size`` is the number of the model's coefficients.
    """

    name: str
    predictors: tuple[Predictor, ...]
    term: Term | None
    terms: list[Term]
    size: int

    def _refuse(self, shape: Shape, reason: str) -> ValueError:
        return ValueError(
            f"The {shape.value} of {self.name!r} cannot be held for the fitted function: {reason}. "
            "For a rule on the coefficients alone, list their labels."
        )

    def _curve(self, axis: Predictor, terms: list[Term], chosen: dict[Predictor, int]) -> Selection:
        """Return what the terms add to the fit at each corner of ``axis``, the others chosen."""
        matrix = sparse.csr_array((len(_corner_names(axis)), self.size))
        for term in terms:
            start = term.columns.start
            for block in term.blocks:
                rows = _at_corners(block, chosen)
                if axis in block.predictors:
                    matrix += rows @ sparse.eye_array(rows.shape[1], self.size, k=start)
                start += rows.shape[1]
        labels = _curve_labels(matrix, axis, terms, chosen)
        assert isinstance(axis, Factor | Spline)
        if isinstance(axis, Spline):
            return Selection(matrix, labels, at=axis.positions, spline=True)
        undeclared = None if axis.ordered else axis.name
        return Selection(matrix, labels, axis.levels, undeclared, axis.positions)

    def selection(self) -> Selection:
        """Return the term's levels, its control points, or else its coefficients."""
        term = self.term
        if term is None:
            inside = [t.name for t in self.terms if self.predictors[0] in t.predictors]
            raise ValueError(
                f"{self.name!r} has no coefficients of its own: see {listing(inside)}."
            )
        if isinstance(term.predictors[0], Factor | Spline) and not term.is_interaction:
            return self._curve(term.predictors[0], [term], {})
        rows = sparse.eye_array(len(term.columns), self.size, k=term.columns.start, format="csr")
        return Selection(rows, term.labels)

    def _require_bounds(self) -> None:
        """A term's coefficients bound it if it is a slope, or an average of them, or both."""
        assert self.term is not None
        for predictor in self.predictors:
            is_slope = type(predictor) is Numeric and predictor.width == 1
            if not is_slope and (reason := _why_not(predictor, Shape.BOUNDS)):
                raise self._refuse(Shape.BOUNDS, reason)
        if self.term.is_interaction:
            if any((_at_corners(block, {}).data < 0).any() for block in self.term.blocks):
                raise self._refuse(Shape.BOUNDS, "its contrasts have both signs. Use treatments")

    def _axis(self, shape: Shape) -> Predictor:
        """Return the predictor along which the shape runs: the only one, or the only spline."""
        splines = [p for p in self.predictors if isinstance(p, Spline)]
        if len(self.predictors) > 1 and len(splines) != 1:
            names = listing(p.name for p in self.predictors)
            raise self._refuse(shape, f"it could run along any of {names}. Name one of them")
        return (splines or self.predictors)[0]

    def _require_sole_reader(self, axis: Predictor, others: list[Predictor], shape: Shape) -> None:
        """Refuse a shape if ``axis`` cannot change without other predictors changing too."""
        read = axis.expression.columns.keys()
        rivals = [p for p in others if read & p.expression.columns.keys()]
        if read and read <= {name for p in rivals for name in p.expression.columns}:
            raise self._refuse(
                shape,
                f"{listing(read)} also enters through {listing(p.name for p in rivals)}. Leave "
                "that out, or compute it as a column of its own",
            )

    def _require_corners(self, partner: Predictor, shape: Shape) -> None:
        """Refuse an interaction with a predictor that need not be an average of its corners."""
        if isinstance(partner, Spline) and (reason := _why_not(partner, Shape.BOUNDS)):
            raise self._refuse(shape, reason)
        if not isinstance(partner, Factor | Spline) and not partner.indicator:
            raise self._refuse(
                shape,
                f"it changes without limit with {partner.name!r}. Write that as a factor, or "
                "as bs(..., degree=1), which is a line over the range of the data",
            )

    def curves(self, shape: Shape) -> list[Selection]:
        """Return a sequence for each combination of the corners of the interacting predictors."""
        if shape is Shape.BOUNDS:
            chosen = self.selection()
            self._require_bounds()
            return [chosen]
        axis = self._axis(shape)
        if reason := _why_not(axis, shape):
            raise self._refuse(shape, reason)
        predictors = dict.fromkeys(p for term in self.terms for p in term.predictors)
        others = [p for p in predictors if p is not axis]
        self._require_sole_reader(axis, others, shape)
        terms = [term for term in self.terms if axis in term.predictors]
        partners = [p for p in others if any(p in term.predictors for term in terms)]
        for partner in partners:
            self._require_corners(partner, shape)
        sizes = [len(_corner_names(partner)) for partner in partners]
        if math.prod(sizes) > MAX_CURVES:
            limit = f"it has {math.prod(sizes):,} curves, and the limit is {MAX_CURVES:,}"
            raise self._refuse(shape, limit)
        return [
            self._curve(axis, terms, dict(zip(partners, corners, strict=True)))
            for corners in itertools.product(*map(range, sizes))
        ]


def term_views(terms: list[Term], size: int) -> dict[str, TermView]:
    """Return each term under every name that a rule may call it by, for ``size`` coefficients."""
    views: dict[str, _View] = {}
    for predictor in (p for term in terms for p in term.predictors):
        if isinstance(predictor, Factor | Spline):
            views[predictor.name] = _View(predictor.name, (predictor,), None, terms, size)
    for term in terms:
        if term.labels and term.labels != [term.name]:
            view = _View(term.name, term.predictors, term, terms, size)
            names = [p.name for p in term.predictors]
            views |= {":".join(order): view for order in (names, names[::-1])}
    # A factor also goes by the name of its column, unless that name means something else too.
    by_column: dict[str, list[_View]] = {}
    for view in views.values():
        first = view.predictors[0]
        is_factor = len(view.predictors) == 1 and isinstance(first, Factor)
        if is_factor and len(first.expression.columns) == 1:
            (column,) = first.expression.columns
            by_column.setdefault(column, []).append(view)
    taken = {*views, *(label for term in terms for label in term.labels)}
    aliases = {name: same[0] for name, same in by_column.items() if len(same) == 1}
    return {**views, **{name: view for name, view in aliases.items() if name not in taken}}
