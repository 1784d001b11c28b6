"""WebDataset shards: tars in which neighbouring members with one key make a sample."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from prefetch.images.table import Images, Kind, Order
from prefetch.native.jit import Array
from prefetch.sources.formats import tar
from prefetch.sources.formats.plain import EXAMPLES
from prefetch.sources.formats.sharded import ShardedSource
from prefetch.sources.records import NO_LABEL, Records
from prefetch.sources.samples.decoding import INTEGER_SUFFIXES, NPY_MAGIC
from prefetch.sources.samples.fields import (
    image_name,
    image_of,
    is_numeric,
    label_name,
    pick,
    put_image,
)
from prefetch.sources.samples.steps import matches
from prefetch.sources.storage.files import Fetched
from prefetch.sources.storage.shards import Gap, Layout, Rows

_START, _END, _IMAGE, _IMAGE_SIZE, _LABEL = range(5)
_NOWHERE, _NO_LABEL = (0, 0), -(1 << 63)
_ROWS_AT_ONCE = 4096
_SKIPPED = re.compile(r"__[^/]*__(/|$)")

Fields = dict[str, tuple[int, int]]  # each member's offset and size
_Group = tuple[str, int, Fields, str]  # a sample's key, start, members, and any that it has twice


class WebDatasetSource(ShardedSource):
    """The table has each sample's image member and class, so a layer reads nothing else."""

    format = "WebDataset"
    accepts = (
        *ShardedSource.accepts, "image", "select_files", "rename_files",
        "stored_layout",
    )  # fmt: skip
    recognises = staticmethod(tar.is_tar)

    def layout(self) -> Layout:
        """A row is a sample's start and end, its image's offset and size, and its class."""
        options = self.options
        chosen = options.label if isinstance(options.label, str) else "cls"
        self._class = chosen if chosen.rpartition(".")[2] in INTEGER_SUFFIXES else ""
        self._image_among = functools.lru_cache(256)(functools.partial(_image_among, options.image))
        key = (options.image, self._class, options.select_files, options.rename_files)
        return Layout(
            5, tar.is_tar, self._scan, None if any(map(callable, key)) else ("tar 1", key)
        )

    def settle(self) -> None:
        """Use the class in the table if the first samples have one."""
        known, wanted = self.shards.known_table(), self.options.label
        self._has_classes = wanted in (None, self._class) and bool(
            np.any((known[:, _LABEL] != _NO_LABEL) & (known[:, _START] >= 0))
        )
        if self._has_classes:
            self.label_field = self._class
        else:
            self.label_field = (
                _label_among(list(self.first_samples(EXAMPLES))) if wanted is None else None
            )

    def blank_labels(self) -> Array | None:
        """Labels are classes; `Annotated` gives any other kind."""
        return np.empty(0, np.int64) if self._has_classes else None

    def read_labels(self, indices: Array | None = None) -> Array | None:
        """Take the classes from the table."""
        if not self._has_classes or self.shards.most_per_read:
            return super().read_labels(indices)
        table = self.shards.known_table()[slice(None) if indices is None else indices]
        is_missing = (table[:, _LABEL] == _NO_LABEL) | (table[:, _START] < 0)
        return np.where(is_missing, NO_LABEL, table[:, _LABEL])

    def records(self, rows: Rows) -> Records:
        """Read each image member."""
        table, layout = rows.table, self.options.stored_layout
        fetched, _ = self.shards.fetch(rows, table[:, _IMAGE], table[:, _IMAGE_SIZE])
        images = Images.of_files(fetched.data, fetched.spans)
        sizes = images.rows["size"].copy()
        for row in _take_arrays(images, fetched, self.pixel_order, layout).tolist():
            try:
                if sizes[row]:
                    image = fetched.piece(row).data
                else:
                    image = image_of(
                        self.sample(rows.part(slice(row, row + 1))), self.options.image
                    )
                put_image(images, row, image, self.pixel_order, layout)
            except (ValueError, LookupError) as error:
                images.fail(row, str(error))
        if not self._has_classes:
            return Records(images, None)
        for row in np.flatnonzero(table[:, _LABEL] == _NO_LABEL).tolist():
            images.fail(row, f"it has no member .{self._class} that holds a whole number")
        return Records(images, table[:, _LABEL].copy())

    def sample(self, row: Rows) -> dict[str, Any]:
        """Return each member's bytes, under its suffix."""
        start, end = row.table[0, :2].tolist()
        return self._parsed(self.piece(row, start, end - start))

    def read_metadata(self, indices: Array) -> list[Any]:
        """Return every member but the image."""
        found: dict[int, Any] = {}
        for run in self.runs(indices):
            rows = self.shards.rows(indices[run])
            for number, place in enumerate(run.tolist()):
                try:
                    found[place] = self._without_image(rows.part(slice(number, number + 1)))
                except ValueError as error:
                    raise self.record_error(int(indices[place]), str(error)) from None
        return [found[place] for place in range(len(indices))]

    def key(self, index: int) -> str:
        """Return the name that the sample's members share."""
        with contextlib.suppress(ValueError):
            return str(self._without_image(self.shards.rows(np.array([index])))["__key__"])
        return super().key(index)

    def _without_image(self, row: Rows) -> dict[str, Any]:
        start, end, image, size, _ = row.table[0].tolist()
        if not size:
            return self.sample(row)
        after = min(end, image + size)
        data = np.empty(end - start, np.uint8)  # the pages of the gap are never touched
        data[: image - start] = self.piece(row, start, image - start)
        data[after - start :] = self.piece(row, after, end - after)
        return self._parsed(data, image - start)

    def _parsed(self, data: Array, unread: int = -1) -> dict[str, Any]:
        for group in self._grouped(tar.members(data, is_whole=False)):
            if isinstance(group, Gap):
                raise ValueError(group.cause)
            key, _, fields, twice = group
            if twice:
                raise ValueError(f"the tar has its member {key}.{twice} twice")
            read = ((name, at, size) for name, (at, size) in fields.items() if at != unread)
            return {
                "__key__": key,
                **{name: data[at : at + size].tobytes() for name, at, size in read},
            }
        raise ValueError("its members are gone")

    def _scan(self, data: Array, _path: Path | None) -> Iterator[Array | Gap]:
        rows, view = [], data.data
        for group in self._grouped(tar.members(data)):
            if not isinstance(group, Gap):
                rows.append(self._row(view, *group[1:]))
            if isinstance(group, Gap) or len(rows) == _ROWS_AT_ONCE:
                yield np.array(rows, np.int64).reshape(-1, 5)
                rows = []
            if isinstance(group, Gap):
                yield group
        yield np.array(rows, np.int64).reshape(-1, 5)

    def _row(self, data: memoryview, start: int, fields: Fields, twice: str) -> tuple[int, ...]:
        at, size = fields.get(self._class, _NOWHERE)
        try:
            label = int(data[at : at + size].tobytes()) if 0 < size < 19 else _NO_LABEL
        except ValueError:
            label = _NO_LABEL
        image = _NOWHERE if twice else fields.get(self._image_among(tuple(fields)), _NOWHERE)
        at, size = max(fields.values())
        return start, at + (size + tar.BLOCK - 1 & -tar.BLOCK), *image, label

    def _grouped(self, runs: Iterable[list[tar.Member] | Gap]) -> Iterator[_Group | Gap]:
        current, start, fields, twice = "", 0, Fields(), ""
        has_hooks = self.options.rename_files or self.options.select_files
        for run in runs:
            if isinstance(run, Gap):  # the sample before it may lack members, and is lost too
                yield run
                current, fields = "", {}
                continue
            for name, header, at, size in self._chosen(run) if has_hooks else run:
                base = name.rfind("/") + 1
                dot = name.find(".", base)
                if dot <= base or (name[0] == "_" and _SKIPPED.match(name)):  # hidden files too
                    continue
                key, field = name[:dot], name[dot + 1 :].lower()
                if key != current:
                    if fields:
                        yield current, start, fields, twice
                    current, start, fields, twice = key, header, {}, ""
                elif field in fields:
                    twice = field
                fields[field] = at, size
        if fields:
            yield current, start, fields, twice

    def _chosen(self, run: list[tar.Member]) -> Iterator[tar.Member]:
        rename, select = self.options.rename_files, self.options.select_files
        for name, header, at, size in run:
            if isinstance(rename, Mapping):
                old = next((old for old in rename if name.endswith(old)), None)
                name = name if old is None else name.removesuffix(old) + rename[old]
            elif rename:
                name = rename(name)
            if not select or (matches(name, select) if isinstance(select, str) else select(name)):
                yield name, header, at, size


