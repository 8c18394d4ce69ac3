"""Each kind of trouble shows in a condition and an Event, with what to do about it."""

import subprocess
import time

from tests.cluster.cluster import IMAGE, Refused, eventually, follow, run


def shard_container(**settings):
    return {"spec": {"containers": [{"name": "shard", **settings}]}}


def has_exited(buffer, restarts):
    (container,) = buffer.owned("pods")[0]["status"]["containerStatuses"]
    return container["restartCount"] >= restarts and "running" not in container["state"]


def test_an_unschedulable_buffer_starts_once_it_is_made_smaller(namespace):
    buffer = namespace.buffer(memory="100Ti", shards=3)
    message = buffer.warned("Ready", "Unschedulable")
    assert "Lower memory" in message and "Insufficient memory" in message
    assert (buffer.condition("Stalled")["status"], buffer.condition("Stalled")["reason"]) == (
        ("True", "Unschedulable")
    )
    buffer.edit(memory="192Mi", shards=1)
    assert buffer.settled().status()["readyShards"] == 1
    assert {buffer.condition(kind)["status"] for kind in ("Stalled", "Reconciling")} == {"False"}
    assert buffer.status()["image"] == IMAGE


def test_image_not_pulled(namespace):
    template = shard_container(image="localhost/absent:1", imagePullPolicy="Never")
    buffer = namespace.buffer(podTemplate=template)
    assert "localhost/absent:1" in buffer.warned("Ready", "ImageNotPulled")
    buffer.edit(podTemplate=None)
    buffer.settled()


def test_oom_killed(namespace):
    # A shard stays within its memory, so something greedier goes first.
    greedy = "b'x' * (300 << 20); from replaymesh_shard.__main__ import main; main()"
    buffer = namespace.buffer(podTemplate=shard_container(command=["python", "-c", greedy]))
    assert "Raise memory" in buffer.warned("Ready", "OOMKilled")
    buffer.wait_for("Degraded", "OOMKilled")
    buffer.edit(memory="512Mi")
    buffer.settled()


def test_a_crashing_shards_log_names_the_cause(namespace):
    buffer = namespace.buffer(podTemplate=shard_container(args=["--mistake"]))
    message = buffer.warned("Ready", "Crashing")
    # After a second exit, the kubelet has removed the log of the first.
    for restarts in (0, 1):
        eventually(lambda n=restarts: has_exited(buffer, restarts=n), "the shard to exit")
        eventually(
            lambda: "usage: python -m replaymesh_shard" in follow(message, "logs"), "the log", 10
        )
    buffer.edit(podTemplate=None)
    buffer.settled()


def test_volume_pending(namespace):
    buffer = namespace.buffer(storage={"size": "1Gi", "storageClassName": "absent"})
    assert "storageClassName" in buffer.warned("Ready", "VolumePending")
    buffer.delete()
    namespace.kubectl("delete", "pvc", "data-replay-0")
    namespace.buffer(storage={"size": "1Gi"}).settled()


def test_a_pod_template_that_the_server_rejects(namespace):
    buffer = namespace.buffer(podTemplate={"spec": {"nodeSelecter": {"pool": "cpu"}}})
    assert "nodeSelecter" in buffer.warned("Ready", "Rejected")
    buffer.edit(podTemplate=shard_container(resources={"limits": {"memory": "1Gi"}}))
    assert "use spec.memory" in buffer.warned("Settled", "InvalidSpec")
    buffer.edit(podTemplate=None)
    buffer.settled()


def test_a_scale_down_that_would_not_fit_is_refused(namespace):
    buffer = namespace.buffer(shards=2, memory="192Mi", tables=[{"capacity": 100_000}]).settled()
    buffer.python("""
        random = np.random.default_rng(0)
        with rm.connect() as buffer:
            while not buffer.stats().evicted:
                buffer.extend({"obs": random.random((256, 2048))})
    """)
    size = buffer.size()
    buffer.scale(1)
    assert "Raise memory" in buffer.warned("Settled", "ScaleDownRefused")
    assert (buffer.status()["readyShards"], buffer.size()) == (2, size)

    buffer.edit(tables=[{"capacity": 100}])
    assert buffer.settled().status()["shards"] == 1
    assert buffer.size() == 100


