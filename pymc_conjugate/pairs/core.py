"""What a conjugate pair defines, and the interface through which other modules use it.

A pair class implements the protected methods of `PairCore`. Modules that operate on pairs take a
`PairInterface`, so they depend neither on `Pair` nor on its protected members.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pandas as pd

from pymc_conjugate.arrays import Array, Shape, broadcast_to, is_symbolic
from pymc_conjugate.data.arguments import Argument, validate_arguments
from pymc_conjugate.data.dims import BATCH
from pymc_conjugate.data.domains import Domain, replace_nan_logp
from pymc_conjugate.data.labels import align_arguments, drop_unmatched_batch_labels
from pymc_conjugate.data.statistics import Layout, Statistics, copy_read_only
from pymc_conjugate.errors import ImproperError
from pymc_conjugate.formulas.conjugate import ConjugateDistribution
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.reduction import Reduction
from pymc_conjugate.formulas.statistics import SufficientStatistics
from pymc_conjugate.pairs.state import PairState

type NoninformativeName = Literal["flat", "jeffreys"]
type LimitHyperparameters = Mapping[str, float | Callable[[Any], Array]]
"""The hyperparameters of a noninformative prior, which may lie outside their domains.

A scalar fills a whole vector or matrix. A function receives an object whose attributes are the
axis lengths and the known constants of the likelihood.
"""

# The key of each field of `PairState` in a pickle, in field order. Version 1 defines the keys.
_PICKLE_KEYS = ("_given", "_layout", "batch_shape", "_seen", "_common", "_improper")


class Hyperparameter:
    """A descriptor that declares a constructor argument and returns its current value.

    Parameters
    ----------
    domain, core, allows_shorthand
        As in `Argument`.
    attribute : str, optional
        The dotted attribute of the conjugate distribution that holds the value. Without one, the
        argument is a known constant of the likelihood, which updates do not change.
    """

    def __init__(
        self,
        domain: Domain,
        core: str = "",
        *,
        attribute: str | None = None,
        allows_shorthand: bool = False,
    ) -> None:
        self.argument = Argument(domain, core, allows_shorthand=allows_shorthand)
        self.is_constant = attribute is None
        self.get_value = attrgetter(attribute or "")

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, pair: PairCore | None, owner: type) -> Any:
        if pair is None:
            return self
        state = pair._state
        if self.is_constant:
            return state.prior_arguments.values.get(self.name)
        if state.is_proper_prior and self.name in state.prior_arguments.values:
            value = state.prior_arguments.values[self.name]
            # A scalar or diagonal shorthand is returned as a matrix, before and after an update.
            if value.ndim >= len(self.argument.core):
                return value
        value = self.get_value(pair._distribution)
        if not state.batch_shape and type(value) is np.float64:
            return value
        shape = state.get_shape(self.argument.core)
        if type(value) is np.ndarray and value.shape == shape:
            value.setflags(write=False)
            return value[()]
        return broadcast_to(value, shape)[()]


class PairCore(ABC):
    """The state of a pair, the methods that each pair class defines, and its distribution."""

    # `PairSpec` describes the next five attributes.
    _variables: ClassVar[dict[str, str]]
    _data_arguments: ClassVar[dict[str, Argument]]
    _hyperparameters: ClassVar[dict[str, Hyperparameter]] = {}
    _block_size: ClassVar[int] = 2**19
    _properness_requirement: ClassVar[str] = "more data"
    _flat: ClassVar[LimitHyperparameters]
    _jeffreys: ClassVar[LimitHyperparameters]
    """The hyperparameters of the noninformative priors, where the class itself defines them."""
    _support: ClassVar[Domain | None] = None
    """The support of the last unknown, if the log density is not NaN everywhere outside it."""

    _state: PairState

    def __init_subclass__(cls) -> None:
        declared = {name: x for name, x in vars(cls).items() if isinstance(x, Hyperparameter)}
        cls._hyperparameters = cls._hyperparameters | declared

    def __init__(self, **hyperparameters: Any) -> None:
        declared = {name: x.argument for name, x in self._hyperparameters.items()}
        aligned = align_arguments(declared, hyperparameters, {})
        arguments = validate_arguments(declared, aligned.values)
        values = self._constrain_prior(arguments.values, arguments.sizes)
        arguments = arguments._replace(values=copy_values(values))
        labels = drop_unmatched_batch_labels(aligned.labels, arguments.shape)
        metadata = Layout(self._likelihood_name, arguments.sizes, labels, dims=aligned.dims)
        vars(self)["_state"] = PairState(arguments, metadata, arguments.shape)

    def __getstate__(self) -> dict[str, Any]:
        """Omit cached properties, which may hold closures."""
        return dict(zip(_PICKLE_KEYS, self._state, strict=True))

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Make the prior's arrays read-only again, since unpickled arrays are writeable."""
        arguments, *other_fields = (fields[key] for key in _PICKLE_KEYS)
        arguments = arguments._replace(values=copy_values(arguments.values))
        vars(self)["_state"] = PairState(arguments, *other_fields)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"cannot set {name!r}: {type(self).__name__} is immutable")

    # Methods that every pair class defines.

    @abstractmethod
    def _build_prior(self, *args: Any, **hyperparameters: Any) -> ConjugateDistribution:
        """Return the distribution that the constructor's arguments define."""

    @abstractmethod
    def _reduce_data(
        self, reduction: Reduction, /, *args: Any, **data: Any
    ) -> SufficientStatistics:
        """Return the sufficient statistics of validated data, summed by ``reduction``."""

    @abstractmethod
    def _simulate_data(self, random: Random, size: Shape, *unknowns: Any, **known: Any) -> Array:
        """Draw observations from the likelihood, given the unknowns."""

    @abstractmethod
    def _build_predictive(self, *args: Any, **known: Any) -> Marginal:
        """Return the marginal predictive distribution of each new value."""

    # Methods that a pair class may override.

    @property
    def _likelihood_name(self) -> str:
        """Pairs with the same likelihood name accept each other's statistics."""
        return type(self).__name__

    def _get_known_arguments(self) -> dict[str, Argument]:
        """Return the declarations of the arguments of `Pair.predictive`."""
        return dict(list(self._data_arguments.items())[1:])

    def _constrain_prior(
        self, values: dict[str, Array], sizes: Mapping[str, Any]
    ) -> dict[str, Array]:
        """Enforce constraints between hyperparameters."""
        return values

    def _constrain_data(self, data: dict[str, Array]) -> dict[str, Array]:
        """Enforce constraints between data arguments."""
        return data

    def _convert_statistics(self, statistics: Any) -> SufficientStatistics:
        """Combine statistics with the likelihood's constants, as the distribution takes them."""
        return statistics

    def _split_into_rows(self, data: dict[str, Array]) -> dict[str, Array]:
        """Split one vector observation into rows, for options that apply to each row."""
        return data

    def _is_posterior_proper(self, statistics: Any) -> Array:
        """Return whether ``statistics`` make each member of an improper initial prior proper.

        By default, that is whether the updated hyperparameters lie in their domains.
        """
        is_valid: Array = np.asarray(True)
        with np.errstate(all="ignore"):
            posterior = self._prior_distribution.update(self._convert_statistics(statistics))
            for hyperparameter in self._hyperparameters.values():
                if not hyperparameter.is_constant:
                    domain = hyperparameter.argument.domain
                    axes = tuple(range(domain.core - len(hyperparameter.argument.core), 0))
                    value = hyperparameter.get_value(posterior)
                    is_valid = is_valid & np.all(domain.contains(value), axis=axes)
        return is_valid

    def _compute_log_marginal(self, statistics: SufficientStatistics) -> Array:
        """Return the log marginal likelihood of the data that ``statistics`` summarise."""
        logp = self._distribution.log_marginal(self._convert_statistics(statistics))
        return replace_nan_logp(logp) if is_symbolic(logp) else np.asarray(logp)[()]

    def _draw_replicates(
        self, random: Random, size: Shape, batch_shape: Shape, known: Mapping[str, Array]
    ) -> Array:
        """Draw unknowns of shape ``batch_shape``, then observations of leading shape ``size``."""
        unknowns = self._distribution.draw(random, batch_shape)
        return self._simulate_data(random, size, *unknowns, **known)

    def _simulate_members(
        self,
        random: Random,
        size: Shape,
        unknowns: Sequence[Array],
        index: Any,
        known: Mapping[str, Array],
    ) -> Array:
        """Draw observations given batched ``unknowns``. ``index`` selects each row's member."""
        pair = self
        if (groups := self._state.groups) is not None:
            pair = self._with_state(self._state.select_groups(groups.to_numpy()[index]))
        return pair._simulate_data(random, size, *(x[index] for x in unknowns), **known)

    def _with_state(self, state: PairState) -> Self:
        """Return a pair of the same class with another state."""
        pair = object.__new__(type(self))
        attributes = pair.__dict__
        attributes["_state"] = state
        if state.prior_arguments is self._state.prior_arguments:
            attributes["_prior_distribution"] = self._prior_distribution
        return pair

    # Members that are derived from those.

    @cached_property
    def _prior_distribution(self) -> Any:
        return self._build_prior(**self._state.prior_arguments.values)

    @cached_property
    def _distribution(self) -> Any:
        self._require_proper()
        if (statistics := self._state.sum_statistics()) is None:
            return self._prior_distribution
        return self._prior_distribution.update(self._convert_statistics(statistics))

    def _require_proper(self) -> None:
        """Raise `ImproperError`, which names the first improper batch member."""
        state = self._state
        if state.improper_name is None:
            return
        constructor = f"{type(self).__name__}.{state.improper_name}()"
        if state.statistics is None:
            raise ImproperError(
                f"{constructor} is an improper prior, so it has no marginal likelihood, moments or "
                f"draws. Update it first; it needs {self._properness_requirement}"
            )
        is_proper = np.asarray(self.is_proper)
        if is_proper.all():
            return
        location, advice = "", ""
        if is_proper.ndim:
            member = state.describe_member(np.unravel_index(np.argmin(is_proper), is_proper.shape))
            location = f" for {member} ({(~is_proper).sum():,} of {is_proper.size:,} are improper)"
            if state.groups is not None:
                advice = ". `pair.sel(pair.groups[pair.is_proper])` selects the proper groups"
        raise ImproperError(
            f"the posterior from {constructor} is still improper{location}, so it has no marginal "
            f"likelihood, moments or draws; it needs {self._properness_requirement}{advice}"
        )

    def _is_symbolic(self) -> bool:
        return is_symbolic(self._distribution, *self._state.prior_arguments.values.values())

    def _require_numeric(self) -> None:
        if self._is_symbolic():
            raise TypeError(
                f"this {type(self).__name__} holds tensors, but this operation needs numeric "
                "arrays; use to_pymc to declare its unknowns as random variables"
            )

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch of independent distributions.

        Returns
        -------
        tuple of int
            The broadcast leading axes of the hyperparameters, or ``(len(groups),)`` after an
            update with ``groups=``. It is ``()`` for a single distribution.
        """
        return self._state.batch_shape

    @property
    def groups(self) -> pd.Index | None:
        """The group label of each batch member.

        Returns
        -------
        pandas.Index or None
            The sorted labels after a single prior is updated with ``groups=``, the labels of any
            other batch with one labelled axis, and otherwise None.
        """
        state = self._state
        if state.groups is None and len(state.batch_shape) == 1:
            return state.metadata.labels.get(BATCH)
        return state.groups

    @cached_property
    def is_proper(self) -> Array:
        """Whether each batch member is a proper distribution.

        Returns
        -------
        bool or ndarray of bool, of shape ``batch_shape``
            False only for a pair from `flat` or `jeffreys` that has too few data.
        """
        state = self._state
        if state.improper_name is None or state.statistics is None:
            is_proper: Array | bool = state.improper_name is None
        else:
            is_proper = self._is_posterior_proper(state.sum_statistics())
        shape = () if is_symbolic(state.batch_shape) else state.batch_shape
        return np.broadcast_to(is_proper, shape)[()]

    @property
    def hyperparameters(self) -> dict[str, Array]:
        """The current values of the constructor's arguments.

        Returns
        -------
        dict of str to array
            One entry for each argument that the prior was constructed with. A prior returns them
            in their original shapes. A posterior returns each one that data change with shape
            ``batch_shape`` followed by its core axes. Each is also an attribute of the pair.

        Examples
        --------
        >>> import pymc_conjugate as pmc
        >>> posterior = pmc.BetaBinomial(1, 1).update(3, n=8)
        >>> pmc.BetaBernoulli(**posterior.hyperparameters)
        BetaBernoulli(alpha=4, beta=6)
        """
        values = self._state.prior_arguments.values
        if self._state.is_proper_prior:
            return dict(values)
        return {name: getattr(self, name) for name in values}

    @abstractmethod
    def statistics(self, *data: Any, **known: Any) -> Statistics:
        """Compute the sufficient statistics of data. See `Pair.statistics`."""

    @abstractmethod
    def log_marginal(self, *data: Any, **known: Any) -> Array:
        """Compute the log marginal likelihood of data. See `Pair.log_marginal`."""


def copy_values(values: Mapping[str, Array]) -> dict[str, Array]:
    """Return read-only copies of named arrays."""
    return {name: copy_read_only(x) for name, x in values.items()}


class PairSpec(NamedTuple):
    """The declarations of a pair class.

    Attributes
    ----------
    variables : dict of str to str
        The unknowns, each with one letter per core axis.
    data_arguments : dict of str to Argument
        The arguments of ``update``: first the observed one, then the known ones.
    hyperparameters : dict of str to Hyperparameter
        The arguments of the constructor.
    block_size : int
        The number of data elements that are reduced at a time.
    properness_requirement : str
        The data that make a noninformative prior proper, for error messages.
    """

    variables: dict[str, str]
    data_arguments: dict[str, Argument]
    hyperparameters: dict[str, Hyperparameter]
    block_size: int
    properness_requirement: str

    @property
    def observed_name(self) -> str:
        """The name of the observed argument of ``update``."""
        return next(iter(self.data_arguments))

    @property
    def observed_argument(self) -> Argument:
        """The declaration of the observed argument of ``update``."""
        return self.data_arguments[self.observed_name]


def get_spec(pair_type: type[PairCore]) -> PairSpec:
    """Return the declarations of a concrete pair class."""
    return PairSpec(
        pair_type._variables,
        pair_type._data_arguments,
        pair_type._hyperparameters,
        pair_type._block_size,
        pair_type._properness_requirement,
    )


def get_limit_hyperparameters(
    pair_type: type[PairCore], name: NoninformativeName
) -> LimitHyperparameters | None:
    """Return the hyperparameters of a noninformative prior, or None if the class has none."""
    # They are not inherited, since they depend on the likelihood and on the parametrisation.
    return vars(pair_type).get(f"_{name}")


class PairInterface[P: PairCore]:
    """The package-internal view of a pair. Its methods are documented in `PairCore`.

    Attributes
    ----------
    instance : Pair
    spec : PairSpec
    state : PairState
    """

    __slots__ = ("instance", "spec", "state")

    def __init__(self, instance: P) -> None:
        self.instance, self.spec, self.state = instance, get_spec(type(instance)), instance._state

    def __reduce__(self) -> tuple[Any, ...]:
        # The domains in `spec` hold lambdas, which cannot be pickled.
        return PairInterface, (self.instance,)

    def __repr__(self) -> str:
        return f"PairInterface({self.instance!r})"

    @property
    def distribution(self) -> Any:
        """The current `ConjugateDistribution`. An improper pair raises `ImproperError`."""
        return self.instance._distribution

    def update_distribution(self, statistics: SufficientStatistics) -> Any:
        """Return `distribution` given further statistics."""
        return self.distribution.update(self.instance._convert_statistics(statistics))

    def with_state(self, state: PairState) -> PairInterface[P]:
        return PairInterface(self.instance._with_state(state))

    def is_symbolic(self) -> bool:
        return self.instance._is_symbolic()

    def require_numeric(self) -> None:
        self.instance._require_numeric()

    def require_proper(self) -> None:
        self.instance._require_proper()

    def split_into_rows(self, data: dict[str, Array]) -> dict[str, Array]:
        return self.instance._split_into_rows(data)

    def constrain_data(self, data: dict[str, Array]) -> dict[str, Array]:
        return self.instance._constrain_data(data)

    def reduce_data(self, reduction: Reduction, data: Mapping[str, Array]) -> SufficientStatistics:
        return self.instance._reduce_data(reduction, **data)

    def compute_log_marginal(self, statistics: SufficientStatistics) -> Array:
        return self.instance._compute_log_marginal(statistics)

    def build_predictive(self, known: Mapping[str, Array]) -> Marginal:
        return self.instance._build_predictive(**known)

    def draw_replicates(
        self, random: Random, size: Shape, batch_shape: Shape, known: Mapping[str, Array]
    ) -> Array:
        return self.instance._draw_replicates(random, size, batch_shape, known)

    def simulate_members(
        self,
        random: Random,
        size: Shape,
        unknowns: Sequence[Array],
        index: Any,
        known: Mapping[str, Array],
    ) -> Array:
        return self.instance._simulate_members(random, size, unknowns, index, known)
