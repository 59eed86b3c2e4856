"""The joint normal-gamma and normal-Wishart priors.

Each is a noise variable and a mean conditional on it. As two ordinary variables they have
PyMC's own transforms and support points, and every sampler and model tool can take them.
"""

from typing import Any, ClassVar

import pytensor.tensor as pt

from pymc_conjugate.arrays import Array, get_shape
from pymc_conjugate.data.arguments import Argument, Checked, bind_arguments, validate_arguments
from pymc_conjugate.data.coerce import as_float
from pymc_conjugate.data.dims import get_model_coords, list_batch_axes
from pymc_conjugate.data.domains import POSITIVE, POSITIVE_DEFINITE, REAL, replace_nan_logp
from pymc_conjugate.data.labels import align_arguments
from pymc_conjugate.distributions.declare import declare_variables
from pymc_conjugate.distributions.wishart import WishartRV, require_degrees_of_freedom
from pymc_conjugate.formulas.gamma import Gamma
from pymc_conjugate.formulas.normal import ScaledNormal


class _JointPrior:
    _parameters: ClassVar[dict[str, Argument]]
    _values: ClassVar[dict[str, Argument]]

    def __new__(
        cls, names: tuple[str, str], *args: Any, size: Any = None, dims: Any = None, **named: Any
    ) -> Any:
        if isinstance(names, str) or len(names) != 2:
            raise TypeError(f"give two names, for the mean and the precision; got {names!r}")
        if dims is not None and (isinstance(dims, str) or len(dims) != 2 or None in dims):
            raise TypeError(f"give dims for both the mean and the precision; got {dims!r}")
        prior, validated = cls._build_distribution(args, named, () if dims is None else dims[0])
        if size is None and dims is None:
            size = validated.shape

        def make_variable(index: int, distribution: Any, **parameters: Array) -> Array:
            variable_dims = None if dims is None else dims[index] or None
            return distribution(names[index], **parameters, size=size, dims=variable_dims)

        return declare_variables(prior, make_variable)

    @classmethod
    def dist(cls, *args: Any, size: Any = None, **named: Any) -> tuple[Array, ...]:
        """Create the mean and the precision as dependent variables outside a model.

        Parameters
        ----------
        *args, **named
            The parameters of the distribution, as for the class.
        size : int or tuple of int, optional
            The shape of the batch.

        Returns
        -------
        mu, tau : TensorVariable
            Pass both to one call of ``pm.draw`` for a joint draw.
        """
        prior, validated = cls._build_distribution(args, named)
        size = validated.shape if size is None else size
        return declare_variables(
            prior, lambda _, family, **parameters: family.dist(**parameters, size=size)
        )

    @classmethod
    def logp(cls, values: tuple[Array, Array], *args: Any, **named: Any) -> Array:
        """Compute the joint log density of a mean and a precision.

        Parameters
        ----------
        values : tuple of two tensor_like
            The mean and the precision.
        *args, **named
            The parameters of the distribution, as for the class.

        Returns
        -------
        TensorVariable
            The log density, with the broadcast batch shape. It is -inf outside the support.
        """
        prior, validated = cls._build_distribution(args, named)
        tensors = {
            k: pt.as_tensor(as_float(k, x)) for k, x in zip(cls._values, values, strict=True)
        }
        point = validate_arguments(cls._values, tensors, validated.sizes).values
        return replace_nan_logp(prior.logp(*point.values()))

    @staticmethod
    def _build_noise(**parameters: Array) -> Any:
        raise NotImplementedError

    @classmethod
    def _build_distribution(
        cls, args: tuple[Any, ...], named: dict[str, Any], mean_dims: Any = ()
    ) -> tuple[ScaledNormal, Checked]:
        mean_dims, core = (
            (mean_dims,) if isinstance(mean_dims, str) else mean_dims,
            cls._parameters["mu"].core,
        )
        axes = [*list_batch_axes(len(mean_dims) - len(core)), *core]
        coords = {axis: get_model_coords(dim) for axis, dim in zip(axes, mean_dims, strict=False)}
        labels = {axis: index for axis, index in coords.items() if index is not None}
        aligned = align_arguments(
            cls._parameters, bind_arguments(cls._parameters, args, named), labels
        )
        validated = validate_arguments(cls._parameters, aligned.values)
        parameters = dict(validated.values)
        return ScaledNormal(
            parameters.pop("mu"), parameters.pop("kappa"), cls._build_noise(**parameters)
        ), validated


