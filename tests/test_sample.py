"""The paper's scenes, and the `sample` recipe."""

import csv
import json
import runpy
import shlex
import shutil
from pathlib import Path

import cv2
import jax
import numpy as np
import numpy_scenes
import pytest
import trimesh
import xarray
from conftest import (
    ROOT,
    load_image,
    parse_scores,
    read_code_blocks,
    read_directory,
    run_cli,
    save_image,
)
from scipy.spatial.transform import Rotation

import imagine_jax
from imagine_jax.errors import InputError
from imagine_jax.evaluation.probabilistic.posterior import count_visited_modes
from imagine_jax.renderers.depth import render_depth_image
from imagine_jax.sampling.scenes import body, room, shapes, tiles

QUICK_FLAGS = "--config.steps=4", "--config.sampler.chains=3", "--config.test.report_images=1"
SHORT_CHAIN_FLAGS = *QUICK_FLAGS, "--config.sampler.draws=20", "--config.sampler.doublings=0"
METROPOLIS_FLAGS = *SHORT_CHAIN_FLAGS, "--config.height=20", "--config.sampler.name=metropolis"


def sample_scenes(scene, count):
    @jax.jit
    def sample_and_render():
        positions = jax.vmap(scene.prior.sample)(jax.random.split(jax.random.key(0), count))
        return positions, jax.vmap(scene.image)(positions)

    return jax.device_get(sample_and_render())


@pytest.mark.parametrize(
    ("module", "reference"), [(room, numpy_scenes.render_rooms), (tiles, numpy_scenes.render_tiles)]
)
def test_a_renderer_matches_numpy(module, reference):
    positions, images = sample_scenes(module.scene(40), 8)
    np.testing.assert_allclose(np.moveaxis(images, -1, 1), reference(positions, 40), atol=2e-5)


def test_24_poses_render_the_same_image_of_the_room():
    scene, rotations = room.scene(20), Rotation.create_group("O")
    (pose,), (image,) = sample_scenes(scene, 1)
    angles = (rotations * Rotation.from_euler("ZYX", pose[3:])).as_euler("ZYX")
    poses = np.float32(np.c_[rotations.apply(pose[:3].copy()), angles])
    np.testing.assert_allclose(jax.jit(jax.vmap(scene.image))(poses), [image] * 24, atol=1e-5)
    assert [count_visited_modes(pose, x[None]) for x in (poses, poses[[0, 5, 5]])] == [24, 2]


def test_a_tiles_features_are_its_rectangle():
    parameters = {name: np.float32([9, 9, 0]) for name in tiles.NAMES} | {
        "blue": np.float32([0.6, -0.4, 0])
    }
    parameters |= {f"{name}_angle": np.float32(0.3) for name in tiles.NAMES}
    features = np.array(
        jax.jit(lambda p: tiles.compute_rectangle_features(tiles.render(p)))(parameters)
    )
    np.testing.assert_allclose(
        features[2], [0.3, -0.2, 0.76, np.cos(1.2) / 8, np.sin(1.2) / 8], atol=0.04
    )
    assert not np.delete(features, 2, axis=0).any()


def test_depth_images_of_occluding_and_cropped_spheres_match_the_closed_form():
    spheres, unit_mesh = (
        np.array([[18.3, 20.6, 40, 14], [26.2, 41.4, 20, 12]]),
        trimesh.creation.icosphere(3),
    )
    points = np.float32(
        [sphere[:3] + sphere[3] * unit_mesh.vertices * [1, 1, -1] for sphere in spheres]
    )
    triangles = np.vstack([unit_mesh.faces, unit_mesh.faces + len(unit_mesh.vertices)])
    render = jax.jit(
        lambda x: render_depth_image(x.reshape(-1, 3), triangles, (36, 48), 60.0, 2500)
    )
    pixels = np.indices((36, 48))[..., None]
    distances = np.linalg.norm(pixels - spheres.T[:2, None, None], axis=0)
    height = np.sqrt(np.maximum(spheres[:, 3] ** 2 - distances**2, 0))
    expected = np.where(height > 0, spheres[:, 2] - height, 60).min(axis=-1)
    is_off_edge = (np.abs(distances - spheres[:, 3]) > 0.8).all(axis=-1)
    np.testing.assert_allclose(
        np.asarray(render(points))[is_off_edge], expected[is_off_edge], atol=0.3
    )
    assert 0 < np.abs(render(points + np.float32([1e-3, 0, 0])) - render(points)).max() < 0.3


