"""Video propagation, on discs that move over a moving pattern."""

import json
import shutil
import weakref

import cv2
import jax
import numpy as np
import pytest
from conftest import (
    assert_same_model,
    extract_stored_run,
    load_image,
    make_image,
    parse_scores,
    read_directory,
    read_example_commands,
    run_cli,
    save_image,
    write_video,
)
from PIL import Image
from scipy import ndimage
from scipy.spatial.distance import cdist

import imagine_jax
from imagine_jax import bilateral
from imagine_jax.bilateral.filters import splat_and_slice
from imagine_jax.errors import InputError
from imagine_jax.evaluation.labelling.propagation import (
    compute_contour_accuracy,
    compute_region_similarity,
)
from imagine_jax.image.conversion import quantise_image
from imagine_jax.image.windows import Window
from imagine_jax.inference.labelling import tracking
from imagine_jax.io import images
from imagine_jax.io.codecs import PrimaryImage
from imagine_jax.models import temporal_filter
from imagine_jax.recipes import propagate
from imagine_jax.recipes.model import untrained
from imagine_jax.recipes.propagate.first_frame import create_first_frame_codec

SIZE_FLAGS = "--config.size.object=48", "--config.size.frame=72"
TINY_FLAGS = *SIZE_FLAGS, "--config.crop=32", "--config.frames=6", "--config.batch_size=3"
TINY_FLAGS += "--config.network.width=4", "--config.stage.examples=5", "--config.stage.kept=2"
TINY_FLAGS += "--config.optimiser.muon=false", "--config.optimiser.warmup_steps=0"
PALETTE = [0, 0, 0, 9, 9, 9, 9, 9, 9, 0, 90, 250, 9, 9, 9, 250, 250, 0]


def make_clip(seed=0, count=8, speed=3):
    """Return `count` frames, and label maps in which one disc is 3 and the other 5."""
    y, x = np.mgrid[:61, :83]
    background = cv2.resize(make_image(seed, 8, 12), (83 + count, 61)) // 3 + 130
    frames, labels = [], []
    for time in range(count):
        frame, label_map = background[:, time : time + 83].copy(), np.zeros((61, 83), np.uint8)
        discs = (3, 16, 20 + speed * time, (200, 40, 40)), (5, 44, 60 - 2 * time, (10, 20, 120))
        for label, row, column, colour in discs:
            is_disc = np.hypot(y - row, x - column) < 11
            frame[is_disc], label_map[is_disc] = colour, label
        frames.append(frame)
        labels.append(label_map)
    return np.array(frames), np.array(labels)


def convert_to_grey(frames):
    return np.array([cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames])


def write_frames(directory, frames):
    for index, frame in enumerate(frames):
        save_image(directory / f"{5 * index}.png", frame)
    return directory


def save_palette_image(path, labels):
    image = Image.fromarray(labels)
    image.putpalette(PALETTE)
    image.save(path)
    return path


def run_apply(clip, first, output, *extra_flags):
    flags = f"--first={first}", f"--out={output}", "--overwrite", *SIZE_FLAGS
    return run_cli("apply", "propagate", clip, *flags, *extra_flags)


def build_untrained_model(**overrides):
    config = propagate.defaults()
    config.update(size={"object": 48, "frame": 72}, **overrides)
    return untrained(config)


