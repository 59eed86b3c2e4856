"""Sequential maximum-likelihood estimation."""
