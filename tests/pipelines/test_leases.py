"""Leases, their ends, and acknowledgements."""

import asyncio
import os
import pickle
import signal
import time
import warnings

import pytest

import replaymesh as rm
from tests.contract.helpers import column, eventually, fill, told
from tests.pipelines.support import ROLLOUTS, checked, finish, generate, generated, score, submit

QUEUE = {"capacity": 90, "sampler": "fifo", "max_times_sampled": 1}


@pytest.fixture
def buffer(any_buffer):
    return any_buffer(**ROLLOUTS)


def await_expiry(buffer):
    eventually(
        lambda: not (stats := buffer.stats()).leased + sum(s.claimed for s in stats.stages.values())
    )


def test_a_delivery_counts_only_at_its_ack(buffer):
    finish(buffer, range(5))
    batch = buffer.sample(3, lease=600)
    stats = buffer.stats()
    assert (checked(batch), stats.size, stats.leased, stats.sampled) == ([0, 1, 2], 5, 3, 0)
    assert checked(buffer.get(batch.ids)) == [0, 1, 2]
    assert checked(buffer.sample(2)) == [3, 4]
    assert (buffer.ack(batch.ids), buffer.ack(batch.ids)) == (3, 0)
    stats = buffer.stats()
    assert (stats.size, stats.leased, stats.sampled) == (0, 0, 5)


def test_an_item_whose_lease_ends_returns_to_its_place(buffer):
    submit(buffer, range(4))
    start = time.monotonic()
    buffer.claim("generate", 2, lease=0.3)
    await_expiry(buffer)
    assert time.monotonic() - start >= 0.3
    assert checked(buffer.claim("generate", 3)) == [0, 1, 2]


def test_a_worker_that_waits_gets_an_item_when_its_lease_ends(buffer):
    submit(buffer, [0])
    buffer.claim("generate", lease=0.2)
    assert checked(buffer.claim("generate")) == [0]


def test_an_update_or_an_ack_after_the_leases_end_counts_if_it_is_the_first(buffer):
    finish(buffer, [0])
    submit(buffer, [1])
    late, slow = buffer.sample(1, lease=0.05), buffer.claim("generate", lease=0.05)
    await_expiry(buffer)
    batch, work = buffer.sample(1, lease=600), buffer.claim("generate")
    assert buffer.ack(late.ids) == buffer.update(slow.ids, generated(slow)) == 1
    assert buffer.ack(batch.ids) == buffer.update(work.ids, generated(work)) == 0
    assert buffer.stats().stages == {"generate": (0, 0), "score": (1, 0)}


def test_a_late_ack_keeps_its_item_out_of_a_batch_that_was_drawn_ahead(buffer_on):
    buffer = buffer_on(1, **QUEUE)
    fill(buffer, [1] * 5)
    late = buffer.sample(3, lease=0.05)
    await_expiry(buffer)
    batches = buffer.batches(2, prefetch=1, timeout=5)
    assert next(batches)["x"].tolist() == [0, 1]
    buffer.stats()  # by then the next batch has been drawn
    assert buffer.ack(late.ids) == 1
    assert next(batches)["x"].tolist() == [3, 4]


def test_renew_gives_more_time_and_release_gives_back(buffer):
    submit(buffer, range(3))
    work = buffer.claim("generate", 3, lease=0.2)
    assert buffer.renew(work.ids[:2], 600) == 2
    eventually(lambda: buffer.stats().stages["generate"] == (1, 2))
    assert (buffer.release(work.ids[1:]), buffer.release(work.ids[1:])) == (1, 0)
    assert checked(buffer.claim("generate", 3)) == [1, 2]


def test_renew_takes_back_an_item_that_nobody_else_has_claimed(buffer):
    submit(buffer, [0])
    work = buffer.claim("generate", lease=0.05)
    await_expiry(buffer)
    assert buffer.renew(work.ids) == 1
    assert buffer.stats().stages["generate"] == (0, 1)


