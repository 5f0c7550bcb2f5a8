"""Every recipe handles real-world image file variants, and names the files that it rejects."""

import functools
import os
import shutil
import struct
import zlib
from types import SimpleNamespace
from typing import NamedTuple

import cv2
import numpy as np
import pytest
from conftest import (
    extract_stored_run,
    load_image,
    make_hole_mask,
    make_image,
    read_directory,
    run_cli,
    save_image,
)
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms

from imagine_jax.errors import InputError
from imagine_jax.io.images import is_generated_file, read_image
from imagine_jax.io.labels.maps import read_labels
from imagine_jax.io.masks import read_hole
from imagine_jax.recipes import MODULES
from imagine_jax.recipes.sample import codecs as sample_codecs

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def save_high_bit_depth(path, pixels):
    """Save RGB `pixels` of more than 8 bits, which Pillow cannot write."""
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(
        path, pixels[..., ::-1], [cv2.IMWRITE_TIFF_COMPRESSION, 1] * (path.suffix == ".tif")
    )


def save_rotated(path, pixels):
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image(path, np.rot90(pixels), exif=exif)


def save_cmyk(path, pixels):
    Image.open(save_image(path, pixels)).convert("CMYK").save(path)


def save_truncated(path, pixels):
    path.write_bytes(save_image(path, pixels).read_bytes()[:-40])


def inflate_header_size(path):
    """Rewrite the PNG header at `path` to declare a size over the limit."""
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 15000, 10001) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


