"""deepinv's total-variation solver, and its networks trained from scratch for a given time."""

import time
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import torch
from deepinv import models, optim, physics
from deepinv_physics import Parameters, SparseTomography, convert_to_tensor, create_physics
from torch import Tensor, nn

# Maps a batch of measurements and their operator to images.
Reconstructor = Callable[[Tensor, physics.LinearPhysics], Tensor]


class NetworkSpec(NamedTuple):
    """A reconstruction network and its training.

    Attributes:
        backbone: deepinv's `UNet`, `DRUNet` or `DnCNN`.
        widths: The channel count of each scale, or of each hidden layer of `DnCNN`.
        iterations: The iteration count of the unfolded solver. If 0, the backbone runs once
            in `ArtifactRemoval`, on a regularised pseudo-inverse.
        step_sizes: The initial step size of the first and the last iteration.
        algorithm: The solver to unfold. `HQS`, half-quadratic splitting, gives MoDL.
        is_shared: Whether all iterations use one backbone.
        is_prior_first: Whether an iteration runs the backbone before the data-consistency step.
        cg_steps: The number of conjugate-gradient steps in CT's data-consistency step.
        crop: The side of the training crops.
        batch_size: The number of crops in each step.
        learning_rate: Adam's peak rate, which decays linearly to 0 over the time budget.
        loss: The name of a function in `torch.nn.functional`.
    """

    backbone: Literal["unet", "drunet", "dncnn"]
    widths: tuple[int, ...]
    iterations: int
    step_sizes: tuple[float, float]
    algorithm: Literal["HQS", "ADMM"] = "HQS"
    is_shared: bool = False
    is_prior_first: bool = False
    cg_steps: int = 5
    crop: int = 64
    batch_size: int = 2
    learning_rate: float = 3e-3
    loss: Literal["l1_loss", "mse_loss"] = "l1_loss"


def estimate_initial_image(measurement: Tensor, operator: physics.LinearPhysics) -> Tensor:
    """Return the filtered back-projection for CT, and otherwise the adjoint of `measurement`."""
    is_ct = isinstance(operator, SparseTomography)
    return operator.A_dagger(measurement) if is_ct else operator.A_adjoint(measurement)


def _compute_gradient(images: Tensor) -> Tensor:
    """Return the differences of all channels along the last axis, so that TV couples colours."""
    return models.TVDenoiser.nabla(images).permute(0, 2, 3, 1, 4).flatten(3)


def _compute_gradient_adjoint(gradient: Tensor) -> Tensor:
    return models.TVDenoiser.nabla_adjoint(gradient.unflatten(3, (-1, 2)).permute(0, 3, 1, 2, 4))


def create_tv_solver(weight: float, iterations: int, primal_step: float = 0.03) -> Reconstructor:
    """Return the Chambolle-Pock solver of the squared error plus `weight` times isotropic TV.

    `primal_step` is about the largest change of a pixel that TV makes in one of the `iterations`.
    """

    def initialise(measurement: Tensor, operator: physics.LinearPhysics) -> tuple[Tensor, ...]:
        image = estimate_initial_image(measurement, operator)
        return image, image, 0 * _compute_gradient(image)

    solver = optim.PDCP(
        _compute_gradient,
        _compute_gradient_adjoint,
        optim.L2(),
        optim.L12Prior(),
        lambda_reg=weight,
        stepsize=primal_step / weight,
        stepsize_dual=weight / primal_step / 8,  # The gradient's squared norm is below 8.
        max_iter=iterations,
        custom_init=initialise,
        g_first=True,
    )
    solver.fixed_point.iterator.has_cost = False
    return solver


class _Denoiser(nn.Module):
    """One of deepinv's backbones, on standardised pixels, with a correction that starts at 0."""

    def __init__(self, spec: NetworkSpec, channels: int) -> None:
        super().__init__()
        if spec.backbone == "unet":
            self.backbone = models.UNet(
                channels, channels, batch_norm=False, channels_per_scale=spec.widths
            )
        elif spec.backbone == "drunet":
            self.backbone = models.DRUNet(channels, channels, spec.widths, nb=1, pretrained=None)
        else:
            depth = len(spec.widths) + 1
            self.backbone = models.DnCNN(channels, channels, depth, True, spec.widths[0], None)
        self.has_skip = spec.backbone != "drunet"
        convolutions = [x for x in self.modules() if isinstance(x, nn.Conv2d | nn.ConvTranspose2d)]
        for convolution in convolutions:
            nn.init.kaiming_normal_(convolution.weight, a=0 if self.has_skip else 1)
            if convolution.bias is not None:
                nn.init.zeros_(convolution.bias)
        nn.init.zeros_(convolutions[-1].weight)
        self.to(memory_format=torch.channels_last)

    def forward(self, image: Tensor, sigma: object = None) -> Tensor:
        centred = (4 * image - 2).contiguous(memory_format=torch.channels_last)
        return self.backbone(centred, 0.1) / 4 + (0.5 if self.has_skip else image)


