"""The FATSO prior. See docs/mathematics.md, "FATSO is a squared norm"."""

import math
from dataclasses import dataclass, field
from typing import Any, override

import numpy as np
from scipy import sparse

from fatso_pm.errors import given, number
from fatso_pm.geometry.groups import typical_lengths
from fatso_pm.geometry.parameters import norm_weight, scale_to_lam, selectivity
from fatso_pm.geometry.volume import marginal_scale
from fatso_pm.priors.base import PenaltyWeights, Prior
from fatso_pm.priors.compiled import PriorTerm
from fatso_pm.priors.groups import TERMS, GroupsArgument, read_groups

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
    groups: Any = TERMS,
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
    groups : "terms", None or dict
        What is kept or dropped whole. With "terms", that is each factor, spline and interaction of
        a formula, and no coding changes a prediction. With None each column stands alone, as in
        the paper. A dict such as ``{"liver": ["g1", "g2"]}`` names groups of columns or terms, and
        the columns that it does not list stand alone.

    Returns
    -------
    Prior
        A ``prior`` for `Regression`.

    Raises
    ------
    ValueError
        If a number is out of range, the selectivity or the strength is given twice, or ``groups``
        has another form.

    Examples
    --------
    >>> fatso(scale=0.5)
    fatso(ratio=2, scale=0.5)
    """
    if m is None and rho is None and ratio is None:
        ratio = DEFAULT_RATIO
    return Fatso(m=m, rho=rho, ratio=ratio, lam=lam, k=k, scale=scale, groups=read_groups(groups))


@dataclass(frozen=True, repr=False, kw_only=True)
class Fatso(Prior):
    """The density ``exp(-norm(u)**2 / (2 scale**2))``."""

    m: float | None = None
    rho: float | None = None
    ratio: float | None = None
    scale: float | None = None
    groups: GroupsArgument = field(default=TERMS, hash=False)

    name = "fatso"
    strengths = ("lam", "k", "scale")
    selectivities = ("m", "rho", "ratio")
    tunable = ("k", "m", "rho", "ratio")
    limits_size = "ratio"
    default_groups = TERMS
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

    @property
    @override
    def grouped_by(self) -> GroupsArgument:
        return self.groups

    @override
    def band(self, signals: np.ndarray) -> tuple[float, float]:
        spelled = selectivity(len(signals), ratio=self.ratio_for(len(signals)))
        return float(signals.max() / spelled.ratio), float(signals.max() / spelled.rho)

    @override
    def distribution(self, scale: Any, p: int, differences: sparse.csr_array | None) -> Any:
        from fatso_pm.distributions.fatso import FATSO

        return FATSO.dist(ratio=self.ratio_for(p), scale=scale, shape=p)

    @override
    def group_distribution(self, scale: Any, of_coordinate: np.ndarray) -> Any:
        from fatso_pm.distributions.groups import GroupFATSO

        return GroupFATSO(of_coordinate, self.ratio_for(of_coordinate.max() + 1)).resized((), scale)

    @override
    def typical_lengths(self, dimensions: np.ndarray) -> np.ndarray:
        return typical_lengths(dimensions, self.ratio_for(len(dimensions)))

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
