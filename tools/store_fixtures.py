"""Train a tiny run of each recipe on generated data, and archive it in tests/stored/.

Run this when a stored format gets a new version. To have the tests keep a new recipe's workdirs
readable, first add it to `DATA_WRITERS`. No archive is replaced: the tests open and resume all.
"""

import json
import shutil
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from absl import app, flags
from ml_collections import ConfigDict
from synthetic_data import write_photos, write_png, write_random_backbone

import imagine_jax
from imagine_jax import recipes, sampling
from imagine_jax.data.adversarial.neighbours import TABLE_FORMAT
from imagine_jax.image.conversion import dequantise_image
from imagine_jax.io.atomic import write_atomically
from imagine_jax.io.images import read_image
from imagine_jax.io.listing import list_files
from imagine_jax.io.meshes import Mesh
from imagine_jax.messages.models import face
from imagine_jax.recipes import runs, sample
from imagine_jax.storage.backbones import BACKBONE_KEY, NO_BACKBONE
from imagine_jax.storage.saved_model import MODEL_FORMAT, read_model, write_model
from imagine_jax.storage.workdir import RUN_FORMAT, Workdir
from imagine_jax.training.checkpoints import CHECKPOINT_FORMAT

# Config values by dotted key.
Overrides = dict[str, Any]

FIXTURE_DIRECTORY = Path(__file__).resolve().parent.parent / "tests" / "stored"
_TRAINING_OVERRIDES = {"steps": 30, "batch_size": 1, "optimiser.warmup_steps": 0}
_ADVERSARIAL_OVERRIDES = {
    "size": 16,
    "crop": 16,
    "min_crops": 1,
    "rehearsal.per_input": 2,
    "generator.widths": (4,),
    "generator.patch": 2,
    "generator.blocks": 0,
    "discriminator.widths": (4,),
    "discriminator.depths": (1,),
}
_BACKBONE_OVERRIDES: dict[str, Overrides] = {
    "layers": {"composites": 4, "decoder.width": 4},
    "segment": {"size": 28, "crop": 28, "min_crops": 1},
}
_SAMPLE_OVERRIDES = {
    "scene": "tiles",
    "height": 20,
    "steps": 1,
    "batch_size": 60,
    "test.report_images": 1,
    "proposal.method": "forest",
    "proposal.members": 10,
    "sampler.name": "informed_blocks",
    "sampler.chains": 3,
    "sampler.draws": 8,
    "sampler.doublings": 0,
}
_CONSENSUS_OVERRIDES = {
    "size": 8,
    "steps": 1,
    "batch_size": 60,
    "test.iterations": 2,
    "forest.trees": 2,
    "forest.depth": 2,
    "forest.leaf": 10,
}


def _read_photos(directory: Path) -> list[tuple[Path, np.ndarray]]:
    """Return the path and the pixels of each image in `directory/photos`."""
    files = list_files(directory / "photos", [".png"])
    return [(file.path, read_image(file.path).pixels) for file in files]


def _write_adversarial_data(config: ConfigDict, directory: Path) -> Overrides:
    """Write a square cutout of each photo if `config` has a foreground layer."""
    overrides: Overrides = _TRAINING_OVERRIDES | _ADVERSARIAL_OVERRIDES
    overrides |= {f"memory.{layer}": directory / "photos" for layer in config.memory}
    if "foreground" in config.memory:
        alpha = np.pad(np.full((10, 10), 255, np.uint8), 3)
        for path, pixels in _read_photos(directory):
            write_png(directory / "cutouts" / path.name, np.dstack([pixels, alpha]))
        overrides |= {"memory.foreground": directory / "cutouts", "refiner.widths": (4,)}
    return overrides


def _write_video_data(_: ConfigDict, directory: Path) -> Overrides:
    """Write three clips of a scrolling photo, with masks of the redder half of its pixels."""
    for path, pixels in _read_photos(directory)[:3]:
        for index in range(3):
            frame = np.roll(pixels, index, axis=1)
            mask = (frame[..., :1] > np.median(frame[..., 0])).astype(np.uint8)
            write_png(directory / "clips" / path.stem / f"{index}.png", frame)
            write_png(directory / "masks" / path.stem / f"{index}.png", mask)
    return _TRAINING_OVERRIDES | {
        "inputs": directory / "clips",
        "labels": directory / "masks",
        "size.object": 16,
        "network.width": 2,
        "stage.steps": 20,
        "stage.examples": 4,
        "stage.kept": 1,
    }


