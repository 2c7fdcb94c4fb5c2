"""The flat prior."""

from dataclasses import dataclass
from typing import Any, override

from scipy import sparse

from fatso_pm.priors.base import PenaltyWeights, Prior
from fatso_pm.priors.compiled import PriorTerm


def flat() -> Prior:
    """No penalty: the mode is the maximum likelihood estimate under the rules.

    Returns
    -------
    Prior
        A ``prior`` for `Regression`.
    """
    return Flat()


@dataclass(frozen=True, repr=False, kw_only=True)
class Flat(Prior):
    """A constant density."""

    name = "flat"
    tunable = ()

    @property
    @override
    def learned(self) -> bool:
        return False

    @override
    def penalty_weights(self, p: int) -> PenaltyWeights:
        return PenaltyWeights()

    @property
    @override
    def is_flat(self) -> bool:
        return True

    @property
    @override
    def improper_because(self) -> str:
        return "A flat prior is improper."

    @property
    @override
    def has_exact_draws(self) -> bool:
        return False

    @override
    def distribution(self, scale: Any, p: int, differences: sparse.csr_array | None) -> Any:
        import pymc as pm

        return pm.Flat.dist(shape=p)

    @property
    @override
    def compiled(self) -> PriorTerm:
        return PriorTerm.FLAT
