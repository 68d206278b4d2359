"""Models that predict unobserved cells and rank the items that a user has not seen."""
