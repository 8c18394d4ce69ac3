"""Each pair of a table's features works, or is refused by name when the table is declared."""

import itertools

import pytest

import replaymesh as rm
from tests.pairs.features import (
    CROWDED,
    EXCLUSIVE,
    FEATURES,
    OF_A_FIELD,
    REFUSED,
    REFUSED_IN_A_FIELD,
    WORKING,
    settings_of,
)
from tests.pairs.ledger import Ledger
from tests.pairs.rig import naming

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*not through all stages")

#: The setting by which a refusal names a feature, if that is not its own name.
SETTINGS = {
    "overhang": "item",
    "episode": "item",
    "group": "item",
    "shared": "item",
    "maxAttempts": "stages",
    "leases": "maxTimesSampled",
}


def test_exactly_the_listed_pairs_are_refused_and_by_both_names():
    refused = set()
    for pair in itertools.combinations(FEATURES, 2):
        try:
            rm.Table(**settings_of(pair))
        except rm.InvalidInput as error:
            assert all(SETTINGS.get(name, name) in str(error) for name in pair), (pair, error)
            refused.add(frozenset(pair))
    assert refused == REFUSED and not REFUSED & EXCLUSIVE


@pytest.mark.parametrize("other_key", ["obs.part", "obs"], ids=["one-entry", "inherited"])
def test_exactly_the_listed_pairs_are_refused_in_one_field(other_key):
    refused = set()
    for pair in itertools.permutations(OF_A_FIELD, 2):
        (one, needs), (other, other_needs) = (OF_A_FIELD[name] for name in pair)
        as_features = frozenset(name.replace("sum", "nStep") for name in pair)
        # A json value has no fields under it to inherit anything.
        if one.keys() & other.keys() or as_features in REFUSED or pair[1] == "json":
            continue
        fields = {"obs.part": one}
        fields[other_key] = fields.get(other_key, {}) | other
        try:
            rm.Table(capacity=9, fields=fields, **needs, **other_needs)
        except rm.InvalidInput as error:
            assert "obs.part" in str(error)
            refused.add(pair)
    both_ways = {pair for each in REFUSED_IN_A_FIELD for pair in itertools.permutations(each)}
    if other_key == "obs":
        # Release 0.1.0 could store such a table, so it is refused only at its first step.
        both_ways -= {("stack", "ragged"), ("ragged", "stack")}
    assert refused == {pair for pair in both_ways if pair[1] != "json"}


def test_the_crowded_tables_have_every_working_pair():
    met = {pair for table in CROWDED for pair in itertools.combinations(table, 2)}
    assert met == set(WORKING)


@pytest.mark.thorough
def test_each_working_pair_alone_shows_what_was_written():
    for pair in WORKING:
        if "spill" not in pair:
            ledger = Ledger(pair)
            with naming(pair), rm.Buffer(ledger.table, seed=0) as buffer:
                ledger.write(buffer)
                ledger.check_table(buffer)
                ledger.drawn(buffer.sample(3))


def test_a_stage_writes_its_field_although_the_driver_gave_the_next_twin():
    fields = {"token": {"stage": "make", "dtype": "int32"}}
    buffer = rm.Buffer(capacity=9, stages=["make"], fields=fields)
    buffer.add({"next_token": 3})
    assert buffer.update(buffer.claim("make").ids, {"token": [2]}) == 1
    batch = buffer.sample(1)
    assert (batch["token"].tolist(), batch["next_token"].tolist()) == ([2], [3])
