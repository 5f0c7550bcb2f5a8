"""The prompts of `layers`: their syntax, their files, and their path to the predictor."""

import io
import logging

import cv2
import numpy as np
import pytest
from conftest import load_image, make_image, read_code_blocks, run_cli, save_image
from PIL import Image
from skimage import data

from imagine_jax.errors import InputError
from imagine_jax.inference.predictor import Predictor
from imagine_jax.inference.value_inputs import parse_points, validate_points
from imagine_jax.io import codecs
from imagine_jax.recipes import layers
from imagine_jax.recipes.export import export
from imagine_jax.recipes.layers import predictor
from imagine_jax.recipes.layers.signature import validate_prompts
from imagine_jax.recipes.model import untrained

PHOTO = np.ascontiguousarray(data.astronaut()[::2, ::2])
GREEN, RED, WHITE, BLACK = (0, 255, 0), (255, 0, 0), (255, 255, 255), (0, 0, 0)
OBJECT_LINE, BACKGROUND_LINE = ((95, 90), (130, 130)), ((165, 20), (200, 100))


def draw_line(line, thickness=6):
    """Return the antialiased coverage of `line` in an image of the size of `PHOTO`."""
    coverage = np.zeros(PHOTO.shape[:2], np.uint8)
    return cv2.line(coverage, *line, 255, thickness, cv2.LINE_AA)[..., None] / 255


def paint_strokes(canvas, object_colour, background_colour, opacity=1.0, thickness=6):
    """Return `canvas`, a colour, an image or None for transparency, with a stroke of each kind."""
    pixels = np.zeros((*PHOTO.shape[:2], 4)) if canvas is None else np.zeros(PHOTO.shape) + canvas
    for line, colour in ((OBJECT_LINE, object_colour), (BACKGROUND_LINE, background_colour)):
        coverage = opacity * draw_line(line, thickness)
        if colour and canvas is None:
            pixels += np.dstack([(coverage > 0) * colour, 255 * coverage])
        elif colour:
            pixels += coverage * (colour - pixels)
    return np.uint8(pixels + 0.5)


def read_scribbles(path, photo=PHOTO):
    primary = codecs.PrimaryImage(path.with_name("photo.png"), np.float32(photo / 255))
    return codecs.SCRIBBLES.decode(path, primary).array


def assert_strokes_detected(labels, has_object=True, has_background=True, thickness=6):
    """Assert that `labels` covers most of each stroke, and nothing but that stroke's vicinity."""
    assert labels.dtype == np.int8
    for label, line, is_drawn in (
        (1, OBJECT_LINE, has_object),
        (-1, BACKGROUND_LINE, has_background),
    ):
        is_core, is_near = draw_line(line, thickness) > 0.9, draw_line(line, thickness + 6) > 0
        assert not (labels == label)[~(is_near[..., 0] & is_drawn)].any()
        assert not is_drawn or (labels == label)[is_core[..., 0]].mean() > 0.7


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize(
    ("canvas", "object_colour", "background_colour"),
    [
        (BLACK, WHITE, RED),
        (BLACK, WHITE, None),
        (BLACK, None, RED),
        (WHITE, GREEN, BLACK),
        (WHITE, (34, 177, 76), (237, 28, 36)),
        (WHITE, (0, 128, 0), (136, 0, 21)),
        (128, WHITE, BLACK),
        (PHOTO, GREEN, RED),
        (PHOTO, (34, 177, 76), BLACK),
        (PHOTO, GREEN, None),
    ],
)
def test_strokes_are_detected_on_an_opaque_canvas(
    tmp_path, suffix, canvas, object_colour, background_colour
):
    pixels = paint_strokes(canvas, object_colour, background_colour)
    labels = read_scribbles(save_image(tmp_path / f"a.{suffix}", pixels))
    assert_strokes_detected(labels, bool(object_colour), bool(background_colour))


@pytest.mark.parametrize("colours", [(WHITE, BLACK), (GREEN, RED)])
@pytest.mark.parametrize("opacity", [1.0, 0.3])
def test_strokes_are_detected_on_a_transparent_layer(tmp_path, colours, opacity):
    pixels = paint_strokes(None, *colours, opacity)
    assert_strokes_detected(read_scribbles(save_image(tmp_path / "a.png", pixels)))


def test_thin_and_translucent_strokes_are_detected_on_a_recompressed_or_grey_photo(tmp_path):
    Image.fromarray(PHOTO).save(buffer := io.BytesIO(), "JPEG", quality=60)
    pixels = paint_strokes(np.asarray(Image.open(buffer)), GREEN, RED, thickness=2)
    assert_strokes_detected(read_scribbles(save_image(tmp_path / "a.jpg", pixels)), thickness=2)
    grey = PHOTO[..., 1:2]
    pixels = paint_strokes(grey, GREEN, RED, opacity=0.6)
    assert_strokes_detected(read_scribbles(save_image(tmp_path / "b.png", pixels), grey))


