"""Normal scores: draws transformed by the exact cdf, then by the normal quantile function.

If the sampler is correct, the scores are standard normal however skewed or heavy-tailed the
posterior is, so the same checks apply to every family. The transform is increasing, so it preserves
the sign of an error. Discrete draws use the randomised quantile residuals of Dunn and Smyth (1996).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import scipy

from pymc_conjugate.blocks.normal_scores import (
    MAX_SCORE,
    clip_scores,
    compute_continuous_scores,
    convert_levels_to_scores,
    get_boundary_gaps,
)
from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.formulas.marginal import Marginal

NOT_FINITE = "has NaN or infinite draws"
OUTSIDE_SUPPORT = "has draws outside its support"
FROZEN_CHAIN = "has a frozen chain"

_BATCH_ELEMENTS = 1 << 17
# Scores are interpolated, to within this error, if there are many more draws than knots.
_KNOT_COUNT, _MAX_INTERPOLATION_ERROR, _MIN_INTERPOLATION_SIZE = 256, 1e-4, 200_000
# A correct Metropolis chain can reject several proposals in a row.
_MIN_FROZEN_DRAWS = 50


@dataclass(frozen=True, eq=False)
class Scores:
    """The normal scores of some components.

    Attributes
    ----------
    values : array of shape (component, chain, draw)
    reference_size : array of shape (component,)
        The number of exact draws from which the cdf was estimated; infinite for a closed form.
    defects : array of str, of shape (component,)
        A defect that fails the component without a statistical test, or an empty string.
    """

    values: np.ndarray
    reference_size: np.ndarray
    defects: np.ndarray

    @classmethod
    def from_values(cls, values: np.ndarray, reference_size: float | np.ndarray = np.inf) -> Scores:
        """Wrap the scores of continuous variables that are known to lie in their support."""
        sizes = np.broadcast_to(reference_size, len(values))
        frozen = has_frozen_chain(values)
        # Distinct draws in an extreme tail are clipped to the same score.
        frozen[frozen] = np.abs(values[frozen]).max(axis=(1, 2)) < MAX_SCORE
        return cls(values, sizes, np.where(frozen, FROZEN_CHAIN, ""))


def split_components(values: np.ndarray) -> Iterator[slice]:
    """Split the first axis into slices that are small enough to stay in the CPU cache."""
    return iterate_chunks(len(values), _BATCH_ELEMENTS // max(values[:1].size, 1))


def transpose_to_components(draws: np.ndarray) -> np.ndarray:
    """Transpose ``(chain, draw, ...)`` to a contiguous ``(component, chain, draw)`` or a view."""
    flat = draws.reshape(draws.shape[0] * draws.shape[1], -1)
    if flat.T.flags.c_contiguous:
        return flat.T.reshape(-1, *draws.shape[:2])
    values = np.empty(flat.shape[::-1], flat.dtype)
    for rows in iterate_chunks(len(flat), 64):  # Three times as fast as one large transpose.
        values[:, rows] = flat[rows].T
    return values.reshape(-1, *draws.shape[:2])


def has_frozen_chain(values: np.ndarray) -> np.ndarray:
    """Return, per component, whether some chain is constant after the first tenth of its draws."""
    is_constant = (values[..., values.shape[-1] // 10 :] == values[..., -1:]).all(axis=-1)
    return is_constant.any(axis=-1) & (values.shape[-1] >= _MIN_FROZEN_DRAWS)


def compute_marginal_scores(
    values: np.ndarray,
    marginal: Marginal,
    get_exact_draws: Callable[[], np.ndarray],
    rng: np.random.Generator,
) -> Scores:
    """Score draws of shape (component, chain, draw), with the components in C order.

    ``get_exact_draws`` returns an array of shape (draw, component), and is called only if some cdf
    has no closed form.
    """
    if hasattr(getattr(scipy.stats, marginal.family, None), "pmf"):
        scores, outside = _score_discrete_components(values, marginal, rng)
    else:
        scores, outside = _score_continuous_components(values, marginal, rng)
    if (is_degenerate := np.ravel(marginal.sd == 0)).any():
        scores[is_degenerate] = rng.standard_normal(scores[is_degenerate].shape)
        centre = np.ravel(marginal.mean)[is_degenerate, None, None]
        outside[is_degenerate] = ~np.isclose(values[is_degenerate], centre, 1e-6, 1e-12).all(
            axis=(1, 2)
        )

    # Correct draws may be constant if they are discrete or round to a boundary, but their
    # randomised scores are not.
    frozen, reference_size = has_frozen_chain(scores), np.full(len(values), np.inf)
    with np.errstate(all="ignore"):
        has_no_cdf = np.isnan(marginal.quantile(0.5))
    for component in np.flatnonzero(has_no_cdf):
        exact = np.sort(get_exact_draws()[:, component])
        below, above = (np.searchsorted(exact, values[component], s) for s in ("left", "right"))
        scores[component] = compute_rank_scores(below, above, len(exact), rng)
        reference_size[component] = len(exact)
        frozen[component] = has_frozen_chain(values[component])
    # Distinct draws in an extreme tail are clipped to the same score.
    frozen[frozen] = has_frozen_chain(values[frozen])

    is_not_finite = ~np.isfinite(values).all(axis=(1, 2))
    scores[is_not_finite] = np.where(np.isfinite(values[is_not_finite]), scores[is_not_finite], 0.0)
    defects = np.select(
        [is_not_finite, outside, frozen], [NOT_FINITE, OUTSIDE_SUPPORT, FROZEN_CHAIN], ""
    )
    return Scores(scores, reference_size, defects)


def compute_rank_scores(
    below: np.ndarray, above: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Convert ranks among ``count`` exact draws to normal scores.

    ``below`` counts the exact draws less than each value, and ``above`` those less than or equal.
    """
    # A random level within each gap keeps the scores exactly normal, ties included.
    return convert_levels_to_scores(
        (below + (above - below + 1) * rng.random(below.shape)) / (count + 1)
    )


