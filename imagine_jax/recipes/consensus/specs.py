"""The model-specific functions of each layered model, as a `ModelSpec`."""

from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from imagine_jax.errors import InputError
from imagine_jax.image.conversion import check_simulated_size, convert_channels, split_alpha
from imagine_jax.inference.probabilistic import circles, faces
from imagine_jax.messages import Growth, Layered
from imagine_jax.messages.calibration import Marginals, check_elbo_increases
from imagine_jax.messages.layered import Beliefs, MomentsByName
from imagine_jax.messages.models import circle, face, square
from imagine_jax.recipes import import_lazily

Config = Mapping[str, Any]
Shape = tuple[int, ...]

# `jit` caches on the identity of a model, so building one again would compile everything again.
_build_cached_circle, _build_cached_square = lru_cache(circle.model), lru_cache(square.model)


class ModelOptions(NamedTuple):
    """The config values whose defaults depend on the model. Saved models store the field names."""

    size: int = 0
    sigma: float = 0.0
    source: str = "samples"
    leaf: int = Growth().leaf
    ridge: float = Growth().ridge
    message: str = "once"
    iterations: int = 20


ModelBuilder = Callable[[Config, ModelOptions, MomentsByName, int], Layered]


def _match_simulations(array: np.ndarray, shape: Shape, *_: object) -> np.ndarray:
    """Return points unchanged, or an image with `shape`, and with NaN where it is not opaque."""
    if len(shape) == 2:
        return array
    if array.ndim not in (2, 3) or array.dtype.kind != "f":
        raise InputError(f"the image is {array.dtype} {array.shape}; pass floats, as {shape}")
    check_simulated_size(array, shape)
    if (image := np.atleast_3d(array)).shape[2] == shape[2]:
        return image
    if shape[2] not in (1, 3) or image.shape[2] > 4:
        raise InputError(f"the image has {image.shape[2]} channels; save it with {shape[2]}")
    colours, alpha = split_alpha(image)
    return np.where((alpha < 1).any(-1, keepdims=True), np.nan, convert_channels(colours, shape[2]))


class ModelSpec(NamedTuple):
    """The functions of one layered model. The defaults are those of a custom model.

    Attributes:
        defaults: The default options.
        config_keys: Which of `inputs`, `size`, `sigma` and `circle` apply. A model with `inputs`
            learns from face images.
        build_model: Takes the config, the options, the fitted priors and a point count or 0.
        has_any_point_count: Whether a problem may have more or fewer points than a simulation.
        validate_options: Checks a config and its options.
        validate_model: Checks the model before it is fitted.
        preprocess: Converts a user's array to a problem, given the shape, config and options.
        derive_moments: Returns further quantities for a batch of NumPy moments.
        crop_padding: Undoes the padding of `preprocess` in the marginals, given the user's array.
        validate_marginals: Checks the marginals of a user's problem.
        resize_maps: Resizes the per-pixel quantities to a height and width.
        map_names: The quantities that `apply` also writes as images.
        compute_errors: An `evaluation.probabilistic.beliefs.ErrorFunction`.
        main_score: The error that is listed first.
        initialisers: Baselines that compute a consensus from the model and one observation.
        is_plain_slow: Whether plain message passing is scored after `test.iterations` sweeps.
        render_images: Returns the gallery images of one observation and its marginals.
    """

    defaults: ModelOptions = ModelOptions()
    config_keys: Collection[str] = ()
    build_model: ModelBuilder = lambda config, *_: config["model"]
    has_any_point_count: bool = False
    validate_options: Callable[[Config, ModelOptions], None] = lambda *_: None
    validate_model: Callable[[Layered], None] = lambda _: None
    preprocess: Callable[[np.ndarray, Shape, Config, ModelOptions], np.ndarray] = _match_simulations
    derive_moments: Callable[[MomentsByName], MomentsByName] = lambda _: {}
    crop_padding: Callable[[Marginals, np.ndarray], Marginals] = lambda marginals, _: marginals
    validate_marginals: Callable[[Marginals], None] = lambda _: None
    resize_maps: Callable[[Marginals, Shape], Marginals] = lambda marginals, _: marginals
    map_names: Collection[str] = ()
    compute_errors: Callable[..., Any] = import_lazily(
        "imagine_jax.evaluation.probabilistic.beliefs:compute_errors"
    )
    main_score: str = ""
    initialisers: Mapping[str, Callable[[Layered, Any], Beliefs]] = {}
    is_plain_slow: bool = False
    render_images: Callable[[np.ndarray, Marginals], Mapping[str, np.ndarray]] = import_lazily(
        "imagine_jax.evaluation.probabilistic.belief_plots:render_problem"
    )


