"""The distribution of a difference or a ratio of two arms ``x`` and ``y``.

For independent arms, with the density ``f`` of ``y`` and the distribution function ``F`` of ``x``::

    P(x - y <= d) = integral of f(y) * F(y + d)

Each arm is tabulated on its own Gauss-Legendre panels, as in `best_arm`. The integral uses the
panel edges of both, so it resolves arms of very different widths and the ends of their supports.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy
from numpy.polynomial import legendre

from pymc_conjugate.formulas.arms import ARM_BUILDERS, ArmDensities
from pymc_conjugate.formulas.best_arm import build_quadrature_rule, refine_edges
from pymc_conjugate.formulas.dependence_structure import (
    DependenceStructure,
    NoQuadratureError,
    find_joint_difference,
    select_independent_arms,
)
from pymc_conjugate.formulas.marginal import Marginal, build_normal, build_student_t

_NEGLIGIBLE_MASS = 1e-32
# Roots are found in arcsinh units, of which this many cover the range of float64.
_MAX_ARCSINH = 700.0


class TabulatedArm:
    """One arm's normalised density in ``z``, and its piecewise polynomial tail probabilities."""

    def __init__(self, arm: ArmDensities) -> None:
        nodes, weights, _ = build_quadrature_rule()
        edges = refine_edges(arm)
        # Halving the panels makes interpolation within them as accurate as the quadrature.
        edges = np.union1d(edges, (edges[:-1] + edges[1:]) / 2.0)
        z, widths = edges[:-1, None] + np.diff(edges)[:, None] * nodes, np.diff(edges)
        log_density = arm.log_density(z.ravel()).reshape(z.shape)
        density = np.exp(log_density - log_density.max())
        mass = density @ weights * widths
        total = mass.sum()
        first, last = np.flatnonzero(mass > _NEGLIGIBLE_MASS * total)[[0, -1]]
        panels = slice(first, last + 1)
        self.arm, self.edges = arm, edges[first : last + 2]
        self._log_normalizer = log_density.max() + np.log(total)
        vandermonde = legendre.legvander(2.0 * nodes - 1.0, len(nodes) - 1)
        series = np.linalg.solve(vandermonde, density[panels].T) * widths[panels] / (2.0 * total)
        self._lower, self._upper = (
            legendre.legint(series, lbnd=-1),
            -legendre.legint(series, lbnd=1),
        )
        mass = mass[panels] / total
        self._lower[0, 1:] += mass.cumsum()[:-1]
        self._upper[0, :-1] += mass[::-1].cumsum()[-2::-1]

    def compute_density(self, z: np.ndarray) -> np.ndarray:
        return np.exp(self.arm.log_density(z)[0] - self._log_normalizer)

    def compute_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        """Return the probability above ``z`` if ``is_upper``, and otherwise below it."""
        edges = self.edges
        clipped = np.clip(z, edges[0], edges[-1])
        panel = np.searchsorted(edges[1:-1], clipped)
        t = 2.0 * (clipped - edges[panel]) / (edges[panel + 1] - edges[panel]) - 1.0
        series = (self._upper if is_upper else self._lower)[:, panel]
        is_empty = z >= edges[-1] if is_upper else z <= edges[0]
        return np.where(is_empty, 0.0, legendre.legval(t, series, tensor=False))


