"""Handing prepared JPEGs to libjpeg-turbo."""

from __future__ import annotations

import re
from itertools import islice

import numpy as np
import simplejpeg

from prefetch.images import other_formats
from prefetch.images.jpeg.cut import Workspace
from prefetch.images.jpeg.header import FIRST_RESTART, START_OF_IMAGE
from prefetch.images.jpeg.index import ADDITION, SeekIndex
from prefetch.images.jpeg.prepare import JOB, prepare_jpegs
from prefetch.images.jpeg.scan import FEW_STRAY_BYTES, Verdict
from prefetch.images.table import Images, Kind, Order
from prefetch.native.jit import Array, brief_kernel, start_of
from prefetch.native.scratch import Scratch, aligned

CAUSES = {
    Verdict.CUT_SHORT.value: "truncated JPEG: its data ends before the picture does",
    Verdict.DAMAGED.value: "damaged or truncated JPEG: its codes do not add up to the picture",
}
_UNTIDY = Verdict.UNTIDY.value
_STRAY_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0x(\w\w)")
_MOST_REPAIRS = 32


class JpegDecoder:
    """One thread's decoder. The pixels of one call last until the next."""

    def __init__(self, index: SeekIndex | None) -> None:
        self._index = index
        self._work = Workspace.blank()
        self._files, self._pixels = Scratch(), Scratch()

    def prepare(self, images: Images, windows: Array, records: Array) -> tuple[Array, Array]:
        """Check and index each JPEG, and cut out its window. Return the `JOB`s and their arena."""
        jobs, additions = np.zeros(len(records), JOB), np.zeros(len(records), ADDITION)
        additions["record"] = records
        descriptor = self._index.descriptor if self._index else -1
        arguments = (images.rows, windows, descriptor, self._work, additions, jobs)
        arena = self._files.run(lambda arena: prepare_jpegs(*arguments, arena))
        if self._index and (added := sum(additions["size"].tolist())):
            self._index.add(additions, added)
        return jobs, arena

    def decode(self, images: Images, windows: Array, records: Array) -> None:
        """Replace each JPEG row by pixels that cover its window, in BGR or grey, as stored."""
        jobs, files = self.prepare(images, windows, records)
        starts = np.zeros(len(jobs), np.int64)
        pixels = self._pixels.run(lambda arena: _place(jobs, windows, images.rows, starts, arena))
        images.owners.append(pixels)
        # This loop is most of the time under the GIL, and memoryviews are cheaper than arrays.
        data, out = files.data, pixels.data
        for job, at in zip(jobs.tolist(), starts.tolist(), strict=True):
            row, start, end, _, _, height, width, shrink, channels, verdict, walked = job
            if row < 0:
                continue
            if verdict > _UNTIDY:
                images.fail(row, CAUSES[verdict])
                continue
            shape = (-(-height // shrink), -(-width // shrink), channels)
            try:
                _decode(data[start:end], shape, out[at:], shrink, verdict != _UNTIDY, walked)
            except ValueError as error:
                images.fail(row, f"damaged or unsupported JPEG: {error}")


@brief_kernel
def _place(jobs: Array, windows: Array, images: Array, starts: Array, arena: Array) -> int:
    """Point each row at the place where its pixels are going to be; return the size needed."""
    at = 0
    for job in jobs:
        if job.row < 0 or job.verdict > Verdict.UNTIDY:
            continue
        image, starts[job.row] = images[job.row], at
        image.kind, image.order, image.address = (
            Kind.BYTES.value,
            Order.BGR.value,
            start_of(arena) + at,
        )
        image.top, image.left = job.top // job.shrink, job.left // job.shrink
        image.height, image.width = -(-job.height // job.shrink), -(-job.width // job.shrink)
        image.channels = windows[job.row].channels
        image.channel_stride = job.channels > 1  # a grey picture serves as all three channels
        image.pixel_stride, image.row_stride = job.channels, image.width * job.channels
        at += aligned(image.height * image.row_stride)
    return at


def _decode(
    data: memoryview, shape: tuple[int, int, int], out: memoryview, shrink: int, strict: bool,
    walked: bool,
) -> None:  # fmt: skip
    height, width, channels = shape
    colours = "BGR" if channels == 3 else "GRAY"
    try:
        found = simplejpeg.decode_jpeg(data, colours, False, False, height, width, 1, out, strict)
    except ValueError as error:
        if "subsampling" in str(error):  # valid, but outside what TurboJPEG's interface can name
            found = other_formats.decode_with_pillow(np.asarray(data), channels, shrink)
        elif not walked:
            found = _decode_without_stray_bytes(data.tobytes(), shape, colours, str(error))
        else:
            raise
        np.asarray(out)[: found.size] = found.ravel()
    if found.shape != shape:
        raise ValueError(f"it decodes to {found.shape} where its header promised {shape}")


def _decode_without_stray_bytes(
    data: bytes, shape: tuple[int, ...], colours: str, warning: str
) -> Array:
    """Decode a progressive JPEG that has stray bytes after a scan, and no other fault.

    libjpeg's warning names the marker but not its place, so try each until the warning changes.
    """
    first_warning, skip = warning, 0
    for _ in range(_MOST_REPAIRS):
        if not (stray := _STRAY_BYTES.search(warning)):
            break
        count, marker = int(stray[1]), int(stray[2], 16)
        markers = re.finditer(re.escape(bytes([0xFF, marker])), data)
        if not (place := next(islice(markers, skip, None), None)):
            break
        start, end = max(0, place.start() - count), place.start()
        few = count <= FEW_STRAY_BYTES and not FIRST_RESTART <= marker < START_OF_IMAGE
        skip += 1
        if few or len(set(data[start:end])) == 1:
            try:
                shorter = data[:start] + data[end:]
                return np.asarray(
                    simplejpeg.decode_jpeg(shorter, colours, False, False, *shape[:2])
                )
            except ValueError as error:
                if _STRAY_BYTES.search(str(error)) and len(set(data[start:end])) == 1:
                    data, warning, skip = shorter, str(error), 0
    raise ValueError(first_warning)
