"""`buffer.aio`."""

import asyncio
import contextvars
import inspect
import random
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import replaymesh as rm
from tests.contract.helpers import column, in_thread, told
from tests.failures.support import frozen
from tests.pipelines.support import ROLLOUTS, checked, finish, generated, prompt, scored, submit

QUEUE = {"sampler": "fifo", "max_times_sampled": 1, "when_full": "block"}


async def cancelled(awaitable, after):
    """Its result, or None if the cancellation came first."""
    task = asyncio.ensure_future(awaitable)
    await asyncio.sleep(after)
    task.cancel()
    (outcome,) = await asyncio.gather(task, return_exceptions=True)
    if isinstance(outcome, Exception):
        raise outcome
    return None if isinstance(outcome, asyncio.CancelledError) else outcome


def test_every_call_with_a_timeout_has_a_twin_with_its_arguments():
    aio = rm.Buffer(capacity=1).aio
    for name, method in inspect.getmembers(rm.Buffer, inspect.isfunction):
        if name[0] != "_" and "timeout" in (names := inspect.signature(method).parameters):
            assert list(inspect.signature(getattr(aio, name)).parameters) == list(names)[1:]


def test_the_types_have_public_names_that_need_no_greenlet_and_cost_nothing_until_used():
    aio = rm.Buffer(capacity=1).aio
    assert (type(aio), type(aio.writer())) == (rm.AsyncBuffer, rm.AsyncWriter)
    assert rm.AsyncWriter.__module__ == "replaymesh" and set(rm.__all__) <= set(dir(rm))
    program = (
        "import sys; sys.modules['greenlet'] = None; import replaymesh as rm;"
        "assert 'asyncio' not in sys.modules; from replaymesh import *;"
        "print(AsyncBuffer.__name__); Buffer(capacity=1).aio"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "AsyncBuffer\n" and "buffer.aio needs greenlet" in result.stderr


@pytest.mark.load
@pytest.mark.parametrize("shards", [0, 3])
def test_a_thousand_tasks_with_cancellations_lose_nothing(buffer_on, shards):
    # With one attempt, a cancelled claim that counted would drop its item.
    buffer, total = buffer_on(shards, **ROLLOUTS | {"capacity": 300, "max_attempts": 1}), 1200
    rng, counted, cancellations, threads = random.Random(0), [], [], set()

    async def work(stage, values):
        while True:
            claiming = buffer.aio.claim(stage, rng.choice([1, 1, 3]), timeout=None)
            is_impatient = len(cancellations) < 3000 and rng.random() < 0.5
            batch = await (cancelled(claiming, rng.random() / 100) if is_impatient else claiming)
            if batch is None:
                cancellations.append(stage)
                continue
            if rng.random() < 0.3:
                await cancelled(buffer.aio.update(batch.ids, values(batch)), rng.random() / 1000)
            await buffer.aio.update(batch.ids, values(batch))
            counted.extend((stage, number) for number in checked(batch))

    async def drive(first):
        for number in range(first, total, 20):
            await buffer.aio.extend(prompt(number))

    async def main():
        stages = [("generate", generated), ("score", scored)] * 500
        workers = [asyncio.create_task(work(*each)) for each in stages]
        driver, trained = asyncio.gather(*map(drive, range(20))), []
        while len(trained) < total:
            if batch := await cancelled(buffer.aio.sample(20, lease=600), rng.random() / 20):
                assert await buffer.aio.ack(batch.ids) == 20
                trained += checked(batch)
            threads.add(threading.active_count())
            for each in workers:
                assert not each.done(), each.exception()
        await driver
        while len(counted) < 2 * total:
            await asyncio.sleep(0.01)
        return trained

    before = threading.active_count()
    with told():
        assert sorted(asyncio.run(main())) == list(range(total))
    assert len(set(counted)) == len(counted) == 2 * total and len(cancellations) > 300
    assert max(threads) <= before + 2 and len(buffer) == 0


def test_tasks_that_wait_for_long_do_not_each_log_it(caplog, monkeypatch):
    monkeypatch.setattr("replaymesh.protocol.calls._FIRST_LOG_SECONDS", 0)
    aio = rm.Buffer(capacity=1).aio

    async def main():
        await cancelled(asyncio.gather(*(aio.sample(1) for _ in range(100))), 0.1)

    asyncio.run(main())
    assert len(caplog.records) == 1


def test_a_cancelled_draw_uses_up_no_item(any_buffer):
    buffer, rng = any_buffer(capacity=1000, **QUEUE), random.Random(0)
    buffer.extend({"x": np.arange(200)})
    buffer.flush()

    async def main():
        seen, misses = [], 0
        while len(seen) < 200:
            batch = await cancelled(buffer.aio.sample(2), rng.choice([0, 0, 1e-4, 1e-3, 0.02]))
            seen += [] if batch is None else batch["x"].tolist()
            misses += batch is None
        return seen, misses

    seen, misses = asyncio.run(main())
    assert sorted(seen) == list(range(200)) and misses > 20


def test_a_cancelled_write_to_a_full_queue_adds_nothing(new_buffer):
    buffer = new_buffer(capacity=4, **QUEUE)

    async def main():
        written = []
        async with buffer.aio.writer() as writer:

            async def write():
                while True:
                    await writer.add({"x": len(written), "pad": np.zeros(1 << 18, np.uint8)})
                    written.append(len(written))

            count, task = -1, asyncio.create_task(write())
            while count < (count := len(written)):
                await asyncio.sleep(0.3)
            await cancelled(task, 0)
            seen = [(await buffer.aio.sample(1))["x"].item() for _ in written]
        assert seen == written and len(written) >= 4 and await buffer.aio.size() == 0

    asyncio.run(main())


def test_each_task_writes_its_own_stream(any_buffer):
    buffer = any_buffer(capacity=100, item="episode")

    async def play(player):
        for t in range(5):
            await buffer.aio.add({"player": player, "t": t, "terminated": t == 4})
        await buffer.aio.flush()

    async def main():
        await asyncio.gather(*map(play, range(20)))

    asyncio.run(main())
    assert column(buffer, "t") == list(range(5)) * 20
    players = np.reshape(column(buffer, "player"), (20, 5))
    assert sorted(players[:, 0]) == list(range(20)) and (players == players[:, :1]).all()


def test_a_task_sees_its_own_writes_also_through_wait_for(any_buffer):
    buffer = any_buffer(capacity=100)

    async def main():
        for x in range(3):
            await asyncio.wait_for(buffer.aio.add({"x": x}), 10)
            assert await asyncio.wait_for(buffer.aio.size(), 10) == x + 1

    asyncio.run(main())


def test_what_a_finished_task_wrote_arrives_with_no_flush(buffer_on):
    buffer = buffer_on(1, **ROLLOUTS)

    async def main():
        await asyncio.gather(*(buffer.aio.extend(prompt(number)) for number in range(100)))
        numbers = []
        while len(numbers) < 100:
            numbers += checked(await buffer.aio.claim("generate", 100))
        return numbers

    assert sorted(asyncio.run(main())) == list(range(100))


def test_iterators_give_batches_and_return_what_was_fetched_ahead(any_buffer):
    buffer = any_buffer(capacity=100, **QUEUE)
    buffer.extend({"x": np.arange(40)})

    async def main():
        seen, batches = [], buffer.aio.batches(5)
        async for batch in batches:
            seen += batch["x"].tolist()
            if len(seen) == 10:
                break
        await batches.aclose()
        return seen + [x async for batch in buffer.aio.scan() for x in batch["x"].tolist()]

    assert sorted(asyncio.run(main())) == list(range(40))


def test_a_wait_ends_when_a_thread_acts_and_names_its_cause_if_none_does(any_buffer, topic):
    buffer = any_buffer(**ROLLOUTS)

    async def main():
        with pytest.raises(rm.Timeout, match="nothing has been published"):
            await buffer.aio.fetch(topic, timeout=0.2)
        waits = asyncio.gather(buffer.aio.fetch(topic), buffer.aio.sample(2))
        await asyncio.sleep(0.05)
        acting = in_thread(lambda: (buffer.publish(topic, 7), finish(buffer, [0, 1])))
        message, batch = await waits
        await asyncio.wrap_future(acting)
        assert (message.value, checked(batch)) == (7, [0, 1])
        versions = await asyncio.gather(*(buffer.aio.publish(topic, n) for n in range(5)))
        assert sorted(versions) == list(range(message.version + 1, message.version + 6))

    asyncio.run(main())


def test_one_buffer_serves_loops_in_turn_and_at_once(any_buffer):
    buffer = any_buffer(**ROLLOUTS)

    async def take():
        return checked(await buffer.aio.claim("generate"))

    for first in (0, 4):
        takers = [in_thread(asyncio.run, take()) for _ in range(4)]
        submit(buffer, range(first, first + 4))
        assert sorted(each.result(30) for each in takers) == [[first + n] for n in range(4)]


def test_a_blocking_call_on_the_loops_thread_does_not_wait_for_an_awaited_one(any_buffer, topic):
    buffer = any_buffer(**ROLLOUTS)

    async def main():
        claiming = asyncio.ensure_future(buffer.aio.claim("generate"))
        await asyncio.sleep(0.05)
        submit(buffer, [0, 1])
        numbers = checked(buffer.claim("generate", timeout=10)) + checked(await claiming)
        publishing = asyncio.ensure_future(buffer.aio.publish(topic, "awaited"))
        for _ in range(2):
            await asyncio.sleep(0)
        return numbers, [buffer.publish(topic, "blocking", timeout=10), await publishing]

    assert list(map(sorted, asyncio.run(main()))) == [[0, 1], [1, 2]]


def test_a_call_sees_its_tasks_context_and_warns_in_the_users_line():
    buffer, beta = rm.Buffer(capacity=10), contextvars.ContextVar("beta")
    buffer.add({"x": 1})

    async def main():
        beta.set(0.5)
        assert len(await anext(buffer.aio.batches(2, lambda _: beta.get()))) == 2
        await asyncio.gather(buffer.aio.delete([3]))

    with pytest.warns(rm.DataWarning, match="name no item") as caught:
        asyncio.run(main())
    assert [each.filename for each in caught] == [__file__]


def test_closing_ends_the_calls_that_wait(any_buffer):
    buffer = any_buffer(**ROLLOUTS)

    async def main():
        async with buffer.aio as aio:
            waits = [asyncio.ensure_future(aio.claim("score", timeout=None)) for _ in range(3)]
            await asyncio.sleep(0.05)
        return await asyncio.gather(*waits, return_exceptions=True)

    assert [type(each) for each in asyncio.run(main())] == [rm.Closed] * 3


def test_the_loop_runs_on_while_a_shard_is_frozen():
    async def main(server, buffer):
        with frozen(*server.pids):
            calls = asyncio.gather(
                buffer.aio.publish("policy", bytes(1 << 20)),
                buffer.aio.stats(),
                buffer.aio.sample(1),
                buffer.aio.add({"x": 1}),
            )
            moments = [time.monotonic()]
            while moments[-1] < moments[0] + 1.5:
                await asyncio.sleep(0.01)
                moments.append(time.monotonic())
            assert np.diff(moments).max() < 1 and not calls.done()
        assert (await calls)[2]["x"] == 1

    with rm.serve([rm.Table(capacity=10)]) as server, server.connect() as buffer:
        asyncio.run(main(server, buffer))
