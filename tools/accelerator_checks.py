"""The checks that `check_accelerator.py` runs, each in a process of its own."""

import importlib.util
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import baselines
import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from processes import start_function
from store_fixtures import build_config
from synthetic_data import make_probabilities, write_digits, write_photos, write_random_backbone
from timing import benchmark_calls, time_call
from training_runs import (
    CONFIG_DIRECTORY,
    STEPS_PER_INTERVAL,
    iterate_states,
    measure_step_rates,
    prepare_mnist_training,
    prepare_training,
    train_with_jax,
    train_with_pytorch,
)
from workloads import (
    Workload,
    build_workload,
    load_target,
    make_photo,
    make_texture_example,
    write_workload,
)

import imagine_jax
from imagine_jax import bilateral, cli, metrics, recipes
from imagine_jax.config_validation import flatten_config, is_same_value
from imagine_jax.dinov2 import DINOv2
from imagine_jax.image.conversion import quantise_image
from imagine_jax.imagination import Layer, Task
from imagine_jax.messages.models import square
from imagine_jax.recipes import configuration, consensus, custom, runs, sample
from imagine_jax.recipes.model import Model
from imagine_jax.retrieval import nearest
from imagine_jax.sampling import Prior, Scene, Uniform
from imagine_jax.sampling.posterior import choose_default_sampler

# The accelerator runs at its default precision, where matrix products keep 8 to 11 bits.
MAX_OUTPUT_ERROR, MAX_LOSS_ERROR, MAX_CRF_LABEL_ERROR = 0.02, 0.05, 0.002
MAX_PSNR_ERROR, MAX_TEXTURE_ERROR = 1.0, 0.2
CRF_CASES = ((375, 500, 2), (375, 500, 21), (1080, 1920, 21))
BACKBONE_PX = 336
QUERY_COUNT, MEMORY_COUNT, VECTOR_SIZE, NEIGHBOUR_COUNT = 2500, 60_000, 784, 10
# `sample` uses its default sampler, so that its posterior converges and can be compared.
_SAMPLE_OVERRIDES = {"height": 24, "steps": 80, "test.report_images": 1}
_ROUND_COUNT = 5

Arrays = dict[str, np.ndarray]


class CheckContext(NamedTuple):
    """A check's empty directory, the factor on its input sizes, and its timeout in seconds."""

    directory: Path
    scale: float
    timeout: float


class CheckResult(NamedTuple):
    """Whether a check passed, and a message with its measurements."""

    passed: bool
    message: str


def describe_devices() -> tuple[str, str]:
    """Return the default platform, and a description of its devices."""
    device_kind = jax.devices()[0].device_kind
    return jax.default_backend(), f"JAX {jax.__version__} on {jax.device_count()} x {device_kind}"


