"""The softened projection in the metric of the current posterior covariance, with its gradient.

When the model can fit the data exactly, sigma can come near 0 and the posterior lies close to a
plane. A projection in a fixed metric would push points off that plane. Here the covariance of
``y`` is ``B diag(variances) B'``, and ``rows`` is ``G B``, so the push follows sigma.
"""

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.transforms.projection import soft_projection


@kernel(error_model="numpy")
def push_inside(
    rows: np.ndarray, variances: np.ndarray, slack: np.ndarray, softness: float
) -> tuple:
    """Return the move along the columns of ``B``, the log Jacobian, and what `pull_back` needs."""
    m, d = rows.shape
    sd, unit, whitened = np.zeros(m), np.empty((m, d)), np.empty((m, d))
    roots, w = np.sqrt(variances), np.empty(m)
    for i in range(m):
        for k in range(d):
            sd[i] += rows[i, k] ** 2 * variances[k]
        sd[i] = np.sqrt(sd[i])
        w[i] = slack[i] / (softness * sd[i])
        for k in range(d):
            unit[i, k] = rows[i, k] / sd[i]
            whitened[i, k] = unit[i, k] * roots[k]
    push, log_det, in_w, diagonal, F, sign = soft_projection(
        whitened, np.dot(whitened, whitened.T), w
    )
    move = np.dot(push, unit)
    for k in range(d):
        move[k] *= -softness * variances[k]
    return move, log_det, (sd, unit, w, push, in_w, diagonal, F, sign)


@kernel(error_model="numpy")
def pull_back(
    kept: tuple,
    variances: np.ndarray,
    softness: float,
    in_move: np.ndarray,
    in_variances: np.ndarray,
) -> np.ndarray:
    """Return the gradient in the slacks and add that in the variances, the log Jacobian's too.

    With ``M = -d push / d w``, a change in the rows' Gram matrix ``Q`` acts as a change of
    ``dQ @ push`` in ``w``, and adds ``-trace(M dQ)`` to the log Jacobian.
    """
    sd, unit, w, push, in_w, diagonal, F, sign = kept
    m, d = unit.shape
    weighted = np.empty(d)
    for k in range(d):
        weighted[k] = softness * variances[k] * in_move[k]
    pull = np.dot(unit, weighted)
    through = np.dot(np.dot(F, pull), F)
    for i in range(m):
        in_w[i] += diagonal[i] * pull[i] + sign * through[i]
    pushed, pulled, bent = np.dot(push, unit), np.dot(in_w, unit), np.dot(F.T, np.dot(F, unit))
    for k in range(d):
        in_variances[k] += pushed[k] * (pulled[k] - softness * in_move[k])
    in_slack = np.empty(m)
    for i in range(m):
        # The row is divided by its sd, which depends on the variances too.
        in_log_sd = pull[i] * push[i] - in_w[i] * w[i]
        for k in range(d):
            curved = diagonal[i] * unit[i, k] + sign * bent[i, k]
            in_variances[k] -= curved * unit[i, k]
            in_gram = in_w[i] * pushed[k] + push[i] * pulled[k] - 2 * curved
            in_log_sd -= in_gram * unit[i, k] * variances[k]
        for k in range(d):
            in_variances[k] += in_log_sd * unit[i, k] ** 2 / 2
        in_slack[i] = in_w[i] / (softness * sd[i])
    return in_slack
