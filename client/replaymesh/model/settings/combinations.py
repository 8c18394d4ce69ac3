"""What several keys of `fields` mean together, and beside a table's other settings.

These checks are no Rules, as the API server finds them too costly for a thousand fields.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from replaymesh.model.errors import InvalidInput
from replaymesh.model.paths import Path, TupleNames, dotted, prefixes, twin_of, with_names
from replaymesh.model.settings.declaration import suggestion
from replaymesh.model.settings.field import Field
from replaymesh.model.settings.roles import DEFAULT_NEXT, END_FLAGS, role_paths

#: One key, despite its dot. Gym before 0.26 puts it into `info`, and only at a time limit.
TIME_LIMIT_KEY = "TimeLimit.truncated"
#: `next_<x>` follows `<x>` in all but these.
_NOT_FOR_NEXT = ("n_step", "stage", "shared")
#: Release 0.1.0 had none of these, and no jpeg or json.
_ADDED_SETTINGS = frozenset({"n_step", "mutable", "future", "shared", "stage"})
_NEED_EPISODES = "need episodes, which a table with item: group or with stages does not have"
_UNDECLARED = Field()


def about_inside_json(name: str, key: str) -> str:
    return (
        f"{name!r} is inside {key!r}, which has dtype: json and so is one value, with no fields of"
        f" its own. Use {key!r} whole, or make that part a field beside it"
    )


@dataclasses.dataclass
class Declarations:
    """A table's `fields`. A key holds for everything under its path, and for its `next_` twin."""

    by_key: Mapping[str, Field]
    roles: dict[str, str] | None
    has_n_step: bool
    has_episodes: bool

    def __post_init__(self) -> None:
        if (flag := (self.roles or {}).get("truncated", "")).endswith(TIME_LIMIT_KEY):
            self.by_key = {flag: Field(optional=True), **self.by_key}

    @property
    def next_pattern(self) -> str:
        return (self.roles or {}).get("next", DEFAULT_NEXT)

    @functools.cached_property
    def role_paths(self) -> dict[str, str]:
        """Each role's dotted path."""
        paths = role_paths(self.roles)
        return {role: paths[role] for role in paths if self.has_episodes or role not in END_FLAGS}

    @functools.cached_property
    def parents(self) -> set[str]:
        """The dotted paths that have a key under them."""
        return {key[:end] for key in self.by_key for end, mark in enumerate(key) if mark == "."}

    def refuse_inside_json(self, name: str) -> None:
        """For a dotted path that is meant as a field."""
        for key, field in self.by_key.items():
            if field.dtype == "json" and name.startswith(f"{key}."):
                raise InvalidInput(about_inside_json(name, key))

    def keys_for(self, path: Path, names: TupleNames) -> tuple[list[str], list[str]]:
        """The keys that would apply to `<x>` if this is `next_<x>`, and then the path's own."""
        twins = [twin_of(each, self.next_pattern) or () for each in (path, with_names(path, names))]
        return [key for twin in twins for key in prefixes(twin, {})], prefixes(path, names)

    def settings_at(self, path: Path, names: TupleNames) -> dict[str, Any]:
        """Those that are set, unchecked. More specific keys count over less specific ones."""
        settings: dict[str, Any] = {}
        for keys in self.keys_for(path, names) if self.by_key else ():
            for name in _NOT_FOR_NEXT:
                settings.pop(name, None)
            for given in (vars(self.by_key[key]) for key in keys if key in self.by_key):
                settings |= {name: v for name, v in given.items() if v != getattr(Field, name)}
        if settings.get("compress") == "jpeg":
            settings.setdefault("dtype", "uint8")
        else:
            settings.pop("quality", None)  # that of a parent, whose compress does not count here
        return settings

    def field_at(self, path: Path, names: TupleNames) -> Field:
        """Raises InvalidInput if its settings do not go together, or do not suit its role."""
        if not (settings := self.settings_at(path, names)):
            return _UNDECLARED
        name = dotted(with_names(path, names))
        try:
            field = Field(**settings)
        except InvalidInput as error:
            keys = [key for each in self.keys_for(path, names) for key in each]
            origin = " and ".join(repr(key) for key in dict.fromkeys(keys) if key in self.by_key)
            raise InvalidInput(f"field {name!r}, with the settings of {origin}: {error}") from None
        if field.mutable or field.n_step:
            self._check_role(name, field, prefixes(path, names))
        return field

    def _check_role(self, name: str, field: Field, own_keys: list[str]) -> None:
        roles = {role for role, path in self.role_paths.items() if path in own_keys}
        is_flag, is_summed = not roles.isdisjoint(END_FLAGS), self.has_n_step and "reward" in roles
        if field.mutable and (is_flag or "policy_version" in roles):
            why = "its role decides which items exist"
            raise InvalidInput(f"field {name!r} cannot be mutable: {why}")
        if field.mutable and is_summed:
            raise InvalidInput(f"field {name!r} cannot be mutable: batches show its sum over nStep")
        by_role = "last" if is_flag else "sum" if is_summed else None
        if by_role and field.n_step not in (None, by_role):
            raise InvalidInput(
                f"field {name!r} has a role that makes its nStep {by_role}, so it cannot be"
                f" {field.n_step}"
            )

    def check(self, stages: tuple[str, ...]) -> None:
        """Refuse what no step could satisfy."""
        if any(field.dtype == "json" for field in self.by_key.values()):
            for name in (*self.by_key, *(self.roles or {}).values()):
                self.refuse_inside_json(name)
        for key, own in self.by_key.items():
            settings = self.settings_at(path := tuple(key.split(".")), {})
            if own.stage and own.stage not in stages:
                cure = suggestion(own.stage, stages) if stages else "the table has no stages"
                raise InvalidInput(f"field {key!r} has the unknown stage {own.stage!r}: {cure}")
            if not self.has_episodes and (own.stack or own.future):
                raise InvalidInput(f"field {key!r}: stack and future {_NEED_EPISODES}")
            if settings.get("mutable") and (stages or settings.get("shared")):
                raise InvalidInput(f"field {key!r}: mutable cannot be used with stages or shared")
            # What release 0.1.0 refused only at the first step must still open beside other tables.
            is_new = not _ADDED_SETTINGS.isdisjoint(settings) or (
                settings.get("compress") == "jpeg" or settings.get("dtype") == "json"
            )
            if is_new and key not in self.parents:
                self._check_leaf(path, self.field_at(path, {}))
        for stage in stages:
            if all(field.stage != stage for field in self.by_key.values()):
                raise InvalidInput(f"stage {stage!r} has no field: declare one with stage: {stage}")
        if not self.has_episodes and {*END_FLAGS, "next"}.intersection(self.roles or ()):
            raise InvalidInput(f"the roles of end flags and next {_NEED_EPISODES}")

    def _check_leaf(self, path: Path, field: Field) -> None:
        name = dotted(path)
        if field.stage and field.dtype is None:
            raise InvalidInput(
                f"field {name!r} is written at a stage, so declare its dtype, and its shape if it"
                " has one"
            )
        if field.stage and field.compress == "jpeg" and field.shape is None:
            raise InvalidInput(f"field {name!r} is written at a stage, so declare its shape")
        twin = twin_of(path, self.next_pattern)
        if field.future and twin and not self.settings_at(twin, {}).get("future"):
            raise InvalidInput(
                f"field {name!r} is a next_ field: declare future: true on {dotted(twin)!r} instead"
            )