def _score_discrete_components(
    values: np.ndarray, marginal: Marginal, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Score by a uniform point in each step of the cdf. A draw with no step is out of support."""
    draws = np.moveaxis(values, 0, -1).reshape(*values.shape[1:], *marginal.shape)
    with np.errstate(all="ignore"):
        below, above = (
            transpose_to_components(marginal.cdf(draws - 1)),
            transpose_to_components(marginal.cdf(draws)),
        )
    outside = ((below == above) | (values != values.round())).any(axis=(1, 2))
    return convert_levels_to_scores(below + (above - below) * rng.random(values.shape)), outside


def _score_continuous_components(
    values: np.ndarray, marginal: Marginal, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    flat = values.reshape(len(values), -1)
    columns = {
        name: np.broadcast_to(x, marginal.shape).reshape(-1, 1)
        for name, x in marginal.parameters.items()
    }

    def select_marginal(rows: slice | np.ndarray) -> Marginal:
        return Marginal(marginal.family, {name: x[rows] for name, x in columns.items()})

    scores, outside = np.empty(flat.shape), np.zeros(len(flat), bool)
    is_large = flat.size >= _MIN_INTERPOLATION_SIZE and flat.shape[1] >= 4 * _KNOT_COUNT
    for batch in split_components(flat):
        rows = np.arange(len(flat))[batch]
        if is_large and marginal.family in _LINEARIZING_TRANSFORMS:
            scores[batch], is_accurate = _interpolate_scores(flat[batch], select_marginal(batch))
            rows = rows[~is_accurate]
        if len(rows):
            scores[rows], is_outside = compute_continuous_scores(
                flat[rows], select_marginal(rows), rng
            )
            outside[rows] = is_outside.any(axis=1)
    return scores.reshape(values.shape), outside


# For each family with an expensive cdf, a transform under which the scores are nearly linear, and
# its inverse.
_LOG_TRANSFORM = (lambda x, **_: np.log(x), lambda y, **_: np.exp(y))
_LINEARIZING_TRANSFORMS: dict[str, tuple[Callable[..., np.ndarray], Callable[..., np.ndarray]]] = {
    "gamma": _LOG_TRANSFORM,
    "invgamma": _LOG_TRANSFORM,
    "beta": (lambda x, **_: np.log(x / (1 - x)), lambda y, **_: scipy.special.expit(y)),
    "t": (
        lambda x, df, loc, scale: np.arcsinh((x - loc) / (scale * np.sqrt(df))),
        lambda y, df, loc, scale: loc + scale * np.sqrt(df) * np.sinh(y),
    ),
}


def _interpolate_scores(x: np.ndarray, marginal: Marginal) -> tuple[np.ndarray, np.ndarray]:
    """Interpolate each row's scores linearly, and return whether that is accurate for the row."""
    forward, backward = _LINEARIZING_TRANSFORMS[marginal.family]
    with np.errstate(all="ignore"):
        position = forward(x, **marginal.parameters)
        low = position.min(axis=1, keepdims=True)
        step = (position.max(axis=1, keepdims=True) - low) / (_KNOT_COUNT - 2)
        knots = backward(low + step * np.arange(_KNOT_COUNT), **marginal.parameters)
        table = scipy.special.ndtri(marginal.cdf(knots))
        is_accurate = np.abs(np.diff(table, 2)).max(axis=1) / 8 < _MAX_INTERPOLATION_ERROR
        is_accurate &= (step[:, 0] > 0) & (np.abs(knots).min(axis=1) > get_boundary_gaps(x)[0])
        position -= low
        position /= step
        position[~is_accurate] = 0.0
        knot_index = position.astype(np.intp)
        position -= knot_index
        knot_index += _KNOT_COUNT * np.arange(len(x))[:, None]
        position *= np.diff(table.ravel()).take(knot_index)
        return clip_scores(position + table.take(knot_index)), is_accurate
