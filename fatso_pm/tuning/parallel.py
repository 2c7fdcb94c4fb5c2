"""Run independent fits through joblib, with a progress bar."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

from joblib import Parallel, delayed
from rich.console import Console
from rich.progress import track
from threadpoolctl import ThreadpoolController

PATIENCE = 0.5  # seconds before a bar appears


@cache
def _threads() -> ThreadpoolController:
    return ThreadpoolController()


class _OneThread:
    """Limits BLAS to one thread, so that rounding does not depend on the number of workers.

    The limit is the whole process's, so the first thread in sets it and the last one out lifts it.
    """

    def __init__(self) -> None:
        self.lock, self.users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self.lock:
            if not self.users:
                self.limit = _threads().limit(limits=1, user_api="blas")
            self.users += 1

    def __exit__(self, *error: Any) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                self.limit.restore_original_limits()


one_thread = _OneThread()


def _run(function: Callable, task: Any) -> Any:
    with one_thread:
        return function(task)


def with_bar(items: Iterable, total: int, title: str | None) -> Iterator:
    """Yield the items. With a ``title``, a bar appears once they have taken a while."""
    items, deadline = iter(items), time.monotonic() + PATIENCE
    for done, item in enumerate(items, 1):
        yield item
        if title and time.monotonic() > deadline:
            # In a notebook, rich's own display would need ipywidgets.
            console = Console(stderr=True, force_jupyter=False)
            if console.is_terminal:
                items = iter(track(items, title, total, done, console=console, transient=True))
            yield from items
            return


def run_all(function: Callable, tasks: Sequence, n_jobs: int | None, title: str | None) -> list:
    """Return ``function`` of each task, in order. With a ``title``, long runs show a bar."""
    results = Parallel(n_jobs, return_as="generator")(delayed(_run)(function, t) for t in tasks)
    return list(with_bar(results, len(tasks), title))
