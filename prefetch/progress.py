"""Progress bars."""

from __future__ import annotations

from typing import Any

from tqdm import tqdm


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # or even a hidden bar would leave a thread behind


def progress_bar(
    total: int | None, show: bool = True, unit: str = " images", title: str | None = None
) -> tqdm[Any]:
    """Return a bar that appears only on a terminal, and only if the work takes a moment."""
    hidden, scaled = None if show else True, unit == "B"
    return _Bar(
        desc=title,
        total=total,
        unit=unit,
        unit_scale=scaled,
        disable=hidden,
        leave=False,
        delay=0.5,
    )
