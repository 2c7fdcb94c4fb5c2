"""How often `RuleWarning` goes off: for true rules on their boundary, and for false ones."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import special

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import families
from fatso_pm.solvers.contradiction import contradicted

P = 6
# At a truth of zero, every one of these binds.
RULES: dict[str, Any] = {
    "One sign": "x0 >= 0",
    "Six signs": [f"x{j} >= 0" for j in range(P)],
    "An order": c.decreasing(),
    "A zero sum and a sign": [c.total(equals=0), "x0 >= 0"],
}
# name: the rows, the family, and a response given the linear predictor, x0 and a generator
DESIGNS: dict[str, tuple[int, Any, Callable]] = {
    "Gaussian, 12 rows": (12, "gaussian", lambda eta, x, rng: rng.normal(eta)),
    "Gaussian": (200, "gaussian", lambda eta, x, rng: rng.normal(eta)),
    "Gaussian, unequal variances": (200, "gaussian", lambda eta, x, rng: rng.normal(eta, x**2)),
    "Binomial, 40 rows": (40, "binomial", lambda eta, x, rng: rng.binomial(1, special.expit(eta))),
    "Binomial, rare": (
        300,
        "binomial",
        lambda eta, x, rng: rng.binomial(1, special.expit(eta - 3)),
    ),
    "Poisson, overdispersed": (
        200,
        "poisson",
        lambda eta, x, rng: rng.poisson(rng.exponential(np.exp(1 + eta))),
    ),
    "Negative binomial": (
        200,
        "negative_binomial",
        lambda eta, x, rng: rng.poisson(rng.exponential(np.exp(1 + eta))),
    ),
    "Cox": (100, families.cox(np.ones(100)), lambda eta, x, rng: rng.exponential(np.exp(-eta))),
    "Quantile": (200, families.quantile(0.8), lambda eta, x, rng: rng.normal(eta)),
}


def alarms(design: str, rules: Any, effect: float, repeats: int) -> int:
    """Count the warnings when x0 has this effect, and the other columns none."""
    rows, family, respond = DESIGNS[design]
    rng, total = np.random.default_rng(0), 0
    for _ in range(repeats):
        X = (2 * rng.normal(size=(rows, P)) + rng.normal(size=(rows, 1))) / 5**0.5
        y = respond(effect * X[:, 0], X[:, 0], rng)
        reg = fp.Regression.from_arrays(X, y, family=family, constraints=rules)
        total += bool(contradicted(reg._problem))
    return total


def results(repeats: int) -> Iterator[list[str]]:
    """Yield each design's percentages: for each true rule, and for a false sign."""
    for design in DESIGNS:
        counts = [alarms(design, rules, 0.0, repeats) for rules in RULES.values()]
        counts.append(alarms(design, "x0 >= 0", -1.0, repeats))
        yield [design, *(f"{100 * count / repeats:.1f}" for count in counts)]
