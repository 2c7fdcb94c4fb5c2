"""The solver core: a quadratic plus a penalty, over any constraint set.

Under curved rules, an approximate solution shows which of them bind. Newton's method on their
tangent planes, each step an exact polyhedral solve, then gives exact zeros and ties.

See docs/mathematics.md, "Curved rules".
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fatso_pm.constraints.curved import Ball, Curved, Nonlinear, Semidefinite
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.errors import ConvergenceError
from fatso_pm.linalg import TINY
from fatso_pm.penalty import Penalty
from fatso_pm.solvers.groups import make_program
from fatso_pm.solvers.polish import polish
from fatso_pm.solvers.polyhedral import Hinges, Solution
from fatso_pm.solvers.quadratic import DenseQuadratic, Quadratic
from fatso_pm.solvers.starts import Lifted, initial_estimators, solve_cones, solve_general
from fatso_pm.solvers.tangents import ConeCuts, ConeTangent, FunctionTangent, Tangent

# The most coefficients under curved rules, where every step is dense.
MAX_CURVED = 500
# Equalities of unit length are dependent below this singular value, far above their rounding.
DEPENDENT_EQUALITIES = 1e-11

# The rest are shares of a typical coefficient.
# An approximate solution is about this accurate: closer ones are the same, and less is zero.
APPROXIMATION_ERROR = 1e-6
# Where to cut a cone's eigenvalues into zero and positive: at that accuracy, then ever further off.
NULLITY_CUTOFFS = (1e-6, 1e-8, 1e-4, 1e-10, 1e-2)
# Central differences are best at a step near the cube root of the rounding.
DIFFERENCE_STEP = 1e-5


class Solver:
    """Minimises ``quadratic + hinges + k * penalty`` over ``rules``, for many quadratics and k.

    Attributes
    ----------
    program : Program
        The problem under its polyhedral rules alone: the linear ones and the L1 balls.
    curved : list
        The other rules, each `reduced`.
    """

    def __init__(
        self, rules: ConstraintSet, penalty: Penalty, hinges: Hinges | None = None
    ) -> None:
        self.rules = rules
        self.penalty = penalty
        self.hinges = hinges
        balls = tuple(rule for rule in rules.curved if isinstance(rule, Ball))
        self.program = make_program(replace(rules, curved=balls), penalty, hinges)
        reduced = map(self.reduced, rules.curved)
        self.curved = [rule for rule in reduced if not isinstance(rule, Ball)]

    def reduced(self, rule: Curved) -> Curved:
        """Return the rule without what the equalities force to be singular."""
        if not isinstance(rule, Semidefinite):
            return rule
        point, basis = _affine_hull(self.rules)
        return rule.on_hull(point, basis)

    def solve(self, quadratic: Quadratic, k: float, start: np.ndarray | Solution) -> Solution:
        """Return a verified minimum, from a feasible point or an earlier solution."""
        relaxed = self.program.solve(quadratic, k, start)
        if not self.curved or self.rules.contains(relaxed.x):
            return relaxed
        dense = quadratic.dense()
        feasible = start.x if isinstance(start, Solution) else start
        length = dense.scale / dense.curvature
        found: list[Solution] = []
        for x, duals in self._approximate_minima(dense, k, feasible):
            # An entry is zero only if it is too small to matter to the cones as well.
            snapped = np.where(np.abs(x) * self._sensitivity < APPROXIMATION_ERROR * length, 0.0, x)
            for tangents in self._guess_binding(x, duals, length):
                solution = polish(self.rules, self.program, dense, k, tangents, snapped, feasible)
                if solution is not None:
                    found.append(solution)
                    break
        if not found:
            raise ConvergenceError(
                f"No mode could be verified under {', '.join(r.label for r in self.curved)}. "
                "The rules may leave a set with no interior, or a function may not be smooth."
            )
        return min(found, key=lambda solution: self.objective(dense, k, solution.x))

    def objective(self, quadratic: DenseQuadratic, k: float, x: np.ndarray) -> float:
        """Return ``quadratic + hinges + k * penalty`` at ``x``."""
        value = quadratic.value(x) + k * self.penalty.value(x)
        if self.hinges is not None:
            r = self.hinges.matrix @ x - self.hinges.h
            value += np.maximum(self.hinges.low * r, self.hinges.high * r).sum()
        return float(value)

    @property
    def _cones(self) -> list[Semidefinite]:
        return [rule for rule in self.curved if isinstance(rule, Semidefinite)]

    @property
    def _sensitivity(self) -> np.ndarray:
        """How far a unit of each coordinate moves a semidefinite matrix, and at least 1."""
        sizes = [abs(cone.entries).max(axis=0).toarray() for cone in self._cones]
        return np.max([np.ones(self.rules.size), *sizes], axis=0)

    def _approximate_minima(
        self, quadratic: DenseQuadratic, k: float, feasible: np.ndarray
    ) -> list[tuple[np.ndarray, list[np.ndarray]]]:
        """Return distinct approximate local minima, each with a multiplier for every cone."""
        lifted = Lifted(self.program, quadratic, k)
        cones = self._cones
        if len(cones) == len(self.curved):
            return [solve_cones(lifted, cones)]
        starts = [feasible]
        if not self.rules.convex:
            starts += initial_estimators(self.rules, quadratic)
        minima = [solve_general(lifted, self.curved, x) for x in starts]
        duals = [np.zeros_like(cone.constant) for cone in cones]
        same = APPROXIMATION_ERROR * lifted.length
        return [
            (x, duals)
            for i, x in enumerate(minima)
            if not any(np.allclose(x, earlier, rtol=0, atol=same) for earlier in minima[:i])
        ]

    def _guess_binding(
        self, x: np.ndarray, duals: list[np.ndarray], length: float
    ) -> Iterator[list[Tangent]]:
        """Yield guesses at how the curved rules bind near ``x``, the likeliest first."""
        cones = self._cones
        functions = [rule for rule in self.curved if isinstance(rule, Nonlinear)]
        step = DIFFERENCE_STEP * length
        spectra = [np.linalg.eigvalsh(cone.matrix(x)) / length for cone in cones]
        guesses = [
            tuple(int((spectrum < cutoff).sum()) for spectrum in spectra)
            for cutoff in NULLITY_CUTOFFS
        ]
        tangents: list[Tangent]
        for nullities in dict.fromkeys(guesses):
            tangents = [
                ConeTangent(cone, nullity, dual)
                for cone, nullity, dual in zip(cones, nullities, duals, strict=True)
            ]
            yield tangents + [FunctionTangent(rule, step, cutting=False) for rule in functions]
        if self.rules.convex:
            tangents = [
                ConeCuts(cone, dual, length) for cone, dual in zip(cones, duals, strict=True)
            ]
            yield tangents + [FunctionTangent(rule, step, cutting=True) for rule in functions]


def _affine_hull(rules: ConstraintSet) -> tuple[np.ndarray, np.ndarray]:
    """Return a point and an orthonormal basis of the solutions of the stated equalities."""
    E, f = rules.A[rules.equal].toarray(), rules.b[rules.equal]
    lengths = np.maximum(np.linalg.norm(E, axis=1), TINY)
    left, values, right = np.linalg.svd(E / lengths[:, None])
    rank = int((values > DEPENDENT_EQUALITIES).sum())
    point = (f / lengths) @ left[:, :rank] / values[:rank] @ right[:rank]
    return point, right[rank:].T
