"""What a table's steps consist of. The first step and the `fields` setting decide it, once."""

from __future__ import annotations

import hashlib
import math
import re
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from replaymesh.model import jpeg
from replaymesh.model.containers import named_tuple
from replaymesh.model.errors import InvalidInput, ProtocolError
from replaymesh.model.paths import Path, TupleNames, dotted, with_names
from replaymesh.model.settings.field import DTYPES, MAX_AXES
from replaymesh.model.settings.field import TEXT_TYPES as TEXT_TYPES
from replaymesh.model.settings.table import MAX_FIELDS, MAX_STAGES

MAX_DEPTH = 32
MAX_VALUE_BYTES = 2**29
#: Rule 1, of release 0.1.0, reads no flags of agents, and `done` only if it is the one flag.
END_RULE = 2
#: Follows the type of a list of text in JSON. Release 0.1.0 refuses that, and would misread it.
_LIST = "[]"
_LISTED_TYPE = re.compile(r'("dtype":"(?:str|bytes))\[\]"')


class FieldSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """One array, str or bytes in a step."""

    path: Path
    dtype: str
    #: For a ragged field, without the varying axis.
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    stack: Annotated[int, msgspec.Meta(ge=0, le=1024)] = 0
    ragged: bool = False
    optional: bool = False
    first_only: bool = False
    #: Release 0.1.0 refuses a word here. It would ignore a new key, and misread the frames.
    compress: bool | Literal["jpeg"] = False
    #: It has a value once its item has finished so many stages.
    stage: Annotated[int, msgspec.Meta(ge=0, le=MAX_STAGES)] = 0

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise InvalidInput(f"the type {self.dtype} cannot be stored")
        if self.is_jpeg:
            jpeg.check_field(self.dtype, self.shape, self.ragged)
        if len(self.shape) > MAX_AXES or self.bytes > MAX_VALUE_BYTES:
            raise InvalidInput(f"a value may have at most {MAX_AXES} axes and 512 MiB")
        if self.varies and (self.stack or self.compress or self.bytes == 0):
            raise InvalidInput(
                "a ragged, str, bytes or json field cannot have stack, compress: true or an empty"
                " axis"
            )

    @property
    def is_jpeg(self) -> bool:
        return self.compress == "jpeg"

    @property
    def varies(self) -> bool:
        return self.ragged or self.dtype in TEXT_TYPES

    @property
    def is_text_list(self) -> bool:
        return self.ragged and self.dtype in TEXT_TYPES

    @property
    def element_bytes(self) -> int:
        if self.dtype in TEXT_TYPES:
            return 1
        return 2 if self.dtype == "bfloat16" else np.dtype(self.dtype).itemsize

    @property
    def bytes(self) -> int:
        """Of one value, or if its size varies, of each of its rows."""
        return self.element_bytes * math.prod(self.shape)

    def describe(self, leading: tuple[int, ...] = ()) -> str:
        axes = [*map(str, leading), *(["any"] if self.ragged else []), *map(str, self.shape)]
        return f"{self.dtype}[{', '.join(axes)}]" if axes else f"one {self.dtype}"


class NamedTupleSpec(msgspec.Struct, frozen=True):
    path: Path
    name: str
    fields: tuple[str, ...]


