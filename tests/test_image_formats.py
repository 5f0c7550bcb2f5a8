"""Image decoding, colour space preservation, and errors for unsupported or damaged files."""

import io
import logging
import struct

import av
import numpy as np
import pytest
import tifffile
from conftest import load_image, make_image, save_image, write_file
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms, PngImagePlugin
from skimage import color

from imagine_jax.errors import InputError
from imagine_jax.io import codecs, images
from imagine_jax.io.paths import Blob

NOISE = np.random.default_rng(0).integers(40, 220, (64, 96, 3), np.uint8)
NOISE_16 = np.random.default_rng(1).integers(0, 65536, (5, 7, 3), np.uint16)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))


def encode_tiff(pixels=NOISE, **options):
    tifffile.imwrite(buffer := io.BytesIO(), pixels, **options)
    return buffer.getvalue()


def encode_with_pillow(format_name, pixels=NOISE, **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), format_name, **options)
    return buffer.getvalue()


def encode_netpbm(magic, pixels, maxval):
    header = f"{magic}\n# comment\n{pixels.shape[1]} {pixels.shape[0]}\n{maxval}\n".encode()
    if magic in ("P2", "P3"):
        return header + " ".join(map(str, pixels.ravel())).encode() + b"\n"
    return header + pixels.astype(">u2" if maxval > 255 else "u1").tobytes()


def pack_box(box_type, *parts):
    return struct.pack(">I4s", 8 + sum(map(len, parts)), box_type) + b"".join(parts)


