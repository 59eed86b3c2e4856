"""Match a term of a model against a distribution template, and recover its arguments."""

from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.arrays import Array, pad_after_batch
from pymc_conjugate.dependence import powers
from pymc_conjugate.errors import ConjugacyError, InferenceError
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.families import get_family, get_parameters
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.template import DistributionTemplate


class _Monomial(NamedTuple):
    """One parameter of a node: ``factor`` times a power of each argument."""

    factor: float
    exponents: dict[str, float]


class TemplateMatcher:
    """Matches a template against a model's terms by structure, and recovers its arguments.

    Each parameter of the op must be a product of powers of the arguments, which covers how PyMC
    stores rates as scales and precisions as standard deviations. Otherwise the constructor raises
    `ConjugacyError`. ``unknown`` names the argument that must be a variable of the model.
    """

    def __init__(
        self, template: DistributionTemplate, unknown: str = "", is_positive: bool = True
    ) -> None:
        self.template, self._unknown = template, unknown
        if type(template.build(**template.inputs).owner.op) is not type(template.rv.owner.op):
            raise ConjugacyError(
                f"its {template.family} is a CustomDist, whose type is new at each use"
            )
        # `sqrt(x ** 2)` equals `x` only if `x` is positive.
        self._rule = powers.apply_power_rule if is_positive else powers.apply_selection_rule
        self._monomials = [self._read_monomial(x) for x in get_parameters(template.rv)]
        self._solved_arguments: dict[int, str] = {}
        unsolved = set(template.inputs) - {unknown}
        for _ in self._monomials:
            for parameter_index, (_, exponents) in enumerate(self._monomials):
                if len(candidates := unsolved & exponents.keys()) == 1:
                    self._solved_arguments[parameter_index] = candidates.pop()
                    unsolved.remove(self._solved_arguments[parameter_index])
        if unsolved:
            raise ConjugacyError(
                f"its {template.family} does not determine {', '.join(sorted(unsolved))}"
            )
        for parameter_index, (_, exponents) in enumerate(self._monomials):
            if parameter_index not in self._solved_arguments and exponents.keys() - {unknown}:
                raise ConjugacyError(
                    f"its {template.family} derives two parameters from one argument"
                )

    def _read_monomial(self, parameter: Variable) -> _Monomial:
        graph, inputs, exponents = self.template.graph, self.template.inputs, {}
        for name, x in inputs.items():
            rule = self._rule if name == self._unknown else powers.apply_power_rule
            try:
                power = powers.trace_power(
                    graph, parameter, powers.enumerate_elements(graph, [x]), rule
                )
            except InferenceError as error:
                raise ConjugacyError(
                    f"{name} enters its {self.template.family} {error.reason}, but each "
                    "parameter must be a constant, an argument, or a product of powers of "
                    "arguments; an unknown that may be negative must be a parameter by itself"
                ) from None
            if power is not None and power.exponent != 0:
                exponents[name] = float(power.exponent)
        factor = self.template.make_context(dict.fromkeys(inputs, 1), ())[parameter]
        return _Monomial(float(factor[0]), exponents)

    def is_same_family(self, graph: ModelGraph, term: Variable) -> bool:
        """Whether ``term`` has the template's op type and family."""
        return (
            term not in graph.potentials
            and type(term.owner.op) is type(self.template.rv.owner.op)
            and get_family(graph, term).name == self.template.family
        )

    def locate_unknown(self, graph: ModelGraph, term: Variable, rv: Variable) -> np.ndarray:
        """Each row's index into ``rv``. Raises `ConjugacyError` if ``term`` does not match."""
        leaves, index = powers.enumerate_elements(graph, [rv]), np.array(powers.NO_INDEX)
        unit_point = EvaluationContext(graph, graph.make_placeholders([rv]))
        for parameter_index, parameter in enumerate(get_parameters(term)):
            factor, exponents = self._monomials[parameter_index]
            description = (
                f"parameter {parameter_index + 1} of `{term.name}` ({self.template.family})"
            )
            try:
                power = powers.trace_power(graph, parameter, leaves, self._rule)
            except InferenceError as error:
                raise ConjugacyError(f"it enters {description} {error.reason}") from None
            expected_exponent, exponent = (
                exponents.get(self._unknown, 0.0),
                power.exponent if power else 0.0,
            )
            if not np.allclose(exponent, expected_exponent, rtol=1e-14, atol=0.0):
                raise ConjugacyError(
                    f"{description} does not have it to the power {expected_exponent:g} throughout"
                )
            if power and expected_exponent:
                if isinstance(power.index, Variable):
                    raise ConjugacyError(f"an unknown label selects its element in {description}")
                if np.any((index != powers.NO_INDEX) & (index != power.index)):
                    raise ConjugacyError(
                        f"{description} uses different elements of it than the other parameters"
                    )
                index = power.index
            if parameter_index not in self._solved_arguments and not (
                graph.get_parents(parameter) <= {rv}
                and np.allclose(unit_point[parameter], factor, rtol=1e-14, atol=0.0)
            ):
                expected = (
                    "it with no other factor" if expected_exponent else f"the constant {factor:g}"
                )
                raise ConjugacyError(f"{description} must be {expected}")
        return index

    def recover_arguments(self, point: EvaluationContext, term: Variable) -> dict[str, Array]:
        """The template's other arguments for ``term``. The unknown must be 1 in ``point``."""
        parameters = get_parameters(term)
        arguments: dict[str, Array] = {}
        for parameter_index, name in self._solved_arguments.items():
            factor, exponents = self._monomials[parameter_index]
            x = point[parameters[parameter_index]].astype("float64") / factor
            x = pad_after_batch(x, term.ndim)
            for other in [x for x in arguments if x in exponents]:
                x = x / arguments[other] ** exponents[other]
            arguments[name] = x if exponents[name] == 1 else x ** (1.0 / exponents[name])
        return arguments
