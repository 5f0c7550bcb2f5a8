"""Conversion of colour space codes to the ICC profiles and chunks that a PNG can store."""

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from imagine_jax.io.png_chunks import Chunk

TransferFunction = Callable[[np.ndarray], np.ndarray]

_D65 = 0.3127, 0.3290
_D50_XYZ = np.array([0.9642, 1.0, 0.8249])
_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
_CURVE_SAMPLES = 1024
_ICC_HEADER_BYTES = 128


class ColourSpace(NamedTuple):
    """An ICC profile and PNG colour chunks. With neither, viewers assume sRGB."""

    icc_profile: bytes | None = None
    chunks: tuple[Chunk, ...] = ()


def _decode_srgb(value: np.ndarray) -> np.ndarray:
    return np.where(value <= 0.04045, value / 12.92, ((value + 0.055) / 1.055) ** 2.4)


def _decode_bt709(value: np.ndarray) -> np.ndarray:
    return np.where(value < 0.081, value / 4.5, ((value + 0.099) / 1.099) ** (1 / 0.45))


# The code points of ITU-T H.273. Primaries are the xy of red, green, blue and white.
_BT709_PRIMARIES, _UNSPECIFIED, _SRGB_TRANSFER = 1, 2, 13
_PRIMARIES = {
    1: (0.640, 0.330, 0.300, 0.600, 0.150, 0.060, *_D65),
    5: (0.640, 0.330, 0.290, 0.600, 0.150, 0.060, *_D65),
    6: (0.630, 0.340, 0.310, 0.595, 0.155, 0.070, *_D65),
    9: (0.708, 0.292, 0.170, 0.797, 0.131, 0.046, *_D65),
    11: (0.680, 0.320, 0.265, 0.690, 0.150, 0.060, 0.314, 0.351),
    12: (0.680, 0.320, 0.265, 0.690, 0.150, 0.060, *_D65),
}
_TRANSFER_FUNCTIONS: dict[int, TransferFunction] = {
    **dict.fromkeys((1, 6, 14, 15), _decode_bt709),
    4: lambda value: value**2.2,
    5: lambda value: value**2.8,
    8: lambda value: value,
    13: _decode_srgb,
}


def convert_cicp(primaries: int, transfer: int) -> ColourSpace:
    """Return a cICP chunk and an ICC profile for the H.273 codes `primaries` and `transfer`.

    The profile is for viewers that ignore cICP. There is none for PQ and HLG, which a tone curve
    from 0 to 1 cannot describe.
    """
    primaries = _BT709_PRIMARIES if primaries == _UNSPECIFIED else primaries
    transfer = _SRGB_TRANSFER if transfer == _UNSPECIFIED else transfer
    if (primaries, transfer) == (_BT709_PRIMARIES, _SRGB_TRANSFER):
        return ColourSpace()
    profile = None
    if primaries in _PRIMARIES and transfer in _TRANSFER_FUNCTIONS:
        name = f"CICP {primaries}/{transfer}"
        profile = _build_icc_profile(name, _PRIMARIES[primaries], _TRANSFER_FUNCTIONS[transfer])
    # The last two bytes mean RGB samples and full range.
    return ColourSpace(profile, (Chunk(b"cICP", bytes([primaries, transfer, 0, 1])),))


def build_adobe_rgb() -> ColourSpace:
    """Return a profile with the primaries and gamma of Adobe RGB (1998)."""
    primaries, name = (0.64, 0.33, 0.21, 0.71, 0.15, 0.06, *_D65), "Compatible with Adobe RGB"
    return ColourSpace(_build_icc_profile(name, primaries, lambda value: value ** (563 / 256)))


def _compute_colorants(primaries: Sequence[float]) -> Float[np.ndarray, "rgb xyz"]:
    """Return the XYZ of red, green and blue, adapted to the D50 white that ICC profiles use."""
    x, y = np.reshape(primaries, (4, 2)).T
    xyz = np.array([x, y, 1 - x - y]) / y
    rgb, white = xyz[:, :3], xyz[:, 3]
    cone_gains = np.diag((_BRADFORD @ _D50_XYZ) / (_BRADFORD @ white))
    adaptation = np.linalg.solve(_BRADFORD, cone_gains @ _BRADFORD)
    return (adaptation @ (rgb * np.linalg.solve(rgb, white))).T


def _pack_fixed_point(values: np.ndarray) -> bytes:
    return np.rint(values * 65536).astype(">i4").tobytes()


def _build_icc_profile(name: str, primaries: Sequence[float], decode: TransferFunction) -> bytes:
    """Return a version 2 matrix/TRC display profile. Pillow and libvips build only fixed ones."""
    curve = np.rint(65535 * decode(np.linspace(0, 1, _CURVE_SAMPLES))).astype(">u2")
    # Each tag has a signature, a type and a payload.
    tags = [
        (b"desc", b"desc", struct.pack(f">I{len(name) + 1}s78x", len(name) + 1, name.encode())),
        (b"cprt", b"text", b"No copyright\0"),
        (b"wtpt", b"XYZ ", _pack_fixed_point(_D50_XYZ)),
    ]
    for channel, colorant in zip((b"r", b"g", b"b"), _compute_colorants(primaries), strict=True):
        tags.append((channel + b"XYZ", b"XYZ ", _pack_fixed_point(colorant)))
        tags.append((channel + b"TRC", b"curv", struct.pack(">I", len(curve)) + curve.tobytes()))

    table, body = struct.pack(">I", len(tags)), b""
    body_offset = _ICC_HEADER_BYTES + len(table) + 12 * len(tags)
    for signature, tag_type, payload in tags:
        element = tag_type + bytes(4) + payload
        table += struct.pack(">4sII", signature, body_offset + len(body), len(element))
        body += element + bytes(-len(element) % 4)
    size, version, date = body_offset + len(body), 0x02100000, (2000, 1, 1, 0, 0, 0)
    header = struct.pack(">I4xI12s6H4s28x", size, version, b"mntrRGB XYZ ", *date, b"acsp")
    return (header + _pack_fixed_point(_D50_XYZ)).ljust(_ICC_HEADER_BYTES, b"\0") + table + body
