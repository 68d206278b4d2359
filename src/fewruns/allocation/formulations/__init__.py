"""The allocation problem as Pyomo and CVXPY models."""
