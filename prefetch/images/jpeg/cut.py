"""Copying a rectangle of a JPEG's MCUs into a smaller JPEG that decodes to the same pixels.

Each row's codes are copied bit for bit. Only the DC differences at the start of a row, or after a
restart marker, are encoded anew, since the block that they were relative to is gone.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from prefetch.images.jpeg import header, scan
from prefetch.images.jpeg.bits import copy_bits, peek, put, stuff
from prefetch.images.jpeg.scan import Scan
from prefetch.native.jit import Array, Row, helper, inlined, signed

HEADER_GROWTH = 256  # the most by which a rewritten header is longer than the original
_DC_SIZES = 12  # a difference has 0 to 11 bits
_COMMENT = 0xFE
_SLACK = 64  # bytes; writers run a little past their last bit


class Workspace(NamedTuple):
    """The fixed-size memory in which one thread walks and cuts."""

    frames: Array
    cursors: Array
    tables: scan.Tables
    dc_codes: Array  # by table and size of difference: code * 256 + length
    last_dc: Array  # by component, as the decoder of the cut will have it

    @classmethod
    def blank(cls) -> Workspace:
        """Allocate a workspace."""
        codes, last_dc = np.zeros((4, 16), np.int64), np.zeros(4, np.int64)
        frames, cursors = np.zeros(1, header.FRAME), np.zeros(1, scan.CURSOR)
        return cls(frames, cursors, scan.Tables.blank(), codes, last_dc)


@helper
def append(out: Array, at: int, data: Array) -> int:
    """Copy bytes to `out[at:]`, and return where they end."""
    target = out[at:]
    for i in range(len(data)):
        target[i] = data[i]
    return at + len(data)


@inlined
def _put16(out: Array, at: int, value: int) -> None:
    out[at], out[at + 1] = value >> 8 & 0xFF, value & 0xFF


@inlined
def finish(out: Array, at: int) -> int:
    """End a JPEG, and return its size."""
    _put16(out, at, 0xFF00 | header.END_OF_IMAGE)
    return at + 2


@helper
def write_header(data: Array, work: Workspace, region: Row, out: Array) -> int:
    """Copy the segments up to the scan, less whatever only makes libjpeg warn; return the end.

    The header of a cut has no restart interval, and DC tables that can encode any difference.
    """
    frame, at, end = work.frames[0], append(out, 0, data[:2]), 2
    cut = region.height * region.width < frame.height * frame.width
    while end < frame.data_at:
        marker, body, end = header.next_segment(data, end)
        is_metadata = marker == _COMMENT or (
            marker >> 4 == 0xE and header.JFIF != marker != header.ADOBE
        )
        if is_metadata or (cut and marker == header.RESTART_INTERVAL and end - body == 2):
            continue
        if cut and marker == header.START_OF_SCAN:
            at = _complete_dc_tables(data, frame, work.dc_codes, out, at)
        to = at + 4
        at = append(out, at, data[body - 4 : end])
        if body == frame.frame_at:
            _put16(out, to + 1, region.height)
            _put16(out, to + 3, region.width)
        elif marker == header.JFIF and end - body >= 14 and data[body + 4] == 0:
            out[to + 5] = 1  # the major version
        elif marker == header.ADOBE and end - body >= 12 and data[body + 11]:
            out[to + 11] = 2 if frame.components == 4 else 1  # what libjpeg takes it to mean
        elif marker == header.START_OF_SCAN and frame.walkable:
            out[at - 3], out[at - 2], out[at - 1] = 0, 63, 0  # some cameras leave these at zero
    return at


@helper
def _complete_dc_tables(data: Array, frame: Row, dc_codes: Array, out: Array, at: int) -> int:
    """Note each DC code, and redefine tables that lack some sizes of difference.

    The new codes are longer than any in use, and so leave those as they are.
    """
    for component in range(frame.components):
        table = frame.dc_table[component]
        definition, codes = data[frame.table_at[table] :], dc_codes[table]
        for size in range(len(codes)):
            codes[size] = 0
        code = longest = 0
        symbols = 16
        for length in range(1, 17):
            code *= 2
            for size in definition[symbols : symbols + signed(definition[length - 1])]:
                codes[size] = code << 8 | length
                code, longest, symbols = code + 1, length, symbols + 1
        if longest > 12 or symbols > 16 + 16:
            continue  # no room: a cut that needs a missing code is given up
        end, length = append(out, at + 5, definition[:symbols]), longest + 4
        code >>= 16 - length
        for size in range(_DC_SIZES):
            if not codes[size]:
                codes[size], out[end] = code << 8 | length, size
                code, end = code + 1, end + 1
                out[at + 4 + length] += 1
        _put16(out, at, 0xFF00 | header.HUFFMAN_TABLES)
        _put16(out, at + 2, end - at - 2)
        out[at + 4] = table
        at = end
    return at


@inlined
def _put_dc(codes: Array, difference: int, out: Array, position: int) -> int:
    """Append a DC difference. Return the next position, or -1 if there is no code for it."""
    size = 0
    while abs(difference) >> size:
        size += 1
    if size >= _DC_SIZES or not codes[size]:
        return -1
    length = (codes[size] & 0xFF) + size
    value = codes[size] >> 8 << size | (difference - (difference < 0)) & (1 << size) - 1
    put(out, position, np.uint64(value) << np.uint64(64 - length))
    return int(position + length)


@helper
def _copy_run(jpeg: Scan, work: Workspace, limit: int, out: Array, position: int) -> int:
    """Append MCUs from the cursor up to `limit` or a restart. Return the next position, or -1."""
    frame, cursor, end = jpeg.frame, work.cursors[0], 8 * (len(jpeg.bits) - scan.OVERRUN)
    stop, room = min(limit, scan.pass_restart(jpeg, cursor)), 8 * (len(out) - _SLACK)
    for component in range(frame.components):
        start = cursor.position
        if start > end:
            return -1
        difference, length = scan.read_dc(jpeg, component, peek(jpeg.bits, start))
        difference += cursor.dc[component] - work.last_dc[component]
        position = _put_dc(work.dc_codes[frame.dc_table[component]], difference, out, position)
        cursor.position, change = scan.walk_blocks(jpeg, component, start)
        cursor.dc[component] += change
        if component == frame.components - 1:  # the rest of the run follows unchanged
            cursor.mcu += 1
            if not scan.seek(jpeg, cursor, stop):
                return -1
        if position < 0 or not start < cursor.position <= min(end, start + room - position):
            return -1
        position = copy_bits(jpeg.bits, start + length, cursor.position, out, position)
    for component in range(frame.components):
        work.last_dc[component] = cursor.dc[component]
    return position


@helper
def write_cut(jpeg: Scan, work: Workspace, region: Row, spare: Array, out: Array) -> int:
    """Write the JPEG of a region, whose corner is an MCU's. Return its size, or 0 to give up."""
    frame, cursor = jpeg.frame, work.cursors[0]
    at = write_header(jpeg.data, work, region, out)
    first_row, across = region.top // frame.mcu_height, -(-region.width // frame.mcu_width)
    scan.rewind(cursor)
    for component in range(frame.components):
        work.last_dc[component] = 0
    position = 0
    for row in range(first_row, first_row - (-region.height // frame.mcu_height)):
        first = row * frame.mcus_across + region.left // frame.mcu_width
        if not scan.seek(jpeg, cursor, first):
            return 0
        while cursor.mcu < first + across:
            position = _copy_run(jpeg, work, first + across, spare, position)
            if position < 0:
                return 0
    put(spare, position, ~np.uint64(0))  # the last byte is padded with ones
    at = stuff(spare[: (position + 7) >> 3], out, at)
    return finish(out, at) if at else 0
