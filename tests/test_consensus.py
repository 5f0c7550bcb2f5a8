"""The `consensus` recipe, as users run it."""

import contextlib
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import (
    ROOT,
    load_image,
    parse_scores,
    read_code_blocks,
    read_directory,
    run_cli,
    save_image,
)

import imagine_jax
from imagine_jax import messages
from imagine_jax.data.probabilistic import faces
from imagine_jax.errors import InputError
from imagine_jax.io.points import read_points
from imagine_jax.messages.calibration import check_elbo_increases
from imagine_jax.messages.models import face
from imagine_jax.recipes.consensus import training

# Training, calibration and testing use equal problem counts, so each program compiles once.
QUICK_FLAGS = "--config.steps=5", "--config.forest.trees=2", "--config.test.problems=500"
ANGLES = [(a, e) for a in (-40, -15, 0, 15, 40) for e in (-25, 0, 30)]


def train_consensus(target, workdir, *extra_flags):
    return run_cli("train", target, f"--workdir={workdir}", *QUICK_FLAGS, *extra_flags)


def run_documented_command(line_index, directory, *extra_flags):
    """Run the documented command at `line_index` in `directory`."""
    with contextlib.chdir(directory):
        return run_cli(
            *shlex.split(read_code_blocks("consensus.md", "sh")[0].splitlines()[line_index])[1:],
            *extra_flags,
        )


def render_dome(seed, azimuth, elevation):
    """Return a dome's image, reflectance and normals. A positive `azimuth` lights the left."""
    up, right = np.meshgrid(np.linspace(0.5, -0.5, 16), np.linspace(-0.5, 0.5, 14), indexing="ij")
    normals = np.dstack([right, up, np.sqrt(1 - right**2 - up**2)])
    reflectance = np.random.default_rng(seed).uniform(0.5, 0.8, up.shape)
    a, e = np.radians([azimuth, elevation])
    light = [-np.sin(a) * np.cos(e), np.sin(e), np.cos(a) * np.cos(e)]
    return reflectance * np.maximum(normals @ light, 0), reflectance, normals


@pytest.fixture(scope="module")
def face_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("faces")
    for person in range(10):
        for azimuth, elevation in [*ANGLES, (110, 0)]:
            pixels = np.rint(255 * render_dome(person, azimuth, elevation)[0]).astype(np.uint8)
            save_image(
                directory / "people" / f"é {person}" / f"A{azimuth:+04}E{elevation:+03}.PNG", pixels
            )
    save_image(directory / "people" / "é 0" / "ambient.png", pixels)
    for path in (directory / "people" / "é 1").iterdir():
        save_image(path, np.kron(load_image(path), np.ones((2, 2, 3), np.uint8)))
    flags = "--config.size=16", "--config.forest.rows=9000"
    result = run_documented_command(0, directory, *QUICK_FLAGS, *flags)
    assert "150 of 161" in result.stderr
    return directory, parse_scores(result)


@pytest.fixture(scope="module")
def circle_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("circles")
    return directory / "circles", parse_scores(run_documented_command(2, directory, *QUICK_FLAGS))


def test_consensus_outperforms_plain_vmp_on_circles(circle_run):
    directory, scores = circle_run
    assert scores["centre_error"] < min(0.04, scores["plain_centre_error"] / 10)
    assert 0.85 < scores["centre_coverage"] < 0.95
    assert scores["centroid_centre_error"] < 0.05
    assert "consensus_kept" in (directory / "report.html").read_text()


def test_the_documented_commands_run_on_new_files(circle_run, face_run):
    directory, scores = circle_run
    np.savetxt(directory.parent / "points.csv", np.load(directory / "example.npy"), delimiter=",")
    assert run_documented_command(3, directory.parent).exit_code == 0
    assert json.loads(run_documented_command(4, directory.parent).stdout) == pytest.approx(
        scores, abs=1e-4
    )
    shutil.copy(face_run[0] / "people" / "é 9" / "A+015E+00.PNG", face_run[0] / "portrait.png")
    assert run_documented_command(1, face_run[0]).exit_code == 0


