"""Ancestral sampling: draw a variable from its prior given its parents, without compiling."""

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random import basic as random
from pytensor.tensor.random.op import RandomVariable

from pymc_conjugate import internals
from pymc_conjugate.arrays import pad_after_batch
from pymc_conjugate.distributions import population, wishart
from pymc_conjugate.errors import UnsupportedGraphError
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.kernels import get_working_dtype
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.internals import DiracDeltaRV

_SUPPORTED_MODULE_PREFIXES = "pymc.distributions", "pytensor.", "pymc_conjugate."

TESTED_GENERATORS = frozenset(
    [
        *(random.NormalRV, random.HalfNormalRV, random.LogNormalRV, random.StudentTRV),
        *(random.UniformRV, random.TriangularRV, random.GammaRV, random.InvGammaRV),
        *(random.ExponentialRV, random.ParetoRV, random.GumbelRV, random.CauchyRV),
        *(random.LaplaceRV, random.LogisticRV, random.VonMisesRV, random.MvNormalRV),
        *(random.DirichletRV, random.BernoulliRV, random.BinomialRV, random.BetaBinomialRV),
        *(random.PoissonRV, random.NegBinomialRV, random.GeometricRV, random.HyperGeometricRV),
        *(random.CategoricalRV, random.MultinomialRV),
        *(random.BetaRV, internals.TruncatedNormalRV, internals.WaldRV),
        *(internals.SkewNormalRV, internals.SkewStudentTRV, internals.RiceRV),
        *(internals.MoyalRV, internals.KumaraswamyRV, internals.AsymmetricLaplaceRV),
        *(internals.HalfCauchyRV, internals.HalfStudentTRV, internals.WeibullBetaRV),
        *(internals.ExGaussianRV, internals.DiscreteUniformRV, internals.DiscreteWeibullRV),
        *(internals.MvStudentTRV, internals.MatrixNormalRV, internals.KroneckerNormalRV),
        *(internals.DirichletMultinomialRV, internals.StickBreakingWeightsRV),
        *(internals.ZeroSumNormalRV, internals.PyMCWishartRV),
        *(internals.MixtureRV, internals.RandomWalkRV, internals.CensoredRV, DiracDeltaRV),
        *(wishart.WishartRV, wishart.InverseWishartRV, population.ShiftedBetaBinomialRV),
    ]
)
"""The op types whose draws a test compares with their log density.

PyMC's generators for CAR and Truncated are absent because they disagree with it.
"""


def has_tested_generator(graph: ModelGraph, rv: Variable) -> bool:
    """Whether ``rv``, and each component distribution of it, is in `TESTED_GENERATORS`."""
    blockers = graph.random_variables
    components = [x for x in ancestors(rv.owner.inputs, blockers) if x not in blockers]
    return all(
        type(x.owner.op) in TESTED_GENERATORS for x in [rv, *components] if nodes.is_random(x)
    )


def draw_forward(
    point: EvaluationContext, rv: Variable, rng: np.random.Generator, size: int
) -> np.ndarray:
    """``size`` draws of ``rv``, one for each point of the batch.

    Raises `UnsupportedGraphError` if the draws might not follow the log density.
    """
    op, graph = rv.owner.op, point.graph
    if rv in graph.empty_variables:
        return np.zeros((size, *graph.get_shape(rv)), get_working_dtype(rv))
    # Nothing guarantees that a custom distribution's generator matches its log density.
    if (
        not nodes.is_random(rv)
        or not type(op).__module__.startswith(_SUPPORTED_MODULE_PREFIXES)
        or nodes.inherits_from(op, internals.CustomDistRV, internals.CustomSymbolicDistRV)
    ):
        raise UnsupportedGraphError(f"`{rv}` has a custom distribution")
    if len(graph.get_siblings(rv)) > 1:
        raise UnsupportedGraphError(f"`{rv}` is only a part of a joint distribution")
    if isinstance(op, RandomVariable):
        return _draw_random_variable(point, rv, rng, size)
    inner = op.fgraph.bind(rv.owner.inputs)[rv.index]
    inner_variables = ancestors([inner], blockers=[*graph.free, *graph.observed])
    if any(not graph.is_leaf(x) and _has_inner_randomness(x) for x in inner_variables):
        raise UnsupportedGraphError(f"`{rv}` is drawn in a loop")
    point, visited = point.with_values({}), set(point.values)
    for x in nodes.iterate_post_order(
        graph.resolve(inner), visited.__contains__, graph.get_value_inputs
    ):
        visited.add(x)
        if nodes.is_random(x):
            point.add(x, draw_forward(point, x, rng, size))
    return np.broadcast_to(point[inner], (size, *graph.get_shape(rv)))


def _has_inner_randomness(variable: Variable) -> bool:
    op = variable.owner.op
    return isinstance(op, HasInnerGraph) and any(map(nodes.is_random, op.fgraph.variables))


def _draw_random_variable(
    point: EvaluationContext, rv: Variable, rng: np.random.Generator, size: int
) -> np.ndarray:
    op, shape = rv.owner.op, point.graph.get_declared_shape(rv)
    batch_shape = (size, *shape[: len(shape) - op.ndim_supp])
    parameters = []
    for parameter, core_ndim in zip(op.dist_params(rv.owner), op.ndims_params, strict=True):
        parameters.append(pad_after_batch(point[parameter], len(batch_shape) - 1 + core_ndim))
    try:
        return np.asarray(op.rng_fn(rng, *parameters, batch_shape), get_working_dtype(rv)).reshape(
            size, *shape
        )
    except (NotImplementedError, ValueError, TypeError) as error:
        raise UnsupportedGraphError(f"`{rv}` cannot be drawn: {error}") from None
