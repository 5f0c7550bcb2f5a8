"""Video decoding and encoding: orientation, truncation, timestamps and colour."""

from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from conftest import make_image, write_video

from imagine_jax.errors import InputError
from imagine_jax.io import clips, videos

PANORAMA = cv2.resize(make_image(0, 8, 24), (144, 48))
FRAMES = [PANORAMA[:, 2 * n : 2 * n + 64] for n in range(40)]


def read_frames(path):
    (clip,) = clips.find_clips(path)
    return (frame.image.pixels for frame in clips.read_clip(clip))


def compute_mean_error(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    return np.abs(np.subtract(actual, expected, dtype=float)).mean()


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_display_matrix_is_applied(tmp_path, degrees, is_mirrored):
    path = write_video(tmp_path / "phone.MOV", FRAMES[:2], display_rotation=(degrees, is_mirrored))
    decoded, expected = next(read_frames(path)), np.rot90(FRAMES[0], degrees // 90)
    assert compute_mean_error(decoded, expected[:, ::-1] if is_mirrored else expected) < 8
    if not is_mirrored:
        assert compute_mean_error(decoded, cv2.VideoCapture(str(path)).read()[1][..., ::-1]) < 3


@pytest.mark.parametrize("name", ["a.mp4", "streamed.mp4", "a.mkv", "a.avi", "a.flv"])
@pytest.mark.parametrize("kept_fraction", [0.6, 0.8])
def test_truncated_video_yields_intact_frames_and_then_raises(tmp_path, name, kept_fraction):
    options = {"movflags": "faststart"} if name == "streamed.mp4" else {}
    path = write_video(tmp_path / name, FRAMES, **options)
    all_frames, decoded = list(read_frames(path)), []
    assert compute_mean_error(all_frames, FRAMES) < 8
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=f"{name}: .*truncated"):
        decoded.extend(read_frames(path))
    assert (name == "a.mp4") == (not decoded)
    np.testing.assert_equal(decoded, all_frames[: len(decoded)])


def test_video_trimmed_by_an_edit_list_is_not_reported_as_truncated(tmp_path):
    path = write_video(tmp_path / "trimmed.mp4", FRAMES, timestamps=range(-15, 25))
    assert compute_mean_error(list(read_frames(path)), FRAMES[15:]) < 8


@pytest.mark.parametrize("frame_indices", [range(5), (0, 1, 2, 6, 7)])
def test_written_video_keeps_timestamps_and_colours(tmp_path, frame_indices):
    frame_rate, path = Fraction(30000, 1001), tmp_path / "out.mp4"
    with videos.open_video_writer(path) as write_frame:
        for frame, frame_index in zip(FRAMES, frame_indices, strict=False):
            write_frame(
                frame[:47, :63],
                videos.FrameMetadata(frame_index / frame_rate, frame_rate, Fraction(4, 3)),
            )
    decoded, frame_metadata = zip(*videos.read_video(path), strict=True)
    assert [metadata.seconds * frame_rate for metadata in frame_metadata] == list(frame_indices)
    assert frame_metadata[0].pixel_aspect_ratio == Fraction(4, 3)
    assert compute_mean_error(np.array(decoded)[:, :47, :63], np.array(FRAMES)[:5, :47, :63]) < 8
    assert videos.is_generated_file(path)
    assert not videos.is_generated_file(write_video(tmp_path / "user.mp4", FRAMES[:2]))
    if frame_indices == range(5):
        assert cv2.VideoCapture(str(path)).get(cv2.CAP_PROP_FPS) == pytest.approx(float(frame_rate))


def test_non_video_error_names_the_file(tmp_path):
    write_video(tmp_path / "other.mp4", FRAMES[:2])
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    (tmp_path / "empty.mp4").touch()
    with av.open(tmp_path / "sound.mkv", "w") as container:
        audio_frame = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), "s16", "mono")
        audio_frame.sample_rate = 8000
        container.mux(container.add_stream("pcm_s16le", 8000, layout="mono").encode(audio_frame))
    for name in ("list.mp4", "empty.mp4", "sound.mkv"):
        with pytest.raises(InputError, match=f"{name}: .*(not a video|no video stream)"):
            next(read_frames(tmp_path / name))


BT601_WEIGHTS, BT709_WEIGHTS, BT2020_WEIGHTS = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)
CRIMSON = np.array([200, 40, 90])


def write_flat_video(path, size, luma_weights, is_full_range=False, **tags):
    """Encode `CRIMSON` by the definition of YCbCr, with the red and blue `luma_weights`."""
    (red, green, blue), (kr, kb) = CRIMSON / 255, luma_weights
    luma = kr * red + (1 - kr - kb) * green + kb * blue
    black, luma_span, chroma_span = (0, 255, 255) if is_full_range else (16, 219, 224)
    chroma = 128 + chroma_span * np.array([(blue - luma) / (1 - kb), (red - luma) / (1 - kr)]) / 2
    samples = np.rint([black + luma_span * luma, *chroma]).astype(np.uint8)
    planes = samples.repeat(np.array([4, 1, 1]) * size[0] * size[1] // 4).reshape(-1, size[0])
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 10, {"preset": "ultrafast", "qp": "0"})
        tags |= {"width": size[0], "height": size[1], "color_range": 2 * is_full_range}
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        container.mux(
            [*stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")), *stream.encode()]
        )
    return path


@pytest.mark.parametrize("is_full_range", [False, True])
@pytest.mark.parametrize(
    ("size", "luma_weights", "tags"),
    [
        ((1280, 544), BT709_WEIGHTS, {}),
        ((720, 960), BT709_WEIGHTS, {}),
        ((720, 576), BT601_WEIGHTS, {}),
        ((1280, 720), BT601_WEIGHTS, {"colorspace": 6}),
        ((64, 48), BT709_WEIGHTS, {"colorspace": 1}),
        ((64, 48), BT2020_WEIGHTS, {"colorspace": 9}),
    ],
)
def test_the_matrix_follows_the_tag_or_else_the_frame_size(
    tmp_path, size, luma_weights, tags, is_full_range
):
    path = write_flat_video(tmp_path / "a.mp4", size, luma_weights, is_full_range, **tags)
    np.testing.assert_allclose(next(videos.read_video(path))[0][0, 0], CRIMSON, atol=2)


def test_a_written_video_keeps_the_primaries_and_transfer_function(tmp_path):
    hlg_tags = {"colorspace": 9, "color_primaries": 9, "color_trc": 18}
    path = write_flat_video(tmp_path / "a.mp4", (64, 48), BT2020_WEIGHTS, **hlg_tags)
    with videos.open_video_writer(tmp_path / "out.mp4") as write_frame:
        write_frame(*next(videos.read_video(path)))
    with av.open(tmp_path / "out.mp4") as container:
        frame = next(container.decode(video=0))
    assert (frame.color_primaries, frame.color_trc) == (9, 18)
    np.testing.assert_allclose(frame.to_ndarray(format="rgb24")[0, 0], CRIMSON, atol=4)


def test_unsupported_suffix_is_named_in_the_error(tmp_path):
    (tmp_path / "a.glb").write_bytes(b"glTF" + bytes(100))
    with pytest.raises(InputError, match=r"the format \.glb is unsupported"):
        next(videos.read_video(tmp_path / "a.glb"))