def test_setting_a_models_default_explicitly_is_the_same_run(circle_run, tmp_path):
    run = shutil.copytree(circle_run[0], tmp_path / "run")
    config = ROOT / "configs" / "consensus_circle.py"
    result = train_consensus(config, run, "--config.sigma=0.05", "--config.forest.leaf=20")
    assert (parse_scores(result), "Fitting" in result.stderr) == (circle_run[1], False)
    assert "different run" in train_consensus(config, run, "--config.sigma=0.06").errors[0]


def test_circles_are_fitted_to_files_of_points(circle_run, tmp_path):
    angles = np.linspace(0, 5, 13)
    points = np.c_[np.cos(angles), np.sin(angles)] * 1.3 + [0.5, -2]
    np.savetxt(tmp_path / "a.csv", points, header="x y")
    np.savetxt(tmp_path / "pixels.csv", 100 * points, delimiter=",")
    np.save(tmp_path / "two.npy", points[:2])
    np.save(tmp_path / "wedge.npy", np.c_[np.cos(angles / 4), np.sin(angles / 4)])
    result = run_cli("apply", circle_run[0], tmp_path, f"--out={tmp_path / 'out'}")
    assert result.exit_code == 1
    assert "--config.circle" in result.errors[0]
    assert "three different" in result.errors[1]
    assert "at least half" in result.errors[2]
    summary = json.loads((tmp_path / "out" / "a.summary.json").read_text())
    np.testing.assert_allclose([*summary["centre"], summary["radius"]], [0.5, -2, 1.3], atol=0.01)
    directions = np.load(tmp_path / "out" / "a.beliefs.npz")["direction"]
    np.testing.assert_allclose(directions, np.c_[np.cos(angles), np.sin(angles)], atol=0.01)
    with pytest.raises(InputError, match="takes points"):
        imagine_jax.load(circle_run[0])(image=np.zeros((4, 4)))


def test_labelled_points_are_scored_together_with_the_baselines(circle_run, tmp_path):
    model, errors, angles = imagine_jax.load(circle_run[0]), [], np.linspace(0, 5, 13)
    directions = np.c_[np.cos(angles), np.sin(angles)]
    inputs, truth = tmp_path / "inputs", tmp_path / "truth"
    for directory in (inputs, truth):
        directory.mkdir()
    for stem, centre in {"a": [0.5, -2], "b": [1, 1]}.items():
        np.save(inputs / f"{stem}.npy", points := 1.3 * directions + centre)
        np.savez(truth / f"{stem}.npz", centre=centre, radius=[1.2], direction=directions)
        errors.append(np.linalg.norm(model(points=points)["centre"] - centre))
    command = "evaluate", circle_run[0], f"--inputs={inputs}", f"--truth={truth}", "--json"
    scores = json.loads(run_cli(*command).stdout)
    assert scores["centre_error"] == pytest.approx(np.mean(errors), abs=1e-6)
    assert (scores["radius_error"], scores["files"]) == (pytest.approx(0.1, abs=0.01), 2)
    assert scores["direction_error"] < 0.01
    assert scores["plain_centre_error"] > 10 * scores["centre_error"]
    assert scores["predictor_radius_error"] == pytest.approx(0.2)  # The prior's mean is 1.

    np.savez(truth / "b.npz", centre=centre)
    assert "b.npz has the arrays ['centre'], but" in run_cli(*command).errors[0]


