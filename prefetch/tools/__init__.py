"""The work behind the `prefetch` command, as library functions."""

from prefetch.tools.check import check
from prefetch.tools.convert import convert
from prefetch.tools.index import build_index
from prefetch.tools.info import describe
from prefetch.tools.mean import compute_mean, save_mean
from prefetch.tools.preview import preview
from prefetch.tools.throughput import best_trial, measure, sweep

__all__ = [
    "best_trial",
    "build_index",
    "check",
    "compute_mean",
    "convert",
    "describe",
    "measure",
    "preview",
    "save_mean",
    "sweep",
]
