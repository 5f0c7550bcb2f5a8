"""The bicubic baseline and the metrics of upsampling, for depth in any unit and for colour."""

import numpy as np
from PIL import Image

from imagine_jax.errors import InputError
from imagine_jax.evaluation.evaluator import EvaluationExample, Metrics
from imagine_jax.image.conversion import dequantise_image, format_image_size, validate_image
from imagine_jax.image.resampling import fill_from_pyramid
from imagine_jax.inference.predictor import Arrays
from imagine_jax.inference.upsampling.masked_values import MaskedValues, parse_values
from imagine_jax.metrics import mse_to_psnr

# An input and its truth whose mean magnitudes differ by a larger ratio are in different units.
_MAX_MAGNITUDE_RATIO = 3


def upsample_bicubic(values: np.ndarray, guide: np.ndarray) -> dict[str, np.ndarray]:
    """Resize `values` to the size of `guide`, after filling unknown cells as the models do."""
    planes = np.moveaxis(fill_from_pyramid(*parse_values(values, False)[:2]), -1, 0)
    size, kernel = guide.shape[1::-1], Image.Resampling.BICUBIC
    resized = [np.asarray(Image.fromarray(plane).resize(size, kernel)) for plane in planes]
    return {"values": np.dstack(resized)}


def compute_metrics(prediction: Arrays, example: EvaluationExample) -> Metrics:
    """Return the RMSE of depth or the PSNR of colour in `prediction`, where `example` is known."""
    truth, known = example.truth["values"], example.truth["known"]
    is_depth = truth.shape[-1] == 1
    values = prediction["values"] if is_depth else prediction["values"].clip(0, 1)
    mse = np.mean((values - truth)[known] ** 2, dtype=np.float64)
    return {"rmse": np.sqrt(mse)} if is_depth else {"psnr": mse_to_psnr(mse)}


def convert_to_common_unit(
    example: EvaluationExample, is_grey_depth: bool, zero_is_unknown: bool
) -> EvaluationExample:
    """Validate `example`, and return it with NaN for unknown cells and a mask of the known truth.

    Args:
        example: Its `values` are unscaled. Depth gets the unit of the truth, and colour 0..1.
        is_grey_depth: Whether grey values are depth, rather than a photo.
        zero_is_unknown: Whether a depth of 0 is unknown.
    """
    values, guide = example.inputs["values"], example.inputs["guide"]
    truth = example.truth["values"]
    if truth.shape[:2] != guide.shape[:2]:
        raise InputError(
            f"its truth is {format_image_size(truth)} but its guide is {format_image_size(guide)};"
            " save the truth at the size of the guide"
        )
    channel_counts = {parse_values(x, False).channels.shape[-1] for x in (values, truth)}
    if len(channel_counts) > 1:
        raise InputError("only one of it and its truth is grey; save both as depth or as colour")
    if not (is_depth := is_grey_depth and channel_counts == {1}):
        values, truth = (dequantise_image(x) if x.dtype.kind == "u" else x for x in (values, truth))
    elif values.dtype.kind == truth.dtype.kind == "u":  # Their bit depths may differ.
        values = values * (np.iinfo(truth.dtype).max / np.iinfo(values.dtype).max)
    cells, pixels = (parse_values(x, is_depth and zero_is_unknown) for x in (values, truth))
    _check_units(cells, pixels)
    truth = pixels.channels
    if not is_depth:
        truth = np.broadcast_to(validate_image(truth), (*truth.shape[:2], 3))
    return example._replace(
        inputs={"values": np.where(cells.known, cells.channels, np.nan), "guide": guide},
        truth={"values": truth, "known": pixels.known[..., 0]},
    )


def _check_units(cells: MaskedValues, truth: MaskedValues) -> None:
    """Compare the magnitudes of `cells` and `truth` at the pixels where both are known."""
    sizes = zip(cells.known.shape[:2], truth.known.shape[:2], strict=True)
    nearest = np.ix_(*(np.arange(fine) * coarse // fine for coarse, fine in sizes))
    if not (known := (cells.known[nearest] & truth.known)[..., 0]).any():
        raise InputError("no value is known in both it and its truth; remove it")
    means = [np.abs(x[known]).mean(dtype=float) for x in (cells.channels[nearest], truth.channels)]
    if max(means) > _MAX_MAGNITUDE_RATIO * min(means):
        raise InputError(
            f"its mean magnitude is {means[0]:.3g} but that of its truth is {means[1]:.3g}; save"
            " both in the same unit"
        )
