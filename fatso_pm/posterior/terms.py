"""The coordinates of whole terms, as a posterior needs them: in the user's units."""

from functools import cached_property

import numpy as np
from scipy import sparse

from fatso_pm.priors import Prior
from fatso_pm.problem import Problem


class WholeTerms:
    """The prior applies to the lengths of the groups of the penalised ``to_prior @ b``.

    The matrices cover the first ``size`` coefficients, and leave the unpenalised ones as they are.

    Attributes
    ----------
    of_coordinate
        The number of the group of each penalised coordinate, from 0.
    sd
        Roughly the prior sd of each of those coordinates, as a multiple of the scale.
    """

    def __init__(self, problem: Problem, prior: Prior, size: int) -> None:
        assert problem.groups is not None
        groups, scaling = problem.groups, problem.scaling
        self.groups, self.size = groups, size
        self.penalised = problem.penalised[:size]
        self.of_coordinate = np.unique(
            groups.of_coefficient[problem.penalised], return_inverse=True
        )[1]
        dimensions = np.bincount(self.of_coordinate)
        self.sd = (prior.typical_lengths(dimensions) / np.sqrt(dimensions))[self.of_coordinate]

        multipliers = problem.to_prior * problem.coefficient_weights
        u_per_theta = np.where(problem.penalised, multipliers, scaling.sizes_to_user(1.0))
        to_prior = scaling.slope_rows_to_user(sparse.diags_array(u_per_theta) @ groups.root)
        from_prior = groups.inverse @ sparse.diags_array(1 / u_per_theta)
        self.to_prior = to_prior.tocsr()[:size, :size]
        self.from_prior = scaling.slope_directions_to_user(from_prior)[:size, :size]
        self._u_per_b = (u_per_theta * scaling.sizes_from_user(1.0))[:size]

    @cached_property
    def marginal_sd(self) -> np.ndarray:
        """Roughly the prior sd of each penalised coefficient, as a multiple of the scale."""
        return np.sqrt(self.from_prior[:, self.penalised] ** 2 @ self.sd**2)

    def coordinate_sd(self, scale: float) -> np.ndarray:
        """Return the prior sd of each penalised coordinate, in the units of its own coefficient."""
        return scale * self.sd / self._u_per_b[self.penalised]

    def mixing(self, ruled: np.ndarray) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Return the map from coordinates in those units to ``b``, and roughly its inverse.

        Groups that move a ``ruled`` coefficient keep their coefficients as coordinates.
        """
        moves_ruled = np.zeros(len(self.groups.multipliers), bool)
        moves_ruled[: self.size] = ruled @ abs(self.from_prior) > 0
        is_mixed = self.penalised & ~self.groups.spread(moves_ruled)[: self.size]
        mixed = sparse.diags_array(1.0 * is_mixed)
        kept, units = sparse.eye_array(self.size) - mixed, sparse.diags_array(self._u_per_b)
        back = mixed @ sparse.diags_array(1 / self._u_per_b) @ self.to_prior + kept
        return (self.from_prior @ units @ mixed + kept).tocsr(), back.tocsr()