@pytest.mark.parametrize(
    "text",
    [
        "1.5,2\n3,-4",
        "\ufeffX, Y\r\n\r\n1.5, 2\r\n3, -4\r\n,\r\n",
        "x;y\r1,5;2\r3;-4",
        ',y,x\n0,"2","1.5"\n1,-4,3\n',
        "east\tnorth\n1.5\t2\t\n3\t-4e0\t\n",
        "# x y\n 1.5  2 \n3 -4\n",
        "# measured today, twice\n# y x\n2,1.5\n-4,3\n",
        "# x, then y, in mm\n1.5 2\n3 -4\n",
        ",0,1\n0,1.5,2\n1,3,-4\n",
    ],
)
def test_point_tables_are_read_in_common_dialects(text, tmp_path):
    (tmp_path / "p.csv").write_bytes(text.encode())
    np.testing.assert_array_equal(read_points(tmp_path / "p.csv"), [[1.5, 2], [3, -4]])


@pytest.mark.parametrize(
    ("text", "cause"),
    [("0,1\n1.5,2", "header or a point"), ("1,2,3", "line 1"), ("x,y\n1,2\n3,", "line 3")],
)
def test_ambiguous_point_tables_are_rejected(text, cause, tmp_path):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_points(tmp_path / "p.csv")


