"""The predictor of video propagation, and the segmenter that a model may contain."""

from collections.abc import Iterable, Iterator, Sized
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import PRNGKeyArray
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from imagine_jax.errors import InputError
from imagine_jax.image.conversion import validate_image
from imagine_jax.inference.labelling.propagation import Propagator, propagate_clip
from imagine_jax.inference.labelling.tracking import SegmentFrame, build_tracker
from imagine_jax.inference.predictor import Arrays, Predictor, create_key, stream_prediction
from imagine_jax.inference.signature import Field, Signature
from imagine_jax.inference.stage_selection import LEARNED, UNTRAINED, select_stage
from imagine_jax.inference.streaming import ChunkStream
from imagine_jax.io.labels.classes import Classes
from imagine_jax.io.video_codecs import create_video_codec
from imagine_jax.recipes.propagate.config import validate_config
from imagine_jax.recipes.propagate.first_frame import create_first_frame_codec
from imagine_jax.storage.saved_model import SavedModel, restore_tuples, unflatten_arrays

if TYPE_CHECKING:
    from imagine_jax.recipes.model import Model

# The prefix of the segmenter's weights in a model's arrays.
SEGMENTER_PREFIX = "segmenter/"


def get_use(model: SavedModel) -> str:
    """Return what `model` propagates, which may be "auto" if it is untrained."""
    return str(model.metadata.get("use", model.config["use"]))


def get_segmenter_classes(model: SavedModel) -> Classes | None:
    """Return the labels of the segmenter in `model`, if it has one."""
    header = model.metadata.get("segmenter")
    return Classes(**header["facts"]["classes"]) if header else None


def get_signature(model: SavedModel, fps: float = 24.0) -> Signature:
    """Return the signature of `model`. `fps` is the frame rate of a directory of frames."""
    video = Field(create_video_codec(fps, encoder_input="first"))
    first_codec = create_first_frame_codec(
        get_use(model), model.config["unknown"], get_segmenter_classes(model)
    )
    return Signature({"frames": video, "first": Field(first_codec)}, {"values": video})


def build_segmenter(model: SavedModel) -> SegmentFrame | None:
    """Return the network that labels single frames, if `model` was trained with one."""
    if not (header := model.metadata.get("segmenter")):
        return None
    from imagine_jax.inference.labelling.segmentation import (
        build_coarse_segmenter,  # It is slow to import.
    )

    arrays = {
        name.removeprefix(SEGMENTER_PREFIX): array
        for name, array in model.arrays.items()
        if name.startswith(SEGMENTER_PREFIX)
    }
    segmenter = SavedModel(restore_tuples(header["config"]), header["facts"], arrays)
    return build_coarse_segmenter(segmenter)


def build_propagator(model: SavedModel) -> Propagator:
    """Return the propagator of `model`, which may be untrained."""
    is_trained = bool(model.arrays) and select_stage(model) != UNTRAINED
    params = unflatten_arrays(model.arrays).get(LEARNED) if is_trained else None
    classes = get_segmenter_classes(model)
    return Propagator(
        get_use(model),
        partial(build_tracker, model.config, params=params, segment_frame=build_segmenter(model)),
        len(classes.shares) if classes else 0,
    )


def build_predictor(model: SavedModel) -> Predictor:
    """Return the predictor of `model`, which may be untrained. Each chunk is one frame.

    `frames` is a float array, or any other iterable of valid frames, which may hold integers.
    The network is recurrent and runs inside each `Track`, so there is no `apply_network`.
    """
    validate_config(ConfigDict(model.config))
    propagator = build_propagator(model)

    def predict_example(inputs: Arrays, key: PRNGKeyArray) -> ChunkStream:
        frames = inputs["frames"]
        if isinstance(frames, np.ndarray) and (frames.ndim not in (3, 4) or not len(frames)):
            raise InputError(
                f"`frames` has shape {frames.shape}; pass (time, height, width, channels)"
            )
        length = len(frames) if isinstance(frames, Sized) else None
        frames = map(validate_image, frames) if isinstance(frames, np.ndarray) else frames
        outputs = enumerate(propagate_clip(propagator, frames, inputs["first"]))
        return ChunkStream(length, ((np.s_[t : t + 1], {"values": x[None]}) for t, x in outputs))

    return Predictor.without_network(predict_example)


def follow(model: "Model", frames: Iterable[ArrayLike], first: ArrayLike) -> Iterator[np.ndarray]:
    """Yield the values of `model(frames=frames, first=first)` for one frame at a time.

    `frames` is read lazily, so the memory used is independent of the clip's length.
    """
    images = (validate_image(np.asarray(frame)) for frame in frames)
    inputs = {"frames": images, "first": np.asarray(first)}
    stream = stream_prediction(model.predictor, inputs, create_key())
    return (chunk["values"][0] for _, chunk in stream.parts)
