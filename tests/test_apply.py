"""`imagine apply` and `load`, on real-world file variants. Pillow is the independent codec."""

import os

import jax
import numpy as np
import pytest
import pyvips
from conftest import (
    extract_stored_run,
    make_hole_mask,
    make_image,
    read_directory,
    run_cli,
    save_image,
)
from PIL import Image, ImageOps

import imagine_jax
from imagine_jax import recipes
from imagine_jax.errors import InputError
from imagine_jax.image.resampling import resample_image
from imagine_jax.inference.adversarial.hole_filling import fill_holes
from imagine_jax.inference.file_processing import apply_to_files
from imagine_jax.inference.input_files import decode_example, find_input_files
from imagine_jax.inference.jobs import JobContext
from imagine_jax.inference.predictor import Predictor, bind_predictor, create_key
from imagine_jax.inference.signature import IMAGE_FIELD, Signature
from imagine_jax.inference.streaming import ChunkStream
from imagine_jax.inference.tiling import apply_in_tiles
from imagine_jax.io import codecs
from imagine_jax.io.images import open_png_writer


@pytest.fixture(scope="module")
def model(workdir):
    return imagine_jax.load(workdir)


@pytest.fixture
def apply(workdir, tmp_path):
    def run_apply(*inputs, hole=None, out=tmp_path / "out"):
        hole = hole or save_image(tmp_path / "box.png", make_hole_mask())
        return run_cli("apply", workdir, *inputs, f"--hole={hole}", f"--out={out}")

    return run_apply


def read_with_pillow(path):
    with Image.open(path) as image:
        return np.atleast_3d(image)


def predict_pixels(model, pixels, hole):
    max_value = np.iinfo(pixels.dtype).max
    return np.rint(model(image=pixels / np.float32(max_value), hole=hole)["image"] * max_value)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("size", [(1, 1), (1, 40), (37, 53)])
def test_any_size_and_channel_count_is_filled(apply, model, tmp_path, size, channels):
    pixels, hole = make_image(100, *size, channels), make_hole_mask(*size)
    path = save_image(tmp_path / "a.png", pixels * ~hole[..., None])
    assert apply(path, hole=save_image(tmp_path / "hole.png", hole)).exit_code == 0
    result = read_with_pillow(tmp_path / "out" / "a.png")
    np.testing.assert_array_equal(result[~hole], pixels[~hole])
    np.testing.assert_array_equal(result, predict_pixels(model, read_with_pillow(path), hole))
    assert result[hole][:, 0].any()
    if channels in (2, 4):
        outer_alpha = pixels[~hole][:, -1] if not hole.all() else [1, 255]
        assert (
            min(outer_alpha)
            <= result[hole][:, -1].min()
            <= result[hole][:, -1].max()
            <= max(outer_alpha)
        )


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize(("channels", "space"), [(1, "grey16"), (3, "rgb16"), (4, "rgb16")])
def test_16_bit_inputs_produce_16_bit_outputs(apply, tmp_path, suffix, channels, space):
    pixels = np.random.default_rng(0).integers(2**16, size=(16, 16, channels), dtype=np.uint16)
    path = tmp_path / f"uint16{suffix}"
    pyvips.Image.new_from_array(pixels, interpretation=space).write_to_file(path)
    assert apply(path).exit_code == 0
    result = np.atleast_3d(pyvips.Image.new_from_file(tmp_path / "out" / "uint16.png").numpy())
    assert result.dtype == np.uint16
    np.testing.assert_array_equal(result[~make_hole_mask()], pixels[~make_hole_mask()])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(apply, tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save_image(tmp_path / "phone.JPG", make_image(1, 16, 24), exif=exif, subsampling=0)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(path)))
    hole = make_hole_mask(*upright.shape[:2])
    assert apply(path, hole=save_image(tmp_path / "hole.png", hole)).exit_code == 0
    actual = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "out" / "phone.png")))
    np.testing.assert_allclose(actual[~hole], upright[~hole], atol=1)


def test_palette_and_cmyk_files_keep_their_colours(apply, tmp_path):
    palette = Image.fromarray(make_image(1)).quantize(32)
    palette.save(tmp_path / "palette.png")
    Image.new("CMYK", (16, 16), (0, 255, 255, 0)).save(tmp_path / "red.jpg")
    assert apply(tmp_path / "palette.png", tmp_path / "red.jpg").exit_code == 0
    expected = np.asarray(palette.convert("RGB"))
    np.testing.assert_array_equal(
        read_with_pillow(tmp_path / "out/palette.png")[~make_hole_mask()],
        expected[~make_hole_mask()],
    )
    np.testing.assert_allclose(
        read_with_pillow(tmp_path / "out/red.png")[0, 0], (255, 0, 0), atol=60
    )


