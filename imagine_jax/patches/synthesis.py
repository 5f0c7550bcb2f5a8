"""Filling a hole by alternating patch search and voting, from the coarsest level to the finest.

The method follows Wexler, Shechtman and Irani (2007), with the texture features of Newson and
others (2014), and the mirrored patches and colour biases of Darabi and others (2012).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, UInt16, UInt32

from imagine_jax.image.conversion import get_array_namespace
from imagine_jax.image.morphology import Mask
from imagine_jax.image.resampling import Image
from imagine_jax.image.tracing import run_if
from imagine_jax.patches.features import MAX_UINT16
from imagine_jax.patches.field import Estimate, Field, create_field
from imagine_jax.patches.pyramid import PATCH_PX, Pyramid, build_pyramid
from imagine_jax.patches.search import fit_biases, hash_integers, improve_matches, initialise_field
from imagine_jax.patches.settings import Settings, get_schedule
from imagine_jax.patches.voting import vote_features, vote_pixels, weigh_hole

# A dark image is brightened by up to this factor, since the features have only 8 bits.
_MAX_GAIN = 64


def fill_from_patches(
    image: Image,
    hole: Mask,
    key: PRNGKeyArray,
    visible: Mask | None = None,
    memories: Image | None = None,
    is_guided: bool = False,
) -> tuple[Image, Bool[np.ndarray, ""]]:
    """Return the colours that patches vote for, and whether there were enough source patches.

    The colours are valid in `hole`, and at the visible pixels that touch it, where they show the
    mismatch with `image`. With NumPy arrays, a few programs serve all sizes, and the time beyond
    building the pyramid follows the area of `hole`. The function can also be jitted.

    Args:
        image: Grey or RGB values from 0 to 1, with a smooth estimate in `hole`.
        hole: The pixels to fill.
        key: Seeds the search.
        visible: The pixels that may be compared and copied; by default, all outside `hole`.
        memories: A batch of square grey or RGB images, as further sources.
        is_guided: Whether the estimate in `hole` has a structure that the result should follow.
    """
    xp, (height, width, channel_count) = get_array_namespace(image, hole, visible), image.shape
    image, hole, visible = map(xp.asarray, (image, hole, ~hole if visible is None else visible))
    gain = xp.floor(1 / xp.clip(image.max(), 1 / _MAX_GAIN, 1))
    schedule = get_schedule(is_guided)
    pyramid, row_length = build_pyramid(
        _quantise_colours(image, gain),
        visible,
        hole,
        schedule.coarsest_depth_px,
        None if memories is None else _quantise_colours(memories, gain),
    )

    def synthesise_image() -> Image:
        pixels = jax.device_get(_synthesise_pixels(pyramid, schedule.levels, key))
        rows = pixels[PATCH_PX * row_length :][: height * row_length].reshape(height, -1, 3)
        return rows[:, PATCH_PX : PATCH_PX + width, :channel_count] / (MAX_UINT16 * gain)

    has_sources = pyramid.level_count > 0
    return run_if(has_sources, synthesise_image, image), has_sources


def _quantise_colours(colours: Image, gain: Float[np.ndarray, ""]) -> UInt16[np.ndarray, "... 3"]:
    """Return grey or RGB `colours`, times `gain`, as 16-bit RGB."""
    xp = get_array_namespace(colours, gain)
    pixels = xp.rint(colours * (MAX_UINT16 * gain)).clip(0, MAX_UINT16).astype(np.uint16)
    return xp.broadcast_to(pixels, (*colours.shape[:-1], 3))


@jax.jit
def _synthesise_pixels(
    pyramid: Pyramid, schedule: Settings, key: PRNGKeyArray
) -> UInt16[Array, "n 3"]:
    """Return `pyramid.pixels` with the hole filled. `schedule` has a value for each level."""
    first_word, second_word = jax.random.key_data(key)[:2]
    seed = hash_integers(hash_integers(first_word) + second_word)
    state = create_field(len(pyramid.targets)), Estimate(pyramid.colours, pyramid.textures)
    field, _ = lax.fori_loop(
        0,
        pyramid.level_count,
        lambda step, state: _solve_level(state, pyramid, schedule, step, _split_seed(seed, step)),
        state,
    )
    return vote_pixels(field, pyramid)


def _split_seed(seed: UInt32[Array, ""], index: Array) -> UInt32[Array, ""]:
    return hash_integers(seed + hash_integers(index + 2))


def _solve_level(
    state: tuple[Field, Estimate],
    pyramid: Pyramid,
    schedule: Settings,
    step: Array,
    seed: UInt32[Array, ""],
) -> tuple[Field, Estimate]:
    """Return `state` after solving the level that is `step` levels finer than the coarsest."""
    index = pyramid.level_count - 1 - step
    level, coarse = pyramid.get_level(index), pyramid.get_level(index + (step > 0))
    settings = jax.tree.map(lambda values: values[step], schedule)
    sources = pyramid.sampled_sources[index]

    def run_round(round_index: Array, state: tuple[Field, Estimate]) -> tuple[Field, Estimate]:
        (field, estimate), round_seed = state, _split_seed(seed, round_index)

        def search(pass_index: Array, field: Field) -> Field:
            pass_seed = _split_seed(round_seed, pass_index)
            return improve_matches(field, estimate, pyramid, level, sources, settings, pass_seed)

        # The coarsest level has no matches to vote with yet. An empty range of targets skips a
        # step without `lax.cond`, which would copy the arrays.
        has_matches = (step > 0) | (round_index > 0)
        voted_level = level._replace(target_count=level.target_count * has_matches)
        estimate = vote_features(estimate, field, pyramid, voted_level, settings)
        pass_count = jnp.where(round_index == 0, settings.first_pass_count, settings.pass_count)
        field = lax.fori_loop(0, pass_count, search, field)
        return fit_biases(field, estimate, pyramid, level, settings), estimate

    field = initialise_field(state[0], pyramid, level, coarse, sources, settings, seed)
    estimate = weigh_hole(state[1], pyramid, level, settings.initial_weight)
    return lax.fori_loop(0, settings.round_count, run_round, (field, estimate))
