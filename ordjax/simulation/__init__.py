"""Scenarios, simulation studies, power and latent distributions."""
