"""Loss functions for one example; batch them with `vmap`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from imagine_jax import metrics
from imagine_jax.renderers import Layers

Scalar = Float[Array, ""]
PatchLogits = Sequence[Float[Array, "..."]]


def reconstruction_loss(
    rendered: Float[Array, "h w c"],
    observed: Float[Array, "h w c"],
    visible: Bool[Array, "h w 1"],
) -> Scalar:
    """Return the mean squared error of `rendered` against `observed` over the `visible` pixels.

    The loss is 0 if no pixel is visible.
    """
    if jnp.iscomplexobj(rendered):
        real, imaginary = (
            metrics.mse(f(rendered), f(observed), visible) for f in (jnp.real, jnp.imag)
        )
        return real + imaginary
    return metrics.mse(rendered, observed, visible)


def adversarial_loss(imagined: PatchLogits) -> Scalar:
    """Return the non-saturating generator loss, -log D, from the logits `imagined`.

    `imagined` has one array for each discriminator depth, and all depths have equal weight.
    """
    return jnp.mean(jnp.stack([jnp.mean(jax.nn.softplus(-logits)) for logits in imagined]))


def discriminator_loss(remembered: PatchLogits, imagined: PatchLogits) -> Scalar:
    """Return -log D(memory) - log(1 - D(imagination)), averaged as in `adversarial_loss`.

    `remembered` holds the logits of a memory, and `imagined` those of a generated layer.
    """
    return adversarial_loss(remembered) + adversarial_loss([-logits for logits in imagined])


def rehearsal_loss(
    imagined: Layers, memories: Layers, power: float = 2.0, log_floor: float = 0.0
) -> Scalar:
    """Return the mean of `abs(imagined - memories) ** power`, with equal weight for each layer.

    Args:
        imagined: The predicted layers.
        memories: The target layers.
        power: From 1 to 2. The optimal prediction is the conditional mean for 2, and the
            conditional median, which is sharper, for 1.
        log_floor: If positive, replace each layer's error with `log(1 + error / log_floor)`, as in
            PSNR, so that unpredictable examples do not dominate a batch.
    """
    errors = jnp.stack(
        [jnp.mean(jnp.abs(imagined[name] - memory) ** power) for name, memory in memories.items()]
    )
    return jnp.mean(jnp.log1p(errors / log_floor) if log_floor else errors)
