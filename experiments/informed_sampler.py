"""The paper's comparison of samplers on one scene, as a table and as plots against wall time.

Each sampler runs four chains from the prior, with the same budget of likelihood evaluations, and
tunes its step sizes during the first half. Each metric uses the second half of the draws so far.
"""

import dataclasses
import functools
import time
from typing import NamedTuple

import jax
import numpy as np
from absl import flags
from common import VALIDATE, RunSpec, get_output_path, print_table, run_experiment
from jaxtyping import PRNGKeyArray
from matplotlib.figure import Figure

from imagine_jax.evaluation.evaluator import Scores
from imagine_jax.evaluation.probabilistic.posterior import (
    compute_poses,
    compute_psrf,
    compute_rendering_rmse,
    count_visited_modes,
)
from imagine_jax.recipes.sample.dataset import simulate_example
from imagine_jax.recipes.sample.serialisation import build_inference
from imagine_jax.sampling import Draws, Sampler, Scene, observe
from imagine_jax.sampling.diagnostics import compute_rhat_and_ess, embed_angles
from imagine_jax.sampling.posterior import render_samples


class Method(NamedTuple):
    """A sampler and its options.

    Attributes:
        sampler_name: The `name` of the `Sampler`.
        proposal_method: The value of the config key `proposal.method`.
        starts_at_truth: Whether the chains start at the true parameters, rather than the prior.
        fixed_step_size: The random walk's step size, or None to tune it.
    """

    sampler_name: str
    proposal_method: str = "kmeans"
    starts_at_truth: bool = False
    fixed_step_size: float | None = None


# The methods, by their names in the paper.
METHODS = {
    "MH": Method("metropolis"),
    "MHWG": Method("gibbs"),
    "BMHWG": Method("blocks"),
    "PT": Method("tempering"),
    "REG-MH": Method("regenerative"),
    "INF-INDMH": Method("independent"),
    "INF-MH": Method("informed"),
    "INF-RFMH": Method("informed", proposal_method="forest"),
    "INF-BMHWG": Method("informed_blocks"),
    "Refined": Method("refined"),
    # These show how fast a baseline mixes once it is in the only mode.
    "MH from the truth": Method("metropolis", starts_at_truth=True),
    "MHWG from the truth": Method("gibbs", starts_at_truth=True),
}
# For each scene, the number of test images and of likelihood evaluations per chain.
BUDGETS = {"room": (15, 10_000), "tiles": (10, 19_200), "body": (5, 2_520)}
# The fractions of the budget at which the metrics are computed. They include `WARMUP_FRACTION`.
BUDGET_FRACTIONS = np.r_[1 / 64, 1 / 48, 1 / 32, 1 / 24, 1 / 16, 1 / 12, np.arange(1, 9) / 8]
WARMUP_FRACTION = 0.5

SCENE = flags.DEFINE_enum("scene", "room", list(BUDGETS), "The scene to compare samplers on.")
IMAGE_COUNT = flags.DEFINE_integer("images", None, "Overrides the number of test images.")
EVALUATION_COUNT = flags.DEFINE_integer(
    "evaluations", None, "Overrides the number of likelihood evaluations per chain."
)
FIXED_STEP_SIZES = flags.DEFINE_list(
    "fixed", [], "Compare only INF-BMHWG, and MHWG with each of these fixed step sizes."
)

# The value of each metric at each of `BUDGET_FRACTIONS`.
Curves = dict[str, np.ndarray]


def select_methods() -> dict[str, Method]:
    """Return the methods that the flags request and that apply to the scene."""
    methods = METHODS
    if FIXED_STEP_SIZES.value:
        methods = {
            f"MHWG at {step_size}": METHODS["MHWG"]._replace(fixed_step_size=float(step_size))
            for step_size in FIXED_STEP_SIZES.value
        } | {"INF-BMHWG": METHODS["INF-BMHWG"]}

    def is_applicable(method: Method) -> bool:
        if method.starts_at_truth:
            return SCENE.value == "body"
        if SCENE.value == "tiles":  # The only scene with parameter blocks.
            return method.proposal_method != "forest"
        return "blocks" not in method.sampler_name

    return {label: method for label, method in methods.items() if is_applicable(method)}


@functools.cache
def fit_sampler(proposal_method: str) -> Sampler:
    """Fit the scene's proposal with `proposal_method`, and return the model's default sampler."""
    overrides = {"proposal.method": proposal_method, "test.report_images": 1, "sampler.clusters": 2}
    run = RunSpec(f"sample_{SCENE.value}", overrides)
    run.train_and_evaluate()
    return build_inference(run.load_model().saved).sampler


def build_sampler(method: Method) -> Sampler:
    """Return the sampler of `method`."""
    sampler = fit_sampler(method.proposal_method)
    step_size = sampler.first_step if method.fixed_step_size is None else method.fixed_step_size
    return dataclasses.replace(sampler, name=method.sampler_name, first_step=step_size)


