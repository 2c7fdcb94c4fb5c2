"""The ridge."""

from dataclasses import dataclass
from typing import Any, override

from scipy import sparse

from fatso_pm.priors.base import PenaltyWeights, Prior
from fatso_pm.priors.compiled import PriorTerm


def ridge(*, lam: float | None = None, k: float | None = None) -> Prior:
    """The penalty ``sum(b**2) / 2``, which as a prior is normal.

    Parameters
    ----------
    lam, k : float, optional
        The strength, in at most one spelling. Left out, it is learned.

    Returns
    -------
    Prior
        A ``prior`` for `Regression`.

    Raises
    ------
    ValueError
        If the strength is negative, or given twice.

    Examples
    --------
    >>> ridge(k=3)
    ridge(k=3)
    """
    return Ridge(lam=lam, k=k)


@dataclass(frozen=True, repr=False, kw_only=True)
class Ridge(Prior):
    """Independent normals, whose sd is the scale."""

    name = "ridge"

    @override
    def penalty_weights(self, p: int) -> PenaltyWeights:
        return PenaltyWeights(l2=1.0)

    @override
    def distribution(self, scale: Any, p: int, differences: sparse.csr_array | None) -> Any:
        import pymc as pm

        return pm.Normal.dist(0, scale, shape=p)

    @property
    @override
    def compiled(self) -> PriorTerm:
        return PriorTerm.NET