@pytest.fixture(scope="module")
def space(data_dir):
    return shapes.build_shape_space(np.load(data_dir / "meshes" / "body" / "makehuman.npz"))


def test_bodies_render_without_gaps_and_have_plausible_measurements(space):
    scene = body.scene(space, (215, 130))
    positions, images = sample_scenes(scene, 5)
    expected = numpy_scenes.build_body_renderer(space, (215, 130))(positions)[:, 0]
    assert np.mean(np.abs(images[..., 0] - expected) > 1e-3) < 1e-4
    for shape, image in zip(positions, images, strict=True):
        rows, columns, depths = body.project_points(
            body.apply_shape(space.vertices, shape), (215, 130)
        ).T
        pixels = np.rint([rows, columns]).astype(int)[:, (columns > 0) & (columns < 129)]
        nearest = cv2.erode(image, np.ones((3, 3)))[*pixels]
        assert np.mean(nearest < depths[(columns > 0) & (columns < 129)] + 0.03) > 0.97
    measurements = jax.jit(scene.derived)({"shape": np.zeros(7, np.float32)})
    assert measurements["height"] == pytest.approx(np.ptp(space.vertices[0, :, 1]), abs=1e-4)
    mesh = trimesh.Trimesh(space.vertices[0], space.triangles)
    section = trimesh.intersections.mesh_plane(mesh, [0, 1, 0], space.tapes["waist"][0, 0])[
        ..., ::2
    ]
    hull = cv2.convexHull(np.float32(section[np.abs(section[..., 0]) < 0.25]))
    assert measurements["waist"] == pytest.approx(cv2.arcLength(hull, closed=True), rel=1e-3)
    order = ["wrist", "ankle", "upper_arm", "calf", "thigh", "waist", "hips", "height"]
    assert sorted(order, key=measurements.get) == order


def test_a_half_hidden_body_is_measured_from_a_depth_file(data_dir, tmp_path):
    flags = "--config.height=64", "--config.hidden.top=0.6", "--config.hidden.bottom=1"
    run, config = tmp_path / "run", ROOT / "configs" / "sample_body.py"
    extra_flags = (
        f"--config.data_dir={data_dir}",
        "--config.steps=1",
        "--config.sampler.name=informed",
    )
    scores = parse_scores(
        run_cli("train", config, f"--workdir={run}", *flags, *SHORT_CHAIN_FLAGS, *extra_flags)
    )
    assert 0 < scores["vertex_error_mm"] < 80
    assert scores["prior_vertex_error_mm"] > 0
    millimetres = load_image(run / "example.png")
    assert abs(np.median(millimetres[:38]) - 2800) < 20
    save_image(tmp_path / "coarse.png", np.uint8(millimetres >> 4))
    result = run_cli(
        "apply", run, run / "example.png", tmp_path / "coarse.png", f"--out={tmp_path}/out"
    )
    assert "16-bit millimetres" in result.errors[0]
    trace = xarray.load_datatree(tmp_path / "out" / "example.samples.nc")
    assert np.isnan(trace["observed_data/image"][38:]).all()
    assert 1.2 < trace["posterior/height"].mean() < 2.2
    assert trace["constant_data/vertex_deviation"].shape == (13380,)


