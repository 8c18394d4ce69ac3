"""The writer's half of `compress: jpeg`: each frame is encoded once.

A frame usually comes twice, as `next_obs` and then as `obs`, in memory that the caller may have
reused. So frames are known by a 128-bit hash of their content.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from replaymesh.model import jpeg
from replaymesh.model.conversion import Converter, Packed, pack_bytes
from replaymesh.model.errors import InvalidInput
from replaymesh.model.inference import declared
from replaymesh.model.layout import TableLayout
from replaymesh.model.settings.field import JPEG_QUALITY

#: The field's shape, its quality (0 for a frame that came as JPEG), and the frame's hash.
_Key = tuple[tuple[int, ...], int, bytes]
_Known = dict[_Key, bytes]


@dataclasses.dataclass(slots=True)
class EncodedFrames:
    """What one writer may be given again. Only speed depends on it, so it needs no lock."""

    envs: int
    #: By environment.
    of_last_step: dict[int, _Known] = dataclasses.field(default_factory=dict)
    #: A call is made again if it was the table's first, raised a doubt or found no room.
    of_last_call: _Known | None = None


@dataclasses.dataclass(frozen=True, slots=True)
class _Column:
    name: str
    shape: tuple[int, ...]
    format: jpeg.Format
    quality: int
    converter: Converter

    def key_of(self, frame: NDArray[Any] | bytes) -> _Key:
        if isinstance(frame, bytes):
            return self.shape, 0, xxhash.xxh3_128_digest(frame)
        return self.shape, self.quality, xxhash.xxh3_128_digest(frame.data)

    def to_jpeg(self, frame: NDArray[Any] | bytes, position: int | None) -> bytes:
        if not isinstance(frame, bytes):
            return self.format.encode(frame, self.quality)
        try:
            self.format.decode(frame)  # a sound header does not show that the rest is there
        except ValueError as error:
            where = "" if position is None else f" at position {position}"
            raise InvalidInput(
                f"field {self.name!r}{where}: {jpeg.explain_bad_bytes(error)}"
            ) from None
        return frame


class JpegEncoder:
    def __init__(
        self, layout: TableLayout, converters: list[Converter], known: EncodedFrames
    ) -> None:
        schema, table = layout.schema, layout.roles.table
        self.columns = [number for number, field in enumerate(schema.fields) if field.is_jpeg]
        self._known = known
        self._columns = [
            _Column(
                schema.name_of(field.path),
                field.shape,
                jpeg.Format(field.shape),
                declared(table, field.path, schema.tuple_names()).quality or JPEG_QUALITY,
                converter,
            )
            for field, converter in zip(schema.fields, converters, strict=True)
            if field.is_jpeg
        ]

    def encode(
        self, values: list[Any], leading: tuple[int, ...], mask: NDArray[np.bool_] | None
    ) -> list[Packed]:
        """Each column's frames. One that is absent or masked has no bytes."""
        count, known = math.prod(leading), self._known
        frames = [
            c.converter.frames(v, leading) for c, v in zip(self._columns, values, strict=True)
        ]
        encoded = [[b""] * count for _ in frames]
        of_call: _Known = {}
        earlier = known.of_last_call or {}
        for position in range(count) if mask is None else np.flatnonzero(mask).tolist():
            env = position % known.envs
            before, of_step = known.of_last_step.get(env, {}), {}
            for column, given, results in zip(self._columns, frames, encoded, strict=True):
                if (frame := given[position]) is None:
                    continue
                key = column.key_of(frame)
                data = of_call.get(key) or before.get(key) or earlier.get(key)
                data = data or column.to_jpeg(frame, position if count > 1 else None)
                results[position] = of_call[key] = of_step[key] = data
            known.of_last_step[env] = of_step
        known.of_last_call = of_call
        return list(map(pack_bytes, encoded))
