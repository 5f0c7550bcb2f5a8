"""End-to-end tests of the recipes `upsample`, `denoise` and `denoise_mesh`."""

import re
import shutil
import signal

import cv2
import jax
import numpy as np
import pytest
import trimesh
from conftest import assert_same_model, load_image, make_image, parse_scores, run_cli, save_image
from PIL import Image
from scipy.spatial.distance import cdist

import imagine_jax
from imagine_jax.bilateral.joint import Cells, Widths, joint_upsample
from imagine_jax.errors import InputError
from imagine_jax.inference.stage_selection import LEARNED, with_stage
from imagine_jax.recipes import upsample
from imagine_jax.recipes.export import export
from imagine_jax.recipes.model import untrained
from imagine_jax.storage.saved_model import read_model, write_model
from imagine_jax.training import loop, restoration

SMALL_CONFIG = {
    "batch_size": 3,
    "min_crops": 30,
    "network.width": 8,
    "network.layers": 1,
    "tuning.steps": 20,
}


def train_recipe(recipe, workdir, **overrides):
    """Train `recipe` with a small config. In `overrides`, a double underscore means a dot."""
    values = SMALL_CONFIG | {key.replace("__", "."): value for key, value in overrides.items()}
    flags = (f"--config.{key}={value}" for key, value in values.items())
    return run_cli("train", recipe, f"--workdir={workdir}", *flags)


def train_network(recipe, workdir, **overrides):
    """Return the network's scores, and make the model use it even if the Gaussian is better."""
    parse_scores(train_recipe(recipe, workdir, **overrides))
    write_model(workdir / "model.npz", with_stage(read_model(workdir / "model.npz"), LEARNED))
    return imagine_jax.load(workdir).evaluate()


def make_scene(seed, height=64, width=96):
    """Return the depth in millimetres and the photo of a disc in front of a wall."""
    rng, (y, x) = np.random.default_rng(seed), np.indices((height, width))
    disc = np.hypot(y - height * rng.uniform(0.3, 0.7), x - width / 2) < min(height, width) / 3.5
    colours = np.array([[200, 60, 30], [20, 90, 120]]) + rng.integers(30, size=3)
    return np.where(disc, 1200, 3000 + 2 * x).astype(np.uint16), np.uint8(colours[disc * 1])


def downsample_image(values, factor=8):
    return cv2.resize(
        np.float32(values), None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA
    )


def compute_rmse(result, truth):
    return np.sqrt(np.mean((np.squeeze(result) - np.squeeze(truth).astype(float)) ** 2))


@pytest.fixture(scope="module")
def untrained_upsampler():
    return untrained(upsample.defaults())


def test_untrained_upsampling_fills_depth_holes_and_outperforms_bicubic(tmp_path):
    depth, guide = make_scene(0)
    coarse = np.uint16(downsample_image(depth).round())
    bicubic = cv2.resize(coarse, (96, 64), interpolation=cv2.INTER_CUBIC)
    coarse[:2, :3] = 0
    files = save_image(tmp_path / "depth.png", coarse), save_image(tmp_path / "photo.png", guide)
    command_result = run_cli(
        "apply", "upsample", files[0], f"--guide={files[1]}", f"--out={tmp_path / 'out'}"
    )
    assert command_result.exit_code == 0, command_result.stderr
    result = load_image(tmp_path / "out" / "depth.png")
    assert (result.dtype, result.shape) == (np.uint16, (64, 96, 1))
    assert compute_rmse(result, depth) < 0.6 * compute_rmse(bicubic, depth)
    assert np.abs(result[:16, :16, 0] - depth[:16, :16].astype(int)).max() < 100


def test_upsampling_is_equivariant_to_gain_and_offset(untrained_upsampler):
    depth, guide = make_scene(1, 208, 320)
    result, other_result = (
        untrained_upsampler(values=a * downsample_image(depth) + b, guide=guide / 255)["values"]
        for a, b in ((1, 0), (-1e-6, -5e-3))
    )
    np.testing.assert_allclose((other_result + 5e-3) / -1e-6, result, atol=0.5)
    bilinear = cv2.resize(downsample_image(depth), (320, 208))
    assert compute_rmse(result, depth) < 0.6 * compute_rmse(bilinear, depth)


@pytest.mark.parametrize(
    ("coarse", "fine"), [((1, 1), (1, 1)), ((4, 6), (37, 53)), ((2, 3), (80, 120))]
)
def test_upsampling_preserves_a_constant_at_any_ratio(untrained_upsampler, coarse, fine):
    guide = make_image(0, *fine) / 255
    result = untrained_upsampler(values=np.full(coarse, 7.5), guide=guide)["values"]
    np.testing.assert_allclose(result, np.full(fine, 7.5), rtol=1e-4)


