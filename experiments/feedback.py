"""The effect of test-time adaptation and of repeated retrieval, on validation data."""

from absl import flags
from common import RunSpec, load_examples, print_table, run_experiment, score_method

ADAPTATION_STEPS = 10
# The scores to print for each config.
SCORE_NAMES = {
    "intrinsic_mit": ("albedo_mse", "lmse"),
    "layers_chairs": ("iou", "background_psnr"),
    "superres_flowers": ("image_psnr",),
    "inpaint_flowers": ("hole_psnr",),
}
RUN_STEPS = flags.DEFINE_integer(
    "run_steps", 1200, "The training steps of each run. Retrieval is repeated after half of them."
)
CONFIG_NAMES = flags.DEFINE_list("only", list(SCORE_NAMES), "The configs to measure.")


def main() -> None:
    rows, halfway_step = {}, RUN_STEPS.value // 2
    overrides = {"validate": True, "steps": RUN_STEPS.value, "pretrain_steps": halfway_step}
    for name in CONFIG_NAMES.value:
        baseline_run = RunSpec(name, overrides)
        retrieval_run = RunSpec(name, {**overrides, "retrieval.again_every": halfway_step})
        baseline_run.train_and_evaluate()
        retrieval_run.train_and_evaluate()
        models = {
            "Neither": baseline_run.load_model(),
            "Adapted": baseline_run.load_model(adapt=ADAPTATION_STEPS),
            "Retrieved again": retrieval_run.load_model(),
        }
        # Adaptation is slow, so only the subset that is scored during training is used.
        evaluator = baseline_run.build_evaluator()
        examples = load_examples(evaluator, "validation")
        columns = {label: score_method(evaluator, x, examples) for label, x in models.items()}
        for score_name in SCORE_NAMES[name]:
            rows[f"`{name}`, {score_name}"] = {label: x[score_name] for label, x in columns.items()}
    print_table(rows, list(columns))


if __name__ == "__main__":
    run_experiment(main)
