"""A release's clients on the working tree's shards, and the other way round."""

import json

import pytest

from tests.cli.command import eventually
from tests.compatibility import actions, kinds
from tests.compatibility.checks import assert_among, assert_covers, assert_same, numbers
from tests.compatibility.shards import Shards
from tests.compatibility.sides import Raised

NAMES = list(kinds.TABLES)


def only(*names):
    return {name: kinds.ROOMY[name] for name in names}


@pytest.mark.parametrize("count", [1, 3])
def test_every_kind_of_table(pair, old, written, tmp_path, count):
    client, shards = pair
    with (
        shards.rm.serve(kinds.manifest(tmp_path, kinds.ROOMY), count) as server,
        client.run(actions.connect, server.address, NAMES) as buffers,
        shards.run(actions.connect, server.address, NAMES) as natives,
    ):
        # Either release's client is the first to write, and the other one follows its fields.
        first, second = (buffers, natives) if count == 1 else (natives, buffers)
        first.each(actions.write, 0)
        second.each(actions.write, 1000)
        items = buffers.each(actions.scan)
        assert_same(items, written, order=False)
        assert_same(natives.each(actions.scan), items, ids=True)

        for name in NAMES:
            buffer, wanted = buffers.of(name), items[name][::-5]
            got = client.run(actions.get, buffer, [item.id for item in wanted])
            assert_same({name: got}, {name: wanted}, ids=True)
            assert buffer.delete([wanted[0].id, wanted[1].id]) == 2
            buffer.update_priorities([item.id for item in wanted[1:4]], [1.0, 2.5, -3.5])
            buffer.flush()
            changed = {wanted[2].id: 2.5, wanted[3].id: -3.5}
            expected = {item.id: changed.get(item.id, item.priority) for item in items[name]}
            del expected[wanted[0].id], expected[wanted[1].id]
            found = shards.run(actions.scan, natives.of(name))
            assert {item.id: item.priority for item in found} == expected, name
            assert buffer.stats().stale_updates == 1

        assert_among(buffers.each(actions.sample), written)
        assert_among(buffers.each(actions.stream), written)
        counters = buffers.each(actions.counters)
        assert counters["queue"]["all"]["sampled"] == 14
        assert {n: c["all"]["inserted"] for n, c in counters.items()} == {
            name: len(items) for name, items in written.items()
        }
        eventually(lambda: natives.each(actions.counters) == buffers.each(actions.counters))

        # Whoever saves, the archive loads into these shards and into the saver's own release.
        saved = buffers.each(actions.scan)
        buffers.each(actions.save, tmp_path)
        buffers.each(actions.clear)
        assert not any(natives.each(len).values())
        buffers.each(actions.load, tmp_path)
        assert_same(natives.each(actions.scan), saved, order=False)
        for side in pair if client is old else [client]:
            local = side.run(actions.in_process, kinds.ROOMY)
            local.each(actions.load, tmp_path)
            assert_same(local.each(actions.scan), saved, order=False)


def test_some_fields_from_shards_of_both_releases(old, new, written, tmp_path):
    """Only today's shard narrows its excerpts, and only for today's client."""
    wanted = {
        "n-step": ["reward", "next_obs", "discount"],
        "stacks": ["obs"],
        "pad": ["next_obs", "tokens", "truncated"],
        "td-lambda": ["state", "lambda_return"],
        "episodes": ["text"],
        "twice": ["obs"],
    }
    with Shards(tmp_path, only(*wanted), 2) as shards:
        shards.start_all(old, new)
        with new.run(actions.connect, shards.address, list(wanted)) as buffers:
            for start in (0, 1000):
                buffers.each(actions.write, start)
        for client in (old, new):
            with client.run(actions.connect, shards.address, list(wanted)) as buffers:
                for name, some in wanted.items():
                    fields = ["number", *some]
                    drawn, scanned, got = client.run(actions.read_fields, buffers.of(name), fields)
                    assert {item.shard for item in got} == {0, 1}
                    assert sorted(numbers(scanned)) == sorted(numbers(written[name]))
                    assert_same({name: got}, {name: scanned}, ids=True)
                    whole = {item.number: item.fields for item in written[name]}
                    for item in drawn + scanned:
                        assert item.fields.keys() - {"mask", "lengths"} == {
                            f"/{f!r}" for f in fields
                        }
                        assert item.fields.items() <= whole[item.number].items(), name


def test_draws_and_evictions_follow_the_tables_rules(pair, old, tmp_path):
    """On one shard they are those of the release's in-process buffer, where no chance is in it."""
    client, shards = pair
    tables = {
        name: {"name": name, "capacity": 30, "sampler": name, "remover": name}
        for name in ("fifo", "lifo", "highest", "lowest")
    }
    model = old.run(actions.in_process, tables)
    with (
        shards.rm.serve(kinds.manifest(tmp_path, tables), 1) as server,
        client.run(actions.connect, server.address, list(tables)) as buffers,
    ):
        for each in (model, buffers):
            for start in range(0, 50, 10):
                each.each(actions.write_numbers, start, start + 10)
        assert_same(buffers.each(actions.scan), model.each(actions.scan))
        assert_same(buffers.each(actions.sample), model.each(actions.sample))
        assert buffers.each(actions.counters) == model.each(actions.counters)


