"""Table input and output, id matching, covariate encoding and the `Study` value."""
