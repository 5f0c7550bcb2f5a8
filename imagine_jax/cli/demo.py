"""`imagine demo`.

demo_photo.jpg is a crop of `sumac` from the GB82 image set, which Gianni Rosato compiled and
published under CC0 1.0 at github.com/gianni-rosato/gb82-image-set.
"""

from importlib import resources
from pathlib import Path

from imagine_jax import __version__
from imagine_jax.allocator import keep_freed_memory
from imagine_jax.cli.caching import enable_compilation_cache
from imagine_jax.cli.command_line import CommandLine
from imagine_jax.cli.console import print_error
from imagine_jax.cli.train import train_and_print
from imagine_jax.inference.file_processing import PredictionOptions, apply_to_files
from imagine_jax.inference.jobs import JobContext
from imagine_jax.io.atomic import write_atomically
from imagine_jax.io.paths import resolve_path
from imagine_jax.recipes import configuration, inpaint
from imagine_jax.recipes.model import untrained
from imagine_jax.storage.workdir import Workdir

# The (x0, y0, x1, y1) of the red fruit in the photo.
OBJECT_BOX = 190, 134, 301, 326


def run_demo(command_line: CommandLine) -> int:
    """Remove an object from a photo, then train on digits with the overrides in `command_line`."""
    keep_freed_memory()
    config = inpaint.get_mnist_config("mnist_5k")
    config.update(steps=1500, save_every=250)  # About a minute on two cores.
    config = command_line.override_config(config, config.recipe)
    command_line.parse_arguments(max_count=0)
    workdir = command_line.get_path("workdir")
    enable_compilation_cache()
    configuration.validate_config(config)
    with Workdir(workdir).acquire_lock():
        is_removed = _remove_object(resolve_path(workdir) / "object_removal")
    return train_and_print(command_line, config, workdir) if is_removed else 1


def _remove_object(directory: Path) -> bool:
    """Write the packaged photo and its in-painting below `directory`, and return success."""
    photo_path, output_directory = directory / "before" / "sumac.jpg", directory / "after"
    write_atomically(photo_path, (resources.files(__package__) / "demo_photo.jpg").read_bytes())
    model = untrained(inpaint.defaults())
    options = PredictionOptions(values=model.signature.validate_values({"box": [OBJECT_BOX]}))
    context = JobContext(
        output_directory, "inpaint", __version__, overwrite=True, report_error=print_error
    )
    summary = apply_to_files(
        lambda: model.predictor, model.signature, [photo_path], {}, context, options
    )
    if not summary.failed:
        box = ",".join(map(str, OBJECT_BOX))
        print(f"Removed an object without training, as `imagine apply inpaint --box={box}` does")
        print(f"Before: {photo_path}\nAfter: {output_directory / 'sumac.png'}", flush=True)
    return not summary.failed
