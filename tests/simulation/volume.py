"""A simulated Volume. It frees a value at the first moment at which it may, and has faults."""

from replaymesh.engine.volume import FILE_ADDRESSES, addresses_of, find_damage, holes_in
from replaymesh.model import _store


class Volume:
    def __init__(self, world, size_bytes):
        self.size_bytes, self.index_bytes = size_bytes, 0
        self.fails_writes = self.fails_reads = False
        self.read_seconds = 0.002
        self.write_problem = self._read_problem = None
        self.freed = 0
        #: Set by the running process.
        self.on_done = lambda: None
        self._world, self._random = world, world.new_random()
        self._values = {}
        self._files = self._reads_under_way = 0

    def append(self, table, values):
        if self.fails_writes:
            self._complain("write_problem")
            return None
        self._files += 1
        start = address = self._files * FILE_ADDRESSES
        for value in values:
            self._values[address] = bytes(value)
            address += len(value)
        return start

    def _complain(self, problem):
        setattr(self, problem, "the volume is broken")
        self._world.after(0.3, setattr, self, problem, None)

    def read_problem(self, table):
        return self._read_problem

    def read(self, reading):
        self._reads_under_way += 1
        seconds = self.read_seconds * self._random.random()
        self._world.after(seconds, self._finish, reading, self.on_done)

    def _finish(self, reading, on_done):
        self._reads_under_way -= 1
        if self.fails_reads:
            reading.error = "the volume is broken"
            self._complain("_read_problem")
        else:
            self.fill(reading.message, reading.holes)
            reading.damaged = find_damage(reading)
        reading.is_done = True
        on_done()

    def fill(self, message, holes):
        """A KeyError means that a value was freed while the log still had an item that needs it."""
        for address, at in zip(addresses_of(holes).tolist(), holes["at"].tolist(), strict=True):
            value = self._values[address]
            message[at : at + len(value)] = value

    def damage(self):
        if self._values:
            address = self._random.choice(list(self._values))
            self._values[address] = self._values[address][:-2] + b"!?"

    def free_unneeded(self, state):
        """The journal must be flushed."""
        if self._reads_under_way:
            return
        stores = [part.store for part in state.parts.values() if part.spilled_bytes]
        live = [
            _store.values_in_file(s, file) for s in stores for file in _store.spilled_by_file(s)
        ]
        needed = addresses_of(holes_in(b"".join(live))).tolist()
        kept = {address: self._values[address] for address in needed if address in self._values}
        self.freed += len(self._values) - len(kept)
        self._values = kept
