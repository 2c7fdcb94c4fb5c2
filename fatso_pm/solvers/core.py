"""The solver core: a quadratic plus a penalty, over any constraint set.

Under curved rules, an approximate solution shows which of them bind. Newton's method on their
tangent planes, each step an exact polyhedral solve, then gives exact zeros and ties.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fatso_pm.constraints.curved import Ball, Curved, Nonlinear, Semidefinite
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.errors import ConvergenceError
from fatso_pm.penalty import Penalty
from fatso_pm.solvers.polyhedral import ACCEPTED, Hinges, Program, Solution
from fatso_pm.solvers.quadratic import DenseQuadratic, Quadratic
from fatso_pm.solvers.starts import Lifted, initial_estimators, solve_cones, solve_general
from fatso_pm.solvers.tangents import ConeCuts, ConeTangent, FunctionTangent, Tangent

MAX_CURVED = 500
# A rule's curvature can dwarf the loss's. Planes that hold on the whole set can do with less of it.
BEND_SHARES = (1.0, 1e-3, 1e-6, 0.0)
# Steps after the first that is good enough. Newton's method needs two, and planes alone crawl.
EXTRA_STEPS = 5


def _convexified(hessian: np.ndarray, normals: np.ndarray, curvature: float) -> np.ndarray:
    """Make a Hessian positive semidefinite, first by stiffening it across the binding rules."""
    across = normals.T @ normals * curvature
    for stiffness in (0.0, 1.0, 100.0):
        values, vectors = np.linalg.eigh(hessian + stiffness * across)
        if values[0] > -1e-10 * curvature:
            return hessian + stiffness * across
    return vectors * np.abs(values) @ vectors.T


def _first_solution(
    program: Program, quadratic: Quadratic, k: float, starts: list[np.ndarray]
) -> Solution | None:
    for start in starts:
        with suppress(ConvergenceError):
            return program.solve(quadratic, k, start)
    return None


class Solver:
    """Minimises ``quadratic + hinges + k * penalty`` over ``rules``, for many quadratics and k."""

    def __init__(
        self, rules: ConstraintSet, penalty: Penalty, hinges: Hinges | None = None
    ) -> None:
        self.rules, self.penalty, self.hinges = rules, penalty, hinges
        self.flat = replace(rules, curved=tuple(r for r in rules.curved if isinstance(r, Ball)))
        self.program = Program(self.flat, penalty, hinges)
        reduced = map(self.reduced, rules.curved)
        self.curved = [rule for rule in reduced if not isinstance(rule, Ball)]

    def reduced(self, rule: Curved) -> Curved:
        """Return the rule without what the equalities force to be singular."""
        return rule.on_hull(*_affine_hull(self.rules)) if isinstance(rule, Semidefinite) else rule

    def solve(self, quadratic: Quadratic, k: float, start: np.ndarray | Solution) -> Solution:
        """Return a verified minimum, from a feasible point or an earlier solution."""
        relaxed = self.program.solve(quadratic, k, start)
        if not self.curved or self.rules.contains(relaxed.x):
            return relaxed
        dense = quadratic.dense()
        first = start.x if isinstance(start, Solution) else start
        lifted = Lifted(self.program, dense, k)
        cones = [rule for rule in self.curved if isinstance(rule, Semidefinite)]
        if len(cones) == len(self.curved):
            guesses = [solve_cones(lifted, cones)]
        else:
            starts = [first] + ([] if self.rules.convex else initial_estimators(self.rules, dense))
            duals = [0 * cone.constant for cone in cones]
            guesses = [(solve_general(lifted, self.curved, x), duals) for x in starts]
        found: list[Solution] = []
        for i, (x, duals) in enumerate(guesses):
            if any(np.allclose(x, seen, 0, 1e-6 * lifted.length) for seen, _ in guesses[:i]):
                continue
            for tangents in self._guess_binding(x, duals, lifted.length):
                if solution := self._polish(dense, k, x, first, tangents):
                    found.append(solution)
                    break
        if not found:
            raise ConvergenceError(
                f"No mode could be verified under {', '.join(r.label for r in self.curved)}. "
                "The rules may leave a set with no interior, or a function may not be smooth."
            )
        return min(found, key=lambda solution: self.objective(dense, k, solution.x))

    def objective(self, quadratic: DenseQuadratic, k: float, x: np.ndarray) -> float:
        value = quadratic.value(x) + k * self.penalty.value(x)
        if self.hinges is not None:
            r = self.hinges.matrix @ x - self.hinges.h
            value += np.maximum(self.hinges.low * r, self.hinges.high * r).sum()
        return float(value)

    @property
    def _leverage(self) -> np.ndarray:
        """How far a unit of each coordinate moves a semidefinite matrix, and at least 1."""
        cones = [rule for rule in self.curved if isinstance(rule, Semidefinite)]
        sizes = [abs(cone.entries).max(axis=0).toarray() for cone in cones]
        return np.max([np.ones(self.rules.size), *sizes], axis=0)

    def _guess_binding(
        self, x: np.ndarray, duals: list[np.ndarray], length: float
    ) -> Iterator[list[Tangent]]:
        """Yield guesses at how the curved rules bind near ``x``, the likeliest first."""
        cones = [rule for rule in self.curved if isinstance(rule, Semidefinite)]
        general = [rule for rule in self.curved if isinstance(rule, Nonlinear)]
        spectra = [np.linalg.eigvalsh(cone.matrix(x)) / length for cone in cones]
        cutoffs = (1e-6, 1e-8, 1e-4, 1e-10, 1e-2)
        guesses = dict.fromkeys(tuple(int((s < c).sum()) for s in spectra) for c in cutoffs)
        for nullities in guesses:
            yield [
                *(ConeTangent(*args) for args in zip(cones, nullities, duals, strict=True)),
                *(FunctionTangent(rule, 1e-5 * length, False) for rule in general),
            ]
        if self.rules.convex:
            yield [
                *(ConeCuts(cone, dual, length) for cone, dual in zip(cones, duals, strict=True)),
                *(FunctionTangent(rule, 1e-5 * length, True) for rule in general),
            ]

    def _polish(
        self,
        quadratic: DenseQuadratic,
        k: float,
        x: np.ndarray,
        feasible: np.ndarray,
        tangents: list[Tangent],
    ) -> Solution | None:
        """Run Newton's method on the tangent planes; return its limit if that is optimal."""
        curvature, length = quadratic.curvature, quadratic.scale / quadratic.curvature
        keep = tangents[-1].keep
        x = np.where(np.abs(x) * self._leverage < 1e-6 * length, 0.0, x)
        first, best = len(x) + len(self.flat.b), None
        share, *shares = BEND_SHARES
        patience = EXTRA_STEPS
        for _ in range(200 if keep else 15):
            planes, bends, forces = zip(
                *(tangent.linearise(x) for tangent in tangents), strict=True
            )
            rules, bend = ConstraintSet.intersection([self.flat, *planes]), np.sum(bends, axis=0)
            if not keep and np.abs(bend).max() * np.finfo(float).eps > curvature:
                break  # an eigenvalue that was taken to be positive has vanished
            program = Program(rules, self.penalty, self.hinges)
            rows = slice(first, len(x) + len(rules.b))
            normals = program.matrix(x)[rows].toarray()
            near = np.abs(normals @ x - program.rows.h[rows]) < 1e-4 * length
            hessian = _convexified(quadratic.hessian + share * bend, normals[near], curvature)
            linear = quadratic.gradient(x) - hessian @ x + np.sum(forces, axis=0)
            model = DenseQuadratic(hessian, linear, quadratic.scale, curvature)
            solution = _first_solution(program, model, k, [x, feasible] if keep else [x])
            if solution is None:
                if not keep or not bend.any() or not shares:
                    break
                share = shares.pop(0)
                continue
            parts = np.split(solution.duals[rows], np.cumsum([len(p.b) for p in planes])[:-1])
            wrong = max(t.learn(part) for t, part in zip(tangents, parts, strict=True))
            step, x = solution.x - x, solution.x
            moved = np.abs(step).max()
            reach = length + np.abs(x).max()
            violation = -self.rules.relative_margins(x, 1e-3 * length).min()
            error = max(solution.optimality, wrong / quadratic.scale, violation)
            # Planes that hold on the whole set prove optimality, but for the force of the bend.
            bent = np.abs((hessian - quadratic.hessian) @ step).max() / quadratic.scale
            error = max(error, bent if keep else moved / reach)
            if violation <= 1e-10 and error <= (best.optimality if best else ACCEPTED):
                best = replace(solution, optimality=float(error), bend=bend)
            if best is not None and not isinstance(tangents[-1], FunctionTangent):
                patience -= 1
            if error <= 1e-12 or not patience or (not keep and moved <= 1e-13 * reach):
                break
        return best


def _affine_hull(rules: ConstraintSet) -> tuple[np.ndarray, np.ndarray]:
    """Return a point and an orthonormal basis of the solutions of the stated equalities."""
    E, f = rules.A[rules.equal].toarray(), rules.b[rules.equal]
    lengths = np.maximum(np.linalg.norm(E, axis=1), 1e-300)
    left, values, right = np.linalg.svd(E / lengths[:, None])
    rank = int((values > 1e-11).sum())
    return (f / lengths) @ left[:, :rank] / values[:rank] @ right[:rank], right[rank:].T
