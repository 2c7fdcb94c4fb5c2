"""The lasso: plain, weighted, adaptive, or as a bound."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, override

import numpy as np
import pandas as pd
from scipy import sparse

from fatso_pm.design.grouping import Grouping
from fatso_pm.errors import floats, one_of, unknown
from fatso_pm.priors.base import PenaltyWeights, Prior
from fatso_pm.priors.compiled import PriorTerm
from fatso_pm.priors.groups import GroupsArgument, read_groups

# For adaptive weights, a first coefficient counts as at least this share of the largest.
LEAST_SHARE = 1e-8


def lasso(
    *,
    lam: float | None = None,
    k: float | None = None,
    bound: float | None = None,
    weights: Any = None,
    groups: Any = None,
) -> Prior:
    """The lasso, with the penalty ``sum(weights * abs(b))``.

    Parameters
    ----------
    lam, k, bound : float, optional
        The strength, in at most one spelling. Left out, it is learned. ``bound=s`` is the form
        ``penalty <= s``, uniform on that ball as a prior.
    weights : array, mapping or "adaptive", optional
        One for each predictor, as an array or by name; 0 leaves it unpenalised. "adaptive" takes
        ``1 / abs(b)`` from a first fit without rules: unpenalised if there are at least twice
        as many observations as coefficients, and a ridge otherwise.
    groups : None, "terms" or dict
        As for `fatso`. With groups this is the group lasso, whose penalty is the sum of their
        sizes. The columns of a group share one weight, which may be given under the group's name.

    Returns
    -------
    Prior
        A ``prior`` for `Regression`.

    Raises
    ------
    ValueError
        If the strength or a weight is negative, the bound or a weight is infinite, the strength is
        given twice, or ``groups`` has another form or comes with ``bound``.

    Examples
    --------
    >>> lasso(k=2, weights="adaptive")
    lasso(weights='adaptive', k=2)
    """
    if isinstance(weights, str):
        one_of("weights", weights, ["adaptive"])
    elif weights is not None:
        if isinstance(weights, Mapping | pd.Series):
            weights = {str(name): float(value) for name, value in dict(weights).items()}
            values = np.array(list(weights.values()))
        else:
            weights = values = floats(weights)
        if values.ndim != 1 or not (np.isfinite(values) & (values >= 0)).all():
            raise ValueError("The lasso's weights must be a list of finite numbers of at least 0.")
    if bound == math.inf:
        raise ValueError("bound must be finite; priors.flat() has no bound.")
    return Lasso(lam=lam, k=k, bound=bound, weights=weights, groups=read_groups(groups))


@dataclass(frozen=True, repr=False, kw_only=True, eq=False)
class Lasso(Prior):
    """Independent Laplace distributions, of the given scale."""

    bound: float | None = None
    weights: Any = None
    groups: GroupsArgument = None

    name = "lasso"
    strengths = ("lam", "k", "bound")
    tunable = ("k", "bound")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bound is not None and self.groups is not None:
            raise ValueError("The group lasso has no form with a bound. Give, or vary, k.")

    def _key(self) -> tuple:
        weights = self.weights
        if isinstance(weights, dict):
            weights = frozenset(weights.items())
        elif isinstance(weights, np.ndarray):
            weights = tuple(weights)
        return self.lam, self.k, self.bound, weights, repr(self.groups)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Lasso) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    @property
    @override
    def radius(self) -> float | None:
        return self.bound

    @override
    def penalty_weights(self, p: int) -> PenaltyWeights:
        return PenaltyWeights(l1=1.0)

    @property
    @override
    def grouped_by(self) -> GroupsArgument:
        return self.groups

    @override
    def coefficient_weights(
        self, names: list[str], grouping: Grouping, penalised: np.ndarray
    ) -> np.ndarray:
        weights, given = np.ones(len(penalised)), self.weights
        if given is None or self.is_adaptive:
            return weights
        if isinstance(given, dict):
            for name in given.keys() - {*names, *grouping.names}:
                raise unknown("coefficient in the lasso's weights", name, names + grouping.names)
            of_terms = np.array([given.get(name, 1.0) for name in grouping.names])
            pairs = zip(names, of_terms[grouping.of_column], strict=True)
            given = np.array([given.get(name, of_term) for name, of_term in pairs])
        if len(given) == len(names):
            weights[: len(names)] = given
        elif len(given) == penalised.sum():
            weights[penalised] = given
        else:
            raise ValueError(f"The lasso has {len(given)} weights, for {len(names)} predictors.")
        if self.groups is not None:
            shrunk = np.flatnonzero(penalised & (weights > 0))
            terms, of_term = grouping.of_column[shrunk], np.zeros(len(grouping.names))
            of_term[terms] = weights[shrunk]
            for term in terms[of_term[terms] != weights[shrunk]]:
                raise ValueError(
                    f"The columns of {grouping.names[term]!r} have different weights, but a group "
                    "has only one. Give it under the group's name."
                )
        return weights

    @property
    @override
    def is_adaptive(self) -> bool:
        return isinstance(self.weights, str)

    @override
    def adaptive_weights(self, first: np.ndarray) -> np.ndarray:
        size = np.abs(first)
        return 1 / np.maximum(size, LEAST_SHARE * (size.max() or 1.0))

    @override
    def distribution(self, scale: Any, p: int, differences: sparse.csr_array | None) -> Any:
        import pymc as pm

        return pm.Laplace.dist(0, scale, shape=p)

    @override
    def group_distribution(self, scale: Any, of_coordinate: np.ndarray) -> Any:
        from fatso_pm.distributions.groups import GroupLaplace

        return GroupLaplace(of_coordinate).resized((), scale)

    @override
    def typical_lengths(self, dimensions: np.ndarray) -> np.ndarray:
        return np.sqrt(dimensions * (dimensions + 1))  # each is gamma, of that shape

    @property
    @override
    def compiled(self) -> PriorTerm:
        return PriorTerm.NET