class _DirectNetwork(nn.Module):
    """`ArtifactRemoval` on the first estimate, after one data-consistency step of `step_size`."""

    def __init__(self, denoiser: nn.Module, step_size: float) -> None:
        super().__init__()
        self.network, self.step_size = models.ArtifactRemoval(denoiser, "direct"), step_size

    def forward(self, measurement: Tensor, operator: physics.LinearPhysics) -> Tensor:
        image = estimate_initial_image(measurement, operator)
        return self.network(operator.prox_l2(image, measurement, self.step_size), operator)


def create_network(spec: NetworkSpec, channels: int) -> nn.Module:
    """Return the untrained `Reconstructor` of `spec` for images with `channels`."""
    if not spec.iterations:
        return _DirectNetwork(_Denoiser(spec, channels), spec.step_sizes[0])
    denoiser_count = 1 if spec.is_shared else spec.iterations

    def initialise(measurement: Tensor, operator: physics.LinearPhysics) -> tuple[Tensor, Tensor]:
        image = estimate_initial_image(measurement, operator)
        return image, torch.zeros_like(image)

    return getattr(optim, spec.algorithm)(
        optim.L2(),
        [optim.PnP(_Denoiser(spec, channels)) for _ in range(denoiser_count)],
        stepsize=np.geomspace(*spec.step_sizes, spec.iterations).tolist(),
        max_iter=spec.iterations,
        custom_init=initialise,
        g_first=spec.is_prior_first,
        unfold=True,
        trainable_params=["stepsize"],
    )


class TrainingBatch(NamedTuple):
    """Images with their parameters, which include `noise_std`, and CT's detector count."""

    images: np.ndarray
    parameters: Parameters
    detector_count: int


def train_network(
    spec: NetworkSpec,
    sample_batch: Callable[[], TrainingBatch],
    seconds: float,
    clock: Callable[[], float] = time.monotonic,
) -> tuple[nn.Module, int]:
    """Train the network of `spec` for `seconds` of `clock`, and return it with its step count."""
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    start_time, step_count = clock(), 0
    network = create_network(spec, sample_batch().images.shape[-1])
    weights = [x for x in network.parameters() if x.ndim]
    step_sizes = [x for x in network.parameters() if not x.ndim]
    optimiser = torch.optim.Adam(
        [{"params": weights}, *({"params": [x]} for x in step_sizes)], betas=(0.9, 0.99), fused=True
    )
    while (progress := (clock() - start_time) / seconds) < 1:
        rate = spec.learning_rate * min((step_count + 1) / 20, 1) * (1 - progress)
        # A step size moves in proportion to its value, so it stays positive.
        scales = 1, *(10 * x.item() for x in step_sizes)
        for group, scale in zip(optimiser.param_groups, scales, strict=True):
            group["lr"] = scale * rate
        batch = sample_batch()
        images = convert_to_tensor(batch.images)
        operator = create_physics(
            batch.parameters, images.shape, batch.detector_count, spec.cg_steps
        )
        clean = operator.A(images)
        stds = torch.tensor(batch.parameters["noise_std"]).view(-1, 1, 1, 1)
        estimate = network(clean + stds * torch.randn_like(clean), operator)
        optimiser.zero_grad()
        getattr(nn.functional, spec.loss)(estimate, images).backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        step_count += 1
    return network.eval(), step_count


@torch.no_grad()
def reconstruct_images(
    reconstructor: Reconstructor,
    measurements: np.ndarray,
    parameters: Parameters,
    image_shape: tuple[int, int, int],
    cg_steps: int = 10,
) -> np.ndarray:
    """Return the images, each of `image_shape`, that `reconstructor` finds for `measurements`."""
    height, width, channels = image_shape
    shape = len(measurements), channels, height, width
    operator = create_physics(parameters, shape, measurements.shape[1], cg_steps)
    return reconstructor(convert_to_tensor(measurements), operator).permute(0, 2, 3, 1).numpy()
