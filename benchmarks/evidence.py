"""Measure calibration and held-out error, and rewrite the tables of docs/evidence.md."""

import argparse
from itertools import tee
from pathlib import Path

from threadpoolctl import threadpool_limits

from benchmarks import calibration, inclusion, pooling, prediction, rule_warnings, selection
from benchmarks.report import publish, table

PAGE = "evidence.md"
REPLICATIONS, REPEATS = 500, 20


def _prediction(folder: Path | None) -> None:
    first, second = tee(prediction.trials(folder, REPEATS))
    header = ["Data", *prediction.METHODS, "FATSO mean over the best peer, %"]
    publish(PAGE, "error", table(header, (prediction.error_row(*r) for r in first)))
    results = dict(second)
    rows = [r for n in prediction.SIMULATIONS for r in prediction.selection_rows(n, results[n])]
    publish(PAGE, "selection", table(["Simulation", "Selected", *prediction.METHODS], rows))


def _select(folder: Path | None) -> None:
    first, second = tee(selection.trials(folder, REPEATS))
    header = ["Data", *selection.METHODS, "select() over the horseshoe, %"]
    publish(PAGE, "select error", table(header, (selection.error_row(*r) for r in first)))
    results = dict(second)
    header = ["Simulation", *selection.METHODS, "False share of select()"]
    rows = [selection.selection_row(name, results[name]) for name in selection.TRUTHS]
    publish(PAGE, "select rate", table(header, rows))
    header = ["Data", *selection.METHODS, "Times faster", "With compiling", "Per effective draw"]
    rows = [selection.speed_row(*item) for item in results.items()]
    publish(PAGE, "select speed", table(header, rows))


def main() -> None:
    """Run the parts that the command line asks for."""
    parts = ["calibration", "pooling", "warnings", "prediction", "select", "seeds"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with eyedata.csv and riboflavin.csv")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    with threadpool_limits(1):
        if "calibration" in arguments.only:
            header = ["Experiment", "Worst quantity", "Adjusted p-value", "Verdict"]
            sound = calibration.EXPERIMENTS | inclusion.EXPERIMENTS
            rows = calibration.results(sound | calibration.FAULTS | inclusion.FAULTS, REPLICATIONS)
            publish(PAGE, "calibration", table(header, rows))
        if "pooling" in arguments.only:
            header = ["Experiment", "Worst quantity", "Adjusted p-value", "Divergences"]
            publish(PAGE, "pooling", table(header, pooling.results(REPLICATIONS)))
        if "warnings" in arguments.only:
            header = ["Data", *rule_warnings.RULES, "A false sign"]
            publish(PAGE, "warnings", table(header, rule_warnings.results(2 * REPLICATIONS)))
        if "prediction" in arguments.only:
            _prediction(arguments.data)
        if "select" in arguments.only:
            _select(arguments.data)
        if "seeds" in arguments.only:
            publish(PAGE, "seeds", selection.two_seeds(arguments.data))


if __name__ == "__main__":
    main()