def test_a_worker_that_has_lost_its_lease_cannot_touch_anothers(buffer_on):
    buffer = buffer_on(1, **ROLLOUTS)
    submit(buffer, range(2))
    lost = buffer.claim("generate", 2, lease=0.05)
    await_expiry(buffer)
    with pickle.loads(pickle.dumps(buffer)) as other:
        generate(other, 1)
        other.claim("generate"), other.claim("score")
        other.stats()
    assert buffer.release(lost.ids) == buffer.renew(lost.ids, 0.01) == 0
    assert buffer.stats().stages == {"generate": (0, 1), "score": (0, 1)}


def test_a_heartbeat_or_a_release_after_the_update_leaves_the_next_worker_alone(buffer_on):
    buffer = buffer_on(1, **ROLLOUTS)
    submit(buffer, [0])
    done = generate(buffer, 1)
    with pickle.loads(pickle.dumps(buffer)) as other:
        other.claim("score")
        assert buffer.renew(done.ids, 0.01) == buffer.release(done.ids) == 0
    assert buffer.stats().stages["score"] == (0, 1)


@pytest.mark.parametrize("ending", ["ack", "release"])
def test_a_heartbeat_takes_back_nothing_that_was_given_up(new_buffer, ending):
    buffer = new_buffer(**QUEUE | {"max_times_sampled": 3})
    fill(buffer, [1])
    ids = buffer.sample(1, lease=600).ids
    assert (getattr(buffer, ending)(ids), buffer.renew(ids), buffer.stats().leased) == (1, 0, 0)
    assert buffer.renew(buffer.sample(1, lease=600).ids) == 1


def test_a_late_update_leaves_the_same_clients_next_claim_its_own(buffer):
    submit(buffer, [0])
    done = generate(buffer, 1)
    work = buffer.claim("score", lease=0.05)
    assert buffer.update(done.ids, generated(done)) == 0
    await_expiry(buffer)
    assert buffer.renew(work.ids) == 1


@pytest.mark.filterwarnings("ignore:.*maxAttempts")
def test_a_claim_counts_even_if_its_worker_dies_the_moment_that_it_returns(buffer_on):
    buffer = buffer_on(1, **ROLLOUTS, max_attempts=1)
    submit(buffer, range(30))
    aio = buffer.aio

    async def claim_and_die():
        await aio.claim("generate", lease=0.01)
        os.kill(os.getpid(), signal.SIGKILL)

    for is_awaited in [False, True] * 15:
        if not (worker := os.fork()):
            try:
                if is_awaited:
                    asyncio.run(claim_and_die())
                buffer.claim("generate", lease=0.01)
            finally:
                os.kill(os.getpid(), signal.SIGKILL)
        os.waitpid(worker, 0)
    eventually(lambda: buffer.stats().evictions["attempts"] == 30)


def test_an_interrupt_while_a_lease_is_confirmed_gives_the_items_back(buffer_on, monkeypatch):
    buffer = buffer_on(1, **ROLLOUTS, max_attempts=1)
    submit(buffer, [0])
    holdings, take = buffer._table.holdings, buffer._table.holdings.take

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        wait = (buffer._session, "wait", interrupt)
        patch.setattr(holdings, "take", lambda *given: (take(*given), patch.setattr(*wait)))
        buffer.claim("generate", lease=600)
    assert checked(buffer.claim("generate", timeout=5)) == [0]


def test_a_cancellation_while_a_lease_is_confirmed_uses_up_no_attempt(buffer_on, monkeypatch):
    buffer = buffer_on(1, **ROLLOUTS, max_attempts=2)
    submit(buffer, [0])
    holdings, take = buffer._table.holdings, buffer._table.holdings.take
    session, have_ended, taken = buffer._session, buffer._session.have_ended, []

    def take_and_cancel(*given):
        taken.append(take(*given))
        asyncio.current_task().cancel()

    with monkeypatch.context() as patch:
        patch.setattr(holdings, "take", take_and_cancel)
        # The shard's answer may be there at once, and a claim that does not wait is not cancelled.
        patch.setattr(holdings, "advance", lambda: True)
        patch.setattr(session, "have_ended", lambda calls: not taken and have_ended(calls))
        for _ in range(3):
            taken.clear()
            with pytest.raises(asyncio.CancelledError):
                asyncio.run(buffer.aio.claim("generate", lease=600, timeout=5))
    with told("dropped 1 items .* maxAttempts"):
        assert [buffer.release(buffer.claim("generate", timeout=5).ids) for _ in "ab"] == [1, 1]
        assert buffer.stats().evictions["attempts"] == 1
        buffer.flush()


