"""For an agent: the settings that a release declares, and two more as a later one might add.

This is the one file here that uses private names. It imports `replaymesh` only inside functions,
because `invent` must come first.
"""

import dataclasses
import importlib
import sys
from unittest import mock

INVENTED = {"Table": "invented_limit", "Field": "invented"}


def invent():
    """Import `replaymesh` with one more setting declared in each of Table and Field."""
    assert "replaymesh" not in sys.modules
    make_dataclass = dataclasses.dataclass

    def dataclass(cls=None, /, **options):
        if cls is None:
            return lambda cls: dataclass(cls, **options)
        if cls.__module__.startswith("replaymesh.") and (name := INVENTED.get(cls.__name__)):
            declare = sys.modules[cls.__module__].setting
            cls.__annotations__[name] = "int | None"
            setattr(cls, name, declare("integer", "", None, live=cls.__name__ == "Table"))
        return make_dataclass(cls, **options)

    with mock.patch.object(dataclasses, "dataclass", dataclass):
        importlib.import_module("replaymesh")


def declared():
    """By class and name: what the declaration says, and the default."""
    import replaymesh as rm

    return {
        (owner.__name__, field.name): dataclasses.asdict(field.metadata["setting"])
        | {"default": None if field.default is dataclasses.MISSING else field.default}
        for owner in (rm.Table, rm.Field)
        for field in dataclasses.fields(owner)
    }


def as_sent(table):
    """A table's entry in a config."""
    from replaymesh.model.settings.table import table_to_manifest

    return table_to_manifest(table)
