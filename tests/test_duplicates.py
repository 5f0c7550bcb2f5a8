"""Near-duplicates stay in one split, and records keep their files' bit depth."""

import io
import json
import shutil

import cv2
import numpy as np
import pytest
import trimesh
from conftest import make_hole_mask, make_image, save_image, train_inpaint
from PIL import Image
from skimage import data as sample_images

import imagine_jax
from imagine_jax import recipes
from imagine_jax.data import duplicates
from imagine_jax.data.adversarial.neighbours import build_neighbour_table
from imagine_jax.data.adversarial.readers import build_image_records
from imagine_jax.data.benchmarks import mnist
from imagine_jax.data.extraction import RecordLayout
from imagine_jax.data.labelling import clip_augmentation
from imagine_jax.data.previews import compute_mesh_preview, compute_preview
from imagine_jax.data.probabilistic.faces import read_people
from imagine_jax.data.record_cache import build_records_from_arrays
from imagine_jax.data.sources import scan_image_directory
from imagine_jax.io.images import read_image
from imagine_jax.retrieval import colour_distance
from imagine_jax.storage.saved_model import read_model, write_model

IMAGE_COUNT = 30


def make_smooth_image(seed, size=48, channels=3):
    coarse = np.random.default_rng(seed).integers(256, size=(6, 6, channels), dtype=np.uint8)
    return np.atleast_3d(cv2.resize(coarse, (size, size), interpolation=cv2.INTER_CUBIC))


def degrade_image(pixels, scale=0.7, quality=60):
    """Return a resized JPEG copy, made by Pillow."""
    image, buffer = Image.fromarray(pixels.squeeze()), io.BytesIO()
    image.resize([round(scale * n) for n in image.size]).save(buffer, "JPEG", quality=quality)
    return np.atleast_3d(Image.open(buffer))


def group_images(images):
    return duplicates.find_representatives([compute_preview(x) for x in images]).tolist()


def load_dataset(recipe, **overrides):
    config = recipes.get_recipe(recipe).defaults()
    if "backbone" in config:
        config.backbone = "none"
    if "min_crops" in config:
        config.min_crops = 1
    config.update_from_flattened_dict(
        {k.replace("__", "."): x if isinstance(x, int) else str(x) for k, x in overrides.items()}
    )
    return recipes.get_recipe(recipe).load_dataset(config, None)


def load_arrays(recipe, **overrides):
    return load_dataset(recipe, **overrides).load_training_data().arrays


