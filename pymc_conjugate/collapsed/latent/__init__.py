"""Latent Gaussian models: Gaussian variables under a likelihood that is not Gaussian.

`structure` finds the variables and each likelihood's predictor, and `model` turns them into arrays.
`approximation` replaces each row by a Gaussian site, `fitting` fits the sites, and `checks` refuses
what they do not cover. `target` and `groups` use them to reparameterise the exact posterior for
`samplers.split_hmc`.
"""
