"""The secrets that a connection presents, and the environment variables that carry them.

No message here may quote a secret.
"""

from __future__ import annotations

import dataclasses
import re
import string
import struct
from collections.abc import Mapping

import zmq
from zmq.utils import z85

from replaymesh.model.errors import InvalidInput

ADDRESS_VARIABLE = "REPLAYMESH_ADDRESS"
TOKEN_VARIABLE = "REPLAYMESH_TOKEN"
SERVER_PUBLIC_KEY_VARIABLE = "REPLAYMESH_SERVER_PUBLIC_KEY"
CLIENT_PUBLIC_KEY_VARIABLE = "REPLAYMESH_CLIENT_PUBLIC_KEY"
CLIENT_SECRET_KEY_VARIABLE = "REPLAYMESH_CLIENT_SECRET_KEY"
# Only shards and the operator hold these two.
ADMIN_TOKEN_VARIABLE = "REPLAYMESH_ADMIN_TOKEN"
SERVER_SECRET_KEY_VARIABLE = "REPLAYMESH_SERVER_SECRET_KEY"

SERVER_PAIR = (SERVER_PUBLIC_KEY_VARIABLE, SERVER_SECRET_KEY_VARIABLE)
CLIENT_PAIR = (CLIENT_PUBLIC_KEY_VARIABLE, CLIENT_SECRET_KEY_VARIABLE)
#: What files and copying leave round a value. No key or address has any of these.
WRAPPING = string.whitespace + "\"'\xa0\u200b\ufeff"

_KEY_LENGTH = 40
#: What may have happened to a secret on its way here, each with its cure.
_SLIPS = {
    r"[\r\n]\Z": "ends with a newline, as if read from a file: strip it",
    r"^\s|\s\Z": "starts or ends with white space: strip it",
    r"^\ufeff": "starts with a byte order mark: read its file with encoding='utf-8-sig'",
    r"""^b(["']).*\1\Z""": "looks like str() of bytes: decode them instead",
    r"""^(["']).*\1\Z""": "is in quotes: remove them",
    r"(?i)^bearer ": "starts with 'Bearer': leave that out",
    r"^(export )?REPLAYMESH_\w+=": "starts with its variable's name: give only the value",
    r"^\$\{?\w+\}?\Z": "looks like a variable that nothing has expanded: give its value",
    # The operator's tokens have 43 characters, and keys have 40.
    r"^([A-Za-z0-9+/]{58}|[A-Za-z0-9+/]{54})==\Z": "looks like base64 from a Secret: decode it",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Credentials:
    """A token and, with encryption, CURVE keys in Z85. It has no `repr`, to stay out of logs."""

    token: str | None = None
    server_public_key: str | None = None
    client_public_key: str | None = None
    client_secret_key: str | None = None

    @staticmethod
    def from_variables(variables: Mapping[str, str], token: object = None) -> Credentials:
        """Read the environment, or a Secret's keys. `token` overrides the one found there."""
        text = token_text(token) or variables.get(TOKEN_VARIABLE) or None
        if not any(variables.get(name) for name in (SERVER_PUBLIC_KEY_VARIABLE, *CLIENT_PAIR)):
            return Credentials(text)
        server_key = _read_key(variables, SERVER_PUBLIC_KEY_VARIABLE)
        return Credentials(text, server_key, *read_key_pair(variables, CLIENT_PAIR))

    def to_variables(self) -> dict[str, str]:
        names = (TOKEN_VARIABLE, SERVER_PUBLIC_KEY_VARIABLE, *CLIENT_PAIR)
        return {name: v for name, v in zip(names, dataclasses.astuple(self), strict=True) if v}


def token_text(token: object) -> str | None:
    if isinstance(token, bytes):
        return token.decode(errors="surrogateescape")  # as Python decodes the environment
    if token is not None and not isinstance(token, str):
        raise InvalidInput(f"token must be the text itself, got a {type(token).__name__}")
    return token


def find_slip(secret: str) -> str | None:
    """What seems to be wrong with it. A token is never mended, since any text may be one."""
    for slip, about in _SLIPS.items():
        if re.search(slip, secret):
            return about
    return None if secret.isprintable() else "has a character that cannot be printed: remove it"


def read_key_pair(variables: Mapping[str, str], names: tuple[str, str]) -> tuple[str, str]:
    """A public key and its secret key. With two that do not match, ZeroMQ just never connects."""
    public, secret = (_read_key(variables, name) for name in names)
    if zmq.curve_public(secret.encode()).decode() != public:
        raise InvalidInput(
            f"{names[0]} does not belong to {names[1]}: set both from one pair, in that order"
        )
    return public, secret


def _read_key(variables: Mapping[str, str], name: str) -> str:
    key = variables.get(name, "").strip(WRAPPING)
    if len(key) == _KEY_LENGTH and _is_z85(key):
        return key
    if not key:
        problem = "is not set: set all the keys, or none for a buffer without encryption"
    elif len(key) == _KEY_LENGTH:
        problem = "is not Z85 text: copy it again"
    else:
        problem = (
            find_slip(variables[name].strip())
            or f"has {len(key)}: copy all of it, and in a shell put it in single quotes"
        )
    raise InvalidInput(
        f"with encryption, {name} must be a CURVE key of {_KEY_LENGTH} characters, and it {problem}"
    )


def _is_z85(key: str) -> bool:
    try:
        z85.decode(key)
    except (KeyError, ValueError, struct.error):
        return False
    return True
