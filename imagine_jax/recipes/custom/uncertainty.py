"""The evidence for the errors of any task's layers: an aligned input, and the parameters."""

from functools import partial

import numpy as np

from imagine_jax.image.conversion import split_alpha
from imagine_jax.image.resampling import Image, resample_image
from imagine_jax.imagination import Task
from imagine_jax.inference.predictor import Arrays
from imagine_jax.inference.uncertainty import CollectEvidence, Evidence, UncertaintySpec
from imagine_jax.recipes.custom.signature import validate_measured_image, validate_parameters
from imagine_jax.storage.saved_model import SavedModel


def create_uncertainty_spec(model: SavedModel, task: Task) -> UncertaintySpec:
    """Return the spec of `model`, which was trained on `task`."""

    def read_aligned_image(inputs: Arrays) -> Image | None:
        if not task.is_general:
            return np.atleast_3d(inputs["image"])
        if task.measurement or not model.metadata["local"]:
            return None
        return validate_measured_image(inputs["image"], model.metadata["channels"])

    def bind_inputs(inputs: Arrays) -> CollectEvidence:
        image = read_aligned_image(inputs)

        def collect_evidence(rows: slice, outputs: Arrays) -> dict[str, Evidence]:
            guides, evidence = {}, {}
            if image is not None:
                height, width = (n * task.scale for n in image.shape[:2])
                guides["image"] = resample_image(split_alpha(image)[0], height, width, rows)
            for layer in task.layers:
                values = outputs[layer.name]
                if values.shape[-1] != layer.channels:  # It has the channels of the input image.
                    values = split_alpha(values)[0]
                evidence[layer.name] = Evidence(values, guides)
            return evidence

        return collect_evidence

    value_ranges = {layer.name: layer.value_range for layer in task.layers}
    read_parameters = partial(validate_parameters, model, task)
    return UncertaintySpec(bind_inputs, value_ranges=value_ranges, read_parameters=read_parameters)
