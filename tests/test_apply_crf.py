"""The untrained `crf` on the command line, with label files in common encodings."""

import json
import re

import cv2
import numpy as np
import pytest
from conftest import extract_stored_run, read_example_commands, run_cli, save_image
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageDraw

from imagine_jax import bilateral
from imagine_jax.errors import InputError
from imagine_jax.io.labels.maps import read_labels
from imagine_jax.recipes import crf
from imagine_jax.recipes.crf import predictor
from imagine_jax.recipes.model import untrained

COLOURS = np.uint8([[200, 30, 30], [20, 160, 60], [0, 0, 0]])
TRUTH = np.tile(np.arange(41) >= 20, (30, 1)).astype(np.uint8)
# The boundary is shifted by three pixels, and one patch is unknown.
COARSE = np.tile(np.arange(41) >= 23, (30, 1)).astype(np.uint8)
COARSE[5:12, 14:28] = 2
IMAGE = np.uint8([[230, 220, 90], [40, 60, 120]])[TRUTH]


def save_palette_image(path, indices, palette, **options):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(np.uint8(palette).ravel().tolist())
    path.parent.mkdir(exist_ok=True)
    image.save(path, **options)
    return path


@pytest.fixture
def apply_crf(tmp_path):
    image_path = save_image(tmp_path / "photo.png", IMAGE)
    return lambda *flags: run_cli(
        "apply", "crf", image_path, f"--out={tmp_path / 'out'}", "--overwrite", *flags
    )


def read_outputs(tmp_path, stem="photo"):
    image = Image.open(tmp_path / "out" / f"{stem}.labels.png")
    image.load()
    return image, np.load(tmp_path / "out" / f"{stem}.probabilities.npy")


def test_documented_apply_commands_refine_the_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in ("photo.jpg", "photos/a.jpg"):
        save_image(tmp_path / path, IMAGE, quality=100, subsampling=0)
    save_palette_image(
        tmp_path / "rough.png", np.where(COARSE == 2, 255, COARSE), [*COLOURS] + [COLOURS[2]] * 253
    )
    (tmp_path / "scores").mkdir()
    np.save("scores/a.npy", bilateral.probabilities_from_labels(COARSE, 2, unknown=2))
    for command, stem in zip(read_example_commands("crf.md"), ("photo", "a"), strict=False):
        assert run_cli(*command).exit_code == 0
        assert_array_equal(Image.open(f"refined/{stem}.labels.png"), TRUTH)


def test_refined_labels_keep_the_input_palette(apply_crf, tmp_path):
    label_path = save_palette_image(tmp_path / "rough.png", COARSE, COLOURS)
    for _ in range(2):
        assert apply_crf(f"--labels={label_path}", "--config.unknown=black").exit_code == 0
    labels, probabilities = read_outputs(tmp_path)
    assert (labels.mode, labels.getpalette()) == ("P", COLOURS.ravel().tolist())
    assert_array_equal(labels, TRUTH)
    unrefined = bilateral.probabilities_from_labels(COARSE, 2, unknown=2)
    assert_allclose(probabilities, bilateral.dense_crf(unrefined, IMAGE), atol=1e-5)
    previous_outputs = (tmp_path / "out").rename(tmp_path / "previous")
    for name in ("labels", "probabilities"):
        assert apply_crf(f"--{name}={previous_outputs}").exit_code == 0
        assert_array_equal(read_outputs(tmp_path)[0], TRUTH)


@pytest.mark.parametrize(
    "values",
    [
        np.uint8([[0, 0, 0], [128, 0, 0], [224, 224, 192]]),
        np.uint8([[0, 0, 0, 255], [9, 200, 9, 255], [77, 1, 2, 0]]),
        np.uint8([0, 7, 255]),
        np.uint8([[0] * 3, [1] * 3, [255] * 3]),
        np.uint16([3, 4, 65535]),
    ],
    ids=["pascal", "transparent", "grey", "grey as colour", "16 bits"],
)
def test_refined_labels_keep_the_input_values(apply_crf, tmp_path, values):
    result = apply_crf(f"--labels={save_image(tmp_path / 'rough.png', values[COARSE])}")
    assert result.exit_code == 0
    assert re.search(
        "rough.png: unknown label value: (#e0e0c0|transparent|255|65535);", result.stderr
    )
    assert_array_equal(read_outputs(tmp_path)[0], values[TRUTH])