def test_consensus_locates_a_square(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_CALIBRATION_PROBLEMS", 150)
    flags = "--config.test.iterations=1", "--config.iterations=8", "--config.test.problems=150"
    scores = parse_scores(train_consensus("consensus", tmp_path, "--config.model=square", *flags))
    assert scores["within_pixel_share"] > 0.95 > scores["plain_within_pixel_share"]
    model, image = imagine_jax.load(tmp_path), np.zeros((16, 16, 3), np.float32)
    for value in (0, 1):
        assert all(np.isfinite(x).all() for x in model(image=image + value).values())
    image[3:9, 6:12] = 0.9, 0.5, 0.1
    beliefs = model(image=image)
    np.testing.assert_allclose(beliefs["centre"], [8.5, 5.5], atol=0.3)
    np.testing.assert_array_equal(beliefs["inside"] > 0.5, image[..., 0] > 0)
    with pytest.raises(InputError, match="train at this size"):
        model(image=image[1:])


def test_faces_are_learned_from_a_directory(face_run):
    _, scores = face_run
    assert scores["light_error_degrees"] < 4
    assert scores["reflectance_rmse"] < 0.06
    assert scores["recognition"] == 1


def test_apply_writes_the_maps_and_summary_of_a_face(face_run, tmp_path):
    image, reflectance, normals = render_dome(99, 30, 20)
    pixels = np.rint(65535 * image).astype(np.uint16)
    save_image(tmp_path / "in" / "new.png", pixels)
    large = np.kron(pixels >> 8, np.ones((3, 3))).astype(np.uint8)
    alpha = np.where(np.indices(large.shape)[0] < 6, 0, 255).astype(np.uint8)
    save_image(tmp_path / "in" / "large.png", np.dstack([large, large, large, alpha]))
    for name, value in {"black": 0, "white": 255}.items():
        save_image(tmp_path / "in" / f"{name}.png", np.full((1, 1), value, np.uint8))
    command = "apply", face_run[0] / "faces", tmp_path / "in", f"--out={tmp_path / 'out'}"
    assert run_cli(*command).exit_code == 0
    before = read_directory(out := tmp_path / "out")
    assert len([path for path in before if path.parent == out]) == 4 * 8
    for name in ("new", "large"):
        summary = json.loads((out / f"{name}.summary.json").read_text())
        np.testing.assert_allclose([summary["azimuth"], summary["elevation"]], [30, 20], atol=7)
        assert 0.3 < summary["azimuth_deviation"] < 10
    assert (
        np.abs(load_image(out / "new.reflectance.png")[..., 0] / 65535 - reflectance).mean() < 0.05
    )
    assert np.abs(load_image(out / "new.normals.png") / 65535 * 2 - 1 - normals).mean() < 0.05
    np.testing.assert_array_equal(load_image(out / "large.shading_deviation.png")[..., -1], alpha)
    for name in ("black", "white"):
        assert all(np.isfinite(x).all() for x in np.load(out / f"{name}.beliefs.npz").values())

    outputs = imagine_jax.load(face_run[0] / "faces")(image=np.float32(large / 255))
    assert outputs["normals"].shape == (48, 42, 3)
    assert np.abs(outputs["reflectance"] * outputs["shading"] - large / 255).mean() < 0.05
    assert run_cli(*command).exit_code == 0
    assert read_directory(out) == before
    (out / "new.summary.json").write_text("{}")
    assert "would overwrite" in run_cli(*command).errors[0]


def test_a_reference_is_estimated_without_its_image():
    images = np.float32([render_dome(0, *angles)[0] for angles in ANGLES])
    images[3] = 1
    person = faces.Person(images, face.compute_light_vector(*np.transpose(ANGLES)))
    truth = faces.build_face_problems([person]).truth
    np.testing.assert_allclose(
        truth["reflectance"][3, 4:12, 4:10], render_dome(0, 0, 0)[1][4:12, 4:10], atol=1e-4
    )
    np.testing.assert_allclose(
        truth["normals"][3, 4:12, 4:10], render_dome(0, 0, 0)[2][4:12, 4:10], atol=1e-4
    )


def test_invalid_data_and_config_values_are_rejected(face_run, tmp_path):
    directory = shutil.copytree(face_run[0] / "people", tmp_path / "people")
    for path in (directory / "é 3").glob("*E[+-][23]*"):
        path.unlink()
    for flags, cause in {
        (): "give either",
        (f"--config.inputs={directory}",): "é 3 has too few lights",
        (f"--config.inputs={directory / 'é 0'}",): "shows 1 people",
        ("--config.model=circle", "--config.source=labels"): "choose from: auto, samples, beliefs",
        ("--config.model=square", "--config.steps=1000000"): "fit in memory",
        ("--config.model=circle", "--config.circle.x=5e5"): "subtract an origin",
        ("--config.circle.radius=5",): "circle does not apply",
    }.items():
        (error,) = train_consensus("consensus", tmp_path / "run", *flags).errors
        assert cause in error


def test_the_documented_custom_model_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code, functions), (commands,) = (
        read_code_blocks("messages.md", "python"),
        read_code_blocks("messages.md", "sh"),
    )
    Path("ink.py").write_text(code)
    train, apply, evaluate = (shlex.split(line)[1:] for line in commands.splitlines())
    scores = parse_scores(run_cli(*train, *QUICK_FLAGS))
    assert scores["paper_error"] < scores["plain_paper_error"] / 2
    assert scores["inked_error"] < scores["plain_inked_error"] / 2
    assert run_cli(*apply).exit_code == 0
    assert np.load("beliefs/example.beliefs.npz")["inked"].shape == (12, 12, 1)
    assert parse_scores(run_cli(*evaluate)) == scores
    assert "add --config" in run_cli(*evaluate[:2]).errors[0]
    Path("ink.py").write_text(code.replace("0.95", "0.9"))
    assert "contexts is not what" in run_cli(*evaluate).errors[0]
    exec(code + functions, namespace := {})
    assert namespace["error"] < 0.01


def test_a_model_whose_sweeps_diverge_is_rejected():
    def log_likelihood(q, x):
        return -((x.sum() - q["w"].mean.sum()) ** 2 + q["w"].variance.sum()) * 50

    layers = [messages.Layer({"w": messages.Gaussian.of(np.zeros(3), 1)})]
    model = messages.Layered(
        layers, messages.Variational(log_likelihood), lambda _, x: x["w"][None]
    )
    with pytest.raises(InputError, match="one VectorGaussian"):
        check_elbo_increases(model)


def test_yale_is_split_by_person(data_dir):
    config = {"inputs": "", "data_dir": str(data_dir), "validate": False}
    train, held_out = faces.read_people(config, (96, 84))
    assert (len(train), [len(x.lights) for x in held_out]) == (20, [45] * 12)
    normals = faces.estimate_surfaces(train).normals.mean(axis=0)
    assert normals[:, :10, 0].mean() < -0.3 < 0.3 < normals[:, -10:, 0].mean()
