"""Propagating the alpha that `layers` predicts for a clip's first frame with untrained `propagate`.

The workdir `layers_chairs` must exist below --out.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import cv2
import numpy as np
from common import VALIDATE, RunSpec, get_output_path, print_table, run_experiment

import imagine_jax
from imagine_jax.data.records import Records
from imagine_jax.evaluation.labelling.propagation import compute_region_similarity
from imagine_jax.image.conversion import dequantise_image, split_alpha
from imagine_jax.recipes import propagate
from imagine_jax.recipes.model import untrained

CLIP_COUNT, FRAME_COUNT, FRAME_SIZE = 12, 12, 192
# The range of a record's initial size, relative to the frame. A chair spans 3/4 of its record.
CHAIR_SIZE_RANGE, SCENE_SIZE_RANGE = (0.8, 1.15), (1.5, 1.7)
# The maximum offset of a layer from the centre, relative to the frame.
CHAIR_MAX_OFFSET, SCENE_MAX_OFFSET = 0.15, 0.1
# The maximum change of a layer during a clip.
MAX_ROTATION_DEGREES, MAX_ZOOM = 15, 0.15


def sample_images(records: Records, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Sample an image for each clip from distinct groups of the held-out `records`, using `rng`.

    --validate uses one half of the groups, and the test the other. The recipe's validation split
    is unsuitable, since the finished run has trained on it.
    """
    _, indices = np.unique(records["source"], return_index=True)
    indices = rng.choice(indices[int(VALIDATE.value) :: 2], CLIP_COUNT, replace=False)
    return map(dequantise_image, records["image"][indices])


def animate_image(
    image: np.ndarray, size_range: tuple[float, float], max_offset: float, rng: np.random.Generator
) -> np.ndarray:
    """Return frames in which `image` translates, rotates and zooms at constant rates.

    `rng` samples the motion, an initial size in `size_range`, and offsets up to `max_offset`.
    """
    scale, centre = rng.uniform(*size_range) * FRAME_SIZE / len(image), (len(image) - 1) / 2
    rotation, zoom = rng.uniform(-1, 1, 2) * (MAX_ROTATION_DEGREES, MAX_ZOOM)
    offsets = FRAME_SIZE * max_offset * rng.uniform(-1, 1, (2, 2))
    start, end = (FRAME_SIZE - 1) / 2 - centre + offsets
    frames, frame_shape = [], (FRAME_SIZE, FRAME_SIZE)
    for t in np.linspace(0, 1, FRAME_COUNT):
        matrix = cv2.getRotationMatrix2D((centre, centre), t * rotation, scale * (1 + t * zoom))
        matrix[:, 2] += start + t * (end - start)
        frames.append(cv2.warpAffine(image, matrix, frame_shape, borderMode=cv2.BORDER_REPLICATE))
    return np.array(frames)


def generate_clips() -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the frames of each clip, and the chair's mask in each frame."""
    memory = RunSpec("layers_chairs", {"validate": False}).load_dataset().evaluation
    rng = np.random.default_rng(0)
    chairs, scenes = (sample_images(memory[name], rng) for name in ("foreground", "background"))
    for chair, scene in zip(chairs, scenes, strict=True):
        colours, alpha = split_alpha(animate_image(chair, CHAIR_SIZE_RANGE, CHAIR_MAX_OFFSET, rng))
        background = animate_image(scene, SCENE_SIZE_RANGE, SCENE_MAX_OFFSET, rng)
        yield colours + (1 - alpha) * background, alpha[..., 0] > 0.5


def score_clip(alphas: Iterable[np.ndarray], masks: np.ndarray) -> float:
    """Return the mean region J of `alphas` against `masks` after the first frame, as in DAVIS."""
    pairs = zip(alphas, masks, strict=True)
    return float(np.mean([compute_region_similarity(x > 0.5, mask) for x, mask in pairs][1:]))


def main() -> None:
    layers_model = imagine_jax.load(get_output_path("layers_chairs"))
    propagation_model, scores = untrained(propagate.defaults()), defaultdict(list)
    for frames, masks in generate_clips():
        alphas = [layers_model(image=frame)["alpha"][..., 0] for frame in frames]
        first_frame_masks = {
            "The true mask": masks[0],
            "Hard alpha": alphas[0] > 0.5,
            "Soft alpha": alphas[0],
        }
        for label, first_mask in first_frame_masks.items():
            propagated_masks = propagation_model(frames=frames, first=first_mask)["values"]
            scores[label].append(score_clip(propagated_masks, masks))
        scores["`layers` on every frame"].append(score_clip(alphas, masks))
    print_table({label: {"Region J": np.mean(x)} for label, x in scores.items()}, ["Region J"])
    differences = np.subtract(scores["Soft alpha"], scores["Hard alpha"])
    standard_error = differences.std(ddof=1) / CLIP_COUNT**0.5
    print(f"Soft minus hard alpha: {differences.mean():.4f} ± {standard_error:.4f}")


if __name__ == "__main__":
    run_experiment(main)
