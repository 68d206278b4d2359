"""Balanced probability samples of items, in one wave or several."""