def test_the_grey_of_a_trimap_is_unmarked(tmp_path):
    expected = np.full(PHOTO.shape[:2], -1)
    expected[80:180, 80:180], expected[100:160, 100:160] = 0, 1
    trimap = np.uint8(np.choose(expected + 1, [0, 128, 255]))
    np.testing.assert_array_equal(read_scribbles(save_image(tmp_path / "a.png", trimap)), expected)


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (paint_strokes(WHITE, BLACK, None), "all strokes are black"),
        (paint_strokes(None, BLACK, None), "all strokes are black"),
        (paint_strokes(BLACK, GREEN, (0, 0, 255)), r"RGB colour \(0, 0, 255\); paint the object"),
        (paint_strokes(PHOTO, (0, 162, 232), RED), "RGB colour"),
        (paint_strokes(None, (255, 255, 0), None, thickness=1), "RGB colour"),
        (paint_strokes(PHOTO[::-1], GREEN, RED), "neither a plain layer nor a copy of the photo"),
        (paint_strokes(BLACK, GREEN, RED)[:100], "photo.png is 256x256 but .* is 256x100"),
    ],
)
def test_ambiguous_scribbles_are_rejected(tmp_path, pixels, message):
    with pytest.raises(InputError, match=message):
        read_scribbles(save_image(tmp_path / "a.png", pixels))


def test_a_file_without_strokes_on_the_object_is_reported(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("imagine_jax"), "propagate", True)
    with caplog.at_level(logging.INFO, "imagine_jax"):
        assert not read_scribbles(save_image(tmp_path / "a.jpg", PHOTO)).any()
        read_scribbles(save_image(tmp_path / "b.png", paint_strokes(WHITE, None, RED)))
    assert "a.jpg: it has no strokes" in caplog.text
    assert "b.png: all strokes mark the background" in caplog.text


def test_points_have_one_canonical_form():
    expected = [(1, 2, True), (3, 4, False), (5, 6, True)]
    assert parse_points(["1,2", " 3, 4, OUT", "5,6,in"]) == expected
    assert validate_points([(1, 2), [3.0, 4, False], np.array([5, 6, 1]), (1, 2)]) == expected
    assert validate_points(np.array(expected)) == expected
    assert validate_points((1, 2)) == expected[:1]
    for text in ("1", "1,2,3,4", "1.5,2", "1,2,inside", ""):
        with pytest.raises(InputError, match=r"--points is .*repeat the flag"):
            parse_points([text])


def make_scribbles(label):
    scribbles = np.zeros((20, 30), int)
    scribbles[10, 20] = label
    return scribbles


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ({"box": (0, 0, 31, 20)}, "extends outside the 30x20 image"),
        ({"points": [(30, 0)]}, "30,0 is outside the 30x20 image"),
        ({"points": [(0, -1, 0)]}, "0,-1 is outside the 30x20 image"),
        ({"points": [(1, 2), (1, 2, 0)]}, "both inside and outside"),
        ({"points": [(1, 2, 2)]}, "`points` is"),
        ({"points": [(1.5, 2)]}, "`points` is"),
        ({"points": "1,2"}, "`points` is"),
        ({"points": [(5, 1)], "box": (0, 0, 5, 5)}, "outside every box"),
        ({"points": [(20, 10)], "scribbles": make_scribbles(-1)}, "contradicts the stroke"),
        ({"box": (0, 0, 5, 5), "scribbles": make_scribbles(1)}, "outside every box"),
        ({"scribbles": make_scribbles(1).T}, "the image is 30x20 but `scribbles` is 20x30"),
        ({"scribbles": make_scribbles(255)}, "holds no labels"),
    ],
)
def test_invalid_prompts_are_rejected(prompts, message):
    with pytest.raises(InputError, match=message):
        validate_prompts({"image": np.zeros((20, 30, 3), np.float32), **prompts})


def test_scribbles_in_python_are_labels_or_an_image():
    image, pixels = np.float32(PHOTO / 255), paint_strokes(PHOTO, GREEN, RED)
    for array in (pixels, pixels / 255):
        labels = validate_prompts({"image": image, "scribbles": array}).scribbles
        assert_strokes_detected(labels)
    prompts = validate_prompts({"image": image, "scribbles": labels > 0})
    assert_strokes_detected(prompts.scribbles, has_background=False)
    assert not prompts.is_empty
    assert validate_prompts({"image": image, "scribbles": 0 * labels, "box": []}).is_empty


