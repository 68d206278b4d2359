"""The response families, which map the linear predictor to the distribution of a response."""
