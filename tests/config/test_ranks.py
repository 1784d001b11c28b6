import pytest

from prefetch import ConfigError, machine
from prefetch.config.ranks import find_ranks

SRUN = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=4(x2)"


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ("", (0, 1, 0, 1)),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4", (5, 8, 1, 4)),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", (1, 2, 1, 2)),
        ("RANK_ID=2 RANK_SIZE=4", (2, 4, 2, 4)),
        (SRUN, (5, 8, 1, 4)),
        (SRUN + " RANK=0 WORLD_SIZE=2", (0, 2, 0, 2)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", (0, 1, 0, 1)),
    ],
)
def test_launchers(monkeypatch, environment, expected):
    for setting in environment.split():
        monkeypatch.setenv(*setting.split("="))
    assert find_ranks(None, None) == expected


def test_a_half_set_environment_is_an_error_unless_the_call_says(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ConfigError, match="both RANK and WORLD_SIZE"):
        find_ranks(None, None)
    assert find_ranks(1, 2)[:2] == (1, 2)


@pytest.mark.parametrize(
    ("memberships", "files"),
    [
        (
            "0::/job/step",
            {
                "job/cpu.max": "50000 100000",
                "job/step/cpu.max": "max 100000",
                "job/memory.max": "1000",
                "job/memory.current": "700",
                "job/memory.stat": "anon 5 inactive_file 100",
            },
        ),
        (
            "3:cpu,cpuacct:/\n2:memory:/",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "1000",
                "memory/memory.usage_in_bytes": "600",
            },
        ),
    ],
)
def test_a_containers_limits_count(tmp_path, monkeypatch, memberships, files):
    for name, text in {"self": memberships, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIPS", tmp_path / "self")
    assert (machine.usable_cores(), machine.available_memory()) == (1, 400)