@pytest.mark.parametrize(("coarse", "fine"), [((9, 40), (60, 300)), ((270, 3), (290, 3))])
def test_joint_upsampling_equals_the_weighted_mean_over_all_cells(coarse, fine):
    rng = np.random.default_rng(0)
    cells = Cells(*(rng.random((*coarse, c), np.float32) for c in (1, 1, 3)))
    guide, sigmas = rng.random((*fine, 3), np.float32), Widths(0.6, 0.2)
    padded_cells = [np.pad(x, ((2, 2), (2, 2), (0, 0)), "edge") for x in cells]
    row_weights, column_weights = (
        np.maximum(np.exp(-(offsets**2) / 0.72) - np.exp(-4 / 0.72), 0)
        for n, m in zip(coarse, fine, strict=True)
        for offsets in [(np.arange(m)[:, None] + 0.5) * n / m - 0.5 - np.arange(-2, n + 2)]
    )
    distances = cdist(guide.reshape(-1, 3), padded_cells[2].reshape(-1, 3), "sqeuclidean")
    weights = (
        np.kron(row_weights, column_weights) * padded_cells[1].ravel() / (1 + distances / 0.08) ** 2
    )
    expected = (weights @ padded_cells[0].ravel() / weights.sum(axis=1)).reshape(*fine, 1)
    np.testing.assert_allclose(joint_upsample(cells, guide, sigmas), expected, atol=1e-4)
    chunk = jax.jit(lambda rows: joint_upsample(cells, rows, sigmas, fine[0], 20))(guide[20:50])
    np.testing.assert_allclose(chunk, expected[20:50], atol=1e-4)


def test_untrained_upsampling_of_colour_outperforms_bicubic(untrained_upsampler):
    texture = np.random.default_rng(0).uniform(0.8, 1, (64, 96, 1))
    image = np.float32(
        np.where(make_scene(2)[0][..., None] < 2000, [0.9, 0.7, 0.2], [0.1, 0.3, 0.5])
    )
    image *= texture
    guide = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    result = untrained_upsampler(values=downsample_image(image), guide=guide)["values"]
    bicubic = cv2.resize(downsample_image(image), (96, 64), interpolation=cv2.INTER_CUBIC)
    assert compute_rmse(result, image) < 0.56 * compute_rmse(bicubic, image)
    assert 0 <= result.min() <= result.max() <= 1
    partial_values, interior = np.full((8, 12, 3), np.nan), np.s_[16:48, 24:48]
    partial_values[1:7, 2:7] = downsample_image(image)[1:7, 2:7]
    other_result = untrained_upsampler(values=partial_values, guide=guide)["values"]
    rmse, other_rmse = (compute_rmse(x[interior], image[interior]) for x in (result, other_result))
    assert other_rmse < 1.1 * rmse


@pytest.mark.parametrize("sky", [1e10, np.finfo(np.float32).max])
def test_huge_sky_depth_does_not_affect_distant_pixels(untrained_upsampler, sky):
    depth = np.full((8, 12), 1.25, np.float32)
    depth[0] = sky
    result = untrained_upsampler(values=depth, guide=make_scene(0)[1] / 255)["values"]
    np.testing.assert_allclose(result[32:], 1.25, rtol=1e-5)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.ones((9, 4)), "another shape"),
        (np.ones((80, 120)), "larger image"),
        (np.zeros((8, 12)), "no value is known"),
    ],
)
def test_upsampling_rejects_invalid_values(untrained_upsampler, values, message):
    with pytest.raises(InputError, match=message):
        untrained_upsampler(values=values, guide=make_scene(0)[1] / 255)


def test_untrained_apply_rejects_a_training_config_key(tmp_path):
    command_result = run_cli(
        "apply", "crf", "x.png", "--labels=y.png", f"--out={tmp_path}", "--config.steps=9"
    )
    assert "--config.steps is for training" in command_result.errors[0]


