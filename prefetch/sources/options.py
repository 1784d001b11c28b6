"""The options of `open_source`, checked."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prefetch import checks
from prefetch.errors import ConfigError
from prefetch.images.table import Order
from prefetch.sources.samples.fields import Choice

_FOR_EVERY_FORMAT = (
    "format", "split", "label", "label_offset", "fields", "classes", "allow_pipe", "usual_split",
    "storage_options", "stored_order", "salvage",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Options:
    """docs/sources.md describes each."""

    format: str | None = None
    split: str | None = None
    usual_split: str | None = None  # a layer's phase: what to take if a folder has several

    image: Choice | None = None
    label: Any = None
    label_offset: int = 0
    fields: Any = field(default_factory=dict)
    classes: Sequence[str] | None = None

    stored_order: str | None = None
    stored_layout: str | None = None
    shape: Sequence[int] | None = None

    root: Any = None
    select_files: str | Callable[[str], object] | None = None
    rename_files: Mapping[str, str] | Callable[[str], str] | None = None
    thread_safe: bool = False
    salvage: bool = False

    counts: Any = None
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    allow_pipe: bool = False

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Options:
        """Check keyword arguments, and bring each to one form."""
        values = {name: value for name, value in given.items() if value is not None}
        checks.refuse_unknown(values, cls.names())
        for name, value in values.items():
            values[name] = _CHECKS[name](name, value) if name in _CHECKS else value
        return cls(**values)

    @classmethod
    def names(cls) -> set[str]:
        """Return the name of every option."""
        return {each.name for each in dataclasses.fields(cls)}

    @property
    def order(self) -> Order:
        """The channel order of raw records, for formats that have no custom."""
        return Order[self.stored_order or "UNKNOWN"]

    @property
    def order_or_rgb(self) -> Order:
        """The channel order of raw records, for formats whose custom is RGB."""
        return Order[self.stored_order or "RGB"]

    def refuse_all_but(self, accepted: Iterable[str], what: str) -> None:
        """Raise if an option is set that would have no effect."""
        for name in sorted(self.names() - {*accepted, *_FOR_EVERY_FORMAT}):
            if getattr(self, name) is not None and getattr(self, name) is not False:
                raise ConfigError(f"{name} does not apply to {what}")


def _fields(name: str, value: Any) -> dict[str, Any]:
    named = dict(value) if isinstance(value, Mapping) else dict.fromkeys(checks.several(value))
    if not all(isinstance(key, str) and key for key in named):
        raise ConfigError(f"{name} must be names, or a dict from names to types or defaults")
    return named


def _classes(name: str, value: Any) -> list[str]:
    names = (
        sorted(value, key=value.__getitem__)
        if isinstance(value, dict)
        else list(checks.several(value))
    )
    numbered = not isinstance(value, dict) or sorted(value.values()) == list(range(len(value)))
    if not (numbered and len(set(names)) == len(names) and all(isinstance(n, str) for n in names)):
        raise ConfigError(f"{name} must be distinct names, in the order of their labels")
    return names


def _shape(name: str, value: Any) -> tuple[int, ...]:
    sides = tuple(checks.whole_number(name, side, 1) for side in checks.several(value))
    if len(sides) not in (2, 3):
        raise ConfigError(f"{name} must be (height, width) or (height, width, channels)")
    return sides


def _mapping(name: str, value: Any) -> Any:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{name} must be a dict, not {type(value).__name__}")
    return value


def _choice(name: str, value: Any) -> Any:
    if value is True or not (isinstance(value, str | int) or callable(value)):
        raise ConfigError(
            f"{name} must be a field's name or position, or a function: {value!r:.60}"
        )
    return value


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "image": _choice,
    "label": _choice,
    "label_offset": lambda name, value: checks.whole_number(name, value, -(2**31)),
    "fields": _fields,
    "classes": _classes,
    "stored_order": lambda name, value: checks.one_of(name, value, ("BGR", "RGB")),
    "stored_layout": lambda name, value: checks.one_of(name, value, ("HWC", "CHW")),
    "shape": _shape,
    "storage_options": _mapping,
    "thread_safe": checks.switch,
    "allow_pipe": checks.switch,
    "salvage": checks.switch,
}
