"""Scoring in-painting on held-out images with synthetic holes."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np
from ml_collections import ConfigDict

from imagine_jax.data.adversarial.problem import AdversarialProblem
from imagine_jax.data.dataset import DatasetSplits
from imagine_jax.data.records import Records
from imagine_jax.evaluation.adversarial import inpainting
from imagine_jax.evaluation.evaluator import (
    EvaluationExample,
    EvaluationResult,
    Evaluator,
    ExampleLoader,
    LabelledFiles,
    Metrics,
    Purpose,
    Scores,
    average_metrics,
)
from imagine_jax.evaluation.gallery import GALLERY_COLUMNS, Gallery
from imagine_jax.evaluation.held_out import select_held_out_records
from imagine_jax.evaluation.labelled_files import list_labelled_examples
from imagine_jax.image.batching import build_subsample_mask, map_image_chunks, subsample_evenly
from imagine_jax.image.conversion import dequantise_image
from imagine_jax.inference.predictor import bind_predictor
from imagine_jax.recipes.inpaint.dataset import make_evaluation_masks
from imagine_jax.recipes.inpaint.predictor import build_predictor, get_signature
from imagine_jax.storage.saved_model import SavedModel
from imagine_jax.training.digit_classifier import load_digit_classifier

# Synthesising texture takes several times as long as the network.
_VALIDATION_COUNT, _TEXTURED_VALIDATION_COUNT = 200, 32


def build_evaluator(
    model: SavedModel, dataset: DatasetSplits[Records, AdversarialProblem] | None
) -> Evaluator:
    """Return the evaluator of `model`. Digits in `dataset` are also scored by a classifier."""
    config, predict = ConfigDict(model.config), bind_predictor(build_predictor(model))
    has_digits = dataset is not None and "label" in dataset.evaluation.columns

    @cache
    def load_held_out(seed: int) -> tuple[Records, np.ndarray]:
        assert dataset
        records = select_held_out_records(dataset.evaluation, model)
        return records, make_evaluation_masks(config, model.metadata["size"], len(records), seed)

    def list_examples(purpose: Purpose, seed: int) -> list[ExampleLoader]:
        records, visible = load_held_out(seed)

        def load_example(index: int) -> EvaluationExample:
            truth = {"image": dequantise_image(records["image"][index])}
            inputs = {**truth, "hole": ~visible[index][..., 0]}
            if has_digits and purpose != "validation":
                truth["label"] = records["label"][index]
            source_id = int(records["source"][index])
            return EvaluationExample(inputs, truth, source_id, source_ids={"image": source_id})

        count = len(records)
        if purpose == "validation":
            count = _TEXTURED_VALIDATION_COUNT if config.texture.enabled else _VALIDATION_COUNT
        return [partial(load_example, i) for i in subsample_evenly(range(len(records)), count)]

    def list_file_examples(files: LabelledFiles) -> list[ExampleLoader]:
        return list_labelled_examples(
            get_signature(model, **files.options), files, inpainting.convert_file_example
        )

    def reduce_metrics(rows: Sequence[Metrics]) -> Scores:
        scores = average_metrics([row["scalars"] for row in rows])
        if not has_digits:
            scores["texture_ratio"] = inpainting.average_texture_ratios(rows)
        if dataset and "label" in rows[0]:
            scores |= _score_digits(rows, dataset.train)
        return scores

    def add_galleries(result: EvaluationResult, purpose: Purpose) -> EvaluationResult:
        if not dataset or purpose == "test":
            return result
        problem, (records, visible) = dataset.load_training_data().arrays, load_held_out(0)
        render_rows = partial(inpainting.render_gallery_rows, predict, problem)
        mask = build_subsample_mask(len(records), GALLERY_COLUMNS)
        rows = render_rows(records.where(mask).apply_visibility(visible[mask]))
        truth = dequantise_image(records["image"][mask])
        galleries = [Gallery("Held-out images", {**rows, "truth": truth})]
        if config.holes:
            inputs = problem.inputs
            assert inputs
            inputs = inputs.where(build_subsample_mask(len(inputs), GALLERY_COLUMNS))
            galleries.append(Gallery("Your damaged inputs", render_rows(inputs)))
        return result._replace(galleries=galleries)

    return Evaluator(
        predict,
        {} if has_digits else {"smooth_fill": inpainting.fill_smoothly},
        list_examples,
        list_file_examples,
        inpainting.compute_metrics,
        reduce_metrics=reduce_metrics,
        count_name="images",
        extend_result=add_galleries,
    )


def _score_digits(rows: Sequence[Metrics], memory: Records) -> Scores:
    classify, labels = load_digit_classifier(memory), [row["label"] for row in rows]
    accuracy, intact_accuracy = (
        float(np.mean(map_image_chunks(classify, np.stack([row[key] for row in rows])) == labels))
        for key in ("completed", "intact")
    )
    return {
        "accuracy": accuracy,
        "intact_accuracy": intact_accuracy,
        "relative_accuracy": accuracy / max(intact_accuracy, 1e-9),
    }
