"""Closed forms as single PyTensor nodes, which numba evaluates without compiling their graphs."""
