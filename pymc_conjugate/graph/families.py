"""The parameter layouts and transforms of PyMC's distributions."""

from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
import scipy
from pymc.distributions import transforms
from pytensor import scalar
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random import basic as random
from pytensor.tensor.random.op import RandomVariable

from pymc_conjugate import internals
from pymc_conjugate.distributions import population, wishart
from pymc_conjugate.errors import UnsupportedGraphError
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.internals import PartialObservedRV

PARTIALLY_OBSERVED_MVNORMAL = "MvNormal with missing entries"
# The families that remain Gaussian terms when some entries are missing, under the same name.
_STRUCTURED_FAMILIES = "GaussianRandomWalk", "MvGaussianRandomWalk", "AR", "CAR"
_AR_INITIAL_FAMILIES = "Normal", "MvNormal", "GaussianRandomWalk", "AR"

# The family name and parameter names by exact op type, since a subclass may change the density.
_LAYOUTS: dict[type, tuple[str, ...]] = {
    random.NormalRV: ("Normal", "mu", "sigma"),
    random.LogNormalRV: ("LogNormal", "mu", "sigma"),
    random.MvNormalRV: ("MvNormal", "mu", "cov"),
    internals.MatrixNormalRV: ("MatrixNormal", "mu", "rowchol", "colchol"),
    internals.ZeroSumNormalRV: ("ZeroSumNormal", "sigma", "support_shape"),
    internals.CARRV: ("CAR", "mu", "W", "alpha", "tau", "W_is_valid"),
    internals.ICARRV: ("ICAR", "W", "sigma", "zero_sum_stdev"),
    internals.FlatRV: ("Flat",),
    internals.HalfFlatRV: ("HalfFlat",),
    random.BetaRV: ("Beta", "alpha", "beta"),
    internals.BetaClippedRV: ("Beta", "alpha", "beta"),
    random.UniformRV: ("Uniform", "lower", "upper"),
    random.DirichletRV: ("Dirichlet", "a"),
    random.GammaRV: ("Gamma", "alpha", "scale"),
    random.ExponentialRV: ("Exponential", "scale"),
    random.InvGammaRV: ("InverseGamma", "alpha", "beta"),
    internals.PyMCWishartRV: ("Wishart", "nu", "scale_chol"),
    wishart.WishartRV: ("Wishart", "nu", "V"),
    wishart.InverseWishartRV: ("InverseWishart", "nu", "Psi"),
    random.BernoulliRV: ("Bernoulli", "p"),
    random.BinomialRV: ("Binomial", "n", "p"),
    random.GeometricRV: ("Geometric", "p"),
    random.NegBinomialRV: ("NegativeBinomial", "n", "p"),
    random.CategoricalRV: ("Categorical", "p"),
    random.MultinomialRV: ("Multinomial", "n", "p"),
    random.PoissonRV: ("Poisson", "mu"),
    random.LaplaceRV: ("Laplace", "mu", "b"),
    random.ParetoRV: ("Pareto", "alpha", "m"),
    random.VonMisesRV: ("VonMises", "mu", "kappa"),
    internals.WeibullBetaRV: ("Weibull", "alpha", "beta"),
    random.HyperGeometricRV: ("HyperGeometric", "k", "rest", "n"),
    random.BetaBinomialRV: ("BetaBinomial", "n", "alpha", "beta"),
    population.ShiftedBetaBinomialRV: ("ShiftedBetaBinomial", "alpha", "beta", "N", "found"),
    internals.DiscreteUniformRV: ("DiscreteUniform", "lower", "upper"),
}


class Family(NamedTuple):
    """A distribution's name and parameters. ``parameters`` is None if its layout is unknown."""

    name: str
    parameters: dict[str, Variable] | None


