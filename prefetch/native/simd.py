"""Fixed-width vectors for kernels, as portable LLVM code that becomes AVX2, NEON and so on.

Numba vectorises simple loops by itself, but not short rows, byte shuffles or stores that bypass
the cache. Memory operations take an array and an element index, need no alignment, and obey
NUMBA_BOUNDSCHECK.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable

from prefetch.native.jit import intrinsic

Vector: TypeAlias = Any

_I1, _I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: _VectorType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


register_model(_VectorType)(_VectorModel)


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any, to: Any) -> Any:
    """Point at a value of LLVM type `to` that starts at `array[index]`."""
    fields = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        itemsize = context.get_abi_sizeof(context.get_data_type(array_type.dtype))
        last = builder.add(index, _I64(-(-context.get_abi_sizeof(to) // itemsize) - 1))
        for end in (index, last):
            cgutils.do_boundscheck(context, builder, end, fields.nitems)
    return builder.bitcast(builder.gep(fields.data, [index]), to.as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, picks: Iterable[int]) -> Any:
    order = list(picks)
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(order))(order))


def _splat(builder: Any, scalar: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, _I32(0))
    return _shuffle(builder, one, one, [0] * lanes)


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _define_operator(function: Callable[..., Any], on_integers: str, on_floats: str) -> None:
    def same_vectors(_context: Any) -> Any:
        return lambda left, right: left if isinstance(left, _VectorType) and left == right else None

    def emit(_context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats = isinstance(signature.return_type.dtype, types.Float)
        return getattr(builder, on_floats if floats else on_integers)(*args)

    type_callable(function)(same_vectors)
    lower_builtin(function, _VectorType, _VectorType)(emit)


_define_operator(operator.add, "add", "fadd")
_define_operator(operator.sub, "sub", "fsub")
_define_operator(operator.mul, "mul", "fmul")


@intrinsic
def read(_typer: Any, array: Any, index: Any, dtype: Any) -> Any:
    """Return the little-endian scalar of type `dtype` that starts at `array[index]`."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        scalar = context.get_value_type(dtype.dtype)
        return builder.load(_pointer(context, builder, array, args[0], args[1], scalar), align=1)

    return dtype.dtype(array, types.int64, dtype), emit


@intrinsic
def load(_typer: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Return `array[index : index + lanes]`."""
    result = _VectorType(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        vector = context.get_value_type(result)
        return builder.load(_pointer(context, builder, array, args[0], args[1], vector), align=1)

    return result(array, types.int64, lanes), emit


@intrinsic
def load_every_third(_typer: Any, array: Any, index: Any) -> Any:
    """Return `array[index : index + 46 : 3]`, touching nothing past its last element."""
    result = _VectorType(array.dtype, 16)

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        def part(offset: int) -> Any:
            start, vector = builder.add(args[1], _I64(offset)), context.get_value_type(result)
            return builder.load(_pointer(context, builder, array, args[0], start, vector), align=1)

        front = _shuffle(builder, part(0), part(16), (min(3 * i, 31) for i in range(16)))
        return _shuffle(builder, front, part(30), (i if i < 11 else 3 * i - 14 for i in range(16)))

    return result(array, types.int64), emit


@intrinsic
def store(_typer: Any, array: Any, index: Any, value: Any) -> Any:
    """Write a vector or a little-endian scalar, starting at `array[index]`."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        target = _pointer(context, builder, array, args[0], args[1], args[2].type)
        builder.store(args[2], target, align=1)

    return types.void(array, types.int64, value), emit


@intrinsic
def store_first(_typer: Any, array: Any, index: Any, vector: Any, count: Any) -> Any:
    """Write only the first `count` lanes of a vector."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        for lane in range(vector.lanes - 1):
            with builder.if_then(builder.icmp_signed(">", args[3], _I64(lane))):
                value = builder.extract_element(args[2], _I32(lane))
                at = builder.add(args[1], _I64(lane))
                builder.store(value, _pointer(context, builder, array, args[0], at, value.type))

    return types.void(array, types.int64, vector, types.int64), emit


@intrinsic
def stream(_typer: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write a vector past the caches, to an address aligned to its size. End with `fence`."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        target = _pointer(context, builder, array, args[0], args[1], args[2].type)
        written = builder.store(args[2], target, align=context.get_abi_sizeof(args[2].type))
        written.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return types.void(array, types.int64, vector), emit


@intrinsic
def fence(_typer: Any) -> Any:
    """Make streamed writes visible to other threads."""

    def emit(_context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
        builder.fence("seq_cst")

    return types.void(), emit


@intrinsic
def hint_read(_typer: Any, address: Any) -> Any:
    """Start fetching a cache line. Any address is safe."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        line = builder.inttoptr(args[0], _I8.as_pointer())
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(2), _I32(1))

    return types.void(types.int64), emit


