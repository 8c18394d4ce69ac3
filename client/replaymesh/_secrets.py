"""The token and keys that `serve` gives its shards."""

from __future__ import annotations

import os

import zmq

from replaymesh.model.errors import InvalidInput
from replaymesh.session.notices import warn
from replaymesh.transport.credentials import (
    CLIENT_PAIR,
    SERVER_PAIR,
    TOKEN_VARIABLE,
    find_slip,
    read_key_pair,
    token_text,
)


def make_secrets(token: object, encryption: bool) -> dict[str, str]:
    """By the names of their variables."""
    made = _keys() if encryption else {}
    if not (text := token_text(token)):
        return made
    if not text.isprintable():
        raise InvalidInput(f"a token must be printable text, and this one {find_slip(text)}")
    if slip := find_slip(text):
        warn(f"clients must give the token exactly as it is, and it {slip}")
    return {TOKEN_VARIABLE: text} | made


def _keys() -> dict[str, str]:
    """Keys from the environment let clients carry on after the whole server is restarted."""
    names = (*SERVER_PAIR, *CLIENT_PAIR)
    missing = [name for name in names if not os.environ.get(name)]
    if not missing:
        keys = [*read_key_pair(os.environ, SERVER_PAIR), *read_key_pair(os.environ, CLIENT_PAIR)]
    else:
        if len(missing) < len(names):
            warn(
                "this server makes new keys, so clients with those in the environment cannot"
                f" connect: to keep them, also set {' and '.join(missing)}"
            )
        keys = [key.decode() for _ in range(2) for key in zmq.curve_keypair()]
    return dict(zip(names, keys, strict=True))
