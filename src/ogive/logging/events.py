"""TensorBoard scalars.

tensorboardX is used only for encoding. Its writers cannot append, and queue events for a thread
that `flush` does not wait for, so they cannot report a file's size at a checkpoint.
"""

import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path

from ogive.core.disk import append_bytes

PREFIX = "events.out.tfevents."


class EventFiles:
    """A directory's TensorBoard event files and their sizes in bytes."""

    def __init__(self, directory: Path, sizes: Mapping[str, int]) -> None:
        self.sizes = dict(sizes)
        # Resume in a new file, since a running TensorBoard may have read past the truncation.
        self.path = directory / f"{PREFIX}{time.time():.6f}.ogive"

    def truncate_log(self) -> None:
        new_sizes = {}
        for path in sorted(self.path.parent.glob(f"{PREFIX}*.ogive")):
            if path.name in self.sizes:
                new_sizes[path.name] = min(self.sizes[path.name], path.stat().st_size)
                os.truncate(path, new_sizes[path.name])
            else:
                path.unlink()
        self.sizes = new_sizes

    def add_scalars(self, step: int, metrics: Mapping[str, float]) -> None:
        size = self.sizes.get(self.path.name, 0)
        scalars = [{"tag": name, "simple_value": float(value)} for name, value in metrics.items()]
        content = b"" if size else _encode_event(file_version="brain.Event:2")
        content += _encode_event(step=step, summary={"value": scalars})
        append_bytes(self.path, content)
        self.sizes[self.path.name] = size + len(content)


def _encode_event(**fields: object) -> bytes:
    """Encode an event as a TFRecord: its length, then its bytes, each followed by a checksum."""
    # Imported lazily: tensorboardX imports PyTorch wherever that is installed.
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    event = Event(wall_time=time.time(), **fields).SerializeToString()
    parts = struct.pack("<Q", len(event)), event
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
