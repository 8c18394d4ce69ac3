"""Fixtures that run one test body against the in-process buffer and against shard processes."""

import functools
import itertools

import pytest

from tests.contract.servers import Buffers, SharedServers

_topic_numbers = itertools.count()


@pytest.fixture(scope="session")
def shared_servers(tmp_path_factory):
    servers = SharedServers(tmp_path_factory.mktemp("servers"))
    yield servers
    servers.close()


@pytest.fixture
def buffer_on(shared_servers):
    """`buffer_on(shards, **settings)` gives a new, empty table. 0 shards means in-process."""
    buffers = Buffers(shared_servers)
    yield buffers.new
    buffers.close()


@pytest.fixture(params=[0, 1], ids=["in-process", "one-shard"])
def new_buffer(request, buffer_on):
    """`new_buffer(**settings)`, for behaviour whose answer depends on there being one shard."""
    return functools.partial(buffer_on, request.param)


@pytest.fixture(params=[0, 3], ids=["in-process", "three-shards"])
def any_buffer(request, buffer_on):
    """`any_buffer(**settings)`, for behaviour that is the same however many shards there are."""
    return functools.partial(buffer_on, request.param)


@pytest.fixture
def topic():
    """A name of this test's own, since topics belong to a whole server and servers are shared."""
    return f"topic-{next(_topic_numbers)}"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home folder, with an empty current folder beside it."""
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "home"
