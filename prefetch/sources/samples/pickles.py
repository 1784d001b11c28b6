"""Reading pickles that hold only plain data. Nothing that they name is ever imported or called."""

from __future__ import annotations

import io
import pickle
import pickletools
import re
from typing import Any, cast

import numpy as np

_LONGEST_LINE = 4096
_MOST_VALUES = 50_000_000  # shared references can make a few bytes stand for billions


class _Dtype:
    """Stands in for NumPy's, whose own state can make pointers of any bytes."""

    def __init__(self, code: Any, *_flags: Any) -> None:
        if not re.fullmatch(r"[biufSU][0-9]{1,6}", code):
            raise ValueError(f"the pickle holds an array of type {code!r}, which is not plain data")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: Any) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *_arguments: Any) -> None:
        self.array = np.empty(0)

    def __setstate__(self, state: Any) -> None:
        shape, dtype, is_fortran, data = state[-4:]
        self.array = _from_buffer(data, dtype, shape, "F" if is_fortran else "C")


def _from_buffer(data: Any, dtype: _Dtype, shape: Any, order: Any) -> Any:
    raw = _as_bytes(data) if isinstance(data, str) else data  # as Python 2 wrote it
    return np.frombuffer(raw, dtype.dtype).reshape(shape, order=order)


def _scalar(dtype: _Dtype, data: Any) -> Any:
    return _from_buffer(data, dtype, (), "C").item()


def _as_bytes(text: str = "", _encoding: object = None) -> bytes:
    return text.encode("latin1")


_STAND_INS = {
    **{f"numpy.{core}.multiarray._reconstruct": _Array for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray.scalar": _scalar for core in ("core", "_core")},
    **{f"numpy.{core}.numeric._frombuffer": _from_buffer for core in ("core", "_core")},
    "numpy.ndarray": _Array,
    "numpy.dtype": _Dtype,
    "_codecs.encode": _as_bytes,
    "__builtin__.bytes": _as_bytes,
}


class _Sealed:
    """A callable whose attributes a pickle cannot set."""

    __slots__ = ("_target",)

    def __init__(self, target: Any) -> None:
        self._target = target

    def __call__(self, *arguments: Any) -> Any:
        return self._target(*arguments)

    def __setstate__(self, _state: Any) -> None:
        raise ValueError("the pickle is not plain data")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _STAND_INS:
            raise ValueError(
                f"the pickle asks for {module}.{name}, and only plain data and arrays are read"
            )
        return _Sealed(_STAND_INS[f"{module}.{name}"])


class _Reader:
    """A stream whose long reads are views, so that looking it over copies no image."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._data, self._at = memoryview(data), 0

    def read(self, count: int) -> Any:
        part = self._data[self._at : self._at + count]
        self._at += len(part)
        return part if len(part) > _LONGEST_LINE else bytes(part)

    def readline(self) -> bytes:
        ahead = bytes(self._data[self._at : self._at + _LONGEST_LINE])
        end = ahead.find(b"\n") if b"\n" in ahead else bytes(self._data[self._at :]).find(b"\n")
        return bytes(self.read(end + 1))


def load_plain(data: bytes | memoryview) -> Any:
    """Return a pickle's numbers, strings, arrays and containers, or raise ValueError."""
    try:
        # The unpickler allocates whatever a length or a memo number claims, before reading on.
        for operation, argument, _ in pickletools.genops(cast("Any", _Reader(data))):
            if operation.name.endswith(("PUT", "FRAME")) and int(argument or 0) > len(data):
                raise ValueError("the pickle is damaged")
        loaded = _Unpickler(io.BytesIO(data), encoding="latin1").load()
        return _unwrapped(loaded, [min(_MOST_VALUES, 64 * len(data))])
    except ValueError:
        raise
    except Exception as error:
        raise ValueError(f"the pickle is damaged: {error!r}") from None


def _unwrapped(value: Any, budget: list[int]) -> Any:
    budget[0] -= 1
    if budget[0] < 0:
        raise ValueError("the pickle repeats itself too often")
    if isinstance(value, list | tuple):
        return type(value)(_unwrapped(item, budget) for item in value)
    if isinstance(value, dict):
        return {key: _unwrapped(item, budget) for key, item in value.items()}
    return value.array if isinstance(value, _Array) else value