def get_family(graph: ModelGraph, term: Variable) -> Family:
    """The family of ``term``, in the parameterisation in which it is conjugate."""
    if term in graph.potentials:
        return Family("Potential", None)
    if parts := get_partially_observed(graph, term):
        joint = _read_family(parts[0])
        if joint.name == "MvNormal":
            return (
                Family("Imputed", {})
                if graph.is_free(term)
                else joint._replace(name=PARTIALLY_OBSERVED_MVNORMAL)
            )
        if joint.name in _STRUCTURED_FAMILIES and joint.parameters is not None:
            return Family("Imputed", {}) if graph.is_free(term) else joint
    if type(term.owner.op) is internals.AutoRegressiveRV and term in graph.observed:
        return _read_autoregression(term, graph.observed[term])
    if type(term.owner.op) is internals.CensoredRV:
        return _read_right_censored(graph, term)
    return _reparameterize(graph, term)


def _reparameterize(graph: ModelGraph, rv: Variable) -> Family:
    """The family of ``rv``, converted where PyMC's parameters are not the conjugate ones."""
    name, parameters = family = _read_family(rv)
    if parameters is None or name not in ("Weibull", "HyperGeometric"):
        return family
    if name == "Weibull":
        parameters = {
            "alpha": parameters["alpha"],
            "beta_to_alpha": _build_weibull_power(graph, **parameters),
        }
    else:
        k, rest = parameters["k"], parameters["rest"]
        operands = _get_operands(graph, rest, scalar.Sub)
        is_complement = operands and _strip_expand_dims(graph, operands[1]) is _strip_expand_dims(
            graph, k
        )
        parameters = {"N": operands[0] if is_complement else k + rest, "k": k, "n": parameters["n"]}
    return Family(name, {key: pt.atleast_Nd(x, n=rv.ndim) for key, x in parameters.items()})


def _strip_expand_dims(graph: ModelGraph, x: Variable) -> Variable:
    """An expression without the leading axes that broadcasting has given it."""
    x = graph.resolve(x)
    while x.owner and isinstance(x.owner.op, DimShuffle) and x.owner.op.is_left_expand_dims:
        x = graph.resolve(x.owner.inputs[0])
    return x


def _get_operands(graph: ModelGraph, x: Variable, op: type) -> list[Variable]:
    """The inputs of ``x`` if its op is an instance of ``op``, and otherwise an empty list."""
    x = _strip_expand_dims(graph, x)
    return x.owner.inputs if x.owner and isinstance(nodes.get_core_op(x.owner), op) else []


def _build_weibull_power(graph: ModelGraph, alpha: Variable, beta: Variable) -> Variable:
    """``beta ** alpha``. An unknown ``alpha`` cancels if ``beta`` is ``x ** (c / alpha)``."""
    if graph.get_parents(alpha) and (power := _get_operands(graph, beta, scalar.Pow)):
        base, exponent = power
        ratio = _get_operands(graph, exponent, scalar.TrueDiv)
        if ratio and _strip_expand_dims(graph, ratio[1]) is _strip_expand_dims(graph, alpha):
            return base ** ratio[0].astype("float64")
    return beta**alpha


def _read_right_censored(graph: ModelGraph, term: Variable) -> Family:
    """The family of observed lifetimes censored at a known time. Other cases have no layout."""
    lifetime, lower, upper = term.owner.inputs
    name, parameters = _reparameterize(graph, lifetime)
    if (
        name not in ("Exponential", "Weibull")
        or parameters is None
        or term not in graph.observed
        or graph.get_parents(lower, upper)
        or not np.all(graph.evaluate_constant(lower) <= 0)
    ):
        return Family("Censored", None)
    parameters = parameters | {"censored": pt.eq(term, upper)}
    padded = {key: pt.atleast_Nd(x, n=term.ndim) for key, x in parameters.items()}
    return Family(f"right-censored {name}", padded)


def get_partially_observed(graph: ModelGraph, rv: Variable) -> tuple[Variable, Variable] | None:
    """For either part of an array with missing entries: its joint distribution and full value."""
    if type(rv.owner.op) is not PartialObservedRV or len(graph.get_siblings(rv)) < 2:
        return None
    (joint, mask), (observed, missing) = rv.owner.inputs[:2], rv.owner.outputs[:2]
    return joint, pt.zeros(graph.get_declared_shape(joint))[mask].set(missing)[~mask].set(observed)


