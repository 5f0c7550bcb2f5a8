"""4x super-resolution of Oxford Flowers with only the two losses of Tung and Fragkiadaki.

Needs --config.data_dir. Their paper has no such experiment. The generator is ours, since theirs
preserves the image size.
"""

from ml_collections import ConfigDict

from imagine_jax.recipes import superres


def get_config() -> ConfigDict:
    config = superres.defaults()
    config.update(benchmark="flowers", steps=2000, batch_size=8)
    config.discriminator.update(
        widths=(16, 32, 64, 64), depths=(4,), batch_norm=True, init_std=0.02
    )
    config.loss.update(reconstruction=1.0, adversarial=1e-4, rehearsal=0.0)
    config.optimiser.update(muon=False, learning_rate=1e-4, b1=0.5, b2=0.999)
    config.optimiser.update(weight_decay=0.0, warmup_steps=0, average_decay=0.0)
    return config
