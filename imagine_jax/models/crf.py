"""A dense CRF over an image's pixels, with a spatial and a bilateral pairwise term."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from imagine_jax import bilateral
from imagine_jax.bilateral.lattice import Lattice
from imagine_jax.bilateral.pairwise import Pairwise, gaussian_pairwise
from imagine_jax.errors import InputError
from imagine_jax.image.conversion import convert_channels, get_array_namespace, split_alpha
from imagine_jax.models.restoration import compute_pixel_positions

TERMS = "spatial", "bilateral"
_FEATURE_COUNTS = 2, 5


class GaussianParams(NamedTuple):
    """The parameters of a CRF with Gaussian kernels, in the units of the config."""

    spatial_sigma_px: Any
    spatial_weight: Any
    bilateral_sigma_px: Any
    bilateral_sigma_levels: Any
    bilateral_weight: Any

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "GaussianParams":
        """Return the untrained values in `config`."""
        return cls(*(config[term][key] for term, key in (f.split("_", 1) for f in cls._fields)))

    @classmethod
    def from_params(cls, params: PyTree) -> "GaussianParams":
        """Return the tuned values in the `params` of a model."""
        logs = params["gaussian"]["logs"]
        return cls(*get_array_namespace(logs).exp(logs))

    @property
    def weights(self) -> tuple[Any, Any]:
        """The weight of each of `TERMS`."""
        return self.spatial_weight, self.bilateral_weight

    def rescale(self, scale: float) -> "GaussianParams":
        """Return the parameters for an image whose size is multiplied by `scale`."""
        names = "spatial_sigma_px", "bilateral_sigma_px"
        return self._replace(**{name: getattr(self, name) * scale for name in names})

    def compute_features(
        self, positions_px: Float[Any, "n 2"], colours: Float[Any, "n 3"]
    ) -> list[Array]:
        """Return the features of each of `TERMS` for pixels at `positions_px` with `colours`."""
        joint = (
            positions_px / self.bilateral_sigma_px,
            colours * (255 / self.bilateral_sigma_levels),
        )
        return [positions_px / self.spatial_sigma_px, get_array_namespace(*joint).hstack(joint)]


def _get_neighbourhoods(config: Mapping[str, Any]) -> tuple[int, int]:
    """Return the neighbourhood of each of `TERMS` in `config`. In 2D, the largest has 19 taps."""
    return 2, config["filter"]["neighbourhood"]


def create_zero_offsets(config: Mapping[str, Any], label_count: int) -> PyTree:
    """Return the initial learned parameters for `label_count` labels: an offset to each term.

    If `config` is `loose`, each iteration has separate offsets.
    """
    copy_count = config["iterations"] if config["loose"] else 1
    gaussian_terms = _build_gaussian_terms(config, label_count, (1, 1))
    return {
        name: {
            key: np.zeros((copy_count, *x.shape), np.float32) for key, x in term._asdict().items()
        }
        for name, term in zip(TERMS, gaussian_terms, strict=True)
    }


def _build_gaussian_terms(
    config: Mapping[str, Any], label_count: int, weights: tuple[Any, Any]
) -> list[Pairwise]:
    terms = zip(_FEATURE_COUNTS, _get_neighbourhoods(config), weights, strict=True)
    return [gaussian_pairwise(count, size, label_count, weight) for count, size, weight in terms]


def build_learned_terms(config: Mapping[str, Any], params: PyTree) -> list[list[Pairwise]]:
    """Return the pairwise terms of each mean-field iteration in `config`, from `params`."""
    offsets = [Pairwise(**params["learned"][name]) for name in TERMS]
    weights = GaussianParams.from_params(params).weights
    gaussian_terms = _build_gaussian_terms(config, offsets[0].rewards.shape[-1], weights)
    return [
        [
            Pairwise(*(x + offset[step % len(offset)] for x, offset in zip(*pair, strict=True)))
            for pair in zip(gaussian_terms, offsets, strict=True)
        ]
        for step in range(config["iterations"])
    ]


def build_term_lattices(
    config: Mapping[str, Any],
    features: Sequence[Array],
    valid: Bool[Array, " n"],
    capacities: Sequence[int | None],
) -> list[Lattice]:
    """Return the symmetric lattice of each of `TERMS` in `config`, over the `valid` points.

    `features` and `capacities` have one element for each term.
    """
    lattices = []
    for points, size, capacity in zip(
        features, _get_neighbourhoods(config), capacities, strict=True
    ):
        lattice = bilateral.build_lattice(
            points, valid=valid, neighbourhood=size, capacity=capacity
        )
        lattices.append(bilateral.symmetric(lattice, size))
    return lattices


def compute_label_unaries(labels: np.ndarray, label_count: int, confidence: float) -> np.ndarray:
    """Return the unaries of `labels`, each of which is correct with probability `confidence`.

    The last axis has at least `label_count` entries. Any further ones are infinite.
    """
    unaries = np.zeros((*labels.shape, 1), np.float32)
    if label_count > 1:
        unaries = np.asarray(bilateral.unaries_from_labels(labels, label_count, confidence))
    # Files differ in their label count, so pad with impossible labels to compile few shapes.
    padded_count = next(n for n in (2, 4, label_count + -label_count % 8) if n >= label_count)
    padding = (0, 0), (0, 0), (0, padded_count - label_count)
    return np.pad(unaries, padding, constant_values=np.inf)


def infer_marginals(
    image: np.ndarray,
    unaries: np.ndarray,
    gaussian: GaussianParams,
    learned_terms: list[list[Pairwise]] | None,
    iteration_count: int,
) -> np.ndarray:
    """Return the mean-field marginals of `unaries` on `image`, ignoring its transparent pixels.

    `gaussian` scales the features. Without `learned_terms`, its kernels are applied for
    `iteration_count` iterations.
    """
    (colours, alpha), size = split_alpha(image), image.shape[:2]
    if unaries.shape[:-1] != size:
        raise InputError(
            f"the image is {image.shape}, but the labels are given for {unaries.shape[:-1]}"
        )
    visible = alpha[..., 0] > 0 if alpha.size and not alpha.all() else None
    # With three channels, a grey image gives the same result whether it was saved as grey or RGB.
    guide = convert_channels(colours, 3)
    if learned_terms:
        features = gaussian.compute_features(compute_pixel_positions(size), guide.reshape(-1, 3))
        valid = None if visible is None else visible.ravel()
        flat_unaries = unaries.reshape(-1, unaries.shape[-1])
        flat_marginals = bilateral.learned_crf(flat_unaries, features, learned_terms, valid)
        return np.asarray(flat_marginals).reshape(unaries.shape)
    kernels = _build_kernels(gaussian)
    marginals = np.asarray(
        bilateral.mean_field(unaries, kernels, guide, iteration_count, valid=visible)
    )
    if visible is None:
        return marginals
    return np.where(visible[..., None], marginals, bilateral.mean_field(unaries, (), steps=0))


def _build_kernels(gaussian: GaussianParams) -> list[bilateral.Kernel]:
    spatial_sigma_px, spatial_weight, sigma_px, sigma_levels, weight = gaussian
    kernels = [
        bilateral.spatial_kernel(spatial_sigma_px, spatial_weight),
        bilateral.bilateral_kernel(sigma_px, sigma_levels / 255, weight),
    ]
    return [kernel for kernel in kernels if kernel.compatibility]