def test_fused_splat_and_slice_matches_the_lattice():
    rng = np.random.default_rng(0)
    features, values = 2 * rng.random((90, 3), np.float32), rng.random((50, 2), np.float32)
    features[-5:] += 50 * np.arange(1, 6)[:, None]
    lattice = bilateral.build_lattice(features[:50], features[50:])
    expected = bilateral.slice_out(lattice, bilateral.splat(lattice, values))
    actual = jax.jit(splat_and_slice)(features.T, values)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_warping_matches_scipy_and_static_flow_aligns_windows():
    rng, frame = np.random.default_rng(0), make_image(1, 90, 120) / np.float32(255)
    flow = np.float32(rng.normal(0, 4, (90, 120, 2)))
    positions = np.indices((90, 120)) + np.moveaxis(flow[..., ::-1], -1, 0)
    expected = ndimage.map_coordinates(frame[..., 1], positions, order=1, mode="nearest")
    np.testing.assert_allclose(
        jax.jit(temporal_filter.warp_by_flow)(frame, flow)[..., 1], expected, atol=1e-4
    )
    earlier, later = Window(5, 10, 80, 100), Window(20, 30, 50, 45)
    warped = jax.jit(temporal_filter.warp_by_flow)(
        earlier.crop_frame(frame, 120), later.compute_static_flow(earlier, 120)
    )
    assert np.abs(warped - later.crop_frame(frame, 120)).mean() < 0.005


@pytest.mark.parametrize("seed", range(3))
def test_davis_metrics_match_brute_force(seed):
    fields = ndimage.gaussian_filter(
        np.random.default_rng(seed).normal(size=(2, 120, 260)), (0, 9, 9)
    )
    actual, truth = fields[0] > 0, fields[0] + fields[1] / 2 > 0
    contours = [
        ndimage.generic_filter(x * 1, np.ptp, 2, origin=-1, mode="nearest") for x in (actual, truth)
    ]
    is_near = cdist(*map(np.argwhere, contours)) <= 3
    fractions = is_near.any(axis=0).mean(), is_near.any(axis=1).mean()
    f_measure = 2 / sum(1 / x for x in fractions)
    iou = (actual & truth).sum() / (actual | truth).sum()
    assert compute_contour_accuracy(actual, truth) == pytest.approx(f_measure)
    assert compute_region_similarity(actual, truth) == iou
    empty = np.zeros_like(truth)
    assert compute_region_similarity(empty, empty) == compute_contour_accuracy(empty, empty) == 1
    assert compute_region_similarity(empty, truth) == compute_contour_accuracy(empty, truth) == 0


@pytest.mark.parametrize("flow", [True, False])
def test_mask_tracks_its_object_until_it_leaves_the_frame(flow):
    frames, labels = make_clip(count=24, speed=4)
    actual = build_untrained_model(flow=flow)(frames=frames / 255, first=labels[0] == 3)["values"]
    assert (actual.shape, actual.dtype) == (labels.shape, np.float32)
    np.testing.assert_array_equal(actual[0], labels[0] == 3)
    for mask, truth in zip(actual[:14], labels[:14], strict=True):
        assert compute_region_similarity(mask > 0.5, truth == 3) > 0.85
    assert actual[21:].max() < 0.5


def test_long_clip_has_bounded_memory_and_no_recompilation():
    (frames, labels), frame_references, counts = make_clip(), [], set()

    def generate_frames():
        for index in range(30):
            frame = frames[abs(index % 14 - 7)] / np.float32(255)
            frame_references.append(weakref.ref(frame))
            yield frame

    results = propagate.follow(build_untrained_model(), generate_frames(), labels[7])
    for index, actual in enumerate(results):
        assert np.mean(actual == labels[abs(index % 14 - 7)]) > 0.98
        assert sum(frame() is not None for frame in frame_references) <= 3
        program_counts = (
            tracking._filter_history._cache_size(),
            tracking._average_filters._cache_size(),
        )
        counts |= {(program_counts, len(jax.live_arrays()))} if index > 1 else set()
    assert len({program_counts for program_counts, _ in counts}) == 1
    assert max(x for _, x in counts) - min(x for _, x in counts) < 20


@pytest.mark.parametrize("size", [(1, 1), (2, 300)])
def test_empty_and_full_masks_are_preserved_at_any_size(size):
    frames = np.random.default_rng(0).random((3, *size, 1), np.float32)
    for value in (False, True):
        actual = build_untrained_model()(frames=frames, first=np.full(size, value))["values"]
        np.testing.assert_array_equal(actual > 0.5, np.full((3, *size), value))


