"""Count the weights, FLOPs and communication of an in-painting step, from its compiled program."""

import math
import re
import tempfile
from pathlib import Path

import jax
from absl import app, flags
from ml_collections import ConfigDict
from synthetic_data import write_photos
from training_runs import CONFIG_DIRECTORY, prepare_training

from imagine_jax.recipes import configuration
from imagine_jax.training import loop

DEVICE_COUNT = 8
_COLLECTIVE_PATTERN = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\("
)


def compile_step(config: ConfigDict, workdir: Path) -> tuple[jax.stages.Compiled, int]:
    """Return the per-device program of a step of `config` in `workdir`, and its weight count."""
    setup = prepare_training(config, workdir)
    replicated = setup.pipeline.shardings.replicated
    state = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=replicated),
        loop.infer_state_shapes(setup.trainer.init, setup.pipeline),
    )
    train_step = jax.jit(setup.trainer.step, out_shardings=replicated)
    batch = next(setup.pipeline.iterate_batches(0))
    weight_count = sum(leaf.size for leaf in jax.tree.leaves(state.params))
    return train_step.lower(state, batch, jax.random.key(0)).compile(), weight_count


def count_collective_bytes(hlo_text: str) -> dict[str, int]:
    """Return the total output bytes of each type of collective operation in `hlo_text`."""
    byte_counts: dict[str, int] = {}
    for output_types, operation in _COLLECTIVE_PATTERN.findall(hlo_text):
        for bit_count, shape in re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", output_types):
            size = math.prod(int(length) for length in shape.split(",") if length)
            byte_counts[operation] = byte_counts.get(operation, 0) + size * int(bit_count) // 8
    return byte_counts


def main(_: list[str]) -> None:
    jax.config.update("jax_num_cpu_devices", DEVICE_COUNT)
    print("| Config | Weights | GFLOP per input | GFLOP of the update | Bytes exchanged |")
    with tempfile.TemporaryDirectory() as directory:
        photo_directory = write_photos(Path(directory, "photos"), 20, 128)
        for target in ("inpaint", CONFIG_DIRECTORY / "gpu.py", CONFIG_DIRECTORY / "pod.py"):
            config, gflops = configuration.load_config(str(target)), []
            config.update(min_crops=1, bfloat16=False)
            config.memory.image = str(photo_directory)
            # One and two inputs per device separate the cost per input from the constant cost.
            for config.batch_size in (DEVICE_COUNT, 2 * DEVICE_COUNT):
                program, weight_count = compile_step(config, Path(directory, "run"))
                gflops.append(program.cost_analysis()["flops"] / 1e9)
            input_gflops = gflops[1] - gflops[0]
            print(
                f"| {Path(target).name} | {weight_count:,} | {input_gflops:.1f}"
                f" | {gflops[0] - input_gflops:.1f} | {count_collective_bytes(program.as_text())} |"
            )


if __name__ == "__main__":
    flags.FLAGS.verbosity = -1
    app.run(main)
