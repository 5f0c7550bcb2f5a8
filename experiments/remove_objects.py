"""Contact sheets of 20 real objects that PyPatchMatch and the untrained model remove.

The objects are the first of ECSSD and of DAVIS, in name order, that cover at most a quarter of
their photo. There is no ground truth, so the sheets are judged by eye.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from absl import flags
from common import DATA_DIR, VALIDATE, get_output_path, run_experiment
from inpainting_methods import Hole, Photo, fill_with_patchmatch, read_photo, run_method
from matplotlib.figure import Figure
from PIL import Image

from imagine_jax.image.conversion import dequantise_image
from imagine_jax.io.videos import read_video
from imagine_jax.recipes import inpaint
from imagine_jax.recipes.inpaint.holes import dilate_by_disc
from imagine_jax.recipes.model import untrained

ECSSD_COUNT = flags.DEFINE_integer("ecssd", 12, "The number of objects from ECSSD.", 0)
DAVIS_COUNT = flags.DEFINE_integer("davis", 8, "The number of objects from DAVIS.", 0)
MAX_OBJECT_FRACTION, DILATION_PX = 0.25, 8
ROWS_PER_SHEET, PANEL_INCHES = 4, 5


class LabelledPhoto(NamedTuple):
    """A photo, and the mask of its objects as the data set's authors drew it."""

    name: str
    image: Photo
    mask: Hole


def read_object_mask(path: Path) -> Hole:
    """Return the pixels of every object in the binary or indexed label file at `path`."""
    return np.asarray(Image.open(path)) > 0


def iterate_ecssd() -> Iterator[LabelledPhoto]:
    """Yield the photos of ECSSD's test or validation split."""
    root = Path(DATA_DIR.value, "ecssd", "val" if VALIDATE.value else "test")
    for path in sorted((root / "masks").glob("*.png")):
        image = read_photo(root / "images" / f"{path.stem}.jpg")
        yield LabelledPhoto(f"ECSSD {path.stem}", image, read_object_mask(path))


def iterate_davis() -> Iterator[LabelledPhoto]:
    """Yield the first frame of each clip of `davis`, or with --validate of `davis_train`."""
    root = Path(DATA_DIR.value, "davis_train" if VALIDATE.value else "davis")
    for path in sorted(root.rglob("00000.png")):
        clip_name = path.parent.name
        if VALIDATE.value:
            with closing(read_video(root / "clips" / f"{clip_name}.mp4")) as frames:
                image = dequantise_image(next(frames)[0])
        else:
            image = read_photo(root / "JPEGImages" / "480p" / clip_name / "00000.jpg")
        yield LabelledPhoto(f"DAVIS {clip_name}", image, read_object_mask(path))


def select_photos(photos: Iterator[LabelledPhoto], count: int) -> list[LabelledPhoto]:
    """Return the first `count` of `photos` whose object is at most `MAX_OBJECT_FRACTION`."""
    eligible = (photo for photo in photos if 0 < photo.mask.mean() <= MAX_OBJECT_FRACTION)
    if len(selected := list(itertools.islice(eligible, count))) < count:
        raise SystemExit(f"{DATA_DIR.value} has {len(selected)} of the {count} requested objects")
    return selected


def save_contact_sheet(photos: Sequence[LabelledPhoto], path: Path) -> None:
    """Save a row for each of `photos` at `path`: the outlined hole, and each method's result."""
    methods = {"PyPatchMatch": fill_with_patchmatch, "Ours": untrained(inpaint.defaults())}
    heights = [PANEL_INCHES * min(len(x.mask) / x.mask.shape[1], 1) + 0.3 for x in photos]
    figure = Figure(figsize=(3 * PANEL_INCHES, sum(heights)), layout="constrained")
    grid = figure.subplots(len(photos), 3, squeeze=False, height_ratios=heights)
    for row, (name, image, mask) in zip(grid, photos, strict=True):
        hole = dilate_by_disc(mask, DILATION_PX)
        panels = {f"{name}: {hole.mean():.0%} of the photo": image}
        panels |= {label: run_method(predict, image, hole) for label, predict in methods.items()}
        for axes, (title, panel) in zip(row, panels.items(), strict=True):
            axes.set(title=title, xticks=[], yticks=[])
            axes.imshow(panel)
        row[0].contour(hole, [0.5], colors="magenta", linewidths=1.5)
    figure.savefig(path, dpi=120)


def main() -> None:
    photos = select_photos(iterate_ecssd(), ECSSD_COUNT.value)
    photos += select_photos(iterate_davis(), DAVIS_COUNT.value)
    for number, start in enumerate(range(0, len(photos), ROWS_PER_SHEET), 1):
        path = get_output_path(f"removed_objects_{number}.png")
        save_contact_sheet(photos[start : start + ROWS_PER_SHEET], path)
        print(f"Contact sheet: {path}", flush=True)


if __name__ == "__main__":
    run_experiment(main)
