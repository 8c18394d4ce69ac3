"""A shard process: the engine's own Shard, on the simulation's network, clock and disk."""

from collections import Counter

from replaymesh.engine import restore
from replaymesh.engine.checkpoints import Checkpoints
from replaymesh.engine.machine import new_state
from replaymesh.engine.reply_gate import Ticket
from replaymesh.engine.shard import Incoming, Shard
from replaymesh.protocol import wire
from tests.simulation.disk import Crash
from tests.simulation.world import Channel

_TICK_SECONDS = 0.1


class Outlet:
    """A reply is unsent until the link that it goes by has carried it."""

    def __init__(self, world):
        self._world, self._unsent = world, []

    def send(self, ticket, reply, payload):
        self._world.seen[getattr(reply.answer, "kind", getattr(reply.answer, "reason", ""))] += 1
        self._world.seen[type(reply.answer)] += 1
        self._world.seen[ticket.operation] += 1
        left_at = ticket.client.reply(ticket.call, reply, payload)
        if left_at > self._world.time:
            self._unsent.append((left_at, ticket.client, len(payload)))

    def unsent_bytes(self):
        return sum(size for _, _, size in self._unsent)

    def unsent_by_client(self):
        self._unsent = [entry for entry in self._unsent if entry[0] > self._world.time]
        unsent = Counter()
        for _, client, size in self._unsent:
            unsent[client] += size
        return unsent


class Process:
    def __init__(self, world, ordinal, config, budget, disk, on_death):
        self.name, self.connections = f"shard {ordinal}", []
        self.is_frozen = self._is_dead = False
        self._world, self._ordinal, self._disk, self._on_death = world, ordinal, disk, on_death
        self._unread = []
        self.state = state = new_state(
            config,
            ordinal,
            budget,
            unix_time=world.unix_time(),
            now=world.time,
            seed=ordinal,
            journal=disk,
        )
        if disk is not None:
            disk.state, self._checkpoints = state, Checkpoints(state, disk)
            disk.replay_into(state, world.time)
            restore.check_boot_config(state, config)
            restore.count_losses(state, None)
            assert not any(part.lost for part in state.parts.values()), "a loss was made up"
            self._checkpoints.begin_segment()
            if volume := disk.volume:
                state.volume, volume.on_done = volume, lambda: self._step(self._hear_volume)
            restore.finish(state, config, world.time)
            disk.flush()
        self._shard = Shard(state, Outlet(world), incarnation=world.random.getrandbits(62))
        channel = Channel(world, self.name, True, lambda: world.after(0, self._step, self._advance))
        self._shard.start(channel, world.new_random())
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
        request = wire.decode_request(received.message)
        ticket = Ticket(connection, received.call, type(request))
        incoming = Incoming(ticket, request, received.payload, connection.channel.is_admin)
        self._shard.receive(incoming, self._world.time)

    def _advance(self):
        self._shard.tick(self._world.time)

    def _hear_volume(self):
        self._shard.hear_volume(self._world.time)

    def _tick(self):
        if not self._is_dead:
            self._step(self._advance)
            if self._disk is not None and self._world.random.random() < 0.05:
                self._step(self._maintain_log)
            self._world.after(_TICK_SECONDS, self._tick)

    def _maintain_log(self):
        if self._disk.is_failing:
            return
        for part in self.state.parts.values():
            self._checkpoints.save_priorities(part, 1 << 20)
            if part.has_unsaved_overwrites:
                self._checkpoints.save_overwrites(part, self._world.random.choice([1, 5000]))
        if self._world.random.random() < 0.2:
            self._disk.compact(self._checkpoints)
        else:
            self._checkpoints.begin_segment()
        if self._disk.flush() and self._disk.volume:
            self._disk.volume.free_unneeded(self.state)

    def _step(self, action, *arguments):
        if self.is_frozen or self._is_dead:
            return
        try:
            action(*arguments)
        except Crash:
            self.kill()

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
            self._disk.check_against_live_state(self._world.unix_time())
            self._disk.lose_tail()
        for connection in () if silently else self.connections:
            connection.hang_up()
        self._on_death(self._ordinal)
