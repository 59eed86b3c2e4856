"""The shifted beta-binomial distribution of the number of successes in a finite population."""

from typing import Any

import pytensor.tensor as pt
from pymc.distributions import Discrete, SymbolicRandomVariable
from pymc.distributions.shape_utils import rv_size_is_none
from pytensor.tensor import TensorVariable

from pymc_conjugate.arrays import Array
from pymc_conjugate.formulas.population import Population
from pymc_conjugate.formulas.random import SymbolicRandom
from pymc_conjugate.internals import (
    check_parameters,
    implicit_size_from_params,
    normalize_rng_param,
    normalize_size_param,
)


class ShiftedBetaBinomialRV(SymbolicRandomVariable):
    name = "shifted_beta_binomial"
    extended_signature = "[rng],[size],(),(),(),()->[rng],()"
    _print_name = ("ShiftedBetaBinomial", "\\operatorname{ShiftedBetaBinomial}")

    @classmethod
    def rv_op(
        cls, *parameters: TensorVariable, size: Any = None, rng: Any = None
    ) -> TensorVariable:
        rng, size = normalize_rng_param(rng), normalize_size_param(size)
        if rv_size_is_none(size):
            size = implicit_size_from_params(*parameters, ndims_params=cls.ndims_params)
        inner = [x.type() for x in parameters]
        random = SymbolicRandom(rng)
        (draw,) = Population(*inner).draw(random, size)
        return cls(inputs=[rng, size, *inner], outputs=[random.rng, draw])(rng, size, *parameters)


class ShiftedBetaBinomial(Discrete):
    """``found + BetaBinomial(N, alpha, beta)``."""

    rv_type = ShiftedBetaBinomialRV
    rv_op = ShiftedBetaBinomialRV.rv_op

    @classmethod
    def dist(cls, alpha: Any, beta: Any, N: Any, found: Any, **kwargs: Any) -> TensorVariable:  # type: ignore[override]
        parameters = [pt.as_tensor(x).astype("float64") for x in (alpha, beta, N, found)]
        return super().dist(parameters, **kwargs)

    def support_point(
        rv: TensorVariable,
        size: Any,
        alpha: TensorVariable,
        beta: TensorVariable,
        N: TensorVariable,
        found: Array,
    ) -> TensorVariable:
        return pt.full_like(rv, found + pt.round(N * alpha / (alpha + beta)))

    def logp(
        value: TensorVariable,
        alpha: TensorVariable,
        beta: TensorVariable,
        N: TensorVariable,
        found: TensorVariable,
    ) -> TensorVariable:
        logp = Population(alpha, beta, N, found).logp(value)
        return check_parameters(logp, alpha > 0, beta > 0, N >= 0, msg="alpha, beta > 0, N >= 0")
