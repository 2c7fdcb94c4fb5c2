"""Measure speed beside the peers, and rewrite the tables of docs/benchmarks.md."""

import argparse
import os
import platform
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

from threadpoolctl import threadpool_limits

from benchmarks import default_call, factors, modes, nutpie_routes, posteriors, scaling
from benchmarks.report import Race, duration, figure, publish, table

PAGE = "benchmarks.md"
PACKAGES = ["pymc", "nutpie", "numba", "cvxpy", "scikit-learn", "skglm", "hopsy", "tmg-hmc"]
FIRST_MODE = """
start = time.perf_counter()
fp.Regression.from_arrays(X, y).find_map()
print(time.perf_counter() - start)
"""


def _row(race: Race) -> list[str]:
    ours, theirs = (
        f"{figure(1 / cost)} ESS/s" if race.per_sample else duration(cost)
        for cost in (race.ours, race.theirs)
    )
    return [race.job, ours, race.peer, theirs, figure(race.theirs / race.ours)]


def _compilation() -> Iterator[list[str]]:
    scripts = {"Mode": FIRST_MODE, "Posterior": posteriors.OURS, "Plain PyMC": posteriors.PLAIN}
    with tempfile.TemporaryDirectory() as empty:
        caches = {"NUMBA_CACHE_DIR": empty, "PYTENSOR_FLAGS": f"base_compiledir={empty}"}
        with patch.dict(os.environ, caches):
            for name, script in scripts.items():
                yield [name, *(duration(posteriors.new_process(script)[0]) for _ in range(2))]


def main() -> None:
    """Run the parts that the command line asks for."""
    parts = "default modes posteriors wide compilation nutpie growth rules factor".split()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with eyedata.csv and riboflavin.csv")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--hardware", default=f"{os.cpu_count()} {platform.machine()} cores")
    arguments = parser.parse_args()
    header = ["Job", "fatso_pm", "Peer", "Its result", "Relative speed"]
    tables = {
        "default": (default_call.HEADER, default_call.rows(arguments.data)),
        "modes": (header, map(_row, modes.races(arguments.data))),
        "posteriors": (header, map(_row, posteriors.races(arguments.data))),
        "wide": (posteriors.WIDE_HEADER, posteriors.wide_rows()),
        "compilation": (["First call, prostate data", "Empty cache", "Warm cache"], _compilation()),
        "nutpie": (["Data", "Cores", "C callbacks", "Python", "Ratio"], nutpie_routes.rows()),
        "growth": (["Job", "Size", "Time", "Extra peak memory"], scaling.growth()),
        "factor": (["Job", "Whole terms", "`groups=None`"], factors.rows()),
        "rules": (["Rule", "Coefficients", "Set-up", "One gradient"], scaling.rule_costs()),
    }
    versions = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    setting = f"{arguments.hardware}, Python {platform.python_version()}, {versions}"
    publish(PAGE, "setting", f"Measured on {setting}.")
    with threadpool_limits(1), patch.dict(os.environ, OPENBLAS_NUM_THREADS="1"):
        for part in arguments.only:
            publish(PAGE, part, table(*tables[part]))


if __name__ == "__main__":
    main()
