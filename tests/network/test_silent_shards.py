"""Patience with slow links does not keep a fast link's client waiting for a silent shard."""

import contextlib
import time
from unittest import mock

import numpy as np
import pytest

from tests.contract.helpers import ids_by
from tests.failures.support import Loop, eventually, frozen
from tests.network import data
from tests.network.checks import complaints
from tests.network.data import CAMERA_BYTES
from tests.network.rig import Link, Route

pytestmark = pytest.mark.load

EACH = 20


@contextlib.contextmanager
def keeping_busy(rig, buffer):
    """Downloads from shards 0 and 1 without a pause, so that bytes arrive on the link all along."""
    ids = rig.beside_shards(ids_by, "number")
    wanted = np.array([ids[number] for number in range(2 * EACH)])
    with (
        # `get` ends by asking every shard for its size, so it would wait for the silent one too.
        mock.patch("replaymesh.session.admin.size_and_scale", return_value=(3 * EACH, 1.0)),
        Loop(lambda: buffer.get(wanted), pause=0),
        Loop(lambda: buffer.get(wanted), pause=0),
    ):
        yield


@pytest.mark.parametrize("route", [Route.DIRECT, Route.ONE_ADDRESS])
@pytest.mark.parametrize("others", ["idle", "busy"])
@pytest.mark.parametrize("fault", ["frozen", "cut-off"])
def test_a_silent_shard_is_skipped_within_2_s_and_taken_back(new_rig, fault, others, route):
    rig = new_rig(Link(1000), route)
    rig.beside_shards(data.fill, [EACH] * 3, CAMERA_BYTES)
    silence = frozen(rig.shards[2].process.pid) if fault == "frozen" else rig.network.cut_off(2)
    with contextlib.ExitStack() as stack:
        logged, buffer = stack.enter_context(complaints()), stack.enter_context(rig.connect())

        def draw():
            batch = buffer.sample(256, fields=["number"], timeout=20)
            return set(batch["number"] // EACH), batch.missing_shards

        if others == "busy":
            stack.enter_context(keeping_busy(rig, buffer))
        assert draw() == ({0, 1, 2}, ())
        with silence:
            start, before = time.monotonic(), rig.network.bytes()
            assert draw() == ({0, 1}, (2,))
            assert time.monotonic() - start < 2
            if others == "busy":
                assert (rig.network.bytes() - before).down > 2 * EACH * CAMERA_BYTES
        eventually(lambda: draw() == ({0, 1, 2}, ()))
    assert logged and all(message.startswith("shard 2 ") for message in logged), logged
