"""User-defined conjugate pairs for exponential families (Bishop 2006, PRML section 2.4)."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import transforms
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.type import RandomType

from pymc_conjugate.arrays import Array, Shape, get_namespace, is_symbolic
from pymc_conjugate.blocks.custom import REGISTRY, CustomDistribution, Definition, RegisteredPair
from pymc_conjugate.blocks.custom_check import check_against_pymc
from pymc_conjugate.data import domains
from pymc_conjugate.data.arguments import REQUIRED, Argument, bind_arguments
from pymc_conjugate.dependence.template_matcher import TemplateMatcher
from pymc_conjugate.distributions.declare import VariableFactory, declare_variables
from pymc_conjugate.errors import ConjugacyError, InferenceError
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.random import Random, SymbolicRandom
from pymc_conjugate.formulas.reduction import Reduction
from pymc_conjugate.formulas.statistics import SufficientStatistics
from pymc_conjugate.graph.template import DistributionTemplate
from pymc_conjugate.pairs.base import Pair
from pymc_conjugate.pairs.core import Hyperparameter, get_spec
from pymc_conjugate.pairs.reading import OPTION_NAMES

_DOMAINS = {
    "real": domains.REAL,
    "positive": domains.POSITIVE,
    "non-negative": domains.NON_NEGATIVE,
    "count": domains.COUNT,
    "probability": domains.PROBABILITY,
}
_REQUIRED_METHODS = "statistic", "log_base", "log_normalizer"
_RESERVED_DATA_NAMES = OPTION_NAMES | {"discount", "dims", "name", "size", "random"}


@dataclass(frozen=True, eq=False)
class DefinedSums(SufficientStatistics):
    """The increment of each hyperparameter, along a last axis, and the log base measure."""

    added: Array
    constant: Array

    def __add__(self, other: Self) -> Self:
        return type(self)(self.added + other.added, self.constant + other.constant)

    def scale_weights(self, factor: float) -> Self:
        return type(self)(factor * self.added, factor * self.constant)


class _CustomPairDistribution(CustomDistribution):
    """A `CustomDistribution` with the methods that a pair needs."""

    def update(self, statistics: DefinedSums) -> _CustomPairDistribution:
        return self.add_statistics(statistics.added[..., i] for i in range(len(self.values)))

    def log_marginal(self, statistics: DefinedSums) -> Array:
        prior_log_normalizer = self.log_normalizer
        logp = self.update(statistics).log_normalizer - prior_log_normalizer + statistics.constant
        if not is_symbolic(logp) and np.any(abs(prior_log_normalizer) > 1e12 * (1.0 + abs(logp))):
            raise ValueError(
                f"the log normalisers of {self.definition.name} are so large that their difference "
                "is lost to rounding"
            )
        return logp

    def logp(self, value: Array) -> Array:
        if is_symbolic(value, self.values):
            return pm.logp(self.template.build(**vars(self.named_values)), value)
        return super().logp(value)

    def draw(self, random: Random, size: Shape) -> tuple[Array]:
        if isinstance(random, SymbolicRandom):
            return (_draw_symbolic(self.template, random, vars(self.named_values), size),)
        return super().draw(random, size)

    def marginals(self) -> tuple[Marginal, ...]:
        if not (marginals := super().marginals()):
            raise TypeError(f"a {self.template.family} prior has no exact summary here; use draw()")
        return marginals


def _build_sized_rv(
    template: DistributionTemplate, values: Mapping[str, Array], size: Shape
) -> Array:
    cast_values = {name: pt.cast(x, template.inputs[name].dtype) for name, x in values.items()}
    return template.build(**{name: pt.broadcast_to(x, size) for name, x in cast_values.items()})


def _draw_symbolic(
    template: DistributionTemplate, random: Random, values: Mapping[str, Array], size: Shape
) -> Array:
    """Return a symbolic draw, and advance the generator of ``random``."""
    rv: TensorVariable = _build_sized_rv(template, values, size)
    inputs = [random.rng if isinstance(x.type, RandomType) else x for x in rv.owner.inputs]
    node = rv.owner.clone_with_new_inputs(inputs)
    (random.rng,) = (x for x in node.outputs if isinstance(x.type, RandomType))
    return node.outputs[rv.index]


@declare_variables.register
def _declare_custom(law: _CustomPairDistribution, make: VariableFactory) -> tuple[Array]:
    def distribution(name: str, shape: Shape, dims: Any) -> Array:
        rv = _build_sized_rv(law.template, vars(law.named_values), shape)
        return pm.modelcontext(None).register_rv(rv, name, dims=dims)

    return (make(-1, distribution),)


def _get_defaults(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the default of each parameter, or `REQUIRED`."""
    parameters = inspect.signature(function).parameters.items()
    return {name: REQUIRED if x.default is x.empty else x.default for name, x in parameters}


