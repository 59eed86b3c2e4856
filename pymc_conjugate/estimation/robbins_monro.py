"""Sequential maximum likelihood by stochastic approximation.

See Robbins and Monro (1951), "A stochastic approximation method", and Bishop (2006), "Pattern
Recognition and Machine Learning", equations 2.129 to 2.135.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np

from pymc_conjugate.arrays import is_symbolic
from pymc_conjugate.data.arguments import Argument
from pymc_conjugate.data.coerce import as_float, to_float, unwrap_container
from pymc_conjugate.data.domains import REAL, require_condition
from pymc_conjugate.data.labels import Labels, align_arguments
from pymc_conjugate.data.statistics import copy_read_only
from pymc_conjugate.estimation.score import Arrays, Evaluation, Score

_MIN_DIAGNOSTIC_COUNT = 20
# The mean score is zero at the maximum. A larger z-score than this indicates non-convergence.
_MAX_SCORE_Z = 5.0


class _State(NamedTuple):
    """The estimate, and diagnostic sums that weight step ``n`` by ``n`` to discount the start."""

    n: int
    position: np.ndarray
    estimate: Arrays
    backtrack_weight: float = 0.0
    score_sum: Any = 0.0
    squared_score_sum: Any = 0.0


class RobbinsMonro:
    """An online maximum-likelihood estimator that uses each observation once and stores none.

    Observation ``N`` moves the estimate along the gradient of its log likelihood:
    ``theta += a[N] * d log p(x[N] | theta) / d theta``. A step is halved while it would decrease
    that likelihood, or cover more than half the distance to the boundary of the parameters' domain.
    `update` warns if that happens often, or if the steps are too small to have reached the maximum.

    Parameters
    ----------
    likelihood : callable
        Takes the parameters and any known arguments as keywords, and returns the unnamed
        distribution of one observation, as ``pm.Normal.dist`` does.
    start : dict
        The initial value of each parameter, of any shape.
    step : float, array, dict or callable
        A value ``c`` gives ``a[N] = c / N``; the optimum is the inverse Fisher information of one
        observation. A dict has one value per parameter: a scalar, an array of the parameter's
        shape or, for a vector of length ``k``, a ``(k, k)`` matrix. A callable returns ``a[N]``
        itself, given ``N`` and the current values of the parameters in its signature.
    transforms : dict, optional
        PyMC transforms, by parameter. Steps and scores are then in the transformed space. A
        simplex needs one.

    Examples
    --------
    >>> import pymc as pm, pymc_conjugate as pmc
    >>> mean = pmc.RobbinsMonro(lambda mu: pm.Normal.dist(mu, 2), {"mu": 0}, step=2**2)
    >>> mean.update([3.0, 5.0]).update(10.0)
    RobbinsMonro(mu=6, n=3)
    """

    def __init__(
        self,
        likelihood: Callable[..., Any],
        start: Mapping[str, Any],
        *,
        step: Any,
        transforms: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(start, Mapping) or not start or is_symbolic(*start.values()):
            raise TypeError(
                f'start must be a dict of numeric values, such as {{"mu": 0.0}}, but is {start!r}'
            )
        if unknown_names := sorted(set(transforms or ()) - set(start)):
            raise ValueError(f"transforms has the keys {unknown_names}, which start lacks")
        values = {
            name: copy_read_only(np.asarray(REAL.validate(name, as_float(name, x))))
            for name, x in start.items()
        }
        self._score = Score(likelihood, values, transforms or {})
        self._state = _State(0, self._score.start, values)
        self._labels: Labels = {}
        self._schedule = step if callable(step) else None
        if self._schedule:
            self._schedule_parameters = list(inspect.signature(step).parameters)[1:]
        else:
            self._gain_constants = self._validate_gains(step)

    @property
    def n(self) -> int:
        """The number of observations used so far."""
        return self._state.n

    @property
    def estimate(self) -> Arrays:
        """The current value of each parameter: a read-only array with its shape in ``start``."""
        return {name: copy_read_only(x) for name, x in self._state.estimate.items()}

    def update(self, data: Any, /, *, nan_policy: str = "raise", **known: Any) -> Self:
        """Take one step for each observation, in order.

        Parameters
        ----------
        data : array_like
            One observation, or ``n`` observations with shape ``(n, *observation_shape)``.
        nan_policy : {"raise", "omit"}, default "raise"
            Whether an observation with a missing value raises `ValueError` or is omitted.
        **known : array_like
            The other arguments of ``likelihood``. Each is a scalar or has one row per observation.

        Returns
        -------
        RobbinsMonro
            A new estimator. This one is unchanged.

        Warns
        -----
        RuntimeWarning
            If the estimate has not converged.
        """
        updated = copy(self)
        for state in updated._iterate_states(data, known, nan_policy):
            updated._state = state
        updated._warn_if_not_converged()
        return updated

    def path(self, data: Any, /, *, nan_policy: str = "raise", **known: Any) -> Arrays:
        """Compute the estimate after each observation, without changing this estimator.

        Parameters
        ----------
        data : array_like
            One observation, or ``n`` observations with shape ``(n, *observation_shape)``.
        nan_policy : {"raise", "omit"}, default "raise"
            Whether an observation with a missing value raises `ValueError` or is omitted.
        **known : array_like
            The other arguments of ``likelihood``. Each is a scalar or has one row per observation.

        Returns
        -------
        dict of str to ndarray
            For each parameter, an array of shape ``(n, *parameter_shape)``. Omitted observations
            have no row.

        Warns
        -----
        RuntimeWarning
            If the estimate has not converged.

        Examples
        --------
        >>> import pymc as pm, pymc_conjugate as pmc
        >>> mean = pmc.RobbinsMonro(lambda mu: pm.Normal.dist(mu, 2), {"mu": 0}, step=2**2)
        >>> mean.path([3.0, 5.0, 10.0])["mu"]
        array([3., 4., 6.])
        """
        updated = copy(self)
        paths: dict[str, list[np.ndarray]] = {name: [] for name in self._state.estimate}
        for state in updated._iterate_states(data, known, nan_policy):
            updated._state = state
            for name, x in state.estimate.items():
                paths[name].append(x)
        updated._warn_if_not_converged()
        return {name: np.reshape(paths[name], (-1, *x.shape)) for name, x in self.estimate.items()}

    def _validate_gains(self, step: Any) -> Arrays:
        shapes = self._score.shapes
        steps = step if isinstance(step, Mapping) else dict.fromkeys(shapes, step)
        if steps.keys() != shapes.keys():
            raise ValueError(f"step must be given for {list(shapes)}, but is for {list(steps)}")
        gains = {name: as_float("step", x) for name, x in steps.items()}
        for name, gain in gains.items():
            is_matrix = len(shapes[name]) == 1 and gain.shape == shapes[name] * 2
            if not is_matrix and gain.shape not in ((), shapes[name]):
                raise ValueError(
                    f"step for {name} must be a scalar or have shape {shapes[name]}, "
                    f"but has shape {gain.shape}"
                )
            eigenvalues = np.linalg.eigvalsh(gain + gain.T) if is_matrix else gain
            if not np.all((eigenvalues > 0) & (eigenvalues < np.inf)):
                raise ValueError(f"step for {name} must be positive and finite, but is {gain}")
        return {name: np.asarray(gain) for name, gain in gains.items()}

    def _compute_step(self, state: _State, score: np.ndarray) -> np.ndarray:
        n, parts = state.n + 1, []
        if self._schedule:
            arguments = {
                name: x for name, x in state.estimate.items() if name in self._schedule_parameters
            }
            gains = self._validate_gains(self._schedule(n, **arguments))
        else:
            gains = {name: gain / n for name, gain in self._gain_constants.items()}
        for name, shape in self._score.shapes.items():
            gain, gradient = gains[name], score[self._score.slices[name]]
            parts.append(gain @ gradient if gain.ndim > len(shape) else gain.ravel() * gradient)
        return np.concatenate(parts)

    def _iterate_states(
        self, data: Any, known: Mapping[str, Any], nan_policy: str
    ) -> Iterator[_State]:
        row_indices, columns = self._read_rows(data, known, nan_policy)
        if not len(row_indices):
            return
        evaluate = self._score.get_evaluator(
            _get_first_row(dict(zip(known, columns[1:], strict=True)))
        )
        state = self._state
        for row_index in row_indices:
            row = [x[row_index, ...] for x in columns]
            with np.errstate(all="ignore"):
                current = evaluate(state.position, *row)
                if not _is_finite(current):
                    raise ValueError(
                        f"observation {row_index} has no finite log likelihood and score at "
                        f"{_format_estimate(state.estimate)}: it is outside the support, or the "
                        "parameters are outside their domain"
                    )
                state = self._backtrack(state, current, lambda x, row=row: evaluate(x, *row))
            yield state

    def _backtrack(
        self, state: _State, current: Evaluation, evaluate: Callable[..., Evaluation]
    ) -> _State:
        n, step = state.n + 1, self._compute_step(state, current.score)
        if not np.isfinite(step).all():
            raise ValueError(
                f"step {n} overflows at {_format_estimate(state.estimate)}; use smaller steps"
            )
        min_logp, has_backtracked = current.logp - 1e-10 * (1.0 + abs(current.logp)), False
        # The loop ends at the latest when the step is too small to change the position.
        while not (
            _is_finite(proposed := evaluate(state.position + step))
            and proposed.logp >= min_logp
            and evaluate(state.position + 2.0 * step).logp > -np.inf
        ):
            step, has_backtracked = step / 2.0, True
        return _State(
            n,
            state.position + step,
            proposed.parameters,
            state.backtrack_weight + n * has_backtracked,
            state.score_sum + n * current.score,
            state.squared_score_sum + (n * current.score) ** 2,
        )

    def _warn_if_not_converged(self) -> None:
        state = self._state
        if state.n < _MIN_DIAGNOSTIC_COUNT:
            return
        is_drifting = abs(state.score_sum) > _MAX_SCORE_Z * np.sqrt(state.squared_score_sum)
        if state.backtrack_weight > 0.25 * state.n**2 / 2:
            cause = (
                "its steps keep overshooting or leaving the parameters' domain; use smaller "
                "steps, or transforms for constrained parameters"
            )
        elif names := [
            name
            for name, coordinates in self._score.slices.items()
            if is_drifting[coordinates].any()
        ]:
            cause = (
                f"the score of {', '.join(names)} has a nonzero mean; use larger steps, or shuffle "
                "the data if they are sorted or drift"
            )
        else:
            return
        warnings.warn(f"the estimate has not converged: {cause}", RuntimeWarning, stacklevel=3)

    def _read_rows(
        self, data: Any, known: Mapping[str, Any], nan_policy: str
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """The indices of the rows to use, and the data and each known argument with a row axis."""
        if nan_policy not in ("raise", "omit"):
            raise ValueError(f'nan_policy must be "raise" or "omit", but is {nan_policy!r}')
        arguments = {"the data": data, **known}
        values, self._labels = _align_columns(arguments, self._labels)
        y = values.pop("the data")
        if y.shape == (0,):
            return np.arange(0), []
        if not y.ndim or (not known and y.shape == self._score.get_observation_type({})[0]):
            y, values = y[None], {name: x[None] for name, x in values.items()}
        for name, x in values.items():
            if x.ndim and len(x) != len(y):
                raise ValueError(f"{name} has {len(x)} rows, but the data have {len(y)}")
            values[name] = x if x.ndim else np.broadcast_to(x, len(y))
        shape, dtype = self._score.get_observation_type(_get_first_row(values))
        y = y[:, 0] if y.shape[1:] == (1,) and not shape else y
        if y.shape[1:] != shape:
            raise ValueError(f"one observation has shape {shape}, but the data have {y.shape}")
        is_complete = np.ones(len(y), dtype=bool)
        for name, x in zip(arguments, [y, *values.values()], strict=True):
            omitted = np.isnan(x) & (nan_policy == "omit")
            require_condition(name, x, np.isfinite(x) | omitted, "finite")
            is_complete &= ~omitted.any(axis=tuple(range(1, x.ndim)))
        y = np.nan_to_num(y)
        if not dtype.startswith("float"):
            require_condition("the data", y, y == np.floor(y), "integers")
        return np.flatnonzero(is_complete), [y.astype(dtype), *values.values()]

    def __repr__(self) -> str:
        return f"RobbinsMonro({_format_estimate(self._state.estimate)}, n={self.n})"


def _align_columns(arguments: Mapping[str, Any], labels: Labels) -> tuple[Arrays, Labels]:
    """Arrays with named columns in the order of ``labels``. Integer dtypes stay, for indexing."""
    shapes = {name: unwrap_container(name, x).shape for name, x in arguments.items()}
    if is_symbolic(*arguments.values()):
        raise TypeError(
            "RobbinsMonro needs numeric arrays, but data or a known argument is a tensor"
        )
    letters = {name: chr(ord("a") + i) for i, name in enumerate(sorted(arguments))}
    declared = {name: Argument(REAL, letters[name] * (len(x) == 2)) for name, x in shapes.items()}
    sizes = {letters[name]: x[1] for name, x in shapes.items() if len(x) == 2}
    values, labels, *_ = align_arguments(declared, arguments, labels, sizes, ())

    def convert_dtype(x: Any) -> np.ndarray:
        is_integer = type(x) is np.ndarray and x.dtype.kind in "iu"
        return x.astype("int64") if is_integer else np.asarray(to_float(x))

    return {name: convert_dtype(x) for name, x in values.items()}, labels


def _get_first_row(known: Arrays) -> Arrays:
    return {
        name: x[0, ...] if len(x) else np.zeros(x.shape[1:], x.dtype) for name, x in known.items()
    }


def _is_finite(evaluation: Evaluation) -> bool:
    return bool(np.isfinite(evaluation.logp) and np.isfinite(evaluation.score).all())


def _format_estimate(estimate: Arrays) -> str:
    style: Any = {"float_kind": "{:.6g}".format}
    formatted = (
        np.array2string(np.asarray(x), formatter=style, threshold=16) for x in estimate.values()
    )
    return ", ".join(f"{name}={x}" for name, x in zip(estimate, formatted, strict=True))
