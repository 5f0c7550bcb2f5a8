"""Tests of learned lattice filters and their mesh and label utilities, against references."""

import jax
import numpy as np
import pytest
import trimesh
from conftest import make_image, save_image
from PIL import Image
from scipy.special import softmax

from imagine_jax import bilateral
from imagine_jax.errors import InputError
from imagine_jax.evaluation.labelling.confusions import count_confusions, summarise_confusions
from imagine_jax.inference.labelling.segmentation import compute_superpixels, count_max_superpixels
from imagine_jax.inference.restoration.mesh_topology import build_surface, weld_mesh
from imagine_jax.io.labels.classes import build_classes, read_label_histogram
from imagine_jax.io.meshes import Mesh
from imagine_jax.models.mesh_denoiser import apply_taubin_smoothing
from imagine_jax.models.restoration import compute_pixel_positions, filter_residual


@pytest.mark.usefixtures("full_precision")
def test_inception_equals_a_weighted_sum_of_softmax_kernels():
    rng, layer = np.random.default_rng(0), bilateral.BilateralInception(kernels=3)
    values, features, out_features = (
        rng.normal(size=s).astype("f4") for s in ((9, 4), (9, 7), (5, 7))
    )
    valid = np.arange(9) < 7
    values[7:], features[7:] = np.nan, np.nan
    shapes = jax.eval_shape(layer.init, jax.random.key(0), values, features)
    variables = jax.tree.map(lambda x: rng.normal(0, 0.2, x.shape).astype("f4"), shapes)
    result = jax.jit(layer.apply)(variables, values, features, out_features, valid)

    params, expected = variables["params"], 0
    differences = (out_features[:, None] - features[:7]) @ (
        np.eye(7) + params["transform"].reshape(7, 7)
    )
    for kernel, (columns, theta) in enumerate(
        [(np.s_[2:], 0.5), (np.s_[:2], 0.5), (np.s_[2:], 0.05)]
    ):
        logits = (
            -theta * np.exp(params["log_theta"][kernel]) * (differences[..., columns] ** 2).sum(-1)
        )
        expected += (1 / 3 + params["mix"].reshape(3, 4)[kernel]) * (
            softmax(logits, 1) @ values[:7]
        )
    np.testing.assert_allclose(result, expected, atol=1e-4)


def test_learned_crf_matches_mean_field_with_dense_filter_matrices():
    rng, point_count = np.random.default_rng(0), 30
    features = rng.normal(size=(point_count, 2)).astype("f4")
    costs = rng.random((point_count, 2), "f4")
    steps = [
        [bilateral.Pairwise(rng.random((7, 2), "f4"), rng.normal(size=(2, 2)).astype("f4"))]
        for _ in range(2)
    ]
    lattice, beliefs = bilateral.build_lattice(features, neighbourhood=1), softmax(-costs, 1)
    for ((taps, compatibility),) in steps:
        matrices = [
            bilateral.learned_filter(lattice, np.eye(point_count), label_taps, "symmetric")
            for label_taps in taps.T
        ]
        beliefs = softmax(np.einsum("lij,jl->il", matrices, beliefs) @ compatibility - costs, 1)
    np.testing.assert_allclose(bilateral.learned_crf(costs, [features], steps), beliefs, atol=1e-4)


def test_learned_crf_with_initial_terms_approximates_the_gaussian_crf():
    features = compute_pixel_positions((20, 20), 0.5)
    costs = np.random.default_rng(0).random((400, 3), "f4")
    result = bilateral.learned_crf(
        costs, [features], [[bilateral.gaussian_pairwise(2, 2, 3, 3.0)]] * 2
    )
    expected = bilateral.mean_field(costs, [bilateral.feature_kernel(features, 3.0)], steps=2)
    np.testing.assert_allclose(result, expected, atol=0.02)
    assert np.abs(expected - softmax(-costs, 1)).max() > 0.05


def test_filter_residual_equals_the_learned_filter_of_pairwise_differences():
    rng = np.random.default_rng(0)
    features, values, taps = rng.normal(size=(30, 2)), rng.random((30, 1)), rng.random(7)
    lattice = bilateral.build_lattice(features.astype("f4"), neighbourhood=1)
    matrix = bilateral.learned_filter(lattice, np.eye(30), taps)
    expected = np.sum(matrix * (values.T - values), axis=1, keepdims=True)
    np.testing.assert_allclose(filter_residual(lattice, values, values, taps), expected, atol=3e-3)


