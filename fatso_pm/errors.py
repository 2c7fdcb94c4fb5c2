"""Exceptions, and the argument checks that every layer shares."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

OWN_MODEL = (
    "For more, call reg.linear_predictor() in a PyMC model of your own, and add the rest there: "
    "see 'Any likelihood, and random effects' in the manual."
)


class InfeasibleError(ValueError):
    """No coefficients satisfy the rules. ``rules`` lists a group that cannot hold together."""

    def __init__(self, message: str, rules: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.rules = list(rules)


class NoModeError(ValueError):
    """The objective has no minimum, or no single one."""


class StorageError(ValueError):
    """A stored file is damaged, or this release cannot read it."""


class ConvergenceError(RuntimeError):
    """A solver stopped before it could verify an optimum."""


class ConvergenceWarning(UserWarning):
    """A sampler's diagnostics say that its draws should not be trusted yet."""


class RuleWarning(UserWarning):
    """The data plainly contradict a rule. The result obeys the rule all the same."""


def listing(items: Iterable[Any], most: int = 8) -> str:
    """Quote the first few items and count the rest."""
    shown = [repr(item.item() if hasattr(item, "item") else item) for item in items]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def unknown(kind: str, name: Any, valid: Iterable[Any]) -> ValueError:
    """Build the error for a name that is not among ``valid``, with the closest ones."""
    names = [str(item) for item in valid]
    close = difflib.get_close_matches(str(name), names, n=4, cutoff=0.5)
    hint = f"Did you mean {listing(close)}?" if close else f"Choose from {listing(names, 12)}."
    return ValueError(f"Unknown {kind} {name!r}. {hint}")


def one_of(kind: str, name: Any, valid: Iterable[str]) -> str:
    """Return ``name`` if it is one of the ``valid`` options."""
    valid = list(valid)
    if not isinstance(name, str) or name not in valid:
        raise unknown(kind, name, valid)
    return name


def given(what: str, *, required: bool, **arguments: Any) -> str | None:
    """Return the name of the one argument that is not None."""
    names = [name for name, value in arguments.items() if value is not None]
    if len(names) > 1 or (required and not names):
        count = "exactly" if required else "at most"
        raise ValueError(
            f"Give the {what} by {count} one of {', '.join(arguments)}; "
            f"got {' and '.join(names) or 'none'}."
        )
    return names[0] if names else None


def number(
    name: str,
    value: Any,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    closed: bool = False,
) -> float:
    """Return ``value`` as a float if it lies between ``low`` and ``high``."""
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number; got {value!r}.")
    result = float(value)
    if not (low <= result <= high if closed else low < result < high):
        ends = "[]" if closed else "()"
        raise ValueError(f"{name} must lie in {ends[0]}{low:g}, {high:g}{ends[1]}; got {value!r}.")
    return result


def floats(values: Any) -> np.ndarray:
    """Return a copy as floats, in which masked entries are NaN rather than what they hide."""
    return np.ma.filled(np.ma.array(values, dtype=float, copy=True), np.nan)


def count(name: str, value: Any, least: int) -> int:
    """Return ``value`` if it is a whole number of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}; got {value!r}.")
    return int(value)
