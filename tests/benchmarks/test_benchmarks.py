"""The benchmarks' own guards: wrong data is noticed, and the docs say what was measured."""

import json

import numpy as np
import pytest

import replaymesh as rm
from benchmarks import links_report, publish, report, rollouts, workloads
from benchmarks.__main__ import against_base
from benchmarks.contenders.queues.base import ROLES, Part
from benchmarks.contenders.queues.ours import OurClient, table
from benchmarks.rows import SUITES
from benchmarks.workloads import Cameras, JpegCameras, Vector, VectorSequences, WrongData
from tests.network.network import Link

ROWS = {row.name: row for rows in SUITES.values() for row in rows}


@pytest.mark.parametrize("field", ["obs", "next_obs", "action", "reward", "terminated"])
def test_a_field_from_another_step_is_noticed(field):
    workload = Vector()
    batch = workload.sampled(np.arange(256))
    workload.check(batch, 256)
    batch[field][17] = workload.sampled(np.array([999]))[field][0]
    with pytest.raises(WrongData):
        workload.check(batch, 256)


@pytest.mark.parametrize("places", [np.arange(255), np.zeros(256, int)])
def test_a_short_or_repetitive_batch_is_noticed(places):
    with pytest.raises(WrongData):
        Vector().check(Vector().sampled(places), 256)


def test_a_sequence_out_of_order_is_noticed():
    workload, places = VectorSequences(), np.arange(160).reshape(2, 80)
    workload.check(workload.sampled(places), 2)
    with pytest.raises(WrongData, match="order"):
        workload.check(workload.sampled(places[:, ::-1]), 2)


@pytest.mark.parametrize("kind", [Cameras, JpegCameras])
def test_a_camera_frame_from_another_step_is_noticed(kind, tmp_path, monkeypatch):
    shape = (2, Cameras.frame_count, 8, 8, 3)
    np.save(tmp_path / "8.npy", np.random.default_rng(0).integers(0, 256, shape, np.uint8))
    monkeypatch.setattr(workloads, "CAMERA_RECORDINGS", tmp_path)
    workload = kind(8)
    buffer = rm.Buffer(capacity=workload.length, **workload.table)
    buffer.extend(workload.chunks(1000)[0])
    for step in workload.steps()[200:450]:
        buffer.add(step)
    batch = next(buffer.scan()).data
    workload.check(batch, 450)
    batch["next_wrist"][199] = batch["wrist"][200]
    with pytest.raises(WrongData, match="next_wrist"):
        workload.check(batch, 450)


ROLLOUT_FIELDS = rollouts.PROMPTED + rollouts.GENERATED + rollouts.SCORED


@pytest.fixture(scope="module")
def short_rollouts():
    return rollouts.Rollouts("short rollouts")


@pytest.mark.parametrize("field", ROLLOUT_FIELDS)
def test_a_wrong_value_in_a_group_is_noticed(short_rollouts, field):
    batch = rollouts.joined(short_rollouts.chosen([5, 3], ROLLOUT_FIELDS))
    short_rollouts.check(batch, ROLLOUT_FIELDS)
    batch[field][-1] = not batch[field][-1]
    with pytest.raises(WrongData, match=field):
        short_rollouts.check(batch, ROLLOUT_FIELDS)


@pytest.mark.parametrize("numbers", [range(1, rollouts.WAVE), [0, *range(rollouts.WAVE)]])
def test_a_lost_or_repeated_group_is_noticed(numbers):
    with pytest.raises(WrongData, match="once each"):
        rollouts.check_each_once(numbers)


def test_a_wave_passes_through_the_pipeline_and_a_group_left_over_is_noticed(short_rollouts):
    settings = table(is_pipeline=True)
    settings["max_times_sampled"] = settings.pop("maxTimesSampled")
    settings["when_full"] = settings.pop("whenFull")
    with rm.Buffer(**settings) as buffer:
        part = Part(short_rollouts, OurClient(buffer), is_pipeline=True)
        for role in ROLES:
            part.play(role, 16, checks_all=True)
        part.check_end()
        part.play("driver", 16, checks_all=True)
        with pytest.raises(WrongData, match="128 groups are left"):
            part.check_end()


@pytest.mark.parametrize(
    ("name", "ours", "theirs", "verdict"),
    [
        ("vector learn 256, 8 batches under way", 349, 10, "**missed**"),
        ("vector learn 256, 8 batches under way", 350, 10, "reached"),
        ("vector learn 256, 8 batches under way", 500, 10, "goal"),
        ("learner's CPU per item, 16 shards", 21, 10, "**missed**"),
        ("learner's CPU per item, 16 shards", 12, 10, "goal"),
        ("pipeline's CPU per group, long rollouts, 4 a claim", 51, 100, "**missed**"),
        ("pipeline's CPU per group, long rollouts, 4 a claim", 50, 100, "reached"),
        ("vector resident bytes per item", 161, 1500, "**missed**"),
        ("vector resident bytes per item", 140, 1500, "reached"),
        ("vector learn 256, 2 shards, one address", 39, 100, "**missed**"),
        ("atari learn 512, 2 shards, one address", 40, 100, "reached"),
    ],
)
def test_verdicts(name, ours, theirs, verdict):
    row = ROWS[name]
    readings = {row.probe: [{row.metric: ours}], row.against: [{row.metric: theirs}]}
    assert report.verdict(report.result(row, readings, {})) == verdict
    assert report.verdict(report.result(row, readings, {row.against: "crash"})) == "**FAILED**"


def test_a_row_that_the_compared_commit_cannot_run_keeps_its_figure():
    row = against_base(ROWS["cameras 128 JPEG add 1"], "8a82d44")
    entry = report.result(row, {row.probe: [{"rate": 5}]}, {row.against: "no such choice"})
    assert (report.verdict(entry), entry["ours"]["median"]) == ("no base", 5)
    assert report.verdict(report.result(row, {}, {row.probe: "crash"})) == "**FAILED**"


@pytest.mark.parametrize(
    ("seconds", "bare_seconds", "cells"),
    [
        (2.5, 2.1, ["1.25x", "1.19x", "1.05x", "reached"]),
        (3.0, 2.5, ["1.50x", "1.20x", "1.05x", "reached against TCP only"]),
        (2.8, 2.1, ["1.40x", "1.33x", "1.05x", "**missed**"]),
    ],
)
def test_a_call_is_held_against_its_time_on_the_wire(seconds, bare_seconds, cells):
    reading = {"seconds": seconds, "bare_seconds": bare_seconds, "crossed": 1_050_000}
    entry = links_report.result(Link(4), "direct", "fetch", 1_000_000, [reading])
    line = links_report.table([entry]).splitlines()[-1]
    assert [cell.strip() for cell in line.split("|")[-5:-1]] == cells


def test_the_docs_show_the_published_results():
    results = json.loads(publish.PUBLISHED.read_text())
    assert publish.why_unfit(results) is None
    for path, text in publish.render(results).items():
        assert path.read_text(encoding="utf-8") == text, "run benchmarks.publish on results.json"


def test_a_partial_run_is_not_published():
    results = json.loads(publish.PUBLISHED.read_text())
    del results["rows"][0]["against"]
    assert "against Reverb" in publish.why_unfit(results)
    del results["rows"][0]
    assert "was not measured" in publish.why_unfit(results)
