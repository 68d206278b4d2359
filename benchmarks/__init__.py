"""Benchmark suites: `python -m benchmarks [SUITE ...]`. `benchmarks.frame` documents how to add one."""
