"""Construct, round to and move between designs that satisfy the constraints."""
