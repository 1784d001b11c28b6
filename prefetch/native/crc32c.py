"""CRC-32C in the masked form that TFRecord and LevelDB store, for kernels that hold no GIL."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from prefetch.native.jit import Array, helper, intrinsic, kernel, signed
from prefetch.native.simd import read


def _slicing_tables() -> Array:
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = table >> 1 ^ (table & 1) * np.uint32(0x82F63B78)
    tables = [table]
    for _ in range(7):
        tables.append(tables[-1] >> 8 ^ table[tables[-1] & 0xFF])
    return np.concatenate(tables)


_TABLES = _slicing_tables()


def _has_instruction(context: Any) -> bool:
    return "+sse4.2" in context.codegen().magic_tuple()[2]


@intrinsic
def _in_hardware(_typer: Any) -> Any:
    def emit(context: Any, _builder: Any, _signature: Any, _args: Any) -> Any:
        return ir.IntType(1)(_has_instruction(context))

    return types.boolean(), emit


@intrinsic
def _hardware_step(_typer: Any, _crc: Any, _word: Any) -> Any:
    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if not _has_instruction(context):
            return args[0]
        kind = ir.FunctionType(args[0].type, [arg.type for arg in args])
        step = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse42.crc32.64.64")
        return builder.call(step, args)

    return types.int64(types.int64, types.int64), emit


@helper
def masked_crc(data: Array, start: int, end: int) -> int:
    """Return the checksum of `data[start:end]`."""
    crc, at = signed(0xFFFFFFFF), signed(start)
    while at + 8 <= end:
        word = read(data, at, np.int64)
        if _in_hardware():
            crc = _hardware_step(crc, word)
        else:
            word, crc = word ^ crc, 0
            for byte in range(8):
                crc ^= signed(_TABLES[256 * (7 - byte) + (word >> 8 * byte & 0xFF)])
        at += 8
    for i in range(at, end):
        crc = crc >> 8 ^ signed(_TABLES[(crc ^ signed(data[i])) & 0xFF])
    crc ^= 0xFFFFFFFF
    return int(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@kernel
def checksum_of(data: Array) -> int:
    """Return the checksum of all of `data`."""
    return masked_crc(data, 0, len(data))
