"""A batch of matrix normals, which ``pm.MatrixNormal`` does not take."""

from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import rv_size_is_none
from pytensor.tensor import TensorVariable

from pymc_conjugate.arrays import Array
from pymc_conjugate.formulas import linalg
from pymc_conjugate.formulas.special import LOG_2PI
from pymc_conjugate.internals import implicit_size_from_params


def declare_batched_matrix_normal(
    name: str, mu: Array, rows: Array, columns: Array, **kwargs: Any
) -> Array:
    """Declare it from ``rows`` and ``columns``, the upper factors of the two precisions."""
    return pm.CustomDist(
        name,
        mu,
        rows,
        columns,
        dist=_draw,
        logp=_logp,
        support_point=_support_point,
        signature="(p,d),(p,p),(d,d)->(p,d)",
        **kwargs,
    )


def _draw(mu: Array, rows: Array, columns: Array, size: TensorVariable) -> Array:
    if rv_size_is_none(size):
        size = implicit_size_from_params(mu, rows, columns, ndims_params=[2, 2, 2])
    standardized = pm.Normal.dist(size=(*size, mu.shape[-2], mu.shape[-1]))
    return mu + linalg.solve_upper(columns, linalg.solve_upper(rows, standardized).mT).mT


def _logp(value: Array, mu: Array, rows: Array, columns: Array) -> Array:
    standardized = rows @ (value - mu) @ columns.mT
    log_det = mu.shape[-1] * linalg.log_det(rows) + mu.shape[-2] * linalg.log_det(columns)
    return log_det - 0.5 * (standardized**2 + LOG_2PI).sum(axis=(-2, -1))


def _support_point(rv: TensorVariable, size: TensorVariable, mu: Array, *factors: Array) -> Array:
    return pt.broadcast_to(mu, rv.shape)
