"""Experience replay for reinforcement learning. The names below are the public API."""

import typing as _typing

from replaymesh._archive import LoadResult
from replaymesh._buffer import Buffer, connect
from replaymesh._mix import Mix
from replaymesh._pack import pack
from replaymesh._serve import Server, serve
from replaymesh._subscription import Subscription
from replaymesh.model.batch import Batch, Ragged, StepBatch
from replaymesh.model.errors import (
    Closed,
    DataWarning,
    Error,
    InvalidInput,
    ProtocolError,
    Timeout,
    Unauthorized,
)
from replaymesh.model.settings.field import Field
from replaymesh.model.settings.table import Table
from replaymesh.session.admin import StageStats, Stats
from replaymesh.session.topics import Message
from replaymesh.session.writer import Writer

if _typing.TYPE_CHECKING:
    from replaymesh._aio import AsyncBuffer, AsyncWriter
else:

    def __getattr__(name: str) -> type:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from replaymesh import _aio

        return getattr(_aio, name)

    def __dir__() -> list[str]:
        return [*globals(), *_LAZY]


#: These need asyncio, which takes long to import.
_LAZY = ("AsyncBuffer", "AsyncWriter")

__version__ = "0.2.0"

__all__ = [
    "AsyncBuffer",
    "AsyncWriter",
    "Batch",
    "Buffer",
    "Closed",
    "DataWarning",
    "Error",
    "Field",
    "InvalidInput",
    "LoadResult",
    "Message",
    "Mix",
    "ProtocolError",
    "Ragged",
    "Server",
    "StageStats",
    "Stats",
    "StepBatch",
    "Subscription",
    "Table",
    "Timeout",
    "Unauthorized",
    "Writer",
    "connect",
    "pack",
    "serve",
]

# Pickles and tracebacks then use these names, and not those of private modules that may move.
for _name in set(__all__).difference(_LAZY):
    globals()[_name].__module__ = __name__
del _name