def compute_metrics(scene: Scene, truth: np.ndarray, draws: Draws, draw_count: int) -> Scores:
    """Score the second half of the first `draw_count` of `draws`, given `truth` and `scene`."""
    draws = Draws(*(x[:, draw_count // 2 : draw_count] for x in draws))
    samples, is_room = draws.position, SCENE.value == "room"
    points = compute_poses(samples) if is_room else embed_angles(scene.prior, samples)
    metrics = {
        "acceptance": draws.acceptance.mean(),
        "PSRF": compute_psrf(points),
        "RMSE": compute_rendering_rmse(scene, truth, render_samples(scene, samples).mean(axis=0)),
    }
    return metrics | ({"modes": count_visited_modes(truth, samples)} if is_room else {})


def run_chains(
    sampler: Sampler,
    method: Method,
    example: tuple[np.ndarray, np.ndarray, PRNGKeyArray],
    evaluation_count: int,
) -> tuple[Curves, float]:
    """Return the curves of one run of `sampler`, and its effective samples per second.

    That rate excludes the warm-up time, except for the refined sampler.

    Args:
        sampler: The result of `build_sampler(method)`.
        method: Determines the initial positions and the tuning.
        example: The true parameters, their image, and the sampler's key.
        evaluation_count: The number of likelihood evaluations per chain.
    """
    (truth, image, key), scene = example, sampler.scene
    search_key, chains_key = jax.random.split(key)
    start_time = time.perf_counter()
    kernel_data, _ = sampler.prepare(search_key, observe(scene, image))
    starts = np.tile(truth, (1, sampler.chains, 1)) if method.starts_at_truth else None
    chains = sampler.start(chains_key[None], [kernel_data], starts)
    should_tune = method.fixed_step_size is None
    chunks = [chains.run(1, should_tune)]
    evaluations_per_draw = chunks[0].evaluations.min()
    draw_counts = (BUDGET_FRACTIONS * evaluation_count // evaluations_per_draw).clip(8).astype(int)
    seconds = {}
    for fraction, step_count in zip(BUDGET_FRACTIONS, np.diff(draw_counts, prepend=1), strict=True):
        if step_count:
            chunks.append(chains.run(step_count, should_tune and fraction <= WARMUP_FRACTION))
        seconds[fraction] = time.perf_counter() - start_time

    draws = Draws(*(np.concatenate(x, axis=2)[0] for x in zip(*chunks, strict=True)))
    rows = [compute_metrics(scene, truth, draws, count) for count in draw_counts]
    curves = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    samples = draws.position[:, draw_counts[-1] // 2 :]
    _, ess = compute_rhat_and_ess(embed_angles(scene.prior, samples))
    sampling_seconds = seconds[1] - (0 if sampler.name == "refined" else seconds[WARMUP_FRACTION])
    return {"seconds": np.array([*seconds.values()]), **curves}, ess / sampling_seconds


def evaluate_method(method: Method) -> tuple[Curves, float]:
    """Return the medians over the test images of the results of `run_chains` for `method`."""
    image_count, evaluation_count = BUDGETS[SCENE.value]
    sampler = build_sampler(method)
    examples = [
        simulate_example(sampler.scene, int(VALIDATE.value), index)
        for index in range(IMAGE_COUNT.value or image_count)
    ]
    run_chains(sampler, method, examples[0], 1)  # This keeps compilation out of the timings.
    evaluation_count = EVALUATION_COUNT.value or evaluation_count
    results = [run_chains(sampler, method, example, evaluation_count) for example in examples]
    curves, ess_rates = zip(*results, strict=True)
    medians = {name: np.median([x[name] for x in curves], axis=0) for name in curves[0]}
    return medians, float(np.median(ess_rates))


def plot_curves(method_curves: dict[str, Curves]) -> None:
    """Plot each metric in `method_curves` against wall time, into a file below --out."""
    metric_names = [name for name in method_curves["MH"] if name != "seconds"]
    figure = Figure(figsize=(4 * len(metric_names) + 1.5, 3.6), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(metric_names)), metric_names, strict=True):
        for label, curves in method_curves.items():
            colour = f"C{list(METHODS).index(label)}"
            style = ":" if METHODS[label].starts_at_truth else ".-"
            axes.plot(curves["seconds"], curves[name], style, color=colour, label=label)
        scale = "log" if name in ("PSRF", "RMSE") else "linear"
        axes.set(title=f"{SCENE.value}: {name}", xlabel="seconds", xscale="log", yscale=scale)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    figure.savefig(get_output_path(f"samplers_{SCENE.value}.png"), dpi=80)


def main() -> None:
    methods, method_curves, table = select_methods(), {}, {}
    for label, method in methods.items():
        method_curves[label], ess_rate = evaluate_method(method)
        table[label] = {name: x[-1] for name, x in method_curves[label].items()}
        table[label]["ESS/s"] = ess_rate
    target_rmse = min(
        table[label]["RMSE"]
        for label, method in methods.items()
        if method.sampler_name == "gibbs" and not method.starts_at_truth
    )
    for label, curves in method_curves.items():
        seconds = curves["seconds"][curves["RMSE"] <= target_rmse]
        table[label]["seconds to MHWG's RMSE"] = seconds[0] if len(seconds) else "never"
    print_table(table, list(table[label]))
    if not FIXED_STEP_SIZES.value:
        plot_curves(method_curves)


if __name__ == "__main__":
    run_experiment(main, requires_data=False)