def test_invalid_arrays_raise_input_errors():
    frames, labels = make_clip(count=2)
    with pytest.raises(InputError, match="frame 0 is 83x61 but `first` is 61x83"):
        build_untrained_model()(frames=frames / 255, first=labels[0].T)
    with pytest.raises(InputError, match="from 0 to 1"):
        build_untrained_model()(frames=frames, first=labels[0])
    with pytest.raises(InputError, match="this model propagates colour"):
        build_untrained_model(use="colour")(frames=frames / 255, first=labels[0])


@pytest.mark.parametrize("use", ["auto", "labels"])
def test_several_objects_keep_their_indices_and_palette(tmp_path, use):
    frames, labels = make_clip()
    clip = write_frames(tmp_path / "clip", frames)
    first, output = save_palette_image(clip / "mask.png", labels[0]), clip / "out"
    for _ in range(2):
        result = run_apply(clip, first, output, f"--config.use={use}", "--fps=12.5")
        assert result.exit_code == 0, result.stderr
    assert "8/8" in result.stderr
    for index, truth in enumerate(labels):
        actual = Image.open(output / f"{5 * index}.png")
        assert actual.getpalette() == PALETTE
        for label in (3, 5):
            assert compute_region_similarity(np.asarray(actual) == label, truth == label) > 0.85
    overlay = cv2.VideoCapture(str(output / "overlay.mp4"))
    assert (overlay.get(cv2.CAP_PROP_FPS), overlay.get(cv2.CAP_PROP_FRAME_COUNT)) == (12.5, 8)
    np.testing.assert_allclose(overlay.read()[1][16, 20, ::-1], [100, 65, 145], atol=10)


def encode_annotations(labels, frame):
    colours = np.uint8([[0, 0, 0, 0]] * 3 + [[255, 0, 0, 255]] * 2 + [[0, 255, 0, 255]])[labels]
    outline = ndimage.binary_dilation(labels > 0) & (labels == 0)
    return {
        "on a clear layer": colours,
        "on black": colours[..., :3],
        "on white": np.where(labels[..., None] > 0, colours[..., :3], np.uint8(255)),
        "in greys": np.uint8([0, 0, 0, 100, 0, 255])[labels],
        "in dark grey and white": np.uint8([0, 0, 0, 50, 0, 255])[labels],
        "numbered on white": np.where(labels > 0, labels, np.uint8(255)),
        "with a void outline": np.where(outline, np.uint8(255), labels),
        "black on white": np.uint8(labels != 3) * np.uint8(255),
        "cut out": np.dstack([frame, np.uint8(labels == 3) * np.uint8(255)]),
    }


def test_common_annotation_encodings_are_tracked(tmp_path):
    frames, labels = make_clip(count=4)
    clip = write_frames(tmp_path / "clip", frames)
    save_image(clip / "old mask.png", labels[0])
    for name, annotation in encode_annotations(labels[0], frames[0]).items():
        result = run_apply(clip, save_image(tmp_path / "first.png", annotation), tmp_path / name)
        objects = [3] if name in ("black on white", "cut out") else [3, 5]
        assert f"Tracking {len(objects)} object" in result.stderr, name
        actual = load_image(tmp_path / name / "15.png")
        assert len([*(tmp_path / name).glob("*.png")]) == 4
        for truth in (labels[3] == n for n in objects):
            value = actual[ndimage.binary_erosion(truth, iterations=8)][0]
            assert compute_region_similarity((actual == value).all(axis=-1), truth) > 0.8, name


