"""The caches of decoded pixels, kept after any fixed resize and before anything random.

Records are kept first come, first served, and never evicted: under a full reshuffle no record is
likelier to be needed than another. Threads and ranks add to it with atomic operations alone.
"""

from __future__ import annotations

import logging
from typing import ClassVar, NamedTuple

import numpy as np

from prefetch import machine
from prefetch.background import LiveSet
from prefetch.errors import ConfigError
from prefetch.images.decode import Decoder
from prefetch.images.table import WINDOW, Images, Kind, set_planes
from prefetch.native.draws import scramble
from prefetch.native.jit import Array, Row, address_of, atomic_add, inlined, kernel, signed
from prefetch.native.scratch import aligned
from prefetch.transform.backend import Backend, OutputFormat
from prefetch.transform.cpu.backend import CpuExecutor
from prefetch.transform.filters import Filter, axes_of
from prefetch.transform.mean import Normalisation
from prefetch.transform.plan import plan_window
from prefetch.transform.pool import Slot
from prefetch.transform.shared_memory import private_memory, shared_memory
from prefetch.transform.spec import Transform

log = logging.getLogger("prefetch")

# The memory starts with int64s: these counters, then two for each record. The first counts the
# threads that have claimed it in its low bits, and gets the pixels' offset in the rest. The second
# is their form, which a new output size or a replaced file may make the wrong one.
_RESERVED, _USED, _KEPT, _SLOTS = range(4)
_CLAIM_BITS = 20


class Rules(NamedTuple):
    """Where a cache's pixels lie, and how far through the transform they are."""

    address: int
    size: int
    fixed_resize: bool
    fixed_crop: bool
    on_device: bool


class PixelCache:
    """Kept pixels in host or device memory, and the table that says which they are."""

    _on_host: ClassVar[LiveSet[PixelCache]] = LiveSet()

    def __init__(
        self, table: Array, arena: Slot, fixed_resize: bool, train: bool, on_device: bool
    ) -> None:
        self.table, self._arena, self.on_device = table, arena, on_device
        self.capacity: int = arena.size
        self.rules = Rules(
            arena.address, arena.size, fixed_resize, fixed_resize and not train, on_device
        )

    @classmethod
    def in_device_memory(
        cls, arena: Slot, records: int, fixed_resize: bool, train: bool
    ) -> PixelCache:
        """Return a cache of one rank, in memory of its GPU."""
        return cls(
            np.zeros(_SLOTS + 2 * records, np.int64), arena, fixed_resize, train, on_device=True
        )

    @classmethod
    def in_host_memory(
        cls, budget: int | None, records: int, fixed_resize: bool, train: bool,
        shared_name: str | None, local_ranks: int,
    ) -> PixelCache:  # fmt: skip
        """Return a cache that the machine's ranks share, or else this rank's share of one."""
        if budget is None:
            promised = sum(cache.capacity - cache.used for cache in cls._on_host)
            budget = max(0, machine.available_memory() - promised) // 2
        table = -(-8 * (_SLOTS + 2 * records) // 64) * 64
        memory = None
        if shared_name and local_ranks > 1:
            try:
                memory = shared_memory(shared_name, table + budget)
            except OSError as error:
                log.warning("each rank keeps its own share of the cache: %s", error)
        try:
            whole = np.frombuffer(memory or private_memory(table + budget // local_ranks), np.uint8)
        except OSError as error:
            raise ConfigError(f"no room for a cache of {budget:,} bytes: {error}") from error
        arena = Slot(whole, address_of(whole) + table, len(whole) - table)
        cache = cls(whole[:table].view(np.int64), arena, fixed_resize, train, on_device=False)
        cls._on_host.add(cache)
        return cache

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

    def __init__(self, cache: PixelCache, decoder: Decoder, backend: Backend) -> None:
        self.cache, self._decoder = cache, decoder
        as_kept = OutputFormat("uint8", "NCHW"), Normalisation.of(Transform())
        self._writer = backend.executor(*as_kept) if cache.on_device else CpuExecutor(*as_kept)

    def serve(self, images: Images, plans: Array, records: Array) -> None:
        """Point rows at kept pixels, first adding those that fit, and trim their plans to match."""
        fresh, kept_plans = Images.blank(len(plans), images.owners), np.empty_like(plans)
        windows = np.zeros(len(plans), WINDOW)
        shared = (
            images.rows,
            plans,
            records,
            self.cache.rules,
            self.cache.table,
            fresh.rows,
            kept_plans,
        )
        if _look_up(*shared, windows):
            self._decoder.decode(fresh, windows, records)
            self._writer.execute(fresh, kept_plans, ())
            self._writer.finish()  # other threads read an entry as soon as it is published
            _publish(*shared)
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
def _form(kept: Row) -> int:
    key = scramble(scramble(np.uint64(kept.shrink), kept.height), kept.width)
    return signed(scramble(scramble(scramble(key, kept.channels), kept.top), kept.left))


@inlined
def _use_kept(image: Row, plan: Row, kept: Row, rules: Rules) -> None:
    set_planes(image, kept.target, kept.height, kept.width, kept.width)
    image.channels, image.top, image.left = kept.channels, kept.top, kept.left
    image.orientation, image.on_device = 0, rules.on_device
    if rules.fixed_resize:
        plan.filter = Filter.NONE.value


@inlined
def _gains(image: Row, plan: Row, rules: Rules) -> bool:
    """Say whether keeping an image saves decoding it, resizing it, or sending it."""
    if image.kind != Kind.BYTES:
        return bool(image.kind >= Kind.ENCODED)
    resized_once = rules.fixed_resize and plan.filter != Filter.NONE
    return bool(not image.on_device and (resized_once or rules.on_device))


@kernel
def _look_up(
    images: Array, plans: Array, records: Array, rules: Rules, table: Array, fresh: Array,
    kept_plans: Array, windows: Array,
) -> int:  # fmt: skip
    """Serve the rows that are kept. Put in `fresh` those now to be added, and count them."""
    count = 0
    for i in range(len(images)):
        kept_plans[i] = plans[i]
        image, kept, slot = images[i], kept_plans[i], _SLOTS + 2 * records[i]
        if not _gains(image, kept, rules):
            continue
        _narrow_to_fixed_steps(image, kept, rules.fixed_resize, rules.fixed_crop)
        state, size = table[slot], aligned(signed(kept.channels) * kept.height * kept.width)
        if state >> _CLAIM_BITS and table[slot + 1] == _form(kept):
            kept.target = rules.address + 64 * ((state >> _CLAIM_BITS) - 1)
            _use_kept(image, plans[i], kept, rules)
        elif state == 0 and table[_RESERVED] <= rules.size and atomic_add(table, slot, 1) == 0:
            offset = atomic_add(table, _RESERVED, size)
            if offset + size <= rules.size:
                fresh[i], kept.target = image, rules.address + offset
                table[slot + 1] = _form(kept)
                plan_window(kept, windows[i])
                count += 1
    return count


@kernel
def _publish(
    images: Array, plans: Array, records: Array, rules: Rules, table: Array, fresh: Array,
    kept_plans: Array,
) -> None:  # fmt: skip
    for i in range(len(images)):
        if fresh[i].kind != Kind.BROKEN:
            kept = kept_plans[i]
            place = (kept.target - rules.address) // 64 + 1
            atomic_add(table, _SLOTS + 2 * records[i], place << _CLAIM_BITS)
            atomic_add(table, _USED, signed(kept.channels) * kept.height * kept.width)
            atomic_add(table, _KEPT, 1)
            _use_kept(images[i], plans[i], kept, rules)