@pytest.fixture
def received_prompts(monkeypatch):
    """Replace the predictor by one that records its prompts, and whose object is the first box."""
    received = []

    def predict_example(_run_network, inputs, _key):
        received.append(prompts := validate_prompts(inputs))
        alpha, image = np.zeros_like(inputs["image"][..., :1]), inputs["image"]
        for x0, y0, x1, y1 in prompts.boxes[:1]:
            alpha[y0:y1, x0:x1] = 1
        return {"alpha": alpha, "foreground": image, "background": image}

    stub = Predictor(None, None, predict_example, lambda _inputs, estimate, _key: estimate)
    monkeypatch.setattr(predictor, "build_predictor", lambda _: stub)
    return received


def test_apply_evaluate_and_python_pass_equal_prompts(tmp_path, tiny_backbone, received_prompts):
    photo, truth = save_image(tmp_path / "in" / "a.png", PHOTO), np.zeros((256, 256), bool)
    truth[80:140, 90:150] = True
    pixels = paint_strokes(BLACK, GREEN, RED)
    directory = save_image(tmp_path / "strokes" / "a.scribbles.png", pixels).parent
    flags = "--box=90,80,150,140", "--box=0,0,9,9", "--points=1,2", "--points=200,7,out"
    flags += f"--scribbles={directory}", f"--config.backbone={tiny_backbone}"
    result = run_cli("apply", "layers", photo, f"--out={tmp_path / 'out'}", *flags)
    assert result.exit_code == 0, result.stderr
    np.testing.assert_array_equal(load_image(tmp_path / "out" / "a.alpha.png")[..., 0], 255 * truth)
    paths = f"--inputs={photo}", f"--truth={save_image(tmp_path / 'truth.png', truth)}"
    assert (
        '"iou": 1.0, "boundary_f": 1.0'
        in run_cli("evaluate", "layers", "--json", *paths, *flags).stdout
    )
    config, boxes = layers.defaults(), [(90, 80, 150, 140), (0, 0, 9, 9)]
    config.backbone = str(tiny_backbone)
    untrained(config)(image=PHOTO / 255, box=boxes, points=[(1, 2), (200, 7, 0)], scribbles=pixels)
    assert len(received_prompts) == 3
    for prompts in received_prompts:
        assert prompts[:2] == (boxes, [(1, 2, True), (200, 7, False)])
        assert_strokes_detected(prompts.scribbles)


def test_a_changed_prompt_is_not_skipped(tmp_path, tiny_backbone, received_prompts):
    photo, strokes = save_image(tmp_path / "a.png", PHOTO), tmp_path / "strokes.png"

    def is_written(*flags):
        flags += f"--out={tmp_path / 'out'}", f"--config.backbone={tiny_backbone}"
        result = run_cli("apply", "layers", photo, *flags)
        assert result.exit_code == 0, result.stderr
        return "Wrote 1" in result.stdout

    flags = "--points=1,2", "--points=1,2,in", "--points=1,2,out", "--box=1,2,3,4", "--box=1,2,3,5"
    assert list(map(is_written, flags)) == [True, False, True, True, True]
    for colour, expected in ((RED, True), (RED, False), (None, True)):
        save_image(strokes, paint_strokes(BLACK, GREEN, colour))
        assert is_written(f"--scribbles={strokes}") == expected


def test_a_prompt_outside_one_photo_fails_only_that_photo(
    tmp_path, tiny_backbone, received_prompts
):
    for size in (16, 32):
        save_image(tmp_path / "in" / f"{size}.png", make_image(0, size, size))
    flags = "--points=20,20", f"--out={tmp_path / 'out'}", f"--config.backbone={tiny_backbone}"
    result = run_cli("apply", "layers", tmp_path / "in", *flags)
    (error,) = result.errors
    assert "16.png: the point 20,20 is outside the 16x16 image" in error
    assert "Wrote 1 of 2" in result.stdout


def test_an_export_takes_no_prompts(tiny_backbone, received_prompts):
    config = layers.defaults()
    config.backbone = str(tiny_backbone)
    with pytest.raises(InputError, match="an export takes no prompts"):
        export(untrained(config), (16, 16), 3, optional=["scribbles"])


@pytest.mark.usefixtures("pretrained_backbone", "optimised")
def test_the_manuals_example_selects_the_cat():
    namespace, (code,) = {}, read_code_blocks("layers.md", "python")
    exec(code, namespace)
    alpha = namespace["alpha"][..., 0]
    assert alpha[100:250, 150:330].mean() > 0.95
    assert alpha[20, 390] < 0.05
    assert not alpha[:, 400:].any()
