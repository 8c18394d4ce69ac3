"""Where a Stable-Baselines3 model's buffer comes from, in a form that is safe to save.

`model.save` pickles `replay_buffer_kwargs` and writes their `repr`, and people share those files.
"""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Callable
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

import replaymesh as rm
from replaymesh import _archive, _buffer
from replaymesh._recording.cautions import Cautions
from replaymesh.model.arrays import describe
from replaymesh.model.settings.table import table_to_manifest
from replaymesh.transport.credentials import TOKEN_VARIABLE, Credentials

#: How long `load_replay_buffer` looks for the model's buffer.
PROBE_SECONDS = 3.0
#: By address, so that a program can load a model which it has saved, and train on.
_credentials: dict[str, Credentials] = {}
_PASS_IT = "pass replay_buffer_kwargs={'buffer': ...} to load"


class Source:
    """A function that gives the buffer. Pickles name this class and its arguments, so they stay."""

    def __init__(
        self,
        given: rm.Buffer | Callable[[], rm.Buffer] | None,
        place: tuple[str, str] | None = None,
        has_no_secret: bool = False,
    ) -> None:
        """Without `given`, it connects to `place`: an address and a table."""
        self._given, self._place = given, place
        self._has_no_secret = has_no_secret or given is rm.connect
        #: None until the buffer has been seen.
        self._secrets: list[str] | None = None
        if isinstance(given, rm.Buffer):
            self._note(given)

    def __call__(self, timeout: float | None = 60) -> rm.Buffer:
        """`timeout` is for connecting, where that is not up to a function of the user's."""
        given = self._given
        if isinstance(given, rm.Buffer):
            return given
        if given is None:
            buffer = self._connect(timeout)
        elif given is rm.connect:
            buffer = rm.connect(timeout=timeout)
        elif (
            isinstance(given, functools.partial)
            and given.func is rm.connect
            and len(given.args) < 5
        ):
            buffer = given(timeout=given.keywords.get("timeout", timeout))
        else:
            buffer = given()
        if not isinstance(buffer, rm.Buffer):
            raise rm.InvalidInput(
                f"the function for buffer must return one, got {describe(buffer)}"
            )
        self._note(buffer)
        return buffer

    def _connect(self, timeout: float | None) -> rm.Buffer:
        if self._place is None:
            raise rm.InvalidInput(f"the saved model does not say where its buffer is: {_PASS_IT}")
        address, table = self._place
        if address in _credentials:
            with contextlib.suppress(rm.Unauthorized):
                return _buffer._connect(address, _credentials[address], table, None, timeout)
        try:
            return rm.connect(address, table, timeout=timeout)
        except rm.Unauthorized as error:
            raise rm.Unauthorized(
                f"{error}. A saved model holds no token: set {TOKEN_VARIABLE}, or {_PASS_IT}"
            ) from None
        except rm.Timeout as error:
            raise rm.Timeout(f"{error}. If the model's buffer has moved, {_PASS_IT}") from None

    def _note(self, buffer: rm.Buffer) -> None:
        self._secrets = []
        if buffer._remote is not None:
            address, credentials = buffer._remote.address, buffer._remote.credentials
            self._place, _credentials[address] = (address, buffer.settings.name), credentials
            self._secrets = [s for s in (credentials.token, credentials.client_secret_key) if s]

    def __reduce__(self) -> tuple[Any, ...]:
        function = self._given if callable(self._given) else None
        if function is not None and not self._has_no_secret and self._may_reveal(function):
            function = None
        return Source, (function, self._place, True)

    def _may_reveal(self, function: Callable[[], rm.Buffer]) -> bool:
        """A closure or a partial is pickled with its values."""
        try:
            if self._secrets is None:
                self()
            pickled = cloudpickle.dumps(function)
        except Exception:  # Whatever the user's function raises, or cannot be pickled for.
            return True
        secrets = (secret.encode(errors="surrogatepass") for secret in self._secrets or ())
        return any(secret in pickled for secret in secrets)

    def __repr__(self) -> str:
        return "a buffer" if self._place is None else "table {1!r} at {0}".format(*self._place)


class Copy:
    """Unpickles as an in-process buffer with a connected one's settings and items."""

    def __init__(self, buffer: rm.Buffer, timeout: float | None) -> None:
        file = io.BytesIO()
        left = _archive.write(file, [buffer._table], timeout)
        self._arguments = table_to_manifest(buffer.settings), file.getvalue()
        self.warnings = [_archive.describe_left(table, count) for table, count in left.items()]

    def __reduce__(self) -> tuple[Any, ...]:
        return _buffer._restore, self._arguments


def origin_of(buffer: rm.Buffer) -> tuple[Any, ...]:
    """The same for as long as nothing is written to the table."""
    return buffer.address, buffer.settings.name, buffer.stats().inserted


def joined(
    saved: rm.Buffer,
    origin: tuple[Any, ...] | None,
    live: rm.Buffer | None,
    source: Source,
    timeout: float | None,
    cautions: Cautions,
) -> tuple[rm.Buffer, bool]:
    """The buffer for a model that has read `saved` to go on with, and whether it has those items.

    `origin` is None if the file came from an in-process buffer.
    """
    try:
        if live is None or live.address is None:
            live = source(PROBE_SECONDS)
        if live.address is None:
            return saved, True
        if not live.stats(timeout=PROBE_SECONDS).shards:
            raise rm.Timeout("no shard answers")
    except rm.Error as error:
        cautions.add(
            "unreachable",
            "the file's transitions are kept in this process, since the model's buffer cannot be"
            f" reached ({error}): to share them, load the file again once it can",
        )
        return saved, True
    name, held = live.settings.name, len(live)
    if held == 0:
        file = io.BytesIO()
        _archive.write(file, [saved._table], timeout)
        file.seek(0)
        try:
            _, losses = _archive.read(file, [live._table], True, timeout)[name]
        except rm.InvalidInput as error:
            raise rm.InvalidInput(f"cannot load the replay buffer: {error}") from None
        for message in losses:
            cautions.add(message, message)
    elif origin != origin_of(live) or held != len(saved):
        cautions.add(
            "not empty",
            f"table {name!r} already holds {held} items, which others may have written, so the"
            f" file's {len(saved)} were not loaded into it, and the model goes on with"
            f" {'the table' if origin else 'the latter, in this process'}: to replace the table's"
            " items, call model.replay_buffer.reset() before loading",
        )
        return (live, False) if origin else (saved, True)
    return live, True
