"""The C library's file calls, for kernels. Pointers are passed as addresses."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types

from prefetch.native.jit import inlined, signed, view

_int, _long = types.int32, types.int64

open_file: Any = types.ExternalFunction("open", _int(_long, _int))
close: Any = types.ExternalFunction("close", _int(_int))
statx: Any = types.ExternalFunction("statx", _int(_int, _long, _int, _int, _long))
fadvise: Any = types.ExternalFunction("posix_fadvise", _int(_int, _long, _long, _int))
lseek: Any = types.ExternalFunction("lseek", _long(_int, _long, _int))
pread: Any = types.ExternalFunction("pread", _long(_int, _long, _long, _long))
pwrite: Any = types.ExternalFunction("pwrite", _long(_int, _long, _long, _long))
write: Any = types.ExternalFunction("write", _long(_int, _long, _long))
_errno_address: Any = types.ExternalFunction("__errno_location", _long())


@inlined
def errno() -> int:
    """Return the calling thread's last error."""
    return signed(view(_errno_address(), 1, np.int32)[0])
