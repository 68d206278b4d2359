"""SVD++, its missing-data schemes and its training algorithms."""
