"""A clock, a scheduler and a faulty network, all in memory and all driven by one seed."""

import hashlib
import heapq
import itertools
import random
from collections import Counter

from greenlet import getcurrent, greenlet

from replaymesh.protocol import channel, wire
from replaymesh.protocol import messages as m

UID = "simulated"
_UNIX_START = 1_800_000_000.0


class Link:
    """Carries one message at a time, for all the nodes behind it and in both directions."""

    def __init__(self, nodes, bytes_per_second):
        self.nodes, self._bytes_per_second = nodes, bytes_per_second
        self._free_at = 0.0

    def carry(self, size, ready_at):
        """Returns when the message is through."""
        self._free_at = max(self._free_at, ready_at) + size / self._bytes_per_second
        return self._free_at


class World:
    """Each client is a greenlet that runs until it waits, so nothing happens at the same time."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.time = 0.0
        #: The running shard process of each ordinal.
        self.processes = {}
        #: The chances that a message is lost, arrives twice, or is held up and overtaken.
        self.loss = self.repetition = self.delay = 0.0
        #: Pairs of node names, in both orders, between which nothing gets through.
        self.cuts = []
        #: Narrow links. Between all other nodes, the size of a message does not matter.
        self.links = []
        #: Whether clients reach only one address, behind which any shard may answer.
        self.has_one_address = False
        self.story = []
        #: How often each reason for a refusal, and each kind of failure, was answered.
        self.seen = Counter()
        #: Of every message and its time: two runs that agree on it were the same run.
        self.trace = hashlib.sha256()
        self._events = []
        self._numbers = itertools.count()
        self._scheduler = getcurrent()
        self._tasks = []

    def now(self):
        return self.time

    def unix_time(self):
        return _UNIX_START + self.time

    def new_random(self):
        return random.Random(self.random.getrandbits(64))

    def tell(self, what):
        self.story.append(f"{self.time:7.3f} {what}")

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.time + seconds, next(self._numbers), action, arguments))

    def spawn(self, function, *arguments):
        task = greenlet(lambda: function(*arguments), self._scheduler)
        self._tasks.append(task)
        self.after(0, task.switch)
        return task

    def suspend(self):
        self._scheduler.switch()

    def sleep(self, seconds):
        self.after(seconds, getcurrent().switch)
        self.suspend()

    def run(self, main):
        task = self.spawn(main)
        try:
            while not task.dead:
                self.time, _, action, arguments = heapq.heappop(self._events)
                action(*arguments)
        finally:
            for task in self._tasks:
                task.throw()

    def is_cut(self, one, other):
        return (one, other) in self.cuts

    def transmit(self, source, target, frames, deliver, *arguments, may_repeat=True):
        """Returns when the message will have passed the narrow links on its way."""
        chance = self.random.random
        frames = [bytes(frame) for frame in frames]
        size, through_at = sum(map(len, frames)), self.time
        self.trace.update(b"%f %d %b" % (self.time, size, frames[0][:64]))
        if self.is_cut(source, target) or chance() < self.loss:
            return through_at
        for link in self.links:
            if (source in link.nodes) != (target in link.nodes):
                through_at = link.carry(size, through_at)
        for _ in range(1 + (chance() < self.repetition and may_repeat)):
            seconds = 3 * chance() ** 2 if chance() < self.delay else 0.001
            self.after(through_at - self.time + seconds, deliver, *arguments, frames)
        return through_at


class Connection:
    """Like a TCP connection, it leads to one process, and never to that one's replacement."""

    def __init__(self, channel, shard, process):
        self.channel, self.shard, self.process = channel, shard, process
        process.connections.append(self)

    def reply(self, call, reply, payload):
        frames = wire.encode_reply(call, reply, payload)
        return self.channel.world.transmit(
            self.process.name, self.channel.name, frames, self._arrive
        )

    def _arrive(self, frames):
        self.channel.take(self, wire.decode_reply(frames))

    def hang_up(self):
        if not self.channel.world.is_cut(self.process.name, self.channel.name):
            self.channel.world.after(0.002, self.channel.take, self, (0, None, b""))


class Channel(channel.Channel):
    def __init__(self, world, name, is_admin=False, on_arrival=None):
        self.world, self.name, self.is_admin, self.now = world, name, is_admin, world.now
        self.is_relayed = world.has_one_address and not is_admin
        self._on_arrival = on_arrival or self.wake
        self._connections = {}
        self._arrivals = []
        self._sleeper = None
        self._sleeps = 0

    def route(self, config):
        for shard in [shard for shard in self._connections if shard >= len(config.endpoints)]:
            self.reset(shard)

    def send(self, shard, call, request, payload):
        if shard not in self._connections:
            process = self.world.processes.get(self._entry() if self.is_relayed else shard)
            if process is None or process.is_frozen or self.world.is_cut(self.name, process.name):
                return False
            self._connections[shard] = Connection(self, shard, process)
        connection = self._connections[shard]
        process = connection.process
        frames = wire.encode_request(call, wire.addressee(shard, UID, None), request, payload)
        # Pieces rely on TCP in this: two replies to one call would be mixed.
        may_repeat = not isinstance(request, m.Forward | m.Forwarded)
        self.world.transmit(
            self.name, process.name, frames, process.receive, connection, may_repeat=may_repeat
        )
        return True

    def _entry(self):
        """As a load balancer chooses."""
        return self.world.random.choice(sorted(self.world.processes) or [0])

    def take(self, connection, arrival):
        if self._connections.get(connection.shard) is connection:
            self._arrivals.append((connection.shard, *arrival))
            if arrival[1] is None:
                self.reset(connection.shard)
            self._on_arrival()

    def receive(self):
        arrivals, self._arrivals = self._arrivals, []
        return arrivals

    def block(self, seconds):
        if not self._arrivals:
            self._sleeper, self._sleeps = getcurrent(), self._sleeps + 1
            # A little over, so that rounding never leaves a deadline just ahead.
            self.world.after(seconds + 1e-6, self._resume, self._sleeps)
            self.world.suspend()

    def wake(self):
        if self._sleeper is not None:
            self.world.after(0, self._resume, self._sleeps)

    def _resume(self, sleep):
        if self._sleeper is not None and sleep == self._sleeps:
            sleeper, self._sleeper = self._sleeper, None
            sleeper.switch()

    def reset(self, shard):
        self._connections.pop(shard, None)

    def close(self):
        self._connections.clear()
