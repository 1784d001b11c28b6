"""Checks on single settings, so that each kind of mistake is reported in one way."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from prefetch.errors import ConfigError

# Settings of other loaders, for which spelling suggests nothing.
_IN_PLACE_OF = {
    "num_workers": "threads, which is best left to size itself",
    "drop_last": "last_batch",
    "sampler": "shard, or one of the source's views such as resample",
    "collate_fn": "Transform(mixup_alpha=...), or fields",
}


def refuse_unknown(given: Iterable[Any], known: Collection[str], place: str = "") -> None:
    """Raise for a name that is not known, and suggest one that is."""
    for name in given:
        if name not in known:
            instead = _IN_PLACE_OF.get(name) or nearest(str(name), known)
            raise ConfigError(f"{place}{name} is unknown; the nearest setting is {instead}")


def whole_number(name: str, value: Any, low: int, high: int = 2**31 - 1) -> int:
    """Return `value` as an int in low..high."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ConfigError(f"{name} must be a whole number, not {value!r}")
    if not low <= int(value) <= high:
        bound = f"at least {low}" if int(value) < low else f"at most {high}"
        raise ConfigError(f"{name} must be {bound}, not {value}")
    return int(value)


def real_number(name: str, value: Any) -> float:
    """Return `value` as a finite float."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ConfigError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def several(value: Any) -> tuple[Any, ...]:
    """Return a lone value as a tuple of one, and a sequence or array as a tuple."""
    if value is None:
        return ()
    items = value.tolist() if hasattr(value, "tolist") else value
    return tuple(items) if isinstance(items, list | tuple) else (items,)


def switch(name: str, value: Any) -> bool:
    """Return `value` as a bool, refusing look-alikes such as "false"."""
    if not isinstance(value, bool | np.bool_ | int) or value not in (0, 1):
        raise ConfigError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    """Return the choice that `value` spells, in either case."""
    for choice in choices:
        if isinstance(value, str) and value.lower() == choice.lower():
            return choice
    raise ConfigError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def nearest(name: str, known: Iterable[str]) -> str:
    """Return the known name that is spelt most like `name`."""
    return difflib.get_close_matches(name, list(known), n=1, cutoff=0)[0]
