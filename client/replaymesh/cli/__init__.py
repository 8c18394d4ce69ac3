"""The `replaymesh` command. Its arguments and its JSON are public; its Python names are not."""

from replaymesh.cli._main import main

__all__ = ["main"]
