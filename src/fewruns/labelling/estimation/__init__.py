"""Estimates and confidence intervals from the labels of a sample."""
