"""Lists of image files and their labels: list files, and folders of classes."""

from __future__ import annotations

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from prefetch.errors import ConfigError, SourceError
from prefetch.native.jit import Array
from prefetch.progress import progress_bar
from prefetch.sources.samples.decoding import IMAGE_SUFFIXES

log = logging.getLogger("prefetch")

_ENTRY = re.compile(r"(.*\S)\s+([-+]?[0-9]{1,10})")


class Listing(NamedTuple):
    """Images' paths below some root, and their labels."""

    names: list[str]
    labels: Array | None
    classes: Sequence[str] | None = None


def read_list(path: Path, labelled: bool = True) -> Listing:
    """Read lines of `name label`, or MXNet's of `id labels... name`. Names may hold spaces."""
    names, labels = [], list[Sequence[float]]()
    for number, line in text_lines(path):
        match = _ENTRY.fullmatch(line)
        if "\0" in line:
            raise _bad_line(path, number, line)
        if match and -(2**31) <= int(match[2]) < 2**31:
            names.append(match[1])
            labels.append([int(match[2])])
        elif path.suffix == ".lst" and (numbers := _mxnet_labels(line)):
            names.append(line.rpartition("\t")[2].strip())
            labels.append(numbers)
        elif labelled:
            raise _bad_line(path, number, line)
        else:
            names.append(line)
    if not names:
        raise SourceError(f"{path}: it lists no images")
    if not labelled:
        return Listing(names, None)
    width = max(map(len, labels))
    table = np.array(
        [[*row, *[-1] * (width - len(row))] for row in labels] if width > 1 else labels
    )
    is_whole = width == 1 and not np.any(table % 1)
    return Listing(
        names, (table if width > 1 else table[:, 0]).astype(np.int64 if is_whole else np.float32)
    )


def text_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each line that is not blank."""
    try:
        text = path.read_text("utf-8-sig", "surrogateescape")
    except OSError as error:
        raise SourceError(f"{path}: {error.strerror}") from error
    return ((n, line) for n, line in enumerate(map(str.strip, text.split("\n")), 1) if line)


def _mxnet_labels(line: str) -> list[float] | None:
    try:
        return [float(word) for word in line.split("\t")[:-1]][1:]
    except ValueError:
        return None


def _bad_line(path: Path, number: int, line: str) -> SourceError:
    return SourceError(
        f"{path}:{number}: expected a file name and a whole-number label in UTF-8 text, "
        f"not {line[:200]!r} (for a list without labels, pass label=False)"
    )


def list_classes(root: Path, classes: Sequence[str] | None = None) -> Listing:
    """Return the images of a folder, labelled and ordered as torchvision does."""
    passed_over = Counter[str]()
    folders, loose = _entries(str(root), passed_over)
    passed_over["images outside any class"] = len(loose)
    numbers = {name: number for number, name in enumerate(classes or folders)}
    if strangers := [name for name in folders if name not in numbers]:
        raise ConfigError(f"{root} has classes that classes= lacks: {', '.join(strangers[:5])}")
    names, counts = list[str](), []
    with progress_bar(len(folders), unit=" classes", title="Listing") as bar:
        for folder in folders:
            found = _images_below(root, folder, passed_over)
            names += found
            counts.append(len(found))
            bar.update()
    if not names:
        flat = f", only {len(loose):,} without a label: pass label=False, or a list file"
        flat = flat if loose else ""
        raise SourceError(f"{root}: there are no images in class folders here{flat}")
    passed_over["classes without an image, which keep their labels"] = counts.count(0)
    _report(root, passed_over)
    return Listing(names, np.repeat([numbers[name] for name in folders], counts), list(numbers))


def list_images(root: Path) -> Listing:
    """Return every image below a folder, with no labels."""
    passed_over = Counter[str]()
    names = [name.removeprefix("./") for name in _images_below(root, ".", passed_over)]
    if not names:
        raise SourceError(f"{root}: there are no images here")
    _report(root, passed_over)
    return Listing(names, None)


def class_names(root: Path) -> list[str]:
    """Return the names of a folder's classes."""
    return _entries(str(root), Counter())[0]


def holds_images(folder: Path) -> bool:
    """Say whether there are images in a folder itself."""
    with os.scandir(folder) as entries:
        return any(entry.name.lower().endswith(IMAGE_SUFFIXES) for entry in entries)


def is_hidden(name: str) -> bool:
    """Say whether a name is one that systems and editors leave behind."""
    return name.startswith(".") or name == "__MACOSX"


def _entries(place: str, passed_over: Counter[str]) -> tuple[list[str], list[str]]:
    """Return the names of the folders and of the images. `is_dir` asks the disk if it must."""
    folders, images = [], []
    with os.scandir(place) as entries:
        for entry in entries:
            if is_hidden(entry.name):
                passed_over["hidden"] += 1
            elif entry.is_dir():
                folders.append(entry.name)
            elif entry.name.lower().endswith(IMAGE_SUFFIXES):
                images.append(entry.name)
            else:
                passed_over["without an image's suffix"] += 1
    return sorted(folders), sorted(images)


def _images_below(root: Path, folder: str, passed_over: Counter[str]) -> list[str]:
    found, seen, waiting = [], set(), [folder]
    while waiting:
        place = waiting.pop()
        status = (root / place).stat()
        if (
            identity := (status.st_dev, status.st_ino or place)
        ) not in seen:  # links may form a loop
            seen.add(identity)
            folders, images = _entries(f"{root}/{place}", passed_over)
            found.append((place, images))
            waiting += [f"{place}/{name}" for name in reversed(folders)]
    return [f"{place}/{name}" for place, images in sorted(found) for name in images]


def _report(root: Path, passed_over: Counter[str]) -> None:
    if counts := ", ".join(f"{count:,} {what}" for what, count in (+passed_over).items()):
        log.warning("%s: passed over %s", root, counts)
