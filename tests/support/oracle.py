"""Posteriors from PyMC's own log density, with none of the package's code."""

import itertools
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph.replace import vectorize_graph
from scipy import special, stats

import pymc_conjugate as pmc
from tests.pairs.cases import PYTHON_MODE, assert_moments

GAUSSIAN_FAMILIES = "Normal", "MvNormal", "MatrixNormal", "Flat", "ZeroSumNormal", "RandomWalk"


def build_model(declare):
    with pm.Model() as model:
        declare()
    return model


class Reference(NamedTuple):
    """Weighted values of each variable. ``error`` is in posterior standard deviations."""

    log_weights: np.ndarray
    values: dict
    error: float

    @property
    def log_evidence(self):
        return special.logsumexp(self.log_weights)

    def compute_moments(self, name):
        weights, x = special.softmax(self.log_weights), self.values[name]
        mean = np.tensordot(weights, x, 1)
        return mean, np.sqrt(np.tensordot(weights, (x - mean) ** 2, 1))


class Density:
    """The model's log density and variables, at rows of unconstrained values."""

    def __init__(self, model):
        self.model, self.variables = model, [*model.free_RVs, *model.deterministics]
        shapes = {name: x.shape for name, x in model.initial_point().items()}
        rows, batched, self.is_gaussian = pt.matrix(), {}, np.zeros(0, bool)
        for rv in model.free_RVs:
            value, start = model.rvs_to_values[rv], len(self.is_gaussian)
            shape = shapes[value.name]
            size = int(np.prod(shape))
            batched[value] = rows[:, start : start + size].reshape((-1, *shape)).astype(value.dtype)
            family = type(rv.owner.op).__name__.removesuffix("RV")
            self.is_gaussian = np.append(self.is_gaussian, [family in GAUSSIAN_FAMILIES] * size)
        self.logp, self.outputs = (
            pytensor.function(
                [rows], vectorize_graph(x, batched), mode=PYTHON_MODE, on_unused_input="ignore"
            )
            for x in (model.logp(), model.replace_rvs_by_values(self.variables))
        )

    def evaluate_variables(self, rows):
        return {x.name: v for x, v in zip(self.variables, self.outputs(rows), strict=True)}


def integrate(model):
    """Dense algebra over the Gaussian variables, inside quadrature over at most one other."""
    density = Density(model)
    inner = density.is_gaussian
    size, others = inner.sum(), (~inner).sum()
    assert others <= 1
    step = 0.125
    grid = np.arange(-14, 14, step)[:, None] if others else np.zeros((1, 0))

    def build_rows(coordinates):
        full = np.empty((len(grid), coordinates.shape[-2], len(inner)))
        full[..., inner], full[..., ~inner] = coordinates, grid[:, None]
        return full.reshape(-1, len(inner))

    # A quadratic is fixed by its values at zero, at each axis both ways, and at pairs of axes.
    eye, (i, j) = np.eye(size), np.triu_indices(size, 1)
    probes = np.concatenate([np.zeros((1, size)), eye, -eye, eye[i] + eye[j]])
    logp = density.logp(build_rows(probes)).reshape(len(grid), -1)
    zero, up, down, both = np.split(logp, [1, 1 + size, 1 + 2 * size], axis=1)
    precision = (2 * zero - up - down)[..., None] * eye
    precision[:, i, j] = precision[:, j, i] = up[:, i] + up[:, j] - zero - both
    covariance, gradient = np.linalg.inv(precision), (up - down) / 2
    mean = np.einsum("gij,gj->gi", covariance, gradient)
    log_mass = (
        zero[:, 0]
        + (gradient * mean).sum(axis=1) / 2
        + np.linalg.slogdet(2 * np.pi * covariance)[1] / 2
        + others * np.log(step)
    )
    # These points have the Gaussian's first two moments exactly.
    sigma_points = np.sqrt(size) * np.concatenate([eye, -eye]) if size else np.zeros((1, 0))
    points = mean[:, None] + sigma_points @ np.linalg.cholesky(covariance).mT
    log_weights = np.repeat(log_mass, len(sigma_points)) - np.log(len(sigma_points))
    return Reference(log_weights, density.evaluate_variables(build_rows(points)), 1e-6)


def reweight(model, draws, size=3000):
    """Importance sampling. ``draws`` only locate the proposal, so wrong ones cannot pass."""
    density, columns = Density(model), []
    for rv in model.free_RVs:
        x, transform = draws[rv.name].values[0], model.rvs_to_transforms[rv]
        if transform is not None:
            x = transform.forward(pt.as_tensor(x), *rv.owner.inputs).eval(mode=PYTHON_MODE)
        columns.append(x.reshape(len(x), -1))
    x = np.hstack(columns)
    proposal = stats.multivariate_t(x.mean(axis=0), np.cov(x.T), df=8, seed=0)
    rows = proposal.rvs(size).reshape(size, -1)
    log_weights = density.logp(rows) - proposal.logpdf(rows) - np.log(size)
    effective_size = 1 / np.sum(special.softmax(log_weights) ** 2)
    assert effective_size > size / 10
    return Reference(log_weights, density.evaluate_variables(rows), 5 / np.sqrt(effective_size))


def assert_solved(model):
    """Moments, draws and evidence all agree with PyMC's density."""
    exact = pmc.exact_posterior(model)
    draws = exact.draw(4000, random_seed=1)
    others = [
        rv for rv in model.free_RVs if type(rv.owner.op).__name__[:-2] not in GAUSSIAN_FAMILIES
    ]
    is_small = sum(draws[rv.name][0, 0].size for rv in others) <= 1
    reference = integrate(model) if is_small else reweight(model, draws)
    names = [rv.name for rv in model.free_RVs]
    assert set(names) <= set(exact.mean)
    for name, mean in exact.mean.items():
        expected, sd = reference.compute_moments(name)
        assert mean.shape == expected.shape
        np.testing.assert_array_less(np.abs(mean.values - expected), reference.error * sd + 1e-10)
        np.testing.assert_allclose(exact.sd[name], sd, rtol=2 * reference.error, atol=1e-10)
        assert_moments(draws[name].values[0], mean.values, exact.sd[name].values)
    for first, second in itertools.combinations(names[:4], 2):
        a, b = (draws[name].values[0].reshape(4000, -1)[:, -1] for name in (first, second))
        u, v = (
            reference.values[x].reshape(len(reference.log_weights), -1) for x in (first, second)
        )
        cov = np.cov(u[:, -1], v[:, -1], aweights=special.softmax(reference.log_weights), ddof=0)
        correlation = cov[0, 1] / np.sqrt(cov[0, 0] * cov[1, 1])
        assert abs(np.corrcoef(a, b)[0, 1] - correlation) < 0.1 + reference.error
    if not any(type(rv.owner.op).__name__ == "FlatRV" for rv in model.free_RVs):
        assert abs(exact.log_evidence - reference.log_evidence) < reference.error
    return exact