def get_missing_mask(graph: ModelGraph, rv: Variable) -> np.ndarray:
    """For a variable that `get_partially_observed` accepts: True where an entry is missing."""
    return graph.evaluate_constant(rv.owner.inputs[1])


def _read_family(rv: Variable) -> Family:
    node = rv.owner
    if layout := _LAYOUTS.get(type(node.op)):
        return Family(layout[0], dict(zip(layout[1:], node.op.dist_params(node), strict=True)))
    if type(node.op) is internals.RandomWalkRV:
        return _read_random_walk(*node.inputs[:2])
    if type(node.op) is internals.AutoRegressiveRV:
        return _read_autoregression(rv)
    if isinstance(node.op, internals.MinibatchRandomVariable):
        return Family("minibatch or `total_size`", None)
    print_name = getattr(node.op, "_print_name", ("Unknown",))[0]
    name = type(node.op).__name__.removesuffix("RV") if print_name == "Unknown" else print_name
    return Family("LKJCholeskyCov" if name == "_lkjcholeskycov" else name, None)


def get_parameters(rv: Variable) -> list[Variable]:
    """The parameters of any distribution, in its node's order."""
    return list(rv.owner.op.dist_params(rv.owner))


def _read_random_walk(initial: Variable, innovations: Variable) -> Family:
    """The mean and scale of the initial value and of each innovation, with time last."""
    components = [(_read_family(x), x) for x in (initial, innovations)]
    (first, _), (step, _) = components
    if first.name == step.name == "MvNormal" and step.parameters:
        return Family("MvGaussianRandomWalk", step.parameters | _prefix_initial_parameters(first))
    if any(family.name != "Normal" for family, _ in components):
        return Family("RandomWalk", None)

    def concatenate_parameter(name: str) -> Variable:
        broadcast = [
            pt.second(x, family.parameters[name]) for family, x in components if family.parameters
        ]
        return pt.moveaxis(pt.concatenate(broadcast), 0, -1)

    return Family(
        "GaussianRandomWalk",
        {"mu": concatenate_parameter("mu"), "sigma": concatenate_parameter("sigma")},
    )


def _prefix_initial_parameters(family: Family) -> dict[str, Variable]:
    return {f"init_{name}": x for name, x in (family.parameters or {}).items()}


def _read_autoregression(rv: Variable, data: Variable | None = None) -> Family:
    """``mu`` and ``sigma`` describe each step after its lags, times ``rho``, are subtracted.

    Given ``data``, the lags are known regressors: they are part of ``mu``, and there is no ``rho``.
    """
    op, (rho, sigma, initial, *_) = rv.owner.op, rv.owner.inputs
    family = _read_family(initial)
    if family.name not in _AR_INITIAL_FAMILIES or family.parameters is None:
        return Family("AR", None)
    mean = rho[..., :1] if op.constant_term else pt.zeros((), "float64")
    parameters = {"sigma": sigma[..., None]} | _prefix_initial_parameters(family)
    order, start = op.ar_order, int(op.constant_term)
    if data is None:
        return Family("AR", parameters | {"mu": mean, "rho": rho[..., start : start + order]})
    for lag in range(1, order + 1):
        mean = mean + rho[..., start + lag - 1, None] * data[..., order - lag : -lag]
    return Family("AR", parameters | {"mu": mean})


def get_autoregression_parts(rv: Variable) -> tuple[Variable, int]:
    """The distribution of the initial values of a ``pm.AR``, and their number."""
    return rv.owner.inputs[2], rv.owner.op.ar_order


def get_random_walk_parts(rv: Variable) -> tuple[Variable, Variable]:
    """The distributions of a walk's initial value and of its innovations, with time first."""
    return rv.owner.inputs[0], rv.owner.inputs[1]


