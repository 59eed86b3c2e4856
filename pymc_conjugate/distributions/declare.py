"""Declare a conjugate distribution as ordinary PyMC variables, one conditional on the other."""

from collections.abc import Callable
from functools import singledispatch
from typing import Any

import pymc as pm

from pymc_conjugate.arrays import Array, append_axes
from pymc_conjugate.distributions.matrix_normal import declare_batched_matrix_normal
from pymc_conjugate.distributions.population import ShiftedBetaBinomial
from pymc_conjugate.distributions.wishart import InverseWishart, Wishart
from pymc_conjugate.formulas import beta, gamma, linalg, linear, normal, regression, wishart
from pymc_conjugate.formulas.circular import VonMises
from pymc_conjugate.formulas.pareto import Pareto
from pymc_conjugate.formulas.population import Population

type VariableFactory = Callable[..., Array]
"""``make_variable(index, pymc_class, **parameters)`` creates the variable with that index."""


@singledispatch
def declare_variables(distribution: Any, make_variable: VariableFactory) -> tuple[Array, ...]:
    """Create the variables of ``distribution``, in the order of its draws."""
    raise NotImplementedError(f"PyMC has no distribution for {type(distribution).__name__}")


def _register_single_variable(distribution_type: type, pymc_class: Any, *parameters: str) -> None:
    def declare_single(distribution: Any, make_variable: VariableFactory) -> tuple[Array]:
        return (
            make_variable(
                -1, pymc_class, **{name: getattr(distribution, name) for name in parameters}
            ),
        )

    declare_variables.register(distribution_type, declare_single)


_register_single_variable(beta.Beta, pm.Beta, "alpha", "beta")
_register_single_variable(beta.Dirichlet, pm.Dirichlet, "a")
_register_single_variable(gamma.Gamma, pm.Gamma, "alpha", "beta")
_register_single_variable(gamma.InverseGamma, pm.InverseGamma, "alpha", "beta")
_register_single_variable(wishart.Wishart, Wishart, "nu", "V")
_register_single_variable(wishart.InverseWishart, InverseWishart, "nu", "Psi")
_register_single_variable(normal.Normal, pm.Normal, "mu", "sigma")
_register_single_variable(linear.DiagonalGaussian, pm.Normal, "mu", "sigma")
_register_single_variable(linear.Gaussian, pm.MvNormal, "mu", "cov")
_register_single_variable(linear.FactoredGaussian, pm.MvNormal, "mu", "cov")
_register_single_variable(linear.UnderdeterminedGaussian, pm.MvNormal, "mu", "cov")
_register_single_variable(Pareto, pm.Pareto, "alpha", "m")
_register_single_variable(Population, ShiftedBetaBinomial, "alpha", "beta", "N", "found")


@declare_variables.register
def _declare_von_mises(distribution: VonMises, make_variable: VariableFactory) -> tuple[Array]:
    return (make_variable(-1, pm.VonMises, mu=distribution.mu, kappa=distribution.positive_kappa),)


@declare_variables.register
def _declare_scaled_normal(
    distribution: normal.ScaledNormal, make_variable: VariableFactory
) -> tuple[Array, Array]:
    (noise,) = declare_variables(distribution.noise, make_variable)
    if not distribution.noise.core:
        sigma = (distribution.kappa * distribution.noise.to_precision(noise)) ** -0.5
        return make_variable(0, pm.Normal, mu=distribution.mu, sigma=sigma), noise
    # Not ``tau=``: PyMC's density for that form mixes up the members of a batch.
    cov = distribution.noise.to_covariance(noise)
    return make_variable(
        0, pm.MvNormal, mu=distribution.mu, cov=cov / append_axes(distribution.kappa, 2)
    ), noise


@declare_variables.register
def _declare_regression(
    distribution: regression.Regression, make_variable: VariableFactory
) -> tuple[Array, Array]:
    (noise,) = declare_variables(distribution.noise, make_variable)
    if distribution.noise.core and noise.ndim > 2:
        columns = linalg.compute_precision_factor(tau=noise)
        return make_variable(
            0,
            declare_batched_matrix_normal,
            mu=distribution.mu,
            rows=distribution.precision_factor,
            columns=columns,
        ), noise
    if distribution.noise.core:
        columns = linalg.invert(noise)
        return make_variable(
            0,
            pm.MatrixNormal,
            mu=distribution.mu,
            rowcov=distribution.unit_noise_gaussian.cov,
            colcov=columns,
        ), noise
    cov = distribution.unit_noise_gaussian.cov / append_axes(
        distribution.noise.to_precision(noise), 2
    )
    return make_variable(0, pm.MvNormal, mu=distribution.mu, cov=cov), noise
