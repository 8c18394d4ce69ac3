"""Turns a missing optional dependency into advice."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"replaymesh.integrations.{extra} needs {error.name}:"
            f" pip install 'replaymesh[{extra}]', or pip install '.[{extra}]' in a clone",
            name=error.name,
        ) from error
