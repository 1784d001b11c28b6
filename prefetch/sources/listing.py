"""Lists of image files and their labels: Caffe's list files, and folders of classes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from prefetch.errors import SourceError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")

_ENTRY = re.compile(r"(.*\S)\s+([-+]?[0-9]{1,10})")


class Entry(NamedTuple):
    """An image's path below some root, and its label."""

    name: str
    label: int


def read_list(path: Path) -> list[Entry]:
    """Read lines of `name label`. Names may hold spaces; blank lines are passed over."""
    try:
        text = path.read_text("utf-8-sig", "surrogateescape")
    except OSError as error:
        raise SourceError(f"{path}: {error.strerror}") from error
    entries = []
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip():
            match = _ENTRY.fullmatch(line)
            if not match or "\0" in line or not -(2**31) <= int(match[2]) < 2**31:
                raise SourceError(
                    f"{path}:{number}: expected a file name and a whole-number label "
                    f"in UTF-8 text, not {line[:200]!r}"
                )
            entries.append(Entry(match[1], int(match[2])))
    if not entries:
        raise SourceError(f"{path}: it lists no images")
    return entries


def list_classes(root: Path) -> tuple[list[str], list[Entry]]:
    """Return the classes and images of a folder, labelled and ordered as torchvision does."""
    try:
        classes = sorted(p.name for p in root.iterdir() if p.is_dir() and not _is_hidden(p.name))
        entries = [
            Entry(name, label)
            for label, folder in enumerate(classes)
            for name in _images_below(root, folder)
        ]
    except OSError as error:
        raise SourceError(f"{error.filename}: {error.strerror}") from error
    if not entries:
        raise SourceError(
            f"{root}: expected a folder for each class with images in it, and found none"
        )
    return classes, entries


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _images_below(root: Path, folder: str) -> Iterator[str]:
    def fail(error: OSError) -> None:
        raise error

    found, seen = [], set()
    for place, folders, files in os.walk(root / folder, onerror=fail, followlinks=True):
        first_visit = (real := os.path.realpath(place)) not in seen  # links may form a loop
        seen.add(real)
        folders[:] = sorted(name for name in folders if first_visit and not _is_hidden(name))
        if first_visit:
            found.append((os.path.relpath(place, root), sorted(files)))
    for place, files in sorted(found):
        for name in files:
            if name.lower().endswith(IMAGE_SUFFIXES) and not _is_hidden(name):
                yield f"{place}/{name}"
