"""Evaluation of the recipes that infer distributions: `sample` and `consensus`."""
