"""Survival curves of a Cox model. See docs/mathematics.md, "Survival curves"."""

from typing import Any

import numpy as np
import pandas as pd

from fatso_pm.design.dataset import is_frame
from fatso_pm.design.frames import as_frame
from fatso_pm.errors import listing, number
from fatso_pm.families.response import finite
from fatso_pm.families.strata import STRATA, find_strata
from fatso_pm.problem import Problem

MAX_VALUES = 10**8  # draws times rows times times: 800 MB
AT_ONCE = 10**7  # draws times training rows


def _strata(problem: Problem, data: Any, strata: Any, rows: int) -> np.ndarray:
    """Return the number of each row's stratum."""
    response, new = problem.response, problem.new_data
    roles = [role for role in new.extras if role.startswith(STRATA)]
    if strata is not None and (len(roles) != 1 or data is None):
        raise ValueError("strata= is for new rows of a model that has one column of strata.")
    if response.stratum is None or response.strata is None:
        return np.zeros(rows, int)
    if data is None:
        return response.stratum
    if isinstance(strata, str) and not (is_frame(data) and strata in as_frame(data)):
        strata = [strata] * rows  # a label, and no column's name
    return find_strata([new.series(role, data, strata, rows) for role in roles], response.strata)


def _times(problem: Problem, times: Any, start: float) -> np.ndarray:
    """Return times that the follow-up reaches: by default its start, and all observed ones."""
    response = problem.response
    origin = min(0.0, (response.y if response.entry is None else response.entry).min())
    last = response.y.max()
    if not start < last:
        raise ValueError(f"start must come before the follow-up ends at {last:g}; got {start:g}.")
    if times is None:
        first = origin if response.entry is None else response.entry.min()
        return np.unique(np.maximum(np.r_[first, response.y], start))
    if np.ndim(times) > 1 or not np.size(times):
        raise ValueError(
            f"times must be a number or a list of some; got the shape {np.shape(times)}."
        )
    times = finite("times", pd.Series([times] if np.ndim(times) == 0 else list(times)))
    if len(outside := times[(times < origin) | (times > last)]):
        raise ValueError(
            f"The data say nothing about the times {listing(outside, 5)}: "
            f"{problem.response_name!r} runs from {origin:g} to {last:g}."
        )
    if len(early := times[times < start]):
        raise ValueError(f"The times {listing(early, 5)} come before start={start:g}.")
    return times


class Curves:
    """The rows and the times at which to give survival, checked against the model.

    ``index`` labels the rows as the data do.
    """

    def __init__(
        self, problem: Problem, data: Any, times: Any, start: Any, offset: Any, strata: Any
    ) -> None:
        if not problem.family.has_baseline:
            raise ValueError(f"Survival curves need families.cox; the family is {problem.family}.")
        if isinstance(data, list | range) and np.ndim(data) == 1:
            raise TypeError("The rows come before the times. For the training rows, pass times=.")
        self.problem = problem
        self.X, self.offset = problem.rows_to_predict(data, offset)
        self.stratum = _strata(problem, data, strata, self.X.shape[0])
        self.start = -np.inf if start is None else number("start", start)
        self.times = _times(problem, times, self.start)
        self.index = as_frame(data).index if is_frame(data) else pd.RangeIndex(self.X.shape[0])
        if data is None:
            given = pd.RangeIndex(problem.given_rows) if problem.index is None else problem.index
            self.index = given[problem.row_numbers]

    def _log_baseline(self, b: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        """Return the log cumulative baseline hazard, with the axes (draw, row, time)."""
        problem, response = self.problem, self.problem.response
        eta = problem.linear_predictor(b, problem.matrix.raw(), response.offset)
        baseline = problem.family.baseline(eta, response)
        deaths = baseline.deaths
        if rng is not None:  # a draw of each step, in place of its mean, which is Breslow's
            deaths = rng.gamma(deaths, size=baseline.log_at_risk.shape)
        with np.errstate(divide="ignore"):
            log_steps = np.log(deaths) - baseline.log_at_risk
        result = np.empty((len(b), len(self.stratum), len(self.times)))
        for stratum in np.unique(self.stratum):
            own = (baseline.stratum == stratum) & (baseline.time > self.start)
            totals = np.logaddexp.accumulate(np.c_[np.full(len(b), -np.inf), log_steps[:, own]], 1)
            at_times = totals[:, np.searchsorted(baseline.time[own], self.times, side="right")]
            if response.stratum is not None:
                at_times[:, self.times > response.y[response.stratum == stratum].max()] = np.nan
            result[:, self.stratum == stratum] = at_times[:, None]
        return result

    def survival(self, b: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        """Return rows by times for each vector of coefficients on the last axis of ``b``."""
        flat, shape = b.reshape(-1, self.problem.size), (len(self.stratum), len(self.times))
        if (size := len(flat) * shape[0] * shape[1]) > MAX_VALUES:
            raise ValueError(
                f"Survival curves are limited to {MAX_VALUES:,} values, and these would have "
                f"{size:,}. Pass fewer rows, times or draws."
            )
        result = np.empty((len(flat), *shape))
        step = 1 + AT_ONCE // len(self.problem.response.y)
        for start in range(0, len(flat), step):
            some = flat[start : start + step]
            eta = self.problem.linear_predictor(some, self.X, self.offset)
            with np.errstate(over="ignore"):
                hazard = np.exp(self._log_baseline(some, rng) + eta[..., None])
            result[start : start + step] = np.exp(-hazard)
        return result.reshape(*b.shape[:-1], *shape)
