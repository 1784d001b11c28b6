"""The steps of a `Stream` that reshape one sample."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

Sample = Mapping[str, Any]


def apply(function: Callable[[Any], Any], sample: Any) -> Any:
    """Call a user's function, and keep the key if it turns a dict into another."""
    key = sample.get("__key__") if isinstance(sample, dict) else None
    result = function(sample)
    if key is not None and isinstance(result, dict) and "__key__" not in result:
        return {"__key__": key, **result}
    return result


def missing(sample: Any, name: object) -> ValueError:
    """Return the error for a field that a sample lacks."""
    names = (
        [key for key in sample if key[:2] != "__"] if isinstance(sample, Mapping) else "no names"
    )
    return ValueError(f"it has no field {name!r}; it has {names}")


def first_present(sample: Sample, names: str) -> str:
    """Return the first of "a;b" that a sample has."""
    for name in names.split(";"):
        if name in sample:
            return name
    raise missing(sample, names)


def map_dict(functions: Mapping[str, Callable[[Any], Any]], sample: Sample) -> Sample:
    """Replace named fields."""
    changed = {
        name: change(sample[first_present(sample, name)]) for name, change in functions.items()
    }
    return {**sample, **changed}


def map_tuple(functions: Sequence[Callable[[Any], Any] | None], items: Sequence[Any]) -> Any:
    """Replace items by position."""
    changes = [*functions, *[None] * len(items)]
    return tuple(f(item) if f else item for item, f in zip(items, changes, strict=False))


def to_tuple(names: Iterable[str], required: bool, sample: Sample) -> tuple[Any, ...]:
    """Return some fields."""
    return tuple(
        sample[first_present(sample, choices)]
        if required or sample.keys() & choices.split(";")
        else None
        for choices in names
    )


def rename(new: Mapping[str, str], keep: bool, sample: Sample) -> Sample:
    """Rename fields, and drop every one of their old names."""
    old = {name for choices in new.values() for name in choices.split(";")}
    others = {name: value for name, value in sample.items() if keep and name not in old}
    return {**others, **{name: sample[first_present(sample, was)] for name, was in new.items()}}


def rename_keys(rules: Sequence[tuple[str, str]], keep_unselected: bool, sample: Sample) -> Sample:
    """Rename the one field that matches each rule."""
    found = {new: _only_match(sample, globs) for new, globs in rules}
    others = {k: v for k, v in sample.items() if keep_unselected and k not in found.values()}
    return {**others, **{new: sample[name] for new, name in found.items()}}


def extract_keys(globs: Iterable[str], ignore_missing: bool, sample: Sample) -> tuple[Any, ...]:
    """Return the one field that matches each glob."""
    wanted = (each for each in globs if not ignore_missing or _matches(sample, each))
    return tuple(sample[_only_match(sample, each)] for each in wanted)


def matches(name: str, globs: str) -> bool:
    """Say whether a field's name, with or without a dot before it, fits one of "a;b"."""
    spellings = (name.lower(), f".{name.lower()}")
    return any(fnmatchcase(text, glob.lower()) for glob in globs.split(";") for text in spellings)


def _matches(sample: Sample, globs: str) -> list[str]:
    return [name for name in sample if matches(name, globs)]


def _only_match(sample: Sample, globs: str) -> str:
    names = _matches(sample, globs)
    if len(names) > 1:
        raise ValueError(f"{globs!r} matches several fields: {names}")
    if not names:
        raise missing(sample, globs)
    return names[0]
