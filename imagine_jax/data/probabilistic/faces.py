"""Face images: a directory for each person, with the light's direction in each file's name."""

import logging
import re
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from jaxtyping import Float

from imagine_jax.data.benchmarks import yale
from imagine_jax.data.benchmarks.registry import get_benchmark_directory
from imagine_jax.data.duplicates import Preview, compute_thumbnail, find_representatives
from imagine_jax.data.probabilistic.problems import Problems
from imagine_jax.errors import InputError
from imagine_jax.image.conversion import dequantise_image, quantise_image
from imagine_jax.inference.probabilistic.faces import preprocess_face
from imagine_jax.io import images, listing
from imagine_jax.io.paths import parse_path
from imagine_jax.messages.layered import MomentsByName
from imagine_jax.messages.models import face
from imagine_jax.messages.models.face import Surface
from imagine_jax.runtime.progress import track_progress

# A light at a larger angle to the camera's axis leaves most of a face in shadow.
_MAX_LIGHT_DEGREES = 85
_MAX_TOTAL_PIXELS = 1 << 26
_HELD_OUT_FRACTION = 1 / 5
_ANGLES_PATTERN = re.compile(r"A([+-]\d+(?:\.\d+)?)E([+-]\d+(?:\.\d+)?)", re.IGNORECASE)
_MIRROR_SIGNS = np.array([-1, 1, 1], np.float32)
# The standard deviations of an augmentation's warp, relative to the size, and of its log gain.
_WARP_DEVIATION, _LOG_GAIN_DEVIATION = 0.06, 0.15

# Each file's azimuth and elevation, in degrees.
_LightAngles = dict[Path, np.ndarray]

_log = logging.getLogger(__name__)


class Person(NamedTuple):
    """Aligned images of one face.

    Attributes:
        images: The greyscale images.
        lights: The unit vector towards each image's light.
        digests: The CRC32 of each file's angles and integer pixels, the same on every machine.
    """

    images: Float[np.ndarray, "n h w"]
    lights: Float[np.ndarray, "n 3"]
    digests: frozenset[int] = frozenset()


class PeopleSplits(NamedTuple):
    """Disjoint sets of people."""

    train: Sequence[Person] = ()
    held_out: Sequence[Person] = ()


