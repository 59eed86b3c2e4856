"""Check draws against a posterior that has exact marginals."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import xarray as xr

from pymc_conjugate.display.closed_form import ClosedForm
from pymc_conjugate.errors import InferenceError, UnsupportedModelError
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.pairs.base import Pair
from pymc_conjugate.pairs.core import PairInterface
from pymc_conjugate.validation.results import CheckResults, flatten_chains
from pymc_conjugate.validation.whiten import has_independent_elements, whiten_draws

# A cdf with no closed form is estimated from exact draws. Their number is as large as the limit on
# elements allows, within the minimum and the maximum.
_MAX_EXACT_DRAWS, _MIN_EXACT_DRAWS, _MAX_EXACT_ELEMENTS = 40_000, 2_000, 20_000_000


def check_marginals(
    results: CheckResults,
    draws: Mapping[str, xr.DataArray],
    marginals: Mapping[str, Marginal],
    draw_exact: Callable[[int], Mapping[str, np.ndarray]],
) -> None:
    """Test each variable in ``draws`` against its exact marginal distribution.

    ``draw_exact(size)`` returns exact joint draws by name. It is called at most once, and only if
    some marginal has no closed-form cdf.
    """
    element_count = max(sum(int(np.prod(marginal.shape)) for marginal in marginals.values()), 1)
    size = int(np.clip(_MAX_EXACT_ELEMENTS // element_count, _MIN_EXACT_DRAWS, _MAX_EXACT_DRAWS))
    cached_draws: dict[str, np.ndarray] = {}  # `functools.cache` would make the report unpicklable.

    def get_exact_draws(name: str) -> np.ndarray:
        if not cached_draws:
            cached_draws.update(draw_exact(size))
        return cached_draws[name].reshape(size, -1)

    for name, marginal in marginals.items():
        if name in draws:
            results.add_marginal(draws[name], marginal, partial(get_exact_draws, name))


def check_closed_form(
    results: CheckResults, draws: Mapping[str, xr.DataArray], reference: ClosedForm
) -> None:
    """Test the marginals and the joint distribution. ``draws`` may omit variables."""
    marginals = reference.marginals
    check_marginals(results, draws, marginals, partial(reference._draw_arrays, results.rng))
    results.unchecked += [name for name in marginals if name not in draws]
    try:
        if len(draws) < len(marginals):
            raise UnsupportedModelError("var_names omits some of the variables")
        if not isinstance(reference, Pair):
            raise UnsupportedModelError(f"there is no joint check for a {type(reference).__name__}")
        if has_independent_elements(PairInterface(reference).distribution):
            results.whitened_scores += results.marginals.values()
        elif all(np.isfinite(x.values).all() for x in draws.values()):
            values = [flatten_chains(draws[name]) for name in marginals]
            whitened = whiten_draws(PairInterface(reference).distribution, results.rng, *values)
            for name, scores in zip(marginals, whitened, strict=True):
                results.add_whitened(draws[name], scores)
    except InferenceError as error:
        if sum(len(marginal_scores.labels) for marginal_scores in results.marginals.values()) > 1:
            results.unchecked.append(f"dependence between components: {error.reason}")
