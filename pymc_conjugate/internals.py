"""Every undocumented name that the package imports from PyMC, PyTensor and ArviZ.

A release of a library may move or change these. No other module imports them directly, so
this is the one list to review for an upgrade. ``tests/test_internals.py`` enforces that.
"""

from typing import Any

from pymc.backends.arviz import (
    coords_and_dims_for_inferencedata,
    dict_to_dataset_drop_incompatible_coords,
    find_constants,
    find_observations,
)
from pymc.distributions.censored import CensoredRV
from pymc.distributions.continuous import (
    AsymmetricLaplaceRV,
    BetaClippedRV,
    ExGaussianRV,
    FlatRV,
    HalfCauchyRV,
    HalfFlatRV,
    HalfStudentTRV,
    KumaraswamyRV,
    MoyalRV,
    RiceRV,
    SkewNormalRV,
    SkewStudentTRV,
    TruncatedNormalRV,
    WaldRV,
    WeibullBetaRV,
)
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.discrete import DiscreteUniformRV, DiscreteWeibullRV
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import DiracDeltaRV, PartialObservedRV, support_point
from pymc.distributions.distribution import _support_point as dispatch_support_point
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.mixture import _HurdleRV as HurdleRV
from pymc.distributions.multivariate import (
    CARRV,
    ICARRV,
    DirichletMultinomialRV,
    KroneckerNormalRV,
    LKJCorrRV,
    MatrixNormalRV,
    MvStudentTRV,
    StickBreakingWeightsRV,
    ZeroSumNormalRV,
)
from pymc.distributions.multivariate import WishartRV as PyMCWishartRV
from pymc.distributions.multivariate import _LKJCholeskyCovRV as LKJCholeskyCovRV
from pymc.distributions.shape_utils import implicit_size_from_params
from pymc.distributions.simulator import SimulatorRV
from pymc.distributions.timeseries import AutoRegressiveRV, RandomWalkRV
from pymc.distributions.transforms import CholeskyCovTransform
from pymc.distributions.transforms import _default_transform as get_default_transform
from pymc.distributions.truncated import TruncatedRV
from pymc.initial_point import convert_str_to_rv_dict, make_initial_point_expression
from pymc.logprob.abstract import _logprob as dispatch_logprob
from pymc.logprob.abstract import _logprob_helper as build_logprob
from pymc.logprob.transforms import (
    CircularTransform,
    IntervalTransform,
    LogOddsTransform,
    LogTransform,
)
from pymc.logprob.utils import CheckParameterValue, ParameterValueError
from pymc.model.core import BaseModel, FrozenModel
from pymc.progress_bar import create_simple_progress
from pymc.pytensorf import normalize_rng_param
from pymc.sampling.mcmc import assign_step_methods
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.compound import BlockedStep, StepMethodState
from pymc.util import get_random_generator
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.assumptions.specify import SpecifyAssumptions
from pytensor.conditional.op import IfElse
from pytensor.graph.replace import _vectorize_node as dispatch_vectorize_node
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.linalg.summary import Det
from pytensor.tensor.random.rewriting import local_dimshuffle_rv_lift
from pytensor.tensor.random.utils import normalize_size_param
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.subtensor import unflatten_index_variables

__all__ = [
    "CARRV",
    "ICARRV",
    "STEP_METHODS",
    "AsymmetricLaplaceRV",
    "AutoRegressiveRV",
    "BaseModel",
    "BetaClippedRV",
    "BlockedStep",
    "CensoredRV",
    "CheckParameterValue",
    "Cholesky",
    "CholeskyCovTransform",
    "CircularTransform",
    "CustomDistRV",
    "CustomSymbolicDistRV",
    "Det",
    "DiracDeltaRV",
    "DirichletMultinomialRV",
    "DiscreteUniformRV",
    "DiscreteWeibullRV",
    "ExGaussianRV",
    "FlatRV",
    "FrozenModel",
    "HalfCauchyRV",
    "HalfFlatRV",
    "HalfStudentTRV",
    "HurdleRV",
    "IfElse",
    "IntervalTransform",
    "JoinDims",
    "KroneckerNormalRV",
    "KumaraswamyRV",
    "LKJCholeskyCovRV",
    "LKJCorrRV",
    "LogOddsTransform",
    "LogTransform",
    "MatrixInverse",
    "MatrixNormalRV",
    "MinibatchRandomVariable",
    "MixtureRV",
    "MoyalRV",
    "MvStudentTRV",
    "ParameterValueError",
    "PartialObservedRV",
    "PyMCWishartRV",
    "RandomWalkRV",
    "RiceRV",
    "SimulatorRV",
    "SkewNormalRV",
    "SkewStudentTRV",
    "Solve",
    "SolveTriangular",
    "SpecifyAssumptions",
    "SplitDims",
    "StepMethodState",
    "StickBreakingWeightsRV",
    "TruncatedNormalRV",
    "TruncatedRV",
    "WaldRV",
    "WeibullBetaRV",
    "ZeroSumNormalRV",
    "assign_step_methods",
    "build_logprob",
    "check_parameters",
    "convert_str_to_rv_dict",
    "coords_and_dims_for_inferencedata",
    "create_simple_progress",
    "dict_to_dataset_drop_incompatible_coords",
    "dispatch_logprob",
    "dispatch_support_point",
    "dispatch_vectorize_node",
    "find_constants",
    "find_observations",
    "get_default_transform",
    "get_random_generator",
    "has_random_function",
    "implicit_size_from_params",
    "local_dimshuffle_rv_lift",
    "make_initial_point_expression",
    "make_loo_result",
    "normalize_rng_param",
    "normalize_size_param",
    "support_point",
    "unflatten_index_variables",
]


def has_random_function(op: Any) -> bool:
    """Whether the `CustomDistRV` ``op`` was given a ``random`` function."""
    return not op._random_fn.__qualname__.startswith("default_not_implemented")


def make_loo_result(**fields: Any) -> Any:
    """The object that ``az.loo`` returns. ArviZ is slow to import, so it is imported here."""
    from arviz_stats import ELPDDataLOO

    return ELPDDataLOO(**fields)
