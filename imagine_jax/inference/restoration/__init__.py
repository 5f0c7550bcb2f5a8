"""Inference for the restoration recipes: `denoise`, `denoise_mesh` and `upsample`."""
