"""Half of a blocking table's memory stays for finished items, whatever else wants it."""

import contextlib
import itertools

import pytest

import replaymesh as rm
from replaymesh.engine.engine import Engine
from replaymesh.model.budget import Budget
from replaymesh.protocol import messages as m
from tests.pipelines.support import ROLLOUTS, generate, generated, prompt, submit
from tests.storage.embedded import clients_of, config_of, new_state

_BUDGET = Budget(store_bytes=1 << 20, transit_bytes=1 << 20)


def test_a_hand_over_of_later_stages_fills_only_half_of_the_memory():
    config = config_of(rm.Table(**ROLLOUTS))
    source, target = (new_state(config, b, None) for b in (Budget(1 << 30, 1 << 24), _BUDGET))
    buffer = clients_of(source)["replay"]
    submit(buffer, range(60))
    ids, giver = generate(buffer, 60, length=4000).ids, source.part("replay")
    engine = Engine(target, incarnation=0)
    engine.handle(None, m.ProposeSchema("replay", giver.layout.schema.to_json()), b"", 0.0)
    for number in itertools.count():
        batch, provenance, *_ = giver.store.export_items(ids[number].tobytes(), m.NO_LIMIT)
        how = (1, number + 1, "move", 0, 1, True, False, config.epoch, provenance)
        write = m.Write("replay", giver.fingerprint, *how)
        engine.handle(number, write, batch, 0.0)
        if (answer := engine.replies[-1][1].answer).count == 0:
            break
    assert answer.reason == "memory"
    assert 0.4 < target.part("replay").bytes / _BUDGET.store_bytes < 0.6


@pytest.mark.filterwarnings("ignore::replaymesh.DataWarning")
def test_an_index_that_stragglers_keep_large_counts_against_the_unfinished_items():
    state = new_state(config_of(rm.Table(**ROLLOUTS)), _BUDGET, None)
    buffer, part = clients_of(state)["replay"], state.part("replay")
    for _ in range(8):  # One item that stays keeps a whole page of the index.
        for number in range(256):
            buffer.extend(prompt(number, rows=1))
        buffer.delete(buffer.claim("generate", 256, lease=600).ids[1:])
    submit(buffer, range(100))
    with contextlib.suppress(rm.Timeout):
        while True:
            work = buffer.claim("generate", timeout=0)
            buffer.update(work.ids, generated(work, 2000), timeout=0)
    assert part.stages[1].items > 1
    assert part.bytes < 0.55 * _BUDGET.store_bytes
