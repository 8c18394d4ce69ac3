"""Shard processes shared between tests: each test adds tables of its own to a running buffer."""

import contextlib
import dataclasses
import itertools
import warnings

import replaymesh as rm
from replaymesh.model.config import MAX_TABLES, BufferConfig
from replaymesh.protocol.messages import Hello
from replaymesh.transport.addresses import join_address, split_address
from replaymesh.transport.credentials import Credentials
from replaymesh.transport.requests import ask_any, ask_shards

#: With these, an item's mass is its priority.
PLAIN = {"alpha": 1, "epsilon": 0}
_NO_TOKEN = Credentials.from_variables({}, None)
_UNDELIVERED = "closing table .* dropped .*(no shard had confirmed|could not give back)"


class SharedServers:
    def __init__(self, folder):
        #: Has a directory for each server whose tables spill.
        self._folder = folder
        self._servers = {}
        self._retired = []
        self._names = (f"table-{number}" for number in itertools.count())

    def add_table(self, shards, settings):
        """The address and the name of a new table, added the way the operator adds one."""
        table = rm.Table(name=next(self._names), **settings)
        if (key := (shards, bool(table.spill))) not in self._servers:
            if table.spill:
                self.directory = self._folder / table.name
            directory = self.directory if table.spill else None
            self._servers[key] = rm.serve([table], shards=shards, directory=directory)
            return self._servers[key].address, table.name
        address = self._servers[key].address
        welcome, _ = ask_any(address, _NO_TOKEN, Hello(), 30)
        config = BufferConfig.from_json(welcome.config)
        if len(config.tables) == MAX_TABLES:
            self._retired.append(self._servers.pop(key))
            return self.add_table(shards, settings)
        config = dataclasses.replace(config, epoch=config.epoch + 1, tables=(*config.tables, table))
        host, _ = split_address(address)
        endpoints = [join_address(host, split_address(each)[1]) for each in config.endpoints]
        reports = ask_shards(
            dict(enumerate(endpoints)), config.uid, _NO_TOKEN, config=config, timeout=30
        )
        for report in reports.values():
            if isinstance(report, Exception):
                raise report
        return address, table.name

    def spilling(self, shards):
        """The server that has the last table that spills. Its files are in `directory`."""
        return self._servers[shards, True]

    def close_retired(self):
        while self._retired:
            self._retired.pop().close()

    def close(self):
        self._retired += self._servers.values()
        self._servers.clear()
        self.close_retired()


class Buffers:
    """One test's buffers."""

    def __init__(self, servers):
        self._servers = servers
        self._opened = []

    def new(self, shards, seed=0, **settings):
        if shards == 0:
            buffer = rm.Buffer(seed=seed, **settings)
        else:
            address, name = self._servers.add_table(shards, settings)
            buffer = rm.connect(address, table=name, seed=seed)
        self._opened.append(buffer)
        return buffer

    def close(self):
        while self._opened:
            # A test of waiting may leave steps that no table will ever take.
            with contextlib.suppress(rm.Timeout), warnings.catch_warnings():
                # A busy shard misses so short a deadline, and some tests make warnings errors.
                warnings.filterwarnings("ignore", _UNDELIVERED, rm.DataWarning)
                self._opened.pop().close(timeout=0.05)
        self._servers.close_retired()
