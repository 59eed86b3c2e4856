"""Each pair's docstring states its update and its marginal, and they match the code's results."""

import inspect
import re

import numpy as np
import pytest
from scipy import special

from pymc_conjugate.pairs import CATALOGUE
from tests.pairs.cases import CASES, assert_close
from tests.pairs.latex import evaluate_formula

NOTES = re.compile(r"(?s)\nNotes\n-----\n(.*?)\.\. math::\n\n(.*?)\n\n")
AS_COVARIANCE = {"tau": "cov", "noise_tau": "noise_cov"}


def to_column(value):
    value = np.asarray(value, dtype=float)
    return value[:, None] if value.ndim == 1 else value[()]


def convert_to_covariances(arguments):
    return {
        AS_COVARIANCE.get(name, name): np.linalg.inv(x) if name in AS_COVARIANCE else x
        for name, x in arguments.items()
    }


@pytest.mark.parametrize("pair_type", CATALOGUE, ids=lambda pair_type: pair_type.__name__)
def test_the_notes_match_the_code(pair_type):
    notes = NOTES.search(inspect.cleandoc(pair_type.__doc__))
    assert notes, "the docstring needs a Notes section with a math block"
    legend = re.findall(r":math:`([^`]+)`\s+for\s+``(\w+)``", notes[1])
    symbols = {"Y": "y"} | {name: symbol for symbol, name in legend}

    def get_symbol(name):
        return symbols.get(name, name if len(name) == 1 else "\\" + name)

    case = next(case for case in CASES if case.pair_type is pair_type)
    hyperparameters, shared = (
        convert_to_covariances(case.hyperparameters),
        convert_to_covariances(case.shared),
    )
    d = case.observed[0].size
    values = {
        "N": len(case.observed),
        "d": d,
        r"\Gamma_d": lambda x: np.exp(special.multigammaln(x, d)),
        "e": lambda j: to_column(np.arange(len(hyperparameters["a"])) == j),
    }
    values |= {get_symbol(name): to_column(x) for name, x in (hyperparameters | shared).items()}
    values |= {get_symbol(name): list(map(to_column, x)) for name, x in case.data.items()}
    for equation in notes[2].split(r"\\"):
        left, right = equation.split("&=")
        values[left.strip()] = evaluate_formula(right, values)

    prior = pair_type(**hyperparameters)
    posterior = prior.update(**case.get_rows())
    for name, value in posterior.hyperparameters.items():
        # A known constant has no update to state.
        assert_close(values.get(get_symbol(name) + "'", values[get_symbol(name)]), to_column(value))
    assert_close(np.log(values["p(y)"]), prior.log_marginal(**case.get_rows()))
