"""The state of a solve, the continuous relaxation and the exchange search."""
