"""Turns a missing optional dependency into advice."""

import contextlib
from collections.abc import Iterator


def how_to_install(extra: str) -> str:
    """The first form needs no index that has ReplayMesh: pip finds it installed."""
    return f"pip install 'replaymesh[{extra}]', or pip install '.[{extra}]' in a clone"


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """For the imports of the integration that has this extra's name."""
    try:
        yield
    except ImportError as error:
        is_absent = isinstance(error, ModuleNotFoundError)
        needed = error.name if is_absent else f"another release of a library ({error})"
        raise (ModuleNotFoundError if is_absent else ImportError)(
            f"replaymesh.integrations.{extra} needs {needed}: {how_to_install(extra)}",
            name=error.name,
        ) from error
