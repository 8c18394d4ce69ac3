"""Reading items by id or in order, and asking about a table or the shard.

None of this changes anything.
"""

from __future__ import annotations

from replaymesh.engine.decide.draws import has_wire, most_rows, part_limits, too_large
from replaymesh.engine.part import TablePart
from replaymesh.engine.state import ShardState
from replaymesh.engine.status import changes
from replaymesh.engine.volume import Unread, unread
from replaymesh.model import _store
from replaymesh.model.errors import InvalidInput
from replaymesh.model.settings.table import MAX_STAGES
from replaymesh.protocol import messages as m
from replaymesh.protocol.reasons import Reason

_EXPORT_BYTES = 4 << 20

_Reply = m.Answer | tuple[m.Answer, m.Payload] | Unread


def hello(state: ShardState, *_: object) -> m.Answer:
    return m.Welcome(state.ordinal, state.config.to_json(), state.budget.transit_bytes)


def summarize(state: ShardState, *_: object) -> m.Answer:
    sizes = {name: (topic.stamp, len(topic.value)) for name, topic in state.topics.latest.items()}
    return m.Summary(state.schemas(), sizes, state.config.epoch)


def get_status(
    state: ShardState, part: TablePart, request: m.GetStatus, _: m.Payload, __: float
) -> _Reply | str:
    """The status comes with every answer. A reason has the request wait."""
    if request.arrivals and part.table is not None:
        stage = MAX_STAGES if request.stage is None else request.stage
        count = min(request.arrivals, most_rows(state))
        return m.Done(), _store.oldest_arrivals(part.table, stage, count)
    if request.unless_changes != changes(part):
        return m.Done()
    return Reason.ITEMS if request.lacks_items else Reason.RATIO


def get(state: ShardState, part: TablePart, request: m.Get, ids: m.Payload, _: float) -> _Reply:
    count = len(ids) // 8
    if count > most_rows(state) and not request.in_parts:
        raise too_large(state, count)
    missing = part.store.first_missing(ids) if request.schema == part.fingerprint else 0
    if missing is not None:
        return m.Missing(missing)
    narrows = request.narrows and has_wire(state)
    store, limit, holes, taken = part.store, state.budget.transit_bytes, part.new_holes(), count
    if request.in_parts and has_wire(state) and count:
        limits = part_limits(state, part, is_draw=False)
        taken = store.count_in_part(ids[: 8 * most_rows(state)], request.columns, narrows, *limits)
    while (excerpt := store.get(ids[: 8 * taken], request.columns, limit, narrows, holes)) is None:
        if taken == 1 or not request.in_parts:
            raise too_large(state, taken)
        taken //= 2
    return unread(part, m.Done() if taken == count else m.Drawn(0.0, count=taken), excerpt, holes)


def count_steps(
    _: ShardState, part: TablePart, request: m.CountSteps, ids: m.Payload, __: float
) -> _Reply:
    return m.Done(), part.store.step_counts(ids) if part.layout else bytes(len(ids) // 2)


def scan(state: ShardState, part: TablePart, request: m.Scan, _: m.Payload, now: float) -> _Reply:
    begin, end = request.begin, _end_of(state, request, now)
    if part.layout is None:
        return m.Scanned(0, 0, end, held=0 if request.counts else None)
    part.require_schema(request.schema)
    store, limit, holes = part.store, state.budget.transit_bytes, part.new_holes()
    answer = m.Scanned(0, end, end)
    if request.counts:
        answer.held = max(0, store.count_older(end) - store.count_older(begin))
    wanted_bytes = min(_EXPORT_BYTES, limit // 4)
    data: memoryview | None
    if request.columns is None and request.streams:
        data, answer.provenance, ids, answer.streams = store.export_streams(
            request.streams,
            request.count,
            wanted_bytes,
            limit // 4,
            arrivals=(begin, end),
            holes=holes,
        )
        answer.count, answer.begin = len(ids) // 8, begin
        return unread(part, answer, data, holes)

    ids = store.ids_by_age(begin, end, min(request.count, most_rows(state)))
    if request.columns is None:
        data, _, ids, _ = store.export_items(ids, wanted_bytes, holes)
    else:
        narrows = request.narrows and has_wire(state)
        if holes is not None and ids:
            limits = part_limits(state, part, is_draw=False)
            ids = ids[: 8 * store.count_in_part(ids, request.columns, narrows, *limits)]
        while (data := store.get(ids, request.columns, limit, narrows, holes)) is None and len(
            ids
        ) > 8:
            ids = ids[: len(ids) // 16 * 8]
    if data is None:
        raise too_large(state, 1)
    if ids:
        answer.count = len(ids) // 8
        answer.begin = int.from_bytes(store.arrivals_of(ids[-8:]), "little") + 1
    return unread(part, answer, data, holes)


def _end_of(state: ShardState, request: m.Scan, now: float) -> int:
    present, bits = state.ids.next_arrival(now + state.clock_offset), _store.ID_COUNTER_BITS
    # Read as an arrival, one of this shard's ids would end the scan early and in silence.
    if request.end and request.end >> bits == state.ordinal != present >> bits:
        raise InvalidInput("a shard was upgraded meanwhile, so items could be missed: start again")
    return request.end or present
