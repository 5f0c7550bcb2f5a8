"""Tasks whose renderer cannot be cropped or tiled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import make_image, save_image, train_recipe
from jax.scipy.signal import convolve

import imagine_jax
from imagine_jax import renderers
from imagine_jax.errors import InputError
from imagine_jax.imagination import Layer, Task
from imagine_jax.imagination.locality import is_local, measure_reach, measure_training_margin
from imagine_jax.recipes import superres
from imagine_jax.storage.saved_model import read_model, write_model


def resize_image(image, height, width):
    return jax.image.resize(image, (height, width, 1), "linear")


def blur_image(image, sigma=5):
    taps = np.exp(-0.5 * (np.arange(-3 * sigma, 3 * sigma + 1) / sigma) ** 2)
    return convolve(image, np.outer(taps, taps)[..., None] / taps.sum() ** 2, "same")


def render_vignette(image):
    y, x = (np.linspace(-1, 1, extent) for extent in image.shape[:2])
    return image * (1 - 0.1 * (y[:, None] ** 2 + x**2))[..., None]


LOCAL = {
    "gamma": lambda x: x**2,
    "blur": blur_image,
    "shift": lambda x: jnp.roll(x, 3, axis=1),
    "reflection": lambda x: (
        0.7 * x + 0.3 * resize_image(resize_image(x, len(x) // 8, len(x) // 8), *x.shape[:2])
    ),
}
NOT_LOCAL = {
    "line integrals": lambda x: jnp.cumsum(x, axis=1) / x.shape[1],
    "mirror": lambda x: (x + x[::-1]) / 2,
    "transpose": lambda x: x.swapaxes(0, 1),
    "vignette": render_vignette,
    "exposure": lambda x: x / (2 * x.mean()),
    "mosaic": lambda x: x * (np.indices(x.shape).sum(axis=0) % 2),
    "fixed size": lambda x: x.reshape(48, 48, 1),
}


@pytest.mark.parametrize("name", [*LOCAL, *NOT_LOCAL])
def test_probe_classifies_local_and_non_local_renderers(name):
    render = (LOCAL | NOT_LOCAL)[name]
    assert is_local(Task([Layer("a", 1)], lambda x: render(x["a"])), 64) == (name in LOCAL)


def test_superres_is_local():
    assert is_local(superres.TASK, 24)


CONFIG = """
from imagine_jax.imagination import Layer, Task
from imagine_jax.recipes import custom

def get_config():
    render = lambda layers: layers["a"].swapaxes(0, 1)
    guess = lambda observation: {"a": observation.image.swapaxes(0, 1)}
    return custom.defaults(Task([Layer("a", 3)], render, guess))
"""


def test_a_non_local_task_is_trained_and_applied_without_tiles(photos, tmp_path):
    config, workdir = tmp_path / "transpose.py", tmp_path / "run"
    config.write_text(CONFIG)
    result = train_recipe(config, workdir, "--config.crop=8", steps=1, memory__a=photos)
    assert result.exit_code == 0, result.stderr
    saved = read_model(workdir / "model.npz")
    assert saved.metadata["side"] == 16

    older_metadata = {k: x for k, x in saved.metadata.items() if k not in ("local", "cropped")}
    for metadata in (saved.metadata, older_metadata):
        write_model(workdir / "model.npz", saved._replace(metadata=metadata))
        model = imagine_jax.load(workdir, config=config)
        for size in (10, 40):
            expected = np.float32(make_image(0, size, size) / 255)
            assert np.abs(model(image=expected.swapaxes(0, 1))["a"] - expected).mean() < 0.03
    with pytest.raises(InputError, match=r"fail on the whole 9x5 image.*trained on 16x16"):
        model(image=np.zeros((5, 9, 3)))
    with pytest.raises(InputError, match="limit of 16 megapixels"):
        model(image=np.zeros((4001, 4000), np.float32))

    inputs = save_image(tmp_path / "inputs" / "large.png", make_image(99, 16, 24)).parent
    (error,) = train_recipe(config, tmp_path / "new", memory__a=photos, inputs=inputs).errors
    assert "large.png is 24x16, but the task's render is not local" in error


def create_general_task(render, sample_parameters):
    return Task(
        [Layer("a", 1)], lambda x, p: render(x["a"], p["p"]), sample_parameters=sample_parameters
    )


def test_the_reach_matches_the_kernel_argument():
    task = create_general_task(renderers.convolve, lambda key, size: {"p": jnp.ones((41, 3)) / 123})
    kernel = np.zeros((41, 3), np.float32)
    kernel[20 - 13, 1] = kernel[20, 1] = 0.5
    assert measure_reach(task, {"p": kernel}) == 13
    assert measure_training_margin(task) == 24
    assert is_local(task, 16)


def test_a_parameter_of_the_size_of_the_layers_is_not_local():
    task = create_general_task(jnp.multiply, lambda key, size: {"p": jnp.ones((*size, 1))})
    assert not is_local(task, 64)
