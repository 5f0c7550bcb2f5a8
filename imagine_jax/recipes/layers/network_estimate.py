"""The coarse layers of a model without a backbone, from its adversarial networks."""

from imagine_jax.errors import InputError
from imagine_jax.image.resampling import resample_image
from imagine_jax.imagination.figure_ground import build_figure_ground_task
from imagine_jax.inference.adversarial.generator import build_generator_predictor
from imagine_jax.inference.adversarial.matting import align_alpha, predict_coarse_layers
from imagine_jax.inference.predictor import Arrays, Predictor, RunNetwork
from imagine_jax.recipes.layers.estimate import Estimate, resample_photo, split_photo
from imagine_jax.recipes.layers.signature import validate_prompts
from imagine_jax.storage.backbones import NO_BACKBONE
from imagine_jax.storage.saved_model import SavedModel

# The network's aspect ratio is a multiple of 1/4 up to this value, so few shapes are compiled.
_MAX_ASPECT_RATIO = 4
# The CRF's image size along the shorter axis, which exceeds any `crop`.
_WORKING_SIZE_PX = 512


def build_network_estimator(model: SavedModel) -> Predictor:
    """Return a predictor of an `Estimate`. The networks see the image at the training size."""
    config, training_size = model.config, model.metadata["side"]

    def predict_example(run_network: RunNetwork, inputs: Arrays) -> Arrays:
        if not validate_prompts(inputs).is_empty:
            raise InputError(
                f"a model with --config.backbone={NO_BACKBONE} takes no prompts; use the untrained"
                " `layers`, or train with a backbone"
            )
        colours, input_alpha = split_photo(inputs)
        height, width, _ = colours.shape
        network_size, working_size = _choose_sizes(height, width, training_size)
        working_image = resample_photo(colours, input_alpha, *working_size)
        network_image = resample_image(working_image, *network_size)
        coarse = predict_coarse_layers(run_network, network_image, config["augment"]["flip"])
        alpha = resample_image(coarse["alpha"], *working_size)
        # At the training size, the CRF would improve IoU but worsen the boundary and background.
        if config["edges"]["crf"] and not config["plain"] and min(working_size) > training_size:
            alpha = align_alpha(alpha, working_image)
        is_guided = config["edges"]["upsample"] and not config["plain"]
        guide = working_image if is_guided and working_size != (height, width) else None
        return {"estimate": Estimate(colours, input_alpha, {**coarse, "alpha": alpha}, guide)}

    task = build_figure_ground_task(config["plain"])
    return build_generator_predictor(model, task, predict_example)


def _choose_sizes(height: int, width: int, training_size: int) -> tuple[tuple[int, int], ...]:
    """Return the height and width of the network's input, and those of the CRF's."""
    rows, columns = (
        min(round(4 * n / min(height, width)), 4 * _MAX_ASPECT_RATIO) * training_size // 4
        for n in (height, width)
    )
    max_height, max_width = (n * _WORKING_SIZE_PX // training_size for n in (rows, columns))
    return (rows, columns), (min(max_height, height), min(max_width, width))
