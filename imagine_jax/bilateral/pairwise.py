"""Mean-field inference with learned filters as pairwise terms (Jampani, Kiefel and Gehler)."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from imagine_jax.bilateral import filters, padding, validation
from imagine_jax.bilateral.indexing import VertexIndex, start_indexing
from imagine_jax.bilateral.lattice import Lattice, assemble_lattice, call_with_capacities
from imagine_jax.bilateral.learned import convolve, infer_neighbourhood
from imagine_jax.bilateral.neighbourhoods import gaussian_taps
from imagine_jax.errors import InputError
from imagine_jax.runtime.xla import prevent_fusion, sum_unrolled


class Pairwise(NamedTuple):
    """A learned pairwise term of a CRF.

    Attributes:
        taps: One filter for each label's beliefs.
        rewards: The label compatibility matrix. `rewards[i, j]` multiplies the filtered belief in
            label i, and the product is added to the logit of label j.
    """

    taps: Float[Array, "taps labels"]
    rewards: Float[Array, "labels labels"]


def gaussian_pairwise(d: int, neighbourhood: int, labels: int, weight: Array | float) -> Pairwise:
    """Return a Gaussian Potts term, as the initial value for training. It compiles nothing.

    Args:
        d: The number of features of a point.
        neighbourhood: The filter's size: 0, 1 or 2.
        labels: The number of labels.
        weight: The reward for equal labels.
    """
    taps = np.tile(gaussian_taps(d, neighbourhood)[:, None], labels)
    return Pairwise(taps, weight * np.eye(labels, dtype=np.float32))  # type: ignore[arg-type]


@partial(jax.jit, static_argnames="neighbourhood")
def symmetric(lattice: Lattice, neighbourhood: int) -> Lattice:
    """Normalise `lattice` symmetrically, as a dense CRF does, for filters of `neighbourhood`."""
    gaussian_blur = partial(
        convolve, lattice, taps=gaussian_taps(lattice.dimensions, neighbourhood)
    )
    return filters.normalise_lattice(lattice, "symmetric", gaussian_blur)._replace(outputs=None)


@jax.jit
def learned_mean_field(
    unaries: Float[Array, "n labels"],
    lattices: Sequence[Lattice],
    steps: Sequence[Sequence[Pairwise]],
) -> Float[Array, "n labels"]:
    """Run mean-field updates and return the logits, whose softmax is the beliefs.

    Args:
        unaries: The cost of each label at each point.
        lattices: One result of `symmetric` for each kernel, all over the same points.
        steps: For each update, one term for each lattice. With terms that differ between updates,
            this is the paper's "loose" mean field.
    """
    if any(len(terms) != len(lattices) for terms in steps):
        raise InputError(
            f"`steps` has {list(map(len, steps))} terms per update, for {len(lattices)} lattices;"
            " pass one term for each lattice in every update"
        )
    logits = -unaries
    for terms in steps:
        logits = _update_logits(logits, unaries, lattices, terms)
    return logits


@jax.jit  # Traced once, for any number of steps.
def _update_logits(
    logits: Array, unaries: Array, lattices: Sequence[Lattice], terms: Sequence[Pairwise]
) -> Array:
    beliefs = prevent_fusion(jax.nn.softmax(logits))

    def compute_message(lattice: Lattice, term: Pairwise) -> Array:
        sums = convolve(lattice, filters.splat(lattice, beliefs), term.taps[:, None])
        return filters.slice_out(lattice, jnp.matmul(sums, term.rewards, precision="highest"))

    return prevent_fusion(sum_unrolled([-unaries, *map(compute_message, lattices, terms)]))


def learned_crf(
    unaries: Float[ArrayLike, "n labels"],
    features: Sequence[Float[ArrayLike, "n _"]],
    steps: Sequence[Sequence[Pairwise]],
    valid: Bool[ArrayLike, " n"] | None = None,
) -> Float[Array, "n labels"]:
    """Build a lattice for each kernel, run `learned_mean_field`, and return the beliefs.

    Args:
        unaries: The cost of each label at each point.
        features: For each kernel, the points' features in standard deviations.
        steps: For each update, one term for each kernel.
        valid: False for points that affect no others, and keep the beliefs of their unaries.
    """
    point_sets = [validation.validate_point_sets(x, None, valid, None)[0] for x in features]
    unaries = validation.validate_values("unaries", unaries, len(point_sets[0].valid))
    row_count = padding.choose_row_count(len(unaries), (unaries, point_sets))
    pad_rows = partial(padding.pad_rows, row_count=row_count)
    padded_unaries, point_sets = jax.tree.map(pad_rows, (unaries, point_sets))
    pending = [start_indexing(*validation.concatenate_point_sets([x])) for x in point_sets]
    indices = [wait_for_index() for wait_for_index in pending]
    infer_beliefs = partial(_assemble_and_infer, padded_unaries, indices, steps)
    return padding.unpad_rows(call_with_capacities(infer_beliefs, indices, None), unaries.shape[:1])


@partial(jax.jit, static_argnums=3)
def _assemble_and_infer(
    unaries: Array,
    indices: Sequence[VertexIndex],
    steps: Sequence[Sequence[Pairwise]],
    capacities: tuple[int, ...],
) -> Array:
    lattices = []
    for index, capacity, term in zip(indices, capacities, steps[0], strict=True):
        neighbourhood = infer_neighbourhood(len(term.taps), index.dimensions)
        lattices.append(symmetric(assemble_lattice(index, capacity, neighbourhood), neighbourhood))
    return jax.nn.softmax(learned_mean_field(unaries, lattices, steps))
