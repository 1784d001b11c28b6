"""Walking a scan's Huffman codes without decoding them, several codes to a look-up."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from prefetch.images.jpeg.bits import Word, first_bits, peek
from prefetch.native.jit import Array, Row, helper, inlined, signed
from prefetch.native.simd import read

OVERRUN = 4096  # a walk checks its position once per MCU, and may read this far past the end
BAD = 1 << 40  # a position that is past any end
MOST_SCAN_BYTES = 1 << 27  # so that a checkpoint fits in 64 bits
_DC_LIMIT = 1024  # 8-bit images keep each DC value in -1024..1023

_CODE_BITS, _RUN_BITS = 9, 11
_ZERO_RUN = 0xF0
_END_OF_BLOCK, _ONE_AT_A_TIME = 1 << 12, 1 << 13  # added to a run's count of coefficients
FEW_STRAY_BYTES = 64

# Where a walk stands: after `mcu` whole MCUs, and before any restart marker that follows them.
CURSOR = np.dtype([("mcu", "i8"), ("position", "i8"), ("dc", "i8", 4)])


class Tables(NamedTuple):
    """Look-up tables for one JPEG, indexed as `FRAME.table_at` is."""

    codes: Array  # by the next _CODE_BITS bits: symbol * 256 + code length; 0 for a longer code
    runs: Array  # AC only, by the next _RUN_BITS bits: coefficients * 256 + bits, of whole codes

    @classmethod
    def blank(cls) -> Tables:
        """Allocate the tables."""
        return cls(
            np.zeros((8, 1 << _CODE_BITS), np.uint16), np.zeros((4, 2 << _RUN_BITS), np.uint32)
        )


class Scan(NamedTuple):
    """One JPEG, ready to be walked."""

    data: Array  # the file
    frame: Row
    tables: Tables
    bits: Array  # its scan without stuffing or markers, and `OVERRUN` more bytes
    ends: Array  # where in `bits` each restart interval ends
    spacing: int  # MCUs from one checkpoint to the next
    checkpoints: Array  # position * 2**33 and three 11-bit DC values; -1 where there is none


class Verdict(IntEnum):
    """What a walk of a whole scan found."""

    SOUND = 0
    UNTIDY = 1  # complete, with stray bytes before a marker
    CUT_SHORT = 2
    DAMAGED = 3


@helper
def build_tables(data: Array, frame: Row, tables: Tables) -> bool:
    """Fill the tables that a scan uses. Return whether libjpeg would accept them."""
    built = 0
    for i in range(2 * frame.components):
        table = frame.ac_table[i >> 1] if i & 1 else frame.dc_table[i >> 1]
        if built >> table & 1:
            continue
        built |= 1 << table
        if not _fill_codes(data[frame.table_at[table] :], table < 4, tables.codes[table]):
            return False
        if table >= 4:
            _fill_runs(data[frame.table_at[table] :], tables.runs[table - 4])
    return True


@helper
def _fill_codes(definition: Array, is_dc: bool, codes: Array) -> bool:
    filled = code = 0
    symbols = 16
    for length in range(1, 17):
        count = signed(definition[length - 1])
        code = 2 * code + count
        if code >= 1 << length:  # too many codes, or one of all ones
            return False
        for symbol in definition[symbols : symbols + count]:
            if is_dc and symbol > 15:
                return False
            same = codes[filled : filled + ((1 << _CODE_BITS) >> length)]
            for i in range(len(same)):
                same[i] = signed(symbol) << 8 | length
            filled += len(same)
        symbols += count
    for i in range(filled, len(codes)):
        codes[i] = 0
    return True


@helper
def _fill_runs(definition: Array, runs: Array) -> None:
    """For each width, fill `runs[1 << width :]` from its first code and a narrower width's rest."""
    runs[1] = 0
    for width in range(1, _RUN_BITS + 1):
        filled, symbols = 1 << width, 16
        for length in range(1, width + 1):
            for symbol in definition[symbols : symbols + signed(definition[length - 1])]:
                size, ends = signed(symbol) & 15, symbol & 15 == 0 and symbol != _ZERO_RUN
                step = (_END_OF_BLOCK if ends else (signed(symbol) >> 4) + 1) << 8 | length + size
                rest = 1 << (0 if ends else max(0, width - length - size))
                same, following = runs[filled : filled + (1 << width - length)], runs[rest:]
                for i in range(len(same)):
                    same[i] = step + read(following, i & rest - 1, np.uint32)
                filled += len(same)
            symbols += signed(definition[length - 1])
        for i in range(filled, 2 << width):
            runs[i] = _ONE_AT_A_TIME << 8 if width == _RUN_BITS else 0


@helper
def _long_code(definition: Array, word: Word) -> int:
    first = 0
    symbols = 16
    for length in range(1, 17):
        count, offset = signed(definition[length - 1]), first_bits(word, length) - first
        if offset < count:
            return signed(definition[symbols + offset]) << 8 | length
        first, symbols = 2 * (first + count), symbols + count
    return 0


@inlined
def _next_code(scan: Scan, table: int, word: Word) -> int:
    """Return symbol * 256 + code length, or 0 if no code starts this way."""
    code = signed(read(scan.tables.codes[table], first_bits(word, _CODE_BITS), np.uint16))
    return code if code else _long_code(scan.data[scan.frame.table_at[table] :], word)


@inlined
def read_dc(scan: Scan, component: int, word: Word) -> tuple[int, int]:
    """Return the DC difference that starts a block, and its length in bits (0 if it is bad)."""
    code = _next_code(scan, scan.frame.dc_table[component], word)
    length, size = code & 31, code >> 8
    value = first_bits(word << np.uint64(length), size)
    negative = (2 * value - (1 << size)) >> 63
    return value - (negative & (1 << size) - 1), length + size


