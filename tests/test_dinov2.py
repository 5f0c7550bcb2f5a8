"""DINOv2 against NumPy and `transformers`, under JAX's transformations, and as a distance."""

import json
import math

import cv2
import jax
import numpy as np
import pytest
from conftest import make_image, read_code_blocks, write_photos
from safetensors.numpy import load_file
from scipy import special
from synthetic_data import write_random_backbone

from imagine_jax import dinov2, load_backbone, retrieval
from imagine_jax.errors import InputError
from imagine_jax.imagination import Layer, Task
from imagine_jax.recipes import custom, runs

pytestmark = pytest.mark.usefixtures("full_precision")

IMAGE = np.random.default_rng(0).random((45, 101, 3), np.float32)


def compute_reference_features(directory, image):
    """The published equations in float64. OpenCV's bicubic kernel is that of PyTorch."""
    tensors = {k: np.float64(x) for k, x in load_file(directory / "model.safetensors").items()}
    config = json.loads((directory / "config.json").read_text())
    depth, head_count = config["num_hidden_layers"], config["num_attention_heads"]

    def apply_linear(name, x):
        weight = tensors[f"{name}.weight"]
        return x @ weight.reshape(len(weight), -1).T + tensors[f"{name}.bias"]

    def normalise(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    grid = image.shape[0] // 14, image.shape[1] // 14
    pixels = ((image - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)
    patches = [pixels[:, 14 * y :, 14 * x :][:, :14, :14].ravel() for y, x in np.ndindex(grid)]
    positions = tensors["embeddings.position_embeddings"][0]
    side = math.isqrt(len(positions))
    resized = cv2.resize(
        positions[1:].reshape(side, side, -1), grid[::-1], interpolation=cv2.INTER_CUBIC
    )
    tokens = apply_linear("embeddings.patch_embeddings.projection", np.array(patches))
    tokens += resized.reshape(tokens.shape)
    tokens = np.vstack([tensors["embeddings.cls_token"][0] + positions[0], tokens])
    outputs, attentions = [], []
    for prefix in (f"encoder.layer.{index}" for index in range(depth)):
        x = normalise(f"{prefix}.norm1", tokens)
        queries, keys, values = (
            apply_linear(f"{prefix}.attention.attention.{name}", x).reshape(len(x), head_count, -1)
            for name in ("query", "key", "value")
        )
        scores = np.einsum("qhc,khc->qkh", queries, keys) / np.sqrt(keys.shape[-1])
        attentions.append(special.softmax(scores, axis=1))
        x = np.einsum("qkh,khc->qhc", attentions[-1], values).reshape(x.shape)
        x = apply_linear(f"{prefix}.attention.output.dense", x)
        tokens = tokens + tensors[f"{prefix}.layer_scale1.lambda1"] * x
        x = apply_linear(f"{prefix}.mlp.fc1", normalise(f"{prefix}.norm2", tokens))
        x = apply_linear(f"{prefix}.mlp.fc2", x * special.ndtr(x))
        tokens = tokens + tensors[f"{prefix}.layer_scale2.lambda1"] * x
        outputs.append(normalise("layernorm", tokens))
    levels = np.stack([outputs[max(depth * quarter // 4, 1) - 1] for quarter in (1, 2, 3, 4)], 1)
    return {
        "patches": levels[1:].reshape(*grid, 4, -1),
        "class_token": outputs[-1][0],
        "attention": attentions[-2][0, 1:].reshape(*grid, -1),
    }


def assert_features_close(features, expected, tolerance):
    for name, array in features._asdict().items():
        assert array.shape == expected[name].shape
        # The attention weights sum to 1, so an absolute tolerance would be too loose for them.
        atol = tolerance * (expected[name].max() if name == "attention" else 1)
        np.testing.assert_allclose(array, expected[name], rtol=0, atol=atol, err_msg=name)


def test_features_match_numpy(tmp_path):
    """The 3x7 patches need the 5x5 position embeddings both shrunk and enlarged."""
    directory = write_random_backbone(tmp_path, depth=12)
    features = load_backbone(directory)(IMAGE)
    assert_features_close(features, compute_reference_features(directory, IMAGE), 1e-4)


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_features_match_transformers(is_pretrained, tiny_backbone, request, optimised):
    pytest.importorskip("transformers", reason="needs the extra `bench`")
    import transformers_baseline

    name = request.getfixturevalue("pretrained_backbone").name if is_pretrained else tiny_backbone
    model = transformers_baseline.load_dinov2(name, "eager")
    for size in (14, 14), (70, 70), (224, 224), (101, 333), (545, 30):
        image = np.float32(make_image(0, *size) / 255)
        expected = transformers_baseline.compute_features(model, image)
        assert_features_close(load_backbone(name)(image), expected, 1e-3)


def test_a_directory_saved_by_transformers_loads(tiny_backbone, tmp_path):
    pytest.importorskip("transformers", reason="needs the extra `bench`")
    import transformers_baseline

    transformers_baseline.load_dinov2(tiny_backbone).save_pretrained(tmp_path)
    expected = compute_reference_features(tiny_backbone, IMAGE)
    assert_features_close(load_backbone(tmp_path)(IMAGE), expected, 1e-4)


def test_the_gradient_matches_finite_differences(tiny_backbone):
    gradient = jax.jit(jax.grad(lambda x: load_backbone(tiny_backbone)(x).class_token[0]))(IMAGE)
    step = 1e-4 * np.random.default_rng(1).normal(size=IMAGE.shape)
    after, before = (
        compute_reference_features(tiny_backbone, IMAGE + sign * step)["class_token"][0]
        for sign in (1, -1)
    )
    assert np.sum(np.asarray(gradient) * step) == pytest.approx((after - before) / 2, rel=1e-2)


def test_the_accelerator_variant_is_batched_and_exported(tmp_path, monkeypatch):
    # Four heads keep JAX from reusing the trace of a block for the CPU.
    directory = write_random_backbone(tmp_path, head_count=4)
    monkeypatch.setattr(dinov2, "is_cpu_backend", lambda: False)
    images, backbone = np.stack([IMAGE, IMAGE[::-1]]), load_backbone(directory)
    function = jax.jit(jax.vmap(lambda image: backbone(image)._asdict()))
    exported = jax.export.export(function, platforms=("cpu", "cuda", "tpu"))(images)
    assert "custom_call" not in exported.mlir_module()
    outputs = jax.export.deserialize(exported.serialize()).call(images)
    features = dinov2.Features(**{name: array[1] for name, array in outputs.items()})
    assert_features_close(features, compute_reference_features(directory, images[1]), 1e-4)


@pytest.mark.parametrize(
    ("shape", "dtype", "message"),
    [
        ((28, 28, 3), np.uint8, "dtype uint8"),
        ((28, 28), np.float32, r"shape \(28, 28\)"),
        ((1, 28, 28, 3), np.float32, r"pass the backbone \(height, width, 3\)"),
        ((13, 28, 3), np.float32, "has 0 patches"),
        ((3000, 4000, 3), np.float32, "takes 1 to 16384; resize"),
    ],
)
def test_an_invalid_image_raises_input_error(tiny_backbone, shape, dtype, message):
    with pytest.raises(InputError, match=message):
        load_backbone(tiny_backbone)(np.broadcast_to(dtype(0), shape))


def test_distance_features_are_unit_class_tokens_of_any_pixel_format(tiny_backbone):
    distance = retrieval.create_backbone_distance(load_backbone(tiny_backbone), size_px=28)
    assert load_backbone(tiny_backbone).sha256 in distance.name
    rgba = make_image(0, 28, 28, 4)
    rgb, grey = rgba[..., :3], rgba[..., :1]
    for pixels, colours in (
        (rgb, rgb / 255),
        (rgb * np.uint16(257), rgb / 255),
        (grey, grey.repeat(3, axis=-1) / 255),
        (rgba, rgb / 255 * rgba[..., 3:] / 255),
        (rgba[..., [0, 3]], grey.repeat(3, axis=-1) / 255 * rgba[..., 3:] / 255),
        (rgb[:1, :1], np.tile(rgb[:1, :1] / 255, (28, 28, 1))),
    ):
        token = compute_reference_features(tiny_backbone, colours)["class_token"]
        actual = distance.features(np.stack([0 * pixels, pixels]))[1]
        np.testing.assert_allclose(actual, token / np.linalg.norm(token), atol=1e-4)


def test_a_custom_task_retrieves_by_backbone_features(tiny_backbone, tmp_path):
    distance = retrieval.create_backbone_distance(load_backbone(tiny_backbone), size_px=28)
    config = custom.defaults(Task((Layer("image", 3, distance),), lambda x: 0.9 * x["image"]))
    config.memory.image = str(write_photos(tmp_path / "photos", range(8)))
    config.update(size=16, crop=16, min_crops=1)
    dataset = custom.create_config_recipe(config).load_dataset(config, None)
    problem = dataset.load_training_data().arrays
    (path,) = runs.retrieve(config, tmp_path / "run")
    inputs, memory = problem.inputs, problem.memory["image"]
    queries, keys = (distance.features(np.asarray(x["image"])) for x in (inputs, memory))
    distances = np.linalg.norm(queries[:, None] - keys, axis=-1)
    distances[inputs["source"][:, None] == memory["source"]] = np.inf
    np.testing.assert_array_equal(
        np.load(path)["memory_ids"][:, 0], memory["id"][distances.argmin(1)]
    )


def test_the_documented_example_finds_the_same_subject(pretrained_backbone, optimised):
    namespace = {}
    exec(read_code_blocks("backbone.md", "python")[0], namespace)
    assert namespace["features"].patches.shape == (16, 16, 4, 384)
    assert namespace["indices"].tolist() == [[0], [1], [2]]
    queries, memory = namespace["queries"], namespace["memory"]
    assert retrieval.nearest(queries, memory, 1)[0].tolist() != [[0], [1], [2]]