def test_alpha_from_layers_is_a_valid_first_frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frames = make_clip(count=2)[0][:, :60, :82]
    extract_stored_run("layers", tmp_path / "stored").rename("layers_run")
    write_video(tmp_path / "clip.mp4", frames)
    save_image(tmp_path / "frame.png", frames[0])
    cutout_command, propagate_command = read_example_commands("propagate.md")[3:5]
    assert run_cli(*cutout_command).exit_code == 0
    alpha = imagine_jax.load("layers_run")(image=frames[0] / np.float32(255))["alpha"]
    for name in ("alpha", "foreground"):
        result = run_cli(
            *(x.replace("alpha", name) for x in propagate_command), "--overwrite", *SIZE_FLAGS
        )
        assert result.exit_code == 0, result.stderr
        actual = load_image(tmp_path / "masks" / "00000.png")
        np.testing.assert_array_equal(actual, 255 * (alpha > 0.5))
    actual = build_untrained_model()(frames=frames / 255, first=alpha)["values"]
    assert actual.shape == frames.shape[:3]
    np.testing.assert_array_equal(actual[0], alpha[..., 0])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_alpha_files_are_thresholded_at_one_half(tmp_path, dtype):
    frames, labels = make_clip(count=2)
    clip, rng = write_frames(tmp_path / "clip", frames), np.random.default_rng(0)
    noise = rng.uniform(0, 0.4, labels[0].shape)
    soft, faint = noise + 0.6 * (labels[0] == 3), (noise > 0.39) / 255
    for name, channels, truth in (
        ("soft.alpha", [soft], labels[1] == 3),
        ("saved again.alpha", [soft, soft, soft, 1 + 0 * soft], labels[1] == 3),
        ("renamed", [soft], labels[1] == 3),
        ("renamed cut-out", [1 - frames[0] / 255, soft], labels[1] == 3),
        ("faint.alpha", [faint], False),
        ("empty.ALPHA", [0 * soft], False),
        ("faint.foreground", [frames[0] / 255, faint], False),
    ):
        first = tmp_path / f"{name}.png"
        first.write_bytes(
            images.encode_png(images.DecodedImage(quantise_image(np.dstack(channels), dtype)))
        )
        result = run_apply(clip, first, tmp_path / "out")
        assert ("marks nothing" in result.stderr) == (truth is False), name
        mask = load_image(tmp_path / "out/5.png")[..., 0] == 255
        assert compute_region_similarity(mask, truth) > 0.85, name
    result = run_apply(
        clip, save_image(tmp_path / "external.png", quantise_image(soft, dtype)), tmp_path / "out"
    )
    assert "name it external.alpha.png" in result.errors[0]


def test_a_result_with_many_grey_labels_is_not_read_as_an_opacity(tmp_path):
    labels = np.kron(
        np.uint8(np.random.default_rng(0).permutation(100)).reshape(10, 10),
        np.ones((6, 8), np.uint8),
    )
    path = tmp_path / "first.png"
    path.write_bytes(images.encode_png(images.DecodedImage(labels[..., None])))
    first = create_first_frame_codec("auto", "auto").decode(
        path, PrimaryImage(path, make_image(0, 60, 80))
    )
    np.testing.assert_array_equal(first.array, labels)


def test_frame_coloured_in_the_clip_directory_remains_its_first_frame(tmp_path):
    frames, _ = make_clip(count=3, speed=1)
    clip = write_frames(tmp_path / "clip", [frames[0], *convert_to_grey(frames[1:])])
    assert run_apply(clip, clip / "0.png", tmp_path / "out").exit_code == 0
    np.testing.assert_array_equal(load_image(tmp_path / "out" / "0.png"), frames[0])
    np.testing.assert_allclose(
        convert_to_grey([load_image(tmp_path / "out" / "5.png")]),
        convert_to_grey(frames[1:2]),
        atol=3,
    )


def test_rotated_greyscale_video_is_colourised(tmp_path):
    frames = make_clip()[0][:, :60, :82]
    stored = np.rot90(convert_to_grey(frames), axes=(1, 2))[..., None].repeat(3, axis=-1)
    clip = write_video(tmp_path / "old.mp4", stored, display_rotation=(-90, False))
    first = save_image(tmp_path / "first.jpg", frames[0], quality=95)
    result = run_apply(clip, first, tmp_path / "out")
    assert result.exit_code == 0, result.stderr
    error = np.abs(load_image(tmp_path / "out" / "00007.png") - frames[7].astype(int)).mean()
    grey_error = np.abs(convert_to_grey(frames)[7, ..., None] - frames[7].astype(int)).mean()
    assert error < 0.35 * grey_error
    overlay = cv2.VideoCapture(str(tmp_path / "out" / "overlay.mp4"))
    assert (overlay.get(cv2.CAP_PROP_FPS), overlay.read()[1].shape) == (10, (60, 82, 3))


