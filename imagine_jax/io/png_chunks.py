"""The chunks that precede a PNG's pixel data, most of which libvips neither reads nor writes."""

import shutil
import struct
import zlib
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

SIGNATURE = b"\x89PNG\r\n\x1a\n"
# With iCCP, which libvips handles, these define the colour space.
COLOUR_TYPES = frozenset({b"cICP", b"sRGB", b"gAMA", b"cHRM", b"mDCV", b"cLLI"})
_PREFIX = struct.Struct(">I4s")
_CRC_BYTES = 4


class Chunk(NamedTuple):
    """A chunk's four-letter type and its payload."""

    type: bytes
    data: bytes


def read_header_chunks(file: BinaryIO) -> list[Chunk]:
    """Return the chunks of `file` before the first IDAT and seek to it. A non-PNG has none."""
    chunks: list[Chunk] = []
    file.seek(0)
    if file.read(len(SIGNATURE)) != SIGNATURE:
        return chunks
    while len(prefix := file.read(_PREFIX.size)) == _PREFIX.size:
        length, chunk_type = _PREFIX.unpack(prefix)
        if chunk_type == b"IDAT" or not chunk_type.isalpha():
            file.seek(-_PREFIX.size, 1)
            break
        chunks.append(Chunk(chunk_type, file.read(length + _CRC_BYTES)[:length]))
    return chunks


def copy_with_chunks(source: BinaryIO, target: BinaryIO, extra_chunks: Sequence[Chunk]) -> None:
    """Copy the PNG `source` to `target`, adding `extra_chunks` and removing pHYs.

    libvips always writes pHYs, with 25.4 dpi for an image that has no resolution.
    """
    image_header, *chunks = read_header_chunks(source)
    target.write(SIGNATURE)
    for chunk_type, data in (image_header, *extra_chunks, *chunks):
        if chunk_type != b"pHYs":
            crc = zlib.crc32(chunk_type + data).to_bytes(_CRC_BYTES, "big")
            target.write(_PREFIX.pack(len(data), chunk_type) + data + crc)
    shutil.copyfileobj(source, target)
