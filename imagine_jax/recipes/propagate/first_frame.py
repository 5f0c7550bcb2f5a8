"""The codec of `--first`, whose labels or colours determine the format of the outputs."""

import logging
from functools import partial
from pathlib import Path

import numpy as np

from imagine_jax.errors import InputError
from imagine_jax.image.label_maps import fill_unknown_labels, find_background_label
from imagine_jax.inference.labelling.propagation import infer_label_use
from imagine_jax.inference.labelling.tracking import COLOUR, LABELS
from imagine_jax.io import first_frames, images
from imagine_jax.io.codecs import Codec, Decoded, PrimaryImage
from imagine_jax.io.interpretations import report_interpretation
from imagine_jax.io.labels import maps
from imagine_jax.io.labels.classes import Classes
from imagine_jax.io.video_codecs import ColourEncoder, LabelEncoder
from imagine_jax.recipes.propagate.config import resolve_unknown

_log = logging.getLogger(__name__)


def create_first_frame_codec(use: str, unknown: str, classes: Classes | None = None) -> Codec:
    """Return the codec for a model's `use`, its `config.unknown`, and any segmenter's `classes`."""
    decode = partial(_decode_first_frame, use, unknown, classes)
    return Codec(images.SUFFIXES, decode, is_edited_frame=first_frames.is_coloured_first_frame)


def _decode_first_frame(
    use: str, unknown: str, classes: Classes | None, path: Path, primary: PrimaryImage
) -> Decoded:
    if classes:
        return Decoded(classes.read(path, unknown), LabelEncoder(classes.legend))
    image, frame = images.read_image(path), primary.array
    opacity = None if use == COLOUR else first_frames.find_opacity(path, image.pixels, frame)
    if opacity is not None:
        report_interpretation(path, "read as an opacity: the object is where it exceeds one half")
        labels = first_frames.threshold_opacity(opacity).astype(np.int16)
        legend = maps.Legend(np.array([0, 255], np.uint8))
    elif use == COLOUR or (use == "auto" and first_frames.is_coloured_copy(image.pixels, frame)):
        _log.info("Propagating the colours of %s", path)
        colours = first_frames.composite_colours(path, image.pixels, frame)
        return Decoded(colours, ColourEncoder(image))
    else:
        labels, legend = _read_labels(path, use, unknown)
    labels = fill_unknown_labels(labels)
    if (count := len(np.unique(labels))) == 1:
        _log.warning("warning: %s marks nothing, so every frame gets its one value", path)
    if infer_label_use(labels, use) == LABELS:
        _log.info("Propagating the %d labels of %s", count, path)
        return Decoded(labels, LabelEncoder(legend))
    _log.info("Tracking %d object%s of %s", count - 1, "s" * (count != 2), path)
    return Decoded(labels, LabelEncoder(legend, find_background_label(labels)))


def _read_labels(path: Path, use: str, unknown: str) -> tuple[np.ndarray, maps.Legend]:
    try:
        return maps.read_labels(path, resolve_unknown(unknown, use))
    except InputError as error:
        hints = [str(error), f"If it is a grey alpha, name it {path.stem}.alpha.png"]
        hints += ["If it is a coloured frame, add --config.use=colour"] * (use == "auto")
        raise InputError(". ".join(hints)) from error
