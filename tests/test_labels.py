"""Reading label files: unknown values, many classes, formats and training sets."""

import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import make_image, save_image
from numpy.testing import assert_array_equal
from PIL import Image, ImageDraw
from scipy.spatial import KDTree

from imagine_jax.errors import InputError
from imagine_jax.io.first_frames import find_opacity
from imagine_jax.io.images import DecodedImage, encode_png
from imagine_jax.io.labels.classes import (
    Classes,
    build_classes,
    check_shared_values,
    read_label_histogram,
)
from imagine_jax.io.labels.maps import read_labels
from imagine_jax.recipes import segment

# Label 2 covers a tenth of the pixels.
BANDS = np.tile(np.repeat([0, 1, 2], [30, 24, 6]), (40, 1))
RED, GREEN, BLACK = (200, 0, 0), (0, 200, 0), (0, 0, 0)


def decode_values(path, unknown="none"):
    labels, legend = read_labels(path, unknown)
    assert labels.min() >= 0
    return legend.values[labels]


def make_regions(values, seed, shape=(96, 128)):
    """Return a Voronoi diagram with one cell for each of `values`."""
    centres = np.random.default_rng(seed).random((len(values), 2)) * shape
    return values[KDTree(centres).query(np.moveaxis(np.indices(shape), 0, -1))[1]]


def save_quantised(path, pixels):
    Image.fromarray(pixels).quantize().save(path)


@pytest.mark.parametrize("write", [save_image, save_quantised])
@pytest.mark.parametrize(
    "values",
    [[0, 85, 255], [0, 29, 255], [0, 200, 255], [0, 255, 128], [RED, GREEN, BLACK]],
    ids=str,
)
def test_suggested_flags_resolve_an_ambiguous_value(tmp_path, values, write):
    path = tmp_path / "labels.png"
    write(path, np.uint8(values)[BANDS])
    with pytest.raises(InputError, match="could be a label or unknown") as error:
        read_labels(path)
    with pytest.raises(InputError, match="could be a label or unknown"):
        build_classes([read_label_histogram(path)], "auto")
    label_option, unknown_option = re.findall(r"--config.unknown=(\S+)", str(error.value))
    assert sorted(read_labels(path, label_option)[0][0, [0, 30, 59]]) == [0, 1, 2]
    assert_array_equal(read_labels(path, unknown_option)[0] < 0, BANDS == 2)


@pytest.mark.parametrize(
    ("values", "choice"),
    [([255, 1, 2], "255"), ([(0, 0, 0, 0), (*RED, 255), (*GREEN, 255)], "transparent")],
)
def test_a_large_white_or_transparent_area_is_not_dropped(tmp_path, values, choice):
    path = save_image(tmp_path / "labels.png", np.uint8(values)[BANDS])
    with pytest.raises(InputError, match=f"--config.unknown={choice}$"):
        read_labels(path)
    assert_array_equal(read_labels(path, choice)[0] < 0, BANDS == 0)


@pytest.mark.parametrize("values", [[0, 15, 255], [120, 121, 255]])
def test_255_among_class_ids_is_unknown(tmp_path, values):
    path = save_image(tmp_path / "labels.png", np.uint8(values)[BANDS])
    assert_array_equal(read_labels(path)[0], np.where(BANDS == 2, -1, BANDS))


@pytest.mark.parametrize(
    ("count", "limit", "dtype"),
    [(40, 150, np.uint8), (150, 250, np.uint8), (200, 60000, np.uint16)],
)
def test_many_hard_edged_classes_are_read(tmp_path, count, limit, dtype):
    for seed in range(20):
        values = np.random.default_rng(seed).choice(limit, count, replace=False).astype(dtype)
        expected = make_regions(values, seed)
        assert_array_equal(
            decode_values(save_image(tmp_path / "a.png", expected), "auto"), expected
        )


def test_thin_structures_are_labels(tmp_path):
    rng = np.random.default_rng(0)
    lines = Image.fromarray(make_regions(np.uint8([0, 140]), 0))
    for value in rng.choice(150, 40, replace=False).tolist():
        ImageDraw.Draw(lines).line(rng.integers(96, size=4).tolist(), value)
    layers = np.tile(np.repeat(np.arange(10, dtype=np.uint8), [40, *[2] * 8, 40]), (60, 1)).T
    stripes = np.tile(np.arange(0, 160, 4, np.uint8).repeat(2), (60, 1))
    speckled = make_regions(np.uint8(rng.choice(150, 40, replace=False)), 0)
    speckled.flat[rng.choice(speckled.size, 600)] = rng.integers(150, size=600)
    for expected in (np.asarray(lines), layers, stripes, speckled):
        assert_array_equal(decode_values(save_image(tmp_path / "a.png", expected)), expected)


@pytest.mark.parametrize("quality", [50, 95, 100])
def test_a_jpeg_mask_saved_again_as_png_has_two_labels(tmp_path, quality):
    expected = make_regions(np.uint8([0, 255, 0, 255, 0]), 1)
    Image.open(save_image(tmp_path / "a.jpg", expected, quality=quality)).save(tmp_path / "a.png")
    assert_array_equal(decode_values(tmp_path / "a.png"), expected)


