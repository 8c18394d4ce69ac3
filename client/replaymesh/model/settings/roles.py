"""The `roles` setting: the paths that have the reserved meanings."""

from __future__ import annotations

import itertools
import re

from replaymesh.model.containers import as_mapping
from replaymesh.model.errors import InvalidInput, shown
from replaymesh.model.paths import dotted_key
from replaymesh.model.settings.declaration import Setting, suggestion

MAX_PATH_LENGTH = 512
#: One `*`, with text before or after it.
NEXT_PATTERN = r"^([^*]+\*[^*]*|\*[^*]+)$"
DEFAULT_NEXT = "next_*"


def _path_of(meaning: str) -> Setting:
    return Setting("string", f"The dotted path of {meaning}.", max_length=MAX_PATH_LENGTH)


#: Each of these is also the path that has the role by default.
PATH_ROLES = {
    "reward": _path_of("the reward"),
    "terminated": _path_of("the flag for an end with nothing to bootstrap from"),
    "truncated": _path_of("the flag for an end by a time limit"),
    "done": _path_of("the flag for an end of either kind"),
    "value": _path_of("the value estimate, for tdLambda"),
    "policy_version": _path_of("the policy's version, for maxPolicyLag"),
}
ROLES = PATH_ROLES | {
    "next": Setting(
        "string",
        "The pattern of the following step's fields, where * stands for this step's.",
        pattern=NEXT_PATTERN,
        max_length=MAX_PATH_LENGTH,
    )
}
#: The role is named after a field, but in a manifest every other name is in camelCase.
ALIASES = {"policyVersion": "policy_version"}
END_FLAGS = ("terminated", "truncated", "done")
SAME_PATH_MESSAGE = "roles gives two roles to one path"


def checked_roles(given: object) -> dict[str, str] | None:
    """None if there are none, so that such a table is sent as release 0.1.0 expects it."""
    if given is None:
        return None
    if (entries := as_mapping(given)) is None:
        raise InvalidInput(f"roles must map roles to dotted paths, got {shown(given)}")
    roles: dict[str, str] = {}
    for key, path in entries.items():
        role = ALIASES.get(key, key)
        if role not in ROLES:
            is_reversed = isinstance(path, str) and path in ROLES
            cure = f"write {path}: {key}" if is_reversed else suggestion(key, ROLES)
            raise InvalidInput(f"roles has no role {key!r}: {cure}")
        if path is None:
            continue
        if role in roles:
            raise InvalidInput(f"roles names {role} twice")
        path = dotted_key(path) if isinstance(path, tuple) else path
        if role == "next" and not (isinstance(path, str) and re.fullmatch(NEXT_PATTERN, path)):
            raise InvalidInput(
                'roles.next must be a pattern with one * for the name, such as "next.*" or'
                f' "*_next", got {shown(path)}'
            )
        roles[role] = ROLES[role].checked(f"roles.{role}", path)
    for one, other in itertools.combinations(roles.keys() & PATH_ROLES, 2):
        if roles[one] == roles[other]:
            raise InvalidInput(f"{SAME_PATH_MESSAGE}: {roles[one]!r}")
    return {role: roles[role] for role in ROLES if role in roles} or None


def role_paths(roles: dict[str, str] | None) -> dict[str, str]:
    """Each role's dotted path. A path that was given another role loses its default one."""
    given = {role: path for role, path in (roles or {}).items() if role in PATH_ROLES}
    return {role: role for role in PATH_ROLES if role not in given.values()} | given
