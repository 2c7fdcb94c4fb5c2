"""From the strength that a user gave to ``k``, and the range of ``k`` that is worth trying."""

from contextlib import suppress

import numpy as np
from scipy.optimize import brentq

from fatso_pm.errors import ConvergenceError, NoModeError
from fatso_pm.families.glm import Binomial, Gaussian, Poisson
from fatso_pm.families.quantiles import Quantile
from fatso_pm.priors import Prior
from fatso_pm.problem import Problem
from fatso_pm.solvers.modes import Mode, ModeFinder

GRID = 50
STRIDE = 2  # decades of strength by which a grid grows at a time
MOST_DECADES = 22  # a penalty that much weaker is lost in rounding
MOST_HALVINGS = round(MOST_DECADES / np.log10(2))
CURVED_DECADES = 11  # the cone solver's tolerance; under curved rules, weaker ones only cost time
ROUNDING = 1e-14  # a deviance this far below the strongest fit's is an exact fit
WIDE_UNEXPLAINED = 0.1  # when p >= n, a fit that leaves less of the deviance is near interpolation
BOUND_ROOM = 1e-9  # keeps the smallest bound feasible in spite of rounding


def mode_for(finder: ModeFinder, prior: Prior, previous: Mode | None = None) -> Mode:
    """Return the mode under a prior whose strength is given, in any spelling."""
    problem = finder.problem
    lam = prior.fixed_lam(int(problem.penalised.sum()))
    if lam is None:
        return finder.at(prior, previous)
    if problem.family.has_sigma and problem.sigma is None:
        return _joint_mode(finder.under(prior), lam)
    return finder.under(prior).solve(lam * (problem.sigma or 1.0) ** 2, previous)


def _joint_mode(finder: ModeFinder, lam: float) -> Mode:
    """Minimise over sigma too. Its local optima solve ``k = lam * RSS(k) / n``; take the best."""
    problem, n = finder.problem, finder.problem.n
    reference = reference_strength(finder)
    last = finder.solve(reference)

    def variance(k: float) -> float:
        nonlocal last
        last = finder.solve(k, last)
        return 2 * last.loss / n

    largest = variance(1e8 * reference)
    falling = [variance(k * reference) for k in (1e-2, 1e-4, 1e-6, 1e-8)]
    saturated = len(problem.response.y) <= problem.size and falling[-1] < 0.01 * falling[-2]
    if saturated or not falling[-1] > 1e-14 * largest:
        raise NoModeError(
            "The model can fit the data exactly (as when p >= n), so the mode that is joint in "
            "sigma collapses to sigma = 0. Pass `sigma` to Regression, or give the strength as `k`."
        )

    def excess(log_variance: float) -> float:
        return float(np.log(variance(lam * np.exp(log_variance))) - log_variance)

    low = np.log(min(falling[-1], variance(1e-3 * lam * falling[-1]))) - 0.1
    grid = np.linspace(np.log(max(largest, variance(1e3 * lam * largest))) + 0.1, low, 40)
    signs = np.array([excess(point) for point in grid]) > 0
    best, value = last, np.inf
    for i in np.flatnonzero(signs[1:] & ~signs[:-1]):
        root = brentq(excess, grid[i + 1], grid[i], xtol=1e-13)
        mode = finder.solve(lam * np.exp(root), last)
        if (objective := n * root / 2 + lam * mode.penalty) < value:
            best, value = mode, objective
    return best


def reference_strength(finder: ModeFinder) -> float:
    """Return a ``k`` at which the penalty pulls about as hard as the loss does."""
    penalty, penalised = finder.problem.penalty, finder.problem.penalised
    gradient, curvature = finder.loss.sizes
    corner = penalty.l1.copy()
    if penalty.differences is not None and not corner.any():
        corner = abs(penalty.differences).sum(axis=0)
    if corner.any():
        return float(gradient / corner[corner > 0].min())
    return float(curvature / (penalty.l2 + penalty.fatso**2)[penalised].min())


