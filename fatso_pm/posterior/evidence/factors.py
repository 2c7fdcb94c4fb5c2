"""The table of `Regression.bayes_factors`."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fatso_pm.constraints.curved import apply
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.errors import ConvergenceWarning, count, listing
from fatso_pm.posterior.evidence.masses import Mass, Masses, dimension_of, without_data
from fatso_pm.posterior.evidence.runs import MOST_DIVERGENT
from fatso_pm.posterior.hyperpriors import Hyperpriors
from fatso_pm.posterior.shrinkage import as_density
from fatso_pm.results.reporting import interval_ends
from fatso_pm.transforms.chart import require_chartable
from fatso_pm.tuning.parallel import one_thread

COLUMNS = ["prior_mass", "posterior_mass", "bayes_factor", "against_complement", "mcse"]
MOST_ERROR = 0.1


def _check(hyper: Hyperpriors) -> None:
    """Refuse a model whose Bayes factors would mean nothing."""
    problem = hyper.problem
    if not len(problem.user_rules):
        raise ValueError("bayes_factors weighs rules, and this regression has none.")
    if problem.family.kink_slopes is not None:
        raise ValueError(
            f"{problem.family} has only a working likelihood, whose ratios are no evidence. Read "
            "the intervals of a fit without the rules instead."
        )
    for rule in problem.rules.curved:
        if not rule.convex:
            raise ValueError(
                f"bayes_factors takes linear and convex rules; {rule.label} is neither."
            )
    reason = None if problem.prior.radius else as_density(problem.prior).improper_because
    flat = [n for n, dist in hyper.given.items() if dist.owner.op.name in ("flat", "half_flat")]
    if flat:
        reason = f"other_priors has an improper prior for {listing(flat)}."
    if reason:
        raise ValueError(
            f"{reason} Under an improper prior a rule has no prior mass, and so no Bayes factor. "
            "Use a proper one, such as the default or priors.ridge()."
        )
    require_chartable(problem.rules)


def _inequalities(rules: ConstraintSet) -> ConstraintSet:
    return rules.subset(np.flatnonzero(np.r_[~rules.equal, np.ones(len(rules.curved), bool)]))


def _equalities(rules: ConstraintSet) -> ConstraintSet:
    return rules.subset(np.flatnonzero(rules.equal))


def _only_under(hyper: Hyperpriors, rules: ConstraintSet) -> Hyperpriors:
    """Return the regression that a user would get with only these of the rules."""
    problem = hyper.problem
    return Hyperpriors(replace(problem, rules=rules & problem.family_rules), hyper.given)


def _factors(prior: Mass, posterior: Mass) -> list[float]:
    """Return one row of `COLUMNS`."""
    log_factor = posterior.inside - prior.inside
    log_odds = log_factor + prior.outside - posterior.outside if prior.outside > -np.inf else np.nan
    with np.errstate(over="ignore"):
        values = np.exp([prior.inside, posterior.inside, log_factor, log_odds])
    return [*values, float(np.hypot(prior.error, posterior.error))]


def _weigh(
    hyper: Hyperpriors, rules: dict[str, ConstraintSet], rng: np.random.Generator
) -> tuple[dict[str, list[float]], float]:
    """Return the rows of these inequalities and of them all, and the worst share of divergences."""
    given = hyper.problem.user_rules
    encompassing = _only_under(hyper, _equalities(given))
    if dimension_of(hyper.problem.rules) < dimension_of(encompassing.problem.rules):
        raise ValueError(
            f"The rules {listing(rules)} hold together only where some are equalities, so their "
            "set has no mass. Write those with ==, and they will be conditioned on."
        )
    posterior = Masses(encompassing, rng)
    prior = Masses(without_data(encompassing, given), rng)

    def row(own: ConstraintSet) -> list[float]:
        before = prior.of(own, seek_outside=False)
        return _factors(before, posterior.of(own, seek_outside=before.outside > -np.inf))

    rows = {text: row(own) for text, own in rules.items()}
    first, *others = rows.values()
    rows["all"] = row(_inequalities(given)) if others else first
    return rows, max(prior.divergent, posterior.divergent)


def _contrast(equalities: ConstraintSet, draws: np.ndarray) -> list:
    """Return the equality that is furthest from holding, and its left side less its right."""
    gaps = (apply(equalities.A, draws) - equalities.b).reshape(-1, len(equalities))
    worst = np.argmax(np.abs(gaps.mean(0)) / np.maximum(gaps.std(0), np.finfo(float).tiny))
    return [equalities.labels[int(worst)], *np.quantile(gaps[:, worst], interval_ends(None))]


def _warn_if_rough(table: pd.DataFrame, divergent: float) -> None:
    found = []
    if len(rough := table.index[table["mcse"] > MOST_ERROR]):
        found.append(f"the Monte Carlo error is above {MOST_ERROR} in the log for {listing(rough)}")
    if divergent > MOST_DIVERGENT:
        found.append(f"{divergent:.0%} of one run's transitions diverged")
    if found:
        warnings.warn(
            f"These Bayes factors are rough: {'; '.join(found)}. A fixed strength, or fewer "
            "predictors, makes them easier to measure.",
            ConvergenceWarning,
            stacklevel=4,
        )


def bayes_factors(hyper: Hyperpriors, random_seed: Any) -> pd.DataFrame:
    """Return the table, with a row for each of the user's rules and one for them all."""
    _check(hyper)
    if isinstance(random_seed, int | float | str):
        count("random_seed", random_seed, 0)
    rng, problem = np.random.default_rng(random_seed), hyper.problem
    rules = problem.user_rules.by_source()
    inequalities = {text: part for text, own in rules.items() if len(part := _inequalities(own))}
    equalities = {text: part for text, own in rules.items() if len(part := _equalities(own))}
    with one_thread:
        rows, divergent = _weigh(hyper, inequalities, rng) if inequalities else ({}, 0.0)
        table = pd.DataFrame.from_dict(rows, "index", float, COLUMNS).reindex([*rules, "all"])
        if equalities:
            free = Masses(_only_under(hyper, ConstraintSet.everything(problem.size)), rng)
            contrasts = {text: _contrast(own, free.draws) for text, own in equalities.items()}
            columns = ["contrast", "contrast_lb", "contrast_ub"]
            table = table.join(pd.DataFrame.from_dict(contrasts, "index", columns=columns))
    _warn_if_rough(table, divergent)
    return table.rename_axis("rule")
