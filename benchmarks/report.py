"""Timing, and writing tables into the manual."""

import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

DOCS = Path(__file__).parents[1] / "docs"


class Race(NamedTuple):
    """One job. Costs are seconds for the job, or for one effective sample if ``per_sample``."""

    job: str
    ours: float
    peer: str
    theirs: float
    per_sample: bool = False


def timed(function: Callable, *args: Any, **kwargs: Any) -> tuple[float, Any]:
    """Return the seconds that one call takes, and its result."""
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start, result


def median_time(function: Callable, budget: float = 2.0) -> float:
    """Repeat a call that is already warm for about ``budget`` seconds, and return the median."""
    times: list[float] = []
    while sum(times) < budget:
        times.append(timed(function)[0])
    return float(np.median(times))


def in_turns(*functions: Callable, rounds: int = 5) -> list[float]:
    """Time warm calls in turns, so that a drift in the machine's speed touches each alike."""
    times = [[median_time(function, 0.3) for function in functions] for _ in range(rounds)]
    return np.median(times, axis=0).tolist()


def figure(value: float) -> str:
    """Show three significant digits, without an exponent."""
    return f"{float(f'{value:.3g}'):,.10g}"


def duration(seconds: float) -> str:
    """Show a time in the unit that suits it."""
    factor, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{figure(seconds * factor)} {unit}"


def table(header: list[str], rows: Iterable[Iterable[Any]]) -> str:
    """Return a Markdown table, printing each row as it arrives."""
    lines = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    for row in rows:
        lines.append(f"| {' | '.join(map(str, row))} |")
        print(lines[-1], flush=True)
    return "\n".join(lines)


def publish(page: str, name: str, text: str) -> None:
    """Replace what stands between the comments ``name`` and ``end`` on a page."""
    path, opening, closing = DOCS / page, f"<!-- {name} -->\n", "<!-- end -->"
    pattern = re.compile(f"{re.escape(opening)}.*?{closing}", re.DOTALL)
    new = pattern.sub(lambda _: f"{opening}\n{text}\n\n{closing}", path.read_text("utf8"), count=1)
    path.write_text(new, "utf8")
