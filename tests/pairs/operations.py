"""What can be done to one filled table. Each keeps the ledger true, and its caller checks that."""

import asyncio
import contextlib
import itertools
import pickle

import numpy as np

import replaymesh as rm
from replaymesh.cli._main import build_parser
from tests.pairs.ledger import column, flat, nested


def in_process_twin(ledger):
    return rm.Buffer(**ledger.settings | {"spill": None})


def sample(ledger, buffer, folder):
    ledger.drawn(buffer.sample(3))


def some_fields(ledger, buffer, folder):
    paths = [path for path in ledger.paths() if path not in ("number", "future_steps")]
    keys = [path for path in ledger.paths() if path not in paths]
    for start in range(3):
        fields = keys + paths[start::3]
        ledger.check(next(buffer.scan(3, fields=fields)), fields)
        ledger.drawn(buffer.sample(1, fields=fields), fields)


def prefetch(ledger, buffer, folder):
    with contextlib.closing(buffer.batches(1, prefetch=2, timeout=60)) as batches:
        for batch in itertools.islice(batches, 3):
            ledger.drawn(batch)


def get(ledger, buffer, folder):
    ids = ledger.ids(buffer)
    keys = [*ids][::-2] * 2
    assert ledger.check(buffer.get([ids[key] for key in keys])) == keys


def delete(ledger, buffer, folder):
    ids = ledger.ids(buffer)
    keys = [key for place, key in enumerate(ledger.items) if place % 4 != 1]
    assert buffer.delete([ids[key] for key in keys]) == len(keys)
    ledger.forget(keys)


def shrink(ledger, buffer, folder):
    """Each shard keeps its two youngest items."""
    shards = buffer.stats().shards
    places = {episode: n for n, episode in enumerate(dict.fromkeys(ledger.episode_of.values()))}
    buffer.configure(capacity=2 * shards)
    for shard in range(shards):
        own = [key for key in ledger.items if places[ledger.episode_of[key]] % shards == shard]
        ledger.forget(own[:-2])
    buffer.configure(capacity=ledger.table.capacity)


def parquet(ledger, buffer, folder):
    """A table with stages takes only the columns that come before them."""
    file, staged = folder / "steps.parquet", ledger.staged_paths()
    command("export", buffer, file)
    buffer.clear()
    command("import", buffer, file, *(f"--skip={path}" for path in staged))
    ledger.items = dict.fromkeys(ledger.items, 0)


def command(name, buffer, file, *flags):
    options = build_parser().parse_args([name, buffer.address, str(file), *flags])
    options.table = buffer.settings.name
    options.run(options)


def save_and_load(ledger, buffer, folder):
    with in_process_twin(ledger) as twin:
        buffer.save(folder / "out")
        assert twin.load(folder / "out").loaded == len(ledger.items)
        twin.save(folder / "back")
    assert buffer.load(folder / "back").dropped == {}
    ledger.drawn(buffer.sample(3))


def pickled(ledger, buffer, folder):
    with pickle.loads(pickle.dumps(buffer)) as other:
        own = ledger if buffer.address else ledger.copy()
        own.drawn(other.sample(2))
        own.check_table(other)


def mix(ledger, buffer, folder):
    with in_process_twin(ledger) as twin:
        buffer.save(folder / "out")
        twin.load(folder / "out")
        batch = rm.Mix([buffer, twin]).sample(4)
    keys = np.array(ledger.check(batch))
    assert sorted(batch.sources) == [0, 0, 1, 1] and set(keys) <= set(ledger.finished())
    if "leases" in ledger.features:
        ledger.forget(keys[batch.sources == 0])


def awaited(ledger, buffer, folder):
    async def main(aio):
        await aio.extend(ledger.new_episode(4))
        await aio.flush()
        for done, stage in enumerate(ledger.table.stages or ()):
            work = await aio.claim(stage, 2)
            keys = ledger.check(work, upto=done)
            assert await aio.update(work.ids, ledger.results(keys, stage)) == len(keys)
            ledger.items |= dict.fromkeys(keys, done + 1)
        ledger.drawn(await aio.sample(2))
        ledger.check_steps([batch async for batch in aio.steps(8)])

    asyncio.run(main(buffer.aio))


def update(ledger, buffer, folder):
    for key, item_id in list(ledger.ids(buffer).items())[::2]:
        assert ledger.overwrite(buffer, key, item_id, mark=1) == 1


def lease(ledger, buffer, folder):
    batch = buffer.sample(3, lease=600)
    keys = ledger.check(batch)
    assert ledger.ids(buffer).keys() == ledger.items.keys()
    assert buffer.renew(batch.ids) == 3 and buffer.release(batch.ids[1:]) == 2
    assert buffer.ack(batch.ids[:1]) == 1
    ledger.forget(keys[:1])
    ledger.drawn(buffer.sample(len(ledger.finished())))


def give_up(ledger, buffer, folder):
    for _ in range(ledger.table.max_attempts):
        assert buffer.release(buffer.claim("score").ids) == 1
    ledger.forget(ledger.waiting("score")[:1])


def new_policy(ledger, buffer, folder):
    """Items leave two versions on, but for those that get their version at a later stage."""
    unversioned = ledger.waiting("make") if ledger.table.stages else []
    old = set(ledger.items).difference(unversioned)
    ledger.version += 1
    for number in itertools.chain(*map(ledger.own_steps, unversioned)):
        ledger.steps[number][ledger.version_path] = ledger.version
    ledger.write(buffer)
    ledger.version += 1
    buffer.publish(ledger.table.policy_topic, b"", version=ledger.version)
    ledger.forget(old)


def step_by_step(ledger, buffer, folder):
    """Two environments, of which one ends earlier."""
    episodes = [flat(ledger.new_episode(length)) for length in (3, 5)]
    with buffer.writer(num_envs=2) as writer:
        for time in range(5):
            rows = {
                path: [episodes[0][path][time % 3], each[time]]
                for path, each in episodes[1].items()
            }
            step = {path: column(path, each) for path, each in rows.items()}
            writer.add(nested(step), mask=[time < 3, True])


def operations_for(features, is_served):
    applies = {
        update: "mutable" in features,
        lease: "leases" in features,
        give_up: "maxAttempts" in features,
        new_policy: "maxPolicyLag" in features,
        step_by_step: {"group", "shared"}.isdisjoint(features),
        parquet: is_served,
    }
    always = [sample, some_fields, prefetch, get, delete, shrink, save_and_load, pickled, mix]
    return [*always, awaited, *(each for each in applies if applies[each])]
