"""Metrics, baselines and examples for label maps and for their propagation through video."""