def get_seeds(files):
    return {int(file.stem.partition("_")[0]) for file in files}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Each original `N.png` has a copy `N_copy.png`. `both` has the originals and the copies."""
    root = tmp_path_factory.mktemp("duplicates")
    for seed in range(IMAGE_COUNT):
        for name, pixels in (
            (seed, make_smooth_image(seed)),
            (f"{seed}_copy", degrade_image(make_smooth_image(seed))),
        ):
            save_image(root / "both" / f"{name}.png", pixels)
            save_image(root / ("originals" if name == seed else "copies") / f"{name}.png", pixels)
            save_image(root / "labels" / f"{name}.png", pixels.argmax(axis=-1).astype(np.uint8))
    return root


def test_copies_of_photos_are_grouped_with_the_original():
    photo = sample_images.astronaut()
    originals = [photo[y : y + 128, x : x + 128] for y in (0, 128, 256) for x in (0, 128, 256)]
    copies = [degrade_image(x, *options) for options in ((0.5, 90), (0.99, 30)) for x in originals]
    assert group_images([*originals, *copies]) == [*range(9)] * 3


def test_more_copies_than_candidates_are_one_group():
    copies = [degrade_image(make_smooth_image(0), s, q) for s in (0.5, 0.75) for q in range(70, 95)]
    groups = group_images([*map(make_smooth_image, range(60)), *copies])
    assert groups == [*range(60), *[0] * 50]


def make_spot_image(seed):
    """Return a fixed gradient with one small spot whose position depends on `seed`."""
    image = np.tile(np.arange(0, 192, 2, dtype=np.uint8), (96, 1))
    image[8 + 12 * (seed // 6) :, 8 + 12 * (seed % 6) :][:5, :5] += 60
    return image[..., None]


@pytest.mark.parametrize(
    "generate_image", [make_spot_image, lambda seed: np.full((16, 16, 3), seed, np.uint8)]
)
def test_similar_or_flat_images_stay_distinct(generate_image):
    assert group_images(map(generate_image, range(IMAGE_COUNT))) == [*range(IMAGE_COUNT)]


def test_a_chain_of_similar_frames_is_not_one_group():
    panorama = make_smooth_image(0, size=600)
    groups = group_images(panorama[:300, shift : shift + 300] for shift in range(0, 300, 2))
    assert max(np.bincount(groups)) < 20


def test_digits_stay_distinct():
    assert len(set(group_images(mnist.load_mnist_5k().memory["image"][:1000]))) >= 995


def test_error_rates_on_real_photos(data_dir):
    paths = sorted((data_dir / "flowers").rglob("*.*g"))[:300]
    originals = [read_image(path).pixels for path in paths]
    assert group_images([*originals, *map(degrade_image, originals)]) == [*range(300)] * 2


def test_a_moved_and_rescaled_mesh_is_grouped_with_the_original():
    meshes = [trimesh.creation.icosphere(2).apply_scale([1, 1, 1 + n / 8]) for n in range(6)]
    previews = [compute_mesh_preview(mesh.vertices, mesh.faces) for mesh in meshes]
    previews += [
        compute_mesh_preview((50 * m.vertices + 7).round(2), m.faces[::-1]) for m in meshes
    ]
    groups = duplicates.find_representatives(previews).tolist()
    assert groups[:6] == groups[6:]
    assert len(set(groups)) == 6


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("recipe", ["denoise", "upsample", "segment"])
def test_paired_recipes_keep_copies_in_one_split(dataset, recipe, validate):
    paths = {
        "denoise": {"memory__image": dataset / "both"},
        "upsample": {"memory__sharp": dataset / "both"},
        "segment": {"inputs": dataset / "both", "labels": dataset / "labels"},
    }
    train, evaluation, _, calibration = load_dataset(recipe, validate=validate, **paths[recipe])
    splits = train, evaluation, calibration
    seeds = [get_seeds(split) for split in splits]
    assert [len(split) for split in splits] == [2 * len(split) for split in seeds]
    assert sum(map(len, seeds)) == len(set.union(*seeds))
    assert len(seeds[0]) > IMAGE_COUNT // 2 > len(seeds[1]) > 0


def test_propagate_keeps_copies_of_a_clip_in_one_split(dataset, tmp_path):
    for path in (dataset / "both").iterdir():
        (tmp_path / path.stem).mkdir()
        for frame in range(2):
            shutil.copy(path, tmp_path / path.stem / f"{frame}.png")
    splits = load_dataset("propagate", inputs=tmp_path, use="colour")
    train, evaluation = ([clip.file for clip in clips] for clips in splits[:2])
    assert len(evaluation) == 2 * len(get_seeds(evaluation))
    assert len(train) == 2 * len(get_seeds(train))


@pytest.mark.parametrize("recipe", ["inpaint", "superres"])
def test_adversarial_recipes_keep_copies_in_one_split(dataset, recipe):
    splits = load_dataset(recipe, memory__image=dataset / "both")
    files = scan_image_directory(dataset / "both")
    by_split = (x if recipe == "inpaint" else x["image"] for x in splits[:2])
    train, evaluation = (get_seeds(files[i] for i in records["photo"]) for records in by_split)
    assert not train & evaluation
    assert len(train | evaluation) == IMAGE_COUNT


@pytest.mark.parametrize("recipe", ["inpaint", "superres"])
def test_inputs_that_copy_a_held_out_memory_are_excluded(dataset, tmp_path, recipe):
    overrides = {"memory__image": dataset / "originals", "inputs": dataset / "copies", "size": 16}
    if recipe == "inpaint":
        hole = make_hole_mask(34, 34)
        for seed in range(IMAGE_COUNT):
            save_image(
                tmp_path / "in" / f"x{seed}.png",
                degrade_image(make_smooth_image(seed)) * ~hole[..., None],
            )
        overrides |= {"inputs": tmp_path / "in", "holes": save_image(tmp_path / "hole.png", hole)}
    problem = load_arrays(recipe, **overrides)
    assert len(problem.inputs) < IMAGE_COUNT
    assert sorted(problem.inputs["source"]) == sorted(problem.memory["image"]["source"])


def test_damaged_inputs_are_compared_with_the_memory_in_the_same_subdirectory(tmp_path):
    hole = np.ones((16, 16), bool)
    hole[:4] = False  # Too little is visible for thumbnails to match.
    for day in range(8):
        save_image(tmp_path / "clean" / f"day{day}" / "0001.png", make_image(day))
        save_image(tmp_path / "in" / f"day{day}" / "0001.png", make_image(day) * ~hole[..., None])
    paths = {"inputs": tmp_path / "in", "holes": save_image(tmp_path / "hole.png", hole)}
    problem = load_arrays(
        "inpaint", memory__image=tmp_path / "clean", hole_background="black", **paths
    )
    assert sorted(problem.inputs["source"]) == sorted(problem.memory["image"]["source"])


def test_a_run_stored_before_grouping_keeps_its_split(dataset, tmp_path):
    result = train_inpaint(dataset / "both", tmp_path / "run", "--config.group_duplicates=False")
    assert result.exit_code == 0
    run_path, model_path = tmp_path / "run" / "run.json", tmp_path / "run" / "model.npz"
    header, saved = json.loads(run_path.read_text()), read_model(model_path)
    del header["config"]["group_duplicates"], saved.config["group_duplicates"]
    header = {key: header[key] for key in ("format", "config", "fingerprint", "trained_on")}
    run_path.write_text(json.dumps({**header, "version": 1}))
    write_model(model_path, saved)
    scores = imagine_jax.load(tmp_path / "run").evaluate()
    assert scores["images"] == len(saved.metadata["held_out"])

    moved = shutil.copytree(dataset / "both", tmp_path / "moved")
    assert "Resuming from step 4" in train_inpaint(moved, tmp_path / "run", steps=5).stderr
    assert json.loads(run_path.read_text())["trained_on"] == header["trained_on"]
    assert train_inpaint(moved, tmp_path / "new", command="retrieve").exit_code == 0
    assert (
        json.loads((tmp_path / "new" / "run.json").read_text())["trained_on"]
        != header["trained_on"]
    )


def test_consensus_counts_a_copy_of_a_person_once(tmp_path):
    for seed in range(5):
        for index, light in enumerate(["A+00E+00", "A+30E+00", "A-30E+00", "A+00E+30", "A+00E-30"]):
            pixels = make_smooth_image(seed) // (index + 1)
            save_image(tmp_path / "originals" / str(seed) / f"{light}.png", pixels)
            save_image(
                tmp_path / "copies" / str(seed) / f"{light}.png", degrade_image(pixels, quality=90)
            )
    config = recipes.get_recipe("consensus").defaults()
    config.inputs = str(tmp_path)
    assert [len(split) for split in read_people(config, (24, 21))] == [4, 1]


def save_12_bit_image(path, seed, channels=3):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(seed).integers(16, size=(48, 48, channels), dtype=np.uint16)
    pixels = 16 * make_smooth_image(seed, channels=channels).astype(np.uint16) + noise
    cv2.imwrite(str(path), pixels[..., ::-1])
    return pixels


def test_a_mixed_directory_keeps_the_bit_depth(tmp_path):
    expected = [
        save_12_bit_image(tmp_path / "16_bit.png", 0),
        257 * make_smooth_image(1).astype(np.uint16),
    ]
    save_image(tmp_path / "8_bit.png", make_smooth_image(1))
    records = build_image_records(scan_image_directory(tmp_path), RecordLayout(48, 3), 1)
    assert {x.tobytes() for x in records["image"]} == {x.tobytes() for x in expected}


@pytest.mark.parametrize("recipe", ["inpaint", "superres", "denoise", "segment"])
def test_training_records_keep_12_bits(dataset, tmp_path, recipe):
    for seed in range(5):
        save_12_bit_image(tmp_path / f"{seed}.png", seed)
    if recipe == "segment":
        arrays = [load_arrays(recipe, inputs=tmp_path, labels=dataset / "labels")["image"]]
    elif recipe == "denoise":
        arrays = [load_arrays(recipe, memory__image=tmp_path)]
    else:
        problem = load_arrays(recipe, memory__image=tmp_path)
        arrays = [problem.inputs["image"], problem.memory["image"]["image"]]
    for array in arrays:
        assert len(np.unique(array[0])) > 200
        assert 3000 < np.max(array) < 4400


def test_augmented_clips_keep_12_bits(tmp_path):
    frame = clip_augmentation.convert_to_rgb(save_12_bit_image(tmp_path / "0.png", 0))
    frames, rng = (
        [clip_augmentation.MaskedFrame(frame, make_hole_mask(48, 48))],
        np.random.default_rng(0),
    )
    uint8_occluder = [clip_augmentation.MaskedFrame(make_smooth_image(1), make_hole_mask(48, 48))]
    for occluder in (uint8_occluder, clip_augmentation.sample_polygon(frame, rng)):
        ((pixels, _),) = clip_augmentation.jitter_colours(
            clip_augmentation.paste_distractor(frames, occluder, False, rng), rng
        )
        assert len(np.unique(pixels[pixels < 1 / 16])) > 1000
        assert pixels.max() <= 1


@pytest.mark.parametrize("uint16_index", [0, 1])
def test_retrieval_compares_8_with_16_bits(uint16_index):
    images = np.stack([make_image(seed) for seed in range(8)])
    arrays = [images[::-1], images]
    arrays[uint16_index] = 257 * arrays[uint16_index].astype(np.uint16)
    inputs, memory = (build_records_from_arrays(image=x, source=np.arange(8)) for x in arrays)
    table = build_neighbour_table(
        inputs.apply_visibility(True), memory, colour_distance, 1, exclude_same_group=False
    )
    assert table.memory_ids[:, 0].tolist() == [*range(8)][::-1]
    np.testing.assert_array_equal(table.distances, 0)