def _strongest(finder: ModeFinder) -> tuple[float, Mode]:
    """Return the ``k`` beyond which the mode hardly moves, and the mode there."""
    penalty, k = finder.problem.penalty, reference_strength(finder)
    if not penalty.l1.any() and penalty.differences is None:
        # A squared penalty never stops shrinking. Ridge shares its pull among all columns.
        k *= 100 if penalty.fatso.any() else 1000
        return k, finder.solve(k)
    if not len(finder.problem.rules) and penalty.differences is None and not finder.loss.hinges:
        mode = finder.solve(np.inf)
        corners = penalty.l1 > 0
        k = float((np.abs(mode.solution.pull[corners]) / penalty.l1[corners]).max()) or k
        return k, mode
    mode = finder.solve(1e3 * k)
    weak = finder.solve(1e-3 * k, mode)
    far = 1e-3 * np.abs(weak.solution.x - mode.solution.x).max()
    low, high = np.log(1e-3 * k), np.log(1e3 * k)
    for _ in range(8 if far > 1e-12 * finder.length else 1):
        middle = (low + high) / 2
        moved = np.abs(finder.solve(np.exp(middle), mode).solution.x - mode.solution.x).max()
        low, high = (middle, high) if moved > far + 1e-12 * finder.length else (low, middle)
    return float(np.exp(high)), mode


def _representable(top: float, strongest: Mode) -> tuple[float, Mode]:
    """Weaken the strongest penalty until no observed event has a fitted mean that underflows.

    Where rules keep coefficients from zero, a strong penalty can push a fit that far.
    """
    problem, mode = strongest.problem, strongest
    if not isinstance(problem.family, Binomial | Poisson):
        return top, strongest
    for k in top * 0.5 ** np.arange(MOST_HALVINGS):
        with suppress(ConvergenceError):
            mode = mode if k == top else mode.finder.solve(k, mode)
            if problem.family.mean(problem.eta(mode.solution.x))[problem.response.y > 0].all():
                return float(k), mode
    return top, strongest


def is_scale_free(problem: Problem) -> bool:
    """Say whether the deviance is in the response's units, with no known noise to compare it to."""
    return isinstance(problem.family, Gaussian | Quantile) and problem.sigma is None


def _deviance(mode: Mode) -> float:
    problem = mode.problem
    return problem.family.deviance(problem.eta(mode.solution.x), problem.response)


def _decades_to_go(finder: ModeFinder, strongest: Mode, top: float, wide: bool) -> float:
    """Return by how many decades the penalty must fall below ``top`` until the fit stops gaining.

    The fit can rest for decades and then gain again, as it does when columns are nearly collinear
    or the penalty's parts are in different units. So the search always goes to the far end.
    """
    problem, first = finder.problem, _deviance(strongest)
    enough = first * (WIDE_UNEXPLAINED if wide else ROUNDING)
    scale_free = is_scale_free(problem)
    if not scale_free:
        enough = max(enough, (problem.sigma or 1.0) ** 2)
    deviances: list[float] = []
    mode = strongest
    for decades in range(1 + (CURVED_DECADES if finder.solver.curved else MOST_DECADES)):
        try:
            mode = finder.solve(top * 10.0**-decades, mode)
        except ConvergenceError:
            break
        deviances.append(_deviance(mode))
        if deviances[-1] <= enough:
            break
    if not deviances:
        return 0.0
    if scale_free:
        enough = max(enough, min(deviances) / problem.response.count)  # one observation's worth
    return float(np.argmax(np.array(deviances) <= min(deviances) + enough))


def strength_grid(finder: ModeFinder) -> np.ndarray:
    """Return falling values of ``k``, from where the mode stops moving to nearly no penalty."""
    problem, penalty = finder.problem, finder.problem.penalty
    wide = problem.is_wide
    top, strongest = _strongest(finder)
    top, strongest = _representable(top, strongest.checked())
    if penalty.l1.any() or penalty.differences is not None:
        decades = 2.5 if wide else 4.0
    else:
        decades = 5.5 if wide else 6.5
    # Unequal weights let some coefficients enter much later than others.
    weights = (penalty.l1 + penalty.l2 + penalty.fatso**2)[problem.penalised]
    if weights.min() > 0:
        decades += np.log10(np.median(weights) / weights.min()) / (2 if wide else 1)
    points = GRID // 2 if finder.solver.curved else GRID
    step = decades / (points - 1)
    points = max(points, 1 + int(np.ceil(_decades_to_go(finder, strongest, top, wide) / step)))
    return top * 10 ** (-step * np.arange(points))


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
