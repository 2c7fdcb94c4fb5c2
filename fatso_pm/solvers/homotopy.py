"""The exact path of a lasso under linear rules, which is piecewise linear in ``k``.

While the working set stays the same, the solution and the multipliers are linear in ``k``, so a
ratio test gives the interval on which that set is optimal. The solver finds the next set just
beyond the interval, which copes with pairs that enter together and with dependent rows.

See docs/mathematics.md, "The exact path".
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fatso_pm.errors import ConvergenceError
from fatso_pm.linalg import cholesky, cholesky_solve
from fatso_pm.solvers import faces
from fatso_pm.solvers.active_set import add_slopes
from fatso_pm.solvers.modes import Mode, ModeFinder
from fatso_pm.solvers.quadratic import Quadratic

MAX_STEPS = 50_000
# The path ends where the penalty's steepest slope is this share of a typical gradient, a hundred
# times what the solver resolves.
NEGLIGIBLE_PENALTY = 1e-9
# A knot this many times the first guess is rounding for infinity. One this share of the strength
# from which it was computed is rounding for zero.
HIGHEST_KNOT = 1e12
LOWEST_KNOT = 1e-12
# The solution stands still if its rate is below this share of the penalty's slope over a typical
# curvature, which is the rate that it would have if no row held it.
STANDSTILL = 1e-12
# A row's rate is rounding below this share of the solution's largest, and a multiplier's below
# this share of the penalty's steepest slope. Both come from solves, which lose digits.
RATE_ROUNDING = 1e-10
# The next segment is first sought this share below a knot: clear of its rounding, yet seldom past
# another knot.
PROBE_OFFSET = 1e-3
# Two segments meet if their ends differ by less than this share, which is the solver's accuracy.
SEGMENTS_MEET = 1e-8
# A smaller relative change in the solution's rate is a change of multipliers alone, and no knot.
LEAST_KINK = 1e-7


class _Segment(NamedTuple):
    """For ``low <= k <= high``, the solution is that of ``mode`` plus ``(k - mode.k) * slope``."""

    mode: Mode
    slope: np.ndarray
    low: float
    high: float


def _without_rounding(rates: np.ndarray, least: float) -> np.ndarray:
    return np.where(np.abs(rates) > least, rates, 0.0)


def _ratio_test(gaps: np.ndarray, rates: np.ndarray, k: float) -> tuple[float, float]:
    """Return the ends of the interval of ``t >= 0`` on which ``gaps + rates * (t - k) >= 0``."""
    gaps = np.maximum(gaps, 0)
    rising, falling = rates > 0, rates < 0
    room_below = (gaps[rising] / rates[rising]).min(initial=k)
    room_above = (gaps[falling] / -rates[falling]).min(initial=np.inf)
    return k - room_below, k + room_above


def _segment(mode: Mode, quadratic: Quadratic, matrix: np.ndarray) -> _Segment:
    """Return the piece of the path through ``mode``; ``matrix`` holds its program's rows."""
    program = mode.solution.program
    rows = program.at_strength(mode.k)
    # The slopes at strength 1 are the derivatives in k of those at any strength.
    unit = program.at_strength(1.0)
    x = mode.solution.x.copy()
    state = mode.solution.state.copy()
    face = faces.build_face(rows, state, x)
    gradient = quadratic.gradient(x)
    penalty_gradient = np.zeros(len(x))
    duals, dual_slope = np.zeros(len(state)), np.zeros(len(state))
    add_slopes(rows, state, gradient, duals)
    add_slopes(unit, state, penalty_gradient, dual_slope)

    # On the face, hessian @ slope + penalty_gradient = 0.
    factor = faces.restrict_hessian(face, quadratic.gram, quadratic.slot, np.zeros(len(x)))
    cholesky(factor, quadratic.curvature)
    slope = -faces.expand(face, cholesky_solve(factor, faces.restrict(face, penalty_gradient)))
    # Entries are not rounded away one by one, which would break the ties among them.
    standstill = STANDSTILL * np.abs(penalty_gradient).max() / quadratic.curvature
    if np.abs(slope).max() <= standstill:
        slope *= 0.0
    gradient_slope = (quadratic.gram @ slope[quadratic.cached])[quadratic.slot] + penalty_gradient
    faces.multipliers(face, rows, state, gradient, duals)
    faces.multipliers(face, rows, state, gradient_slope, dual_slope)

    # Each row that is off its corner must stay on its side.
    off_corner = (state == faces.ABOVE) | (state == faces.BELOW)
    primal_gaps = (state * (matrix @ x - rows.h))[off_corner]
    primal_rates = _without_rounding(
        (state * (matrix @ slope))[off_corner], max(standstill, RATE_ROUNDING * np.abs(slope).max())
    )
    # Each tight row's multiplier must stay between its two slopes.
    has_high = (state == faces.TIGHT) & np.isfinite(rows.high)
    has_low = (state == faces.TIGHT) & np.isfinite(rows.low)
    dual_gaps = np.r_[(rows.high - duals)[has_high], (duals - rows.low)[has_low]]
    dual_rates = _without_rounding(
        np.r_[(unit.high - dual_slope)[has_high], (dual_slope - unit.low)[has_low]],
        RATE_ROUNDING * np.abs(unit.high[np.isfinite(unit.high)]).max(),
    )
    low, high = _ratio_test(np.r_[primal_gaps, dual_gaps], np.r_[primal_rates, dual_rates], mode.k)
    return _Segment(mode, slope, low, high)


def exact_path(finder: ModeFinder, guess: float) -> list[Mode]:
    """Return the modes at every knot, from the largest down to ``k = 0``.

    The search for the largest knot starts at the strength ``guess``.
    """
    quadratic = finder.loss.expansion(finder.start)
    quadratic.cache(np.arange(quadratic.size))
    matrix = finder.solver.program.matrix(finder.start)

    def probe(k: float, previous: Mode | None) -> _Segment:
        return _segment(finder.solve(k, previous), quadratic, matrix)

    slopes = finder.solver.program.at_strength(1.0).high
    negligible = NEGLIGIBLE_PENALTY * quadratic.scale / slopes[np.isfinite(slopes)].max()
    segment = probe(guess, None)
    while segment.high < HIGHEST_KNOT * guess:
        segment = probe(2 * segment.high, segment.mode)
    knots: list[Mode] = []
    for _ in range(MAX_STEPS):
        knot = segment.low
        if knot <= max(negligible, LOWEST_KNOT * segment.mode.k):
            last = segment.mode.solution
            limit = replace(last, x=last.x - segment.mode.k * segment.slope)
            return [*knots, Mode(finder, 0.0, limit)]
        following = probe(knot * (1 - PROBE_OFFSET), segment.mode)
        while following.high < knot * (1 - SEGMENTS_MEET):
            following = probe((following.high + knot) / 2, segment.mode)
        size = np.abs(np.r_[following.slope, segment.slope]).max()
        if np.abs(following.slope - segment.slope).max() > LEAST_KINK * size:
            knots.append(finder.solve(knot, segment.mode))
        segment = following
    raise ConvergenceError(f"The exact path has more than {MAX_STEPS:,} pieces; pass `values`.")
