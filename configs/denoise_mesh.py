"""Denoising ten standard meshes at a noise sigma of 0.3 edge lengths. Needs --config.data_dir."""

from ml_collections import ConfigDict

from imagine_jax.recipes import denoise_mesh


def get_config() -> ConfigDict:
    config = denoise_mesh.defaults()
    config.benchmark = "meshes"
    config.noise.update(least_edges=0.3, most_edges=0.3)
    return config
