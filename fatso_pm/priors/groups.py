"""The argument ``groups``, which FATSO and the lasso share."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

TERMS = "terms"
GroupsArgument = str | dict[str, list[str | int]] | None


def read_groups(groups: Any) -> GroupsArgument:
    """Return the argument as plain values, in a copy."""
    if groups is None or (isinstance(groups, str) and groups == TERMS):
        return groups
    if not isinstance(groups, Mapping):
        raise ValueError(
            "groups must be 'terms', None, or a dict such as {'liver': ['g1', 'g2']}; got "
            f"{groups!r}."
        )
    read = {}
    for name, members in groups.items():
        items = list(members) if isinstance(members, Iterable) else [members]
        items = [members] if isinstance(members, str) else items
        if not items or any(isinstance(item, bool) for item in items):
            raise ValueError(f"The group {name!r} must list columns or terms; got {members!r}.")
        read[str(name)] = [int(item) if isinstance(item, Integral) else str(item) for item in items]
    if len(read) < len(groups):
        raise ValueError("Two groups have names that read alike.")
    return read
