"""Texture synthesis by patch retrieval and voting, coarse to fine, as pure functions."""

from imagine_jax.patches.memories import retrieve_memories
from imagine_jax.patches.synthesis import fill_from_patches

__all__ = ["fill_from_patches", "retrieve_memories"]
