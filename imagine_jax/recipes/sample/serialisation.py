"""Serialising a scene and its proposal. Only the signature of a custom `Scene` is stored."""

import hashlib
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool
from ml_collections import ConfigDict

from imagine_jax.errors import InputError
from imagine_jax.inference.probabilistic.posterior import SceneInference
from imagine_jax.runtime.probes import compute_projections, probe_function
from imagine_jax.sampling import Learned, Sampler, Scene
from imagine_jax.sampling.learning import Groups
from imagine_jax.sampling.scenes import body, room, tiles
from imagine_jax.sampling.scenes.shapes import ShapeSpace
from imagine_jax.storage.code_signature import restore_user_code
from imagine_jax.storage.saved_model import SavedModel

_MAX_PIXELS = 1 << 20
# The names of the outputs that every scene has.
_RESERVED_NAMES = frozenset(
    {"samples", "logdensity", "rendering", "vertices", "vertex_deviation", "chain", "draw"}
    | {"converged", "rhat", "ess", "agreement", "misfit"}
)
_TAPE_PREFIX = "space/tapes/"
# `jit` caches on the identity of a scene, so building one again would compile everything again.
_SCENE_BUILDERS = {"room": lru_cache(room.scene), "tiles": lru_cache(tiles.scene)}
_body_scenes: dict[tuple[bytes, int], Scene] = {}


def build_scene(config: Mapping[str, Any], space: ShapeSpace | None) -> Scene:
    """Return the custom or built-in scene of `config`. Only `body` has a shape `space`."""
    if isinstance(scene := config["scene"], Scene):
        return scene
    if not space:
        return _SCENE_BUILDERS[scene](config["height"] or 200)
    height = config["height"] or 430
    digest = hashlib.sha256(b"".join(x.tobytes() for x in jax.tree.leaves(space))).digest()
    if (digest, height) not in _body_scenes:
        _body_scenes[digest, height] = body.scene(space, (height, round(height * 260 / 430)))
    return _body_scenes[digest, height]


def build_hidden_mask(config: Mapping[str, Any], scene: Scene) -> Bool[np.ndarray, "h w"]:
    """Return the pixels of `scene` whose centres lie in the rectangle `config.hidden`."""
    y, x = ((np.arange(size) + 0.5) / size for size in scene.shape[:2])
    top, bottom, left, right = (config["hidden"][k] for k in ("top", "bottom", "left", "right"))
    return np.outer((top <= y) & (y < bottom), (left <= x) & (x < right))


def build_inference(model: SavedModel) -> SceneInference:
    """Return the sampler that the config of `model` selects, with its scene and proposal."""
    learned, space = restore_proposal(model.arrays)
    scene, options = build_scene(model.config, space), dict(model.config["sampler"])
    if options["name"] == "auto":
        options["name"] = model.metadata["default_sampler"]
    hidden = build_hidden_mask(model.config, scene)
    return SceneInference(Sampler(scene, learned, **options), hidden, space)


def restore_proposal(arrays: Mapping[str, Any]) -> tuple[Learned, ShapeSpace | None]:
    """Return the proposal in a saved model's `arrays`, and any shape space."""
    groups = Groups(*(arrays[f"groups/{name}"] for name in Groups._fields))
    tapes = {
        n.removeprefix(_TAPE_PREFIX): x for n, x in arrays.items() if n.startswith(_TAPE_PREFIX)
    }
    space = (
        ShapeSpace(arrays["space/vertices"], arrays["space/triangles"], tapes) if tapes else None
    )
    return Learned(arrays["positions"], arrays["mean_image"], groups), space


def _probe_batched(name: str, function: Callable[[Any], Any], argument: np.ndarray) -> Any:
    """Call `function` on a batch of one `argument`, since the sampler calls it under `vmap`."""
    batch = probe_function(f"the scene's {name}", jax.vmap(function), np.asarray(argument)[None])
    return jax.tree.map(lambda x: np.asarray(x)[0], batch)


@lru_cache(maxsize=1)
def _compute_signature(scene: Scene) -> dict[str, Any]:
    """Return the signature of `scene`. Probing also finds its errors before any work is done."""
    prior = scene.prior
    position = prior.mean + prior.deviation * np.cos(np.arange(1, prior.size + 1), dtype="f4")
    image = _probe_batched("render", scene.image, position)
    if image.ndim != 3 or not 1 <= image.shape[2] <= 4 or not 0 < image[..., 0].size <= _MAX_PIXELS:
        raise InputError(
            f"the scene's render returns shape {image.shape}; it must return (height, width, 1 to 4"
            " channels), of up to a megapixel"
        )
    features = _probe_batched("features", scene.compute_features, image)
    if scene.coarse and min(image.shape[:2]) > 2:
        coarse = _probe_batched("coarse", lambda x: scene.image(x, 3), position)
        if coarse.shape != (shape := (image.shape[0] // 3, image.shape[1] // 3, image.shape[2])):
            raise InputError(
                f"the scene's coarse returns shape {coarse.shape} at a factor of 3, not {shape}"
            )
    derived = _probe_batched("derived", lambda x: dict(scene.derived(prior.named(x))), position)
    names = [*prior.shapes, *derived]
    for name in names:
        if name in _RESERVED_NAMES or names.count(name) > 1 or not str(name).isidentifier():
            raise InputError(f"the scene's name {name!r} is taken or not an identifier; rename it")
    if not (np.isfinite(image).all() and np.isfinite(features).all()):
        raise InputError("the scene's render or features returns NaN or infinity within its prior")
    columns = prior.mean, prior.deviation, prior.period, prior.is_normal
    return {
        "parameters": ", ".join(f"{name}{list(shape)}" for name, shape in prior.shapes.items()),
        "prior": "; ".join(" ".join(f"{x:.5g}" for x in column) for column in np.array(columns)),
        "blocks": "; ".join(map(" ".join, scene.blocks)),
        "shape": "x".join(map(str, image.shape)),
        "sigma": float(scene.sigma),
        "is_depth": bool(scene.is_depth),
        "probes": {
            "render": compute_projections(image, 1e3 * scene.sigma),
            "features": compute_projections(features),
        },
    }


def describe_code(config: ConfigDict) -> dict[str, Any]:
    """Return the signature to store in place of a custom scene in `config`."""
    return {"scene": _compute_signature(config.scene)} if isinstance(config.scene, Scene) else {}


restore_code = partial(restore_user_code, "scene", Scene, _compute_signature)
