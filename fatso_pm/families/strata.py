"""Read the strata of a Cox model. A stratum's label is a tuple, with an entry for each column."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fatso_pm.design.frames import require_distinct
from fatso_pm.errors import listing

STRATA = "strata"  # the role of the column; each of several has a role that starts so


def strata_columns(strata: Any) -> dict[str, Any]:
    """Return the columns by role. Distinct strings name columns; no row is a stratum of its own."""
    if strata is None:
        return {}
    is_text = isinstance(strata, list | tuple) and all(isinstance(name, str) for name in strata)
    if not is_text or len(set(strata)) < len(strata):
        return {STRATA: strata}
    return {f"{STRATA} ({name})": name for name in strata}


def _labels(columns: Sequence[pd.Series]) -> list[tuple]:
    """Return each row's label. Whole numbers, which are read as floats, are integers again."""

    def tidy(value: Any) -> Any:
        return int(value) if isinstance(value, float) and value.is_integer() else value

    return list(zip(*(map(tidy, column.tolist()) for column in columns), strict=True))


def spelled(labels: Sequence[tuple]) -> str:
    """List labels for a message."""
    return listing(label[0] if len(label) == 1 else label for label in labels)


def read_strata(columns: dict[str, pd.Series]) -> tuple[np.ndarray, list[tuple]]:
    """Return the number of each row's stratum, and the label of each number."""
    for role, column in columns.items():
        if column.dtype == object:
            require_distinct(role, column.unique(), "or number the strata")
    of_rows = _labels(list(columns.values()))
    labels = sorted(set(of_rows), key=str)
    return find_strata(list(columns.values()), labels), labels


def find_strata(columns: Sequence[pd.Series], labels: list[tuple]) -> np.ndarray:
    """Return the number of each row's stratum, which must be among the ``labels``."""
    numbers, of_rows = {label: i for i, label in enumerate(labels)}, _labels(columns)
    if new := [label for label in dict.fromkeys(of_rows) if label not in numbers]:
        raise ValueError(
            f"The model has not seen the strata {spelled(new)}, and has no baseline hazard for "
            f"them. It knows {spelled(labels)}."
        )
    return np.array([numbers[label] for label in of_rows], dtype=int)
