"""A finished `segment` run on which another recipe builds."""

from typing import Any

from ml_collections import ConfigDict

from imagine_jax.errors import InputError, add_error_context
from imagine_jax.fingerprints import compute_fingerprint
from imagine_jax.recipes.model import Model, load
from imagine_jax.runtime import distributed
from imagine_jax.storage.backbones import BACKBONE_KEY, describe_backbone, load_model_backbone


def load_segmenter(config: ConfigDict, key: str) -> Model:
    """Return the model in the workdir `config[key]`, which must be a run of `segment`."""
    with add_error_context(f"--config.{key}"):
        model = distributed.run_with_shared_errors(lambda: load(config[key]))
    if (recipe := model.saved.config["recipe"]) != "segment":
        raise InputError(f"{config[key]} is a run of `{recipe}`; name a run of `segment`")
    return model


def compute_weights_digest(segmenter: Model | None) -> str:
    """Return the fingerprint of the weights of `segmenter`, or "" if it is None."""
    return compute_fingerprint(*segmenter.saved.arrays.values()) if segmenter else ""


def describe_segmenter(segmenter: Model) -> dict[str, Any]:
    """Return the config and the metadata that a model stores with a copy of `segmenter`."""
    config, metadata, _ = segmenter.saved
    backbone_metadata = describe_backbone(load_model_backbone(config, metadata))
    return {
        "config": {key: config[key] for key in ("network", BACKBONE_KEY)},
        "facts": {key: metadata[key] for key in ("classes", "size")} | backbone_metadata,
    }
