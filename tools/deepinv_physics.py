"""deepinv's operators for deblurring, CT and MRI, built from the parameters of our tasks.

Images are tensors of shape (batch, channels, height, width), as in deepinv.
"""

import functools
import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from deepinv import physics
from deepinv.physics.functional import Radon, RampFilter
from scipy import sparse
from torch import Tensor

# Our parameters, each with a leading batch axis.
Parameters = Mapping[str, np.ndarray]

warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")


def convert_to_tensor(images: np.ndarray) -> Tensor:
    """Return a batch of our `images` or measurements in deepinv's layout.

    A complex batch gets two channels, for its real and its imaginary part.
    """
    images = images.reshape(*images.shape[:3], -1)
    if np.iscomplexobj(images):
        images = np.concatenate([images.real, images.imag], -1)
    return torch.tensor(images, dtype=torch.float32).permute(0, 3, 1, 2).contiguous()


class RealMRI(physics.LinearPhysics):
    """deepinv's single-coil MRI, restricted to real images.

    The spectrum of a real image is conjugate symmetric, so each sample also determines the one at
    the opposite frequency. That keeps the normal operator diagonal, and `prox_l2` exact.
    """

    def __init__(self, mask: Tensor) -> None:
        super().__init__()
        self.mri = physics.MRI(mask)
        mask = torch.fft.ifftshift(mask, (-2, -1))
        symmetric_mask = (mask + mask.flip(-2, -1).roll((1, 1), (-2, -1))) / 2
        self.eigenvalues = symmetric_mask[..., : mask.shape[-1] // 2 + 1]
        self.get_adjoint = functools.lru_cache(1)(self.A_adjoint)

    def A(self, x: Tensor, **kwargs: Any) -> Tensor:
        return self.mri.A(torch.cat([x, torch.zeros_like(x)], 1))

    def A_adjoint(self, y: Tensor, **kwargs: Any) -> Tensor:
        return self.mri.A_adjoint(y)[:, :1]

    def prox_l2(self, z: Tensor, y: Tensor, gamma: Tensor | float, **kwargs: Any) -> Tensor:
        spectrum = torch.fft.rfft2(self.get_adjoint(y) + z / gamma)
        return torch.fft.irfft2(spectrum / (self.eigenvalues + 1 / gamma), z.shape[-2:])


class _SparseProduct(torch.autograd.Function):
    """A sparse matrix times each row of a batch. The gradient uses a precomputed transpose."""

    @staticmethod
    def forward(context: Any, matrix: Tensor, transpose: Tensor, rows: Tensor) -> Tensor:
        context.matrices = transpose, matrix
        return torch.stack([matrix @ row for row in rows.contiguous()])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, _SparseProduct.apply(*context.matrices, gradient)


@functools.cache
def _build_radon_matrices(
    side: int, detector_count: int, angles: tuple[float, ...]
) -> tuple[Tensor, Tensor]:
    """Return the matrix of deepinv's Radon transform of a square image, and its transpose."""
    # deepinv rotates about the middle of its grid, and we about pixel `side // 2`. The two
    # coincide once the image is padded to an odd size.
    centre = detector_count // 2
    radon = Radon(2 * centre + 1, torch.tensor(angles), circle=True, parallel_computation=False)
    grid = radon.all_grids[:, 0, :, :detector_count].numpy()
    points = grid * centre + side // 2
    angle_indices, _, detector_indices = np.indices(grid.shape[:3])
    rays = detector_indices * len(angles) + angle_indices
    matrix = sparse.csr_array((detector_count * len(angles), side * side), dtype=np.float32)
    for offset in itertools.product((0, 1), repeat=2):
        pixels = np.floor(points).astype(int) + offset
        is_inside = ((pixels >= 0) & (pixels < side)).all(-1)
        weights = (1 - np.abs(points - pixels))[is_inside].prod(-1, dtype=np.float32)
        indices = rays[is_inside], pixels[is_inside] @ (1, side)
        matrix += sparse.csr_array((weights, indices), matrix.shape)
    return tuple(
        torch.sparse_csr_tensor(np.int32(x.indptr), np.int32(x.indices), x.data, x.shape)
        for x in (matrix, matrix.T.tocsr())
    )


class SparseTomography(physics.LinearPhysics):
    """deepinv's parallel-beam `Tomography` as a sparse matrix, which is faster on a CPU."""

    def __init__(self, side: int, detector_count: int, angles: np.ndarray, cg_steps: int) -> None:
        super().__init__(max_iter=cg_steps, tol=1e-6, implicit_backward_solver=False)
        self.side, self.view_count = side, len(angles)
        self.matrices = _build_radon_matrices(side, detector_count, tuple(angles.tolist()))

    def A(self, x: Tensor, **kwargs: Any) -> Tensor:
        rays = _SparseProduct.apply(*self.matrices, x.flatten(1))
        return rays.view(len(x), 1, -1, self.view_count)

    def A_adjoint(self, y: Tensor, **kwargs: Any) -> Tensor:
        pixels = _SparseProduct.apply(*self.matrices[::-1], y.flatten(1))
        return pixels.view(len(y), 1, self.side, self.side)

    def A_dagger(self, y: Tensor, **kwargs: Any) -> Tensor:
        """Return the filtered back-projection of `y`, as `Tomography.fbp` does."""
        return self.A_adjoint(RampFilter()(y)) * torch.pi / (2 * self.view_count)


def create_physics(
    parameters: Parameters, image_shape: tuple[int, ...], detector_count: int, cg_steps: int = 10
) -> physics.LinearPhysics:
    """Return the operator of the task that has `parameters`, for a batch of images.

    Args:
        parameters: Holds `kernel`, `mask` or `angles`. The whole batch has the same `angles`.
        image_shape: The (batch, channels, height, width) of the images.
        detector_count: The length of a sinogram's first axis. Only CT uses it.
        cg_steps: The number of conjugate-gradient steps in CT's proximal operator.
    """
    batch_size, _, height, width = image_shape
    if "kernel" in parameters:
        return physics.BlurFFT(image_shape[1:], convert_to_tensor(parameters["kernel"]))
    if "mask" in parameters:
        mask = torch.tensor(parameters["mask"], dtype=torch.float32).view(batch_size, 1, -1, width)
        return RealMRI(mask.expand(-1, -1, height, -1))
    return SparseTomography(width, detector_count, parameters["angles"][0], cg_steps)


def apply_library_operator(images: np.ndarray, parameters: Parameters) -> Tensor:
    """Return the measurements of `images` by deepinv's `BlurFFT`, `Tomography` or `MRI`."""
    tensor = convert_to_tensor(images)
    if "angles" in parameters:
        return physics.Tomography(parameters["angles"][0], images.shape[1], normalize=False).A(
            tensor
        )
    return create_physics(parameters, tensor.shape, detector_count=0).A(tensor)