def test_a_white_class_survives_refinement(apply_crf, tmp_path):
    truth = np.tile(np.arange(41) // 14, (30, 1))
    save_image(
        tmp_path / "photo.png", np.uint8([[230, 220, 90], [40, 60, 120], [200, 20, 20]])[truth]
    )
    grey_values = np.uint8([0, 85, 255])
    flag = f"--labels={save_image(tmp_path / 'rough.png', grey_values[np.roll(truth, 1, axis=1)])}"
    (error,) = apply_crf(flag).errors
    assert "--config.unknown=none" in error
    assert "unknown label value: none" in apply_crf(flag, "--config.unknown=none").stderr
    assert_array_equal(read_outputs(tmp_path)[0], grey_values[truth])


def test_a_trained_crf_accepts_the_flags_that_its_error_suggests(tmp_path):
    workdir = extract_stored_run("crf", tmp_path)
    labels = save_image(tmp_path / "rough.png", np.uint8([0, 85, 255])[COARSE])
    command = "apply", workdir, save_image(tmp_path / "photo.png", IMAGE), f"--labels={labels}"
    command += f"--out={tmp_path / 'out'}", "--overwrite"
    (error,) = run_cli(*command).errors
    for flag, label_count in zip(re.findall(r"--config\S+", error), (3, 2), strict=True):
        assert run_cli(*command, flag).exit_code == 0
        assert read_outputs(tmp_path)[1].shape[-1] == label_count


def test_a_black_background_is_a_label(tmp_path):
    palette = np.zeros((256, 3))
    palette[1:3] = COLOURS[:2]
    assert_array_equal(
        read_labels(save_palette_image(tmp_path / "a.png", COARSE, palette))[0], COARSE
    )
    void_path = save_palette_image(tmp_path / "b.png", np.where(COARSE == 2, 255, COARSE), palette)
    assert_array_equal(read_labels(void_path)[0], np.where(COARSE == 2, -1, COARSE.astype(int)))
    for name, mask in {
        "bits.png": TRUTH > 0,
        "ones.png": TRUTH,
        "white.png": 255 * TRUTH,
        "red.png": COLOURS[[2, 0]][TRUTH],
        "noisy.jpg": 255 * TRUTH,
        "alpha.png": np.uint8([[5, 6, 7, 0], [255] * 4])[TRUTH],
    }.items():
        assert_array_equal(read_labels(save_image(tmp_path / name, mask))[0], TRUTH, name)


def draw_ellipse(mode, inside, outside):
    """Return an oversized image, whose edges become anti-aliased when it is downsampled."""
    image = Image.new(mode, (240, 200), outside)
    ImageDraw.Draw(image).ellipse((50, 40, 190, 150), inside)
    return image


@pytest.mark.parametrize(
    ("mode", "inside", "outside", "name"),
    [
        ("L", 255, 0, "a.png"),
        ("L", 255, 0, "a.jpg"),
        ("LA", (255, 255), (0, 0), "a.png"),
        ("RGBA", "black", (9, 9, 9, 0), "a.png"),
        ("RGB", "red", "black", "a.gif"),
        ("RGB", "red", "black", "a.bmp"),
    ],
)
@pytest.mark.parametrize("factor", [2, 4])
def test_a_soft_mask_has_two_labels(tmp_path, mode, inside, outside, name, factor):
    draw_ellipse(mode, inside, outside).reduce(factor).save(tmp_path / name)
    labels, legend = read_labels(tmp_path / name)
    coverage = np.asarray(draw_ellipse("L", 255, 0).reduce(factor)).astype(int)
    assert len(legend.values) == 2
    assert_array_equal(
        (labels != labels[0, 0])[abs(coverage - 128) > 40], coverage[abs(coverage - 128) > 40] > 128
    )


def test_labels_are_distinguished_from_anti_aliased_edges(tmp_path):
    patches, rng = np.zeros((60, 80), np.uint8), np.random.default_rng(0)
    for index, value in enumerate((1, 2, 200, 254, 255)):
        patches[5:12, 8 * index + 8 : 8 * index + 16] = value
    speckled = np.where(rng.random((60, 80)) < 0.2, rng.integers(21, size=(60, 80)), 7)
    for grey_values in (
        patches,
        np.uint8(speckled),
        rng.integers(21, size=(60, 80), dtype=np.uint8),
    ):
        labels, legend = read_labels(save_image(tmp_path / "a.png", grey_values), "none")
        assert_array_equal(legend.values[labels], grey_values)
    for mode, third_colour in (("L", 120), ("RGB", "blue")):
        image = draw_ellipse(mode, "white", "black")
        ImageDraw.Draw(image).ellipse((5, 5, 50, 50), third_colour)
        image.reduce(4).save(tmp_path / "three.png")
        with pytest.raises(InputError, match="hard edges"):
            read_labels(tmp_path / "three.png")


def test_a_reordered_palette_is_interpreted_by_colour(tmp_path):
    pascal = [[128, 0, 0], [0, 0, 0], [224, 224, 192]]
    assert_array_equal(
        read_labels(save_palette_image(tmp_path / "a.png", COARSE, pascal))[0] < 0, COARSE == 2
    )
    with pytest.raises(InputError, match="black could be"):
        read_labels(save_palette_image(tmp_path / "a.png", COARSE, COLOURS[[0, 2, 1]]))
    assert_array_equal(
        read_labels(save_image(tmp_path / "a.png", COARSE, transparency=2))[0] < 0, COARSE == 2
    )
    cv2.imwrite(tmp_path / "uint16.png", np.uint16(np.dstack([COARSE] * 3)))
    with pytest.raises(InputError, match="16-bit colours"):
        read_labels(tmp_path / "uint16.png")


def test_exif_orientation_is_applied_once_to_labels(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save_palette_image(tmp_path / "rotated.png", np.rot90(TRUTH), COLOURS, exif=exif)
    assert_array_equal(read_labels(path)[0], TRUTH)


@pytest.mark.parametrize(
    ("values", "choice"), [(np.uint8([0, 255, 128]), "128"), (COLOURS[[2, 0, 1]], "black")]
)
def test_the_error_for_an_ambiguous_value_names_the_flag(tmp_path, values, choice):
    path = save_image(tmp_path / "rough.png", values[COARSE])
    with pytest.raises(InputError, match=f"rough.png: .* or --config.unknown={choice}$"):
        read_labels(path)
    assert_array_equal(read_labels(path, choice)[0] < 0, (2 if choice == "128" else 0) == COARSE)
    assert_array_equal(np.unique(read_labels(path, "none")[0]), [0, 1, 2])


def test_probabilities_are_accepted_in_common_axis_orders(apply_crf, tmp_path):
    unrefined = np.float32(np.random.default_rng(0).dirichlet(np.ones(2), TRUTH.shape))
    channels_first = unrefined.transpose(2, 0, 1)
    expected = bilateral.dense_crf(unrefined, IMAGE)
    for array in (
        unrefined,
        np.float64(channels_first),
        channels_first[None],
        unrefined[..., 1],
        np.asfortranarray(unrefined),
    ):
        np.save(tmp_path / "p.npy", array)
        assert apply_crf(f"--probabilities={tmp_path / 'p.npy'}").exit_code == 0
        labels, probabilities = read_outputs(tmp_path)
        assert_allclose(probabilities, expected, atol=1e-3)
        assert_array_equal(labels, probabilities.argmax(axis=-1))
    assert labels.getpalette()[:15] == [0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0, 0, 0, 128]


def test_a_directory_may_mix_label_counts_and_an_invalid_file(tmp_path):
    rgba = np.dstack([IMAGE, 255 * (COARSE != 2)]).astype(np.uint8)
    for stem, image, labels in [
        ("one", IMAGE, 0 * COARSE),
        ("three", rgba, COARSE),
        ("small", IMAGE, COARSE[1:]),
    ]:
        save_image(tmp_path / "photos" / f"{stem}.png", image)
        save_image(tmp_path / "rough" / f"{stem}.png", labels)
    flags = f"--labels={tmp_path / 'rough'}", f"--out={tmp_path / 'out'}", "--config.confidence=0.8"
    result = run_cli("apply", "crf", tmp_path / "photos", *flags)
    assert (result.exit_code, len(result.errors)) == (1, 1)
    assert "41x30 but" in result.errors[0]
    assert_array_equal(read_outputs(tmp_path, "one")[1], np.ones((30, 41, 1)))
    labels, probabilities = read_outputs(tmp_path, "three")
    assert_array_equal(labels, np.where(COARSE == 2, 2, TRUTH))
    assert_allclose(probabilities[8, 20], [0.1, 0.1, 0.8], atol=1e-6)


def test_invalid_input_prints_one_error_and_writes_nothing(apply_crf, tmp_path, monkeypatch):
    label_path = save_image(tmp_path / "rough.png", 255 * TRUTH)
    noise = np.random.default_rng(0).integers(256, size=IMAGE.shape, dtype=np.uint8)
    (tmp_path / "truncated.png").write_bytes(label_path.read_bytes()[:-30])
    for name, array in {
        "logits": noise - 99.0,
        "transposed": IMAGE.swapaxes(0, 1) / 255,
        "many": np.zeros((30, 41, 256)),
        "objects": np.array([{}]),
    }.items():
        np.save(tmp_path / name, array)
    save_image(tmp_path / "noise.png", noise)
    monkeypatch.chdir(tmp_path)
    for flags, message in [
        ([], "exactly one of"),
        (["--labels=rough.png", "--probabilities=many.npy"], "exactly one of"),
        (["--labels=noise.png"], "different values"),
        (["--labels=truncated.png"], "truncated"),
        (["--probabilities=logits.npy"], "if they are logits"),
        (["--probabilities=transposed.npy"], "save (30, 41, labels)"),
        (["--probabilities=many.npy"], "limit of 255"),
        (["--probabilities=objects.npy"], "numpy.save"),
        (["--probabilities=rough.png"], "numpy.save"),
        (["--labels=rough.png", "--config.spatial.sigma_px=0"], "sigma_px is 0"),
        (["--labels=rough.png", "--config.unknown=what"], "give auto, none"),
        (["--labels=rough.png", "--config.iteration=2"], "did you mean --config.iterations"),
    ]:
        (error,) = apply_crf(*flags).errors
        assert message in error
    monkeypatch.setattr(predictor, "_MAX_VALUE_COUNT", 10_000)
    assert "over the limit" in apply_crf("--labels=rough.png").errors[0]
    assert not [*(tmp_path / "out").glob("photo*")]
    assert "imagine apply crf" in run_cli("train", "crf", "--workdir=run").errors[0]


def test_an_existing_user_array_is_not_overwritten(apply_crf, tmp_path):
    (tmp_path / "out").mkdir()
    np.save(tmp_path / "out" / "photo.probabilities.npy", np.ones(3))
    (error,) = apply_crf(f"--labels={save_image(tmp_path / 'rough.png', TRUTH)}").errors
    assert "would overwrite" in error


def test_the_densecrf_example_has_no_unknown_pixels_after_refinement(data_dir, tmp_path):
    directory = data_dir / "densecrf_examples"
    assert (
        run_cli(
            "apply",
            "crf",
            directory / "im1.png",
            f"--labels={directory / 'anno1.png'}",
            "--config.unknown=black",
            f"--out={tmp_path / 'out'}",
        ).exit_code
        == 0
    )
    initial, refined = (
        np.asarray(Image.open(directory / "anno1.png")),
        np.asarray(read_outputs(tmp_path, "im1")[0]),
    )
    assert_array_equal(np.unique(refined), [0, 1])
    assert 0.9 < np.mean((initial == refined)[initial < 2]) < 1


def test_an_untrained_crf_is_scored_on_label_files(tmp_path):
    # The input lacks the class 0, so its own numbering differs from the truth's.
    truth = TRUTH + 1
    truth[:2], truth[-1] = 0, 255
    paths = {
        "inputs": save_image(tmp_path / "photos/a.png", IMAGE).parent,
        "truth": save_image(tmp_path / "truth/a.png", truth).parent,
        "labels": save_image(tmp_path / "rough/a.png", np.uint8([1, 2, 255])[COARSE]).parent,
    }
    scores = untrained(crf.defaults()).evaluate(**paths)
    assert scores["accuracy"] == pytest.approx(27 / 29)
    assert scores["mean_iou"] == pytest.approx((0 + 27 / 29 + 27 / 29) / 3)
    # Three columns are wrong, in addition to the two rows of the class 0.
    assert scores["unaries_accuracy"] == pytest.approx(27 / 29 * 38 / 41, abs=0.01)
    assert scores["files"] == 1
    assert "gaussian_accuracy" not in scores

    foreground = np.float32(np.where(np.arange(41) >= 23, 0.7, 0.3) * np.ones((30, 1)))
    np.save(tmp_path / "a.npy", foreground)
    save_image(tmp_path / "truth/a.png", 255 * TRUTH)
    command = "evaluate", "crf", f"--inputs={paths['inputs']}", f"--truth={paths['truth']}"
    result = run_cli(*command, f"--probabilities={tmp_path / 'a.npy'}", "--json")
    scores = json.loads(result.stdout)
    assert (scores["accuracy"], scores["unaries_accuracy"]) == pytest.approx((1, 38 / 41))

    save_image(tmp_path / "rough/a.png", np.uint8([0, 7])[TRUTH])
    result = run_cli(*command, f"--labels={paths['labels']}", "--config.unknown=none")
    assert "a.png has a label that is in no truth file" in result.stderr
