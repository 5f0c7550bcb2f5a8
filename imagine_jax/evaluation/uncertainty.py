"""Sampling a model's errors during an evaluation, and scoring intervals on those samples."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from jaxtyping import Float

from imagine_jax.evaluation.evaluator import EvaluationExample, Evaluator, Scores
from imagine_jax.image.conversion import convert_channels, split_alpha
from imagine_jax.inference.predictor import Arrays
from imagine_jax.inference.streaming import ChunkStream
from imagine_jax.inference.uncertainty import UncertaintySpec
from imagine_jax.inference.uncertainty.calibration import FOLD_COUNT, ErrorSamples, fit_calibration
from imagine_jax.inference.uncertainty.features import (
    compute_parameter_features,
    generate_blocks,
    generate_features,
)

# The number of values that are sampled for each output, from all examples together.
_SAMPLE_COUNT = 1 << 15


def enable_error_sampling(evaluator: Evaluator, spec: UncertaintySpec) -> Evaluator:
    """Return `evaluator` with `measurements` that `merge_samples` takes, as `spec` defines them."""
    return evaluator._replace(measure_model=partial(_sample_errors, spec))


def _sample_errors(
    spec: UncertaintySpec,
    outputs: Arrays,
    example: EvaluationExample,
    index: int,
    example_count: int,
) -> dict[str, ErrorSamples]:
    """Return a uniform sample of the estimated values in `outputs` that `example` has a truth for.

    It is the example at `index`, and each of `example_count` gets an equal share of the samples.
    """
    rng, truth = np.random.default_rng(index), spec.align_truth(outputs, example.truth)
    parameters = compute_parameter_features(spec, example.inputs)
    max_count = -(-_SAMPLE_COUNT // example_count)
    samples, sort_keys = dict[str, ErrorSamples](), dict[str, np.ndarray]()
    for block in generate_blocks(spec, example.inputs, ChunkStream.from_arrays(outputs)):
        for name in filter(truth.__contains__, block.evidence):
            errors = _compute_errors(block.get_values(name), truth[name][block.rows])
            y, x = np.nonzero(block.get_region(name) & np.isfinite(errors).all(axis=-1))
            if not y.size:
                continue
            # The sample is the pixels with the lowest random keys in all blocks so far.
            keys = np.append(sort_keys.get(name, []), rng.random(y.size))
            is_kept = keys <= np.sort(keys)[:max_count][-1]
            sort_keys[name], is_new = keys[is_kept], is_kept[-y.size :]
            earlier = [samples[name].select(is_kept[: -y.size])] if name in samples else []
            y, x = y[is_new], x[is_new]
            cells, (low, high) = block.locate_cells(y, x), spec.get_value_range(name)
            features = {label: np.full(y.size, value) for label, value in parameters.items()}
            features |= {label: p[cells] for label, p in generate_features(spec, block, name)}
            errors = errors[y, x, rng.integers(errors.shape[-1], size=y.size)] / (high - low)
            source_ids = np.full(y.size, example.source_ids.get(name, index))
            samples[name] = _join_samples([*earlier, ErrorSamples(features, errors, source_ids)])
    return samples


def _compute_errors(
    values: Float[np.ndarray, "h w c"], truth: Float[np.ndarray, "h w _"]
) -> Float[np.ndarray, "h w c"]:
    """Return the absolute error of `values`, which is NaN where an image `truth` is transparent."""
    if truth.shape[-1] != values.shape[-1] and (alpha := split_alpha(truth)[1]).size:
        truth = np.where(alpha > 0, truth, np.nan)
    return np.abs(values - convert_channels(truth, values.shape[-1]), dtype=np.float32)


def _join_samples(parts: Sequence[ErrorSamples]) -> ErrorSamples:
    features = {n: np.concatenate([x.features[n] for x in parts]) for n in parts[0].features}
    errors, source_ids = (np.concatenate([x[field] for x in parts]) for field in (1, 2))
    return ErrorSamples(features, errors, source_ids)


def merge_samples(measurements: Sequence[Mapping[str, ErrorSamples]]) -> dict[str, ErrorSamples]:
    """Return all samples of each output in the `measurements` of an evaluation."""
    names = dict.fromkeys(name for samples in measurements for name in samples)
    return {name: _join_samples([x[name] for x in measurements if name in x]) for name in names}


def select_calibratable(samples: Mapping[str, ErrorSamples]) -> dict[str, ErrorSamples]:
    """Return the `samples` of the outputs that have enough images for `cross_validate`."""
    return {name: x for name, x in samples.items() if x.source_count >= FOLD_COUNT}


def cross_validate(samples: ErrorSamples) -> Float[np.ndarray, " n"]:
    """Return the half-width of each of `samples`, from a calibration to other images only."""
    half_widths = np.empty_like(samples.errors)
    for is_held_out in samples.generate_fold_masks():
        calibration = fit_calibration(samples.select(~is_held_out))
        features = samples.select(is_held_out).features
        half_widths[is_held_out] = calibration.compute_half_widths(features.items())
    return half_widths


def score_intervals(
    spec: UncertaintySpec, name: str, samples: ErrorSamples, half_widths: Float[np.ndarray, " n"]
) -> Scores:
    """Return the scores of the `half_widths` of the `samples` of the output `name`.

    They are the coverage, the mean half-width, and the smallest constant half-width with that
    coverage. The last two have the output's unit, from `spec`.
    """
    coverage, (low, high) = np.mean(samples.errors <= half_widths), spec.get_value_range(name)
    constant = np.quantile(samples.errors, coverage, method="inverted_cdf")
    return {
        f"{name}_coverage": float(coverage),
        f"{name}_half_width": float(half_widths.mean() * (high - low)),
        f"{name}_constant_half_width": float(constant * (high - low)),
    }
