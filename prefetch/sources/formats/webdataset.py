"""WebDataset shards: tars in which neighbouring members with one key make a sample."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from prefetch import derived
from prefetch.images.table import Images
from prefetch.native.jit import Array
from prefetch.sources.formats import tar
from prefetch.sources.formats.plain import EXAMPLES
from prefetch.sources.formats.sharded import ShardedSource
from prefetch.sources.records import Records
from prefetch.sources.samples.decoding import INTEGER_SUFFIXES
from prefetch.sources.samples.fields import image_name, image_of, label_name, pick, put_image
from prefetch.sources.samples.steps import matches
from prefetch.sources.storage.shards import Layout, Rows

_START, _END, _IMAGE, _IMAGE_SIZE, _LABEL = range(5)
_UNUSUAL, _NO_LABEL = 0, -(1 << 63)  # in place of an image's offset, and of a label
_SKIPPED = re.compile(r"__[^/]*__(/|$)")

Fields = dict[str, tuple[int, int]]  # each member's offset and size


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
        known, wanted = self.shards.known_rows.table, self.options.label
        self._has_classes = wanted in (None, self._class) and bool(
            np.any(known[:, _LABEL] != _NO_LABEL)
        )
        if self._has_classes:
            self.label_field = self._class
        else:
            self.label_field = (
                _label_among(list(self.first_samples(EXAMPLES))) if wanted is None else None
            )
        if self.fingerprint:
            facts = self.options.stored_order, self.options.stored_layout
            self.fingerprint = (
                None
                if callable(self.options.image)
                else derived.fingerprint(self.fingerprint, facts)
            )

    def blank_labels(self) -> Array | None:
        """Labels are classes; `Annotated` gives any other kind."""
        return np.empty(0, np.int64) if self._has_classes else None

    def read_labels(self, indices: Array | None = None) -> Array | None:
        """Take the classes from the table."""
        if not self._has_classes or self.shards.most_per_read:
            return super().read_labels(indices)
        return self.shards.known_rows.table[slice(None) if indices is None else indices, _LABEL]

    def records(self, rows: Rows) -> Records:
        """Read each image member."""
        table, layout = rows.table, self.options.stored_layout
        fetched, _ = self.shards.fetch(rows, table[:, _IMAGE], table[:, _IMAGE_SIZE])
        images = Images.of_files(fetched.data, fetched.spans)
        sizes = images.rows["size"].copy()
        by_hand = sizes == 0
        by_hand[~by_hand] = fetched.data[fetched.spans[~by_hand, 0]] == 0x93  # a .npy file
        for row in np.flatnonzero(by_hand).tolist():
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
        for key, _, fields, twice in self._grouped(tar.members(data, is_whole=False)):
            if twice:
                raise ValueError(f"the tar has its member {key}.{twice} twice")
            read = ((name, at, size) for name, (at, size) in fields.items() if at != unread)
            return {
                "__key__": key,
                **{name: data[at : at + size].tobytes() for name, at, size in read},
            }
        raise ValueError("its members are gone")

    def _scan(self, data: Array, _path: Path | None) -> Iterator[Array]:
        rows, view, label_name = [], data.data, self._class
        try:
            for _, start, fields, twice in self._grouped(tar.members(data)):
                at, size = fields.get(label_name, (0, 0))
                try:
                    label = int(view[at : at + size].tobytes()) if 0 < size < 19 else _NO_LABEL
                except ValueError:
                    label = _NO_LABEL
                image = (
                    (_UNUSUAL, 0)
                    if twice
                    else fields.get(self._image_among(tuple(fields)), (_UNUSUAL, 0))
                )
                at, size = max(fields.values())
                rows.append((start, at + (size + tar.BLOCK - 1 & -tar.BLOCK), *image, label))
                if len(rows) == 4096:
                    yield np.array(rows)
                    rows = []
        except ValueError:
            yield np.array(rows, np.int64).reshape(-1, 5)
            raise
        yield np.array(rows, np.int64).reshape(-1, 5)

    def _grouped(self, runs: Iterable[list[tar.Member]]) -> Iterator[tuple[str, int, Fields, str]]:
        """Yield each sample's key, start and members, and the name of any that it has twice."""
        current, start, fields, twice = "", 0, Fields(), ""
        has_hooks = self.options.rename_files or self.options.select_files
        for run in runs:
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


def _image_among(choice: Any, names: tuple[str, ...]) -> str:
    """Return the member that can be read as it is; nothing if the whole sample is needed."""
    chosen = (name for name in str(choice).split(";") if name in names)
    name = (image_name(names) if choice is None else next(chosen, None)) or ""
    return "" if name.endswith((".gz", "pkl", "pickle", "pyd", "mp", "msg")) else name


def _label_among(samples: list[Any]) -> str | None:
    """Look among the members, and then inside a JSON one."""
    inner = []
    with contextlib.suppress(ValueError):
        inner = [found for sample in samples if isinstance(found := pick(sample, "json"), dict)]
    for prefix, candidates in (("", samples), ("json.", inner)):
        if (name := label_name(candidates)) is not None:
            with contextlib.suppress(ValueError):
                if np.asarray(pick(samples[0], f"{prefix}{name}")).dtype.kind in "iuf":
                    return f"{prefix}{name}"
    return None
