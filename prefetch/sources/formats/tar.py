"""Listing a tar's regular files, far faster than `tarfile`, and noticing a missing end."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from prefetch.native.jit import Array, helper, inlined, kernel, signed
from prefetch.native.simd import read
from prefetch.sources.storage.shards import Gap

BLOCK = 512
_MEMBERS_AT_ONCE, _LONGEST_NAME = 16384, 4096
_SIZE_AT, _CHECKSUM_AT, _TYPE_AT, _MAGIC_AT, _PREFIX_AT = 124, 148, 156, 257, 345
_USTAR = int.from_bytes(b"ustar\0", "little")
_PATH, _SIZE = (int.from_bytes(word, "little") for word in (b"path=", b"size="))
_FILE, _CONTIGUOUS_FILE, _LONG_NAME, _LONG_LINK, _PAX, _SPARSE, _SLASH = b"07LKxS/"
_FIRST_WITHOUT_DATA, _LAST_WITHOUT_DATA = b"16"  # links, devices, folders and pipes
_CUT_SHORT, _DAMAGED, _IS_SPARSE = 1, 2, 3

Member = tuple[str, int, int, int]  # name, and offset of first header, of data, and size


def is_tar(start: bytes) -> bool:
    """Say whether some bytes begin with a tar header, or are an empty tar."""
    block = np.frombuffer(start[:BLOCK], np.uint8)
    return len(block) == BLOCK and (_next_header(block, 0) == 0 or not any(start[: 2 * BLOCK]))


def members(data: Array, is_whole: bool = True) -> Iterator[list[Member] | Gap]:
    """Yield runs of regular files. A whole tar must have its end; tars may follow one another."""
    at, most = 0, min(_MEMBERS_AT_ONCE, len(data) // BLOCK + 1)
    rows, names = np.empty((most, 3), np.int64), np.empty(64 * most + 2 * _LONGEST_NAME, np.uint8)
    while at < len(data):
        count, used, at, fault, has_ended = _list_members(data, at, rows, names)
        listed = names[:used].tobytes().decode(errors="surrogateescape").split("\0")
        yield list(zip(listed, *rows[:count].T.tolist(), strict=False))
        if fault == _CUT_SHORT or (at >= len(data) and is_whole and not has_ended):
            yield Gap(at, f"it is cut short: the tar stops at byte {len(data):,}, before its end")
            return
        if fault:
            cause = (
                "sparse, which is not supported"
                if fault == _IS_SPARSE
                else "damaged, or this is no tar"
            )
            yield Gap(at, f"the header at byte {at:,} is {cause}")
            at = _next_header(data, at + BLOCK)


@helper
def _number(data: Array, at: int, end: int, base: int) -> int:
    """Return a field of digits, or -1."""
    value = 0
    if base == 8 and data[at] == 0x80:  # big-endian binary, for 8 GiB and more
        for i in range(end - 7, end):
            value = value << 8 | signed(data[i])
        return value
    while at < end and data[at] == 32:
        at += 1
    while at < end and 48 <= data[at] < 48 + base and value < 1 << 56:
        value, at = value * base + signed(data[at]) - 48, at + 1
    return value if at == end or data[at] == 0 or data[at] == 32 else -1


@helper
def _sum_of_block(data: Array, at: int) -> int:
    total, block = np.uint32(0), data[at : at + BLOCK]
    for i in range(len(block)):
        total += np.uint32(block[i])
    return signed(total)


@inlined
def _is_header(data: Array, at: int, total: int) -> bool:
    for i in range(at + _CHECKSUM_AT, at + _TYPE_AT):
        total += 32 - signed(data[i])
    return total == _number(data, at + _CHECKSUM_AT, at + _TYPE_AT, 8)


@kernel
def _next_header(data: Array, at: int) -> int:
    while at + BLOCK <= len(data):
        if _is_header(data, at, _sum_of_block(data, at)):
            return at
        at += BLOCK
    return len(data)


@helper
def _copy_text(data: Array, start: int, end: int, names: Array, at: int) -> int:
    for i in range(start, min(end, start + _LONGEST_NAME)):
        if data[i] == 0:
            break
        names[at] = data[i]
        at += 1
    return at


@helper
def _pax_value(data: Array, at: int, end: int, keyword: int) -> tuple[int, int]:
    """Return where the value of a four-letter keyword starts and ends; zeros if there is none."""
    while at < end:
        length, text = 0, at
        while text < min(end, at + 9) and 48 <= data[text] <= 57:
            length, text = 10 * length + signed(data[text]) - 48, text + 1
        if not text + 2 < at + length <= end:
            break
        has_room = text + 6 < at + length and text + 9 <= len(data)
        if has_room and read(data, text + 1, np.int64) & 0xFFFFFFFFFF == keyword:
            return text + 6, at + length - 1
        at += length
    return 0, 0


@kernel
def _list_members(
    data: Array, at: int, rows: Array, names: Array
) -> tuple[int, int, int, int, bool]:
    count = used = name = name_end = 0
    first, size_from_pax, has_ended = at, -1, False
    while at < len(data):
        if at == first and (count == len(rows) or used + _LONGEST_NAME + 1 > len(names)):
            break
        if at + BLOCK > len(data):
            return count, used, at, _CUT_SHORT, False
        total = _sum_of_block(data, at)
        has_ended = total == 0
        if has_ended:
            at = first = at + BLOCK
            continue
        size, kind = _number(data, at + _SIZE_AT, at + _SIZE_AT + 12, 8), data[at + _TYPE_AT]
        if size < 0 or not _is_header(data, at, total):
            return count, used, at, _DAMAGED, False
        if kind == _SPARSE:
            return count, used, at, _IS_SPARSE, False
        is_file = signed(kind) in (0, _FILE, _CONTIGUOUS_FILE)
        if _FIRST_WITHOUT_DATA <= kind <= _LAST_WITHOUT_DATA:
            size = 0
        elif is_file and size_from_pax >= 0:
            size = size_from_pax
        start, after = at + BLOCK, at + BLOCK + (size + BLOCK - 1 & -BLOCK)
        if after > len(data):
            return count, used, at, _CUT_SHORT, False
        if kind == _LONG_NAME:
            name, name_end = start, start + size
        elif kind == _PAX:
            name, name_end = _pax_value(data, start, start + size, _PATH)
            digits, digits_end = _pax_value(data, start, start + size, _SIZE)
            size_from_pax = _number(data, digits, digits_end, 10) if digits else -1
        elif kind != _LONG_LINK:
            if is_file:
                if not name:
                    name, name_end = at, at + 100
                    is_ustar = read(data, at + _MAGIC_AT, np.int64) & 0xFFFFFFFFFFFF == _USTAR
                    if is_ustar and data[at + _PREFIX_AT]:
                        used = _copy_text(data, at + _PREFIX_AT, at + 500, names, used) + 1
                        names[used - 1] = _SLASH
                used = _copy_text(data, name, name_end, names, used) + 1
                names[used - 1] = 0
                rows[count, 0], rows[count, 1], rows[count, 2] = first, start, size
                count += 1
            first, name, size_from_pax = after, 0, -1
        at = after
    return count, used, at, 0, has_ended
