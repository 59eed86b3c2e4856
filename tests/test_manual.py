"""The Python blocks of the README and the manual run, and their stated results are correct."""

import re
from functools import wraps
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
import scipy
from numpy.testing import assert_allclose

from pymc_conjugate.pairs import CATALOGUE
from tests.pairs.cases import CASES, draw_unknowns

pytestmark = pytest.mark.usefixtures("disable_compilation")

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CASE = {case.name: case for case in CASES}
SCIPY_ROWS = {
    "beta": CASE["BetaBinomial"],
    "betabinom": CASE["BetaBinomialHyperGeometric"],
    "dirichlet": CASE["DirichletCategorical"],
    "gamma": CASE["GammaPoisson"],
    "invgamma": CASE["InverseGammaNormal"],
    "invwishart": CASE["InverseWishartMvNormal"],
    "multivariate_normal": CASE["MvNormalMvNormal"],
    "norm": CASE["NormalNormal"],
    "normal_inverse_gamma": CASE["NormalInverseGamma"],
    "pareto": CASE["ParetoUniform"],
    "vonmises": CASE["VonMisesVonMises"],
    "wishart": CASE["WishartMvNormal"],
}


def check_pairs(namespace, text):
    assert namespace["post"].kappa == 5.1
    assert namespace["wind"].summary().iloc[0, 2:].round(2).tolist() == [2.73, 3.55]


def check_catalogue(namespace, text):
    """Each SciPy distribution in the table of names has the density of our prior."""
    matched = set()
    for parameter_names, scipy_call in re.findall(
        r"(?m)^\|[^|]+\| `([^`]+)` \|.*\| `(\w+\(.*\))` \|$", text
    ):
        case = SCIPY_ROWS[scipy_call.partition("(")[0]]
        hyperparameters = {name: case.hyperparameters[name] for name in parameter_names.split(", ")}
        frozen, values = (
            eval(f"scipy.stats.{scipy_call}", {"scipy": scipy} | hyperparameters),
            draw_unknowns(case.pair),
        )
        if "found" in case.hyperparameters:
            expected = frozen.logpmf(values[0] - case.hyperparameters["found"])
        else:
            expected = frozen.logpdf(*values)
        assert_allclose(case.pair.logp(*values), expected)
        matched.add(case.name)
    assert len(matched) == len(SCIPY_ROWS)


def check_noninformative(namespace, text):
    assert namespace["post"].kappa == 5
    assert [pair for pair in CATALOGUE if f"`{pair.__name__}`" not in text] == []


def check_sampling(namespace, text):
    assert namespace["idata"].posterior["theta"].shape == (2, 200, 8)
    assert 0 < namespace["evidence"].se < 0.01


def check_streams(namespace, text):
    assert list(namespace["shops"].alpha) == pytest.approx([8, 8.3, 4])


def check_validation(namespace, text):
    assert repr(namespace["report"]).splitlines()[-2] in text
    assert all(f"`{name}`" in text for name in namespace["PROBLEMS"])


def check_comparison(namespace, text):
    assert namespace["results"]["pooled"].pareto_k is None
    assert namespace["table"]["probability"].sum() == pytest.approx(1)


def check_decisions(namespace, text):
    assert namespace["loss"].idxmin() == "B"
    north = scipy.special.betainc(43, 46, 31 / 77)
    assert namespace["fewest"].sel(line="north").item() == pytest.approx(north)
    assert_allclose(namespace["region"]["p"], [[0, 0.146], [0.854, 1]], atol=5e-4)


def check_extending(namespace, text):
    times, lam = namespace["times"], np.linspace(1e-9, 30, 3001)
    likelihood = scipy.stats.invgauss.pdf(times[:, None], 1.5 / lam, scale=lam).prod(axis=0)
    joint = scipy.stats.gamma.pdf(lam, 3, scale=1 / 2) * likelihood
    evidence, first = scipy.integrate.simpson([joint, lam * joint], x=lam)
    assert_allclose([namespace["evidence"], namespace["exact"].log_evidence], np.log(evidence))
    assert_allclose([namespace[x].mean["lam"] for x in ("post", "exact")], first / evidence)
    assert_allclose(namespace["running"], times.cumsum() / np.arange(1, 7))
    assert_allclose(list(namespace["fit"].estimate.values()), [2, 3], rtol=0.1)


def shorten_sampling(sample):
    """Examples that leave the number of draws to PyMC get a short run, with nothing compiled."""
    defaults = {"draws": 100, "tune": 100, "chains": 2, "cores": 1, "nuts_sampler": "pymc"}
    defaults["nuts"] = {"max_treedepth": 3}

    @wraps(sample)
    def sample_briefly(*draws, **options):
        return sample(*draws, **(options if draws or "draws" in options else defaults | options))

    return sample_briefly


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path, monkeypatch):
    """A page's blocks run in order, in one namespace. ``check_<page>`` then inspects it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pm, "sample", shorten_sampling(pm.sample))
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": page.stem}
    for block in re.finditer(r"(?s)```python\n(.*?)```", text):
        # Blank lines make a traceback point at the page's own line.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, page, "exec"), namespace)
    if check := globals().get(f"check_{page.stem}"):
        check(namespace, text)


def test_the_readme_shows_its_real_output(capsys, caplog):
    text = PAGES[0].read_text(encoding="utf-8")
    example, output = re.findall(r"(?s)```(?:python|text)\n(.*?)```", text)
    with caplog.at_level("INFO", "pymc.conjugate"):
        exec(example, {})
    assert [*caplog.messages, *capsys.readouterr().out.splitlines()] == output.splitlines()


def test_every_check_has_its_page():
    checked = {name.removeprefix("check_") for name in globals() if name.startswith("check_")}
    assert checked <= {page.stem for page in PAGES}
