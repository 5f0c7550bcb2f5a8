"""Inverse problems in vision without paired labels: write the renderer, get the layers back."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from imagine_jax.recipes.model import load, untrained
    from imagine_jax.storage.backbones import load_backbone

__all__ = ["load", "load_backbone", "untrained"]
__version__ = "0.1.0"

_FUNCTION_MODULES = {
    "load": "recipes.model",
    "load_backbone": "storage.backbones",
    "untrained": "recipes.model",
}
_SUBMODULES = (
    "bilateral",
    "dinov2",
    "errors",
    "imagination",
    "messages",
    "metrics",
    "nets",
    "recipes",
    "renderers",
    "retrieval",
    "sampling",
)


def __getattr__(name: str) -> Any:
    """Import `name` on first use, so that `imagine --help` does not import JAX."""
    if name in _FUNCTION_MODULES:
        return getattr(importlib.import_module(f"imagine_jax.{_FUNCTION_MODULES[name]}"), name)
    if name in _SUBMODULES:
        return importlib.import_module(f"imagine_jax.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