@dataclass(frozen=True, eq=False)
class IndependentContrast:
    """The difference or ratio of independent arms. ``centre`` and ``width`` locate its mass."""

    x: TabulatedArm
    y: TabulatedArm
    is_ratio: bool
    centre: float
    width: float

    def _map_z(self, z: np.ndarray, value: float, *, is_inverse: bool = False) -> np.ndarray:
        """Map ``z`` of ``y`` to that of the ``x`` whose contrast is ``value``, or the reverse."""
        source, target = (self.x.arm, self.y.arm) if is_inverse else (self.y.arm, self.x.arm)
        sign = -1.0 if is_inverse else 1.0
        if source.is_logit and value == float(self.is_ratio):
            # Logits resolve probabilities that round to 1.
            return z
        v = source.to_value(z)
        if not source.is_log:
            v = v * np.float64(value) ** sign if self.is_ratio else v + sign * value
        elif self.is_ratio:
            v = v + sign * np.log(max(value, 0.0))
        elif value:
            v = np.log(np.maximum(np.exp(v) + sign * value, 0.0))
        return target.from_value(v)

    @np.errstate(all="ignore")
    def _compute_tail(self, value: float, is_upper: bool) -> float:
        if np.isinf(value):
            return float((value < 0) == is_upper)
        x, y, (nodes, weights, _) = self.x, self.y, build_quadrature_rule()
        changes_sign = self.is_ratio and not y.arm.is_log
        zero = y.arm.from_value(np.zeros(int(changes_sign)))
        edges = np.append(self._map_z(x.edges, value, is_inverse=True), zero)
        edges = np.union1d(y.edges, edges[(edges > y.edges[0]) & (edges < y.edges[-1])])
        z = (edges[:-1, None] + np.diff(edges)[:, None] * nodes).ravel()
        mapped = self._map_z(z, value)
        tail = x.compute_tail(mapped, is_upper)
        if changes_sign:
            tail = np.where(z < zero, x.compute_tail(mapped, not is_upper), tail)
        mass = y.compute_density(z) * (np.diff(edges)[:, None] * weights).ravel()
        return float(np.clip(mass @ tail / mass.sum(), 0.0, 1.0))

    def cdf(self, values: np.ndarray) -> np.ndarray:
        return np.vectorize(self._compute_tail, otypes=[float])(values, False)

    def sf(self, values: np.ndarray) -> np.ndarray:
        return np.vectorize(self._compute_tail, otypes=[float])(values, True)

    def ppf(self, levels: np.ndarray) -> np.ndarray:
        return np.vectorize(self._find_quantile, otypes=[float])(levels)

    @np.errstate(all="ignore")
    def _find_quantile(self, level: float) -> float:
        is_positive, is_upper = self.is_ratio and self.x.arm.is_log, level > 0.5
        if level in (0.0, 1.0):
            (x_low, x_high), (y_low, y_high) = self.x.arm.support, self.y.arm.support
            if self.is_ratio:
                return np.inf if level else 0.0 if is_positive else -np.inf
            return x_high - y_low if level else x_low - y_high

        def to_value(t: float) -> float:
            value = self.centre + self.width * np.sinh(t)
            return np.exp(value) if is_positive else value

        def compute_excess(t: float) -> float:
            tail = self._compute_tail(to_value(t), is_upper)
            return (1.0 - level) - tail if is_upper else tail - level

        start = np.arcsinh(scipy.special.ndtri(level))
        direction, step = (1.0 if compute_excess(start) < 0 else -1.0), 0.25
        while direction * compute_excess(end := start + direction * step) < 0:
            if abs(end) > _MAX_ARCSINH:
                return direction * np.inf
            start, step = end, 2.0 * step
        return to_value(scipy.optimize.brentq(compute_excess, start, end, xtol=1e-12))


@dataclass(frozen=True, eq=False)
class EmpiricalContrast:
    """The distribution of sorted draws."""

    draws: np.ndarray

    def cdf(self, values: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.draws, values, side="right") / len(self.draws)

    def sf(self, values: np.ndarray) -> np.ndarray:
        return 1.0 - self.cdf(values)

    def ppf(self, levels: np.ndarray) -> np.ndarray:
        return self.draws[np.maximum(np.ceil(levels * len(self.draws)).astype(int) - 1, 0)]


class ContrastSolution(NamedTuple):
    """An object with ``cdf``, ``sf`` and ``ppf``, and the moments of its distribution."""

    distribution: Any
    mean: float
    sd: float


