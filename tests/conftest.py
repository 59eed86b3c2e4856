import os

import pytensor
import pytest

# Plots are drawn without a display. The variable keeps matplotlib unloaded until a test needs it.
os.environ["MPLBACKEND"] = "Agg"


@pytest.fixture
def disable_compilation():
    """Run PyTensor graphs in Python. Otherwise even constant folding compiles C code."""
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield
