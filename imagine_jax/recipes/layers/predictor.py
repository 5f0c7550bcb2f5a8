"""Separating an image of any size into alpha, foreground and background.

A model first estimates coarse layers. They are upsampled to full size, where `solve_matte` solves
each pixel. The background behind the object then receives texture from the visible background.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from imagine_jax.bilateral.joint import Cells, Widths, joint_upsample
from imagine_jax.image.conversion import append_alpha, convert_channels, get_array_namespace
from imagine_jax.image.resampling import Image, resample_image
from imagine_jax.inference.adversarial.matting import insert_texture, solve_layers
from imagine_jax.inference.adversarial.texture import NO_SOURCES_WARNING
from imagine_jax.inference.predictor import Arrays, Predictor
from imagine_jax.inference.streaming import Auxiliary, ChunkStream, split_rows, stream_rows
from imagine_jax.inference.tiling import Box
from imagine_jax.recipes.layers.backbone_estimate import build_backbone_estimator
from imagine_jax.recipes.layers.background import synthesise_background
from imagine_jax.recipes.layers.estimate import Estimate
from imagine_jax.recipes.layers.network_estimate import build_network_estimator
from imagine_jax.runtime.xla import is_traced
from imagine_jax.storage.backbones import NO_BACKBONE, load_model_backbone
from imagine_jax.storage.saved_model import SavedModel

_COLOUR_LAYERS = ("foreground", "background")
_UPSAMPLING_SIGMAS = Widths(sigma_cells=0.5, sigma_guide=0.05)


def build_predictor(model: SavedModel) -> Predictor:
    """Return the predictor of `model`, whose layers have straight (not premultiplied) colours.

    Unless the config is `plain`, `renderers.composite` of the layers is the input image.
    """

    def finish_example(_inputs: Arrays, outputs: Arrays, key: PRNGKeyArray) -> ChunkStream:
        estimate: Estimate = outputs["estimate"]
        colours, input_alpha, window = estimate.colours, estimate.input_alpha, estimate.window
        if not window:
            return _solve_layers(model.config, estimate, key)
        estimate = estimate._replace(colours=colours[window], input_alpha=input_alpha[window])
        stream = _solve_layers(model.config, estimate, key)
        parts = _embed_window(stream, window, colours, input_alpha)
        return stream._replace(length=len(colours), parts=parts)

    backbone = load_model_backbone(model.config, model.metadata)
    estimator = (
        build_backbone_estimator(model, backbone) if backbone else build_network_estimator(model)
    )
    return estimator._replace(finish_example=finish_example)


def _solve_layers(config: Mapping[str, Any], estimate: Estimate, key: PRNGKeyArray) -> ChunkStream:
    """Return the layers of `estimate.colours` at full resolution."""
    colours, input_alpha, coarse, guide, _, constraints = estimate
    (height, width, channel_count), is_plain = colours.shape, config["plain"]
    alpha, texture = coarse["alpha"], None
    coarse = {name: convert_channels(coarse[name], channel_count) for name in _COLOUR_LAYERS}
    # Only the adversarial networks predict a background. Otherwise it is a smooth interpolation.
    is_predicted = config["backbone"] == NO_BACKBONE
    if config["texture"]["enabled"] and not is_plain:
        texture = synthesise_background(
            colours, input_alpha, alpha, coarse["background"], key, is_predicted
        )

    def upsample_alpha(rows: slice) -> np.ndarray:
        if guide is None:
            return resample_image(alpha, height, width, rows)
        cells = Cells(alpha, get_array_namespace(alpha).ones_like(alpha), guide)
        pixels = convert_channels(colours[rows], 3)
        return joint_upsample(cells, pixels, _UPSAMPLING_SIGMAS, height, rows.start)

    def compute_layers(rows: slice) -> Arrays:
        layers = {name: resample_image(x, height, width, rows) for name, x in coarse.items()}
        layers = {"alpha": constraints.select(rows).enforce(upsample_alpha(rows), 0, 1), **layers}
        if is_plain:
            layers = {name: layer.clip(0, 1) for name, layer in layers.items()}
            layers["foreground"] = colours[rows]
        else:
            layers = solve_layers(colours[rows], layers, is_predicted)
        if texture:
            layers = insert_texture(layers, *texture.select_rows(rows, width))
        return layers | {n: append_alpha(layers[n], input_alpha[rows]) for n in _COLOUR_LAYERS}

    stream = stream_rows(compute_layers, colours)
    if texture and not is_traced(colours) and not texture.has_sources:
        return stream._replace(auxiliary=Auxiliary(warning=NO_SOURCES_WARNING))
    return stream


def _embed_window(
    stream: ChunkStream, window: Box, colours: Image, input_alpha: Image
) -> Iterator[tuple[slice, Arrays]]:
    """Yield the layers of the whole photo, whose object lies in `window` with layers `stream`."""
    (top, bottom), (height, width, _) = (window[0].start, window[0].stop), colours.shape

    def create_empty_layers(start: int, rows: slice) -> tuple[slice, Arrays]:
        rows = slice(start + rows.start, start + rows.stop)
        image = append_alpha(colours[rows], input_alpha[rows])
        layers = {name: image.copy() for name in _COLOUR_LAYERS}
        return rows, {"alpha": np.zeros_like(image[..., :1]), **layers}

    yield from (create_empty_layers(0, rows) for rows in split_rows(top, width))
    for window_rows, window_layers in stream.parts:
        rows, layers = create_empty_layers(top, window_rows)
        for name, layer in layers.items():
            layer[:, window[1]] = window_layers[name]
        yield rows, layers
    yield from (create_empty_layers(bottom, rows) for rows in split_rows(height - bottom, width))