class NormalGamma(_JointPrior):
    """The joint prior ``tau ~ Gamma(alpha, beta)``, ``mu ~ Normal(mu, tau=kappa * tau)``.

    Parameters
    ----------
    names : tuple of two str
        The names of the mean and of the precision in the model.
    mu : tensor_like of shape (...)
        The prior mean.
    kappa : tensor_like of shape (...)
        The precision of the mean, as a positive multiple of ``tau``.
    alpha, beta : tensor_like of shape (...)
        The shape and the rate of the precision, both positive.
    size : int or tuple of int, optional
        The shape of the batch. By default it is the broadcast shape of the parameters.
    dims : tuple, optional
        Two entries: the dims of the mean, and the dims of the precision.

    Returns
    -------
    mu, tau : TensorVariable of shape (...)
        Two free variables of the model in context.

    Examples
    --------
    >>> import pymc as pm, pymc_conjugate as pmc
    >>> with pm.Model() as model:
    ...     mu, tau = pmc.distributions.NormalGamma(("mu", "tau"), 0, 0.1, alpha=2, beta=1)
    >>> model.value_vars
    [tau_log__, mu]
    """

    _parameters: ClassVar = {
        "mu": Argument(REAL),
        "kappa": Argument(POSITIVE),
        "alpha": Argument(POSITIVE),
        "beta": Argument(POSITIVE),
    }
    _values: ClassVar = {"mu": Argument(REAL), "tau": Argument(POSITIVE)}

    @staticmethod
    def _build_noise(**parameters: Array) -> Any:
        return Gamma(**parameters)


class NormalWishart(_JointPrior):
    """The joint prior ``tau ~ Wishart(nu, V)``, ``mu ~ MvNormal(mu, tau=kappa * tau)``.

    Parameters
    ----------
    names : tuple of two str
        The names of the mean and of the precision in the model.
    mu : tensor_like of shape (..., d)
        The prior mean.
    kappa : tensor_like of shape (...)
        The precision of the mean, as a positive multiple of ``tau``.
    nu : tensor_like of shape (...)
        The degrees of freedom: any real number above ``d - 1``.
    V : tensor_like of shape (..., d, d)
        The symmetric positive definite scale matrix.
    size : int or tuple of int, optional
        The shape of the batch. By default it is the broadcast shape of the parameters.
    dims : tuple, optional
        Two entries: the dims of the mean, and the dims of the precision.

    Returns
    -------
    mu : TensorVariable of shape (..., d)
    tau : TensorVariable of shape (..., d, d)
        Two free variables of the model in context.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_conjugate as pmc
    >>> prior = pmc.distributions.NormalWishart.dist([0, 0], 1, nu=2.5, V=np.eye(2))
    >>> [variable.type.shape for variable in prior]
    [(2,), (2, 2)]
    """

    _parameters: ClassVar = {
        "mu": Argument(REAL, "d"),
        "kappa": Argument(POSITIVE),
        "nu": Argument(POSITIVE),
        "V": Argument(POSITIVE_DEFINITE, "dd"),
    }
    _values: ClassVar = {"mu": Argument(REAL, "d"), "tau": Argument(POSITIVE_DEFINITE, "dd")}

    @staticmethod
    def _build_noise(**parameters: Array) -> Any:
        V = parameters["V"]
        return WishartRV.build_distribution(
            require_degrees_of_freedom(parameters["nu"], get_shape(V)[-1]), V
        )
