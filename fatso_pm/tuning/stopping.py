"""When cross-validation may leave the weak end of the default grid unscored.

A score can rise and fall again: correlated columns first fit noise along the direction that they
share, and their contrasts come in decades later. So a rise counts only once little is left to find.
See docs/mathematics.md, "Folds in lockstep".
"""

from contextlib import suppress

import numpy as np

from fatso_pm.errors import ConvergenceError, NoModeError
from fatso_pm.solvers.modes import Mode, ModeFinder
from fatso_pm.solvers.quadratic import CHEAP_GRAM

RISING = 4  # scores in a row that must rise for the score to have turned up
AMPLE_ROWS = 2  # for each column; with fewer, the weak end of the grid is close to interpolation
AGREEING = 0.8  # the share of the folds that must score worse than at the best, given ample rows
OVERFITTED = 0.5  # the share that `_is_overfitted` calls much


def _gain(before: Mode, after: Mode) -> float:
    """Return twice the rise in the log-likelihood."""
    problem, losses = before.problem, np.array([before.loss, after.loss])
    return float(-np.diff(problem.family.criterion_fit(losses, problem.n, problem.sigma))[0])


class EarlyStop:
    """Judges the scores of falling strengths, of which none would ever be below ``weakest``."""

    def __init__(self, finder: ModeFinder, weakest: float) -> None:
        self.finder = finder
        self.weakest = weakest
        self.modes: dict[float, Mode] = {}
        self.has_ample_rows = finder.problem.response.count >= AMPLE_ROWS * finder.problem.p

    def _mode(self, k: float) -> Mode:
        """Return the mode of all the data, from the nearest stronger one that is known."""
        if k not in self.modes:
            stronger = min((known for known in self.modes if known > k), default=k)
            self.modes[k] = self.finder.solve(k, self.modes.get(stronger))
        return self.modes[k]

    def _is_overfitted(self, best: Mode, latest: Mode) -> bool:
        """Say whether the fit has taken up much of the deviance, or of what noise could give."""
        problem, response = best.problem, best.problem.response
        at_best, left = (problem.family.deviance(mode.eta, response) for mode in (best, latest))
        of_noise = min(response.count, problem.p) * problem.n / response.count
        return left <= OVERFITTED * at_best or _gain(best, latest) >= OVERFITTED * of_noise

    def _only_noise_is_left(self, latest: Mode) -> bool:
        """Say whether dropping the penalty gains no more than a chi-square's mean and one sd."""
        end = self._mode(self.weakest)
        df = max(end.df - latest.df, 0.0)
        return bool(_gain(latest, end) <= df + np.sqrt(2 * df))

    def is_due(self, k: np.ndarray, scores: np.ndarray, se: np.ndarray, folds: np.ndarray) -> bool:
        """Say whether to stop, given each strength's mean score, its error, and each fold's."""
        best, latest = int(scores.argmin()), scores[-RISING - 1 :]
        if len(latest) <= RISING or not np.isfinite(latest).all() or (np.diff(latest) <= 0).any():
            return False
        if self.has_ample_rows:
            is_cheap = self.finder.problem.size <= CHEAP_GRAM  # or the rest of the grid costs less
            is_worse = is_cheap and (folds[:, -1] > folds[:, best]).mean() >= AGREEING
        else:
            is_worse = latest[-1] > scores[best] + se[best]
        if is_worse:
            with suppress(ConvergenceError, NoModeError), np.errstate(all="ignore"):
                at_best, at_latest = self._mode(k[best]), self._mode(k[-1])
                if self.has_ample_rows:
                    return self._only_noise_is_left(at_latest)
                return self._is_overfitted(at_best, at_latest)
        return False
