"""A table's steps as they were written: no stacks, no returns and no generated fields."""

from __future__ import annotations

from msgspec.structs import replace

from replaymesh.model import _store
from replaymesh.model.layout import Projection, TableLayout
from replaymesh.model.schema import FieldSpec
from replaymesh.model.settings.table import MAX_STAGES

#: No step has this key, since it is not valid Unicode.
TERMINATES = "\udc00"


class WrittenLayout(TableLayout):
    """Has the rows of a table's own layout, and reads each step as an item that shows only it."""

    def __init__(self, layout: TableLayout, shows_terminations: bool = False) -> None:
        """With `shows_terminations`, batches say under TERMINATES what the writer made of flags."""
        super().__init__(layout.roles.table, layout.schema)
        self.outputs = [replace(field, stack=0, first_only=False) for field in self.schema.fields]
        self.outputs += [FieldSpec((TERMINATES,), "bool", ())] * shows_terminations
        self.store = _store.as_written(layout.store)

    def project(
        self, fields: tuple[str, ...] | None, decodes: bool = True, stage: int = MAX_STAGES
    ) -> Projection:
        return Projection(self, fields, None, decodes, stage)