class Schema(msgspec.Struct, frozen=True):
    fields: tuple[FieldSpec, ...]
    #: Dicts and tuples with nothing inside, as (path, whether it is a dict).
    empty: tuple[tuple[Path, bool], ...] = ()
    #: The fields' numbers in the order in which the first step had them, which batches keep.
    order: tuple[int, ...] = ()
    # Release 0.1.0 ignores and drops the rest, so none of it may change how a step is stored.
    named_tuples: tuple[NamedTupleSpec, ...] = ()
    #: The paths whose last key is an integer in steps and batches.
    integer_keys: tuple[Path, ...] = ()
    #: Which flags end an episode.
    end_rule: Annotated[int, msgspec.Meta(ge=1, le=END_RULE)] = 1

    def to_json(self) -> str:
        plain = msgspec.to_builtins(self)
        for field, entry in zip(self.fields, plain["fields"], strict=True):
            entry["dtype"] += _LIST * field.is_text_list
        return msgspec.json.encode(plain).decode()

    @staticmethod
    def from_json(text: str) -> Schema:
        try:
            schema = msgspec.json.decode(_LISTED_TYPE.sub(r'\1"', text), type=Schema)
            if not 0 < len(schema.fields) <= MAX_FIELDS:
                raise InvalidInput("it has no fields, or too many")
            if sorted(schema.order) != list(range(len(schema.fields))):
                raise InvalidInput("its order does not list its fields")
            schema.tree()
        except (ValueError, IndexError, RecursionError, msgspec.DecodeError) as error:
            raise ProtocolError(f"not a table's schema: {error}") from None
        return schema

    def fingerprint(self) -> int:
        """The same for schemas whose steps are stored alike. Never 0, which stands for none."""
        stored = msgspec.json.encode((self.fields, self.empty))
        return int.from_bytes(hashlib.sha256(stored).digest()[:7]) + 1

    def difference_from(self, other: Schema) -> str | None:
        mine, theirs = ({dotted(f.path): f for f in each.fields} for each in (self, other))
        for name in sorted(mine.keys() ^ theirs.keys()):
            return f"only one has {name!r}"
        for name, field in mine.items():
            if field.describe() != theirs[name].describe():
                return f"{name!r} is {field.describe()} against {theirs[name].describe()}"
            if field != theirs[name]:
                return f"{name!r} has other settings under fields"
        return None if self.fingerprint() == other.fingerprint() else "they are nested differently"

    def tuple_names(self) -> TupleNames:
        return {spec.path: spec.fields for spec in self.named_tuples}

    def name_of(self, path: Path) -> str:
        """The dotted path as the user knows it."""
        return dotted(with_names(path, self.tuple_names()))

    def tree(self) -> dict[Any, Any]:
        """The step's nesting, with each field's number in its place."""
        return self.nest([(field.path, number) for number, field in enumerate(self.fields)])

    def written_tree(self) -> dict[Any, Any]:
        """The same, without the fields that stages add."""
        return self.nest([(f.path, number) for number, f in enumerate(self.fields) if not f.stage])

    def nest(
        self, leaves: list[tuple[Path, Any]], empty: tuple[tuple[Path, bool], ...] | None = None
    ) -> dict[Any, Any]:
        """The step's containers round these values. A tuple closes up over missing places."""
        empty = self.empty if empty is None else empty
        leaves = leaves + [(path, {} if is_dict else ()) for path, is_dict in empty]
        if any(not 0 < len(path) <= MAX_DEPTH or isinstance(path[0], int) for path, _ in leaves):
            raise InvalidInput("a field's path is invalid")
        named = {spec.path: spec for spec in self.named_tuples}
        tree: dict[Any, Any] = _nest(leaves, (), named, set(self.integer_keys))
        return tree


def _nest(
    leaves: list[tuple[Path, Any]], at: Path, named: dict[Path, NamedTupleSpec], integers: set[Path]
) -> Any:
    depth = len(at)
    if len(leaves) == 1 and len(leaves[0][0]) == depth:
        return leaves[0][1]
    branches: dict[Any, list[tuple[Path, Any]]] = {}
    for path, value in leaves:
        if len(path) == depth or type(path[depth]) is not type(leaves[0][0][depth]):
            raise InvalidInput(f"{dotted(at)!r} is both a field and the parent of one")
        branches.setdefault(path[depth], []).append((path, value))
    parts = {key: _nest(branch, (*at, key), named, integers) for key, branch in branches.items()}
    if not parts or not all(isinstance(key, int) for key in parts):
        return {int(key) if (*at, key) in integers else key: part for key, part in parts.items()}
    values = tuple(parts[key] for key in sorted(parts))
    if (spec := named.get(at)) is None:
        return values
    return named_tuple(spec.name, tuple(spec.fields[key] for key in sorted(parts)), values)
