"""Sequential quadratic programming: from an approximate minimum under curved rules to an exact one.

Each step replaces the curved rules by planes, adds their curvature to the loss's, and solves that
polyhedral problem exactly.

See docs/mathematics.md, "Curved rules".
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.errors import ConvergenceError
from fatso_pm.solvers.groups import make_program
from fatso_pm.solvers.polyhedral import ACCEPTED, Program, Solution
from fatso_pm.solvers.quadratic import DenseQuadratic, Quadratic
from fatso_pm.solvers.tangents import FunctionTangent, Tangent

# Newton's method converges fast if the guess of what binds is right. Cutting planes crawl.
MAX_NEWTON_STEPS = 15
MAX_CUTTING_STEPS = 200
# Steps after the first that is good enough. Newton's method needs two, and planes alone crawl.
EXTRA_STEPS = 5
# A rule's curvature can dwarf the loss's. Planes that hold on the whole set can do with less of it.
CURVATURE_SHARES = (1.0, 1e-3, 1e-6, 0.0)

# The next two are shares of the loss's typical curvature.
# How much curvature to try adding across the binding planes, which leaves a step along them alone.
AUGMENTATIONS = (0.0, 1.0, 100.0)
# A Hessian counts as convex unless an eigenvalue is this far below zero, well beyond rounding.
INDEFINITE = 1e-10

# The next two are shares of a typical coefficient.
# A plane this close may bind: a hundred times the error of an approximate minimum.
NEARLY_BINDING = 1e-4
# In a relative violation each coordinate counts as at least this, so zeros do not magnify it.
LEAST_COORDINATE = 1e-3

# The largest relative violation of an answer: a tenth of what `ConstraintSet.contains` allows.
FEASIBLE = 1e-10
# A relative optimality error that more steps could hardly improve: a tenth of each solve's aim.
CONVERGED = 1e-12
# A step below this share of the point's size, some 500 roundings, is the last.
NEGLIGIBLE_STEP = 1e-13


def _convexified(hessian: np.ndarray, normals: np.ndarray, curvature: float) -> np.ndarray:
    """Make a Hessian positive semidefinite.

    First add curvature along the binding planes' ``normals``, as an augmented Lagrangian does.
    If that fails, flip the signs of the negative eigenvalues.
    """
    across = normals.T @ normals * curvature
    for weight in AUGMENTATIONS:
        values, vectors = np.linalg.eigh(hessian + weight * across)
        if values[0] > -INDEFINITE * curvature:
            return hessian + weight * across
    return vectors * np.abs(values) @ vectors.T


def _first_solution(
    program: Program, quadratic: Quadratic, k: float, starts: list[np.ndarray]
) -> Solution | None:
    """Return the solution from the first start that leads to one."""
    for start in starts:
        with suppress(ConvergenceError):
            return program.solve(quadratic, k, start)
    return None


class _Subproblem:
    """The ``relaxed`` program, with the curved rules replaced by their planes at ``x``."""

    def __init__(self, relaxed: Program, tangents: list[Tangent], x: np.ndarray) -> None:
        self.x = x
        self.tangents = tangents
        parts = [tangent.linearise(x) for tangent in tangents]
        self.plane_counts = [len(part.planes.b) for part in parts]
        self.rule_curvature = np.sum([part.curvature for part in parts], axis=0)
        self.rule_gradient = np.sum([part.gradient for part in parts], axis=0)
        rules = ConstraintSet.intersection([relaxed.rules, *(part.planes for part in parts)])
        self.program = make_program(rules, relaxed.penalty, relaxed.hinges)
        self.plane_rows = slice(len(x) + len(relaxed.rules.b), len(x) + len(rules.b))

    def model(self, quadratic: DenseQuadratic, share: float) -> DenseQuadratic:
        """Return a convex expansion of the Lagrangian, with a ``share`` of the rules' curvature."""
        x = self.x
        length = quadratic.scale / quadratic.curvature
        normals = self.program.matrix(x)[self.plane_rows].toarray()
        distances = np.abs(normals @ x - self.program.rows.h[self.plane_rows])
        hessian = _convexified(
            quadratic.hessian + share * self.rule_curvature,
            normals[distances < NEARLY_BINDING * length],
            quadratic.curvature,
        )
        linear = quadratic.gradient(x) - hessian @ x + self.rule_gradient
        return DenseQuadratic(hessian, linear, quadratic.scale, quadratic.curvature)

    def update_multipliers(self, solution: Solution) -> float:
        """Give each tangent its planes' multipliers; return the largest wrong-signed gradient."""
        parts = np.split(solution.duals[self.plane_rows], np.cumsum(self.plane_counts)[:-1])
        return max(tangent.learn(part) for tangent, part in zip(self.tangents, parts, strict=True))


def polish(
    rules: ConstraintSet,
    relaxed: Program,
    quadratic: DenseQuadratic,
    k: float,
    tangents: list[Tangent],
    x: np.ndarray,
    feasible: np.ndarray,
) -> Solution | None:
    """Run Newton's method on the tangent planes from ``x``; return its limit if that is optimal.

    ``relaxed`` has the polyhedral part of ``rules``, and ``tangents`` stand in for the rest, cones
    before functions. The point ``feasible`` obeys all the rules, and so all cutting planes.
    """
    length = quadratic.scale / quadratic.curvature
    cutting = tangents[-1].cutting
    only_cones = not isinstance(tangents[-1], FunctionTangent)
    share, *smaller_shares = CURVATURE_SHARES
    extra_steps = EXTRA_STEPS
    best: Solution | None = None
    for _ in range(MAX_CUTTING_STEPS if cutting else MAX_NEWTON_STEPS):
        subproblem = _Subproblem(relaxed, tangents, x)
        rule_curvature = subproblem.rule_curvature
        if not cutting and np.abs(rule_curvature).max() * np.finfo(float).eps > quadratic.curvature:
            break  # an eigenvalue that was taken to be positive has vanished
        model = subproblem.model(quadratic, share)
        solution = _first_solution(subproblem.program, model, k, [x, feasible] if cutting else [x])
        if solution is None:
            if not (cutting and rule_curvature.any() and smaller_shares):
                break
            share = smaller_shares.pop(0)
            continue

        dual_error = subproblem.update_multipliers(solution) / quadratic.scale
        step = solution.x - x
        x = solution.x
        step_size = np.abs(step).max()
        x_size = length + np.abs(x).max()
        if cutting:
            # Planes that hold on the whole set prove optimality, but for the curvature that was
            # added to the loss's.
            model_error = np.abs((model.hessian - quadratic.hessian) @ step).max() / quadratic.scale
        else:
            model_error = step_size / x_size
        violation = -rules.relative_margins(x, LEAST_COORDINATE * length).min()
        error = max(solution.optimality, dual_error, violation, model_error)
        if violation <= FEASIBLE and error <= (best.optimality if best else ACCEPTED):
            best = replace(solution, optimality=float(error), rule_curvature=rule_curvature)

        if best is not None and only_cones:
            extra_steps -= 1
        stalled = not cutting and step_size <= NEGLIGIBLE_STEP * x_size
        if error <= CONVERGED or extra_steps == 0 or stalled:
            break
    return best
