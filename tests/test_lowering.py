"""Every recipe's programs lower for TPUs and GPUs, in the form that those devices run."""

import os
import re
import subprocess
import sys

import lower_programs
import pytest

from imagine_jax import recipes

# The jitted function that runs each recipe's network or inference.
APPLY_FUNCTIONS = {
    **dict.fromkeys(("inpaint", "intrinsic", "layers", "superres"), "_apply_generator"),
    **dict.fromkeys(("upsample", "denoise", "denoise_mesh", "propagate"), "_apply_network"),
    "crf": "_assemble_and_infer",
    "segment": "_compute_probabilities",
    "sample": "_advance_chains",
    "consensus": "_infer_moments",
}
# The other recipes train with the loop's `advance`.
TRAIN_FUNCTIONS = {"sample": "simulate_batch", "consensus": "_build_training_pairs"}
# Orthogonal initialisation uses a QR decomposition, which is a custom call on each platform.
QR_CALLS = {"Qr", "ProductOfElementaryHouseholderReflectors"} | {
    f"cusolver_{routine}_ffi" for routine in ("geqrf", "orgqr")
}
# Matches float64, which a TPU does not support, and transfers to or from the host.
UNSUPPORTED_PATTERN = r"[<x]f64>|stablehlo\.(send|recv|infeed|outfeed)\b"


@pytest.fixture(scope="module")
def program_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("programs")
    command = [sys.executable, lower_programs.__file__, directory]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return directory


@pytest.mark.parametrize("phase", ["train", "apply"])
@pytest.mark.parametrize("name", recipes.MODULES)
def test_a_recipe_lowers_to_device_code_only(program_directory, name, phase):
    directory = program_directory / name / phase
    assert [path.read_text() for path in directory.glob("error.txt")] == []
    function_name = (
        APPLY_FUNCTIONS[name] if phase == "apply" else TRAIN_FUNCTIONS.get(name, "advance")
    )
    assert list(directory.glob(f"*.{function_name}.mlir"))
    for path in directory.glob("*.mlir"):
        program = path.read_text()
        # Host callbacks and LAPACK routines would appear as custom calls.
        assert set(re.findall(r"custom_call @([\w.]+)", program)) <= QR_CALLS, path.name
        assert not re.search(UNSUPPORTED_PATTERN, program), path.name
        if name in ("crf", "sample", "consensus"):  # Unlike networks, these need full precision.
            assert "DEFAULT" not in lower_programs.parse_product_precisions(program), path.name