class ExponentialFamily(Pair):
    """The base class of a user-defined conjugate pair, with every method of `Pair`.

    For an observation ``x`` and some functions ``t`` of the unknown ``theta``::

        log p(x | theta) = log_base(x) + sum(statistic(x)[k] * t[k](theta))
        log p(theta | h) = sum(h[k] * t[k](theta)) - log_normalizer(h) + a term free of h

    So data add their statistics to the hyperparameters ``h``. A subclass defines static methods,
    elementwise in scalars. ``xp`` is NumPy or PyTensor, with ``gammaln`` and ``xlogy`` too.

    ``statistic(xp, x, **known)``
        A dict of what one observation adds to each hyperparameter. Its arguments are `update`'s.
    ``log_base(xp, x, **known)``
        The log base measure, with every constant.
    ``log_normalizer(xp, **hyperparameters)``
        Its arguments are the constructor's.
    ``prior(**hyperparameters)`` and ``likelihood(theta, **known)``, optional
        The two PyMC distributions. Draws, summaries and `register_pair` need them. With both,
        numeric data are checked against PyMC's densities, and a mismatch is an error.

    Parameters
    ----------
    *values, **named : array_like or tensor
        The hyperparameters: the arguments of ``log_normalizer`` after ``xp``. Their broadcast
        shape is ``batch_shape``.

    Attributes
    ----------
    domains : dict
        For any argument, one of "real" (the default), "positive", "non-negative", "count" and
        "probability".

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> class GammaPower(pmc.ExponentialFamily):  # x ~ Beta(a, 1) and a ~ Gamma(alpha, beta)
    ...     domains = {"alpha": "positive", "beta": "positive", "x": "probability"}
    ...     def statistic(xp, x):
    ...         return {"alpha": 1, "beta": -xp.log(x)}
    ...     def log_base(xp, x):
    ...         return -xp.log(x)
    ...     def log_normalizer(xp, alpha, beta):
    ...         return xp.gammaln(alpha) - alpha * xp.log(beta)
    >>> GammaPower(2, 1).update([0.5, 0.25])
    GammaPower(alpha=4, beta=3.07944)
    """

    domains: ClassVar[Mapping[str, str]] = {}
    _definition: ClassVar[Definition]
    _prior_signature: ClassVar[dict[str, Argument]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not all(hasattr(cls, method_name) for method_name in _REQUIRED_METHODS):
            # This is an intermediate base class, which cannot be instantiated.
            return
        statistic, log_base, log_normalizer = (
            getattr(cls, method_name) for method_name in _REQUIRED_METHODS
        )
        data, hyperparameters = (
            dict([*_get_defaults(f).items()][1:]) for f in (statistic, log_normalizer)
        )
        if not data or not hyperparameters:
            raise TypeError(f"{cls.__name__}'s methods must take xp first, and then their arrays")
        reserved = [
            x for x in hyperparameters if hasattr(ExponentialFamily, x) or x in _REQUIRED_METHODS
        ]
        if reserved := reserved + [x for x in data if x in _RESERVED_DATA_NAMES]:
            raise TypeError(f"the names {reserved} are reserved by Pair; choose other names")
        for name, domain in cls.domains.items():
            if name not in data | hyperparameters or domain not in _DOMAINS:
                raise ValueError(
                    f"domains maps any of {[*hyperparameters, *data]} to one of {list(_DOMAINS)}, "
                    f"but has {name!r}: {domain!r}"
                )
        cls._data_arguments, cls._prior_signature = (
            {
                x: Argument(_DOMAINS[cls.domains.get(x, "real")], default=defaults[x])
                for x in defaults
            }
            for defaults in (data, hyperparameters)
        )
        cls._hyperparameters = {
            x: Hyperparameter(cls._prior_signature[x].domain, attribute=f"named_values.{x}")
            for x in hyperparameters
        }
        for name, hyperparameter in cls._hyperparameters.items():
            hyperparameter.__set_name__(cls, name)
            setattr(cls, name, hyperparameter)
        prior, likelihood = cls._build_templates(list(hyperparameters), list(data)[1:])
        cls._variables = {next(iter(likelihood.inputs)) if likelihood else "theta": ""}
        cls._definition = Definition(
            cls.__name__,
            tuple(hyperparameters),
            statistic,
            log_base,
            log_normalizer,
            prior,
            likelihood,
        )

    @classmethod
    def _build_templates(cls, hyperparameter_names: list[str], known: list[str]) -> tuple[Any, Any]:
        prior, likelihood = getattr(cls, "prior", None), getattr(cls, "likelihood", None)
        integer_names = [name for name, domain in cls.domains.items() if domain == "count"]
        if likelihood:
            unknown, *rest = _get_defaults(likelihood)
            if set(rest) != set(known):
                raise TypeError(f"{cls.__name__}.likelihood must take the unknown, then {known}")
            likelihood = DistributionTemplate(likelihood, [unknown, *known], integer_names)
        return prior and DistributionTemplate(prior, hyperparameter_names), likelihood

    def __init__(self, *values: Any, **named: Any) -> None:
        if missing := [
            method_name for method_name in _REQUIRED_METHODS if not hasattr(self, method_name)
        ]:
            raise TypeError(f"{type(self).__name__} must define {' and '.join(missing)}")
        super().__init__(**bind_arguments(self._prior_signature, values, named))

    def _constrain_prior(
        self, values: dict[str, Array], sizes: Mapping[str, Any]
    ) -> dict[str, Array]:
        normalizer, name = self._build_prior(**values).log_normalizer, next(iter(values))
        is_proper = get_namespace(normalizer).isfinite(normalizer)
        requirement = "such that the log normaliser is finite"
        return values | {
            name: domains.require_condition(name, values[name], is_proper, requirement)
        }

    def _build_prior(self, **values: Any) -> _CustomPairDistribution:
        return _CustomPairDistribution(
            self._definition, tuple(values[name] for name in self._hyperparameters)
        )

    def _constrain_data(self, data: dict[str, Array]) -> dict[str, Array]:
        (name, value), *known = data.items()
        increments, log_base = self._definition.compute_row_statistics(value, dict(known))
        is_finite = get_namespace(log_base, *increments).isfinite(sum(increments, log_base))
        value = domains.require_condition(
            name, value, is_finite, "where its statistic and base are finite"
        )
        prior = self._prior_distribution
        if prior.definition.likelihood and not is_symbolic(prior, *data.values()):
            check_against_pymc(prior, name, value, dict(known))
        return data | {name: value}

    def _reduce_data(self, reduction: Reduction, /, **data: Any) -> DefinedSums:
        value = data.pop(next(iter(self._data_arguments)))
        increments, log_base = self._definition.compute_row_statistics(value, data)
        totals = [reduction.sum(x) for x in increments]
        return DefinedSums(get_namespace(*totals).stack(totals, axis=-1), reduction.sum(log_base))

    def _simulate_data(self, random: Random, size: Shape, *unknowns: Any, **known: Any) -> Array:
        if (template := self._definition.likelihood) is None:
            raise TypeError(f"cannot draw data, since {self._likelihood_name} has no likelihood()")
        values = dict(zip(self._variables, unknowns, strict=True)) | known
        if isinstance(random, SymbolicRandom):
            return _draw_symbolic(template, random, values, size)
        return template.draw(random.rng, values, size)

    def _build_predictive(self, *values: Any, **known: Any) -> Marginal:
        raise TypeError(f"the predictive of {self._likelihood_name} has logp and draw only")

    def observe(self, name: str, *data: Any, dims: Any = None, **known: Any) -> Array:
        """Add data to the model in context, with the unknown integrated out.

        Parameters
        ----------
        name, *data, dims, **known
            As in `Pair.observe`.

        Returns
        -------
        TensorVariable
            As in `Pair.observe`. Without ``prior`` and ``likelihood`` it is always a potential.
        """
        if self._definition.prior is None or self._definition.likelihood is None:
            data, known = (self.statistics(*data, **known),), {}
        return super().observe(name, *data, dims=dims, **known)


def register_pair[P: type[ExponentialFamily]](pair: P) -> P:
    """Let `explain`, `sample`, `exact_posterior` and `collapse` find a pair in ordinary models.

    A variable matches if it has the pair's ``prior`` and all its children have the pair's
    ``likelihood``, of the variable or of elements of it. The match is by structure, and is then
    checked against the model's log density. Built-in pairs take precedence. This
    replaces any registered pair of the same name.

    Parameters
    ----------
    pair : subclass of ExponentialFamily
        A class that defines ``prior`` and ``likelihood``.

    Returns
    -------
    type
        ``pair`` itself, so that this function works as a class decorator.

    Raises
    ------
    TypeError
        If the pair lacks either distribution, or its arguments cannot be recovered from their
        graphs.
    """
    if not (isinstance(pair, type) and hasattr(pair, "_definition")):
        raise TypeError(f"register a complete subclass of ExponentialFamily, not {pair!r}")
    definition, spec = pair._definition, get_spec(pair)
    name, prior, likelihood = definition.name, definition.prior, definition.likelihood
    if prior is None or likelihood is None:
        raise TypeError(f"{name} needs prior() and likelihood() to be found in a model")
    _require_tensor_support(definition, list(spec.data_arguments))
    transform = prior.graph.model.rvs_to_transforms[prior.rv]
    is_positive = isinstance(transform, type(transforms.log) | type(transforms.logodds))
    try:
        if "float" not in prior.rv.dtype:
            raise ConjugacyError("its prior is discrete")
        matchers = (
            TemplateMatcher(prior),
            TemplateMatcher(likelihood, next(iter(spec.variables)), is_positive),
        )
    except InferenceError as error:
        raise TypeError(f"{name} cannot be found in models: {error.reason}") from None
    REGISTRY.pop(name, None)
    REGISTRY[name] = RegisteredPair(definition, *matchers)
    return pair


def unregister_pair(pair: type[ExponentialFamily]) -> None:
    """Remove a pair that `register_pair` added.

    Parameters
    ----------
    pair : subclass of ExponentialFamily
        The class, which is looked up by its name.

    Raises
    ------
    ValueError
        If no pair of that name is registered.
    """
    if REGISTRY.pop(pair.__name__, None) is None:
        raise ValueError(f"{pair.__name__} is not registered")


def _require_tensor_support(definition: Definition, data: list[str]) -> None:
    """Check at registration that the definition accepts tensors, as gradients require."""
    try:
        definition.compute_row_statistics(pt.dvector(), {name: pt.dvector() for name in data[1:]})
        _ = CustomDistribution(
            definition, (pt.dvector(),) * len(definition.hyperparameters)
        ).log_normalizer
    except (TypeError, ValueError, AttributeError) as error:
        raise TypeError(
            f"{definition.name} must accept tensors, so take every function from xp: {error}"
        ) from error
