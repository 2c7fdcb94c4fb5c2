"""Run a range of seeds, print each failure, and count the verdicts."""

import argparse
import sys
from collections import Counter

from tests.differential.cases import Case
from tests.differential.jobs import FAILURES, JOBS, run


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--job", choices=JOBS, default="map")
    parser.add_argument("--groups", action="store_true", help="put the columns in groups")
    parser.add_argument("--verbose", action="store_true", help="print every seed")
    arguments = parser.parse_args()
    counts = Counter()
    for seed in range(arguments.start, arguments.stop):
        outcome = run(seed, arguments.job, arguments.groups)
        counts[outcome.verdict] += 1
        if arguments.verbose or outcome.verdict in FAILURES:
            case = Case(seed, arguments.groups)
            print(f"{case}: {outcome.verdict}. {outcome.detail[:100]}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return int(any(counts[verdict] for verdict in FAILURES))


if __name__ == "__main__":
    sys.exit(main())
