"""Video propagation, against copying, optical-flow warping and the untrained filter."""

import time

from absl import flags
from common import RunSpec, average_tables, print_table, run_experiment

from imagine_jax.inference.stage_selection import LEARNED

# The scores to print for each benchmark.
SCORE_NAMES = {
    "davis": ["region_j", "contour_f"],
    "colour": ["psnr"],
    "camvid": ["mean_iou", "accuracy"],
}
BENCHMARKS = flags.DEFINE_list("sets", list(SCORE_NAMES), "The benchmarks to run.")


def prepare_runs(benchmark: str) -> list[RunSpec]:
    """Return a run for each fold of `benchmark`, after training any segmenter that they need."""
    config_name = f"propagate_{benchmark}"
    if benchmark == "camvid":
        segmenter_run = RunSpec("segment_camvid", {"backbone": "none"})
        segmenter_run.train_and_evaluate()
        return [RunSpec(config_name, dependencies={"segmenter": segmenter_run})]
    fold_count = RunSpec(config_name).load_config().folds
    return [RunSpec(config_name, {"fold": fold}) for fold in range(fold_count)]


def main() -> None:
    for benchmark in BENCHMARKS.value:
        tables = []
        for run in prepare_runs(benchmark):
            start_time = time.perf_counter()
            result = run.train_and_evaluate()
            print(f"\n{run.workdir.name}, in {(time.perf_counter() - start_time) / 60:.1f} minutes")
            tables.append({**result.baseline_scores, LEARNED: result.scores})
            print_table(tables[-1], SCORE_NAMES[benchmark])
        if len(tables) > 1:
            # All folds have the same number of clips, so the mean needs no weights.
            print(f"\n{benchmark}, all folds")
            print_table(average_tables(tables), SCORE_NAMES[benchmark])


if __name__ == "__main__":
    run_experiment(main)
