"""The softened projection in the metric of the current posterior covariance.

When the model can fit the data exactly, sigma can come near 0 and the posterior lies close to a
plane. A projection in a fixed metric would push points off that plane. Here the covariance of
``y`` is ``directions @ diag(variances) @ directions.T``, so the push follows sigma. See
docs/mathematics.md, "The adaptive projection".
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.linalg import add_multiple
from fatso_pm.samplers.polyhedron import slack_gradient
from fatso_pm.samplers.records import NO_FLOATS, Floats, LinearMap, add_transposed, floats, times
from fatso_pm.transforms.projection import Projection, soft_projection


class AdaptiveWalls(NamedTuple):
    """The fields of `transforms.placement.AdaptivePolyhedron`. By default there is none.

    ``rows`` is ``G @ directions``, and ``softness`` is in sds of each row.
    """

    G: LinearMap = LinearMap()
    h: Floats = NO_FLOATS
    rows: Floats = NO_FLOATS
    directions: LinearMap = LinearMap()
    softness: float = 1.0


class Adapted(NamedTuple):
    """The projection of the slacks ``w``, each row's ``sd``, and the rows divided by it."""

    projection: Projection
    w: np.ndarray
    sd: np.ndarray
    unit_rows: np.ndarray


@kernel(error_model="numpy")
def project_adaptively(walls: Any, variances: np.ndarray, y: np.ndarray) -> Adapted:
    """Move ``y`` inside, to ``y - softness * directions @ (variances * (push(w) @ unit_rows))``.

    sd**2 = rows**2 @ variances
    w = (h - G @ y) / (softness * sd)
    Q = unit_rows @ diag(variances) @ unit_rows.T
    """
    h = floats(walls.h)
    faces, dimension = len(h), len(y)
    rows = floats(walls.rows).reshape(faces, dimension)
    w, sd, roots = times(walls.G, y), np.zeros(faces), np.sqrt(variances)
    unit_rows, whitened = np.empty((faces, dimension)), np.empty((faces, dimension))
    for i in range(faces):
        for k in range(dimension):
            sd[i] += rows[i, k] ** 2 * variances[k]
        sd[i] = math.sqrt(sd[i])
        w[i] = (h[i] - w[i]) / (walls.softness * sd[i])
        for k in range(dimension):
            unit_rows[i, k] = rows[i, k] / sd[i]
            whitened[i, k] = unit_rows[i, k] * roots[k]
    projection = soft_projection(whitened, np.dot(whitened, whitened.T), w)
    move = np.dot(projection.push, unit_rows)
    for k in range(dimension):
        move[k] *= -walls.softness * variances[k]
    add_multiple(y, 1.0, times(walls.directions, move), dimension)
    return Adapted(projection, w, sd, unit_rows)


@kernel(error_model="numpy")
def project_adaptively_gradient(
    walls: Any, variances: np.ndarray, adapted: Adapted, d_y: np.ndarray, d_variances: np.ndarray
) -> None:
    """Turn ``d_y`` into the gradient before `project_adaptively`, and add to ``d_variances``.

    With ``M = -d push / d w``, a change ``dQ`` in the Gram matrix acts as a change of ``dQ @ push``
    in ``w``, and adds ``-trace(M dQ)`` to the log Jacobian. So the gradient in ``Q`` is
    ``outer(d_w, push) - M``.
    """
    projection, w, sd, unit_rows = adapted
    push, softness = projection.push, walls.softness
    faces, dimension = unit_rows.shape
    d_move, weighted = np.zeros(dimension), np.empty(dimension)
    add_transposed(d_move, 1.0, walls.directions, d_y)
    for k in range(dimension):
        weighted[k] = softness * variances[k] * d_move[k]
    outwards = np.dot(unit_rows, weighted)
    d_w = slack_gradient(projection, outwards)

    push_on_axes, d_w_on_axes = np.dot(push, unit_rows), np.dot(d_w, unit_rows)
    low_rank = np.dot(projection.factor.T, np.dot(projection.factor, unit_rows))
    for k in range(dimension):
        # Through outer(d_w, push) in Q, and through the variances in the move.
        d_variances[k] += push_on_axes[k] * (d_w_on_axes[k] - softness * d_move[k])
    d_slack = np.empty(faces)
    for i in range(faces):
        # The row's sd divides its part of the move, its slack, and its row and column of Q.
        d_log_sd = outwards[i] * push[i] - d_w[i] * w[i]
        for k in range(dimension):
            M_rows = projection.diagonal[i] * unit_rows[i, k] + projection.sign * low_rank[i, k]
            d_variances[k] -= M_rows * unit_rows[i, k]
            through_gram = d_w[i] * push_on_axes[k] + push[i] * d_w_on_axes[k] - 2 * M_rows
            d_log_sd -= through_gram * unit_rows[i, k] * variances[k]
        for k in range(dimension):
            d_variances[k] += d_log_sd * unit_rows[i, k] ** 2 / 2
        d_slack[i] = d_w[i] / (softness * sd[i])
    add_transposed(d_y, -1.0, walls.G, d_slack)
