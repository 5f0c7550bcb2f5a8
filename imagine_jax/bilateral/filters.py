"""Gaussian filtering on a lattice, as one call or as separate splat, blur and slice stages."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from imagine_jax.bilateral import padding, validation
from imagine_jax.bilateral.indexing import VertexIndex, index_bounded_features, start_indexing
from imagine_jax.bilateral.lattice import Lattice, assemble_lattice, call_with_capacities
from imagine_jax.bilateral.normalisation import (
    Normalisation,
    Scale,
    compute_scales,
    validate_normalisation,
)
from imagine_jax.bilateral.operators import (
    LatticePoints,
    blur_axes,
    gather_from_vertices,
    scatter_to_vertices,
    sum_weighted_rows,
)
from imagine_jax.runtime.xla import Chunk, fold_chunks, prevent_fusion

# A linear map from vertex values to vertex values.
BlurFunction = Callable[[Array], Array]


def append_ones(values: Float[Array, "n c"]) -> Float[Array, "n c+1"]:
    """Append a column of ones to `values`. After filtering, that column is the normaliser."""
    return jnp.pad(values, ((0, 0), (0, 1)), constant_values=1)


def validate_vertex_values(lattice: Lattice, sums: Array) -> Array:
    """Check the shape of `sums` against `lattice`, and zero row 0, which absent vertices read."""
    sums = validation.validate_values("sums", sums, lattice.capacity + 1, "lattice rows")
    return sums.at[0].set(0)


@jax.jit
def splat(lattice: Lattice, values: Float[Array, "n c"]) -> Float[Array, "capacity+1 c"]:
    """Accumulate `values` from the input points of `lattice` at its vertices.

    Row 0 of the result belongs to no vertex, and is zero.
    """
    valid = lattice.inputs.valid
    values = jnp.where(valid[:, None], validation.validate_values("values", values, len(valid)), 0)
    sums = scatter_to_vertices(lattice.inputs, values, lattice.capacity + 1)
    return lattice.validity_factor * sums


@jax.jit
def blur(lattice: Lattice, sums: Float[Array, "capacity+1 c"]) -> Float[Array, "capacity+1 c"]:
    """Apply the Gaussian blur to `sums`, the values at the vertices of `lattice`."""
    active_row_count, sums = lattice.active_row_count, validate_vertex_values(lattice, sums)
    return blur_axes(lattice.axis_neighbours, active_row_count, sums, False).at[0].set(0)


@jax.jit
def slice_out(lattice: Lattice, sums: Float[Array, "capacity+1 c"]) -> Float[Array, "m c"]:
    """Interpolate `sums`, the values at the vertices of `lattice`, at its output points.

    If the output points are the input points, this is the transpose of `splat`.
    """
    sums = prevent_fusion(lattice.validity_factor * validate_vertex_values(lattice, sums))
    points = lattice.slice_points
    return jnp.where(points.valid[:, None], gather_from_vertices(points, sums), 0)


def splat_and_slice(
    features: Float[Array, "d points"],
    values: Float[Array, "n c"],
    valid: Bool[Array, " points"] | None = None,
) -> Array:
    """Splat and slice with no blur. For a single splat, this is faster than building a `Lattice`.

    Args:
        features: The n input points, then any output points, as in `index_bounded_features`.
            Without output points, the result is sliced at the input points.
        values: The values at the input points.
        valid: False for padding.
    """
    index = index_bounded_features(features, valid)
    (input_count, channels), corner_count = values.shape, len(features) + 1
    values = prevent_fusion(values)
    vertices, weights = index.vertices[:input_count], index.weights[:input_count]

    def add_chunk(sums: Array, chunk: Chunk) -> Array:
        chunk_weights = chunk.read(weights)[..., None]
        updates = chunk_weights * (chunk.is_unvisited[:, None] * chunk.read(values))[:, None]
        return sums.at[chunk.read(vertices)].add(updates, mode="drop", wrap_negative_indices=False)

    # Two filters would share one constant array of zeros, which XLA would then store and copy.
    zero = 0 * lax.stop_gradient(weights[0, 0])
    # The input points' vertices have the lowest indices. Any index beyond the array is clipped to
    # the last row, which stays zero.
    sums = jnp.full((input_count * corner_count + 2, channels), zero, values.dtype)
    sums = fold_chunks(add_chunk, sums, input_count, corner_count * channels)
    if input_count < features.shape[1]:
        vertices, weights = index.vertices[input_count:], index.weights[input_count:]
    return prevent_fusion(sum_weighted_rows(vertices, weights, sums))


def compute_lattice_scales(
    lattice: Lattice, normalise: Normalisation, blur_function: BlurFunction | None = None
) -> tuple[Scale, Scale]:
    """Return the input and output factors that apply `normalise` to a filter on `lattice`.

    The filter's middle stage is `blur_function`, which defaults to `blur`.
    """
    validate_normalisation(normalise)
    blur_function = blur_function or partial(blur, lattice)

    def compute_response(inputs: LatticePoints, outputs: LatticePoints) -> Array:
        view = lattice._replace(inputs=inputs, outputs=outputs)
        ones = jnp.ones((len(inputs.valid), 1), jnp.float32)
        return prevent_fusion(slice_out(view, blur_function(splat(view, ones))))

    inputs, outputs = lattice.inputs, lattice.outputs
    pairs = [(inputs, inputs), *([(inputs, outputs), (outputs, outputs)] if outputs else [])]
    return compute_scales(normalise, *(partial(compute_response, *pair) for pair in pairs))


def normalise_lattice(
    lattice: Lattice, normalise: Normalisation, blur_function: BlurFunction | None = None
) -> Lattice:
    """Multiply the weights of `lattice` by its scales for `normalise` and `blur_function`."""
    input_scale, output_scale = compute_lattice_scales(lattice, normalise, blur_function)
    return lattice._replace(
        inputs=lattice.inputs.scale_weights(input_scale),
        outputs=lattice.slice_points.scale_weights(output_scale),
    )


@partial(jax.jit, static_argnames="normalise")
def lattice_filter(
    lattice: Lattice, values: Float[Array, "n c"], normalise: Normalisation = "after"
) -> Float[Array, "m c"]:
    """Filter `values` on an existing `lattice`, with `normalise` as in `gaussian_filter`."""
    lattice = normalise_lattice(lattice, normalise)
    return slice_out(lattice, blur(lattice, splat(lattice, values)))


@partial(jax.jit, static_argnames=("normalise", "capacities"))
def _assemble_and_filter(
    index: VertexIndex, values: Array, normalise: Normalisation, capacities: tuple[int]
) -> Array:
    lattice = assemble_lattice(index, *capacities, input_count=len(values))
    return lattice_filter(lattice, values, normalise)


def gaussian_filter(
    values: Float[ArrayLike, "n c"],
    features: Float[ArrayLike, "n d"],
    out_features: Float[ArrayLike, "m d"] | None = None,
    *,
    valid: Bool[ArrayLike, " n"] | None = None,
    out_valid: Bool[ArrayLike, " m"] | None = None,
    normalise: Normalisation = "after",
    capacity: int | None = None,
) -> Float[Array, "m c"]:
    """Average `values` with weights of exp(-distance^2 / 2) between the points' features.

    Args:
        values: The values at the input points.
        features: The input points' features, in standard deviations, with 1 to 8 dimensions.
        out_features: The output points' features. By default, the outputs are the input points.
            An output point with no input point in the filter's support gets zeros.
        valid: False for padding, which may have any value, affects nothing and gets zero results.
        out_valid: The same mask for `out_features`.
        normalise: With K the unnormalised filter and n = K(1), "after" gives K(v) / n, "before"
            K(v / n), "symmetric" K(v / sqrt(n)) / sqrt(n), and "none" K(v).
        capacity: The maximum vertex count, as in `build_lattice`.
    """
    validate_normalisation(normalise)
    point_sets = validation.validate_point_sets(features, out_features, valid, out_valid)
    values = validation.validate_values("values", values, len(point_sets[0].valid))

    def pad_rows(array: Array) -> Array:
        return padding.pad_rows(array, padding.choose_row_count(len(array), (values, point_sets)))

    points = validation.concatenate_point_sets(jax.tree.map(pad_rows, point_sets))
    wait_for_index = start_indexing(*points)
    values, index = pad_rows(values), wait_for_index()
    apply_filter = partial(_assemble_and_filter, index, values, normalise)
    result = call_with_capacities(apply_filter, [index], capacity)
    return padding.unpad_rows(result, point_sets[-1].valid.shape)