def make_alpha(size):
    return np.where(np.roll(make_hole_mask(*size), size[0] // 2, axis=0), 200, 255).astype(np.uint8)


# Maps each stem to a suffix and a function that saves an 8-bit RGB image.
IMAGE_VARIANTS = {
    "clean": (".png", save_image),
    "sub dir/é 猫[1].v2": (".PNG", save_image),
    "rotated": (".TIFF", save_rotated),
    "profiled": (".tif", functools.partial(save_image, icc_profile=PROFILE)),
    "16-bit": (".png", lambda path, x: save_high_bit_depth(path, x * np.uint16(257))),
    "floats": (".tif", lambda path, x: save_high_bit_depth(path, x / np.float32(255))),
    "grey": (".Jpg", lambda path, x: save_image(path, x[..., 0])),
    "alpha": (".png", lambda path, x: save_image(path, np.dstack([x, make_alpha(x.shape[:2])]))),
    "cmyk": (".jpeg", save_cmyk),
    "one pixel": (".png", save_image),
    "damaged": (".png", save_truncated),
    "huge": (".png", lambda path, x: inflate_header_size(save_image(path, x))),
    "netpbm": (".ppm", save_image),
    "bitmap": (".BMP", save_image),
    "pages": (".tif", lambda path, x: save_image(path, x, append_images=[Image.fromarray(x)])),
}
# In the order in which the files are processed.
EXPECTED_ERRORS = {
    "damaged": "truncated, damaged",
    "huge": "15000x10001 is over the limit of 150 megapixels",
    "pages": "it has 2 pages",
}
MASK_VARIANTS = [
    (".png", lambda mask: mask),
    (".PNG", np.uint8),
    (".tif", lambda mask: np.dstack([np.uint8(255) * mask] * 3)),
]


class RecipeCase(NamedTuple):
    """The inputs and expected outputs of a recipe.

    Attributes:
        output_suffix: The end of the path of one output image.
        paired_input: The name of a second input, if any.
        scale: The output size divided by the input size.
        preserved: The properties of the input image that the output preserves.
    """

    output_suffix: str = ".png"
    paired_input: str = ""
    scale: int = 1
    preserved: str = "depth channels alpha profile"


CASES = {
    "inpaint": RecipeCase(paired_input="hole"),
    "intrinsic": RecipeCase(".albedo.png"),
    "layers": RecipeCase(".background.png"),
    "superres": RecipeCase(scale=4),
    "crf": RecipeCase(".labels.png", "labels", preserved=""),
    "upsample": RecipeCase(paired_input="guide", scale=2),
    "denoise": RecipeCase(),
    "segment": RecipeCase(".labels.png", preserved=""),
    "propagate": RecipeCase("/1.png", "first", preserved=""),
    "sample": RecipeCase(".plots.png", preserved=""),
    "consensus": RecipeCase(".reflectance.png", preserved="depth alpha"),
}


@pytest.fixture(scope="module")
def get_stored_run(tmp_path_factory):
    @functools.cache
    def extract_once(recipe):
        return extract_stored_run(recipe, tmp_path_factory.mktemp(recipe))

    return extract_once


def write_inputs(recipe, directory, stems, size=(37, 53)):
    """Write images, or two-frame clips, to `directory/in`, and return any paired input's flag."""
    paired_input = CASES[recipe].paired_input
    for index, stem in enumerate(stems):
        (suffix, write), image_size = IMAGE_VARIANTS[stem], (1, 1) if stem == "one pixel" else size
        for frame in ("/0", "/1") if recipe == "propagate" else ("",):
            write(directory / "in" / f"{stem}{frame}{suffix}", make_image(1, *image_size))
        suffix, encode_mask = MASK_VARIANTS[index % len(MASK_VARIANTS)]
        if paired_input == "guide":
            write = write if stem == "rotated" else save_image
            write(
                directory / paired_input / f"{stem}{suffix}",
                make_image(2, 2 * image_size[0], 2 * image_size[1]),
            )
        elif paired_input:
            save_image(
                directory / paired_input / f"{stem}{suffix}",
                encode_mask(make_hole_mask(*image_size)),
            )
    return [f"--{paired_input}={directory / paired_input}"] if paired_input else []


def read_output(path, case):
    """Return the output's pixels, or its labels, whose stored values depend on the input."""
    return load_image(path) if case.preserved else read_labels(path, "none")[0]


# `sample` accepts only one image size, so test_sample.py covers its file variants.
@pytest.mark.parametrize("recipe", sorted({*CASES} - {"sample"}))
def test_file_variants_produce_the_same_outputs_as_plain_png(get_stored_run, tmp_path, recipe):
    case, flags = CASES[recipe], write_inputs(recipe, tmp_path, IMAGE_VARIANTS)
    for name in ("._clean.png", "notes.txt"):
        (tmp_path / "in" / name).write_text("no image")
    command_result = run_cli(
        "apply", get_stored_run(recipe), tmp_path / "in", *flags, f"--out={tmp_path / 'out'}"
    )
    assert (command_result.exit_code, "Skipped 2" in command_result.stderr) == (1, True)
    for error, (stem, cause) in zip(command_result.errors, EXPECTED_ERRORS.items(), strict=True):
        assert f"in/{stem}" in error
        assert cause in error

    paths = {stem: tmp_path / "out" / f"{stem}{case.output_suffix}" for stem in IMAGE_VARIANTS}
    outputs = {stem: read_output(path, case) for stem, path in paths.items() if path.exists()}
    assert outputs.keys() == IMAGE_VARIANTS.keys() - EXPECTED_ERRORS.keys()
    for stem, pixels in outputs.items():
        size = (1, 1) if stem == "one pixel" else (37, 53)
        assert pixels.shape[:2] == (case.scale * size[0], case.scale * size[1]), stem
    for stem in ("sub dir/é 猫[1].v2", "rotated", "profiled", "netpbm", "bitmap"):
        assert_array_equal(outputs[stem], outputs["clean"], stem)
    assert_array_equal(outputs["floats"], outputs["16-bit"])
    white = 257 if "depth" in case.preserved else 1
    assert_allclose(outputs["16-bit"] / white, outputs["clean"], atol=0.51)
    if "channels" in case.preserved:
        assert [outputs[stem].shape[2] for stem in ("grey", "cmyk", "alpha")] == [1, 3, 4]
    if "alpha" in case.preserved:
        alpha = cv2.resize(make_alpha((37, 53)), None, fx=case.scale, fy=case.scale)
        assert_allclose(outputs["alpha"][..., 3], alpha, atol=1)
    if "profile" in case.preserved:
        assert Image.open(paths["profiled"]).info["icc_profile"] == PROFILE


@pytest.mark.parametrize("recipe", MODULES)
def test_no_output_replaces_an_input_or_another_output(get_stored_run, tmp_path, recipe):
    flags, output_suffix = [], ".obj"
    if recipe in CASES:
        flags, output_suffix = (
            write_inputs(recipe, tmp_path, ["clean"]),
            CASES[recipe].output_suffix,
        )
    else:
        (tmp_path / "in").mkdir()
        (tmp_path / "in" / "clean.obj").write_text("v 0 0 0")
    input_directory = tmp_path / "in"
    if not (existing_path := input_directory / f"clean{output_suffix}").exists():
        save_image(existing_path, make_image(0))
    duplicate_directory, initial_files = (
        shutil.copytree(input_directory, tmp_path / "duplicate"),
        read_directory(tmp_path),
    )
    (error,) = run_cli(
        "apply", get_stored_run(recipe), input_directory, *flags, f"--out={input_directory}"
    ).errors
    assert "choose another --out" in error
    (error,) = run_cli(
        "apply",
        get_stored_run(recipe),
        input_directory,
        duplicate_directory,
        *flags,
        f"--out={input_directory}2",
    ).errors
    assert "would both" in error
    assert read_directory(tmp_path) == initial_files


def test_a_result_too_large_to_read_is_still_replaced(get_stored_run, tmp_path):
    flags = *write_inputs("inpaint", tmp_path, ["clean"]), f"--out={tmp_path / 'out'}"
    assert run_cli("apply", get_stored_run("inpaint"), tmp_path / "in", *flags).exit_code == 0
    inflate_header_size(result := tmp_path / "out" / "clean.png")
    assert is_generated_file(result)
    assert (
        run_cli(
            "apply", get_stored_run("inpaint"), tmp_path / "in", *flags, "--overwrite"
        ).exit_code
        == 0
    )
    assert load_image(result).shape == (37, 53, 3)


def test_non_utf8_paths_are_supported(get_stored_run, tmp_path):
    stem = os.fsdecode("été/é".encode("cp1252"))
    save_image(tmp_path / "in" / f"{stem}.png", make_image(0))
    flags = f"--hole={save_image(tmp_path / 'hole.png', make_hole_mask())}", f"--out={tmp_path}"
    assert run_cli("apply", get_stored_run("inpaint"), tmp_path / "in", *flags).exit_code == 0
    assert_array_equal(
        load_image(tmp_path / f"{stem}.png")[~make_hole_mask()], make_image(0)[~make_hole_mask()]
    )


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (np.float32([[0.5, 7.25]]), "float32 from 0.5 to 7.25.*millimetres"),
        (np.float32([[0.5, np.nan]]), "nan"),
        (np.int32([[0, 200]]), "int32 from 0 to 200"),
    ],
)
def test_image_with_unknown_white_point_is_rejected(tmp_path, values, cause):
    with pytest.raises(InputError, match=f"a.tif: .*{cause}"):
        read_image(save_image(tmp_path / "a.tif", values))


def test_float_depth_is_not_scaled_as_millimetres(tmp_path):
    path = save_image(tmp_path / "a.tif", np.float32([[0.5, 0.75]]))
    assert_allclose(
        sample_codecs._decode_observation(SimpleNamespace(is_depth=True), path).array.ravel(),
        [0.5, 0.75],
        atol=1e-4,
    )


@pytest.mark.parametrize("white", [np.float32(1), np.float32(255), np.int32(1), np.int32(255)])
def test_hole_mask_accepts_float_and_int32_pixels(tmp_path, white):
    assert_array_equal(
        read_hole(save_image(tmp_path / "a.tif", white * make_hole_mask())), make_hole_mask()
    )


def test_32_bit_labels_do_not_wrap_around(tmp_path):
    labels = np.int32([[-1, 0, 1]]).repeat(8, axis=1)
    assert_array_equal(read_labels(save_image(tmp_path / "a.tif", labels))[0], labels)
    with pytest.raises(InputError, match="beyond 16 bits"):
        read_labels(save_image(tmp_path / "a.tif", abs(labels) * 65536))
