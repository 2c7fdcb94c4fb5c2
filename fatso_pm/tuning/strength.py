"""From the strength that a user gave to ``k``, and the range of ``k`` that is worth trying."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fatso_pm.errors import ConvergenceError
from fatso_pm.priors import Prior
from fatso_pm.problem import Problem
from fatso_pm.solvers.modes import Mode, ModeFinder, reference_strength
from fatso_pm.solvers.quadratic import CHEAP_GRAM
from fatso_pm.tuning.sigma import joint_mode

GRID = 50
STRIDE = 2  # decades of strength by which a grid grows at a time
MOST_DECADES = 22  # a penalty that much weaker is lost in rounding
MOST_HALVINGS = round(MOST_DECADES / np.log10(2))
CURVED_DECADES = 11  # the cone solver's tolerance; under curved rules, weaker ones only cost time
ROUNDING = 1e-14  # a deviance this far below the strongest fit's is an exact fit
WIDE_UNEXPLAINED = 0.1  # when p >= n, a fit that leaves less of the deviance is near interpolation
BOUND_ROOM = 1e-9  # keeps the smallest bound feasible in spite of rounding
# A squared penalty never stops shrinking, so its grid starts this far above the reference strength.
# The ridge needs more, since it shares its force among all columns.
FATSO_TOP, RIDGE_TOP = 100, 1000
# Where no formula gives the strength at which the mode starts to move, bisection seeks it within
# this factor of the reference. A move counts from a share of the whole way, above rounding.
SEARCHED, BISECTIONS = 1e3, 8
MOVE_SHARE, MOVE_ROUNDING = 1e-3, 1e-12
# The decades that a grid spans, for a penalty with corners and for a squared one.
CORNER_DECADES, SQUARED_DECADES = 4.0, 6.5
WIDE_CORNER_DECADES, WIDE_SQUARED_DECADES = 2.5, 5.5


def mode_for(finder: ModeFinder, prior: Prior, previous: Mode | None = None) -> Mode:
    """Return the mode under a prior whose strength is given, in any spelling."""
    problem = finder.problem
    lam = prior.fixed_lam(problem.n_sizes)
    if lam is None:
        return finder.at(prior, previous)
    finder = finder.under(prior)
    if problem.has_unknown_sigma:
        return joint_mode(finder, lam, reference_strength(finder))
    return finder.solve(lam * (problem.sigma or 1.0) ** 2, previous)


def _strongest_by_bisection(finder: ModeFinder, reference: float) -> tuple[float, Mode]:
    strong = finder.solve(SEARCHED * reference)

    def distance(k: float) -> float:
        return np.abs(finder.solve(k, strong).solution.x - strong.solution.x).max()

    rounding = MOVE_ROUNDING * finder.length
    noticeable = MOVE_SHARE * distance(reference / SEARCHED)
    low, high = np.log(reference / SEARCHED), np.log(SEARCHED * reference)
    for _ in range(BISECTIONS if noticeable > rounding else 1):
        middle = (low + high) / 2
        if distance(np.exp(middle)) > noticeable + rounding:
            low = middle
        else:
            high = middle
    return float(np.exp(high)), strong


def _strongest(finder: ModeFinder) -> tuple[float, Mode]:
    """Return the ``k`` beyond which the mode hardly moves, and the mode there."""
    problem, penalty = finder.problem, finder.problem.penalty
    reference = reference_strength(finder)
    if not penalty.l1.any() and penalty.differences is None:
        k = reference * (FATSO_TOP if penalty.fatso.any() else RIDGE_TOP)
        return k, finder.solve(k)
    tied = len(problem.rules) or penalty.differences is not None
    if tied or finder.loss.hinges or problem.family.unknown_parameter:
        return _strongest_by_bisection(finder, reference)
    # The first coefficient enters where its gradient reaches its corner.
    empty, corners = finder.solve(np.inf), penalty.l1 > 0
    entries = penalty.signals(empty.solution.lagrangian_gradient)[corners] / penalty.l1[corners]
    return float(entries.max()) or reference, empty


def _representable(finder: ModeFinder, top: float, strongest: Mode) -> tuple[float, Mode]:
    """Weaken the strongest penalty until no observed event has a fitted mean that underflows.

    Where rules keep coefficients from zero, a strong penalty can push a fit that far.
    """
    problem, mode = finder.problem, strongest
    for k in top * 0.5 ** np.arange(MOST_HALVINGS):
        with suppress(ConvergenceError):
            mode = mode if k == top else finder.solve(k, mode)
            if problem.family.is_representable(mode.eta, problem.response):
                return float(k), mode
    return top, strongest


def is_scale_free(problem: Problem) -> bool:
    """Say whether the deviance is in the response's units, with no known noise to compare it to."""
    return problem.family.in_response_units and problem.sigma is None


def _deviance(finder: ModeFinder, mode: Mode) -> float:
    # The finder's loss holds any parameter of the family at one value, so that deviances compare.
    return finder.loss.problem.family.deviance(mode.eta, finder.problem.response)


