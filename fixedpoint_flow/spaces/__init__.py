"""Latent spaces: how tokens become the states that a flow moves between."""
