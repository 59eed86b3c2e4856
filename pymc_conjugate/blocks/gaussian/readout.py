"""Affine functions of the variables of a solved Gaussian system."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import scipy
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.gaussian.design import Design, Preconditioner, build_design
from pymc_conjugate.blocks.gaussian.system import Solution, System
from pymc_conjugate.blocks.normal_scores import WhitenedScores
from pymc_conjugate.dependence.linearity import find_non_affine_variables
from pymc_conjugate.formulas.dependence_structure import (
    DependenceStructure,
    describe_gaussian_dependence,
)
from pymc_conjugate.formulas.marginal import Marginal


def select_affine(system: System, expressions: Iterable[Variable]) -> list[Variable]:
    """Return the ``expressions`` that `build_readout_system` supports."""
    if system.partition.output_count > 1:
        return []
    graph, latents = system.design.graph, system.design.bases.keys()
    return [
        x
        for x in expressions
        if graph.get_parents(x) & latents and not find_non_affine_variables(graph, {x: ""}, latents)
    ]


def build_readout_design(
    system: System, expressions: list[Variable], preconditioner: Preconditioner | None
) -> Design:
    """Return the design of ``system``, with ``expressions`` as outputs instead of its variables."""
    terms, latents = system.design.terms, system.design.bases.keys()
    design = build_design(system.indexer, terms, latents, preconditioner, expressions)
    return replace(design, values={x: design.values[x] for x in expressions})


def build_readout_system(system: System, expressions: list[Variable]) -> System:
    design = build_readout_design(system, expressions, system.design.preconditioner)
    return System(system.indexer, design, system.grouping)


def build_gaussian_dependence(
    solution: Solution, expression: Variable, marginal: Marginal, group: np.ndarray
) -> DependenceStructure:
    """Return the dependence within an output of ``solution``; ``group`` indexes its precision."""
    loadings = solution.compute_loadings(expression)
    scale = np.broadcast_to(marginal.parameters["scale"], marginal.shape)

    def compute_squared_scales(indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
        compute_variances, rows = solution.factor.compute_variances, loadings[indices]
        # The system is solved at unit noise, and one factor restores the whole group's scale.
        factor = (scale.flat[indices] ** 2).sum() / compute_variances(rows).sum()
        return factor * compute_variances(scipy.sparse.csr_array(weights) @ rows)

    reason = describe_gaussian_dependence(marginal)
    return DependenceStructure(group, reason, compute_squared_scales=compute_squared_scales)


def split_scores(design: Design, scores: np.ndarray) -> dict[Variable, WhitenedScores]:
    """Split (batch, coordinate) scores by variable. A zero-sum variable's are of its contrasts."""
    offsets = np.cumsum([basis.size for basis in design.bases.values()], dtype=int)
    arrays = np.split(scores, offsets, axis=1)
    return {rv: WhitenedScores(x) for rv, x in zip(design.bases, arrays, strict=False)}
