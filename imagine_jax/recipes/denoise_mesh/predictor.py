"""Denoising a whole mesh."""

from collections.abc import Callable
from typing import Any

import numpy as np

from imagine_jax.bilateral.padding import round_up_row_count
from imagine_jax.inference.predictor import Arrays, Predictor
from imagine_jax.inference.restoration import mesh_topology
from imagine_jax.inference.restoration.restorer import build_restoration_predictor
from imagine_jax.inference.signature import Field, Signature
from imagine_jax.io import codecs
from imagine_jax.io.meshes import Mesh
from imagine_jax.models.mesh_denoiser import MESH_DENOISING, Surface
from imagine_jax.storage.saved_model import SavedModel


def get_signature(model: SavedModel) -> Signature:
    """Return the signature of `model`."""
    fields = {"mesh": Field(codecs.MESH, is_aligned=False, is_array=False)}
    return Signature(fields, fields)


def build_predictor(model: SavedModel) -> Predictor:
    """Return the predictor of `model`."""
    return build_restoration_predictor(model, MESH_DENOISING, _predict_example)


def _predict_example(run_network: Callable[[Surface], Any], inputs: Arrays) -> Arrays:
    return {"mesh": smooth_mesh(run_network, inputs["mesh"])}


def smooth_mesh(compute_vertices: Callable[[Surface], Any], mesh_like: Any) -> Mesh:
    """Return `mesh_like` with the vertices from `compute_vertices`. Those of no face are kept."""
    mesh = mesh_topology.parse_mesh(mesh_like)
    welded, vertex_indices = mesh_topology.weld_mesh(mesh)
    edge_length = mesh_topology.compute_mean_edge_length(welded)
    vertex_capacity = round_up_row_count(len(welded.vertices) + 1)
    face_capacity = max(2 * vertex_capacity, round_up_row_count(len(welded.faces)))
    surface = mesh_topology.build_surface(welded, edge_length, vertex_capacity, face_capacity)
    offsets = np.asarray(compute_vertices(surface)) - surface.vertices
    offsets = np.where(surface.valid[:, None], offsets, 0)
    return Mesh(mesh.vertices + (edge_length * offsets)[vertex_indices], mesh.faces)
