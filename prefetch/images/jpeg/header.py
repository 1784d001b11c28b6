"""A JPEG's segments, up to its first scan."""

from __future__ import annotations

import numpy as np

from prefetch.native.jit import Array, Row, helper, inlined, signed

BASELINE, EXTENDED, HUFFMAN_TABLES = 0xC0, 0xC1, 0xC4
FIRST_RESTART, START_OF_IMAGE, END_OF_IMAGE, START_OF_SCAN = 0xD0, 0xD8, 0xD9, 0xDA
RESTART_INTERVAL, JFIF, EXIF, ADOBE = 0xDD, 0xE0, 0xE1, 0xEE
_MOST_BLOCKS_PER_MCU = 10
_ORIENTATION_TAG = 0x0112

FRAME = np.dtype(
    [
        *((name, "i8") for name in ("height", "width", "components", "orientation")),
        ("frame_at", "i8"),  # where the bodies of the frame and scan headers start
        ("scan_at", "i8"),
        ("data_at", "i8"),  # and the Huffman codes
        ("walkable", "i8"),  # whether it is one sequential Huffman scan; the rest holds only if so
        ("cuttable", "i8"),  # whether a part of it also decodes as the whole does
        *((name, "i8") for name in ("mcu_height", "mcu_width", "mcus_down", "mcus_across")),
        ("restart_interval", "i8"),
        ("blocks", "i8", 4),  # per component, in one MCU
        ("dc_table", "i8", 4),  # per component, as an index into `table_at`
        ("ac_table", "i8", 4),
        ("table_at", "i8", 8),  # where each table's 16 counts start; 0 if it is not defined
    ]
)


@inlined
def big_endian16(data: Array, at: int) -> int:
    """Return the two bytes at an offset as a number."""
    return signed(data[at]) << 8 | signed(data[at + 1])


@inlined
def is_jpeg(data: Array) -> bool:
    """Say whether these bytes start as a JPEG does."""
    return bool(len(data) >= 2 and data[0] == 0xFF and data[1] == START_OF_IMAGE)


@helper
def next_segment(data: Array, at: int) -> tuple[int, int, int]:
    """Return the next segment's marker (0 if there is none) and the range of its body.

    Like libjpeg, pass over stray bytes and markers that have no body.
    """
    while at + 4 <= len(data):
        marker = signed(data[at + 1])
        if data[at] != 0xFF or marker in (0, 1, 0xFF) or FIRST_RESTART <= marker < START_OF_IMAGE:
            at += 1
            continue
        end = at + 2 + big_endian16(data, at + 2)
        if marker in (START_OF_IMAGE, END_OF_IMAGE) or not at + 4 <= end <= len(data):
            break
        return marker, at + 4, end
    return 0, 0, 0


@inlined
def symbol_count(data: Array, table_at: int) -> int:
    """Return how many codes a Huffman table defines."""
    count = 0
    for i in range(16):
        count += signed(data[table_at + i])
    return count


@helper
def parse_header(data: Array, frame: Row) -> bool:
    """Fill in a `FRAME`. Return whether there is a frame header and, after it, a scan."""
    frame.frame_at = frame.restart_interval = frame.orientation = frame.cuttable = 0
    frame.walkable = 1
    for table in range(8):
        frame.table_at[table] = 0
    end = 2
    while True:
        marker, at, end = next_segment(data, end)
        if marker == 0:
            return False
        if marker == START_OF_SCAN:
            frame.scan_at, frame.data_at = at, end
            if frame.frame_at and frame.walkable:
                frame.walkable = _lay_out_mcus(data, frame)
            return bool(frame.frame_at > 0)
        if marker == HUFFMAN_TABLES:
            frame.walkable &= _note_tables(data, at, end, frame)
        elif marker >> 4 == 0xC and marker not in (0xC8, 0xCC):
            if frame.frame_at or end - at < 6 or end - at != 6 + 3 * signed(data[at + 5]):
                return False
            frame.frame_at, frame.components = at, data[at + 5]
            frame.height, frame.width = big_endian16(data, at + 1), big_endian16(data, at + 3)
            frame.walkable &= marker in (BASELINE, EXTENDED) and data[at] == 8
        elif marker == RESTART_INTERVAL and end - at == 2:
            frame.restart_interval = big_endian16(data, at)
        elif marker == EXIF and not frame.orientation:
            frame.orientation = _exif_orientation(data[at:end])


@helper
def _note_tables(data: Array, at: int, end: int, frame: Row) -> bool:
    while at + 17 <= end:
        is_ac, number = signed(data[at]) >> 4, signed(data[at]) & 15
        count = symbol_count(data, at + 1)
        if is_ac > 1 or number > 3 or count > 256:
            return False
        frame.table_at[4 * is_ac + number] = at + 1
        at += 17 + count
    return at == end


@helper
def _lay_out_mcus(data: Array, frame: Row) -> bool:
    count, scan_at = frame.components, frame.scan_at
    if not 1 <= count <= 4 or frame.data_at - scan_at != 4 + 2 * count or data[scan_at] != count:
        return False
    most_across = most_down = total = 0
    for c in range(count):
        component, selector = frame.frame_at + 6 + 3 * c, signed(data[scan_at + 2 + 2 * c])
        across, down = signed(data[component + 1]) >> 4, signed(data[component + 1]) & 15
        if data[component] != data[scan_at + 1 + 2 * c] or selector & 0xCC or not across * down:
            return False
        if count == 1:  # a lone component's MCU is one block, whatever its sampling factors
            across = down = signed(1)
        frame.blocks[c] = across * down
        frame.dc_table[c], frame.ac_table[c] = selector >> 4, 4 + (selector & 15)
        if not (frame.table_at[frame.dc_table[c]] and frame.table_at[frame.ac_table[c]]):
            return False
        most_across, most_down = max(most_across, across), max(most_down, down)
        total += frame.blocks[c]
    frame.mcu_height, frame.mcu_width = 8 * most_down, 8 * most_across
    frame.mcus_down = -(-frame.height // frame.mcu_height)
    frame.mcus_across = -(-frame.width // frame.mcu_width)
    frame.cuttable = count == 1 or (count == 3 and total == frame.blocks[0] + 2)
    return bool(total <= _MOST_BLOCKS_PER_MCU and frame.height * frame.width > 0)


@inlined
def _tiff_number(tiff: Array, at: int, size: int) -> int:
    value = 0
    for i in range(size if at + size <= len(tiff) else 0):
        value = value << 8 | signed(tiff[at + (size - 1 - i if tiff[0] == ord("I") else i)])
    return value


@helper
def _exif_orientation(segment: Array) -> int:
    if (
        len(segment) < 14
        or big_endian16(segment, 0) != 0x4578
        or big_endian16(segment, 2) != 0x6966
    ):
        return 0  # not "Exif"
    tiff = segment[6:]
    directory = _tiff_number(tiff, 4, 4)
    for entry in range(_tiff_number(tiff, directory, 2)):
        if _tiff_number(tiff, directory + 2 + 12 * entry, 2) == _ORIENTATION_TAG:
            size = 4 if _tiff_number(tiff, directory + 4 + 12 * entry, 2) == 4 else 2
            orientation = _tiff_number(tiff, directory + 10 + 12 * entry, size)
            return orientation if orientation <= 8 else 0
    return 0
