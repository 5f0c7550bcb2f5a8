"""Inference for the adversarial recipes, whose network is the generator of an imagination prior."""
