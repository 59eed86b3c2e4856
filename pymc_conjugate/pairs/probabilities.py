"""Pairs for probabilities: Beta and Dirichlet priors."""

from typing import Any, ClassVar

from pymc_conjugate.arrays import Array, Shape, append_axes, get_namespace
from pymc_conjugate.data.arguments import Argument
from pymc_conjugate.data.domains import COUNT, POSITIVE, PROBABILITY, SIMPLEX, require_condition
from pymc_conjugate.formulas import likelihoods
from pymc_conjugate.formulas.beta import Beta, Dirichlet
from pymc_conjugate.formulas.counts import (
    build_beta_binomial,
    build_beta_geometric,
    build_beta_negative_binomial,
)
from pymc_conjugate.formulas.dependence_structure import DependenceStructure
from pymc_conjugate.formulas.marginal import Marginal, build_categorical
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.reduction import Reduction
from pymc_conjugate.formulas.statistics import Tally
from pymc_conjugate.pairs.base import Pair
from pymc_conjugate.pairs.core import Hyperparameter


class BetaPair(Pair):
    """A Beta prior on ``p``."""

    alpha = Hyperparameter(POSITIVE, attribute="alpha")
    beta = Hyperparameter(POSITIVE, attribute="beta")
    _variables: ClassVar = {"p": ""}
    _support = PROBABILITY

    def __init__(self, alpha: Any, beta: Any) -> None:
        super().__init__(alpha=alpha, beta=beta)

    def _build_prior(self, alpha: Array, beta: Array) -> Beta:
        return Beta(alpha, beta)


class BetaBinomial(BetaPair):
    r"""``p ~ Beta(alpha, beta)`` and ``k ~ Binomial(n, p)``. Data: ``update(k, n=1)``.

    Parameters
    ----------
    alpha, beta : array of shape (...)
        Prior successes and failures.

    Notes
    -----
    With :math:`y` for ``k``:

    .. math::

        \alpha' &= \alpha + \sum_i y_i \\
        \beta' &= \beta + \sum_i (n_i - y_i) \\
        p(y) &= \frac{B(\alpha', \beta')}{B(\alpha, \beta)} \prod_i \binom{n_i}{y_i}

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> pmc.BetaBinomial(1, 1).update([2, 5], n=10)
    BetaBinomial(alpha=8, beta=14)
    """

    _data_arguments: ClassVar = {"k": Argument(COUNT), "n": Argument(COUNT, default=1)}
    _flat: ClassVar = {"alpha": 1, "beta": 1}
    _jeffreys: ClassVar = {"alpha": 0.5, "beta": 0.5}

    def _constrain_data(self, data: dict[str, Array]) -> dict[str, Array]:
        return data | {"k": require_condition("k", data["k"], data["k"] <= data["n"], "at most n")}

    def _reduce_data(self, reduction: Reduction, k: Array, n: Array) -> Tally:
        return likelihoods.compute_binomial_statistics(k, n).reduce(reduction)

    def _simulate_data(self, random: Random, size: Shape, p: Array, *, n: Array) -> Array:
        return random.binomial(n, p, size)

    def _build_predictive(self, n: Array) -> Marginal:
        return build_beta_binomial(self._distribution, n)


class BetaBernoulli(BetaPair):
    r"""``p ~ Beta(alpha, beta)`` and ``k ~ Bernoulli(p)``. Data: ``update(k)``.

    Parameters
    ----------
    alpha, beta : array of shape (...)
        Prior successes and failures.

    Notes
    -----
    With :math:`y` for ``k``:

    .. math::

        \alpha' &= \alpha + \sum_i y_i \\
        \beta' &= \beta + \sum_i (1 - y_i) \\
        p(y) &= \frac{B(\alpha', \beta')}{B(\alpha, \beta)}

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> pmc.BetaBernoulli(1, 1).update([True, False, True])
    BetaBernoulli(alpha=3, beta=2)
    """

    _data_arguments: ClassVar = {"k": Argument(COUNT)}
    _flat: ClassVar = {"alpha": 1, "beta": 1}
    _jeffreys: ClassVar = {"alpha": 0.5, "beta": 0.5}

    def _constrain_data(self, data: dict[str, Array]) -> dict[str, Array]:
        return {"k": require_condition("k", data["k"], data["k"] <= 1, "0 or 1")}

    def _reduce_data(self, reduction: Reduction, k: Array) -> Tally:
        return likelihoods.compute_bernoulli_statistics(k).reduce(reduction)

    def _simulate_data(self, random: Random, size: Shape, p: Array) -> Array:
        return random.binomial(1, p, size)

    def _build_predictive(self) -> Marginal:
        return Marginal("bernoulli", {"p": self._distribution.marginals()[0].mean})


