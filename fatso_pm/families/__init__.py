"""Likelihoods for `Regression`."""

from fatso_pm.families._binomial import binomial
from fatso_pm.families._cox import cox
from fatso_pm.families._gaussian import gaussian
from fatso_pm.families._negative_binomial import negative_binomial
from fatso_pm.families._poisson import poisson
from fatso_pm.families._quantile import quantile
from fatso_pm.families.base import Family

__all__ = ["Family", "binomial", "cox", "gaussian", "negative_binomial", "poisson", "quantile"]
