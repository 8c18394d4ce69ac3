"""The settings of one field of a table."""

from __future__ import annotations

import dataclasses
from typing import Any

from replaymesh.model import jpeg
from replaymesh.model.containers import plain_number, unwrapped
from replaymesh.model.errors import InvalidInput, shown
from replaymesh.model.settings.declaration import (
    Rule,
    Setting,
    check_rules,
    check_settings,
    explains_arguments,
    setting,
)

MAX_NAME_LENGTH = 63
MAX_AXES = 16
JPEG_QUALITY = 90
#: Their values are stored as bytes of any length, and come back as objects.
TEXT_TYPES = ("str", "bytes", "json")
DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *TEXT_TYPES,
)
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]*$"
_AXIS = Setting("integer", "The length of one axis.", minimum=0, maximum=2**31 - 1)


@explains_arguments
@dataclasses.dataclass(frozen=True, kw_only=True)
class Field:
    """Settings for the field at one dotted path, and for all fields nested under it."""

    dtype: Any = setting(
        "string", "The type of its elements. Default: the first step's.", None, choices=DTYPES
    )
    shape: tuple[int, ...] | None = setting(
        "custom",
        "The shape in one step; if ragged, without the varying axis. Default: the first step's.",
        None,
    )
    stack: int | None = setting(
        "integer",
        "Written one frame at a time, returned as the last this many frames.",
        None,
        minimum=1,
        maximum=1024,
    )
    ragged: bool = setting("boolean", "The first axis varies from step to step.", False)
    optional: bool = setting("boolean", "Steps may leave it out, and then store zeros.", False)
    at: str | None = setting(
        "string", "first: a sequence returns its first step's only.", None, choices=("first",)
    )
    compress: bool | str = setting(
        "custom",
        "Lossless: auto (image-like fields), true or false. Lossy, for uint8 images: jpeg.",
        "auto",
    )
    quality: int | None = setting(
        "integer", f"For compress: jpeg. Default: {JPEG_QUALITY}.", None, minimum=1, maximum=100
    )
    n_step: str | None = setting(
        "string",
        "What an n-step item shows: its first step's value, the discounted sum, or its last"
        " step's. Default: first, unless the field has a role.",
        None,
        choices=("first", "sum", "last"),
    )
    mutable: bool | None = setting("boolean", "update may overwrite it.", None)
    future: bool | None = setting(
        "boolean",
        "Batches gain future_<path>: its next_ value at a step drawn from the rest of the episode.",
        None,
    )
    shared: bool | None = setting("boolean", "A group has one value of it for all its rows.", None)
    stage: str | None = setting(
        "string",
        "The stage whose update writes it. It needs a dtype.",
        None,
        pattern=NAME_PATTERN,
        max_length=MAX_NAME_LENGTH,
    )

    def __post_init__(self) -> None:
        if self.dtype is not None and not isinstance(self.dtype, str):
            name = getattr(self.dtype, "name", None) or getattr(self.dtype, "__name__", self.dtype)
            name = str(name).removeprefix("torch.")
            object.__setattr__(self, "dtype", {"float": "float32", "int": "int64"}.get(name, name))
        check_settings(self)
        if self.shape is not None:
            shape = self.shape.tolist() if hasattr(self.shape, "tolist") else unwrapped(self.shape)
            if not isinstance(shape, list) or len(shape) > MAX_AXES:
                raise InvalidInput(
                    f"shape must be a list of at most {MAX_AXES} lengths, got {shown(self.shape)}"
                )
            object.__setattr__(self, "shape", tuple(_AXIS.checked("shape", n) for n in shape))
        object.__setattr__(self, "compress", plain_number(self.compress))
        if not isinstance(self.compress, bool) and str(self.compress) not in ("auto", "jpeg"):
            raise InvalidInput(
                f"compress must be auto, true, false or jpeg, got {shown(self.compress)}"
            )
        check_rules(self, FIELD_RULES)
        # These are no Rules, as CEL cannot read a setting that is a boolean or a word.
        if self.compress == "jpeg":
            jpeg.check_field(self.dtype or "uint8", self.shape, self.ragged)
        elif self.quality is not None:
            raise InvalidInput("quality needs compress: jpeg beside it")
        if self.mutable and self.compress in (True, "jpeg"):
            raise InvalidInput(
                "a mutable field is overwritten in place, so it cannot be compressed"
            )


FIELD_RULES = (
    Rule(
        "stack needs frames of one size: it cannot be used with ragged",
        lambda f: not (f.stack and f.ragged),
        "!(has(self.stack) && self.ragged)",
    ),
    Rule(
        "a str, bytes or json field takes no shape or stack, and a json field is not ragged",
        lambda f: (
            f.dtype not in TEXT_TYPES
            or not (f.shape or f.stack or (f.ragged and f.dtype == "json"))
        ),
        "!has(self.dtype) || !(self.dtype in ['str', 'bytes', 'json'])"
        " || !((has(self.shape) && size(self.shape) > 0) || has(self.stack)"
        " || (self.ragged && self.dtype == 'json'))",
    ),
    Rule(
        "nStep: sum needs floats of one size, with no stack",
        lambda f: (
            f.n_step != "sum" or not (f.stack or f.ragged or "float" not in (f.dtype or "float"))
        ),
        "!has(self.nStep) || self.nStep != 'sum'"
        " || !(has(self.stack) || self.ragged"
        " || (has(self.dtype) && !self.dtype.contains('float')))",
    ),
    Rule(
        "mutable needs values of one size, with no stack and no nStep: sum",
        lambda f: (
            not f.mutable or not (f.stack or f.ragged or f.n_step == "sum" or f.dtype in TEXT_TYPES)
        ),
        "!has(self.mutable) || !self.mutable || !(has(self.stack) || self.ragged"
        " || (has(self.nStep) && self.nStep == 'sum')"
        " || (has(self.dtype) && self.dtype in ['str', 'bytes', 'json']))",
    ),
    Rule(
        "future cannot be used with stack or mutable on the same field",
        lambda f: not f.future or not (f.stack or f.mutable),
        "!has(self.future) || !self.future"
        " || !(has(self.stack) || (has(self.mutable) && self.mutable))",
    ),
)
