"""Priors for `Regression`.

The mode minimises ``negative log-likelihood + lam * penalty``, with the likelihood summed over
rows. ``k = lam * sigma**2`` is the form that needs no noise level: ``RSS / 2 + k * penalty``.
Outside the Gaussian family they are the same. A strength that is left out is learned.
"""

from fatso_pm.priors._elastic_net import elastic_net
from fatso_pm.priors._fatso import fatso
from fatso_pm.priors._flat import flat
from fatso_pm.priors._fused_lasso import fused_lasso
from fatso_pm.priors._lasso import lasso
from fatso_pm.priors._ridge import ridge
from fatso_pm.priors.base import Prior

__all__ = ["Prior", "elastic_net", "fatso", "flat", "fused_lasso", "lasso", "ridge"]