def _write_label_data(config: ConfigDict, directory: Path) -> Overrides:
    """Write each photo's channels as probabilities, and its brightest channel as labels."""
    label_directory = directory / "labels"
    for path, pixels in _read_photos(directory):
        labels = pixels.argmax(axis=-1, keepdims=True).astype(np.uint8)
        stem = path.relative_to(directory / "photos").with_suffix("")
        write_png(label_directory / f"{stem}.png", labels)
        np.save(label_directory / f"{stem}.npy", (pixels / 255).astype(np.float16))
    recipe_overrides: dict[str, Overrides] = {
        "segment": {"network.width": 2, "network.blocks": 1, "min_crops": 1},
        "crf": {
            "probabilities": label_directory,
            "tuning.steps": 10,
            "iterations": 1,
            "points": 256,
        },
    }
    paths = {"inputs": directory / "photos", "labels": label_directory}
    return _TRAINING_OVERRIDES | paths | recipe_overrides[config.recipe]


def _write_restoration_data(config: ConfigDict, directory: Path) -> Overrides:
    """Write eight ellipsoids if `config` is for meshes."""
    if config.recipe == "denoise_mesh":
        for index in range(8):
            mesh = trimesh.creation.icosphere(1).apply_scale([1, 1, 1 + index / 8])
            write_atomically(directory / "meshes" / f"{index}.ply", mesh.export(file_type="ply"))
    recipe_overrides: dict[str, Overrides] = {
        "upsample": {"memory.sharp": directory / "photos", "factor": 2, "crop": 4},
        "denoise": {"memory.image": directory / "photos", "crop": 8},
        "denoise_mesh": {"memory.mesh": directory / "meshes", "crop": 64},
    }
    network = {"network.width": 3, "network.layers": 1, "tuning.steps": 10, "min_crops": 1}
    return _TRAINING_OVERRIDES | network | recipe_overrides[config.recipe]


def _write_face_data(_: ConfigDict, directory: Path) -> Overrides:
    """Write three spherical caps, each with a photo as its reflectance, under five lights."""
    x, y = np.meshgrid(np.linspace(-0.5, 0.5, 16), np.linspace(0.5, -0.5, 16))
    normals = np.dstack([x, y, np.sqrt(1 - x**2 - y**2)])
    for path, pixels in _read_photos(directory)[:3]:
        for azimuth, elevation in (0, 0), (30, 0), (-30, 0), (0, 30), (0, -30):
            shading = normals @ face.compute_light_vector(np.array(azimuth), np.array(elevation))
            image_path = directory / "people" / path.stem / f"A{azimuth:+04}E{elevation:+03}.png"
            write_png(image_path, (pixels * shading[..., None]).astype(np.uint8))
    return {**_CONSENSUS_OVERRIDES, "inputs": directory / "people"}


# Each function receives a recipe's defaults and a directory that contains `photos`. It writes any
# further data there, and returns the overrides for a tiny run.
DATA_WRITERS: dict[str, Callable[[ConfigDict, Path], Overrides]] = {
    **dict.fromkeys(("inpaint", "intrinsic", "layers", "superres"), _write_adversarial_data),
    **dict.fromkeys(("crf", "segment"), _write_label_data),
    **dict.fromkeys(("upsample", "denoise", "denoise_mesh"), _write_restoration_data),
    "propagate": _write_video_data,
    "sample": lambda *_: _SAMPLE_OVERRIDES,
    "consensus": _write_face_data,
}


