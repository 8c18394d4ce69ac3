"""Each pair of a table's features works, or is refused by name when the table is declared."""

import itertools

import pytest

import replaymesh as rm
from tests.pairs.features import CROWDED, EXCLUSIVE, FEATURES, REFUSED, WORKING, settings_of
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
