"""Evaluation of the imagination priors: `inpaint`, `intrinsic`, `layers` and any `Task`."""
