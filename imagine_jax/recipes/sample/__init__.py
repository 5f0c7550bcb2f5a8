"""The informed sampler: posterior samples of a scene's parameters, given an image."""

import math
from typing import TYPE_CHECKING

from ml_collections import ConfigDict

from imagine_jax.config_validation import Ranges, check_choices, check_ranges
from imagine_jax.errors import InputError
from imagine_jax.recipes import ConfigRules, Option, Recipe, import_functions, import_lazily
from imagine_jax.recipes.configuration import get_run_defaults

if TYPE_CHECKING:
    from imagine_jax.sampling import Scene

__all__ = ["RECIPE", "defaults", "sampler_of"]

sampler_of = import_lazily(f"{__name__}.predictor:sampler_of")

_SAMPLER_RANGES: Ranges = {
    "chains": (2, 256),
    "draws": (8, 100_000),
    "doublings": (0, 10),
    "rounds": (1, 8),
    "local_share": (0, 1),
    "bandwidth": (1e-6, 2),
    "clusters": (1, 256),
}
_RANGES: Ranges = {
    **{f"hidden.{edge}": (0, 1) for edge in ("top", "bottom", "left", "right")},
    "batch_size": (1, 100_000),
    "proposal.members": (1, math.inf),
    **{f"sampler.{key}": bounds for key, bounds in _SAMPLER_RANGES.items()},
    "test.images": (1, math.inf),
    "test.report_images": (1, math.inf),
}


def defaults(scene: "str | Scene" = "room") -> ConfigDict:
    """Return the default config for `scene`, a built-in name or a `Scene`.

    docs/recipes/sample.md explains its keys.
    """
    from imagine_jax.sampling import Sampler  # Imported here to keep `imagine list` fast.

    values = {
        **get_run_defaults("sample", steps=200, batch_size=250),
        "scene": scene,
        "data_dir": "",
        "height": 0,
        "hidden": {"top": 0.0, "bottom": 0.0, "left": 0.0, "right": 1.0},
        "proposal": {"method": "kmeans", "members": 50},
        "sampler": {key: getattr(Sampler, key) for key in ("name", *_SAMPLER_RANGES)},
        "test": {"images": 60, "report_images": 4},
    }
    return ConfigDict(values).lock()


def _validate_config(config: ConfigDict) -> None:
    from imagine_jax.sampling import SAMPLERS, Scene
    from imagine_jax.sampling.learning import PROPOSAL_METHODS

    check_ranges(config, _RANGES | ({"height": (20, 1024)} if config.height else {}))
    check_choices(
        config, {"proposal.method": PROPOSAL_METHODS, "sampler.name": ("auto", *SAMPLERS)}
    )
    if not isinstance(config.scene, Scene):
        check_choices(config, {"scene": ("room", "tiles", "body")})
    elif config.height:
        raise InputError("--config.height does not apply to a custom scene; leave it out")
    if config.hidden.top > config.hidden.bottom or config.hidden.left > config.hidden.right:
        raise InputError("--config.hidden.bottom must be at least top, and right at least left")


RECIPE = Recipe(
    summary="Sample the parameters of a renderer that could have made an image.",
    signature_summary="takes image; gives samples",
    defaults=defaults,
    **import_functions(__name__),
    config_rules=ConfigRules(
        validate=_validate_config,
        path_keys=("data_dir",),
        mutable_keys=("sampler", "test"),
        describe_code=import_lazily(f"{__name__}.serialisation:describe_code"),
        restore_code=import_lazily(f"{__name__}.serialisation:restore_code"),
    ),
    options={
        "sampler": Option("", "The sampler to use in place of the run's.", "sampler.name"),
        "seed": Option(0, "The seed of the searches and the chains."),
    },
    keeps_freed_memory=True,
    has_checkpoints=False,
)