@pytest.mark.parametrize("truth_format", ["png", "npy"])
def test_untrained_evaluation_scores_known_depth_in_the_unit_of_the_files(
    untrained_upsampler, truth_format, tmp_path
):
    depth, guide = make_scene(0)
    coarse = np.uint16(downsample_image(depth).round())
    depth[:20, :30] = 0
    paths = {
        "inputs": save_image(tmp_path / "coarse.png", coarse),
        "guide": save_image(tmp_path / "guide.png", guide),
        "truth": tmp_path / f"truth.{truth_format}",
    }

    def evaluate_against(truth):
        (save_image if truth_format == "png" else np.save)(paths["truth"], truth)
        return untrained_upsampler.evaluate(**paths)

    result = untrained_upsampler(values=coarse, guide=guide / 255)["values"]
    bicubic = np.asarray(Image.fromarray(np.float32(coarse)).resize((96, 64)))
    rmse, bicubic_rmse = (compute_rmse(x[depth > 0], depth[depth > 0]) for x in (result, bicubic))
    expected = {"rmse": rmse, "files": 1, "bicubic_rmse": bicubic_rmse}
    assert evaluate_against(depth) == pytest.approx(expected, rel=1e-4)
    for truth, message in [
        (depth // 10, "same unit"),
        (depth[::2, ::2], "size of the guide"),
        (guide, "only one of it and its truth is grey"),
        (0 * depth, "no value is known in both"),
    ]:
        with pytest.raises(InputError, match=f"coarse.png: .*{message}"):
            evaluate_against(truth)


def test_untrained_evaluation_scores_colour_by_psnr(untrained_upsampler, tmp_path):
    _, photo = make_scene(0)
    coarse = np.uint16(downsample_image(photo) * 257)
    cv2.imwrite(str(tmp_path / "coarse.png"), coarse[..., ::-1])
    truth, guide = (save_image(tmp_path / f"{name}.png", photo) for name in ("truth", "guide"))
    scores = untrained_upsampler.evaluate(inputs=tmp_path / "coarse.png", guide=guide, truth=truth)
    result = untrained_upsampler(values=coarse / 65535, guide=photo / 255)["values"]
    expected = -20 * np.log10(compute_rmse(result, photo / 255))
    assert scores["psnr"] == pytest.approx(expected, abs=1e-3)


@pytest.fixture(scope="module")
def scene_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    for seed in range(10):
        for name, array in zip(("depth", "photos"), make_scene(seed), strict=True):
            save_image(directory / name / f"{seed}.png", array)
    return directory


def test_depth_network_outperforms_bicubic_and_matches_its_export(scene_directory, tmp_path):
    directories = {
        "memory__sharp": scene_directory / "depth",
        "memory__guide": scene_directory / "photos",
    }
    scores = train_network(
        "upsample", tmp_path, steps=250, crop=6, factor=4, tuning__steps=0, **directories
    )
    assert scores["rmse"] < 0.7 * scores["bicubic_rmse"]
    (depth, guide), model = make_scene(20), imagine_jax.load(tmp_path)
    inputs = {"values": downsample_image(depth, 4)[..., None], "guide": np.float32(guide / 255)}
    exported = jax.export.deserialize(bytearray(export(model, (16, 24))))
    np.testing.assert_allclose(exported.call(**inputs)["values"], model(**inputs)["values"], atol=2)
    wall = np.full((16, 24), 3000.0)
    wall[8, 8] = 3300
    result = model(values=wall, guide=inputs["guide"])["values"]
    assert result.max() <= 3601
    np.testing.assert_allclose(result[:, 48:], 3000, atol=1)
    with pytest.raises(InputError, match="learned depth"):
        model(values=downsample_image(guide), guide=guide / 255)


@pytest.fixture(scope="module")
def denoise_run(scene_directory, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("denoiser")
    overrides = {
        "memory__image": scene_directory / "photos",
        "model": "filter",
        "grey": True,
        "crop": 16,
    }
    overrides |= {"noise__least_levels": 20, "noise__most_levels": 20, "filter__examples": 24}
    return (
        workdir,
        overrides,
        parse_scores(train_recipe("denoise", workdir, steps=150, **overrides)),
    )


def test_learned_filter_outperforms_the_tuned_gaussian(denoise_run):
    workdir, _, scores = denoise_run
    assert scores["psnr"] > scores["gaussian_psnr"] > scores["noisy_psnr"] + 5
    assert imagine_jax.load(workdir).evaluate() == pytest.approx(scores, abs=1e-3)
    assert all(
        f'"col">{name}<' in (workdir / "report.html").read_text()
        for name in ("noisy", "gaussian", "model")
    )


def test_resumed_run_builds_lattices_once_and_equals_an_uninterrupted_run(
    denoise_run, tmp_path, monkeypatch
):
    workdir, overrides, _ = denoise_run
    assert train_recipe("denoise", tmp_path, steps=12, **overrides).exit_code == 0
    builds, build = [], restoration.precompute_lattices
    monkeypatch.setattr(
        restoration, "precompute_lattices", lambda *x: builds.append(1) or build(*x)
    )
    assert train_recipe("denoise", tmp_path, steps=150, **overrides).exit_code == 0
    assert_same_model(workdir, tmp_path)
    assert len(builds) == 1


def test_the_gaussian_is_used_until_the_network_is_better(denoise_run, tmp_path, monkeypatch):
    run, overrides = tmp_path / "run", denoise_run[1] | {"model": "network"}
    clean = cv2.cvtColor(make_scene(30)[1], cv2.COLOR_RGB2GRAY)
    noisy = np.uint8(np.random.default_rng(0).normal(clean, 20).clip(0, 255))

    def apply_run(name):
        photo = save_image(tmp_path / f"{name}.png", noisy)
        result = run_cli("apply", run, photo, f"--out={tmp_path / 'out'}")
        return load_image(tmp_path / "out" / photo.name), result.stderr

    scores = parse_scores(train_recipe("denoise", run, steps=20, **overrides))
    assert scores["psnr"] == scores["gaussian_psnr"]
    expected, _ = apply_run("tuned")
    assert compute_rmse(expected, clean) < 0.5 * compute_rmse(noisy, clean)

    result = train_recipe("denoise", run, steps=22, **overrides)
    assert "scores worse than the tuned Gaussian" in result.stderr
    assert parse_scores(result) == scores
    denoised, messages = apply_run("short")
    np.testing.assert_array_equal(denoised, expected)
    assert "using the tuned Gaussian, since at step 22" in messages

    def train_until_interrupted(*arguments, run_steps=loop.run_steps):
        signal.raise_signal(signal.SIGINT)
        return run_steps(*arguments)

    monkeypatch.setattr(loop, "run_steps", train_until_interrupted)
    assert train_recipe("denoise", run, steps=700, **overrides).exit_code == 130
    denoised, messages = apply_run("stopped")
    np.testing.assert_array_equal(denoised, expected)
    line = "unfinished, at step 24 of 700; using the tuned Gaussian"
    assert messages.count(line) == 1
    result = run_cli("evaluate", run)
    assert (parse_scores(result), result.stderr.count(line)) == (scores, 1)
    assert run_cli("export", run, f"--out={tmp_path / 'model.jax'}").stderr.count(line) == 1
    exported = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    corner = np.s_[:16, :16, None]
    denoised = 255 * exported.call(image=np.float32(noisy[corner] / 255))["image"]
    assert compute_rmse(denoised, clean[corner]) < 0.5 * compute_rmse(noisy[corner], clean[corner])


@pytest.mark.parametrize("shape", [(1, 1, 1), (37, 53, 3), (190, 200, 4)])
def test_denoising_preserves_shape_bit_depth_and_alpha(denoise_run, shape, tmp_path):
    clean = np.full(shape, 20000)
    clean[shape[0] // 2 :] = 45000
    noisy = np.uint16(np.random.default_rng(0).normal(clean, 5000).clip(1, 65535))
    cv2.imwrite(str(tmp_path / "a.png"), noisy)
    assert (
        run_cli("apply", denoise_run[0], tmp_path / "a.png", f"--out={tmp_path / 'out'}").exit_code
        == 0
    )
    result, inputs = load_image(tmp_path / "out" / "a.png"), load_image(tmp_path / "a.png")
    assert (result.shape, result.dtype) == (shape, np.uint16)
    np.testing.assert_array_equal(result[..., 3:], inputs[..., 3:])
    if shape[0] == 1:  # A pixel without neighbours keeps its value.
        np.testing.assert_allclose(result, inputs, atol=1)
    else:  # The input has an error of 5000, and any constant one of at least 12500.
        assert compute_rmse(result[..., :3], clean[..., :3]) < 2500


def test_denoise_evaluation_scores_the_visible_pixels_of_labelled_files(denoise_run, tmp_path):
    clean, model = make_scene(30)[1], imagine_jax.load(denoise_run[0])
    noisy = np.uint8(np.random.default_rng(0).normal(clean, 20).clip(0, 255))
    alpha = np.where(np.indices(clean.shape[:2])[1] < 40, 0, 255)
    paths = {"inputs": save_image(tmp_path / "noisy.png", noisy), "truth": tmp_path / "clean.png"}
    cv2.imwrite(str(paths["truth"]), np.uint16(257 * np.dstack([clean[..., ::-1], alpha])))
    scores, result = model.evaluate(**paths), model(image=noisy / 255)["image"]
    for name, image in {"psnr": result, "noisy_psnr": noisy / 255}.items():
        expected = -20 * np.log10(compute_rmse(image[:, 40:], clean[:, 40:] / 255))
        assert scores[name] == pytest.approx(expected, abs=1e-3)
    assert scores["gaussian_psnr"] > scores["noisy_psnr"]
    save_image(paths["truth"], clean[1:])
    with pytest.raises(InputError, match=r"clean\.png is 96x63"):
        model.evaluate(**paths)


def make_ellipsoid(seed):
    mesh = trimesh.creation.icosphere(3)
    return mesh.apply_scale(np.random.default_rng(seed).uniform(0.7, 1.3, 3))


@pytest.fixture(scope="module")
def mesh_workdir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("meshes")
    for seed, suffix in enumerate(["obj", "off", "ply"] * 2):
        make_ellipsoid(seed).export(directory / f"{seed}.{suffix}")
    overrides = {
        "memory__mesh": directory,
        "crop": 128,
        "noise__least_edges": 0.2,
        "tuning__steps": 0,
    }
    scores = train_network("denoise_mesh", directory / ".run", steps=200, **overrides)
    assert scores["vertex_error"] < 0.5 * scores["noisy_vertex_error"]
    return directory / ".run"


def test_mesh_denoising_reduces_the_error_and_preserves_faces(mesh_workdir, tmp_path):
    clean, model = make_ellipsoid(9), imagine_jax.load(mesh_workdir)
    noisy = trimesh.Trimesh(np.random.default_rng(0).normal(clean.vertices, 0.04), clean.faces)
    expected = model(mesh=noisy)["mesh"].vertices
    assert compute_rmse(expected, clean.vertices) < 0.5 * 0.04
    transformed = model(
        mesh=(
            1e3 * noisy.triangles.reshape(-1, 3) + 1e7,
            np.arange(noisy.faces.size).reshape(-1, 3),
        )
    )
    np.testing.assert_allclose(
        (transformed["mesh"].vertices - 1e7) / 1e3, expected[noisy.faces.ravel()], atol=1e-3
    )

    (tmp_path / "in").mkdir()
    for suffix in ("obj", "off", "ply"):
        noisy.export(tmp_path / "in" / f"é x.{suffix}")
    (tmp_path / "in" / "corrupt.ply").write_bytes(noisy.export(file_type="ply")[:999])
    for _ in range(2):
        command_result = run_cli(
            "apply", mesh_workdir, tmp_path / "in", f"--out={tmp_path / 'out'}"
        )
        assert (command_result.exit_code, len(command_result.errors)) == (1, 1)
        assert "corrupt.ply: truncated" in command_result.errors[0]
    for suffix in ("obj", "off", "ply"):
        result = trimesh.load(tmp_path / "out" / f"é x.{suffix}", process=False)
        np.testing.assert_array_equal(result.faces, clean.faces)
        np.testing.assert_allclose(result.vertices, expected, atol=1e-3)
    shutil.copy(tmp_path / "in" / "é x.off", tmp_path / "out")
    command_result = run_cli("apply", mesh_workdir, tmp_path / "in", f"--out={tmp_path / 'out'}")
    assert any(re.search("é x.off.*would overwrite", line) for line in command_result.errors)
    assert len({(tmp_path / name / "é x.off").read_bytes() for name in ("in", "out")}) == 1


@pytest.mark.parametrize("suffix", ["ply", "stl"])
def test_mesh_evaluation_compares_corresponding_vertices(mesh_workdir, suffix, tmp_path):
    clean, model = make_ellipsoid(9), imagine_jax.load(mesh_workdir)
    noisy = trimesh.Trimesh(np.random.default_rng(0).normal(clean.vertices, 0.04), clean.faces)
    paths = {"inputs": tmp_path / f"noisy.{suffix}", "truth": tmp_path / "clean.off"}
    noisy.export(paths["inputs"])
    clean.export(paths["truth"])
    scores, edge_length = model.evaluate(**paths), clean.edges_unique_length.mean()
    for name, mesh in {"": model(mesh=noisy)["mesh"], "noisy_": noisy}.items():
        expected = np.sqrt(3) * compute_rmse(mesh.vertices, clean.vertices) / edge_length
        assert scores[f"{name}vertex_error"] == pytest.approx(expected, rel=1e-3)
    shuffled_faces = np.random.default_rng(0).permutation(len(clean.vertices))[clean.faces[::-1]]
    for truth, message in [
        (trimesh.creation.box(), "do not correspond"),
        (trimesh.Trimesh(clean.vertices, shuffled_faces, process=False), "do not correspond"),
        (clean.copy().apply_scale(0.1), "same unit"),
    ]:
        truth.export(paths["truth"])
        with pytest.raises(InputError, match=f"noisy.{suffix}: .*{message}"):
            model.evaluate(**paths)
