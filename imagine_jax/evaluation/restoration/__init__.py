"""Evaluation of `denoise`, `denoise_mesh` and `upsample`."""
