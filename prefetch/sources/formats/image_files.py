"""Images that are each a file: class folders, and list files."""

from __future__ import annotations

import errno
import logging
import os
from pathlib import Path

import numpy as np

from prefetch import derived, limits
from prefetch.errors import SourceError
from prefetch.images.table import Images
from prefetch.native.jit import Array
from prefetch.sources.base import Source
from prefetch.sources.formats.listing import (
    Listing,
    class_names,
    list_classes,
    list_images,
    read_list,
)
from prefetch.sources.options import Options
from prefetch.sources.paths import split_of
from prefetch.sources.records import Records
from prefetch.sources.storage.files import CHANGED, PIECE, TOO_LARGE, Paths

log = logging.getLogger("prefetch")

# Other faults may pass, and must not decide which records fail.
_FAULTS_OF_ONE_FILE = (
    errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG,
)  # fmt: skip


def open_folder(folder: Path, name: str, options: Options) -> Source:
    """Open a folder of classes; with `label=False` or a function, any folder of images."""
    unlabelled = options.label is False or callable(options.label)
    listing = (
        list_images(folder)
        if unlabelled
        else list_classes(folder, options.classes or _training_classes(folder, name))
    )
    return ImageFiles(name, "image folder", f"{folder.absolute()}/", listing)


def _training_classes(folder: Path, name: str) -> list[str] | None:
    """Return the classes of the training split, if this split of the same dataset lacks some."""
    train = folder.parent / "train"
    if split_of(folder.name) not in ("val", "test") or not train.is_dir():
        return None
    ours, theirs = class_names(folder), class_names(train)
    if not set(ours) < set(theirs):
        return None
    if Path(name).expanduser() != folder:  # the whole dataset was named
        return theirs
    log.warning("%s lacks classes of %s, so their labels differ: pass classes=", name, train)
    return None


def open_list(file: Path, name: str, options: Options) -> Source:
    """Open a list file, whose names are relative to `root`, or else to the list's own folder."""
    listing = read_list(file, labelled=not (options.label is False or callable(options.label)))
    first, prefixes = listing.names[0], [f"{file.parent}/", ""]
    if options.root is not None:  # Caffe glues it to each name, so it may also be the start of one
        root = os.path.expanduser(options.root)  # noqa: PTH111
        prefixes = [f"{root}/" if root and Path(root).is_dir() else root]
    elif first.startswith("/"):
        prefixes = [""]
    some = listing.names[:: len(listing.names) // 32 + 1]
    prefix = next((p for p in prefixes if any(os.path.exists(p + each) for each in some)), None)  # noqa: PTH110
    if prefix is None:
        raise SourceError(
            f"{name}: the images that it lists are not there, as {prefixes[0] + first!r} shows: "
            "say where they are with root="
        )
    prefix = prefix if (prefix + first).startswith("/") else f"{Path.cwd()}/{prefix}"
    return ImageFiles(
        name,
        "list file",
        prefix,
        listing._replace(classes=options.classes),
    )


class ImageFiles(Source):
    """Each file is read whole, when its record is."""

    def __init__(self, name: str, kind: str, prefix: str, listing: Listing) -> None:
        self.name, self.format, self.classes, self._prefix = name, kind, listing.classes, prefix
        self._paths, self._labels = Paths(listing.names, prefix), listing.labels
        self.fingerprint = derived.fingerprint(prefix, derived.digest(self._paths.text))
        if self._labels is None:
            self.label_field = None

    def __len__(self) -> int:
        return len(self._paths)

    def key(self, index: int) -> str:
        """Return the file's path below the root."""
        return self._paths[index]

    def read(self, indices: Array) -> Records:
        """Read the files."""
        pieces = np.zeros(len(indices), PIECE)
        pieces["path"], pieces["size"] = indices, -1
        fetched = self._paths.read(pieces, limits.RECORD_BYTES.value)
        images = Images.of_files(fetched.data, fetched.spans)
        for row in np.flatnonzero(pieces["fault"]).tolist() if fetched.faults else ():
            fault, path = int(pieces["fault"][row]), self._prefix + self.key(indices[row])
            if fault == TOO_LARGE:
                images.fail(row, f"the file is over {limits.RECORD_BYTES}")
            elif fault == CHANGED:
                raise SourceError(f"{path}: it changed while it was being read")
            elif fault in _FAULTS_OF_ONE_FILE and Path(f"{self._prefix}x").parent.exists():
                images.fail(row, f"{path}: {os.strerror(fault)}")
            else:
                raise SourceError(f"{path}: {os.strerror(fault)}")
        return Records(images, self.read_labels(indices))

    def read_labels(self, indices: Array | None = None) -> Array | None:
        """Look the labels up."""
        if self._labels is None:
            return None
        return self._labels.copy() if indices is None else self._labels[indices]

    def blank_labels(self) -> Array | None:
        """Return no labels, in their form."""
        return self.read_labels(np.empty(0, np.int64))
