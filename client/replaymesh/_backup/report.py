"""What the operator is told, as the pod's termination message."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import NamedTuple

#: Kubernetes cuts a termination message at 4,096 bytes.
MAX_BYTES = 2999


class Outcome(NamedTuple):
    location: str
    items: int
    topics: int
    bytes: int
    warnings: list[str]

    def fields(self) -> dict[str, str | int]:
        fields = self._asdict()
        sentences = (f"{text[0].upper()}{text[1:]}." for text in fields.pop("warnings"))
        return fields | {"warning": " ".join(sentences)}


def encode(fields: Mapping[str, str | int]) -> str:
    """JSON in ASCII. The longest text loses its middle, as a cure comes last, until all fits."""
    fields = dict(fields)
    while (excess := len(text := json.dumps(fields)) - MAX_BYTES) > 0:
        key = max(fields, key=lambda each: len(json.dumps(fields[each])))
        value = str(fields[key])
        # A character takes up to 12 bytes.
        half = (len(value) - min(len(value) // 2, excess // 12 + 8)) // 2
        fields[key] = f"{value[:half]} ... {value[-half:]}"
    return text
