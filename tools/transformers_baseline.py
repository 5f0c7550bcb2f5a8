"""DINOv2 in `transformers` on PyTorch, a reference for the backbone's speed and features."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers

# The statistics of ImageNet, from the published `preprocessor_config.json`.
_PIXEL_MEAN, _PIXEL_STD = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def load_dinov2(name: str | Path, attention: str = "sdpa") -> transformers.Dinov2Model:
    """Return the float32 model `name`, with the implementation `attention`."""
    transformers.logging.disable_progress_bar()
    return transformers.Dinov2Model.from_pretrained(
        name, attn_implementation=attention, dtype=torch.float32
    )


def convert_image(image: np.ndarray) -> torch.Tensor:
    """Return the RGB `image` in 0..1 as a normalised batch of one."""
    return torch.from_numpy((image - _PIXEL_MEAN) / _PIXEL_STD).permute(2, 0, 1)[None]


def prepare_dinov2(
    name: str | Path, image: np.ndarray, device: str = "cpu"
) -> Callable[[], np.ndarray]:
    """Return a call that computes the class token of the model `name` for `image` on `device`."""
    model = load_dinov2(name).to(device)

    @torch.inference_mode()
    def run_model() -> np.ndarray:
        return model(convert_image(image).to(device)).pooler_output[0].cpu().numpy()

    return run_model


@torch.inference_mode()
def compute_features(model: transformers.Dinov2Model, image: np.ndarray) -> dict[str, np.ndarray]:
    """Return the fields of `dinov2.Features` for `image`. `model` needs the attention "eager"."""
    output = model(convert_image(image), output_hidden_states=True, output_attentions=True)
    depth, grid = len(output.attentions), (image.shape[0] // 14, image.shape[1] // 14)
    levels = [output.hidden_states[max(depth * quarter // 4, 1)][0] for quarter in (1, 2, 3, 4)]
    tokens = model.layernorm(torch.stack(levels, dim=1))
    return {
        "patches": tokens[1:].reshape(*grid, 4, -1).numpy(),
        "class_token": output.pooler_output[0].numpy(),
        "attention": output.attentions[-2][0, :, 0, 1:].T.reshape(*grid, -1).numpy(),
    }
