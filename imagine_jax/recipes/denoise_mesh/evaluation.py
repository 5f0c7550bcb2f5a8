"""Scoring denoised meshes by the distances of their vertices from the true ones."""

from collections.abc import Mapping

import numpy as np

from imagine_jax.data.dataset import DatasetSplits
from imagine_jax.data.sources import SourceFile
from imagine_jax.errors import add_error_context
from imagine_jax.evaluation.evaluator import EvaluationExample, Evaluator, Metrics
from imagine_jax.evaluation.restoration.evaluator import build_restoration_evaluator
from imagine_jax.evaluation.restoration.meshes import (
    compute_vertex_errors,
    match_vertices,
    render_mesh,
)
from imagine_jax.inference.predictor import Arrays
from imagine_jax.inference.restoration.mesh_topology import (
    compute_mean_edge_length,
    parse_mesh,
    sample_patches,
)
from imagine_jax.io.meshes import Mesh
from imagine_jax.recipes.denoise_mesh.dataset import read_welded_mesh
from imagine_jax.recipes.denoise_mesh.predictor import build_predictor, get_signature
from imagine_jax.storage.saved_model import SavedModel

_MAX_EVALUATION_VERTICES = 20_000


def build_evaluator(model: SavedModel, dataset: DatasetSplits | None) -> Evaluator:
    """Return the evaluator of `model`, on `dataset` with added noise or on a user's files."""
    std_range = model.config["noise"]["least_edges"], model.config["noise"]["most_edges"]

    def load_example(file: SourceFile, rng: np.random.Generator) -> EvaluationExample:
        clean = read_welded_mesh(file)
        if len(clean.vertices) > _MAX_EVALUATION_VERTICES:
            (clean,) = sample_patches(clean, _MAX_EVALUATION_VERTICES, 1, rng)
        std = rng.uniform(*std_range) * compute_mean_edge_length(clean)
        noisy = Mesh(clean.vertices + std * rng.standard_normal(clean.vertices.shape), clean.faces)
        return EvaluationExample({"mesh": noisy}, {"mesh": clean, "vertex_indices": slice(None)})

    return build_restoration_evaluator(
        model,
        dataset,
        build_predictor,
        baselines={"noisy": lambda **inputs: inputs},
        load_example=load_example,
        file_signature=get_signature(model),
        convert_file_example=_convert_example,
        compute_metrics=_compute_metrics,
        render_images=_render_images,
        sigma_units={"sigma_edges": 1.0, "sigma_normal": 1.0},
    )


def _convert_example(example: EvaluationExample) -> EvaluationExample:
    with add_error_context("its truth"):
        truth = parse_mesh(example.truth["mesh"])
    welded, vertex_indices = match_vertices(parse_mesh(example.inputs["mesh"]), truth)
    return example._replace(truth={"mesh": welded, "vertex_indices": vertex_indices})


def _compute_metrics(prediction: Arrays, example: EvaluationExample) -> Metrics:
    vertices = prediction["mesh"].vertices[example.truth["vertex_indices"]]
    return compute_vertex_errors(vertices, example.truth["mesh"])


def _render_images(example: EvaluationExample, predictions: Mapping[str, Arrays]) -> Arrays:
    outputs = {"noisy": example.inputs, **predictions, "truth": example.truth}
    return {name: render_mesh(x["mesh"], example.truth["mesh"]) for name, x in outputs.items()}
