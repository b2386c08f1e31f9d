"""Maps saved ring buffers to a replay buffer with another size or stream count."""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from ogive.core.errors import OgiveError

BLOCK_VALUES = 2**21


class Move(NamedTuple):
    """The source and target of a block of saved slots, each as (rows, streams)."""

    source: tuple[slice, slice | int]
    target: tuple[slice, slice | int]

    def copy_slots(self, saved: Any, into: Shaped[np.ndarray, "rows streams ..."]) -> None:
        """Copy in blocks of rows, since `saved` may be read lazily from its file."""
        (rows, streams), target = self.source, into[self.target]
        start, stop, _ = rows.indices(saved.shape[0])
        step = max(BLOCK_VALUES // math.prod(saved.shape[1:]), 1)
        for first in range(start, stop, step):
            last = min(first + step, stop)
            target[first - start : last - start] = saved[first:last][:, streams]


def plan_moves(
    saved_written: Int[np.ndarray, "saved_streams"], saved_rows: int, rows: int, streams: int
) -> tuple[list[Move], Int[np.ndarray, "streams"]]:
    """Return the moves, and the number of slots written in each new ring.

    Rings of another shape are unrolled, oldest slot first. Surplus rings are appended to the
    others, which is safe because each ends in a slot with no step.
    """
    if (saved_rows, len(saved_written)) == (rows, streams):
        everything = (slice(None), slice(None))
        return [Move(everything, everything)], np.array(saved_written, np.int64)
    moves, written = [], np.zeros(streams, np.int64)
    for source, count in enumerate(saved_written.tolist()):
        target, head = source % streams, count % saved_rows
        for start, stop in ((head, min(count, saved_rows)), (0, head)):
            into = slice(written[target], written[target] + stop - start)
            moves.append(Move((slice(start, stop), source), (into, target)))
            written[target] = into.stop
    if written.max() > rows:
        raise OgiveError(
            f"The saved replay, of {saved_rows * len(saved_written):,} slots for "
            f"{len(saved_written):,} environments, does not fit in {rows * streams:,} slots for "
            f"{streams:,}. Raise buffer_size to {written.max() * streams:,} or more, or keep the "
            "saved buffer_size, num_envs and num_actors."
        )
    return moves, written
