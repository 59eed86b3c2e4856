"""One term of a model, as a likelihood for variables with a non-Gaussian conjugate prior."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.arrays import Array, get_namespace, pad_after_batch
from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.dependence.weights import TermDensity, get_likelihood_family, read_density
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.scatter import Scatter
from pymc_conjugate.formulas.statistics import Tally
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.model_graph import ModelGraph

_CHUNK_ELEMENTS = 2**16
_CONJUGATE_PRIORS = {
    **dict.fromkeys(["Bernoulli", "Binomial", "Geometric"], "a Beta prior on `p`"),
    **dict.fromkeys(["Categorical", "Multinomial"], "a Dirichlet prior on `p`"),
    **dict.fromkeys(
        ["Normal", "LogNormal"], "a Gamma prior on `tau`, or an InverseGamma one on `sigma**2`,"
    ),
    **dict.fromkeys(
        ["Exponential", "right-censored Exponential", "Gamma"],
        "a Gamma prior on the rate, or an InverseGamma prior on the scale,",
    ),
    "NegativeBinomial": "a Beta prior on `p`, with `n` known,",
    "Poisson": "a Gamma prior on the rate",
    "InverseGamma": "a Gamma prior on `beta`",
    "Pareto": "a Gamma prior on `alpha`",
    "Laplace": "an InverseGamma prior on `b`",
    **dict.fromkeys(
        ["Weibull", "right-censored Weibull"], "an InverseGamma prior on `beta**alpha`"
    ),
    "Censored": "only Exponential or Weibull data, right-censored at known times,",
    "Uniform": "a Pareto prior on `upper`, with `lower=0`,",
    "VonMises": "a VonMises prior on `mu`",
    "HyperGeometric": "a BetaBinomial prior on `k`",
}


def suggest_prior(likelihood_name: str) -> str:
    """Return a clause that names the conjugate prior of a likelihood, or an empty string."""
    prior = _CONJUGATE_PRIORS.get(likelihood_name)
    return f"; {prior} would be conjugate" if prior else ""


def describe_term(graph: ModelGraph, term: Variable) -> str:
    prefix = "" if read_density(graph, term).weights is None else "weighted "
    return f"`{term.name}` ({prefix}{get_likelihood_family(graph, term).name})"


class ConjugacyRule(NamedTuple):
    """How one parameter of a likelihood may depend on a conjugate variable.

    Attributes
    ----------
    parameter : str
        The parameter's name in `graph.families`.
    exponent : float
        The power of the rate or precision to which the parameter must be proportional.
    compute_statistics : callable
        Maps the value and the parameters, evaluated with the variable at 1, to each row's
        sufficient statistics. A subclass of `Tally` defines its own reduction.
    build_predictive : callable, optional
        Maps each row's posterior and the same parameters to the marginal of an unobserved value.
    """

    parameter: str
    exponent: float
    compute_statistics: Callable[..., Tally]
    build_predictive: Callable[..., Marginal] | None = None


class Location(NamedTuple):
    """Where the conjugate variables are in a term.

    Attributes
    ----------
    index : array or Variable
        For each row, the element that it informs. It is symbolic if it depends on unknown labels.
    shape : tuple of int
        The shape of the rows.
    element_count : int
        The number of values that ``index`` can take.
    exponent : array, optional
        For each row, the power of the rate or precision in the parameter.
    is_outside : bool or array of bool
        The rows whose parameter does not depend on the variables, if ``index`` is constant.
    has_outside_rows : bool
        Whether a symbolic ``index`` can be negative, which marks such a row.
    """

    index: Any  # type: ignore[assignment]
    shape: tuple[int, ...]
    element_count: int
    exponent: Any = None
    is_outside: Any = False
    has_outside_rows: bool = False


@dataclass(eq=False)
class Likelihood:
    """A term with one parameter that is conjugate to the variables.

    `ConjugateFamily.build_likelihood` creates it. If ``is_constant``, the term is observed and has
    no other parents, so its statistics are computed once.
    """

    graph: ModelGraph
    term: Variable
    name: str
    parameters: Mapping[str, Variable]
    rule: ConjugacyRule
    location: Location
    is_constant: bool
    cached_statistics: Tally | None = None

    @property
    def cost(self) -> float:
        return 0.0 if self.is_constant else 20.0 * math.prod(self.location.shape)

    @property
    def density(self) -> TermDensity:
        return read_density(self.graph, self.term)

    @property
    def description(self) -> str:
        return f"`{self.term.name}` ({self.name})"

    @property
    def has_constant_index(self) -> bool:
        return not isinstance(self.location.index, Variable)

    def split_rows(
        self, point: EvaluationContext, inputs: Iterable[Variable]
    ) -> Iterator[tuple[Likelihood, EvaluationContext]]:
        """Yield chunks of a large constant term, each at a point with its rows of ``inputs``.

        The statistics of a row need several temporary arrays. Any other term is one chunk.
        """
        graph, location = self.graph, self.location
        chunk_size = max(_CHUNK_ELEMENTS, location.element_count)
        if not (
            math.prod(location.shape) > chunk_size
            and self.is_constant
            and self.term in graph.observed
            and self.term.ndim > self.term.owner.op.ndim_supp
        ):
            yield self, point
            return
        values = {graph.resolve(x): point.evaluate_uncached(x) for x in inputs}
        row_count, *row_shape = location.shape

        def take_rows(x: Any, rows: slice) -> Any:
            return x[rows] if np.ndim(x) == len(location.shape) and len(x) > 1 else x

        for rows in iterate_chunks(row_count, chunk_size / math.prod(row_shape)):
            chunk = location._replace(
                index=take_rows(location.index, rows),
                shape=(rows.stop - rows.start, *row_shape),
                exponent=take_rows(location.exponent, rows),
                is_outside=take_rows(location.is_outside, rows),
            )
            chunk_values = {x: y[:, rows] if y.shape[1] > 1 else y for x, y in values.items()}
            yield replace(self, location=chunk), EvaluationContext(graph, chunk_values)

    def get_scatter(self, point: EvaluationContext) -> Any:
        """Return the reduction from rows to elements."""
        if self.has_constant_index:
            return self._constant_scatter
        return self._build_scatter(point[self.location.index])

    @cached_property
    def _constant_scatter(self) -> Scatter:
        return self._build_scatter(self.location.index[None])

    def _build_scatter(self, index: Array) -> Scatter:
        shape, element_count = self.location.shape, self.location.element_count
        index = pad_after_batch(index, len(shape))
        return Scatter(get_namespace(index).maximum(index, 0), shape, element_count)
