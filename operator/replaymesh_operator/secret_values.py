"""A buffer's tokens and keys: made once, and found again if a Secret is deleted."""

from __future__ import annotations

import base64
import math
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
FOR_CLIENTS = (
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
    if _was_suspended(observed, spec):
        known = {}  # Deleting the Secret then is how a user replaces the credentials.
    values = {name: known.get(name) or secrets.token_urlsafe(32) for name in _TOKENS}
    for pair in _KEY_PAIRS if spec.encryption else ():
        if all(name in known for name in pair):
            values.update({name: known[name] for name in pair})
        else:
            values.update(zip(pair, (key.decode() for key in zmq.curve_keypair()), strict=True))
    return values


def _was_suspended(observed: Observed, spec: BufferSpec) -> bool:
    """Or may have been: to suspend and resume are two edits, which the operator may have missed."""
    if spec.storage is None:
        return False
    is_stopped = dig(observed.children.get(names.SHARDS), "spec", "replicas") == 0
    missed_edits = observed.generation - observed.status.get("observedGeneration", math.inf)
    return spec.suspend or is_stopped or missed_edits >= 2


def has_new_values(
    observed: Observed, values: Mapping[str, str], before: Mapping[str, str]
) -> bool:
    """Whether the shards' Secret was made, or is about to be, with other values than the last."""
    if shard_secret := observed.children.get(names.SHARD_SECRET):
        return bool(dig(shard_secret, "metadata", "annotations", names.NEW_VALUES))
    return bool(observed.pods) and values != before


def must_stop_all(observed: Observed, has_new_values: bool) -> bool:
    """A kubelet keeps an immutable Secret for as long as any pod on its node uses it.

    So shards that restarted one by one could each get the old values again.
    """
    if not (has_new_values and observed.pods):
        return False
    made_at = dig(observed.children.get(names.SHARD_SECRET), "metadata", "creationTimestamp")
    is_stopping = dig(observed.children.get(names.SHARDS), "spec", "replicas") == 0
    starts = (pod["metadata"]["creationTimestamp"] for pod in observed.pods.values())
    return made_at is None or is_stopping or min(starts) < made_at


def for_clients(values: Mapping[str, str]) -> dict[str, str]:
    return {name: values[name] for name in FOR_CLIENTS if name in values}


def admin_credentials(values: Mapping[str, str]) -> Credentials:
    return Credentials.from_variables(values, token=values[variables.ADMIN_TOKEN_VARIABLE])


def encoded(values: Mapping[str, str]) -> dict[str, str]:
    return {name: base64.b64encode(value.encode()).decode() for name, value in values.items()}


def _decoded(secret: Json | None) -> dict[str, str]:
    data = dig(secret, "data") or {}
    return {name: base64.b64decode(value).decode(errors="replace") for name, value in data.items()}
