"""The public methods that all conjugate pairs share."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from pymc_conjugate.arrays import Array, Shape, get_namespace, is_symbolic
from pymc_conjugate.data.arguments import Argument, Checked, bind_arguments, validate_arguments
from pymc_conjugate.data.dims import BATCH, has_dims, list_batch_axes
from pymc_conjugate.data.domains import ANY, replace_nan_logp
from pymc_conjugate.data.labels import align_arguments, drop_default_indexes
from pymc_conjugate.data.statistics import Statistics, unite_labels
from pymc_conjugate.display.closed_form import ClosedForm
from pymc_conjugate.display.variables import VariableView
from pymc_conjugate.errors import ImproperError
from pymc_conjugate.formulas.dependence_structure import DependenceStructure, build_batch_dependence
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.reduction import IDENTITY_REDUCTION
from pymc_conjugate.memory import require_memory
from pymc_conjugate.pairs import batches, in_models, noninformative, reading, storage
from pymc_conjugate.pairs.core import PairCore, PairInterface, copy_values
from pymc_conjugate.pairs.path import Path, compute_posterior_path, require_discount
from pymc_conjugate.pairs.predictive import DRAW_WORKING_COPIES, Predictive
from pymc_conjugate.pairs.state import GROUP_DIM, PairState


class Pair(PairCore, ClosedForm):
    """A conjugate prior together with its likelihood.

    A pair is immutable, and its hyperparameters are attributes. Numeric arguments give NumPy
    results with no compilation, and tensors give a differentiable PyTensor graph. The leading axes
    of the hyperparameters form a batch of independent priors. Data broadcast against that batch as
    ``observed=`` does in PyMC: extra leading axes are repeated observations.

    A posterior stores its initial prior and the sufficient statistics of all data since, so
    updating in many steps is as accurate as updating once.

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> prior = pmc.BetaBinomial(alpha=[1, 2], beta=1)
    >>> posterior = prior.update([[3, 1], [2, 0]], n=5)
    >>> posterior, posterior.batch_shape
    (BetaBinomial(alpha=[6., 3.], beta=[ 6., 10.]), (2,))
    """

    @classmethod
    def flat(cls, *, batch_shape: int | Shape = (), **given: Any) -> Self:
        """Construct the prior whose density is constant in the unknowns of this class.

        An improper prior has no marginal likelihood. Any use but updating raises `ImproperError`
        until data make it proper: see `is_proper`.

        Parameters
        ----------
        batch_shape : int or tuple of int, optional
            The shape of a batch of such priors.
        **given
            The known constants of the likelihood, as the constructor takes them. Also ``p``, ``d``
            or ``k``, for an axis of the unknowns that the constants do not determine: its length
            or its labels.

        Returns
        -------
        Pair
            A prior of this class.

        Raises
        ------
        NotImplementedError
            If the conjugate family of this class does not contain the prior.

        Examples
        --------
        >>> import pymc_conjugate as pmc
        >>> pmc.NormalNormal.flat(noise_sigma=2).update([1.0, 2.0, 3.0, 6.0])
        NormalNormal(mu=3, sigma=1, noise_sigma=2)
        """
        return noninformative.construct_prior(cls, "flat", batch_shape, given)

    @classmethod
    def jeffreys(cls, *, batch_shape: int | Shape = (), **given: Any) -> Self:
        """Construct the Jeffreys prior: the square root of the Fisher information's determinant.

        If both the mean and the noise are unknown, this is the independence Jeffreys prior: the
        product of the prior for each alone. Its credible intervals are the classical confidence
        intervals. An improper prior behaves as described under `flat`.

        Parameters
        ----------
        batch_shape : int or tuple of int, optional
            The shape of a batch of such priors.
        **given
            The known constants of the likelihood and the axes of the unknowns, as in `flat`.

        Returns
        -------
        Pair
            A prior of this class.

        Raises
        ------
        NotImplementedError
            If the conjugate family of this class does not contain the prior.

        Examples
        --------
        >>> import pymc_conjugate as pmc
        >>> pmc.NormalGamma.jeffreys().update([1.0, 2.0, 6.0])
        NormalGamma(mu=3, kappa=3, alpha=1, beta=7)
        """
        return noninformative.construct_prior(cls, "jeffreys", batch_shape, given)

    def statistics(self, *data: Any, **known: Any) -> Statistics:
        """Compute the sufficient statistics of data.

        Parameters
        ----------
        *data, **known
            The arguments of `update`, except ``discount``.

        Returns
        -------
        Statistics
            One set for each batch member or group. They exclude the pair's earlier data and merge
            with ``+``. `update`, `log_marginal` and `observe` accept them in place of data.

        Examples
        --------
        >>> import pymc_conjugate as pmc
        >>> prior = pmc.GammaPoisson(2, 1)
        >>> prior.update(prior.statistics([3, 0]) + prior.statistics([4]))
        GammaPoisson(alpha=9, beta=4)
        """
        return self._compute_statistics(data, known)

    def _compute_statistics(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Statistics:
        if not self._state.batch_shape:
            metadata = self._state.metadata
            row = reading.read_single_observation(self._data_arguments, metadata, args, kwargs)
            if row is not None:
                row = self._constrain_data(row)
                return Statistics(metadata, self._reduce_data(IDENTITY_REDUCTION, **row))
        elif "groups" in kwargs:
            single = reading.reduce_single_grouped_observation(PairInterface(self), args, kwargs)
            if single is not None:
                return single
        return reading.compute_statistics(PairInterface(self), args, kwargs)

    def update(self, *data: Any, discount: float | None = None, **known: Any) -> Self:
        """Compute the posterior given data.

        Parameters
        ----------
        *data, **known : array_like or tensor
            The data arguments that the class documents, or one `Statistics` object. Their leading
            axes broadcast against ``batch_shape``, and extra leading axes are repeated
            observations.
        groups : array_like of labels, optional
            The group of each observation, or a data frame whose rows become tuple labels. A single
            prior gives one batch member per label or category, and a new label starts from the
            prior. A batch of priors keeps its members, and each label must be one of theirs.
        weights : array_like, optional
            The non-negative frequency weight of each observation.
        discount : float from 0 to 1, optional
            The factor by which the weights of all earlier data are multiplied. The initial prior
            is not discounted.
        nan_policy : {"raise", "omit"}, default "raise"
            Whether an observation with a missing value raises `ValueError` or is omitted.
        progressbar : bool, default True
            Whether to show a progress bar for Dask collections.

        Returns
        -------
        Pair
            The posterior, of the same class. This pair is unchanged.

        Examples
        --------
        >>> import pymc_conjugate as pmc
        >>> pmc.BetaBinomial(1, 1).update([2, 5], n=10)
        BetaBinomial(alpha=8, beta=14)
        >>> pmc.BetaBernoulli(1, 1).update([1, 0, 1], groups=["a", "b", "a"])
        BetaBernoulli(alpha=[3., 1.], beta=[1., 2.])
        """
        new, state = self._compute_statistics(data, known), self._state
        previous, ungrouped = state.statistics, state.ungrouped_statistics
        if state.improper_name is not None and is_symbolic(new.sums):
            raise TypeError(
                "an improper prior needs numeric data to determine whether its posterior is "
                "proper, but the data hold tensors"
            )
        if discount is not None:
            factor = require_discount(discount)
            previous, ungrouped = (x and x.scaled(factor) for x in (previous, ungrouped))
        if previous is None:
            return self._with_state(state.with_statistics(new))
        if new.layout.groups is not None and previous.layout.groups is None:
            return self._with_state(state.with_statistics(new, previous))
        return self._with_state(state.with_statistics(previous + new, ungrouped))

    def path(self, *data: Any, discount: float = 1.0, **known: Any) -> Path[Self]:
        """Compute the posterior after each row of a sequence, and each row's predictive density.

        Parameters
        ----------
        *data, **known : array_like
            The arguments of `update`, except ``groups``. The first axis, of length ``T``, indexes
            the rows.
        discount : float from 0 to 1, default 1
            The factor by which the weights of all earlier data are multiplied before each row.

        Returns
        -------
        Path
            The posteriors and the log densities, both of shape ``(T, *batch_shape)``, and the
            last posterior.

        Examples
        --------
        >>> import numpy as np, pymc_conjugate as pmc
        >>> path = pmc.BetaBernoulli(1, 1).path([1, 1, 0])
        >>> path.posteriors.alpha, np.exp(path.logp).round(2)
        (array([2., 3., 3.]), array([0.5 , 0.67, 0.25]))
        """
        return compute_posterior_path(PairInterface(self), data, known, require_discount(discount))

    def sel(self, groups: Any, *, axis: int | None = None) -> Self:
        """Select batch members by label.

        Parameters
        ----------
        groups : label, array_like of labels, or slice of labels
            The labels, in any order. A slice includes both ends. The labels of an axis that has
            none are its positions.
        axis : int, optional
            The batch axis. The default is the first one with labels.

        Returns
        -------
        Pair
            A batch in which the shape of ``groups`` replaces that axis. It keeps the labels,
            unless they repeat or are a data frame's columns: those select one member per row.

        Raises
        ------
        KeyError
            If a label is not on the axis.
        ValueError
            If the pair has no batch.

        Examples
        --------
        >>> import pymc_conjugate as pmc
        >>> pmc.BetaBernoulli(1, 1).update([1, 0, 1], groups=["a", "b", "a"]).sel("a")
        BetaBernoulli(alpha=3, beta=1)
        """
        return batches.select_labels(PairInterface(self), groups, axis)

    def __getitem__(self, index: Any) -> Self:
        """Select batch members by position, with their labels unless those would repeat.

        Parameters
        ----------
        index : int, slice, array of int or bool, or tuple of those
            One index for each leading batch axis, of which at most one is an array.

        Returns
        -------
        Pair
            The selected members.

        Examples
        --------
        >>> import pymc_conjugate as pmc
        >>> pmc.BetaBernoulli([1, 2, 3], 1)[1:]
        BetaBernoulli(alpha=[2., 3.], beta=1)
        """
        if not self.batch_shape:
            raise TypeError(f"this {type(self).__name__} has no batch to index")
        return batches.index_batch(PairInterface(self), index).instance

    def save(self, path: str | PathLike[str]) -> None:
        """Write the pair to a JSON file, which `pymc_conjugate.load` reads.

        Parameters
        ----------
        path : str or path-like
            The output file. It is replaced atomically, so a failure leaves an existing file
            unchanged.

        Raises
        ------
        TypeError
            If the pair holds tensors, or labels of a type that cannot be stored.
        ValueError
            If the file could not be loaded again.
        """
        storage.save_pair(PairInterface(self), path)

    def log_marginal(self, *data: Any, **known: Any) -> Array:
        """Compute the log marginal likelihood: the density of data, integrated over the unknowns.

        It includes every normalising constant, so it equals the log evidence of the same model
        written in PyMC.

        Parameters
        ----------
        *data, **known
            The arguments of `update`, except ``discount``.

        Returns
        -------
        float, ndarray or tensor, of shape ``batch_shape``
            With groups, there is one value for each of the `groups` of the updated pair. Tensors
            with invalid values give ``-inf``.

        Examples
        --------
        >>> import numpy as np, pymc_conjugate as pmc
        >>> print(np.exp(pmc.BetaBinomial(1, 1).log_marginal(2, n=4)).round(6))
        0.2
        """
        self._require_proper()
        new = self._compute_statistics(data, known)
        if (groups := self._state.groups) is None:
            return self._compute_log_marginal(new.sums)
        groups = unite_labels(groups, new.groups)
        reindexed = self._with_state(self._state.reindex_groups(groups))
        return reindexed._compute_log_marginal(new.reindex_groups(groups).sums)

    def logp(self, *values: Any) -> Array:
        """Compute the joint log density of the unknowns.

        Parameters
        ----------
        *values : array_like or tensor
            One value for each unknown, in the order of `to_pymc`. The leading axes broadcast
            against ``batch_shape``.

        Returns
        -------
        float, ndarray or tensor
            The log density over the broadcast leading axes, or ``-inf`` outside the support.

        Examples
        --------
        >>> import numpy as np, pymc_conjugate as pmc
        >>> np.exp(pmc.BetaBinomial(2, 1).logp([0.25, 0.5, 2.0]))
        array([0.5, 1. , 0. ])
        """
        self._require_one_per_variable(values)
        declared = {name: Argument(ANY, core) for name, core in self._variables.items()}
        named_values = dict(zip(self._variables, values, strict=True))
        points = list(self._validate_arguments(declared, named_values).values.values())
        with np.errstate(invalid="ignore", divide="ignore"):
            logp = replace_nan_logp(self._distribution.logp(*points))
            if self._support is not None:
                logp = get_namespace(logp).where(self._support.contains(points[-1]), logp, -np.inf)
        return logp[()]

    def predictive(self, *values: Any, **known: Any) -> Predictive:
        """Construct the predictive distribution of new data.

        Parameters
        ----------
        *values, **known : array_like or tensor
            The data arguments of `update` after the first, such as ``n`` or ``X``. The leading
            axes broadcast against ``batch_shape``.

        Returns
        -------
        Predictive
            The distribution of one observation for each element of the broadcast leading axes.

        Examples
        --------
        >>> import pymc_conjugate as pmc
        >>> pmc.BetaBinomial(1, 1).update(3, n=8).predictive(n=[10, 20]).mean
        array([4., 8.])
        """
        self._require_proper()
        declared = self._get_known_arguments()
        arguments = bind_arguments(declared, values, known)
        validated = self._validate_arguments(declared, arguments)
        validated = validated._replace(values=copy_values(validated.values))
        labelled_arguments = {
            name: x if is_symbolic(x) else x.copy(deep=True)
            for name, x in arguments.items()
            if has_dims(x) or isinstance(x, pd.Series | pd.DataFrame | xr.Dataset)
        }
        return Predictive(PairInterface(self), validated, labelled_arguments)

    def _validate_arguments(
        self, declared: Mapping[str, Argument], arguments: Mapping[str, Any]
    ) -> Checked:
        """Align ``arguments`` with the pair's labels, and validate their shapes and domains."""
        state, metadata = self._state, self._state.metadata
        aligned = align_arguments(
            declared, arguments, metadata.labels, state.sizes, state.batch_shape, dims=metadata.dims
        )
        return validate_arguments(declared, aligned.values, state.sizes)

    def _require_one_per_variable(self, arguments: Sequence[Any]) -> None:
        if len(arguments) != len(self._variables):
            raise TypeError(
                f"expected one argument for each of {', '.join(self._variables)}, "
                f"but got {len(arguments)}"
            )

    @property
    def marginals(self) -> dict[str, Marginal]:
        """The exact marginal distribution of each unknown.

        Returns
        -------
        dict of str to Marginal
            By the name of the unknown. Each has shape ``batch_shape`` followed by the core axes of
            the unknown.
        """
        return dict(self._marginals)

    @cached_property
    def _marginals(self) -> dict[str, Marginal]:
        self._require_numeric()
        marginals = self._distribution.marginals()
        return {
            name: marginal.broadcast(self._state.get_shape(core))
            for (name, core), marginal in zip(self._variables.items(), marginals, strict=True)
        }

    def _get_dependence(self, name: str) -> DependenceStructure:
        core_ndim = len(self._variables[name])
        return build_batch_dependence(self.marginals[name], core_ndim, is_simplex=False)

    def _view_prior(self, name: str) -> VariableView:
        state = self._state
        if state.improper_name is not None:
            raise ImproperError(
                f"prior=True needs a proper prior, but this pair started from "
                f"{type(self).__name__}.{state.improper_name}()"
            )
        prior = PairState(state.prior_arguments, state.prior_metadata, state.batch_shape)
        return self._with_state(prior)._view_variable(name)

    def _draw_arrays(self, rng: np.random.Generator, size: int) -> dict[str, np.ndarray]:
        self._require_numeric()
        element_count = sum(math.prod(self._state.get_shape(x)) for x in self._variables.values())
        require_memory(
            f"{size:,} draws of {element_count:,} values", DRAW_WORKING_COPIES, size, element_count
        )
        draws = self._distribution.draw(Random(rng), (size, *self.batch_shape))
        return dict(zip(self._variables, draws, strict=True))

    def _to_dataset(
        self, arrays: Mapping[str, np.ndarray], sample_dims: Sequence[str]
    ) -> xr.Dataset:
        from arviz_base import dict_to_dataset

        labels, rank = drop_default_indexes(self._state.metadata.labels), len(self.batch_shape)
        batch: list[tuple[str | None, Any]] = [(None, labels.get(k)) for k in list_batch_axes(rank)]
        if BATCH in labels:
            batch[-1] = (BATCH, labels[BATCH])
        if self._state.groups is not None:
            batch[0] = (GROUP_DIM, self._state.groups)
        elif rank > len(self._state.prior_arguments.shape):
            is_group = GROUP_DIM in self._state.metadata.dims and rank == 1
            batch[0] = (GROUP_DIM if is_group else "member", batch[0][1])
        dims: dict[Any, Any] = {}
        coords = {}
        for name in arrays:
            axes = [*batch, *((None, labels.get(letter)) for letter in self._variables[name])]
            dims[name] = [dim or f"{name}_dim_{i}" for i, (dim, _) in enumerate(axes)]
            for dim, (_, index) in zip(dims[name], axes, strict=True):
                if index is not None:
                    coords[dim] = index.to_flat_index().to_numpy()
        return dict_to_dataset(
            dict(arrays), sample_dims=list(sample_dims), dims=dims, coords=coords
        ).drop_attrs()

    def to_pymc(self, *names: str, dims: Any = None) -> Array | tuple[Array, ...]:
        """Declare the unknowns, with their joint distribution, in the model in context.

        Parameters
        ----------
        *names : str, optional
            One variable name for each unknown. The default is the names of the unknowns.
        dims : str, tuple of str, or dict from name to dims, optional
            A string or tuple applies to every variable with that many axes. Labelled groups,
            batch members and columns are put in the order of the model's coords.

        Returns
        -------
        TensorVariable or tuple of TensorVariable
            The random variable, or a tuple if the pair has two unknowns. Each has shape
            ``batch_shape`` followed by the core axes of the unknown.

        Examples
        --------
        >>> import pymc as pm, pymc_conjugate as pmc
        >>> with pm.Model() as model:
        ...     mu, tau = pmc.NormalGamma(0, 1, 2, 1).update([1.0, 3.0]).to_pymc()
        >>> sorted(model.named_vars)
        ['mu', 'tau']
        """
        names = names or tuple(self._variables)
        self._require_one_per_variable(names)
        return in_models.declare_in_model(PairInterface(self), names, dims)

    def observe(self, name: str, *data: Any, dims: Any = None, **known: Any) -> Array:
        """Add data to the model in context, with the unknowns of this pair integrated out.

        With constant data, the cost of the log density does not depend on their size. As in the
        uncollapsed model, ``pm.sample_posterior_predictive`` draws the unknowns given the fitted
        data, and ``pm.sample_prior_predictive`` and ``pm.draw`` draw them from this pair.

        Parameters
        ----------
        name : str
            The name of the new variable.
        *data, **known
            The arguments of `update`, except ``discount``.
        dims : str or tuple of str, optional
            The model dimensions of the observed array.

        Returns
        -------
        TensorVariable
            An observed variable whose log density is the sum of `log_marginal`. With statistics,
            weights, omitted values, sparse matrices or Dask collections there is no array to
            simulate, and the result is a potential with the same log density.

        Examples
        --------
        >>> import pymc as pm, pymc_conjugate as pmc
        >>> with pm.Model() as model:
        ...     beta = pm.Exponential("beta", 1)
        ...     counts = pmc.GammaPoisson(2, beta).observe("counts", [3, 0, 4])
        >>> model.free_RVs, model.observed_RVs
        ([beta], [counts])
        """
        return in_models.observe_data(PairInterface(self), name, data, known, dims)

    def __repr__(self) -> str:
        improper_name = self._state.improper_name
        if improper_name is not None and not np.all(self.is_proper):
            detail = f" for {np.sum(~self.is_proper):,} members" if self.batch_shape else ""
            return f"<{type(self).__name__}.{improper_name}(), still improper{detail}>"
        arguments = (f"{name}={_format_value(x)}" for name, x in self.hyperparameters.items())
        return f"{type(self).__name__}({', '.join(arguments)})"


def _format_value(x: Array) -> str:
    if is_symbolic(x):
        return str(x)
    if not np.ndim(x):
        return f"{x:.6g}"
    return " ".join(np.array2string(x, precision=4, threshold=16, separator=", ").split())


def load(path: str | PathLike[str]) -> Pair:
    """Read a pair from a JSON file that `Pair.save` wrote. No code in the file is executed.

    Parameters
    ----------
    path : str or path-like
        The input file. For a subclass of `ExponentialFamily`, define the class first.

    Returns
    -------
    Pair
        A pair with the saved class, prior, statistics and labels.

    Raises
    ------
    ValueError
        If the file is not a valid saved pair, or has an unsupported format version.

    Examples
    --------
    >>> import pathlib, tempfile, pymc_conjugate as pmc
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "coin.json")
    ...     pmc.BetaBinomial(1, 1).update(3, n=8).save(path)
    ...     pmc.load(path)
    BetaBinomial(alpha=4, beta=6)
    """
    return storage.load_pair(path, Pair)  # type: ignore[type-abstract]
