"""Progress shows its speed and the time left, and a resumed stage counts its earlier parts."""

import pytest

from demoflow.artifacts.store.journal import Journal, earlier_seconds
from demoflow.tasks.pace import Pace


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    return now


def test_speed_and_time_left_go_by_recent_progress_alone(clock):
    pace = Pace("steps")

    def note(seconds, done):
        clock[0] = seconds
        return pace.note(done, 1_000_000)

    assert note(0, 400_000) == ""  # resumed here
    assert note(10, 412_000) == "1,200 steps/s, 8 min left"
    note(100, 500_000)
    assert note(200, 505_000) == "50 steps/s, 2.8 h left"
    assert note(201, 450_000) == ""  # back at a checkpoint


def test_a_stage_that_may_stop_early_gives_the_most_that_is_left(clock):
    pace = Pace("steps", may_stop_early=True)
    pace.note(0, 10)
    clock[0] = 4
    assert pace.note(2, 10) == "0.5 steps/s, up to 16 s left"


def test_each_checkpoint_carries_the_time_of_the_parts_before_it(clock, tmp_path):
    for part in (30, 12):
        clock[0] += 1000  # between the commands
        journal = Journal(tmp_path, 0)
        clock[0] += part
        journal.save_checkpoint({"step": part})
    assert earlier_seconds(tmp_path) == 42
