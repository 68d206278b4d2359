"""Studies that run in waves, each planned from the responses to the earlier ones."""
