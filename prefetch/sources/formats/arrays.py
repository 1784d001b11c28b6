"""Pixels that are the rows of an array: in memory, or in a `.npy` or `.npz` file."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from prefetch import derived, machine
from prefetch.errors import ConfigError, SourceError
from prefetch.images.table import Images, Order
from prefetch.native.jit import Array, address_of, brief_kernel
from prefetch.sources.base import Source
from prefetch.sources.options import Options
from prefetch.sources.paths import split_of, with_split
from prefetch.sources.records import Records
from prefetch.sources.samples.decoding import read_npy
from prefetch.sources.samples.fields import Form, as_pixels, image_name, label_name, layout_of
from prefetch.sources.samples.steps import missing
from prefetch.sources.storage.files import WORTH_ADVISING
from prefetch.sources.storage.mapped import MappedFile

ACCEPTS = ("image", "stored_layout")


class ArraySource(Source):
    """Columns of equal length. Bytes and float32 are used in place; other types become float32.

    A column is an array, or anything with a `shape` that gives arrays for record numbers.
    """

    format = "arrays"

    def __init__(
        self,
        name: str,
        columns: Mapping[str, Any],
        options: Options,
        *,
        order: Order | None = None,
        keep_axes: bool = False,
        files: Sequence[MappedFile] = (),
    ) -> None:
        self.name, self.pixel_order = name, options.order_or_rgb if order is None else order
        self._files = files
        image = options.image or image_name(columns) or next(iter(columns))
        label = label_name([{key: 0 for key in columns if key != image}])
        label = options.label if isinstance(options.label, str) else label
        for wanted in (image, *([label] if label else []), *options.fields):
            if wanted not in columns:
                raise ConfigError(f"{name}: {missing(columns, wanted)}")
        self._pixels, self._labels = columns[str(image)], columns.get(str(label))
        self._fields = {key: columns[key] for key in options.fields}
        self._others = {k: v for k, v in columns.items() if k not in (image, *options.fields)}
        self.field_forms = {key: Form.of_column(column) for key, column in self._fields.items()}
        self.label_field = str(label) if label else None
        self.image_field = "image"
        self._axes = _axes(name, self._pixels, options.stored_layout)
        for key, column in (
            *self._fields.items(),
            *([(label, columns[str(label)])] if label else []),
        ):
            if column.shape[:1] != self._pixels.shape[:1]:
                raise SourceError(
                    f"{name}: it has {len(self):,} images, but its {key} is {column.shape}"
                )
        if self._labels is not None and self._labels.dtype.kind not in "buif":
            self._labels = None  # names, which `classes=` can number
        rank = len(self._pixels.shape) - 1
        if rank not in (2, 3) or (keep_axes and rank == 2):
            self.sample_shape = self._pixels.shape[1:]
        in_place = (
            isinstance(self._pixels, np.ndarray)
            and as_pixels(self._pixels[:0]).dtype == self._pixels.dtype
        )
        self._first = self._described(self._pixels) if in_place and rank <= 3 else None

    def __len__(self) -> int:
        return int(self._pixels.shape[0])

    def read(self, indices: Array) -> Records:
        """Point at the rows."""
        for file in self._files:
            file.check()
        images, pixels, first = Images.blank(len(indices)), self._pixels, self._first
        rows = np.ascontiguousarray(indices, np.int64)
        if first is None:
            pixels, rows = np.ascontiguousarray(as_pixels(pixels[rows])), np.arange(len(rows))
            first = self._described(pixels)
        images.owners.append(pixels)
        if not _point_at_rows(first, pixels.strides[0], len(pixels), rows, images.rows):
            raise IndexError(f"{self.name}: record numbers must lie in 0..{len(self) - 1}")
        if pixels.flags.c_contiguous and pixels.strides[0] >= WORTH_ADVISING:
            for file in self._files:
                if np.may_share_memory(pixels, file.data):
                    starts = images.rows["address"] - address_of(file.data)
                    file.expect(np.stack([starts, starts + pixels.strides[0]], axis=1))
        fields = {k: v[indices].astype(self.field_forms[k].dtype) for k, v in self._fields.items()}
        return Records(images, self.read_labels(indices), fields)

    def read_labels(self, indices: Array | None = None) -> Array | None:
        """Look the labels up."""
        if self._labels is None:
            return None
        return np.asarray(self._labels[np.arange(len(self)) if indices is None else indices])

    def blank_labels(self) -> Array | None:
        """Return no labels, in their form."""
        return self.read_labels(np.empty(0, np.int64))

    def read_sample(self, index: int) -> Any:
        """Return the image and label, and the row of every other column."""
        return {**self.read_metadata(np.array([index]))[0], **super().read_sample(index)}

    def read_metadata(self, indices: Array) -> list[Any]:
        """Return the label, and the row of every other column."""
        every = {**self._others, **self._fields}.items()
        parts = {k: v[indices] for k, v in every if v.shape[:1] == self._pixels.shape[:1]}
        rows = {k: list(v) if v.ndim > 1 else v.tolist() for k, v in parts.items()}
        known = super().read_metadata(indices)
        return [{**{k: v[row] for k, v in rows.items()}, **own} for row, own in enumerate(known)]

    def identity(self) -> object:
        """Return a digest of three records, as numbers make poor keys."""
        return derived.digest(self._pixels[np.array([0, len(self) // 2, len(self) - 1])])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_files": (), "_first": None, "_in_place": self._first is not None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if vars(self).pop("_in_place"):  # the arrays have new addresses
            self._first = self._described(self._pixels)

    def _described(self, pixels: Array) -> Array:
        """Return a table of one row, for the first of some pixels."""
        first = Images.blank(1)
        if len(pixels):
            sample = pixels[:1].transpose(0, *self._axes)[0] if pixels.ndim == 4 else pixels[:1]
            planes = sample if sample.ndim == 3 else sample.reshape(1, 1, -1)
            first.put_pixels(0, planes, self.pixel_order)
            first.rows["address"] = address_of(pixels)
        return first.rows


def _axes(name: str, pixels: Any, layout: str | None) -> tuple[int, ...]:
    shape = tuple(pixels.shape)
    if not shape or pixels.dtype.kind not in "buif" or not math.prod(shape[1:]):
        raise SourceError(f"{name}: expected rows of numbers, not {pixels.dtype} of shape {shape}")
    if len(shape) == 4 and not (layout := layout or layout_of(shape[1:])):
        raise ConfigError(
            f'{name}: which axis of {shape} has the channels? Pass stored_layout="HWC" or "CHW"'
        )
    return (3, 1, 2) if layout == "HWC" else (1, 2, 3)


@brief_kernel
def _point_at_rows(first: Array, stride: int, length: int, indices: Array, images: Array) -> bool:
    for i in range(len(indices)):
        if not 0 <= indices[i] < length:
            return False
        images[i] = first[0]
        images[i].address += indices[i] * stride
    return True


def from_memory(given: Any, options: Options) -> Source:
    """Open an array, an (images, labels) pair, or a dict of columns."""
    if not isinstance(given, Mapping):
        parts = given if isinstance(given, tuple) else (given,)
        if not 1 <= len(parts) <= 2:
            raise ConfigError("arrays come as (images, labels); put any more in a dict")
        given = dict(zip(("image", "label"), parts, strict=False))
    files: list[MappedFile] = []
    columns = {
        name: _mapped(Path(value), files) if isinstance(value, str | Path) else _even(name, value)
        for name, value in given.items()
    }
    return ArraySource("arrays", columns, options, files=files)


def _even(name: str, values: Any) -> Array:
    try:
        return np.asarray(values)
    except ValueError:
        raise ConfigError(f"the rows of {name} differ in shape: pass a list of samples") from None


def _mapped(path: Path, files: list[MappedFile]) -> Array:
    files.append(MappedFile(path, str(path)))
    try:
        return read_npy(files[-1].data.data)
    except ValueError as error:
        raise SourceError(f"{path}: not a whole .npy file of numbers: {error}") from None


def open_numpy(file: Path, name: str, options: Options) -> Source:
    """Map a `.npy` file, or load a `.npz`. Its `x_train` and `y_train` count as a split."""
    with file.open("rb") as stream:
        is_archive = stream.read(2) == b"PK"
    if not is_archive:
        files: list[MappedFile] = []
        return ArraySource(name, {"image": _mapped(file, files)}, options, files=files)
    try:
        with np.load(file) as archive:
            if (
                sum(member.file_size for member in archive.zip.infolist())
                > machine.available_memory()
            ):
                raise SourceError(f"{name}: it does not fit in memory: save it as .npy files")
            columns = {
                "_".join(word for word in key.split("_") if not split_of(word)): archive[key]
                for key in with_split(name, archive.files, options)
            }
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise SourceError(f"{name}: not a whole .npz file of numbers: {error}") from None
    if not columns:
        raise SourceError(f"{name}: it holds no arrays")
    return ArraySource(name, columns, options)
