"""Data for the adversarial recipes: `inpaint`, `intrinsic`, `layers`, `superres` and `custom`."""
