"""Which of a table's fields have the reserved meanings, and whether they suit them."""

from __future__ import annotations

import math

from replaymesh.model.arrays import is_float
from replaymesh.model.errors import InvalidInput, sentences
from replaymesh.model.inference import declared
from replaymesh.model.paths import Path, prefixes, twin_of, with_names
from replaymesh.model.schema import FieldSpec, Schema
from replaymesh.model.settings.declaration import suggestion
from replaymesh.model.settings.roles import END_FLAGS as END_FLAGS
from replaymesh.model.settings.table import Table, declarations

#: A column, and the index of one number in its value.
Element = tuple[int, int]


class Roles:
    """Raises InvalidInput if the settings need something that the schema lacks."""

    def __init__(self, table: Table, schema: Schema, is_whole: bool = True) -> None:
        """Unless the schema `is_whole`, the fields that `roles` names may be outside it."""
        self.table, self.schema = table, schema
        self._names = schema.tuple_names()
        given = declarations(table)
        self._pattern, self._paths = given.next_pattern, given.role_paths
        self._prefixes = {field.path: prefixes(field.path, self._names) for field in schema.fields}
        self._columns = {field.path: number for number, field in enumerate(schema.fields)}
        if is_whole:
            self._check_given()
        #: The single fields whose values the store itself reads, by role.
        self.computed = self._computed_fields()
        #: By path: "first", "sum" or "last".
        self.n_step = {field.path: self._n_step_of(field) for field in schema.fields}
        if table.n_step and not any(map(self._is_next_state, schema.fields)):
            raise InvalidInput(
                "nStep needs a next_ field, such as next_obs. If yours are named otherwise, give"
                ' their pattern in roles, such as {next: "*_next"} or {next: "next.*"}'
            )

    def under(self, role: str) -> list[FieldSpec]:
        """The role's field, or with a dict of them for several agents, all of those."""
        path = self._paths.get(role)
        return [field for field in self.schema.fields if path in self._prefixes[field.path]]

    def single(self, role: str) -> FieldSpec | None:
        found = [field for field in self.under(role) if self.place_under(role, field) == ()]
        return found[0] if found else None

    def place_under(self, role: str, field: FieldSpec) -> Path:
        """What follows the role's path in that of one of its fields."""
        path = field.path
        depths = range(1, len(path) + 1)
        depth = next(n for n in depths if self._paths[role] in prefixes(path[:n], self._names))
        return with_names(path, self._names)[depth:]

    def twin(self, field: FieldSpec) -> Path | None:
        """For a `next_<x>`, the path of `<x>`, which the table need not have."""
        return twin_of(field.path, self._pattern) or twin_of(
            with_names(field.path, self._names), self._pattern
        )

    def has_role(self, field: FieldSpec, *roles: str) -> bool:
        return any(self._paths.get(role) in self._prefixes[field.path] for role in roles)

    def elements(self, fields: list[FieldSpec]) -> list[Element]:
        return [(self._columns[f.path], n) for f in fields for n in range(math.prod(f.shape))]

    def _is_next_state(self, field: FieldSpec) -> bool:
        is_last = declared(self.table, field.path, self._names).n_step == "last"
        return is_last or self.twin(field) is not None

    def _check_given(self) -> None:
        known = dict.fromkeys(name for each in self._prefixes.values() for name in each)
        for role, path in (self.table.roles or {}).items():
            if role == "next":
                if not any(map(self.twin, self.schema.fields)):
                    raise InvalidInput(
                        f"roles has the pattern {path!r} for next, which fits no field of the step:"
                        f" it has {', '.join(map(repr, list(known)[:40]))}"
                    )
            elif path not in known:
                cause = f"roles names {path!r} as {role}, which the step lacks"
                cure = "If only some steps have it, declare it under fields with optional: true"
                raise InvalidInput(sentences(f"{cause}: {suggestion(path, known)}", cure))
            elif role in END_FLAGS and not all(map(is_number, self.under(role))):
                raise InvalidInput(f"roles names {path!r} as {role}, which is not made of flags")
            elif role in ("value", "policy_version") and self.single(role) is None:
                raise InvalidInput(f"roles names {path!r} as {role}, which must be one field")

    def _require(self, role: str, needed_by: str) -> None:
        if not self.under(role):
            raise InvalidInput(
                f"{needed_by} needs a field {role!r} at the top of each step. If yours has another"
                f" name or place, give its path in roles: {{{role}: PATH}}"
            )
        if needed_by == "tdLambda" and self.single(role) is None:
            raise InvalidInput(
                f"tdLambda needs {self._paths[role]!r} as one field, not nested ones: for several"
                " agents, stack their values into a vector"
            )

    def _computed_fields(self) -> dict[str, FieldSpec]:
        table = self.table
        roles = ["terminated", "truncated"]
        if not any(map(self.single, roles)):
            roles.append("done")
        if table.n_step:
            self._require("reward", "nStep")
            roles.append("reward")
        if table.td_lambda is not None:
            self._require("reward", "tdLambda")
            self._require("value", "tdLambda")
            roles += ["reward", "value"]
        found = {role: field for role in [*roles, "policy_version"] if (field := self.single(role))}
        if "value" in found:
            for field in self.schema.fields:
                if self.twin(field) == found["value"].path:
                    found["next_value"] = field

        for role, field in found.items():
            self._check_type(role, field)
        reward = self.single("reward")
        if reward and not is_float(reward.dtype):
            name = self.schema.name_of(reward.path)
            raise InvalidInput(f"field {name!r} must be a float, not {reward.dtype}")
        sizes = {math.prod(found[n].shape) for n in ("reward", "value", "next_value") if n in found}
        if len(sizes) > 1:
            raise InvalidInput("tdLambda needs reward, value and next_value of the same shape")
        return found

    def _check_type(self, role: str, field: FieldSpec) -> None:
        is_one = math.prod(field.shape) == 1
        if role in ("reward", "value", "next_value"):
            rule, holds = "floats", is_float(field.dtype) and field.bytes > 0
        elif role == "policy_version":
            rule, holds = "one integer", "int" in field.dtype and is_one
        else:
            is_flag = field.dtype == "bool" or (role == "done" and is_number(field))
            rule, holds = "one bool", is_flag and is_one
        if holds and not (field.varies or field.is_jpeg or field.stack):
            return
        cure = ""
        if rule != "floats" and math.prod(field.shape) > 1:
            cure = (
                f". For a step of {field.shape[0]} environments use"
                f" buffer.writer(num_envs={field.shape[0]}), and for as many steps use extend"
            )
            cure += ". For several agents, give a dict of flags" * (role in END_FLAGS)
        raise InvalidInput(
            f"field {self.schema.name_of(field.path)!r} is reserved: it must be {rule} in each"
            f" step, with no stack and not ragged; got {field.describe()}{cure}"
        )

    def _n_step_of(self, field: FieldSpec) -> str:
        if not self.table.n_step:
            return "first"
        name = self.schema.name_of(field.path)
        given: str | None = declared(self.table, field.path, self._names).n_step
        by_role = "sum" if self.has_role(field, "reward") else None
        by_role = "last" if self.has_role(field, *END_FLAGS) else by_role
        rule = by_role or given or ("last" if self.twin(field) else "first")
        is_summable = is_float(field.dtype) and field.bytes and not (field.varies or field.stack)
        if rule == "sum" and not is_summable:
            raise InvalidInput(
                f"field {name!r} is summed over nStep: it must be floats, with no stack and not"
                f" ragged; got {field.describe()}"
            )
        return rule


def is_number(field: FieldSpec) -> bool:
    """Whether the store can compare its elements with 0."""
    return not (field.varies or field.is_jpeg) and "complex" not in field.dtype
