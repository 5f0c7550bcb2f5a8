"""Inference for the recipes that label pixels: `segment`, `crf` and `propagate`."""
