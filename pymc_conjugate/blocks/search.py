"""Find the blocks of a model, and a reason for every variable that is in none."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.base import Block, format_names
from pymc_conjugate.blocks.custom import REGISTRY, CustomBlock
from pymc_conjugate.blocks.families.base import ConjugateFamily
from pymc_conjugate.blocks.families.beta import BetaFamily
from pymc_conjugate.blocks.families.catalogue import read_prior
from pymc_conjugate.blocks.families.dirichlet import DirichletFamily
from pymc_conjugate.blocks.family import FamilyBlock
from pymc_conjugate.blocks.gaussian import scaling
from pymc_conjugate.blocks.gaussian.block import GaussianBlock
from pymc_conjugate.blocks.gaussian.design import Design, build_design
from pymc_conjugate.blocks.gaussian.scaled import ScaledBlock
from pymc_conjugate.blocks.gaussian.system import System
from pymc_conjugate.blocks.gaussian.terms import (
    GaussianTerm,
    build_gaussian_term,
    is_gaussian,
    is_gaussian_prior,
)
from pymc_conjugate.blocks.likelihood import describe_term, suggest_prior
from pymc_conjugate.blocks.merged_rows import merge_rows
from pymc_conjugate.blocks.noncentred_wishart import NoncentredWishartBlock
from pymc_conjugate.blocks.probability_tree import ProbabilityTreeBlock, is_categorical
from pymc_conjugate.dependence.indexed import ExpressionIndexer
from pymc_conjugate.dependence.linearity import find_non_affine_variables
from pymc_conjugate.dependence.weights import get_likelihood_family
from pymc_conjugate.errors import ConjugacyError, InferenceError
from pymc_conjugate.graph.families import is_support_preserved
from pymc_conjugate.graph.model_graph import ModelGraph

_MIN_ROWS_TO_REDUCE = 20


class _Proposal(NamedTuple):
    variables: frozenset[Variable]
    terms: frozenset[Variable]
    build: Callable[[], Block]


class BlockSearch:
    """One search among some candidates, in a model without the ``dropped`` variables.

    Blocks share no term, so all of them can be integrated out at once. Where two compete for a
    term, the one with more elements wins. With ``merges_rows``, large Normal terms go through
    `merge_rows`, and then have no leave-one-out densities.
    """

    def __init__(
        self,
        graph: ModelGraph,
        candidates: Iterable[Variable],
        dropped: Iterable[Variable] = (),
        *,
        merges_rows: bool = False,
    ) -> None:
        self._merges_rows = merges_rows
        self.graph, self._dropped = graph, frozenset(dropped)
        self.blocks: list[Block] = []
        self.reasons: dict[Variable, str] = {}
        self._get_family = cache(partial(get_likelihood_family, graph))
        self._get_gaussian_term = cache(self._build_gaussian_term)
        self._get_design = cache(self._build_design)
        self._indexer = ExpressionIndexer(graph)
        self._joint_failures: dict[Variable, str] = {}
        self._block_by_term: dict[Variable, Block] = {}
        eligible = [rv for rv in graph.sort_topologically(candidates) if self._is_eligible(rv)]
        self._components = self._find_gaussian_components(eligible)
        trees = self._propose_probability_trees(eligible)
        # Among proposals of equal size the first is preferred, and so is its reason for failing.
        proposals = [
            *map(self._propose_gaussian_block, self._components),
            *(x for x in trees if not self._is_single_dirichlet(x)),
            *self._propose_family_blocks(eligible),
            *filter(self._is_single_dirichlet, trees),
        ]
        for proposal in sorted(proposals, key=lambda x: -graph.get_size(*x.variables)):
            self._try_proposal(proposal)
        for rv in graph.sort_topologically(self.reasons) if REGISTRY else ():
            self._try_registered_pairs(rv)

    def _get_children(self, *variables: Variable) -> set[Variable]:
        return {x for rv in variables for x in self.graph.children[rv]} - self._dropped

    def _is_eligible(self, rv: Variable) -> bool:
        family = self._get_family(rv)
        if not is_gaussian_prior(family) and not read_prior(self.graph, rv):
            self.reasons[rv] = (
                f"its prior, {family.name}, is not conjugate{self._suggest_prior(rv)}"
            )
        elif not is_support_preserved(self.graph, rv):
            self.reasons[rv] = "its transform may change its support"
        elif not self.graph.get_size(rv):
            self.reasons[rv] = "it is empty"
        return rv not in self.reasons

    def _suggest_prior(self, rv: Variable) -> str:
        """Return a clause that names a conjugate prior, if one exists for the variable's role."""
        graph, terms = self.graph, self.graph.sort_topologically(self._get_children(rv))
        children = [self._get_family(term) for term in terms]
        if not children or "float" not in rv.dtype or rv.owner.op.ndim_supp:
            return ""
        if all(map(is_gaussian, children)):
            means = [x.parameters["mu"] for x in children if x.parameters and "mu" in x.parameters]
            if rv in (parents := graph.get_parents(*means)):
                latent = {
                    x for x in parents if graph.is_free(x) and is_gaussian(self._get_family(x))
                }
                is_coefficient = rv not in find_non_affine_variables(
                    graph, dict.fromkeys(means, ""), latent | {rv}
                )
                return "; a Normal prior on a coefficient would be" if is_coefficient else ""
            return "; a Gamma prior on a precision, or InverseGamma on a variance, can be"
        return self._suggest_for_term(terms[0])

    def _suggest_for_term(self, term: Variable) -> str:
        """With several unknowns, as in a regression, no change of one prior gives conjugacy."""
        has_one_parent = len(self.graph.term_parents[term]) == 1
        return suggest_prior(self._get_family(term).name) if has_one_parent else ""

    def _find_gaussian_components(self, eligible: list[Variable]) -> list[frozenset[Variable]]:
        graph, means = self.graph, {}
        remaining = {rv for rv in eligible if is_gaussian(self._get_family(rv))}

        def reject(variables: Iterable[Variable], reason: str) -> None:
            self.reasons.update(dict.fromkeys(remaining.intersection(variables), reason))
            remaining.difference_update(variables)

        for term in graph.sort_topologically(self._get_children(*remaining)):
            family = self._get_family(term)
            if not is_gaussian(family):
                reason = f"{describe_term(graph, term)} depends on it, and is not Gaussian"
                reject(graph.term_parents[term], reason + self._suggest_for_term(term))
                continue
            for name, parameter in (family.parameters or {}).items():
                if name.endswith("mu"):
                    means[parameter] = f"the mean of `{term.name}`"
                else:
                    reject(
                        graph.get_parents(parameter),
                        f"the `{name}` of `{term.name}` depends on it, and a Gaussian prior is "
                        "conjugate only through the mean",
                    )
        for rv, reason in find_non_affine_variables(graph, means, remaining).items():
            reject([rv], reason)
        return self._group_by_shared_terms(remaining)

    def _group_by_shared_terms(
        self,
        variables: set[Variable],
        *,
        include_priors: bool = True,
        terms: Iterable[Variable] | None = None,
    ) -> list[frozenset[Variable]]:
        """Return the connected components, where variables that share a term are adjacent."""
        graph = self.graph
        # Importing SciPy's DisjointSet takes 20 ms, which is as long as solving a small model.
        components = {rv: {rv} for rv in graph.sort_topologically(variables)}
        for term in self._get_children(*variables) if terms is None else terms:
            scope = graph.term_parents[term] | ({term} if include_priors else set())
            for pair in pairwise(scope & variables):
                smaller, larger = sorted((components[rv] for rv in pair), key=len)
                if smaller is not larger:
                    larger |= smaller
                    components.update(dict.fromkeys(smaller, larger))
        return [frozenset(x) for x in {id(x): x for x in components.values()}.values()]

    def _get_terms(self, variables: Iterable[Variable]) -> frozenset[Variable]:
        return frozenset(variables) | self._get_children(*variables)

    def _build_gaussian_term(self, rv: Variable) -> GaussianTerm:
        term = build_gaussian_term(self.graph, rv)
        return merge_rows(self.graph, term) if self._merges_rows else term

    def _build_design(self, terms: frozenset[Variable], latents: frozenset[Variable]) -> Design:
        return build_design(
            self._indexer,
            [*map(self._get_gaussian_term, self.graph.sort_topologically(terms))],
            latents,
        )

    def _propose_gaussian_block(self, latents: frozenset[Variable]) -> _Proposal:
        terms = self._get_terms(latents)
        return _Proposal(
            latents,
            terms,
            lambda: GaussianBlock(System(self._indexer, self._get_design(terms, latents))),
        )

    def _propose_family_blocks(self, eligible: list[Variable]) -> Iterator[_Proposal]:
        by_family: dict[ConjugateFamily, set[Variable]] = {}
        for rv in eligible:
            if prior := read_prior(self.graph, rv):
                by_family.setdefault(prior.family, set()).add(rv)
        for family, variables in by_family.items():
            for group in self._group_by_shared_terms(variables, include_priors=False):
                is_hierarchical = any(self.graph.term_parents[rv] & group for rv in group)
                # Variables that share one parameter, as in `switch(x, a, b)`, form one block.
                if len(group) > 1 and not is_hierarchical and not family.core_ndims[-1]:
                    yield from self._propose_blocks(group, family)
                for rv in self.graph.sort_topologically(group):
                    yield from self._propose_blocks(frozenset([rv]), family)

    def _propose_probability_trees(self, eligible: list[Variable]) -> list[_Proposal]:
        """Propose the Beta and Dirichlet variables that are connected by categorical terms."""
        graph = self.graph
        terms = {x for x in self._get_children(*eligible) if is_categorical(graph, x)}
        variables = {
            rv
            for rv in eligible
            if terms.intersection(graph.children[rv])
            and (prior := read_prior(graph, rv))
            and isinstance(prior.family, BetaFamily | DirichletFamily)
        }
        return [
            _Proposal(
                group,
                self._get_terms(group),
                partial(ProbabilityTreeBlock, graph, group, self._get_children(*group)),
            )
            for group in self._group_by_shared_terms(variables, include_priors=False, terms=terms)
        ]

    def _is_single_dirichlet(self, proposal: _Proposal) -> bool:
        return [self._get_family(rv).name for rv in proposal.variables] == ["Dirichlet"]

    def _propose_blocks(
        self, scales: frozenset[Variable], family: ConjugateFamily
    ) -> Iterator[_Proposal]:
        children, terms = self._get_children(*scales), self._get_terms(scales)
        gaussian = frozenset(x for x in children if is_gaussian(self._get_family(x)))
        if gaussian and family.is_precision:
            adjacent = [x for x in self._components if self._get_terms(x) & gaussian]
            for latents in dict.fromkeys([frozenset().union(*adjacent), frozenset()]):
                gaussian_terms = gaussian | self._get_terms(latents)
                build = partial(self._build_scaled_block, scales, gaussian_terms, latents)
                yield _Proposal(scales | latents, terms | gaussian_terms, build)
        yield _Proposal(scales, terms, lambda: FamilyBlock(self.graph, scales, children))

    def _build_scaled_block(
        self,
        scales: frozenset[Variable],
        terms: frozenset[Variable],
        latents: frozenset[Variable],
    ) -> Block:
        graph = self.graph
        noise = FamilyBlock(graph, scales, self._get_children(*scales) - terms)
        family = noise.family
        if family.is_scalar_precision:
            design = self._get_design(terms, latents)
            try:
                result = scaling.scale_by_precision(design, noise.variables, family.sign)
            except InferenceError:
                self._raise_specific_reason(noise, terms, latents)
                raise
        else:
            (unknown,) = scales
            gaussian = [*map(self._get_gaussian_term, graph.sort_topologically(terms))]
            if unknown in graph.get_parents(*(x.mean for x in gaussian if x.mean is not None)):
                return NoncentredWishartBlock(self._indexer, noise, gaussian, latents)
            parts = [
                scaling.remove_matrix_precision(graph, x, unknown, family.sign) for x in gaussian
            ]
            design = build_design(self._indexer, [term for term, _ in parts], latents)
            groups = {term.rv: group for term, group in parts if group is not None}
            result = scaling.scale_by_matrix(design, unknown, groups)
        return ScaledBlock(noise, System(self._indexer, design, result.grouping), result)

    def _raise_specific_reason(
        self, noise: FamilyBlock, terms: frozenset[Variable], latents: frozenset[Variable]
    ) -> None:
        """Raise if one Normal term explains why ``noise`` does not scale all Gaussian ``terms``."""
        graph, scales = self.graph, set(noise.variables)
        for term in graph.sort_topologically(terms & self._get_children(*scales)):
            name, parameters = self._get_family(term)
            if name != "Normal" or parameters is None:
                continue
            mean_parents = graph.get_parents(parameters["mu"])
            if mean_parents & scales and mean_parents & latents:
                # In a non-centred model, a scale in the mean is not in itself a cause.
                if scales.isdisjoint(graph.get_parents(parameters["sigma"])):
                    raise ConjugacyError(
                        f"it enters the mean of `{term.name}` but not its variance; the scale of "
                        "non-centred effects is conjugate only if it also scales the noise"
                    )
                continue
            likelihood = noise.family.build_likelihood(graph, noise.variables, term)
            if latents and not likelihood.has_constant_index:
                raise ConjugacyError(
                    f"a latent index selects its element for each row of `{term.name}`, so it "
                    "cannot be integrated out together with "
                    f"{format_names(graph.sort_topologically(latents))}"
                )

    def _try_proposal(self, proposal: _Proposal) -> None:
        conflicts = [
            self._block_by_term[x]
            for x in self.graph.sort_topologically(proposal.terms)
            if x in self._block_by_term
        ]
        assigned = {rv for block in conflicts for rv in block.variables}
        try:
            if conflicts:
                raise ConjugacyError(self._describe_conflict(conflicts[0]))
            self._accept_block(proposal.build())
        except InferenceError as error:
            # A joint proposal's failure says nothing about the Gaussian variables in it.
            scales = {rv for rv in proposal.variables if not is_gaussian(self._get_family(rv))}
            if len(scales) > 1:
                # The reason may be true of only one of them. Each is also proposed alone.
                return
            for rv in (scales or proposal.variables) - assigned:
                self.reasons.setdefault(rv, error.reason)
                if scales and scales < proposal.variables and not conflicts:
                    self._joint_failures.setdefault(rv, error.reason)

    def _try_registered_pairs(self, rv: Variable) -> None:
        """Try the registered pairs on a variable without a block, the latest pair first."""
        graph, children = self.graph, self._get_children(rv)
        for pair in reversed(REGISTRY.values()):
            if (
                rv in self.reasons
                and pair.prior.is_same_family(graph, rv)
                and any(pair.likelihood.is_same_family(graph, child) for child in children)
                and is_support_preserved(graph, rv)
                and graph.get_size(rv)
            ):
                # If this pair fails, its reason is the more specific one.
                del self.reasons[rv]
                build = partial(CustomBlock, graph, rv, children, pair)
                self._try_proposal(_Proposal(frozenset([rv]), self._get_terms([rv]), build))

    def _describe_conflict(self, block: Block) -> str:
        failures = (
            f". As for `{rv.name}`, {self._joint_failures[rv]}"
            for rv in block.variables
            if rv in self._joint_failures
        )
        names = format_names(block.variables)
        return f"it cannot be integrated out together with {names}{next(failures, '')}"

    def _accept_block(self, block: Block) -> None:
        self.blocks.append(block)
        self._block_by_term.update(dict.fromkeys(block.terms, block))
        for rv in block.variables:
            self.reasons.pop(rv, None)

    def find_reductions(self) -> Iterator[Block]:
        """Yield blocks for the other Gaussian data whose cross-products are smaller than they."""
        graph = self.graph
        for term in graph.observed:
            is_unassigned = (
                term not in self._block_by_term
                and graph.term_parents[term]
                and is_gaussian(self._get_family(term))
                and len(graph.get_siblings(term)) == 1
            )
            try:
                if is_unassigned and (rows := graph.get_size(term)) >= _MIN_ROWS_TO_REDUCE:
                    design = self._get_design(frozenset([term]), frozenset())
                    if design.features.scalar_factor_count < rows / 2:
                        yield GaussianBlock(System(self._indexer, design))
            except InferenceError:
                continue
