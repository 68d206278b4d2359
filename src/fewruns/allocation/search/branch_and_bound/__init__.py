"""Nonlinear branch and bound for the convex criteria of the information matrix."""
