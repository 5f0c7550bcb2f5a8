"""A reference lattice that follows the papers, with dictionaries and dense matrices in float64."""

import itertools

import numpy as np


def find_simplex(feature):
    """Return the vertices and barycentric weights of one point, by rounding and sorting."""
    d = len(feature)
    period, j = d + 1, np.arange(1, d + 1)
    scaled = feature * period * np.sqrt(2 / 3) / np.sqrt(j * (j + 1))
    elevated = np.array([scaled[i:].sum() - (i and i * scaled[i - 1]) for i in range(period)])
    nearest = period * np.round(elevated / period).astype(np.int64)
    rank = np.argsort(np.argsort(nearest - elevated, kind="stable")) + nearest.sum() // period
    nearest -= period * (rank // period)
    rank %= period
    residuals = ((elevated - nearest) / period)[np.argsort(rank)]
    weights = [
        1 - residuals[0] + residuals[d],
        *(residuals[d - k] - residuals[d - k + 1] for k in j),
    ]
    return [tuple(nearest + k - period * (rank > d - k)) for k in range(period)], weights


class ReferenceLattice:
    def __init__(self, features):
        simplices = [find_simplex(feature) for feature in np.asarray(features, np.float64)]
        distinct_vertices = {vertex for vertices, _ in simplices for vertex in vertices}
        self.d = len(features[0])
        self.vertex_count = len(distinct_vertices)
        self.vertex_indices = {vertex: index for index, vertex in enumerate(distinct_vertices)}
        self.slice_matrix = np.zeros((len(simplices), self.vertex_count))
        for row, (vertices, weights) in zip(self.slice_matrix, simplices, strict=True):
            row[[self.vertex_indices[vertex] for vertex in vertices]] = weights

    def gather_neighbours(self, sums, offset):
        """Return the row of `sums` at `offset` from each vertex, or zeros if there is none."""
        vertices = np.array([*self.vertex_indices])
        neighbours = vertices + (self.d + 1) * np.asarray(offset) - sum(offset)
        rows = [self.vertex_indices.get(vertex, -1) for vertex in map(tuple, neighbours.tolist())]
        return np.vstack([sums, np.zeros_like(sums[:1])])[rows]

    def build_filter_matrix(self):
        """Return the unnormalised Gaussian filter, as a matrix from points to points."""
        sums = self.slice_matrix.T
        for axis in np.eye(self.d + 1, dtype=int):
            forward, backward = (self.gather_neighbours(sums, offset) for offset in (axis, -axis))
            sums = sums + (forward + backward) / 2
        return self.slice_matrix @ sums

    def apply_learned_filter(self, values, taps, neighbourhood):
        """Filter `values` with `taps` of shape (taps, inputs, outputs), without normalisation."""
        steps = itertools.product(range(neighbourhood + 1), repeat=self.d + 1)
        offsets = [offset for offset in steps if 0 in offset]
        sums = self.slice_matrix.T @ values
        return self.slice_matrix @ sum(
            self.gather_neighbours(sums, offset) @ tap
            for offset, tap in zip(offsets, taps, strict=True)
        )


def build_lattice_matrix(features):
    return ReferenceLattice(features).build_filter_matrix()


def build_gaussian_matrix(features):
    """Return the exact Gaussian weight of each pair of points."""
    features = np.asarray(features, np.float64)
    return np.exp(-((features[:, None] - features) ** 2).sum(axis=-1) / 2)


def normalise_matrix(matrix, normalise):
    response = matrix.sum(axis=1)
    divisors = {
        "after": response[:, None],
        "before": response,
        "symmetric": np.outer(response, response) ** 0.5,
    }
    return matrix / divisors.get(normalise, 1)


def estimate_derivative(function, arguments, index, direction, step=1e-6):
    """Return the central difference of `function` along `direction` in `arguments[index]`."""
    point = np.asarray(arguments[index], np.float64)

    def evaluate(value):
        return function(*arguments[:index], value, *arguments[index + 1 :])

    return (evaluate(point + step * direction) - evaluate(point - step * direction)) / (2 * step)
