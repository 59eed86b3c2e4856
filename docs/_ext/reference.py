"""Generate the catalogue from the code, and check that the manual covers every public name."""

import inspect
from collections import defaultdict

from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective

import pymc_conjugate as pmc
from pymc_conjugate.pairs import CATALOGUE
from pymc_conjugate.pairs.core import get_spec

HEADINGS = {
    "probabilities": "Probabilities",
    "population": "Finite populations",
    "rates": "Rates and scales",
    "bounds": "Bounds",
    "circular": "Directions",
    "normal": "Gaussian scalars",
    "lognormal": "Log-normal scalars",
    "multivariate": "Gaussian vectors",
    "linear": "Linear maps with known noise",
    "regression": "Regression with unknown noise",
}
"""By module of ``pairs``, in the catalogue's order. Any other module comes last, under its name."""


def group_pairs_by_heading():
    groups = defaultdict(list, {heading: [] for heading in HEADINGS.values()})
    # As the source has them, where a variant follows the pair that it varies.
    for pair in sorted(CATALOGUE, key=lambda pair: inspect.getsourcelines(pair)[1]):
        module = pair.__module__.rpartition(".")[2]
        groups[HEADINGS.get(module, module.capitalize())].append(pair)
    return groups


def format_code_names(names):
    return ", ".join(f"`{name}`" for name in names)


class PairTable(SphinxDirective):
    def run(self):
        lines = ["| Pair | Unknowns | Arguments of `update` |", "|---|---|---|"]
        for pairs in group_pairs_by_heading().values():
            for pair in pairs:
                link = f"{{class}}`~pymc_conjugate.{pair.__name__}`"
                variables = format_code_names(get_spec(pair).variables)
                arguments = format_code_names(get_spec(pair).data_arguments)
                lines.append(f"| {link} | {variables} | {arguments} |")
        return self.parse_text_to_nodes("\n".join(lines))


def add_pairs(app, docname, source):
    """Append each pair as text, since a directive's headings would not become sections."""
    if docname != "catalogue":
        return
    for heading, pairs in group_pairs_by_heading().items():
        source[0] += f"\n## {heading}\n"
        for pair in pairs:
            # Its own public methods only: the shared ones are under Pair.
            method_names = [
                x
                for x in vars(pair)
                if not x.startswith("_") and x not in get_spec(pair).hyperparameters
            ]
            members = f"   :members: {', '.join(method_names)}\n" if method_names else ""
            directive = f".. autoclass:: pymc_conjugate.{pair.__name__}\n{members}"
            source[0] += f"\n```{{eval-rst}}\n{directive}```\n"


def link_from_submodules(app, env, node, text):
    """Let a docstring in ``pmc.ops``, say, refer to `NormalGamma` without its package."""
    if node.get("refdomain") != "py":
        return None
    target = f"pymc_conjugate.{node['reftarget']}"
    domain = env.domains["py"]
    return domain.resolve_xref(env, node["refdoc"], app.builder, "obj", target, node, text)


def require_public_names(app, env):
    for module in (pmc, pmc.ops, pmc.distributions, pmc.testing):
        for name in module.__all__:
            if f"{module.__name__}.{name}" not in env.domains["py"].objects:
                logging.getLogger(__name__).warning(f"the API lacks {module.__name__}.{name}")


def setup(app):
    app.add_directive("pair-table", PairTable)
    app.connect("source-read", add_pairs)
    app.connect("missing-reference", link_from_submodules)
    app.connect("env-check-consistency", require_public_names)
