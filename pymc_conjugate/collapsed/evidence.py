"""The exact marginal likelihood of a fully conjugate model."""

from typing import Self

from pymc_conjugate.collapsed.factors import CollapsedFactors
from pymc_conjugate.collapsed.partition import ModelPartition
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.normalization import compute_omitted_log_constant, require_normalized


class Evidence(float):
    """A log marginal likelihood: a float, with a standard error ``se`` that is zero if exact."""

    se: float

    def __new__(cls, value: float, se: float = 0.0) -> Self:
        evidence = super().__new__(cls, value)
        evidence.se = float(se)
        return evidence

    def __repr__(self) -> str:
        return f"{self:.4f} ± {self.se:.2g}" if self.se else float.__repr__(self)


def compute_exact_evidence(partition: ModelPartition) -> Evidence:
    require_normalized(partition.graph, set(partition.remaining_terms))
    factors = CollapsedFactors(partition.blocks, partition.remaining_terms)
    logp = factors.evaluate(EvaluationContext(partition.graph, {})).logp[0]
    return Evidence(logp + compute_omitted_log_constant(partition.graph))