WHITE_HOLE = np.uint8(255) * make_hole_mask()


def test_an_image_is_rejected_as_its_own_hole(apply, tmp_path):
    path = save_image(tmp_path / "a.png", WHITE_HOLE)
    assert "matches itself" in apply(path, hole=path).errors[0]


def test_colours_under_transparent_pixels_are_kept_and_ignored(model):
    image, hole = make_image(0, channels=4) / np.float32(255), make_hole_mask()
    image[:, :4, 3] = 0
    other = image.copy()
    other[:, :4] = 0
    first, second = (model(image=x, hole=hole)["image"] for x in (image, other))
    np.testing.assert_array_equal(first[hole], second[hole])
    np.testing.assert_array_equal(first[~hole], image[~hole])


def test_results_and_holes_inside_the_input_directory_are_not_inputs(apply, tmp_path):
    save_image(tmp_path / "a.png", make_image(0))
    assert "Wrote 1 of 1" in apply(tmp_path).stdout
    assert "Skipped 1 of 1" in apply(tmp_path).stdout


def test_an_unwritable_output_does_not_abort_the_other_inputs(apply, tmp_path):
    (tmp_path / "out" / "a.png").mkdir(parents=True)
    result = apply(*(save_image(tmp_path / f"{stem}.png", make_image(0)) for stem in "ab"))
    assert (result.exit_code, len(result.errors)) == (1, 1)
    assert (tmp_path / "out" / "b.png").exists()


def test_unicode_nested_and_unsupported_files_in_a_directory(apply, model, tmp_path):
    directory, holes = tmp_path / "my phötos", tmp_path / "holes"
    stems = ["a b", "猫[1]", "sub/a b", "v1.2", "$(x) <b>"]
    for index, stem in enumerate(stems):
        save_image(directory / f"{stem}.PNG", make_image(index))
        save_image(holes / f"{stem}.tiff", np.roll(make_hole_mask(), index))
    save_image(directory / ".hidden.png", make_image(9))
    (directory / "notes.txt").write_text("not an image")
    result = apply(directory, hole=holes)
    assert result.exit_code == 0
    assert "Skipped 2" in result.stderr
    assert len([*(tmp_path / "out").rglob("*.png")]) == len(stems)
    for index, stem in enumerate(stems):
        expected = predict_pixels(model, make_image(index), np.roll(make_hole_mask(), index))
        np.testing.assert_array_equal(read_with_pillow(tmp_path / "out" / f"{stem}.png"), expected)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp"])
def test_bad_files_are_named_and_the_others_are_processed(apply, tmp_path, suffix):
    directory = tmp_path / "in"
    truncated_path = save_image(directory / f"corrupt{suffix}", make_image(0))
    truncated_path.write_bytes(truncated_path.read_bytes()[:-40])
    (directory / f"empty{suffix}").touch()
    save_image(directory / f"good{suffix}", make_image(1))
    save_image(directory / f"wide{suffix}", make_image(2, 16, 20))
    result = apply(directory)
    assert result.exit_code == 1
    assert sorted(os.listdir(tmp_path / "out")) == [".imagine", "good.png"]
    truncated, empty, mismatched = result.errors
    assert f"corrupt{suffix}: truncated" in truncated
    assert f"empty{suffix}" in empty
    assert f"wide{suffix} is 20x16 but {tmp_path / 'box.png'} is 16x16" in mismatched


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_png_is_written_in_chunks(dtype, channels, tmp_path):
    pixels = np.random.default_rng(0).integers(2**16, size=(90, 301, channels)).astype(dtype)
    with open_png_writer(tmp_path / "é [1]" / "a [2]", None) as write_chunk:
        for chunk in np.split(pixels, [1, 2, 50]):
            write_chunk(chunk)
    (content,) = read_directory(tmp_path).values()
    decoded = pyvips.Image.new_from_buffer(content, "", fail_on="warning").numpy()
    np.testing.assert_array_equal(np.atleast_3d(decoded), pixels, strict=True)


