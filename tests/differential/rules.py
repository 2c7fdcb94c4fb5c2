"""Random rules, spelled once for the package and once as plain arrays for the judge."""

import numpy as np
from scipy import special

from fatso_pm import constraints as c

MIXABLE = ["sign", "order", "tree", "convex", "total", "l1_ball"]
LINKS = {
    "poisson": np.log,
    "logit": special.logit,
    "probit": special.ndtri,
    "cloglog": lambda mean: np.log(-np.log1p(-mean)),
    "log_complement": lambda mean: np.log1p(-mean),
}


def names(columns):
    return [f"x{j}" for j in columns]


class Rules:
    """``given`` goes to the package, and ``inside`` is a vector of slopes that obeys it.

    ``rows`` holds ``(a, low, high)`` for ``low <= a @ [slopes, intercept] <= high``, ``balls``
    holds ``(weights, radius)``, and ``cones`` the positions that form semidefinite matrices.
    """

    def __init__(self, dice, data, kind):
        rng, p = dice.rng, data.p
        self.dice, self.data, self.eye, self.unit = dice, data, np.eye(p + 1), data.unit / data.sd
        self.given, self.rows, self.balls, self.cones, self.inside = [], [], [], [], np.zeros(p)
        self.point = rng.normal(size=p) * self.unit * 0.3 * (rng.random(p) < 0.7)
        kinds = [kind]
        if kind == "mixed":
            kinds, self.point = rng.choice(MIXABLE, 3, replace=False), np.zeros(p)
        for kind in kinds:
            m = int(rng.integers(3, p + 1))
            getattr(self, f"_{kind}")(
                rng.permutation(p)[:m] if rng.random() < 0.5 else np.arange(m)
            )
        if data.kind == "log_complement":
            self.rows += [(np.r_[x, 1], -np.inf, 0.0) for x in data.X[data.weights > 0]]

    def _at_least_zero(self, rows):
        self.rows += [(row, 0.0, np.inf) for row in rows]

    def _none(self, of):
        pass

    def _sign(self, of):
        self.given.append(c.nonnegative(names(of)))
        self._at_least_zero(self.eye[of])

    def _bounds(self, of):
        below, above = (self.dice.rng.choice([0, 0.1, 1], len(of)) for _ in range(2))
        low, high = self.point[of] - self.unit[of] * below, self.point[of] + self.unit[of] * above
        self.given.append(c.bounds(names(of), low, high))
        self.rows += zip(self.eye[of], low, high, strict=True)
        self.inside[of] = self.point[of]

    def _order(self, of):
        last = len(of) - 1
        peak = self.dice.pick([0, last, int(self.dice.rng.integers(len(of)))])
        if peak in (0, last):
            self.given.append(c.increasing(names(of)) if peak else c.decreasing(names(of)))
        else:
            self.given.append(c.umbrella(names(of), peak=f"x{of[peak]}"))
        rising = np.where(np.arange(last) < peak, 1, -1)
        self._at_least_zero(rising[:, None] * np.diff(self.eye[of], axis=0))

    def _tree(self, of):
        self.given.append(c.tree(names(of), root=f"x{of[0]}"))
        self._at_least_zero(self.eye[of[0]] - self.eye[of[1:]])

    def _convex(self, of):
        self.given.append(c.convex(names(of)))
        self._at_least_zero(np.diff(self.eye[of], 2, axis=0))

    def _total(self, of):
        total = self.dice.pick([0.0, self.point[of].sum()])
        self.given.append(c.total(names(of), equals=total))
        self.rows.append((self.eye[of].sum(0), total, total))
        self.inside[of] = self.point[of] * (total != 0)

    def _simplex(self, of):
        total = self.unit[of].max()
        if 0.2 < total < 1e3:
            total = 1.0
            self.given.append(c.simplex(names(of)))
        else:
            self.given += [c.nonnegative(names(of)), c.total(names(of), equals=total)]
        self.rows.append((self.eye[of].sum(0), total, total))
        self._at_least_zero(self.eye[of])
        self.inside[of[self.unit[of].argmax()]] = total

    def _random_rows(self):
        rng, p = self.dice.rng, self.data.p
        m = int(rng.integers(1, 2 * min(p, 12)))
        A = rng.integers(-2, 3, (m, p)) * (rng.random((m, p)) < max(0.2, 3 / p))
        A[np.arange(m), rng.integers(p, size=m)] = 1
        return A / self.unit

    def _below(self, A, upper):
        self.given.append(c.linear(A, upper=upper))
        self.rows += [(np.r_[a, 0], -np.inf, end) for a, end in zip(A, upper, strict=True)]
        self.inside = self.point

    def _linear(self, of):
        A = self._random_rows()
        self._below(A, A @ self.point + self.dice.rng.exponential(0.2, len(A)))

    def _degenerate(self, of):
        """Rows that all pass through one point, with copies, sums and hidden equalities."""
        A = self._random_rows()
        if self.dice.rng.random() < 0.5:
            self.point = 0 * self.point
        A = np.r_[A, A[:2] * 3, [A[0] + A[-1]], -A[: self.dice.rng.integers(0, 3)]]
        A = A[A.any(axis=1)]
        self._below(A, A @ self.point)

    def _predictions(self, of):
        data, n = self.data, len(self.data.y)
        X = data.X[self.dice.rng.permutation(n)[: self.dice.pick([1, 5, n])]]
        if data.kind in ("gaussian", "quantile"):
            ends = np.quantile(data.y - data.offset, [0.3, 0.7])
        elif data.kind == "poisson":
            ends = data.y.mean() * np.array([0.7, 1.5])
        else:
            ends = np.array([0.2, 0.6])
        offset = np.zeros(len(X)) if data.offset.any() else None
        self.given.append(c.predictions(X, *ends, offset=offset))
        low, high = np.sort(LINKS.get(data.kind, np.array)(ends))
        self.rows += [(np.r_[x, 1], low, high) for x in X]

    def _l1_ball(self, of):
        radius = np.median(self.unit[of]) * self.dice.pick([0.05, 0.5, 3])
        self.given.append(c.l1_ball(radius, names(of)))
        self.balls.append((self.eye[of, :-1].sum(0), radius))

    def _semidefinite(self, of):
        places = [[0, 2], [2, 1]] if len(of) < 6 else [[0, 3, 4], [3, 1, 5], [4, 5, 2]]
        cone = of[np.array(places)]
        self.given.append(c.positive_semidefinite([names(row) for row in cone]))
        self.cones.append(cone)

    def _intercept(self, of):
        end = float(self.data.y.mean()) if "shifted" in self.dice.tags else 0.0
        relation = self.dice.pick([">=", "<=", "=="])
        self.given.append(f"Intercept {relation} {end!r}")
        low, high = -np.inf if relation == "<=" else end, np.inf if relation == ">=" else end
        self.rows.append((self.eye[-1], low, high))