def test_clip_errors_keep_the_finished_frames(tmp_path):
    frames, labels = (x[:, :60, :82] for x in make_clip(count=20, speed=1))
    clips, first_frames, output = tmp_path / "clips", tmp_path / "first_frames", tmp_path / "out"
    write_frames(clips / "mixed", [*frames[:3], frames[3, :50]])
    write_frames(clips / "empty", frames[:2])
    write_frames(clips / "unlabelled", frames[:2])
    video = write_video(clips / "cut.mkv", frames)
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 3 // 4])
    for name, value in (("cut", 255), ("mixed/0", 1), ("empty", 0)):
        save_image(first_frames / f"{name}.png", np.uint8(labels[0] == 3) * np.uint8(value))
    result = run_apply(clips, first_frames, output)
    truncated, mixed, unlabelled = result.errors
    assert result.exit_code == 1
    assert "truncated" in truncated
    assert "neither unlabelled.*" in unlabelled
    assert all(part in mixed for part in ("0.png is 82x60", "15.png is 82x50", "The 3 frames"))
    assert "empty.png marks nothing" in result.stderr
    assert not load_image(output / "empty" / "5.png").any()
    mask = load_image(output / "mixed" / "10.png")[..., 0] == 1
    assert compute_region_similarity(mask, labels[2] == 3) > 0.85
    overlay = cv2.VideoCapture(str(output / "cut" / "overlay.mp4"))
    assert 2 < len([*(output / "cut").glob("*.png")]) == overlay.get(cv2.CAP_PROP_FRAME_COUNT)


