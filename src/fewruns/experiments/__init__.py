"""Simulations, backtests, cross-validation and tuning: repeated runs of allocation and prediction."""
