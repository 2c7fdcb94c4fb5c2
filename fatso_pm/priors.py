"""Priors for `Regression`.

The mode minimises ``negative log-likelihood + lam * penalty``, with the likelihood summed over
rows. ``k = lam * sigma**2`` is the form that needs no noise level: ``RSS / 2 + k * penalty``.
Outside the Gaussian family they are the same. A strength that is left out is learned.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from fatso_pm.errors import floats, given, number, one_of
from fatso_pm.geometry.parameters import norm_weight, scale_to_lam, to_ratio

__all__ = ["Prior", "elastic_net", "fatso", "flat", "fused_lasso", "lasso", "ridge"]


@dataclass(frozen=True, repr=False, kw_only=True)
class Prior:
    """A penalty, and its strength if that is known. The functions of this module make them."""

    lam: float | None = None
    k: float | None = None

    name: ClassVar[str] = "flat"
    strengths: ClassVar[tuple[str, ...]] = ("lam", "k")
    tunable: ClassVar[tuple[str, ...]] = ("k",)

    def __post_init__(self) -> None:
        values = {name: getattr(self, name) for name in self.strengths}
        name = given("strength", required=False, **values)
        if name in ("k", "bound"):
            object.__setattr__(self, name, number(name, values[name], 0, closed=True))
        elif name:
            object.__setattr__(self, name, number(name, values[name], 0))

    def __repr__(self) -> str:
        def show(value: Any) -> str:
            if isinstance(value, np.ndarray | dict):
                return f"<{len(value)} values>"
            return f"{value:.6g}" if isinstance(value, float) else repr(value)

        values = {field.name: getattr(self, field.name) for field in fields(self)}
        names = sorted(
            (n for n in values if values[n] is not None), key=self.strengths.__contains__
        )
        return f"{self.name}({', '.join(f'{name}={show(values[name])}' for name in names)})"

    @property
    def learned(self) -> bool:
        """Whether the strength was left out."""
        return all(getattr(self, name) is None for name in self.strengths)

    def at(self, name: str, value: float) -> Self:
        """Return the prior with a new strength or selectivity, however the old was spelled."""
        one_of(f"quantity of {self.name} to vary:", name, self.tunable)
        rivals = self.strengths if name in self.strengths else ("m", "rho", "ratio")
        changes: dict[str, Any] = dict.fromkeys(rivals) | {name: value}
        return replace(self, **changes)

    def fixed_lam(self, p: int) -> float | None:
        """Return ``lam``, if the strength was given in a form that does not depend on sigma."""
        return self.lam

    def weights_for(self, p: int) -> dict[str, float]:
        """Return the penalty's l1, l2, fatso and fused weights, for ``p`` coefficients."""
        return {}


@dataclass(frozen=True, repr=False, kw_only=True)
class Flat(Prior):
    tunable = ()

    @property
    def learned(self) -> bool:
        return False


@dataclass(frozen=True, repr=False, kw_only=True)
class Fatso(Prior):
    m: float | None = None
    rho: float | None = None
    ratio: float | None = None
    scale: float | None = None

    name = "fatso"
    strengths = ("lam", "k", "scale")
    tunable = ("k", "m", "rho", "ratio")

    def __post_init__(self) -> None:
        super().__post_init__()
        name = str(given("selectivity", required=True, m=self.m, rho=self.rho, ratio=self.ratio))
        object.__setattr__(self, name, number(name, getattr(self, name), 1))

    def ratio_for(self, p: int) -> float:
        """Return the selectivity as ``ratio``, for ``p`` coefficients."""
        name = "m" if self.m else "rho" if self.rho else "ratio"
        return float(to_ratio(name, getattr(self, name), p))

    def fixed_lam(self, p: int) -> float | None:
        return scale_to_lam(self.scale, ratio=self.ratio_for(p), p=p) if self.scale else self.lam

    def weights_for(self, p: int) -> dict[str, float]:
        ratio = self.ratio_for(p)
        return {"fatso": math.sqrt(norm_weight(ratio, p)), "ratio": ratio}