@pytest.mark.parametrize("ending", ["expiry", "release"])
def test_an_item_is_dropped_and_counted_after_its_last_attempt_at_one_stage(any_buffer, ending):
    buffer = any_buffer(**ROLLOUTS, max_attempts=2)

    def fail(stage):
        work = buffer.claim(stage, lease=0.05 if ending == "expiry" else 600)
        buffer.release(work.ids) if ending == "release" else await_expiry(buffer)
        return checked(work)

    submit(buffer, range(2))
    with told("dropped 1 items .* maxAttempts"):
        assert fail("generate") == checked(generate(buffer, 1)) == fail("score") == [0]
        assert fail("generate") == fail("generate") == [1]
        assert checked(buffer.claim("score", 5)) == [0]
    stats = buffer.stats()
    assert (stats.size, stats.evicted, stats.evictions["attempts"]) == (1, 1, 1)


def test_leases_need_no_stages(any_buffer):
    buffer = any_buffer(**QUEUE)
    fill(buffer, [1] * 6)
    first, second = (next(buffer.batches(2, lease=600)) for _ in range(2))
    assert buffer.release(first.ids) == buffer.ack(second.ids) == 2
    assert buffer.sample(2)["x"].tolist() == first["x"].tolist()
    assert len(buffer) == 2


def test_with_several_uses_each_lease_counts_one(new_buffer):
    buffer = new_buffer(**QUEUE | {"max_times_sampled": 3})
    fill(buffer, [1])
    for left in (1, 1, 0):
        ids = buffer.sample(1, lease=600).ids
        assert (buffer.ack(ids), buffer.ack(ids), len(buffer)) == (1, 0, left)


def test_an_unfinished_item_cannot_be_acknowledged(buffer):
    submit(buffer, [0])
    with told("ack got items .* claimed and not sampled"):
        assert buffer.ack(buffer.claim("generate").ids) == 0
    assert buffer.stats().stages["generate"] == (0, 1)


def test_a_worker_that_acknowledges_its_own_update_is_warned_before_the_item_goes(buffer):
    submit(buffer, [0])
    generate(buffer, 1)
    with warnings.catch_warnings(action="error"), pytest.raises(rm.DataWarning, match="update"):
        buffer.ack(score(buffer, 1).ids)
    assert checked(buffer.sample(1)) == [0]


def test_an_exception_while_a_batch_is_made_uses_up_no_attempt(any_buffer, monkeypatch):
    buffer = any_buffer(**ROLLOUTS, max_attempts=1)
    submit(buffer, [0])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(buffer._sampler, "finish", lambda *_: 1 / 0)
        buffer.claim("generate")
    assert checked(buffer.claim("generate", timeout=5)) == [0]


@pytest.mark.parametrize("lease", [0, -1, float("nan"), float("inf"), "10", True, 1e9])
def test_a_lease_is_a_number_of_seconds(lease):
    buffer = rm.Buffer(**ROLLOUTS)
    for call in (lambda: buffer.claim("score", lease=lease), lambda: buffer.sample(1, lease=lease)):
        with pytest.raises(rm.InvalidInput, match="lease must be"):
            call()


@pytest.mark.parametrize("name", ["batch_size", "beta", "lease"])
def test_a_number_with_too_many_digits_to_print_is_refused(name):
    with pytest.raises(rm.InvalidInput, match="16610 bits"):
        rm.Buffer(**QUEUE).sample(**{"batch_size": 1, name: 10**5000})


def test_leased_samples_and_acks_need_a_limit_on_uses():
    buffer = rm.Buffer(capacity=9)
    fill(buffer, [1])
    for call in (lambda: buffer.sample(1, lease=5), lambda: buffer.ack(buffer.sample(1).ids)):
        with pytest.raises(rm.InvalidInput, match="has no maxTimesSampled"):
            call()
    assert column(buffer, "x") == [0]