@np.errstate(all="ignore")
def solve_contrast(
    marginal: Marginal, dependence: DependenceStructure, indices: np.ndarray, is_ratio: bool
) -> ContrastSolution:
    """Solve the contrast of the elements at two flat ``indices``, or raise `NoQuadratureError`."""
    if not is_ratio and (joint := find_joint_difference(marginal, dependence, indices)):
        loc, scale, df = joint
        difference = build_student_t(df, loc, scale) if df < np.inf else build_normal(loc, scale)
        distribution = difference.to_elementwise_scipy()
        return ContrastSolution(distribution, float(difference.mean), float(difference.sd))

    family, parameters = select_independent_arms(marginal, dependence, indices)
    if not is_ratio and family != marginal.family:
        raise NoQuadratureError(f"its elements {dependence.reason}")
    if not is_ratio and "loc" in parameters:
        parameters["loc"] = parameters["loc"] - parameters["loc"][1]
    x, y = (
        TabulatedArm(ARM_BUILDERS[family](**{k: v[i, None, None] for k, v in parameters.items()}))
        for i in range(2)
    )
    arms = Marginal(family, parameters)
    if family == marginal.family:
        means, sds = (np.ravel(moment)[indices] for moment in (marginal.mean, marginal.sd))
    else:
        means, sds = arms.mean, arms.sd
    if not is_ratio:
        mean, sd = means[0] - means[1], np.hypot(*sds)
    else:
        inverse_mean, inverse_sd = _compute_reciprocal_moments(
            family, {name: v[1] for name, v in parameters.items()}
        )
        mean = means[0] * inverse_mean
        sd = np.hypot(sds[0] * np.hypot(inverse_mean, inverse_sd), means[0] * inverse_sd)
    contrast = IndependentContrast(x, y, is_ratio, *_locate_mass(x, y, is_ratio))
    return ContrastSolution(contrast, float(mean), float(sd))


def _locate_mass(x: TabulatedArm, y: TabulatedArm, is_ratio: bool) -> tuple[float, float]:
    """Approximate the centre and width of the contrast, or of the log of a positive ratio."""
    levels = scipy.special.ndtr([-1.0, 0.0, 1.0])
    first, second = (
        arm.arm.to_value(np.interp(levels, arm.compute_tail(arm.edges, False), arm.edges))
        for arm in (x, y)
    )
    if x.arm.is_log and not is_ratio:
        first, second = np.exp(np.minimum([first, second], 300.0))
    widths = np.ptp([first, second], axis=1) / 2.0
    if is_ratio and not x.arm.is_log:
        size = np.hypot(second[1], widths[1])
        centre = first[1] / size * second[1] / size
        return centre, np.hypot(widths[0], centre * widths[1]) / size
    return first[1] - second[1], max(np.hypot(*widths), np.finfo(float).tiny)


def _compute_reciprocal_moments(family: str, parameters: dict[str, Any]) -> tuple[float, float]:
    """Return the mean and sd of ``1 / y``: infinite if they diverge, NaN if they are undefined."""
    if family in ("norm", "t"):
        return np.nan, np.nan
    if family == "beta":
        a, b = parameters["a"], parameters["b"]
        mean = (a + b - 1.0) / (a - 1.0) if a > 1 else np.inf
        squared_cv = b / ((a - 2.0) * (a + b - 1.0)) if a > 2 else np.inf
    elif family == "pareto":
        b = parameters["b"]
        mean, squared_cv = b / (b + 1.0) / parameters["scale"], 1.0 / (b * (b + 2.0))
    else:
        a, power = parameters["a"], -1.0 / parameters.get("c", 1.0 if family == "gamma" else -1.0)
        moment = scipy.special.poch(a, power) if a + power > 0 else np.inf
        mean, squared_cv = moment / parameters["scale"], np.inf
        if a + 2.0 * power > 0:
            squared_cv = np.expm1(_compute_log_gamma_curvature(a, power))
    return mean, mean * np.sqrt(squared_cv)


def _compute_log_gamma_curvature(a: float, step: float) -> float:
    """Return the second difference of ``gammaln`` at ``a + step``, without cancellation."""
    if a < 300.0 * abs(step):
        return scipy.special.gammaln(a + step * np.arange(3)) @ [1.0, -2.0, 1.0]
    return scipy.special.polygamma([1, 3], a + step) @ [step**2, step**4 / 12.0]
