"""What `replaymesh status`, `replaymesh check` and Prometheus say of a pipeline."""

import contextlib
import json
import re
import threading

import msgspec
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import replaymesh as rm
from replaymesh.cli._check import estimate_item
from replaymesh.cli._status import render
from replaymesh.cli._survey import take_reading
from replaymesh.model.settings.table import table_to_manifest
from replaymesh.model.summary import summarize
from tests.cli.command import eventually, free_ports, manifest, output_of, serving, whole_scrape
from tests.pipelines.support import ROLLOUTS, finish, generate, prompt, submit

TABLES = [
    rm.Table(**ROLLOUTS, name="counted", max_attempts=1),
    rm.Table(**ROLLOUTS | {"capacity": 4}, name="stuck"),
    rm.Table(**ROLLOUTS | {"capacity": 4}, name="unacknowledged"),
    rm.Table(**ROLLOUTS, name="unused"),
]


def manifest_of(tables, spec=""):
    return manifest(spec, json.dumps(list(map(table_to_manifest, tables))))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    file, (port,) = tmp_path_factory.mktemp("status") / "buffer.yaml", free_ports(1)
    file.write_text(manifest_of(TABLES, "memory: 192Mi"))
    with serving(file, "--metrics-port", port) as process:
        process.metrics_port = port
        yield process


def lines_of(address):
    reading = take_reading(address, 60)
    return render(summarize(reading, take_reading(address, 60)))


def metrics_of(server):
    return {
        (s.name.removeprefix("replaymesh_"), *map(s.labels.get, sorted(s.labels))): s.value
        for family in text_string_to_metric_families(whole_scrape(server.metrics_port))
        for s in family.samples
    }


@contextlib.contextmanager
def waiting(address, table, *calls):
    def call_until_closed(call):
        with contextlib.suppress(rm.Closed):
            while True:
                call(buffer)

    buffer = rm.connect(address, table)
    threads = [threading.Thread(target=call_until_closed, args=(call,)) for call in calls]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        with contextlib.suppress(rm.Timeout):
            buffer.close(timeout=0)
        for thread in threads:
            thread.join()


def await_notes(address, *notes):
    def has_all():
        print(*(lines := lines_of(address)), sep="\n")
        return set(notes) <= set(lines)

    eventually(has_all, 20)


@pytest.mark.filterwarnings("ignore:.*maxAttempts:replaymesh.DataWarning")
def test_status_and_metrics_count_stages_leases_attempts_and_spread_topics(server):
    with rm.connect(server.address, "counted") as buffer:
        finish(buffer, range(6))
        submit(buffer, range(6, 17))
        generate(buffer, 3)
        buffer.sample(5, lease=600)
        buffer.release(buffer.claim("generate", 2).ids)
        buffer.claim("generate", 4)
        buffer.publish("policy", np.zeros(buffer._session.max_message_bytes + 1, np.uint8))

        summary = json.loads(output_of("status", server.address, "--json", "--interval", 0.01))
        text = "\n".join(lines_of(server.address))
    table, (shard,) = summary["tables"][0], summary["shards"]
    stages = [(stage["name"], stage["waiting"], stage["claimed"]) for stage in table["stages"]]
    assert stages == [("generate", 2, 4), ("score", 3, 0)]
    assert (table["size"], table["leased"], table["evicted"]["attempts"]) == (15, 5, 2)
    assert 1 << 20 < shard["spread_topic_bytes"] < shard["bytes"]

    assert re.search(r"ITEMS +LEASED .*\ncounted +15 of 384 \(3%\) +5 .* 2 attempts\n", text)
    assert re.search(r"WAITING +CLAIMED\ncounted +generate +2 +4\ncounted +score +3 +0\n", text)
    assert re.search(r"Topics: policy \(version 1\); [\d.]+ MiB spread over the shards", text)
    assert "counted: 2 items were dropped for maxAttempts" in text

    expected = {
        ("stage_waiting_items", "generate", "counted"): 2,
        ("stage_claimed_items", "generate", "counted"): 4,
        ("stage_waiting_items", "score", "counted"): 3,
        ("leased_items", "counted"): 5,
        ("evicted_items_total", "attempts", "counted"): 2,
        ("spread_topic_bytes",): shard["spread_topic_bytes"],
        # Alerts need the series before the first item.
        ("stage_waiting_workers", "score", "unused"): 0,
        ("evicted_items_total", "attempts", "unused"): 0,
    }
    # A busy shard answers with its last snapshot.
    eventually(lambda: expected.items() <= metrics_of(server).items(), 20)


