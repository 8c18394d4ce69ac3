"""The shard's one loop. It joins the engine's Shard to a socket, a log, a clock and the probes."""

from __future__ import annotations

import logging
import os
import random
import time
from typing import TYPE_CHECKING

from replaymesh.engine import restore, status
from replaymesh.engine.machine import new_state
from replaymesh.engine.shard import Shard
from replaymesh.model.budget import Budget
from replaymesh.model.config import BufferConfig
from replaymesh.model.report import ShardReport
from replaymesh.transport.zeromq import ZmqChannel
from replaymesh_shard import allocator
from replaymesh_shard.inventory_file import InventoryFile
from replaymesh_shard.listener import Listener
from replaymesh_shard.naps import Naps
from replaymesh_shard.vitals import Vitals

if TYPE_CHECKING:
    from replaymesh_shard.storage import Storage

log = logging.getLogger("replaymesh")

_TICK_SECONDS = 0.025
_BUSY_TICK_SECONDS = 0.001
_TRIM_SECONDS = 1.0
_INVENTORY_SECONDS = 0.1
_PROGRESS_SECONDS = 5.0


class Server:
    def __init__(
        self,
        config: BufferConfig,
        ordinal: int,
        budget: Budget,
        listener: Listener,
        storage: Storage | None,
        inventory: InventoryFile | None,
        parent: int | None,
    ) -> None:
        self.vitals = Vitals()
        self._listener, self._storage, self._inventory = listener, storage, inventory
        self._parent = parent
        self._state = new_state(
            config,
            ordinal,
            budget,
            unix_time=time.time(),
            now=time.monotonic(),
            seed=ordinal,
            journal=storage,
        )
        self._shard = Shard(self._state, listener, random.getrandbits(62), self._save_inventory)
        self._is_stopping = False
        self._trim_at = self._inventory_at = 0.0

    def stop(self) -> None:
        self._is_stopping = True

    def run(self) -> None:
        allocator.keep_freed_memory(self._state.budget.transit_bytes)
        if self._restore():
            self._save_inventory()
            peers = ZmqChannel(self._listener.credentials)
            self._shard.start(peers, random.Random())
            self._listener.watch(peers.fileno())
            if self._storage is not None:
                self._storage.values.reader.on_done = peers.wake
            self.vitals.is_ready = True
            log.info("ready")
            self._serve(peers)
            self.vitals.is_ready = False
            self._shard.close()
            self._save_inventory(is_final=True)
        if self._storage is not None:
            self._storage.close()
        self._listener.close()
        log.info("stopped")

    def _restore(self) -> bool:
        """Read the log back, saying so to whoever asks. False if told to stop meanwhile."""
        state, logged_at = self._state, time.monotonic()
        last = self._inventory.read(state.config.uid, state.ordinal) if self._inventory else None
        if self._storage is None:
            restore.count_losses(state, last)
            return True
        for fraction in self._storage.restore(state, state.config, last):
            self._listener.wait(0)
            while incoming := self._listener.receive():
                self._shard.answer_while_restoring(incoming, fraction)
            self._show_life(time.monotonic(), status.restoring_report(state, fraction))
            if time.monotonic() > logged_at + _PROGRESS_SECONDS:
                logged_at = time.monotonic()
                log.info("restoring: %.0f%% done", 100 * fraction)
            if self._is_stopping:
                return False
        return True

    def _serve(self, peers: ZmqChannel) -> None:
        listener, shard, storage, clock = self._listener, self._shard, self._storage, time.monotonic
        naps, tick_at = Naps(listener.hold_replies), 0.0
        while not self._is_stopping:
            incoming = listener.receive()
            now = clock()
            if incoming is not None:
                naps.note(incoming.request, now)
                shard.receive(incoming, now)
                self.vitals.observe(incoming.ticket.operation, clock() - now)
            if shard.awaits_peers():
                shard.hear_peers(now)
            if storage and shard.awaits_volume():
                shard.hear_volume(now)
            if now >= tick_at:
                tick_at = now + (_BUSY_TICK_SECONDS if shard.tick(now) else _TICK_SECONDS)
                shard.do_chore("housekeeping", self._keep_house, now)
            has_chores = storage and shard.do_chore("maintaining the log", storage.maintain, now)
            if incoming is not None:
                continue
            if naps.is_active:
                naps.rest(may_nap=not has_chores)
            elif has_chores:
                continue
            elif not peers.may_sleep() or listener.wait(max(_BUSY_TICK_SECONDS, tick_at - now)):
                peers.block(0)
                shard.hear_peers(clock())

    def _keep_house(self, now: float) -> None:
        self._listener.wait(0)  # a busy shard must still check new clients' keys
        self._show_life(now, None)
        if self._inventory is not None and now >= self._inventory_at and self._is_logged():
            self._inventory_at = now + _INVENTORY_SECONDS
            self._inventory.write_soon(status.inventory(self._state))
        if now >= self._trim_at:
            self._trim_at = now + _TRIM_SECONDS
            allocator.trim_if_above(self._state.budget.comfortable_bytes)

    def _show_life(self, now: float, report: ShardReport | None) -> None:
        self.vitals.looped_at = now
        if self._parent is not None and os.getppid() != self._parent:
            self.stop()
        if self.vitals.is_wanted:
            log_bytes = self._storage.bytes if self._storage else 0
            self.vitals.publish(report or status.shard_report(self._state), log_bytes)

    def _is_logged(self) -> bool:
        """An inventory that is ahead of the log would show a loss where there is none."""
        return self._storage is None or self._storage.flush()

    def _save_inventory(self, *, is_final: bool = False) -> None:
        if self._inventory is not None and self._is_logged():
            self._inventory.write(status.inventory(self._state, is_final=is_final))
