"""Shard processes with their disks, and an operator: the real cores, in simulated hosts."""

import contextlib
import dataclasses
import itertools

import msgspec

from replaymesh.engine import journal, recovery
from replaymesh.engine.engine import Engine
from replaymesh.engine.peers import Peers
from replaymesh.engine.state import ShardState
from replaymesh.model.budget import Budget
from replaymesh.model.config import BufferConfig
from replaymesh.model.membership import Membership, next_step, replicas
from replaymesh.model.settings.resource import BufferSpec
from replaymesh.protocol import messages as m
from replaymesh.protocol import wire
from tests.simulation.world import UID, Channel

BUDGET = Budget.for_memory(256 << 20)
_TICK_SECONDS = 0.1
_decode_entry = msgspec.msgpack.Decoder(journal.Entry).decode


class _Crash(BaseException):
    pass


class Disk:
    """A Journal. A crash keeps what was flushed, and any number of the entries that follow."""

    def __init__(self, random):
        self.problem = None
        self.entries = []
        #: If set, the process dies during the flush that brings this down to 0.
        self.flushes_left = None
        self._flushed = 0
        self._random = random

    def append(self, entry, payload=b""):
        self.entries.append((msgspec.msgpack.encode(entry), bytes(payload)))

    def flush(self):
        if self.flushes_left is not None and self._flushed < len(self.entries):
            self.flushes_left -= 1
            if self.flushes_left == 0:
                raise _Crash
        self._flushed = len(self.entries)
        return True

    def lose_tail(self):
        self._flushed = self._random.randint(self._flushed, len(self.entries))
        del self.entries[self._flushed :]
        self.flushes_left = None


class Process:
    def __init__(self, world, ordinal, config, disk, on_death):
        self.name, self.connections = f"shard {ordinal}", []
        self.is_frozen = self._is_dead = False
        self._world, self._ordinal, self._disk, self._on_death = world, ordinal, disk, on_death
        self._unread = []
        self.state = state = ShardState(
            config, ordinal, BUDGET, unix_time=world.unix_time(), seed=ordinal, journal=disk
        )
        if disk is not None:
            for entry, payload in disk.entries:
                recovery.replay(state, _decode_entry(entry), payload, world.time)
            recovery.check_boot_config(state, config)
            recovery.begin_stretch(state)
            recovery.finish_restore(state, config)
            disk.flush()
        self._engine = Engine(state, incarnation=world.random.getrandbits(62))
        channel = Channel(world, self.name, True, lambda: world.after(0, self._step, self._advance))
        self._peers = Peers(self._engine, channel, world.new_random())
        world.processes[ordinal] = self
        world.after(0, self._tick)

    def receive(self, connection, frames):
        if self.is_frozen:
            self._unread.append((connection, frames))
        elif self._is_dead:
            connection.hang_up()
        else:
            self._step(self._handle, connection, frames)

    def _handle(self, connection, frames):
        received = wire.open_request(frames)
        request, ticket = wire.decode_request(received.message), (connection, received.call)
        is_admin = connection.channel.is_admin
        self._engine.handle(ticket, request, received.payload, self._world.time, is_admin)

    def _advance(self):
        self._peers.advance()
        self._engine.tick(self._world.time)

    def _tick(self):
        if not self._is_dead:
            self._step(self._advance)
            if self._disk is not None and self._world.random.random() < 0.05:
                self._step(self._maintain_log)
            self._world.after(_TICK_SECONDS, self._tick)

    def _maintain_log(self):
        for part in self.state.parts.values():
            recovery.save_priorities(self.state, part, 1 << 20)
        recovery.begin_stretch(self.state)

    def _step(self, action, *arguments):
        if self.is_frozen or self._is_dead:
            return
        try:
            action(*arguments)
            if self._disk is not None:
                self._disk.flush()
        except _Crash:
            self.kill()
            return
        replies, self._engine.replies = self._engine.replies, []
        for (connection, call), reply, payload in replies:
            connection.reply(call, reply, payload)

    def thaw(self):
        self.is_frozen, unread, self._unread = False, self._unread, []
        for message in unread:
            self.receive(*message)

    def kill(self, silently=False):
        """`silently` is a lost node, which closes no connection."""
        if self._is_dead:
            return
        self._world.tell(f"{self.name} dies")
        self._is_dead, self.is_frozen = True, False
        del self._world.processes[self._ordinal]
        if self._disk is not None:
            self._disk.lose_tail()
        for connection in () if silently else self.connections:
            connection.hang_up()
        self._on_death(self._ordinal)


