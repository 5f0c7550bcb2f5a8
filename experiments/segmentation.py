"""A head on the backbone: alone, with CRFs and with bilateral inception, on CamVid and MSRC."""

import itertools
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from absl import flags
from common import (
    STEPS,
    RunSpec,
    get_output_path,
    load_examples,
    print_table,
    run_experiment,
    score_method,
)

import imagine_jax
from imagine_jax.data.benchmarks.msrc import ACCURATE_LABEL_DIRECTORY
from imagine_jax.data.sources import SourceFile
from imagine_jax.inference.stage_selection import GAUSSIAN
from imagine_jax.recipes import runs, segment

BENCHMARKS = flags.DEFINE_list("sets", ["camvid", "msrc"], "The benchmarks to run.")
CRF_OVERRIDES: dict[str, dict[str, int]] = {
    "1 step": {"iterations": 1},
    "2 steps": {},
    "loose, 2 steps": {"loose": True},
}
# Each fit has about a quarter of the default steps.
CRF_STEPS = {"tuning.steps": 40, "steps": 120}
SCORE_NAMES = ["mean_iou", "accuracy", "boundary_accuracy"]
# The column of the boundary accuracy against MSRC's accurate labels.
ACCURATE_COLUMN = "on accurate labels"
PHOTOS_PER_GROUP = 5


def find_accurate_labels(files: Sequence[SourceFile]) -> Iterator[SourceFile]:
    """Yield those of `files` that have accurate labels, each paired with these labels."""
    for file in files:
        path = file.paired_paths["labels"]
        if (path := path.parent.with_name(ACCURATE_LABEL_DIRECTORY) / path.name).exists():
            yield file._replace(paired_paths={"labels": path})


def train_on_few_photos(files: Sequence[SourceFile]) -> Path:
    """Train on the first `PHOTOS_PER_GROUP` of each group of MSRC's `files`; return the workdir.

    The config has the defaults for a user's directories, so some photos are held out or spare.
    """
    root, config = get_output_path("msrc_few_photos"), segment.defaults()
    config.update(inputs=str(root / "inputs"), labels=str(root / "labels"))
    for _, group in itertools.groupby(files, lambda file: file.stem.partition("_")[0]):
        for file in itertools.islice(group, PHOTOS_PER_GROUP):
            for name, path in {"inputs": file.path, **file.paired_paths}.items():
                (root / name).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, root / name / path.name)
    config.steps = STEPS.value or config.steps
    runs.train(config, root / "run")
    return root / "run"


def compare_methods(benchmark: str) -> None:
    """Train each model on `benchmark`, and print the table of their scores."""
    head_run = RunSpec(f"segment_{benchmark}", {"network.inception": False})
    table, methods = {"Head": head_run.train_and_evaluate().scores}, {}
    for label, overrides in CRF_OVERRIDES.items():
        crf_run = RunSpec(f"crf_{benchmark}", {**CRF_STEPS, **overrides}, {"network": head_run})
        result, evaluator = crf_run.train_and_evaluate(), crf_run.build_evaluator()
        if "loose" not in overrides:  # Loose mean field starts from the same tuned Gaussian.
            table[f"Gaussian CRF, {label}"] = result.baseline_scores[GAUSSIAN]
            methods[f"Gaussian CRF, {label}"] = evaluator.baselines[GAUSSIAN]
        table[f"Learned CRF, {label}"] = result.scores
        methods[f"Learned CRF, {label}"] = evaluator.predict
    methods["Head"] = evaluator.baselines["unaries"]
    inception_run = RunSpec(f"segment_{benchmark}")
    table["Inception"] = inception_run.train_and_evaluate().scores
    inception_model = inception_run.load_model()
    methods["Inception"] = lambda image, probabilities: inception_model(image=image)

    if benchmark == "msrc":
        few_photo_model = imagine_jax.load(train_on_few_photos(head_run.load_dataset().train))
        label = f"Inception, {PHOTOS_PER_GROUP} photos a group"
        methods[label] = lambda image, probabilities: few_photo_model(image=image)
        table[label] = score_method(evaluator, methods[label], load_examples(evaluator))

    columns, dataset = list(SCORE_NAMES), crf_run.load_dataset()
    if accurate_files := list(find_accurate_labels(dataset.evaluation)):
        evaluator = crf_run.build_evaluator(dataset._replace(evaluation=accurate_files))
        examples = load_examples(evaluator)
        columns.append(ACCURATE_COLUMN)
        for label, predict in methods.items():
            scores = score_method(evaluator, predict, examples)
            table[label] = {**table[label], ACCURATE_COLUMN: scores["boundary_accuracy"]}
    percentages = {
        label: {name: f"{100 * scores[name]:.1f}" for name in columns}
        for label, scores in table.items()
    }
    print(f"\n{benchmark}, in percent")
    print_table(percentages, columns)


def main() -> None:
    for benchmark in BENCHMARKS.value:
        compare_methods(benchmark)


if __name__ == "__main__":
    run_experiment(main)