@pytest.mark.usefixtures("optimised")
def test_the_documented_sampler_finds_every_mode_of_the_room():
    namespace = {}
    for code in read_code_blocks("sampling.md", "python"):
        exec(code, namespace)
    assert not namespace["diagnostics"].problems
    assert count_visited_modes(np.asarray(namespace["truth"]), namespace["draws"].position) == 24
    assert np.isfinite(namespace["state"].logdensity)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_documented_custom_renderer_runs(tmp_path, monkeypatch):
    import arviz

    monkeypatch.chdir(tmp_path)
    (code,), (_, commands) = (
        read_code_blocks("sample.md", "python"),
        read_code_blocks("sample.md", "sh"),
    )
    Path("stars.py").write_text(code)
    stars = {"place": np.float32([[8, 9], [11, 13]]), "light": np.float32([0.4, 0.25])}
    sky = np.random.default_rng(0).normal(runpy.run_path("stars.py")["render"](stars), 0.02)
    save_image(tmp_path / "sky.png", np.uint8(np.round(255 * sky.clip(0, 1))))
    train, apply, evaluate = (shlex.split(line)[1:] for line in commands.splitlines())
    assert "refined" in run_cli(*train, *QUICK_FLAGS, "--config.test.images=4").stderr
    result = run_cli(*apply)
    assert (result.exit_code, "sky.png: Converged" in result.stderr) == (0, True)

    trace = arviz.from_netcdf("posterior/sky.samples.nc")
    assert float((trace.posterior["place"][..., 0, 1] < 11).mean()) == pytest.approx(0.5, abs=0.06)
    assert arviz.rhat(trace)["separation"] < 1.02
    rows = {
        row["quantity"]: row
        for row in csv.DictReader(Path("posterior/sky.intervals.csv").read_text().splitlines())
    }
    assert (
        abs(float(rows["separation"]["mean"]) - 5)
        < 3 * float(rows["separation"]["deviation"])
        < 0.3
    )
    assert load_image(Path("posterior/sky.plots.png"))[0, 0].argmax() == 1  # Green.
    assert json.loads(run_cli(*evaluate, "--json").stdout)["interval_coverage"] >= 0.5

    assert "--config=FILE.py" in run_cli("evaluate", "run").errors[0]
    Path("stars.py").write_text(code.replace("return jnp.sum(", "return -jnp.sum("))
    assert "render is not what this model was trained with" in run_cli(*apply).errors[0]
    for old, new, text in [
        ("axis=0", "axis=5", "render fails"),
        ('"separation"', '"light"', "is taken"),
    ]:
        Path("stars.py").write_text(code.replace(old, new))
        assert text in run_cli("train", "stars.py", "--workdir=new").errors[0]


def train_room(workdir, *extra_flags):
    return run_cli("train", "sample", f"--workdir={workdir}", *METROPOLIS_FLAGS, *extra_flags)


@pytest.fixture(scope="module")
def room_workdir(tmp_path_factory):
    """The workdir of a room with short chains of plain Metropolis."""
    result = train_room(directory := tmp_path_factory.mktemp("room"))
    assert parse_scores(result)["all_modes_share"] == 0
    assert "1 of 1 images have NOT CONVERGED" in result.stderr
    return directory


