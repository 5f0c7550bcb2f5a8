"""Colour Retinex as evaluated by Grosse and others: a baseline with two tuned thresholds."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu


class Retinex:
    """The log gradients and factorised Poisson system of one image, reusable for any thresholds."""

    def __init__(self, image: np.ndarray, valid: np.ndarray) -> None:
        self._image, self._valid = image, valid
        indices = np.cumsum(valid).reshape(valid.shape) - 1
        horizontal, vertical = valid[:, 1:] & valid[:, :-1], valid[1:] & valid[:-1]
        starts = np.concatenate([indices[:, :-1][horizontal], indices[:-1][vertical]])
        ends = np.concatenate([indices[:, 1:][horizontal], indices[1:][vertical]])
        identity = sparse.identity(valid.sum(), format="csr")
        self._difference_matrix = identity[ends] - identity[starts]
        laplacian = self._difference_matrix.T @ self._difference_matrix
        # The weak regularisation determines the constant offset of each connected component.
        self._solve_poisson = splu((laplacian + 1e-9 * identity).tocsc()).solve
        intensities = np.maximum(image[valid], 3 / 65535).astype(np.float64)
        gradients = self._difference_matrix @ np.log(intensities)
        mean_gradients = gradients.mean(axis=1)
        self._brightness_changes = np.sqrt(3) * np.abs(mean_gradients)
        self._colour_changes = np.linalg.norm(gradients - mean_gradients[:, None], axis=1)
        self._grey_gradients = self._difference_matrix @ np.log(intensities.mean(axis=1))

    def __call__(self, brightness: float, colour: float) -> dict[str, np.ndarray]:
        """Return the albedo and the shading of the image.

        A gradient that exceeds the threshold `brightness` or `colour` is attributed to the albedo.
        """
        is_shading = (self._brightness_changes <= brightness) & (self._colour_changes <= colour)
        divergence = self._difference_matrix.T @ (is_shading * self._grey_gradients)
        shading = np.ones((*self._valid.shape, 1), np.float32)
        shading[self._valid, 0] = np.exp(self._solve_poisson(divergence))
        return {"albedo": self._image / shading, "shading": shading}
