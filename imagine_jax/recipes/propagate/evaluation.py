"""Scoring a model on clips, beside copying, warping by optical flow, and the untrained filter."""

import itertools
import logging
from collections.abc import Mapping
from functools import partial

import numpy as np

from imagine_jax.data.labelling.clip_files import LabelFormat
from imagine_jax.evaluation.evaluator import (
    MODEL,
    EvaluationExample,
    EvaluationResult,
    Evaluator,
    ExampleLoader,
    Metrics,
    Purpose,
)
from imagine_jax.evaluation.held_out import list_held_out_examples
from imagine_jax.evaluation.labelling import propagation
from imagine_jax.evaluation.labelling.clip_examples import list_clip_examples
from imagine_jax.image.batching import subsample_evenly
from imagine_jax.image.chroma import Frame, convert_to_float, extract_colours
from imagine_jax.image.windows import resize_array
from imagine_jax.inference.labelling.propagation import propagate_clip
from imagine_jax.inference.predictor import Arrays, PredictFunction
from imagine_jax.inference.stage_selection import UNTRAINED, with_stage
from imagine_jax.recipes.propagate.config import resolve_unknown
from imagine_jax.recipes.propagate.dataset import ClipDataset
from imagine_jax.recipes.propagate.predictor import (
    build_propagator,
    build_segmenter,
    get_segmenter_classes,
    get_use,
)
from imagine_jax.recipes.propagate.variants import VARIANTS
from imagine_jax.storage.saved_model import SavedModel

_log = logging.getLogger(__name__)

# One frame takes as long as a whole example of an image recipe.
_VALIDATION_CLIP_COUNT, _VALIDATION_FRAME_COUNT = 4, 10


def build_evaluator(model: SavedModel, dataset: ClipDataset | None) -> Evaluator:
    """Return the evaluator of `model`, which may be untrained if `dataset` is None."""
    use = get_use(model)
    unknown = resolve_unknown(model.config["unknown"], use)
    label_format = LabelFormat(unknown, classes=get_segmenter_classes(model))
    has_trained_on_all = dataset is not None and not model.metadata["held_out"]

    def bind_method(propagate: propagation.PropagateValues) -> PredictFunction:
        # A user's clip is scored whole and has no gallery, so its predictions are not retained.
        collect = list if dataset else iter
        return lambda frames, first: {"values": collect(propagate(frames, first))}

    def list_examples(purpose: Purpose, seed: int) -> list[ExampleLoader]:
        assert dataset
        scanned_clips, length = dataset.evaluation, model.config["frames"]
        if purpose == "validation":
            scanned_clips = subsample_evenly(scanned_clips, _VALIDATION_CLIP_COUNT)
            length = min(length, _VALIDATION_FRAME_COUNT)
        clips = {file.entry: clip for file, clip in scanned_clips}
        scored_ids = model.metadata["trained_on" if has_trained_on_all else "held_out"]
        return list_held_out_examples(
            model._replace(metadata={"held_out": scored_ids}),
            [file for file, _ in scanned_clips],
            lambda file, _: VARIANTS[use].load_example(clips[file.entry], length),
            purpose,
            seed,
        )

    def count_training_clips(result: EvaluationResult, purpose: Purpose) -> EvaluationResult:
        if not has_trained_on_all or purpose == "validation":
            return result
        _log.warning("These scores are of clips that were trained on; --config.fold holds some out")
        count = len(result.metrics[MODEL])
        return result._replace(scores={**result.scores, "files_trained_on": count})

    methods = {name: bind_method(method) for name, method in _build_methods(model).items()}
    return Evaluator(
        methods.pop(MODEL),
        methods,
        list_examples,
        lambda files: list_clip_examples(files, use, label_format),
        _compute_metrics,
        _render_last_frame,
        propagation.average_measurements,
        extend_result=count_training_clips,
        derived_inputs=("first",),
    )


def _build_methods(model: SavedModel) -> dict[str, propagation.PropagateValues]:
    """Return `model` as `MODEL`, and its baselines."""
    propagate = partial(propagate_clip, build_propagator(model))
    methods: dict[str, propagation.PropagateValues] = {
        MODEL: propagate,
        "copy": partial(propagation.run_baseline, propagation.repeat_values),
        "flow": partial(propagation.run_baseline, propagation.warp_values),
    }
    if model.arrays:
        methods[UNTRAINED] = partial(propagate_clip, build_propagator(with_stage(model, UNTRAINED)))
    if segment_frame := build_segmenter(model):

        def label_frame(frame: Frame) -> np.ndarray:
            return resize_array(segment_frame(convert_to_float(frame)), *frame.shape[:2]).argmax(-1)

        methods["segmenter"] = lambda frames, _: map(label_frame, frames)
        # This is the setting of the paper, in which no frame's labels are provided.
        methods["unaided"] = lambda frames, _: propagate(frames, label_frame(frames[0]))
    return methods


def _compute_metrics(prediction: Arrays, example: EvaluationExample) -> Metrics:
    """Measure the frames that have a truth, except the first, which is an input."""
    _, *truths = example.truth["values"]
    pairs = zip(itertools.islice(prediction["values"], 1, None), truths, strict=True)
    scored_pairs = ((values, truth) for values, truth in pairs if truth is not None)
    return VARIANTS[example.truth["use"]].measure_frames(scored_pairs, example)


def _render_last_frame(example: EvaluationExample, predictions: Mapping[str, Arrays]) -> Arrays:
    index = max(i for i, truth in enumerate(example.truth["values"]) if truth is not None)
    render_values = VARIANTS[example.truth["use"]].render_values
    outputs = {**predictions, "truth": example.truth}
    images = {name: render_values(x["values"][index], example) for name, x in outputs.items()}
    return {"frame": extract_colours(example.inputs["frames"][index]), **images}
