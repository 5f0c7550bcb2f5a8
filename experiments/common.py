"""The flags, training runs, scoring, tables and figures that the experiments share."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from absl import app, flags
from matplotlib.figure import Figure
from ml_collections import ConfigDict

import imagine_jax
from imagine_jax import recipes
from imagine_jax.allocator import keep_freed_memory
from imagine_jax.data.dataset import DatasetSplits
from imagine_jax.evaluation.evaluator import (
    EvaluationExample,
    EvaluationResult,
    Evaluator,
    Purpose,
    Scores,
)
from imagine_jax.inference.predictor import Arrays, PredictFunction
from imagine_jax.recipes import configuration, runs
from imagine_jax.recipes.model import Model

DATA_DIR = flags.DEFINE_string("data_dir", None, "The data root; see docs/results/index.md.")
OUTPUT_DIR = flags.DEFINE_string(
    "out", "runs", "The directory for workdirs and figures. Finished runs in it are reused."
)
STEPS = flags.DEFINE_integer("steps", None, "Overrides the number of training steps of each run.")
VALIDATE = flags.DEFINE_bool("validate", False, "Score the validation split, not the test split.")
_CONFIG_DIRECTORY = Path(__file__).parent.parent / "configs"


class RunSpec(NamedTuple):
    """The specification of one training run.

    Attributes:
        config_name: The stem of a file in configs/, or the name of a recipe for its defaults.
        overrides: New values for dotted config keys. They are part of the workdir's name.
        dependencies: For each config key that names another workdir, the run that writes it.
        data_paths: For each config key that names a directory, its path below --data_dir.
    """

    config_name: str
    overrides: Mapping[str, Any] = {}
    dependencies: Mapping[str, "RunSpec"] = {}
    data_paths: Mapping[str, str] = {}

    @property
    def workdir(self) -> Path:
        """The directory of the run, below --out."""
        overrides = {**self.data_paths, **self.overrides}
        overrides |= {"validate": True} if VALIDATE.value else {}
        components = [self.config_name, *(f"{key}-{value}" for key, value in overrides.items())]
        return get_output_path(re.sub(r"[^\w.-]", "", "_".join(components)))

    def load_config(self) -> ConfigDict:
        """Return the config, with the command-line flags and `overrides` applied."""
        path = _CONFIG_DIRECTORY / f"{self.config_name}.py"
        config = configuration.load_config(str(path) if path.exists() else self.config_name)
        config.data_dir = DATA_DIR.value or ""
        data_paths = {key: str(Path(config.data_dir, x)) for key, x in self.data_paths.items()}
        config.update_from_flattened_dict(data_paths)
        if "validate" in config:
            config.validate = VALIDATE.value
        config.update_from_flattened_dict(self.overrides)
        config.update({key: str(run.workdir) for key, run in self.dependencies.items()})
        config.steps = STEPS.value or config.steps
        return config

    def train_and_evaluate(self) -> EvaluationResult:
        """Train or resume the run, and return its evaluation. A finished run is only evaluated."""
        return runs.train_and_evaluate(self.load_config(), self.workdir)

    def load_model(self, adapt: int | None = None) -> Model:
        """Return the trained model, which adapts to each input for `adapt` steps."""
        return imagine_jax.load(self.workdir, adapt)

    def load_dataset(self) -> DatasetSplits:
        """Return the splits of the run's data."""
        config = self.load_config()
        return recipes.get_config_recipe(config).load_dataset(config, None)

    def build_evaluator(self, dataset: DatasetSplits | None = None) -> Evaluator:
        """Return the evaluator of the trained model on `dataset`, by default that of the run."""
        model = self.load_model()
        return model.recipe.build_evaluator(model.saved, dataset or self.load_dataset())


def load_examples(evaluator: Evaluator, purpose: Purpose = "test") -> list[EvaluationExample]:
    """Return the held-out examples of `evaluator` for `purpose`, with seed 0."""
    return [load_example() for load_example in evaluator.list_examples(purpose, 0)]


def score_predictions(
    evaluator: Evaluator, predictions: Iterable[Arrays], examples: Iterable[EvaluationExample]
) -> Scores:
    """Return the scores of `evaluator` for `predictions`, one for each of `examples`."""
    pairs = zip(predictions, examples, strict=True)
    return evaluator.reduce_metrics([evaluator.compute_metrics(*pair) for pair in pairs])


def score_method(
    evaluator: Evaluator, predict: PredictFunction, examples: Sequence[EvaluationExample]
) -> Scores:
    """Return the scores of `evaluator` for the outputs of `predict` on `examples`."""
    return score_predictions(evaluator, (predict(**x.inputs) for x in examples), examples)


def average_tables(tables: Sequence[Mapping[str, Scores]]) -> dict[str, Scores]:
    """Return the mean of each method's scores over `tables`, such as those of several folds."""
    return {
        method: {name: float(np.mean([x[method][name] for x in tables])) for name in scores}
        for method, scores in tables[0].items()
    }


def print_table(rows: Mapping[str, Mapping[str, Any]], columns: Sequence[str]) -> None:
    """Print `columns` of the labelled `rows` as a Markdown table, with four significant digits."""
    print(f"| | {' | '.join(columns)} |\n" + "|---" * (1 + len(columns)) + "|")
    for label, row in rows.items():
        cells = (row.get(column, "") for column in columns)
        print(f"| {label} | {' | '.join(c if isinstance(c, str) else f'{c:.4g}' for c in cells)} |")


def get_output_path(name: str) -> Path:
    """Return the path of the file or directory `name` below --out, which is created."""
    Path(OUTPUT_DIR.value).mkdir(parents=True, exist_ok=True)
    return Path(OUTPUT_DIR.value, name)


def save_image_grid(rows: Mapping[str, Iterable[np.ndarray]], file_name: str) -> None:
    """Plot labelled `rows` of equally sized images, and save them as `file_name` below --out."""
    grid = np.vstack([np.hstack(list(row)) for row in rows.values()])
    figure = Figure(figsize=(14, 14 * len(grid) / grid.shape[1]))
    axes = figure.add_subplot(xticks=[])
    axes.imshow(grid.clip(0, 1), "gray", vmin=0, vmax=1)
    axes.set_yticks(len(grid) / len(rows) * (np.arange(len(rows)) + 0.5), list(rows))
    figure.savefig(get_output_path(file_name), dpi=120, bbox_inches="tight")


def run_experiment(main: Callable[[], None], requires_data: bool = True) -> None:
    """Parse the flags and call `main`, with the allocator settings of `imagine train`.

    If `requires_data` is true, --data_dir is mandatory.
    """
    flags.FLAGS.verbosity = -1  # Orbax and TFDS log every operation at the INFO level.
    if requires_data:
        flags.mark_flag_as_required("data_dir")
    keep_freed_memory()
    app.run(lambda _: main())