def _most_decades(finder: ModeFinder) -> int:
    return CURVED_DECADES if finder.solver.curved else MOST_DECADES


def _decades_to_go(finder: ModeFinder, strongest: Mode, top: float, usual: int) -> float:
    """Return by how many decades ``k`` must fall below ``top`` until the fit stops improving.

    The fit can rest for decades and then improve again, as it does when columns are nearly
    collinear or the penalty's parts are in different units. So the search goes to the far end.
    Any number up to the ``usual`` one will do for all that are smaller.
    """
    wide, most = finder.problem.is_wide, _most_decades(finder)
    problem, first = finder.problem, _deviance(finder, strongest)
    enough = first * (WIDE_UNEXPLAINED if wide else ROUNDING)
    scale_free = is_scale_free(problem)
    if not scale_free:
        enough = max(enough, (problem.sigma or 1.0) ** 2)

    def first_good_enough(steps: Iterable[int]) -> int:
        deviances, mode = {}, strongest
        for decades in steps:
            try:
                mode = finder.solve(top * 10.0**-decades, mode)
            except ConvergenceError:
                break
            deviances[decades] = _deviance(finder, mode)
            if deviances[decades] <= enough:
                break
        if not deviances:
            return 0
        least = min(deviances.values())
        # For a deviance without a scale, one observation's worth.
        allowance = max(enough, least / problem.response.count) if scale_free else enough
        return next(decades for decades, value in deviances.items() if value <= least + allowance)

    # Most data need no more, which two long jumps show. On a large face, short steps cost less.
    may_jump = not wide and problem.size <= CHEAP_GRAM
    if may_jump and usual < most and first_good_enough([usual, most]) == usual:
        return usual
    return first_good_enough(range(1 + most))


class Grid(NamedTuple):
    """Falling values of ``k``, ``step`` decades apart, from where the mode stops moving."""

    usual: np.ndarray
    step: float
    strongest: Mode

    @property
    def weakest(self) -> float:
        """The least ``k`` that is ever tried."""
        return self.usual[0] * 10.0 ** -_most_decades(self.strongest.finder)

    def further(self, finder: ModeFinder) -> np.ndarray:
        """Return the weaker values over which the fit still improves. Most data have none."""
        top, points = self.usual[0], len(self.usual)
        needed = _decades_to_go(finder, self.strongest, top, int(self.step * (points - 1)))
        return top * 10 ** (-self.step * np.arange(points, 1 + int(np.ceil(needed / self.step))))


def usual_grid(finder: ModeFinder) -> Grid:
    """Return the strengths that suit most data."""
    problem, penalty = finder.problem, finder.problem.penalty
    wide = problem.is_wide
    top, strongest = _strongest(finder)
    top, strongest = _representable(finder, top, strongest.checked())
    if penalty.l1.any() or penalty.differences is not None:
        decades = WIDE_CORNER_DECADES if wide else CORNER_DECADES
    else:
        decades = WIDE_SQUARED_DECADES if wide else SQUARED_DECADES
    # Unequal weights let some coefficients enter much later than others.
    weights = (penalty.l1 + penalty.l2 + penalty.fatso**2)[problem.leading]
    if weights.min() > 0:
        decades += np.log10(np.median(weights) / weights.min()) / (2 if wide else 1)
    points = GRID // 2 if finder.solver.curved else GRID
    step = decades / (points - 1)
    return Grid(top * 10 ** (-step * np.arange(points)), step, strongest)


def strength_grid(finder: ModeFinder) -> np.ndarray:
    """Return falling values of ``k``, from where the mode stops moving to nearly no penalty."""
    grid = usual_grid(finder)
    return np.r_[grid.usual, grid.further(finder)]


def beyond(strengths: np.ndarray) -> np.ndarray:
    """Continue an even grid of strengths past its last value, for `STRIDE` decades."""
    ratio = strengths[-1] / strengths[-2]
    return strengths[-1] * ratio ** np.arange(1, 1 + np.ceil(STRIDE / abs(np.log10(ratio))))


def bounds_at(finder: ModeFinder, strengths: np.ndarray) -> np.ndarray:
    """Return as many rising bounds, which pass through the modes of these falling strengths."""
    penalties, mode = [], None
    for k in strengths:
        with suppress(ConvergenceError):
            mode = finder.solve(k, mode)
            penalties.append(mode.penalty)
    if not penalties:
        return np.zeros(0)
    bounds = np.sort(penalties)
    # A mode can rest at a vertex over many strengths, and the bounds then fill the gaps between.
    bounds = bounds[np.diff(bounds, prepend=-1.0) > 2 * BOUND_ROOM * bounds]
    bounds[0] *= 1 + BOUND_ROOM
    places = np.linspace(0, len(bounds) - 1, len(strengths))
    return np.unique(np.interp(places, np.arange(len(bounds)), bounds))
