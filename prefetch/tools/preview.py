"""A picture of what a layer delivers."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from prefetch import checks
from prefetch.errors import ConfigError, SourceError
from prefetch.images.table import Order
from prefetch.layer import DataLayer
from prefetch.native.jit import Array
from prefetch.sources.reading import read_records
from prefetch.tools.common import PathLike
from prefetch.transform.mean import Normalisation

_SMALLEST_CELL, _LARGEST_CELL = 96, 512
_GAP, _CAPTION = 6, 16


def preview(
    layer: DataLayer, path: PathLike, count: int = 32, *, stored_order: str | None = None
) -> None:
    """Save the layer's next `count` samples, with their labels, as a PNG grid.

    Normalisation is undone; of a mean image, its average colour is added back. `stored_order` is
    the order in which to show channels that the transform leaves as they are; by default the
    source's own, or else BGR.
    """
    count = checks.whole_number("count", count, 1, 1024)
    if Path(path).suffix.lower() != ".png":
        raise ConfigError(f"the picture is a PNG, so its name must end in .png: {path}")
    norm, order = Normalisation.of(layer.transform), layer.transform.channel_order or stored_order
    cells: list[tuple[Image.Image, str]] = []
    while len(cells) < count:
        data, labels = batch = layer.forward()
        data = data[0] if isinstance(data, tuple) else data
        if not len(data):  # all its records were skipped
            continue
        if data.ndim != 4:
            raise ConfigError(f"samples of shape {data.shape[1:]} are not images")
        if not order:
            first = read_records(layer.source.as_drawn()[0], batch.index[:1]).images.rows[0]
            order = "RGB" if first["order"] == Order.RGB else "BGR"
        if not isinstance(data, np.ndarray):  # on a GPU
            data, labels = data.get(), None if labels is None else labels.get()
        pixels = _levels(np.asarray(data, np.float32), layer.layout, norm)
        for row, sample in enumerate(pixels[: count - len(cells)]):
            cells.append((_cell(sample, order), "" if labels is None else str(labels[row])[:24]))
    width, height = (max(sizes) for sizes in zip(*(cell.size for cell, _ in cells), strict=True))
    columns = min(count, math.ceil(math.sqrt(2 * count)))
    step_x, step_y = width + _GAP, height + _CAPTION + _GAP
    sheet = Image.new(
        "RGB", (columns * step_x + _GAP, math.ceil(count / columns) * step_y + _GAP), "white"
    )
    for number, (cell, caption) in enumerate(cells):
        x, y = number % columns * step_x + _GAP, number // columns * step_y + _GAP
        sheet.paste(cell, (x, y))
        ImageDraw.Draw(sheet).text((x, y + height + 2), caption, "black")
    try:
        sheet.save(path)
    except OSError as error:
        raise SourceError(f"cannot write {path}: {error.strerror}") from error


def _levels(data: Array, layout: str, norm: Normalisation) -> Array:
    """Return a batch as NHWC bytes."""
    pixels = np.nan_to_num(data if layout == "NHWC" else data.transpose(0, 2, 3, 1))
    if norm.mean_image is not None:
        pixels = pixels / norm.factors + norm.mean_image.mean((1, 2))
    else:
        pixels = pixels / norm.factors + norm.means
        low, high = pixels.min(), pixels.max()
        if high <= 1 or low < -32 or high > 288:  # float records, in units of their own
            pixels = (pixels - low) * (255 / max(high - low, 1e-9))
    return np.asarray(np.rint(pixels).clip(0, 255), np.uint8)


def _cell(sample: Array, order: str) -> Image.Image:
    if sample.shape[2] in (3, 4):
        image = Image.fromarray(
            np.ascontiguousarray(sample[..., 2::-1] if order == "BGR" else sample[..., :3])
        )
    else:  # side by side, as they are not colours
        image = Image.fromarray(np.hstack(list(sample.transpose(2, 0, 1)[:8])))
    zoom = math.ceil(_SMALLEST_CELL / max(image.size))
    image = image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
    image.thumbnail((_LARGEST_CELL, _LARGEST_CELL))
    return image
