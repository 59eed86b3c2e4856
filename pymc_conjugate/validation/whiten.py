"""The Rosenblatt transform of draws from a pair's distribution, to independent standard normals.

Each element is scored given those before it (Rosenblatt, 1952, "Remarks on a multivariate
transformation"). Non-Gaussian distributions are whitened by their `ConjugateFamily`. One without
an entry in ``_WHITENERS`` raises `UnsupportedModelError`, and is reported as not checked.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from pymc_conjugate.arrays import Array, append_axes
from pymc_conjugate.blocks.families.catalogue import CONJUGATE_FAMILIES
from pymc_conjugate.blocks.gaussian.scaled import standardize_noise
from pymc_conjugate.blocks.normal_scores import WhitenedScores, whiten_independent_elements
from pymc_conjugate.errors import UnsupportedModelError
from pymc_conjugate.formulas import linalg
from pymc_conjugate.formulas.linear import DiagonalGaussian, Gaussian, UnderdeterminedGaussian
from pymc_conjugate.formulas.normal import Normal, ScaledNormal
from pymc_conjugate.formulas.regression import Regression

_INDEPENDENT_DISTRIBUTIONS = {
    Normal,
    DiagonalGaussian,
    *(x.distribution for x in CONJUGATE_FAMILIES if x.has_independent_elements),
}


def has_independent_elements(distribution: Any) -> bool:
    """Whether the marginal scores of ``distribution`` are already independent."""
    return type(distribution) in _INDEPENDENT_DISTRIBUTIONS


def whiten_draws(
    distribution: Any, rng: np.random.Generator, *draws: np.ndarray
) -> tuple[WhitenedScores, ...]:
    """Whiten one array of draws for each variable of ``distribution``.

    With two variables, the first is Gaussian given the second, which is ``distribution.noise``.
    """
    if (whiten := _WHITENERS.get(type(distribution))) is None:
        name = type(distribution).__name__
        raise UnsupportedModelError(f"there is no joint check for the {name} distribution")
    with np.errstate(all="ignore"):
        noise_scores = whiten_draws(distribution.noise, rng, *draws[1:]) if draws[1:] else ()
        return whiten(distribution, rng, *draws), *noise_scores


def _whiten_scaled_normal(
    distribution: ScaledNormal, rng: np.random.Generator, mu: np.ndarray, noise: np.ndarray
) -> WhitenedScores:
    kappa = append_axes(distribution.kappa, distribution.noise.core)
    deviation = (mu - distribution.mu) * kappa**0.5
    return WhitenedScores(standardize_noise(distribution.noise, noise, deviation))


def _whiten_regression(
    distribution: Regression, rng: np.random.Generator, coefficients: np.ndarray, noise: np.ndarray
) -> WhitenedScores:
    factor, deviation = distribution.precision_factor, coefficients - distribution.mu
    if distribution.noise.core:
        noise, deviation = noise[..., None, :, :], factor @ deviation
    else:
        noise, deviation = append_axes(noise, 1), _multiply_vectors(factor, deviation)
    return WhitenedScores(standardize_noise(distribution.noise, noise, deviation))


def _whiten_gaussian(
    distribution: Gaussian, rng: np.random.Generator, x: np.ndarray
) -> WhitenedScores:
    return WhitenedScores(_multiply_vectors(distribution.precision_factor, x - distribution.mu))


def _whiten_underdetermined(
    distribution: UnderdeterminedGaussian, rng: np.random.Generator, x: np.ndarray
) -> WhitenedScores:
    """The symmetric square root of the precision is a low-rank update of the prior's."""
    sigma = distribution.prior.sigma
    design = distribution.rows.design * sigma[..., None, :]
    _, singular_values, basis = np.linalg.svd(design, full_matrices=False)
    standard = (x - distribution.mu) / sigma
    update = (np.hypot(1, singular_values) - 1) * _multiply_vectors(basis, standard)
    return WhitenedScores(standard + _multiply_vectors(basis.mT, update))


def _multiply_vectors(matrix: Array, vectors: Array) -> np.ndarray:
    matrix, vectors = np.asarray(matrix), np.asarray(vectors)
    return vectors @ matrix.T if matrix.ndim == 2 else linalg.matvec(matrix, vectors)


_WHITENERS: dict[type, Callable[..., WhitenedScores]] = {
    **{family.distribution: family.whiten for family in CONJUGATE_FAMILIES},
    Normal: whiten_independent_elements,
    DiagonalGaussian: whiten_independent_elements,
    ScaledNormal: _whiten_scaled_normal,
    Regression: _whiten_regression,
    Gaussian: _whiten_gaussian,
    UnderdeterminedGaussian: _whiten_underdetermined,
}
