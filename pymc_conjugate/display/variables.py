"""One variable of a posterior or a predictive, as decisions and plots use it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr

from pymc_conjugate.formulas.dependence_structure import DependenceStructure
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.quasi_monte_carlo import Sampler, draw_pilot_sample


@dataclass(frozen=True, eq=False)
class VariableView:
    """The labels, exact marginal and joint draws of a variable.

    Attributes
    ----------
    template : xarray.DataArray
        It has the variable's name, dims and coordinates.
    marginal : Marginal or None
        None if there is no closed form.
    sampler : callable
        It makes exact joint draws.
    elements_per_draw : int
        The number of floats that one draw needs.
    get_dependence : callable, optional
        The dependence among the elements, if there is a marginal.
    compute_tail_index : callable, optional
        From a function of the flattened elements and its draws, the order below which its moments
        exist. The function accepts arrays and tensors.
    """

    template: xr.DataArray
    marginal: Marginal | None
    sampler: Sampler
    elements_per_draw: int
    get_dependence: Callable[[], DependenceStructure] | None = None
    compute_tail_index: Callable[[Callable, np.ndarray], np.ndarray] | None = None

    def draw(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """Return draws of shape (size, elements)."""
        draws = np.asarray(self.sampler(rng, size), dtype=float).reshape(size, self.template.size)
        if np.isnan(draws).any():
            raise ValueError(f"{self.template.name!r} is NaN in some draws")
        return draws

    @cached_property
    def pilot_sample(self) -> np.ndarray:
        """Seeded draws of shape (draws, elements)."""
        return draw_pilot_sample(self.draw, self.elements_per_draw)

    def has_moment(self, order: int) -> np.ndarray:
        """Return whether each element is known to have a mean (1) or a variance (2)."""
        if self.marginal is not None:
            return np.isfinite(self.marginal.mean if order == 1 else self.marginal.sd).ravel()
        assert self.compute_tail_index is not None
        return self.compute_tail_index(lambda x: x, self.pilot_sample) > order


def format_element_labels(variable: xr.DataArray) -> list[str]:
    """ArviZ's name for each element, in C order."""
    if not variable.ndim:
        return [str(variable.name)]
    labels = itertools.product(*(variable[dim].values for dim in variable.dims))
    return [f"{variable.name}[{', '.join(map(_format_label, label))}]" for label in labels]


def _format_label(label: object) -> str:
    return ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)
