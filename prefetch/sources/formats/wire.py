"""Protobuf's wire format for kernels, which need where a field lies rather than a copy of it."""

from __future__ import annotations

from prefetch.native.jit import Array, helper, inlined, signed

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
MALFORMED = -1


@inlined
def varint(data: Array, at: int, end: int) -> tuple[int, int]:
    """Return a varint's value and the offset after it, which is past `end` if it is cut short."""
    value = signed(0)
    for i in range(min(10, end - at)):
        value |= signed(data[at + i] & 0x7F) << (7 * i)
        if data[at + i] < 0x80:
            return int(value), at + i + 1
    return 0, end + 1


@helper
def next_field(data: Array, at: int, end: int) -> tuple[int, int, int]:
    """Return a field's tag (number * 8 + wire type, or MALFORMED), its value, and where it ends.

    The value of a varint is the number itself; of any other field, the offset of its bytes.
    """
    tag, at = varint(data, at, end)
    wire_type, value = tag & 7, at
    if wire_type == VARINT:
        value, at = varint(data, at, end)
    elif wire_type == BYTES:
        size, value = varint(data, at, end)
        at = value + size if 0 <= size <= end else end + 1
    elif wire_type in (FIXED32, FIXED64):
        at += 4 if wire_type == FIXED32 else 8
    else:
        at = end + 1
    return (tag, value, at) if at <= end and tag >= 8 else (MALFORMED, 0, end)
