"""Experience replay for reinforcement learning. The names below are the public API."""

from replaymesh._buffer import Buffer, connect
from replaymesh._serve import Server, serve
from replaymesh.core.batch import Batch, Ragged
from replaymesh.core.client.topics import Message
from replaymesh.core.client.upkeep import Stats
from replaymesh.core.client.writer import Writer
from replaymesh.core.errors import Closed, Error, InvalidInput, ProtocolError, Timeout, Unauthorized
from replaymesh.core.settings import Field, Table

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "Buffer",
    "Closed",
    "Error",
    "Field",
    "InvalidInput",
    "Message",
    "ProtocolError",
    "Ragged",
    "Server",
    "Stats",
    "Table",
    "Timeout",
    "Unauthorized",
    "Writer",
    "connect",
    "serve",
]

# Pickles and tracebacks then use these names, and not those of private modules that may move.
for _name in __all__:
    globals()[_name].__module__ = __name__
del _name
