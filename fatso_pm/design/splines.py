"""formulaic's B-splines, with knots that always give a sound basis."""

from typing import Any

import numpy as np
from formulaic import FactorValues
from formulaic.transforms import basis_spline, stateful_transform

from fatso_pm.errors import count, listing


class SplineBasis(dict):
    """The columns of a B-spline by number, and what defines the curve that they make."""

    knots: np.ndarray
    degree: int
    extrapolation: str


def _inner_knots(x: np.ndarray, knots: np.ndarray, degree: int, placed: bool) -> np.ndarray:
    """Return the inner ones of all ``knots``, which were ``placed`` at quantiles or else given.

    A knot on the boundary, or one repeated too often, makes a column that is zero or a curve that
    jumps. A pile of equal values does that to quantiles, so those of the distinct values stand in.
    """
    low, high = knots[0], knots[-1]
    inner = np.sort(knots[degree + 1 : len(knots) - degree - 1])
    if len(outside := inner[(inner < low) | (inner > high)]) and not placed:
        raise ValueError(f"the knots {listing(outside)} lie outside the bounds [{low:g}, {high:g}]")
    inside = (low < inner) & (inner < high)
    values, repeats = np.unique(inner[inside], return_counts=True)
    if placed and (not inside.all() or repeats.max(initial=0) > max(degree, 1)):
        distinct = np.unique(np.r_[low, x[(low < x) & (x < high)], high])
        return np.quantile(distinct, np.linspace(0, 1, len(inner) + 2)[1:-1])
    return np.repeat(values, np.minimum(repeats, degree + 1))


@stateful_transform
def bs(
    x: Any,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: str = "raise",
    _state: Any = None,
) -> Any:
    """Return the basis of formulaic's ``bs``, whose arguments these are."""
    x = np.asarray(x, dtype=float)
    arguments = df, knots, count("degree", degree, 0), include_intercept, lower_bound, upper_bound
    if "knots" not in _state:
        # On the training rows, formulaic places the knots, and they are mended before any use.
        basis_spline(x, *arguments, extrapolation, _state=_state)
        proposed = np.array(_state["knots"], dtype=float)
        inner = _inner_knots(x, proposed, degree, placed=knots is None)
        _state["knots"] = np.pad(np.r_[proposed[0], inner, proposed[-1]], degree, "edge").tolist()
    low, high = _state["lower_bound"], _state["upper_bound"]
    if extrapolation in ("raise", "na") and len(outside := x[(x < low) | (x > high)]):
        raise ValueError(
            f"the spline spans [{low:g}, {high:g}], which leaves out {listing(outside, 3)}. Widen "
            "it with lower_bound and upper_bound, or give bs an `extrapolation`"
        )
    columns = basis_spline(x, *arguments, extrapolation, _state=_state)
    basis = SplineBasis(columns)
    basis.knots = np.array(_state["knots"])
    basis.degree = degree
    basis.extrapolation = extrapolation
    return FactorValues(basis, metadata=columns.__formulaic_metadata__)
