"""The lossy steps of baseline JPEG (ITU-T T.81), as a traceable function.

Quality scaling, padding and chroma resampling follow libjpeg's defaults, which Pillow uses.
"""

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange, reduce
from jaxtyping import Array, ArrayLike, Float

# The example quantisation tables in Annex K of the standard, which are quality 50.
_LUMA_TABLE = np.array(
    [
        [16, 11, 10, 16, 24, 40, 51, 61],
        [12, 12, 14, 19, 26, 58, 60, 55],
        [14, 13, 16, 24, 40, 57, 69, 56],
        [14, 17, 22, 29, 51, 87, 80, 62],
        [18, 22, 37, 56, 68, 109, 103, 77],
        [24, 35, 55, 64, 81, 104, 113, 92],
        [49, 64, 78, 87, 103, 121, 120, 101],
        [72, 92, 95, 98, 112, 100, 103, 99],
    ]
)
_CHROMA_TABLE = np.pad(
    [[17, 18, 24, 47], [18, 21, 26, 66], [24, 26, 56, 99], [47, 66, 99, 99]],
    (0, 4),
    constant_values=99,
)
_RGB_TO_YCBCR = np.array(
    [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]
)
# The orthonormal DCT-II, with one row per frequency.
_DCT = np.cos(np.pi / 8 * np.outer(np.arange(8), np.arange(8) + 0.5)) / 2
_DCT[0] /= np.sqrt(2)


@jax.jit
def simulate_jpeg(image: Float[Array, "h w c"], quality: ArrayLike) -> Float[Array, "h w c"]:
    """Return a grey or RGB `image` in 0..1 after encoding at `quality` (1 to 100) and decoding."""
    samples = jnp.round(255 * image.clip(0, 1)) - 128
    # An accelerator's default precision would move coefficients across quantisation steps.
    with jax.default_matmul_precision("highest"):
        if image.shape[-1] == 1:
            decoded = _quantise_blocks(samples, _LUMA_TABLE, quality)
        else:
            samples = _round_samples(samples @ _RGB_TO_YCBCR.T)
            luma = _quantise_blocks(samples[..., :1], _LUMA_TABLE, quality)
            chroma = _compress_chroma(samples[..., 1:], quality)
            decoded = _round_samples(jnp.dstack([luma, chroma]) @ np.linalg.inv(_RGB_TO_YCBCR).T)
    return (decoded + 128) / 255


def _round_samples(samples: Float[Array, "..."]) -> Float[Array, "..."]:
    """Round `samples` to the signed 8-bit values that the codec keeps between its steps."""
    return jnp.round(samples).clip(-128, 127)


def _pad_edges(samples: Float[Array, "h w c"], rows: int, columns: int) -> Float[Array, "H W c"]:
    """Repeat the last row and column of `samples` up to multiples of `rows` and `columns`."""
    height, width, _ = samples.shape
    return jnp.pad(samples, ((0, -height % rows), (0, -width % columns), (0, 0)), "edge")


def _quantise_blocks(
    samples: Float[Array, "h w c"], table: np.ndarray, quality: ArrayLike
) -> Float[Array, "h w c"]:
    """Round the DCT of each 8x8 block of `samples` to multiples of `table`, scaled by `quality`."""
    level = jnp.round(quality).astype(jnp.int32).clip(1, 100)
    percentage = jnp.where(level < 50, 5000 // level, 200 - 2 * level)
    steps = ((table * percentage + 50) // 100).clip(1, 255)
    blocks = rearrange(_pad_edges(samples, 8, 8), "(h y) (w x) c -> h w c y x", y=8, x=8)
    # libjpeg's integer DCT has three fractional bits, and it rounds ties away from zero.
    coefficients = jnp.round(8 * (_DCT @ blocks @ _DCT.T)) / 8
    coefficients = steps * jax.lax.round(coefficients / steps)
    decoded = rearrange(_DCT.T @ coefficients @ _DCT, "h w c y x -> (h y) (w x) c")
    return _round_samples(decoded[: samples.shape[0], : samples.shape[1]])


def _compress_chroma(chroma: Float[Array, "h w 2"], quality: ArrayLike) -> Float[Array, "h w 2"]:
    """Subsample `chroma` by 2 in each axis, quantise it at `quality`, and upsample it linearly."""
    height, width, _ = chroma.shape
    sums = reduce(_pad_edges(chroma, 2, 16), "(h 2) (w 2) c -> h w c", "sum")
    bias = 1 + np.arange(sums.shape[1])[:, None] % 2  # Ties round down and up in turn.
    half = _quantise_blocks(jnp.floor((sums + bias) / 4), _CHROMA_TABLE, quality)
    half = half[:, : (width + 1) // 2]
    full = jax.image.resize(half, (2 * half.shape[0], 2 * half.shape[1], 2), "linear")
    return jnp.round(full[:height, :width])
