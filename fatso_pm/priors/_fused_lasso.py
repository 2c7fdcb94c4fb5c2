"""The fused lasso."""

from dataclasses import dataclass
from typing import Any, override

import numpy as np
from scipy import sparse

from fatso_pm.constraints.labels import Labels
from fatso_pm.errors import number
from fatso_pm.priors._lasso import Lasso
from fatso_pm.priors.base import PenaltyWeights, Prior
from fatso_pm.priors.compiled import PriorTerm


def fused_lasso(
    *, lam: float | None = None, k: float | None = None, l1_ratio: float = 0.5, of: Any = None
) -> Prior:
    """The penalty ``l1_ratio * sum(abs(b)) + (1 - l1_ratio) * sum(abs(diff(b[of])))``.

    Differences are taken in the user's units, with a factor's reference level as 0, so that the
    plateaus are real.

    Parameters
    ----------
    lam, k : float, optional
        The strength, in at most one spelling. Left out, it is learned.
    l1_ratio : float
        From 0, which penalises only the differences and is improper as a prior, to 1, the lasso.
    of : str or list, optional
        The coefficients to fuse, in order, as in `fatso_pm.constraints`. By default, all that are
        penalised.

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
    >>> fused_lasso(k=2, of="dose")
    fused_lasso(l1_ratio=0.5, of='dose', k=2)
    """
    l1_ratio = number("l1_ratio", l1_ratio, 0, 1, closed=True)
    of = of if of is None or isinstance(of, str) else tuple(of)
    return FusedLasso(lam=lam, k=k, l1_ratio=l1_ratio, of=of)


@dataclass(frozen=True, repr=False, kw_only=True)
class FusedLasso(Prior):
    """Its normaliser is a constant times ``lam**-rank``, and the constant is left out."""

    l1_ratio: float = 0.5
    of: Any = None

    name = "fused_lasso"

    @override
    def penalty_weights(self, p: int) -> PenaltyWeights:
        return PenaltyWeights(l1=self.l1_ratio, fused=1 - self.l1_ratio)

    @override
    def differences(self, labels: Labels, penalised: np.ndarray) -> sparse.csr_array:
        if self.of is None:
            selection = labels.columns(np.flatnonzero(penalised).tolist())
        else:
            selection = labels.select(self.of)
        chosen = selection.in_order().matrix
        if chosen.shape[0] < 2 or not penalised[chosen.indices].all():
            raise ValueError(
                "The fused lasso's `of` needs two or more coefficients, all penalised."
            )
        return chosen[1:] - chosen[:-1]

    @override
    def simplest_form(self) -> Prior:
        return Lasso(lam=self.lam, k=self.k) if self.l1_ratio == 1 else self

    @property
    @override
    def improper_because(self) -> str | None:
        if self.l1_ratio:
            return None
        return "With l1_ratio=0 the fused lasso is an improper prior; a positive one is proper."

    @property
    @override
    def has_exact_draws(self) -> bool:
        return False

    @override
    def distribution(self, scale: Any, p: int, differences: sparse.csr_array | None) -> Any:
        import pymc as pm
        import pytensor.tensor as pt

        from fatso_pm.distributions.custom import Custom
        from fatso_pm.distributions.graph import dot

        assert differences is not None
        rank = p if self.l1_ratio else differences.shape[0]

        def log_density(u: Any, lam: Any) -> Any:
            penalty = (1 - self.l1_ratio) * pt.abs(dot(differences, u)).sum(-1)
            if self.l1_ratio:
                penalty += self.l1_ratio * pt.abs(u).sum(-1)
            return rank * pt.log(lam) - lam * penalty

        def no_draw(size: tuple, lam: Any) -> Any:
            return pm.Flat.dist(size=(*size, p))

        law = Custom("FusedLasso", log_density, no_draw, ndim_supp=1)
        return law.resized((), self.lam_at(scale, p))

    @property
    @override
    def compiled(self) -> PriorTerm:
        return PriorTerm.NET
