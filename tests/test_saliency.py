"""`layers` with a backbone: the untrained estimate, prompts, composites and matting."""

import jax
import numpy as np
import pytest
from skimage import data

from imagine_jax import renderers
from imagine_jax.data.adversarial import composites
from imagine_jax.data.adversarial.cutouts import ObjectPlacement
from imagine_jax.data.adversarial.example_pool import retrieve_cutouts
from imagine_jax.data.adversarial.neighbours import ANY_CATEGORY
from imagine_jax.data.augmentation import Augmentation
from imagine_jax.data.record_cache import build_records_from_arrays
from imagine_jax.dinov2 import LEVEL_COUNT, PATCH_PX, Backbone, Features
from imagine_jax.inference.adversarial import matting, saliency
from imagine_jax.recipes import layers
from imagine_jax.recipes.layers import background
from imagine_jax.recipes.model import untrained
from imagine_jax.retrieval import colour_distance
from imagine_jax.saliency import INPUT_PX, affinities, estimation, seeds
from imagine_jax.saliency.decoder import compute_mask_loss

GRID_SIZE = INPUT_PX // PATCH_PX
LEFT, RIGHT = np.s_[8:16, 3:10], np.s_[6:18, 14:21]


def draw_region(*regions):
    mask = np.zeros((GRID_SIZE, GRID_SIZE), bool)
    for region in regions:
        mask[region] = True
    return mask.ravel()


def build_graph(attended, *others):
    """Return the graph of a background and some regions, each with its own noisy token."""
    rng = np.random.default_rng(0)
    labels = sum((i + 1) * draw_region(x) for i, x in enumerate([attended, *others]))
    labels = labels.reshape(GRID_SIZE, GRID_SIZE)
    tokens = rng.normal(size=(3, LEVEL_COUNT, 16))[labels]
    attention = np.exp((labels[..., None] == 1) + 0.3 * rng.normal(size=(*labels.shape, 2)))
    features = Features(tokens + 0.3 * rng.normal(size=tokens.shape), np.zeros(16), attention)
    return affinities.build_patch_graph(features, np.zeros((INPUT_PX, INPUT_PX, 3)))


def compute_iou(mask, expected):
    return (mask & expected).sum() / (mask | expected).sum()


@pytest.mark.parametrize("region", [LEFT, np.s_[6:, 10:], np.s_[4:20, :9]])
def test_the_attended_region_is_salient_even_where_it_crosses_a_side(region):
    logits = estimation.estimate_saliency(build_graph(region))
    np.testing.assert_array_equal(logits > 0, draw_region(region))


def test_a_box_selects_a_region_that_is_not_attended():
    coverage = np.float32(draw_region(np.s_[5:19, 12:22]))
    logits = estimation.estimate_in_boxes(build_graph(LEFT, RIGHT), coverage)
    np.testing.assert_array_equal((logits > 0) & (coverage > 0), draw_region(RIGHT))


@pytest.mark.parametrize(("decoded_region", "is_used"), [(np.s_[6:17, 14:21], True), (LEFT, False)])
def test_a_box_uses_the_decoder_only_if_that_finds_the_object(decoded_region, is_used):
    def enlarge(values):
        return values.reshape(GRID_SIZE, GRID_SIZE).repeat(PATCH_PX, 0).repeat(PATCH_PX, 1)

    image = np.random.default_rng(0).random((INPUT_PX, INPUT_PX, 3), np.float32)
    decoded = np.float32(np.where(enlarge(draw_region(decoded_region)), 5, -5))[..., None]
    analysis = saliency.Analysis(image, None, build_graph(LEFT, RIGHT), None, decoded)
    constraints = saliency.Constraints(boxes=enlarge(draw_region(np.s_[5:19, 12:22])))
    alpha = saliency.estimate_alpha(analysis, constraints, uses_crf=False)
    assert alpha[12 * PATCH_PX, 17 * PATCH_PX] == 1
    # The last row of the object is in the untrained estimate alone.
    assert (alpha[17 * PATCH_PX + 5, 17 * PATCH_PX] < 0.6) == is_used


