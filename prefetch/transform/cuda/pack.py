"""Laying out one slice's upload: its `SAMPLE` table, filter weights and windows, in one buffer."""

from __future__ import annotations

import numpy as np

from prefetch.images.table import Kind
from prefetch.native.jit import Array, Row, inlined, kernel, signed, view
from prefetch.native.scratch import aligned
from prefetch.transform.filters import (
    Axis,
    Filter,
    axes_of,
    needed_range,
    rows_go_first,
    tap_count,
    taps_room,
    weigh_taps,
)

# transform.cu explains these fields, and must agree with them.
_TAPS = ("spans", "weights", "stride")
SAMPLE = np.dtype(
    [
        *((name, "i8") for name in ("target", "source", "plane_stride", "row_stride")),
        *((f"{axis}_{name}", "i8") for axis in ("down", "across") for name in _TAPS),
        *((name, "i4") for name in ("channels", "height", "width", "top", "left")),
        *((name, "i4") for name in ("kept_height", "kept_width", "mean_top", "mean_left")),
        *((name, "i4") for name in ("flip", "reverse", "floats", "rows_first", "unused")),
    ],
    align=True,
)
_SAMPLE_BYTES = SAMPLE.itemsize


@inlined
def _taps_size(axis: Axis) -> int:
    return taps_room(axis) if axis.filter != Filter.NONE else 0


@inlined
def _window_size(image: Row, down: Axis, across: Axis) -> int:
    if image.on_device or not (down.kept and across.kept):
        return 0
    values = signed(image.channels) * needed_range(down)[1] * needed_range(across)[1]
    return aligned(values * (4 if image.kind == Kind.FLOATS else 1))


@kernel
def measure_upload(images: Array, plans: Array) -> tuple[int, int]:
    """Return the bytes of a slice's upload, and the pixels of its largest output."""
    size, pixels = aligned(len(images) * _SAMPLE_BYTES), 0
    for i in range(len(images)):
        if images[i].kind != Kind.BROKEN:
            down, across = axes_of(plans[i])
            size += _taps_size(down) + _taps_size(across) + _window_size(images[i], down, across)
            pixels = max(pixels, signed(plans[i].height) * plans[i].width)
    return size, pixels


@inlined
def _pack_taps(axis: Axis, host: int, device: int) -> tuple[int, int, int]:
    if axis.filter == Filter.NONE:
        return 0, 0, 0
    taps, spans = tap_count(axis), view(host, 2 * axis.kept, np.int32)
    weigh_taps(axis, spans, view(host + 8 * axis.kept, axis.kept * taps, np.int16))
    return device, device + 8 * axis.kept, taps


@kernel
def pack_tables(
    images: Array, plans: Array, host: int, device: int, samples: Array, copies: Array
) -> int:
    """Write the weights and the `samples`, as they will be read once `host` is copied to `device`.

    `copies` gets the plans that copy each window to its place; rows with nothing to copy are
    marked broken. Returns a bit for each kind of image that there is to copy.
    """
    at, kinds = aligned(len(images) * _SAMPLE_BYTES), 0
    for i in range(len(images)):
        image, plan, s, copy = images[i], plans[i], samples[i], copies[i]
        s.target = plan.target if image.kind != Kind.BROKEN else 0
        if not s.target:
            continue
        down, across = axes_of(plan)
        (top, rows), (left, columns) = needed_range(down), needed_range(across)
        s.channels, s.height, s.width = plan.channels, plan.height, plan.width
        s.top, s.left = plan.top - down.first, plan.left - across.first
        s.kept_height, s.kept_width = down.kept, across.kept
        s.mean_top, s.mean_left, s.flip, s.reverse = (
            plan.mean_top,
            plan.mean_left,
            plan.flip,
            plan.reverse,
        )
        s.floats, s.rows_first = image.kind == Kind.FLOATS, rows_go_first(down, across)
        s.down_spans, s.down_weights, s.down_stride = _pack_taps(down, host + at, device + at)
        at += _taps_size(down)
        s.across_spans, s.across_weights, s.across_stride = _pack_taps(
            across, host + at, device + at
        )
        at += _taps_size(across)
        size = _window_size(image, down, across)
        if size:
            s.source, s.plane_stride, s.row_stride = device + at, rows * columns, columns
            copy.target, copy.channels = host + at, image.channels
            copy.top, copy.left, copy.height, copy.width = top, left, rows, columns
            at, kinds = at + size, kinds | 1 << image.kind
        else:
            s.plane_stride, s.row_stride = image.channel_stride, image.row_stride
            s.source = image.address + (top - image.top) * image.row_stride + left - image.left
            image.kind = Kind.BROKEN.value
    return kinds