def test_topics_are_saved_from_a_releases_shards_and_loaded_into_them(old, new, tmp_path):
    manifest, path = kinds.manifest(tmp_path, only("policy-lag")), str(tmp_path / "saved")
    large = bytes(range(256)) * (11 << 12)
    for shards in (2, 3):
        with old.rm.serve(manifest, shards) as server, server.connect() as native:
            with new.rm.connect(server.address) as buffer:
                if shards == 2:
                    old.run(actions.publish, native, "policy", 11)
                    native.publish("large", large)
                    buffer.save(path, topics=True)
                else:
                    buffer.load(path, topics=True)
            assert old.run(actions.fetch, native, "policy") == actions.published(11)
            assert native.fetch("large").value == large


def test_live_settings_topics_and_waits(pair, tmp_path):
    client, shards = pair
    tables = only("policy-lag", "ratio") | {"blocking": kinds.TABLES["blocking"] | {"capacity": 10}}
    with (
        shards.rm.serve(kinds.manifest(tmp_path, tables), 2) as server,
        client.run(actions.connect, server.address, list(tables)) as buffers,
        server.connect("policy-lag") as native,
    ):
        buffer = buffers.of("policy-lag")
        # Pinned, since a free writer may put so few items on one shard.
        for shard in (0, 1):
            with buffer.writer(shard=shard) as writer:
                for number in range(30 * shard, 30 * shard + 30):
                    writer.add(kinds.step("policy-lag", number))
        assert buffer.poll("policy") is None
        assert client.run(actions.publish, buffer, "policy", 11) == 11
        assert shards.run(actions.fetch, native, "policy") == actions.published(11)
        eventually(lambda: client.run(len, buffer) == 40)
        assert numbers(client.run(actions.scan, buffer)) == [n for n in range(60) if n % 3 < 2]
        seen = buffer.fetch("policy")
        assert shards.run(actions.publish, native, "policy", 10) == 10
        assert client.run(actions.fetch, buffer, "policy", seen) == actions.published(10)

        buffer.configure(capacity=20, alpha=0.25)
        assert shards.run(len, native) == 20
        assert native.settings.alpha == 0.25
        native.configure(epsilon=0.5)
        eventually(lambda: client.run(len, buffer) and buffer.settings.epsilon == 0.5)
        assert (buffer.settings.capacity, buffer.settings.alpha) == (20, 0.25)

        ratio = buffers.of("ratio")
        with pytest.raises(Raised, match=r"Timeout: .*minSize"):
            ratio.sample(1, timeout=0.1)
        ratio.configure(tolerance=100)
        client.run(actions.write_numbers, ratio, 0, 26)
        # The tolerance, and twice the items past minSize, give or take a few on each shard.
        assert 125 <= client.run(actions.draws_until_held_back, ratio) <= 155

        with buffers.of("blocking").writer() as writer:
            writer.extend({"number": list(range(14))})
            with pytest.raises(Raised, match=r"Timeout: .*full"):
                writer.flush(timeout=0.5)
            drawn = numbers(client.run(actions.sample, buffers.of("blocking"), 10))
        assert sorted([*drawn, *client.run(actions.use_up, buffers.of("blocking"))]) == [*range(14)]


def test_commands_with_a_token_and_encryption(pair, old, tmp_path):
    client, shards = pair
    path, archive = kinds.manifest(tmp_path, only("pad"), encryption=True), tmp_path / "archive"
    with shards.rm.serve(path, 2, token="secret") as server:
        variables = server.environment
        with pytest.raises(Raised) as raised:
            client.run(actions.connect_with, variables | {"REPLAYMESH_TOKEN": "wrong"})
        assert raised.value.kind == "Unauthorized"
        with client.run(actions.connect_with, variables) as buffer:
            client.run(actions.write, buffer, 0)
            client.run(actions.publish, buffer, "policy", 4)
            items = client.run(actions.scan, buffer)

            status = ("status", "--interval=0.1")
            ours, theirs = (json.loads(s.command(*status, "--json", **variables)) for s in pair)
            assert [shard["state"] for shard in ours["shards"]] == ["ready", "ready"]
            assert (ours["tables"][0]["size"], ours["topics"]) == (len(items), {"policy": 4})
            for reading in (ours, theirs):
                del reading["tables"][0]["notes"]
            assert_covers(*((theirs, ours) if client is old else (ours, theirs)))
            assert "policy (version 4)" in client.command(*status, **variables)

            client.command("save", server.address, archive, **variables)
            buffer.clear()
            client.command("load", server.address, archive, **variables)
            assert_same({"pad": client.run(actions.scan, buffer)}, {"pad": items}, order=False)


def test_a_queue_delivers_each_item_once_during_resizes(pair, tmp_path):
    client, shards = pair
    queue = {"queue": kinds.TABLES["queue"] | {"capacity": 100_000}}
    with shards.rm.serve(kinds.manifest(tmp_path, queue), 2, directory=tmp_path / "data") as server:
        traffic = client.run(actions.Traffic, server.address, "queue")
        for count in (3, 1, 2):
            goal = traffic.written + 100
            eventually(lambda goal=goal: traffic.has_written(goal))
            server.scale(count)
        assert traffic.finish() == list(range(traffic.written))
