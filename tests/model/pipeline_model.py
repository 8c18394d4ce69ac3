"""Stages and leases as the manual describes them: one list of items, searched from end to end."""

import dataclasses
from collections import Counter


@dataclasses.dataclass(eq=False)
class Item:
    number: int
    rows: int
    values: dict
    id: int | None = None
    stage: int = 0
    #: Claims at this stage, or once it is finished, deliveries.
    uses: int = 0
    holder: object = None
    is_acknowledged: bool = False
    #: By client: the stage at which it last took the item, or None once it is done with that.
    taken_at: dict = dataclasses.field(default_factory=dict)


class Pipeline:
    def __init__(self, table):
        self._table, self._last = table, len(table.stages or ())
        #: Oldest first.
        self.items = []
        self.sampled, self.evictions = 0, Counter()

    def add(self, number, rows, values):
        self.items.append(Item(number, rows, values))
        if len(self.items) > self._table.capacity:
            self.evictions["capacity"] += self.remove(self.items[:1])

    def remove(self, items):
        before, self.items = len(self.items), [each for each in self.items if each not in items]
        return before - len(self.items)

    def waiting(self, stage):
        return [item for item in self.items if item.stage == stage and not item.holder]

    def leased(self, stage):
        return [item for item in self.items if item.stage == stage and item.holder]

    def lease(self, items, client):
        for item in items:
            item.holder, item.is_acknowledged, item.taken_at[id(client)] = (
                id(client),
                False,
                item.stage,
            )
            item.uses += item.stage < self._last

    def end_leases(self, items):
        for item in items:
            item.holder = None
            if item.stage < self._last and item.uses >= (self._table.max_attempts or 10**9):
                self.evictions["attempts"] += self.remove([item])

    def _may_touch(self, item, client):
        """A client that never took an item acts for whoever holds it."""
        if item not in self.items or id(client) not in item.taken_at:
            return item in self.items and item.holder
        return item.taken_at[id(client)] == item.stage and item.holder in (None, id(client))

    def renew(self, items, client):
        held = [item for item in items if self._may_touch(item, client)]
        for item in held:
            item.holder, item.is_acknowledged = item.holder or id(client), False
        return len(held)

    def release(self, items, client):
        held = [item for item in items if self._may_touch(item, client) and item.holder]
        self.end_leases(held)
        self._let_go(items, client, range(self._last + 1))
        return len(held)

    def _let_go(self, items, client, stages):
        for item in items:
            if item.taken_at.get(id(client)) in stages:
                item.taken_at[id(client)] = None

    def update(self, items, stage, values, client):
        count = 0
        for item, given in zip(items, values, strict=True):
            if item in self.items and item.stage == stage:
                item.values, item.stage, item.uses = item.values | given, stage + 1, 0
                item.holder, count = None, count + 1
        self._let_go(items, client, [stage])
        return count

    def ack(self, items, client):
        counted = [item for item in items if item in self.items and not item.is_acknowledged]
        for item in counted:
            item.holder, item.is_acknowledged = None, True
        self.deliver(counted)
        self._let_go(items, client, [self._last])
        return len(counted)

    def deliver(self, items):
        for item in items:
            item.uses, self.sampled = item.uses + 1, self.sampled + 1
        self.remove([item for item in items if item.uses == self._table.max_times_sampled])

    def reload(self, append):
        copies = [Item(i.number, i.rows, i.values, None, i.stage, i.uses) for i in self.items]
        self.items = self.items + copies if append else copies
