"""Reading holes and valid regions: from files, from arrays and for training."""

import numpy as np
import pytest
from conftest import (
    extract_stored_run,
    load_image,
    make_hole_mask,
    make_image,
    run_cli,
    save_image,
    write_photos,
)
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageDraw

import imagine_jax
from imagine_jax.errors import InputError
from imagine_jax.io.masks import read_hole, read_valid_region
from imagine_jax.recipes import inpaint

WHITE = np.uint8(255) * make_hole_mask()
OPAQUE = np.full_like(WHITE, 255)
HOLE_FILES = {
    "one.png": np.uint8(make_hole_mask()),
    "dark.png": np.uint8(30) * make_hole_mask(),
    "grey.png": WHITE,
    "video_range.png": np.where(make_hole_mask(), np.uint8(235), np.uint8(16)),
    "uint16.png": np.uint16(65535) * make_hole_mask(),
    "rgb.png": np.dstack([WHITE] * 3),
    "opaque.png": np.dstack([WHITE] * 3 + [OPAQUE]),
    "transparent_margin.png": np.dstack([WHITE] * 3 + [np.pad(OPAQUE[1:-1, 1:-1], 1)]),
    "on_transparent.png": np.dstack([OPAQUE] * 3 + [WHITE]),
    "black_on_transparent.png": np.dstack([0 * WHITE] * 3 + [WHITE]),
    "on_erased_photo.png": np.dstack([np.maximum(make_image(0), WHITE[..., None]), WHITE]),
    "noisy.jpg": np.dstack([WHITE] * 3),
    "bilevel.tif": make_hole_mask(),
}
INVERTED_FILES = {
    "black_on_white.png": ~WHITE,
    "zero_on_one.png": np.uint8(~make_hole_mask()),
    "red_on_white.png": np.dstack([OPAQUE, ~WHITE, ~WHITE]),
    "noisy.jpg": ~WHITE,
    "erased_white.png": np.dstack([~WHITE] * 4),
    "erased_photo.png": np.dstack([make_image(0), ~WHITE]),
}


@pytest.fixture(scope="module")
def stored_run(tmp_path_factory):
    return extract_stored_run("inpaint", tmp_path_factory.mktemp("stored"))


@pytest.fixture(scope="module")
def model(stored_run):
    return imagine_jax.load(stored_run)


@pytest.fixture
def apply_hole(stored_run, tmp_path):
    def run_command(mask, *flags):
        image, hole = (
            save_image(tmp_path / "a.png", make_image(1)),
            save_image(tmp_path / "hole.png", mask),
        )
        return run_cli(
            "apply", stored_run, image, f"--hole={hole}", f"--out={tmp_path / 'out'}", *flags
        )

    return run_command


def draw_regions(scale=1):
    """Return a map of class IDs: a disc, a rectangle that touches it, and a separate rectangle."""
    image = Image.new("L", (96 * scale, 64 * scale))
    draw = ImageDraw.Draw(image)
    draw.ellipse([scale * x for x in (5, 5, 35, 35)], 1)
    draw.rectangle([scale * x for x in (30, 12, 55, 30)], 2)
    draw.rectangle([scale * x for x in (62, 38, 85, 58)], 3)
    return np.array(image)


@pytest.mark.parametrize("name", HOLE_FILES)
def test_all_mask_encodings_decode_to_the_same_region(tmp_path, name):
    path = save_image(tmp_path / name, HOLE_FILES[name])
    assert_array_equal(read_hole(path), make_hole_mask())
    assert_array_equal(read_valid_region(path), make_hole_mask())


@pytest.mark.parametrize("name", INVERTED_FILES)
def test_an_inverted_hole_needs_the_flag(tmp_path, name):
    path = save_image(tmp_path / name, INVERTED_FILES[name])
    with pytest.raises(InputError, match=f"{name}: .* --invert_hole"):
        read_hole(path)
    assert_array_equal(read_hole(path, True), make_hole_mask())


@pytest.mark.parametrize(
    "colours",
    [
        np.uint8([0, 1, 2, 3]),
        np.uint16([0, 1, 300, 60000]),
        np.uint8([[0, 0, 0], [48, 112, 32], [255, 255, 255], [0, 0, 20]]),
    ],
)
def test_every_flat_colour_is_part_of_the_hole(tmp_path, colours):
    regions = draw_regions()
    regions[50, 5:40] = 1
    path = save_image(tmp_path / "a.png", colours[regions])
    assert_array_equal(read_hole(path), regions > 0)
    if colours.ndim == 2:
        indexed = Image.fromarray(regions)
        indexed.putpalette(colours.ravel().tolist())
        indexed.save(path)
        assert_array_equal(read_hole(path), regions > 0)
        assert_array_equal(read_hole(save_image(path, ~colours[regions]), True), regions > 0)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_soft_regions_of_several_colours_are_all_kept(tmp_path, name):
    colours, regions = np.uint8([[0, 0, 0], [48, 112, 32], [255] * 3, [70] * 3]), draw_regions(4)
    regions[200:210, 20:160] = 1
    Image.fromarray(colours[regions]).reduce(4).save(tmp_path / name, quality=90)
    coverage, hole = (
        (regions > 0).reshape(64, 4, 96, 4).mean(axis=(1, 3)),
        read_hole(tmp_path / name),
    )
    assert hole[coverage == 1].all()
    assert hole[coverage == 0].mean() < 0.005


@pytest.mark.parametrize("amplitude", [2, 4, 12])
def test_noise_in_a_lossless_file_is_excluded_from_the_hole(tmp_path, amplitude):
    expected = draw_regions(2) > 0
    noise = np.random.default_rng(0).integers(-amplitude, amplitude, expected.shape)
    pixels = np.uint8((255 * expected + noise).clip(0, 255))
    assert_array_equal(read_hole(save_image(tmp_path / "a.png", pixels)), expected)


