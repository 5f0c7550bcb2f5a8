"""The networks of configs/inpaint_mnist_paper.py and a neighbour search, in eager PyTorch."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor, nn
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _build_block(layer: nn.Conv2d | nn.ConvTranspose2d) -> nn.Module:
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels), nn.ReLU(inplace=True))


class Generator(nn.Module):
    """A U-Net with `widths` channels at its successive resolutions."""

    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        encoder_widths = list(itertools.pairwise((2, *widths)))
        decoder_widths = list(itertools.pairwise(widths[::-1]))
        self.encoder = nn.ModuleList(
            _build_block(nn.Conv2d(a, b, 3, padding=1)) for a, b in encoder_widths
        )
        self.upsamplers = nn.ModuleList(
            _build_block(nn.ConvTranspose2d(a, b, 2, 2)) for a, b in decoder_widths
        )
        self.decoder = nn.ModuleList(
            _build_block(nn.Conv2d(b, b, 3, padding=1)) for _, b in decoder_widths
        )
        self.head = nn.Conv2d(widths[0], 1, 1)

    def forward(self, image: Tensor, visible: Tensor) -> Tensor:
        x = torch.cat([2 * image - 1, 1 - visible], 1).contiguous(memory_format=torch.channels_last)
        skips = [self.encoder[0](x)]
        for block in self.encoder[1:]:
            skips.append(block(functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for upsample, block in zip(self.upsamplers, self.decoder, strict=True):
            x = block(upsample(x) + skips.pop())
        return torch.sigmoid(self.head(x))


def _convert_to_tensor(images: np.ndarray) -> Tensor:
    return torch.tensor(images, dtype=torch.float32).permute(0, 3, 1, 2).to(DEVICE)


def _update_parameters(optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def build_trainer(
    config: ConfigDict,
    inputs: np.ndarray,
    visible: np.ndarray,
    memory: np.ndarray,
    neighbours: np.ndarray,
) -> tuple[Callable[[], None], Callable[[np.ndarray, np.ndarray], np.ndarray]]:
    """Return a function that trains for one step, and one that completes a batch of images.

    Args:
        config: The in-painting config.
        inputs: The damaged digits.
        visible: Their masks, which are false in the holes.
        memory: The intact digits.
        neighbours: For each input, indices into `memory`.
    """
    torch.manual_seed(config.seed)
    all_inputs, all_visible, all_memories = map(_convert_to_tensor, (inputs, visible, memory))
    table = torch.tensor(neighbours, dtype=torch.long, device=DEVICE)
    (width,) = config.discriminator.widths
    generator = Generator(config.generator.widths)
    discriminator = nn.Sequential(
        nn.Conv2d(1, width, 4, 2, 1),
        nn.BatchNorm2d(width),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Flatten(),
        nn.Linear(width * 14 * 14, 1),
    )

    def initialise_network(network: nn.Module) -> torch.optim.Optimizer:
        for module in network.modules():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
                nn.init.normal_(module.weight, std=config.generator.init_std)
                nn.init.zeros_(module.bias)
        network.to(DEVICE, memory_format=torch.channels_last)
        adam = config.optimiser
        return torch.optim.Adam(network.parameters(), adam.learning_rate, (adam.b1, adam.b2))

    generator_optimiser = initialise_network(generator)
    discriminator_optimiser = initialise_network(discriminator)

    def compute_logistic_loss(images: Tensor, label: int) -> Tensor:
        """Return the discriminator's loss on `images`, whose `label` is 1 if real and else -1."""
        return functional.softplus(-label * discriminator(2 * images - 1)).mean()

    def train_step() -> None:
        rows = torch.randint(len(all_inputs), (config.batch_size,), device=DEVICE)
        observed, is_visible = all_inputs[rows], all_visible[rows]
        retrieved = all_memories[table[rows, torch.randint_like(rows, table.shape[1])]]
        generated = generator.train()(observed, is_visible)
        _update_parameters(
            discriminator_optimiser,
            compute_logistic_loss(retrieved, 1) + compute_logistic_loss(generated.detach(), -1),
        )
        mse = ((generated - observed) ** 2 * is_visible).sum() / is_visible.sum()
        adversarial_loss = compute_logistic_loss(generated, 1)
        loss = config.loss.reconstruction * mse + config.loss.adversarial * adversarial_loss
        _update_parameters(generator_optimiser, loss)
        loss.item()

    @torch.no_grad()
    def complete_images(images: np.ndarray, visible: np.ndarray) -> np.ndarray:
        generated = generator.eval()(*map(_convert_to_tensor, (images * visible, visible)))
        return generated.permute(0, 2, 3, 1).cpu().numpy()

    return train_step, complete_images


def find_nearest(queries: np.ndarray, memory: np.ndarray, k: int) -> np.ndarray:
    """Return the indices of each query's `k` nearest rows of `memory`, by float32 distances."""
    distances = torch.cdist(*(torch.from_numpy(array).to(DEVICE) for array in (queries, memory)))
    return distances.topk(k, largest=False).indices.cpu().numpy()
