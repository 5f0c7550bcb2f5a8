"""A PCA model of human body shape with tape measurements, built from MakeHuman's morph targets."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import ConvexHull

COMPONENT_COUNT = 7
_BODY_COUNT = 4000
_METRES_PER_UNIT = 0.1
# For each girth, the morph target that displaces the ring of vertices where it is measured.
_TRUNK_TARGETS = {"neck": "neck", "chest": "bust", "waist": "waist", "hips": "hips"}
_LIMB_TARGETS = {
    name: name.replace("_", "") for name in ("upper_arm", "wrist", "thigh", "knee", "calf", "ankle")
}

# The mean points, followed by their displacement for one standard deviation of each component.
ShapeBasis = Float[np.ndarray, "components+1 n 3"]


class ShapeSpace(NamedTuple):
    """A linear model of a body, in metres. The body stands on the plane y = 0 and faces +z.

    Attributes:
        vertices: The basis of the mesh's vertices.
        triangles: The vertex indices of each triangle.
        tapes: For each measurement, the basis of a polyline whose length is its value.
    """

    vertices: ShapeBasis
    triangles: Int[np.ndarray, "t 3"]
    tapes: Mapping[str, ShapeBasis]


def _sample_morph_weights(
    target_names: list[str], rng: np.random.Generator
) -> Float[np.ndarray, "bodies targets"]:
    """Sample morph weights for adults of both sexes. Opposite targets use one signed trait."""
    traits: dict[str, np.ndarray] = {}

    def get_trait_weight(trait: str, sign: int, deviation: float) -> np.ndarray:
        if trait not in traits:
            traits[trait] = rng.normal(0, deviation, _BODY_COUNT).clip(-1, 1)
        return np.maximum(sign * traits[trait], 0) if sign else 1 - np.abs(traits[trait])

    is_female = rng.random(_BODY_COUNT) < 0.5
    ancestry_weights = rng.dirichlet(np.ones(3), _BODY_COUNT).T
    ancestries = dict(zip(("african", "asian", "caucasian"), ancestry_weights, strict=True))

    def compute_target_weight(name: str) -> np.ndarray:
        stem, _, suffix = name.rpartition("-")
        if not name.startswith("macrodetails/"):
            sign = 1 if suffix in ("incr", "up") else -1
            return get_trait_weight(stem, sign, 0.2) * ("pregnant" not in name)
        tokens, matches_sex = name.rpartition("/")[2].split("-"), is_female == ("female" in name)
        if tokens[0] in ancestries:
            return matches_sex * ancestries[tokens[0]]
        if suffix.endswith(("height", "proportions")):
            sign = 1 if suffix.startswith(("max", "ideal")) else -1
            deviation = 0.13 if suffix.endswith("height") else 0.3
            return matches_sex * get_trait_weight(suffix[-6:], sign, deviation)
        muscle_sign, mass_sign = ({"max": 1, "min": -1, "ave": 0}[x[:3]] for x in tokens[-2:])
        muscle_weight = get_trait_weight("muscle", muscle_sign, 0.4)
        return matches_sex * muscle_weight * get_trait_weight("mass", mass_sign, 0.5)

    return np.stack(list(map(compute_target_weight, target_names)), axis=1)


def _build_girth_polyline(
    basis: ShapeBasis, triangles: np.ndarray, offsets: Float[np.ndarray, "n 3"], is_limb: bool
) -> ShapeBasis:
    """Return the convex hull of the mean body's cross-section where the morph `offsets` peak.

    Of a pair of limbs, the left one is used.
    """
    offsets = offsets * ((basis[0, :, :1] > 0) | (not is_limb))
    centre = np.average(basis[0], axis=0, weights=np.sum(offsets**2, axis=1) ** 2)
    normal, *plane = np.linalg.eigh(offsets.T @ offsets)[1].T if is_limb else np.eye(3)[[1, 0, 2]]
    heights = (basis[0] - centre) @ normal
    edges = np.concatenate([triangles[:, pair] for pair in ([0, 1], [1, 2], [2, 0])])
    starts, ends = edges[(heights[edges[:, 0]] > 0) != (heights[edges[:, 1]] > 0)].T
    fractions = (heights[starts] / (heights[starts] - heights[ends]))[:, None]
    crossings = basis[:, starts] + fractions * (basis[:, ends] - basis[:, starts])
    graph = coo_array((starts >= 0, (starts, ends)), (len(heights),) * 2)
    loop_ids = connected_components(graph, directed=False)[1][starts]
    nearest_id = min(
        set(loop_ids),
        key=lambda loop_id: np.linalg.norm(crossings[0, loop_ids == loop_id].mean(axis=0) - centre),
    )
    crossings = crossings[:, loop_ids == nearest_id]
    hull = ConvexHull(crossings[0] @ np.transpose(plane)).vertices
    return crossings[:, [*hull, hull[0]]]


def build_shape_space(makehuman: Mapping[str, np.ndarray]) -> ShapeSpace:
    """Compute the leading principal components of random adults from the `makehuman` arrays.

    docs/recipes/sample.md lists those arrays.
    """
    names, triangles = list(map(str, makehuman["target_names"])), makehuman["triangles"]
    offsets = makehuman["target_offsets"] * float(makehuman["offset_scale"])
    meshes = _METRES_PER_UNIT * np.concatenate([makehuman["vertices"][None], offsets])
    weights = _sample_morph_weights(names, np.random.default_rng(0))
    mean_weights = weights.mean(axis=0)
    lowest_vertex = np.argmin(np.append(1, mean_weights) @ meshes[..., 1])
    meshes[..., 1] -= meshes[:, [lowest_vertex], 1]
    # The rank is at most the number of targets, so QR reduces the bodies to that many rows.
    targets = meshes[1:].reshape(len(names), -1)
    factor = np.linalg.qr((weights - mean_weights) / np.sqrt(_BODY_COUNT), mode="r") @ targets
    components = np.linalg.eigh(factor @ factor.T)[1][:, : -COMPONENT_COUNT - 1 : -1].T @ factor
    components *= np.sign(np.sum(components**3, axis=1, keepdims=True))
    mean = meshes[0].ravel() + mean_weights @ targets
    basis = np.vstack([mean, components]).reshape(COMPONENT_COUNT + 1, -1, 3)

    def build_line_to_floor(vertex: np.intp) -> ShapeBasis:
        return basis[:, [vertex]] * [[1, 1, 1], [1, 0, 1]]

    x, y, _ = basis[0].T
    crotch = np.where(np.abs(x) < 1e-3, y, np.inf).argmin()
    polylines = {"height": build_line_to_floor(y.argmax()), "inseam": build_line_to_floor(crotch)}
    for name, target in (_TRUNK_TARGETS | _LIMB_TARGETS).items():
        girth_offsets = offsets[names.index(f"measure/measure-{target}-circ-incr")]
        is_limb = name in _LIMB_TARGETS
        polylines[name] = _build_girth_polyline(basis, triangles, girth_offsets, is_limb)
    polylines = {name: polyline.astype(np.float32) for name, polyline in polylines.items()}
    return ShapeSpace(basis.astype(np.float32), triangles.astype(np.int32), polylines)