def compute_error(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> tuple[float, str]:
    """Return the largest error of an array in `actual` against `expected`, and its name.

    For floats it is the error's norm over the norm of `expected`, and otherwise the fraction of
    unequal elements. A NaN, a missing array or another shape gives infinity.
    """
    errors = dict.fromkeys({*actual, *expected}, np.inf)
    for name in actual.keys() & expected.keys():
        array, reference = np.asarray(actual[name]), np.asarray(expected[name])
        if array.shape == reference.shape and reference.dtype.kind == "f":
            errors[name] = np.linalg.norm(array - reference) / max(np.linalg.norm(reference), 1e-6)
        elif array.shape == reference.shape:
            errors[name] = np.mean(array != reference)
    return max((np.inf if np.isnan(x) else float(x), name) for name, x in errors.items())


def _start_on_cpu(context: CheckContext, function: Callable[..., Any], *arguments: Any) -> Any:
    log_path = context.directory / "cpu.log"
    return start_function(partial(function, *arguments), log_path, context.timeout, "cpu")


def _train_recipe(name: str, directory: Path, has_backbone: bool) -> Arrays:
    """Train the recipe `name` into `directory/run`, and return its loss curves."""
    if name == "sample":
        config = sample.defaults()
        config.update_from_flattened_dict(_SAMPLE_OVERRIDES)
    else:
        config = build_config(name, directory, has_backbone)
    return _train_config(config, directory)


def _train_config(config: ConfigDict, directory: Path) -> Arrays:
    """Train `config` into `directory/run`, and return its loss curves."""
    if "log_every" in config:
        config.log_every = 5
    curves = runs.train_and_evaluate(config, directory / "run").curves
    return {key: np.array(curve)[:, 1] for key, curve in curves.items() if key.startswith("loss/")}


def _load_model_and_workload(workdir: Path, scale: float) -> tuple[Model, Workload]:
    model = imagine_jax.load(workdir)
    # For a model that accepts only one size, the scale would be the number of files.
    return model, build_workload(model, workdir, scale if model.recipe.has_checkpoints else 1)


def _apply_model(workdir: Path, scale: float) -> Arrays:
    model, workload = _load_model_and_workload(workdir, scale)
    if "texture" in model.saved.config:  # Rounding changes its matches; see `check_texture`.
        model = imagine_jax.load(workdir, texture=False)
    outputs = model(**workload.calls[0])
    if "mesh" in outputs:
        return {"vertices": outputs["mesh"].vertices}
    if "samples" in outputs:  # Rounding makes chains diverge, so only statistics can agree.
        return {key: outputs[key] for key in ("rendering", "converged")}
    return outputs


def _compute_reference(
    name: str, directory: Path, scale: float, has_backbone: bool
) -> tuple[Arrays, Arrays]:
    return _train_recipe(name, directory, has_backbone), _apply_model(directory / "run", scale)


def check_recipe(name: str, context: CheckContext, has_backbone: bool = False) -> CheckResult:
    """Train `name` on both devices, apply the CPU's model on both, and run `imagine apply`."""
    directory, scale, _ = context
    reference = _start_on_cpu(
        context, _compute_reference, name, directory / "cpu", scale, has_backbone
    )
    losses, workdir = _train_recipe(name, directory, has_backbone), directory / "run"
    model, workload = _load_model_and_workload(workdir, scale)
    (input_directory := directory / "inputs").mkdir()
    arguments = write_workload(workload, input_directory)
    status = cli.main(["apply", str(workdir), *arguments, f"--out={directory / 'out'}"])

    cpu_losses, cpu_outputs = reference.result()
    error, key = compute_error(_apply_model(directory / "cpu" / "run", scale), cpu_outputs)
    passed = status == 0 and error <= MAX_OUTPUT_ERROR
    message = f"apply on {workload.label} exits {status}; error against the CPU: {key} {error:.1e}"
    if model.recipe.has_checkpoints:
        error, key = compute_error(losses, cpu_losses)
        passed, message = passed and error <= MAX_LOSS_ERROR, f"{message}, {key} {error:.1e}"
    return CheckResult(passed, message)


def _load_task_config(name: str) -> ConfigDict:
    return configuration.load_config(str(CONFIG_DIRECTORY / f"{name}_bsds.py"))


def _train_task(name: str, directory: Path) -> Arrays:
    """Train `configs/<name>_bsds.py` briefly on generated photos, and return its loss curves."""
    config = _load_task_config(name)
    config.update(benchmark="", steps=20, min_crops=1)
    config.memory.image = str(write_photos(directory / "photos", 16, config.crop))
    return _train_config(config, directory)


def _apply_task(name: str, workdir: Path) -> Arrays:
    """Return the outputs of the model of `_train_task` in `workdir`, for one measured photo."""
    config, key = _load_task_config(name), jax.random.key(0)
    task, size = config.task, (config.crop, config.crop)
    parameters = task.draw_parameters(key, size)
    layers = {"image": make_photo(*size)[..., : task.layers[0].channels]}
    inputs = {task.input_name: task.measure(key, layers, parameters), **parameters}
    return imagine_jax.load(workdir, config=config)(**inputs)


def _compute_task_reference(name: str, directory: Path) -> tuple[Arrays, Arrays]:
    return _train_task(name, directory), _apply_task(name, directory / "run")


def check_task(name: str, context: CheckContext) -> CheckResult:
    """Train the unrolled generator of `name` on both devices, and apply the CPU's model on both."""
    cpu_directory = context.directory / "cpu"
    reference = _start_on_cpu(context, _compute_task_reference, name, cpu_directory)
    losses = _train_task(name, context.directory)
    cpu_losses, cpu_outputs = reference.result()
    output_error, output = compute_error(_apply_task(name, cpu_directory / "run"), cpu_outputs)
    loss_error, loss = compute_error(losses, cpu_losses)
    return CheckResult(
        output_error <= MAX_OUTPUT_ERROR and loss_error <= MAX_LOSS_ERROR,
        f"error against the CPU: {output} {output_error:.1e}, {loss} {loss_error:.1e}",
    )


def _describe_user_code() -> tuple[dict[str, Any], str]:
    """Return what a workdir stores of a `Task`, a `Scene` and a `Layered`, and the sampler."""
    basis = np.random.default_rng(0).normal(size=(64, 64, 16)).astype(np.float32)

    def render_scene(parameters: Mapping[str, jax.Array]) -> jax.Array:
        return basis @ jnp.tile(parameters["weights"][:, None], 3)

    def render_layers(layers: Mapping[str, jax.Array]) -> jax.Array:
        blurred = jax.scipy.signal.convolve(layers["image"], np.full((5, 5, 1), 0.04), "same")
        return blurred ** (1 / 2.2)

    scene = Scene(Prior(weights=Uniform(10, 11, (16,))), render_scene, sigma=0.01)
    configs = {
        "Task": custom.defaults(Task((Layer("image", 3),), render_layers)),
        "Scene": sample.defaults(scene),
        "Layered": consensus.defaults(square.model()),
    }
    stored_configs = {name: configuration.serialise_config(x) for name, x in configs.items()}
    return flatten_config(stored_configs), choose_default_sampler(scene)


def check_user_code(context: CheckContext) -> CheckResult:
    """Check that both devices compute equal code signatures, and find a linear renderer smooth."""
    reference = _start_on_cpu(context, _describe_user_code)
    (actual, sampler), (expected, _) = _describe_user_code(), reference.result()
    unequal_keys = [key for key, value in expected.items() if not is_same_value(actual[key], value)]
    probes = ({key: x[key] for key in x if "probes" in key} for x in (actual, expected))
    error, key = compute_error(*probes)
    message = f"error against the CPU: {key} {error:.1e}; a linear renderer gets `{sampler}`"
    return CheckResult(not unequal_keys and sampler == "refined", message)


def _make_crf_inputs(case: tuple[int, int, int], scale: float) -> tuple[np.ndarray, np.ndarray]:
    size = [round(length * scale**0.5) for length in case[:2]]
    return make_probabilities(size, case[2], seed=0), make_photo(*size)


def _time_crf(case: tuple[int, int, int], scale: float) -> tuple[np.ndarray, float]:
    """Return the labels, and the milliseconds from NumPy inputs to a result on the device."""
    call = partial(bilateral.dense_crf, *_make_crf_inputs(case, scale))
    (probabilities,), (milliseconds,) = benchmark_calls([call], _ROUND_COUNT)
    return np.asarray(probabilities).argmax(axis=-1), milliseconds


def check_crf(case: tuple[int, int, int], context: CheckContext) -> CheckResult:
    """Time `dense_crf` for `case`, a (height, width, label count), and compare with the CPU."""
    reference = _start_on_cpu(context, _time_crf, case, context.scale)
    probabilities, image = _make_crf_inputs(case, context.scale)
    jitted = partial(jax.jit(bilateral.dense_crf), *jax.device_put((probabilities, image)))
    jitted()  # This compiles during the CPU's run. Timing starts only after that has finished.
    cpu_labels, cpu_ms = reference.result()
    labels, eager_ms = _time_crf(case, context.scale)
    (jitted_output,), (jitted_ms,) = benchmark_calls([jitted], _ROUND_COUNT)
    error = np.mean([labels, np.asarray(jitted_output).argmax(axis=-1)] != cpu_labels, (1, 2)).max()
    message = f"{eager_ms:.1f} ms from NumPy, {jitted_ms:.1f} ms inside jit, {cpu_ms:.0f} ms on CPU"
    if importlib.util.find_spec("pydensecrf"):
        baseline = baselines.prepare_pydensecrf(probabilities, quantise_image(image, np.uint8))
        message += f", pydensecrf {1000 * time_call(baseline)[1]:.0f} ms"
    message += f"; {1 - error:.3%} of labels equal the CPU's"
    return CheckResult(error <= MAX_CRF_LABEL_ERROR, message)


def _time_texture(scale: float) -> tuple[float, float, float]:
    """Return the hole PSNR, the texture ratio and the milliseconds of untrained in-painting."""
    model = load_target("inpaint")
    image, hole = make_texture_example(scale)
    call = partial(model, image=np.where(hole[..., None], np.float32(0), image), hole=hole)
    (outputs,), (milliseconds,) = benchmark_calls([call], _ROUND_COUNT)
    arguments = outputs["image"], image, hole[..., None]
    return float(metrics.psnr(*arguments)), float(metrics.texture_ratio(*arguments)), milliseconds


def check_texture(context: CheckContext) -> CheckResult:
    """Time untrained in-painting, and compare its scores with the CPU's.

    Rounding can change a match and all that follow it, so only statistics can agree.
    """
    cpu_psnr, cpu_ratio, cpu_ms = _start_on_cpu(context, _time_texture, context.scale).result()
    psnr, ratio, milliseconds = _time_texture(context.scale)
    return CheckResult(
        abs(psnr - cpu_psnr) <= MAX_PSNR_ERROR and abs(ratio / cpu_ratio - 1) <= MAX_TEXTURE_ERROR,
        f"{milliseconds:.0f} ms, {cpu_ms:.0f} ms on CPU; hole PSNR {psnr:.2f} against the CPU's"
        f" {cpu_psnr:.2f}, texture ratio {ratio:.2f} against {cpu_ratio:.2f}",
    )


def _get_torch_device() -> str | None:
    """Return the device on which PyTorch would run, or None if it is not installed."""
    if not importlib.util.find_spec("torch"):
        return None
    import torch_baseline

    return torch_baseline.DEVICE


def check_retrieval(context: CheckContext) -> CheckResult:
    """Time `nearest` from NumPy to NumPy, and compare 250 queries with float64 brute force."""
    rng = np.random.default_rng(0)
    queries, memory = (
        rng.random((round(count * context.scale), VECTOR_SIZE), np.float32)
        for count in (QUERY_COUNT, MEMORY_COUNT)
    )
    visible = rng.random(queries.shape) < 0.75
    calls = [partial(nearest, queries, memory, NEIGHBOUR_COUNT, mask) for mask in (None, visible)]
    if torch_device := _get_torch_device():
        import torch_baseline

        calls.append(partial(torch_baseline.find_nearest, queries, memory, NEIGHBOUR_COUNT))
    outputs, timings = benchmark_calls(calls, _ROUND_COUNT)
    search = partial(baselines.search_by_brute_force, queries[:250], memory, NEIGHBOUR_COUNT)
    passed = all(
        np.array_equal(indices[:250], search(mask[:250]))
        for (indices, _), mask in zip(outputs, (np.ones_like(visible), visible), strict=False)
    )
    torch_text = f"PyTorch on {torch_device} {timings[2]:.0f} ms" if torch_device else "no PyTorch"
    return CheckResult(
        passed,
        f"{len(queries):,} queries among {len(memory):,}: {timings[0]:.0f} ms, {timings[1]:.0f} ms"
        f" with masks, {torch_text}; {'equal to' if passed else 'DIFFERS from'} brute force",
    )


def _time_backbone(directory: Path, image: np.ndarray) -> tuple[Arrays, float]:
    """Return the features of `image`, and the milliseconds from NumPy to features on the device."""
    call = partial(imagine_jax.load_backbone(directory), image)
    (features,), (milliseconds,) = benchmark_calls([call], _ROUND_COUNT)
    return jax.device_get(features._asdict()), milliseconds


def check_backbone(context: CheckContext) -> CheckResult:
    """Time a DINOv2 of the default size with random weights, and compare with the CPU."""
    width, depth, head_count, *_ = DINOv2()
    directory = write_random_backbone(context.directory / "backbone", 0, width, depth, head_count)
    image = make_photo(*[max(round(BACKBONE_PX * context.scale**0.5), 28)] * 2)
    cpu_features, cpu_ms = _start_on_cpu(context, _time_backbone, directory, image).result()
    features, milliseconds = _time_backbone(directory, image)
    error, key = compute_error(features, cpu_features)
    message = f"{milliseconds:.1f} ms at {len(image)} pixels, {cpu_ms:.0f} ms on CPU"
    if importlib.util.find_spec("transformers") and (torch_device := _get_torch_device()):
        import transformers_baseline

        call = transformers_baseline.prepare_dinov2(directory, image, torch_device)
        message += (
            f", transformers on {torch_device} {benchmark_calls([call], _ROUND_COUNT)[1][0]:.1f} ms"
        )
    return CheckResult(
        error <= MAX_OUTPUT_ERROR, f"{message}; error against the CPU: {key} {error:.1e}"
    )


def check_gpu_config(context: CheckContext) -> CheckResult:
    """Time the in-painting step of `configs/gpu.py`, whose held-out error must decrease."""
    config = configuration.load_config(f"{CONFIG_DIRECTORY / 'gpu.py'}:inpaint")
    config.memory.image = str(write_photos(context.directory / "photos", 200, config.size))
    config.update(min_crops=1, batch_size=max(round(config.batch_size * context.scale), 1))
    config.texture.enabled = False  # The error must be that of the network alone.
    setup = prepare_training(config, context.directory / "run")
    states, durations, errors = iterate_states(setup), [], []
    interval_count = max(round(16 * context.scale), 2)
    for index in range(interval_count):
        state, seconds = time_call(partial(next, states))
        durations.append(seconds)
        if index in (0, interval_count - 1):
            errors.append(setup.run.score_model(setup.extract_model(state)).scores["hole_mse"])
    rate = STEPS_PER_INTERVAL / np.median(durations[1:])
    peak_bytes = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return CheckResult(
        errors[1] < errors[0],
        f"{rate:.1f} steps/s at batch size {config.batch_size}, after {durations[0]:.0f} s for"
        f" compilation and {STEPS_PER_INTERVAL} steps; held-out hole MSE {errors[0]:.4f} to"
        f" {errors[1]:.4f} by step {interval_count * STEPS_PER_INTERVAL}"
        + (f"; peak {peak_bytes / 2**30:.1f} GiB" if peak_bytes else ""),
    )


def check_training_step(context: CheckContext) -> CheckResult:
    """Time the step of `configs/inpaint_mnist_paper.py`, interleaved with PyTorch's."""
    data_directory = str(write_digits(context.directory))
    setup = prepare_mnist_training("inpaint_mnist_paper", data_directory, validate=False)
    if torch_device := _get_torch_device():
        rate, torch_rate = measure_step_rates(train_with_jax(setup), train_with_pytorch(setup))
        torch_text = f"PyTorch on {torch_device} {torch_rate:.0f}, {rate / torch_rate:.2f}x"
    else:
        (rate,), torch_text = measure_step_rates(train_with_jax(setup)), "no PyTorch"
    batch_size = setup.run.config.batch_size
    return CheckResult(True, f"{rate:.0f} steps/s at batch size {batch_size}; {torch_text}")


RECIPE_CHECKS = {
    **{name: partial(check_recipe, name) for name in recipes.MODULES},
    **{f"{x}_backbone": partial(check_recipe, x, has_backbone=True) for x in ("layers", "segment")},
    **{name: partial(check_task, name) for name in ("deblur", "ct", "mri")},
    "user_code": check_user_code,
}
TIMED_CHECKS = {
    "training_step": check_training_step,
    "gpu_config": check_gpu_config,
    "retrieval": check_retrieval,
    "backbone": check_backbone,
    "inpaint_texture": check_texture,
    **{"crf_{}x{}x{}".format(*case): partial(check_crf, case) for case in CRF_CASES},
}
