"""What happens between the crop and normalisation: the drawn steps, and the user's function.

Samples are first written as bytes to working memory. Their plans then only normalise those, so
either back end can finish them.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from prefetch import activity
from prefetch.images.table import Images, Kind, Order, set_planes
from prefetch.native.draws import Operation
from prefetch.native.jit import Array, brief_kernel, signed, start_of
from prefetch.native.scratch import Scratch, aligned
from prefetch.transform.augment.pixels import run_steps
from prefetch.transform.augment.steps import StepPlanner
from prefetch.transform.backend import OutputFormat, Shape
from prefetch.transform.cpu.backend import CpuExecutor
from prefetch.transform.mean import Normalisation
from prefetch.transform.plan import LEFT_RIGHT, UPSIDE_DOWN
from prefetch.transform.spec import Transform
from prefetch.transform.views import OutputView


class Augmenter:
    """One thread's stage for one view. Its pixels last until the next call."""

    def __init__(self, view: OutputView) -> None:
        self._view, self._steps = view, StepPlanner(view.transform, view.seed)
        self._planes, self._interleaved = _Writer("uint8", "NCHW"), _Writer("uint8", "NHWC")
        self._floats, self._work = _Writer("float32", "NHWC"), Scratch()

    def apply(
        self, images: Images, plans: Array, epochs: Array, positions: Array, shape: Shape | None
    ) -> None:
        """Replace each image and its plan. A function's results must have any `shape` given."""
        settings, turned = self._view.transform, plans[["flip", "reverse"]].copy()
        if settings.has_steps:
            self._planes.write(images, plans, Kind.BYTES)
            steps = self._steps.draw(plans, epochs, positions)
            how = settings.augment_interpolation == "bilinear", settings.augment_fill
            self._work.run(partial(run_steps, images.rows, steps, *how))
        if settings.function:
            self._interleaved.write(images, plans, Kind.BYTES)
            self._floats.write(images, plans, Kind.FLOATS)
            for row in np.flatnonzero(images.rows["kind"]).tolist():
                activity.narrow(row)
                self._call(images, plans, row, (int(epochs[row]), int(positions[row])), shape)
        if self._view.norm.mean_image is not None:
            plans["flip"], plans["reverse"] = turned["flip"], turned["reverse"]
            _turn_back(images.rows, plans)

    def _call(
        self, images: Images, plans: Array, row: int, place: tuple[int, int], shape: Shape | None
    ) -> None:
        function, given = self._view.transform.function, images.pixels(row)
        key = self._view.seed % 2**64 << 64 | Operation.FUNCTION
        generator = np.random.Generator(np.random.Philox(key=key, counter=[0, 0, *place]))
        try:
            assert function
            result = np.asarray(function(given.transpose(1, 2, 0).copy(), generator))
        except Exception as error:
            images.fail(
                row, f"the transform's function raised {type(error).__name__}: {error}", error
            )
            return
        is_image = result.dtype.kind in "buif" and result.ndim in (2, 3) and result.size
        planes = np.atleast_3d(result).transpose(2, 0, 1) if is_image else result
        wanted = given.shape if self._view.norm.mean_image is not None else shape or planes.shape
        if (
            not is_image
            or planes.shape != wanted
            or self._view.norm.channels not in (0, len(planes))
        ):
            expected = (
                f"of shape {(*wanted[1:], wanted[0])}"
                if is_image and planes.shape != wanted
                else "that suits the mean"
            )
            images.fail(
                row,
                f"the function must give an image {expected}, not {result.dtype} {result.shape}",
            )
        elif planes.dtype != np.uint8 and self._view.bytes_only:
            images.fail(row, f"the function gave {planes.dtype}, which dtype uint8 cannot hold")
        else:
            # A copy, as the function may reuse its buffer.
            own = planes.astype(np.uint8 if planes.dtype == np.uint8 else np.float32)
            images.put_pixels(row, own, Order(images.rows["order"][row]))
            _copy_all(plans[row : row + 1], *own.shape)


class _Writer:
    """Carries out the geometry of plans, into working memory."""

    def __init__(self, dtype: str, layout: str) -> None:
        self._executor = CpuExecutor(OutputFormat(dtype, layout), Normalisation.of(Transform()))
        self._memory, self._interleaves = Scratch(), layout == "NHWC"

    def write(self, images: Images, plans: Array, kind: Kind) -> None:
        """Replace the images of one kind by their output, and their plans by a copy of it."""
        chosen, own = images.copy(), plans.copy()
        arena = self._memory.run(partial(_place, chosen.rows, own, kind.value))
        self._executor.execute(chosen, own)
        images.owners.append(arena)
        _adopt(images.rows, plans, own, kind.value, self._interleaves)


@brief_kernel
def _place(images: Array, plans: Array, kind: int, arena: Array) -> int:
    at = 0
    for i in range(len(images)):
        plan = plans[i]
        if images[i].kind != kind:
            images[i].kind, plan.filter = Kind.BROKEN.value, 0
            continue
        plan.target = aligned(start_of(arena)) + at
        at += aligned(
            signed(plan.channels) * plan.height * plan.width * (1 if kind == Kind.BYTES else 4)
        )
    return at + 64


@brief_kernel
def _copy_all(plans: Array, channels: int, height: int, width: int) -> None:
    plan = plans[0]
    plan.channels, plan.height, plan.width = channels, height, width
    plan.resized_height, plan.resized_width = height, width
    plan.top = plan.left = plan.filter = plan.flip = plan.reverse = 0


@brief_kernel
def _adopt(images: Array, plans: Array, written: Array, kind: int, interleaved: bool) -> None:
    for i in range(len(images)):
        image, plan, itemsize = images[i], plans[i], 1 if kind == Kind.BYTES else 4
        if image.kind != kind:
            continue
        set_planes(image, written[i].target, plan.height, plan.width, plan.width)
        image.kind, image.channels, image.top, image.left = kind, plan.channels, 0, 0
        if interleaved:
            image.channel_stride, image.pixel_stride = itemsize, plan.channels * itemsize
            image.row_stride = plan.width * image.pixel_stride
        if plan.reverse:
            image.order = Order.BGR.value + Order.RGB.value - image.order
        _copy_all(plans[i:], plan.channels, plan.height, plan.width)


@brief_kernel
def _turn_back(images: Array, plans: Array) -> None:
    """Undo each plan's flips in the view of its image, so that they turn only the mean image."""
    for i in range(len(images)):
        image, plan = images[i], plans[i]
        if plan.flip & LEFT_RIGHT:
            image.address += (image.width - 1) * image.pixel_stride
            image.pixel_stride = -image.pixel_stride
        if plan.flip & UPSIDE_DOWN:
            image.address += (image.height - 1) * image.row_stride
            image.row_stride = -image.row_stride
        if plan.reverse:
            image.address += (image.channels - 1) * image.channel_stride
            image.channel_stride = -image.channel_stride
