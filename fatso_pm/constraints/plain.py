"""Rules as the plain values that JSON holds, and back.

A rule is stored as the name of its builder and that builder's arguments. Stored files depend on
both, so a change to either needs a migration here.
"""

import math
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fatso_pm.constraints import rules
from fatso_pm.constraints.rules import Rule, flatten
from fatso_pm.errors import StorageError

_BUILDERS: dict[str, Any] = {
    "bounds": rules._bounds,
    "total": rules._total,
    "simplex": rules._simplex,
    "linear": rules._linear,
    "order": rules._umbrella,
    "tree": rules._tree,
    "curvature": rules._curvature,
    "l1_ball": rules._l1_ball,
    "semidefinite": rules._semidefinite,
}
_NAMES = {builder: name for name, builder in _BUILDERS.items()}


def to_plain(value: Any) -> Any:
    """Return numbers, labels and containers of them in a form that strict JSON keeps whole."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple | range | pd.Index):
        return [to_plain(item) for item in value]
    if isinstance(value, np.ndarray):
        return {"array": to_plain(value.tolist())}
    if isinstance(value, dict):
        value = pd.Series(value)
    if isinstance(value, pd.Series):
        return {"series": to_plain(value.tolist()), "index": to_plain(value.index)}
    if isinstance(value, pd.DataFrame):
        labels = {"index": to_plain(value.index), "columns": to_plain(value.columns)}
        return {"frame": to_plain(value.to_numpy().tolist()), **labels}
    if sparse.issparse(value):
        entries = value.tocoo()
        parts = [part.tolist() for part in (entries.data, entries.row, entries.col)]
        return {"sparse": parts, "shape": to_plain(value.shape)}
    if isinstance(value, pd.Timestamp):
        return {"time": value.isoformat()}
    if hasattr(value, "create_variable"):
        return {"factory": value.to_dict()}
    raise TypeError(f"{value!r} is not made of plain numbers and labels.")


def from_plain(plain: Any) -> Any:
    """Invert `to_plain`. Every sequence comes back as a list, and a dict as a Series."""
    if isinstance(plain, list):
        return [from_plain(item) for item in plain]
    if not isinstance(plain, dict):
        return plain
    if "factory" in plain:
        from pymc_extras.deserialize import deserialize  # only its users have factories to read

        return deserialize(plain["factory"])
    match {key: from_plain(value) for key, value in plain.items()}:
        case {"float": text}:
            return float(text)
        case {"array": values}:
            return np.array(values)
        case {"series": values, "index": index}:
            return pd.Series(values, index)
        case {"frame": values, "index": index, "columns": columns}:
            return pd.DataFrame(values, index, columns)
        case {"sparse": [values, rows, columns], "shape": shape}:
            return sparse.csr_array((values, (rows, columns)), tuple(shape), dtype=float)
        case {"time": text}:
            return pd.Timestamp(text)
    raise StorageError(f"{plain!r} is not a stored value.")


def _write(rule: Rule) -> str | dict[str, Any]:
    if rule.build is rules._relations:
        return rule.text
    if rule.build not in _NAMES:
        raise TypeError(
            f"The rule {rule.text} holds a function or data, which JSON cannot store. Use linear "
            "rules, constraints.l1_ball or a semidefinite rule."
        )
    try:
        arguments = to_plain(rule.arguments)
    except TypeError as error:
        raise TypeError(f"The rule {rule.text} cannot be stored as JSON: {error}") from None
    return {"rule": _NAMES[rule.build], "text": rule.text, "arguments": arguments}


def _read(plain: Any) -> Rule | str:
    match plain:
        case str():
            return plain
        case {"rule": str(name), "text": str(text), "arguments": list(arguments)}:
            if name in _BUILDERS:
                return Rule(text, _BUILDERS[name], tuple(from_plain(arguments)))
    raise StorageError(f"{plain!r} is not a rule that this release of fatso_pm can read.")


def to_json(constraints: Any) -> list:
    """Return rules as lists, dicts, strings and numbers, for `json.dump`.

    Parameters
    ----------
    constraints : str, rule or list
        As a model takes them.

    Returns
    -------
    list
        One entry for each rule. A string stays as it is.

    Raises
    ------
    TypeError
        If a rule holds a function, rows to predict at, or a variable of a PyMC model.

    Examples
    --------
    >>> import json
    >>> from fatso_pm.constraints import total
    >>> text = json.dumps(to_json(["tv >= radio", total(upper=1)]))
    >>> from_json(json.loads(text))
    ['tv >= radio', total(upper=1)]
    """
    return [_write(rule) for rule in flatten(constraints)]


def from_json(plain: list) -> list:
    """Return the rules that `to_json` wrote. Nothing in them is run as code.

    Parameters
    ----------
    plain : list
        Its result, or what `json.load` makes of that.

    Returns
    -------
    list
        Strings and rules, to pass as ``constraints``.

    Raises
    ------
    StorageError
        If an entry is not a stored rule.
    """
    if not isinstance(plain, list):
        raise StorageError(f"Stored rules are a list, as json.loads gives it; got {plain!r}.")
    return [_read(item) for item in plain]
