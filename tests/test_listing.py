"""Finding input files, pairing them, and ordering frames."""

import random
from pathlib import Path

import numpy as np
import pytest
from conftest import make_hole_mask, make_image, run_cli, save_image, write_video

from imagine_jax.cli.console import print_log_records
from imagine_jax.errors import InputError
from imagine_jax.io import clips, listing
from imagine_jax.io.interpretations import report_interpretation


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.mark.parametrize(
    ("source", "holes", "expected"),
    [
        ("photos/day2/1.png", ["day1/1"], [None]),
        ("photos/day2/1.png", ["day1/1", "day2/1", "1"], ["day2/1"]),
        ("photos/day2/1.png", ["1"], ["1"]),
        ("photos/day1", ["day1/1", "day2/1", "day2/2"], ["day1/1", None]),
        ("photos/day2", ["1_mask"], ["1_mask"]),
        ("photos/day2", ["1_old"], [None]),
        ("photos", ["1", "2"], [None, "2", None]),
        ("photos", ["day1/1_mask", "day1/2_mask"], ["day1/1_mask", "day1/2_mask", None]),
    ],
)
def test_paired_file_matches_the_tail_of_the_input_path(tmp_path, source, holes, expected):
    create_files(tmp_path / "photos", "day1/1.png", "day1/2.png", "day2/1.png")
    create_files(tmp_path / "holes", *(f"{stem}.png" for stem in holes))
    paired_files = listing.find_paired_files(tmp_path / "holes", {".png"}, [])
    for file, stem in zip(listing.list_files(tmp_path / source, {".png"}), expected, strict=True):
        if stem:
            assert paired_files.find_match(file) == tmp_path / f"holes/{stem}.png"
        else:
            with pytest.raises(InputError, match="has no file named"):
                paired_files.find_match(file)


def test_unsupported_and_unused_files_are_named(workdir, tmp_path):
    save_image(tmp_path / "in/a.png", make_image(0))
    create_files(tmp_path / "in", "b.exr", "c.DNG", "d.glb", "e.mov", ".hidden.png")
    for stem in "az":
        save_image(tmp_path / f"holes/{stem}.png", make_hole_mask())
    flags = f"--hole={tmp_path}/holes", f"--out={tmp_path}/out"
    result = run_cli("apply", workdir, tmp_path / "in", *flags)
    assert result.exit_code == 0
    assert "Skipped 5" in result.stderr
    for name in ("b.exr", "c.DNG", "d.glb", "e.mov"):
        assert (
            f"{name[1:].lower()} files are unsupported here: {tmp_path}/in/{name}" in result.stderr
        )
    assert f"not used, since no input matches: {tmp_path}/holes/z.png\n" in result.stderr


def test_an_interpretation_is_printed_once_with_its_file_count(capsys):
    with print_log_records():
        for source, text in ("ax", "ax", "bx", "by", "cx"):
            report_interpretation(source, text)
    _, stderr = capsys.readouterr()
    assert stderr == "a: x\nb: y\n3 files in all: x\n"


@pytest.mark.parametrize(
    "stems",
    [
        ["Shot 1", "shot 2", "shot 03", "shot_4", "shot-5", "shot10", "shot 100"],
        ["t=0.05", "t=0.1", "t=0.25", "t=0.5", "t=1", "t=1.25", "t=10"],
        ["z_-10", "z_-2", "z_-0.5", "z_0", "z_3"],
        ["video (1)-001", "video (1)-002", "video (1)-007"],
        ["cam2.8", "cam2.9", "cam2.10", "cam2.11"],
        ["z_-1", "z_0", "z_1"],
        ["frame-1", "frame-2", "frame-10"],
        ["take1.1", "take1.2", "take1.9", "take1.10", "take1.11"],
        ["2024-06-12 9.59.58", "2024-06-12 9.59.59", "2024-06-12 10.0.0", "2024-06-13 1.0.0"],
        ["clip", "clip (1)", "clip (2)", "clip (10)"],
        ["\u0662", "\u0669", "\u0661\u0660"],
    ],
)
def test_numbers_in_frame_names_sort_as_numbers(stems):
    expected = tuple(Path(f"{stem}.png") for stem in stems)
    for seed in range(3):
        assert clips.sort_frames(random.Random(seed).sample(expected, len(stems))) == expected


def test_find_clips_returns_each_clip_with_its_frames(tmp_path):
    names, frame = ["Shot 1.PNG", "shot 2.jpg", "shot 03.png", "shot 10.jpg"], make_image(0)
    for name in [*names, ".hidden.png", "masks/0.png", "masks/1.png", "../poster.jpg"]:
        save_image(tmp_path / "día" / name, frame)
    write_video(tmp_path / "a%d:[1].mp4", [frame] * 2)
    (clip,) = clips.find_clips(tmp_path / "día")
    assert [path.name for path in clip.files] == names
    all_clips = clips.find_clips(tmp_path, [tmp_path / "día" / "masks"])
    assert {clip.stem: len([*clips.read_clip(clip)]) for clip in all_clips} == {
        "a%d:[1]": 2,
        "día": 4,
    }
    save_image(tmp_path / "día" / "shot 2.png", frame)
    with pytest.raises(InputError, match="frames with the same stem"):
        clips.find_clips(tmp_path / "día")


@pytest.mark.parametrize(
    ("frame_numbers", "first", "last"),
    [((10, 2, 1), 10, 1), ((2, 1, 10), 2, 10), ((1, 10, 2), 1, 10), ((10, 1, 2), 1, 10)],
    ids=["reversed", "shuffled", "glob", "glob ignoring punctuation"],
)
def test_frame_arguments_keep_their_order_unless_sorted_by_a_glob(
    tmp_path, frame_numbers, first, last
):
    paths = [
        save_image(tmp_path / f"clip/{number}.png", make_image(0, 61, 83))
        for number in frame_numbers
    ]
    for number in frame_numbers:
        save_image(
            tmp_path / f"masks/{number}.png", np.uint8(make_hole_mask(61, 83)) * np.uint8(255)
        )
    flags = f"--first={tmp_path}/masks", f"--out={tmp_path}/out", "--config.size.object=48"
    result = run_cli("apply", "propagate", *paths, *flags, "--config.size.frame=72")
    assert result.exit_code == 0, result.stderr
    assert f"3 frames run from {first}.png to {last}.png" in result.stderr
    (warning,) = (line for line in result.stderr.splitlines() if "not used" in line)
    assert {x for x in frame_numbers if f"masks/{x}.png" in warning} == {*frame_numbers} - {first}
