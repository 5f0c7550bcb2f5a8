"""The validation of a config of video propagation, and the meaning of its "auto" values."""

import math

from ml_collections import ConfigDict

from imagine_jax.config_validation import Ranges, check_choices, check_ranges
from imagine_jax.errors import InputError
from imagine_jax.inference.labelling.tracking import COLOUR, LABELS, OBJECTS, USES
from imagine_jax.io.labels.unknowns import AUTO_OBJECTS, check_unknown_option

_RANGES: Ranges = {
    "history": (1, 16),
    "size.object": (16, 1024),
    "size.frame": (16, 1024),
    "network.width": (2, math.inf),
    "crop": (16, 1024),
    "frames": (2, math.inf),
    "stage.steps": (1, math.inf),
    "stage.examples": (1, math.inf),
    "stage.kept": (1, 100),
    "fold": (-1, math.inf),
    "folds": (2, math.inf),
}


def validate_config(config: ConfigDict) -> None:
    """Raise `InputError` if `config` has an invalid value."""
    check_ranges(config, _RANGES)
    check_unknown_option(config.unknown)
    check_choices(config, {"use": ("auto", *USES)})
    if config.segmenter and config.use in (OBJECTS, COLOUR):
        raise InputError(f"use={config.use} needs no segmenter; leave out --config.segmenter")


def infer_training_use(config: ConfigDict) -> str:
    """Return `config.use`, or for "auto" the use that its data implies."""
    if config.use != "auto":
        return str(config.use)
    if config.segmenter or config.benchmark == "camvid":
        return LABELS
    return OBJECTS if config.labels or config.benchmark else COLOUR


def resolve_unknown(choice: str, use: str) -> str:
    """Return `choice`. Unless `use` is labels, "auto" takes ambiguous values as object labels."""
    return AUTO_OBJECTS if choice.startswith("auto") and use != LABELS else choice