@dataclass(frozen=True, repr=False, kw_only=True, eq=False)
class Lasso(Prior):
    bound: float | None = None
    weights: Any = None

    name = "lasso"
    strengths = ("lam", "k", "bound")
    tunable = ("k", "bound")

    def _key(self) -> tuple:
        weights = self.weights
        if isinstance(weights, np.ndarray | dict):
            weights = frozenset(weights.items()) if isinstance(weights, dict) else tuple(weights)
        return self.lam, self.k, self.bound, weights

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Lasso) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def weights_for(self, p: int) -> dict[str, float]:
        return {"l1": 1.0}


@dataclass(frozen=True, repr=False, kw_only=True)
class Ridge(Prior):
    name = "ridge"

    def weights_for(self, p: int) -> dict[str, float]:
        return {"l2": 1.0}


@dataclass(frozen=True, repr=False, kw_only=True)
class ElasticNet(Prior):
    l1_ratio: float = 0.5

    name = "elastic_net"

    def weights_for(self, p: int) -> dict[str, float]:
        return {"l1": self.l1_ratio, "l2": 1 - self.l1_ratio}


@dataclass(frozen=True, repr=False, kw_only=True)
class FusedLasso(Prior):
    l1_ratio: float = 0.5
    of: Any = None

    name = "fused_lasso"

    def weights_for(self, p: int) -> dict[str, float]:
        return {"l1": self.l1_ratio, "fused": 1 - self.l1_ratio}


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
    m, rho, ratio
        The selectivity, above 1; nearer 1 selects fewer. The default is ``ratio=2``. ``m`` and
        ``rho`` are the paper's, and select less as the number of coefficients grows.
    lam, k, scale
        The strength. ``scale`` is the standard deviation of one coefficient when all others
        are zero.

    Examples
    --------
    >>> fatso(scale=0.5)
    fatso(ratio=2, scale=0.5)
    """
    if m is None and rho is None and ratio is None:
        ratio = 2.0
    return Fatso(m=m, rho=rho, ratio=ratio, lam=lam, k=k, scale=scale)


def lasso(
    *,
    lam: float | None = None,
    k: float | None = None,
    bound: float | None = None,
    weights: Any = None,
) -> Prior:
    """The lasso, with the penalty ``sum(weights * abs(b))``.

    Parameters
    ----------
    lam, k, bound
        The strength. ``bound=s`` is the form ``penalty <= s``, uniform on that ball as a prior.
    weights
        One for each predictor, as an array or by name; 0 leaves it unpenalised. "adaptive" takes
        ``1 / abs(b)`` from a first fit without rules: unpenalised if there are at least twice
        as many observations as coefficients, and a ridge otherwise.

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
    return Lasso(lam=lam, k=k, bound=bound, weights=weights)


def elastic_net(
    *, lam: float | None = None, k: float | None = None, l1_ratio: float = 0.5
) -> Prior:
    """The penalty ``l1_ratio * sum(abs(b)) + (1 - l1_ratio) * sum(b**2) / 2``."""
    return ElasticNet(lam=lam, k=k, l1_ratio=number("l1_ratio", l1_ratio, 0, 1, closed=True))


def ridge(*, lam: float | None = None, k: float | None = None) -> Prior:
    """The penalty ``sum(b**2) / 2``."""
    return Ridge(lam=lam, k=k)


def fused_lasso(
    *, lam: float | None = None, k: float | None = None, l1_ratio: float = 0.5, of: Any = None
) -> Prior:
    """The penalty ``l1_ratio * sum(abs(b)) + (1 - l1_ratio) * sum(abs(diff(b[of])))``.

    Differences are taken in the user's units, with a factor's reference level as 0, so that the
    plateaus are real. ``of`` is as in `fatso_pm.constraints`.
    """
    l1_ratio = number("l1_ratio", l1_ratio, 0, 1, closed=True)
    of = of if of is None or isinstance(of, str) else tuple(of)
    return FusedLasso(lam=lam, k=k, l1_ratio=l1_ratio, of=of)


def flat() -> Prior:
    """No penalty."""
    return Flat()
