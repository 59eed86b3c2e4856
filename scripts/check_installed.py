"""Smoke-test an installation that has no extras. `check-wheel` runs this."""

import re
import sys
from importlib.metadata import metadata
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pymc as pm

import pymc_conjugate as pmc

README = Path(__file__).parents[1] / "README.md"


def check_contents():
    package = Path(pmc.__file__).parent
    assert package.is_relative_to(sys.prefix), f"{package} is not the installed copy"
    assert (package / "py.typed").is_file(), "py.typed is missing"
    assert {"plot", "dask"} <= set(metadata("pymc-conjugate").get_all("Provides-Extra"))
    for module in ("matplotlib", "dask"):
        assert find_spec(module) is None, f"{module} was installed without its extra"


def run_readme_example():
    example = re.search(r"(?s)```python\n(.*?)```", README.read_text(encoding="utf-8"))[1]
    exec(compile(example, "the README's example", "exec"), {"__name__": "readme"})


def check_nuts_and_loo():
    """NUTS compiles with numba, and `loo` needs a recent ArviZ."""
    with pm.Model():
        theta = pm.Normal("theta", 0, pm.HalfNormal("tau"), shape=4)
        pm.Normal("y", theta, 1, observed=[0.5, -1.0, 2.0, 0.1])
        idata = pmc.sample(
            200, tune=200, chains=2, cores=1, route="nuts", random_seed=1, quiet=True
        )
        assert np.isfinite(pmc.loo(idata).elpd)


def check_plots_name_their_extra():
    post = pmc.BetaBinomial(1, 1).update(2, n=10)
    report = pmc.validate(post.draw(1000, random_seed=1), post)
    for result in (post, report):
        try:
            result.plot()
        except ImportError as error:
            assert "`plot` extra" in str(error), error
        else:
            raise AssertionError(f"{type(result).__name__}.plot ran without matplotlib")


def check_large_data_need_no_dask():
    """Dask is imported only for Dask collections, so large arrays work without the extra."""
    rows = 3_000_000
    assert pmc.GammaPoisson(1, 1).update(np.ones(rows)).alpha == 1 + rows


if __name__ == "__main__":
    check_contents()
    run_readme_example()
    check_nuts_and_loo()
    check_plots_name_their_extra()
    check_large_data_need_no_dask()
    print("The installed package works.")