def _take_arrays(images: Images, fetched: Fetched, order: Order, layout: str | None) -> Array:
    """Describe all `.npy` members that are like the first. Return the rows that are left."""
    starts, sizes = fetched.spans[:, 0], images.rows["size"].copy()
    is_left = sizes == 0
    is_left[~is_left] = fetched.data[starts[~is_left]] == NPY_MAGIC[0]
    first, model = int(np.argmax(is_left & (sizes > 0))), Images.blank(1)
    if is_left[first]:
        with contextlib.suppress(ValueError):
            put_image(model, 0, fetched.piece(first).data, order, layout)
    header = int(model.rows["address"][0] - images.rows["address"][first])
    if model.rows["kind"][0] < Kind.ENCODED and 0 < header < min(
        sizes[first], 1024
    ):  # not converted
        alike = np.flatnonzero(is_left & (sizes == sizes[first]))
        headers = np.lib.stride_tricks.sliding_window_view(fetched.data, header)[starts[alike]]
        alike = alike[(headers == fetched.piece(first)[:header]).all(1)]
        addresses = images.rows["address"][alike] + header
        images.rows[alike] = model.rows[0]
        images.rows["address"][alike], is_left[alike] = addresses, False
    return np.flatnonzero(is_left)


def _image_among(choice: Any, names: tuple[str, ...]) -> str:
    """Return the member that can be read as it is; nothing if the whole sample is needed."""
    chosen = (name for name in str(choice).split(";") if name in names)
    name = (image_name(names) if choice is None else next(chosen, None)) or ""
    return "" if name.endswith((".gz", "pkl", "pickle", "pyd", "mp", "msg")) else name


def _label_among(samples: list[Any]) -> str | None:
    """Look among the members, and then inside a JSON one."""
    if (name := label_name(samples)) is not None:
        return str(name)
    with contextlib.suppress(ValueError):
        inner = [found for sample in samples if isinstance(found := pick(sample, "json"), dict)]
        if (name := label_name(inner)) is not None and is_numeric(pick(inner[0], name)):
            return f"json.{name}"
    return None
