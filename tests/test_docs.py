"""The manual's examples run, and its pages cover every config key and link to existing files."""

import re
from pathlib import Path

import numpy as np
import pytest
from conftest import (
    ROOT,
    TINY_FLAGS,
    load_image,
    make_hole_mask,
    make_image,
    parse_scores,
    read_code_blocks,
    read_example_commands,
    read_page,
    run_cli,
    save_image,
    write_photos,
)

from imagine_jax import recipes
from imagine_jax.config_validation import flatten_config

README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").rglob("*.md"))


def run_python_examples(*page_names):
    """Execute the pages' Python blocks in one namespace, and return that namespace."""
    namespace = {}
    for page_name in page_names:
        for code in read_code_blocks(page_name, "python"):
            exec(code, namespace)
    return namespace


def parse_links(page):
    """Return the target path and anchor of each relative link in `page`."""
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def parse_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_tutorial_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photos(tmp_path / "photos", range(24))
    original, hole = make_image(100), make_hole_mask()
    damaged = original * ~hole[..., None]
    for name, pixels in {
        "damaged.jpg": damaged,
        "hole.png": hole,
        "damaged/street.png": damaged,
        "holes/street.png": hole,
        "originals/street.png": original,
    }.items():
        save_image(tmp_path / name, pixels)
    *_, remove, train, apply_file, apply_directory, evaluate, evaluate_files = (
        read_example_commands("tutorial.md")
    )

    street = load_image(save_image(tmp_path / "street.jpg", make_image(101, 56, 64)))
    assert run_cli(*remove).exit_code == 0
    rows, columns, _ = np.nonzero(np.abs(load_image("removed/street.png") - street.astype(int)) > 2)
    assert (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1) == (8, 20, 24, 44)

    scores = parse_scores(run_cli(*train, *TINY_FLAGS, "--config.steps=4"))
    assert {"hole_psnr", "smooth_fill_hole_psnr"} <= scores.keys()
    assert parse_scores(run_cli(*evaluate)) == scores
    assert run_cli(*apply_file).exit_code == run_cli(*apply_directory).exit_code == 0
    np.testing.assert_array_equal(load_image("filled/street.png")[~hole], original[~hole])
    error = (load_image("filled/street.png") / 255 - original / 255)[hole]
    scores = parse_scores(run_cli(*evaluate_files))
    assert scores["hole_mse"] == pytest.approx(np.mean(error**2), rel=0.02, abs=1e-4)
    assert "smooth_fill_hole_psnr" in scores
    run_python_examples("tutorial.md")
    np.testing.assert_array_equal(load_image("repaired.png"), load_image("filled/damaged.png"))


def test_python_api_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photos(tmp_path / "photos", range(12))
    namespace = run_python_examples("python.md")
    filled, hole = namespace["filled"], namespace["hole"]
    ramp = np.broadcast_to(np.linspace(0, 1, 53)[:, None], (37, 53, 3))
    assert not namespace["image"][hole].any()
    # The ramp spans 0.29 to 0.56 inside the hole, so a constant fill would fail.
    np.testing.assert_allclose(filled[hole], ramp[hole], atol=0.05)
    np.testing.assert_allclose(filled[~hole], ramp[~hole], atol=1e-6)
    assert not (namespace["indices"] == namespace["ids"][:, None]).any()
    assert namespace["layers"]["shading"].shape == (4, 16, 16, 1)


def test_bilateral_examples_run():
    namespace = run_python_examples("bilateral.md", "pydensecrf.md")
    np.testing.assert_allclose(namespace["same"], namespace["smooth"], atol=1e-5)
    assert namespace["hidden"].shape == (24 * 32, 8)
    assert namespace["gradients"][0].sigma_px != 0
    assert namespace["learned"].shape == (24 * 32, 4)
    assert namespace["mixed"].shape == (24, 32, 3)
    assert namespace["large"].shape == (24, 32, 1)
    assert namespace["labels"].shape == (48, 64)


def test_propagation_example_tracks_its_square():
    namespace = run_python_examples("propagate.md")
    expected_masks = namespace["frames"][..., 0] > 0.5
    np.testing.assert_array_equal(namespace["probabilities"] > 0.5, expected_masks)
    np.testing.assert_allclose(namespace["areas"], 256, rtol=0.05)


def test_custom_task_example_beats_its_initial_estimate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (config_source,) = read_code_blocks("tasks.md", "python")
    assert len(config_source.splitlines()) <= 20
    Path("window.py").write_text(config_source)
    write_photos(tmp_path / "streets", range(40))
    write_photos(tmp_path / "rooms", range(40, 80))
    save_image(tmp_path / "shop.jpg", make_image(100, 37, 53))
    train, apply, evaluate = read_example_commands("tasks.md")
    flags = "--config.steps=300", "--config.save_every=300", "--config.generator.widths=(24,24)"
    scores = parse_scores(run_cli(*train, *TINY_FLAGS, *flags))
    assert scores["scene_psnr"] > scores["guess_scene_psnr"] + 0.5
    assert run_cli(*apply).exit_code == 0
    for name in ("scene", "reflection"):
        assert load_image(tmp_path / "layers" / f"shop.{name}.png").shape == (37, 53, 3)
    assert parse_scores(run_cli(*evaluate)) == scores


@pytest.mark.parametrize("recipe_name", recipes.MODULES)
def test_every_config_key_is_documented(recipe_name):
    defaults = recipes.get_recipe(recipe_name).defaults()
    page_names = ["training.md", f"{recipe_name}.md"]
    if recipe_name == "superres":
        page_names.append("tasks.md")
    if "generator" not in defaults:
        page_names.append("paired.md")
    text = "".join(map(read_page, page_names))
    undocumented_keys = [
        key
        for key in flatten_config(defaults.to_dict()).keys() - {"recipe"}
        if f"`{key}`" not in text and f"`{key.split('.')[0]}.*`" not in text
    ]
    assert not undocumented_keys


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: str(page.relative_to(ROOT)))
def test_link_targets_and_cited_scripts_exist(page):
    for target, anchor in parse_links(page):
        assert target.exists()
        if anchor:
            assert anchor in parse_anchors(target)
    for script in re.findall(r"\b(?:configs|experiments|tools|tests)/\w+\.py", page.read_text()):
        assert (ROOT / script).exists()


def test_every_page_is_linked_from_the_readme_or_a_section_index():
    section_indices = ROOT.glob("docs/*/**/index.md")
    linked_pages = {
        target for page in (README, *section_indices) for target, _ in parse_links(page)
    }
    assert not set(PAGES) - linked_pages
