"""Device memory and matrix precision on accelerators, and tools/check_accelerator.py."""

import os
import subprocess
import sys
import time
from functools import partial

import accelerator_checks
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import ROOT
from lower_programs import get_product_precisions
from processes import start_function

from imagine_jax import messages
from imagine_jax.data import batches
from imagine_jax.lazy_arrays import LazyArray
from imagine_jax.messages import Context, Gaussian, Layer, Layered, Propagated, Variational
from imagine_jax.runtime.sharding import build_shardings


@pytest.mark.parametrize("row_count", [3, 1000, 1003])
def test_a_gathered_column_is_allocated_once_per_device(row_count, monkeypatch):
    array = np.random.default_rng(0).integers(256, size=(row_count, 1024), dtype=np.uint8)
    peak_bytes, jit = [], jax.jit

    def jit_with_memory_analysis(function=None, **options):
        if function is None:
            return partial(jit_with_memory_analysis, **options)

        def run_function(*arguments):
            memory = jit(function, **options).lower(*arguments).compile().memory_analysis()
            sizes = memory.argument_size_in_bytes, memory.output_size_in_bytes
            peak_bytes.append(sum(sizes) + memory.temp_size_in_bytes - memory.alias_size_in_bytes)
            return jit(function, **options)(*arguments)

        return run_function

    monkeypatch.setattr(batches, "_GATHER_CHUNK_BYTES", 60 * 1024)
    monkeypatch.setattr(jax, "jit", jit_with_memory_analysis)
    rows = batches.gather_column(
        LazyArray(row_count, array.__getitem__, array), build_shardings(jax.devices())
    )
    assert len(rows.addressable_shards) == jax.device_count()
    for shard in rows.addressable_shards:
        np.testing.assert_array_equal(shard.data, array)
    assert array.nbytes <= max(peak_bytes) <= array.nbytes + 3 * batches._GATHER_CHUNK_BYTES


MIXING_MATRIX = np.float32([[1, 0.5], [0.5, 1]])


@pytest.mark.parametrize(
    "method",
    [
        Variational(lambda q, points: -jnp.sum((points - q["x"].mean @ MIXING_MATRIX) ** 2)),
        Propagated(lambda q, point, _: -jnp.sum((point - q["x"].mean @ MIXING_MATRIX) ** 2)),
    ],
    ids=["vmp", "ep"],
)
def test_layered_model_functions_use_full_matrix_precision(method):
    def compute_context(_, points):
        return Context(*[points[0] @ MIXING_MATRIX] * 2)

    layer = Layer({"x": Gaussian.of(jnp.zeros(2), 1.0)}, {"x": compute_context})
    model = Layered(
        [layer], method, lambda _, values: jnp.ones((3, 1)) * (values["x"] @ MIXING_MATRIX)
    )
    points = np.ones((3, 2), np.float32)
    assert get_product_precisions(partial(compute_context, None), points) == {"DEFAULT"}
    for function in (
        partial(messages.infer, model),
        lambda x: messages.consensus.compute_contexts(model, layer, {}, x),
        lambda _: messages.simulate(model, jax.random.key(0), 2),
    ):
        assert get_product_precisions(function, points) == {"HIGHEST"}


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ({"image": [3.0, 4.5], "labels": [1, 2]}, (0.1, "image")),
        ({"image": [3.0, 4.5], "labels": [1, 3]}, (0.5, "labels")),
        ({"image": [3.0, np.nan], "labels": [1, 3]}, (np.inf, "image")),
        ({"image": [[3.0, 4.0]], "labels": [1, 2]}, (np.inf, "image")),
        ({"image": [3.0, 4.0]}, (np.inf, "labels")),
    ],
)
def test_compute_error_returns_the_largest_error_and_its_name(actual, expected):
    reference = {"image": [3.0, 4.0], "labels": [1, 2]}
    assert accelerator_checks.compute_error(actual, reference) == expected


def test_start_function_raises_after_its_timeout(tmp_path):
    with pytest.raises(TimeoutError, match=r"timeout of 0\.1 s"):
        start_function(partial(time.sleep, 600), tmp_path / "log", timeout=0.1).result()


def test_the_accelerator_check_continues_after_a_failure(tmp_path):
    """A broken PyTorch stub fails `retrieval`, which imports it, but not the next check."""
    (tmp_path / "torch.py").write_text("raise ImportError('libcuda is missing')")
    python_path = os.pathsep.join(map(str, [tmp_path, ROOT]))
    result = subprocess.run(
        [
            sys.executable,
            ROOT / "tools" / "check_accelerator.py",
            "--scale=0.01",
            "retrieval",
            "crf_375x500x2",
        ],
        env={**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": python_path},
        capture_output=True,
        text=True,
    )
    lines = [line for line in result.stdout.splitlines() if not line.startswith(" ")]
    assert result.returncode == 1
    assert lines[1].startswith("No accelerator")
    assert lines[2].startswith("FAIL retrieval")
    assert lines[2].endswith("libcuda is missing")
    assert lines[3].startswith("PASS crf_375x500x2")
    assert "100.000% of labels" in lines[3]
    assert lines[4].startswith("1 of 2 checks passed")
