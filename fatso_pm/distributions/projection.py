"""The softened projection as a PyTensor Op.

See docs/mathematics.md, "The softened projection".
"""

from typing import Any, override

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

from fatso_pm.compiling import KERNEL_VERSION
from fatso_pm.distributions.frozen import frozen
from fatso_pm.distributions.pytensor_private import numba_njit, register_cached_numba
from fatso_pm.linalg import add_multiple
from fatso_pm.transforms.projection import soft_projection


class SoftProjection(Op):
    """Computes `soft_projection` for the rows ``G``, their Gram matrix ``Q`` and slacks ``w``.

    The outputs are the push of each row and the log Jacobian, which are differentiable, and then
    what their derivatives need: the log Jacobian's gradient in ``w``, and ``diagonal``, ``F`` and
    ``sign``, with ``d push / d w = -diag(diagonal) - sign * F' F``. ``F`` is padded to a square.

    The first two depend on ``G`` through ``Q = G G'`` alone, so the gradient goes to ``Q``.
    """

    __props__ = ()
    gufunc_signature = "(m,d),(m,m),(m)->(m),(),(m),(m),(m,m),()"

    @override
    def make_node(self, G: Any, Q: Any, w: Any) -> Apply:
        inputs = [pt.as_tensor(value).astype("float64") for value in (G, Q, w)]
        kinds = [pt.dvector, pt.dscalar, pt.dvector, pt.dvector, pt.dmatrix, pt.dscalar]
        return Apply(self, inputs, [kind() for kind in kinds])

    @override
    def perform(self, node: Apply, inputs: list, outputs: list) -> None:
        *results, F, sign = soft_projection(*(np.array(value, order="C") for value in inputs))
        rows, columns = F.shape
        results += [np.pad(F, ((0, columns - rows), (0, 0))), sign]
        for storage, result in zip(outputs, results, strict=True):
            storage[0] = np.asarray(result)

    @override
    def infer_shape(self, *args: Any) -> list:
        *_, input_shapes = args  # the arguments before them vary with PyTensor's version
        _G, _Q, (m,) = input_shapes
        return [(m,), (), (m,), (m,), (m, m), ()]

    @override
    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list:
        G, Q, w = inputs
        push, _, log_det_slope, diagonal, F, sign = outputs
        # Each grad_x is the gradient of the final cost in x.
        grad_push, grad_log_det, *_ = cotangents
        grad_w = pt.zeros_like(w)
        grad_Q = pt.zeros_like(Q)
        if not isinstance(grad_push.type, DisconnectedType):
            grad_w -= diagonal * grad_push + sign * pt.dot(pt.dot(F, grad_push), F)
        if not isinstance(grad_log_det.type, DisconnectedType):
            grad_w += grad_log_det * log_det_slope
            grad_Q -= grad_log_det * (pt.diag(diagonal) + sign * F.T @ F)
        # A change in Q acts on the push as a change of dQ @ push in w would.
        return [pt.zeros_like(G), grad_Q + pt.outer(grad_w, push), grad_w]


@register_cached_numba(SoftProjection)
def _numba_projection(op: SoftProjection, node: Apply, **kwargs: Any) -> tuple[Any, int]:
    @numba_njit
    def project(G: np.ndarray, Q: np.ndarray, w: np.ndarray) -> tuple:
        push, log_det, gradient, diagonal, F, sign = soft_projection(G.copy(), Q.copy(), w.copy())
        square = np.zeros((len(w), len(w)))
        for i in range(len(F)):
            add_multiple(square[i], 1.0, F[i], len(w))
        return push, np.asarray(log_det), gradient, diagonal, square, np.asarray(sign)

    return project, KERNEL_VERSION


def project(G: Any, Q: Any, w: Any) -> tuple[Any, Any]:
    """Return the push of each row and the log Jacobian, for slacks ``w`` on the last axis."""
    op = SoftProjection() if w.ndim == 1 else pt.blockwise.Blockwise(SoftProjection())
    push, log_det, *_ = op(G, Q, w)
    return push, log_det


def push_inside(G: np.ndarray, w: Any, margin: Any) -> Any:
    """Return the push of each unit row, as if every wall stood a tiny ``margin`` further in."""
    op = SoftProjection() if w.ndim == 1 else pt.blockwise.Blockwise(SoftProjection())
    push, _, _, diagonal, F, sign = op(G, G @ G.T, w)
    # Moving the walls would empty a set without an interior, so follow the push's derivative.
    slope = diagonal + sign[..., None] * (F.sum(-1, keepdims=True) * F).sum(-2)
    return push + frozen(margin * slope)
