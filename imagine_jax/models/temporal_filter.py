"""The temporal bilateral layers of a video propagation network.

They splat the values of earlier frames and slice at the current frame. With a neighbourhood of 0,
the weights of such a layer only mix channels, which commutes with slicing. The filters here
therefore have no parameters, and their outputs can be precomputed for training.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from imagine_jax.bilateral.filters import splat_and_slice
from imagine_jax.models.restoration import flatten_pixels
from imagine_jax.runtime.xla import gather_clipped, prevent_fusion, sum_unrolled

Image = Float[Array, "h w g"]
Values = Float[Array, "h w c"]
# Backward flow: the (x, y) offset in pixels from each pixel to its position in an earlier frame.
Flow = Float[Array, "h w 2"]

# The (row, column) offsets in a 2x2 block. Subsampling cycles through them from frame to frame.
_BLOCK_OFFSETS = (0, 0), (1, 1), (0, 1), (1, 0)
# The weight of the fallback, a wider filter or the warped values, which dominates at pixels that
# are similar to no earlier pixel.
_FALLBACK_WEIGHT = 1e-3
# A pixel matches the earlier frame below the first warp error, and is disoccluded above the second.
_MATCH_ERROR, _DISOCCLUSION_ERROR = 0.06, 0.2
# Longer unrolled sums compile slowly.
_MAX_UNROLLED_TERMS = 16


class FrameHistory(NamedTuple):
    """The first frame, followed by the recent frames from newest to oldest.

    The height and the width must be even.

    Attributes:
        images: Luma and optional chroma, in 0..1.
        values: The annotated or predicted values of each frame.
        flows: The flow from the newest frame to each frame.
    """

    images: Float[Array, "frames h w g"]
    values: Float[Array, "frames h w c"]
    flows: Float[Array, "frames h w 2"]

    @classmethod
    def from_first_frame(cls, image: Image, values: Values, recent_count: int) -> "FrameHistory":
        """Fill the first frame and all `recent_count` recent frames with `image` and `values`."""
        flow = jnp.zeros((*image.shape[:2], 2), jnp.float32)
        return cls(*(jnp.stack([x] * (1 + recent_count)) for x in (image, values, flow)))

    def advance_flows(self, flow: Flow) -> "FrameHistory":
        """Compose the stored flows with `flow`, which leads from the next frame to the newest."""
        return self._replace(flows=flow + jax.vmap(warp_by_flow, (0, None))(self.flows, flow))

    def insert_frame(self, image: Image, values: Values) -> "FrameHistory":
        """Insert `image` and `values` as the newest frame, and drop the oldest recent frame.

        Call `advance_flows` for this frame first.
        """
        frame = image, values, jnp.zeros_like(self.flows[0])
        fields = zip(self, frame, strict=True)
        return FrameHistory(
            *(jnp.concatenate([old[:1], new[None], old[1:-1]]) for old, new in fields)
        )


class FilterSigmas(NamedTuple):
    """The standard deviations of a filter in position (pixels), colour and time (frames)."""

    position: float
    luma: float
    chroma: float
    frames: float


class PropagatedValues(NamedTuple):
    """Estimates of the current frame's values from the earlier frames.

    Attributes:
        warped: The values of the newest frame and of the first frame, warped by the flow.
        warp_errors: The L1 distances between their warped colours and the current colours.
        filtered: The filtered values of the recent frames at each scale, then of the first frame.
        responses: The total weight of each filter at each pixel.
    """

    warped: Float[Array, "2 h w c"]
    warp_errors: Float[Array, "2 h w"]
    filtered: Float[Array, "filters h w c"]
    responses: Float[Array, "filters h w"]

    def average_filters(self, first_frame_weight: float = 0.0) -> Values:
        """Return the mean of the filters over the recent frames: the prediction without a network.

        The warped first frame is blended in with a weight of up to `first_frame_weight`, which
        decreases with its warp error.
        """
        weight = first_frame_weight / (1 + (self.warp_errors[1][..., None] / _MATCH_ERROR) ** 2)
        mean = sum_unrolled(self.filtered[:-1]) / (len(self.filtered) - 1)
        return weight * self.warped[1] + (1 - weight) * mean


def compute_norm(vectors: Float[Array, "... c"]) -> Float[Array, "..."]:
    """Return the Euclidean norm of `vectors` along the last axis, unrolling a short sum."""
    if vectors.shape[-1] > _MAX_UNROLLED_TERMS:
        return jnp.linalg.norm(vectors, axis=-1)
    return prevent_fusion(
        jnp.sqrt(sum_unrolled(vectors[..., n] ** 2 for n in range(vectors.shape[-1])))
    )


def _build_pixel_grid(height: int, width: int) -> Float[Array, "h w 2"]:
    return jnp.stack(jnp.indices((height, width), jnp.float32)[::-1], axis=-1)


def _gather_pixels(array: Float[Array, "h w c"], x: Array, y: Array) -> Array:
    """Read `array` at the integer coordinates `x` and `y`, clamped to its bounds."""
    height, width, channels = array.shape
    index = y.clip(0, height - 1).astype(jnp.int32) * width + x.clip(0, width - 1).astype(jnp.int32)
    return gather_clipped(array.reshape(-1, channels), index)


@jax.jit
def warp_by_flow(array: Float[Array, "h w c"], flow: Flow) -> Float[Array, "h w c"]:
    """Sample `array` bilinearly at each pixel's position plus `flow`, with edge padding."""
    positions = _build_pixel_grid(*flow.shape[:2]) + flow
    corner = jnp.floor(positions)
    x, y = jnp.moveaxis(corner, -1, 0)
    x_fraction, y_fraction = jnp.split(positions - corner, 2, axis=-1)
    terms = (
        abs(1 - i - x_fraction) * abs(1 - j - y_fraction) * _gather_pixels(array, x + i, y + j)
        for j, i in _BLOCK_OFFSETS
    )
    return prevent_fusion(sum_unrolled(terms))