@intrinsic
def copy_bytes(_typer: Any, target: Any, source: Any, count: Any) -> Any:
    """Copy `count` bytes between two addresses whose ranges do not overlap."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        to, start = (builder.inttoptr(arg, _I8.as_pointer()) for arg in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def reverse(_typer: Any, vector: Any) -> Any:
    """Return the lanes in the opposite order."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return _shuffle(builder, args[0], args[0], reversed(range(vector.lanes)))

    return vector(vector), emit


@intrinsic
def to_float32(_typer: Any, vector: Any) -> Any:
    """Convert bytes to float32; leave float32 as it is."""
    result = _VectorType(types.float32, vector.lanes)

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if vector == result:
            return args[0]
        return builder.uitofp(args[0], context.get_value_type(result))

    return result(vector), emit


@intrinsic
def float16_bits(_typer: Any, vector: Any) -> Any:
    """Round float32 to the nearest float16, ties to even, and return its bits."""
    result = _VectorType(types.uint16, vector.lanes)

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        halves = builder.fptrunc(args[0], ir.VectorType(ir.HalfType(), vector.lanes))
        return builder.bitcast(halves, context.get_value_type(result))

    return result(vector), emit


@intrinsic
def bfloat16_bits(_typer: Any, vector: Any) -> Any:
    """Round float32 to the nearest bfloat16, ties to even, and return its bits."""
    result = _VectorType(types.uint16, vector.lanes)

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        words = _to_bfloat16(builder, args[0], lambda n: _splat(builder, _I32(n), vector.lanes))
        return builder.trunc(words, context.get_value_type(result))

    return result(vector), emit


def _to_bfloat16(builder: Any, floats: Any, constant: Callable[[int], Any]) -> Any:
    bits = builder.bitcast(floats, constant(0).type)
    odd = builder.and_(builder.lshr(bits, constant(16)), constant(1))
    rounded = builder.add(builder.add(bits, constant(0x7FFF)), odd)
    is_nan = builder.fcmp_unordered("uno", floats, floats)
    return builder.lshr(builder.select(is_nan, constant(0x7FC00000), rounded), constant(16))


@intrinsic
def to_half(_typer: Any, _value: Any, _is_bfloat: Any) -> Any:
    """Round one float32 to the bits of a float16 or a bfloat16."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        brain = builder.trunc(_to_bfloat16(builder, args[0], _I32), _I16)
        return builder.select(
            args[1], brain, builder.bitcast(builder.fptrunc(args[0], ir.HalfType()), _I16)
        )

    return types.uint16(types.float32, types.boolean), emit


@intrinsic
def from_half(_typer: Any, _bits: Any, _is_bfloat: Any) -> Any:
    """Return the float32 that the bits of a float16 or a bfloat16 stand for."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        brain = builder.bitcast(builder.shl(builder.zext(args[0], _I32), _I32(16)), ir.FloatType())
        return builder.select(
            args[1], brain, builder.fpext(builder.bitcast(args[0], ir.HalfType()), ir.FloatType())
        )

    return types.float32(types.uint16, types.boolean), emit


@intrinsic
def find(_typer: Any, vector: Any, byte: Any) -> Any:
    """Return the first lane that holds `byte`, or the number of lanes if none does."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        equal = builder.icmp_unsigned("==", args[0], _splat(builder, args[1], vector.lanes))
        mask = builder.bitcast(equal, ir.IntType(vector.lanes))
        return builder.zext(builder.cttz(mask, _I1(0)), _I64)

    return types.int64(vector, types.uint8), emit


@intrinsic
def swap_bytes(_typer: Any, _word: Any) -> Any:
    """Convert a uint64 between little- and big-endian."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.bswap(args[0])

    return types.uint64(types.uint64), emit


