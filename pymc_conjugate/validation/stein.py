"""Test draws by the Stein identities, which need only the gradient of the log density.

If a density is continuous on the whole unconstrained space, its gradient ``s`` satisfies
``E[f(x) s_j + df/dx_j] = 0`` for any bounded smooth ``f``. See Gorham and Mackey (2015), "Measuring
sample quality with Stein's method".
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import scipy
import xarray as xr

from pymc_conjugate.display.closed_form import format_element_labels
from pymc_conjugate.errors import UnsupportedModelError
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.unconstrained import UnconstrainedSpace, is_angle
from pymc_conjugate.validation.checks import DRAWS_PER_DEGREE_OF_FREEDOM
from pymc_conjugate.validation.ess import estimate_ess
from pymc_conjugate.validation.gradient import ModelGradient
from pymc_conjugate.validation.reference import ModelReference
from pymc_conjugate.validation.results import CheckKind, CheckResults, ResultSection
from pymc_conjugate.validation.scores import FROZEN_CHAIN, has_frozen_chain, split_components

_CHECKS_PER_ROW = 3
# The test function for the scale is linear within about this many sds, and bounded beyond them.
_LINEAR_RANGE = 3.0
_SHAPE_FREQUENCY = 2.0
# The number of draws divided by the kurtosis is the number that determine the variance.
_MIN_VARIANCE_DRAWS, _MAX_LIGHT_TAIL_KURTOSIS = 30, 60.0
_COVARIANCE_FRACTION = 0.2
_ENDPOINT_COUNT, _EXTRAPOLATION = 256, 0.5
_SEGMENT_COUNT, _STEP_COUNT, _REFINEMENT_COUNT, _MAX_JUMP = 16, 12, 4, 0.01


def check_stein_identities(
    results: CheckResults,
    reference: ModelReference,
    draws: Mapping[str, xr.DataArray],
    context: EvaluationContext,
) -> None:
    """Check the continuous sampled variables, or raise `InferenceError`."""
    partition, graph = reference.partition, context.graph
    variables = graph.sort_topologically(set(graph.free) - set(partition.barren_variables))
    if omitted := [rv.name for rv in variables if rv not in context.values]:
        raise UnsupportedModelError(f"var_names omits {', '.join(omitted)}")
    continuous = [rv for rv in variables if "float" in rv.dtype]
    if angles := [rv.name for rv in continuous if is_angle(graph, rv)]:
        raise UnsupportedModelError(f"the density is periodic in {', '.join(angles)}")
    with np.errstate(all="ignore"):
        space = UnconstrainedSpace(graph, continuous, context.take([0]))
        x = space.unconstrain(context.with_values({}))
    if not np.isfinite(x).all():
        raise UnsupportedModelError("some draws have rounded to the boundary of their support")
    discrete = {rv: context[rv] for rv in variables if rv not in continuous}
    vectors = np.hstack([x, *(values.reshape(len(x), -1) for values in discrete.values())])
    unconstrained, _ = space.expand_vectors(x[:1], context.take([0]))
    shapes = {
        rv: unconstrained[rv].shape[1:]
        if not (transform := graph.model.rvs_to_transforms.get(rv))
        else unconstrained[transform.forward(rv, *rv.owner.inputs)].shape[1:]
        for rv in space.variables
    } | {rv: graph.get_shape(rv) for rv in discrete}
    model_gradient = reference.get_gradient(shapes, len(x))
    _require_continuous_density(model_gradient, vectors, space.dimension, results.rng)
    gradient = model_gradient.compute_gradient(vectors)[:, : space.dimension]
    if not np.isfinite(gradient).all():
        raise UnsupportedModelError("the gradient is not finite at some draws")

    labels, indices = list[str](), list[int]()
    for rv in space.variables:
        if rv in partition.sampled:
            coordinates = range(space.dimension)[space.get_slice(rv)]
            names = format_element_labels(draws[rv.name].isel(chain=0, draw=0))
            if len(names) != len(coordinates):
                names = [f"{draws[rv.name].name}[coordinate {i}]" for i in range(len(coordinates))]
            labels += names
            indices += coordinates
    sample_shape = next(iter(draws.values())).shape[:2]
    sd = np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), 1.0)
    x, gradient = (y.reshape(*sample_shape, -1) for y in ((x - x.mean(axis=0)) / sd, gradient * sd))
    _add_rows(results, "stein", labels, x[..., indices], gradient[..., indices], 1.0)

    # One coordinate of the gradient hardly responds to an error along a ridge, but the covariance
    # times the gradient does. The identities need a covariance that is independent of the draws.
    split = int(_COVARIANCE_FRACTION * sample_shape[1])
    if space.dimension > 1 and split > 1:
        training = x[:, :split].reshape(-1, space.dimension)
        factors = [gradient[:, split:].reshape(-1, space.dimension), training.T]
        projected = np.linalg.multi_dot([*factors, training[:, indices] / len(training)])
        x = x[:, split:, indices]
        variance = np.mean(training[:, indices] ** 2, axis=0)
        labels = [f"{label} with its correlates" for label in labels]
        _add_rows(results, "stein joint", labels, x, projected.reshape(x.shape), variance)


def _require_continuous_density(
    model_gradient: ModelGradient, vectors: np.ndarray, dimension: int, rng: np.random.Generator
) -> None:
    """Raise `UnsupportedModelError` if the density has a bound or a jump near the draws.

    The gradient omits both. On segments from the draws outwards, the change in the log density is
    compared with the integral of the gradient, and the steps that disagree most are subdivided.
    Only at a jump does the difference remain. The first ``dimension`` columns are continuous.
    """
    starts, ends = vectors[rng.integers(len(vectors), size=(2, _ENDPOINT_COUNT))]
    ends += _EXTRAPOLATION * (ends - vectors.mean(axis=0))
    ends[:, dimension:] = starts[:, dimension:]
    bound_error = UnsupportedModelError("the density is zero or undefined near the draws")
    if not np.isfinite(model_gradient.compute_logp(ends)).all():
        raise bound_error
    starts, steps = starts[:_SEGMENT_COUNT], (ends - starts)[:_SEGMENT_COUNT]
    for _ in range(_REFINEMENT_COUNT):
        steps = steps / _STEP_COUNT
        points = starts[:, None] + np.arange(_STEP_COUNT + 1)[:, None] * steps[:, None]
        flat = points.reshape(-1, points.shape[-1])
        logp = model_gradient.compute_logp(flat).reshape(points.shape[:2])
        gradient = model_gradient.compute_gradient(flat).reshape(points.shape)
        if not (np.isfinite(logp).all() and np.isfinite(gradient).all()):
            raise bound_error
        slopes = np.einsum("spk,sk->sp", gradient, steps)
        errors = np.abs(np.diff(logp) - (slopes[:, 1:] + slopes[:, :-1]) / 2)
        errors -= 1e-9 * np.abs(logp[:, 1:])
        if errors.max() < _MAX_JUMP:
            return
        segment, step = np.divmod(np.argsort(-errors, axis=None)[:_SEGMENT_COUNT], _STEP_COUNT)
        starts, steps = points[segment, step], steps[segment]
    raise UnsupportedModelError("the density is discontinuous")


def _add_rows(
    results: CheckResults,
    kind: CheckKind,
    labels: list[str],
    x: np.ndarray,
    gradient: np.ndarray,
    slope: float | np.ndarray,
) -> None:
    """Test standardised draws ``x``, of shape (chain, draw, component).

    ``gradient`` is the derivative of the log density in one direction for each component, and
    ``slope`` is the derivative of the component in that direction.
    """
    x, gradient = (np.ascontiguousarray(np.moveaxis(y, -1, 0)) for y in (x, gradient))
    slopes = np.broadcast_to(slope, len(x))[:, None, None]
    batches = [_check_batch(x[rows], gradient[rows], slopes[rows]) for rows in split_components(x)]
    rows = pd.concat(batches).set_axis(labels)
    if kind == "stein":
        rows["defect"] = np.where(has_frozen_chain(x), FROZEN_CHAIN, "")
    results.sections.append(
        ResultSection(kind, rows, [None] * len(rows), _CHECKS_PER_ROW * len(rows))
    )


def _check_batch(x: np.ndarray, gradient: np.ndarray, slope: np.ndarray) -> pd.DataFrame:
    bounded = np.tanh(x / _LINEAR_RANGE)
    phase = (_SHAPE_FREQUENCY * x).astype("float32")
    sine, cosine = np.sin(phase), np.cos(phase)
    # The first two have a positive mean if the draws are too high, or too dispersed.
    series = -np.stack(
        [
            gradient,
            bounded * gradient + slope * (1 - bounded**2) / _LINEAR_RANGE,
            sine * gradient + slope * _SHAPE_FREQUENCY * cosine,
            cosine * gradient - slope * _SHAPE_FREQUENCY * sine,
        ]
    )
    mean = series.mean(axis=(2, 3), keepdims=True)
    sd = np.maximum(series.std(axis=(2, 3), keepdims=True), 1e-12)
    series -= mean
    series /= sd
    squares, size = series**2, x[0].size
    skew, kurtosis = (np.einsum("fkcd,fkcd->fk", squares, y) / size for y in (series, squares))
    ess = estimate_ess(series.reshape(-1, *x.shape[1:])).reshape(skew.shape)
    degrees_of_freedom = ess / np.maximum(DRAWS_PER_DEGREE_OF_FREEDOM, (kurtosis - 1) / 2)
    error = (mean / sd)[..., 0, 0] * np.sqrt(ess)
    # Hall (1992), "On the removal of skewness by transformation".
    scaled_skew = skew / np.sqrt(ess) / 3
    corrected = error + scaled_skew * error**2 + scaled_skew**2 * error**3 / 3 + scaled_skew / 2
    p_values = 2 * scipy.special.stdtr(degrees_of_freedom, -np.abs(corrected))
    max_kurtosis = max(size / _MIN_VARIANCE_DRAWS, _MAX_LIGHT_TAIL_KURTOSIS)
    is_heavy_tailed = kurtosis.max(axis=0) > max_kurtosis
    p_values[:, is_heavy_tailed] = np.nan
    return pd.DataFrame(
        {
            "ess": np.minimum(ess.min(axis=0), estimate_ess(x)),
            "degrees_of_freedom": degrees_of_freedom[0],
            "mcse_mean": ess[0] ** -0.5,
            "z_mean": error[0],
            "z_sd": error[1],
            "p_mean": p_values[0],
            "p_sd": p_values[1],
            "p_shape": 2 * p_values[2:].min(axis=0),
            "is_heavy_tailed": is_heavy_tailed,
            "defect": "",
        }
    )
