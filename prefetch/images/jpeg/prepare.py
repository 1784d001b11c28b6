"""One compiled pass over a slice's JPEGs: check each, and leave the decoder only what is needed."""

from __future__ import annotations

import numpy as np

from prefetch.images.jpeg import cut, index, scan
from prefetch.images.jpeg.bits import unstuff
from prefetch.images.jpeg.cut import Workspace
from prefetch.images.jpeg.header import parse_header
from prefetch.images.jpeg.scan import Verdict
from prefetch.images.orientation import stored_window
from prefetch.images.table import Kind
from prefetch.native.checksum import checksum
from prefetch.native.jit import Array, Row, helper, inlined, kernel, start_of, view
from prefetch.native.scratch import aligned

_WORTH_CUTTING = 0.88  # the largest share of a picture for which a cut saves time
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
    shared = aligned(largest + 2 * scan.OVERRUN)
    if needed + 2 * shared > len(arena):
        return needed + 2 * shared
    at = 2 * shared
    for i in range(len(images)):
        image, job = images[i], jobs[i]
        job.row = i if image.kind == Kind.JPEG else -1
        if job.row < 0:
            continue
        entry = view(start_of(arena) + at, index.entry_room(image.size) // 8, np.int64)
        job.start = at + aligned(8 * len(entry))
        at = job.start + _output_room(image.size)
        bits, spare, out = arena[:shared], arena[shared : 2 * shared], arena[job.start : at - _TAIL]
        size = _prepare(
            image, windows[i], descriptor, work, additions[i], entry, job, bits, spare, out
        )
        job.end = job.start + size + (_TAIL if job.walked else 0)
    return at


@helper
def _prepare(
    image: Row, window: Row, descriptor: int, work: Workspace, addition: Row, entry: Array,
    job: Row, bits: Array, spare: Array, out: Array,
) -> int:  # fmt: skip
    """Write the JPEG that the decoder is to see, and return its size."""
    data, frame = view(image.address, image.size, np.uint8), work.frames[0]
    if not parse_header(data, frame):
        job.verdict = Verdict.DAMAGED.value
        return 0
    job.shrink, job.channels = window.shrink, 1 if frame.components == 1 else window.channels
    job.walked = frame.walkable and len(data) < scan.MOST_SCAN_BYTES
    codes = data[frame.data_at :]
    if job.walked:
        spacing = index.spacing_of(frame, len(data))
        entry = entry[: index.FIELDS - (-frame.mcus_down * frame.mcus_across // spacing)]
        checkpoints = entry[index.FIELDS :]
        worth_keeping = len(data) >= index.SMALLEST_JPEG
        jpeg_checksum = checksum(data) if worth_keeping else 0
        known = worth_keeping and index.look_up(descriptor, addition, jpeg_checksum, entry)
        cutting = _choose_region(image, window, frame, job)
        if cutting or not known:
            size, scan_bytes, restarts = unstuff(codes, bits)
            bits, verdict = bits[: size + scan.OVERRUN], Verdict.DAMAGED
            usable = scan.build_tables(data, frame, work.tables)
            if usable and not known:
                cursor = work.cursors[0]
                verdict = scan.walk_scan(
                    data, frame, work.tables, bits, restarts, cursor, spacing, checkpoints
                )
            if not (usable and known):
                entry[index.VERDICT], entry[index.SCAN_BYTES] = verdict.value, scan_bytes
                entry[index.JPEG_CHECKSUM] = jpeg_checksum
                entry[index.CHECKSUM] = index.checksum_of(entry)
                addition.address, addition.size = start_of(entry), 8 * len(entry) * worth_keeping
        job.verdict = entry[index.VERDICT]
        if job.verdict > Verdict.UNTIDY:
            return 0
        size = (
            cut.write_cut(data, work, bits, spacing, checkpoints, job, spare, out) if cutting else 0
        )
        if size:
            return size
        codes = codes[: entry[index.SCAN_BYTES]]
    job.top, job.left, job.height, job.width = 0, 0, frame.height, frame.width
    at = cut.append(out, cut.write_header(data, work, (job.height, job.width), False, out), codes)
    return cut.finish(out, at) if job.walked else at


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
def _choose_region(image: Row, window: Row, frame: Row, job: Row) -> bool:
    """Set the job's rectangle to what the window needs, and say whether to cut it out."""
    top, left, height, width = stored_window(image, window)
    job.top, job.height = _cover(top, height, frame.mcu_height, job.shrink, frame.height)
    job.left, job.width = _cover(left, width, frame.mcu_width, job.shrink, frame.width)
    share = job.height * job.width / (frame.height * frame.width)
    return bool(frame.cuttable and share <= _WORTH_CUTTING)