def read_people(config: Mapping[str, Any], shape: tuple[int, int]) -> PeopleSplits:
    """Read the faces of `config` at `shape`. The last directories by name are held out."""
    if bool(config["inputs"]) == bool(config["data_dir"]):
        raise InputError(
            "give either --config.inputs, with a directory for each person, or --config.data_dir,"
            f" which contains {yale.NAME}; --config.model=circle and square need neither"
        )
    if config["inputs"]:
        root, held_out_fraction = parse_path(config["inputs"]), _HELD_OUT_FRACTION
    else:
        root = get_benchmark_directory(config["data_dir"], yale.NAME)
        held_out_fraction = yale.HELD_OUT_FRACTION
    min_people = 5 if config["validate"] else 3
    directories = _scan_directories(root, _MAX_TOTAL_PIXELS // (shape[0] * shape[1]), min_people)
    people = [
        _read_person(directory, directories[directory], shape)
        for directory in track_progress(sorted(directories), "Reading", "person")
    ]
    if config["inputs"] and config["group_duplicates"]:
        people = _drop_duplicates(people)
        if len(people) < min_people:
            raise InputError(
                f"{root} shows {len(people)} different people, and {min_people} are needed; add"
                " more (near-duplicates count as one unless --config.group_duplicates=False)"
            )
    train_count = len(people) - max(round(len(people) * held_out_fraction), 1)
    if config["validate"]:
        return split_fold(people[:train_count], config["seed"])
    return PeopleSplits(people[:train_count], people[train_count:])


def _scan_directories(root: Path, max_images: int, min_people: int) -> dict[Path, _LightAngles]:
    """Return the usable files below `root`, by directory."""
    files = listing.list_files(root, images.SUFFIXES)
    directories: dict[Path, _LightAngles] = defaultdict(dict)
    min_cosine = np.cos(np.radians(_MAX_LIGHT_DEGREES - 0.01))
    for file in files:
        if match := _ANGLES_PATTERN.search(file.path.name):
            angles = np.array(match.groups(), "<f8")
            if face.compute_light_vector(*angles)[2] > min_cosine:
                directories[file.path.parent][file.path] = angles
    if (image_count := sum(map(len, directories.values()))) > max_images:
        raise InputError(f"{root} has {image_count} images; keep at most {max_images}")
    if len(directories) < min_people:
        raise InputError(
            f"{root} shows {len(directories)} people; it needs a directory for each of at least"
            f" {min_people}, with files named by azimuth and elevation, such as A+035E-20.png"
        )
    message = "Using the %d of %d images lit from within %d degrees"
    _log.info(message, image_count, len(files), _MAX_LIGHT_DEGREES)
    return directories


def _read_person(directory: Path, light_angles: _LightAngles, shape: tuple[int, int]) -> Person:
    lights = face.compute_light_vector(*np.transpose([*light_angles.values()])).astype(np.float32)
    leave_one_out_grams = lights.T @ lights - lights[:, :, None] * lights[:, None]
    if np.linalg.eigvalsh(leave_one_out_grams).min() < 1e-3:
        raise InputError(
            f"{directory} has too few lights for photometric stereo with any one left out; add"
            " some from the sides, from above and from below"
        )
    planes, digests = [], set()
    for path, angles in light_angles.items():
        pixels = images.read_image(path).pixels
        digests.add(zlib.crc32(pixels.tobytes(), zlib.crc32(angles.tobytes())))
        planes.append(preprocess_face(dequantise_image(pixels), shape)[..., 0])
        if np.isnan(planes[-1]).any():
            raise InputError(f"{path} is partly transparent; train on opaque images")
    return Person(np.stack(planes), lights, frozenset(digests))


def _drop_duplicates(people: Sequence[Person]) -> list[Person]:
    """Keep one of each set of `people` whose mean images are near-duplicates."""
    previews = []
    for index, person in enumerate(people):
        pixels = quantise_image(person.images.mean(axis=0)[..., None], np.uint16)
        previews.append(Preview(index, len(person.images), compute_thumbnail(pixels)))
    indices = np.unique(find_representatives(previews))
    if len(indices) < len(people):
        _log.info("Skipped %d directories that duplicate another", len(people) - len(indices))
    return [people[index] for index in indices]


def split_fold(people: Sequence[Person], fold: int = 0) -> PeopleSplits:
    """Hold out every fourth of `people`, starting at index `fold` modulo 4."""
    train = [person for index, person in enumerate(people) if (index - fold) % 4]
    return PeopleSplits(train, people[fold % 4 :: 4])


def _stack_surfaces(surfaces: Sequence[Surface]) -> Surface:
    return Surface(*map(np.stack, zip(*surfaces, strict=True)))


def estimate_surfaces(people: Sequence[Person]) -> Surface:
    """Return the surface of each of `people`, by photometric stereo on all that person's images."""
    return _stack_surfaces([face.solve_photometric_stereo(x.images, x.lights) for x in people])


def _estimate_light_vectors(person: Person) -> Float[np.ndarray, "n 3"]:
    """Scale each light by least squares, since the flashes' intensities differ by up to a half."""
    reflectance, normals = face.solve_photometric_stereo(person.images, person.lights)
    rendered = reflectance * np.maximum(np.einsum("hwi,ni->nhw", normals, person.lights), 0)
    products, energies = (np.sum(rendered * x, axis=(1, 2)) for x in (person.images, rendered))
    return person.lights * ((products + 1e-6) / (energies + 1e-6))[:, None]


def fit_face_priors(people: Sequence[Person]) -> MomentsByName:
    """Fit the priors of the face model to `people` and their mirror images."""
    reflectance, normals = estimate_surfaces(people)
    lights = np.concatenate([person.lights for person in people])
    surfaces = Surface(
        np.r_[reflectance, reflectance[..., ::-1]],
        np.r_[normals, normals[:, :, ::-1] * _MIRROR_SIGNS],
    )
    return face.fit_priors(surfaces, np.r_[lights, lights * _MIRROR_SIGNS])


def build_face_problems(people: Sequence[Person]) -> Problems:
    """Return a problem for each image of `people`, with truth from its person's other images."""
    observed = np.concatenate([person.images for person in people])[..., None]
    lights = np.concatenate([_estimate_light_vectors(person) for person in people])
    surfaces = [
        face.solve_photometric_stereo(*(np.delete(x, index, axis=0) for x in person[:2]))
        for person in people
        for index in range(len(person.images))
    ]
    reflectance, normals = _stack_surfaces(surfaces)
    shading = np.maximum(np.einsum("nhwi,ni->nhw", normals, lights), 0)
    truth = {"reflectance": reflectance, "normals": normals, "light": lights, "shading": shading}
    truth |= zip(face.ANGLE_NAMES, face.compute_light_angles(lights), strict=True)
    person_index = np.repeat(np.arange(len(people)), [len(person.images) for person in people])
    return Problems(observed, truth, estimate_surfaces(people).reflectance, person_index)


def _augment_pair(rng: np.random.Generator, pair: Float[np.ndarray, "h w 2"]) -> np.ndarray:
    """Apply one random warp and smooth gain to an image and its reflectance, as a new person."""
    size = pair.shape[1::-1]
    centre, linear = np.array(size) / 2, np.eye(2) + _WARP_DEVIATION * rng.normal(size=(2, 2))
    shift = centre - linear @ centre + _WARP_DEVIATION * centre * rng.normal(size=2)
    pair = cv2.warpAffine(pair, np.c_[linear, shift], size, borderMode=cv2.BORDER_REPLICATE)
    symmetric_noise = rng.normal(size=(5, 3))[:, [0, 1, 2, 1, 0]] + rng.normal()
    log_gain = cv2.resize(symmetric_noise, size, interpolation=cv2.INTER_CUBIC)
    return pair * np.exp(_LOG_GAIN_DEVIATION * log_gain)[..., None]


def sample_labelled_faces(people: Sequence[Person], count: int, seed: int) -> Problems:
    """Sample `count` images of `people` with `seed`. Most are augmented, and half are mirrored."""
    rng, reflectances = np.random.default_rng(seed), estimate_surfaces(people).reflectance
    sources = [
        (image, reflectance, light)
        for person, reflectance in zip(people, reflectances, strict=True)
        for image, light in zip(person.images, _estimate_light_vectors(person), strict=True)
    ]
    pairs = np.empty((2, count, *reflectances.shape[1:]), np.float32)
    lights = np.empty((count, 3), np.float32)
    for row, index in enumerate(np.resize(rng.permutation(len(sources)), count)):
        pair, lights[row] = np.dstack(sources[index][:2]), sources[index][2]
        if rng.random() < 0.75:
            pair = _augment_pair(rng, pair)
        if rng.random() < 0.5:
            pair, lights[row] = pair[:, ::-1], lights[row] * _MIRROR_SIGNS
        pairs[:, row] = np.minimum(pair[..., 0], 1), pair[..., 1]
    return Problems(pairs[0, ..., None], {"reflectance": pairs[1], "light": lights})
