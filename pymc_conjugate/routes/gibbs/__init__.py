"""Blocked Gibbs sampling, for models that are conjugate one block at a time."""
