"""The parts from which a family or a prior builds a distribution that PyMC lacks."""

from collections.abc import Callable
from typing import Any, override

import pymc as pm

from fatso_pm.distributions.draws import Refusal, draw_with
from fatso_pm.distributions.laws import Law, LawRV


class Custom(Law):
    """A law with the log density ``density(value, *params)``.

    With ``draw(size, *params)``, which returns a graph, it can take any batch shape.
    """

    def __init__(
        self, name: str, density: Callable, draw: Callable | None = None, ndim_supp: int = 0
    ) -> None:
        self.name = name
        self.density = density
        self.draw = draw
        self.ndim_supp = ndim_supp

    @override
    def logp(self, value: Any, *params: Any) -> Any:
        return self.density(value, *params)

    @override
    def resized(self, size: tuple, *params: Any) -> Any:
        if self.draw is None:
            return super().resized(size, *params)
        return LawRV.make(self, self.draw(size, *params), *params)


def with_density(name: str, density: Callable, draw: Any, *params: Any) -> Any:
    """Return a variable that draws as ``draw`` does, with the logp ``density(value, *params)``."""
    return LawRV.make(Custom(name, density), draw, *params)


def undrawable(reason: str, eta: Any, rows: int) -> Any:
    """Return a draw that raises with this reason. It depends on ``eta``, as a real one would."""
    return draw_with(Refusal(reason), (rows,)) + 0 * eta


def log_density(value: Any, dist: Any) -> Any:
    """Return the log density of a PyMC distribution."""
    return pm.logp(dist, value, warn_rvs=False)


def _weighted_density(value: Any, dist: Any, weights: Any) -> Any:
    return weights * log_density(value, dist)


def weighted(dist: Any, weights: Any) -> Any:
    """Return the distribution with each row's log density multiplied by its weight."""
    return with_density("Weighted", _weighted_density, dist, dist, weights)
