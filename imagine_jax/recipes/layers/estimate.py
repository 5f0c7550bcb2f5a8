"""The low-resolution layers that every kind of model produces, and their common input."""

from typing import NamedTuple

from imagine_jax.image.conversion import convert_channels, split_alpha, validate_image
from imagine_jax.image.resampling import Image, resample_image, resample_masked
from imagine_jax.inference.adversarial.saliency import Constraints
from imagine_jax.inference.adversarial.transparency import fill_transparent_pixels
from imagine_jax.inference.predictor import Arrays
from imagine_jax.inference.tiling import Box


class Estimate(NamedTuple):
    """A photo, and coarse layers that cover `window` of it.

    Attributes:
        colours: The whole photo, grey or RGB.
        input_alpha: Its alpha, with one channel or none.
        coarse: Its `alpha` and its RGB `foreground` and `background`, each at any resolution.
        guide: The photo in RGB at the resolution of that alpha, if alpha is upsampled bilaterally.
        window: The rows and columns outside which there is no object, or None for the whole photo.
        constraints: The prompts in the window, at full resolution.
    """

    colours: Image
    input_alpha: Image
    coarse: dict[str, Image]
    guide: Image | None = None
    window: Box | None = None
    constraints: Constraints = Constraints()


def split_photo(inputs: Arrays) -> tuple[Image, Image]:
    """Validate the `image` of `inputs`, and return its colours and any alpha channel."""
    return split_alpha(validate_image(inputs["image"]))


def resample_photo(colours: Image, input_alpha: Image, height: int, width: int) -> Image:
    """Return `colours` in RGB at `height` by `width`, ignoring those that `input_alpha` hides."""
    if not input_alpha.size:
        return convert_channels(resample_image(colours, height, width), 3)
    image, coverage = resample_masked(colours, input_alpha, height, width)
    return convert_channels(fill_transparent_pixels(image, coverage[..., 0] == 0), 3)
