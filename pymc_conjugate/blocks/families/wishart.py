"""Wishart priors on a precision matrix, and inverse Wishart priors on a covariance matrix."""

from collections.abc import Sequence
from typing import Any, ClassVar, cast

import numpy as np
import scipy
from pytensor.graph.basic import Variable

from pymc_conjugate.arrays import Array, append_axes, get_namespace, get_shape
from pymc_conjugate.blocks.families.base import ConjugateFamily, HyperparameterFunction
from pymc_conjugate.blocks.likelihood import ConjugacyRule, Location
from pymc_conjugate.blocks.normal_scores import WhitenedScores, convert_levels_to_scores
from pymc_conjugate.dependence.matrix_powers import WRONG_EXPONENT_REASON, trace_matrix_power
from pymc_conjugate.errors import ConjugacyError
from pymc_conjugate.formulas import linalg
from pymc_conjugate.formulas.special import LOG_2PI
from pymc_conjugate.formulas.statistics import Tally
from pymc_conjugate.formulas.wishart import InverseWishart, Wishart
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.support import CONSTRAINT_TOLERANCE


def _invert_scale(
    nu: Array, V: Array | None = None, scale_chol: Array | None = None
) -> tuple[Array, Array]:
    if V is not None:
        return nu, linalg.invert(V)
    factor = cast(Array, scale_chol)
    return nu, linalg.compute_gram(linalg.solve_lower(factor, linalg.identity_like(factor)))


def _compute_mvnormal_statistics(value: Array, mu: Array, cov: Array) -> Tally:
    factor = cov[..., 0, 0]
    constant = -get_shape(cov)[-1] / 2 * (get_namespace(factor).log(factor) + LOG_2PI)
    return Tally(1.0, linalg.outer(value - mu) / append_axes(factor, 2), constant)


class WishartFamily(ConjugateFamily):
    distribution = Wishart
    parameterizations: ClassVar[dict[str, HyperparameterFunction]] = {"Wishart": _invert_scale}
    rules: ClassVar = {"MvNormal": ConjugacyRule("cov", -1, _compute_mvnormal_statistics)}
    requirement = "it may be indexed, inverted and multiplied by a scalar"
    core_ndims = (0, 2)
    statistic_ndim = 2
    has_independent_elements = False
    is_precision = True

    def _locate(
        self,
        graph: ModelGraph,
        variables: Sequence[Variable],
        term: Variable,
        parameter: Variable,
        shape: tuple[int, ...],
    ) -> Location:
        matrix = trace_matrix_power(graph, parameter, variables[0])
        if not matrix or matrix.part != "whole" or matrix.exponent * self.sign != -1:
            raise ConjugacyError(WRONG_EXPONENT_REASON)
        index = matrix.index[..., 0, 0]
        matrix_count = graph.get_size(*variables) // graph.get_shape(variables[0])[-1] ** 2
        has_outside_rows = matrix.has_other_matrices and isinstance(index, Variable)
        return Location(index, shape[:-1], matrix_count, has_outside_rows=has_outside_rows)

    def whiten(
        self, distribution: Any, rng: np.random.Generator, draws: np.ndarray
    ) -> WhitenedScores:
        """The Bartlett factor has chi variables on its diagonal, and standard normals below."""
        scale = np.sqrt(linalg.outer(linalg.diagonal(draws)))
        correlation = np.nan_to_num(draws / scale, nan=-1.0, posinf=-1.0, neginf=-1.0)
        is_indefinite = np.linalg.eigvalsh(correlation)[..., 0] < -CONSTRAINT_TOLERANCE
        is_asymmetric = np.abs(correlation - correlation.mT) > CONSTRAINT_TOLERANCE
        standard = distribution._compute_precision_factor(draws) @ linalg.cholesky(distribution.Psi)
        factor = linalg.cholesky(linalg.compute_gram(standard))
        half_squares = linalg.diagonal(factor) ** 2 / 2
        levels = scipy.special.gammainc(distribution._bartlett_shapes, half_squares)
        scores = np.tril(factor, -1) + linalg.make_diagonal_matrix(convert_levels_to_scores(levels))
        return WhitenedScores(
            self.sign * scores,
            np.tri(distribution.dimension, dtype=bool),
            is_asymmetric | append_axes(is_indefinite, 2),
        )


class InverseWishartFamily(WishartFamily):
    distribution = InverseWishart
    parameterizations: ClassVar = {"InverseWishart": lambda nu, Psi: (nu, Psi)}
    sign = -1