def encode_heic(pixels, primaries=1, transfer=13, quarter_turns=0, pixel_format="yuv444p"):
    """Return a HEIF container with one lossless HEVC frame, as pi-heif has no encoder."""
    height, width, _ = pixels.shape
    with av.open(buffer := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx265", 1, {"x265-params": "lossless=1:log-level=none"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = width, height, pixel_format
        frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
        frame = frame.reformat(format=pixel_format, dst_colorspace="ITU601", dst_color_range="JPEG")
        container.mux([*stream.encode(frame), *stream.encode()])
    with av.open(io.BytesIO(buffer.getvalue())) as container:
        codec_config = container.streams.video[0].codec_context.extradata
        bitstream = bytes(next(container.demux()))
    properties = [
        pack_box(b"hvcC", codec_config),
        pack_box(b"ispe", struct.pack(">4xII", width, height)),
        pack_box(b"colr", b"nclx", struct.pack(">HHHB", primaries, transfer, 6, 0x80)),
        pack_box(b"irot", bytes([quarter_turns])),
    ]
    start = pack_box(b"ftyp", b"heic", bytes(4), b"mif1heic")
    associations = pack_box(b"ipma", struct.pack(">4xIH5B", 1, 1, 4, 0x81, 2, 3, 0x84))
    location = struct.pack(">4x2B4HII", 0x44, 0, 1, 1, 0, 1, len(start) + 8, len(bitstream))
    metadata = [
        pack_box(b"hdlr", struct.pack("8x4s13x", b"pict")),
        pack_box(b"pitm", struct.pack(">4xH", 1)),
        pack_box(b"iloc", location),
        pack_box(b"iinf", struct.pack(">4xH", 1), pack_box(b"infe", b"\2\0\0\0\0\1\0\0hvc1\0")),
        pack_box(b"iprp", pack_box(b"ipco", *properties), associations),
    ]
    return start + pack_box(b"mdat", bitstream) + pack_box(b"meta", bytes(4), *metadata)


def encode_avif(primaries, transfer):
    content = encode_with_pillow("AVIF", quality=100, subsampling="4:4:4")
    assert content.count(b"nclx\0\1\0\x0d") == 1
    return content.replace(b"nclx\0\1\0\x0d", b"nclx" + struct.pack(">HH", primaries, transfer))


def copy_through_codec(path, codec=codecs.IMAGE):
    """Decode and re-encode `path`, as an identity model would, and return the output path."""
    decoded, output_path = codec.decode(path), path.with_name("result.png")
    with codec.open_writer(output_path, {"image": decoded}) as write_chunk:
        write_chunk(decoded.array)
    return output_path


GREY, BITS = NOISE[..., :1], NOISE[:5, :11, :1] > 128
UNKNOWN_TAGS = [(65000, "s", 0, "text", True), (315, "s", 0, "name", True)]
IRREGULAR_TIFFS = {
    f"{name}.tif": encode_tiff(extratags=UNKNOWN_TAGS, tile=tile).replace(b"name\0", b"names")
    for name, tile in {"unknown tags": None, "tiled with unknown tags": (32, 32)}.items()
}
EXACT_FILES = {
    "colour.bmp": (encode_with_pillow("BMP"), NOISE),
    "grey.bmp": (encode_with_pillow("BMP", GREY[..., 0]), GREY),
    "bits.bmp": (encode_with_pillow("BMP", BITS[..., 0]), np.uint8(255) * BITS),
    "bits.pbm": (encode_with_pillow("PPM", BITS[..., 0]), np.uint8(255) * BITS),
    "text.pbm": (b"P1\n3 1\n0 1 0\n", np.uint8([[[255], [0], [255]]])),
    "grey.pgm": (encode_netpbm("P5", GREY, 255), GREY),
    "text.pgm": (encode_netpbm("P2", NOISE_16[..., :1], 65535), NOISE_16[..., :1]),
    "16.pgm": (encode_netpbm("P5", NOISE_16[..., :1], 65535), NOISE_16[..., :1]),
    "maxval.pgm": (encode_netpbm("P5", GREY % 16, 15), GREY % 16 * 17),
    "text.ppm": (encode_netpbm("P3", NOISE, 255), NOISE),
    "16.ppm": (encode_netpbm("P6", NOISE_16, 65535), NOISE_16),
    "float64.tif": (encode_tiff(NOISE_16 / 65535, photometric="rgb"), NOISE_16),
    "rotated planar float64.tif": (
        encode_tiff(
            np.rot90(NOISE_16 / 65535).transpose(2, 0, 1),
            photometric="rgb",
            planarconfig="separate",
            extratags=[(274, "H", 1, 6, True)],
        ),
        NOISE_16,
    ),
    "png.jpg": (encode_with_pillow("PNG"), NOISE),
    "no suffix": (encode_with_pillow("PNG"), NOISE),
    **{name: (content, NOISE) for name, content in IRREGULAR_TIFFS.items()},
}


@pytest.mark.parametrize("name", EXACT_FILES)
def test_pixels_and_header_are_read_exactly(tmp_path, name):
    content, expected = EXACT_FILES[name]
    for path in (write_file(tmp_path / name, content), Blob(name, lambda: content)):
        assert_array_equal(images.read_image(path).pixels, expected, strict=True)
        assert images.read_extent(path) == (min(expected.shape[:2]), expected.shape[2])
        assert images.read_header(path)[2] == expected.dtype.name


@pytest.mark.parametrize(("pixel_format", "dtype"), [("yuv444p", "u1"), ("yuv444p10le", "u2")])
def test_heic_is_upright_and_keeps_its_bit_depth(tmp_path, pixel_format, dtype):
    content = encode_heic(NOISE, quarter_turns=1, pixel_format=pixel_format)
    pixels = images.read_image(path := write_file(tmp_path / "IMG_1.HEIC", content)).pixels
    assert images.read_header(path)[2] == pixels.dtype == dtype
    assert_allclose(pixels / np.iinfo(dtype).max * 255, np.rot90(NOISE), atol=2)
    with pytest.raises(InputError, match=r"IMG_1\.HEIC: truncated"):
        images.read_image(write_file(path, content[:5000]))


def overwrite_middle(content):
    middle = len(content) // 2
    return content[:middle] + bytes(200) + content[middle + 200 :]


TILED = encode_tiff(tile=(32, 32), compression="zlib")
BAD_FILES = {
    "lzma.tif": (encode_tiff(tile=(32, 32), compression="lzma"), "encoding is unsupported.*LZMA"),
    "truncated.tif": (TILED[: len(TILED) // 2], "truncated"),
    "corrupt.tif": (overwrite_middle(TILED), "damaged"),
    "float64.tif": (encode_tiff(GREY / 255, tile=(32, 32))[:-500], "truncated"),
    "corrupt.gif": (overwrite_middle(encode_with_pillow("GIF")), "damaged"),
    "truncated.bmp": (encode_with_pillow("BMP")[:-500], "truncated"),
    "truncated.ppm": (encode_netpbm("P6", NOISE, 255)[:-500], "truncated"),
    "truncated text.ppm": (encode_netpbm("P3", NOISE, 255)[:-500], "truncated"),
    "huge.pgm": (b"P5 15000 10001 255\n", "over the limit of 150 megapixels"),
    "png.heic": (encode_with_pillow("PNG"), "not in the format of its suffix"),
    "ycbcr.tif": (encode_tiff(photometric="ycbcr"), "YCbCr is unsupported"),
    "empty.png": (b"", "truncated"),
    "raw.dng": (encode_tiff(), r"the format \.dng is unsupported"),
    "render.exr": (b"v/1\1" + bytes(100), r"the format \.exr is unsupported"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_an_undecodable_file_is_rejected_with_its_cause(tmp_path, name):
    content, cause = BAD_FILES[name]
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        images.read_image(write_file(tmp_path / name, content))


@pytest.mark.parametrize("suffix", ["tif", "gif", "webp", "png", "avif", "imagej.tif", "one.tif"])
def test_several_pages_are_rejected_with_their_count(tmp_path, suffix):
    path, frames = tmp_path / f"a.{suffix}", NOISE.transpose(2, 0, 1)
    if "." in suffix:
        tifffile.imwrite(
            path, frames, imagej=True, truncate=suffix == "one.tif", metadata={"axes": "CYX"}
        )
    else:
        save_image(
            path, frames[0], save_all=True, append_images=list(map(Image.fromarray, frames[1:]))
        )
    for reader in (images.read_image, images.read_extent):
        with pytest.raises(InputError, match=f"a.{suffix}: it has 3 pages"):
            reader(path)


def test_previews_are_not_counted_as_pages(tmp_path):
    with tifffile.TiffWriter(pyramid_path := tmp_path / "pyramid.tif") as tiff:
        for step in (1, 2, 4):
            tiff.write(NOISE[::step, ::step], subfiletype=int(step > 1), tile=(16, 16))
    assert_array_equal(images.read_pixels(pyramid_path), NOISE)
    previews = [Image.fromarray(NOISE[::2, ::2])]
    mpo_path = save_image(
        tmp_path / "a.jpg", NOISE, format="MPO", save_all=True, append_images=previews
    )
    assert_allclose(images.read_pixels(mpo_path), np.asarray(Image.open(mpo_path)), atol=1)


@pytest.mark.parametrize(
    "chunks",
    [
        {b"cICP": bytes([9, 16, 0, 1])},
        {b"sRGB": b"\0"},
        {b"gAMA": struct.pack(">I", 100_000), b"cHRM": struct.pack(">8I", *range(30000, 30008))},
    ],
)
def test_png_colour_chunks_are_copied_to_colour_results_only(tmp_path, chunks):
    info = PngImagePlugin.PngInfo()
    for chunk_type, data in chunks.items():
        info.add(chunk_type, data)
    path = save_image(tmp_path / "a.png", NOISE, pnginfo=info)
    alpha_result = copy_through_codec(path, codecs.DATA_IMAGE).read_bytes()
    result_path = copy_through_codec(path)
    assert_array_equal(load_image(result_path), NOISE)
    for content in (result_path.read_bytes(), images.encode_png(images.read_image(path))):
        Image.open(io.BytesIO(content)).verify()
        for chunk_type, data in chunks.items():
            assert content.partition(b"IDAT")[0].count(chunk_type + data) == 1
            assert chunk_type not in alpha_result


def encode_adobe_jpeg():
    exif = Image.Exif()
    exif[0x8769] = {0xA001: 0xFFFF, 0xA005: {1: "R03"}}
    return encode_with_pillow("JPEG", exif=exif)


def decode_srgb(value):
    return np.where(value <= 0.04045, value / 12.92, ((value + 0.055) / 1.055) ** 2.4)


# The published matrices from linear RGB to XYZ (D65).
P3_TO_XYZ = [[0.48657, 0.26567, 0.19822], [0.22897, 0.69174, 0.07929], [0, 0.04511, 1.04394]]
ADOBE_TO_XYZ = [
    [0.57667, 0.18556, 0.18823],
    [0.29734, 0.62736, 0.07529],
    [0.02703, 0.07069, 0.99134],
]
BT2020_TO_XYZ = [[0.63696, 0.14462, 0.16888], [0.2627, 0.678, 0.0593], [0, 0.02807, 1.06099]]
TAGGED_FILES = {
    "p3.avif": (lambda: encode_avif(12, 13), P3_TO_XYZ, decode_srgb),
    "linear.heic": (lambda: encode_heic(NOISE, 9, 8), BT2020_TO_XYZ, lambda value: value),
    "adobe.jpg": (encode_adobe_jpeg, ADOBE_TO_XYZ, lambda value: value**2.19921875),
}


@pytest.mark.parametrize("name", TAGGED_FILES)
def test_a_colour_space_code_becomes_an_equivalent_profile(tmp_path, name):
    encode, to_xyz, decode = TAGGED_FILES[name]
    result = Image.open(copy_through_codec(write_file(tmp_path / name, encode())))
    if name != "adobe.jpg":
        assert_allclose(np.asarray(result), NOISE, atol=3)
    displayed = ImageCms.profileToProfile(result, io.BytesIO(result.info["icc_profile"]), SRGB)
    expected = color.xyz2rgb(decode(np.asarray(result) / 255) @ np.transpose(to_xyz))
    assert_allclose(decode_srgb(np.asarray(displayed) / 255), decode_srgb(expected), atol=0.01)


def test_an_hdr_transfer_function_is_kept_as_cicp(tmp_path):
    result = copy_through_codec(write_file(tmp_path / "a.avif", encode_avif(9, 16))).read_bytes()
    assert b"cICP\x09\x10\0\1" in result
    assert b"iCCP" not in result


def test_lab_is_relative_to_d50(tmp_path, caplog):
    lab_profile = ImageCms.createProfile("LAB")
    lab = ImageCms.profileToProfile(Image.fromarray(NOISE), SRGB, lab_profile, outputMode="LAB")
    lab.save(tmp_path / "a.tif")
    exact = ImageCms.Flags.NOOPTIMIZE
    expected = ImageCms.profileToProfile(lab, lab_profile, SRGB, outputMode="RGB", flags=exact)
    logger = logging.getLogger("imagine_jax.io.interpretations")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, logger.name):
        assert_allclose(images.read_pixels(tmp_path / "a.tif"), np.asarray(expected), atol=2)
    logger.removeHandler(caplog.handler)
    assert "Lab (D50) is converted to sRGB" in caplog.text


def test_a_result_declares_no_resolution(tmp_path):
    result_path = copy_through_codec(
        path := save_image(tmp_path / "a.png", make_image(0), dpi=(300, 300))
    )
    for result in (result_path, io.BytesIO(images.encode_png(images.read_image(path)))):
        assert Image.open(result).info == {"Software": "imagine_jax"}
    assert (images.is_generated_file(result_path), images.is_generated_file(path)) == (True, False)


@pytest.mark.parametrize(
    ("value", "cause"), [(np.nan, "contain NaN"), (np.inf, "to inf"), (-3, "from -3 to 0.5")]
)
def test_invalid_probabilities_error_names_the_file(tmp_path, value, cause):
    np.save(path := tmp_path / "a.npy", np.float32([[[0.5, value]]]))
    with pytest.raises(InputError, match=f"a.npy: .*{cause}"):
        codecs.PROBABILITIES.decode(path)


@pytest.mark.parametrize(
    ("codec", "suffix"), [(codecs.PROBABILITIES, ".npz"), (codecs.MESH, ".glb")]
)
def test_unsupported_suffix_is_named_in_the_error(tmp_path, codec, suffix):
    with pytest.raises(InputError, match=f"the format {suffix} is unsupported"):
        codec.decode(write_file(tmp_path / f"a{suffix}", b"PK\3\4" + bytes(100)))
