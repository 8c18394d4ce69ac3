"""`steps` of items that a release wrote or holds. Release 0.1.0 did not record their places."""

import pytest

from tests.compatibility import actions, kinds

NAMES = list(kinds.TABLES)


@pytest.mark.parametrize("count", [1, 3])
def test_each_step_comes_once_and_as_written(pair, new, tmp_path, count):
    client, shards = pair
    exact = new.run(actions.in_process, kinds.ROOMY)
    exact.each(actions.write, 0)
    expected = exact.each(actions.steps)
    with (
        shards.rm.serve(kinds.manifest(tmp_path, kinds.ROOMY), count) as server,
        client.run(actions.connect, server.address, NAMES) as writers,
        new.run(actions.connect, server.address, NAMES) as readers,
    ):
        writers.each(actions.write, 0)
        found = readers.each(actions.steps)
    for name, (steps, warnings) in found.items():
        all_steps, no_warnings = expected[name]
        table = kinds.ROOMY[name]
        assert not no_warnings and len(warnings) == (table.get("item") != "episode"), name
        assert len(dict(steps)) == len(steps) > len(all_steps) // 2, name
        assert dict(steps).items() <= dict(all_steps).items(), name
        assert len(steps) == len(all_steps) or "may be left out" in warnings[0], name