def test_a_rerun_that_skips_every_file_builds_no_predictor(tmp_path):
    inputs = [save_image(tmp_path / "a.png", make_image(0))]
    signature = Signature({"image": IMAGE_FIELD}, {"image": IMAGE_FIELD})
    arguments = signature, inputs, {}, JobContext(tmp_path / "out", "test", "digest")
    predictor = Predictor.without_network(lambda arrays, key: arrays)
    assert apply_to_files(lambda: predictor, *arguments).written == 1
    assert apply_to_files(lambda: pytest.fail("the predictor was built"), *arguments).skipped == 1


def test_an_interrupted_stream_leaves_no_file(tmp_path):
    def generate_chunks():
        yield slice(0, 8), dict.fromkeys("ab", np.zeros((8, 16, 3)))
        raise KeyboardInterrupt

    inputs, out = [save_image(tmp_path / "a.png", make_image(0))], tmp_path / "out"
    signature = Signature({"image": IMAGE_FIELD}, dict.fromkeys("ab", IMAGE_FIELD))
    predictor = Predictor.without_network(lambda *_: ChunkStream(16, generate_chunks()))
    with pytest.raises(KeyboardInterrupt):
        apply_to_files(lambda: predictor, signature, inputs, {}, JobContext(out, "test", "digest"))
    assert os.listdir(out) == [".imagine"]
    assert [path.suffix for path in read_directory(out)] == [".running"]


def test_decoded_inputs_and_outputs_match_the_bound_predictor(apply, model, tmp_path):
    image_path = save_image(tmp_path / "a.png", make_image(0))
    assert apply(image_path).exit_code == 0
    files = find_input_files(model.signature.inputs, [image_path], {"hole": tmp_path / "box.png"})
    inputs = {name: x.array for name, x in decode_example(files, files.sources[0]).items()}
    expected = bind_predictor(model.predictor)(**inputs)["image"]
    actual = model.signature.outputs["image"].codec.decode(tmp_path / "out" / "a.png").array
    np.testing.assert_allclose(actual, expected, atol=0.501 / 255)


def test_an_archive_round_trips_and_a_truncated_one_is_rejected(tmp_path):
    arrays, path = {"mean": np.arange(3.0), "side": np.float32(2)}, tmp_path / "a.npz"
    with codecs.ARCHIVE.open_writer(path, {}) as write:
        write(arrays)
    assert codecs.ARCHIVE.is_generated_file(path)
    np.testing.assert_equal(codecs.ARCHIVE.decode(path).array, arrays)
    os.truncate(path, 40)
    with pytest.raises(InputError, match=r"a\.npz is truncated"):
        codecs.ARCHIVE.decode(path)


@pytest.mark.parametrize("seed", [0, 2**31 - 1])
def test_create_key_matches_jax(seed):
    assert create_key(seed) == jax.random.key(seed)


@pytest.mark.parametrize("name", recipes.MODULES)
def test_the_signature_summary_matches_the_signature(name, tmp_path):
    model = imagine_jax.load(extract_stored_run(name, tmp_path))
    inputs, outputs = model.recipe.signature_summary.removeprefix("takes ").split("; gives ")
    # A consensus model takes one of the two inputs that its recipe lists.
    assert model.signature.format_inputs() in (inputs, *inputs.split(" or "))
    assert ", ".join(model.signature.outputs).startswith(outputs)


def test_no_input_or_user_file_is_overwritten(apply, tmp_path):
    directory = tmp_path / "in"
    save_image(directory / "a.png", make_image(0))
    (tmp_path / "link").symlink_to(directory)
    before = read_directory(directory)
    for out in (directory, tmp_path / "link"):
        (error,) = apply(directory, out=out).errors
        assert "would overwrite" in error
    (error,) = apply(
        save_image(tmp_path / "a.jpg", make_image(1)), hole=directory, out=directory
    ).errors
    assert "would overwrite" in error
    assert read_directory(directory) == before
    same_stem_path = save_image(directory / "a.jpg", make_image(2))
    assert "would overwrite" in apply(same_stem_path, out=directory).errors[0]
    same_stem_path.unlink()
    assert read_directory(directory) == before
    (error,) = apply(directory, save_image(tmp_path / "A.jpg", make_image(1))).errors
    assert "would both become" in error
    assert not (tmp_path / "out").exists()