def test_equivalent_files_produce_equal_traces_and_non_convergence_is_reported(
    room_workdir, tmp_path
):
    pixels = np.uint8(load_image(room_workdir / "example.png") >> 8).clip(1, 254)
    save_image(tmp_path / "in" / "grey $x_$ é.png", pixels)
    save_image(tmp_path / "in" / "sub" / "colour.TIF", np.dstack([pixels] * 3 + [pixels * 0 + 255]))
    save_image(tmp_path / "in" / "large.png", np.tile(pixels, (2, 1, 1)))
    save_image(tmp_path / "in" / "tinted.png", np.dstack([pixels, pixels, pixels // 2]))
    result = run_cli("apply", room_workdir, tmp_path / "in", f"--out={tmp_path / 'out'}")
    assert result.exit_code == 1
    assert "large.png: the image is 20x40, but the model simulates 20x20" in result.errors[0]
    assert "tinted.png: the image has 3 distinct channels" in result.errors[1]
    assert result.stderr.count("NOT CONVERGED") == 2
    first, second = map(xarray.load_datatree, (tmp_path / "out").rglob("*.nc"))
    assert first["posterior"].equals(second["posterior"])
    assert first.attrs["converged"] == 0
    assert load_image(tmp_path / "out" / "sub" / "colour.plots.png")[0, 0].argmax() == 0  # Red.

    model = imagine_jax.load(room_workdir)
    with pytest.warns(RuntimeWarning, match="NOT CONVERGED"):
        outputs = model(image=pixels / np.float32(255))
    assert (outputs["samples"].shape, outputs["converged"]) == ((3, 20, 6), False)
    np.testing.assert_array_equal(outputs["position"], first["posterior/position"])
    with pytest.raises(InputError, match="pass floats"):
        model(image=pixels)

    np.save(tmp_path / "in" / "sub" / "colour.npy", pixels / 255)
    arguments = (
        "apply",
        room_workdir,
        tmp_path / "in" / "sub" / "colour.npy",
        f"--out={tmp_path / 'out' / 'sub'}",
    )
    assert "--overwrite" in run_cli(*arguments).errors[0]  # These are the results of colour.TIF.
    assert run_cli(*arguments, "--seed=1", "--sampler=independent", "--overwrite").exit_code == 3
    assert (
        xarray.load_datatree(tmp_path / "out/sub/colour.samples.nc").attrs["sampler"]
        == "independent"
    )
    assert "no sampler 'hmc'" in run_cli(*arguments, "--sampler=hmc").errors[0]
    for name in ("colour.intervals.csv", "colour.samples.nc"):
        (tmp_path / "out" / "sub" / name).write_text("user data")
        assert name in run_cli(*arguments).errors[0]


def test_labelled_files_are_scored_together_with_the_prior(room_workdir, tmp_path):
    model, image_path = imagine_jax.load(room_workdir), room_workdir / "example.png"
    with pytest.warns(RuntimeWarning, match="NOT CONVERGED"):
        outputs = model(image=load_image(image_path) / np.float32(65535))
    mean_angles, position = outputs["angles"].mean(axis=(0, 1)), np.array([0.1, -0.2, 0.3])
    truth_path = tmp_path / "example.npz"
    np.savez(truth_path, position=position, angles=mean_angles + np.array([2 * np.pi + 0.1, 0, 0]))
    scores = model.evaluate(inputs=image_path, truth=truth_path)

    posterior_mean = outputs["position"].mean(axis=(0, 1))
    prior_mean = model.saved.arrays["positions"][:, :3].mean(axis=0)
    (rendering,) = numpy_scenes.render_rooms(
        np.r_[position, np.load(truth_path)["angles"]][None], 20
    )
    expected = {
        "position_error": np.linalg.norm(posterior_mean - position),
        "prior_position_error": np.linalg.norm(prior_mean - position),
        "angles_error": 0.1,
        "rmse": np.sqrt(np.mean((outputs["rendering"][..., 0] - rendering) ** 2)),
        "files": 1,
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-4)

    for arrays, message in [
        ({"location": position}, "save one or more of rotation, position, angles"),
        ({"position": position[:2]}, r"has shape \(2,\); save it as \(3,\)"),
        ({"position": position * np.nan}, "not all finite"),
    ]:
        np.savez(truth_path, **arrays)
        with pytest.raises(InputError, match=f"example.npz.*{message}"):
            model.evaluate(inputs=image_path, truth=truth_path)


def test_the_documented_commands_run(room_workdir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(room_workdir, "run")
    train, apply, evaluate = (
        shlex.split(x)[1:] for x in read_code_blocks("sample.md", "sh")[0].splitlines()
    )
    assert run_cli(*train, *METROPOLIS_FLAGS, "--config.test.images=1").exit_code == 0
    assert run_cli(*apply).exit_code == 3  # Not converged.
    assert json.loads(run_cli(*evaluate).stdout)["converged_share"] == 0


def test_training_again_reuses_the_proposal_or_is_rejected(room_workdir, workdir, tmp_path):
    run = shutil.copytree(room_workdir, tmp_path / "run")
    before = read_directory(run)
    for flag in ("height=24", "steps=3", "proposal.method=forest", "hidden.bottom=0.5"):
        assert "different run" in train_room(run, f"--config.{flag}").errors[0]
    assert read_directory(run) == before
    assert "different run" in train_room(shutil.copytree(workdir, tmp_path / "other")).errors[0]
    (run / "example.png").write_text("user data")
    result = train_room(run, "--config.test.images=2")
    assert (result.exit_code, "Simulating" in result.stderr) == (0, False)
    assert (run / "example.png").read_text() == "user data"
    first, second = (run_cli("evaluate", run, "--json", f"--seed={seed}") for seed in (0, 1))
    assert "for 2 images" in first.stderr
    assert json.loads(first.stdout)["rmse"] != json.loads(second.stdout)["rmse"]


@pytest.mark.parametrize(
    "flag", ["scene=cave", "sampler.chains=1", "proposal.method=net", "steps=99999999"]
)
def test_an_invalid_config_value_is_named(flag, tmp_path):
    (error,) = train_room(tmp_path / "run", f"--config.{flag}").errors
    assert f"--config.{flag.partition('=')[0]}" in error
    assert not (tmp_path / "run").exists()
