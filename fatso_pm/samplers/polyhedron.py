"""Project softly into a polyhedron. See docs/mathematics.md, "The softened projection"."""

import math
from typing import Any, NamedTuple

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.linalg import add_multiple, dot
from fatso_pm.samplers.records import NO_FLOATS, Floats, LinearMap, add_transposed, floats, times
from fatso_pm.transforms.projection import Projection, soft_projection


class PolyhedronWalls(NamedTuple):
    """The fields of `transforms.placement.Polyhedron`, on all of ``y``. By default there is none.

    ``directions`` has a row for each face, and ``gram`` is ``whitened @ whitened.T``.
    """

    G: LinearMap = LinearMap()
    h: Floats = NO_FLOATS
    whitened: Floats = NO_FLOATS
    gram: Floats = NO_FLOATS
    directions: LinearMap = LinearMap()
    variance_weights: Floats = NO_FLOATS


class Projected(NamedTuple):
    """The projection of the slacks ``w``, which are in units of the softness."""

    projection: Projection
    w: np.ndarray
    softness: float


@kernel(error_model="numpy")
def project(walls: Any, variances: np.ndarray, y: np.ndarray) -> Projected:
    """Move ``y`` inside, to ``y - softness * directions.T @ push(w)``.

    w = (h - G @ y) / softness
    softness**2 = variance_weights @ variances
    """
    h, whitened = floats(walls.h), floats(walls.whitened)
    faces = len(h)
    softness = math.sqrt(dot(floats(walls.variance_weights), variances, len(variances)))
    w = times(walls.G, y)
    for i in range(faces):
        w[i] = (h[i] - w[i]) / softness
    rows = whitened.reshape(faces, len(whitened) // faces)
    projection = soft_projection(rows, floats(walls.gram).reshape(faces, faces), w)
    add_transposed(y, -softness, walls.directions, projection.push)
    return Projected(projection, w, softness)


@kernel(error_model="numpy")
def slack_gradient(projection: Projection, outwards: np.ndarray) -> np.ndarray:
    """Return the gradient in ``w``, given minus that in the push. The log Jacobian's is included.

    -d push / d w = diag(diagonal) + sign * factor.T @ factor
    """
    d_w = projection.gradient.copy()
    for i in range(len(d_w)):
        d_w[i] += projection.diagonal[i] * outwards[i]
    low_rank = np.dot(np.dot(projection.factor, outwards), projection.factor)
    add_multiple(d_w, projection.sign, low_rank, len(d_w))
    return d_w


@kernel(error_model="numpy")
def project_gradient(
    walls: Any, projected: Projected, d_y: np.ndarray, d_variances: np.ndarray
) -> None:
    """Turn ``d_y`` into the gradient before `project`, and add to ``d_variances``."""
    projection, w, softness = projected
    outwards = times(walls.directions, d_y)
    for i in range(len(w)):
        outwards[i] *= softness
    d_w = slack_gradient(projection, outwards)
    add_transposed(d_y, -1 / softness, walls.G, d_w)
    # The softness divides the slacks and multiplies the push.
    d_log_softness = -dot(d_w, w, len(w)) - dot(outwards, projection.push, len(w))
    d_square = d_log_softness / (2 * softness**2)
    add_multiple(d_variances, d_square, floats(walls.variance_weights), len(d_variances))