def _build_circle(config: Config, options: ModelOptions, _: object, point_count: int) -> Layered:
    prior = dict(config["circle"].items())
    centre, simulated_count = (prior.pop("x"), prior.pop("y")), prior.pop("points")
    return _build_cached_circle(point_count or simulated_count, options.sigma, centre, **prior)


# All default options were selected on validation data.
SPECS = {
    "circle": ModelSpec(
        ModelOptions(sigma=0.05, iterations=10),
        config_keys=("sigma", "circle"),
        build_model=_build_circle,
        has_any_point_count=True,
        validate_options=lambda config, x: circles.check_prior(config["circle"], x.sigma),
        preprocess=lambda points, _, config, x: circles.pad_points(
            points, config["circle"], x.sigma
        ),
        crop_padding=circles.crop_directions,
        validate_marginals=lambda marginals: circles.check_arc(marginals["direction"]),
        main_score="centre_error",
        initialisers={"centroid": circle.compute_centroid_consensus},
        render_images=import_lazily(
            "imagine_jax.evaluation.probabilistic.belief_plots:render_circle"
        ),
    ),
    "square": ModelSpec(
        ModelOptions(size=16, sigma=0.1),
        config_keys=("size", "sigma"),
        build_model=lambda _config, options, *_: _build_cached_square(options.size, options.sigma),
        compute_errors=import_lazily(
            "imagine_jax.evaluation.probabilistic.beliefs:compute_square_errors"
        ),
        main_score="centre_error",
    ),
    "face": ModelSpec(
        ModelOptions(96, 0.02, "labels", leaf=60, ridge=20.0, message="kept", iterations=2),
        config_keys=("inputs", "size", "sigma"),
        build_model=lambda _config, options, priors, _: face.model(priors, options.sigma),
        preprocess=lambda image, shape, *_: faces.preprocess_face(image, shape),
        derive_moments=lambda moments: face.compute_angle_moments(moments["light"]),
        resize_maps=faces.resize_maps,
        map_names=faces.FACE_MAPS,
        compute_errors=import_lazily(
            "imagine_jax.evaluation.probabilistic.beliefs:compute_face_errors"
        ),
        main_score="light_error_degrees",
        is_plain_slow=True,
        render_images=import_lazily(
            "imagine_jax.evaluation.probabilistic.belief_plots:render_face"
        ),
    ),
}
_CUSTOM_SPEC = ModelSpec(validate_model=check_elbo_increases)


def get_spec(config: Config) -> ModelSpec:
    """Return the `ModelSpec` of the model in `config`."""
    name = config["model"]
    return SPECS.get(name, _CUSTOM_SPEC) if isinstance(name, str) else _CUSTOM_SPEC


def resolve_options(config: Config) -> ModelOptions:
    """Return the options in `config`, with its model's default in place of each 0 and `auto`."""
    values = {**dict(config.items()), **dict(config["forest"].items())}
    overrides = {key: values[key] for key in ModelOptions._fields if values[key] not in (0, "auto")}
    return get_spec(config).defaults._replace(**overrides)
