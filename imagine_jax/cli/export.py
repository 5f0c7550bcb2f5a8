"""`imagine export`."""

import mimetypes
import re

from imagine_jax.cli.command_line import CommandLine
from imagine_jax.cli.models import load_model
from imagine_jax.errors import InputError
from imagine_jax.io.atomic import remove_abandoned_files, write_atomically
from imagine_jax.recipes.export import export, is_export

# The formats of other frameworks' models and weights, which `export` does not write.
_FOREIGN_SUFFIXES = frozenset(
    {".ckpt", ".engine", ".gguf", ".h5", ".hdf5", ".keras", ".mlir", ".mlmodel", ".mlpackage"}
    | {".msgpack", ".npy", ".npz", ".onnx", ".ort", ".pb", ".pickle", ".pkl", ".pt", ".pt2"}
    | {".pte", ".pth", ".safetensors", ".tflite", ".torchscript", ".trt"}
)


def run_export(command_line: CommandLine) -> int:
    """Write the model of the workdir in `command_line` to `--out`, as a `jax.export` file."""
    command_line.parse_arguments(max_count=1)
    workdir, path = command_line.parse_target("a workdir"), command_line.get_path("out")
    media_type = mimetypes.types_map.get(path.suffix.lower(), "application/octet-stream")
    if path.suffix.lower() in _FOREIGN_SUFFIXES or media_type != "application/octet-stream":
        raise InputError(
            f"--out={path} names another format, and `export` writes only jax.export files; give"
            f" --out={path.with_suffix('.jax')}"
        )
    model, values = load_model(command_line, workdir), command_line.flags
    if not (size := re.fullmatch(r"(?:(\d+)[xX](\d+))?", values.size or "")):
        raise InputError(f"--size is {values.size!r}; write WIDTHxHEIGHT, such as 640x480")
    if path.exists() and (path.is_dir() or not is_export(path.read_bytes())):
        raise InputError(f"{path} exists, and is no earlier export; name a new file as --out")
    shape = (int(size[2]), int(size[1])) if size[0] else None
    remove_abandoned_files(path.parent)
    content = export(model, shape, values.channels, values.optional or (), values.batch)
    write_atomically(path, content)
    print(f"Wrote {path}")
    return 0
