"""Guided upsampling of depth or colour at any ratio, with or without a trained network."""
