"""When passes run."""

import queue
import time

import pytest

from replaymesh_operator.scheduler import Scheduler


class Script:
    """A task whose passes announce themselves, then wait to be told how to end."""

    state = "ready"

    def __init__(self):
        self.started = queue.Queue()
        self.endings = queue.Queue()

    def run(self, changed):
        self.started.put(changed)
        ending = self.endings.get(timeout=30)
        if isinstance(ending, Exception):
            raise ending
        return ending

    def next_pass(self):
        return self.started.get(timeout=30)

    def stays_idle(self):
        with pytest.raises(queue.Empty):
            self.started.get(timeout=0.3)


@pytest.fixture
def scripts():
    return {"a": Script(), "b": Script()}


@pytest.fixture
def scheduler(scripts):
    scheduler = Scheduler(lambda _, name: scripts[name])
    scheduler.start()
    yield scheduler
    scheduler.stop()


def test_changes_during_a_pass_bring_one_more_and_hold_up_no_other_buffer(scheduler, scripts):
    slow, other = scripts.values()
    scheduler.wake("rl", "a")
    assert slow.next_pass() is True
    for name in "aaab":
        scheduler.wake("rl", name)
    assert other.next_pass() is True
    other.endings.put(600)
    slow.stays_idle()
    slow.endings.put(None)  # Gone, it thinks; but the change may be a new buffer of that name.
    assert slow.next_pass() is True
    slow.endings.put(600)
    slow.stays_idle()


def test_a_pass_is_repeated_when_it_asks_or_fails_until_the_buffer_is_gone(scheduler, scripts):
    script = scripts["a"]
    for ending in (0.01, OSError("no route"), None):
        script.endings.put(ending)
    scheduler.wake("rl", "a")
    assert [script.next_pass() for _ in range(3)] == [True, False, False]
    for _ in range(300):
        if scheduler.count("ready"):
            time.sleep(0.1)
    assert scheduler.count("ready") == 0