def test_natural_images_and_too_many_values_are_rejected(tmp_path):
    with pytest.raises(InputError, match="blended as in a natural image"):
        read_labels(save_image(tmp_path / "a.png", make_image(0, 60, 80, 1)))
    with pytest.raises(InputError, match="300 different values; the limit is 255"):
        read_labels(
            save_image(tmp_path / "a.png", np.arange(300, dtype="u2").repeat(4)[None].repeat(4, 0))
        )


@pytest.mark.parametrize("suffix", [".bmp", ".pgm", ".tif", ".gif"])
def test_other_formats_decode_to_the_same_labels(tmp_path, suffix):
    assert_array_equal(read_labels(save_image(tmp_path / f"a{suffix}", np.uint8(BANDS)))[0], BANDS)


@pytest.mark.parametrize("suffix", [".tif", ".gif", ".png"])
def test_several_pages_are_rejected(tmp_path, suffix):
    pages = [Image.fromarray(np.uint8(100 * np.roll(BANDS, shift))) for shift in (7, 14)]
    path = save_image(tmp_path / f"a{suffix}", np.uint8(BANDS), save_all=True, append_images=pages)
    with pytest.raises(InputError, match="3 pages"):
        read_labels(path)


def test_reading_does_not_modify_warning_filters(tmp_path, monkeypatch):
    path, expected = save_image(tmp_path / "a.png", np.uint8(BANDS)), list(warnings.filters)
    open_image, filters_during_read = Image.open, []

    def record_filters(*arguments, **options):
        filters_during_read.append(list(warnings.filters))
        return open_image(*arguments, **options)

    monkeypatch.setattr(Image, "open", record_filters)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read_labels, [path] * 20))
    assert len(filters_during_read) >= 20
    assert all(filters == expected for filters in [*filters_during_read, warnings.filters])


def test_a_rare_grey_class_is_not_merged_into_a_mask(tmp_path):
    mask = np.uint8(255 * (BANDS > 0))
    rare_class_mask = mask.copy()
    rare_class_mask[10:15, 10:15] = 128
    paths = [
        save_image(tmp_path / f"{index}.png", x)
        for index, x in enumerate([rare_class_mask, *[mask] * 9])
    ]
    classes = build_classes([*map(read_label_histogram, paths)], "none")
    assert_array_equal(classes.legend.values[classes.read(paths[0])], rare_class_mask)


def test_an_explicit_unknown_overrides_training(tmp_path):
    path = save_image(tmp_path / "a.png", np.uint8([0, 1, 255])[BANDS])
    classes = build_classes([read_label_histogram(path)], "auto")
    assert_array_equal(classes.read_initial_labels(path, "auto")[0] < 0, BANDS == 2)
    assert_array_equal(classes.read_initial_labels(path, "none")[0], BANDS)
    assert_array_equal(classes.read_initial_labels(path, "0")[0], BANDS - 1)
    assert_array_equal(classes.read(path, "0") < 0, BANDS != 1)


@pytest.mark.parametrize("has_model", [True, False])
def test_a_resumed_run_keeps_its_unknown_value(tmp_path, has_model):
    for seed in range(4):
        save_image(tmp_path / "new" / f"{seed}.png", make_image(seed, *BANDS.shape))
        path = save_image(tmp_path / "truth" / f"{seed}.png", np.uint8([0, 85, 255])[BANDS])
    stored_classes = build_classes([read_label_histogram(path)], "255")
    stored_metadata = {"classes": stored_classes._asdict()} if has_model else {}
    config = segment.defaults()
    config.backbone = "none"
    config.update(inputs=str(tmp_path / "new"), labels=str(tmp_path / "truth"), min_crops=1)
    with pytest.raises(InputError, match="truth: the value 255 could be"):
        segment.RECIPE.load_dataset(config, None).load_training_data()
    metadata = segment.RECIPE.load_dataset(config, stored_metadata).load_training_data().metadata
    assert_array_equal(Classes(**metadata["classes"]).read(path), np.where(BANDS == 2, -1, BANDS))


@pytest.mark.parametrize(("value_count", "is_matte"), [(11, False), (256, True)])
def test_speckled_labels_from_this_package_are_not_read_as_a_matte(tmp_path, value_count, is_matte):
    pixels = np.random.default_rng(0).integers(value_count, size=(48, 48, 1), dtype=np.uint8)
    (path := tmp_path / "first.png").write_bytes(encode_png(DecodedImage(pixels)))
    assert (find_opacity(path, pixels, make_image(0, 48, 48)) is not None) == is_matte


def save_palette_image(path, indices):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette([*BLACK, *RED, *GREEN])
    image.save(path)
    return path


def test_label_files_of_two_kinds_must_share_their_values(tmp_path):
    palette = save_palette_image(tmp_path / "palette.png", BANDS > 0)
    for name, pixels in [("ids", BANDS > 0), ("rgb", (BANDS > 0)[..., None] * RED)]:
        check_shared_values([palette, save_image(tmp_path / f"{name}.png", np.uint8(pixels))])
    white = save_image(tmp_path / "white.png", np.uint8(255 * (BANDS > 0)))
    with pytest.raises(InputError, match=r"palette.png and the grey one .*white.png use different"):
        check_shared_values([palette, white])


def test_grey_classes_read_a_palette_file_by_its_indices(tmp_path):
    histogram = read_label_histogram(save_image(tmp_path / "grey.png", np.uint8(BANDS)))
    classes = build_classes([histogram], "auto")
    assert_array_equal(classes.read(save_palette_image(tmp_path / "palette.png", BANDS)), BANDS)