def test_only_earlier_results_are_replaced(apply, tmp_path):
    save_image(tmp_path / "album/a.png", make_image(0))
    user_file = save_image(tmp_path / "album/best/a.png", make_image(1))
    assert "would overwrite" in apply(tmp_path / "album", out=user_file.parent).errors[0]
    np.testing.assert_array_equal(read_with_pillow(user_file), make_image(1))
    for seed in (2, 3):
        assert apply(save_image(tmp_path / "b.png", make_image(seed))).exit_code == 0
        np.testing.assert_array_equal(
            read_with_pillow(tmp_path / "out/b.png")[~make_hole_mask()],
            make_image(seed)[~make_hole_mask()],
        )
    assert "would overwrite" in apply(tmp_path / "out/b.png").errors[0]


def test_the_result_never_depends_on_the_values_in_the_hole(model):
    image, hole = make_image(0, 90, 70) / np.float32(255), make_hole_mask(90, 70)
    corrupted = np.where(hole[..., None], np.float32(np.nan), image)
    result = model(image=corrupted, hole=hole)["image"]
    assert result.dtype == np.float32
    assert np.isnan(corrupted[hole]).all()
    assert 0 <= result.min() <= result.max() <= 1
    np.testing.assert_array_equal(result, model(image=image, hole=hole)["image"])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"image": make_image(0), "hole": make_hole_mask()}, "float32"),
        ({"image": make_image(0) * 1.0, "hole": make_hole_mask()}, "from 0 to 1"),
        (
            {"image": make_image(0) / 255, "hole": make_hole_mask(16, 9)},
            "16x16 but the hole is 9x16",
        ),
        ({"image": make_image(0) / 255, "mask": make_hole_mask()}, "takes"),
    ],
)
def test_invalid_arrays_are_rejected(model, inputs, message):
    with pytest.raises(InputError, match=message):
        model(**inputs)


@pytest.mark.parametrize("seed", range(8))
def test_any_hole_is_filled_completely_with_two_compiled_shapes(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(1, 200, 2)
    hole = np.kron(rng.random((5, 5)) < 0.7, np.ones((40, 40), bool))[:height, :width]
    hole[0, 0] = False
    shapes = set()

    def network(tiles, visible):
        shapes.add(tiles.shape)
        assert visible.any(axis=(1, 2)).all()
        np.testing.assert_allclose(tiles[visible], 0.25, rtol=1e-5)
        return np.full_like(tiles, 0.25)

    image = np.where(hole[..., None], np.nan, 0.25).astype(np.float32)
    fill_holes(network, image, hole, 16)
    np.testing.assert_allclose(image, 0.25, rtol=1e-5)
    assert shapes <= {(1, 16, 16, 1), (16, 16, 16, 1)}


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["numpy", "traced"])
def test_tiles_are_aligned_and_blended_without_seams(transform):
    image = np.random.default_rng(0).random((101, 150, 1), np.float32)

    def network(tiles):
        """Upsamples, and adds an offset between 0 and 1 that differs from tile to tile."""
        return tiles.repeat(2, axis=1).repeat(2, axis=2) + tiles[:, :1, :1]

    output = transform(lambda x: apply_in_tiles(network, (x,), 32, scale=2).concatenate())(image)
    offsets = np.asarray(output) - np.kron(image, np.ones((2, 2, 1)))
    assert np.ptp(offsets) > 0.5
    # A raised cosine over 32 pixels changes by at most pi / 64 per pixel.
    assert max(np.abs(np.diff(offsets, axis=axis)).max() for axis in (0, 1)) < np.pi / 64


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["numpy", "traced"])
def test_unbatched_tiles_match_batched_tiles(transform):
    image = np.random.default_rng(0).random((101, 150, 1), np.float32)

    def compute_output(**options):
        return transform(
            lambda x: apply_in_tiles(
                lambda t: t + t[..., :1, :1, :], (x,), 32, **options
            ).concatenate()
        )(image)

    np.testing.assert_array_equal(compute_output(is_batched=False), compute_output())


@pytest.mark.parametrize("size", [(1, 1), (11, 200), (70, 53), (101, 7), (140, 106)])
def test_numpy_and_traced_resampling_match_pillow(size):
    image = np.random.default_rng(0).random((70, 53, 2), np.float32)
    planes = [Image.fromarray(image[..., channel]) for channel in range(2)]
    expected = np.dstack([plane.resize(size[::-1], Image.Resampling.BILINEAR) for plane in planes])
    np.testing.assert_allclose(resample_image(image, *size), expected, atol=1e-6)
    np.testing.assert_allclose(
        jax.jit(lambda x: resample_image(x, *size))(image), expected, atol=1e-6
    )
    window = np.s_[size[0] // 3 :, size[1] // 2 :]
    np.testing.assert_allclose(resample_image(image, *size, *window), expected[window], atol=1e-6)
