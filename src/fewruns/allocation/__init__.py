"""Choose which user does which task."""
