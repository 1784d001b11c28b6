"""Importing the libraries that only some formats and frameworks need."""

from __future__ import annotations

import importlib
from typing import Any

from prefetch.errors import ConfigError
from prefetch.forks import no_fork


def require(module: str, extra: str) -> Any:
    """Return a module, or say which extra of this package installs it."""
    try:
        with no_fork:
            return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"this needs {module}, which comes with the `{extra}` extra: "
            f"pip install '.[{extra}]' in a clone of prefetch ({error})"
        ) from error
