"""A latent Gaussian model as rows, each a function of one affine expression of the effects."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy
from pytensor.graph.basic import Variable
from scipy.sparse import csr_array

from pymc_conjugate.blocks.gaussian.design import Design, build_design
from pymc_conjugate.blocks.gaussian.terms import build_gaussian_term
from pymc_conjugate.collapsed.latent.structure import LatentStructure
from pymc_conjugate.dependence.indexed import ExpressionIndexer
from pymc_conjugate.dependence.rowwise import RowProgram
from pymc_conjugate.gaussian.rows import FeatureRows
from pymc_conjugate.gaussian.sparse import compute_row_indices
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import get_log_density
from pymc_conjugate.graph.guards import guard_graph_construction


class RowValues(NamedTuple):
    """The rows' expressions at some draws, and the inputs of the features and of the programs.

    The last axis of each field is the draw.
    """

    expressions: np.ndarray
    scalar_factors: np.ndarray
    parameters: np.ndarray


class Sites(NamedTuple):
    """Quadratic approximations of the rows' log densities. Fields have shape (row, 1)."""

    centre: np.ndarray
    slope: np.ndarray
    precision: np.ndarray


@dataclass(frozen=True, eq=False)
class EffectRows:
    """The rows of ``programs``, followed by the standard normal residuals of the Gaussian terms.

    Attributes
    ----------
    sources : tuple of Variable
        The parameters of ``programs``.
    feature_indices : ndarray
        Each row's index in ``features``, so that a repeated row is stored and evaluated once.
    observations : ndarray
        Each row's index in the observed variable that is left out, or -1 for other rows.
    """

    design: Design
    sources: tuple[Variable, ...]
    programs: tuple[RowProgram, ...]
    features: FeatureRows
    feature_indices: np.ndarray
    observations: np.ndarray

    @property
    def likelihood_count(self) -> int:
        return sum(len(program.elements) for program in self.programs)

    def take(self, rows: np.ndarray) -> EffectRows:
        """Select ``rows``, which are sorted and may repeat."""
        starts = np.cumsum([0, *(len(program.elements) for program in self.programs)])
        parts = np.split(rows, np.searchsorted(rows, starts[1:]))
        programs = tuple(
            program.take(part - start)
            for program, part, start in zip(self.programs, parts, starts, strict=False)
            if len(part)
        )
        used, indices = np.unique(self.feature_indices[rows], return_inverse=True)
        features = self.features._replace(matrix=self.features.matrix[used]).drop_unused_features()
        observations = self.observations[rows]
        return EffectRows(self.design, self.sources, programs, features, indices, observations)

    def build_loading_map(self, coordinates: np.ndarray) -> csr_array:
        """Return the map from the features' factors to each row's coefficient on ``coordinates``.

        ``coordinates`` has shape (row, dimension), which the result flattens.
        """
        matrix, coordinate, _ = self.features
        stride = self.design.coordinate_count + 1
        entry_keys = compute_row_indices(matrix).astype(int) * stride + coordinate[matrix.indices]
        requested_keys = (self.feature_indices[:, None] * stride + coordinates).ravel()
        keys, codes = np.unique(np.append(entry_keys, requested_keys), return_inverse=True)
        entries = matrix.data, (codes[: matrix.nnz], matrix.indices)
        return csr_array(entries, (len(keys), matrix.shape[1]))[codes[matrix.nnz :]]

    def compute_incidence(self) -> csr_array:
        """Return a matrix of shape (row, coordinate) that is 1 where a row has the coordinate."""
        matrix, coordinate, factor_indices = self.features
        pattern = FeatureRows((matrix != 0).astype(float), coordinate, 0 * factor_indices)
        incidence = pattern.compute_loadings(np.ones((1, 1)), 1, self.design.coordinate_count)
        return csr_array((incidence != 0).astype(int))[self.feature_indices]

    def evaluate(self, point: EvaluationContext) -> RowValues:
        scalar_factors = np.asarray(self.design.evaluate_scalar_factors(point))
        coordinates = self.design.compute_coordinates(point)
        parameters = [point[x].reshape(len(point), -1).T for x in self.sources]
        return RowValues(
            self.features.evaluate(coordinates, scalar_factors)[self.feature_indices],
            scalar_factors,
            np.concatenate([np.zeros((0, len(point))), *parameters]),
        )

    def compute_logp(self, expressions: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        """Return each row's log density at ``expressions`` of shape (row, draw)."""
        logp, start = np.empty_like(expressions), 0
        for program in self.programs:
            rows = slice(start, start := start + len(program.elements))
            logp[rows] = program.evaluate(expressions[rows], parameters, slice(None))
        logp[start:] = -0.5 * expressions[start:] ** 2
        return np.fmax(logp, -np.inf, out=logp)

    def fit_sites(self, centre: np.ndarray, step: np.ndarray, parameters: np.ndarray) -> Sites:
        """Return central differences, averaged over ``parameters`` and made concave."""
        shape = len(centre), parameters.shape[1]
        lower, middle, upper = (
            self.compute_logp(np.broadcast_to(centre + sign * step, shape), parameters)
            for sign in (-1, 0, 1)
        )
        slope, precision = (
            np.nan_to_num(x.mean(axis=1, keepdims=True), posinf=0.0, neginf=0.0)
            for x in ((upper - lower) / (2 * step), (2 * middle - lower - upper) / step**2)
        )
        start = self.likelihood_count
        slope[start:], precision[start:] = -centre[start:], 1.0
        return Sites(centre, slope, np.maximum(precision, 0.0))


@guard_graph_construction()
def build_effect_rows(structure: LatentStructure, term: Variable) -> EffectRows:
    """Return the rows of ``structure``, those of its likelihood ``term`` first."""
    graph, indexer = structure.graph, ExpressionIndexer(structure.graph)
    predictors = {term: structure.predictors[term]} | structure.predictors
    traced, sources = replace(structure, predictors=predictors).trace_likelihoods(indexer)
    terms = [build_gaussian_term(graph, rv) for rv in structure.gaussian_terms]
    design = build_design(indexer, terms, structure.latents, None, dict(traced))
    blocks = [design.attach_features(x) for x in design.rows.values()]
    matrices = [design.attach_features(design.values[x]).matrix[p.elements] for x, p in traced]
    matrix = scipy.sparse.vstack([*matrices, *(x.matrix for x in blocks)], format="csr")
    features = design.attach_features(design.values[traced[0][0]])._replace(matrix=matrix)
    programs = tuple(program for _, program in traced)
    count, observations = graph.get_size(get_log_density(graph, term)), np.full(matrix.shape[0], -1)
    observations[:count] = np.concatenate([x.density_indices for x in programs])[:count]
    indices = np.arange(len(observations))
    return EffectRows(design, tuple(sources), programs, features, indices, observations)
