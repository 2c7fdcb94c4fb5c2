"""Selection priors and constrained priors for PyMC, with exact sparse modes."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from fatso_pm import constraints, families, geometry, priors
from fatso_pm.errors import ConvergenceError, ConvergenceWarning, InfeasibleError, RuleWarning
from fatso_pm.regression import Regression
from fatso_pm.storage import load

if TYPE_CHECKING:
    from fatso_pm.distributions.constrained import Constrained
    from fatso_pm.distributions.fatso import FATSO
    from fatso_pm.distributions.projected import project
    from fatso_pm.optimize import find_map

__version__ = version("fatso_pm")
__all__ = [
    "FATSO",
    "Constrained",
    "ConvergenceError",
    "ConvergenceWarning",
    "InfeasibleError",
    "Regression",
    "RuleWarning",
    "constraints",
    "families",
    "find_map",
    "geometry",
    "load",
    "priors",
    "project",
]

# Importing PyMC takes seconds, and a mode does not need it.
_ON_DEMAND = {
    "FATSO": "distributions.fatso",
    "Constrained": "distributions.constrained",
    "find_map": "optimize",
    "project": "distributions.projected",
}


def __getattr__(name: str) -> Any:
    if name in _ON_DEMAND:
        return getattr(import_module(f"fatso_pm.{_ON_DEMAND[name]}"), name)
    if name in ("estimators", "interop", "plots"):
        return import_module(f"fatso_pm.{name}")
    raise AttributeError(f"module 'fatso_pm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
