"""The elastic net."""

from dataclasses import dataclass
from typing import Any, override

import numpy as np
from scipy import sparse

from fatso_pm.errors import number
from fatso_pm.priors._lasso import Lasso
from fatso_pm.priors._ridge import Ridge
from fatso_pm.priors.base import PenaltyWeights, Prior
from fatso_pm.priors.compiled import PriorTerm


def elastic_net(
    *, lam: float | None = None, k: float | None = None, l1_ratio: float = 0.5
) -> Prior:
    """The penalty ``l1_ratio * sum(abs(b)) + (1 - l1_ratio) * sum(b**2) / 2``.

    Parameters
    ----------
    lam, k : float, optional
        The strength, in at most one spelling. Left out, it is learned.
    l1_ratio : float
        From 0, the ridge, to 1, the lasso.

    Returns
    -------
    Prior
        A ``prior`` for `Regression`.

    Raises
    ------
    ValueError
        If a number is out of range, or the strength is given twice.

    Examples
    --------
    >>> elastic_net(k=2, l1_ratio=0.9)
    elastic_net(l1_ratio=0.9, k=2)
    """
    return ElasticNet(lam=lam, k=k, l1_ratio=number("l1_ratio", l1_ratio, 0, 1, closed=True))


def _log_integral(l1: Any, l2: Any) -> Any:
    """Return the log of the integral of ``exp(-l1 |u| - l2 u**2 / 2)``, as a graph."""
    import pytensor.tensor as pt

    return pt.log(pt.erfcx(l1 / pt.sqrt(2 * l2))) + pt.log(2 * np.pi / l2) / 2


def _log_density(u: Any, l1: Any, l2: Any) -> Any:
    return -l1 * abs(u) - l2 * u**2 / 2 - _log_integral(l1, l2)


def _draw(size: tuple, l1: Any, l2: Any) -> Any:
    """Return a normal tail with a random sign."""
    import pymc as pm

    from fatso_pm.distributions.draws import truncated_normal

    tail = truncated_normal(-l1 / l2, l2**-0.5, 0.0, np.inf, size)
    return tail * (2 * pm.Bernoulli.dist(0.5, size=size) - 1)


@dataclass(frozen=True, repr=False, kw_only=True)
class ElasticNet(Prior):
    """Independent coefficients, each with a Laplace's peak and a normal's tails."""

    l1_ratio: float = 0.5

    name = "elastic_net"

    @override
    def penalty_weights(self, p: int) -> PenaltyWeights:
        return PenaltyWeights(l1=self.l1_ratio, l2=1 - self.l1_ratio)

    @override
    def simplest_form(self) -> Prior:
        if self.l1_ratio == 0:
            return Ridge(lam=self.lam, k=self.k)
        if self.l1_ratio == 1:
            return Lasso(lam=self.lam, k=self.k)
        return self

    @property
    @override
    def is_homogeneous(self) -> bool:
        return False

    def _rates(self, scale: Any, p: int) -> tuple[Any, Any]:
        lam = self.lam_at(scale, p)
        return self.l1_ratio * lam, (1 - self.l1_ratio) * lam

    @override
    def distribution(self, scale: Any, p: int, differences: sparse.csr_array | None) -> Any:
        from fatso_pm.distributions.custom import Custom

        return Custom("ElasticNet", _log_density, _draw).resized((p,), *self._rates(scale, p))

    @override
    def log_normaliser(self, scale: Any, p: int) -> Any:
        return _log_integral(*self._rates(scale, p))

    @property
    @override
    def compiled(self) -> PriorTerm:
        return PriorTerm.NET