def test_a_restore_shows_its_progress_and_trips_no_probe(namespace):
    tables = [{"capacity": 10**7}]
    buffer = namespace.buffer(memory="1Gi", storage={"size": "2Gi"}, tables=tables).settled()
    buffer.python("""
        with rm.connect() as buffer, buffer.writer() as writer:
            for _ in range(20):
                writer.extend({"number": np.arange(100_000), "obs": np.ones((100_000, 4))})
    """)
    before = buffer.processes()
    # With little CPU, the restore takes long enough to be seen.
    buffer.edit(podTemplate=shard_container(resources={"limits": {"cpu": "100m"}}))
    assert buffer.restarted(before).status()["items"] == 2_000_000
    told = namespace.find("events", "--field-selector", "reason=Restoring")
    assert told and "% done" in told[0]["message"]
    assert buffer.owned("pods")[0]["status"]["containerStatuses"][0]["restartCount"] == 0


def test_a_shard_that_starts_without_its_data_is_reported_and_one_that_keeps_it_is_not(namespace):
    bare = namespace.buffer("bare")
    stored = namespace.buffer("stored", storage={"size": "1Gi"})
    bare.settled().fill(700)
    stored.settled().fill(300)
    processes = stored.counted(300).processes()
    bare.counted(700)
    assert bare.metric("data_lost") == 0

    namespace.kubectl("delete", "pod", "bare-0", "stored-0")
    assert bare.warned("Degraded", "DataLost").startswith("700 items were lost")
    assert bare.settled().condition("Degraded")["status"] == "True"
    eventually(lambda: bare.metric("data_lost") == 1, "the metric")
    processes = stored.restarted(processes).processes()
    assert "dataLoss" not in stored.status()

    # The same claim, as when a local disk is replaced.
    emptied = "import os, shutil, signal; shutil.rmtree('/data', True); os.kill(1, signal.SIGTERM)"
    try:
        namespace.kubectl("exec", "stored-0", "--", "python", "-c", emptied)
    except Refused as error:  # The command is killed with the container if the shard exits first.
        assert "exit code 137" in str(error)
    assert stored.warned("Degraded", "DataLost").startswith("300 items were lost")
    assert [loss["items"] for loss in stored.status()["dataLoss"]] == [300]


def test_flowing_gives_the_sentence_of_status_and_a_busy_buffer_is_written_every_10_s(namespace):
    buffer = namespace.buffer(tables=[{"capacity": 10**6, "minSize": 100}]).settled()
    buffer.fill(10)
    busy = """
import replaymesh as rm, select, sys
with rm.connect() as buffer:
    buffer.sample(1)
    while not select.select([sys.stdin], [], [], 0.1)[0]:
        buffer.add({"number": 1}), buffer.sample(5)
"""
    with subprocess.Popen(buffer.in_client_pod("python", "-c", busy), stdin=subprocess.PIPE):
        message = buffer.wait_for("Flowing", "ClientsWaiting")
        assert "1 sampler waits for items: the table holds 10 of the 100 that minSize" in message
        assert message.removeprefix("replay: ") in run(
            *buffer.in_client_pod("replaymesh", "status")
        )
        buffer.edit(tables=[{"capacity": 10**6, "minSize": 5}])
        buffer.settled().wait_for("Flowing", "Flowing")

        # Each edit of an annotation makes the operator look again. One during a pass makes its
        # write conflict, so they leave time for a slow pass.
        statuses, began = [buffer.status()], time.monotonic()
        while time.monotonic() < began + (25 if len(statuses) > 2 else 90):
            buffer.annotate("note", str(time.monotonic()))
            statuses += [status for status in [buffer.status()] if status != statuses[-1]]
            time.sleep(3)
        assert 2 <= len(statuses) - 1 <= 1 + (time.monotonic() - began) // 10
    (table,) = statuses[-1]["tables"]
    assert table["insertsPerSecond"] > 1 and table["samplesPerSecond"] > table["insertsPerSecond"]
