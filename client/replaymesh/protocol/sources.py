"""Where an outbox takes its items from."""

from __future__ import annotations

from typing import Protocol

from replaymesh.protocol import messages as m

#: A write batch, its number of items, and its provenance.
Packed = tuple[m.Payload, int, bytes]


class Source(Protocol):
    """Items in order. `_store.WriteQueue` is one."""

    def held(self) -> tuple[int, int, bool]: ...
    def pack(
        self, max_items: int, max_bytes: int, block_items: int, block_bytes: int, /
    ) -> Packed: ...
    def forget_blocks(self) -> None: ...
    def acknowledge(self, count: int, /) -> None: ...


class PackedItems:
    """A source of items that are already packed, in a write batch that stands alone."""

    def __init__(
        self,
        data: m.Payload,
        count: int,
        provenance: bytes = b"",
        *,
        delivered: int = 0,
        highest_version: int | None = None,
    ) -> None:
        self.data, self.count, self.provenance = data, count, provenance
        self.delivered, self.highest_version = delivered, highest_version

    def held(self) -> tuple[int, int, bool]:
        return self.count - self.delivered, len(self.data), False

    def pack(self, *_: int) -> Packed:
        return self.data, self.count - self.delivered, self.provenance

    def forget_blocks(self) -> None:
        pass

    def acknowledge(self, count: int, /) -> None:
        self.delivered += count
