"""The README's figure: the untrained model removes an object from each of four CC0 photos.

The photos and the outlines were fixed before any result was seen, and the seed is the default.
"""

from pathlib import Path

import numpy as np
from common import DATA_DIR, get_output_path, run_experiment
from inpainting_methods import read_photo, run_method
from matplotlib.figure import Figure
from matplotlib.patches import Polygon
from skimage.draw import polygon2mask

from imagine_jax.recipes import inpaint
from imagine_jax.recipes.model import untrained

# For each photo in free_photos/, the x and the y coordinates of a polygon around one object.
OUTLINES = {
    "path": (  # The boardwalk.
        (145, 280, 285, 360, 360, 322, 258, 260, 326, 328, 152, 176, 148),
        (438, 400, 388, 382, 425, 452, 474, 552, 552, 576, 576, 470, 456),
    ),
    "dog": (  # The collar.
        (500, 521, 518, 505, 495, 502, 486, 468, 448, 444, 402, 392, 420, 448, 455, 472, 478),
        (338, 342, 385, 430, 462, 500, 530, 545, 536, 520, 536, 505, 486, 466, 440, 410, 372),
    ),
    "sumac": (  # The fruit.
        (268, 298, 308, 330, 349, 347, 320, 278, 248, 238, 238, 250),
        (200, 198, 245, 275, 320, 375, 390, 388, 362, 310, 245, 218),
    ),
    "waves": (  # The brown rock.
        (262, 278, 330, 375, 420, 445, 436, 380, 325, 275),
        (185, 145, 130, 136, 158, 182, 202, 192, 200, 198),
    ),
}


def main() -> None:
    model = untrained(inpaint.defaults())
    figure = Figure(figsize=(3 * len(OUTLINES), 6), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.02, h_pad=0.02, wspace=0, hspace=0)
    grid = figure.subplots(2, len(OUTLINES), subplot_kw={"xticks": [], "yticks": []})
    for (before, after), (name, (x, y)) in zip(grid.T, OUTLINES.items(), strict=True):
        image = read_photo(Path(DATA_DIR.value, "free_photos", f"{name}.png"))
        before.imshow(image)
        before.add_patch(Polygon(np.c_[x, y], fill=False, color="cyan", linewidth=1.2))
        after.imshow(run_method(model, image, polygon2mask(image.shape[:2], np.c_[y, x])))
    path = get_output_path("object_removal.jpg")
    figure.savefig(path, dpi=140, pil_kwargs={"quality": 88})
    print(f"Figure: {path}")


if __name__ == "__main__":
    run_experiment(main)