class BetaGeometric(BetaPair):
    r"""``p ~ Beta(alpha, beta)`` and ``trials ~ Geometric(p)``. Data: ``update(trials)``.

    As in PyMC, the trials include the first success, so they start at 1.

    Parameters
    ----------
    alpha, beta : array of shape (...)
        Prior successes and failures.

    Notes
    -----
    With :math:`y` for ``trials``:

    .. math::

        \alpha' &= \alpha + N \\
        \beta' &= \beta + \sum_i (y_i - 1) \\
        p(y) &= \frac{B(\alpha', \beta')}{B(\alpha, \beta)}

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> pmc.BetaGeometric(1, 1).update([1, 4])
    BetaGeometric(alpha=3, beta=4)
    """

    _data_arguments: ClassVar = {"trials": Argument(COUNT)}
    _flat: ClassVar = {"alpha": 1, "beta": 1}
    _jeffreys: ClassVar = {"alpha": 0, "beta": 0.5}
    _properness_requirement = "an observation"

    def _constrain_data(self, data: dict[str, Array]) -> dict[str, Array]:
        trials = data["trials"]
        return {
            "trials": require_condition(
                "trials", trials, trials >= 1, "at least 1, with the success"
            )
        }

    def _reduce_data(self, reduction: Reduction, trials: Array) -> Tally:
        return likelihoods.compute_geometric_statistics(trials).reduce(reduction)

    def _simulate_data(self, random: Random, size: Shape, p: Array) -> Array:
        return 1 + random.negative_binomial(1.0, p, size)

    def _build_predictive(self) -> Marginal:
        return build_beta_geometric(self._distribution)


class BetaNegativeBinomial(BetaPair):
    r"""``p ~ Beta(alpha, beta)`` and ``failures ~ NegativeBinomial(n=n, p=p)``.

    Data: ``update(failures, n)``, for the failures before success ``n``, which may be any
    positive real number.

    Parameters
    ----------
    alpha, beta : array of shape (...)
        Prior successes and failures.

    Notes
    -----
    With :math:`y` for ``failures``:

    .. math::

        \alpha' &= \alpha + \sum_i n_i \\
        \beta' &= \beta + \sum_i y_i \\
        p(y) &= \frac{B(\alpha', \beta')}{B(\alpha, \beta)}
            \prod_i \frac{\Gamma(n_i + y_i)}{\Gamma(n_i) \, y_i!}

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> pmc.BetaNegativeBinomial(1, 1).update([0, 4], n=3)
    BetaNegativeBinomial(alpha=7, beta=5)
    """

    _data_arguments: ClassVar = {"failures": Argument(COUNT), "n": Argument(POSITIVE)}
    _flat: ClassVar = {"alpha": 1, "beta": 1}
    _jeffreys: ClassVar = {"alpha": 0, "beta": 0.5}
    _properness_requirement = "an observation"

    def _reduce_data(self, reduction: Reduction, failures: Array, n: Array) -> Tally:
        return likelihoods.compute_negative_binomial_statistics(failures, n).reduce(reduction)

    def _simulate_data(self, random: Random, size: Shape, p: Array, *, n: Array) -> Array:
        return random.negative_binomial(n, p, size)

    def _build_predictive(self, n: Array) -> Marginal:
        return build_beta_negative_binomial(self._distribution, n)


