"""TensorBoard logs, as a series of small event files that are each written atomically.

tensorboardX's writer appends from a thread, which dies on a full disk and blocks `flush` for ever.
In a bucket, it also uploads the whole log again at every flush.
"""

import struct
import time
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

from imagine_jax.io.atomic import write_atomically

_FLUSH_INTERVAL_SECONDS = 60


class SummaryWriter:
    """A buffered writer of event files in `directory`.

    It makes TensorBoard discard the events that an interrupted run logged from `first_step` on.
    """

    def __init__(self, directory: Path, first_step: int) -> None:
        self._directory, self._last_flush_time = directory, time.monotonic()
        self._records: list[bytes] = []
        self._add_event(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def add_scalars(self, values: dict[str, float], step: int) -> None:
        """Log `values` by name at `step`, and flush if the last flush was over a minute ago."""
        for name, value in values.items():
            self._add_event(step=step, summary=summary.scalar(name, value))
        if time.monotonic() > self._last_flush_time + _FLUSH_INTERVAL_SECONDS:
            self.flush()

    def add_image(self, name: str, image: np.ndarray, step: int) -> None:
        """Log `image`, of shape `(height, width, channels)` in [0, 1], as `name` at `step`."""
        self._add_event(step=step, summary=summary.image(name, image, dataformats="HWC"))

    def flush(self) -> None:
        """Write the buffered events to a new file."""
        version = _encode_record(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # TensorBoard reads the files in the order of their names.
        path = self._directory / f"events.out.tfevents.{time.time():.6f}"
        write_atomically(path, b"".join([version, *self._records]))
        self._records, self._last_flush_time = [], time.monotonic()

    def _add_event(self, **fields: Any) -> None:
        self._records.append(_encode_record(Event(wall_time=time.time(), **fields)))


def _encode_record(event: Event) -> bytes:
    """Return `event` as a TFRecord: its length and its content, each followed by a checksum."""
    content = event.SerializeToString()
    fields = struct.pack("<Q", len(content)), content
    return b"".join(field + struct.pack("<I", masked_crc32c(field)) for field in fields)
