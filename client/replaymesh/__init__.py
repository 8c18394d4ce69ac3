"""Experience replay for reinforcement learning. The names below are the public API."""

from replaymesh.core.errors import Error, InvalidInput, Timeout
from replaymesh.core.settings import Field, Table

__all__ = ["Error", "Field", "InvalidInput", "Table", "Timeout"]
