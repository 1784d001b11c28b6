"""Numba's options, chosen once, and the way kernels reach memory by address."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numba.extending
import numpy as np
from numba.core import cgutils, types
from numba.core.compiler_lock import global_compiler_lock
from numba.np.arrayobj import populate_array
from numpy.typing import NDArray

from prefetch.forks import make_forks_wait_for
from prefetch.native.kernel_cache import KernelCache

Array: TypeAlias = NDArray[Any]
Row: TypeAlias = Any  # one element of a structured array
Function = TypeVar("Function", bound=Callable[..., Any])

signed: Callable[[Any], int] = cast("Any", np.int64)
"""Widen a number in a kernel. Numba's `int` keeps unsigned types, and mixing them gives floats."""

# Kernels never allocate, so the reference counting that slows inner loops can be left out.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


make_forks_wait_for(global_compiler_lock)


def _entry_point(function: Function, nogil: bool) -> Function:
    compiled: Any = numba.njit(nogil=nogil, **_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # no writable folder: compile in each process
        compiled._cache = KernelCache(function)
    return cast("Function", compiled)


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, to run without the GIL. It is cached on disk."""
    return _entry_point(function, nogil=True)


def brief_kernel(function: Function) -> Function:
    """Compile a kernel that keeps the GIL: one that ends sooner than the GIL could be won back."""
    return _entry_point(function, nogil=False)


def helper(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return cast("Function", numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """Compile a small helper that must vanish into its caller's loop."""
    return cast(
        "Function", numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)
    )


def intrinsic(function: Callable[..., Any]) -> Any:
    """Define an operation by the LLVM code it emits; constant arguments arrive as literals."""
    return numba.extending.intrinsic(prefer_literal=True)(function)


def address_of(array: Array) -> int:
    """Return the address of an array's first element."""
    return int(array.__array_interface__["data"][0])


class _Foreign:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__ = interface
        self.owner = owner


def array_at(
    address: int,
    shape: tuple[int, ...],
    owner: object,
    typestr: str = "|u1",
    strides: tuple[int, ...] | None = None,
    writable: bool = False,
) -> Array:
    """Return an array over memory that `owner` keeps alive. For use from Python."""
    interface = {
        "data": (address, not writable),
        "shape": shape,
        "typestr": typestr,
        "strides": strides,
    }
    return np.asarray(_Foreign({**interface, "version": 3}, owner))


@intrinsic
def view(_typer: Any, address: Any, count: Any, dtype: Any) -> Any:
    """Return an array of `count` elements at an address. For use in kernels."""
    result = types.Array(dtype.dtype, 1, "C")

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        array = context.make_array(result)(context, builder)
        element = context.get_data_type(result.dtype)
        itemsize = cgutils.intp_t(context.get_abi_sizeof(element))
        data = builder.inttoptr(args[0], element.as_pointer())
        populate_array(array, data, [args[1]], [itemsize], itemsize, None)
        return array._getvalue()

    return result(types.int64, types.int64, dtype), emit


@intrinsic
def start_of(_typer: Any, array: Any) -> Any:
    """Return the address of an array's first element. For use in kernels."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        return builder.ptrtoint(data, cgutils.intp_t)

    return types.int64(array), emit


@intrinsic
def atomic_add(_typer: Any, array: Any, _index: Any, _amount: Any) -> Any:
    """Add to an int64 that other threads or processes share, and return what it was."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        return builder.atomic_rmw("add", builder.gep(data, [args[1]]), args[2], "seq_cst")

    return types.int64(array, types.int64, types.int64), emit