def test_taubin_smoothing_matches_trimesh():
    mesh = trimesh.creation.icosphere(2)
    mesh.vertices += np.random.default_rng(0).normal(0, 0.03, mesh.vertices.shape)
    centre, surface = mesh.vertices.mean(axis=0), build_surface(mesh, 1, 200, 400)
    trimesh.smoothing.filter_taubin(mesh, 0.5, 0.53, iterations=6)
    np.testing.assert_allclose(
        apply_taubin_smoothing(surface, 3)[:162] + centre, mesh.vertices, atol=1e-5
    )


def test_welding_a_triangle_soup_gives_a_watertight_outward_oriented_mesh():
    components = [
        trimesh.creation.icosphere(1),
        trimesh.creation.box().apply_translation([5, 0, 0]),
    ]
    original = trimesh.util.concatenate(components)
    faces = np.random.default_rng(0).permuted(np.arange(original.faces.size).reshape(-1, 3), axis=1)
    soup = Mesh(original.triangles.reshape(-1, 3), faces)
    mesh, vertex_indices = weld_mesh(soup)
    np.testing.assert_array_equal(mesh.vertices[vertex_indices], soup.vertices)
    result = trimesh.Trimesh(*mesh, process=False)
    assert result.is_watertight
    assert result.is_winding_consistent
    assert result.volume == pytest.approx(original.volume)


def test_segmentation_metrics_match_direct_pixel_counts():
    rng = np.random.default_rng(0)
    truth = np.kron(rng.integers(-1, 3, (3, 3)), np.ones((12, 12), int))
    prediction = np.where(
        rng.random(truth.shape) < 0.3, rng.integers(0, 5, truth.shape), truth.clip(0)
    )
    is_labelled = truth >= 0
    near_boundary = [
        np.ptp(truth[max(y - 4, 0) : y + 5, max(x - 4, 0) : x + 5]) > 0
        for y, x in np.ndindex(36, 36)
    ]
    ious = [
        np.sum((prediction == k) & (truth == k))
        / np.sum(is_labelled & ((prediction == k) | (truth == k)))
        for k in np.unique(truth[is_labelled])
    ]
    assert summarise_confusions([count_confusions(prediction, truth, 5)] * 2) == pytest.approx(
        {
            "mean_iou": np.mean(ious),
            "accuracy": np.mean((prediction == truth)[is_labelled]),
            "boundary_accuracy": np.mean(
                (prediction == truth)[is_labelled & np.reshape(near_boundary, (36, 36))]
            ),
        }
    )


@pytest.mark.parametrize("size", [(24, 24), (24, 480), (56, 56), (200, 200), (216, 336)])
def test_superpixel_count_is_within_its_bounds(size):
    segments = compute_superpixels(make_image(0, *size) / np.float32(255))
    max_count = count_max_superpixels(*size)
    assert 0.5 * max_count <= segments.max() + 1 <= max_count


COLOURS = np.array([[10, 20, 200], [10, 200, 20], [200, 20, 10]], np.uint8)


def save_palette_image(path, indices, colours):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(np.uint8(colours).ravel().tolist())
    image.save(path)
    return path


LABEL_WRITERS = {
    "grey": lambda path, x, _: save_image(path, np.uint8(x)),
    "scaled uint16": lambda path, x, _: save_image(path, np.uint16(x * 1000)),
    "colour": lambda path, x, _: save_image(path, COLOURS[x]),
    "palette": lambda path, x, _: save_palette_image(path, x, COLOURS),
    "palette and grey": lambda path, x, n: (
        save_image(path, np.uint8(x)) if n else save_palette_image(path, x, COLOURS)
    ),
    "per-file palette": lambda path, x, _: save_palette_image(
        path, x == x.max(), COLOURS[np.unique(x)]
    ),
}


@pytest.mark.parametrize("encoding", LABEL_WRITERS)
def test_files_with_different_label_subsets_get_consistent_indices(encoding, tmp_path):
    label_maps = [np.kron([pair], np.ones((12, 12), int)) for pair in ([0, 2], [1, 2], [1, 0])]
    paths = [LABEL_WRITERS[encoding](tmp_path / f"{n}.png", x, n) for n, x in enumerate(label_maps)]
    classes = build_classes(list(map(read_label_histogram, paths)), "auto")
    np.testing.assert_equal(list(map(classes.read, paths)), label_maps)
    assert classes.shares == pytest.approx([1 / 3] * 3)


