"""Undocumented names of other libraries are imported in one module."""

import ast
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm

from pymc_conjugate import internals

PACKAGE_DIRECTORY = Path(internals.__file__).parent
DOCUMENTED_NAMES = {
    "arviz_base": {"dict_to_dataset", "make_attrs", "rcParams"},
    "arviz_stats.base": {"array_stats"},
    "pymc.distributions": {"Continuous", "Discrete", "SymbolicRandomVariable", "transforms"},
    "pymc.distributions.shape_utils": {"rv_size_is_none"},
    "pymc.distributions.transforms": {"CholeskyCovPacked"},
    "pymc.pytensorf": {"constant_fold"},
}


def list_imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)


def is_undocumented(module, name):
    if module.startswith(("arviz", "pymc.")):
        return name not in DOCUMENTED_NAMES.get(module, ())
    return module.startswith("pytensor") and (name[0] == "_" or name in internals.__all__)


def test_only_internals_imports_undocumented_names():
    importers = {
        path.relative_to(PACKAGE_DIRECTORY).as_posix()
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        for module, name in list_imports(path)
        if is_undocumented(module, name)
    }
    assert importers == {"internals.py"}


def test_random_function_of_custom_dist_is_detected():
    def compute_logp(value):
        return -(value**2)

    def draw_values(rng=None, size=None):
        return rng.normal(size=size)

    without_random = pm.CustomDist.dist(logp=compute_logp)
    with_random = pm.CustomDist.dist(logp=compute_logp, random=draw_values)
    assert not internals.has_random_function(without_random.owner.op)
    assert internals.has_random_function(with_random.owner.op)


def test_loo_result_has_the_type_that_arviz_returns():
    draws = np.random.default_rng(0).normal(0, 0.1, (2, 200, 3))
    expected = az.loo(az.from_dict({"posterior": {"x": draws}, "log_likelihood": {"y": draws}}))
    names = "elpd", "se", "p", "n_samples", "n_data_points", "scale", "warning", "good_k"
    actual = internals.make_loo_result(**{name: getattr(expected, name) for name in names})
    assert type(actual) is type(expected)
