"""Declare a pair's unknowns, or its collapsed likelihood, in a PyMC model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.raise_op import CheckAndRaise

from pymc_conjugate.arrays import Array, Shape, get_shape, is_broadcastable, is_sparse, is_symbolic
from pymc_conjugate.data.arguments import bind_arguments, broadcast_named_shapes
from pymc_conjugate.data.chunks import is_dask
from pymc_conjugate.data.coerce import to_float
from pymc_conjugate.data.groups import factorize_groups
from pymc_conjugate.data.statistics import Statistics, unite_labels
from pymc_conjugate.distributions.collapsed import make_collapsed_rv
from pymc_conjugate.distributions.declare import declare_variables
from pymc_conjugate.formulas.linear import require_density
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.pairs.coords import list_dim_axes, match_data_to_coords, reorder_to_coords
from pymc_conjugate.pairs.core import PairCore, PairInterface
from pymc_conjugate.pairs.observations import Observations
from pymc_conjugate.pairs.reading import OPTION_NAMES, bind_options, validate_data


def declare_in_model(
    pair: PairInterface, names: Sequence[str], dims: Any
) -> Array | tuple[Array, ...]:
    """Declare the unknowns in the model in context."""
    shapes = [pair.state.get_shape(core) for core in pair.spec.variables.values()]
    if not isinstance(dims, Mapping):
        shared_dims = (dims,) if isinstance(dims, str) else dims or ()
        dims = {
            n: shared_dims for n, s in zip(names, shapes, strict=True) if len(s) == len(shared_dims)
        }
        if shared_dims and not dims:
            raise ValueError(f"dims {shared_dims} match none of the shapes {shapes}")
    if unknown_names := set(dims) - set(names):
        raise ValueError(f"dims are given for {sorted(unknown_names)}, but the names are {names}")
    pair = reorder_to_coords(pair, list_dim_axes(pair, [dims.get(name) for name in names]))

    def make_variable(index: int, distribution: Any, **parameters: Array) -> Array:
        name = names[index]
        return distribution(name, **parameters, shape=shapes[index], dims=dims.get(name) or None)

    require_density(pair.distribution)
    variables = declare_variables(pair.distribution, make_variable)
    return variables if len(variables) > 1 else variables[0]


def observe_data(
    pair: PairInterface, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any], dims: Any
) -> Array:
    """Register the collapsed likelihood of data in the model in context."""
    if not (args and isinstance(args[0], Statistics)):
        arrays, _ = bind_options(pair, args, kwargs)
        pair, arrays, dims = match_data_to_coords(pair, arrays, dims)
        args, kwargs = (), {**kwargs, **arrays}
    options = {key: x for key, x in kwargs.items() if key in OPTION_NAMES}
    arguments = {key: x for key, x in kwargs.items() if key not in OPTION_NAMES}
    is_grouped = pair.state.groups is not None or options.get("groups") is not None
    if (
        (pair.state.groups is not None and not _is_numeric_posterior(pair))
        or (is_grouped and pair.state.groups is None and pair.state.batch_shape)
        or options.get("weights") is not None
        or options.get("nan_policy", "raise") != "raise"
        or any(
            isinstance(x, Statistics) or is_sparse(x) or is_dask(x)
            for x in (*args, *arguments.values())
        )
    ):
        if dims is not None:
            raise ValueError(
                f"dims={dims!r} needs an observed array, but these data give a potential"
            )
        return pm.Potential(name, pt.as_tensor(pair.instance.log_marginal(*args, **kwargs)).sum())
    if is_grouped:
        rv, observed = _build_grouped_rv(pair, args, kwargs)
        return pm.modelcontext(None).register_rv(rv, name, observed=observed, dims=dims)
    data = bind_arguments(pair.spec.data_arguments, args, arguments)
    validated = validate_data(pair, (), data)
    # Validate the current values of containers, so that invalid ones raise and do not give -inf.
    current_values = {
        k: x.get_value() if isinstance(x, SharedVariable) else x for k, x in data.items()
    }
    if is_symbolic(*data.values()):
        validate_data(pair, (), current_values)
    observed_name = pair.spec.observed_name
    known: dict[str, Any] = {
        key: x if is_symbolic(x) else np.array(x) for key, x in validated.values.items()
    }
    observed = known.pop(observed_name)
    shape = get_shape(observed)
    expected_shape = broadcast_named_shapes(
        {"hyperparameters": pair.state.batch_shape, "data": validated.shape}
    )
    leading_shape = pair.spec.data_arguments[observed_name].get_leading_shape(observed)
    if [is_broadcastable(n) for n in expected_shape] != [
        is_broadcastable(n) for n in leading_shape
    ]:
        raise ValueError(
            f"{observed_name} has shape {shape}, but the other arguments describe "
            f"observations of shape {expected_shape}"
        )
    if is_symbolic(observed):
        # PyMC takes a data container, but no expression of one.
        observed = data[observed_name]
    build_pair, hyperparameters = _split_hyperparameters(pair)
    likelihood = _PairLikelihood(build_pair, tuple(hyperparameters), tuple(known))
    parameters = [*hyperparameters.values(), *known.values()]
    rv = make_collapsed_rv(type(pair.instance).__name__, observed, parameters, likelihood)
    return pm.modelcontext(None).register_rv(rv, name, observed=observed, dims=dims)


def _build_grouped_rv(
    pair: PairInterface, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[Array, np.ndarray]:
    """Build the random variable for data with ``groups=``, and its observed value."""
    pair.require_proper()
    statistics = pair.instance.statistics(*args, **kwargs)
    data, _ = bind_options(pair, args, kwargs)
    observations = Observations.from_data(pair, data, omits_missing=False)
    codes, labels = factorize_groups(observations.values["groups"])
    known = {key: to_float(x) for key, x in observations.values.items() if key != "groups"}
    observed_name = pair.spec.observed_name
    observed = np.array(known.pop(observed_name))
    if observed.ndim > np.ndim(data[observed_name]):
        # `split_into_rows` has split one vector into rows of length 1.
        observed = observed[..., 0]
    if pair.state.groups is not None:
        groups = unite_labels(pair.state.groups, labels)
        pair = pair.with_state(pair.state.reindex_groups(groups))
        statistics, codes = statistics.reindex_groups(groups), groups.get_indexer(labels)[codes]
    build_pair, hyperparameters = _split_hyperparameters(pair)
    likelihood = _GroupedPairLikelihood(
        build_pair,
        tuple(hyperparameters),
        tuple(known),
        observed,
        statistics,
        np.broadcast_to(codes, observations.shape),
    )
    parameters = [*hyperparameters.values(), *known.values()]
    return make_collapsed_rv(
        type(pair.instance).__name__, observed, parameters, likelihood
    ), observed


def _is_numeric_posterior(pair: PairInterface) -> bool:
    return pair.state.statistics is not None and not pair.is_symbolic()


def _split_hyperparameters(pair: PairInterface) -> tuple[Callable[..., PairCore], dict[str, Array]]:
    """Return a constructor, and the keyword arguments from which it rebuilds ``pair``."""
    # Rebuilding a posterior from its hyperparameters would square the condition number.
    if _is_numeric_posterior(pair):
        return partial(_return_pair, pair.instance), {}
    return type(pair.instance), pair.instance.hyperparameters


def _drop_core_axes(pair: PairInterface, shape: Shape) -> Shape:
    return shape[: len(shape) - len(pair.spec.observed_argument.core)]


def _return_pair(pair: PairCore) -> PairCore:
    return pair


@dataclass(frozen=True)
class _PairLikelihood:
    """A collapsed likelihood that rebuilds its pair from node inputs, which PyMC may replace."""

    build_pair: Callable[..., PairCore]
    hyperparameter_names: tuple[str, ...]
    known_names: tuple[str, ...]

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return (*self.hyperparameter_names, *self.known_names)

    def _rebuild_pair(self, parameters: Sequence[Array]) -> tuple[PairInterface, dict[str, Array]]:
        count = len(self.hyperparameter_names)
        pair = self.build_pair(
            **dict(zip(self.hyperparameter_names, parameters[:count], strict=True))
        )
        return PairInterface(pair), dict(zip(self.known_names, parameters[count:], strict=True))

    def draw(self, random: Random, shape: Shape, *parameters: Array) -> Array:
        pair, known = self._rebuild_pair(parameters)
        return pair.draw_replicates(
            random, _drop_core_axes(pair, shape), pair.state.batch_shape, known
        )

    def draw_posterior_predictive(
        self, random: Random, shape: Shape, fitted: Sequence[Array], *parameters: Array
    ) -> Array:
        prior, fitted_known = self._rebuild_pair(fitted[1:])
        statistics = prior.instance.statistics(fitted[0], **fitted_known).sums
        unknowns = prior.update_distribution(statistics).draw(random, prior.state.batch_shape)
        # Constants of the likelihood, such as a known noise scale, take their current values.
        pair, known = self._rebuild_pair(parameters)
        return pair.simulate_members(random, _drop_core_axes(pair, shape), unknowns, (), known)

    def density(self, value: Array, *parameters: Array) -> Array:
        pair, known = self._rebuild_pair(parameters)
        return pair.instance.log_marginal(value, **known)


@dataclass(frozen=True, eq=False)
class _GroupedPairLikelihood(_PairLikelihood):
    """Constant grouped data. ``codes`` is each row's index into the groups of ``statistics``."""

    observed: np.ndarray
    statistics: Statistics
    codes: np.ndarray

    def draw(self, random: Random, shape: Shape, *parameters: Array) -> Array:
        return self._draw_rows(random, self._rebuild_pair(parameters)[0].distribution, parameters)

    def draw_posterior_predictive(
        self, random: Random, shape: Shape, fitted: Sequence[Array], *parameters: Array
    ) -> Array:
        prior, _ = self._rebuild_pair(fitted[1:])
        posterior = prior.update_distribution(self.statistics.sums)
        return self._draw_rows(random, posterior, parameters)

    def _draw_rows(self, random: Random, distribution: Any, parameters: Sequence[Array]) -> Array:
        pair, known = self._rebuild_pair(parameters)
        unknowns = distribution.draw(random, self.statistics.layout.shape)
        rows = pair.simulate_members(random, self.codes.shape, unknowns, self.codes, known)
        return rows.reshape(self.observed.shape)

    def density(self, value: Array, *parameters: Array) -> Array:
        logp = self._rebuild_pair(parameters)[0].compute_log_marginal(self.statistics.sums)
        if not is_symbolic(value) and np.array_equal(value, self.observed):
            return logp
        check = CheckAndRaise(ValueError, "data observed with groups= cannot be replaced")
        return check(pt.as_tensor(logp), pt.eq(value, self.observed).all())
