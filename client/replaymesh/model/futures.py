"""The fields that `future: true` adds to a batch."""

from __future__ import annotations

from msgspec.structs import replace

from replaymesh.model.errors import InvalidInput
from replaymesh.model.inference import declared
from replaymesh.model.paths import Path
from replaymesh.model.roles import Roles
from replaymesh.model.schema import FieldSpec, Schema

FUTURE_STEPS = FieldSpec(("future_steps",), "int64", ())


def future_path(path: Path) -> Path:
    return (f"future_{path[0]}", *path[1:])


def future_fields(roles: Roles, paired: set[Path]) -> dict[FieldSpec, Path]:
    """Each with the path that it is made from. `paired` are stored with their `next_` twins."""
    schema, found = roles.schema, {}
    for field in schema.fields:
        if not declared(roles.table, field.path, schema.tuple_names()).future:
            continue
        twin, name = roles.twin(field), schema.name_of(field.path)
        if field.path in paired:
            found[replace(field, path=future_path(field.path))] = field.path
        elif twin is None:
            raise InvalidInput(
                f"field {name!r} has future: true, which shows its next_ value: write that in each"
                " step, with the same type and shape"
            )
        elif twin not in paired or not declared(roles.table, twin, schema.tuple_names()).future:
            raise InvalidInput(
                f"field {name!r} is a next_ field: write {schema.name_of(twin)!r} too, with the"
                " same type and shape, and declare future: true on that"
            )
    if any(field.path[:1] == FUTURE_STEPS.path for field in found):
        raise InvalidInput("field 'steps' cannot have future: true, as future_steps is taken")
    return found


def with_future_containers(schema: Schema) -> Schema:
    """For nesting a batch: future fields are in the same kinds of containers as their sources."""
    named = [replace(spec, path=future_path(spec.path)) for spec in schema.named_tuples]
    integers = [future_path(path) for path in schema.integer_keys if len(path) > 1]
    return replace(
        schema,
        named_tuples=(*schema.named_tuples, *named),
        integer_keys=(*schema.integer_keys, *integers),
    )
