"""Train and apply each stored run with every jitted function lowered, and none compiled.

`python tests/lower_programs.py DIRECTORY` writes `DIRECTORY/<recipe>/<phase>/<n>.<function>.mlir`,
and `error.txt` there if the phase fails. Each program is lowered for `tpu` and `cuda` at once.
This needs its own process, since it replaces `jax.jit` before the package is imported.
"""

import contextlib
import functools
import gc
import os
import re
import sys
import tarfile
import traceback
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from ml_collections import ConfigDict

FIXTURE_DIRECTORY = Path(__file__).parent / "stored"
PLATFORMS = ("tpu", "cuda")


def parse_product_precisions(program):
    """Return the precisions of the matrix products and convolutions in the StableHLO `program`."""
    products = re.findall(r"stablehlo.(?:dot_general|convolution)\b.*", program)
    return {"HIGHEST" if "HIGHEST" in product else "DEFAULT" for product in products}


def get_product_precisions(function, *arguments):
    """Return `parse_product_precisions` of `function`, lowered for `arguments`."""
    return parse_product_precisions(jax.jit(function).lower(*arguments).as_text())


class LoweringJit:
    """A stub for `jax.jit` that lowers a function at its first call, and returns constants."""

    def __init__(self):
        self.jit, self.programs, self.fill_value = jax.jit, {}, 0

    def __call__(self, function=None, **options):
        if function is None:
            return functools.partial(self, **options)
        if not sys._getframe(1).f_globals["__name__"].startswith("imagine_jax"):
            return self.jit(function, **options)
        options.pop("compiler_options", None)
        jitted = self.jit(function, **options)

        @functools.wraps(function)
        def lower_function(*arguments, **keywords):
            if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((arguments, keywords))):
                return jitted(*arguments, **keywords)
            if lower_function not in self.programs:
                self.programs[lower_function] = jax.export.export(jitted, platforms=PLATFORMS)(
                    *arguments, **keywords
                )
            outputs = jax.tree.map(self.make_array, jitted.eval_shape(*arguments, **keywords))
            # The last output of the training step is the loop's stop flag.
            return (*outputs[:-1], False) if jitted.__name__ == "advance" else outputs

        lower_function.eval_shape = jitted.eval_shape
        return lower_function

    def make_array(self, spec):
        if jax.dtypes.issubdtype(spec.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(np.zeros((*spec.shape, 2), np.uint32))
        return jax.device_put(np.full(spec.shape, self.fill_value, spec.dtype))


class LastStepReached(Exception):
    """Ends training before the final validation."""


def train_model(model):
    """Run every training stage of the config of `model`, but not the final evaluation."""
    from imagine_jax.recipes import runs
    from imagine_jax.training import loop

    config, run_steps = ConfigDict(model.saved.config), loop.run_steps

    def run_until_last_step(*arguments, **keywords):
        for output in run_steps(*arguments, **keywords):
            if output.step == config.steps:
                raise LastStepReached
            yield output

    patch = mock.patch.object(loop, "run_steps", run_until_last_step)
    with patch, contextlib.suppress(LastStepReached):
        runs.train(config, "new_run")


def apply_model(model):
    """Call `model` on the inputs that are stored with it."""
    from imagine_jax.io.meshes import Mesh

    inputs = np.load("given.npz")
    model(**({"mesh": Mesh(**inputs)} if "faces" in inputs else inputs))


def main(directory):
    gc.set_threshold(50_000)  # As in conftest.py.
    os.environ["IMAGINE_CACHE"] = str(directory / "cache")
    jax.jit = jit = LoweringJit()
    jax.default_backend = lambda: "tpu"  # Selects the code that accelerators run.
    import imagine_jax.recipes

    for name in imagine_jax.recipes.MODULES:
        with tarfile.open(max(FIXTURE_DIRECTORY.glob(f"{name}-*.tar.xz"))) as archive:
            archive.extractall(directory / name, filter="data")
        os.chdir(directory / name)
        # These fill values pass the checks that each phase makes on its results.
        for phase, run_phase, fill_value in (("train", train_model, 1), ("apply", apply_model, 0)):
            jit.programs, jit.fill_value = {}, fill_value
            Path(phase).mkdir()
            try:
                run_phase(imagine_jax.load("run"))
            except Exception:
                Path(phase, "error.txt").write_text(traceback.format_exc())
            for index, exported in enumerate(jit.programs.values()):
                Path(phase, f"{index}.{exported.fun_name}.mlir").write_text(exported.mlir_module())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
