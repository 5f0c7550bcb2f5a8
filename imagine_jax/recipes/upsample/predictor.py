"""The signature and the predictor of a trained or untrained upsampler."""

from functools import partial

import jax
from ml_collections import ConfigDict

from imagine_jax.config_validation import check_ranges
from imagine_jax.inference.predictor import Predictor
from imagine_jax.inference.signature import Field, Signature, get_image_shape
from imagine_jax.inference.upsampling.prediction import upsample_example
from imagine_jax.io import codecs
from imagine_jax.recipes.upsample import SIGMA_RANGES
from imagine_jax.storage.saved_model import SavedModel


def get_signature(model: SavedModel) -> Signature:
    """Return the signature of `model`. An export takes a guide that is larger by its factor."""
    factor = model.config["factor"]

    def get_guide_shape(height: int, width: int, channel_count: int) -> jax.ShapeDtypeStruct:
        return get_image_shape(factor * height, factor * width, 3 if channel_count < 3 else 1)

    values = Field(codecs.IMAGE_OR_DEPTH, get_image_shape, rank=3)
    guide = Field(codecs.IMAGE, get_guide_shape, is_aligned=False, rank=3)
    return Signature({"values": values, "guide": guide}, {"values": values})


def build_predictor(model: SavedModel) -> Predictor:
    """Return the predictor of `model`, which may be untrained."""
    check_ranges(ConfigDict(model.config), SIGMA_RANGES)
    if not model.arrays:
        return Predictor.without_network(lambda inputs, key: upsample_example(model, None, inputs))
    # These import Flax, which is slow and which the untrained filter does not need.
    from imagine_jax.inference.restoration.restorer import build_restoration_predictor
    from imagine_jax.models.upsampler import UPSAMPLING

    return build_restoration_predictor(model, UPSAMPLING, partial(upsample_example, model))
