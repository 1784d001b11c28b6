"""Compiled kernels on disk, which any number of processes may read and write at once."""

from __future__ import annotations

import contextlib
import hashlib
import pickle
import secrets
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps


def _digest_of_kernel_sources() -> str:
    """Numba checks only a kernel's own file, and would miss a change to a helper in another."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    marks = [b"@kernel", b"@brief_kernel", b"@helper", b"@inlined", b"@intrinsic", b"(IntEnum)"]
    marks += [b"no_cfunc_wrapper"]  # the compiler's options
    return f"{zlib.crc32(b''.join(s for s in sources if any(m in s for m in marks))):08x}"


_DIGEST = _digest_of_kernel_sources()


class KernelCache(FunctionCache):  # type: ignore[misc]
    """Numba's cache of a kernel, which only ever saves time."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _Files(Path(self.cache_path, self._impl.filename_base))

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Load a kernel without first importing the compiler and SciPy, which takes 0.4 s."""
        return self._load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        """Save a kernel, if the disk will take it."""
        with contextlib.suppress(OSError):
            self._save_overload(sig, data)


class _Files:
    """A file for each signature and processor, which says what it holds.

    Numba numbers its files and lists them in an index. Two processes that compile at once can take
    the same number, and leave one signature with the other's code.
    """

    def __init__(self, stem: Path) -> None:
        self._stem = stem

    def load(self, key: object) -> Any:
        with contextlib.suppress(OSError):
            stamp, _, stored = self._path(key).read_bytes().partition(b"\n")
            if stamp == _stamp(stored):
                stored_key, code = pickle.loads(stored)
                return code if stored_key == key else None
        return None

    def save(self, key: object, code: object) -> None:
        stored, path = dumps((key, code)), self._path(key)
        partial = path.with_suffix(f".{secrets.token_hex(8)}")
        try:
            partial.write_bytes(b"%b\n%b" % (_stamp(stored), stored))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _path(self, key: object) -> Path:
        name = hashlib.blake2b(repr(key).encode(), digest_size=8).hexdigest()
        return Path(f"{self._stem}.{name}.nbc")


def _stamp(stored: bytes) -> bytes:
    return f"{numba.__version__} {_DIGEST} {zlib.crc32(stored)}".encode()