class DirichletPair(Pair):
    """A Dirichlet prior on ``p``."""

    a = Hyperparameter(POSITIVE, "k", attribute="a")
    _variables: ClassVar = {"p": "k"}
    _support = SIMPLEX

    def __init__(self, a: Any) -> None:
        super().__init__(a=a)

    def _build_prior(self, a: Array) -> Dirichlet:
        return Dirichlet(a)

    def _get_dependence(self, name: str) -> DependenceStructure:
        return super()._get_dependence(name)._replace(is_simplex=True)


class DirichletCategorical(DirichletPair):
    r"""``p ~ Dirichlet(a)`` and ``labels ~ Categorical(p)``. Data: ``update(labels)``.

    Parameters
    ----------
    a : array of shape (..., k)
        Prior counts of the labels ``0 .. k - 1``. The index of a pandas Series, or the categories
        of categorical data, give them names.

    Notes
    -----
    With :math:`y` for ``labels``, and :math:`e(j)` the unit vector along category :math:`j`:

    .. math::

        a' &= a + \sum_i e(y_i) \\
        p(y) &= \frac{B(a')}{B(a)}

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> pmc.DirichletCategorical([1, 1, 1]).update([0, 2, 2])
    DirichletCategorical(a=[2., 1., 3.])
    """

    _data_arguments: ClassVar = {"labels": Argument(COUNT, category_axis="k")}
    _flat: ClassVar = {"a": 1}
    _jeffreys: ClassVar = {"a": 0.5}

    def _constrain_data(self, data: dict[str, Array]) -> dict[str, Array]:
        labels, k = data["labels"], self._state.sizes["k"]
        return {
            "labels": require_condition("labels", labels, labels < k, f"below the {k} categories")
        }

    def _reduce_data(self, reduction: Reduction, labels: Array) -> Tally:
        return Tally(reduction.tabulate(labels, self._state.sizes["k"]), 0.0)

    def _simulate_data(self, random: Random, size: Shape, p: Array) -> Array:
        return random.categorical(p, size)

    def _build_predictive(self) -> Marginal:
        return build_categorical(self._distribution.marginals()[0].mean)


class DirichletMultinomial(DirichletPair):
    r"""``p ~ Dirichlet(a)`` and ``counts ~ Multinomial(n, p)``. Data: ``update(counts, n=None)``.

    ``counts`` has shape (..., k). ``n`` defaults to each row's total, and to 1 in a predictive.

    Parameters
    ----------
    a : array of shape (..., k)
        Prior counts.

    Notes
    -----
    With :math:`y` for ``counts``, and a multinomial coefficient per row:

    .. math::

        a' &= a + \sum_i y_i \\
        p(y) &= \frac{B(a')}{B(a)} \prod_i \binom{n_i}{y_i}

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> pmc.DirichletMultinomial([1, 1, 1]).update([[3, 0, 1], [2, 2, 0]])
    DirichletMultinomial(a=[6., 3., 2.])
    """

    _data_arguments: ClassVar = {"counts": Argument(COUNT, "k"), "n": Argument(COUNT, default=None)}
    _flat: ClassVar = {"a": 1}
    _jeffreys: ClassVar = {"a": 0.5}

    def _get_known_arguments(self) -> dict[str, Argument]:
        return {"n": Argument(COUNT, default=1)}

    def _constrain_data(self, data: dict[str, Array]) -> dict[str, Array]:
        counts = data["counts"]
        total = counts.sum(axis=-1)
        n = data.get("n", total)
        has_total_n = get_namespace(total, n).equal(total, n)
        return {
            "counts": require_condition("counts", counts, has_total_n, "rows that add up to n", 1),
            "n": n,
        }

    def _reduce_data(self, reduction: Reduction, counts: Array, n: Array) -> Tally:
        return likelihoods.compute_multinomial_statistics(counts).reduce(reduction, core=1)

    def _simulate_data(self, random: Random, size: Shape, p: Array, *, n: Array) -> Array:
        return random.multinomial(n, p, size)

    def _build_predictive(self, n: Array) -> Marginal:
        return build_beta_binomial(self._distribution.category_marginals(), append_axes(n, 1))