def test_a_flat_area_that_is_nearly_black_is_ambiguous(tmp_path):
    with pytest.raises(InputError, match=r"a\.png: a flat area barely differs"):
        read_hole(save_image(tmp_path / "a.png", np.uint8([0, 255, 255, 1])[draw_regions()]))


def test_inverting_a_mask_on_black_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"a\.png: inverted, the hole would cover 90%"):
        read_hole(save_image(tmp_path / "a.png", WHITE), True)


def test_a_dark_soft_stroke_that_touches_a_white_region_is_kept(tmp_path):
    image = Image.new("L", (384, 256))
    ImageDraw.Draw(image).ellipse((40, 40, 160, 160), 255)
    ImageDraw.Draw(image).line((100, 100, 360, 230), 100, width=14)
    coverage = np.asarray(image.point(lambda value: 255 * (value > 0)).reduce(4))
    hole = read_hole(save_image(tmp_path / "a.png", np.asarray(image.reduce(4))))
    assert hole[coverage == 255].all()
    assert not hole[coverage == 0].any()


def test_anti_aliased_mask_is_thresholded_at_one_half(tmp_path):
    pixels = np.asarray(Image.fromarray(np.uint8(255) * (draw_regions(4) > 0)).reduce(4))
    assert_array_equal(read_hole(save_image(tmp_path / "a.png", pixels)), pixels > 127)


def test_natural_image_or_mask_without_background_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"a.png: this looks like a natural image"):
        read_hole(
            save_image(
                tmp_path / "a.png", make_image(0, 64, 64, 1) // 2 + make_image(1, 64, 64, 1) // 2
            ),
            False,
        )
    with pytest.raises(InputError, match="no black background"):
        read_valid_region(save_image(tmp_path / "a.png", INVERTED_FILES["red_on_white.png"]))
    assert_array_equal(read_valid_region(save_image(tmp_path / "a.png", ~WHITE)), ~make_hole_mask())


def test_the_flags_choose_the_polarity(apply_hole, tmp_path):
    (error,) = apply_hole(~WHITE).errors
    assert "hole.png: the hole would cover 90%" in error
    for flag, hole in (("--invert_hole", make_hole_mask()), ("--noinvert_hole", ~make_hole_mask())):
        assert flag in error
        assert "hole.png: the hole is all that differs" in apply_hole(~WHITE, flag).stderr
        is_changed = (load_image(tmp_path / "out/a.png") != make_image(1)).any(axis=-1)
        assert not is_changed[~hole].any()
        assert is_changed[hole].mean() > 0.9


def test_an_empty_hole_warns_and_a_full_hole_fails(apply_hole, tmp_path):
    for flags in ([], ["--noinvert_hole"]):
        assert "hole.png: the hole covers the whole image" in apply_hole(OPAQUE, *flags).errors[0]
    result = apply_hole(0 * WHITE)
    assert result.exit_code == 0
    assert f"warning: {tmp_path / 'hole.png'}: the hole is empty" in result.stderr
    assert_array_equal(load_image(tmp_path / "out/a.png"), make_image(1))


def test_arrays_follow_the_same_rules_unless_they_are_bool(model):
    image = make_image(1) / 255
    expected = model(image=image, hole=make_hole_mask())["image"]
    for hole in (
        np.where(make_hole_mask(), 1.15, -0.1),
        np.where(make_hole_mask(), 0.8, 0.1),
        WHITE,
        make_hole_mask()[..., None],
    ):
        assert_array_equal(model(image=image, hole=hole)["image"], expected)
    with pytest.raises(InputError, match="pass a bool array"):
        model(image=image, hole=~WHITE)
    assert_allclose(
        model(image=image, hole=~make_hole_mask())["image"][make_hole_mask()],
        image[make_hole_mask()],
        atol=1e-6,
    )


@pytest.mark.parametrize("opacity", [1.0, 0.6])
def test_alpha_is_filled_from_the_surroundings(model, opacity):
    image = np.dstack([make_image(1) / 255, np.full((16, 16), opacity)])
    result = model(image=image * ~make_hole_mask()[..., None], hole=make_hole_mask())["image"]
    assert_allclose(result[..., 3], opacity, atol=1e-3)
    assert_array_equal(result, model(image=image, hole=make_hole_mask())["image"])


@pytest.mark.parametrize("has_pairs", [False, True])
def test_training_needs_the_background_of_inverted_holes(tmp_path, has_pairs):
    config = inpaint.defaults()
    config.update(size=16, min_crops=1)
    config.memory.image = str(write_photos(tmp_path / "clean", range(6)))
    inputs = str(write_photos(tmp_path / "damaged", [50]))
    holes = str(save_image(tmp_path / "holes/50.png", ~WHITE).parent)
    if has_pairs:
        config.pairs.update(
            inputs=inputs, holes=holes, image=str(write_photos(tmp_path / "originals", [50]))
        )
    else:
        config.update(inputs=inputs, holes=holes)

    def read_visible(stored_metadata=None):
        problem = inpaint.RECIPE.load_dataset(config, stored_metadata).load_training_data().arrays
        return (problem.pairs if has_pairs else problem.inputs)["visible"][:1][0, ..., 0]

    with pytest.raises(InputError, match=r"50.png: .*--config.hole_background=white"):
        read_visible()
    release_metadata = {"size": 16, "channels": 3}
    assert_array_equal(read_visible(release_metadata), make_hole_mask())
    config.hole_background = "white"
    assert_array_equal(read_visible(), ~make_hole_mask())
