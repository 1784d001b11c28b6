"""Finding this process's place among the ranks of a job."""

from __future__ import annotations

import os
import re
import sys
from typing import NamedTuple

from prefetch import checks
from prefetch.errors import ConfigError


class _Launcher(NamedTuple):
    rank: str
    world_size: str
    local_rank: str
    local_size: str


# Inner launchers first: torchrun and mpirun are often started by srun.
_LAUNCHERS = (
    _Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    _Launcher("RANK_ID", "RANK_SIZE", "DEVICE_ID", ""),
    _Launcher(
        *(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
    ),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
)


class Ranks(NamedTuple):
    """This process among all ranks, and among those on its machine."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1


def find_ranks(rank: int | None, world_size: int | None) -> Ranks:
    """Complete the arguments from an initialised torch.distributed, or from the launcher."""
    launcher = _active_launcher()
    if rank is None or world_size is None:
        found = ranks_of_torch() or (launcher and _from_environment(launcher))
        if not found and (rank or world_size not in (None, 1)):
            raise ConfigError(
                "rank and world_size must be given together, as no launcher sets them"
            )
        rank = (found or (0, 1))[0] if rank is None else rank
        world_size = (found or (0, 1))[1] if world_size is None else world_size
    world_size = checks.whole_number("world_size", world_size, 1)
    rank = checks.whole_number("rank", rank, 0, world_size - 1)
    local_size = (launcher and _number(launcher.local_size)) or world_size
    local_rank = launcher and _number(launcher.local_rank)
    return Ranks(
        rank, world_size, rank % local_size if local_rank is None else local_rank, local_size
    )


def ranks_of_torch() -> tuple[int, int] | None:
    """Return the rank and world size of torch.distributed, if it has been initialised."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _active_launcher() -> _Launcher | None:
    for launcher in _LAUNCHERS:
        # sbatch sets SLURM_PROCID for a lone process too; only srun sets the step's size.
        names = [launcher.world_size] if launcher.rank == "SLURM_PROCID" else launcher[:2]
        if any(os.environ.get(name) for name in names):
            return launcher
    return None


def _from_environment(launcher: _Launcher) -> tuple[int, int]:
    rank, world_size = _number(launcher.rank), _number(launcher.world_size)
    if world_size == 1 and rank is None:
        return 0, 1
    if rank is None or world_size is None:
        raise ConfigError(
            f"the environment must set both {launcher.rank} and {launcher.world_size} to numbers, "
            "or neither; or pass rank= and world_size="
        )
    return rank, world_size


def _number(name: str) -> int | None:
    digits = re.match(r"\d+", os.environ.get(name, ""))  # Slurm writes counts such as 4(x2)
    return int(digits[0]) if digits else None
