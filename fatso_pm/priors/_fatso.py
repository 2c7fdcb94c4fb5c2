"""The FATSO prior. See docs/mathematics.md, "FATSO is a squared norm"."""

import math
from dataclasses import dataclass
from typing import Any, override

import numpy as np
from scipy import sparse

from fatso_pm.errors import given, number
from fatso_pm.geometry.parameters import norm_weight, scale_to_lam, selectivity
from fatso_pm.geometry.volume import marginal_scale
from fatso_pm.priors.base import PenaltyWeights, Prior
from fatso_pm.priors.compiled import PriorTerm

DEFAULT_RATIO = 2.0
# Near the lasso, a coefficient is about Laplace, whose log density falls sqrt(2) for each sd. That
# is 1 / sqrt(0.5), and a little more than 0.5 suits few coefficients too.
LASSO_LIMIT = 0.6


def fatso(
    *,
    m: float | None = None,
    rho: float | None = None,
    ratio: float | None = None,
    lam: float | None = None,
    k: float | None = None,
    scale: float | None = None,
) -> Prior:
    """The FATSO prior, with the penalty ``sum((abs(b) + alpha)**2)``.

    Parameters
    ----------
    m, rho, ratio : float, optional
        The selectivity, above 1; nearer 1 selects fewer. The default is ``ratio=2``. ``m`` and
        ``rho`` are the paper's, and select less as the number of coefficients grows.
    lam, k, scale : float, optional
        The strength, in at most one spelling. Left out, it is learned. ``scale`` is the standard
        deviation of one coefficient when all others are zero.

    Returns
    -------
    Prior
        A ``prior`` for `Regression`.

    Raises
    ------
    ValueError
        If a number is out of range, or the selectivity or the strength is given twice.

    Examples
    --------
    >>> fatso(scale=0.5)
    fatso(ratio=2, scale=0.5)
    """
    if m is None and rho is None and ratio is None:
        ratio = DEFAULT_RATIO
    return Fatso(m=m, rho=rho, ratio=ratio, lam=lam, k=k, scale=scale)


@dataclass(frozen=True, repr=False, kw_only=True)
class Fatso(Prior):
    """The density ``exp(-norm(u)**2 / (2 scale**2))``."""

    m: float | None = None
    rho: float | None = None
    ratio: float | None = None
    scale: float | None = None

    name = "fatso"
    strengths = ("lam", "k", "scale")
    selectivities = ("m", "rho", "ratio")
    tunable = ("k", "m", "rho", "ratio")
    limits_size = "ratio"
    scale_meaning = "scale"

    def __post_init__(self) -> None:
        super().__post_init__()
        name = str(given("selectivity", required=True, m=self.m, rho=self.rho, ratio=self.ratio))
        object.__setattr__(self, name, number(name, getattr(self, name), 1))

    def ratio_for(self, p: int) -> float:
        """Return the selectivity as ``ratio``, for ``p`` coefficients."""
        return self.ratio or selectivity(p, m=self.m, rho=self.rho).ratio

    @override
    def fixed_lam(self, p: int) -> float | None:
        if self.scale is None:
            return self.lam
        return scale_to_lam(self.scale, ratio=self.ratio_for(p), p=p)

    @override
    def penalty_weights(self, p: int) -> PenaltyWeights:
        ratio = self.ratio_for(p)
        return PenaltyWeights(fatso=math.sqrt(norm_weight(ratio, p)), ratio=ratio)

    @override
    def band(self, signals: np.ndarray) -> tuple[float, float]:
        spelled = selectivity(len(signals), ratio=self.ratio_for(len(signals)))
        return float(signals.max() / spelled.ratio), float(signals.max() / spelled.rho)

    @override
    def distribution(self, scale: Any, p: int, differences: sparse.csr_array | None) -> Any:
        from fatso_pm.distributions.fatso import FATSO

        return FATSO.dist(ratio=self.ratio_for(p), scale=scale, shape=p)

    @override
    def marginal_sd(self, p: int) -> float:
        return marginal_scale(p, self.ratio_for(p))

    @override
    def corner_slope(self, scale: float, p: int) -> float:
        # The corner flattens as rho**2 - 1 grows, towards the ridge. This only sets how far the
        # sampler rounds the gradient, so a rough value costs no accuracy.
        rho_squared_less_one = (self.ratio_for(p) ** 2 - 1) / p
        return (LASSO_LIMIT + rho_squared_less_one) ** -0.5

    @property
    @override
    def compiled(self) -> PriorTerm:
        return PriorTerm.FATSO