def _is_in_bounds(positions: Float[Array, "... 2"], height: int, width: int) -> Bool[Array, "..."]:
    x, y = positions[..., 0], positions[..., 1]
    return (x > -1) & (x < width) & (y > -1) & (y < height)


def _build_features(positions: Array, image: Array, age: float, sigmas: FilterSigmas) -> Array:
    channel_sigmas = [sigmas.position, sigmas.position, sigmas.luma, sigmas.chroma, sigmas.chroma]
    time = jnp.full(image.shape[:2], age / sigmas.frames, jnp.float32)
    return jnp.vstack([stack_scaled_channels([positions, image], channel_sigmas), time.ravel()])


def stack_scaled_channels(arrays: Sequence[Array], sigmas: Sequence[float]) -> Float[Array, "d n"]:
    """Return one row for each channel of `arrays`, divided by its entry of `sigmas`."""
    channels = (array[..., n].ravel() for array in arrays for n in range(array.shape[-1]))
    return jnp.stack([row / sigma for row, sigma in zip(channels, sigmas, strict=False)])


class _Samples(NamedTuple):
    """A quarter of an earlier frame's pixels. The weight is the last channel of the values."""

    positions: Array
    image: Array
    age: int
    weighted_values: Array


def _subsample_frame(
    history: FrameHistory, frame_index: int, phase: int, weight: float, use_flow: bool
) -> _Samples:
    image, values, flow = (field[frame_index] for field in history)
    top, left = _BLOCK_OFFSETS[phase % len(_BLOCK_OFFSETS)]
    positions = _build_pixel_grid(*image.shape[:2])[top::2, left::2]
    # Use nearest pixels: interpolation across an edge would pair one colour with mixed values.
    sources = positions + use_flow * jnp.round(flow[top::2, left::2])
    image, values = (_gather_pixels(x, sources[..., 0], sources[..., 1]) for x in (image, values))
    weights = weight * _is_in_bounds(sources, *flow.shape[:2])[..., None]
    return _Samples(positions, image, frame_index, jnp.dstack([values * weights, weights]))


@jax.jit
def _filter_samples(
    samples: Sequence[_Samples], image: Image, sigmas: FilterSigmas
) -> Float[Array, "h w c+1"]:
    """Splat `samples`, and slice their weighted sums at the pixels of `image`."""
    height, width, _ = image.shape
    features = [_build_features(s.positions, s.image, s.age, sigmas) for s in samples]
    features.append(_build_features(_build_pixel_grid(height, width), image, 0, sigmas))
    values = jnp.vstack([flatten_pixels(s.weighted_values) for s in samples])
    return splat_and_slice(jnp.hstack(features), values).reshape(height, width, -1)


def _compute_warp_error(earlier_image: Image, flow: Flow, image: Image) -> Float[Array, "h w"]:
    """Return the L1 colour error of warping `earlier_image` to `image`, or 1 out of bounds."""
    in_bounds = _is_in_bounds(_build_pixel_grid(*image.shape[:2]) + flow, *image.shape[:2])
    difference = abs(warp_by_flow(earlier_image, flow) - image)
    return jnp.where(in_bounds, sum_unrolled(jnp.moveaxis(difference, -1, 0)), 1)


def propagate_values(
    history: FrameHistory,
    image: Image,
    recent_sigmas: Sequence[FilterSigmas],
    first_frame_sigmas: FilterSigmas,
    decay: float,
) -> PropagatedValues:
    """Warp and filter the values of the earlier frames to the current frame.

    Args:
        history: The earlier frames, after `advance_flows` to the current frame. The pixels of the
            recent frames are splatted at their motion-compensated positions.
        image: The current frame.
        recent_sigmas: The scales of the filters over the recent frames, narrowest first.
        first_frame_sigmas: The scale of the filter over the first frame. That frame is not
            motion-compensated, so it cannot drift.
        decay: The factor by which a frame's weight decreases per frame of age.
    """
    # The newest frame is sampled at two phases, each with half the weight.
    recent_samples = [
        _subsample_frame(history, age, phase, decay ** (age - 1) / (1 + (age == 1)), use_flow=True)
        for phase, age in enumerate([1, *range(1, len(history.images))])
    ]
    sums = [_filter_samples(recent_samples, image, sigmas) for sigmas in recent_sigmas]
    first_samples = _subsample_frame(history, 0, 0, 1, use_flow=False)
    sums.append(_filter_samples([first_samples], image, first_frame_sigmas))
    weighted, responses = jnp.split(jnp.stack(sums), [history.values.shape[-1]], axis=-1)

    warped = jnp.stack([warp_by_flow(history.values[n], history.flows[n]) for n in (1, 0)])
    errors = [_compute_warp_error(history.images[n], history.flows[n], image) for n in (1, 0)]
    # One channel is an object mask. A new colour inside it is probably disoccluded background.
    is_mask = warped.shape[-1] == 1
    last_fallback = warped[0] / (1 + is_mask * (errors[0][..., None] / _DISOCCLUSION_ERROR) ** 4)
    filtered: list[Array] = []
    for n in reversed(range(len(sums))):
        fallback = filtered[0] if n < len(recent_sigmas) - 1 else last_fallback
        mean = (weighted[n] + _FALLBACK_WEIGHT * fallback) / (responses[n] + _FALLBACK_WEIGHT)
        filtered.insert(0, mean)
    return PropagatedValues(warped, jnp.stack(errors), jnp.stack(filtered), responses[..., 0])
