"""`cache=`: decoded pixels, kept after any fixed resize and before anything random.

Records are kept first come, first served, and never evicted: under a full reshuffle no record is
likelier to be needed than another. Threads and ranks add to it with atomic operations alone.
"""

from __future__ import annotations

import logging
import weakref
from typing import ClassVar

import numpy as np

from prefetch import machine
from prefetch.errors import ConfigError
from prefetch.images.decode import Decoder
from prefetch.images.table import WINDOW, Images, Kind, set_planes
from prefetch.native.jit import Array, Row, atomic_add, inlined, kernel, signed, start_of
from prefetch.native.scratch import aligned
from prefetch.native.shared_memory import private_memory, shared_memory
from prefetch.transform.backend import OutputFormat
from prefetch.transform.cpu.backend import CpuExecutor
from prefetch.transform.filters import Filter, axes_of
from prefetch.transform.mean import Normalisation
from prefetch.transform.plan import plan_window
from prefetch.transform.spec import Transform

log = logging.getLogger("prefetch")

# The memory starts with int64s: these counters, then a slot for each record. A slot counts the
# threads that have claimed it in its low bits, and gets the pixels' offset in the rest.
_RESERVED, _USED, _KEPT, _SLOTS = range(4)
_CLAIM_BITS = 20


class PixelCache:
    """The cache of one layer, or of the same layer in each rank of a machine."""

    _live: ClassVar[weakref.WeakSet[PixelCache]] = weakref.WeakSet()

    def __init__(
        self, budget: int | None, records: int, transform: Transform, train: bool,
        shared_name: str | None, local_ranks: int,
    ) -> None:  # fmt: skip
        if budget is None:
            promised = sum(cache.capacity - cache.used for cache in self._live)
            budget = max(0, machine.available_memory() - promised) // 2
        table = -(-8 * (_SLOTS + records) // 64) * 64
        memory = None
        if shared_name and local_ranks > 1:
            try:
                memory = shared_memory(shared_name, table + budget)
            except OSError as error:
                log.warning("each rank keeps its own share of the cache: %s", error)
        try:
            whole = np.frombuffer(memory or private_memory(table + budget // local_ranks), np.uint8)
        except OSError as error:
            raise ConfigError(
                f"no room for a cache of {budget:,} bytes: {error.strerror}"
            ) from error
        self.table, self.arena = whole[:table].view(np.int64), whole[table:]
        self.capacity: int = len(self.arena)
        self.fixed_resize = not (transform.random_resized_crop or transform.resizes_at_random)
        self.fixed_crop = self.fixed_resize and not train
        self._live.add(self)

    @property
    def used(self) -> int:
        """The bytes of pixels that are kept."""
        return int(self.table[_USED])

    @property
    def kept(self) -> int:
        """The number of records that are kept."""
        return int(self.table[_KEPT])

    @property
    def full(self) -> bool:
        """Whether a record has been turned away."""
        return bool(self.table[_RESERVED] > self.capacity)


class CacheClient:
    """One thread's access to a cache."""

    def __init__(self, cache: PixelCache, decoder: Decoder) -> None:
        self._cache, self._decoder = cache, decoder
        self._writer = CpuExecutor(OutputFormat("uint8", "NCHW"), Normalisation.of(Transform()))

    def serve(self, images: Images, plans: Array, records: Array) -> None:
        """Point rows at kept pixels, first adding those that fit, and trim their plans to match."""
        cache = self._cache
        fresh, kept_plans = images.copy(), plans.copy()
        windows = np.zeros(len(plans), WINDOW)
        shared = (records, cache.fixed_resize, cache.table, cache.arena, fresh.rows, kept_plans)
        if _look_up(images.rows, plans, *shared, cache.fixed_crop, windows):
            self._decoder.decode(fresh, windows, records)
            self._writer.execute(fresh, kept_plans)
            _publish(images.rows, plans, *shared)
            for row, cause in fresh.failures.items():
                images.fail(row, cause)


@inlined
def _narrow_to_fixed_steps(image: Row, plan: Row, fixed_resize: bool, fixed_crop: bool) -> None:
    """Turn a plan into the one that makes the pixels to keep."""
    plan.flip = plan.reverse = 0
    if not fixed_resize:
        plan.filter = Filter.NONE.value
        plan.resized_height = -(-image.height // plan.shrink)
        plan.resized_width = -(-image.width // plan.shrink)
    if fixed_crop:
        down, across = axes_of(plan)
        plan.top, plan.left, plan.height, plan.width = (
            down.first,
            across.first,
            down.kept,
            across.kept,
        )
    else:
        plan.top, plan.left, plan.height, plan.width = 0, 0, plan.resized_height, plan.resized_width


@inlined
def _use_kept(image: Row, plan: Row, kept: Row, fixed_resize: bool) -> None:
    set_planes(image, kept.target, kept.height, kept.width, kept.width)
    image.channels, image.top, image.left, image.orientation = kept.channels, kept.top, kept.left, 0
    if fixed_resize:
        plan.filter = Filter.NONE.value


@kernel
def _look_up(
    images: Array, plans: Array, records: Array, fixed_resize: bool, table: Array, arena: Array,
    fresh: Array, kept_plans: Array, fixed_crop: bool, windows: Array,
) -> int:  # fmt: skip
    """Serve the rows that are kept. Leave in `fresh` those now to be added, and count them."""
    count = 0
    for i in range(len(images)):
        image, kept, slot = images[i], kept_plans[i], _SLOTS + records[i]
        fresh[i].kind = Kind.BROKEN.value
        resized_once = image.kind == Kind.BYTES and fixed_resize and kept.filter != Filter.NONE
        if image.kind < Kind.ENCODED and not resized_once:
            continue
        _narrow_to_fixed_steps(image, kept, fixed_resize, fixed_crop)
        state, size = table[slot], aligned(signed(kept.channels) * kept.height * kept.width)
        if state >> _CLAIM_BITS:
            kept.target = start_of(arena) + 64 * ((state >> _CLAIM_BITS) - 1)
            _use_kept(image, plans[i], kept, fixed_resize)
        elif state == 0 and table[_RESERVED] <= len(arena) and atomic_add(table, slot, 1) == 0:
            offset = atomic_add(table, _RESERVED, size)
            if offset + size <= len(arena):
                fresh[i].kind, kept.target = image.kind, start_of(arena) + offset
                plan_window(kept, windows[i])
                count += 1
    return count


@kernel
def _publish(
    images: Array, plans: Array, records: Array, fixed_resize: bool, table: Array, arena: Array,
    fresh: Array, kept_plans: Array,
) -> None:  # fmt: skip
    for i in range(len(images)):
        if fresh[i].kind != Kind.BROKEN:
            kept = kept_plans[i]
            place = (kept.target - start_of(arena)) // 64 + 1
            atomic_add(table, _SLOTS + records[i], place << _CLAIM_BITS)
            atomic_add(table, _USED, signed(kept.channels) * kept.height * kept.width)
            atomic_add(table, _KEPT, 1)
            _use_kept(images[i], plans[i], kept, fixed_resize)
