"""The secrets that a connection presents, and the environment variables that carry them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from replaymesh.model.errors import InvalidInput

ADDRESS_VARIABLE = "REPLAYMESH_ADDRESS"
TOKEN_VARIABLE = "REPLAYMESH_TOKEN"
SERVER_PUBLIC_KEY_VARIABLE = "REPLAYMESH_SERVER_PUBLIC_KEY"
CLIENT_PUBLIC_KEY_VARIABLE = "REPLAYMESH_CLIENT_PUBLIC_KEY"
CLIENT_SECRET_KEY_VARIABLE = "REPLAYMESH_CLIENT_SECRET_KEY"
# Only shards and the operator hold these two.
ADMIN_TOKEN_VARIABLE = "REPLAYMESH_ADMIN_TOKEN"
SERVER_SECRET_KEY_VARIABLE = "REPLAYMESH_SERVER_SECRET_KEY"

_CURVE_VARIABLES = (
    SERVER_PUBLIC_KEY_VARIABLE,
    CLIENT_PUBLIC_KEY_VARIABLE,
    CLIENT_SECRET_KEY_VARIABLE,
)


@dataclasses.dataclass(frozen=True, repr=False)
class Credentials:
    """A token and, with encryption, CURVE keys in Z85. It has no `repr`, to stay out of logs."""

    token: str | None = None
    server_public_key: str | None = None
    client_public_key: str | None = None
    client_secret_key: str | None = None

    @staticmethod
    def from_variables(variables: Mapping[str, str], token: str | None = None) -> Credentials:
        """Read the environment, or a Secret's keys. `token` overrides the one found there."""
        if token is not None and not isinstance(token, str):
            raise InvalidInput(f"token must be a str, got a {type(token).__name__}")
        keys = [variables.get(name) or None for name in _CURVE_VARIABLES]
        for name, key in zip(_CURVE_VARIABLES, keys, strict=True):
            if any(keys) and len(key or "") != 40:
                raise InvalidInput(f"with encryption, {name} must be a CURVE key of 40 characters")
        return Credentials(token or variables.get(TOKEN_VARIABLE) or None, *keys)
