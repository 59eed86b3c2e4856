"""Wishart and inverse-Wishart distributions with real degrees of freedom."""

from typing import Any, ClassVar

import numpy as np
import pytensor.tensor as pt
from pymc.distributions import Continuous, SymbolicRandomVariable
from pymc.distributions.shape_utils import rv_size_is_none
from pytensor.tensor import TensorVariable

from pymc_conjugate.arrays import Array, append_axes
from pymc_conjugate.data.arguments import Argument, validate_arguments
from pymc_conjugate.data.domains import POSITIVE, POSITIVE_DEFINITE, require_condition
from pymc_conjugate.formulas import linalg, wishart
from pymc_conjugate.formulas.random import SymbolicRandom
from pymc_conjugate.internals import (
    CholeskyCovTransform,
    check_parameters,
    get_default_transform,
    implicit_size_from_params,
    normalize_rng_param,
    normalize_size_param,
)


def require_degrees_of_freedom(nu: Array, dimension: Array) -> Array:
    return require_condition("nu", nu, nu > dimension - 1, "greater than the matrix size minus 1")


class MatrixRV(SymbolicRandomVariable):
    """A positive definite matrix with parameters ``nu`` and a scale."""

    extended_signature = "[rng],[size],(),(p,p)->[rng],(p,p)"
    scale_name: ClassVar[str]

    @staticmethod
    def build_distribution(nu: Array, scale: Array) -> wishart.Wishart:
        raise NotImplementedError

    @classmethod
    def validate_parameters(cls, nu: Any, scale: Any) -> list[Array]:
        """Return tensors for ``dist``. Arrays are validated now, and tensors in the density."""
        declared = {"nu": Argument(POSITIVE), cls.scale_name: Argument(POSITIVE_DEFINITE, "pp")}
        arguments = {"nu": nu, cls.scale_name: scale}
        arrays = {name: x for name, x in arguments.items() if not isinstance(x, pt.Variable)}
        values, _, sizes = validate_arguments(declared, arrays)
        if len(values) == 2:
            require_degrees_of_freedom(values["nu"], sizes["p"])
        return [pt.as_tensor(x).astype("float64") for x in (arguments | values).values()]

    @classmethod
    def rv_op(
        cls, nu: TensorVariable, scale: TensorVariable, *, size: Any = None, rng: Any = None
    ) -> Array:
        nu, scale = pt.as_tensor(nu), pt.as_tensor(scale)
        rng, size = normalize_rng_param(rng), normalize_size_param(size)
        if rv_size_is_none(size):
            size = implicit_size_from_params(nu, scale, ndims_params=cls.ndims_params)
        inputs = [rng.type(), size.type(), nu.type(), scale.type()]
        random = SymbolicRandom(inputs[0])
        (draw,) = cls.build_distribution(*inputs[2:]).draw(random, tuple(inputs[1]))
        draw = pt.specify_shape(draw, (*_infer_static_shape(size), *scale.type.shape[-2:]))
        return cls(inputs=inputs, outputs=[random.rng, draw])(rng, size, nu, scale)

    @classmethod
    def compute_logp(cls, value: Array, nu: Array, scale: Array) -> Array:
        logp = pt.where(
            POSITIVE_DEFINITE.contains(value),
            cls.build_distribution(nu, scale).logp(value),
            -np.inf,
        )
        return check_parameters(
            logp,
            nu > scale.shape[-1] - 1,
            POSITIVE_DEFINITE.contains(scale),
            msg=f"nu > p - 1, {cls.scale_name} positive definite",
        )


def _infer_static_shape(size: TensorVariable) -> list[int | None]:
    return list(pt.basic.infer_static_shape(tuple(size))[1])


def _broadcast_matrix(point: Array, size: TensorVariable) -> Array:
    return pt.broadcast_to(point, (*size, point.shape[-2], point.shape[-1]))


class WishartRV(MatrixRV):
    name = "wishart"
    _print_name = ("Wishart", "\\operatorname{Wishart}")
    scale_name = "V"

    @staticmethod
    def build_distribution(nu: Array, scale: Array) -> wishart.Wishart:
        return wishart.Wishart(nu, linalg.invert(scale))


