"""The protocol of a prior: all that the rest of the package may ask of one.

A prior is a frozen dataclass whose fields are the arguments of the function that makes it. It
writes the abstract methods, and overrides the others where their defaults are wrong for it. No
code outside this folder asks which prior it has. See "Adding a prior" in docs/development.md.

A prior applies to ``p`` sizes: those of the penalised coefficients on the prior's scale (see
`Scaling`), or with ``groups`` those of whole terms (see `Groups`). As a density it is
``exp(-lam * penalty)``, normalised. The posterior spells its strength as a ``scale``, which grows
as ``lam`` falls. See docs/mathematics.md, "Strength as a scale".
"""

import math
from abc import ABCMeta, abstractmethod
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy import sparse

from fatso_pm.constraints.labels import Labels
from fatso_pm.design.grouping import Grouping
from fatso_pm.errors import given, listing, number, one_of
from fatso_pm.priors.compiled import PriorTerm
from fatso_pm.priors.groups import GroupsArgument


class PenaltyWeights(NamedTuple):
    """The parts that solvers know, as the penalty below; ``norm`` is FATSO's at ``ratio``.

    ``l1 * sum(|u|) + l2 * sum(u**2) / 2 + norm(fatso * u)**2 / 2 + fused * sum(|differences|)``
    """

    l1: float = 0.0
    l2: float = 0.0
    fatso: float = 0.0
    fused: float = 0.0
    ratio: float = 2.0


def _shown(value: Any) -> str:
    if isinstance(value, np.ndarray | dict):
        return f"<{len(value)} values>"
    return f"{value:.6g}" if isinstance(value, float) else repr(value)


