"""Permutohedral lattice filters and dense CRFs that work under `jit`, `vmap` and `grad`."""

import importlib
from typing import TYPE_CHECKING, Any

from imagine_jax.bilateral.crf import DEFAULT_KERNELS, dense_crf, mean_field
from imagine_jax.bilateral.filters import blur, gaussian_filter, lattice_filter, slice_out, splat
from imagine_jax.bilateral.kernels import Kernel, bilateral_kernel, feature_kernel, spatial_kernel
from imagine_jax.bilateral.lattice import Lattice, build_lattice
from imagine_jax.bilateral.learned import convolve, learned_filter
from imagine_jax.bilateral.neighbourhoods import gaussian_taps, offsets
from imagine_jax.bilateral.pairwise import (
    Pairwise,
    gaussian_pairwise,
    learned_crf,
    learned_mean_field,
    symmetric,
)
from imagine_jax.bilateral.unaries import (
    probabilities_from_labels,
    unaries_from_labels,
    unaries_from_logits,
    unaries_from_probabilities,
)

if TYPE_CHECKING:
    from imagine_jax.bilateral.inception import (
        BilateralInception,
        inception_features,
        segment_means,
    )
    from imagine_jax.bilateral.layers import BilateralConv

__all__ = [
    "DEFAULT_KERNELS",
    "BilateralConv",
    "BilateralInception",
    "Kernel",
    "Lattice",
    "Pairwise",
    "bilateral_kernel",
    "blur",
    "build_lattice",
    "convolve",
    "dense_crf",
    "feature_kernel",
    "gaussian_filter",
    "gaussian_pairwise",
    "gaussian_taps",
    "inception_features",
    "lattice_filter",
    "learned_crf",
    "learned_filter",
    "learned_mean_field",
    "mean_field",
    "offsets",
    "probabilities_from_labels",
    "segment_means",
    "slice_out",
    "spatial_kernel",
    "splat",
    "symmetric",
    "unaries_from_labels",
    "unaries_from_logits",
    "unaries_from_probabilities",
]

# These names are imported on first use, because their modules need Flax, which is slow to import.
_LAZY_MODULES = {"BilateralConv": "layers"} | dict.fromkeys(
    ("BilateralInception", "inception_features", "segment_means"), "inception"
)


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
