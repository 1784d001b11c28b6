import sys

import pytest

from prefetch.engine import gil
from prefetch.engine.gil import Clock


@pytest.fixture(autouse=True)
def _default_interval(monkeypatch):
    monkeypatch.setattr(gil, "HOLD_SECONDS", 60)
    monkeypatch.setattr(gil, "_needed_until", 0.0)
    gil.restore(after_hold=False)
    yield
    gil.restore(after_hold=False)
    sys.setswitchinterval(0.005)


def report(wall, cpu, waits, consumer_waited=0.0):
    start = gil.read_clock(0.0)
    end = Clock(start.wall + wall, start.cpu + cpu, start.waits + waits, consumer_waited)
    gil.report_work(start, end)
    return sys.getswitchinterval()


def test_the_interval_is_shortened_for_a_starved_worker_and_then_restored():
    assert report(0.05, 0.008, 16) < 0.001
    assert report(0.008, 0.008, 0) < 0.001  # held for a while
    gil.restore(after_hold=False)
    assert sys.getswitchinterval() == 0.005


@pytest.mark.parametrize(
    "work",
    [(0.008, 0.008, 16), (0.05, 0.008, 0), (0.05, 0.008, 16, 0.049)],
    ids=["brief waits", "descheduled", "the consumer was waiting too"],
)
def test_other_delays_leave_it_alone(work):
    assert report(*work) == 0.005


def test_a_programs_own_choice_is_respected(monkeypatch):
    report(0.05, 0.008, 16)
    sys.setswitchinterval(0.002)
    gil.restore(after_hold=False)
    assert sys.getswitchinterval() == 0.002
    monkeypatch.setenv("PREFETCH_KEEP_SWITCH_INTERVAL", "1")
    assert report(0.05, 0.008, 16) == 0.002