def test_user_files_are_never_overwritten(tmp_path):
    frames, labels = make_clip(count=2)
    clip, masks = write_frames(tmp_path / "clip", frames), write_frames(tmp_path / "masks", labels)
    write_video(tmp_path / "videos" / "overlay.mp4", frames[:, :60, :82])
    assert run_apply(clip, masks, tmp_path / "out").exit_code == 0
    before = read_directory(tmp_path)
    for first, output in (
        ("masks/0", "masks"),
        ("masks/0", "videos"),
        ("out/0", "out"),
        ("masks/0", "clip"),
    ):
        (error,) = run_apply(clip, tmp_path / f"{first}.png", tmp_path / output).errors
        assert "choose another --out" in error
    assert read_directory(tmp_path) == before


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Return a directory with three clips, one of them a video. Some frames have no labels."""
    root = tmp_path_factory.mktemp("clips")
    for seed in range(3):
        frames, labels = (x[:, :60, :82] for x in make_clip(seed))
        if seed:
            write_frames(root / "clips" / f"{seed}", frames)
        else:
            write_video(root / "clips" / "0.mp4", frames)
        for index in (0, 1, 2, 4, 5, 7):
            name = 5 * index if seed else f"{index:05d}"
            save_image(root / "labels" / f"{seed}" / f"{name}.png", labels[index] // 2)
    return root


def run_train(data_directory, workdir, steps, *extra_flags):
    """Train without the per-frame filter, which is slow to compile and is tested for objects."""
    flags = (
        "--config.network.bilateral=false",
        f"--config.inputs={data_directory / 'clips'}",
        f"--workdir={workdir}",
        f"--config.steps={steps}",
    )
    return run_cli("train", "propagate", *flags, *TINY_FLAGS, *extra_flags)


def test_objects_are_learned_in_stages_that_resume_exactly(data_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(data_directory, tmp_path, dirs_exist_ok=True))
    apply_untrained, train_command, apply_trained = read_example_commands("propagate.md")[:3]
    extra_flags = *TINY_FLAGS, "--config.steps=25", "--config.stage.steps=15"
    extra_flags += "--config.save_every=20", "--config.fold=1", "--config.stage.kept=1"
    scores = parse_scores(run_cli(*train_command, *extra_flags))
    assert scores["region_j"] > 0.85 > scores["copy_region_j"]
    assert json.loads(run_cli("evaluate", "run", "--json").stdout) == pytest.approx(
        scores, abs=1e-4
    )
    # Simulate a run that was killed after the checkpoint in the middle of the second stage.
    shutil.copytree("run", "resumed", ignore=shutil.ignore_patterns("25", "model.npz"))
    result = run_cli(*train_command, *extra_flags, "--workdir=resumed")
    assert "Resuming from step 20" in result.stderr
    assert_same_model(tmp_path / "run", tmp_path / "resumed")
    assert imagine_jax.load("run").saved.metadata["checks_labels"]

    frames, labels = (x[:, :60, :82] for x in make_clip(9, count=2))
    write_video(tmp_path / "clip.mp4", frames)
    write_frames(tmp_path / "frames", frames)
    save_image(tmp_path / "mask.png", np.uint8(labels[0] == 3))
    for command, name in (([*apply_untrained, *SIZE_FLAGS], "00001"), (apply_trained, "5")):
        assert run_cli(*command, "--overwrite").exit_code == 0
        mask = load_image(tmp_path / f"masks/{name}.png")[..., 0] > 0
        assert compute_region_similarity(mask, labels[1] == 3) > 0.85
    soft = np.where(labels[0] == 3, 0.8, 0.1)[..., None]
    actual = imagine_jax.load("run")(frames=frames / 255, first=soft)["values"]
    assert compute_region_similarity(actual[1] > 0.5, labels[1] == 3) > 0.85


def test_grey_or_sparsely_labelled_clips_are_rejected(tmp_path):
    frames, labels = make_clip()
    for name in "abc":
        write_frames(tmp_path / "clips" / name, convert_to_grey(frames))
        for index in (0, 7):
            save_image(tmp_path / "labels" / name / f"{5 * index}.png", labels[index])
    assert "are grey" in run_train(tmp_path, tmp_path / "run", 1).errors[0]
    result = run_train(tmp_path, tmp_path / "run", 1, f"--config.labels={tmp_path / 'labels'}")
    assert "within --config.frames" in result.errors[0]
    assert not (tmp_path / "run").exists()


def test_ambiguous_label_is_unknown_only_for_a_run_that_began_unchecked(data_directory, tmp_path):
    for path in shutil.copytree(data_directory / "labels", tmp_path / "labels").rglob("*.png"):
        save_image(path, np.uint8([0, 85, 255])[load_image(path)])
    config = propagate.defaults()
    config.update(
        inputs=str(data_directory / "clips"), labels=str(tmp_path / "labels"), use="labels"
    )
    for stored_metadata in (None, {"use": "labels", "checks_labels": True}):
        with pytest.raises(InputError, match="255 could be a label or unknown"):
            propagate.RECIPE.load_dataset(config, stored_metadata).load_training_data()
    train, evaluation, *_ = propagate.RECIPE.load_dataset(config, {"use": "labels"})
    assert [clip.classes.others for _, clip in [*train, *evaluation]] == [{"255": -1}] * 3


def test_colour_is_learned_without_labels(data_directory, tmp_path):
    scores = parse_scores(run_train(data_directory, tmp_path, 5))
    assert scores["psnr"] > scores["copy_psnr"] + 3
    with pytest.raises(InputError, match="this model propagates colour"):
        imagine_jax.load(tmp_path)(frames=np.zeros((2, 4, 4, 1)), first=np.ones((4, 4), bool))


def test_labels_are_learned_with_a_segmenter_that_the_model_keeps(data_directory, tmp_path):
    segmenter = extract_stored_run("segment", tmp_path / "segment")
    extra_flags = f"--config.labels={data_directory / 'labels'}", f"--config.segmenter={segmenter}"
    scores = parse_scores(run_train(data_directory, tmp_path / "run", 5, *extra_flags))
    assert scores["mean_iou"] > max(scores["segmenter_mean_iou"], scores["copy_mean_iou"]) + 0.05
    shutil.rmtree(tmp_path / "segment")
    paths = {"inputs": data_directory / "clips" / "1", "truth": data_directory / "labels"}
    file_scores = imagine_jax.load(tmp_path / "run").evaluate(**paths)
    assert file_scores["mean_iou"] > file_scores["segmenter_mean_iou"] + 0.05
    flags = f"--first={paths['truth']}", f"--out={tmp_path / 'out'}"
    assert run_cli("apply", tmp_path / "run", paths["inputs"], *flags).exit_code == 0
    actual, expected = (load_image(x / "10.png") for x in (tmp_path / "out", paths["truth"] / "1"))
    assert np.mean(actual == expected) > 0.9


def run_evaluate(inputs, truth, *extra_flags):
    flags = f"--inputs={inputs}", f"--truth={truth}"
    return run_cli("evaluate", "propagate", *flags, *SIZE_FLAGS, *extra_flags)


def test_evaluate_scores_the_labelled_frames_after_the_first(tmp_path):
    frames, labels = make_clip(count=6)
    clip, truth = write_frames(tmp_path / "clip", frames), tmp_path / "truth"
    # The background is white, and the first labelled frame is the second.
    for index in (1, 3, 4):
        save_image(truth / f"{5 * index}.png", np.uint8([255, 0, 0, 60, 0, 120])[labels[index]])

    def compute_mean_iou(predictions, object_labels):
        masks = [(predictions[i] == n, labels[i] == n) for i in (3, 4) for n in object_labels]
        return np.mean([(a & b).sum() / (a | b).sum() for a, b in masks])

    scores = parse_scores(run_evaluate(clip, truth))
    values = build_untrained_model()(frames=frames[1:] / 255, first=labels[1])["values"]
    assert scores["region_j"] == pytest.approx(compute_mean_iou([0, *values], (3, 5)), abs=0.01)
    assert scores["copy_region_j"] == pytest.approx(
        compute_mean_iou([labels[1]] * 6, (3, 5)), abs=1e-3
    )
    assert scores["flow_region_j"] > scores["copy_region_j"]
    assert scores["files"] == 1

    scores = parse_scores(run_evaluate(clip, truth, "--config.use=labels", "--config.unknown=none"))
    assert scores["copy_accuracy"] == pytest.approx(np.mean(labels[3:5] == labels[1]), abs=1e-3)

    assert "leave out --first" in run_evaluate(clip, truth, f"--first={truth}").errors[0]
    assert "fewer than two frames" in run_evaluate(clip, truth / "5.png").errors[0]
    save_image(truth / "20.png", load_image(truth / "20.png")[:50])
    save_image(truth / "21.png", labels[0])
    result = run_evaluate(clip, truth)
    assert "20.png is 83x50" in result.errors[0]
    assert f"no frame matches: {truth / '21.png'}" in result.stderr


@pytest.mark.parametrize("height", [61, 5])
def test_evaluate_scores_colour_against_the_colour_clips(tmp_path, height):
    frames = make_clip(count=3)[0][:, :height]
    clip = write_frames(tmp_path / "grey", convert_to_grey(frames))
    truth = write_frames(tmp_path / "colour", frames)
    colours = frames / 255
    luma = (colours @ [0.299, 0.587, 0.114])[..., None]
    copies = np.clip(convert_to_grey(frames)[..., None] / 255 + (colours - luma)[0], 0, 1)
    expected = np.mean(-10 * np.log10(np.mean((copies - colours)[1:] ** 2, axis=(1, 2, 3))))
    assert parse_scores(run_evaluate(clip, truth))["copy_psnr"] == pytest.approx(expected, abs=0.02)

    assert "is grey" in run_evaluate(clip, clip, "--config.use=colour").errors[0]
    (truth / "10.png").unlink()
    assert "has 3 frames but" in run_evaluate(clip, truth).errors[0]
