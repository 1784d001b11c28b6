"""Paths, URLs and `pipe:` commands as text."""

from __future__ import annotations

import re


def is_remote(location: str) -> bool:
    """Say whether a location is a URL or a command."""
    return bool(re.match(r"pipe:|[a-z][a-z0-9+]+://", location))


def shown(location: str) -> str:
    """Return a location without the passwords, signatures and tokens that it may hold."""
    if location.startswith("pipe:"):
        program, *words = location.split()
        files = [word for word in words if re.search(r"[/.]\w", word) and word[0] not in "-'\""]
        return shown_url(" ".join([program, *files[-1:]]))
    return shown_url(location) if is_remote(location) else location


def file_name(location: str) -> str:
    """Return the last part of a path, of a URL, or of a command's last word."""
    last = shown(location).split()[-1] if is_remote(location) else location
    return last.rpartition("/")[2]


def shown_url(text: str) -> str:
    """Drop the user and query parts of each URL in some text."""
    return re.sub(r"(://)(?:[^/@\s]*@)?([^?\s'\"]*)(?:\?[^\s'\"]*)?", r"\1\2", text)
