"""The kinds of entries and of requests that a shard knows."""

import typing

from replaymesh.engine.requests import REQUESTS
from replaymesh.engine.restore import LoggedEntry
from replaymesh.protocol import messages as m

#: By tag: each kind and its fields, as released logs have them.
RELEASED = {
    1: "Began config schemas next_id",
    2: "Configured config ledgers",
    3: "SchemaFixed table schema",
    4: "Wrote table lane number count origin skip closes added removed default_priority",
    5: "Copied table begin end provenance first_segment is_last",
    6: "Changed table ledger removed key",
    7: "Cleared table ledger",
    8: "Published topic stamp version highest_version",
    9: "Departed table count removed",
    10: "Progressed delivered write",
    11: "Inherited key",
    12: "Wrote table lane number origin skip count closes max_bytes reason outcome provenance "
    "first_arrival max_spilled_bytes",
    13: "TurnedAway lane number reason",
    14: "TookBack table lane number reason ledger removed",
    15: "Enforced table max_bytes outcome max_spilled_bytes",
    16: "Delivered table lease count debt outcome states",
    17: "Deleted table ids outcome damaged exhausted lane number count",
    18: "Departed table count ids outcome provenance",
    19: "StillDeparting table count delivered write provenance",
    20: "Uncounted table key count",
    21: "SavedOverwrites table",
    22: "Leased table are_attempts lane number",
    23: "Advanced table lane number stage items max_bytes outcome count",
    24: "Acknowledged table lane number ids outcome count states",
    25: "StoredChunk topic stamp index",
    26: "DroppedChunks topic stamp",
    27: "StillAcknowledged table",
}


def test_a_logged_entry_keeps_its_tag_and_gains_fields_only_at_its_end():
    kinds = {kind.__struct_config__.tag: kind for kind in typing.get_args(LoggedEntry)}
    for tag, released in RELEASED.items():
        words = released.split()
        assert [kinds[tag].__name__, *kinds[tag].__struct_fields__][: len(words)] == words


def test_every_request_has_a_row():
    assert set(REQUESTS) == set(typing.get_args(m.Request))