class Cluster:
    """Runs pods, and takes the operator's own steps towards the number of shards wanted."""

    def __init__(self, world, table, shards, has_storage, is_managed):
        self._world, self._has_storage = world, has_storage
        self._spec = BufferSpec(tables=(table,), shards=shards)
        self._membership = Membership(uid=UID, shards=shards, members=shards, epoch=1)
        self.config = self._previous_config = BufferConfig(
            uid=UID,
            epoch=1,
            shards=shards,
            endpoints=_endpoints(shards),
            tables=(table,),
            managed=is_managed,
        )
        #: By ordinal, for each pod that exists: its disk, or None.
        self.disks = {}
        self.deaths = self.resizes = 0
        self.is_steady = True
        self._channel = Channel(world, "operator", is_admin=True)
        self._calls = itertools.count()
        for ordinal in range(shards):
            self._create(ordinal)

    def scale(self, shards):
        self._world.tell(f"scale to {shards}")
        self._spec = dataclasses.replace(self._spec, shards=shards)
        self.resizes += 1
        if self.is_steady:
            self.is_steady = False
            self._world.spawn(self._reconcile)

    def _create(self, ordinal):
        self.disks[ordinal] = Disk(self._world.new_random()) if self._has_storage else None
        self._start(ordinal)

    def _start(self, ordinal):
        if ordinal in self.disks and ordinal not in self._world.processes:
            # A pod's copy of the config may lag.
            config = self._world.random.choice([self.config, self._previous_config])
            self._world.tell(f"shard {ordinal} starts")
            with contextlib.suppress(_Crash):
                Process(self._world, ordinal, config, self.disks[ordinal], self._restart_later)
                return
            self.disks[ordinal].lose_tail()
            self._restart_later(ordinal)

    def _restart_later(self, ordinal):
        if ordinal in self.disks:
            self.deaths += 1
            self._world.after(0.01 + 3 * self._world.random.random() ** 2, self._start, ordinal)

    def _reconcile(self):
        while not self.is_steady:
            count = replicas(self._membership, self._spec)
            for ordinal in sorted(self.disks.keys() ^ range(count)):
                if ordinal < count:
                    self._create(ordinal)
                    continue
                del self.disks[ordinal]
                if process := self._world.processes.get(ordinal):
                    process.kill()
            reports, before = self._offer_config(), self._membership
            self._membership, awaited = next_step(before, self._spec, reports, set(), {*self.disks})
            self._adopt(self._membership)
            is_still = [r.epoch == self.config.epoch and not r.moving for r in reports.values()]
            self.is_steady = not awaited and sum(is_still) == len(self.disks) == self._spec.shards

    def _adopt(self, membership):
        wanted = {"shards": membership.shards, "endpoints": _endpoints(membership.members)}
        if dataclasses.replace(self.config, **wanted) != self.config:
            self._previous_config = self.config
            self.config = dataclasses.replace(self.config, epoch=self.config.epoch + 1, **wanted)
            self._membership = dataclasses.replace(membership, epoch=self.config.epoch)
            self._world.tell(f"{membership.shards} of {membership.members} members take writes")

    def _offer_config(self):
        call, request = next(self._calls), m.Configure(self.config.to_json())
        self._channel.close()
        for ordinal in list(self.disks):
            self._channel.send(ordinal, call, request, b"")
            self._world.sleep(0.02 * self._world.random.random())
        self._world.sleep(0.1)
        arrivals = self._channel.receive()
        return {shard: r.answer.report for shard, n, r, _ in arrivals if r and n == call}


def _endpoints(count):
    return tuple(f"shard-{ordinal}:7450" for ordinal in range(count))
