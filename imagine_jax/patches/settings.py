"""The parameters of the search and the vote at each level, with and without a guide."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from imagine_jax.patches.pyramid import MAX_LEVEL_COUNT


class Settings(NamedTuple):
    """The parameters of one level, or of each level from the coarsest to the finest.

    Attributes:
        round_count: The number of times that voting and searching alternate.
        first_pass_count: The number of passes of PatchMatch in the first round.
        pass_count: The number of passes in each later round.
        global_count: How many of a pass's random candidates come from anywhere in the level.
        locality: The increase in a source's cost for each pixel of its distance from the target.
        coherence: The decrease in the cost of a source that continues all four adjacent matches.
        contrast_power: A source's cost is divided by its contrast to this power. Voting blurs the
            estimate, so without this each round would select flatter sources.
        memory_penalty: The factor on the cost of a memory's patch, in place of `locality`.
        bias_gain: The fraction of the difference in mean colour that is added to a source.
        visibility_gain: The log weight that a patch gains in a vote if it is wholly visible. It
            makes structure grow inward from the boundary.
        sharpness: A patch's weight in a vote is divided by its distance to this power.
        initial_weight: The weight of the initial estimate in a comparison, where a visible pixel
            has 1. It must not round to 0 in steps of 1 / `FULL_WEIGHT`.
        hole_weight: The weight of a voted pixel in a comparison.
        guide_weight: The fraction of the initial estimate that is mixed into each vote.
    """

    round_count: Any
    first_pass_count: Any
    pass_count: Any
    global_count: Any
    locality: Any
    coherence: Any
    contrast_power: Any
    memory_penalty: Any
    bias_gain: Any
    visibility_gain: Any
    sharpness: Any
    initial_weight: Any
    hole_weight: Any
    guide_weight: Any


class Schedule(NamedTuple):
    """The parameters of a whole pyramid.

    Attributes:
        coarsest_depth_px: Levels are added until the hole is at most this deep.
        levels: An array of `MAX_LEVEL_COUNT` values for each setting.
    """

    coarsest_depth_px: int
    levels: Settings


# The last value of each setting also applies to all finer levels. They were tuned on the validation
# splits of docs/results/inpaint.md.
_UNGUIDED = Settings(
    round_count=(12, 6, 2, 1),
    first_pass_count=(8, 3, 2),
    pass_count=(2, 2, 1),
    global_count=(5, 3, 0),
    locality=tuple(0.06 / 2**step for step in range(MAX_LEVEL_COUNT)),
    coherence=(0.22, 0.15),
    contrast_power=(0.8, 0.55, 0.25),
    memory_penalty=(6.0,),
    bias_gain=(0.9, 1.0),
    visibility_gain=(5.0, 3.0),
    sharpness=(0.8, 1.5),
    initial_weight=(0.08,),
    hole_weight=(0.13, 0.28, 0.4),
    guide_weight=(0.0,),
)
_GUIDED = _UNGUIDED._replace(
    contrast_power=(1.3, 0.85, 0.35),
    initial_weight=(0.3,),
    hole_weight=(0.3, 0.28, 0.4),
    guide_weight=(0.55, 0.1, 0.0),
)
_UNGUIDED_DEPTH_PX, _GUIDED_DEPTH_PX = 7, 6


@cache
def get_schedule(is_guided: bool) -> Schedule:
    """Return the schedule for an initial estimate that is a network's if `is_guided`."""

    def extend_values(values: tuple[float, ...]) -> np.ndarray:
        array = np.array(values, np.int32 if isinstance(values[0], int) else np.float32)
        return np.pad(array, (0, MAX_LEVEL_COUNT - len(array)), "edge")

    depth, settings = (_GUIDED_DEPTH_PX, _GUIDED) if is_guided else (_UNGUIDED_DEPTH_PX, _UNGUIDED)
    return Schedule(depth, Settings(*map(extend_values, settings)))
