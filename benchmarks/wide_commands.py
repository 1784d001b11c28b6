"""The rows of the wide benchmark that time a whole process: starting, cold disks and commands."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from compare import HERE, PEERS_SCRIPT

OURS = """import sys; sys.path.insert(0, {here!r}); from product import open_layer
layer = open_layer({workload!r}, {data!r})
for _ in range({steps}): layer.forward()"""
DALI = """import sys; sys.path.insert(0, {here!r}); from peers import WORKLOADS, dali
batch, side, _, database = WORKLOADS[{workload!r}]
batches = dali({workload!r}, batch, side, None, {data!r} + "/" + database, 2)
for _ in range({steps}): next(batches)"""


class Race(NamedTuple):
    ours: list
    peer: str = ""
    theirs: list | None = None
    cold: Path | None = None  # a file to drop from the page cache first
    compiles: bool = False


def races(data, peers, scratch):
    """Return each row by name. Its commands may write `scratch / "out"`."""
    dali, caffe, out = peers / "dali/bin/python", peers / "caffe/bin", scratch / "out"
    prefetch, names = [sys.executable, "-m", "prefetch"], scratch / "list.txt"
    names.write_text("".join(f"{p.relative_to(data)} 1\n" for p in data.glob("folder/*/*.jpg")))

    def batches(workload, steps, **more):
        values = {"workload": workload, "data": str(data), "steps": steps}
        ours = [sys.executable, "-c", OURS.format(here=str(HERE), **values)]
        theirs = [dali, "-c", DALI.format(here=str(PEERS_SCRIPT.parent), **values)]
        return Race(ours, "DALI", theirs, **more)

    def convert(*flags):
        words = [*flags, f"{data}/", names, out]
        return Race([*prefetch, "convert", *words], "Caffe", [caffe / "convert_imageset", *words])

    def mean(database):
        words = [data / database, out]
        return Race([*prefetch, "mean", *words], "Caffe", [caffe / "compute_image_mean", *words])

    photographs, picture = data / "encoded_lmdb", ["--recipe=imagenet_train", f"--out={out}.png"]
    return {
        "import": Race(
            [sys.executable, "-c", "import prefetch"], "DALI", [dali, "-c", "import nvidia.dali"]
        ),
        "start to first batch": batches("train", 1),
        "start to first batch, compiling": batches("train", 1, compiles=True),
        "cold disk, an epoch of photographs": batches("train", 62, cold=photographs / "data.mdb"),
        "cold disk, an epoch of 256x256 raw": batches(
            "raw256", 62, cold=data / "raw256_lmdb/data.mdb"
        ),
        "convert to 256x256 raw": convert("--resize_height=256", "--resize_width=256"),
        "convert, encoded": convert("--encoded"),
        "mean of 256x256 raw": mean("raw256_lmdb"),
        "mean of 256x256 JPEG": mean("jpeg256_lmdb"),
        "mean of 32x32 raw": mean("small_lmdb"),
        "mean of 32x32 raw, a million": mean("wide/million_lmdb"),
        **{name: Race([*prefetch, name, photographs]) for name in ("info", "check", "index")},
        "preview": Race([*prefetch, "preview", photographs, *picture]),
    }


def seconds_of(race, command, scratch):
    """Run one side of a race. Only `index` has to start without an index."""
    shutil.rmtree(scratch / "out", ignore_errors=True)
    (scratch / "out").unlink(missing_ok=True)
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    fresh = str(scratch / str(time.monotonic_ns()))
    environment |= {"NUMBA_CACHE_DIR": fresh} if race.compiles else {}
    environment |= {"PREFETCH_CACHE_DIR": fresh} if "index" in command else {}
    if race.cold:
        with race.cold.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    subprocess.run(command, env=environment, check=True, capture_output=True)
    return time.perf_counter() - start
