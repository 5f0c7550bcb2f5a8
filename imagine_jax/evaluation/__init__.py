"""Scoring a model beside its baselines, and the report of a run.

All recipes share the modules at this level, starting with `evaluator`. Each subpackage has the
metrics, baselines and images of one family of recipes.
"""
