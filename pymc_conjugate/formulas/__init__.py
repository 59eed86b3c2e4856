"""Conjugate updates, densities and generators, written once for NumPy and PyTensor."""
