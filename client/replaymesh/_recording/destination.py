"""The table that recorded steps go to: what it calls their fields, and which fields it has."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from replaymesh._buffer import Buffer
from replaymesh.model.arrays import describe
from replaymesh.model.errors import DataWarning, InvalidInput
from replaymesh.model.paths import dotted
from replaymesh.model.schema import Schema
from replaymesh.model.settings.field import Field


class Destination:
    def __init__(self, buffer: Buffer, timeout: float | None) -> None:
        if not isinstance(buffer, Buffer):
            raise InvalidInput(
                f"buffer must come from rm.Buffer or rm.connect, got {describe(buffer)}"
            )
        if buffer.settings.item == "group":
            raise InvalidInput(
                f"table {buffer.settings.name!r} has item: group, whose items do not follow an"
                " environment's episodes: record into item: episode, or call extend for each group"
            )
        self.buffer, self._timeout = buffer, timeout
        roles = buffer.settings.roles or {}
        names = {"next_obs": roles.get("next", "next_*").replace("*", "obs")}
        for role in ("reward", "terminated", "truncated", "policy_version"):
            names[role] = roles.get(role, role)
        self._done = roles.get("done")
        #: Dotted paths by default name, where the table's `roles` make them differ.
        self._moved: dict[str, str] = {name: path for name, path in names.items() if path != name}

    def renamed(self, steps: dict[str, Any]) -> dict[str, Any]:
        """The steps, with their reserved fields where the table's `roles` look for them."""
        if not self._moved and not self._done:
            return steps
        result = {name: value for name, value in steps.items() if name not in self._moved}
        for name, path in self._moved.items():
            if name not in steps:
                continue
            if found_at(result, path) is None:
                result = _placed(result, path.split("."), steps[name], name)
            elif name in ("reward", "policy_version"):
                result[name] = steps[name]  # The role is another field's, such as a shaped reward.
            else:
                raise InvalidInput(_taken(name, path))
        if self._done and found_at(result, self._done) is None:
            terminated = steps["terminated"]
            done = terminated | steps["truncated"].reshape(terminated.shape)
            result = _placed(result, self._done.split("."), done, "done")
        return result

    def path_of(self, name: str) -> str:
        """Where the table has the field with this default name."""
        return self._moved.get(name, name)

    def schema(self) -> Schema | None:
        """None if nothing has been written to the table."""
        table, session = self.buffer._table, self.buffer._session
        with session.lock:
            layout = table.layout or table.find_layout(session.begin_wait(self._timeout))
        return None if layout is None else layout.schema

    def declare(self, steps: Any, paths: Iterable[str], write: Callable[[Buffer], None]) -> None:
        """Give a new table the fields of the steps that `write` writes, with these paths ragged.

        It also settles that the steps' tuples are meant as fields, which a writer would question.
        """
        settings = self.buffer.settings
        ragged = {
            path: dataclasses.replace(settings.fields.get(path, Field()), ragged=True)
            for path in paths
        }
        if not ragged and not _has_tuples(steps):
            return
        if (schema := self.schema()) is not None:
            for spec in sorted(schema.fields, key=lambda spec: len(dotted(spec.path))):
                if dotted(spec.path) in ragged and not spec.ragged:
                    raise InvalidInput(
                        f"{schema.name_of(spec.path)!r} varies in length, but the first steps of"
                        f" table {settings.name!r} made it {spec.describe()}: declare it with"
                        " ragged: true in the table's fields"
                    )
            return
        # Tried on a table of its own first, so that a bad step decides nothing.
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            trial = Buffer(settings, fields={**settings.fields, **ragged})
            write(trial)
            layout = trial._table.layout
            trial.close()
        table, session = self.buffer._table, self.buffer._session
        if layout is not None:
            with session.lock:
                table.agree_on_layout(layout.schema, session.begin_wait(self._timeout))


def found_at(nested: Any, path: str) -> Any:
    """The value at a dotted path, whose dots may also be inside keys. None if there is none."""
    if not isinstance(nested, Mapping):
        return None
    if path in nested:
        return nested[path]
    for end, mark in enumerate(path):
        if mark == "." and (found := found_at(nested.get(path[:end]), path[end + 1 :])) is not None:
            return found
    return None


def _has_tuples(value: Any) -> bool:
    return type(value) is tuple or (type(value) is dict and any(map(_has_tuples, value.values())))


def _placed(nested: Any, keys: list[str], value: Any, name: str, depth: int = 0) -> Any:
    if depth == len(keys):
        return value
    if not isinstance(nested, Mapping):
        raise InvalidInput(_taken(name, ".".join(keys)))
    return {
        **nested,
        keys[depth]: _placed(nested.get(keys[depth], {}), keys, value, name, depth + 1),
    }


def _taken(name: str, path: str) -> str:
    return (
        f"the table's roles put the environment's {name} at {path!r}, where the step has another"
        " field: rename that field, or change roles"
    )
