"""Tracking one set of values from frame to frame, in a window that may follow an object."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree, Shaped

from imagine_jax.image.chroma import Frame, compute_chroma, convert_to_float, extract_colours
from imagine_jax.image.conversion import compute_luma, quantise_image
from imagine_jax.image.windows import Window, compute_optical_flow, resize_array
from imagine_jax.models.temporal_filter import (
    FilterSigmas,
    FrameHistory,
    PropagatedValues,
    compute_norm,
    propagate_values,
)

if TYPE_CHECKING:  # This imports Flax, which would delay the start of the untrained filter.
    from imagine_jax.models.video_propagation import Candidates, VideoNetwork

# The values of `config.use`.
OBJECTS, LABELS, COLOUR = USES = "objects", "labels", "colour"

Values = Float[np.ndarray, "h w c"]
# From a frame in 0..1 to its label probabilities, at any resolution.
SegmentFrame = Callable[[np.ndarray], np.ndarray]

# The weight of a segmenter's probabilities in the result of the untrained filter.
_SEGMENTER_WEIGHT = 0.2
# Maps the chroma into about 0..1, once 0.5 is added.
_CHROMA_SCALE = np.float32(0.55)


class TrackingVariant(NamedTuple):
    """How one kind of values is tracked.

    Attributes:
        recent_sigmas: The scales of the filters over the recent frames.
        first_frame_sigmas: The scale of the filter over the first frame.
        decay: The factor by which a frame's weight decreases per frame of age.
        sharpen_values: Applied to the untrained filter's result before it enters the history.
            Repeated averaging would otherwise erase a mask or a thin region.
        value_scale: The typical distance between two different values.
        first_frame_weight: The maximum weight of the warped first frame in the untrained filter.
        finest_flow_scale: The finest pyramid level of the optical flow.
        is_mask: Whether the values are one object's probability, which the window then follows.
        uses_chroma: Whether the frames' chroma guides the filters, in addition to their luma.
    """

    recent_sigmas: tuple[FilterSigmas, ...]
    first_frame_sigmas: FilterSigmas
    decay: float
    sharpen_values: Callable[[Array], Array] = lambda values: values
    value_scale: float = 1
    first_frame_weight: float = 0.7
    finest_flow_scale: int = 1
    is_mask: bool = False
    uses_chroma: bool = True


_VARIANTS = {
    OBJECTS: TrackingVariant(
        (FilterSigmas(8, 0.17, 0.05, 5), FilterSigmas(32, 0.09, 0.025, 100)),
        FilterSigmas(64, 0.08, 0.02, 100),
        decay=0.8,
        sharpen_values=lambda values: values**2 / (values**2 + (1 - values) ** 2),
        first_frame_weight=0,
        finest_flow_scale=0,
        is_mask=True,
    ),
    LABELS: TrackingVariant(
        (FilterSigmas(2.5, 0.25, 0.06, 5), FilterSigmas(8, 0.12, 0.04, 100)),
        FilterSigmas(50, 0.06, 0.02, 100),
        decay=0.5,
        sharpen_values=lambda values: (values / compute_norm(values)[..., None]) ** 2,
    ),
    COLOUR: TrackingVariant(
        (FilterSigmas(4, 0.1, 1, 5), FilterSigmas(13, 0.05, 1, 100)),
        FilterSigmas(50, 0.04, 1, 100),
        decay=1,
        value_scale=0.2,
        uses_chroma=False,
    ),
}


class Tracker(NamedTuple):
    """The model that a `Track` runs.

    Attributes:
        variant: The kind of values.
        size: The even height and width to which the window is resized.
        history_length: The number of recent frames that are kept in addition to the first.
        uses_flow: Whether earlier frames are aligned by optical flow, or assumed to be static.
        network: The learned network, or None for the untrained filter.
        params: The parameters of `network`.
        segment_frame: A network that labels single frames, if there is one.
    """

    variant: TrackingVariant
    size: int
    history_length: int
    uses_flow: bool
    network: "VideoNetwork | None"
    params: PyTree
    segment_frame: SegmentFrame | None


def build_tracker(
    config: Mapping[str, Any],
    use: str,
    params: PyTree = None,
    segment_frame: SegmentFrame | None = None,
) -> Tracker:
    """Return the tracker of `config` for `use`, with any `segment_frame`.

    If `params` is None, it is the untrained filter.
    """
    variant, network = _VARIANTS[use], None
    if params is not None:
        from imagine_jax.models.video_propagation import VideoNetwork

        network = VideoNetwork(is_mask=variant.is_mask, **config["network"])
    size = config["size"]["object" if variant.is_mask else "frame"]
    return Tracker(
        variant, size + size % 2, config["history"], config["flow"], network, params, segment_frame
    )


def _crop_guide(tracker: Tracker, frame: Frame, window: Window) -> Float[np.ndarray, "size size g"]:
    """Return the luma of `frame` in `window`, and its chroma if that guides the filters."""
    colours = extract_colours(window.crop_frame(frame, tracker.size))
    chroma = [compute_chroma(colours) * _CHROMA_SCALE + 0.5] if tracker.variant.uses_chroma else []
    return np.dstack([compute_luma(colours), *chroma])


# The lattices take longest to compile, so trained and untrained trackers share this program.
@jax.jit(static_argnums=0)
def _filter_history(
    variant: TrackingVariant, history: FrameHistory, guide: Array, flow: Array
) -> tuple[FrameHistory, PropagatedValues]:
    history = history.advance_flows(flow)
    return history, propagate_values(
        history, guide, variant.recent_sigmas, variant.first_frame_sigmas, variant.decay
    )


@jax.jit(static_argnums=0)
def _build_candidates(
    variant: TrackingVariant,
    propagated: PropagatedValues,
    guide: Array,
    flow: Array,
    segmentation: Array | None,
) -> "Candidates":
    from imagine_jax.models.video_propagation import build_candidates

    return build_candidates(propagated, guide, flow, variant.value_scale, segmentation)


@jax.jit(static_argnums=0)
def _average_filters(
    variant: TrackingVariant,
    history: FrameHistory,
    guide: Array,
    propagated: PropagatedValues,
    segmentation: Array | None,
) -> tuple[FrameHistory, Array]:
    values = propagated.average_filters(variant.first_frame_weight)
    if segmentation is not None:
        values += _SEGMENTER_WEIGHT * (segmentation - values)
    return history.insert_frame(guide, variant.sharpen_values(values)), values


@jax.jit(static_argnums=0)
def _apply_network(
    network: "VideoNetwork",
    params: PyTree,
    history: FrameHistory,
    guide: Array,
    candidates: "Candidates",
) -> tuple[FrameHistory, Array]:
    values: Any = network.apply({"params": params}, candidates)
    values = jax.nn.sigmoid(values) if network.is_mask else values
    return history.insert_frame(guide, values), values


_create_history = jax.jit(FrameHistory.from_first_frame, static_argnums=2)


class Track:
    """The recurrent state of a `Tracker` in one clip, whose size is independent of the length.

    Attributes:
        window: The window on the latest frame.
        get_candidates: After `advance`, returns the input of a network for the latest frame.
    """

    get_candidates: Callable[[], "Candidates"]

    def __init__(self, tracker: Tracker, frame: Frame, window: Window, values: Values) -> None:
        """Start from the first `frame`, with its `values` cropped to `window`."""
        self._tracker = tracker
        self.window = self._next_window = window
        self._guide = _crop_guide(tracker, frame, window)
        self._history = _create_history(self._guide, values, tracker.history_length)

    def advance(self, frame: Frame) -> Values:
        """Move `window` to the next `frame`, and return the values inside it."""
        variant, size, _, uses_flow, network, params, segment_frame = self._tracker
        previous_window, previous_guide = self.window, self._guide
        self.window = self._next_window
        self._guide = guide = _crop_guide(self._tracker, frame, self.window)
        if uses_flow:
            luma, previous = (quantise_image(x[..., 0], np.uint8) for x in (guide, previous_guide))
            flow = compute_optical_flow(luma, previous, variant.finest_flow_scale)
        else:
            flow = self.window.compute_static_flow(previous_window, size)
        history, propagated = _filter_history(variant, self._history, guide, flow)
        segmentation = None
        if segment_frame:
            segmentation = resize_array(segment_frame(convert_to_float(frame)), size, size)
        self.get_candidates = cache(
            partial(_build_candidates, variant, propagated, guide, flow, segmentation)
        )
        if network:
            history, values = _apply_network(network, params, history, guide, self.get_candidates())
        else:
            history, values = _average_filters(variant, history, guide, propagated, segmentation)
        self._history, values = history, np.asarray(values)
        if variant.is_mask:
            self._next_window = self.window.fit_to_mask(values[..., 0], _get_bounds(frame))
        return values


def _get_bounds(frame: Frame) -> Window:
    return Window(0, 0, *frame.shape[:2])


def start_object_track(tracker: Tracker, frame: Frame, mask: Shaped[np.ndarray, "h w"]) -> Track:
    """Return a track of `tracker` for the object with a hard or soft `mask` in `frame`."""
    bounds = _get_bounds(frame)
    window = bounds.fit_to_mask(mask, bounds, limit_shrinking=False)
    return Track(tracker, frame, window, window.crop_mask(mask, tracker.size))


def start_label_track(
    tracker: Tracker, frame: Frame, masks: Iterable[Shaped[np.ndarray, "h w"]]
) -> Track:
    """Return a track of `tracker` for labels, each of which has one of `masks` in `frame`."""
    window = _get_bounds(frame)
    values = np.dstack([window.crop_mask(mask, tracker.size) for mask in masks])
    return Track(tracker, frame, window, values)


def start_colour_track(tracker: Tracker, frame: Frame, colours: Frame) -> Track:
    """Return a track of `tracker` for the chroma of `colours`, a coloured copy of `frame`."""
    window = _get_bounds(frame)
    chroma = compute_chroma(convert_to_float(window.crop_frame(colours, tracker.size)))
    return Track(tracker, frame, window, chroma)
