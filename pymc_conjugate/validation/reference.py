"""The expensive parts of a model's reference, which do not depend on the values of the draws."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.collapsed.partition import ModelPartition
from pymc_conjugate.errors import InferenceError
from pymc_conjugate.validation.gradient import ModelGradient
from pymc_conjugate.validation.quadrature import Quadrature, build_quadrature


@dataclass(eq=False)
class ModelReference:
    """A partition, with its quadrature and gradient built on first use.

    `validate` accepts one in place of a model, so that a study of its error rates can reuse them.
    """

    partition: ModelPartition
    _quadrature: Quadrature | InferenceError | None = None
    _gradient: ModelGradient | None = None

    def get_quadrature(self, draw_count: int, rng: np.random.Generator) -> Quadrature:
        if self._quadrature is None:
            try:
                self._quadrature = build_quadrature(self.partition, draw_count, rng)
            except InferenceError as error:
                self._quadrature = error
        if isinstance(self._quadrature, InferenceError):
            raise self._quadrature
        return self._quadrature

    def get_gradient(
        self, shapes: Mapping[Variable, tuple[int, ...]], draw_count: int
    ) -> ModelGradient:
        if self._gradient is None:
            self._gradient = ModelGradient(self.partition.graph, shapes, draw_count)
        return self._gradient
