"""The envelope of what is stored, and plain forms of the containers of SciPy and pandas.

Their own pickles name private classes, which change between their releases.
"""

import zlib
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fatso_pm.errors import StorageError

FORMAT = 3
RELEASE = version("fatso_pm")
Plain = dict[str, Any]


def _checksum(value: Any, total: int = 0) -> int:
    """Fold every number, text and array into a CRC. A user's own objects are passed over."""
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        for item in value:
            total = _checksum(item, total)
        return total
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        return zlib.crc32(value.tobytes(), total)
    if isinstance(value, bytes):
        return zlib.crc32(value, total)
    if isinstance(value, str | int | float | None):
        return zlib.crc32(str(value).encode(errors="backslashreplace"), total)
    return total


def seal(kind: str, content: Plain) -> Plain:
    """Return the document that is pickled."""
    return {
        "format": FORMAT,
        "release": RELEASE,
        "kind": kind,
        "content": content,
        "checksum": _checksum([kind, content]),
    }


def _from_format_1(value: Any) -> Any:
    """Add what format 2 brought. Until then, FATSO took each column alone."""
    if isinstance(value, list):
        return [_from_format_1(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"name", "arguments"}:
        groups = {"groups": None} if value["name"] == "fatso" else {}
        return value | {"arguments": value["arguments"] | groups}
    terms = {"terms": None} if {"penalised", "new_data"} <= value.keys() else {}
    return {key: _from_format_1(item) for key, item in value.items()} | terms


def _from_format_2(value: Any) -> Any:
    """Add what format 3 brought: strata, entry times, and the data's own columns."""
    if isinstance(value, list):
        return [_from_format_2(item) for item in value]
    if not isinstance(value, dict):
        return value
    if {"status", "trials", "rates"} <= value.keys():
        return value | {"stratum": None, "strata": None, "entry": None}
    if value.keys() == {"predictors", "terms", "dtypes", "examples"}:
        return value | {"training": None}
    return {key: _from_format_2(item) for key, item in value.items()}


def unseal(document: Plain) -> tuple[str, Plain]:
    """Return a document's kind and content, if this release can read it and it is whole."""
    if document["format"] > FORMAT:
        raise StorageError(
            f"It was stored in format {document['format']}, by fatso_pm {document['release']}. "
            f"This is {RELEASE}, which reads formats up to {FORMAT}: upgrade fatso_pm."
        )
    kind, content = document["kind"], document["content"]
    if document["format"] < 1 or document["checksum"] != _checksum([kind, content]):
        raise StorageError("It is damaged: its contents do not match their checksum.")
    for migrate in (_from_format_1, _from_format_2)[document["format"] - 1 :]:
        content = migrate(content)
    return kind, content


def write_matrix(matrix: Any) -> Any:
    """Return a compressed sparse matrix as its arrays. A dense one, or None, stays as it is."""
    if not sparse.issparse(matrix):
        return matrix
    return {
        "by_column": matrix.format == "csc",
        "shape": [int(length) for length in matrix.shape],
        "data": matrix.data,
        "indices": matrix.indices,
        "indptr": matrix.indptr,
    }


def read_matrix(plain: Any) -> Any:
    """Invert `write_matrix`."""
    if not isinstance(plain, dict):
        return plain
    kind = sparse.csc_array if plain["by_column"] else sparse.csr_array
    return kind((plain["data"], plain["indices"], plain["indptr"]), tuple(plain["shape"]))


def _values(column: pd.Series | pd.Index) -> np.ndarray | list:
    values = column.to_numpy()
    return values.tolist() if values.dtype.kind == "O" else values


def write_index(index: pd.Index | None) -> Plain | None:
    """Return an index as its values, or as the ends and step of its range."""
    if index is None:
        return None
    if isinstance(index, pd.RangeIndex):
        return {"names": list(index.names), "range": [index.start, index.stop, index.step]}
    return {"names": list(index.names), "values": _values(index)}


def read_index(plain: Plain | None) -> Any:
    """Invert `write_index`."""
    if plain is None:
        return None
    index = pd.RangeIndex(*plain["range"]) if "range" in plain else pd.Index(plain["values"])
    return index.set_names(plain["names"]) if index.nlevels == len(plain["names"]) else index


def write_frame(frame: pd.DataFrame | None) -> Plain | None:
    """Return a frame as its index, its labels and its columns."""
    if frame is None:
        return None
    columns = [_values(column) for _, column in frame.items()]
    return {"index": write_index(frame.index), "labels": list(frame.columns), "columns": columns}


def read_frame(plain: Plain | None) -> Any:
    """Invert `write_frame`. Categories come back as their values."""
    if plain is None:
        return None
    frame = pd.DataFrame(dict(enumerate(plain["columns"])), read_index(plain["index"]))
    return frame.set_axis(plain["labels"], axis=1)
