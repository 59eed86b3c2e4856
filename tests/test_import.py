"""Importing the package stays quick."""

import subprocess
import sys

SLOW_IMPORTS = {"arviz", "arviz_base", "arviz_plots", "arviz_stats", "dask", "matplotlib", "numba"}


def test_slow_libraries_are_loaded_only_when_used():
    code = "import sys, pymc_conjugate; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "pymc_conjugate.validation" in loaded
    assert loaded & (SLOW_IMPORTS | {"scipy.linalg", "scipy.stats", "psutil"}) == set()
