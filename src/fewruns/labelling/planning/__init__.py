"""Optimisation of the inclusion probabilities."""
