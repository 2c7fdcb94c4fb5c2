"""Run the package on a case, as a user would, and say how that went."""

import warnings
from typing import NamedTuple

import numpy as np

from fatso_pm.errors import ConvergenceError, NoModeError
from tests.differential.cases import Case
from tests.differential.judge import Answer, judge, may_lack_a_mode

FAILURES = ("wrong", "refused", "crashed")


class Outcome(NamedTuple):
    """``verdict`` is "right", "unjudged", "no mode", "skipped" or one of `FAILURES`."""

    verdict: str
    detail: str = ""


def _mode(case, rng):
    strength = {"k": case.k} if case.bound is None else {"bound": case.bound}
    fit = case.regression(**strength).find_map()
    repr(fit)  # printing reaches the degrees of freedom and the binding rules
    return [Answer(fit.coef.to_numpy(), fit.intercept, case.k, case.bound)]


def _path(case, rng):
    """Return both ends and one more row, and for an exact path two points between knots."""
    over = "k" if case.bound is None else "bound"
    path = case.regression().path(over)
    values, intercepts = path.table.index, path.table["intercept"].to_numpy()
    answers = []
    for i in {0, len(values) - 1, int(rng.integers(len(values)))}:
        strength = (values[i], None) if over == "k" else (0.0, values[i])
        answers.append(Answer(path.coef.to_numpy()[i], intercepts[i], *strength))
    if path.exact and len(values) > 1:
        for i in rng.integers(len(values) - 1, size=2):
            k = (values[i] + values[i + 1]) / 2
            answers.append(Answer(path.at(k).to_numpy(), intercepts[i : i + 2].mean(), k, None))
    return answers


def _tuned(case, rng):
    over = "k" if case.bound is None else "bound"
    method = ["cv", "cv", "cv", "aic", "bic", "gcv"][rng.integers(6)]
    if (method, over) == ("cv", "k"):
        fit = case.regression().find_map()
    else:
        fit = case.regression().tune(method, over=over, progressbar=False)
    return [Answer(fit.coef.to_numpy(), fit.intercept, fit.k, getattr(fit.prior, "bound", None))]


JOBS = {"map": _mode, "path": _path, "tune": _tuned}


def run(seed, job, grouped=False):
    """Return the outcome of one job on one seed's case. A numerical warning counts as a crash."""
    case = Case(seed, grouped)
    if job != "map" and case.penalty == "flat":
        return Outcome("skipped")
    refusal = None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            answers = JOBS[job](case, np.random.default_rng(seed + 1))
    except NoModeError as error:
        refusal = str(error)
    except ConvergenceError as error:
        return Outcome("refused", str(error))
    except Exception as error:
        if {"copy", "near copy"} & set(case.tags) and "so nearly dependent" in str(error):
            return Outcome("skipped")
        return Outcome("crashed", repr(error))
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        if refusal is not None:
            # A path over bounds ends at a bound as well, so the case's own stands for it.
            return Outcome("no mode" if may_lack_a_mode(case, case.bound) else "wrong", refusal)
        outcomes = [Outcome(*judge(case, answer)) for answer in answers]
    return max(outcomes, key=lambda outcome: ["unjudged", "right", "wrong"].index(outcome.verdict))
