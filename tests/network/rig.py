"""A buffer on the far side of a shaped link, for tests and benchmarks. It needs root."""

import contextlib
import dataclasses
import enum
import os
import secrets
from unittest import mock

import replaymesh as rm
from replaymesh._secrets import make_secrets
from replaymesh.protocol import messages as m
from replaymesh.transport.credentials import Credentials
from tests.failures.support import MIB, Shard, ask, config_for
from tests.network.hosts import DIES_WITH_PARENT, Job, scratch_folder
from tests.network.network import Link, Network

__all__ = ["Link", "Rig", "Route"]

_PORT = 7450


class Route(enum.StrEnum):
    """What the client can reach."""

    DIRECT = "direct"
    ONE_ADDRESS = "one-address"
    #: Only a port on its own loopback, from which a tunnel leads to shard 0.
    FORWARDER = "forwarder"


class Rig(contextlib.ExitStack):
    """Each shard has a host of its own. All want a token, and by default encryption unless direct.

    At first `members` of them belong to the buffer, by default all. `settings` are the table's.
    """

    def __init__(
        self, link, route=Route.DIRECT, *, shards=3, members=None, encryption=None, **settings
    ):
        super().__init__()
        self.network, self._route = Network(link, shards), route
        self._endpoints = [f"{address}:{_PORT}" for address in self.network.addresses]
        self._config = config_for(self._endpoints[:members], **settings)
        self._encryption = route is not Route.DIRECT if encryption is None else encryption

    def __enter__(self):
        try:
            self.enter_context(self.network)
            self._start_shards()
            self.address = self._open_route()
        except BaseException:
            self.close()
            raise
        return self

    def _start_shards(self):
        unrelated = {k: v for k, v in os.environ.items() if not k.startswith("REPLAYMESH_")}
        self.enter_context(mock.patch.dict(os.environ, unrelated, clear=True))
        made = make_secrets(secrets.token_hex(16), self._encryption)
        self._credentials = Credentials.from_variables(made)
        os.environ.update(self._credentials.to_variables())
        scratch = self.enter_context(scratch_folder())
        flags = {"host": "0.0.0.0", "port": _PORT, "memory": 1024 * MIB, "log_level": "info"}
        self.shards = []
        for ordinal, server in enumerate(self.network.servers):
            # A folder each, or one shard's config would be rewritten while another reads it.
            (folder := scratch / str(ordinal)).mkdir()
            with server.entered():
                shard = Shard(
                    folder, self._config, ordinal, secrets=made, launcher=DIES_WITH_PARENT, **flags
                )
            self.shards.append(self.enter_context(shard))
        self.ask_each_shard(m.Hello())

    def _open_route(self):
        if self._route is Route.DIRECT:
            return self._endpoints[0]
        self.network.admit_only_public_address()
        if self._route is Route.FORWARDER:
            return self.network.forward(_PORT)
        return f"{self.network.public_address}:{_PORT}"

    def admit_all_shards(self):
        members = {"shards": len(self._endpoints), "endpoints": tuple(self._endpoints)}
        config = dataclasses.replace(self._config, epoch=2, **members)
        self.ask_each_shard(m.Configure(config.to_json()))

    def connect(self):
        """Across the link. The client is left to find out what it can reach."""
        return rm.connect(self.address)

    def ask_each_shard(self, request):
        """Their answers, got without crossing the link."""

        def ask_each():
            return [ask(endpoint, request, self._credentials) for endpoint in self._endpoints]

        with Job(self.network.servers[0], ask_each) as job:
            return job.result()

    def start_beside_shards(self, function, *arguments):
        """A `Job` that calls `function(buffer, *arguments)`, and does not use the link."""
        host, address = self.network.servers[0], self._endpoints[0]
        return self.enter_context(Job(host, _with_buffer, address, function, arguments))

    def start_beside_client(self, function, *arguments):
        """The same, on the client's side: another process that shares its link and its route."""
        host = self.network.client
        return self.enter_context(Job(host, _with_buffer, self.address, function, arguments))

    def beside_shards(self, function, *arguments):
        return self.start_beside_shards(function, *arguments).result()


def _with_buffer(address, function, arguments):
    with rm.connect(address) as buffer:
        return function(buffer, *arguments)
