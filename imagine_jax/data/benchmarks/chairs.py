"""Rendered chairs as foregrounds, and the images in the sibling `scenes/` as backgrounds."""

from pathlib import Path

from imagine_jax.data.sources import SourceFile, scan_image_directory


def scan_layers(directory: Path) -> dict[str, list[SourceFile]]:
    """Return the `foreground` and the `background` files of the benchmark in `directory`."""
    # Files are named <model>_<number>. A common stem keeps the views of a model in one split.
    chairs = [
        file._replace(entry=file.entry._replace(stem=file.path.stem.partition("_")[0]))
        for file in scan_image_directory(directory / "images")
    ]
    return {"foreground": chairs, "background": scan_image_directory(directory.parent / "scenes")}
