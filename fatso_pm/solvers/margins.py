"""The linear functions of the coefficients through which a likelihood sees them.

A loss cannot rise along a direction that lowers no margin and leaves the pinned margins alone.
Along any other direction it eventually grows without limit.
"""

import numpy as np
from scipy import sparse, special

from fatso_pm.families.base import Response
from fatso_pm.families.glm import Binomial, Poisson
from fatso_pm.families.survival import Cox
from fatso_pm.problem import Problem

# Up to this many directions, products with the data are cheaper than their columns' Gram matrix.
FEW_DIRECTIONS = 8
# Past this margin the complementary log-log link's exp(-exp(margin)) is below exp(-160,000).
LARGEST_GUMBEL_MARGIN = 12.0


def _risk_order(response: Response) -> tuple[sparse.csr_array, np.ndarray]:
    """Say that each event's risk is the largest in its risk set, by one comparison a row.

    The first event at each time leads. It is compared with the leader before it, and every other
    row with the last leader for whom that row was at risk. Tied events must keep equal risks.
    """
    time, event = response.y, response.status > 0
    times, first = np.unique(time[event], return_index=True)
    leaders = np.flatnonzero(event)[first]
    place = np.searchsorted(times, time, side="right") - 1
    place[leaders] -= 1
    rows = np.flatnonzero(place >= 0)
    above = leaders[place[rows]]
    eye = sparse.eye_array(len(time), format="csr")
    return eye[above] - eye[rows], event[rows] & (time[rows] == time[above])


def _good_side(problem: Problem) -> np.ndarray:
    """Return 1 or -1 for rows that fit ever better as eta rises or falls, and 0 for the rest."""
    family, response = problem.family, problem.response
    if isinstance(family, Poisson):
        return -1.0 * (response.y == 0)
    if not isinstance(family, Binomial):
        return np.zeros(len(response.y))
    if family.ceiling is not None:
        return -1.0 * (response.y == response.trials)
    return 1.0 * (response.y == response.trials) - (response.y == 0)


class Margins:
    """``operator @ eta``. The ``pinned`` margins raise the loss whichever way they run."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.matrix = problem, problem.matrix
        self.compares_rows = isinstance(problem.family, Cox)
        if self.compares_rows:
            self.operator, self.pinned = _risk_order(problem.response)
            self.mass = np.ones(len(self.pinned))
        else:
            side = _good_side(problem)
            self.pinned, self.mass = side == 0, problem.response.mass
            steps = np.arange(len(side) + 1)
            self.operator = sparse.csr_array((side + self.pinned, steps[:-1], steps))

    def __len__(self) -> int:
        return len(self.pinned)

    def along(self, direction: np.ndarray) -> np.ndarray:
        """Return the rate at which each margin changes along a direction."""
        return self.operator @ self.matrix.times(direction)

    def rows(self, which: np.ndarray) -> np.ndarray:
        """Return some margins as dense rows on the standardised coefficients."""
        return self.matrix.combine_rows(self.operator[which])

    def gram(self, basis: sparse.csr_array, counted: np.ndarray | bool = True) -> np.ndarray:
        """Return the mean cross products of the ``counted`` margins along the basis's columns."""
        weights = self.mass * counted / (self.mass.sum() or 1.0)
        if basis.shape[1] <= FEW_DIRECTIONS:
            rates = np.column_stack([self.along(column) for column in basis.toarray().T])
            return rates.T @ (weights[:, None] * rates)

        def weigh(columns: np.ndarray) -> np.ndarray:
            return self.operator.T @ (weights[:, None] * (self.operator @ columns))

        used = np.flatnonzero(np.diff(basis.indptr))
        gram = self.matrix.gram(used, used, weigh if self.compares_rows else weights)
        return basis[used].T @ gram @ basis[used]

    def log_tails(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log of the loss that each margin leaves when it is large, and its slope."""
        margins = self.operator @ self.problem.eta(x)
        logs, slopes = -margins, np.full(len(margins), -1.0)
        link = getattr(self.problem.family, "link_name", None)
        if link == "probit":
            logs = special.log_ndtr(-margins)
            slopes = -np.sqrt(2 / np.pi) / special.erfcx(margins / np.sqrt(2))
        elif link == "cloglog":
            events = self.operator.diagonal() > 0
            capped = np.minimum(margins[events], LARGEST_GUMBEL_MARGIN)
            slopes[events] = -np.exp(capped)
            logs[events] = slopes[events] * (1 + margins[events] - capped)
        return logs + np.log(self.mass), slopes
