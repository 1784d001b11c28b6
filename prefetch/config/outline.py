"""Splitting a prototxt into fields, so that protobuf's parser sees only those that concern us.

Real model files are full of layers and enum values from forks that no one schema knows. Protobuf
can skip unknown names, but only all of them and in silence, and it cannot skip unknown values.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from prefetch import checks, limits
from prefetch.errors import ConfigError

_CLOSERS = {"{": "}", "<": ">"}
_QUOTES = ("'", '"')

_EQUIVALENTS = {
    "random_aspect_ratio_param": "random_resized_crop",
    "random_resize_param": "img_rand_resize_lower and _upper, or resize_shorter",
    "resize_param": "resize",
}


@dataclass
class Field:
    """A name with either a value, as it was written, or fields of its own."""

    name: str
    path: Path
    line: int
    value: str | None = None
    fields: list[Field] = field(default_factory=list)

    def all(self, *names: str) -> list[Field]:
        """Return the inner fields that have one of these names."""
        return [inner for inner in self.fields if inner.name in names]

    def word(self, name: str) -> str:
        """Return an inner field's value without its quotes; empty if it is absent."""
        for inner in self.all(name):
            if inner.value and inner.value.startswith(_QUOTES):
                with contextlib.suppress(text_format.ParseError):
                    return str(text_format.Tokenizer([inner.value]).ConsumeString())
            return inner.value or ""
        return ""

    def error(self, message: str) -> ConfigError:
        """Return an error that points at this field."""
        return ConfigError(f"{self.path}:{self.line}: {message}")


class _Scanner:
    def __init__(self, path: Path, text: str) -> None:
        self._path, self._line, self._deepest = path, 0, limits.NESTING.value
        self._tokens = text_format.Tokenizer(self._counted(text.split("\n")))

    def _counted(self, lines: Iterable[str]) -> Iterator[str]:
        # The tokenizer takes a line only when it needs one, so this is its current token's line.
        for self._line, line in enumerate(lines, 1):
            yield line

    def _unexpected(self, wanted: str) -> ConfigError:
        found = repr(self._tokens.token[:40]) if self._tokens.token else "the end of the file"
        return ConfigError(f"{self._path}:{self._line}: expected {wanted}, and found {found}")

    def _take(self) -> str:
        token = str(self._tokens.token)
        self._tokens.NextToken()
        return token

    def fields(self, closer: str, depth: int) -> list[Field]:
        if depth > self._deepest:
            raise ConfigError(
                f"{self._path}:{self._line}: nested more deeply than {limits.NESTING}"
            )
        tokens, fields = self._tokens, []
        while tokens.token != closer:
            if not tokens.token.isidentifier():
                raise self._unexpected("a field name" + (f" or {closer!r}" if closer else ""))
            line, name = self._line, self._take()
            if not tokens.TryConsume(":") and tokens.token not in ("{", "<", "["):
                raise self._unexpected(f"':' or '{{' after {name}")
            if tokens.TryConsume("["):
                while not tokens.TryConsume("]"):
                    fields.append(self._value(name, line, depth))
                    tokens.TryConsume(",")
            else:
                fields.append(self._value(name, line, depth))
            if tokens.token in (",", ";"):
                self._take()
        self._take()
        return fields

    def _value(self, name: str, line: int, depth: int) -> Field:
        token = self._tokens.token
        if token in _CLOSERS:
            return Field(
                name, self._path, line, None, self.fields(_CLOSERS[self._take()], depth + 1)
            )
        if not token or not (token[0].isalnum() or token[0] in "+-._'\""):
            raise self._unexpected(f"a value for {name}")
        words = [self._take()]
        while words[-1] == "-" or (
            token.startswith(_QUOTES) and self._tokens.token.startswith(_QUOTES)
        ):
            words.append(self._take())
        return Field(name, self._path, line, ("" if token == "-" else " ").join(words))


def read_outline(path: Path) -> Field:
    """Return a file as one field that holds its top-level fields."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(limits.CONFIG_BYTES.value + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from error
    if len(text) > limits.CONFIG_BYTES.value or "\0" in text:
        raise ConfigError(
            f"{path}: not a prototxt, which is UTF-8 text within {limits.CONFIG_BYTES}"
        )
    return Field("", path, 1, None, _Scanner(path, text).fields("", 0))


def parse_known(outer: Field, message_type: Any, names: Iterable[str] | None = None) -> Any:
    """Parse those of a field's fields that the message has. Inside them, nothing may be unknown."""
    descriptor = message_type.DESCRIPTOR
    pieces = [*_pieces(outer.all(*(names or descriptor.fields_by_name)), descriptor)]
    try:
        return text_format.Parse("\n".join(text for text, _ in pieces), message_type())
    except text_format.ParseError as error:
        culprit = pieces[min(error.GetLine() or 1, len(pieces)) - 1][1]
        detail = str(error).partition(" : ")[2].rpartition("': ")[2].replace("prefetch.", "")
        raise culprit.error(f"{culprit.name}: {detail}") from None


def _pieces(fields: list[Field], descriptor: Any) -> Iterator[tuple[str, Field]]:
    """Yield lines of text, each with the field that it came from."""
    for inner in fields:
        known = descriptor.fields_by_name.get(inner.name)
        if known is None:
            instead = _EQUIVALENTS.get(inner.name) or checks.nearest(
                inner.name, descriptor.fields_by_name
            )
            raise inner.error(
                f"{inner.name} is unknown or not supported; the nearest known field is {instead}"
            )
        if (inner.value is None) != (known.message_type is not None):
            raise inner.error(
                f"{inner.name} takes {'a value' if inner.value is None else 'a { block }'}"
            )
        if inner.value is None:
            yield f"{inner.name} {{", inner
            yield from _pieces(inner.fields, known.message_type)
            yield "}", inner
        else:
            # Python spells a choice as a string, so a prototxt may too.
            value = inner.value.strip("'\"").upper() if known.enum_type else inner.value
            yield f"{inner.name}: {value}", inner