def test_grey_label_values_are_used_as_channel_indices(tmp_path):
    truth = np.kron([[1, 1, 4, 4, 255]], np.ones((12, 12), np.uint8))
    path = save_image(tmp_path / "grey.png", np.uint8(truth))
    for label_count, expected in ((None, 5), (21, 21)):
        classes = build_classes([read_label_histogram(path)], "auto", label_count)
        assert len(classes.shares) == expected
        np.testing.assert_array_equal(classes.read(path), np.where(truth == 255, -1, truth))
    colour_path = save_image(tmp_path / "colour.png", COLOURS[truth % 3 + (truth == 4)])
    with pytest.raises(InputError, match="channel's index"):
        build_classes([read_label_histogram(colour_path)], "auto", 3)


def write_masks(tmp_path, encode_mask):
    label_maps = [np.indices((60, 80)).sum(axis=0) > 40 + 9 * n for n in range(4)]
    paths = [
        save_image(tmp_path / f"{n}.png", np.uint8(encode_mask(n, x)))
        for n, x in enumerate(label_maps)
    ]
    return label_maps, paths, list(map(read_label_histogram, paths))


@pytest.mark.parametrize(
    "encode_mask",
    [
        lambda n, x: x * (255 if n else 1),
        lambda n, x: np.where((np.indices(x.shape).sum(axis=0) == 0) & (n == 1), 90, 255 * x),
    ],
)
def test_binary_masks_decode_equally_for_different_encodings(encode_mask, tmp_path):
    label_maps, paths, histograms = write_masks(tmp_path, encode_mask)
    np.testing.assert_equal(list(map(build_classes(histograms, "auto").read, paths)), label_maps)


def test_nearly_horizontal_antialiased_edge_adds_no_labels(tmp_path):
    y, x = np.indices((360, 480))
    sharp = Image.fromarray(np.uint8(255 * (y > 180 + 2.5 * np.sin(x / 2) + x // 120)))
    sharp.resize((160, 120), Image.Resampling.BILINEAR).save(tmp_path / "a.png")
    assert read_label_histogram(tmp_path / "a.png").colours == [[0, 0, 0, 255], [255] * 4]


@pytest.mark.parametrize(
    ("values", "ambiguous_value"),
    [([0, 100, 255], "255"), ([[200, 0, 0], [0, 200, 0], [0, 0, 0]], "black")],
)
def test_value_that_may_be_a_label_is_not_treated_as_unknown(values, ambiguous_value, tmp_path):
    path = save_image(
        tmp_path / "a.png", np.uint8(values)[np.tile(np.repeat([0, 1, 2], [60, 8, 12]), (9, 1))]
    )
    with pytest.raises(InputError, match=f"{ambiguous_value} could be a label"):
        build_classes([read_label_histogram(path)], "auto")
    classes = build_classes([read_label_histogram(path)], "none")
    assert classes.read(path).min() == classes.read_initial_labels(path, "auto")[0].min() == 0


def test_values_without_a_label_or_channel_raise_errors(tmp_path):
    training_path, other_path = (
        save_image(tmp_path / f"{n}.png", np.kron([x], np.ones((12, 12))).astype(np.uint8))
        for n, x in enumerate([[0, 2, 3], [0, 7]])
    )
    with pytest.raises(InputError, match="contains 7"):
        build_classes([read_label_histogram(training_path)], "auto").read(other_path)
    with pytest.raises(InputError, match="channel's index"):
        build_classes([read_label_histogram(training_path)], "auto", 3)


def test_taubin_smoothing_fixes_exactly_the_boundary_vertices():
    cap = trimesh.creation.icosphere(2)
    cap.update_faces(cap.triangles_center[:, 2] > 0.2)
    cap.remove_unreferenced_vertices()
    surface, vertex_count = build_surface(cap, 1, 200, 400), len(cap.vertices)
    boundary_edges = cap.edges_sorted[
        trimesh.grouping.group_rows(cap.edges_sorted, require_count=1)
    ]
    is_fixed = (np.asarray(apply_taubin_smoothing(surface, 3)) == surface.vertices).all(axis=1)[
        :vertex_count
    ]
    np.testing.assert_array_equal(np.flatnonzero(is_fixed), np.unique(boundary_edges))
