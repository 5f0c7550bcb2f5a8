"""The `intrinsic` recipe, from training directories to output files."""

import cv2
import numpy as np
import pytest
from conftest import load_image, make_image, parse_scores, run_cli, save_image, train_recipe
from PIL import Image, ImageCms

import imagine_jax
from imagine_jax import metrics
from imagine_jax.data.adversarial.neighbours import TABLE_FORMAT
from imagine_jax.data.benchmarks.mit import split_mit_objects
from imagine_jax.errors import InputError
from imagine_jax.evaluation.adversarial.intrinsic import (
    assume_constant_shading,
    compute_metrics,
    reduce_metrics,
)
from imagine_jax.image.resampling import resample_image
from imagine_jax.inference.adversarial.linear_light import build_shading_upsampler
from imagine_jax.inference.adversarial.pyramid import apply_across_scales
from imagine_jax.recipes import intrinsic
from imagine_jax.recipes.intrinsic import evaluation
from imagine_jax.storage.archive import read_archive


def decode_srgb(encoded):
    return np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)


def make_layers(seed, size=24):
    """Return a piecewise constant albedo and a smooth shading, in linear light."""
    rng = np.random.default_rng(seed)
    albedo = np.kron(rng.uniform(0.2, 1, (3, 3, 3)), np.ones((size // 3, size // 3, 1)))
    return albedo, 0.15 + 0.8 * make_image(seed, size, size, 1) / 255


def save_uint16(path, light):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), np.rint(light[..., ::-1] * 65535).astype(np.uint16))
    return path


@pytest.fixture(scope="module")
def dataset_paths(tmp_path_factory):
    root = tmp_path_factory.mktemp("intrinsic")
    for seed in range(14):
        albedo, shading = make_layers(seed)
        save_uint16(root / "albedo" / f"{seed}.png", albedo)
        save_uint16(root / "shading" / f"{seed}.shading.png", shading)
        save_uint16(root / "photos" / str(seed) / "lamp.png", albedo * shading)
    return {"memory__albedo": root / "albedo", "memory__shading": root / "shading"}, root


@pytest.fixture(scope="module")
def workdir(dataset_paths):
    memory, root = dataset_paths
    flags = "--config.linear", "--config.min_crops=100", "--config.save_every=400"
    flags += "--config.generator.widths=(16,16)", "--config.log_every=100"
    result = train_recipe(
        "intrinsic", root / "run", *flags, steps=400, inputs=root / "photos", **memory
    )
    assert parse_scores(result)["lmse"] > 0
    assert "Your inputs" in (root / "run" / "report.html").read_text()
    return root / "run"


@pytest.fixture(scope="module")
def model(workdir):
    return imagine_jax.load(workdir)


def test_unpaired_training_outperforms_trivial_decompositions(model):
    errors, region = [], np.ones((24, 24, 1), bool)
    for seed in range(100, 110):
        albedo, shading = make_layers(seed)
        image = np.float32(albedo * shading)
        shadings = (
            model(image=image)["shading"],
            image.mean(-1, keepdims=True),
            np.ones_like(shading),
        )
        errors.append([metrics.scale_invariant_mse(x, shading, region) for x in shadings])
    model_error, *baseline_errors = np.mean(errors, axis=0)
    assert model_error < 0.8 * min(baseline_errors)


def test_exclude_own_controls_retrieval_from_the_same_group(dataset_paths, tmp_path):
    memory, root = dataset_paths
    config = intrinsic.defaults()
    config.memory.update(albedo=str(root / "albedo"), shading=str(root / "shading"))
    config.update(inputs=str(root / "photos"), size=16, min_crops=1, linear=True)
    problem, identity, _ = intrinsic.RECIPE.load_dataset(config, None).load_training_data()
    assert set(problem.inputs["source"]) == set(problem.memory["shading"]["source"])
    assert not identity.train_ids & identity.evaluation_ids

    for exclude in (True, False):
        flags = "--config.linear", f"--config.retrieval.exclude_own={exclude}"
        train_recipe(
            "intrinsic", tmp_path, *flags, command="retrieve", inputs=root / "photos", **memory
        )
        for name, records in problem.memory.items():
            _, table = read_archive(tmp_path / "neighbours" / f"{name}.npz", TABLE_FORMAT)
            group_ids = records["source"][np.searchsorted(records["id"], table["memory_ids"])]
            assert (problem.inputs["source"] == group_ids.T).any() != exclude


def test_subdirectories_group_objects_and_black_files_are_ignored(tmp_path):
    for seed in range(12):
        albedo, shading = make_layers(seed)
        for name, light in (("albedo", albedo), ("shading", shading), ("photo", albedo * shading)):
            save_uint16(tmp_path / name / f"object {seed}" / f"{name} file.png", light)
        save_uint16(tmp_path / "albedo" / f"black {seed}.png", np.zeros((20 + seed, 20, 3)))
    config = intrinsic.defaults()
    config.memory.update(albedo=str(tmp_path / "albedo"), shading=str(tmp_path / "shading"))
    config.update(inputs=str(tmp_path / "photo"), size=16, min_crops=1)
    dataset = intrinsic.RECIPE.load_dataset(config, None)
    problem = dataset.load_training_data().arrays
    for memory in problem.memory.values():
        assert set(memory["source"]) == set(problem.inputs["source"])
    loaders = evaluation.render_examples(config, dataset.evaluation, 0)
    assert all(load_example().inputs["valid"].all() for load_example in loaders)


@pytest.mark.parametrize("shape", [(1, 1, 3), (37, 53, 3), (37, 53, 1), (2, 900, 4), (9, 5, 2)])
def test_product_of_layers_equals_an_image_of_any_shape(model, shape):
    image = np.random.default_rng(0).random(shape, np.float32)
    layers, colour_count = model(image=image), 1 if shape[-1] < 3 else 3
    assert layers["albedo"].shape == shape
    product = layers["albedo"][..., :colour_count] * layers["shading"][..., :1]
    np.testing.assert_allclose(product, image[..., :colour_count], atol=1e-6)
    for layer in layers.values():
        assert layer.dtype == np.float32
        assert 0 <= layer.min() <= layer.max() <= 1
        if shape[-1] > colour_count:
            np.testing.assert_array_equal(layer[..., -1], image[..., -1])


@pytest.mark.parametrize("intensity", [0.0, 1e-6, 0.5, 1.0])
def test_product_of_layers_equals_a_constant_image(model, intensity):
    layers = model(image=np.full((20, 30, 3), intensity, np.float32))
    np.testing.assert_allclose(layers["albedo"] * layers["shading"], intensity, rtol=1e-5)


def test_shading_is_invariant_to_exposure_and_invalid_pixels(model):
    image = np.float32(np.multiply(*make_layers(200, 48))) / 4
    valid = np.tri(48, dtype=bool)
    shading = model(image=image, valid=valid)["shading"]
    other = model(image=np.where(valid[..., None], image / 16, np.float32(0.9)), valid=valid)
    np.testing.assert_allclose(4 * other["shading"][valid], shading[valid], rtol=1e-3)
    np.testing.assert_array_equal(other["shading"][~valid], 1)


def test_sixteen_bit_linear_files_keep_their_depth(workdir, model, tmp_path):
    # At 8 bits, this dark image would have only five values.
    path = save_uint16(tmp_path / "a.png", np.multiply(*make_layers(300)) / 50)
    assert run_cli("apply", "--linear", workdir, path, f"--out={tmp_path / 'out'}").exit_code == 0
    albedo, shading = (load_image(tmp_path / "out" / f"a.{n}.png") for n in ("albedo", "shading"))
    assert albedo.dtype == shading.dtype == np.uint16
    np.testing.assert_allclose(albedo / 65535 * shading, load_image(path), atol=1)
    expected = model(image=np.float32(load_image(path) / 65535))["shading"]
    np.testing.assert_allclose(shading, expected * 65535, atol=0.51)


def test_srgb_files_are_linearised_and_equal_the_product_of_their_layers(workdir, model, tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    path = save_image(tmp_path / "a.png", make_image(1, 30, 20), icc_profile=profile)
    valid = np.tri(30, 20, dtype=bool)
    flag = f"--valid={save_image(tmp_path / 'valid.png', valid)}"
    assert run_cli("apply", workdir, path, flag, f"--out={tmp_path / 'out'}").exit_code == 0
    paths = [tmp_path / "out" / f"a.{name}.png" for name in ("albedo", "shading")]
    albedo, shading = (decode_srgb(load_image(path) / 255) for path in paths)
    light = decode_srgb(load_image(path) / 255)
    np.testing.assert_allclose(albedo * shading, light, atol=0.01)
    np.testing.assert_allclose(shading, model(image=light, valid=valid)["shading"], atol=0.005)
    assert [Image.open(path).info.get("icc_profile") for path in paths] == [profile, None]


def test_upsampled_shading_follows_shadow_edges_but_not_albedo_edges():
    y, x = np.indices((120, 120, 1))[:2]
    shading = np.float32(np.where(y > 30 + x / 7, 1, 0.25))
    image = np.float32(shading * np.where(y > 80 + x / 9, 0.9, [0.4, 0.2, 0.1]))
    coarse, light = np.log(resample_image(shading, 20, 20)), resample_image(image, 20, 20)
    upsample_rows = build_shading_upsampler(coarse, light, np.ones((20, 20, 1), bool), image)
    bilateral = np.vstack([upsample_rows(slice(0, 47)), upsample_rows(slice(47, 120))])
    bilateral_error, bilinear_error = (
        np.abs(x - np.log(shading)).max() for x in (bilateral, resample_image(coarse, 120, 120))
    )
    assert bilateral_error < 0.15 < 0.7 < bilinear_error


def test_pyramid_recovers_the_offsets_of_mean_centred_tiles():
    y, x = np.mgrid[:100, :150, :1][:2] / 100
    truth = np.float32(x + y + 0.1 * np.sin(40 * x))

    def subtract_mean(tiles, _):
        return tiles - tiles.mean(axis=(1, 2), keepdims=True)

    predicted = apply_across_scales(subtract_mean, truth, np.ones(truth.shape, bool), 32)
    assert np.std(predicted - truth) < 0.06 * np.std(truth)


def test_evaluate_scores_labelled_files_on_their_known_pixels(model, tmp_path):
    albedo, shading = make_layers(400, 15)
    is_known = np.tri(15, dtype=bool)
    image = load_image(save_uint16(tmp_path / "in" / "a.png", albedo * shading)) / np.float32(65535)
    save_uint16(
        tmp_path / "truth" / "shading" / "a.png", (shading * is_known[..., None]).repeat(3, -1)
    )
    paths = {"inputs": tmp_path / "in", "truth": tmp_path / "truth"}
    scores = model.evaluate(**paths, linear=True)
    for prefix, layer in (("", model(image=image)["shading"]), ("constant_shading_", shading**0)):
        _, (residual,), *_ = np.linalg.lstsq(layer[is_known], shading[is_known][:, 0])
        assert scores[f"{prefix}shading_mse"] == pytest.approx(residual / is_known.sum(), rel=1e-2)
    assert "albedo_mse" not in scores

    save_image(tmp_path / "truth" / "a.albedo.png", np.zeros((15, 15, 4), np.uint8))
    with pytest.raises(InputError, match=r"a\.png: every pixel is black or transparent"):
        model.evaluate(**paths)


def test_mit_scores_of_constant_shading_match_the_known_values(data_dir):
    config = intrinsic.defaults()
    config.update(benchmark="mit", data_dir=str(data_dir))
    train_names, test_names = split_mit_objects(config)
    assert len(train_names) == len(test_names) == len(set(test_names) - set(train_names)) == 10
    examples = [evaluation.load_mit_example(config, name) for name in test_names]
    scores = reduce_metrics(
        [compute_metrics(assume_constant_shading(**x.inputs), x) for x in examples]
    )
    actual = [scores[name] for name in ("albedo_mse", "shading_mse", "lmse")]
    np.testing.assert_allclose(actual, [0.0486, 0.0469, 0.0371], atol=2e-4)
