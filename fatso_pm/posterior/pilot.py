"""A first fit, which tells the default priors how large the coefficients really are.

The defaults expect no coefficient to move the response by much more than it varies. Nearly
collinear columns, mixed units and rules that fight the data can all call for far more. So ridge
priors are tried, each ten times as wide as the last, and the narrowest whose BIC is not
decisively beaten is kept.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from fatso_pm.errors import ConvergenceError
from fatso_pm.families.glm import Gaussian
from fatso_pm.families.quantiles import Quantile
from fatso_pm.hyperpriors import WIDE, Hyperpriors
from fatso_pm.penalty import Penalty
from fatso_pm.problem import Problem
from fatso_pm.solvers.core import Solver
from fatso_pm.solvers.modes import ModeFinder

WIDTHS = 10.0 ** np.arange(13)
NO_GAIN = 0.1  # nats of likelihood that are not worth a wider prior
DECISIVE = 4.0  # nats by which a wider prior must win; noise does so under 1 time in 500
MOST_COLUMNS = 1000  # beyond this, or as many as there are rows, only unpenalised ones are fitted


class _Ladder:
    """Ridge modes of the ``free`` coefficients under the linear rules; the rest stay near zero."""

    def __init__(self, finder: ModeFinder, free: np.ndarray) -> None:
        self.finder, self.free, problem = finder, free, finder.problem
        defaults = Hyperpriors(problem, {})
        self.profiled = problem.family.has_sigma and problem.sigma is None
        self.variance = (defaults.spread if self.profiled else problem.sigma or 1.0) ** 2
        shared = defaults.strength_scale / max(problem.penalised.sum(), 1) ** 0.5
        penalised = shared / problem.prior_scale / problem.penalty_weights
        self.sd = np.where(problem.penalised, penalised, WIDE * defaults.spread)
        self.rules = replace(problem.standardised(problem.rules), curved=())
        self.start = finder.start

    def solve(self, width: float) -> tuple[np.ndarray, float]:
        """Return the mode, and minus its log-likelihood."""
        loss, precision = self.finder.loss, self.variance / (width * self.sd) ** 2
        penalty = Penalty(loss.sizes[0] * ~self.free, precision, np.zeros(len(self.sd)))
        self.start = x = loss.minimise(Solver(self.rules, penalty), 1.0, self.start).x
        if self.profiled:
            return x, self.finder.problem.n / 2 * np.log(loss.value(x) + np.finfo(float).tiny)
        return x, loss.value(x) / self.variance

    def information(self) -> np.ndarray:
        """Return the eigenvalues of the data's precision over the narrowest prior's."""
        problem, columns = self.finder.problem, np.flatnonzero(self.free)
        weights = problem.response.mass * self.finder.loss.sizes[1] / problem.n / self.variance
        sd = self.sd[columns]
        values = np.linalg.eigvalsh(
            problem.matrix.gram(columns, columns, weights) * np.outer(sd, sd)
        )
        return np.maximum(values, 0)


def pilot_fit(problem: Problem) -> np.ndarray | None:
    """Return the coefficients in the user's units, or None if there is nothing to learn from."""
    if isinstance(problem.family, Quantile):
        problem = replace(problem, family=Gaussian())  # only sizes matter
    free = ~problem.penalised | (not problem.is_wide and problem.p <= MOST_COLUMNS)
    finder = ModeFinder(replace(problem, rules=replace(problem.rules, curved=())))
    if free.sum() > MOST_COLUMNS or (not free[: problem.p].any() and finder.can_be_empty):
        return None
    ladder, rungs = _Ladder(finder, free), []
    try:
        rungs.append(ladder.solve(1.0))
        # The likelihood can rest for decades before a collinear pair comes in, so look far ahead.
        narrowest, least = ladder.start, -np.inf
        with suppress(ConvergenceError):
            least = ladder.solve(WIDTHS[-1])[1]
        ladder.start = narrowest
        for width in WIDTHS[1:]:
            if rungs[-1][1] <= least + NO_GAIN:
                break
            rungs.append(ladder.solve(width))
    except ConvergenceError:
        if not rungs:
            return None
    best = 0
    if len(rungs) > 1:
        information = np.outer(WIDTHS[: len(rungs)] ** 2, ladder.information())
        df = (information / (1 + information)).sum(1)
        scores = [misfit for _, misfit in rungs] + df * max(1.0, np.log(problem.n) / 2)
        best = int(np.argmax(scores <= scores.min() + DECISIVE))
    return problem.to_user(rungs[best][0])