@intrinsic
def transpose(
    _typer: Any, source: Any, at: Any, step: Any, target: Any, to: Any, to_step: Any, rows: Any
) -> Any:
    """Transpose 32 rows of 16 bytes, or 16 rows of 32. The steps go from one row to the next."""
    tall = rows.literal_value == 32
    half = ir.VectorType(_I8, 16)

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        def row(array: Any, first_arg: int, number: int, of: Any) -> Any:
            values, start, stride = args[first_arg : first_arg + 3]
            index = builder.add(start, builder.mul(stride, _I64(number)))
            return _pointer(context, builder, array, values, index, of)

        def two_halves(r: int) -> Any:
            if not tall:
                return builder.load(row(source, 0, r, ir.VectorType(_I8, 32)), align=1)
            low, high = (builder.load(row(source, 0, n, half), align=1) for n in (r, r + 16))
            return _shuffle(builder, low, high, range(32))

        # Four rounds of interleaving transpose a 16x16 block; each half of a vector holds one.
        low = [lane + i // 2 + 32 * (i % 2) for lane in (0, 16) for i in range(16)]
        picks = (low, [pick + 8 for pick in low])
        vectors = [two_halves(r) for r in range(16)]
        for _ in range(4):
            pairs = zip(vectors[:8], vectors[8:], strict=True)
            vectors = [_shuffle(builder, a, b, pick) for a, b in pairs for pick in picks]
        for r, vector in enumerate(vectors):
            if tall:
                builder.store(vector, row(target, 3, r, vector.type), align=1)
                continue
            for offset in (0, 16):
                part = _shuffle(builder, vector, vector, range(offset, offset + 16))
                builder.store(part, row(target, 3, r + offset, half), align=1)

    index = types.int64
    return types.void(source, index, index, target, index, index, rows), emit


_SUMS = _VectorType(types.int16, 32)


@intrinsic
def empty_sums(_typer: Any) -> Any:
    """Start 32 weighted sums of bytes. Each is held as (sum - 128) * 128, plus a half to round."""
    return _SUMS(), lambda _context, builder, *_: _splat(builder, _I16(64), 32)


@intrinsic
def add_weighted(_typer: Any, _sums: Any, pixels: Any, _weight: Any) -> Any:
    """Add 32 bytes times a weight in units of 1/16384. A sum's weights must add up to one."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        words, wide = ir.VectorType(_I16, 16), ir.VectorType(_I32, 16)
        weight = _splat(builder, args[2], 16)

        def scaled(values: Any) -> Any:
            if "+avx2" in context.codegen().magic_tuple()[2]:  # LLVM does not find this itself
                return _call(builder, "llvm.x86.avx2.pmul.hr.sw", words, values, weight)
            product = builder.mul(builder.sext(values, wide), builder.sext(weight, wide))
            rounded = builder.add(product, _splat(builder, _I32(1 << 14), 16))
            return builder.trunc(builder.ashr(rounded, _splat(builder, _I32(15), 16)), words)

        # Even and odd bytes each move to the top of a word, which needs no shuffle.
        pairs = builder.xor(builder.bitcast(args[1], words), _splat(builder, _I16(-0x7F80), 16))
        even = scaled(builder.shl(pairs, _splat(builder, _I16(8), 16)))
        odd = scaled(builder.and_(pairs, _splat(builder, _I16(-0x100), 16)))
        return builder.add(args[0], _shuffle(builder, even, odd, range(32)))

    return _SUMS(_SUMS, pixels, types.int16), emit


@intrinsic
def sums_as_bytes(_typer: Any, _sums: Any) -> Any:
    """Round weighted sums and clip them to 0..255."""
    result = _VectorType(types.uint8, 32)

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        doubled = _call(builder, "llvm.sadd.sat.v32i16", args[0].type, args[0], args[0])
        even, odd = (_shuffle(builder, doubled, doubled, range(i, i + 16)) for i in (0, 16))
        pairs = builder.or_(
            builder.lshr(even, _splat(builder, _I16(8), 16)),
            builder.and_(odd, _splat(builder, _I16(-0x100), 16)),
        )
        unsigned = builder.xor(pairs, _splat(builder, _I16(-0x7F80), 16))
        return builder.bitcast(unsigned, context.get_value_type(result))

    return result(_SUMS), emit
