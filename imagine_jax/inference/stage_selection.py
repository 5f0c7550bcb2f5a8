"""Selecting the training stage that a saved model predicts with; see docs/how-to/training.md."""

from imagine_jax.storage.saved_model import SavedModel

# The tuned Gaussian, the learned filter or network, and `propagate`'s filter without a network.
GAUSSIAN, LEARNED, UNTRAINED = "gaussian", "learned", "untrained"
# An unfinished learned stage replaces the Gaussian only after this many steps. A network starts
# near the identity, and with the default config overtakes the Gaussian within about 300 steps.
MIN_LEARNED_STEPS = 1000

_DESCRIPTIONS = {
    GAUSSIAN: "the tuned Gaussian",
    LEARNED: "the latest weights",
    UNTRAINED: "the untrained filter",
}


def select_stage(model: SavedModel) -> str:
    """Return the best completed stage of `model`, or `LEARNED` if its recipe has only one."""
    config, step = model.config, model.metadata.get("step")
    if step is None:
        return str(model.metadata.get("stage", LEARNED))
    if "tuning" in config:
        if step <= config["tuning"]["steps"]:
            return GAUSSIAN
        fallback, min_step = GAUSSIAN, config["tuning"]["steps"] + MIN_LEARNED_STEPS
    elif config["recipe"] == "propagate":
        fallback, min_step = UNTRAINED, config["stage"]["steps"]
    else:
        return LEARNED
    default_stage = fallback if step < min(min_step, config["steps"]) else LEARNED
    return str(model.metadata.get("stage", default_stage))


def with_stage(model: SavedModel, stage: str) -> SavedModel:
    """Return a copy of `model` that predicts with `stage`, if that stage has begun."""
    return model._replace(metadata={**model.metadata, "stage": stage})


def describe_stage(model: SavedModel) -> str | None:
    """Return a warning about `model`, unless its run is finished and its last stage is used."""
    step, total, stage = model.metadata.get("step"), model.config["steps"], select_stage(model)
    if step is not None and step < total:
        remedy = "the same `imagine train` command"
        if "save_every" not in model.config:
            # A fit has no checkpoints and starts again, so the same limit would end it again.
            remedy = "`imagine train` with a higher --config.max_minutes"
        return (
            f"training is unfinished, at step {step} of {total}; using {_DESCRIPTIONS[stage]}."
            f" Run {remedy} to finish it"
        )
    if stage != LEARNED:
        return (
            f"using {_DESCRIPTIONS[stage]}, since at step {step} no later stage has improved on it;"
            " raise --config.steps to train further"
        )
    return None
