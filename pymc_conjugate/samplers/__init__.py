"""Sampling algorithms on arrays and callables. They know nothing of PyMC models.

A target is a `target.TargetDensity`. `search` finds its modes, `adaptation` fits a proposal to it,
and `pilot` confirms that proposal by independent searches. `independence` then runs Markov chains,
and `importance` estimates the normalising constant.
"""
