"""The mixed model's terms and prior, shared by the planner and the sampler."""