@inlined
def walk_blocks(scan: Scan, component: int, position: int) -> tuple[int, int]:
    """Pass a component's blocks in one MCU. Return where they end (or BAD), and their DC change."""
    table, bits = scan.frame.ac_table[component], scan.bits
    runs, change = scan.tables.runs[table - 4][1 << _RUN_BITS :], 0
    for _ in range(scan.frame.blocks[component]):
        word = peek(bits, position)
        difference, length = read_dc(scan, component, word)
        if length == 0:
            return BAD, 0
        word, position, change = word << np.uint64(length), position + length, change + difference
        coefficient = 1
        while coefficient < 64:
            run = signed(read(runs, first_bits(word, _RUN_BITS), np.uint32))
            reached = coefficient + (run >> 8)
            if reached > 64:
                if _END_OF_BLOCK <= reached < _END_OF_BLOCK + 64:
                    position += run & 63
                    break
                # A long code, or a run that goes on into the next block.
                code = _next_code(scan, table, peek(bits, position))
                run, reached = (code & 31) + (code >> 8 & 15), coefficient + (code >> 12) + 1
                if code >> 8 & 15 == 0:
                    reached = min(reached, 64) if code >> 8 == _ZERO_RUN else 64
                if code == 0 or reached > 64:
                    return BAD, 0
            # Reloading from the position before this step keeps the load off the critical path.
            word = peek(bits, position) << np.uint64(run & 63)
            position, coefficient = position + (run & 63), reached
    return position, change


@helper
def _walk_mcus(scan: Scan, cursor: Row, count: int) -> bool:
    """Pass MCUs with no restart among them. Return False at a bad code or the scan's end."""
    position, end = cursor.position, 8 * (len(scan.bits) - OVERRUN)
    for _ in range(count):
        for component in range(scan.frame.components):
            if position > end:
                return False
            position, change = walk_blocks(scan, component, position)
            cursor.dc[component] += change
    cursor.mcu, cursor.position = cursor.mcu + count, position
    return bool(position <= end)


@inlined
def pass_restart(scan: Scan, cursor: Row) -> int:
    """Step over a restart marker, if one is next. Return the MCU at which the following one is."""
    interval = scan.frame.restart_interval or BAD
    number, into = divmod(cursor.mcu, interval)
    if number and not into:
        cursor.position = 8 * signed(scan.ends[number - 1]) if number < len(scan.ends) else BAD
        cursor.dc[0] = cursor.dc[1] = cursor.dc[2] = cursor.dc[3] = 0
    return int(cursor.mcu - into + interval)


@inlined
def rewind(cursor: Row) -> None:
    """Move the cursor to the start of the scan."""
    cursor.mcu = cursor.position = 0
    cursor.dc[0] = cursor.dc[1] = cursor.dc[2] = cursor.dc[3] = 0


@helper
def seek(scan: Scan, cursor: Row, mcu: int) -> bool:
    """Move the cursor forward, by way of the nearest checkpoint. Return whether it got there."""
    nearest = min(mcu // scan.spacing, len(scan.checkpoints) - 1)
    checkpoint = scan.checkpoints[nearest]
    if nearest * scan.spacing > cursor.mcu and checkpoint >= 0:
        cursor.mcu, cursor.position = nearest * scan.spacing, checkpoint >> 33
        for component in range(3):
            cursor.dc[component] = (checkpoint >> 11 * component & 0x7FF) - _DC_LIMIT
    while cursor.mcu < mcu:
        if not _walk_mcus(scan, cursor, min(mcu, pass_restart(scan, cursor)) - cursor.mcu):
            return False
    return True


@helper
def walk_scan(scan: Scan, cursor: Row) -> Verdict:
    """Walk a whole scan, and fill in its checkpoints."""
    frame, verdict = scan.frame, Verdict.SOUND
    total, interval = frame.mcus_down * frame.mcus_across, 0
    rewind(cursor)
    while cursor.mcu < total:
        number, into = divmod(cursor.mcu, scan.spacing)
        if not into:
            checkpoint = cursor.position << 33 if frame.cuttable else -1
            for component in range(3):
                value = cursor.dc[component] + _DC_LIMIT
                checkpoint |= value << 11 * component if 0 <= value < 2 * _DC_LIMIT else -1
            scan.checkpoints[number] = checkpoint
        restart = min(total, pass_restart(scan, cursor))
        if not _walk_mcus(scan, cursor, min(restart - cursor.mcu, scan.spacing - into)):
            return Verdict.DAMAGED
        if cursor.mcu == restart:
            if interval == len(scan.ends):
                return Verdict.DAMAGED
            end = signed(scan.ends[interval])
            if (cursor.position + 7) >> 3 != end:
                if not _are_stray_bytes(scan, cursor.position, end):
                    return Verdict.DAMAGED
                verdict = Verdict.UNTIDY
            interval += 1
    return verdict if scan.ends[interval - 1] == scan.ends[-1] else Verdict.DAMAGED


@helper
def _are_stray_bytes(scan: Scan, position: int, end: int) -> bool:
    """Tell stray bytes before a marker from true MCUs, left over because damage made up others."""
    first = (position + 7) >> 3
    padding = end - first > FEW_STRAY_BYTES
    for i in range(first, end):
        padding &= scan.bits[i] == scan.bits[first]
    if not 0 < end - first <= FEW_STRAY_BYTES:
        return bool(padding)
    while position < 8 * end:
        for component in range(scan.frame.components):
            position = walk_blocks(scan, component, position)[0] if position < 8 * end else BAD
        spare = 8 * end - position
        if 0 <= spare < 8 and first_bits(peek(scan.bits, position), spare) == (1 << spare) - 1:
            return False  # they end as a scan does, padded with ones
    return True
