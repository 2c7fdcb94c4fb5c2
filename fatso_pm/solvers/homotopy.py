"""The exact path of a lasso under linear rules, which is piecewise linear in ``k``.

While the working set stays the same, the solution and the multipliers are linear in ``k``, so a
ratio test gives the interval on which that set is optimal. The solver finds the next set just
beyond the interval, which copes with pairs that enter together and with dependent rows.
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
NEGLIGIBLE_FORCE = 1e-9


class _Segment(NamedTuple):
    mode: Mode
    slope: np.ndarray
    low: float
    high: float


def _segment(mode: Mode, quadratic: Quadratic, matrix: np.ndarray) -> _Segment:
    solution, k = mode.solution, mode.k
    unit, rows = solution.program.at_strength(1.0), solution.program.at_strength(k)
    x, state, q = solution.x.copy(), solution.state.copy(), len(solution.x)
    face = faces.build_face(rows, state, x)
    gradient, push = quadratic.gradient(x), np.zeros(q)
    duals, dual_slope = np.zeros(len(state)), np.zeros(len(state))
    add_slopes(rows, state, gradient, duals)
    add_slopes(unit, state, push, dual_slope)
    factor = faces.restrict_hessian(face, quadratic.gram, quadratic.slot, np.zeros(q))
    cholesky(factor, quadratic.curvature)
    slope = -faces.expand(face, cholesky_solve(factor, faces.restrict(face, push)))
    # Entries are not rounded away one by one, which would break the ties among them.
    least = 1e-12 * np.abs(push).max() / quadratic.curvature
    slope *= np.abs(slope).max() > least
    turn = (quadratic.gram @ slope[quadratic.cached])[quadratic.slot] + push
    faces.multipliers(face, rows, state, gradient, duals)
    faces.multipliers(face, rows, state, turn, dual_slope)

    # Each condition reads gap + rate * (new k - k) >= 0.
    tight, loose = state == faces.TIGHT, np.abs(state) == 1
    above, below = tight & np.isfinite(rows.high), tight & np.isfinite(rows.low)
    noise = 1e-10 * np.abs(unit.high[np.isfinite(unit.high)]).max()
    primal = (state * (matrix @ slope))[loose]
    dual = np.r_[(unit.high - dual_slope)[above], (dual_slope - unit.low)[below]]
    least = max(least, 1e-10 * np.abs(slope).max())
    rate = np.r_[primal * (np.abs(primal) > least), dual * (abs(dual) > noise)]
    gap = np.r_[
        (state * (matrix @ x - rows.h))[loose],
        (rows.high - duals)[above],
        (duals - rows.low)[below],
    ]
    reach = np.maximum(gap, 0)[rate != 0] / rate[rate != 0]
    falling = rate[rate != 0] < 0
    low, high = reach[~falling].min(initial=k), (-reach[falling]).min(initial=np.inf)
    return _Segment(mode, slope, k - low, k + high)


def exact_path(finder: ModeFinder, guess: float) -> list[Mode]:
    """Return the modes at every knot, from the largest down to ``k = 0``."""
    quadratic = finder.loss.expansion(finder.start)
    quadratic.cache(np.arange(quadratic.size))
    matrix = finder.solver.program.matrix(finder.start)

    def probe(k: float, previous: Mode | None) -> _Segment:
        return _segment(finder.solve(k, previous), quadratic, matrix)

    # Below this strength, even the steepest corner exerts no force that the solver can resolve.
    slopes = finder.solver.program.at_strength(1.0).high
    negligible = NEGLIGIBLE_FORCE * quadratic.scale / slopes[np.isfinite(slopes)].max()
    segment = probe(guess, None)
    knots: list[Mode] = []
    while segment.high < 1e12 * guess:
        segment = probe(2 * segment.high, segment.mode)
    for _ in range(MAX_STEPS):
        edge = segment.low
        if edge <= max(negligible, 1e-12 * segment.mode.k):
            last = segment.mode.solution
            limit = replace(last, x=last.x - segment.mode.k * segment.slope)
            return [*knots, Mode(finder, 0.0, limit)]
        following = probe(edge * (1 - 1e-3), segment.mode)
        while following.high < edge * (1 - 1e-8):
            following = probe((following.high + edge) / 2, segment.mode)
        size = np.abs(np.r_[following.slope, segment.slope]).max()
        if np.abs(following.slope - segment.slope).max() > 1e-7 * size:
            knots.append(finder.solve(edge, segment.mode))
        segment = following
    raise ConvergenceError(f"The exact path has more than {MAX_STEPS:,} pieces; pass `values`.")
