"""One random problem for each seed: data, rules and a prior."""

import numpy as np
from scipy import sparse

import fatso_pm as fp
from fatso_pm import priors
from tests.differential.data import Dice, make_data
from tests.differential.rules import Rules, names

# A name's repeats set how often it is drawn.
FAMILIES = (
    "gaussian gaussian gaussian gaussian logit logit probit cloglog log_complement "
    "poisson poisson cox cox quantile quantile"
).split()
PRIORS = "fatso fatso fatso lasso lasso weighted bound elastic_net ridge fused flat".split()
RULES = (
    "none none sign bounds order tree convex total simplex linear degenerate predictions "
    "l1_ball semidefinite intercept mixed"
).split()
UNAVAILABLE = {("cox", "intercept"), ("cox", "predictions"), ("log_complement", "intercept")}


class Case:
    """The penalty applies to ``factors * slopes``. A lasso has either ``k`` or a ``bound``.

    If ``grouped``, it applies to the sizes of some groups of columns, and of the rest alone.
    """

    def __init__(self, seed, grouped=False):
        dice = Dice(seed)
        family, self.penalty, rule = dice.pick(FAMILIES), dice.pick(PRIORS), dice.pick(RULES)
        if grouped:
            self.penalty = ["fatso", "fatso", "lasso"][seed % 3]
        self.rule = "linear" if (family, rule) in UNAVAILABLE else rule
        self.seed, self.tags = seed, dice.tags
        self.data = data = make_data(dice, family, self.penalty == "flat")
        dice.tag("sparse", 0.12)
        self.factors = np.ones(data.p) if dice.tag("raw", 0.1) else data.sd.copy()
        if self.penalty not in ("flat", "fused") and dice.tag("unpenalised", 0.1):
            self.factors[-1] = 0.0
        self.rules = Rules(dice, data, self.rule)
        self._draw_prior(dice)
        self.groups = self._draw_groups(dice) if grouped else None

    def _draw_groups(self, dice):
        columns = dice.rng.permutation(np.flatnonzero(self.factors))
        ends = np.cumsum([2, *dice.rng.choice([1, 1, 2, 3, 5], len(columns))])
        return [group for group in np.split(columns, ends) if len(group)]

    def group_roots(self):
        """Return for each group the matrix that takes its slopes to a vector of its size."""
        roots, data = [], self.data
        for group in self.groups:
            if "raw" in self.tags:
                roots.append(np.sqrt(len(group)) * np.eye(len(group)))
                continue
            weighted = data.standardised[:, group] * np.sqrt(data.mass / data.mass.sum())[:, None]
            _, sds, axes = np.linalg.svd(weighted)
            # What the columns cannot tell apart is measured on the standardised coefficients.
            seen = sds > 1e-7
            root = np.sqrt(seen.sum()) * np.where(seen, sds, 1)[:, None] * axes
            roots.append(root * data.sd[group])
        return roots

    def _draw_prior(self, dice):
        data = self.data
        self.ratio, self.l1_ratio = dice.pick([1.05, 2.0, 2.0, 10.0]), dice.pick([0.1, 0.5, 0.9])
        self.lasso_weights, self.bound = np.ones(data.p), None
        gradient = data.mass.sum() * (data.y.mean() if data.kind == "poisson" else 1.0)
        gradient *= data.unit if data.kind == "gaussian" else 1.0
        pull = 10 ** dice.rng.uniform(-3.5, 0) * gradient
        self.k = 0.3 * pull
        if self.penalty == "fatso":
            weight = 2 * (self.ratio**2 - 1 + data.p) / (self.ratio - 1) ** 2
            self.k = 3 * pull / data.unit / weight
        elif self.penalty == "ridge":
            self.k = pull / data.unit
        elif self.penalty == "fused":
            self.l1_ratio = dice.pick([0.0, 0.1, 0.5])
        elif self.penalty == "weighted":
            self.lasso_weights = 10 ** dice.rng.uniform(-1, 1, data.p)
        elif self.penalty == "flat":
            self.k = 0.0
        elif self.penalty == "bound":
            room = data.unit * dice.pick([0.05, 0.5, 2.0])
            self.k, self.bound = 0.0, self.factors @ np.abs(self.rules.inside) + room

    def prior(self, **strength):
        if self.groups:
            strength["groups"] = {f"g{i}": names(group) for i, group in enumerate(self.groups)}
        match self.penalty:
            case "flat":
                return priors.flat()
            case "fatso":
                return priors.fatso(ratio=self.ratio, **strength)
            case "ridge":
                return priors.ridge(**strength)
            case "elastic_net":
                return priors.elastic_net(l1_ratio=self.l1_ratio, **strength)
            case "fused":
                return priors.fused_lasso(l1_ratio=self.l1_ratio, **strength)
            case "weighted":
                return priors.lasso(weights=self.lasso_weights, **strength)
        return priors.lasso(**strength)

    def regression(self, **strength):
        data = self.data
        return fp.Regression.from_arrays(
            sparse.csr_array(data.X) if "sparse" in self.tags else data.X,
            data.y,
            prior=self.prior(**strength),
            family=data.family,
            constraints=self.rules.given,
            weights=data.weights if "weights" in self.tags else None,
            offset=data.offset if data.offset.any() else None,
            unpenalized=names(np.flatnonzero(self.factors == 0)),
            standardize="raw" not in self.tags,
        )

    def __repr__(self):
        (n, p), tags = self.data.X.shape, ", ".join(self.tags)
        return (
            f"seed {self.seed}: {self.data.kind}, {self.penalty}, {self.rule}, {n} x {p} ({tags})"
        )
