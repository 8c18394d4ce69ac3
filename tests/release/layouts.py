"""The tags and fields of every message and log entry, which are encoded by position."""

from msgspec import inspect

from replaymesh.engine.restore import LoggedEntry
from replaymesh.protocol import messages as m


def _structs_in(info):
    if isinstance(info, inspect.StructType):
        yield info
    fields = [field.type for field in getattr(info, "fields", ())]
    inner = [getattr(info, name, None) for name in ("type", "item_type", "value_type")]
    for each in filter(None, [*fields, *inner, *getattr(info, "types", ())]):
        yield from _structs_in(each)


def layouts():
    """By tag, or by name where there is none: the names of the fields, in order."""
    return {
        f"{role} {each.tag or each.cls.__name__}": [field.name for field in each.fields]
        for role, kind in (("request", m.Request), ("reply", m.Reply), ("entry", LoggedEntry))
        for each in _structs_in(inspect.type_info(kind))
        if each.array_like
    }
