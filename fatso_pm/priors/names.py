"""Find a prior by its name. Every function that `fatso_pm.priors` exports is one."""

from collections.abc import Callable

from fatso_pm import priors
from fatso_pm.priors.base import Prior

MAKERS: dict[str, Callable[..., Prior]] = {
    name: getattr(priors, name) for name in priors.__all__ if name.islower()
}
