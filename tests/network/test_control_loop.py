"""A robot's loop never waits for the network, and loses no step when the link is cut."""

import statistics
import time

import pytest

from tests.failures.support import eventually
from tests.network import data
from tests.network.data import CAMERA_BYTES
from tests.network.rig import Link, Route

HERTZ, CUT_SECONDS, POLICY_BYTES = 30, 10, 100_000
#: Room for a busy machine. A wait for a silent shard would last at least 1.25 s.
LONGEST_TICK_SECONDS = 0.5


class Robot:
    def __init__(self, buffer, policy, frame_bytes):
        self._buffer, self._policy, self._frame_bytes = buffer, policy, frame_bytes
        #: For each tick: the seconds spent in the buffer's calls, and the policy's version.
        self.seconds, self.versions = [], []

    def tick(self):
        steps = data.steps([len(self.seconds)], self._frame_bytes)
        step = {name: column[0] for name, column in steps.items()}
        start = time.monotonic()
        self._buffer.add(step)
        latest = self._policy.latest
        self.seconds.append(time.monotonic() - start)
        self.versions.append(data.version_of(latest, POLICY_BYTES))

    def run(self, seconds, until=lambda: False):
        start = time.monotonic()
        for number in range(seconds * HERTZ):
            time.sleep(max(0, start + number / HERTZ - time.monotonic()))
            self.tick()
            assert self.seconds[-1] < LONGEST_TICK_SECONDS, f"in tick {len(self.seconds)}"
            if until():
                return


def learn(near):
    for version in range(1, 240):
        data.publish(near, version, POLICY_BYTES)
        time.sleep(0.5)


@pytest.mark.parametrize(
    ("frame_bytes", "link", "route"),
    [
        pytest.param(64, Link(4, delay_ms=150), Route.DIRECT, id="small-direct"),
        pytest.param(64, Link(4, delay_ms=150), Route.FORWARDER, id="small-forwarder"),
        pytest.param(CAMERA_BYTES, Link(100), Route.DIRECT, id="camera-direct"),
        pytest.param(CAMERA_BYTES, Link(100), Route.ONE_ADDRESS, id="camera-one-address"),
    ],
)
def test_a_30_hz_loop_goes_on_while_the_link_is_cut_for_10_s(new_rig, frame_bytes, link, route):
    rig = new_rig(link, route)
    rig.start_beside_shards(learn)
    with rig.connect() as buffer, buffer.subscribe("policy") as policy:
        robot = Robot(buffer, policy, frame_bytes)
        eventually(lambda: policy.latest)
        robot.tick()  # A table's first step waits for the shards to fix its fields.
        robot.run(2)
        rig.network.cut()
        try:
            robot.run(CUT_SECONDS)
        finally:
            rig.network.mend()
        # The learner has gone on meanwhile, and no such version can have crossed before the cut.
        fresh = robot.versions[-1] + CUT_SECONDS
        robot.run(30, until=lambda: robot.versions[-1] >= fresh)
        assert robot.versions[-1] >= fresh, "the subscription has not come back"
        buffer.flush()
    assert robot.versions == sorted(robot.versions)
    assert statistics.median(robot.seconds) < 1 / HERTZ
    assert rig.beside_shards(data.stored_numbers) == list(range(len(robot.seconds)))