def test_every_wait_names_the_stage_that_holds_the_table_up(server):
    holdup = "stage 'generate' holds it up, with 4 items waiting and 0 claimed: no worker is at it"
    with rm.connect(server.address, "stuck") as buffer:
        submit(buffer, range(4))
    await_notes(server.address, f"stuck: idle: nobody writes, draws or waits; {holdup}")
    calls = (lambda b: b.sample(2), lambda b: b.claim("score"), lambda b: b.extend(prompt(9)))
    with waiting(server.address, "stuck", *calls):
        await_notes(
            server.address,
            f"stuck: 1 writer waits for room: the table is full and whenFull is block; {holdup}",
            f"stuck: 1 sampler waits for items: 0 of the table's 4 can be drawn; {holdup}",
            f"stuck: 1 worker waits for items at stage 'score'; {holdup}",
        )


def test_a_wait_for_acknowledgements_blames_no_stage(server):
    with rm.connect(server.address, "unacknowledged") as buffer:
        finish(buffer, range(4))
        buffer.sample(3, lease=600)
        assert not [line for line in lines_of(server.address) if "unacknowledged: idle" in line]
        with waiting(server.address, "unacknowledged", lambda b: b.sample(2)):
            await_notes(
                server.address,
                "unacknowledged: 1 sampler waits for items: 1 of the table's 4 can be drawn, and 3"
                " wait for their ack; nothing is being written",
            )


def test_shards_are_summed_and_a_stage_without_memory_is_named(server):
    before, reading = take_reading(server.address, 60), take_reading(server.address, 60)
    part = reading.reports[0].tables["unused"]
    generating, scoring = part.stages
    part.size, part.stages = (
        10,
        (
            msgspec.structs.replace(generating, waiting=8, lacks_memory=True, workers_waiting=3),
            msgspec.structs.replace(scoring, waiting=1, claimed=1),
        ),
    )
    part.waiting["sampler_items"] = 1
    reading.reports[1] = reading.reports[0]
    assert summarize(before, reading).tables[-1].notes == [
        "1 sampler waits for items: 0 of the table's 20 can be drawn; stage 'score' holds it up,"
        " with 2 items waiting and 2 claimed",
        "3 workers wait for items at stage 'generate', as memory has no room for what it adds:"
        " raise memory or shards",
    ]


def test_check_takes_groups_and_stages(tmp_path):
    fields = ROLLOUTS["fields"] | {
        "task": {"dtype": "int64", "shape": [], "shared": True},
        "chat": {"dtype": "json", "shape": []},
        "hidden": {"dtype": "float32", "shape": [250_000], "stage": "generate"},
    }
    (file := tmp_path / "buffer.yaml").write_text(
        manifest_of([rm.Table(**ROLLOUTS | {"fields": fields})])
    )
    text = output_of("check", file)
    assert "384 items take over 366 MiB (not counting number, prompt, tokens, chat, whose" in text
    assert "one row for each group" in text and "the tables need at least 733 MiB" in text


def test_the_estimate_is_near_what_a_staged_table_takes():
    vector = {"dtype": "float32", "shape": [40]}
    fields = {"x": vector, "next_x": {}, "y": {"dtype": "float32", "stage": "a"}}
    buffer = rm.Buffer(capacity=2000, stages=["a"], fields=fields)
    buffer.extend({name: np.zeros((2000, 40)) for name in ("x", "next_x")})
    buffer.update(buffer.claim("a", 2000).ids, {"y": np.zeros(2000)})
    estimate = estimate_item(buffer.settings)
    assert not estimate.gaps
    assert buffer.stats().bytes / 2000 == pytest.approx(estimate.plain, rel=0.1)