def read_adjacency(graph: ModelGraph, matrix: Variable) -> scipy.sparse.csr_array:
    """The value of the known ``W`` of a CAR or ICAR. A sparse matrix is not made dense."""
    matrix = _strip_expand_dims(graph, matrix)
    if matrix.owner and nodes.is_sparse(matrix.owner.inputs[0]):
        from pytensor import sparse  # Already loaded, since the graph has a sparse variable.

        if isinstance(matrix.owner.op, sparse.DenseFromSparse):
            matrix = matrix.owner.inputs[0]
    value = graph.evaluate_constant(matrix)
    return scipy.sparse.csr_array(value.reshape(value.shape[-2:])).astype(float)


def get_mixture_parameters(rv: Variable) -> tuple[Variable, list[Variable]] | None:
    """The weights and the components of a ``pm.Mixture``."""
    if type(rv.owner.op) is not internals.MixtureRV:
        return None
    _, weights, *components = rv.owner.inputs
    return weights, components


def _has_single_family(components: list[Variable]) -> bool:
    op = components[0].owner.op
    return isinstance(op, RandomVariable) and all(type(x.owner.op) is type(op) for x in components)


def find_observed_mixtures(graph: ModelGraph) -> dict[Variable, tuple[Variable, list[Variable]]]:
    """Return the weights and components of each observed mixture of a single family."""
    parts = {rv: get_mixture_parameters(rv) for rv in graph.observed}
    return {
        rv: parameters
        for rv, parameters in parts.items()
        if parameters and _has_single_family(parameters[1])
    }


def is_support_preserved(graph: ModelGraph, rv: Variable) -> bool:
    """Whether the transform of the free variable ``rv`` maps onto its distribution's support."""
    if rv not in graph.preserved_supports:  # A default transform may take milliseconds to build.
        graph.preserved_supports[rv] = _has_equivalent_transform(graph, rv)
    return graph.preserved_supports[rv]


def _has_equivalent_transform(graph: ModelGraph, rv: Variable) -> bool:
    transform = graph.model.rvs_to_transforms.get(rv)
    if transform is None:
        return True
    default = internals.get_default_transform(rv.owner.op, rv)
    if isinstance(transform, internals.IntervalTransform):
        if not isinstance(default, internals.IntervalTransform):
            return False
        bounds, default_bounds = (t.args_fn(*rv.owner.inputs) for t in (transform, default))
        return all(_is_same_bound(graph, a, b) for a, b in zip(bounds, default_bounds, strict=True))
    if isinstance(default, internals.LogTransform) and type(transform) is transforms.LogExpM1:
        return True
    has_same_axes = getattr(transform, "zerosum_axes", ()) == getattr(default, "zerosum_axes", ())
    return type(transform) is type(default) and has_same_axes


def get_transform_parents(graph: ModelGraph, rv: Variable) -> frozenset[Variable]:
    """The other free variables that a free variable's transform reads, as for its bounds."""
    transform = graph.model.rvs_to_transforms.get(rv)
    if transform is None:
        return frozenset()
    return graph.get_parents(transform.forward(rv, *rv.owner.inputs)) - {rv}


def require_supported_model(graph: ModelGraph) -> None:
    """Raise `UnsupportedGraphError` for a model that only ``pm.sample`` can sample."""
    if not all(map(nodes.is_array, graph.terms)):
        raise UnsupportedGraphError(
            "it has a `pymc.dims` variable whose distribution or transform is not supported"
        )
    for rv in graph.free:
        # A bound that only a transform imposes appears in no density, so it must be constant.
        if not is_support_preserved(graph, rv) and get_transform_parents(graph, rv):
            raise UnsupportedGraphError(
                f"the transform of `{rv.name}` has bounds that depend on unknowns"
            )


def _is_same_bound(graph: ModelGraph, first: Any, second: Any) -> bool:
    if first is None or second is None:
        return first is second
    first, second = pt.as_tensor(first), pt.as_tensor(second)
    if graph.get_parents(first, second):
        return first is second
    return bool(np.all(graph.evaluate_constant(first) == graph.evaluate_constant(second)))
