"""Store regressions and results as plain values, and open those of every release.

A pickle holds a document: a format number, and dicts, lists, numbers, text and NumPy arrays. It
names only `restore` or the class `Regression`, so both must keep their places for good. See
"Stored results" in docs/development.md before you change what a document holds.
"""

import copyreg
import os
import pathlib
from functools import partial
from typing import Any

from fatso_pm.errors import StorageError
from fatso_pm.families import Family
from fatso_pm.priors import Prior
from fatso_pm.results import Bootstrap, Fit, Path, Selection
from fatso_pm.storage import problems, results, selections
from fatso_pm.storage.documents import seal, unseal
from fatso_pm.storage.version_0 import Unpickler

_READERS = {
    "fit": results.read_fit,
    "path": results.read_path,
    "bootstrap": results.read_bootstrap,
    "selection": selections.read_selection,
    "prior": problems.read_prior,
    "family": problems.read_family,
}


def restore(document: dict[str, Any]) -> Any:
    """Return the object that a document describes. Unpickling calls this."""
    kind, content = unseal(document)
    return _READERS[kind](content)


def _reduce(kind: str, write: Any, value: Any) -> tuple:
    return restore, (seal(kind, write(value)),)


def _register(cls: Any, kind: str, write: Any) -> None:
    """Have this class, and the package's own subclasses of it, pickled as documents."""
    if problems.is_built_in(cls):
        copyreg.pickle(cls, partial(_reduce, kind, write))
    for subclass in cls.__subclasses__():
        _register(subclass, kind, write)


_register(Fit, "fit", results.write_fit)
_register(Path, "path", results.write_path)
_register(Bootstrap, "bootstrap", results.write_bootstrap)
_register(Selection, "selection", selections.write_selection)
_register(Prior, "prior", problems.write_recipe)
_register(Family, "family", problems.write_recipe)


def load(path: str | os.PathLike) -> Any:
    """Open a pickled `Regression` or one of its results, of this release or an earlier one.

    Like any pickle, the file can run code. Open only files that you trust.

    Parameters
    ----------
    path : str or path
        A file that `pickle.dump` wrote. It may also hold a list, a dict or an estimator with such
        objects inside.

    Returns
    -------
    object
        What was stored, with the estimates that it had. Its methods are this release's, and the
        changelog lists those whose results have changed.

    Raises
    ------
    fatso_pm.errors.StorageError
        A `ValueError`: the file is damaged, is of a newer release, or holds no such object.
    OSError
        If it cannot be read.

    Examples
    --------
    >>> import pathlib, pickle, tempfile
    >>> import fatso_pm as fp
    >>> fit = fp.Regression.from_estimate([3.0], [[1.0]], prior=fp.priors.lasso(k=1)).find_map()
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     file = pathlib.Path(folder, "fit.pkl")
    ...     _ = file.write_bytes(pickle.dumps(fit))
    ...     fp.load(file).coef.round(9).tolist()
    [2.0]
    """
    name = str(pathlib.Path(path))
    with open(name, "rb") as file:
        unpickler = Unpickler(file)
        try:
            stored = unpickler.load()
        except StorageError as error:
            raise StorageError(f"Cannot open {name!r}. {error}") from None
        except ImportError as error:
            raise StorageError(
                f"Cannot open {name!r}: it needs the module {error.name!r}. Install that, or "
                "upgrade fatso_pm. If there is no such module, the file is damaged."
            ) from error
        except Exception as error:  # bytes that are wrong can raise nearly anything
            raise StorageError(
                f"Cannot open {name!r}: it is damaged, or pickle.dump did not write it "
                f"({type(error).__name__}: {error}). For a posterior use az.from_netcdf, and for a "
                "file of joblib.dump use joblib.load; if 0.1.0 wrote that, see the changelog."
            ) from error
    if not unpickler.met_this_package:
        raise StorageError(
            f"{name!r} holds a {type(stored).__name__}, and no regression or result of fatso_pm."
        )
    return stored
