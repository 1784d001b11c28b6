"""One compiled pass over a slice's JPEGs: check each, and leave the decoder only what is needed."""

from __future__ import annotations

import numpy as np

from prefetch.images.jpeg import cut, index, scan
from prefetch.images.jpeg.bits import unstuff
from prefetch.images.jpeg.cut import Workspace
from prefetch.images.jpeg.header import parse_header
from prefetch.images.jpeg.scan import Scan, Verdict
from prefetch.images.orientation import stored_window
from prefetch.images.table import Kind
from prefetch.native.checksum import checksum
from prefetch.native.jit import Array, Row, helper, inlined, kernel, start_of, view
from prefetch.native.scratch import aligned

# The largest share of a picture for which a cut saves time. A walk leaves it half done.
_WORTH_CUTTING, _WORTH_CUTTING_AFTER_A_WALK = 0.88, 0.95
_TAIL = 4096  # libjpeg-turbo leaves its fast Huffman path this near the end of its input

JOB = np.dtype(
    [
        ("row", "i8"),
        ("start", "i8"),  # of the JPEG to decode, in the arena
        ("end", "i8"),
        ("top", "i8"),  # the part of the stored picture that it holds
        ("left", "i8"),
        ("height", "i8"),
        ("width", "i8"),
        ("shrink", "i8"),
        ("channels", "i8"),  # to decode
        ("verdict", "i8"),
        ("walked", "i8"),  # whether the verdict rests on a walk, now or earlier
    ]
)


@inlined
def _output_room(size: int) -> int:
    return aligned(size + size // 8 + cut.HEADER_GROWTH + 2 * _TAIL)


@kernel
def prepare_jpegs(
    images: Array, windows: Array, descriptor: int, work: Workspace, additions: Array, jobs: Array,
    arena: Array,
) -> int:  # fmt: skip
    """Fill in a `JOB` for each JPEG row, and an `ADDITION` for each that the index lacks.

    Returns the size of arena that this takes, and does nothing if it is smaller.
    """
    largest = needed = 0
    for image in images:
        if image.kind == Kind.JPEG:
            largest = max(largest, image.size)
            needed += _output_room(image.size) + aligned(index.entry_room(image.size))
    shared = 4 * aligned(largest + 2 * scan.OVERRUN)
    if needed + shared > len(arena):
        return needed + shared
    at = shared
    for i in range(len(images)):
        image, job, addition = images[i], jobs[i], additions[i]
        job.row = i if image.kind == Kind.JPEG else -1
        if job.row < 0:
            continue
        addition.address = start_of(arena) + at
        job.start = at + aligned(index.entry_room(image.size))
        at = job.start + _output_room(image.size)
        data, frame = view(image.address, image.size, np.uint8), work.frames[0]
        if not parse_header(data, frame):
            job.verdict = Verdict.DAMAGED.value
            continue
        job.shrink = windows[i].shrink
        job.channels = 1 if frame.components == 1 else windows[i].channels
        job.walked = frame.walkable and len(data) < scan.MOST_SCAN_BYTES
        out, size, end = arena[job.start : at - _TAIL], 0, len(data)
        if job.walked:
            share = _choose_region(image, windows[i], frame, job)
            size, end = _check(data, share, descriptor, work, addition, job, arena[:shared], out)
        if not size and job.verdict <= Verdict.UNTIDY:
            job.top, job.left, job.height, job.width = 0, 0, frame.height, frame.width
            size = cut.append(
                out, cut.write_header(data, work, job, out), data[frame.data_at : end]
            )
            size = cut.finish(out, size) if job.walked else size
        job.end = job.start + size + (_TAIL if job.walked else 0)
    return at


@helper
def _check(
    data: Array, share: float, descriptor: int, work: Workspace, addition: Row, job: Row,
    memory: Array, out: Array,
) -> tuple[int, int]:  # fmt: skip
    """Get a JPEG's verdict from the index or a walk. Return the size of its cut, and its end."""
    frame, quarter = work.frames[0], len(memory) // 4
    spacing = index.spacing_of(frame, len(data))
    length = index.FIELDS - (-frame.mcus_down * frame.mcus_across // spacing)
    entry, size = view(addition.address, length, np.int64), 0
    worth_keeping = len(data) >= index.SMALLEST_JPEG
    jpeg_checksum = checksum(data) if worth_keeping else 0
    known = worth_keeping and index.look_up(descriptor, addition, jpeg_checksum, entry)
    cutting = share <= (_WORTH_CUTTING if known else _WORTH_CUTTING_AFTER_A_WALK)
    if cutting or not known:
        ends = view(start_of(memory) + 2 * quarter, quarter // 2, np.int32)
        intervals, end = unstuff(data[frame.data_at :], memory, ends)
        bits, checkpoints = memory[: ends[intervals - 1] + scan.OVERRUN], entry[index.FIELDS :]
        jpeg = Scan(data, frame, work.tables, bits, ends[:intervals], spacing, checkpoints)
        usable = scan.build_tables(data, frame, work.tables)
        if not (known and usable):
            verdict = scan.walk_scan(jpeg, work.cursors[0]) if usable else Verdict.DAMAGED
            if verdict == Verdict.DAMAGED and frame.data_at + end >= len(data) - 1:
                verdict = Verdict.CUT_SHORT
            entry[index.VERDICT], entry[index.SCAN_END] = verdict.value, frame.data_at + end
            entry[index.JPEG_CHECKSUM] = jpeg_checksum
            entry[index.CHECKSUM] = index.entry_checksum(entry)
            addition.size = 8 * length * worth_keeping
        if cutting and entry[index.VERDICT] <= Verdict.UNTIDY:
            size = cut.write_cut(jpeg, work, job, memory[quarter : 2 * quarter], out)
    job.verdict = entry[index.VERDICT]
    return size, entry[index.SCAN_END]


@inlined
def _cover(start: int, size: int, mcu: int, shrink: int, full: int) -> tuple[int, int]:
    """Return the start and length of the MCUs along one axis that a shrunk window depends on."""
    # Subsampled chroma is interpolated from its neighbours, and differently in a tiny picture.
    margin = 2 * shrink if mcu > 8 else 0
    first = max(0, start * shrink - margin) // mcu * mcu
    end = min(full, max(-(-((start + size) * shrink + margin) // mcu) * mcu, first + 4 * mcu))
    first = max(0, min(first, (end - 4 * mcu) // mcu * mcu))
    return first, end - first


@helper
def _choose_region(image: Row, window: Row, frame: Row, job: Row) -> float:
    """Set the job's rectangle to what the window needs. Return its share; 1 if it cannot be cut."""
    top, left, height, width = stored_window(image, window)
    job.top, job.height = _cover(top, height, frame.mcu_height, job.shrink, frame.height)
    job.left, job.width = _cover(left, width, frame.mcu_width, job.shrink, frame.width)
    return float(job.height * job.width / (frame.height * frame.width)) if frame.cuttable else 1.0