def build_config(name: str, directory: Path, has_backbone: bool = False) -> ConfigDict:
    """Write generated data into `directory`, and return a tiny config of the recipe `name`.

    If `has_backbone`, the config names one with random weights. Nothing is downloaded.
    """
    config = recipes.get_recipe(name).defaults()
    write_photos(directory / "photos", 8, 16)
    overrides = DATA_WRITERS[name](config, directory)
    if has_backbone:
        config.backbone = str(write_random_backbone(directory / "backbone"))
        overrides = {key: x for key, x in overrides.items() if isinstance(x, Path)}
        overrides |= _TRAINING_OVERRIDES | _BACKBONE_OVERRIDES[name]
    elif BACKBONE_KEY in config:
        config.backbone = NO_BACKBONE
    config.update_from_flattened_dict(
        {key: str(value) if isinstance(value, Path) else value for key, value in overrides.items()}
    )
    return config


def make_inputs(input_names: Collection[str]) -> dict[str, np.ndarray]:
    """Return a small random array for each of `input_names`. A mesh is two arrays."""
    rng = np.random.default_rng(0)
    if "mesh" in input_names:
        sphere = trimesh.creation.icosphere(1)
        return {"vertices": rng.normal(sphere.vertices, 0.05), "faces": np.array(sphere.faces)}
    image = rng.random((16, 16, 3), np.float32)
    inputs = {
        "image": image,
        "hole": rng.random((16, 16)) < 0.3,
        "probabilities": image[::-1],
        "values": image[::2, ::2],
        "guide": image,
        "first": np.pad(np.ones((8, 8), bool), 4),
        "frames": np.stack([np.roll(image, index, axis=1) for index in range(3)]),
    }
    return {name: array for name, array in inputs.items() if name in input_names}


def make_workdir_portable(workdir: Workdir) -> None:
    """Make the paths in `workdir` relative to its parent, and remove its report and logs."""

    def make_relative(text: str) -> str:
        return text.replace(f"{workdir.root.parent}/", "")

    for path in workdir.checkpoints.rglob("commit_success.txt"):
        path.write_text(make_relative(path.read_text()))
    record = json.loads(make_relative(workdir.run.read_text()))
    workdir.run.write_text(json.dumps(RUN_FORMAT.stamp_header(record), indent=2))
    model = read_model(workdir.model)
    config = json.loads(make_relative(json.dumps(model.config)))
    write_model(workdir.model, model._replace(config=config))
    workdir.report.unlink()
    (workdir.root / "example.npy").unlink(missing_ok=True)
    shutil.rmtree(workdir.tensorboard, ignore_errors=True)


def write_fixture(name: str, directory: Path) -> None:
    """Write the data and the workdir of the recipe `name`, and one example, into `directory`."""
    workdir = Workdir(directory / "run")
    config = build_config(name, directory)
    if "texture" in config:  # Its matches are sensitive to rounding, so no result could be stored.
        config.texture.enabled = False
    runs.train(config, workdir.root)
    make_workdir_portable(workdir)

    model = imagine_jax.load(workdir.root)
    inputs = make_inputs(model.signature.inputs)
    if name == "sample":  # The chains are sensitive to rounding, so only the proposal is stored.
        inputs = {"image": dequantise_image(read_image(workdir.root / "example.png").pixels)}
        sampler = sample.sampler_of(model)
        observation = sampling.observe(sampler.scene, inputs["image"])
        outputs = sampling.build_proposal(sampler.scene, sampler.learned, observation)._asdict()
    elif "faces" in inputs:
        outputs = model(mesh=Mesh(**inputs))["mesh"]._asdict()
    else:
        outputs = model(**inputs)
    np.savez(directory / "given.npz", **inputs)
    np.savez(directory / "expected.npz", **outputs)


def main(_: list[str]) -> None:
    formats = RUN_FORMAT, MODEL_FORMAT, CHECKPOINT_FORMAT, TABLE_FORMAT
    versions = "-".join(f"{x.name.split()[-1]}{x.version}" for x in formats)
    for name in DATA_WRITERS:
        archive_stem = FIXTURE_DIRECTORY / f"{name}-{versions}"
        if not Path(f"{archive_stem}.tar.xz").exists():
            with tempfile.TemporaryDirectory() as directory:
                write_fixture(name, Path(directory).resolve())
                print(shutil.make_archive(str(archive_stem), "xztar", directory))


if __name__ == "__main__":
    flags.FLAGS.verbosity = -1
    app.run(main)
