"""Background work that fails is reported until it works again, and holds up no writer."""

import random

from replaymesh.engine.chores import REPORTED_SECONDS
from replaymesh.engine.shard import Shard
from replaymesh.engine.status import shard_report
from replaymesh.model.summary import Reading, summarize
from replaymesh_shard.monitor import _shard_metrics
from replaymesh_shard.vitals import Snapshot
from tests.simulation.world import Channel, World


def test_a_failing_compaction_shows_in_the_status_and_a_metric(new_shard, monkeypatch, caplog):
    stored = new_shard()
    state, shard = stored.state, Shard(stored.state, Nobody(), incarnation=1)
    shard.start(Channel(World(0), "shard 0"), random.Random(0))

    def shown_at(now):
        shard.tick(now)
        shard.do_chore("maintaining the log", stored.storage.maintain, now)
        report = shard_report(state)
        assert report.storage_problem is None
        readings = (Reading(at, state.config, {0: report}) for at in (0, 1))
        metrics = {m.name: m.samples for m in _shard_metrics(Snapshot(report, 0, {}))}
        (healthy,) = metrics["replaymesh_background_healthy"]
        return summarize(*readings).shards[0].problem, healthy.value

    def fail(_):
        raise MemoryError("no room")

    failing = ("maintaining the log failed: MemoryError('no room')", 0)
    assert shown_at(0) == (None, 1)
    with monkeypatch.context() as broken:
        broken.setattr(stored.storage._compactor, "step", fail)
        assert shown_at(1) == shown_at(2) == failing
    assert caplog.text.count("Traceback") == 1
    assert shown_at(1 + REPORTED_SECONDS) == failing
    assert shown_at(2 + REPORTED_SECONDS) == (None, 1)
    stored.kill()


class Nobody:
    """An Outlet with no clients."""

    def unsent_bytes(self):
        return 0
