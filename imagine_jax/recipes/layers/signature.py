"""The inputs and outputs of `layers`, and the prompts that select its object."""

from typing import NamedTuple, NoReturn

import numpy as np

from imagine_jax.errors import InputError
from imagine_jax.image.conversion import validate_image_shape
from imagine_jax.inference import value_inputs
from imagine_jax.inference.predictor import Arrays
from imagine_jax.inference.signature import IMAGE_FIELD, Field, Signature
from imagine_jax.inference.value_inputs import Box, Point
from imagine_jax.io import codecs
from imagine_jax.io.scribbles import BACKGROUND, OBJECT, Scribbles, convert_scribbles
from imagine_jax.recipes.layers import VALUE_INPUTS
from imagine_jax.recipes.layers.uncertainty import UNCERTAINTY
from imagine_jax.recipes.user_modules import get_sampling_error
from imagine_jax.runtime.xla import is_traced
from imagine_jax.storage.saved_model import SavedModel


class Prompts(NamedTuple):
    """The user's hints about the object, in the pixels of the image.

    Attributes:
        boxes: Each is (x0, y0, x1, y1), with exclusive ends, and encloses an object.
        points: Each is (x, y, is_inside).
        scribbles: 1 on the object, -1 on the background and 0 elsewhere. None without any stroke.
    """

    boxes: list[Box]
    points: list[Point]
    scribbles: Scribbles | None

    @property
    def is_empty(self) -> bool:
        """Whether there is no prompt of any kind."""
        return not (self.boxes or self.points) and self.scribbles is None


def _reject_export(height: int, width: int, channel_count: int) -> NoReturn:
    raise InputError("an export takes no prompts; leave out --optional, or use `imagine_jax.load`")


def get_signature(model: SavedModel) -> Signature:
    """Return the signature of `model`. The foreground's file includes alpha, ready to paste."""
    scribbles = Field(codecs.SCRIBBLES, _reject_export, is_optional=True, rank=2)
    outputs = {"alpha": Field(codecs.DATA_IMAGE), "foreground": Field(codecs.CUTOUT)}
    return Signature(
        {"image": IMAGE_FIELD, "scribbles": scribbles},
        {**outputs, "background": IMAGE_FIELD},
        values=VALUE_INPUTS,
        sampling_error=get_sampling_error(model),
        uncertainty=UNCERTAINTY,
    )


def validate_prompts(inputs: Arrays) -> Prompts:
    """Return the prompts in `inputs`, which must lie in its `image` and agree with each other."""
    image, scribbles = inputs["image"], inputs.get("scribbles")
    if not is_traced(image):
        validate_image_shape(image)
    height, width = image.shape[:2]
    boxes = value_inputs.validate_boxes(inputs.get("box", ()))
    value_inputs.check_box_bounds(boxes, height, width)
    if scribbles is not None:
        scribbles = convert_scribbles(np.asarray(scribbles), image)
        scribbles = scribbles if scribbles.any() else None
    prompts = Prompts(boxes, value_inputs.validate_points(inputs.get("points", ())), scribbles)
    for point in prompts.points:
        _check_point(point, prompts, height, width)
    if boxes and scribbles is not None and scribbles.max() == OBJECT:
        maxima = [scribbles[y0:y1, x0:x1].max() for x0, y0, x1, y1 in boxes]
        if OBJECT not in maxima:
            raise InputError("the strokes on the object lie outside every box; enlarge a box")
    return prompts


def _check_point(point: Point, prompts: Prompts, height: int, width: int) -> None:
    (x, y, is_inside), (boxes, _, scribbles) = point, prompts
    if not (0 <= x < width and 0 <= y < height):
        raise InputError(
            f"the point {x},{y} is outside the {width}x{height} image; keep it from 0,0 to"
            f" {width - 1},{height - 1}"
        )
    if is_inside and boxes and not any(x0 <= x < x1 and y0 <= y < y1 for x0, y0, x1, y1 in boxes):
        raise InputError(
            f"the point {x},{y} is inside the object but outside every box; enlarge a box, or"
            " remove the point"
        )
    if scribbles is not None and scribbles[y, x] == (BACKGROUND if is_inside else OBJECT):
        raise InputError(f"the point {x},{y} contradicts the stroke under it; remove one")
