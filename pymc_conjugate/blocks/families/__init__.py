"""The families of conjugate prior that are not Gaussian, one class each."""
