"""Compile kernels with numba, and keep them on disk only as long as their source stands.

numba checks a cached function against its own file alone. After an upgrade, a caller whose file
did not change would keep the old code of a callee from another file. So every cached name here
carries one fingerprint of all the files that hold compiled code.
"""

import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba


def _fingerprint() -> int:
    """Return a checksum of the package's files that import this module, and of this one."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return zlib.crc32(b"".join(text for text in sources if b"fatso_pm.compiling" in text))


# PyTensor's disk cache, too, knows an Op's code only by this number.
KERNEL_VERSION = _fingerprint()
_SUFFIX = f"_{KERNEL_VERSION:08x}"


@cache
def _remove_old_versions(folder: str) -> None:
    for path in Path(folder).glob("*.nb[ic]"):
        if _SUFFIX not in path.name:
            with suppress(OSError):
                path.unlink()


def _cached(decorator: Callable, *arguments: Any, **options: Any) -> Callable:
    def decorate(function: Callable) -> Any:
        function.__qualname__ += _SUFFIX
        try:
            _remove_old_versions(numba.njit(cache=True)(function).stats.cache_path)
        except RuntimeError:  # no folder is writable, so each process compiles for itself
            return decorator(*arguments, **options)(function)
        return decorator(*arguments, cache=True, **options)(function)

    return decorate


def kernel(**options: Any) -> Callable:
    """Return a decorator like ``numba.njit(cache=True, **options)``."""
    return _cached(numba.njit, **options)


def callback(signature: Any) -> Callable:
    """Return a decorator like ``numba.cfunc(signature, cache=True)``."""
    return _cached(numba.cfunc, signature)
