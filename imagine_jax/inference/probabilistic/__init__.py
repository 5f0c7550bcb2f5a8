"""Inference in probabilistic models, for the recipes `sample` and `consensus`."""
