"""A slice of the random problems in `tests.differential`."""

import numpy as np
import pytest

from tests.differential.cases import Case
from tests.differential.jobs import JOBS, run
from tests.differential.judge import judge, may_lack_a_mode

# Seeds that once gave a wrong answer or none, by the fault that they showed.
HARD = {
    "map": {
        "a step onto the pole": [76, 230, 756, 1014, 1198, 1386, 1491, 1892, 2471, 2565, 2726],
        "a start on the pole": [3561, 3703, 3711, 4054, 4814, 4872],
        "sparse timestamps": [643, 931, 1553],
        "ties between units far apart": [206, 1639],
        "nearly collinear columns": [1231],
        "multipliers of a cone": [1080, 3314, 3855],
        "separation under a bound": [2551],
    },
    "path": {
        "the pole": [165, 494, 899, 2067],
        "a stiff penalty": [1184, 1532, 4680],
        "a bound that rules keep tight": [4270],
        "ties between units far apart": [72, 206, 716, 896],
        "knots many decades apart": [176, 3545],
        "a remote start": [924, 1946, 4844],
        "multipliers of a cone": [193, 226, 765, 773, 4605, 6141],
        "a probability that underflows": [1426, 4350],
        "an oracle that bends the rules": [253, 2817],
    },
    "tune": {"a score that falls towards 0": [388], "a cone under a vanishing penalty": [3232]},
}
# Semidefinite rules on nearly singular problems, where no mode can be verified.
MAY_BE_REFUSED = {(906, "map"), (6141, "path")}


def check(seed, job):
    outcome = run(seed, job)
    if outcome.verdict == "refused" and (seed, job) in MAY_BE_REFUSED:
        return outcome.verdict
    assert outcome.verdict in ("right", "no mode", "unjudged", "skipped"), (
        f"{Case(seed)}: {outcome}"
    )
    return outcome.verdict


def check_range(seeds, job):
    verdicts = [check(seed, job) for seed in seeds]
    # A judge that has stopped working would otherwise let everything pass.
    assert verdicts.count("right") > 0.8 * (len(seeds) - verdicts.count("skipped"))


@pytest.mark.parametrize("job, fault", [(job, fault) for job in HARD for fault in HARD[job]])
def test_hard_seeds(job, fault):
    for seed in HARD[job][fault]:
        assert check(seed, job) != "unjudged"


def test_modes():
    check_range(range(200), "map")


@pytest.mark.slow
@pytest.mark.parametrize(
    "job, seeds",
    [("map", range(200, 1500)), ("path", range(250)), ("tune", range(80))],
    ids=["map", "path", "tune"],
)
def test_more_seeds(job, seeds):
    check_range(seeds, job)


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("seed", range(10))
def test_the_judge_sees_a_nudged_answer(seed):
    case = Case(seed)
    (answer,) = JOBS["map"](case, None)
    nudge = 0.1 * case.data.unit / case.data.sd
    nudged = answer._replace(
        slopes=answer.slopes + nudge, intercept=answer.intercept - case.data.mean @ nudge
    )
    with np.errstate(all="ignore"):
        assert judge(case, nudged)[0] == "wrong"
    assert "copy" in case.tags or not may_lack_a_mode(case, case.bound)