@dataclass(frozen=True, repr=False, kw_only=True)
class Prior(metaclass=ABCMeta):
    """A penalty, and its strength if that is known. The functions of `fatso_pm.priors` make them.

    Attributes
    ----------
    lam, k
        The strength, if it was given in that spelling.
    name
        The name of the function that makes it.
    strengths, selectivities
        The fields that spell the strength, and those that spell the penalty's shape.
    tunable
        The fields that a path or a search may vary.
    limits_size
        The selectivity that a search for a small model varies beside ``k``, if there is one.
    default_groups
        What its function takes for ``groups``, if that is left out.
    scale_meaning
        How a printed regression explains a learned strength.
    """

    lam: float | None = None
    k: float | None = None

    name: ClassVar[str]
    strengths: ClassVar[tuple[str, ...]] = ("lam", "k")
    selectivities: ClassVar[tuple[str, ...]] = ()
    tunable: ClassVar[tuple[str, ...]] = ("k",)
    limits_size: ClassVar[str | None] = None
    default_groups: ClassVar[str | None] = None
    scale_meaning: ClassVar[str] = "a scale, falling in lam"

    def __post_init__(self) -> None:
        spellings = {name: getattr(self, name) for name in self.strengths}
        if name := given("strength", required=False, **spellings):
            # Along a path a strength may reach its ends; as a density's parameter it may not.
            value = number(name, spellings[name], 0, closed=name in self.tunable)
            object.__setattr__(self, name, value)

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments that make this prior again, with the strength last. It is stored so."""
        names = [field.name for field in fields(self) if getattr(self, field.name) is not None]
        if self.default_groups and self.grouped_by is None:
            names.append("groups")
        names.sort(key=lambda name: name in self.strengths)
        return {name: getattr(self, name) for name in names}

    def __repr__(self) -> str:
        shown = {name: _shown(value) for name, value in self.arguments.items()}
        if self.grouped_by == self.default_groups:
            shown.pop("groups", None)
        elif isinstance(self.grouped_by, dict):
            shown["groups"] = f"<{listing(self.grouped_by, 3)}>"
        return f"{self.name}({', '.join(f'{name}={value}' for name, value in shown.items())})"

    # The strength

    @property
    def learned(self) -> bool:
        """Whether the strength was left out."""
        return all(getattr(self, name) is None for name in self.strengths)

    def at(self, name: str, value: float) -> Self:
        """Return the prior with a new strength or selectivity, however the old was spelled."""
        one_of(f"quantity of {self.name} to vary:", name, self.tunable)
        spellings = self.strengths if name in self.strengths else self.selectivities
        changes: dict[str, Any] = dict.fromkeys(spellings) | {name: value}
        return replace(self, **changes)

    def fixed_lam(self, p: int) -> float | None:
        """Return ``lam``, if the strength was given in a form that does not depend on sigma."""
        return self.lam

    @property
    def radius(self) -> float | None:
        """The largest weighted L1 norm allowed, if the strength was given as that."""
        return None

    # The penalty

    @abstractmethod
    def penalty_weights(self, p: int) -> PenaltyWeights:
        """Return the penalty at a strength of 1."""

    @property
    def is_flat(self) -> bool:
        """Whether there is no penalty at any strength."""
        return False

    @property
    def grouped_by(self) -> GroupsArgument:
        """The argument ``groups``. With None, each column stands alone."""
        return None

    def coefficient_weights(
        self, names: list[str], grouping: Grouping, penalised: np.ndarray
    ) -> np.ndarray:
        """Return a multiplier for each coefficient in the L1 part. With 0 it is unpenalised."""
        return np.ones(len(penalised))

    @property
    def is_adaptive(self) -> bool:
        """Whether the multipliers come from a first fit, through `adaptive_weights`."""
        return False

    def adaptive_weights(self, first: np.ndarray) -> np.ndarray:
        """Return the multipliers, given the penalised coefficients of a first fit."""
        raise NotImplementedError(f"{self} is not adaptive.")

    def differences(self, labels: Labels, penalised: np.ndarray) -> sparse.csr_array | None:
        """Return the rows of the penalty's fused part, on the user's coefficients."""
        return None

    def band(self, signals: np.ndarray) -> tuple[float, float]:
        """Return the signal below which a column is dropped, and that above which it is kept."""
        raise ValueError(f"Only FATSO has a selectivity band; the prior is {self}.")

    # The density. A ``scale`` may be a number or a tensor.

    def simplest_form(self) -> "Prior":
        """Return the prior without the parts whose weight is 0. The methods below assume that."""
        return self

    @property
    def improper_because(self) -> str | None:
        """The reason why the density has no finite integral, with a way out, or None."""
        return None

    @property
    def is_homogeneous(self) -> bool:
        """Whether a change of the scale only rescales the coefficients."""
        return True

    @property
    def has_exact_draws(self) -> bool:
        """Whether `distribution` can be drawn from. Otherwise a Markov chain does that."""
        return True

    @abstractmethod
    def distribution(self, scale: Any, p: int, differences: sparse.csr_array | None) -> Any:
        """Return the PyMC ``.dist()`` of ``p`` coefficients. Import PyMC here: it is slow.

        Its density is ``exp(-lam_at(scale) * penalty)``, so a constant factor in the penalty
        cancels: any multiple of the ridge is ``Normal(0, scale)``.
        """

    def group_distribution(self, scale: Any, of_coordinate: np.ndarray) -> Any:
        """Return the same for coordinates in numbered groups, whose lengths it applies to."""
        raise NotImplementedError(f"{self} has no groups.")

    def typical_lengths(self, dimensions: np.ndarray) -> np.ndarray:
        """Return roughly the root mean square of each group's length, at a scale of 1."""
        raise NotImplementedError(f"{self} has no groups.")

    def scale_polynomial(self, p: int) -> tuple[float, float]:
        """Return ``a`` and ``b`` in ``1 / lam = a * scale + b * scale**2``."""
        weights = self.penalty_weights(p)
        return weights.l1 + weights.fused, weights.l2 + weights.fatso**2

    def lam_at(self, scale: Any, p: int) -> Any:
        """Return the ``lam`` of a scale."""
        linear, square = self.scale_polynomial(p)
        return 1 / (linear * scale + square * scale**2)

    def scale_at(self, lam: Any, p: int) -> Any:
        """Invert `lam_at`, by the root of the quadratic that loses no digits."""
        linear, square = self.scale_polynomial(p)
        return 2 / lam / (linear + (linear**2 + 4 * square / lam) ** 0.5)

    def likeliest_scale(self, mean_penalty: float, p: int) -> float:
        """Return about the scale under which a coefficient has this penalty on average."""
        if not mean_penalty:
            return 0.0
        linear, square = self.scale_polynomial(p)
        # The expected penalty is a * scale + b * scale**2 / 2.
        return 2 * mean_penalty / (linear + (linear**2 + 2 * square * mean_penalty) ** 0.5)

    def log_normaliser(self, scale: Any, p: int) -> Any:
        """Return the log of the normaliser for each dimension, up to a constant, as a graph."""
        import pytensor.tensor as pt

        return pt.log(scale)

    def marginal_sd(self, p: int) -> float:
        """Return roughly the sd of one coefficient, as a multiple of the scale."""
        linear, square = self.scale_polynomial(p)
        if not linear:
            return 1.0  # a normal's; a Laplace's is sqrt(2)
        return math.sqrt(1 + linear / (linear + square))

    def corner_slope(self, scale: float, p: int) -> float:
        """Return about how many nats the density falls for each marginal sd away from zero."""
        l1 = self.penalty_weights(p).l1
        if not l1:
            return 0.0
        return l1 * self.marginal_sd(p) * scale * self.lam_at(scale, p)

    @property
    def compiled(self) -> PriorTerm | None:
        """The compiled density's term for this prior. With None, PyMC samples it."""
        return None
