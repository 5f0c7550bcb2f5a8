"""Adversarial imagination priors (Tung and Fragkiadaki) with rehearsal, as pure functions."""

from imagine_jax.imagination.adaptation import Adapter
from imagine_jax.imagination.generator import Generator
from imagine_jax.imagination.losses import (
    adversarial_loss,
    discriminator_loss,
    reconstruction_loss,
    rehearsal_loss,
)
from imagine_jax.imagination.shrinkage import ShrinkageNet
from imagine_jax.imagination.task import Layer, Observation, Task
from imagine_jax.imagination.trainer import Batch, LossWeights, State, Trainer
from imagine_jax.imagination.unrolling import Unrolling

__all__ = [
    "Adapter",
    "Batch",
    "Generator",
    "Layer",
    "LossWeights",
    "Observation",
    "ShrinkageNet",
    "State",
    "Task",
    "Trainer",
    "Unrolling",
    "adversarial_loss",
    "discriminator_loss",
    "reconstruction_loss",
    "rehearsal_loss",
]
