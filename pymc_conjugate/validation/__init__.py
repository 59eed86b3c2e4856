"""Test a sampler's draws against an exact posterior.

`scores`, `whiten`, `discrete` and `quadrature` transform the draws into normal scores, which are
standard normal if the sampler is correct. `closed_form` and `model` select the transform for each
reference. `checks` and `joint` test the scores, and `stein` tests the variables that have none.
`results` collects the tests, and `report` derives the verdict.
"""

from pymc_conjugate.validation.compare import validate
from pymc_conjugate.validation.report import Report

__all__ = ["Report", "validate"]