class InverseWishartRV(MatrixRV):
    name = "inverse_wishart"
    _print_name = ("InverseWishart", "\\operatorname{InverseWishart}")
    scale_name = "Psi"

    @staticmethod
    def build_distribution(nu: Array, scale: Array) -> wishart.Wishart:
        return wishart.InverseWishart(nu, scale)


@get_default_transform.register(MatrixRV)
def _make_cholesky_transform(op: MatrixRV, rv: TensorVariable) -> CholeskyCovTransform:
    scale = rv.owner.inputs[-1]
    return CholeskyCovTransform(n=scale.type.shape[-1] or scale.shape[-1])


class Wishart(Continuous):
    """The Wishart distribution with mean ``nu * V``.

    It differs from ``pm.Wishart`` only in keeping a fractional ``nu``, which that class truncates.

    Parameters
    ----------
    nu : tensor_like of shape (...)
        The degrees of freedom: any real number above ``p - 1``.
    V : tensor_like of shape (..., p, p)
        The symmetric positive definite scale matrix.

    Examples
    --------
    >>> import numpy as np, pymc_conjugate as pmc
    >>> pmc.distributions.Wishart.dist(nu=2.5, V=np.eye(2), size=3).type.shape
    (3, 2, 2)
    """

    rv_type = WishartRV
    rv_op = WishartRV.rv_op

    @classmethod
    def dist(cls, nu: Any, V: Any, **kwargs: Any) -> Array:
        """Create a variable outside a model. ``nu`` and ``V`` are as for the class."""
        return super().dist(WishartRV.validate_parameters(nu, V), **kwargs)

    def support_point(rv: Any, size: TensorVariable, nu: Array, V: Array) -> Array:
        return _broadcast_matrix(append_axes(nu, 2) * V, size)

    def logp(value: Any, nu: Array, V: Array) -> Array:
        """Compute the log density. ``pm.logp`` calls this method.

        Parameters
        ----------
        value : tensor_like of shape (..., p, p)
            The matrix at which to evaluate the density.
        nu, V : tensor_like
            The parameters, as for the class.

        Returns
        -------
        TensorVariable of shape (...)
            The log density, which is -inf if ``value`` is not symmetric positive definite.
        """
        return WishartRV.compute_logp(value, nu, V)


class InverseWishart(Continuous):
    """The distribution of a matrix whose inverse is Wishart with scale ``inv(Psi)``.

    Its mean is ``Psi / (nu - p - 1)`` for ``nu > p + 1``. The default transform is to the Cholesky
    factor, with the logarithm of its diagonal.

    Parameters
    ----------
    nu : tensor_like of shape (...)
        The degrees of freedom: any real number above ``p - 1``.
    Psi : tensor_like of shape (..., p, p)
        The symmetric positive definite scale matrix, which SciPy calls ``scale``.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_conjugate as pmc
    >>> with pm.Model():
    ...     cov = pmc.InverseWishart("cov", nu=4.5, Psi=np.eye(2))
    >>> cov.type.shape
    (2, 2)
    """

    rv_type = InverseWishartRV
    rv_op = InverseWishartRV.rv_op

    @classmethod
    def dist(cls, nu: Any, Psi: Any, **kwargs: Any) -> Array:
        """Create a variable outside a model. ``nu`` and ``Psi`` are as for the class."""
        return super().dist(InverseWishartRV.validate_parameters(nu, Psi), **kwargs)

    def support_point(rv: Any, size: TensorVariable, nu: Array, Psi: Array) -> Array:
        # The mode, because the mean may not exist.
        return _broadcast_matrix(Psi / append_axes(nu + Psi.shape[-1] + 1, 2), size)

    def logp(value: Any, nu: Array, Psi: Array) -> Array:
        """Compute the log density. ``pm.logp`` calls this method.

        Parameters
        ----------
        value : tensor_like of shape (..., p, p)
            The matrix at which to evaluate the density.
        nu, Psi : tensor_like
            The parameters, as for the class.

        Returns
        -------
        TensorVariable of shape (...)
            The log density, which is -inf if ``value`` is not symmetric positive definite.
        """
        return InverseWishartRV.compute_logp(value, nu, Psi)