def test_the_normalised_cut_matches_its_definition():
    graph, is_object = build_graph(LEFT, RIGHT), draw_region(np.s_[5:12, 5:17])
    weights = np.exp(np.float64(graph.semantic))
    np.fill_diagonal(weights, 0)
    cut = weights[is_object][:, ~is_object].sum()
    expected = cut / weights[is_object].sum() + cut / weights[~is_object].sum()
    assert affinities.compute_normalised_cut(graph, is_object) == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(
    ("initial", "object_seeds", "background_seeds", "expected"),
    [
        ([LEFT], [(12, 17)], [], [LEFT, RIGHT]),
        ([LEFT, RIGHT], [(12, 6)], [(12, 17)], [LEFT]),
        ([LEFT], [(12, 6)], [(1, 1)], [LEFT]),
    ],
)
def test_a_seed_changes_its_region_only_if_it_disagrees(
    initial, object_seeds, background_seeds, expected
):
    logits = np.where(draw_region(*initial), 5.0, -5.0)
    marks = draw_region(*object_seeds), draw_region(*background_seeds)
    correction = seeds.compute_seed_correction(build_graph(LEFT, RIGHT), logits, *marks)
    np.testing.assert_array_equal(logits + correction > 0, draw_region(*expected))


def test_the_mask_loss_has_its_closed_form():
    alpha = np.float32(np.arange(100).reshape(10, 10) < 20)
    expected = np.log(2) + 1 - (10 + 1) / (50 + 20 - 10 + 1)
    assert compute_mask_loss(np.zeros_like(alpha), alpha) == pytest.approx(expected)


def test_an_erased_object_is_replaced_by_the_surrounding_texture():
    image = np.random.default_rng(0).uniform(0.1, 0.4, (80, 80, 3)).astype("f4")
    mask = np.pad(np.ones((20, 30), bool), ((30, 30), (10, 40)))
    image[mask] = 1
    erased = composites.erase_object(image, mask)
    assert erased.max() <= 0.4
    assert erased[mask].std() > 0.8 * image[~mask].std()
    np.testing.assert_array_equal(erased[:25], image[:25])
    assert np.isfinite(composites.erase_object(image, np.ones_like(mask))).all()


@pytest.mark.parametrize("edge", range(4))
def test_a_composite_labels_its_objects_and_keeps_a_truncated_edge_on_the_border(edge):
    pixels = np.pad(np.tile(np.float32([1, 0, 0, 1]), (30, 40, 1)), ((5, 5), (0, 0), (0, 0)))
    cutout = composites.Cutout(pixels, np.arange(4) == edge)
    settings = composites.CompositeSettings(ObjectPlacement(0.4, 0.5, 0), Augmentation())
    scene = np.tile(np.float32([0, 0, 1]), (100, 100, 1))
    for seed in range(8):
        rng = np.random.default_rng(seed)
        result = composites.compose_photo(rng, scene, None, [cutout, cutout], settings)
        mask = result[..., 3] > 0.5
        assert compute_iou(result[..., 0] > result[..., 2], mask) > 0.85
        is_touched = [x.any() for x in (mask[0], mask[-1], mask[:, 0], mask[:, -1])]
        assert is_touched[edge]
        assert not is_touched[edge ^ 1]


def test_retrieval_gives_a_photo_its_category_and_skips_its_own_cutout():
    def build_records(values, **columns):
        images = np.uint8(values).reshape(-1, 1, 1, 1)
        records = build_records_from_arrays(image=images)
        return records.with_columns(**{name: np.array(x) for name, x in columns.items()})

    cutouts = build_records([10, 20, 110, 200, 220], category=[0, 0, 1, 1, 1], source=range(5))
    categories = [ANY_CATEGORY, ANY_CATEGORY, 0, ANY_CATEGORY]
    photos = build_records([60, 215, 215, 100], category=categories, source=[7, 8, 9, 2])
    categories, neighbours = retrieve_cutouts(photos, cutouts, colour_distance, 2)
    assert categories == [0, 1, 0, 0]
    assert [x.tolist() for x in neighbours] == [[1, 0], [4, 3], [1, 0], [1, 0]]


@pytest.mark.parametrize("trusts_background", [False, True])
def test_matting_the_boundary_alone_equals_matting_every_pixel(trusts_background):
    rng = np.random.default_rng(0)
    image, foreground, behind = rng.random((3, 64, 64, 3), np.float32)
    alpha = rng.choice(np.float32([0, 5e-5, 0.01, 0.3, 0.99, 1 - 5e-5, 1]), (64, 64, 1))
    estimate = {"alpha": alpha, "foreground": foreground, "background": behind}
    solved = matting.solve_layers(image, estimate, trusts_background)
    expected = matting.solve_matte(image, estimate, trusts_background)
    np.testing.assert_allclose(renderers.composite(solved), image, atol=1e-4)
    where = rng.random((64, 64, 1)) < 0.5
    textured = matting.insert_texture(jax.tree.map(np.copy, solved), foreground, where)
    expected_textured = matting.replace_background(solved, foreground, where)
    for name in estimate:
        np.testing.assert_allclose(solved[name], expected[name], atol=2e-4)
        np.testing.assert_allclose(textured[name], expected_textured[name], atol=1e-5)


