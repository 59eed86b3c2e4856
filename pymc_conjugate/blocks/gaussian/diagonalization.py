"""Apply `gaussian.diagonalization` to the design of a wide regression."""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from pymc_conjugate.blocks.gaussian.design import Design, Preconditioner
from pymc_conjugate.blocks.gaussian.system import System
from pymc_conjugate.dependence.affine import SparseAffineMap
from pymc_conjugate.gaussian.diagonalization import (
    Eigenbasis,
    find_eigenbasis,
    is_improvement,
    select_diagonalizable,
)
from pymc_conjugate.gaussian.preconditioning import AffineTransform
from pymc_conjugate.graph.context import EvaluationContext


class DiagonalizedSystem(System):
    """A system in an eigenbasis. Preconditioning restarts from the ``original`` system."""

    def __init__(self, original: System, eigenbasis: Eigenbasis, centre: EvaluationContext) -> None:
        self._original = original
        design = _apply_eigenbasis(original.design, eigenbasis, centre)
        super().__init__(original.indexer, design, original.grouping, eigenbasis.indices)

    def precondition_at(
        self, point: EvaluationContext, centre: EvaluationContext, floor: float
    ) -> System:
        return self._original.precondition_at(point, centre, floor)


def diagonalize_system(
    system: System, point: EvaluationContext, centre: EvaluationContext
) -> System:
    """Return a diagonalised system if it is faster and accurate at ``point``, else ``system``."""
    # Without hyperparameters the system is factored only once.
    if not centre.values or (indices := select_diagonalizable(system)) is None:
        return system
    scalar_factors = np.asarray(system.design.evaluate_scalar_factors(point))
    if (eigenbasis := find_eigenbasis(system, indices, scalar_factors)) is None:
        return system
    diagonalized = DiagonalizedSystem(system, eigenbasis, centre)
    return diagonalized if is_improvement(diagonalized, system, scalar_factors) else system


def _apply_eigenbasis(design: Design, eigenbasis: Eigenbasis, centre: EvaluationContext) -> Design:
    """Return the design over the new coordinates, whose features are added to its table."""
    features, size = design.features, design.coordinate_count

    def transform_map(affine_map: SparseAffineMap) -> SparseAffineMap:
        rows = eigenbasis.transform_rows(design.attach_features(affine_map))
        for start in range(len(features), len(rows.coordinate), len(eigenbasis.indices)):
            features.add_coordinates(eigenbasis.indices, rows.factor_indices[start])
        return SparseAffineMap(affine_map.shape, rows.matrix)

    rows = {rv: transform_map(affine_map) for rv, affine_map in design.rows.items()}
    values = {rv: transform_map(affine_map) for rv, affine_map in design.values.items()}
    transform = AffineTransform(np.zeros(size), csr_array(eigenbasis.build_mixing(size)))
    if design.preconditioner:
        transform = design.preconditioner.transform.compose(transform)
        centre = design.preconditioner.centre
    preconditioner = Preconditioner(transform, centre)
    return replace(design, rows=rows, values=values, preconditioner=preconditioner)
