"""A buffer's tokens and keys: made once, and found again if a Secret is deleted."""

from __future__ import annotations

import base64
import secrets
from collections.abc import Mapping

import zmq

from replaymesh.model.settings.resource import BufferSpec
from replaymesh.transport import credentials as variables
from replaymesh.transport.credentials import Credentials
from replaymesh_operator import names
from replaymesh_operator.names import Json
from replaymesh_operator.observed import Observed, dig

_TOKENS = (variables.TOKEN_VARIABLE, variables.ADMIN_TOKEN_VARIABLE)
_KEY_PAIRS = (
    (variables.SERVER_PUBLIC_KEY_VARIABLE, variables.SERVER_SECRET_KEY_VARIABLE),
    (variables.CLIENT_PUBLIC_KEY_VARIABLE, variables.CLIENT_SECRET_KEY_VARIABLE),
)
_FOR_CLIENTS = (
    variables.TOKEN_VARIABLE,
    variables.SERVER_PUBLIC_KEY_VARIABLE,
    variables.CLIENT_PUBLIC_KEY_VARIABLE,
    variables.CLIENT_SECRET_KEY_VARIABLE,
)


def secret_values(
    observed: Observed, spec: BufferSpec, remembered: Mapping[str, str]
) -> dict[str, str]:
    """The shards' environment. Running pods cannot learn new values, so old ones come first."""
    if shard_secret := observed.children.get(names.SHARD_SECRET):
        return _decoded(shard_secret)  # It is immutable, so it is as we wrote it.
    known = remembered or for_clients(_decoded(observed.children.get(names.CONNECTION_SECRET)))
    if spec.suspend:
        known = {}  # Deleting the Secret now is how a user replaces the credentials.
    values = {name: known.get(name) or secrets.token_urlsafe(32) for name in _TOKENS}
    for pair in _KEY_PAIRS if spec.encryption else ():
        if all(name in known for name in pair):
            values.update({name: known[name] for name in pair})
        else:
            values.update(zip(pair, (key.decode() for key in zmq.curve_keypair()), strict=True))
    return values


def for_clients(values: Mapping[str, str]) -> dict[str, str]:
    return {name: values[name] for name in _FOR_CLIENTS if name in values}


def admin_credentials(values: Mapping[str, str]) -> Credentials:
    return Credentials.from_variables(values, token=values[variables.ADMIN_TOKEN_VARIABLE])


def encoded(values: Mapping[str, str]) -> dict[str, str]:
    return {name: base64.b64encode(value.encode()).decode() for name, value in values.items()}


def _decoded(secret: Json | None) -> dict[str, str]:
    data = dig(secret, "data") or {}
    return {name: base64.b64decode(value).decode(errors="replace") for name, value in data.items()}