def test_noise_in_a_black_background_does_not_become_opaque():
    image, colours = np.float32([[0.1, 0.1, 0]]), np.float32([[1, 1, 0], [0, 0, 0.02]])
    estimate = {"alpha": np.float32([[0.2]]), "foreground": colours[:1], "background": colours[1:]}
    alpha = matting.solve_matte(image, estimate, False)["alpha"]
    assert alpha.item() == pytest.approx(0.1, abs=0.03)


def test_a_large_hole_gets_its_texture_at_a_lower_resolution(monkeypatch):
    monkeypatch.setattr(background, "_MAX_HOLE_PIXELS", 400)
    stripes = np.float32(0.3 + 0.2 * np.sin(np.arange(120) / 3))
    expected = np.tile(stripes[None, :, None], (120, 1, 3))
    alpha = np.pad(np.ones((30, 30, 1), np.float32), ((45, 45), (45, 45), (0, 0)))
    image, guide = np.maximum(expected, alpha), np.full((4, 4, 3), 0.3, np.float32)
    key = jax.random.key(0)
    texture = background.synthesise_background(image, image[..., :0], alpha, guide, key, False)
    colours, is_textured = texture.select_rows(slice(0, 120), 120)
    assert len(texture.colours) < 80
    assert is_textured[alpha > 0].all()
    assert np.abs(colours - expected)[alpha[..., 0] > 0].mean() < 0.05


def build_model(backbone_name):
    config = layers.defaults()
    config.backbone, config.texture.enabled = str(backbone_name), False
    return untrained(config)


@pytest.mark.parametrize("shape", [(1, 1, 1), (37, 53, 3), (90, 700, 4), (1200, 1000, 3)])
def test_prompts_hold_exactly_and_the_layers_reproduce_the_photo(tiny_backbone, shape):
    height, width, _ = shape
    image = np.random.default_rng(0).uniform(0.1, 1, shape).astype("f4")
    box = x0, y0, x1, y1 = width // 2, height // 2, 2 * width // 3 + 1, 2 * height // 3 + 1
    points = [(x0, y0), *([(x1 - 1, y1 - 1, 0)] if height > 1 else [])]
    result = build_model(tiny_backbone)(image=image, box=box, points=points)
    alpha = result["alpha"][..., 0]
    assert alpha[y0, x0] == 1
    assert alpha[y1 - 1, x1 - 1] == (height == 1)
    assert np.count_nonzero(alpha) == np.count_nonzero(alpha[y0:y1, x0:x1])
    assert result["background"].shape == result["foreground"].shape == shape
    np.testing.assert_allclose(renderers.composite(result), image, atol=1e-4)


def test_a_blank_photo_has_no_object(tiny_backbone):
    assert not build_model(tiny_backbone)(image=np.full((37, 53, 3), 0.3, "f4"))["alpha"].any()


def test_a_further_prompt_does_not_run_the_backbone(tiny_backbone, monkeypatch):
    calls, apply_backbone = [], Backbone.__call__
    monkeypatch.setattr(Backbone, "__call__", lambda *x: calls.append(1) or apply_backbone(*x))
    model, image = build_model(tiny_backbone), np.random.default_rng(0).random((40, 60, 3), "f4")
    for prompts in {}, {"points": [(5, 5)]}, {"box": (2, 2, 50, 38)}:
        model(image=image, **prompts)
    assert len(calls) == 1
    image[20, 20] = 0
    model(image=image)
    assert len(calls) == 2


def test_the_pretrained_backbone_selects_either_of_two_objects(pretrained_backbone):
    model = build_model(pretrained_backbone.name)
    image = np.float32(np.tile(data.grass()[:300, :, None] / 255, 3) * [0.4, 0.7, 0.3])
    horse, disc = np.zeros((2, *image.shape[:2]), bool)
    horse[70:234, 30:230] = ~data.horse()[::2, ::2]
    disc[80:220, 320:460] = np.hypot(*np.indices((140, 140)) - 70) < 68
    image[horse] = 0.35, 0.2, 0.1
    image[disc] = np.roll(data.astronaut(), (40, 170), (0, 1))[: len(image)][disc] / 255
    for prompts, expected in (
        ({}, horse | disc),
        ({"points": [(120, 130)]}, horse),
        ({"points": [(390, 150)]}, disc),
        ({"points": [(120, 130, 0)]}, disc),
        ({"box": (318, 78, 462, 222)}, disc),
    ):
        assert compute_iou(model(image=image, **prompts)["alpha"][..., 0] > 0.5, expected) > 0.75
